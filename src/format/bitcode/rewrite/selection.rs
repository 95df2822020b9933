//! What a slice is to hold. A *slice* is a new bitcode module with some of another module's definitions.
//!
//! Each global that the slice takes from the module is a *member*. A *scaffold* is code that fatlink adds to sway or to
//! question the compiler. A *stand-in* is a body that does nothing, but uses the same registers and stack as the
//! function that it replaces.
//!
//! An incremental link fills in a [`Selection`] for each module that one of its jobs needs, and `Graph::rewrite` writes
//! the slice.

use crate::format::bitcode::{Global, Linkage, Visibility};

/// The members and scaffolds of one slice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Selection {
    /// The definitions, and all that their code and data refer to.
    pub(crate) members: Vec<SliceMember>,
    pub(crate) scaffolds: Vec<Scaffold>,
}

/// One of the module's globals, as the slice has it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SliceMember {
    /// The global's index in the module.
    pub(crate) index: usize,
    /// The global's new name. If none is given, a local global loses the number that LLVM has added to tell it from a
    /// namesake.
    pub(crate) name: Option<Vec<u8>>,
    pub(crate) presence: Presence,
    pub(crate) linkage: Linkage,
    pub(crate) visibility: Visibility,
    /// Whether this member is used only where the function has its address taken. Calls then go to another member with
    /// the same index.
    pub(crate) is_address: bool,
    /// The list, such as `llvm.used`, in which the slice is to name the global.
    pub(crate) kept_by: Option<KeepList>,
    /// The calling convention of a declared function, if that is to change.
    pub(crate) calling_convention: Option<u64>,
    /// Whether an AMD function is to count as bound by memory, if LLVM is not to work that out itself.
    pub(crate) is_memory_bound: Option<bool>,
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
            is_memory_bound: None,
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
    /// The slice has the module's own body or initial value.
    Defined,
    /// The slice only declares the global.
    Declared,
    /// The slice has a variable's type and alignment, with a value that LLVM must not count on.
    Opaque,
    /// The slice has a body that does nothing, but uses as much of an AMD GPU's registers and stack as the function
    /// does.
    StandIn(StandIn),
}

/// LLVM's lists of the globals that LTO must neither remove nor make private.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum KeepList {
    /// The list `llvm.compiler.used`, which binds only the compiler.
    CompilerUsed,
    /// The list `llvm.used`, which also binds the linker, and the pass behind `-amdgpu-internalize-symbols`.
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

    /// The list that a variable with this name is, if it is one.
    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|list| list.name() == name)
    }
}

/// The registers and the stack that a stand-in is to use. Registers have their names in assembly, such as `v40`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StandIn {
    /// The registers that the stand-in writes, so that a caller cannot count on them afterwards.
    pub(crate) written: Vec<String>,
    /// Further registers that the stand-in writes, which inline assembly can name only as clobbers.
    pub(crate) clobbered: Vec<String>,
    /// The registers that count as used, and yet keep their values.
    pub(crate) read: Vec<String>,
    /// The size in bytes of an array on the stack, and the register that gets its address.
    pub(crate) array: Option<(u64, String)>,
}

/// Code that the module does not have, which is there only to sway or to question the compiler.
///
/// The names of its functions hold [`Scaffold::PREFIX`]. Functions and variables are given by their indexes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaffold {
    /// A function that calls `function` with arguments about which nothing is known, in a call that is never inlined.
    /// The optimiser drops the caller when it has finished. `name` must tell the caller from those in other slices.
    OutsideCaller { function: usize, name: Vec<u8> },
    /// A function that reads and writes the variable in shared memory with this index, and two AMD kernels that may
    /// call that function through a pointer.
    SharedMemoryUsers(usize),
    /// A function that calls each function in `calls`, and then has the inline assembly `assembly`. The flag beside
    /// each callee says whether its call is marked `tail`.
    Reporter { calls: Vec<(usize, bool)>, assembly: String },
    /// A function that may use every register of an AMD GPU, and that reads the named registers.
    RegisterUser(Vec<String>),
}

impl Scaffold {
    /// The text that the name of every scaffold's function holds.
    pub(crate) const PREFIX: &'static str = "__fatlink_scaffold";
    /// The name of a reporter that is its slice's first scaffold.
    pub(crate) const REPORTER: &'static str = ".L__fatlink_scaffold_0";
    /// The section of the stand-ins, reporters and register users. Nothing in it may reach the linked device code.
    pub(crate) const SECTION: &'static str = ".fatlink.scaffolds";

    /// Whether the scaffold is there for the optimiser, and not for code generation.
    pub(super) fn is_for_optimiser(&self) -> bool {
        matches!(self, Self::OutsideCaller { .. } | Self::SharedMemoryUsers(_))
    }

    /// How many functions the scaffold adds to a slice.
    pub(super) fn function_count(&self) -> usize {
        match self {
            Self::SharedMemoryUsers(_) => 3,
            _ => 1,
        }
    }
}
