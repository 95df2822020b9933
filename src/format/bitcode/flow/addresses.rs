//! Finds what one function does with the addresses of globals, and which functions it may call through a pointer.

use foldhash::HashMap;

use super::{
    super::{
        Graph,
        instructions::{
            CallOperands, FUNC_CODE_INST_CAST, FUNC_CODE_INST_GEP, FUNC_CODE_INST_LOAD, FUNC_CODE_INST_STORE,
            FUNC_CODE_OPERAND_BUNDLE, POINTER_CASTS,
        },
        layout::Operand,
        metadata::{METADATA_NODE, METADATA_VALUE, Metadata, VALUE_FIELD},
    },
    values::{BodyRecord, FunctionValues},
};

/// The kind of attachment that lists all functions that an indirect call can reach.
const CALLEES: &[u8] = b"callees";
/// The prefix of the intrinsics that copy or fill memory. They write through their first argument and read through the
/// others.
const MEMORY_INTRINSICS: &[u8] = b"llvm.mem";

/// What a function does with the address of one global.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AddressUse {
    pub(crate) is_loaded: bool,
    pub(crate) is_stored: bool,
    /// Whether `llvm.memcpy` or the like reads the global, which also counts as a load.
    pub(crate) is_copied: bool,
    /// Whether some store has an index that is not a constant.
    pub(crate) has_indexed_store: bool,
    /// Whether the address is used for anything but loads and stores: compared, passed on or itself stored.
    pub(crate) escapes: bool,
}

impl AddressUse {
    /// The uses of both `self` and `other`.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            is_loaded: self.is_loaded || other.is_loaded,
            is_stored: self.is_stored || other.is_stored,
            is_copied: self.is_copied || other.is_copied,
            has_indexed_store: self.has_indexed_store || other.has_indexed_store,
            escapes: self.escapes || other.escapes,
        }
    }
}

/// A pointer into a global.
#[derive(Clone, Copy)]
struct GlobalPointer {
    global: usize,
    /// Whether the offset into the global is not a constant.
    is_indexed: bool,
}

/// Collects the uses of addresses from a function's records, which it must be given in their order.
#[derive(Default)]
pub(super) struct AddressReader {
    /// The uses of each global's address, by the global's index.
    pub(super) uses: HashMap<usize, AddressUse>,
    /// The globals that the function loads from at a constant offset, and not as volatile memory.
    pub(super) fixed_loads: Vec<usize>,
    /// For each result so far, the global that it points into, if any.
    results: Vec<Option<GlobalPointer>>,
    /// The value numbers of the results that are used before the instruction that gives them, in a loop for instance.
    used_ahead: Vec<u64>,
    /// The indexes of the instructions that call through a pointer.
    indirect_calls: Vec<u64>,
    /// The number of each instruction's `!callees` node, by the index of the instruction.
    callee_lists: HashMap<u64, u64>,
}

impl AddressReader {
    /// Takes in the next record of the body. Returns the global that the record loads from, if there is one.
    pub(super) fn add_record(&mut self, values: &FunctionValues<'_, '_>, record: &BodyRecord<'_>) -> Option<usize> {
        let operands: Vec<u64> = record.values().collect();
        let opcode = record.operands.iter().find_map(Operand::plain).unwrap_or_default();
        let mut loaded_global = None;
        let mut result = None;
        match (record.code(), &operands[..]) {
            _ if let Some(call) = record.call() => self.add_call(values, &call, record.index),
            // LLVM names the shared memory that a kernel must provide in an operand bundle, which is no real use.
            (FUNC_CODE_OPERAND_BUNDLE, _) => {}
            (FUNC_CODE_INST_LOAD, &[address]) => {
                let source = self.access(values, address, AddressUse { is_loaded: true, ..AddressUse::default() });
                if !record.is_volatile_load()
                    && let Some(GlobalPointer { global, is_indexed: false }) = source
                {
                    self.fixed_loads.push(global);
                }
                loaded_global = source.map(|pointer| pointer.global);
            }
            (FUNC_CODE_INST_STORE, &[address, value]) => {
                self.access(values, address, AddressUse { is_stored: true, ..AddressUse::default() });
                self.let_escape(values, value);
            }
            (FUNC_CODE_INST_GEP, &[base, ref indexes @ ..]) => {
                indexes.iter().for_each(|&index| self.let_escape(values, index));
                let has_variable_index = indexes.iter().any(|&index| !values.is_constant(index));
                result = self
                    .pointer(values, base)
                    .map(|base| GlobalPointer { is_indexed: base.is_indexed || has_variable_index, ..base });
            }
            (FUNC_CODE_INST_CAST, &[value]) if POINTER_CASTS.contains(&opcode) => result = self.pointer(values, value),
            _ => operands.iter().for_each(|&value| self.let_escape(values, value)),
        }
        if record.gives_value {
            self.results.push(result);
        }
        loaded_global
    }

