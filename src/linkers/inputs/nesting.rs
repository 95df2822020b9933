//! The limits on response files and on linker scripts. Either kind of file can name more of its kind, so bad input
//! could make the reading endless.

use std::path::PathBuf;

use crate::base::{Error, Result};

/// The most files that may be open inside one another.
const MAX_DEPTH: usize = 64;
/// The most files of one kind that a link may read in all.
const MAX_FILES: usize = 100_000;

/// Tracks the files of one kind that a link reads, and enforces the limits on them.
#[derive(Clone)]
pub(super) struct Nesting {
    /// The kind of file, as error messages call it.
    noun: &'static str,
    max_mebibytes: u64,
    /// The files that are being read, the innermost last.
    pub(super) open: Vec<PathBuf>,
    files_read: usize,
    /// What is left of `max_mebibytes`, the limit on the total size of the files.
    pub(super) bytes_left: u64,
}

impl Nesting {
    pub(super) fn new(noun: &'static str, max_mebibytes: u64) -> Self {
        Self { noun, max_mebibytes, open: Vec::new(), files_read: 0, bytes_left: max_mebibytes << 20 }
    }

    /// Counts `bytes` against the limit on the total size of the files.
    pub(super) fn spend(&mut self, bytes: u64) -> Result<()> {
        let too_large = || Error::limit(format!("the link's {}s hold more than {} MiB", self.noun, self.max_mebibytes));
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }

    /// Records that the reading of a file begins. The caller must pop `open` when it has read the file.
    pub(super) fn enter(&mut self, path: PathBuf) -> Result<()> {
        let noun = self.noun;
        self.files_read += 1;
        if self.open.contains(&path) {
            return Err(Error::damaged(format!("this {noun} includes itself")));
        } else if self.open.len() == MAX_DEPTH {
            return Err(Error::limit(format!("{noun}s are nested more than {MAX_DEPTH} deep")));
        } else if self.files_read > MAX_FILES {
            return Err(Error::limit(format!("the link reads more than {MAX_FILES} {noun}s")));
        }
        self.open.push(path);
        Ok(())
    }
}
