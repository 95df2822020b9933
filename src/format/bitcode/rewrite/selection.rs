//! What a slice is to hold.

use crate::format::bitcode::{Global, Linkage, Visibility};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Selection {
    /// The definitions, and all that their code and data refer to.
    pub(crate) members: Vec<SliceMember>,
    pub(crate) scaffolds: Vec<Scaffold>,
}

/// One of the module's globals, as the slice has it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SliceMember {
    /// Its index in the module.
    pub(crate) index: usize,
    /// Its new name. Without one, a local global loses the number that LLVM has given it to tell it from a namesake.
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) presence: Presence,
    pub(crate) linkage: Linkage,
    pub(crate) visibility: Visibility,
    /// Whether it stands for a function only where that has its address taken. Calls go to another member with its index.
    pub(crate) is_address: bool,
    pub(crate) kept_by: Option<KeepList>,
    /// The calling convention of a declared function, if that is to change.
    pub(crate) calling_convention: Option<u64>,
}

impl SliceMember {
    /// The global with this index, as the module has it.
    pub(crate) fn unchanged(index: usize, global: &Global<'_>) -> Self {
        Self {
            index,
            name: None,
            presence: if global.is_declaration { Presence::Declared } else { Presence::Defined },
            linkage: global.linkage,
            visibility: global.visibility,
            is_address: false,
            kept_by: None,
            calling_convention: None,
        }
    }

    /// The same global as a reference to a definition elsewhere.
    pub(crate) fn declared(self, visibility: Visibility) -> Self {
        Self { presence: Presence::Declared, linkage: Linkage::External, visibility, ..self }
    }
}

/// How much of a global the slice has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Presence {
    /// The module's own body or initial value.
    Defined,
    Declared,
    /// A variable's type and alignment, with a value that LLVM must not count on.
    Opaque,
    /// A body that uses as much of an AMD GPU as the function does, and does nothing.
    StandIn(StandIn),
}

/// LLVM's lists of the globals that LTO must neither remove nor make private.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum KeepList {
    CompilerUsed,
    /// This one also binds the linker, and the pass behind `-amdgpu-internalize-symbols`.
    Used,
}

impl KeepList {
    pub(super) const ALL: [Self; 2] = [Self::CompilerUsed, Self::Used];

    pub(super) fn name(self) -> &'static [u8] {
        match self {
            Self::CompilerUsed => b"llvm.compiler.used",
            Self::Used => b"llvm.used",
        }
    }

    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|list| list.name() == name)
    }
}

/// The registers and the stack that a function is to use. Registers have their names in assembly, such as `v40`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StandIn {
    /// The registers that a caller cannot count on afterwards.
    pub(crate) written: Vec<String>,
    /// The same for those that can be named only as clobbers.
    pub(crate) clobbered: Vec<String>,
    /// The registers that count as used, and yet keep their values.
    pub(crate) read: Vec<String>,
    /// The bytes of a local array, and the register that gets its address.
    pub(crate) array: Option<(u64, String)>,
}

/// Code that the module does not have, which is there only to sway or to question the compiler.
///
/// The names of its functions hold [`Scaffold::PREFIX`]. Functions and variables are given by their indexes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaffold {
    /// A caller of this function, about whose arguments nothing is known and whose call is never inlined. The optimiser
    /// drops it at its end. `name` must tell it from the callers in other slices.
    OutsideCaller { function: usize, name: Vec<u8> },
    /// Two AMD kernels that may call, through a pointer, a function that reads and writes this shared memory.
    SharedMemoryUsers(usize),
    /// A function that calls each of these, with or without the mark `tail`, and then has this assembly.
    Reporter { calls: Vec<(usize, bool)>, assembly: String },
    /// A function that may use every register of an AMD GPU, and reads these.
    RegisterUser(Vec<String>),
}

impl Scaffold {
    pub(crate) const PREFIX: &'static str = "__fatlink_scaffold";
    /// The name of a reporter that is its slice's first scaffold.
    pub(crate) const REPORTER: &'static str = ".L__fatlink_scaffold_0";
    /// The section of the stand-ins, reporters and register users. Nothing in it may reach the image.
    pub(crate) const SECTION: &'static str = ".fatlink.scaffolds";

    /// Whether it is there for the optimiser, and not for code generation.
    pub(super) fn is_for_optimiser(&self) -> bool {
        matches!(self, Self::OutsideCaller { .. } | Self::SharedMemoryUsers(_))
    }

    pub(super) fn function_count(&self) -> usize {
        match self {
            Self::SharedMemoryUsers(_) => 3,
            _ => 1,
        }
    }
}
