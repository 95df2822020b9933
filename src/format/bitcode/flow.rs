//! Where the values in one function come from, and what it does with the addresses of globals.
//!
//! This takes a second reading of the body, so it is done only for the functions that somebody asks about.

use foldhash::HashMap;

use super::{
    ATTACHMENT_BLOCK, CONSTANTS_BLOCK, Graph, METADATA_BLOCK,
    branches::{BranchReader, Branches, Dependence, DependenceSource},
    constants::Constants,
    instructions::{self, BINARY, CAST, CallOperands, GEP, LOAD, OPERAND_BUNDLE, PHI, SELECT, STORE, UNARY},
    layout::Operand,
    metadata::{Metadata, TUPLE, VALUE},
    missing,
    stream::{Item, Record},
};
use crate::base::Result;

/// The kind of attachment that lists all functions that an indirect call can reach.
const CALLEES: &[u8] = b"callees";
/// The intrinsics that copy or fill memory write through their first argument and read through the others.
const MEMORY_INTRINSICS: &[u8] = b"llvm.mem";

/// The binary operators whose result can be anything if one operand can: `add`, `sub` and `xor`.
const RANGE_KEEPING_OPERATORS: [u64; 3] = [0, 1, 12];
/// So can that of `mul`, unless the other operand turns out to be zero.
const MULTIPLY: u64 = 2;
/// The casts `zext` and `sext`, whose results have a known range.
const WIDENING_CASTS: [u64; 2] = [1, 2];
/// The casts `bitcast` and `addrspacecast`, which give another pointer to the same place.
pub(super) const POINTER_CASTS: [u64; 2] = [11, ADDRESS_SPACE_CAST];
pub(super) const ADDRESS_SPACE_CAST: u64 = 12;

/// What has to be unknown to an optimiser for it to know nothing about a value, not even a range.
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
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            is_loaded: self.is_loaded || other.is_loaded,
            is_stored: self.is_stored || other.is_stored,
            is_indexed: self.is_indexed || other.is_indexed,
            escapes: self.escapes || other.escapes,
        }
    }
}

/// A direct call.
pub(crate) struct FlowCall {
    /// The index of the global that is called.
    pub(crate) callee: usize,
    pub(crate) arguments: Vec<Provenance>,
    /// The index of its basic block.
    pub(crate) block: usize,
}

#[derive(Default)]
pub(crate) struct Flow {
    pub(crate) calls: Vec<FlowCall>,
    pub(crate) branches: Branches,
    /// For each parameter, whether some instruction uses it.
    pub(crate) uses_parameter: Vec<bool>,
    /// The uses of each global's address, by the global's index. Calls do not count.
    pub(crate) addresses: HashMap<usize, AddressUse>,
    /// The globals that it loads from at a constant offset, and not as volatile memory.
    pub(crate) fixed_loads: Vec<usize>,
    /// The functions that its indirect calls can reach, if LLVM has listed them for every such call.
    pub(crate) indirect_callees: Option<Vec<usize>>,
}

/// A pointer into a global.
#[derive(Clone, Copy)]
struct Pointer {
    global: usize,
    is_indexed: bool,
}

/// What is known of an argument or of an instruction's result.
#[derive(Clone, Copy)]
struct Local {
    provenance: Provenance,
    pointer: Option<Pointer>,
}

const OTHER: Local = Local { provenance: Provenance::Other, pointer: None };

