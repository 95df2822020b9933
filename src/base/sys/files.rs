//! Writes files and folders whole or not at all, and turns bytes into file names.
//!
//! An output is first *staged*: written under a temporary name beside its destination. It is then *committed* by a
//! rename, so that no reader ever sees half of it.

use std::{
    ffi::OsString,
    fs,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use super::process::Temporary;
use crate::base::error::{Error, Result};

/// A finished output that is not yet under its name. Dropping it leaves no trace, and neither does a signal.
pub(crate) struct StagedFile {
    /// The temporary file. There is none if the output went straight to a device or a pipe.
    temporary: Option<Temporary>,
    path: PathBuf,
}

impl StagedFile {
    pub(crate) fn write(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        Self::stage(path, DEFAULT_MODE, content).map_err(|cause| Error::io("write", path, &cause))
    }

    /// Writes a file that only its owner can open, until [`access`] gives it other permissions.
    ///
    /// [`access`]: super::access
    pub(crate) fn write_private(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        Self::stage(path, PRIVATE_MODE, content).map_err(|cause| Error::io("write", path, &cause))
    }

    /// Writes the content under a temporary name. The file's mode is `mode` less the umask.
    pub(super) fn stage(
        path: &Path,
        mode: u32,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (file, temporary) = if is_stream(path) {
            (fs::File::create(path)?, None)
        } else {
            let (file, temporary) = create_beside(path, |name| create_new(name, mode))?;
            (file, Some(temporary))
        };
        let mut out = BufWriter::with_capacity(1 << 16, super::pages::Prefaulting(file));
        content(&mut out)?;
        out.flush()?;
        Ok(Self { temporary, path: path.to_owned() })
    }

    /// Stages a hard link to this file, which is to be committed as `path`.
    pub(crate) fn link_for(&self, path: &Path) -> Result<Self> {
        let linked = create_beside(path, |name| fs::hard_link(self.path(), name));
        let ((), temporary) = linked.map_err(|cause| Error::io("write", path, &cause))?;
        Ok(Self { temporary: Some(temporary), path: path.to_owned() })
    }

    /// Gives the file these permissions, whatever the umask.
    pub(crate) fn set_permissions(&self, permissions: fs::Permissions) -> io::Result<()> {
        self.temporary.as_ref().map_or(Ok(()), |temporary| fs::set_permissions(temporary.path(), permissions))
    }

    /// Returns the path at which the file can be read until it is committed.
    pub(crate) fn path(&self) -> &Path {
        self.temporary.as_ref().map_or(&self.path, Temporary::path)
    }

    /// Renames the file into place.
    pub(crate) fn commit(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary.persist(&self.path).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// A new folder that gets its name only once it is complete.
pub(crate) struct StagedFolder {
    temporary: Temporary,
    path: PathBuf,
}

impl StagedFolder {
    /// Stages a folder that is open to no more people than the folder `like`. Nothing but an empty folder may be at
    /// `path`.
    pub(crate) fn create(path: &Path, like: &Path) -> Result<Self> {
        let path: PathBuf = behind_links(&path.components().collect::<PathBuf>())?;
        if path.exists() && !fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none()) {
            return Err(Error::usage(format!("{} is already there", path.display())).help("name a new folder"));
        }
        let create = || {
            let ((), temporary) = create_beside(&path, |name| fs::create_dir(name))?;
            super::access::narrow_to(temporary.path(), like)?;
            Ok(temporary)
        };
        let temporary = create().map_err(|cause| Error::io("write", &path, &cause))?;
        Ok(Self { temporary, path })
    }

    /// Returns the path for a file called `name` in the staged folder, and makes the folders on the way to it.
    pub(crate) fn place_for(&self, name: &str) -> Result<PathBuf> {
        let file = self.temporary.path().join(name);
        let made = file.parent().map_or(Ok(()), fs::create_dir_all);
        made.map(|()| file).map_err(|cause| Error::io("write", &self.path, &cause))
    }

    pub(crate) fn commit(self) -> Result<()> {
        self.temporary.persist(&self.path).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// Whether an output must be written in place and not by a rename. A rename would replace `/dev/null` itself, and
/// `/dev/stdout` is a link to whatever the caller has open.
pub(crate) fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
        || (path.is_symlink() && (path.starts_with("/dev") || path.starts_with("/proc")))
}

/// Has `create` make a file under a temporary name in the folder of `path`.
fn create_beside<T>(path: &Path, create: impl Fn(&Path) -> io::Result<T>) -> io::Result<(T, Temporary)> {
    // The file is made by `create` and not by `tempfile`, whose errors would show the temporary name.
    Temporary::create(|| {
        let folder = path.parent().unwrap_or(Path::new("."));
        let made = tempfile::Builder::new().prefix(STAGED_PREFIX).make_in(folder, create)?;
        made.keep().map_err(|failure| failure.error)
    })
}

fn create_new(path: &Path, mode: u32) -> io::Result<fs::File> {
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    #[cfg(not(unix))]
    let _ = mode;
    options.read(true).write(true).create_new(true).open(path)
}

/// Returns the file that a chain of symbolic links ends at, which need not exist. Any other path is returned as it is.
pub(crate) fn behind_links(path: &Path) -> Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut file = path.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::read_link(&file) {
            Ok(target) if !is_stream(&file) => file = file.parent().unwrap_or(Path::new("")).join(target),
            _ => return Ok(file),
        }
    }
    Err(Error::io("write", path, &io::Error::other("its symbolic links form a loop")))
}

/// The Unix modes of new files, before the umask: read and write for everyone, or for the owner alone.
const DEFAULT_MODE: u32 = 0o666;
const PRIVATE_MODE: u32 = 0o600;

/// The start of the temporary name that a file has until it is committed.
pub(crate) const STAGED_PREFIX: &str = ".fatlink-";

/// Writes a file that appears under its name only once it is complete.
pub(crate) fn write_atomically(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    StagedFile::write(path, content)?.commit()
}

/// Writes to standard output. A reader that has seen enough and closes the pipe (`| head`) is no failure.
pub(crate) fn write_standard_output(content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match content(&mut out).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::io("write", Path::new("standard output"), &cause))
        }
        _ => Ok(()),
    }
}

/// Turns the bytes of a path or argument into an `OsString`. This is exact on Unix, where names are bytes.
pub(crate) fn os_string(bytes: &[u8]) -> OsString {
    bytes.to_os_str_lossy().into_owned()
}
