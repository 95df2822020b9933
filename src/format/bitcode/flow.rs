//! Where the values in one function come from, and what the function does with the addresses of globals.
//!
//! The answers tell what an optimiser could learn about the function if it saw more of the program. Finding them takes
//! a second reading of the body, so it is done only for the functions that a caller asks about.

use foldhash::HashMap;

use super::{
    CONSTANTS_BLOCK_ID, Graph, METADATA_ATTACHMENT_ID, METADATA_BLOCK_ID, attributes,
    branches::{BranchReader, Branches, Input},
    constants::Constants,
    instructions::{
        self, CallOperands, FUNC_CODE_INST_ALLOCA, FUNC_CODE_INST_BINOP, FUNC_CODE_INST_BR, FUNC_CODE_INST_CAST,
        FUNC_CODE_INST_CMP2, FUNC_CODE_INST_GEP, FUNC_CODE_INST_INDIRECTBR, FUNC_CODE_INST_LOAD, FUNC_CODE_INST_PHI,
        FUNC_CODE_INST_RET, FUNC_CODE_INST_STORE, FUNC_CODE_INST_SWITCH, FUNC_CODE_INST_UNOP, FUNC_CODE_INST_VSELECT,
        FUNC_CODE_OPERAND_BUNDLE, POINTER_CASTS,
    },
    layout::Operand,
    metadata::{METADATA_NODE, METADATA_VALUE, Metadata, VALUE_FIELD},
    missing,
    provenance::{Provenance, ProvenanceReader, Step},
    stream::{BlockItem, Record},
    types::{TYPE_CODE_OPAQUE_POINTER, TYPE_CODE_VOID, Type},
};
use crate::base::Result;

/// The kind of attachment that lists all functions that an indirect call can reach.
const CALLEES: &[u8] = b"callees";
/// The prefix of the intrinsics that copy or fill memory. They write through their first argument and read through the
/// others.
const MEMORY_INTRINSICS: &[u8] = b"llvm.mem";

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

/// What a function does with the address of one global.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AddressUse {
    pub(crate) is_loaded: bool,
    pub(crate) is_stored: bool,
    /// Whether some access has an index that is not a constant.
    pub(crate) is_indexed: bool,
    /// Whether the address is used for anything but loads and stores: compared, passed on or itself stored.
    pub(crate) escapes: bool,
}

impl AddressUse {
    /// The uses of both `self` and `other`.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            is_loaded: self.is_loaded || other.is_loaded,
            is_stored: self.is_stored || other.is_stored,
            is_indexed: self.is_indexed || other.is_indexed,
            escapes: self.escapes || other.escapes,
        }
    }
}

/// A direct call, with the provenance of its arguments.
pub(crate) struct FlowCall {
    /// The index of the global that is called.
    pub(crate) callee: usize,
    pub(crate) arguments: Vec<Provenance>,
    /// The index of the basic block that holds the call.
    pub(crate) block: usize,
}

/// What [`Graph::flow`] finds out about one function.
#[derive(Default)]
pub(crate) struct Flow {
    pub(crate) calls: Vec<FlowCall>,
    pub(crate) branches: Branches,
    /// For each parameter, whether some instruction uses it.
    pub(crate) uses_parameter: Vec<bool>,
    /// Whether the parameters are a fixed number of scalars, and the result is a scalar or `void`.
    pub(crate) has_scalar_signature: bool,
    /// Whether the function has a result, and LTO may gain from knowing that no caller uses it. LTO gains nothing if it
    /// drops each such call in any case, and if no parameter dies with the result.
    pub(crate) unused_result_matters: bool,
    /// The uses of each global's address, by the global's index. A direct call of the global does not count as a use.
    pub(crate) addresses: HashMap<usize, AddressUse>,
    /// The globals that the function loads from at a constant offset, and not as volatile memory.
    pub(crate) fixed_loads: Vec<usize>,
    /// The functions that the indirect calls can reach, if LLVM has listed them for every indirect call.
    pub(crate) indirect_callees: Option<Vec<usize>>,
}

