//! A module's type table, and the sizes of its types.
//!
//! Types are numbered in the order of their records. Two records define no type: [`TYPE_CODE_NUMENTRY`], which comes
//! first, and [`TYPE_CODE_STRUCT_NAME`], which names the type of the record after it.
//!
//! A *record* is a code and a list of numbers, its *fields*. [`Types::read`] collects a module's types. The bitcode
//! reader needs them to decode calls and to measure variables, and the writer copies them.

use std::mem;

use super::{
    TYPE_BLOCK_ID_NEW, entry,
    layout::{Decoder, Operand},
    module::Module,
    unknown,
};
use crate::base::{Error, Result};

pub(super) const TYPE_CODE_NUMENTRY: u64 = 1;
pub(super) const TYPE_CODE_VOID: u64 = 2;
const TYPE_CODE_FLOAT: u64 = 3;
const TYPE_CODE_DOUBLE: u64 = 4;
const TYPE_CODE_LABEL: u64 = 5;
/// A structure whose members are not known.
const TYPE_CODE_OPAQUE: u64 = 6;
pub(super) const TYPE_CODE_INTEGER: u64 = 7;
/// A pointer that states what it points to, as LLVM had them up to version 16.
const TYPE_CODE_POINTER: u64 = 8;
const TYPE_CODE_HALF: u64 = 10;
pub(super) const TYPE_CODE_ARRAY: u64 = 11;
const TYPE_CODE_VECTOR: u64 = 12;
const TYPE_CODE_X86_FP80: u64 = 13;
const TYPE_CODE_FP128: u64 = 14;
const TYPE_CODE_PPC_FP128: u64 = 15;
const TYPE_CODE_METADATA: u64 = 16;
const TYPE_CODE_X86_MMX: u64 = 17;
pub(super) const TYPE_CODE_STRUCT_ANON: u64 = 18;
pub(super) const TYPE_CODE_STRUCT_NAME: u64 = 19;
const TYPE_CODE_STRUCT_NAMED: u64 = 20;
pub(super) const TYPE_CODE_FUNCTION: u64 = 21;
const TYPE_CODE_TOKEN: u64 = 22;
const TYPE_CODE_BFLOAT: u64 = 23;
const TYPE_CODE_X86_AMX: u64 = 24;
/// LLVM's `ptr`, whose only field is its address space.
pub(super) const TYPE_CODE_OPAQUE_POINTER: u64 = 25;
const TYPE_CODE_TARGET_TYPE: u64 = 26;
const TYPE_CODE_BYTE: u64 = 27;

/// From this address space on, AMD has buffer pointers, which are wider than 64 bits.
const FIRST_WIDE_ADDRESS_SPACE: u64 = 7;

/// The record of one type, with its name if it has one.
pub(super) struct Type {
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) name: Vec<u8>,
}

impl Type {
    /// Whether the type differs from every other type, even from one with the same content.
    pub(super) fn has_identity(&self) -> bool {
        matches!(self.code, TYPE_CODE_OPAQUE | TYPE_CODE_STRUCT_NAMED)
    }

    /// Whether the type is one of the floating-point types that GPUs have.
    pub(super) fn is_float(&self) -> bool {
        matches!(self.code, TYPE_CODE_HALF | TYPE_CODE_BFLOAT | TYPE_CODE_FLOAT | TYPE_CODE_DOUBLE)
    }

    /// Whether the type is a single integer or floating-point number.
    pub(super) fn is_scalar(&self) -> bool {
        self.code == TYPE_CODE_INTEGER || self.is_float()
    }

    /// Fills `operands` with one operand for each field. In the [layouts](super::layout) below, `t` is another type,
    /// `.` is a plain number, and what follows `*` repeats.
    pub(super) fn decode(&self, operands: &mut Vec<Operand>) -> Result<()> {
        let mut decoder = Decoder::new(&self.fields, 0, operands);
        let layout = match self.code {
            TYPE_CODE_VOID | TYPE_CODE_LABEL | TYPE_CODE_METADATA | TYPE_CODE_TOKEN | TYPE_CODE_X86_MMX
            | TYPE_CODE_X86_AMX => "",
            TYPE_CODE_HALF | TYPE_CODE_BFLOAT | TYPE_CODE_FLOAT | TYPE_CODE_DOUBLE | TYPE_CODE_X86_FP80
            | TYPE_CODE_FP128 | TYPE_CODE_PPC_FP128 => "",
            TYPE_CODE_OPAQUE | TYPE_CODE_OPAQUE_POINTER | TYPE_CODE_INTEGER | TYPE_CODE_BYTE => ".",
            TYPE_CODE_ARRAY | TYPE_CODE_VECTOR => ".t.",
            TYPE_CODE_STRUCT_NAMED | TYPE_CODE_FUNCTION | TYPE_CODE_STRUCT_ANON => ".*t",
            TYPE_CODE_TARGET_TYPE => {
                let type_count = decoder.plain().unwrap_or_default();
                decoder.repeat("t", type_count);
                "*."
            }
            _ => return Err(unknown("type")),
        };
        decoder.finish(layout, "type")
    }
}

