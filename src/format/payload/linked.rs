//! Finds the writable variables of a linked device image, and the code that uses each.
//!
//! A cubin keeps its relocations. Other images have none for their own symbols, so their code is searched for the
//! addresses that it computes. If neither way shows who uses a variable, every function is taken to use it.
//!
//! An image is device code for one target. A link's check of device variables uses the result to tell which kernels
//! reach a variable. The uses form a graph, in which each symbol and each section is a node with the indices of the
//! nodes that it refers to. `Access` says who can write to a variable: nobody, only the host (constant memory), or
//! kernels.

use std::cell::OnceCell;

use foldhash::HashSet;
use iced_x86::{Decoder, DecoderOptions};
use object::{Architecture, File, Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolFlags, SymbolKind};

use super::{
    amd_calls::{self, DESCRIPTOR_SUFFIX},
    cubin, names,
    references::{self, Access, SymbolNode},
};
use crate::{base::ImageFormat, format::host::variable_record::ImageId};

/// HIP's images keep the initial value of a managed variable under the variable's name with this suffix.
const MANAGED_SUFFIX: &[u8] = b".managed";

/// A variable that the device or the host may be able to write.
pub(crate) struct ImageVariable<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) is_weak: bool,
    pub(crate) access: Access,
    /// Whether the name means nothing to other files.
    pub(crate) is_local: bool,
    /// Whether the variable is `__managed__`, so that host code uses it like any variable of its own.
    pub(crate) is_managed: bool,
}

/// A linked cubin, AMD code object or image for the CPU.
pub(crate) struct LinkedImage<'a> {
    file: File<'a>,
    bytes: &'a [u8],
    pub(crate) variables: Vec<ImageVariable<'a>>,
    /// What each symbol refers to. The graph takes a pass over all the code, so it is made when it is first needed.
    graph: OnceCell<Vec<SymbolNode<'a>>>,
}

impl<'a> LinkedImage<'a> {
    /// Reads an image. Returns `None` unless it is machine code that can be read.
    pub(crate) fn read(bytes: &'a [u8]) -> Option<Self> {
        let format = ImageFormat::of(bytes);
        if !matches!(format, ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Elf) {
            return None;
        }
        let file = File::parse(bytes).ok()?;
        let mut variables: Vec<_> = file.symbols().filter_map(|symbol| variable(&file, &symbol, format)).collect();
        let managed: HashSet<&[u8]> =
            variables.iter().filter_map(|variable| variable.name.strip_suffix(MANAGED_SUFFIX)).collect();
        variables.iter_mut().for_each(|variable| variable.is_managed |= managed.contains(variable.name));
        Some(Self { file, bytes, variables, graph: OnceCell::new() })
    }

    /// Returns a hash of the names that the image defines for other files. It does not depend on how the image is
    /// stored, or on its debug data.
    pub(crate) fn id(&self) -> ImageId {
        let definitions = self.file.symbols().filter(|symbol| symbol.is_global() && !symbol.is_undefined());
        let mut names: Vec<&[u8]> = definitions.filter_map(|symbol| symbol.name_bytes().ok()).collect();
        names.sort_unstable();
        let mut hasher = blake3::Hasher::new();
        names.iter().for_each(|name| _ = hasher.update(name).update(b"\0"));
        let mut id = ImageId::default();
        hasher.finalize_xof().fill(&mut id);
        id
    }

    /// Whether the image is a cubin that was linked by the tools of CUDA 13 or later.
    pub(crate) fn is_from_cuda_13_on(&self) -> bool {
        ImageFormat::of(self.bytes) == ImageFormat::Cubin
            && cubin::toolkit(self.bytes).is_some_and(|(major, _)| major >= 13)
    }

