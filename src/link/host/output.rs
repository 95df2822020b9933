//! What the host linker has written, until it is the user's.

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

pub(super) struct HostOutput<'w> {
    /// In the scratch folder for `-r`, whose output is edited before it takes its name.
    pub(super) path: &'w Path,
    /// The inputs that fatlink has made.
    pub(super) added: &'w [PathBuf],
    pub(super) replacements: &'w [Replacement],
}

impl HostOutput<'_> {
    /// `device_files` are those that only the device links read.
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

    /// A build system would relink for ever on a file that is gone, and never on one that only the device link read.
    fn mend_dependencies(&self, path: &Path, output: &Path, device_files: &[PathBuf]) -> Result<()> {
        let mut text = fs::read(path).map_err(|cause| Error::io("read", path, &cause))?;
        let copies =
            self.replacements.iter().map(|Replacement { original, copy }| (original.as_path(), copy.as_path()));
        for (real, stand_in) in copies.chain([(output, self.path)]).filter(|(real, stand_in)| real != stand_in) {
            text = text.replace(
                stand_in.as_os_str().as_encoded_bytes(),
                real.as_os_str().as_encoded_bytes().replace(" ", "\\ "),
            );
        }
        let mended = line::edit_dependency_file(&text, self.added, device_files);
        files::write_atomically(path, |out| out.write_all(&mended))
    }
}
