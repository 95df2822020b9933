//! Wheels and folders, in which most files have nothing to do with device code.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use rayon::prelude::*;
use walkdir::WalkDir;

use super::walk::{self, Leaf};
use crate::{
    base::{Arena, Error, ImageFormat, Origin, Result, sys::files::STAGED_PREFIX},
    format::{
        container,
        wheel::{self, Wheel},
    },
};

/// All that was found under one path.
#[derive(Default)]
pub(crate) struct Contents<'a> {
    pub(crate) leaves: Vec<Result<Leaf<'a>>>,
    /// Of a wheel, when it is unpacked.
    pub(crate) size: u64,
    /// The files of a wheel or folder that have device code. `None` for any other input.
    pub(crate) files: Option<Vec<CollectedFile>>,
    /// That of a wheel itself.
    pub(crate) packed_size: Option<u64>,
}

pub(crate) struct CollectedFile {
    pub(crate) origin: Origin,
    pub(crate) size: u64,
    pub(crate) packed_size: Option<u64>,
}

/// Reads a file, a wheel or a folder. What cannot be read is among the leaves.
pub(crate) fn open<'a>(path: &Path, arena: &'a Arena) -> Contents<'a> {
    let opened = if path.is_dir() { Ok(folder(path, arena)) } else { file(path, arena) };
    opened.unwrap_or_else(|error| Contents { leaves: vec![Err(error)], ..Contents::default() })
}

fn file<'a>(path: &Path, arena: &'a Arena) -> Result<Contents<'a>> {
    let (origin, bytes) = (Origin::file(path), arena.map(path)?);
    if !wheel::is_wheel(path, bytes) {
        let leaves = walk::leaves(&origin, bytes, arena);
        // A thin archive is smaller than its members.
        let size = bytes.len().max(leaves.iter().flatten().map(|leaf| leaf.size).sum()) as u64;
        return Ok(Contents { leaves, size, ..Contents::default() });
    }
    let wheel = Wheel::parse(bytes).map_err(|error| error.within(&origin))?;
    let size = wheel.members.iter().map(|member| member.size).sum();
    let mut contents = Contents { size, packed_size: Some(bytes.len() as u64), ..Contents::collection() };
    let is_wanted = |name: &str, head: &[u8]| is_candidate(Path::new(name), head);
    for (index, bytes) in wheel.inflate(is_wanted, arena).map_err(|error| error.within(&origin))? {
        let member = &wheel.members[index];
        contents.add(origin.with_member(member.name.as_bytes()), bytes, Some(member.packed_size), arena);
    }
    Ok(contents)
}

fn folder<'a>(root: &Path, arena: &'a Arena) -> Contents<'a> {
    let read = |entry: Result<FolderEntry>| {
        let FolderEntry { path, size, is_link } = entry?;
        let mut contents = Contents { size, ..Contents::collection() };
        if !is_link && wheel::has_extension(&path) {
            contents = file(&path, arena)?;
        } else if !is_link && is_candidate_on_disk(&path)? {
            contents.add(Origin::file(&path), arena.map(&path)?, None, arena);
        }
        Ok(contents)
    };
    let mut all = Contents::collection();
    for contents in folder_entries(root).into_par_iter().map(read).collect::<Vec<Result<Contents<'a>>>>() {
        match contents {
            Ok(Contents { leaves, size, files, .. }) => {
                all.leaves.extend(leaves);
                all.files.get_or_insert_default().extend(files.into_iter().flatten());
                all.size += size;
            }
            Err(error) => all.leaves.push(Err(error)),
        }
    }
    all
}

impl<'a> Contents<'a> {
    fn collection() -> Self {
        Self { files: Some(Vec::new()), ..Self::default() }
    }

    fn add(&mut self, origin: Origin, bytes: &'a [u8], packed_size: Option<u64>, arena: &'a Arena) {
        let leaves = walk::leaves_of_member(&origin, bytes, arena);
        if leaves.iter().flatten().any(|leaf| !leaf.images.is_empty()) {
            self.files.get_or_insert_default().push(CollectedFile { origin, size: bytes.len() as u64, packed_size });
        }
        self.leaves.extend(leaves);
    }
}

pub(crate) struct FolderEntry {
    pub(crate) path: PathBuf,
    /// 0 for a link.
    pub(crate) size: u64,
    pub(crate) is_link: bool,
}

/// The files and symbolic links at any depth, in the order of their names. No link is followed.
pub(crate) fn folder_entries(root: &Path) -> Vec<Result<FolderEntry>> {
    let describe = |entry: walkdir::Result<walkdir::DirEntry>| -> walkdir::Result<_> {
        let entry = entry?;
        let (kind, is_staged) = (entry.file_type(), entry.file_name().to_string_lossy().starts_with(STAGED_PREFIX));
        if entry.depth() == 0 || is_staged || !(kind.is_file() || kind.is_symlink()) {
            return Ok(None);
        }
        let size = if kind.is_file() { entry.metadata()?.len() } else { 0 };
        Ok(Some(FolderEntry { path: entry.into_path(), size, is_link: kind.is_symlink() }))
    };
    let unreadable = |cause: walkdir::Error| {
        let path = cause.path().unwrap_or(root).to_owned();
        Error::io("read", &path, &cause.into())
    };
    WalkDir::new(root)
        .sort_by_file_name()
        .into_iter()
        .filter_map(|it| describe(it).map_err(unreadable).transpose())
        .collect()
}

/// Whether a file is worth reading. Formats with a weak magic number, or none, must have their extension.
pub(crate) fn is_candidate(name: &Path, head: &[u8]) -> bool {
    const ARCHIVE: &[u8] = b"!<arch>\n";
    const MACH_O: &[u8] = b"\xcf\xfa\xed\xfe";
    const EXTENSIONS: [&str; 8] = ["dll", "dylib", "exe", "o", "obj", "ptx", "pyd", "so"];
    [ARCHIVE, MACH_O].iter().any(|magic| head.starts_with(magic))
        || !matches!(ImageFormat::of(head), ImageFormat::Unknown | ImageFormat::Ptx)
        || container::recognise(head).is_some()
        || walk::is_packed(head)
        || name.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

pub(crate) fn is_candidate_on_disk(path: &Path) -> Result<bool> {
    let mut head = Vec::with_capacity(walk::HEAD_SIZE);
    let read = File::open(path).and_then(|file| file.take(walk::HEAD_SIZE as u64).read_to_end(&mut head));
    read.map(|_| is_candidate(path, &head)).map_err(|cause| Error::io("read", path, &cause))
}
