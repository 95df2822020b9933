//! Tells which fields of a record are plain numbers, and which refer to an entry of some table.
//!
//! A layout has one letter for each field. What follows a `*` repeats to the end of the record. A record may end early,
//! since LLVM appends fields over time, but one that is longer than its layout is not understood.
//!
//! | Letter | Field |
//! |---|---|
//! | `.` | a plain number |
//! | `t` | a type |
//! | `l`, `s` | a list of attributes and a section, counted from 1; 0 is none |
//! | `y`, `b` | a synchronisation scope and the tag of an operand bundle |
//! | `a`, `A` | a value by its number, counted from 0 and from 1 |
//! | `r` | a value by its distance from the instruction's own number, which wraps at 32 bits if the value lies ahead |
//! | `v` | the same, and then its type if it lies ahead |
//! | `c`, `d` | as `v`, for a callee and for a value that only debug data mentions |
//! | `p` | a value by its distance, with the sign in the lowest bit |
//! | `M`, `m` | metadata by its number, counted from 0 and from 1 |
//! | `R` | metadata by its distance, as if it were a value |

use super::unknown;
use crate::base::Result;

/// Distances are 32-bit numbers.
const DISTANCE: u64 = 0xffff_ffff;

/// How a field stores the number of a value or of metadata.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Absolute,
    FromOne,
    Relative,
    Signed,
}

impl Form {
    /// `own` is the number that the instruction's result would get.
    #[inline]
    pub(super) fn encode(self, number: u64, own: u64) -> u64 {
        match self {
            Self::Absolute => number,
            Self::FromOne => number + 1,
            Self::Relative => own.wrapping_sub(number) & DISTANCE,
            Self::Signed => own.abs_diff(number) << 1 | u64::from(number > own),
        }
    }
}

/// One field, with the number that it stands for, counted from 0.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Plain(u64),
    Type(u64),
    Attributes(u64),
    Section(u64),
    SyncScope(u64),
    BundleTag(u64),
    Value(Form, u64),
    Callee(u64),
    DebugValue(u64),
    Metadata(Form, u64),
}

impl Operand {
    pub(super) fn value(&self) -> Option<u64> {
        if let Self::Value(_, value) = self { Some(*value) } else { None }
    }

    pub(super) fn plain(&self) -> Option<u64> {
        if let Self::Plain(number) = self { Some(*number) } else { None }
    }
}

/// Turns each field of a record into one operand.
pub(super) struct Decoder<'d> {
    fields: &'d [u64],
    own: u64,
    operands: &'d mut Vec<Operand>,
}

impl<'d> Decoder<'d> {
    /// `own` is the number that an instruction's result would get. `operands` is overwritten.
    pub(super) fn new(fields: &'d [u64], own: u64, operands: &'d mut Vec<Operand>) -> Self {
        operands.clear();
        Self { fields, own, operands }
    }

    /// The fields that are not decoded yet.
    pub(super) fn rest(&self) -> &'d [u64] {
        self.fields
    }

    /// Decodes fields until they or the layout end.
    pub(super) fn follow(&mut self, layout: &str) {
        let (mut letters, mut repeated) = (layout.as_bytes(), &[][..]);
        while let [field, rest @ ..] = self.fields {
            let Some((&letter, following)) = letters.split_first().or(repeated.split_first()) else { return };
            letters = following;
            if letter == b'*' {
                repeated = following;
            } else {
                self.fields = rest;
                self.decode(letter, *field);
            }
        }
    }

    /// Decodes a plain number, and gives it.
    pub(super) fn plain(&mut self) -> Option<u64> {
        let field = *self.fields.first()?;
        self.follow(".");
        Some(field)
    }

    /// Follows the layout `count` times.
    pub(super) fn repeat(&mut self, layout: &str, count: u64) {
        (0..count.min(self.fields.len() as u64)).for_each(|_| self.follow(layout));
    }

    /// A bit width and `count` pairs of bounds. Above 64 bits, each pair starts with the two bounds' counts of words.
    pub(super) fn ranges(&mut self, count: u64) {
        let is_wide = self.plain().is_some_and(|width| width > u64::BITS.into());
        for _ in 0..count.min(self.fields.len() as u64) {
            let words = if is_wide { self.plain().map_or(0, |both| (both & 0xffff_ffff) + (both >> 32)) } else { 2 };
            self.repeat(".", words);
        }
    }

    /// Follows the layout, which must cover the rest of the record. `what` names the record in an error.
    pub(super) fn finish(mut self, layout: &str, what: &str) -> Result<()> {
        self.follow(layout);
        if self.fields.is_empty() { Ok(()) } else { Err(unknown(what)) }
    }

    #[inline(always)]
    fn decode(&mut self, letter: u8, field: u64) {
        let relative = self.own.wrapping_sub(field) & DISTANCE;
        self.operands.push(match letter {
            b'l' | b's' | b'A' | b'm' if field == 0 => Operand::Plain(0),
            b't' => Operand::Type(field),
            b'l' => Operand::Attributes(field - 1),
            b's' => Operand::Section(field - 1),
            b'y' => Operand::SyncScope(field),
            b'b' => Operand::BundleTag(field),
            b'a' => Operand::Value(Form::Absolute, field),
            b'A' => Operand::Value(Form::FromOne, field - 1),
            b'r' | b'v' => Operand::Value(Form::Relative, relative),
            b'c' => Operand::Callee(relative),
            b'd' => Operand::DebugValue(relative),
            b'p' if field & 1 == 1 => Operand::Value(Form::Signed, self.own.wrapping_add(field >> 1)),
            b'p' => Operand::Value(Form::Signed, self.own.wrapping_sub(field >> 1)),
            b'M' => Operand::Metadata(Form::Absolute, field),
            b'm' => Operand::Metadata(Form::FromOne, field - 1),
            b'R' => Operand::Metadata(Form::Relative, relative),
            _ => Operand::Plain(field),
        });
        if matches!(letter, b'v' | b'c' | b'd')
            && relative >= self.own
            && let Some(&of_type) = self.fields.split_off_first()
        {
            self.operands.push(Operand::Type(of_type));
        }
    }
}
