//! What the stand-ins for LLVM's tools need to know of the clang that started them.

use std::path::PathBuf;

use crate::link::driver::Clang;

/// `None` if the parent is another program, or the system does not tell.
pub(super) fn program() -> Option<PathBuf> {
    Clang::parent().map(|clang| clang.program)
}

pub(super) fn links_relocatable_hip() -> bool {
    Clang::parent().is_some_and(|clang| clang.links_relocatable_hip())
}
