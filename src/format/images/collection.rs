//! Finds the device code under a path, which may be a single file, a package or a folder.
//!
//! Most files of a package or folder have nothing to do with device code, so only the candidates are read. The result
//! is a list of leaves: a [`LeafFile`] is a file or an archive's member, with the images in it.
//!
//! Commands such as `inspect` call [`open`] with a path from the user. A package is a wheel, a conda package or an OCI
//! (Docker) image. A candidate is a file whose name or first bytes suggest device code. A leaf's images are device code
//! for one target each, whereas "container image", "container index" and "layout" are OCI's terms. An `Origin` names a
//! file for messages, as in `libfoo.a(bar.o)`. An `Arena` keeps buffers alive, so that results can borrow from them.

use std::{
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use rayon::prelude::*;
use walkdir::WalkDir;

use super::walk::{self, LeafFile};
use crate::{
    base::{Arena, Error, ImageFormat, Origin, Result, sys::files::STAGED_PREFIX},
    format::{
        container,
        package::{
            PackageKind,
            conda::CondaPackage,
            lists::ListKind,
            oci::{self, OciLayout},
            tarball::{HEAD_SIZE, TarEntryKind},
            wheel::{self, Wheel},
        },
    },
};

/// All that was found under one path.
#[derive(Default)]
pub(crate) struct OpenedInput<'a> {
    pub(crate) leaves: Vec<Result<LeafFile<'a>>>,
    /// The size of the input, which for a package is that of its unpacked files.
    pub(crate) size: u64,
    /// The files of a package or folder that have device code. The field is `None` for any other input.
    pub(crate) files: Option<Vec<CollectedFile>>,
    /// The files of a package or folder that have no device code.
    pub(crate) other_files: Vec<CollectedFile>,
    /// The size of a package itself, which is what users download.
    pub(crate) packed_size: Option<u64>,
    /// The images of a container index that has several. The list is empty for any other input.
    pub(crate) platforms: Vec<Platform>,
}

/// One of the OCI images in an index, such as that for `linux/amd64`. A running container sees the files of only one.
pub(crate) struct Platform {
    pub(crate) name: String,
    /// The indices of its leaves in [`OpenedInput::leaves`].
    pub(crate) leaves: Range<usize>,
}

/// A file of a package or folder.
pub(crate) struct CollectedFile {
    pub(crate) origin: Origin,
    pub(crate) size: u64,
    /// The file's compressed size, if the package compresses each file by itself.
    pub(crate) packed_size: Option<u64>,
}

/// Reads a file, a package or a folder. Whatever cannot be read becomes an error among the leaves.
pub(crate) fn open<'a>(path: &Path, arena: &'a Arena) -> OpenedInput<'a> {
    let origin = Origin::file(path);
    let opened = if oci::is_layout(path) {
        let layout = layout_in_folder(path, arena).map_err(|error| error.within(&origin));
        layout.map(|layout| container_images(&origin, &layout, layout.size(), arena))
    } else if path.is_dir() {
        Ok(folder(path, arena))
    } else {
        file(path, arena)
    };
    opened.unwrap_or_else(|error| OpenedInput { leaves: vec![Err(error)], ..OpenedInput::default() })
}

fn file<'a>(path: &Path, arena: &'a Arena) -> Result<OpenedInput<'a>> {
    let origin = Origin::file(path);
    let bytes = arena.map(path)?;
    let Some(kind) = PackageKind::of(path, bytes) else {
        let leaves = walk::leaves(&origin, bytes, arena);
        // A thin archive is smaller than its members.
        let size = bytes.len().max(leaves.iter().flatten().map(|leaf| leaf.size).sum()) as u64;
        return Ok(OpenedInput { leaves, size, ..OpenedInput::default() });
    };
    package(&origin, kind, bytes, arena).map_err(|error| error.within(&origin))
}

