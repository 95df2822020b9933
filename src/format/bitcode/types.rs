//! The type table. Each record defines the next type, but for the count that comes first and for a name, which belongs
//! to the record after it.

use std::mem;

use super::{
    TYPE_BLOCK, entry,
    layout::{Decoder, Operand},
    module::Module,
    unknown,
};
use crate::base::{Error, Result};

pub(super) const ENTRY_COUNT: u64 = 1;
pub(super) const VOID: u64 = 2;
const FLOAT: u64 = 3;
const DOUBLE: u64 = 4;
const LABEL: u64 = 5;
const OPAQUE_STRUCT: u64 = 6;
pub(super) const INTEGER: u64 = 7;
/// Up to LLVM 16.
const TYPED_POINTER: u64 = 8;
const HALF: u64 = 10;
pub(super) const ARRAY: u64 = 11;
const VECTOR: u64 = 12;
/// The floating-point types of 80 and 128 bits.
const LONG_FLOATS: [u64; 3] = [13, 14, 15];
const METADATA: u64 = 16;
pub(super) const STRUCT: u64 = 18;
pub(super) const NAME: u64 = 19;
const NAMED_STRUCT: u64 = 20;
pub(super) const FUNCTION: u64 = 21;
const BFLOAT: u64 = 23;
pub(super) const POINTER: u64 = 25;
const TARGET_TYPE: u64 = 26;
const BYTE: u64 = 27;

pub(super) struct Type {
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) name: Vec<u8>,
}

impl Type {
    /// Whether it differs from every other type, even from one with the same content.
    pub(super) fn has_identity(&self) -> bool {
        matches!(self.code, OPAQUE_STRUCT | NAMED_STRUCT)
    }

    pub(super) fn decode(&self, operands: &mut Vec<Operand>) -> Result<()> {
        let mut decoder = Decoder::new(&self.fields, 0, operands);
        let layout = match self.code {
            // The numbers are x86's MMX and AMX, and token.
            VOID | LABEL | METADATA | FLOAT | DOUBLE | HALF | BFLOAT | 17 | 24 | 22 => "",
            code if LONG_FLOATS.contains(&code) => "",
            OPAQUE_STRUCT | POINTER | INTEGER | BYTE => ".",
            ARRAY | VECTOR => ".t.",
            NAMED_STRUCT | FUNCTION | STRUCT => ".*t",
            TARGET_TYPE => {
                let types = decoder.plain().unwrap_or_default();
                decoder.repeat("t", types);
                "*."
            }
            _ => return Err(unknown("type")),
        };
        decoder.finish(layout, "type")
    }
}

pub(super) struct Signature<'t> {
    pub(super) gives_value: bool,
    pub(super) parameters: &'t [u64],
}

/// The room that a value takes if everything in it is aligned to its size, which no target exceeds.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) size: u64,
    alignment: u64,
}

impl Extent {
    fn natural(size: u64) -> Option<Self> {
        size.checked_next_power_of_two().map(|size| Self { size, alignment: size })
    }

    fn of(own: &Type, earlier: &[Option<Self>]) -> Option<Self> {
        let member = |id: u64| *earlier.get(usize::try_from(id).ok()?)?;
        match (own.code, &*own.fields) {
            (INTEGER | BYTE, [bits]) => Self::natural(bits.div_ceil(8)),
            (HALF | BFLOAT, _) => Self::natural(2),
            (FLOAT, _) => Self::natural(4),
            // AMD's buffer pointers, from address space 7 on, are wider.
            (DOUBLE, _) | (POINTER, [..7]) => Self::natural(8),
            (code, _) if LONG_FLOATS.contains(&code) => Self::natural(16),
            (ARRAY, &[count, id]) => {
                member(id).and_then(|one| Some(Self { size: one.size.checked_mul(count)?, ..one }))
            }
            (VECTOR, &[count, id]) => Self::natural(member(id)?.size.checked_mul(count)?),
            (STRUCT | NAMED_STRUCT, [is_packed, members @ ..]) => {
                let mut whole = Self { size: 0, alignment: 1 };
                for &id in members {
                    let Self { size, alignment } = member(id)?;
                    let alignment = if *is_packed == 0 { alignment } else { 1 };
                    whole.size = whole.size.checked_next_multiple_of(alignment)?.checked_add(size)?;
                    whole.alignment = whole.alignment.max(alignment);
                }
                Some(Self { size: whole.size.checked_next_multiple_of(whole.alignment)?, ..whole })
            }
            _ => None,
        }
    }
}

pub(super) struct Types(Vec<Type>);

impl Types {
    pub(super) fn read(module: &Module<'_>) -> Result<Self> {
        let (mut types, mut name) = (Vec::new(), Vec::new());
        module.records(TYPE_BLOCK, |record| {
            match record.code {
                ENTRY_COUNT => {}
                NAME => name = record.bytes().collect(),
                code => types.push(Type { code, fields: record.fields.clone(), name: mem::take(&mut name) }),
            }
            Ok(())
        })?;
        Ok(Self(types))
    }

    pub(super) fn get(&self, id: u64) -> Result<&Type> {
        entry(&self.0, id, "a type")
    }

    /// By type number.
    pub(super) fn extents(&self) -> Vec<Option<Extent>> {
        let mut extents = Vec::new();
        self.0.iter().for_each(|own| extents.push(Extent::of(own, &extents)));
        extents
    }

    pub(super) fn has_typed_pointers(&self) -> bool {
        self.0.iter().any(|known| known.code == TYPED_POINTER)
    }

    pub(super) fn signature(&self, id: u64) -> Result<Signature<'_>> {
        match self.get(id).map(|known| (known.code, &*known.fields))? {
            (FUNCTION, [_is_variadic, result, parameters @ ..]) => {
                Ok(Signature { gives_value: self.get(*result)?.code != VOID, parameters })
            }
            _ => Err(Error::damaged("a function's type is not that of a function")),
        }
    }

    /// How a call stores an argument of this type.
    pub(super) fn argument_layout(&self, id: u64) -> Result<&'static str> {
        match self.get(id)?.code {
            LABEL => Err(unknown("argument")),
            METADATA => Ok("R"),
            _ => Ok("r"),
        }
    }
}
