//! Finds what a function's parameters, its result and the arguments of its calls may be.
//!
//! An incremental link asks this about a *helper*, a small function that jobs copy, and about the helper's callers.
//! This file turns instructions into the steps and conditions from which [`super::provenance`] and [`super::branches`]
//! draw their conclusions.

use foldhash::HashMap;

use super::{
    super::{
        Graph, attributes,
        instructions::{
            self, CallOperands, FUNC_CODE_INST_ALLOCA, FUNC_CODE_INST_BINOP, FUNC_CODE_INST_BR, FUNC_CODE_INST_CAST,
            FUNC_CODE_INST_CMP2, FUNC_CODE_INST_GEP, FUNC_CODE_INST_INDIRECTBR, FUNC_CODE_INST_LOAD,
            FUNC_CODE_INST_PHI, FUNC_CODE_INST_RET, FUNC_CODE_INST_STORE, FUNC_CODE_INST_SWITCH, FUNC_CODE_INST_UNOP,
            FUNC_CODE_INST_VSELECT, FUNC_CODE_OPERAND_BUNDLE,
        },
        layout::Operand,
        types::{TYPE_CODE_OPAQUE_POINTER, TYPE_CODE_VOID, Type},
    },
    branches::{BranchReader, Branches, Learnability},
    provenance::{Provenance, ProvenanceReader, ValueStep},
    values::{BodyRecord, FunctionValues},
};
use crate::base::Result;

/// The intrinsic that tells LLVM that a condition holds.
const ASSUME: &[u8] = b"llvm.assume";
/// The prefixes of the intrinsics that have no effect, and about whose result LTO learns only through their arguments.
const TRANSPARENT_INTRINSICS: [&str; 14] = [
    "llvm.amdgcn.workitem.id.",
    "llvm.amdgcn.workgroup.id.",
    "llvm.amdgcn.dispatch.ptr",
    "llvm.amdgcn.implicitarg.ptr",
    "llvm.nvvm.read.ptx.sreg.",
    "llvm.abs.",
    "llvm.smin.",
    "llvm.smax.",
    "llvm.umin.",
    "llvm.umax.",
    "llvm.fabs.",
    "llvm.fmuladd.",
    "llvm.minnum.",
    "llvm.maxnum.",
];
/// The kinds of attachment that say nothing about the value that a load gives.
const UNBOUNDING_ATTACHMENTS: [&[u8]; 8] = [
    b"tbaa",
    b"tbaa.struct",
    b"alias.scope",
    b"noalias",
    b"noundef",
    b"nontemporal",
    b"invariant.load",
    b"llvm.access.group",
];

/// The instructions, other than loads, calls and returns, that are known to have no effect but their result or a jump.
const PURE_INSTRUCTIONS: [u64; 9] = [
    FUNC_CODE_INST_BINOP,
    FUNC_CODE_INST_UNOP,
    FUNC_CODE_INST_CAST,
    FUNC_CODE_INST_CMP2,
    FUNC_CODE_INST_VSELECT,
    FUNC_CODE_INST_GEP,
    FUNC_CODE_INST_PHI,
    FUNC_CODE_INST_BR,
    FUNC_CODE_INST_SWITCH,
];

/// A direct call, with the provenance of its arguments.
pub(crate) struct FlowCall {
    /// The index of the global that is called.
    pub(crate) callee: usize,
    pub(crate) arguments: Vec<Provenance>,
    /// The index of the basic block that holds the call.
    pub(crate) block: usize,
}

/// What is known of a function's parameters and result, and of what it passes to the functions that it calls.
pub(crate) struct ArgumentFlow {
    pub(crate) calls: Vec<FlowCall>,
    pub(crate) branches: Branches,
    /// For each parameter, whether some instruction uses it.
    pub(crate) uses_parameter: Vec<bool>,
    /// Whether the parameters are a fixed number of scalars, and the result is a scalar or `void`.
    pub(crate) has_scalar_signature: bool,
    /// Whether the function has a result, and LTO may gain from knowing that no caller uses it. LTO gains nothing if it
    /// drops each such call in any case, and if no parameter dies with the result.
    pub(crate) unused_result_matters: bool,
}

/// Builds an [`ArgumentFlow`] from a function's records, which it must be given in their order.
#[derive(Default)]
pub(super) struct ArgumentReader {
    /// The direct calls. Their arguments get a provenance once the whole body has been read.
    calls: Vec<FlowCall>,
    /// The value numbers of the arguments of each of the `calls`.
    call_arguments: Vec<Vec<u64>>,
    /// For each parameter, whether some instruction uses it.
    uses_parameter: Vec<bool>,
    /// Whether the function may have an effect besides its result, or returns a parameter as it is.
    does_more_than_compute: bool,
    /// The value number of each load's result, by the index of the instruction.
    loads: HashMap<u64, u64>,
    provenance: ProvenanceReader,
    branches: BranchReader,
}