fn package<'a>(origin: &Origin, kind: PackageKind, bytes: &'a [u8], arena: &'a Arena) -> Result<OpenedInput<'a>> {
    let mut files = Vec::new();
    let mut add = |name: &str, size, packed_size, content| {
        files.push((CollectedFile { origin: origin.with_member(name.as_bytes()), size, packed_size }, content));
    };
    match kind {
        PackageKind::Wheel => {
            let zip = Wheel::parse(bytes)?.zip;
            let inflated: HashMap<usize, &[u8]> = zip.inflate(is_candidate_member, arena)?.into_iter().collect();
            for (index, member) in zip.members.iter().enumerate() {
                add(&member.name, member.size, Some(member.packed_size), inflated.get(&index).copied());
            }
        }
        PackageKind::Conda => {
            let entries = CondaPackage::read(bytes, &is_candidate_member, arena)?.files.entries;
            for entry in entries.iter().filter(|entry| entry.kind == TarEntryKind::File) {
                add(&entry.name, entry.size, None, entry.content);
            }
        }
        PackageKind::Tar => {
            return Ok(container_images(origin, &layout_in_tar(bytes, arena)?, bytes.len() as u64, arena));
        }
    }
    Ok(OpenedInput::of_package(files, bytes.len() as u64, arena))
}

/// Collects the files of every container image in the layout.
fn container_images<'a>(
    origin: &Origin,
    layout: &OciLayout<'a>,
    packed_size: u64,
    arena: &'a Arena,
) -> OpenedInput<'a> {
    let mut all = OpenedInput { packed_size: Some(packed_size), ..OpenedInput::collection() };
    for image in &layout.images {
        let mut files = Vec::new();
        let mut unopened = Vec::new();
        for (id, name) in layout.view(image).files {
            let entry = layout.entry(id);
            let origin = origin.with_member(layout.shown_name(image, &name).as_bytes());
            if entry.kind == TarEntryKind::SparseFile {
                unopened.push(Ok(LeafFile::unopened(&origin, 0)));
            }
            files.push((CollectedFile { origin, size: entry.size, packed_size: None }, entry.content));
        }
        let first_leaf = all.leaves.len();
        all.add(OpenedInput::of_package(files, packed_size, arena));
        all.leaves.extend(unopened);
        if layout.images.len() > 1 {
            all.platforms.push(Platform { name: image.name.clone(), leaves: first_leaf..all.leaves.len() });
        }
    }
    all
}

/// Reads the OCI layout in a tar file, and fails if the tar file holds anything else.
pub(crate) fn layout_in_tar<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<OciLayout<'a>> {
    OciLayout::in_tar(bytes, &is_candidate_member, arena)?.ok_or_else(walk::cannot_open_archive)
}

pub(crate) fn layout_in_folder<'a>(root: &Path, arena: &'a Arena) -> Result<OciLayout<'a>> {
    let mut files = Vec::new();
    for entry in folder_entries(root) {
        // Blobs may be symbolic links into a shared store. Their digests are checked all the same.
        let path = entry?.path;
        if path.is_file() {
            let parts = path.strip_prefix(root).unwrap_or(&path).iter().map(|part| part.to_string_lossy());
            files.push((parts.collect::<Vec<_>>().join("/"), arena.map(&path)?));
        }
    }
    OciLayout::of_files(files, &is_candidate_member, arena)
}

fn folder<'a>(root: &Path, arena: &'a Arena) -> OpenedInput<'a> {
    let read = |entry: Result<FolderEntry>| {
        let FolderEntry { path, size, is_link } = entry?;
        if !is_link && wheel::has_extension(&path) {
            return file(&path, arena);
        }
        let content = if !is_link && is_candidate_on_disk(&path)? { Some(arena.map(&path)?) } else { None };
        Ok(OpenedInput::of_file(CollectedFile { origin: Origin::file(&path), size, packed_size: None }, content, arena))
    };
    let mut all = OpenedInput::collection();
    for contents in folder_entries(root).into_par_iter().map(read).collect::<Vec<Result<OpenedInput<'a>>>>() {
        match contents {
            Ok(contents) => all.add(contents),
            Err(error) => all.leaves.push(Err(error)),
        }
    }
    all
}

