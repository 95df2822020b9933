//! Finishes the files that the host linker has written.
//!
//! The linker's dependency file (`--dependency-file`) names fatlink's temporary inputs, and must name the user's files
//! instead. The output of a `-r` link is *sealed*: it is edited so that a later link does not link its device code
//! again.
//!
//! `linker.rs` calls [`HostOutput::finish`] after a successful host link. A *device link* links the device code for one
//! GPU, and the *scratch folder* holds the link's temporary files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use crate::{
    base::{Arena, Error, Result, sys::files},
    format::host::edit,
    linkers::{
        inputs::Replacement,
        line::{self, LinkLine},
    },
};

/// The output of a host link, and the inputs that fatlink changed for that link.
pub(super) struct HostOutput<'w> {
    /// The file that the linker wrote. For `-r` it is in the scratch folder, since it is edited before it gets its
    /// name.
    pub(super) path: &'w Path,
    /// The inputs that fatlink has made.
    pub(super) added: &'w [PathBuf],
    /// The user's inputs for which the linker was given copies.
    pub(super) replacements: &'w [Replacement],
}

impl HostOutput<'_> {
    /// Corrects the dependency file and seals the output of `-r`. `device_files` are the files that only the device
    /// links read.
    pub(super) fn finish(&self, line: &LinkLine, device_files: &[PathBuf]) -> Result<()> {
        if let Some(path) = line.dependency_file() {
            self.mend_dependencies(&path, &line.output(), device_files)?;
        }
        if !line.relocatable() {
            return Ok(());
        }
        let arena = Arena::default();
        let sealed = edit::seal_relocatable(arena.map(self.path)?)?;
        files::write_atomically(&line.output(), |out| sealed.write_to(out))
    }

    /// Makes the dependency file at `path` list the user's files and `device_files`, and no temporary file. A build
    /// system would otherwise relink every time for a file that is gone, and never for a file that only a device link
    /// read.
    fn mend_dependencies(&self, path: &Path, output: &Path, device_files: &[PathBuf]) -> Result<()> {
        let mut text = fs::read(path).map_err(|cause| Error::io("read", path, &cause))?;
        let copies =
            self.replacements.iter().map(|Replacement { original, copy }| (original.as_path(), copy.as_path()));
        for (real, temporary) in copies.chain([(output, self.path)]).filter(|(real, temporary)| real != temporary) {
            let escaped = real.as_os_str().as_encoded_bytes().replace(" ", "\\ ");
            text = text.replace(temporary.as_os_str().as_encoded_bytes(), escaped);
        }
        let mended = line::edit_dependency_file(&text, self.added, device_files);
        files::write_atomically(path, |out| out.write_all(&mended))
    }
}
