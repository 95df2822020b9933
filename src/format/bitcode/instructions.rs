//! The records in a function's body, and their [layouts](super::layout).
//!
//! An instruction names a value by its distance from the number that the instruction's own result would get, so a
//! reader must count the results. A debug location and debug records follow the instruction that they belong to.
//!
//! A *record* is a code and a list of numbers, its *fields*. A *layout* is a string with one letter for each field,
//! which says what the field refers to. The readers and the writer of function bodies call [`decode`] on each record.

use super::{
    layout::{Decoder, Operand},
    stream::Record,
    types::Types,
    unknown,
};
use crate::base::{Error, Result};

// The codes of the records, from `LLVMBitCodes.h`.
pub(super) const FUNC_CODE_DECLAREBLOCKS: u64 = 1;
pub(super) const FUNC_CODE_INST_BINOP: u64 = 2;
pub(super) const FUNC_CODE_INST_CAST: u64 = 3;
const FUNC_CODE_INST_EXTRACTELT: u64 = 6;
const FUNC_CODE_INST_INSERTELT: u64 = 7;
const FUNC_CODE_INST_SHUFFLEVEC: u64 = 8;
pub(super) const FUNC_CODE_INST_RET: u64 = 10;
pub(super) const FUNC_CODE_INST_BR: u64 = 11;
pub(super) const FUNC_CODE_INST_SWITCH: u64 = 12;
pub(super) const FUNC_CODE_INST_INVOKE: u64 = 13;
pub(super) const FUNC_CODE_INST_UNREACHABLE: u64 = 15;
pub(super) const FUNC_CODE_INST_PHI: u64 = 16;
pub(super) const FUNC_CODE_INST_ALLOCA: u64 = 19;
pub(super) const FUNC_CODE_INST_LOAD: u64 = 20;
const FUNC_CODE_INST_VAARG: u64 = 23;
const FUNC_CODE_INST_EXTRACTVAL: u64 = 26;
const FUNC_CODE_INST_INSERTVAL: u64 = 27;
pub(super) const FUNC_CODE_INST_CMP2: u64 = 28;
pub(super) const FUNC_CODE_INST_VSELECT: u64 = 29;
pub(super) const FUNC_CODE_INST_INDIRECTBR: u64 = 31;
const FUNC_CODE_DEBUG_LOC_AGAIN: u64 = 33;
pub(super) const FUNC_CODE_INST_CALL: u64 = 34;
pub(super) const FUNC_CODE_DEBUG_LOC: u64 = 35;
const FUNC_CODE_INST_FENCE: u64 = 36;
pub(super) const FUNC_CODE_INST_RESUME: u64 = 39;
pub(super) const FUNC_CODE_INST_LOADATOMIC: u64 = 41;
pub(super) const FUNC_CODE_INST_GEP: u64 = 43;
pub(super) const FUNC_CODE_INST_STORE: u64 = 44;
const FUNC_CODE_INST_STOREATOMIC: u64 = 45;
const FUNC_CODE_INST_CMPXCHG: u64 = 46;
const FUNC_CODE_INST_LANDINGPAD: u64 = 47;
pub(super) const FUNC_CODE_OPERAND_BUNDLE: u64 = 55;
pub(super) const FUNC_CODE_INST_UNOP: u64 = 56;
pub(super) const FUNC_CODE_INST_FREEZE: u64 = 58;
const FUNC_CODE_INST_ATOMICRMW: u64 = 59;
/// This record lists the other functions that take the address of one of this function's basic blocks.
pub(super) const FUNC_CODE_BLOCKADDR_USERS: u64 = 60;
const FUNC_CODE_DEBUG_RECORD_VALUE: u64 = 61;
const FUNC_CODE_DEBUG_RECORD_DECLARE: u64 = 62;
const FUNC_CODE_DEBUG_RECORD_ASSIGN: u64 = 63;
/// A `#dbg_value` that has the value itself in place of its metadata.
const FUNC_CODE_DEBUG_RECORD_VALUE_SIMPLE: u64 = 64;
const FUNC_CODE_DEBUG_RECORD_LABEL: u64 = 65;
const FUNC_CODE_DEBUG_RECORD_DECLARE_VALUE: u64 = 66;

// The opcodes of binary operators.
pub(super) const BINOP_ADD: u64 = 0;
pub(super) const BINOP_SUB: u64 = 1;
pub(super) const BINOP_MUL: u64 = 2;
/// The four divisions and remainders have the opcodes from this one to [`BINOP_SREM`].
pub(super) const BINOP_UDIV: u64 = 3;
pub(super) const BINOP_SREM: u64 = 6;
pub(super) const BINOP_XOR: u64 = 12;