impl<'a> OpenedInput<'a> {
    /// Returns an empty package or folder.
    fn collection() -> Self {
        Self { files: Some(Vec::new()), ..Self::default() }
    }

    /// Searches the files of a package. Each file comes with its content if it may hold device code.
    fn of_package(files: Vec<(CollectedFile, Option<&'a [u8]>)>, packed_size: u64, arena: &'a Arena) -> Self {
        let per_file: Vec<Self> =
            files.into_par_iter().map(|(file, content)| Self::of_file(file, content, arena)).collect();
        let mut all = Self { packed_size: Some(packed_size), ..Self::collection() };
        per_file.into_iter().for_each(|contents| all.add(contents));
        all
    }

    fn of_file(file: CollectedFile, content: Option<&'a [u8]>, arena: &'a Arena) -> Self {
        let leaves = content.map(|bytes| walk::leaves_of_member(&file.origin, bytes, arena)).unwrap_or_default();
        let size = file.size;
        if leaves.iter().flatten().any(|leaf| !leaf.images.is_empty()) {
            Self { leaves, size, files: Some(vec![file]), ..Self::default() }
        } else {
            Self { leaves, size, other_files: vec![file], ..Self::default() }
        }
    }

    fn add(&mut self, other: Self) {
        self.leaves.extend(other.leaves);
        self.files.get_or_insert_default().extend(other.files.into_iter().flatten());
        self.other_files.extend(other.other_files);
        self.size += other.size;
    }
}

pub(crate) struct FolderEntry {
    pub(crate) path: PathBuf,
    /// The file's size, or 0 for a link.
    pub(crate) size: u64,
    pub(crate) is_link: bool,
}

/// The files and symbolic links at any depth, in the order of their names. No link is followed.
pub(crate) fn folder_entries(root: &Path) -> Vec<Result<FolderEntry>> {
    let describe = |entry: walkdir::Result<walkdir::DirEntry>| -> walkdir::Result<_> {
        let entry = entry?;
        let kind = entry.file_type();
        // A staged file is an output that fatlink has not finished.
        let is_staged = entry.file_name().to_string_lossy().starts_with(STAGED_PREFIX);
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
        .filter_map(|entry| describe(entry).map_err(unreadable).transpose())
        .collect()
}

/// Whether a file may hold device code, judged by its name and first bytes. A format with a weak magic number, or with
/// none, must have its extension.
fn is_candidate(name: &Path, head: &[u8]) -> bool {
    const ARCHIVE: &[u8] = b"!<arch>\n";
    const MACH_O: &[u8] = b"\xcf\xfa\xed\xfe";
    const EXTENSIONS: [&str; 8] = ["dll", "dylib", "exe", "o", "obj", "ptx", "pyd", "so"];
    [ARCHIVE, MACH_O].iter().any(|magic| head.starts_with(magic))
        || !matches!(ImageFormat::of(head), ImageFormat::Unknown | ImageFormat::Ptx)
        || container::recognise(head).is_some()
        || walk::is_packed(head)
        || name
            .extension()
            .is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Whether a file of a package is worth reading. The package's lists of files are, since they change along with the
/// libraries.
pub(crate) fn is_candidate_member(name: &str, head: &[u8]) -> bool {
    is_candidate(Path::new(name), head) || ListKind::of(Path::new(name)).is_some()
}

pub(crate) fn is_candidate_on_disk(path: &Path) -> Result<bool> {
    let mut head = Vec::with_capacity(HEAD_SIZE);
    let read = File::open(path).and_then(|file| file.take(HEAD_SIZE as u64).read_to_end(&mut head));
    read.map(|_| is_candidate(path, &head)).map_err(|cause| Error::io("read", path, &cause))
}
