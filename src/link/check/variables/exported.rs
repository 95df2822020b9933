//! Tells which exported device variables the host code of a link's libraries may access through a shared runtime, as
//! with `cudaMemcpyToSymbol`. A static runtime knows only the variables of the file that it is part of.

use foldhash::HashSet;

use super::{host_access::is_imported_by, library::LibraryWithImages};
use crate::{
    base::Arena,
    format::host::{archive::File, read},
};

/// The exported variables that host code may access.
pub(super) enum HostAccess<'a> {
    /// The host may access any variable.
    Any,
    /// The host may access only these names, which are the symbols of the libraries that make such calls.
    Named(HashSet<&'a [u8]>),
}

impl<'a> HostAccess<'a> {
    /// Works out the host's access from the runtime functions that the `libraries` import.
    pub(super) fn of(libraries: &[File<'a>], arena: &'a Arena) -> Self {
        let callers: Vec<File<'a>> = libraries.iter().filter(|(_, bytes)| is_imported_by(bytes)).cloned().collect();
        // A caller with no images has no variables of its own, so it may be given the address of any variable.
        if LibraryWithImages::among(&callers, arena).len() < callers.len() {
            return Self::Any;
        }
        let symbols = callers.iter().flat_map(|(_, bytes)| read::symbols(bytes).unwrap_or_default());
        Self::Named(symbols.map(|symbol| symbol.name).collect())
    }

    pub(super) fn includes(&self, variable: &[u8]) -> bool {
        match self {
            Self::Any => true,
            Self::Named(names) => names.contains(variable),
        }
    }
}