impl ArgumentReader {
    /// Starts with what the types and attributes of the function's parameters say.
    pub(super) fn new(graph: &Graph<'_>, function: usize) -> Result<Self> {
        let signature = graph.types.signature(graph.module.globals[function].value_type)?;
        let mut provenance = ProvenanceReader::default();
        for (position, &type_id) in signature.parameters.iter().enumerate() {
            let value = graph.constants.end() + position as u64;
            let attributes = graph.parameter_attributes(function, position)?;
            let definition = graph.types.get(type_id)?;
            let is_float = definition.is_float();
            let has_ranges = !is_float && definition.code != TYPE_CODE_OPAQUE_POINTER;
            if has_ranges && attributes.into_iter().any(attributes::may_bound) {
                provenance.bounded.insert(value);
            }
            provenance.steps.push((value, ValueStep::Parameter { is_float }));
        }
        Ok(Self { uses_parameter: vec![false; signature.parameters.len()], provenance, ..Self::default() })
    }

    /// Takes in the next record of the body. `loaded_global` is the global that the record loads from, if any.
    pub(super) fn add_record(
        &mut self,
        values: &FunctionValues<'_, '_>,
        record: &BodyRecord<'_>,
        loaded_global: Option<usize>,
    ) {
        // An operand bundle does not count as a use of a parameter.
        if record.code() != FUNC_CODE_OPERAND_BUNDLE {
            let callee = record.call().map(|call| call.callee);
            for parameter in record.values().chain(callee).filter_map(|value| values.parameter(value)) {
                self.uses_parameter[parameter] = true;
            }
        }
        if let Some(call) = record.call() {
            self.add_call(values, &call);
        } else if let Some(step) = self.step(values, record, loaded_global) {
            self.provenance.steps.push((record.next_value, step));
        }
        if record.code() == FUNC_CODE_INST_LOAD {
            self.loads.insert(record.index, record.next_value);
        }
        self.does_more_than_compute |= instructions::is_instruction(record.code()) && !only_computes(values, record);
        self.branches.follow(record.record);
        if record.gives_value {
            self.branches.add_result(inputs(values, record));
        }
    }

    /// Takes in an attachment of the instruction with this index. `kind` is the attachment's name. One such as `!range`
    /// may say something about the result of a load.
    pub(super) fn add_attachment(&mut self, instruction: u64, kind: Option<&[u8]>) {
        if !kind.is_some_and(|name| UNBOUNDING_ATTACHMENTS.contains(&name)) {
            self.provenance.bounded.extend(self.loads.get(&instruction));
        }
    }

    pub(super) fn finish(mut self, graph: &Graph<'_>, function: usize) -> Result<ArgumentFlow> {
        let provenances = self.provenance.finish();
        let provenance = |value| provenances.get(value).copied().unwrap_or(Provenance::Other);
        for (call, arguments) in self.calls.iter_mut().zip(&self.call_arguments) {
            call.arguments = arguments.iter().map(provenance).collect();
        }
        let function_type = graph.module.globals[function].value_type;
        let branches = self.branches.finish();
        let only_computes = !self.does_more_than_compute && branches.are_fixed_and_forward();
        Ok(ArgumentFlow {
            calls: self.calls,
            branches,
            uses_parameter: self.uses_parameter,
            has_scalar_signature: graph.is_scalar_signature(function_type)?,
            unused_result_matters: graph.types.signature(function_type)?.gives_value && !only_computes,
        })
    }

    /// Notes a direct call with its arguments, and the condition of an assumption.
    fn add_call(&mut self, values: &FunctionValues<'_, '_>, call: &CallOperands<'_>) {
        let Some(callee) = values.graph.constants.global(call.callee) else { return };
        let arguments: Vec<u64> = call.arguments.iter().filter_map(Operand::value).collect();
        if values.callee_name(call) == ASSUME {
            arguments.iter().for_each(|&condition| self.add_condition(values, condition));
        }
        self.calls.push(FlowCall { callee, arguments: Vec::new(), block: self.branches.block() });
        self.call_arguments.push(arguments);
    }

