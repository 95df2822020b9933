//! One bitcode module as a graph: which of its functions and variables each one refers to.
//!
//! Globals are given by their indexes in [`Module::globals`]. Whatever is not understood is an error, since it might
//! hide a reference.
//!
//! [`Graph::read`] takes the bytes of a bitcode file. An incremental link uses the result to decide which definitions
//! must be compiled together, and to write new modules with only some of them.

use std::sync::OnceLock;

use super::{
    Bitcode, FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID, FUNCTION_BLOCK_ID, Global, Kind, Linkage, body, constants::Constants,
    module::Module, stream::Block, tables::Tables, types::Types, unknown,
};
use crate::base::{Error, Result};

/// A mention of one global in the body or initial value of another.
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
    /// Whether the call is marked `tail`, which says that the callee does not touch the caller's stack.
    pub(crate) is_tail: bool,
    pub(crate) has_arguments: bool,
}

/// What one global refers to.
#[derive(Clone, Default)]
pub(crate) struct Node {
    /// What the global's body or initial value mentions, sorted and without repeats.
    pub(crate) references: Vec<Reference>,
    /// A function's direct calls, other than those of intrinsics.
    pub(crate) calls: Vec<DirectCall>,
    /// Whether a function calls or jumps through a pointer.
    pub(crate) calls_indirectly: bool,
    /// The number of instructions in a function's body, which stands for the cost of compiling it.
    pub(crate) instructions: usize,
}

/// A module whose function bodies have been read for their references.
pub(crate) struct Graph<'a> {
    pub(crate) module: Module<'a>,
    /// The node of each of the module's globals.
    pub(crate) nodes: Vec<Node>,
    /// The text of the assembly inside the module's functions.
    pub(crate) inline_assembly: Vec<Vec<u8>>,
    /// The block that names the LLVM which wrote the file.
    pub(super) identification: Option<Block<'a>>,
    pub(super) types: Types,
    pub(super) constants: Constants<'a>,
    /// The body of each global that has one.
    pub(super) bodies: Vec<Option<Block<'a>>>,
    /// The rest of the module, which is read when it is first needed.
    pub(super) tables: OnceLock<Result<Tables>>,
}

impl<'a> Graph<'a> {
    /// Reads a bitcode file, which must hold exactly one module.
    pub(crate) fn read(bytes: &'a [u8]) -> Result<Self> {
        let file = Bitcode::parse(bytes)?;
        let [block] = file.modules[..] else { return Err(Error::unsupported("it holds several modules")) };
        let module = Module::parse(block, file.strings)?;
        let types = Types::read(&module)?;
        let mut constants = module.constants()?;
        let mut nodes = vec![Node::default(); module.globals.len()];
        let mut bodies = vec![None; nodes.len()];
        // The bodies come in the order of the records of the functions that have one.
        let mut blocks = module.blocks(FUNCTION_BLOCK_ID);
        for ((global, node), body) in module.globals.iter().zip(&mut nodes).zip(&mut bodies) {
            match global.kind {
                _ if global.linkage == Linkage::Unknown => return Err(unknown("linkage")),
                _ if global.is_declaration => continue,
                Kind::IFunc => return Err(Error::unsupported("it has a function that is chosen at load time")),
                Kind::Function => {
                    let block = body.insert(*blocks.next().ok_or_else(|| Error::damaged("a function has no body"))?);
                    let arguments = types.signature(global.value_type)?.parameters.len();
                    *node =
                        constants.in_function(arguments, |constants| body::read(block, &module, &types, constants))?;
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
        let inline_assembly = std::mem::take(&mut constants.assembly);
        let identification = file.identification;
        let tables = OnceLock::new();
        let graph = Self { module, nodes, inline_assembly, identification, types, constants, bodies, tables };
        if (0..graph.nodes.len()).any(|index| graph.module.globals[graph.object(index)].kind == Kind::Alias) {
            return Err(Error::unsupported("it has an alias for something other than one function or variable"));
        }
        Ok(graph)
    }

    /// Whether some function in the file may call through a pointer. The answer is yes for a file that cannot be read.
    pub(crate) fn calls_indirectly(bytes: &[u8]) -> bool {
        Graph::read(bytes).map_or(true, |graph| graph.nodes.iter().any(|node| node.calls_indirectly))
    }

    /// Whether some code or data holds the address of a basic block (LLVM's `blockaddress`).
    pub(crate) fn has_block_address(&self) -> bool {
        self.constants.has_block_address
    }

    /// Whether the assembly of the module, or of one of its functions, has this name as a whole word.
    pub(crate) fn is_named_in_assembly(&self, name: &[u8]) -> bool {
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
        self.inline_assembly.iter().chain([&self.module.assembly]).any(|text| {
            memchr::memmem::find_iter(text, name).any(|start| {
                !text[..start].last().is_some_and(is_in_word) && !text.get(start + name.len()).is_some_and(is_in_word)
            })
        })
    }

    /// Whether the module has a summary for full LTO.
    pub(crate) fn has_summary(&self) -> bool {
        self.module.blocks(FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID).next().is_some()
    }

    /// Whether the module has a list of metadata with this name. Metadata that cannot be read counts as absent here,
    /// and [`Self::flags`] reports the error.
    pub(crate) fn has_named_metadata(&self, name: &[u8]) -> bool {
        self.tables().is_ok_and(|tables| tables.metadata.named.iter().any(|(list_name, _)| list_name == name))
    }

    /// Whether a variable has been given an address, as LLVM does when it lays out an AMD GPU's shared memory.
    pub(crate) fn has_absolute_address(&self, variable: usize) -> Result<bool> {
        let tables = self.tables()?;
        let mut kinds = tables.metadata.attachments.get(&(variable as u64)).into_iter().flatten().step_by(2);
        Ok(kinds.any(|kind| tables.attachment_kinds.get(kind).is_some_and(|name| name == b"absolute_symbol")))
    }

    /// The indexes of all globals that are referred to by a global for which `is_user` is true.
    pub(crate) fn referred_to_by(&self, is_user: fn(&Global<'_>) -> bool) -> impl Iterator<Item = usize> {
        let users = self.module.globals.iter().zip(&self.nodes).filter(move |(global, _)| is_user(global));
        users.flat_map(|(_, node)| &node.references).map(|reference| reference.global)
    }

    /// The index of the function or variable that an alias stands for. Any other global stands for itself.
    pub(crate) fn object(&self, mut index: usize) -> usize {
        /// This limit on aliases of aliases also ends a cycle in a damaged file.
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