/// A pointer into a global.
#[derive(Clone, Copy)]
struct GlobalPointer {
    global: usize,
    /// Whether the offset into the global is not a constant.
    is_indexed: bool,
}

/// Builds a [`Flow`] from a function's records, which it must be given in their order.
struct FlowReader<'g, 'a> {
    graph: &'g Graph<'a>,
    /// Whether the function may have an effect besides its result, or returns a parameter as it is.
    does_more_than_compute: bool,
    /// The function's own constants, which are numbered between its arguments and its results.
    constants: Constants<'a>,
    /// For each result so far, the global that it points into, if any.
    results: Vec<Option<GlobalPointer>>,
    /// The value number of each load's result, by the index of the instruction.
    loads: HashMap<u64, u64>,
    /// The value numbers of the arguments of each call in [`Flow::calls`].
    call_arguments: Vec<Vec<u64>>,
    provenance: ProvenanceReader,
    /// The value numbers of the results that are used before the instruction that gives them, in a loop for instance.
    used_ahead: Vec<u64>,
    /// The indexes of the instructions that call through a pointer.
    indirect_calls: Vec<u64>,
    branches: BranchReader,
    flow: Flow,
}

impl Graph<'_> {
    /// The flow in the function with this index, which must have a body.
    pub(crate) fn flow(&self, function: usize) -> Result<Flow> {
        let body = self.bodies[function].ok_or_else(|| missing("a function's body"))?;
        let function_type = self.module.globals[function].value_type;
        let signature = self.types.signature(function_type)?;
        let parameters = signature.parameters.len();
        let mut reader = FlowReader {
            graph: self,
            does_more_than_compute: false,
            constants: Constants::starting_at(self.constants.end() + parameters as u64),
            results: Vec::new(),
            loads: HashMap::default(),
            call_arguments: Vec::new(),
            provenance: ProvenanceReader::default(),
            used_ahead: Vec::new(),
            indirect_calls: Vec::new(),
            branches: BranchReader::default(),
            flow: Flow { uses_parameter: vec![false; parameters], ..Flow::default() },
        };
        reader.add_parameters(function)?;
        let info = &self.module.block_info;
        let mut metadata = Metadata::starting_at(self.tables()?.metadata.end());
        let mut callee_lists = HashMap::default();
        let mut records = body.reader(info);
        let mut record = Record::default();
        let mut operands = Vec::new();
        let mut instruction_count = 0;
        while let Some(item) = records.next(&mut record)? {
            match item {
                BlockItem::Block(block) if block.id == CONSTANTS_BLOCK_ID => reader.constants.read(&block, info)?,
                BlockItem::Block(block) if block.id == METADATA_BLOCK_ID => metadata.read(&block, info)?,
                BlockItem::Block(block) if block.id == METADATA_ATTACHMENT_ID => {
                    block.reader(info).for_each_record(|attachment| {
                        if let Some((instruction, list)) = self.callee_list(attachment)? {
                            callee_lists.insert(instruction, list);
                        }
                        reader.add_attachments(attachment)
                    })?;
                }
                BlockItem::Block(_) => {}
                BlockItem::Record => {
                    reader.add_record(&record, &mut operands, instruction_count)?;
                    instruction_count += u64::from(instructions::is_instruction(record.code));
                }
            }
        }
        // A use that came before its value was not followed, so an address in that value may have gone anywhere.
        for value in std::mem::take(&mut reader.used_ahead) {
            reader.let_escape(value);
        }
        reader.describe_arguments();
        let lists = reader.indirect_calls.iter().map(|call| self.functions_in(*callee_lists.get(call)?, &metadata));
        let indirect_callees = lists.collect::<Option<Vec<_>>>().map(|lists| lists.concat());
        let branches = reader.branches.finish();
        let only_computes = !reader.does_more_than_compute && branches.are_fixed_and_forward();
        Ok(Flow {
            indirect_callees,
            branches,
            has_scalar_signature: self.is_scalar_signature(function_type)?,
            unused_result_matters: signature.gives_value && !only_computes,
            ..reader.flow
        })
    }

    fn is_scalar_signature(&self, function_type: u64) -> Result<bool> {
        // The fields say whether the function is variadic, and then give the types of its result and its parameters.
        let [0, types @ ..] = &self.types.get(function_type)?.fields[..] else { return Ok(false) };
        let is_allowed = |definition: &Type| definition.is_scalar() || definition.code == TYPE_CODE_VOID;
        Ok(types.iter().all(|&type_id| self.types.get(type_id).is_ok_and(is_allowed)))
    }

    /// The index of an instruction and the number of its `!callees` node, if the attachment record has one.
    fn callee_list(&self, attachment: &Record<'_>) -> Result<Option<(u64, u64)>> {
        let kinds = &self.tables()?.attachment_kinds;
        let Some((&instruction, pairs)) = attachment.fields.split_first() else { return Ok(None) };
        // A record of nothing but pairs is about the function itself.
        if pairs.len() % 2 != 0 {
            return Ok(None);
        }
        let callees = pairs.chunks_exact(2).find(|pair| kinds.get(&pair[0]).is_some_and(|name| name == CALLEES));
        Ok(callees.map(|pair| (instruction, pair[1])))
    }

    /// The indexes of the globals in a metadata tuple, or `None` if the tuple holds anything else.
    fn functions_in(&self, tuple: u64, function_metadata: &Metadata) -> Option<Vec<usize>> {
        let module_metadata = &self.tables().ok()?.metadata;
        let holder = |number: u64| if number < module_metadata.end() { module_metadata } else { function_metadata };
        let function = |member: &u64| {
            let number = member.checked_sub(1)?;
            self.constants.global(holder(number).field(number, METADATA_VALUE, VALUE_FIELD)?)
        };
        holder(tuple).fields_of(tuple, METADATA_NODE)?.iter().map(function).collect()
    }
}

