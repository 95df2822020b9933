//! The files that nvcc would give to nvlink.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

use super::{NvccLine, modules_in};
use crate::{
    backend::toolchain::{Cuda, Hints},
    base::Arena,
    format::host::{
        nvcc,
        read::{self, FileKind},
    },
    link::units,
    linkers::inputs::find_library,
};

/// The extensions of the sources that nvcc leaves to the host compiler.
const HOST_SOURCES: [&str; 4] = ["c", "cc", "cpp", "cxx"];

/// Each file once. As for nvlink, a library that is not found as an archive has no device code.
pub(super) fn files(line: &NvccLine, hints: &Hints) -> Vec<PathBuf> {
    let mut folders: Vec<PathBuf> = line.items("library-path").map(PathBuf::from).collect();
    if line.has("library") {
        folders.extend(Cuda::find(hints).iter().flat_map(|cuda| cuda.library_dirs(env::consts::ARCH)));
        folders.extend(env::var_os("LIBRARY_PATH").iter().flat_map(env::split_paths));
    }
    let libraries = line.items("library").filter_map(|name| find_library(&name, &folders, true).next());
    let mut paths = IndexMap::new();
    // Each device link takes from the device runtime what it needs.
    for path in line.files.iter().cloned().chain(libraries).filter(|path| !nvcc::is_device_runtime(path)) {
        paths.entry(fs::canonicalize(&path).unwrap_or_else(|_| path.clone())).or_insert(path);
    }
    paths.into_values().collect()
}

/// Whether nvlink would keep every kernel and variable. It does if any object or member does not record which of them its
/// host code refers to, as only those of `nvcc -rdc` do.
pub(super) fn hide_references(line: &NvccLine, files: &[PathBuf]) -> bool {
    let arena = Arena::default();
    let is_all_cuda = line.values("x").last().is_some_and(|language| language == "cu");
    let is_host_source = |path: &Path| {
        !is_all_cuda && path.extension().is_some_and(|own| HOST_SOURCES.iter().any(|known| own == *known))
    };
    let is_other_object = |bytes: &[u8]| {
        matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode)
            && read::symbols(bytes).map_or(true, |symbols| modules_in(&symbols).next().is_none())
    };
    let has_other_object = |path: &Path| {
        units::read::files_in(path, &arena).is_ok_and(|objects| objects.iter().any(|(_, bytes)| is_other_object(bytes)))
    };
    files.iter().any(|path| is_host_source(path) || has_other_object(path))
}
