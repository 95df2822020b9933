//! Where the values in one function come from, and what the function does with the addresses of globals.
//!
//! The answers tell what an optimiser could learn about the function if it saw more of the program. Finding them takes
//! a second reading of the body, so it is done only for the functions that a caller asks about.

use foldhash::HashMap;

use super::{
    CONSTANTS_BLOCK_ID, Graph, METADATA_ATTACHMENT_ID, METADATA_BLOCK_ID,
    branches::{BranchReader, Branches, Dependence, DependenceSource},
    constants::Constants,
    instructions::{
        self, BINOP_ADD, BINOP_MUL, BINOP_SUB, BINOP_XOR, CAST_SEXT, CAST_ZEXT, CallOperands, FUNC_CODE_INST_BINOP,
        FUNC_CODE_INST_CAST, FUNC_CODE_INST_GEP, FUNC_CODE_INST_LOAD, FUNC_CODE_INST_PHI, FUNC_CODE_INST_STORE,
        FUNC_CODE_INST_UNOP, FUNC_CODE_INST_VSELECT, FUNC_CODE_OPERAND_BUNDLE, POINTER_CASTS,
    },
    layout::Operand,
    metadata::{METADATA_NODE, METADATA_VALUE, Metadata, VALUE_FIELD},
    missing,
    stream::{BlockItem, Record},
};
use crate::base::Result;

/// The kind of attachment that lists all functions that an indirect call can reach.
const CALLEES: &[u8] = b"callees";
/// The prefix of the intrinsics that copy or fill memory. They write through their first argument and read through the
/// others.
const MEMORY_INTRINSICS: &[u8] = b"llvm.mem";

/// The binary operators whose result can be anything if one operand can.
const RANGE_KEEPING_OPERATORS: [u64; 3] = [BINOP_ADD, BINOP_SUB, BINOP_XOR];
/// The casts whose results have a known range, whatever the operand is.
const WIDENING_CASTS: [u64; 2] = [CAST_ZEXT, CAST_SEXT];

/// Where a value comes from. As long as that source is unknown to an optimiser, the optimiser knows nothing about the
/// value, not even a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// The value was read from volatile memory, so it is never known.
    Volatile,
    /// The value is computed from this parameter of the function, or read through it.
    Parameter(usize),
    /// The value is computed from what this global holds.
    ContentOf(usize),
    /// An optimiser may know something about the value in any case.
    Other,
}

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

/// What is known of an argument or of an instruction's result.
#[derive(Clone, Copy)]
struct ValueFacts {
    provenance: Provenance,
    pointer: Option<GlobalPointer>,
}

const NO_FACTS: ValueFacts = ValueFacts { provenance: Provenance::Other, pointer: None };

/// Builds a [`Flow`] from a function's records, which it must be given in their order.
struct FlowReader<'g, 'a> {
    graph: &'g Graph<'a>,
    /// The function's own constants, which are numbered between its arguments and its results.
    constants: Constants<'a>,
    /// What is known of each result so far.
    results: Vec<ValueFacts>,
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
        let parameters = self.types.signature(self.module.globals[function].value_type)?.parameters.len();
        let mut reader = FlowReader {
            graph: self,
            constants: Constants::starting_at(self.constants.end() + parameters as u64),
            results: Vec::new(),
            used_ahead: Vec::new(),
            indirect_calls: Vec::new(),
            branches: BranchReader::default(),
            flow: Flow { uses_parameter: vec![false; parameters], ..Flow::default() },
        };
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
                        Ok(())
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
        let lists = reader.indirect_calls.iter().map(|call| self.functions_in(*callee_lists.get(call)?, &metadata));
        let indirect_callees = lists.collect::<Option<Vec<_>>>().map(|lists| lists.concat());
        Ok(Flow { indirect_callees, branches: reader.branches.finish(), ..reader.flow })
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
    /// Takes in the next record of the body. `index` counts the instructions before it, and `operands` is scratch space.
    fn add_record(&mut self, record: &Record<'_>, operands: &mut Vec<Operand>, index: u64) -> Result<()> {
        let next_value = self.constants.end() + self.results.len() as u64;
        let gives_value = instructions::decode(record, next_value, &self.graph.types, operands)?;
        let result = self.follow(record, operands, index);
        let inputs = self.dependence_sources(record, operands);
        self.branches.follow(record, inputs.first().copied());
        if gives_value {
            self.results.push(result);
            self.branches.add_result(inputs, record.code == FUNC_CODE_INST_PHI);
        }
        Ok(())
    }