struct FlowReader<'g, 'a> {
    graph: &'g Graph<'a>,
    /// The function's own constants, which are numbered between its arguments and its results.
    constants: Constants<'a>,
    results: Vec<Local>,
    /// The results that are used before the instruction that gives them, in a loop for instance.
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
                Item::Block(block) if block.id == CONSTANTS_BLOCK => reader.constants.read(&block, info)?,
                Item::Block(block) if block.id == METADATA_BLOCK => metadata.read(&block, info)?,
                Item::Block(block) if block.id == ATTACHMENT_BLOCK => {
                    block.reader(info).for_each_record(|attachment| {
                        callee_lists.extend(self.callee_list(attachment)?);
                        Ok(())
                    })?;
                }
                Item::Block(_) => {}
                Item::Record => {
                    let own = reader.constants.end() + reader.results.len() as u64;
                    let gives_value = instructions::decode(&record, own, &self.types, &mut operands)?;
                    let result = reader.follow(&record, &operands, instruction_count);
                    let inputs = reader.dependence_sources(&record, &operands);
                    reader.branches.follow(&record, inputs.first().copied());
                    if gives_value {
                        reader.results.push(result);
                        reader.branches.add_result(inputs, record.code == PHI);
                    }
                    instruction_count += u64::from(instructions::is_instruction(record.code));
                }
            }
        }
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
        let Some((&instruction, pairs)) = attachment.fields.split_first().filter(|(_, pairs)| pairs.len() % 2 == 0)
        else {
            return Ok(None);
        };
        let found = pairs.chunks_exact(2).find(|pair| kinds.get(&pair[0]).is_some_and(|name| name == CALLEES));
        Ok(found.map(|pair| (instruction, pair[1])))
    }

    /// The globals in a tuple, or `None` if it holds anything else. `own` is the metadata of the function.
    fn functions_in(&self, tuple: u64, own: &Metadata) -> Option<Vec<usize>> {
        let of_module = &self.tables().ok()?.metadata;
        let holder = |number: u64| if number < of_module.end() { of_module } else { own };
        let function = |member: &u64| {
            let number = member.checked_sub(1)?;
            self.constants.global(holder(number).field(number, VALUE, 1)?)
        };
        holder(tuple).fields_of(tuple, TUPLE)?.iter().map(function).collect()
    }
}

