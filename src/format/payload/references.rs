//! Builds the graph of what each function and variable refers to, in a file of relocatable device code (an image). A
//! link's checks use the graph to find what the kernels reach.
//!
//! Where a format does not tell exactly, the graph has too many references and too many writable variables, never too
//! few.

use foldhash::HashMap;
use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SectionKind, SymbolFlags, SymbolKind,
};

use super::{cubin::STO_CUDA_ENTRY, ptx_flows};
use crate::{
    base::{ImageFormat, Strength, Symbol},
    format::{
        address_flows::AddressFlows,
        bitcode::{self, Global, Graph, Kind, Linkage},
    },
};

/// Who can write to a variable that outlasts a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    /// Nobody can, since the symbol is a function, a constant, or shared memory.
    #[default]
    None,
    /// The variable lies in constant memory, which the host can write to if it registers the variable.
    ByHost,
    /// Kernels can write to the variable.
    ByDevice,
}

/// The address space of constant memory on both vendors' GPUs.
const CONSTANT_MEMORY: u64 = 4;

/// A function or variable that a file defines or refers to.
#[derive(Clone, Debug, Default)]
pub(crate) struct SymbolNode<'a> {
    pub(crate) name: &'a [u8],
    /// Whether the name means nothing to other files.
    pub(crate) is_local: bool,
    /// Whether the definition is weak, common or strong, or `None` if the file only refers to the name.
    pub(crate) strength: Option<Strength>,
    pub(crate) is_kernel: bool,
    pub(crate) access: Access,
    /// The indexes of the nodes that its code or its initial value mentions.
    pub(crate) references: Vec<usize>,
}

/// Returns the graph of bitcode, a cubin or an ELF object. For anything else, each of `symbols` is taken to refer to
/// all others.
pub(crate) fn symbol_graph<'a>(image: &'a [u8], symbols: &[Symbol<'a>]) -> Vec<SymbolNode<'a>> {
    let exact = match ImageFormat::of(image) {
        ImageFormat::Bitcode => of_bitcode(image),
        ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Elf => of_object(image),
        _ => None,
    };
    exact.unwrap_or_else(|| of_opaque_code(symbols))
}

/// Returns where the addresses of variables go in an image. `ptx` is the PTX that the image was compiled from, if that
/// is at hand. Code that shows no flows counts as writing every variable that it refers to.
pub(crate) fn address_flows<'a>(image: &'a [u8], ptx: Option<&'a [u8]>, symbols: &[Symbol<'a>]) -> AddressFlows<'a> {
    let exact = match ImageFormat::of(image) {
        ImageFormat::Bitcode => bitcode::address_flows(image).ok(),
        ImageFormat::Ptx => ptx_flows::address_flows(image),
        _ => ptx.and_then(ptx_flows::address_flows),
    };
    exact.unwrap_or_else(|| {
        let nodes = symbol_graph(image, symbols);
        let mut file = AddressFlows::default();
        for node in &nodes {
            if node.strength.is_some() {
                file.define(node.name, 0);
            }
            for target in node.references.iter().map(|&index| &nodes[index]) {
                file.hold_address(node.name, target.name, target.access != Access::None || target.strength.is_none());
            }
        }
        file
    })
}

fn of_bitcode(image: &[u8]) -> Option<Vec<SymbolNode<'_>>> {
    let graph = Graph::read(image).ok()?;
    let nodes = graph.module.globals.iter().zip(&graph.nodes).map(|(global, node)| SymbolNode {
        name: global.symbol_name(),
        is_local: global.linkage.is_local(),
        strength: strength_of(global),
        is_kernel: global.is_kernel,
        access: match global.kind {
            Kind::Variable if global.is_constant || global.is_shared_memory() => Access::None,
            Kind::Variable if global.address_space == CONSTANT_MEMORY => Access::ByHost,
            Kind::Variable => Access::ByDevice,
            _ => Access::None,
        },
        references: node.references.iter().map(|reference| reference.global).collect(),
    });
    Some(nodes.collect())
}

/// Tells whether a global of bitcode is a weak, common or strong definition. Returns `None` if it is no definition for
/// a linker.
pub(crate) fn strength_of(global: &Global<'_>) -> Option<Strength> {
    match global.linkage {
        _ if global.is_declaration => None,
        Linkage::AvailableExternally => None,
        Linkage::Common => Some(Strength::Common),
        Linkage::Weak | Linkage::WeakOdr | Linkage::LinkOnce | Linkage::LinkOnceOdr => Some(Strength::Weak),
        _ => Some(Strength::Strong),
    }
}

