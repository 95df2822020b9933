//! One module as a graph: which of its functions and variables each one refers to.
//!
//! Whatever is not understood is an error, since it might hide a reference.

use std::sync::OnceLock;

use super::{
    Bitcode, FULL_SUMMARY_BLOCK, FUNCTION_BLOCK, Global, Kind, Linkage, body, constants::Constants, module::Module,
    stream::Block, tables::Tables, types::Types, unknown,
};
use crate::base::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Reference {
    /// An index into [`Module::globals`].
    pub(crate) global: usize,
    /// Whether the global is called on the spot, so that its address goes nowhere.
    pub(crate) is_call: bool,
}

/// One call of a function by its name.
#[derive(Clone, Copy)]
pub(crate) struct DirectCall {
    /// An index into [`Module::globals`].
    pub(crate) callee: usize,
    /// Whether it is marked `tail`, which says that the callee does not touch the caller's stack.
    pub(crate) is_tail: bool,
    pub(crate) has_constant_argument: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Node {
    /// What the global's body or initial value mentions.
    pub(crate) references: Vec<Reference>,
    /// Its direct calls, other than those of intrinsics.
    pub(crate) calls: Vec<DirectCall>,
    pub(crate) calls_indirectly: bool,
    /// The number of instructions in its body, which stands for the cost of compiling it.
    pub(crate) instructions: usize,
}

pub(crate) struct Graph<'a> {
    pub(crate) module: Module<'a>,
    /// One for each of the module's globals.
    pub(crate) nodes: Vec<Node>,
    /// The text of the assembly inside its functions.
    pub(crate) inline_assembly: Vec<Vec<u8>>,
    pub(super) identification: Option<Block<'a>>,
    pub(super) types: Types,
    pub(super) constants: Constants<'a>,
    /// The body of each global that has one.
    pub(super) bodies: Vec<Option<Block<'a>>>,
    /// Read when they are first needed.
    pub(super) tables: OnceLock<Result<Tables>>,
}

impl<'a> Graph<'a> {
    pub(crate) fn read(bytes: &'a [u8]) -> Result<Self> {
        let file = Bitcode::parse(bytes)?;
        let [block] = file.modules[..] else { return Err(Error::unsupported("it holds several modules")) };
        let module = Module::parse(block, file.strings)?;
        let (types, mut constants) = (Types::read(&module)?, module.constants()?);
        let mut nodes = vec![Node::default(); module.globals.len()];
        let (mut bodies, mut blocks) = (vec![None; nodes.len()], module.blocks(FUNCTION_BLOCK));
        for ((global, node), body) in module.globals.iter().zip(&mut nodes).zip(&mut bodies) {
            match global.kind {
                _ if global.linkage == Linkage::Unknown => return Err(unknown("linkage")),
                _ if global.is_declaration => continue,
                Kind::IFunc => return Err(Error::unsupported("it has a function that is chosen at load time")),
                Kind::Function => {
                    let block = body.insert(*blocks.next().ok_or_else(|| Error::damaged("a function has no body"))?);
                    let arguments = types.signature(global.value_type)?.parameters.len();
                    *node =
                        constants.in_function(arguments, |all| body::read(block, &module, &types, all, arguments))?;
                }
                Kind::Variable | Kind::Alias => {}
            }
            for (value, is_call) in global.operands() {
                constants.globals_in(value, |global| node.references.push(Reference { global, is_call }));
            }
            node.references.sort_unstable();
            node.references.dedup();
        }
        if blocks.count() > 0 {
            return Err(Error::damaged("a body has no function"));
        }
        if constants.has_unknown {
            return Err(unknown("constant"));
        }
        let (inline_assembly, identification) = (std::mem::take(&mut constants.assembly), file.identification);
        let tables = OnceLock::new();
        let graph = Self { module, nodes, inline_assembly, identification, types, constants, bodies, tables };
        if (0..graph.nodes.len()).any(|index| graph.module.globals[graph.object(index)].kind == Kind::Alias) {
            return Err(Error::unsupported("it has an alias for something other than one function or variable"));
        }
        Ok(graph)
    }

    /// Whether some function in the file calls through a pointer. One that cannot be read may.
    pub(crate) fn calls_indirectly(bytes: &[u8]) -> bool {
        Graph::read(bytes).map_or(true, |graph| graph.nodes.iter().any(|node| node.calls_indirectly))
    }

    /// Whether some code or data holds the address of a label.
    pub(crate) fn has_block_address(&self) -> bool {
        self.constants.has_block_address
    }

    /// Whether the module has a summary for LTO.
    pub(crate) fn has_summary(&self) -> bool {
        self.module.blocks(FULL_SUMMARY_BLOCK).next().is_some()
    }

    /// Metadata that cannot be read counts as absent. Reading the module's flags reports it.
    pub(crate) fn has_named_metadata(&self, name: &[u8]) -> bool {
        self.tables().is_ok_and(|tables| tables.metadata.named.iter().any(|(own, _)| own == name))
    }

    /// Whether a variable has been given an address, as LLVM does when it lays out an AMD GPU's shared memory.
    pub(crate) fn has_absolute_address(&self, variable: usize) -> Result<bool> {
        let tables = self.tables()?;
        let mut kinds = tables.metadata.attachments.get(&(variable as u64)).into_iter().flatten().step_by(2);
        Ok(kinds.any(|kind| tables.attachment_kinds.get(kind).is_some_and(|name| name == b"absolute_symbol")))
    }

    /// What the globals that `picks` chooses refer to.
    pub(crate) fn referred_to_by(&self, picks: fn(&Global<'_>) -> bool) -> impl Iterator<Item = usize> {
        let picked = self.module.globals.iter().zip(&self.nodes).filter(move |(global, _)| picks(global));
        picked.flat_map(|(_, node)| &node.references).map(|reference| reference.global)
    }

    /// The function or variable that an alias stands for. Any other global stands for itself.
    pub(crate) fn object(&self, mut index: usize) -> usize {
        const LONGEST_CHAIN: usize = 15;
        let globals = &self.module.globals;
        for _ in 0..LONGEST_CHAIN {
            match (globals[index].kind, &self.nodes[index].references[..]) {
                (Kind::Alias, [target]) if !globals[target.global].is_declaration => index = target.global,
                _ => break,
            }
        }
        index
    }
}
