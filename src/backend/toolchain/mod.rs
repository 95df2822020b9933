//! Finds the tools and libraries that belong to the inputs. Nothing here starts a program.
//!
//! A link gathers [`Hints`] from its options and its command line, with which [`Llvm`], [`Cuda`] and [`real_linker`]
//! search. fatlink can be installed under the names of other tools, so a search must skip fatlink itself. The *driver*
//! is the compiler command that started the link.

mod cuda;
mod llvm;
pub(crate) mod real_linker;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub(crate) use self::{cuda::Cuda, llvm::Llvm};
use crate::base::sys::identity;

/// What a link knows about where its toolchain is.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hints {
    /// The LLVM installation that the user has chosen. No other is tried.
    pub(crate) llvm_dir: Option<PathBuf>,
    /// The CUDA toolkit that the user has chosen. No other is tried.
    pub(crate) cuda_path: Option<PathBuf>,
    /// The clang that started the link.
    pub(crate) driver: Option<PathBuf>,
    /// The host linker as it was asked for, which may be fatlink itself.
    pub(crate) linker: Option<PathBuf>,
    /// The library folders on the linker line, where drivers name their own.
    pub(crate) library_dirs: Vec<PathBuf>,
}

/// The program that would have run under this name without fatlink: the one beside the driver, or else on `PATH`.
pub(crate) fn displaced(name: &str, driver: Option<&Path>) -> Option<PathBuf> {
    let beside = driver.and_then(|driver| program_in(driver.parent()?, name));
    beside
        .into_iter()
        .chain(which::which_all(name).into_iter().flatten())
        .find(|program| !identity::is_fatlink(program))
}

/// The executable `name` in `folder`.
fn program_in(folder: &Path, name: &str) -> Option<PathBuf> {
    let path = folder.join(format!("{name}{}", env::consts::EXE_SUFFIX));
    path.is_file().then_some(path)
}

/// Finds `libNAME.so` in `folder`, or else the highest `libNAME.so.N`, which is all that NVIDIA's wheels have.
pub(crate) fn shared_library(folder: &Path, name: &str) -> Option<PathBuf> {
    let plain = format!("lib{name}.so");
    let versioned = || {
        let version =
            |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix(&plain)?.strip_prefix('.')?.parse::<u32>().ok();
        let files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
        files.filter_map(|path| Some((version(&path)?, path))).max().map(|(_, path)| path)
    };
    Some(folder.join(&plain)).filter(|path| path.is_file()).or_else(versioned)
}

/// The folders in which ROCm may be installed, the likeliest first.
pub(crate) fn rocm_roots() -> impl Iterator<Item = PathBuf> {
    ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from).chain([PathBuf::from("/opt/rocm")])
}
