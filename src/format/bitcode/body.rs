//! Reads a function's body to find which globals its instructions mention, and which functions it calls.
//!
//! A global that only the function's debug data mentions does not count.
//!
//! The bitcode reader calls [`read`] for each function block of a module, and gets that function's [`Node`] in the
//! module's graph of references. Bitcode numbers all values in one sequence: the globals, the module's constants, and
//! then the function's arguments, constants and results.

use super::{
    CONSTANTS_BLOCK_ID,
    constants::Constants,
    graph::{DirectCall, Node, Reference},
    instructions::{self, CallOperands, FUNC_CODE_INST_INDIRECTBR},
    layout::Operand,
    module::Module,
    stream::{Block, BlockItem, Record},
    types::Types,
};
use crate::base::Result;

/// Reads the body in `block` into the function's node of the graph.
///
/// The last entries of `constants` must stand for the function's arguments. The body's own constants are added after
/// them.
pub(super) fn read<'a>(
    block: &Block<'a>,
    module: &Module<'a>,
    types: &Types,
    constants: &mut Constants<'a>,
) -> Result<Node> {
    let mut reader = block.reader(&module.block_info);
    let mut record = Record::default();
    let mut operands = Vec::new();
    let mut node = Node::default();
    let mut result_count = 0;
    while let Some(item) = reader.next(&mut record)? {
        if let BlockItem::Block(inner) = item {
            if inner.id == CONSTANTS_BLOCK_ID {
                constants.read(&inner, &module.block_info)?;
            }
            continue;
        }
        let gives_value = instructions::decode(&record, constants.end() + result_count, types, &mut operands)?;
        result_count += u64::from(gives_value);
        node.instructions += usize::from(instructions::is_instruction(record.code));
        node.calls_indirectly |= record.code == FUNC_CODE_INST_INDIRECTBR;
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
            node.calls.push(DirectCall {
                callee,
                is_tail: instructions::is_tail_call(&record),
                has_arguments: !call.arguments.is_empty(),
            });
        }
    }
    Ok(node)
}
