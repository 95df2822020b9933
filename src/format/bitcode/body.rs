//! Which globals a function's instructions mention. What only its debug data mentions does not count.

use super::{
    CONSTANTS_BLOCK,
    constants::Constants,
    graph::{DirectCall, Node, Reference},
    instructions::{self, CallOperands, INDIRECT_BRANCH},
    layout::Operand,
    module::Module,
    stream::{Block, Item, Record},
    types::Types,
};
use crate::base::Result;

/// `constants` must end with the function's `arguments`.
pub(super) fn read<'a>(
    block: &Block<'a>,
    module: &Module<'a>,
    types: &Types,
    constants: &mut Constants<'a>,
    arguments: usize,
) -> Result<Node> {
    let arguments = constants.end() - arguments as u64..constants.end();
    let mut reader = block.reader(&module.block_info);
    let mut record = Record::default();
    let mut operands = Vec::new();
    let mut node = Node::default();
    let mut results = 0;
    while let Some(item) = reader.next(&mut record)? {
        if let Item::Block(inner) = item {
            if inner.id == CONSTANTS_BLOCK {
                constants.read(&inner, &module.block_info)?;
            }
            continue;
        }
        results += u64::from(instructions::decode(&record, constants.end() + results, types, &mut operands)?);
        node.instructions += usize::from(instructions::is_instruction(record.code));
        node.calls_indirectly |= record.code == INDIRECT_BRANCH;
        for value in operands.iter().filter_map(Operand::value) {
            constants.globals_in(value, |global| node.references.push(Reference { global, is_call: false }));
        }

        let Some(call) = CallOperands::of(record.code, &operands) else { continue };
        let Some(callee) = constants.global(call.callee) else {
            node.calls_indirectly |= !constants.is_assembly(call.callee);
            constants.globals_in(call.callee, |global| node.references.push(Reference { global, is_call: false }));
            continue;
        };
        node.references.push(Reference { global: callee, is_call: true });
        // LLVM counts a call with another signature than the function's as taking its address.
        if module.globals[callee].value_type != call.signature {
            node.references.push(Reference { global: callee, is_call: false });
        }
        if !module.globals[callee].is_intrinsic() {
            let is_constant = |value: u64| value < constants.end() && !arguments.contains(&value);
            node.calls.push(DirectCall {
                callee,
                is_tail: instructions::is_tail_call(&record),
                has_constant_argument: call.arguments.iter().filter_map(Operand::value).any(is_constant),
            });
        }
    }
    Ok(node)
}
