//! The [layouts](super::layout) of the records in a function's body.
//!
//! An instruction names a value by its distance from the number that the instruction's own result would get, so the
//! results must be counted. A debug location and debug records follow the instruction that they belong to.

use super::{
    layout::{Decoder, Operand},
    stream::Record,
    types::Types,
    unknown,
};
use crate::base::{Error, Result};

// The codes of the records, named after LLVM's `FUNC_CODE_*`.
pub(super) const DECLARE_BLOCKS: u64 = 1;
pub(super) const BINARY: u64 = 2;
pub(super) const CAST: u64 = 3;
const EXTRACT_ELEMENT: u64 = 6;
const INSERT_ELEMENT: u64 = 7;
const SHUFFLE_VECTOR: u64 = 8;
pub(super) const RETURN: u64 = 10;
pub(super) const BRANCH: u64 = 11;
pub(super) const SWITCH: u64 = 12;
pub(super) const INVOKE: u64 = 13;
pub(super) const UNREACHABLE: u64 = 15;
pub(super) const PHI: u64 = 16;
pub(super) const ALLOCA: u64 = 19;
pub(super) const LOAD: u64 = 20;
const VA_ARG: u64 = 23;
const EXTRACT_VALUE: u64 = 26;
const INSERT_VALUE: u64 = 27;
const COMPARE: u64 = 28;
pub(super) const SELECT: u64 = 29;
pub(super) const INDIRECT_BRANCH: u64 = 31;
const DEBUG_LOCATION_AGAIN: u64 = 33;
pub(super) const CALL: u64 = 34;
pub(super) const DEBUG_LOCATION: u64 = 35;
const FENCE: u64 = 36;
pub(super) const RESUME: u64 = 39;
const ATOMIC_LOAD: u64 = 41;
pub(super) const GEP: u64 = 43;
pub(super) const STORE: u64 = 44;
const ATOMIC_STORE: u64 = 45;
const COMPARE_EXCHANGE: u64 = 46;
const LANDING_PAD: u64 = 47;
pub(super) const OPERAND_BUNDLE: u64 = 55;
pub(super) const UNARY: u64 = 56;
const FREEZE: u64 = 58;
const ATOMIC_RMW: u64 = 59;
/// Lists the other functions that take the address of one of this function's labels.
pub(super) const BLOCK_ADDRESS_USERS: u64 = 60;
const DEBUG_VALUE: u64 = 61;
const DEBUG_DECLARE: u64 = 62;
const DEBUG_ASSIGN: u64 = 63;
/// A `#dbg_value` that has the value itself in place of its metadata.
const DEBUG_VALUE_SIMPLE: u64 = 64;
const DEBUG_LABEL: u64 = 65;
const DEBUG_DECLARE_VALUE: u64 = 66;

/// The place of a call's flags, which have its calling convention from bit 1 on.
const CALL_FLAGS: usize = 1;
pub(super) const IS_TAIL_CALL: u64 = 1;
pub(super) const HAS_SIGNATURE: u64 = 1 << 15;
const HAS_MATH_FLAGS: u64 = 1 << 17;
/// In an operand bundle, this says that the next field is metadata.
const METADATA_OPERAND: u64 = 1 << 31;

/// Whether the record is an instruction, rather than something that describes one or the function.
pub(super) fn is_instruction(code: u64) -> bool {
    let is_debug_data = matches!(code, DEBUG_LOCATION | DEBUG_LOCATION_AGAIN | DEBUG_VALUE..=DEBUG_DECLARE_VALUE);
    !is_debug_data && !matches!(code, DECLARE_BLOCKS | OPERAND_BUNDLE | BLOCK_ADDRESS_USERS)
}

/// Whether the record is a call that is marked `tail` or `musttail`.
pub(super) fn is_tail_call(record: &Record<'_>) -> bool {
    record.code == CALL && record.field(CALL_FLAGS) & IS_TAIL_CALL != 0
}

