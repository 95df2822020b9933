//! Tells the stand-ins for LLVM's tools about the clang that started them, which is the parent process.
//!
//! A *stand-in* is fatlink when it runs under the name of an LLVM tool, in that tool's place.

use std::path::PathBuf;

use crate::link::driver::Clang;

/// Returns the path of the parent clang, or `None` if the parent is another program or the system does not say.
pub(super) fn program() -> Option<PathBuf> {
    Clang::parent().map(|clang| clang.program)
}

/// Whether the parent process is a clang that is linking relocatable HIP code.
pub(super) fn links_relocatable_hip() -> bool {
    Clang::parent().is_some_and(|clang| clang.links_relocatable_hip())
}
