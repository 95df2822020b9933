//! The process-wide table of what must be cleaned up if a signal ends fatlink: child processes, unfinished outputs,
//! jobserver tokens and temporary files.
//!
//! The code that makes one of these lists it here, and takes it off when it is done with. The signal handler calls
//! `abandon`.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::linker_run::LinkerOutput;

/// The things that exist now and must not be left behind.
pub(super) struct Pending {
    /// The process IDs of the running children.
    pub(super) children: Vec<u32>,
    /// The output files of the runs of the host's linker that have not yet been accepted or discarded.
    pub(super) outputs: Vec<LinkerOutput>,
    /// The job slots that have been borrowed from make's jobserver, and must be returned to it.
    pub(super) tokens: Vec<jobserver::Acquired>,
    temporaries: BTreeSet<PathBuf>,
}

static PENDING: Mutex<Pending> =
    Mutex::new(Pending { children: Vec::new(), outputs: Vec::new(), tokens: Vec::new(), temporaries: BTreeSet::new() });

/// Locks the table. Each thing is made and listed under this lock, so that a signal cannot fall between the two.
pub(super) fn lock() -> MutexGuard<'static, Pending> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stops, removes or gives back everything in the table. The caller must end the process next.
#[cfg(feature = "cli")]
pub(super) fn abandon() {
    let mut pending = lock();
    super::os::stop(&pending.children);
    pending.outputs.iter().for_each(LinkerOutput::discard);
    pending.temporaries.iter().for_each(|path| remove(path));
    pending.tokens.clear();
    // The lock is never released. Other threads then halt at their next step, before they start anything or report the
    // failures that were caused here.
    std::mem::forget(pending);
}

fn remove(path: &Path) {
    // Another thread may still be adding files to a folder, so the removal is tried again while the folder is not
    // empty.
    for _ in 0..100 {
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        if !removed.is_err_and(|cause| cause.kind() == io::ErrorKind::DirectoryNotEmpty) {
            return;
        }
    }
}

/// A file or folder that is removed when this is dropped, or when a signal ends the process.
pub(in crate::base::sys) struct Temporary {
    path: PathBuf,
}

impl Temporary {
    /// Calls `make`, which makes a file or folder and returns its path, and lists that path for removal.
    pub(in crate::base::sys) fn create<T>(make: impl FnOnce() -> io::Result<(T, PathBuf)>) -> io::Result<(T, Self)> {
        let mut pending = lock();
        let (made, path) = make()?;
        pending.temporaries.insert(path.clone());
        Ok((made, Self { path }))
    }

    pub(in crate::base::sys) fn path(&self) -> &Path {
        &self.path
    }

    /// Renames the file or folder to `name`, after which it is no longer removed.
    pub(in crate::base::sys) fn persist(self, name: &Path) -> io::Result<()> {
        let mut pending = lock();
        let renamed = fs::rename(&self.path, name);
        if renamed.is_ok() {
            pending.temporaries.remove(&self.path);
        }
        drop(pending);
        renamed
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let mut pending = lock();
        if pending.temporaries.remove(&self.path) {
            remove(&self.path);
        }
    }
}
