//! Finds where the addresses of variables go in a bitcode module. [`crate::format::address_flows`] explains the result.
//!
//! Unoptimised code keeps each parameter and local variable in a *slot*, which is memory from an `alloca`. An address
//! is followed through a slot as long as the slot is only loaded from and stored to.

use foldhash::HashMap;

use super::{
    CONSTANTS_BLOCK_ID, Graph, Kind,
    constants::Constants,
    instructions::{
        self, CallOperands, FUNC_CODE_INST_ALLOCA, FUNC_CODE_INST_BINOP, FUNC_CODE_INST_CAST, FUNC_CODE_INST_CMP2,
        FUNC_CODE_INST_FREEZE, FUNC_CODE_INST_GEP, FUNC_CODE_INST_LOAD, FUNC_CODE_INST_LOADATOMIC, FUNC_CODE_INST_PHI,
        FUNC_CODE_INST_RET, FUNC_CODE_INST_STORE, FUNC_CODE_INST_VSELECT, POINTER_CASTS,
    },
    layout::Operand,
    stream::{Block, BlockItem, Record},
};
use crate::{
    base::{Result, text::starts_with_any},
    format::address_flows::{AddressFlows, BodyFlows, BodyPlace, Place},
};

/// The instructions whose only effect is a result that is computed from their operands.
const COMPUTING_INSTRUCTIONS: [u64; 6] = [
    FUNC_CODE_INST_GEP,
    FUNC_CODE_INST_CAST,
    FUNC_CODE_INST_BINOP,
    FUNC_CODE_INST_PHI,
    FUNC_CODE_INST_VSELECT,
    FUNC_CODE_INST_FREEZE,
];
/// The prefixes of the intrinsics that write through their first argument and read through their second.
const COPYING_INTRINSICS: [&str; 2] = ["llvm.memcpy.", "llvm.memmove."];
/// The prefixes of the intrinsics that at most read through their arguments.
const READING_INTRINSICS: [&str; 2] = ["llvm.nvvm.ldg.", "llvm.nvvm.ldu."];
/// The prefix of the intrinsics that mark where a slot is in use.
const LIFETIME_INTRINSICS: &[u8] = b"llvm.lifetime.";

/// The place to which an address flows if code writes through it, or uses it in a way that is not followed.
const WRITTEN: BodyPlace<'static, u64> = BodyPlace::Outer(Place::Written);

/// Reads the flows in a bitcode file, which must hold exactly one module.
pub(crate) fn address_flows(bytes: &[u8]) -> Result<AddressFlows<'_>> {
    let mut graph = Graph::read(bytes)?;
    let mut constants = std::mem::take(&mut graph.constants);
    let mut file = AddressFlows::default();
    for (index, global) in graph.module.globals.iter().enumerate() {
        let name = global.symbol_name();
        if global.kind == Kind::Variable && graph.is_named_in_assembly(name) {
            file.may_write(name);
        }
        if let Some(body) = &graph.bodies[index] {
            let parameters = graph.types.signature(global.value_type)?.parameters.len();
            file.define(name, parameters);
            let reader = BodyReader::new(&graph, name, constants.end(), parameters);
            constants.in_function(parameters, |constants| reader.read(body, constants))?.finish(&mut file);
        } else if !global.is_declaration {
            file.define(name, 0);
            for reference in &graph.nodes[index].references {
                let target = &graph.module.globals[reference.global];
                file.hold_address(name, target.symbol_name(), target.kind != Kind::Function && !target.is_constant);
            }
        }
    }
    Ok(file)
}

/// Collects the flows in one function. Values are given by their numbers, and the number of an `alloca` stands for the
/// content of its slot.
struct BodyReader<'g, 'a> {
    graph: &'g Graph<'a>,
    function: &'a [u8],
    flows: BodyFlows<'a, u64>,
    /// For each pointer to a slot, the number of its `alloca`.
    slots: HashMap<u64, u64>,
    /// The values that are used otherwise than as the address of a slot that is loaded from or stored to.
    used: Vec<u64>,
}

impl<'g, 'a> BodyReader<'g, 'a> {
    /// Starts on a function whose parameters are numbered from `first_parameter` on.
    fn new(graph: &'g Graph<'a>, function: &'a [u8], first_parameter: u64, parameters: usize) -> Self {
        let mut flows = BodyFlows::new();
        for position in 0..parameters {
            let value = BodyPlace::Value(first_parameter + position as u64);
            flows.add(BodyPlace::Outer(Place::Parameter(function, position)), value);
        }
        Self { graph, function, flows, slots: HashMap::default(), used: Vec::new() }
    }