impl<'a> FlowReader<'_, 'a> {
    /// Takes in one record, and describes its result. `index` counts the instructions before it.
    fn follow(&mut self, record: &Record<'_>, operands: &[Operand], index: u64) -> Local {
        if let Some(call) = CallOperands::of(record.code, operands) {
            self.follow_call(&call, index);
            return OTHER;
        }
        let values: Vec<u64> = operands.iter().filter_map(Operand::value).collect();
        let opcode = operands.iter().find_map(Operand::plain).unwrap_or_default();
        match (record.code, &values[..]) {
            // LLVM marks the shared memory that a kernel must provide with a bundle, which is no real use.
            (OPERAND_BUNDLE, _) => OTHER,
            (LOAD, &[address]) => {
                let from = self.access(address, AddressUse { is_loaded: true, ..AddressUse::default() });
                let is_volatile = record.fields.last().is_some_and(|&flag| flag != 0);
                if let Some(Pointer { global, is_indexed: false }) = from.pointer.filter(|_| !is_volatile) {
                    self.flow.fixed_loads.push(global);
                }
                let provenance = match from.pointer {
                    _ if is_volatile => Provenance::Volatile,
                    Some(pointer) => Provenance::ContentOf(pointer.global),
                    None => from.provenance,
                };
                Local { provenance, pointer: None }
            }
            (STORE, &[address, value]) => {
                self.access(address, AddressUse { is_stored: true, ..AddressUse::default() });
                self.let_escape(value);
                OTHER
            }
            (GEP, &[base, ref indexes @ ..]) => {
                let is_indexed = indexes.iter().any(|&index| self.holder_of(index).get(index).is_none());
                indexes.iter().for_each(|&index| _ = self.let_escape(index));
                let base = self.local(base);
                let moved = |pointer: Pointer| Pointer { is_indexed: pointer.is_indexed || is_indexed, ..pointer };
                Local { pointer: base.pointer.map(moved), ..base }
            }
            (CAST, &[value]) if POINTER_CASTS.contains(&opcode) => self.local(value),
            _ => {
                let inputs: Vec<Provenance> = values.iter().map(|&value| self.let_escape(value)).collect();
                let has_constant = values.iter().any(|&value| self.holder_of(value).get(value).is_some());
                Local { provenance: combine(record.code, opcode, &inputs, has_constant), pointer: None }
            }
        }
    }

    fn follow_call(&mut self, call: &CallOperands<'_>, index: u64) {
        let callee = self.graph.constants.global(call.callee);
        let name = callee.map(|callee| self.graph.module.globals[callee].name).unwrap_or_default();
        let mut arguments = Vec::new();
        for (place, argument) in call.arguments.iter().filter_map(Operand::value).enumerate() {
            if name.starts_with(MEMORY_INTRINSICS) {
                let access = AddressUse { is_stored: place == 0, is_loaded: place != 0, ..AddressUse::default() };
                self.access(argument, access);
            } else {
                arguments.push(self.let_escape(argument));
            }
        }
        match callee {
            Some(callee) => self.flow.calls.push(FlowCall { callee, arguments, block: self.branches.block() }),
            None if self.holder_of(call.callee).is_assembly(call.callee) => {}
            None => {
                self.let_escape(call.callee);
                self.indirect_calls.push(index);
            }
        }
    }

    /// What LTO may work out the record's result or choice from.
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
        DependenceSource::Fixed(match self.holder_of(value).get(value) {
            Some(constant) if constant.is_plain() => Dependence::None,
            None if value >= self.graph.constants.end() => Dependence::Arguments,
            _ => Dependence::Program,
        })
    }

    /// Notes a use of the value, and gives what is known of it.
    fn local(&mut self, value: u64) -> Local {
        let parameter = value.checked_sub(self.graph.constants.end()).and_then(|place| usize::try_from(place).ok());
        if let Some(parameter) = parameter.filter(|&place| place < self.flow.uses_parameter.len()) {
            self.flow.uses_parameter[parameter] = true;
            return Local { provenance: Provenance::Parameter(parameter), pointer: None };
        }
        let Some(result) = value.checked_sub(self.constants.end()) else {
            return Local { pointer: self.constant_pointer(value), ..OTHER };
        };
        let known = usize::try_from(result).ok().and_then(|result| self.results.get(result));
        known.copied().unwrap_or_else(|| {
            self.used_ahead.push(value);
            OTHER
        })
    }

    /// The global that a constant points into. The addresses in any other kind of constant count as escaping.
    fn constant_pointer(&mut self, constant: u64) -> Option<Pointer> {
        let mut pointer = None;
        let mut pending = vec![(constant, true)];
        let mut seen = foldhash::HashSet::default();
        let mut operands = Vec::new();
        while let Some((value, is_base)) = pending.pop() {
            match self.graph.constants.global(value) {
                Some(global) if is_base => pointer = Some(Pointer { global, is_indexed: false }),
                Some(global) => self.flow.addresses.entry(global).or_default().escapes = true,
                None => {
                    let compound = self.holder_of(value).get(value).filter(|constant| !constant.is_plain());
                    let Some(compound) = compound.filter(|_| seen.insert((value, is_base))) else { continue };
                    if compound.decode(&mut operands).is_ok() {
                        let keeps_base = is_base && compound.moves_pointer();
                        let inner = operands.iter().filter_map(Operand::value).enumerate();
                        pending.extend(inner.map(|(place, value)| (value, keeps_base && place == 0)));
                    }
                }
            }
        }
        pointer
    }

    fn holder_of(&self, constant: u64) -> &Constants<'a> {
        if constant < self.graph.constants.end() { &self.graph.constants } else { &self.constants }
    }

    fn access(&mut self, address: u64, kind: AddressUse) -> Local {
        let local = self.local(address);
        if let Some(Pointer { global, is_indexed }) = local.pointer {
            let known = self.flow.addresses.entry(global).or_default();
            *known = known.and(AddressUse { is_indexed, ..kind });
        }
        local
    }

    fn let_escape(&mut self, value: u64) -> Provenance {
        self.access(value, AddressUse { escapes: true, ..AddressUse::default() }).provenance
    }
}

/// The provenance of what an instruction computes from these inputs. LTO may find out which value a `phi` takes.
fn combine(code: u64, opcode: u64, inputs: &[Provenance], has_constant: bool) -> Provenance {
    let first_unknown = |inputs: &[Provenance]| {
        inputs.iter().copied().find(|&input| input != Provenance::Other).unwrap_or(Provenance::Other)
    };
    match (code, inputs) {
        (CAST, _) if WIDENING_CASTS.contains(&opcode) => Provenance::Other,
        (CAST | UNARY, _) => first_unknown(inputs),
        (SELECT, &[one, other, _]) if one == other => one,
        (BINARY, _) if opcode == MULTIPLY && has_constant => first_unknown(inputs),
        (BINARY, _) if RANGE_KEEPING_OPERATORS.contains(&opcode) => first_unknown(inputs),
        (BINARY, &[left, right]) if left == right => left,
        _ => Provenance::Other,
    }
}
