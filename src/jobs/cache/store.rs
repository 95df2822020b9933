//! The local cache's folder, and the reading and writing of its files. All of them lie in one subfolder, so that
//! eviction never meets a file of the user's.
//!
//! | File | Holds |
//! |---|---|
//! | `HASH.job` | the result of a job: a run of tools, such as the link for one GPU |
//! | `HASH.query` | a tool's answer to a question |
//! | `HASH.file` | the digest of a large file, such as libLLVM |
//! | `HASH.link` | what the last link of an output was made from, or what the remote cache has cost a driver's link |
//! | `HASH.memo` | the pieces of bitcode that `--incremental` cut a program into in its last link |
//! | `HASH.sent` | nothing; says that a remote cache has a job's result |
//! | `HASH.lock` | nothing; locked while a link runs that job |
//! | `ledger` | hits, misses and the total size |
//!
//! A file with a name of the form `HASH.KIND` and some content is an *entry*, in the format of `entry.rs`. A *record*
//! is a `.link` entry, and a *receipt* is a `.sent` file. The *remote cache* is an HTTP server that shares results.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use blake3::Hash;

use super::{BypassReason, CacheSettings, FieldHasher, JobOutput, access};
use crate::base::{
    Arena,
    sys::{files::StagedFile, metadata},
};

/// An entry of this size or more is mapped into memory, and a smaller one is read.
const LARGE_ENTRY: u64 = 16 << 20;
/// The content of `CACHEDIR.TAG`, which tells backup tools to skip the folder (<https://bford.info/cachedir/>).
const BACKUP_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

/// The kinds of file in the table above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CacheFileKind {
    Job,
    Query,
    FileDigest,
    Record,
    Memo,
    Receipt,
    Lock,
}

impl CacheFileKind {
    pub(super) const ALL: [Self; 7] =
        [Self::Job, Self::Query, Self::FileDigest, Self::Record, Self::Memo, Self::Receipt, Self::Lock];

    pub(super) fn extension(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Query => "query",
            Self::FileDigest => "file",
            Self::Record => "link",
            Self::Memo => "memo",
            Self::Receipt => "sent",
            Self::Lock => "lock",
        }
    }
}

/// The local cache on disk.
pub(crate) struct Store {
    pub(super) folder: PathBuf,
    pub(super) max_size: u64,
    /// The permissions for new files, whatever the umask, if the folder is one that others can write to.
    shared: Option<Permissions>,
    /// The number of bytes that have been written and not yet added to the ledger.
    pub(super) added: AtomicU64,
}

impl Store {
    /// Opens the cache, and makes its folder if it is missing.
    pub(crate) fn create(settings: &CacheSettings) -> Result<Self, BypassReason> {
        let root = settings.folder().ok_or("there is no home folder; set FATLINK_CACHE_DIR")?;
        let mut store = Self::at(&root, settings.size_limit());
        let is_new = !store.folder.is_dir();
        store.shared = access::prepare(&root, settings.named_folder().is_none())
            .map_err(|cause| format!("cannot use {}: {cause}", root.display()))?;
        if is_new {
            let _ = fs::write(store.folder.join("CACHEDIR.TAG"), BACKUP_TAG);
        }
        Ok(store)
    }

    /// Refers to the cache at `root` without making it, so that a cache that may not exist can be looked at.
    pub(crate) fn at(root: &Path, max_size: u64) -> Self {
        Self { folder: access::entry_folder(root), max_size, shared: None, added: AtomicU64::new(0) }
    }

    pub(super) fn path(&self, name: &Hash, kind: CacheFileKind) -> PathBuf {
        self.folder.join(format!("{name}.{}", kind.extension()))
    }

    /// Reads an entry and marks it as recently used. A damaged entry counts as missing.
    pub(super) fn get<'a>(&self, name: &Hash, kind: CacheFileKind, arena: &'a Arena) -> Option<JobOutput<'a>> {
        let path = self.path(name, kind);
        // Opening a pipe would wait for ever.
        let size = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?.len();
        let file = File::open(&path).ok()?;
        // A mapping would end the link with SIGBUS if another machine evicted or replaced the file.
        let bytes = if size < LARGE_ENTRY || !metadata::is_on_local_disk(&file) {
            let mut bytes = Vec::new();
            (&file).read_to_end(&mut bytes).ok()?;
            arena.keep(bytes)
        } else {
            arena.map_file(&file).ok()?
        };
        let entry = JobOutput::parse(name, bytes)?;
        metadata::touch(&file);
        Some(entry)
    }

    /// Writes an entry under a temporary name and renames it into place, so that no other link sees half of it.
    pub(super) fn put(&self, name: &Hash, kind: CacheFileKind, entry: &JobOutput<'_>) -> Result<(), BypassReason> {
        let size = entry.file_size();
        if size > self.max_size {
            return Err("the result is larger than the whole cache".into());
        }
        // There is no `fsync`: what a power cut leaves of the file fails its checksum.
        let staged = StagedFile::write(&self.path(name, kind), |out| entry.write(name, out));
        let staged = staged.map_err(|error| error.to_string())?;
        if let Some(permissions) = &self.shared {
            let _ = staged.set_permissions(permissions.clone());
        }
        staged.commit().map_err(|error| error.to_string())?;
        self.added.fetch_add(size, Ordering::Relaxed);
        Ok(())
    }

    /// Stores a record under each of `names`. Returns the old record of the first name that had one.
    pub(crate) fn replace_record<'a>(&self, names: &[PathBuf], record: &[u8], arena: &'a Arena) -> Option<&'a [u8]> {
        let mut first = None;
        for name in names.iter().map(|name| FieldHasher::default().text("record", name).finish()) {
            let old = self.get(&name, CacheFileKind::Record, arena).and_then(|entry| entry.outputs.first().copied());
            if old != Some(record) {
                let _ = self.put(&name, CacheFileKind::Record, &JobOutput { outputs: vec![record], log: Vec::new() });
            }
            first = first.or(old);
        }
        first
    }

    /// Opens a file that is locked and updated in place, and makes it if need be.
    pub(super) fn open_for_update(&self, path: &Path) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true);
        let file = match options.clone().create_new(true).open(path) {
            // An existing symbolic link is refused, since in a shared folder it could lead to any of the user's files.
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists && !path.is_symlink() => options.open(path)?,
            made => made?,
        };
        if let Some(permissions) = &self.shared {
            let _ = file.set_permissions(permissions.clone());
        }
        Ok(file)
    }
}
