//! Keeps two links that share a cache from running the same device job at once.
//!
//! The link that runs a job holds a lock on a file that is named after the job's key. The system releases the lock when
//! its holder dies, so no lock goes stale.
//!
//! Locks only save work. Where they do not reach other machines, or do not exist, two links run the same job and each
//! stores a whole entry.
//!
//! A *link* is here one fatlink process, a *job* is a run of tools such as the link for one GPU, and its *key* is the
//! hash that its result is cached under. The scheduler makes a `Claimant` for each job, and holds a `Claim` while the
//! job runs.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use super::{CacheKey, Store, store::CacheFileKind};
use crate::base::sys::metadata::{self, Stamp};

/// How often the holder of a lock touches the lock file, to show that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A holder that gives no sign of life for this long has been suspended, and is waited for no more.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// How often a claimant may find that the file it has locked is no longer the one at the path. Beyond this count the
/// cause is no race, but a file system whose inode numbers cannot be compared.
const MAX_LOST_RACES: usize = 8;

/// The right to run a job.
pub(crate) struct Claim {
    /// The locked file and its path. Where locking is impossible there is none, and the job is run regardless.
    lock: Option<(File, PathBuf)>,
    last_beat: Instant,
}

impl Claim {
    fn new(lock: Option<(File, PathBuf)>) -> Self {
        Self { lock, last_beat: Instant::now() }
    }

    /// Shows the links that wait for the job that it is still being worked on. Call it often.
    pub(crate) fn keep_alive(&mut self) {
        if let Some((file, _)) = &self.lock
            && self.last_beat.elapsed() >= HEARTBEAT
        {
            metadata::touch(file);
            self.last_beat = Instant::now();
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((file, path)) = &self.lock {
            let _ = fs::remove_file(path);
            // Closing is not enough while a child that has been forked still shares the descriptor.
            let _ = file.unlock();
        }
    }
}

/// Removes a lock file that a killed link has left.
pub(super) fn remove_if_idle(path: &Path) {
    // NFS gives an exclusive lock only on a file that is open for writing.
    let Ok(file) = File::options().write(true).open(path) else { return };
    if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        let _ = fs::remove_file(path);
    }
}

/// A link that wants to run a job.
pub(crate) struct Claimant<'s> {
    store: &'s Store,
    path: PathBuf,
    /// The lock file's latest modification time, and when this link first saw it. Only the second is used to measure a
    /// silence, so the holder's clock need not agree with this machine's.
    sign_of_life: Option<(SystemTime, Instant)>,
    lost_races: usize,
}

impl<'s> Claimant<'s> {
    pub(crate) fn new(store: &'s Store, key: &CacheKey) -> Self {
        Self { store, path: store.path(&key.name, CacheFileKind::Lock), sign_of_life: None, lost_races: 0 }
    }

    /// Tries to get the right to run the job. Returns `None` if another link has it, or has just given it up.
    pub(crate) fn claim(&mut self) -> Option<Claim> {
        // The first try fails if a holder removes the file at that very moment.
        let open = || self.store.open_for_update(&self.path);
        let Ok(file) = open().or_else(|_| open()) else { return Some(Claim::new(None)) };
        match file.try_lock() {
            Ok(()) => {
                // The last holder may have removed the file after we opened it.
                let inode = |metadata: io::Result<fs::Metadata>| Some(Stamp::of(&metadata.ok()?)?.inode);
                let at_path = fs::metadata(&self.path);
                let is_current = at_path.is_ok() && inode(file.metadata()) == inode(at_path);
                self.lost_races += usize::from(!is_current);
                (is_current || self.lost_races > MAX_LOST_RACES).then(|| Claim::new(Some((file, self.path.clone()))))
            }
            Err(TryLockError::WouldBlock) if self.holder_lives(&file) => None,
            Err(TryLockError::WouldBlock) => Some(Claim::new(None)),
            // Lustre without its `flock` option has no locks, nor has NFS without its lock service.
            Err(TryLockError::Error(_)) => {
                let _ = fs::remove_file(&self.path);
                Some(Claim::new(None))
            }
        }
    }

    /// Whether another link is still working on the job.
    pub(crate) fn must_wait(&mut self) -> bool {
        let Ok(file) = File::open(&self.path) else { return false };
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) && self.holder_lives(&file)
    }

    /// Whether the holder of the lock has touched the file within `MAX_SILENCE`.
    fn holder_lives(&mut self, lock: &File) -> bool {
        let Ok(beat) = lock.metadata().and_then(|metadata| metadata.modified()) else { return false };
        let (_, seen) = self.sign_of_life.filter(|&(last, _)| last == beat).unwrap_or((beat, Instant::now()));
        self.sign_of_life = Some((beat, seen));
        seen.elapsed() < MAX_SILENCE
    }
}
