//! The numbering of the values in one function, and the instructions that use them.
//!
//! The module's globals and constants come first. The function's parameters follow, then its own constants, and then
//! the results of its instructions.

use super::super::{Graph, constants::Constants, instructions::CallOperands, layout::Operand, stream::Record};

/// Tells what a value number stands for in one function.
pub(super) struct FunctionValues<'g, 'a> {
    pub(super) graph: &'g Graph<'a>,
    pub(super) parameter_count: usize,
    /// The function's own constants.
    pub(super) constants: Constants<'a>,
}

impl<'a> FunctionValues<'_, 'a> {
    /// The position of the parameter that has this value number, if there is one.
    pub(super) fn parameter(&self, value: u64) -> Option<usize> {
        let position = usize::try_from(value.checked_sub(self.graph.constants.end())?).ok()?;
        (position < self.parameter_count).then_some(position)
    }

    /// The position of the value among the results of the function's instructions, if it is such a result.
    pub(super) fn result(&self, value: u64) -> Option<usize> {
        let position = value.checked_sub(self.constants.end())?;
        Some(usize::try_from(position).unwrap_or(usize::MAX))
    }

    /// The module's constants or the function's, whichever would hold this value number.
    pub(super) fn constants_holding(&self, constant: u64) -> &Constants<'a> {
        if constant < self.graph.constants.end() { &self.graph.constants } else { &self.constants }
    }

    pub(super) fn is_constant(&self, value: u64) -> bool {
        self.constants_holding(value).get(value).is_some()
    }

    /// Whether the value is a constant that refers to no other value.
    pub(super) fn is_literal(&self, value: u64) -> bool {
        self.constants_holding(value).get(value).is_some_and(|constant| constant.is_plain())
    }

    /// The name of the global that the call names, which is empty if the call is not a direct one.
    pub(super) fn callee_name(&self, call: &CallOperands<'_>) -> &'a [u8] {
        let callee = self.graph.constants.global(call.callee);
        callee.map(|callee| self.graph.module.globals[callee].name).unwrap_or_default()
    }
}

/// A decoded record of a function's body. A few such records, such as operand bundles, are not instructions to LLVM.
pub(super) struct BodyRecord<'r> {
    pub(super) record: &'r Record<'r>,
    pub(super) operands: &'r [Operand],
    /// The number of instructions before the record. Attachments of metadata name an instruction by this index.
    pub(super) index: u64,
    /// The value number that the next result gets, which is the record's own result if it has one.
    pub(super) next_value: u64,
    pub(super) gives_value: bool,
}

impl BodyRecord<'_> {
    pub(super) fn code(&self) -> u64 {
        self.record.code
    }

    /// The value numbers among the operands, without the callee of a call.
    pub(super) fn values(&self) -> impl Iterator<Item = u64> {
        self.operands.iter().filter_map(Operand::value)
    }

    /// The callee and the arguments, if the record is a call.
    pub(super) fn call(&self) -> Option<CallOperands<'_>> {
        CallOperands::of(self.code(), self.operands)
    }

    /// Whether the record, which must be a load, reads volatile memory.
    pub(super) fn is_volatile_load(&self) -> bool {
        self.record.fields.last().is_some_and(|&flag| flag != 0)
    }
}
