//! Describes a host object (one for the CPU) that is to be written, in terms that ELF, COFF and Mach-O all have. The
//! code in `registration/` fills in an [`ObjectPlan`], and the other files of this folder write it.
//!
//! Symbol names are as stored in the file; [`c_name`] gives the stored form of a C name.
//!
//! An image is device code for one target, and is finished once the device link has made it. A fat binary or an offload
//! binary is a container of images. A word has the size of a pointer. `Pieces` is output kept as a list of byte slices,
//! to avoid copies.

use crate::base::{
    OffloadKind, Pieces,
    machine::{Machine, ObjectFormat},
};

/// The description of a host object that fatlink writes, such as the one that registers a program's device code.
#[derive(Debug, Default)]
pub(crate) struct ObjectPlan<'a> {
    /// An object for the same machine, whose code and unwind tables are copied in with local symbols. Each symbol that
    /// this object leaves undefined must be a label of the plan.
    pub(crate) code: Option<&'a [u8]>,
    pub(crate) sections: Vec<Section<'a>>,
    /// A function of `code` that runs before the program's own constructors.
    pub(crate) constructor: Option<Vec<u8>>,
    /// Further names for labels and functions, which the other objects of the link can refer to.
    pub(crate) aliases: Vec<SymbolAlias>,
    /// Symbols of other objects that garbage collection must spare, if they exist.
    pub(crate) keep: Vec<Vec<u8>>,
}

impl<'a> ObjectPlan<'a> {
    /// Plans an object that only carries offload binaries to a later link, as a compiler's output does.
    pub(crate) fn carrying(containers: Pieces<'a>) -> Self {
        let section =
            Section { purpose: SectionPurpose::Unlinked, alignment: 8, items: vec![SectionItem::Bytes(containers)] };
        Self { sections: vec![section], ..Self::default() }
    }

    /// The arrays whose bounds the plan refers to, each once.
    pub(crate) fn arrays(&self) -> Vec<LinkerArray> {
        let mut arrays = Vec::new();
        for item in self.sections.iter().flat_map(|section| &section.items) {
            if let SectionItem::Pointer(PointerTarget::Start(array)) = item
                && !arrays.contains(array)
            {
                arrays.push(*array);
            }
        }
        arrays
    }
}

/// A hidden global symbol `name` at the address of the plan's symbol `target`.
#[derive(Debug)]
pub(crate) struct SymbolAlias {
    pub(crate) name: Vec<u8>,
    pub(crate) target: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Section<'a> {
    pub(crate) purpose: SectionPurpose,
    pub(crate) alignment: u64,
    pub(crate) items: Vec<SectionItem<'a>>,
}

/// What a section is for. Each format has its own name and flags for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SectionPurpose {
    /// Tables that are read-only once their pointers are filled in.
    Constants,
    Data,
    /// Data that starts as zeros. It takes no room in the file, so it holds only labels and zero words.
    Zeroed,
    /// Device code that is not linked yet, and that the host linker leaves out.
    Unlinked,
    /// Finished device code.
    Images(OffloadKind, Placement),
    /// The record that CUDA's or HIP's runtime is given for a fat binary.
    Descriptor(OffloadKind),
    /// The IDs of the nvcc modules (objects from `nvcc -rdc=true`) that are linked already.
    ModuleIds,
    /// The notes that tell later links how the device variables are used. Only ELF files get them.
    VariableNotes,
}

/// Which section finished images go into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// The section in which the vendors' tools look for them.
    Usual,
    /// A section whose name keeps a later link from merging them with unlinked device code.
    Relocatable,
    /// A section behind all host code and data, which large images would otherwise push out of each other's reach.
    Far,
}

/// One thing in a section. The items are laid out in their order.
#[derive(Debug)]
pub(crate) enum SectionItem<'a> {
    /// A name for what follows, which only this object sees.
    Label(Vec<u8>),
    Bytes(Pieces<'a>),
    U32(u32),
    /// A number with the size and alignment of a pointer.
    Word(u64),
    /// This many words of zeros.
    ZeroWords(usize),
    Pointer(PointerTarget),
}

#[derive(Clone, Debug)]
pub(crate) enum PointerTarget {
    /// A label of the plan, or else a symbol from elsewhere, and an offset.
    Symbol(Vec<u8>, usize),
    /// The start of an array.
    Start(LinkerArray),
    /// The end of an array. The plan must point at its start too.
    End(LinkerArray),
}

/// An array that the linker assembles from the same section of every object. It may be empty, and on COFF it may
/// hold runs of zeros between the objects' parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkerArray {
    /// The section's name on ELF and COFF.
    pub(crate) name: &'static str,
    /// The size of one element, in bytes.
    pub(crate) record_size: usize,
}

impl LinkerArray {
    /// The symbols at its start and end. ELF linkers define them; on COFF the object does.
    pub(crate) fn bounds(self) -> [String; 2] {
        ["start", "stop"].map(|bound| format!("__{bound}_{}", self.name))
    }
}

/// Returns the symbol for a name in C, which on Mach-O has an underscore in front.
pub(crate) fn c_name(machine: &Machine, name: &str) -> Vec<u8> {
    let prefix = if machine.format == ObjectFormat::MachO { "_" } else { "" };
    [prefix, name].concat().into_bytes()
}
