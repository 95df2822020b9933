//! Keeps mapped files and decoded buffers alive, so that parsers can return slices of them without copying.

use std::{
    fs::{File, Metadata},
    io::{self, IsTerminal, Read, Seek},
    path::Path,
    slice,
    sync::{Mutex, PoisonError},
};

use bytesize::ByteSize;
use memmap2::Mmap;

use crate::base::error::{Error, Result};

/// A file up to this size is read into memory. That is quicker than mapping it, and a link of 100,000 small objects
/// stays below the system's limit on mappings.
const SMALL_FILE: u64 = 16 << 10;

/// The most bytes that are read from a pipe, whose content must be held in memory. The largest known libraries are half
/// this size.
const MAX_STREAM: u64 = 4 << 30;

/// An owner of bytes that hands out slices of them, which stay valid until the arena is dropped.
#[derive(Default)]
pub(crate) struct Arena {
    held: Mutex<Vec<Box<dyn AsRef<[u8]> + Send>>>,
}

impl Arena {
    /// Returns the content of a file. The slice stays valid if the file is deleted or replaced by a rename.
    pub(crate) fn map(&self, path: &Path) -> Result<&[u8]> {
        File::open(path).and_then(|file| self.map_file(&file)).map_err(|cause| unreadable(path, &cause))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn standard_input(&self) -> Result<&[u8]> {
        let bytes = read_at_most(io::stdin(), 0, MAX_STREAM);
        Ok(self.keep(bytes.map_err(|cause| unreadable(Path::new("standard input"), &cause))?))
    }

    pub(crate) fn map_file(&self, file: &File) -> io::Result<&[u8]> {
        let metadata = file.metadata()?;
        if is_device(&metadata) && !file.is_terminal() {
            // `/dev/null` is an empty file to every linker. Other devices have no end.
            return read_at_most(file, 0, 0).map(|_| &[][..]).map_err(|_| too_large("it is a device, not a file"));
        }
        if metadata.len() <= SMALL_FILE || !metadata.is_file() {
            return Ok(self.keep(read_at_most(file, metadata.len().min(SMALL_FILE), MAX_STREAM)?));
        }
        // SAFETY: like every linker, we rely on the inputs not being rewritten while the link runs.
        Ok(self.hold(Box::new(unsafe { Mmap::map(file) }?)))
    }

    /// Has `write` fill a temporary file that has no name, and returns its content. A large content is mapped, and so
    /// takes none of the process's own memory.
    pub(crate) fn spill(&self, write: impl FnOnce(&File) -> Result<()>) -> Result<&[u8]> {
        let file = tempfile::tempfile().map_err(Self::spill_failed)?;
        write(&file)?;
        self.map_written(&file).map_err(Self::spill_failed)
    }

    /// Returns the whole content of a file that is still open from being written.
    pub(crate) fn map_written(&self, mut file: &File) -> io::Result<&[u8]> {
        file.rewind()?;
        self.map_file(file)
    }

    /// Makes the error for a temporary file that could not be written, as in [`Self::spill`].
    pub(crate) fn spill_failed(cause: io::Error) -> Error {
        Error::io("write a temporary file in", &std::env::temp_dir(), &cause).help("make room there, or set TMPDIR")
    }

    /// Takes over a buffer, and returns a slice of it that lives as long as the arena.
    pub(crate) fn keep(&self, bytes: Vec<u8>) -> &[u8] {
        self.hold(Box::new(bytes))
    }

    /// Stores the owner of some bytes, which is a `Vec` or a mapping, and returns the bytes.
    fn hold(&self, owner: Box<dyn AsRef<[u8]> + Send>) -> &[u8] {
        let bytes: &[u8] = (*owner).as_ref();
        let start = bytes.as_ptr();
        let length = bytes.len();
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(owner);
        // SAFETY: the bytes of a `Vec` or a mapping stay in place when their owner moves, and nothing is changed in or
        // removed from `held` before `self` is dropped.
        unsafe { slice::from_raw_parts(start, length) }
    }
}

/// Reads to the end, and fails as soon as there are more than `limit` bytes. `expected` is the size to reserve.
fn read_at_most(source: impl Read, expected: u64, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(usize::try_from(expected).unwrap_or_default() + 1);
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(too_large(format!("it is over {}, the limit for a pipe; give it as a file", ByteSize(limit))));
    }
    Ok(bytes)
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::FileTooLarge => Error::limit(format!("cannot read {}: {cause}", path.display())),
        _ => Error::io("read", path, cause),
    }
}

fn too_large(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, reason.into())
}

#[cfg(unix)]
fn is_device(metadata: &Metadata) -> bool {
    use std::os::unix::fs::FileTypeExt;
    metadata.file_type().is_char_device() || metadata.file_type().is_block_device()
}

#[cfg(not(unix))]
fn is_device(_: &Metadata) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_stream_ends_at_the_limit() {
        let error = read_at_most(io::repeat(0), 0, 1 << 20).unwrap_err();
        assert!(error.to_string().starts_with("it is over 1.0 MiB"), "{error}");
        assert_eq!(read_at_most(io::repeat(0).take(9), 0, 9).unwrap().len(), 9);
    }
}
