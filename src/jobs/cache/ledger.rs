//! Keeps the cache within its size limit, and counts its hits and misses.
//!
//! The counts and a running total of the size are in a JSON file in the cache, the ledger. When the total exceeds the
//! limit, the entries that have gone unused for longest are evicted.
//!
//! An *entry* is the stored result of a *device job*, such as the link for one GPU. A *query* is a job that only asks a
//! tool a question. The methods here belong to `Store`, the cache's folder; the runner of jobs calls `settle` after
//! each set of jobs.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Seek, Write},
    path::PathBuf,
    sync::atomic::Ordering,
    thread,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{Store, claim, store::CacheFileKind};
use crate::base::{Error, Result, sys::files::STAGED_PREFIX};

const LEDGER: &str = "ledger";
/// A killed link cannot report what it added, so the running total is trusted only this long.
const RECOUNT_AFTER: Duration = Duration::from_secs(3600);
/// Eviction goes below the limit by the limit divided by this number, so that the next link need not scan the folder
/// again.
const HEADROOM_DIVISOR: u64 = 10;

/// How the cache has served device jobs. Queries are not counted.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Counts {
    /// The number of hits, in the local and the remote cache together.
    pub(crate) hits: u64,
    pub(crate) remote_hits: u64,
    pub(crate) misses: u64,
    /// The time that the jobs which were hits had taken when they ran.
    pub(crate) time_saved: Duration,
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.hits = self.hits.saturating_add(other.hits);
        self.remote_hits = self.remote_hits.saturating_add(other.remote_hits);
        self.misses = self.misses.saturating_add(other.misses);
        self.time_saved = self.time_saved.saturating_add(other.time_saved);
    }
}

/// The content of the ledger.
#[derive(Default, Serialize, Deserialize)]
struct LedgerContent {
    #[serde(flatten)]
    counts: Counts,
    /// The running total of the cache's size in bytes.
    size: u64,
    /// When the size was last measured by scanning the folder.
    counted: Option<SystemTime>,
}

/// The figures that the user is shown about the cache. `size` is in bytes.
pub(crate) struct StoreStatistics {
    pub(crate) entries: usize,
    pub(crate) size: u64,
    pub(crate) counts: Counts,
}

/// A file in the cache folder, as eviction sees it.
struct StoredFile {
    path: PathBuf,
    /// The kind of file. There is none for an entry that is being written, or whose writer was killed.
    kind: Option<CacheFileKind>,
    size: u64,
    /// The file's modification time, which every hit renews.
    used: SystemTime,
}

impl Store {
    /// Adds to the counts of device jobs, and evicts if the cache has outgrown its limit.
    pub(crate) fn settle(&self, counts: Counts) {
        let added = self.added.swap(0, Ordering::Relaxed);
        if counts == Counts::default() && added == 0 {
            return;
        }
        let evict = || self.evict(self.max_size, self.max_size - self.max_size / HEADROOM_DIVISOR).unwrap_or(0);
        let recorded = self.update_ledger(|ledger| {
            ledger.counts.add(counts);
            ledger.size = ledger.size.saturating_add(added);
            let is_recent = ledger.counted.is_some_and(|then| then.elapsed().is_ok_and(|age| age < RECOUNT_AFTER));
            if ledger.size > self.max_size || (added > 0 && !is_recent) {
                ledger.size = evict();
                ledger.counted = Some(SystemTime::now());
            }
        });
        if recorded.is_err() && added > 0 {
            evict();
        }
    }

    pub(crate) fn statistics(&self) -> Result<StoreStatistics> {
        let files = self.files().map_err(|cause| Error::io("read", &self.folder, &cause))?;
        let LedgerContent { counts, .. } =
            File::open(self.folder.join(LEDGER)).map(|file| read_ledger(&file)).unwrap_or_default();
        let entries = files.iter().filter(|file| file.kind == Some(CacheFileKind::Job)).count();
        Ok(StoreStatistics { entries, size: files.iter().map(|file| file.size).sum(), counts })
    }

    /// Evicts until at most `keep` bytes are left. Emptying the cache also resets its counts.
    pub(crate) fn clean(&self, keep: u64) -> Result<()> {
        let size = self.evict(keep, keep).map_err(|cause| Error::io("clean", &self.folder, &cause))?;
        let _ = self.update_ledger(|ledger| {
            let counts = if keep == 0 { Counts::default() } else { ledger.counts };
            *ledger = LedgerContent { counts, size, counted: Some(SystemTime::now()) };
        });
        Ok(())
    }

    /// Applies `change` to the ledger under a lock. It gives up if the lock stays taken for about a tenth of a second.
    fn update_ledger(&self, change: impl FnOnce(&mut LedgerContent)) -> io::Result<()> {
        let mut file = self.open_for_update(&self.folder.join(LEDGER))?;
        // A suspended link must not hold up the others for the sake of a count.
        let mut tries = 0..100;
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            tries.next().ok_or(io::ErrorKind::TimedOut)?;
            thread::sleep(Duration::from_millis(1));
        }
        let mut ledger = read_ledger(&file);
        change(&mut ledger);
        let text = serde_json::to_vec(&ledger)?;
        file.rewind()?;
        file.write_all(&text)?;
        file.set_len(text.len() as u64)
    }

    /// Shrinks the cache to `target` bytes if it is larger than `limit`. Returns its size afterwards.
    fn evict(&self, limit: u64, target: u64) -> io::Result<u64> {
        let mut files = self.files()?;
        let mut size: u64 = files.iter().map(|file| file.size).sum();
        let target = if size > limit { target } else { size };
        let mut failure = None;
        files.sort_by_key(|file| file.used);
        for file in files {
            if file.kind == Some(CacheFileKind::Lock) {
                claim::remove_if_idle(&file.path);
            } else if size > target || limit == 0 {
                match fs::remove_file(&file.path) {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => failure = Some(cause),
                    _ => size -= file.size,
                }
            }
        }
        match failure {
            Some(cause) if size > target => Err(cause),
            _ => Ok(size),
        }
    }

    /// Lists the files in the cache folder that fatlink has made and may evict.
    fn files(&self) -> io::Result<Vec<StoredFile>> {
        let describe = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let kind = name
                .split_once('.')
                .filter(|(hash, _)| blake3::Hash::from_hex(hash).is_ok())
                .and_then(|(_, extension)| CacheFileKind::ALL.into_iter().find(|kind| kind.extension() == extension));
            let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
            let file = StoredFile { path: entry.path(), kind, size: metadata.len(), used: metadata.modified().ok()? };
            (kind.is_some() || name.starts_with(STAGED_PREFIX)).then_some(file)
        };
        match fs::read_dir(&self.folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listing => Ok(listing?.flatten().filter_map(describe).collect()),
        }
    }
}

/// Reads the ledger. A damaged one counts as new.
fn read_ledger(file: &File) -> LedgerContent {
    serde_json::from_reader(io::BufReader::new(file)).unwrap_or_default()
}
