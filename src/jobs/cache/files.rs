//! Takes a digest of each file that a job reads, for its cache key, and checks afterwards that the file is unchanged.
//!
//! A file's *stamp* (`Stamp`) is the metadata that changes whenever the file does. A stamp has *settled* once it is so
//! old that a further change could not fall in the same tick of the file system's clock. A settled stamp can stand for
//! the content, so that large tools such as libLLVM are not hashed in every link.
//!
//! A *job* is a run of tools whose result is cached, such as the link for one GPU. `key.rs` takes a `FileSnapshot` of
//! each path before the job runs, and asks `still_holds` before it stores the result in the `Store`, the cache's
//! folder.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::SystemTime,
};

use blake3::{Hash, Hasher};

use super::{BypassReason, FieldHasher, JobOutput, Store, store::CacheFileKind};
use crate::base::{
    Arena,
    sys::metadata::{self, Stamp},
};

/// A file smaller than this is hashed in every link. The digest of a larger one is remembered under its stamp.
const LARGE_FILE: u64 = 256 << 10;
/// How many bytes at each end of a large file are compared as well as its stamp. Read-only images, such as those of
/// containers, give all files one time and reuse inode numbers, but the first page of a program holds its GNU build ID,
/// a hash of its content.
const SAMPLE_SIZE: u16 = 4096;

/// Identifies this machine, since its stamps mean nothing on another that shares the cache.
static STAMP_DOMAIN: LazyLock<Option<Vec<u8>>> = LazyLock::new(metadata::stamp_domain);

/// What was at a path when a key was made: a file, a folder or nothing.
#[derive(Debug)]
pub(super) struct FileSnapshot {
    pub(super) path: PathBuf,
    /// The digest of a file's content and name, or of the names in a folder. The rest of the path does not count.
    pub(super) digest: Hash,
    /// The size, if the path leads to a regular file.
    pub(super) size: Option<u64>,
    stamp: Option<Stamp>,
    /// Whether the stamp had settled, so that any later change to the file changes the stamp.
    settled: bool,
}

impl FileSnapshot {
    pub(super) fn of(path: &Path, store: &Store) -> Result<Self, BypassReason> {
        Self::make(path, store).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
    }

    fn make(path: &Path, store: &Store) -> io::Result<Self> {
        let mut hasher = FieldHasher::default();
        let mut size = None;
        let mut stamp = None;
        let mut settled = false;
        match fs::metadata(path) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                hasher.field("nothing", []);
            }
            Err(cause) => return Err(cause),
            Ok(file_metadata) if file_metadata.is_dir() => {
                let mut names =
                    fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                names.sort();
                hasher.field("folder", []);
                for name in &names {
                    hasher.text("name", name);
                }
            }
            Ok(file_metadata) if file_metadata.is_file() => {
                // The metadata is read again from the open file, because NFS refreshes it on opening.
                let file = File::open(path)?;
                let file_metadata = file.metadata()?;
                size = Some(file_metadata.len());
                stamp = Stamp::of(&file_metadata);
                settled = stamp.is_some_and(|stamp| stamp.is_settled());
                let content = content_digest(&file, &file_metadata, settled, store)?;
                hasher.text("file", path.file_name().unwrap_or_default()).field("content", content.as_bytes());
            }
            Ok(_) if path == Path::new("/dev/null") => {
                hasher.field("empty", []);
            }
            Ok(_) => return Err(io::Error::other("it is a pipe or a device")),
        }
        Ok(Self { path: path.to_owned(), digest: hasher.finish(), size, stamp, settled })
    }

    /// Whether the path is as it was. A file that was changed and changed back is not, since the job may have read it
    /// in between.
    pub(super) fn still_holds(&self, store: &Store) -> bool {
        if self.settled {
            return File::open(&self.path)
                .and_then(|file| file.metadata())
                .is_ok_and(|now| Stamp::of(&now) == self.stamp);
        }
        Self::make(&self.path, store).is_ok_and(|now| now.digest == self.digest && now.stamp == self.stamp)
    }
}

/// Returns the digest of a file's content. For a large file with a settled stamp, the digest is kept in the cache.
fn content_digest(mut file: &File, file_metadata: &Metadata, settled: bool, store: &Store) -> io::Result<Hash> {
    let hash = |file| Ok(Hasher::new().update_reader(file)?.finalize());
    let is_worth_remembering = settled && file_metadata.len() >= LARGE_FILE;
    let stamp = if is_worth_remembering { Stamp::of(file_metadata) } else { None };
    let Some((stamp, domain)) = stamp.zip(STAMP_DOMAIN.as_ref()) else { return hash(file) };

    let name = digest_entry_name(file, stamp, domain)?;
    let arena = Arena::default();
    let remembered = store.get(&name, CacheFileKind::FileDigest, &arena);
    if let Some(digest) = remembered.and_then(|entry| Hash::from_slice(entry.outputs.first()?).ok()) {
        return Ok(digest);
    }

    let is_final = metadata::is_on_local_disk(file) || was_seen_a_tick_ago(&name, store);
    file.rewind()?;
    let digest = hash(file)?;
    if is_final && Stamp::of(&file.metadata()?) == Some(stamp) {
        let _ = store.put(
            &name,
            CacheFileKind::FileDigest,
            &JobOutput { outputs: vec![digest.as_bytes()], log: Vec::new() },
        );
    }
    Ok(digest)
}

/// Returns the name of the cache entry that remembers a large file's digest.
fn digest_entry_name(mut file: &File, stamp: Stamp, domain: &[u8]) -> io::Result<Hash> {
    let mut name = FieldHasher::default();
    name.field("domain", domain).field("stamp", format!("{stamp:?}"));
    for end in [SeekFrom::Start(0), SeekFrom::End(-i64::from(SAMPLE_SIZE))] {
        let mut sample = [0; SAMPLE_SIZE as usize];
        file.seek(end)?;
        file.read_exact(&mut sample)?;
        name.field("sample", sample);
    }
    Ok(name.finish())
}

/// Whether this machine first saw the stamp more than a tick of the file system's clock ago. The first sighting is
/// recorded in the cache. This shows that a stamp on a file server has settled, which the file's own times cannot,
/// because the server's clock may be behind.
fn was_seen_a_tick_ago(stamp_name: &Hash, store: &Store) -> bool {
    let name = FieldHasher::default().field("first seen", stamp_name.as_bytes()).finish();
    let arena = Arena::default();
    let entry = store.get(&name, CacheFileKind::FileDigest, &arena);
    if let Some(first_seen) = entry.and_then(|entry| serde_json::from_slice::<SystemTime>(entry.outputs.first()?).ok())
    {
        return first_seen.elapsed().is_ok_and(|age| age > metadata::COARSEST_TICK);
    }
    let now = serde_json::to_vec(&SystemTime::now()).unwrap_or_default();
    let _ = store.put(&name, CacheFileKind::FileDigest, &JobOutput { outputs: vec![&now], log: Vec::new() });
    false
}