/// What a function type says about a call.
pub(super) struct Signature<'t> {
    /// Whether the result is other than `void`, so that a call takes a value number.
    pub(super) gives_value: bool,
    /// The number of each parameter's type.
    pub(super) parameters: &'t [u64],
}

/// The size and alignment of a type in bytes, if everything in it is aligned to its size, which no target exceeds.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) size: u64,
    alignment: u64,
}

impl Extent {
    /// The extent of a scalar or vector of `size` bytes, which is rounded up to a power of two.
    fn natural(size: u64) -> Option<Self> {
        size.checked_next_power_of_two().map(|size| Self { size, alignment: size })
    }

    /// The extent of a type, or `None` if only its target can tell. `earlier` has the extents of the types before it.
    fn of(definition: &Type, earlier: &[Option<Self>]) -> Option<Self> {
        let member = |id: u64| *earlier.get(usize::try_from(id).ok()?)?;
        match (definition.code, &*definition.fields) {
            (TYPE_CODE_INTEGER | TYPE_CODE_BYTE, [bits]) => Self::natural(bits.div_ceil(8)),
            (TYPE_CODE_HALF | TYPE_CODE_BFLOAT, _) => Self::natural(2),
            (TYPE_CODE_FLOAT, _) => Self::natural(4),
            (TYPE_CODE_DOUBLE, _) | (TYPE_CODE_OPAQUE_POINTER, [..FIRST_WIDE_ADDRESS_SPACE]) => Self::natural(8),
            (TYPE_CODE_X86_FP80 | TYPE_CODE_FP128 | TYPE_CODE_PPC_FP128, _) => Self::natural(16),
            (TYPE_CODE_ARRAY, &[count, id]) => {
                let element = member(id)?;
                Some(Self { size: element.size.checked_mul(count)?, ..element })
            }
            (TYPE_CODE_VECTOR, &[count, id]) => Self::natural(member(id)?.size.checked_mul(count)?),
            (TYPE_CODE_STRUCT_ANON | TYPE_CODE_STRUCT_NAMED, [is_packed, members @ ..]) => {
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

/// A module's types, indexed by their numbers.
pub(super) struct Types(Vec<Type>);

impl Types {
    pub(super) fn read(module: &Module<'_>) -> Result<Self> {
        let mut types = Vec::new();
        let mut name = Vec::new();
        module.records(TYPE_BLOCK_ID_NEW, |record| {
            match record.code {
                TYPE_CODE_NUMENTRY => {}
                TYPE_CODE_STRUCT_NAME => name = record.bytes().collect(),
                code => types.push(Type { code, fields: record.fields.clone(), name: mem::take(&mut name) }),
            }
            Ok(())
        })?;
        Ok(Self(types))
    }

    pub(super) fn get(&self, id: u64) -> Result<&Type> {
        entry(&self.0, id, "a type")
    }

    /// The extent of each type, indexed by the type's number.
    pub(super) fn extents(&self) -> Vec<Option<Extent>> {
        let mut extents = Vec::new();
        for definition in &self.0 {
            extents.push(Extent::of(definition, &extents));
        }
        extents
    }

    /// The most lanes of a vector that is this type, or is the result or a parameter of it. Other types count as 1.
    pub(super) fn most_lanes(&self, id: u64) -> u64 {
        let lanes = |id: u64| match self.get(id).map(|definition| (definition.code, &*definition.fields)) {
            Ok((TYPE_CODE_VECTOR, &[count, ..])) => count,
            _ => 1,
        };
        match self.get(id).map(|definition| (definition.code, &*definition.fields)) {
            Ok((TYPE_CODE_FUNCTION, [_is_variadic, types @ ..])) => types.iter().copied().map(lanes).max().unwrap_or(1),
            _ => lanes(id),
        }
    }

    pub(super) fn has_typed_pointers(&self) -> bool {
        self.0.iter().any(|definition| definition.code == TYPE_CODE_POINTER)
    }

    pub(super) fn signature(&self, id: u64) -> Result<Signature<'_>> {
        let definition = self.get(id)?;
        match (definition.code, &*definition.fields) {
            (TYPE_CODE_FUNCTION, [_is_variadic, result, parameters @ ..]) => {
                Ok(Signature { gives_value: self.get(*result)?.code != TYPE_CODE_VOID, parameters })
            }
            _ => Err(Error::damaged("a function's type is not that of a function")),
        }
    }

    /// The [layout](super::layout) in which a call stores an argument of this type.
    pub(super) fn argument_layout(&self, id: u64) -> Result<&'static str> {
        match self.get(id)?.code {
            TYPE_CODE_LABEL => Err(unknown("argument")),
            TYPE_CODE_METADATA => Ok("R"),
            _ => Ok("r"),
        }
    }
}