    pub(crate) fn kernels(&self) -> HashSet<&'a [u8]> {
        self.graph().iter().filter(|node| node.is_kernel).map(|node| node.name).collect()
    }

    /// The names of the functions and variables that are reached from those that `is_root` picks.
    pub(crate) fn reached_from(&self, is_root: impl Fn(&SymbolNode<'a>) -> bool) -> HashSet<&'a [u8]> {
        let graph = self.graph();
        let mut pending: Vec<usize> = (0..graph.len()).filter(|&index| is_root(&graph[index])).collect();
        let mut reached = HashSet::default();
        while let Some(index) = pending.pop() {
            if reached.insert(index) {
                pending.extend(&graph[index].references);
            }
        }
        reached.into_iter().map(|index| graph[index].name).collect()
    }

    fn graph(&self) -> &[SymbolNode<'a>] {
        self.graph.get_or_init(|| {
            let mut nodes = references::of_object(self.bytes).unwrap_or_default();
            if nodes.is_empty() {
                return nodes;
            }
            let with_unknown_users = if ImageFormat::of(self.bytes) == ImageFormat::Cubin {
                self.behind_constant_memory(&nodes)
            } else {
                self.mark_kernels(&mut nodes);
                match self.follow_addresses(&mut nodes) {
                    Some(()) => return nodes,
                    None => (0..nodes.len()).filter(|&index| nodes[index].access != Access::None).collect(),
                }
            };
            // One more node refers to all whose users are unknown, and every function refers to that node.
            let unknown_users_node = nodes.len();
            for function in self.file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
                nodes[function.index().0].references.push(unknown_users_node);
            }
            nodes.push(SymbolNode { references: with_unknown_users, ..SymbolNode::default() });
            nodes
        })
    }

    /// Returns the nodes that lie in a cubin's constant memory, or have their address there. nvlink leaves no
    /// relocation in the code that uses them.
    fn behind_constant_memory(&self, nodes: &[SymbolNode<'a>]) -> Vec<usize> {
        let mut indices: Vec<usize> = (0..nodes.len()).filter(|&index| nodes[index].access == Access::ByHost).collect();
        let banks =
            self.file.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".nv.constant")));
        for (_, relocation) in banks.flat_map(|section| section.relocations()) {
            if let RelocationTarget::Symbol(target) = relocation.target()
                && target.0 < nodes.len()
            {
                indices.push(target.0);
            }
        }
        indices
    }

    /// Marks the kernels: on an AMD GPU the functions with a descriptor, and on any device OpenMP's target regions.
    fn mark_kernels(&self, nodes: &mut [SymbolNode<'a>]) {
        let with_descriptor: HashSet<&[u8]> =
            nodes.iter().filter_map(|node| node.name.strip_suffix(DESCRIPTOR_SUFFIX)).collect();
        for function in self.file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
            let node = &mut nodes[function.index().0];
            node.is_kernel = with_descriptor.contains(node.name) || names::is_target_region(node.name);
        }
    }

    /// Sets each node's references from the addresses in its code or data. Returns `None` for a CPU whose code is not
    /// understood.
    fn follow_addresses(&self, nodes: &mut [SymbolNode<'a>]) -> Option<()> {
        let addresses_in = match self.file.architecture() {
            _ if ImageFormat::of(self.bytes) == ImageFormat::Hsaco => amd_calls::addresses_in,
            Architecture::X86_64 => x86_addresses_in,
            _ => return None,
        };
        nodes.iter_mut().for_each(|node| node.references.clear());
        let mut symbols: Vec<_> =
            self.file.symbols().filter(|symbol| symbol.is_definition() && symbol.size() > 0).collect();
        symbols.sort_by_key(ObjectSymbol::address);
        let node_at = |address: u64| {
            let symbol = symbols[..symbols.partition_point(|symbol| symbol.address() <= address)].last()?;
            (address - symbol.address() < symbol.size()).then(|| symbol.index().0)
        };

        // Aliases lead to each other, since an address finds only one of them.
        for pair in symbols.windows(2).filter(|pair| pair[0].address() == pair[1].address()) {
            nodes[pair[0].index().0].references.push(pair[1].index().0);
            nodes[pair[1].index().0].references.push(pair[0].index().0);
        }
        let pointers = amd_calls::pointers(&self.file);
        for (&pointer_address, &target) in &pointers {
            if let Some(owner) = node_at(pointer_address) {
                nodes[owner].references.extend(node_at(target));
            }
        }
        // Overlapping symbols must not make the same code be read again and again.
        let mut read_up_to = 0;
        for function in symbols.iter().filter(|symbol| symbol.kind() == SymbolKind::Text) {
            if function.address() < read_up_to {
                continue;
            }
            let Some(code) = amd_calls::content(&self.file, function) else { continue };
            read_up_to = function.address().saturating_add(function.size());
            // An address that belongs to no symbol may be a slot of the global offset table.
            let target = |address: u64| node_at(address).or_else(|| node_at(*pointers.get(&address)?));
            let targets = addresses_in(code, function.address()).into_iter().filter_map(target);
            nodes[function.index().0].references.extend(targets);
        }
        Some(())
    }
}

/// Describes the symbol if it is a variable that the device or the host can write.
fn variable<'a>(file: &File<'a>, symbol: &object::Symbol<'a, '_>, format: ImageFormat) -> Option<ImageVariable<'a>> {
    if matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Section) || symbol.size() == 0 {
        return None;
    }
    let name = symbol.name_bytes().ok()?;
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    // An AMD image has its `__constant__` variables among the constants.
    let is_in_amds_constant_memory = format == ImageFormat::Hsaco
        && section.name() == Ok(".rodata")
        && symbol.is_global()
        && !name.ends_with(DESCRIPTOR_SUFFIX);
    let access = match references::access(&section, name, format == ImageFormat::Cubin) {
        Access::None if is_in_amds_constant_memory => Access::ByHost,
        Access::None => return None,
        access => access,
    };
    let has_managed_flag =
        matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other.0 & cubin::STO_CUDA_MANAGED != 0);
    let is_managed = format == ImageFormat::Cubin && has_managed_flag;
    Some(ImageVariable { name, is_weak: symbol.is_weak(), access, is_local: !symbol.is_global(), is_managed })
}

/// The addresses that the position-independent x86-64 code at `start` jumps to or computes.
fn x86_addresses_in(code: &[u8], start: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let addresses = instructions.map(|instruction| match instruction.is_ip_rel_memory_operand() {
        true => instruction.ip_rel_memory_address(),
        false => instruction.near_branch_target(),
    });
    addresses.filter(|&address| address != 0).collect()
}
