//! Reports on the cache of device links, and cleans it.
//!
//! A link stores the result of each piece of device work, called a job, in a folder, so that a later link need not
//! repeat the work. A remote cache is an HTTP server that holds results for many machines.
//!
//! ```
//! use fatlink::cache;
//!
//! let folder = tempfile::tempdir()?;
//! let mut options = cache::CacheOptions::default();
//! options.dir = Some(folder.path().to_owned());
//! cache::clean(&options, 500 << 20)?;
//! assert_eq!(cache::statistics(&options)?.entries, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::{path::PathBuf, time::Duration};

use crate::{
    base::{Error, Phrase, Result},
    jobs::cache::{CacheSettings, Counts, Store},
};

/// The cache that an operation works on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CacheOptions {
    /// The cache's folder. The default is `fatlink` in the user's cache folder.
    pub dir: Option<PathBuf>,
    /// The size limit that the links are given, in bytes, if it is not the default.
    pub max_size: Option<u64>,
}

impl CacheOptions {
    fn settings(&self) -> CacheSettings {
        CacheSettings { dir: self.dir.clone(), max_size: self.max_size, ..CacheSettings::default() }
    }

    fn folder(&self) -> Result<PathBuf> {
        self.settings().folder().ok_or_else(|| Error::usage("there is no home folder").advise(Phrase::NameTheCache))
    }

    fn store(&self) -> Result<Store> {
        Ok(Store::at(&self.folder()?, self.settings().size_limit()))
    }
}

/// What a cache holds, and how it has served device jobs since it was last emptied.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheStatistics {
    /// The cache's folder.
    pub folder: PathBuf,
    /// The number of results of device jobs that the cache holds.
    pub entries: usize,
    /// The number of bytes that the cache holds.
    pub size: u64,
    /// The number of bytes that the cache may hold.
    pub limit: u64,
    /// The number of jobs whose results were found, in this cache or in a remote one.
    pub hits: u64,
    /// How many of the hits came from a remote cache.
    pub remote_hits: u64,
    /// The number of jobs whose results were not found.
    pub misses: u64,
    /// The time that the hits have saved, which is the time that their jobs took when they first ran.
    pub time_saved: Duration,
}

/// Reads a cache's statistics. A cache that does not exist yet is empty.
pub fn statistics(options: &CacheOptions) -> Result<CacheStatistics> {
    let stored = options.store()?.statistics()?;
    let Counts { hits, remote_hits, misses, time_saved } = stored.counts;
    Ok(CacheStatistics {
        folder: options.folder()?,
        entries: stored.entries,
        size: stored.size,
        limit: options.settings().size_limit(),
        hits,
        remote_hits,
        misses,
        time_saved,
    })
}

/// Removes the entries that have gone unused for longest, until at most `keep` bytes are left. Emptying the cache also
/// resets its counts.
pub fn clean(options: &CacheOptions, keep: u64) -> Result<()> {
    options.store()?.clean(keep)
}