    fn read(mut self, body: &Block<'a>, constants: &mut Constants<'a>) -> Result<BodyFlows<'a, u64>> {
        let info = &self.graph.module.block_info;
        let mut records = body.reader(info);
        let mut record = Record::default();
        let mut operands = Vec::new();
        let mut result_count = 0;
        while let Some(item) = records.next(&mut record)? {
            match item {
                BlockItem::Block(block) if block.id == CONSTANTS_BLOCK_ID => constants.read(&block, info)?,
                BlockItem::Block(_) => {}
                BlockItem::Record => {
                    let result = constants.end() + result_count;
                    let gives_value = instructions::decode(&record, result, &self.graph.types, &mut operands)?;
                    result_count += u64::from(gives_value);
                    match CallOperands::of(record.code, &operands) {
                        Some(call) => self.follow_call(&call, gives_value.then_some(result), constants),
                        None => self.follow(record.code, &operands, result, constants),
                    }
                }
            }
        }
        // If a slot's own address goes anywhere, then unknown code can load what the slot holds.
        for slot in self.used.iter().filter_map(|value| self.slots.get(value)) {
            self.flows.add(BodyPlace::Value(*slot), WRITTEN);
        }
        Ok(self.flows)
    }

    /// Notes the flows of a record that is not a call. `result` is the number that its result gets, if it has one.
    fn follow(&mut self, code: u64, operands: &[Operand], result: u64, constants: &Constants<'a>) {
        let values: Vec<u64> = operands.iter().filter_map(Operand::value).collect();
        let is_pointer_cast = || operands.iter().find_map(Operand::plain).is_some_and(|op| POINTER_CASTS.contains(&op));
        let slot = values.first().and_then(|address| self.slots.get(address)).copied();
        let returned = BodyPlace::Outer(Place::Symbol(self.function));
        let mut flow_to = |target| values.iter().for_each(|&value| self.flow(value, target, constants));
        match (code, slot, &values[..]) {
            (FUNC_CODE_INST_ALLOCA, ..) => _ = self.slots.insert(result, result),
            (FUNC_CODE_INST_CAST, Some(slot), _) if is_pointer_cast() => _ = self.slots.insert(result, slot),
            (FUNC_CODE_INST_STORE, Some(slot), &[_, value]) => self.flow(value, BodyPlace::Value(slot), constants),
            (FUNC_CODE_INST_LOAD, Some(slot), _) => self.flows.add(BodyPlace::Value(slot), BodyPlace::Value(result)),
            (FUNC_CODE_INST_LOAD | FUNC_CODE_INST_LOADATOMIC | FUNC_CODE_INST_CMP2, ..) => self.used.extend(&values),
            (FUNC_CODE_INST_RET, ..) => flow_to(returned),
            _ if COMPUTING_INSTRUCTIONS.contains(&code) => flow_to(BodyPlace::Value(result)),
            _ => flow_to(WRITTEN),
        }
    }

    /// Notes the flows into a call and, if it has a `result`, out of it.
    fn follow_call(&mut self, call: &CallOperands<'_>, result: Option<u64>, constants: &Constants<'a>) {
        let arguments = call.arguments.iter().filter_map(Operand::value);
        let Some(callee) = constants.global(call.callee) else {
            return arguments.chain([call.callee]).for_each(|value| self.flow(value, WRITTEN, constants));
        };
        let callee = self.graph.module.globals[callee].symbol_name();
        if callee.starts_with(LIFETIME_INTRINSICS) {
            return;
        }
        for (position, argument) in arguments.enumerate() {
            if starts_with_any(callee, &READING_INTRINSICS)
                || (starts_with_any(callee, &COPYING_INTRINSICS) && position == 1)
            {
                self.used.push(argument);
            } else {
                self.flow(argument, BodyPlace::Outer(Place::Parameter(callee, position)), constants);
            }
        }
        if let Some(result) = result {
            self.flows.add(BodyPlace::Outer(Place::Symbol(callee)), BodyPlace::Value(result));
        }
    }

    /// Notes that an address in `value` may get to `target`.
    fn flow(&mut self, value: u64, target: BodyPlace<'a, u64>, constants: &Constants<'a>) {
        self.used.push(value);
        self.flows.add(BodyPlace::Value(value), target);
        let globals = &self.graph.module.globals;
        constants.globals_in(value, |global| {
            self.flows.add(BodyPlace::Outer(Place::Symbol(globals[global].symbol_name())), target);
        });
    }
}