    /// Takes in a metadata node that is attached to the instruction with this index. `kind` is the attachment's name.
    pub(super) fn add_attachment(&mut self, instruction: u64, kind: Option<&[u8]>, node: u64) {
        if kind == Some(CALLEES) {
            self.callee_lists.insert(instruction, node);
        }
    }

    /// Ends the body. A use that came before its value was not followed, so an address in that value may have gone
    /// anywhere.
    pub(super) fn let_early_uses_escape(&mut self, values: &FunctionValues<'_, '_>) {
        for value in std::mem::take(&mut self.used_ahead) {
            self.let_escape(values, value);
        }
    }

    /// The functions that the indirect calls can reach, if LLVM has listed them for every indirect call.
    pub(super) fn indirect_callees(&self, graph: &Graph<'_>, function_metadata: &Metadata) -> Option<Vec<usize>> {
        let list = |call| graph.functions_in(*self.callee_lists.get(call)?, function_metadata);
        let lists: Vec<Vec<usize>> = self.indirect_calls.iter().map(list).collect::<Option<_>>()?;
        Some(lists.concat())
    }

    /// Notes what a call does with its callee and its arguments. `index` counts the instructions before it.
    fn add_call(&mut self, values: &FunctionValues<'_, '_>, call: &CallOperands<'_>, index: u64) {
        let is_memory_intrinsic = values.callee_name(call).starts_with(MEMORY_INTRINSICS);
        for (position, argument) in call.arguments.iter().filter_map(Operand::value).enumerate() {
            if is_memory_intrinsic {
                let access = if position == 0 {
                    AddressUse { is_stored: true, ..AddressUse::default() }
                } else {
                    AddressUse { is_loaded: true, is_copied: true, ..AddressUse::default() }
                };
                self.access(values, argument, access);
            } else {
                self.let_escape(values, argument);
            }
        }
        let is_direct = values.graph.constants.global(call.callee).is_some();
        if !is_direct && !values.constants_holding(call.callee).is_assembly(call.callee) {
            self.let_escape(values, call.callee);
            self.indirect_calls.push(index);
        }
    }

    /// The global that an operand points into, if there is one.
    fn pointer(&mut self, values: &FunctionValues<'_, '_>, value: u64) -> Option<GlobalPointer> {
        if values.parameter(value).is_some() {
            return None;
        }
        let Some(result) = values.result(value) else { return self.constant_pointer(values, value) };
        self.results.get(result).copied().unwrap_or_else(|| {
            self.used_ahead.push(value);
            None
        })
    }

    /// The global that a constant points into, through casts and offsets. Any other address in the constant is noted as
    /// escaping.
    fn constant_pointer(&mut self, values: &FunctionValues<'_, '_>, constant: u64) -> Option<GlobalPointer> {
        let mut pointer = None;
        let mut pending = vec![(constant, true)];
        let mut seen = foldhash::HashSet::default();
        let mut operands = Vec::new();
        while let Some((value, is_base)) = pending.pop() {
            match values.graph.constants.global(value) {
                Some(global) if is_base => pointer = Some(GlobalPointer { global, is_indexed: false }),
                Some(global) => self.uses.entry(global).or_default().escapes = true,
                None => {
                    let compound = values.constants_holding(value).get(value).filter(|constant| !constant.is_plain());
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

    /// Notes a use of the global that `address` points into, if there is one, and returns that pointer.
    fn access(&mut self, values: &FunctionValues<'_, '_>, address: u64, kind: AddressUse) -> Option<GlobalPointer> {
        let pointer = self.pointer(values, address);
        if let Some(GlobalPointer { global, is_indexed }) = pointer {
            let uses = self.uses.entry(global).or_default();
            *uses = uses.and(AddressUse { has_indexed_store: is_indexed && kind.is_stored, ..kind });
        }
        pointer
    }

    /// Notes a use of the value that is neither a load from it nor a store to it.
    fn let_escape(&mut self, values: &FunctionValues<'_, '_>, value: u64) {
        self.access(values, value, AddressUse { escapes: true, ..AddressUse::default() });
    }
}

impl Graph<'_> {
    /// The indexes of the globals in a metadata tuple, or `None` if the tuple holds anything else.
    fn functions_in(&self, tuple: u64, function_metadata: &Metadata) -> Option<Vec<usize>> {
        let module_metadata = &self.tables().ok()?.metadata;
        let holder = |number: u64| if number < module_metadata.end() { module_metadata } else { function_metadata };
        let function = |member: &u64| {
            // A tuple stores each node's number plus one, and zero for null.
            let number = member.checked_sub(1)?;
            self.constants.global(holder(number).field(number, METADATA_VALUE, VALUE_FIELD)?)
        };
        holder(tuple).fields_of(tuple, METADATA_NODE)?.iter().map(function).collect()
    }
}