    /// Notes what one record does with its operands, and describes its result. `index` counts the instructions before
    /// it.
    fn follow(&mut self, record: &Record<'_>, operands: &[Operand], index: u64) -> ValueFacts {
        if let Some(call) = CallOperands::of(record.code, operands) {
            self.follow_call(&call, index);
            return NO_FACTS;
        }
        let values: Vec<u64> = operands.iter().filter_map(Operand::value).collect();
        let opcode = operands.iter().find_map(Operand::plain).unwrap_or_default();
        match (record.code, &values[..]) {
            // LLVM marks the shared memory that a kernel must provide with a bundle, which is no real use.
            (FUNC_CODE_OPERAND_BUNDLE, _) => NO_FACTS,
            (FUNC_CODE_INST_LOAD, &[address]) => {
                let source = self.access(address, AddressUse { is_loaded: true, ..AddressUse::default() });
                let is_volatile = record.fields.last().is_some_and(|&flag| flag != 0);
                if !is_volatile && let Some(GlobalPointer { global, is_indexed: false }) = source.pointer {
                    self.flow.fixed_loads.push(global);
                }
                let provenance = match source.pointer {
                    _ if is_volatile => Provenance::Volatile,
                    Some(pointer) => Provenance::ContentOf(pointer.global),
                    None => source.provenance,
                };
                ValueFacts { provenance, pointer: None }
            }
            (FUNC_CODE_INST_STORE, &[address, value]) => {
                self.access(address, AddressUse { is_stored: true, ..AddressUse::default() });
                self.let_escape(value);
                NO_FACTS
            }
            (FUNC_CODE_INST_GEP, &[base, ref indexes @ ..]) => {
                let is_indexed = indexes.iter().any(|&index| self.constants_holding(index).get(index).is_none());
                for &index in indexes {
                    self.let_escape(index);
                }
                let base = self.use_value(base);
                let moved =
                    |pointer: GlobalPointer| GlobalPointer { is_indexed: pointer.is_indexed || is_indexed, ..pointer };
                ValueFacts { pointer: base.pointer.map(moved), ..base }
            }
            (FUNC_CODE_INST_CAST, &[value]) if POINTER_CASTS.contains(&opcode) => self.use_value(value),
            _ => {
                let inputs: Vec<Provenance> = values.iter().map(|&value| self.let_escape(value)).collect();
                let has_constant = values.iter().any(|&value| self.constants_holding(value).get(value).is_some());
                ValueFacts { provenance: result_provenance(record.code, opcode, &inputs, has_constant), pointer: None }
            }
        }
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
                arguments.push(self.let_escape(argument));
            }
        }
        match callee {
            Some(callee) => self.flow.calls.push(FlowCall { callee, arguments, block: self.branches.block() }),
            None if self.constants_holding(call.callee).is_assembly(call.callee) => {}
            None => {
                self.let_escape(call.callee);
                self.indirect_calls.push(index);
            }
        }
    }

    /// What LTO may work out the record's result, or its choice of a successor, from. The result of a call depends on
    /// the rest of the program, unless the callee is an intrinsic.
    fn dependence_sources(&self, record: &Record<'_>, operands: &[Operand]) -> Vec<DependenceSource> {
        let is_intrinsic = |global: usize| self.graph.module.globals[global].name.starts_with(b"llvm.");
        let inputs = match CallOperands::of(record.code, operands) {
            Some(call) if self.graph.constants.global(call.callee).is_some_and(is_intrinsic) => call.arguments,
            Some(_) => return vec![DependenceSource::Fixed(Dependence::Program)],
            None => operands,
        };
        inputs.iter().filter_map(Operand::value).map(|value| self.dependence_source(value)).collect()
    }

    fn dependence_source(&self, value: u64) -> DependenceSource {
        if let Some(result) = value.checked_sub(self.constants.end()) {
            return DependenceSource::Result(usize::try_from(result).unwrap_or(usize::MAX));
        }
        DependenceSource::Fixed(match self.constants_holding(value).get(value) {
            Some(constant) if constant.is_plain() => Dependence::None,
            // Only the arguments lie between the module's constants and the function's.
            None if value >= self.graph.constants.end() => Dependence::Arguments,
            _ => Dependence::Program,
        })
    }

    /// Notes a use of the value, and returns what is known of it.
    fn use_value(&mut self, value: u64) -> ValueFacts {
        let parameter =
            value.checked_sub(self.graph.constants.end()).and_then(|position| usize::try_from(position).ok());
        if let Some(parameter) = parameter.filter(|&position| position < self.flow.uses_parameter.len()) {
            self.flow.uses_parameter[parameter] = true;
            return ValueFacts { provenance: Provenance::Parameter(parameter), pointer: None };
        }
        let Some(result) = value.checked_sub(self.constants.end()) else {
            return ValueFacts { pointer: self.constant_pointer(value), ..NO_FACTS };
        };
        let known = usize::try_from(result).ok().and_then(|result| self.results.get(result));
        known.copied().unwrap_or_else(|| {
            self.used_ahead.push(value);
            NO_FACTS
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

    /// Notes a use of the global that `address` points into, if there is one, and returns what is known of `address`.
    fn access(&mut self, address: u64, kind: AddressUse) -> ValueFacts {
        let facts = self.use_value(address);
        if let Some(GlobalPointer { global, is_indexed }) = facts.pointer {
            let uses = self.flow.addresses.entry(global).or_default();
            *uses = uses.and(AddressUse { is_indexed, ..kind });
        }
        facts
    }

    /// Notes a use of the value that is neither a load from it nor a store to it, and returns the value's provenance.
    fn let_escape(&mut self, value: u64) -> Provenance {
        self.access(value, AddressUse { escapes: true, ..AddressUse::default() }).provenance
    }
}

/// The provenance of what an instruction computes from these inputs.
fn result_provenance(code: u64, opcode: u64, inputs: &[Provenance], has_constant: bool) -> Provenance {
    let first_unknown = |inputs: &[Provenance]| {
        inputs.iter().copied().find(|&input| input != Provenance::Other).unwrap_or(Provenance::Other)
    };
    match (code, inputs) {
        (FUNC_CODE_INST_CAST, _) if WIDENING_CASTS.contains(&opcode) => Provenance::Other,
        (FUNC_CODE_INST_CAST | FUNC_CODE_INST_UNOP, _) => first_unknown(inputs),
        (FUNC_CODE_INST_VSELECT, &[if_true, if_false, _]) if if_true == if_false => if_true,
        // A product is as unknown as one factor, unless the other factor turns out to be zero.
        (FUNC_CODE_INST_BINOP, _) if opcode == BINOP_MUL && has_constant => first_unknown(inputs),
        (FUNC_CODE_INST_BINOP, _) if RANGE_KEEPING_OPERATORS.contains(&opcode) => first_unknown(inputs),
        (FUNC_CODE_INST_BINOP, &[left, right]) if left == right => left,
        // A `phi` is among the rest, since LTO may find out which of its values it takes.
        _ => Provenance::Other,
    }
}