impl<'a> FlowReader<'_, 'a> {
    /// Notes what the types and attributes of the function's parameters say.
    fn add_parameters(&mut self, function: usize) -> Result<()> {
        let graph = self.graph;
        let signature = graph.types.signature(graph.module.globals[function].value_type)?;
        for (position, &type_id) in signature.parameters.iter().enumerate() {
            let value = graph.constants.end() + position as u64;
            let attributes = graph.parameter_attributes(function, position)?;
            let definition = graph.types.get(type_id)?;
            let is_float = definition.is_float();
            let has_ranges = !is_float && definition.code != TYPE_CODE_OPAQUE_POINTER;
            if has_ranges && attributes.into_iter().any(attributes::may_bound) {
                self.provenance.bounded.insert(value);
            }
            self.provenance.steps.push((value, Step::Parameter { is_float }));
        }
        Ok(())
    }

    /// Notes a load whose attachments, such as `!range`, may say something about its result.
    fn add_attachments(&mut self, attachment: &Record<'_>) -> Result<()> {
        let kinds = &self.graph.tables()?.attachment_kinds;
        let is_unbounding = |kind| kinds.get(kind).is_some_and(|name| UNBOUNDING_ATTACHMENTS.contains(&&name[..]));
        if let Some((instruction, pairs)) = attachment.fields.split_first()
            && pairs.len() % 2 == 0
            && !pairs.iter().step_by(2).all(is_unbounding)
        {
            self.provenance.bounded.extend(self.loads.get(instruction));
        }
        Ok(())
    }

    /// Gives the arguments of each call their provenance, once the whole body has been read.
    fn describe_arguments(&mut self) {
        let provenances = self.provenance.finish();
        let provenance = |value| provenances.get(value).copied().unwrap_or(Provenance::Other);
        for (call, arguments) in self.flow.calls.iter_mut().zip(&self.call_arguments) {
            call.arguments = arguments.iter().map(provenance).collect();
        }
    }

    /// Takes in the next record of the body. `index` counts the instructions before it, and `operands` is scratch space.
    fn add_record(&mut self, record: &Record<'_>, operands: &mut Vec<Operand>, index: u64) -> Result<()> {
        let next_value = self.constants.end() + self.results.len() as u64;
        let gives_value = instructions::decode(record, next_value, &self.graph.types, operands)?;
        let result = self.follow(record, operands, index);
        if let Some(step) = self.step(record, operands) {
            self.provenance.steps.push((next_value, step));
        }
        if record.code == FUNC_CODE_INST_LOAD {
            self.loads.insert(index, next_value);
        }
        self.does_more_than_compute |=
            instructions::is_instruction(record.code) && !self.only_computes(record, operands);
        self.branches.follow(record);
        if gives_value {
            self.results.push(result);
            self.branches.add_result(self.inputs(record, operands));
        }
        Ok(())
    }

    /// Notes what one record does with its operands, and returns the global that its result points into, if any. `index`
    /// counts the instructions before the record.
    fn follow(&mut self, record: &Record<'_>, operands: &[Operand], index: u64) -> Option<GlobalPointer> {
        if let Some(call) = CallOperands::of(record.code, operands) {
            self.follow_call(&call, index);
            return None;
        }
        let values: Vec<u64> = operands.iter().filter_map(Operand::value).collect();
        let opcode = operands.iter().find_map(Operand::plain).unwrap_or_default();
        match (record.code, &values[..]) {
            // LLVM marks the shared memory that a kernel must provide with a bundle, which is no real use.
            (FUNC_CODE_OPERAND_BUNDLE, _) => {}
            (FUNC_CODE_INST_LOAD, &[address]) => {
                let source = self.access(address, AddressUse { is_loaded: true, ..AddressUse::default() });
                if !is_volatile_load(record)
                    && let Some(GlobalPointer { global, is_indexed: false }) = source
                {
                    self.flow.fixed_loads.push(global);
                }
            }
            (FUNC_CODE_INST_STORE, &[address, value]) => {
                self.access(address, AddressUse { is_stored: true, ..AddressUse::default() });
                self.let_escape(value);
            }
            (FUNC_CODE_INST_GEP, &[base, ref indexes @ ..]) => {
                indexes.iter().for_each(|&index| self.let_escape(index));
                let pointer = self.use_value(base)?;
                return Some(GlobalPointer { is_indexed: pointer.is_indexed || self.has_variable(indexes), ..pointer });
            }
            (FUNC_CODE_INST_CAST, &[value]) if POINTER_CASTS.contains(&opcode) => return self.use_value(value),
            _ => values.iter().for_each(|&value| self.let_escape(value)),
        }
        None
    }

    /// Notes what a record other than a call tests or stores, and returns how its result comes about, if there is a
    /// [`Step`] for that.
    fn step(&mut self, record: &Record<'_>, operands: &[Operand]) -> Option<Step> {
        let values: Vec<u64> = operands.iter().filter_map(Operand::value).collect();
        let mut numbers = operands.iter().filter_map(Operand::plain);
        let opcode = numbers.next().unwrap_or_default();
        // A load and a cast state the type of their result after that of their operand.
        let stated_type = operands.iter().rev().find_map(|operand| match *operand {
            Operand::Type(type_id) => self.graph.types.get(type_id).ok(),
            _ => None,
        });
        let is_float = stated_type.is_some_and(Type::is_float);
        match (record.code, &values[..]) {
            (FUNC_CODE_INST_LOAD, &[address]) => {
                let global = self.use_value(address).map(|pointer| pointer.global);
                return Some(Step::Load { address, global, is_volatile: is_volatile_load(record), is_float });
            }
            (FUNC_CODE_INST_GEP, &[base, ..]) => return Some(Step::Offset { base }),
            (FUNC_CODE_INST_CAST, &[operand]) => return Some(Step::Cast { opcode, operand, is_float }),
            (FUNC_CODE_INST_BINOP | FUNC_CODE_INST_UNOP, _) => {
                let is_literal =
                    |value: u64| self.constants_holding(value).get(value).is_some_and(|constant| constant.is_plain());
                let operands = values.iter().copied().filter(|&value| !is_literal(value)).collect();
                return Some(Step::Arithmetic { opcode, operands, has_flags: numbers.any(|flags| flags != 0) });
            }
            (FUNC_CODE_INST_CMP2, _) => return Some(Step::Compare { operands: values }),
            (FUNC_CODE_INST_VSELECT, &[if_true, if_false, condition]) => {
                return Some(Step::Select { condition, choices: [if_true, if_false] });
            }
            (FUNC_CODE_INST_BR | FUNC_CODE_INST_SWITCH | FUNC_CODE_INST_INDIRECTBR, &[condition, ..]) => {
                self.add_condition(condition)
            }
            // A bundle may be an assumption about its values.
            (FUNC_CODE_OPERAND_BUNDLE, _) => values.iter().for_each(|&value| self.add_condition(value)),
            (FUNC_CODE_INST_STORE, &[_, value]) => self.provenance.stored.push(value),
            (FUNC_CODE_INST_ALLOCA, _) => self.provenance.has_locals = true,
            _ => {}
        }
        None
    }

    /// Whether one of the values is not a constant.
    fn has_variable(&self, values: &[u64]) -> bool {
        values.iter().any(|&value| self.constants_holding(value).get(value).is_none())
    }

    /// Notes a call, and what it does with its arguments. `index` counts the instructions before it.
    fn follow_call(&mut self, call: &CallOperands<'_>, index: u64) {
        let callee = self.graph.constants.global(call.callee);
        let name = callee.map(|callee| self.graph.module.globals[callee].name).unwrap_or_default();
        let mut arguments = Vec::new();
        for (position, argument) in call.arguments.iter().filter_map(Operand::value).enumerate() {
            if name.starts_with(MEMORY_INTRINSICS) {
                let access = AddressUse { is_stored: position == 0, is_loaded: position != 0, ..AddressUse::default() };
                self.access(argument, access);
            } else {
                self.let_escape(argument);
                arguments.push(argument);
            }
        }
        if name == ASSUME {
            arguments.iter().for_each(|&condition| self.add_condition(condition));
        }
        match callee {
            Some(callee) => {
                self.flow.calls.push(FlowCall { callee, arguments: Vec::new(), block: self.branches.block() });
                self.call_arguments.push(arguments);
            }
            None if self.constants_holding(call.callee).is_assembly(call.callee) => {}
            None => {
                self.let_escape(call.callee);
                self.indirect_calls.push(index);
            }
        }
    }

    /// Notes a value that a branch or an assumption tests.
    fn add_condition(&mut self, value: u64) {
        self.provenance.conditions.push(value);
        // Only code that was never optimised tests a constant, and LTO decides such a test.
        let is_constant = self.constants_holding(value).get(value).is_some();
        self.branches.add_condition(if is_constant { Input::Learnable } else { self.input(value) });
    }

    /// Whether the instruction has no effect, and does not return a parameter.
    fn only_computes(&self, record: &Record<'_>, operands: &[Operand]) -> bool {
        match (record.code, CallOperands::of(record.code, operands)) {
            (_, Some(call)) => self.is_transparent(&call),
            (FUNC_CODE_INST_LOAD, _) => !is_volatile_load(record),
            (FUNC_CODE_INST_RET, _) => {
                !operands.iter().filter_map(Operand::value).any(|value| self.parameter(value).is_some())
            }
            (code, _) => PURE_INSTRUCTIONS.contains(&code),
        }
    }

    /// Whether the call is of one of the [`TRANSPARENT_INTRINSICS`].
    fn is_transparent(&self, call: &CallOperands<'_>) -> bool {
        let Some(callee) = self.graph.constants.global(call.callee) else { return false };
        let name = self.graph.module.globals[callee].name;
        TRANSPARENT_INTRINSICS.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }

    /// What LTO may work out the record's result from.
    fn inputs(&self, record: &Record<'_>, operands: &[Operand]) -> Vec<Input> {
        let inputs = match CallOperands::of(record.code, operands) {
            Some(call) if self.is_transparent(&call) => call.arguments,
            // Once it has promoted a callee's arguments, LTO may see what a local holds.
            None if record.code != FUNC_CODE_INST_ALLOCA => operands,
            _ => return vec![Input::Learnable],
        };
        inputs.iter().filter_map(Operand::value).map(|value| self.input(value)).collect()
    }

    fn input(&self, value: u64) -> Input {
        if let Some(result) = value.checked_sub(self.constants.end()) {
            return Input::Result(usize::try_from(result).unwrap_or(usize::MAX));
        }
        let is_literal = self.constants_holding(value).get(value).is_some_and(|constant| constant.is_plain());
        if is_literal || self.parameter(value).is_some() { Input::Opaque } else { Input::Learnable }
    }

    /// The position of the parameter that has this value number, if there is one.
    fn parameter(&self, value: u64) -> Option<usize> {
        let position = usize::try_from(value.checked_sub(self.graph.constants.end())?).ok()?;
        (position < self.flow.uses_parameter.len()).then_some(position)
    }

    /// Notes a use of the value, and returns the global that it points into, if any.
    fn use_value(&mut self, value: u64) -> Option<GlobalPointer> {
        if let Some(parameter) = self.parameter(value) {
            self.flow.uses_parameter[parameter] = true;
            return None;
        }
        let Some(result) = value.checked_sub(self.constants.end()) else {
            return self.constant_pointer(value);
        };
        let known = usize::try_from(result).ok().and_then(|result| self.results.get(result));
        known.copied().unwrap_or_else(|| {
            self.used_ahead.push(value);
            None
        })
    }

    /// The global that a constant points into, through casts and offsets. Any other address in the constant is noted as
    /// escaping.
    fn constant_pointer(&mut self, constant: u64) -> Option<GlobalPointer> {
        let mut pointer = None;
        let mut pending = vec![(constant, true)];
        let mut seen = foldhash::HashSet::default();
        let mut operands = Vec::new();
        while let Some((value, is_base)) = pending.pop() {
            match self.graph.constants.global(value) {
                Some(global) if is_base => pointer = Some(GlobalPointer { global, is_indexed: false }),
                Some(global) => self.flow.addresses.entry(global).or_default().escapes = true,
                None => {
                    let compound = self.constants_holding(value).get(value).filter(|constant| !constant.is_plain());
                    let Some(compound) = compound else { continue };
                    if seen.insert((value, is_base)) && compound.decode(&mut operands).is_ok() {
                        let keeps_base = is_base && compound.moves_pointer();
                        let inner = operands.iter().filter_map(Operand::value).enumerate();
                        pending.extend(inner.map(|(position, value)| (value, keeps_base && position == 0)));
                    }
                }
            }
        }
        pointer
    }

    /// The module's constants or the function's, whichever would hold this value number.
    fn constants_holding(&self, constant: u64) -> &Constants<'a> {
        if constant < self.graph.constants.end() { &self.graph.constants } else { &self.constants }
    }

    /// Notes a use of the global that `address` points into, if there is one, and returns that pointer.
    fn access(&mut self, address: u64, kind: AddressUse) -> Option<GlobalPointer> {
        let pointer = self.use_value(address);
        if let Some(GlobalPointer { global, is_indexed }) = pointer {
            let uses = self.flow.addresses.entry(global).or_default();
            *uses = uses.and(AddressUse { is_indexed, ..kind });
        }
        pointer
    }

    /// Notes a use of the value that is neither a load from it nor a store to it.
    fn let_escape(&mut self, value: u64) {
        self.access(value, AddressUse { escapes: true, ..AddressUse::default() });
    }
}

fn is_volatile_load(load: &Record<'_>) -> bool {
    load.fields.last().is_some_and(|&flag| flag != 0)
}