// The opcodes of casts, in instructions and in constants.
pub(super) const CAST_TRUNC: u64 = 0;
pub(super) const CAST_UITOFP: u64 = 5;
pub(super) const CAST_SITOFP: u64 = 6;
pub(super) const CAST_FPTRUNC: u64 = 7;
pub(super) const CAST_FPEXT: u64 = 8;
pub(super) const CAST_INTTOPTR: u64 = 10;
pub(super) const CAST_BITCAST: u64 = 11;
pub(super) const CAST_ADDRSPACECAST: u64 = 12;
/// The casts that give another pointer to the same place.
pub(super) const POINTER_CASTS: [u64; 2] = [CAST_BITCAST, CAST_ADDRSPACECAST];

/// The index of the field that holds a call's flags and its calling convention.
const CALL_FLAGS_FIELD: usize = 1;
/// This flag marks a call as `tail` or `musttail`.
pub(super) const CALL_TAIL: u64 = 1;
/// The calling convention starts at this bit of a call's flags.
pub(super) const CALL_CCONV_SHIFT: u64 = 1;
/// This flag says that the call states the callee's signature.
pub(super) const CALL_EXPLICIT_TYPE: u64 = 1 << 15;
/// This flag says that a field of fast-math flags follows.
const CALL_FMF: u64 = 1 << 17;
/// In an operand bundle, a field with this value says that the next field is metadata.
const OB_METADATA: u64 = 1 << 31;

/// Whether the record is an instruction, rather than something that describes one or the function.
pub(super) fn is_instruction(code: u64) -> bool {
    let is_debug_location = matches!(code, FUNC_CODE_DEBUG_LOC | FUNC_CODE_DEBUG_LOC_AGAIN);
    let is_debug_record = matches!(code, FUNC_CODE_DEBUG_RECORD_VALUE..=FUNC_CODE_DEBUG_RECORD_DECLARE_VALUE);
    let is_debug_data = is_debug_location || is_debug_record;
    !is_debug_data && !matches!(code, FUNC_CODE_DECLAREBLOCKS | FUNC_CODE_OPERAND_BUNDLE | FUNC_CODE_BLOCKADDR_USERS)
}

/// Whether the record is a call that is marked `tail` or `musttail`.
pub(super) fn is_tail_call(record: &Record<'_>) -> bool {
    record.code == FUNC_CODE_INST_CALL && record.field(CALL_FLAGS_FIELD) & CALL_TAIL != 0
}

/// The layout of a record whose code alone decides it, and whether the record gives a value.
///
/// In short, `v` and `r` are values by their distance, `a` is a value by its number, `t` is a type, `y` is a
/// synchronisation scope, `M` and `m` are metadata, `.` is a plain number, and what follows `*` repeats.
/// [`super::layout`] explains these and the rarer letters.
fn layout(code: u64) -> Option<(&'static str, bool)> {
    Some(match code {
        FUNC_CODE_DECLAREBLOCKS => (".", false),
        FUNC_CODE_INST_BINOP | FUNC_CODE_INST_CMP2 => ("vr..", true),
        FUNC_CODE_INST_CAST | FUNC_CODE_INST_LOAD => ("vt..", true),
        FUNC_CODE_INST_EXTRACTELT => ("vv", true),
        FUNC_CODE_INST_INSERTELT => ("vrv", true),
        FUNC_CODE_INST_SHUFFLEVEC => ("vrr", true),
        FUNC_CODE_INST_RET | FUNC_CODE_INST_RESUME => ("v", false),
        FUNC_CODE_INST_BR => ("..r", false),
        FUNC_CODE_INST_SWITCH => ("tr.*a.", false),
        FUNC_CODE_INST_UNREACHABLE | FUNC_CODE_DEBUG_LOC_AGAIN => ("", false),
        FUNC_CODE_INST_ALLOCA => ("tta..", true),
        FUNC_CODE_INST_VAARG => ("trt", true),
        FUNC_CODE_INST_EXTRACTVAL => ("v*.", true),
        FUNC_CODE_INST_INSERTVAL => ("vv*.", true),
        FUNC_CODE_INST_VSELECT => ("vrv.", true),
        FUNC_CODE_INST_FENCE => (".y", false),
        FUNC_CODE_INST_LOADATOMIC => ("vt...y", true),
        FUNC_CODE_INST_GEP => (".t*v", true),
        FUNC_CODE_INST_STORE => ("vv..", false),
        FUNC_CODE_INST_STOREATOMIC => ("vv...y", false),
        FUNC_CODE_INST_CMPXCHG => ("vvr..y...", true),
        FUNC_CODE_INST_LANDINGPAD => ("t..*.v", true),
        FUNC_CODE_INST_UNOP => ("v..", true),
        FUNC_CODE_INST_FREEZE => ("v", true),
        FUNC_CODE_INST_ATOMICRMW => ("vv...y.", true),
        FUNC_CODE_DEBUG_RECORD_VALUE | FUNC_CODE_DEBUG_RECORD_DECLARE | FUNC_CODE_DEBUG_RECORD_DECLARE_VALUE => {
            ("MMMM", false)
        }
        FUNC_CODE_DEBUG_RECORD_ASSIGN => ("MMMMMMM", false),
        FUNC_CODE_DEBUG_RECORD_VALUE_SIMPLE => ("MMMd", false),
        FUNC_CODE_DEBUG_RECORD_LABEL => ("MM", false),
        FUNC_CODE_INST_INDIRECTBR => ("tr*.", false),
        FUNC_CODE_DEBUG_LOC => ("..mm...", false),
        FUNC_CODE_BLOCKADDR_USERS => ("*.", false),
        _ => return None,
    })
}

