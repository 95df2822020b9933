//! Stand-ins for LLVM's packaging tools, `clang-offload-bundler` and `llvm-offload-binary`.
//!
//! With `-B DIR`, clang runs them while it compiles, so they must write the same bytes as LLVM's own tools.
//!
//! A *stand-in* is fatlink when it runs under such a tool's name, and `DIR` is the folder of those names that `fatlink
//! setup` makes. `cli::dropin` parses the command lines and calls the modules here.

pub(crate) mod bundle;
pub(crate) mod id;
pub(crate) mod packager;
pub(crate) mod unbundle;

use std::path::Path;

use crate::{
    backend::toolchain::Llvm,
    base::{Error, Result, sys::identity},
    format::host::{
        self,
        edit::archive::{self, NewMember},
    },
};

/// Returns the release of LLVM that will read the output. It is the release of the clang that started this process, or
/// else of the compiler that made the inputs. Releases differ in the number of HIP's offload kind and in the spelling
/// of a bundle's IDs, and the command line does not say which is meant.
fn consuming_llvm_major<'a>(inputs: impl IntoIterator<Item = &'a [u8]>) -> Option<u32> {
    let is_clang =
        |program: &std::path::PathBuf| program.file_name().is_some_and(|name| name.to_string_lossy().contains("clang"));
    let caller = identity::parent_program().filter(is_clang).and_then(|clang| Llvm::of_program(&clang));
    let made_by = || inputs.into_iter().find_map(host::read::producer).map(|producer| producer.llvm_major);
    caller.map(|llvm| llvm.major).or_else(made_by)
}

/// Returns the bytes of an archive in GNU's dialect. `path` is only used to name the archive in an error.
fn archive_bytes(members: &[NewMember<'_>], path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    archive::write(members, None, &mut bytes).map_err(|cause| Error::io("write", path, &cause))?;
    Ok(bytes)
}
