//! The content-addressed cache of device jobs. A job is a run of tools with its input and output files, such as the
//! link of the code for one GPU.
//!
//! `key` names a job by all that can change its result, with `files` and `tool` looking at what it reads. `results`
//! finds and stores a result under its key. `store` is the folder, `access` decides who may use it, and `entry` is the
//! format of its files. `claim` keeps two links from doing one job, `ledger` counts and evicts, and `memo` keeps
//! results of fatlink's own. `remote` shares the results of jobs through a server.
//!
//! No failure of the cache fails a link: the job is run instead.

mod access;
mod claim;
mod entry;
mod files;
mod key;
mod ledger;
mod memo;
mod remote;
mod results;
mod store;
mod tool;

use std::{ffi::OsString, path::PathBuf};

use etcetera::BaseStrategy;

#[cfg(any(test, fuzzing))]
pub(crate) use self::remote::read_for_fuzzer;
pub(crate) use self::{
    claim::{Claim, Claimant},
    entry::JobOutput,
    key::{CacheKey, Ingredient, IngredientRole, KeyBuilder},
    ledger::Counts,
    memo::Memo,
    remote::{RemoteCache, RemoteRequest, RemoteSettings},
    results::FinishedJob,
    store::Store,
};

/// The cache's size limit, 5 GiB, unless the user sets another.
const DEFAULT_MAX_SIZE: u64 = 5 << 30;

/// The reason why a job is not cached, as the verbose log shows it.
pub(crate) type BypassReason = String;

/// Where the cache is, and how large it may grow.
#[derive(Clone, Debug, Default)]
pub(crate) struct CacheSettings {
    /// The cache's folder. The default is `fatlink` in the user's cache folder.
    pub(crate) dir: Option<PathBuf>,
    /// The size limit in bytes.
    pub(crate) max_size: Option<u64>,
    /// A text from the user that versions the tools that are scripts, wrappers of other programs or plug-ins. fatlink
    /// cannot see what they run and read, so this text takes the place of that in the key.
    pub(crate) script_id: Option<OsString>,
}

impl CacheSettings {
    /// Returns the cache's folder. There is none if the user has named none and has no home folder.
    pub(crate) fn folder(&self) -> Option<PathBuf> {
        let default = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("fatlink"));
        self.named_folder().or_else(default)
    }

    fn named_folder(&self) -> Option<PathBuf> {
        self.dir.clone().filter(|dir| !dir.as_os_str().is_empty())
    }

    pub(crate) fn size_limit(&self) -> u64 {
        self.max_size.unwrap_or(DEFAULT_MAX_SIZE)
    }
}

/// Hashes a sequence of fields so that no two different sequences give the same stream of bytes.
#[derive(Clone, Default)]
struct FieldHasher(blake3::Hasher);

impl FieldHasher {
    fn field(&mut self, tag: &str, value: impl AsRef<[u8]>) -> &mut Self {
        for part in [tag.as_bytes(), value.as_ref()] {
            self.0.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        self
    }

    fn text(&mut self, tag: &str, value: impl AsRef<std::ffi::OsStr>) -> &mut Self {
        self.field(tag, value.as_ref().as_encoded_bytes())
    }

    fn finish(&self) -> blake3::Hash {
        self.0.finalize()
    }
}