/// Fills `operands` with one operand for each field, and tells whether the record gives a value. `next_value` is the
/// number that such a value would get.
pub(super) fn decode(record: &Record<'_>, next_value: u64, types: &Types, operands: &mut Vec<Operand>) -> Result<bool> {
    let mut decoder = Decoder::new(&record.fields, next_value, operands);
    let (remaining_layout, gives_value) = match record.code {
        FUNC_CODE_INST_CALL | FUNC_CODE_INST_INVOKE => {
            // The list of attributes (`l`) and the flags come first. An `invoke` adds its two successors. The
            // signature (`t`) and the callee (`c`) follow.
            decoder.follow(match record.code {
                FUNC_CODE_INST_INVOKE => "l...",
                _ if record.field(CALL_FLAGS_FIELD) & CALL_FMF != 0 => "l..",
                _ => "l.",
            });
            let signature_id = decoder.rest().first().ok_or_else(|| Error::damaged("a call is cut short"))?;
            let signature = types.signature(*signature_id)?;
            decoder.follow("tc");
            for &parameter in signature.parameters.iter().take(decoder.rest().len()) {
                decoder.follow(types.argument_layout(parameter)?);
            }
            // Any further fields are the arguments of a variadic function.
            ("*v", signature.gives_value)
        }
        FUNC_CODE_INST_PHI => {
            // The type is followed by pairs of a value (`p`, a signed distance) and a block, and perhaps by flags.
            decoder.follow("t");
            decoder.repeat("p.", decoder.rest().len() as u64 / 2);
            (".", true)
        }
        FUNC_CODE_OPERAND_BUNDLE => {
            // The bundle's tag (`b`) is followed by values, or by metadata that is stored as a distance (`R`).
            decoder.follow("b");
            while let Some(&next) = decoder.rest().first() {
                decoder.follow(if next == OB_METADATA { ".R" } else { "v" });
            }
            ("", false)
        }
        code => layout(code).ok_or_else(|| unknown("instruction"))?,
    };
    decoder.finish(remaining_layout, "instruction").map(|()| gives_value)
}

/// The operands of a `call` or `invoke`.
pub(super) struct CallOperands<'o> {
    /// The number of the function type that the call states.
    pub(super) signature: u64,
    /// The value number of what is called.
    pub(super) callee: u64,
    pub(super) arguments: &'o [Operand],
}

impl<'o> CallOperands<'o> {
    /// Picks a call's parts out of a decoded record, or returns `None` if the record is no call.
    pub(super) fn of(code: u64, operands: &'o [Operand]) -> Option<Self> {
        if !matches!(code, FUNC_CODE_INST_CALL | FUNC_CODE_INST_INVOKE) {
            return None;
        }
        let callee_index = operands.iter().position(|operand| matches!(operand, Operand::Callee(_)))?;
        match operands[callee_index.checked_sub(1)?..] {
            [Operand::Type(signature), Operand::Callee(callee), ref arguments @ ..] => {
                Some(Self { signature, callee, arguments })
            }
            _ => None,
        }
    }
}
