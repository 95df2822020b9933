//! The format-neutral description of a global symbol. The readers of ELF, COFF, Mach-O and LLVM bitcode produce it, so
//! that the code which resolves symbols need not know the format.

/// Whether a file defines a symbol or only refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SymbolState {
    Defined,
    Undefined,
    /// A tentative definition (`-fcommon`), which yields to a real one.
    Common,
}

/// One global entry of a file's symbol table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Symbol<'a> {
    /// The name as the file stores it, which on Mach-O includes the leading underscore.
    pub(crate) name: &'a [u8],
    pub(crate) state: SymbolState,
    pub(crate) weak: bool,
    /// Whether the symbol names code rather than data.
    pub(crate) function: bool,
    /// Whether the symbol has other than default visibility, so that no shared library can satisfy a reference to it.
    /// This is never set in COFF or Mach-O.
    pub(crate) hidden: bool,
}

impl Symbol<'_> {
    pub(crate) fn is_defined(&self) -> bool {
        self.state != SymbolState::Undefined
    }

    /// Whether this is a strong reference, for which the link fails unless something defines the symbol.
    pub(crate) fn is_needed(&self) -> bool {
        self.state == SymbolState::Undefined && !self.weak
    }
}
