//! What is at a path, as a digest, and whether it is still there after the job has run.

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

/// Smaller files are hashed in every link. The digest of a larger one is remembered under its stamp.
const LARGE_FILE: u64 = 256 << 10;
/// How much of each end of a large file is compared as well. Read-only images, such as those of containers, give all
/// files one time and reuse inode numbers, but the first page of a program holds its build ID.
const SAMPLE: u16 = 4096;

static STAMP_DOMAIN: LazyLock<Option<Vec<u8>>> = LazyLock::new(metadata::stamp_domain);

#[derive(Debug)]
pub(super) struct FileSnapshot {
    pub(super) path: PathBuf,
    /// Of the content and the file's name, but not of its folder.
    pub(super) digest: Hash,
    /// `None` for all but a regular file.
    pub(super) size: Option<u64>,
    stamp: Option<Stamp>,
    settled: bool,
}

impl FileSnapshot {
    pub(super) fn of(path: &Path, store: &Store) -> Result<Self, BypassReason> {
        Self::make(path, store).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
    }

    fn make(path: &Path, store: &Store) -> io::Result<Self> {
        let mut hasher = FieldHasher::default();
        let (mut size, mut stamp, mut settled) = (None, None, false);
        match fs::metadata(path) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                hasher.field("nothing", []);
            }
            Err(cause) => return Err(cause),
            Ok(found) if found.is_dir() => {
                let mut names =
                    fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                names.sort();
                names.iter().fold(hasher.field("folder", []), |hasher, name| hasher.text("name", name));
            }
            Ok(found) if found.is_file() => {
                // Asked again once the file is open, which is when NFS refreshes what it knows.
                let file = File::open(path)?;
                let found = file.metadata()?;
                (size, stamp) = (Some(found.len()), Stamp::of(&found));
                settled = stamp.is_some_and(|stamp| stamp.is_settled());
                let content = content_digest(&file, &found, settled, store)?;
                hasher.text("file", path.file_name().unwrap_or_default()).field("content", content.as_bytes());
            }
            Ok(_) if path == Path::new("/dev/null") => {
                hasher.field("empty", []);
            }
            Ok(_) => return Err(io::Error::other("it is a pipe or a device")),
        }
        Ok(Self { path: path.to_owned(), digest: hasher.finish(), size, stamp, settled })
    }

    /// A file that was changed and changed back does not hold: the job may have read it in between.
    pub(super) fn still_holds(&self, store: &Store) -> bool {
        if self.settled {
            return File::open(&self.path)
                .and_then(|file| file.metadata())
                .is_ok_and(|now| Stamp::of(&now) == self.stamp);
        }
        Self::make(&self.path, store).is_ok_and(|now| now.digest == self.digest && now.stamp == self.stamp)
    }
}

fn content_digest(mut file: &File, found: &Metadata, settled: bool, store: &Store) -> io::Result<Hash> {
    let hash = |file| Ok(Hasher::new().update_reader(file)?.finalize());
    let stamp = Stamp::of(found).filter(|_| settled && found.len() >= LARGE_FILE);
    let Some((stamp, domain)) = stamp.zip(STAMP_DOMAIN.as_ref()) else { return hash(file) };

    let mut name = FieldHasher::default();
    name.field("domain", domain).field("stamp", format!("{stamp:?}"));
    for end in [SeekFrom::Start(0), SeekFrom::End(-i64::from(SAMPLE))] {
        let mut sample = [0; SAMPLE as usize];
        file.seek(end)?;
        file.read_exact(&mut sample)?;
        name.field("sample", sample);
    }
    let name = name.finish();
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

/// A server's clock may be behind ours, so its times cannot tell that a stamp has settled. A stamp has settled if this
/// machine already saw it a tick of the file system's clock ago.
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