    /// Notes what a record other than a call tests or stores, and returns how its result comes about, if there is a
    /// [`ValueStep`] for that.
    fn step(
        &mut self,
        values: &FunctionValues<'_, '_>,
        record: &BodyRecord<'_>,
        loaded_global: Option<usize>,
    ) -> Option<ValueStep> {
        let operands: Vec<u64> = record.values().collect();
        let mut numbers = record.operands.iter().filter_map(Operand::plain);
        let opcode = numbers.next().unwrap_or_default();
        // A load and a cast state the type of their result after that of their operand.
        let stated_type = record.operands.iter().rev().find_map(|operand| match *operand {
            Operand::Type(type_id) => values.graph.types.get(type_id).ok(),
            _ => None,
        });
        let is_float = stated_type.is_some_and(Type::is_float);
        match (record.code(), &operands[..]) {
            (FUNC_CODE_INST_LOAD, &[address]) => {
                let is_volatile = record.is_volatile_load();
                return Some(ValueStep::Load { address, global: loaded_global, is_volatile, is_float });
            }
            (FUNC_CODE_INST_GEP, &[base, ..]) => return Some(ValueStep::Offset { base }),
            (FUNC_CODE_INST_CAST, &[operand]) => return Some(ValueStep::Cast { opcode, operand, is_float }),
            (FUNC_CODE_INST_BINOP | FUNC_CODE_INST_UNOP, _) => {
                let operands = operands.into_iter().filter(|&value| !values.is_literal(value)).collect();
                return Some(ValueStep::Arithmetic { opcode, operands, has_flags: numbers.any(|flags| flags != 0) });
            }
            (FUNC_CODE_INST_CMP2, _) => return Some(ValueStep::Compare { operands }),
            (FUNC_CODE_INST_VSELECT, &[if_true, if_false, condition]) => {
                return Some(ValueStep::Select { condition, choices: [if_true, if_false] });
            }
            (FUNC_CODE_INST_BR | FUNC_CODE_INST_SWITCH | FUNC_CODE_INST_INDIRECTBR, &[condition, ..]) => {
                self.add_condition(values, condition)
            }
            // An operand bundle may be an assumption about its values.
            (FUNC_CODE_OPERAND_BUNDLE, _) => operands.iter().for_each(|&value| self.add_condition(values, value)),
            (FUNC_CODE_INST_STORE, &[_, value]) => self.provenance.stored.push(value),
            (FUNC_CODE_INST_ALLOCA, _) => self.provenance.has_locals = true,
            _ => {}
        }
        None
    }

    /// Notes a value that a branch or an assumption tests.
    fn add_condition(&mut self, values: &FunctionValues<'_, '_>, value: u64) {
        self.provenance.conditions.push(value);
        // Only code that was never optimised tests a constant, and LTO decides such a test.
        self.branches.add_condition(if values.is_constant(value) {
            Learnability::Learnable
        } else {
            input(values, value)
        });
    }
}

impl Graph<'_> {
    fn is_scalar_signature(&self, function_type: u64) -> Result<bool> {
        // The fields say whether the function is variadic, and then give the types of its result and its parameters.
        let [0, types @ ..] = &self.types.get(function_type)?.fields[..] else { return Ok(false) };
        let is_allowed = |definition: &Type| definition.is_scalar() || definition.code == TYPE_CODE_VOID;
        Ok(types.iter().all(|&type_id| self.types.get(type_id).is_ok_and(is_allowed)))
    }
}

/// Whether the instruction has no effect, and does not return a parameter.
fn only_computes(values: &FunctionValues<'_, '_>, record: &BodyRecord<'_>) -> bool {
    match (record.code(), record.call()) {
        (_, Some(call)) => is_transparent(values, &call),
        (FUNC_CODE_INST_LOAD, _) => !record.is_volatile_load(),
        (FUNC_CODE_INST_RET, _) => !record.values().any(|value| values.parameter(value).is_some()),
        (code, _) => PURE_INSTRUCTIONS.contains(&code),
    }
}

/// Whether the call is of one of the [`TRANSPARENT_INTRINSICS`].
fn is_transparent(values: &FunctionValues<'_, '_>, call: &CallOperands<'_>) -> bool {
    let name = values.callee_name(call);
    TRANSPARENT_INTRINSICS.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// What LTO may work out the record's result from.
fn inputs(values: &FunctionValues<'_, '_>, record: &BodyRecord<'_>) -> Vec<Learnability> {
    let inputs = match record.call() {
        Some(call) if is_transparent(values, &call) => call.arguments,
        // Once it has promoted a callee's arguments, LTO may see what a local holds.
        None if record.code() != FUNC_CODE_INST_ALLOCA => record.operands,
        _ => return vec![Learnability::Learnable],
    };
    inputs.iter().filter_map(Operand::value).map(|value| input(values, value)).collect()
}

fn input(values: &FunctionValues<'_, '_>, value: u64) -> Learnability {
    match values.result(value) {
        Some(result) => Learnability::Result(result),
        None if values.is_literal(value) || values.parameter(value).is_some() => Learnability::Opaque,
        None => Learnability::Learnable,
    }
}
