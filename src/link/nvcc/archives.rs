//! Finds the archive members that nvcc's link would load, although a host linker alone would not.
//!
//! Each compilation by `nvcc -rdc=true` is a *module* with an ID. A member holds one module, or several if `ld -r` has
//! merged objects. nvlink takes every module in every archive, needed or not, and whatever GPU it is for. The object of
//! `nvcc -dlink` then refers to each module's `__fatbinwrap_ID`, so the host linker loads them all, and their
//! constructors run. Programs rely on that for plug-ins. Only CUDA's device runtime is left out unless device code
//! calls it.
//!
//! `nvcc/mod.rs` calls these functions with the host linker's inputs, or with its `selection`: the objects that it is
//! expected to load. A module is *device-linked* if some file holds its linked device code, and is *waiting* if none
//! does. `DESCRIPTOR` is the prefix `__fatbinwrap`.

use std::path::PathBuf;

use super::{ModuleId, is_linked, modules_in, modules_linked_by};
use crate::{
    base::{Arena, Origin},
    format::host::{
        archive::Archive,
        nvcc::{DESCRIPTOR, is_device_runtime},
        read,
    },
    linkers::inputs::{HostSelection, Inputs, is_ordinary},
};

/// The modules in the archives on the host's line, as the archives' symbol indexes list them.
pub(super) fn modules<'a>(inputs: &Inputs<'a>, arena: &'a Arena) -> Vec<ModuleId<'a>> {
    // nvlink, too, knows an archive by its name.
    let is_archive = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "a" || extension == "lib");
    let index = |path: PathBuf| {
        let archive = Archive::open(&Origin::file(&path), arena.map(&path).ok()?, arena).ok()?;
        // Searching the index, which lies before the first member, is much faster than reading it.
        memchr::memmem::find(archive.head()?, DESCRIPTOR).and_then(|_| archive.index().ok()?)
    };
    let archives = inputs.files().into_iter().filter(|path| is_archive(path) && !is_device_runtime(path));
    archives.filter_map(index).flatten().filter_map(|(name, _)| name.strip_prefix(DESCRIPTOR)).collect()
}

/// Whether an object that the host loads has a module that nothing on the command line has device-linked.
pub(super) fn has_waiting_module(selection: &HostSelection<'_>) -> bool {
    let objects = selection.loaded.iter().filter(|object| !is_ordinary(object.bytes));
    let mut symbols = objects.map(|object| read::symbols(object.bytes).unwrap_or_default());
    symbols.any(|symbols| modules_in(&symbols).any(|id| !is_linked(id, selection)))
}

/// Whether an output of `nvcc -dlink` is on the command line. If so, the user has already chosen which archives are
/// device-linked.
pub(super) fn has_device_link(selection: &HostSelection<'_>) -> bool {
    let named = selection.loaded.iter().filter(|object| object.origin.member().is_none() && !is_ordinary(object.bytes));
    let mut symbols = named.map(|object| read::symbols(object.bytes).unwrap_or_default());
    symbols.any(|symbols| modules_linked_by(&symbols).next().is_some())
}