/// Returns the graph of an ELF file. The nodes are the symbols, under their own indexes, and then one for each section.
///
/// A section's node refers to all its local symbols, because an assembler leaves no relocation for a local function in
/// the same section, and names a local variable by its section.
pub(super) fn of_object(image: &[u8]) -> Option<Vec<SymbolNode<'_>>> {
    let file = File::parse(image).ok()?;
    let is_cubin = ImageFormat::of(image) == ImageFormat::Cubin;
    let first_section = file.symbols().last().map_or(0, |symbol| symbol.index().0 + 1);
    let section_count = file.sections().last().map_or(0, |section| section.index().0 + 1);
    let mut nodes = vec![SymbolNode { is_local: true, ..SymbolNode::default() }; first_section + section_count];

    let mut extents: HashMap<SectionIndex, Vec<SymbolExtent>> = HashMap::default();
    for symbol in file.symbols() {
        let index = symbol.index().0;
        let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
        let name = symbol.name_bytes().ok()?;
        let is_function = symbol.kind() == SymbolKind::Text;
        let is_section = symbol.kind() == SymbolKind::Section;
        let is_variable = !is_function && !is_section && symbol.size() > 0;
        let has_kernel_flag =
            matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other.0 & STO_CUDA_ENTRY != 0);
        let strength = if symbol.is_weak() { Strength::Weak } else { Strength::Strong };
        nodes[index] = SymbolNode {
            name,
            is_local: !symbol.is_global(),
            strength: (!symbol.is_undefined()).then_some(strength),
            is_kernel: is_cubin && is_function && has_kernel_flag,
            access: match &section {
                Some(section) if is_variable => access(section, name, is_cubin),
                _ => Access::None,
            },
            references: Vec::new(),
        };
        let Some(section) = section.map(|section| section.index()) else { continue };
        if is_function || is_section {
            nodes[index].references.push(first_section + section.0);
        }
        if !symbol.is_global() && !is_section {
            nodes[first_section + section.0].references.push(index);
        }
        if symbol.size() > 0 {
            extents.entry(section).or_default().push(SymbolExtent {
                start: symbol.address(),
                size: symbol.size(),
                index,
            });
        }
    }

    for section in file.sections() {
        let mut extents = extents.remove(&section.index()).unwrap_or_default();
        extents.sort_unstable();
        // Aliases share the references of the one symbol among them that is looked up below.
        for pair in extents.windows(2).filter(|pair| pair[0].start == pair[1].start) {
            nodes[pair[0].index].references.push(pair[1].index);
        }
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(target) = relocation.target() else { continue };
            // A relocation belongs to the symbol that covers it, or else to its section.
            let before = &extents[..extents.partition_point(|extent| extent.start <= offset)];
            let owner = before.last().filter(|extent| offset - extent.start < extent.size);
            let owner = owner.map_or(first_section + section.index().0, |extent| extent.index);
            if target.0 < first_section {
                nodes[owner].references.push(target.0);
            }
        }
    }
    Some(nodes)
}

/// The bytes of its section that a symbol covers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SymbolExtent {
    start: u64,
    size: u64,
    /// The symbol's index, which is also that of its node.
    index: usize,
}

/// Tells who can write to a variable in this section. nvcc puts `const` variables among the others, so in a cubin only
/// the compiler's own literals are known to be constant.
pub(super) fn access(section: &object::Section<'_, '_>, symbol: &[u8], is_cubin: bool) -> Access {
    let is_data = matches!(section.kind(), SectionKind::Data | SectionKind::UninitializedData);
    match section.name().unwrap_or_default() {
        ".nv.constant3" if is_cubin => Access::ByHost,
        name if is_cubin && name.starts_with(".nv.global") && !is_nvidia_literal(symbol) => Access::ByDevice,
        name if !is_cubin && is_data && !name.starts_with(".data.rel.ro") => Access::ByDevice,
        _ => Access::None,
    }
}

/// Whether the name is one that nvcc or clang gives to a literal, such as a string, in code for an NVIDIA GPU.
pub(super) fn is_nvidia_literal(symbol: &[u8]) -> bool {
    symbol.starts_with(b"$") || symbol.starts_with(b"_$_")
}

/// Returns the graph of code that cannot be read. Each symbol refers to one more node, which stands for the whole file
/// and refers to them all.
fn of_opaque_code<'a>(symbols: &[Symbol<'a>]) -> Vec<SymbolNode<'a>> {
    let file_node_index = symbols.len();
    let node = |symbol: &Symbol<'a>| SymbolNode {
        name: symbol.name,
        is_local: false,
        strength: Strength::of(symbol),
        is_kernel: symbol.is_defined() && symbol.function,
        access: if symbol.is_defined() && !symbol.function { Access::ByDevice } else { Access::None },
        references: vec![file_node_index],
    };
    let file_node = SymbolNode { is_local: true, references: (0..file_node_index).collect(), ..SymbolNode::default() };
    symbols.iter().map(node).chain([file_node]).collect()
}
