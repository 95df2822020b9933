//! Stand-ins for LLVM's packaging tools. With `-B DIR` clang runs them while it compiles, so they write LLVM's bytes.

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

/// The release of LLVM that will read the output: that of the clang which started us, or else that of the compiler
/// which made the inputs. Releases differ in how they number HIP and spell IDs, and the command line does not tell.
fn consumer<'a>(inputs: impl IntoIterator<Item = &'a [u8]>) -> Option<u32> {
    let is_clang =
        |program: &std::path::PathBuf| program.file_name().is_some_and(|name| name.to_string_lossy().contains("clang"));
    let caller = identity::parent_program().filter(is_clang).and_then(|clang| Llvm::of_program(&clang));
    let made_by = || inputs.into_iter().find_map(host::read::producer).map(|producer| producer.llvm_major);
    caller.map(|llvm| llvm.major).or_else(made_by)
}

/// An archive in GNU's dialect that is to be saved as `path`.
fn archive_bytes(members: &[NewMember<'_>], path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    archive::write(members, None, &mut bytes).map_err(|cause| Error::io("write", path, &cause))?;
    Ok(bytes)
}
