//! Works out which files nvcc would give to nvlink, its device linker, for a given nvcc command line.
//!
//! `fatlink dlink` links these files. `flags.rs` asks [`hide_references`] about them, to learn whether nvlink may drop
//! the kernels and variables that no host code uses. `hints` tell where the CUDA toolkit may be.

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

/// The input files of the command line and the archives that its `-l` options lead to, each file once. Like nvlink, it
/// ignores a library that is not found as an archive.
pub(super) fn files(line: &NvccLine, hints: &Hints) -> Vec<PathBuf> {
    let mut folders: Vec<PathBuf> = line.items("library-path").map(PathBuf::from).collect();
    if line.has("library") {
        folders.extend(Cuda::find(hints).iter().flat_map(|cuda| cuda.library_dirs(env::consts::ARCH)));
        folders.extend(env::var_os("LIBRARY_PATH").iter().flat_map(env::split_paths));
    }
    let libraries = line.items("library").filter_map(|name| find_library(&name, &folders, true).next());
    let mut paths = IndexMap::new();
    // The device runtime (`libcudadevrt`) is left out, since each device link takes from it only what it needs.
    for path in line.files.iter().cloned().chain(libraries).filter(|path| !nvcc::is_device_runtime(path)) {
        paths.entry(fs::canonicalize(&path).unwrap_or_else(|_| path.clone())).or_insert(path);
    }
    paths.into_values().collect()
}

/// Whether these inputs hide which kernels and variables the host code uses, so that nvlink would keep them all. Only
/// the objects of `nvcc -rdc` record their references, so any other object or host source hides them.
pub(super) fn hide_references(line: &NvccLine, files: &[PathBuf]) -> bool {
    let arena = Arena::default();
    let is_all_cuda = line.values("x").last().is_some_and(|language| language == "cu");
    let is_host_source = |path: &Path| {
        !is_all_cuda && path.extension().is_some_and(|extension| HOST_SOURCES.iter().any(|known| extension == *known))
    };
    let is_non_rdc_object = |bytes: &[u8]| {
        matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode)
            && read::symbols(bytes).map_or(true, |symbols| modules_in(&symbols).next().is_none())
    };
    let has_non_rdc_object = |path: &Path| {
        units::read::files_in(path, &arena)
            .is_ok_and(|objects| objects.iter().any(|(_, bytes)| is_non_rdc_object(bytes)))
    };
    files.iter().any(|path| is_host_source(path) || has_non_rdc_object(path))
}