/// The layout of a regular record, and whether it gives a value.
fn layout(code: u64) -> Option<(&'static str, bool)> {
    Some(match code {
        DECLARE_BLOCKS => (".", false),
        BINARY | COMPARE => ("vr..", true),
        CAST | LOAD => ("vt..", true),
        EXTRACT_ELEMENT => ("vv", true),
        INSERT_ELEMENT => ("vrv", true),
        SHUFFLE_VECTOR => ("vrr", true),
        RETURN | RESUME => ("v", false),
        BRANCH => ("..r", false),
        SWITCH => ("tr.*a.", false),
        UNREACHABLE | DEBUG_LOCATION_AGAIN => ("", false),
        ALLOCA => ("tta..", true),
        VA_ARG => ("trt", true),
        EXTRACT_VALUE => ("v*.", true),
        INSERT_VALUE => ("vv*.", true),
        SELECT => ("vrv.", true),
        FENCE => (".y", false),
        ATOMIC_LOAD => ("vt...y", true),
        GEP => (".t*v", true),
        STORE => ("vv..", false),
        ATOMIC_STORE => ("vv...y", false),
        COMPARE_EXCHANGE => ("vvr..y...", true),
        LANDING_PAD => ("t..*.v", true),
        UNARY => ("v..", true),
        FREEZE => ("v", true),
        ATOMIC_RMW => ("vv...y.", true),
        DEBUG_VALUE | DEBUG_DECLARE | DEBUG_DECLARE_VALUE => ("MMMM", false),
        DEBUG_ASSIGN => ("MMMMMMM", false),
        DEBUG_VALUE_SIMPLE => ("MMMd", false),
        DEBUG_LABEL => ("MM", false),
        INDIRECT_BRANCH => ("tr*.", false),
        DEBUG_LOCATION => ("..mm...", false),
        BLOCK_ADDRESS_USERS => ("*.", false),
        _ => return None,
    })
}

/// Fills `operands`, and tells whether the record gives a value, whose number would be `own`.
pub(super) fn decode(record: &Record<'_>, own: u64, types: &Types, operands: &mut Vec<Operand>) -> Result<bool> {
    let mut decoder = Decoder::new(&record.fields, own, operands);
    let (rest, gives_value) = match record.code {
        CALL | INVOKE => {
            decoder.follow(match record.code {
                INVOKE => "l...",
                _ if record.field(CALL_FLAGS) & HAS_MATH_FLAGS != 0 => "l..",
                _ => "l.",
            });
            let signature = decoder.rest().first().ok_or_else(|| Error::damaged("a call is cut short"))?;
            let signature = types.signature(*signature)?;
            decoder.follow("tc");
            for &parameter in signature.parameters.iter().take(decoder.rest().len()) {
                decoder.follow(types.argument_layout(parameter)?);
            }
            ("*v", signature.gives_value)
        }
        PHI => {
            decoder.follow("t");
            decoder.repeat("p.", decoder.rest().len() as u64 / 2);
            (".", true)
        }
        OPERAND_BUNDLE => {
            decoder.follow("b");
            while let Some(&next) = decoder.rest().first() {
                decoder.follow(if next == METADATA_OPERAND { ".R" } else { "v" });
            }
            ("", false)
        }
        code => layout(code).ok_or_else(|| unknown("instruction"))?,
    };
    decoder.finish(rest, "instruction").map(|()| gives_value)
}

/// A decoded call.
pub(super) struct CallOperands<'o> {
    pub(super) signature: u64,
    pub(super) callee: u64,
    pub(super) arguments: &'o [Operand],
}

impl<'o> CallOperands<'o> {
    /// Gives `None` for the operands of any other record.
    pub(super) fn of(code: u64, operands: &'o [Operand]) -> Option<Self> {
        if !matches!(code, CALL | INVOKE) {
            return None;
        }
        let place = operands.iter().position(|operand| matches!(operand, Operand::Callee(_)))?;
        match operands[place.checked_sub(1)?..] {
            [Operand::Type(signature), Operand::Callee(callee), ref arguments @ ..] => {
                Some(Self { signature, callee, arguments })
            }
            _ => None,
        }
    }
}
