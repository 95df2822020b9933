//! Tells which fields of a bitcode record are plain numbers, and which refer to an entry of some table.
//!
//! Values (globals, constants, arguments and results of instructions) share one numbering. An instruction stores most
//! operands as their *distance* from the number that its own result would get. A value *lies ahead* if it is defined
//! later, in which case a reader cannot know its type yet.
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
//! | `v` | a value as for `r`, and then its type if it lies ahead |
//! | `c`, `d` | a callee, and a value that only debug data mentions, each stored as for `v` |
//! | `p` | a value by its distance, with the sign in the lowest bit |
//! | `M`, `m` | metadata by its number, counted from 0 and from 1 |
//! | `R` | metadata by its distance, as if it were a value |
//!
//! A *record* is a code and a list of numbers, its *fields*. The files for instructions, constants, types and metadata
//! give a [`Decoder`] each record's layout, and get one [`Operand`] for each field. For example, `"vt.."` describes a
//! `load`: the address, the type, the alignment and whether it is volatile.

use super::unknown;
use crate::base::Result;

/// The mask that makes a distance wrap at 32 bits.
const DISTANCE_MASK: u64 = 0xffff_ffff;

/// How a field stores the number of a value or of metadata.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// The field is the number itself.
    Absolute,
    /// The field is the number plus 1, so that 0 can stand for nothing.
    FromOne,
    /// The field is the distance back from the instruction, wrapped at 32 bits.
    Relative,
    /// The field is the distance, with the sign in the lowest bit, as a `phi` has it.
    Signed,
}

impl Form {
    /// The field that stores `number`. `next_value` is the number that the instruction's result would get.
    #[inline]
    pub(super) fn encode(self, number: u64, next_value: u64) -> u64 {
        match self {
            Self::Absolute => number,
            Self::FromOne => number + 1,
            Self::Relative => next_value.wrapping_sub(number) & DISTANCE_MASK,
            Self::Signed => next_value.abs_diff(number) << 1 | u64::from(number > next_value),
        }
    }
}

/// One decoded field. A reference holds the absolute number of its entry, counted from 0, however the field stored it.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    /// A number that refers to nothing.
    Plain(u64),
    Type(u64),
    /// A list of attributes.
    Attributes(u64),
    Section(u64),
    SyncScope(u64),
    BundleTag(u64),
    Value(Form, u64),
    /// The value that a call calls.
    Callee(u64),
    /// A value that only debug data mentions.
    DebugValue(u64),
    Metadata(Form, u64),
}

impl Operand {
    /// The number of the value, unless the operand is a callee, debug data, or no value at all.
    pub(super) fn value(&self) -> Option<u64> {
        if let Self::Value(_, value) = self { Some(*value) } else { None }
    }

    pub(super) fn plain(&self) -> Option<u64> {
        if let Self::Plain(number) = self { Some(*number) } else { None }
    }
}

/// Turns each field of a record into one operand.
pub(super) struct Decoder<'d> {
    /// The fields that are not decoded yet.
    fields: &'d [u64],
    /// The number that the instruction's result would get.
    next_value: u64,
    operands: &'d mut Vec<Operand>,
}

impl<'d> Decoder<'d> {
    /// Starts to decode `fields` into `operands`, which is cleared first. `next_value` is the number that an
    /// instruction's result would get, and does not matter for other records.
    pub(super) fn new(fields: &'d [u64], next_value: u64, operands: &'d mut Vec<Operand>) -> Self {
        operands.clear();
        Self { fields, next_value, operands }
    }

    /// The fields that are not decoded yet.
    pub(super) fn rest(&self) -> &'d [u64] {
        self.fields
    }

    /// Decodes fields until they or the layout end.
    pub(super) fn follow(&mut self, layout: &str) {
        let mut letters = layout.as_bytes();
        let mut repeated: &[u8] = &[];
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

    /// Decodes the next field as a plain number, and returns it.
    pub(super) fn plain(&mut self) -> Option<u64> {
        let field = *self.fields.first()?;
        self.follow(".");
        Some(field)
    }

    /// Follows the layout `count` times.
    pub(super) fn repeat(&mut self, layout: &str, count: u64) {
        (0..count.min(self.fields.len() as u64)).for_each(|_| self.follow(layout));
    }

    /// Decodes `count` constant ranges: one bit width, and then a pair of bounds for each range.
    ///
    /// Above 64 bits, a bound takes several fields. Each pair then starts with a field whose halves say how many.
    pub(super) fn ranges(&mut self, count: u64) {
        let is_wide = self.plain().is_some_and(|width| width > u64::BITS.into());
        for _ in 0..count.min(self.fields.len() as u64) {
            let sum_of_halves = |counts: u64| (counts & 0xffff_ffff) + (counts >> 32);
            let field_count = if is_wide { self.plain().map_or(0, sum_of_halves) } else { 2 };
            self.repeat(".", field_count);
        }
    }

    /// Follows the layout, which must cover the rest of the record. `what` names the record in an error.
    pub(super) fn finish(mut self, layout: &str, what: &str) -> Result<()> {
        self.follow(layout);
        if self.fields.is_empty() { Ok(()) } else { Err(unknown(what)) }
    }

    /// Adds the operand for one field, and one more for the type that follows a value which lies ahead.
    #[inline(always)]
    fn decode(&mut self, letter: u8, field: u64) {
        let relative = self.next_value.wrapping_sub(field) & DISTANCE_MASK;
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
            b'p' if field & 1 == 1 => Operand::Value(Form::Signed, self.next_value.wrapping_add(field >> 1)),
            b'p' => Operand::Value(Form::Signed, self.next_value.wrapping_sub(field >> 1)),
            b'M' => Operand::Metadata(Form::Absolute, field),
            b'm' => Operand::Metadata(Form::FromOne, field - 1),
            b'R' => Operand::Metadata(Form::Relative, relative),
            _ => Operand::Plain(field),
        });
        if matches!(letter, b'v' | b'c' | b'd')
            && relative >= self.next_value
            && let Some(&type_id) = self.fields.split_off_first()
        {
            self.operands.push(Operand::Type(type_id));
        }
    }
}
