//! Takes apart any file that may hold device code, and returns its leaves: the files or members that hold no further
//! files, each with its images.
//!
//! An image is device code for one target. The file may be an archive, Apple's universal binary, a host file (an object
//! or a program for the CPU), a container of images (an offload binary, a bundle or a fatbin), or a bare image with
//! nothing around it. An `Origin` names a file for messages, as in `libfoo.a(bar.o)`. An `Arena` keeps buffers alive,
//! so that results can borrow from them.

use rayon::prelude::*;

use super::{FoundImage, ImagePlace, in_containers, in_object, search, whole_file};
use crate::{
    base::{
        Arena, Error, ErrorKind, ImageFormat, Origin, Result, Target, Vendor,
        target::{AMD_TRIPLE, NVIDIA_TRIPLE},
    },
    format::{
        compress::ZSTD_MAGIC,
        container::{self, StoredImage, bundle},
        host::{
            archive::Archive,
            nested,
            read::{self, FileKind, SectionRole},
        },
        package::tarball,
        payload,
    },
};

/// The most levels of files within files. The deepest real nesting is an archive in a universal binary.
const MAX_NESTING: usize = 2;
/// The size of data from which sections are searched in parallel. Below it, the search takes less time than starting
/// threads.
const PARALLEL_SEARCH_SIZE: usize = 8 << 20;

/// A file or a member that holds no further files, and the images in it.
pub(crate) struct LeafFile<'a> {
    pub(crate) origin: Origin,
    /// The archive that the leaf is a member of, or else the leaf itself.
    pub(crate) file: Origin,
    pub(crate) size: usize,
    /// The bytes of the host's object, bitcode or program. A bare container or image has none.
    pub(crate) host: Option<&'a [u8]>,
    /// The images, in file order.
    pub(crate) images: Vec<FoundImage<'a>>,
    /// Whether it is of a kind that fatlink cannot open but that may hold device code, such as a compressed archive.
    pub(crate) is_unopened: bool,
}

impl LeafFile<'_> {
    /// Returns a leaf for a file that fatlink cannot look into.
    pub(super) fn unopened(origin: &Origin, size: usize) -> Self {
        Self { origin: origin.clone(), file: origin.clone(), size, host: None, images: Vec::new(), is_unopened: true }
    }

    /// Whether it is a program or a shared library, whose code awaits no further link.
    pub(crate) fn is_linked(&self) -> bool {
        matches!(self.host.map(read::identify), Some(FileKind::Executable | FileKind::SharedLibrary))
    }
}

/// Whether the bytes start a compressed file, or an archive of another kind than a linker reads.
pub(super) fn is_packed(head: &[u8]) -> bool {
    const GZIP: &[u8] = b"\x1f\x8b\x08";
    const XZ: &[u8] = b"\xfd7zXZ\0";
    const BZIP2: &[u8] = b"BZh";
    const LZ4_FRAME: &[u8] = b"\x04\x22\x4d\x18";
    const ZIP: &[u8] = b"PK\x03\x04";
    const SEVEN_ZIP: &[u8] = b"7z\xbc\xaf\x27\x1c";
    const RPM: &[u8] = b"\xed\xab\xee\xdb";
    const SQUASHFS: &[u8] = b"hsqs";
    let magics = [GZIP, XZ, BZIP2, &ZSTD_MAGIC, LZ4_FRAME, ZIP, SEVEN_ZIP, RPM, SQUASHFS];
    magics.iter().any(|magic| head.starts_with(magic)) || tarball::has_magic(head)
}

pub(super) fn cannot_open_archive() -> Error {
    Error::unsupported("fatlink cannot open this kind of archive").help("unpack it, and give its folder")
}

/// Returns the leaves of a file: the file itself, or each of its members. A damaged member does not hide the others,
/// and members that cannot hold device code are left out.
pub(crate) fn leaves<'a>(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Vec<Result<LeafFile<'a>>> {
    leaves_at(0, origin, bytes, arena)
}

/// Returns the leaves of a file in a package or folder. Unlike [`leaves`], it accepts a file of an unknown kind.
pub(crate) fn leaves_of_member<'a>(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Vec<Result<LeafFile<'a>>> {
    let leaves = leaves_at(1, origin, bytes, arena);
    // Packages hold bitcode for their own compilers, such as NVIDIA's libdevice, in a form that is too old to read.
    let is_too_old =
        |leaf: &Result<LeafFile<'_>>| leaf.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
    if read::identify(bytes) == FileKind::Bitcode && leaves.iter().any(is_too_old) {
        return vec![Ok(LeafFile::unopened(origin, bytes.len()))];
    }
    leaves
}

fn leaves_at<'a>(depth: usize, origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Vec<Result<LeafFile<'a>>> {
    let mut leaves = Vec::new();
    if let Err(error) = descend(origin, bytes, arena, depth, &mut leaves) {
        leaves.push(Err(error.within(origin)));
    }
    leaves.iter_mut().flatten().for_each(|leaf| leaf.file = origin.clone());
    leaves
}

/// Adds the leaves of a file that lies `depth` levels inside the one that the user named.
fn descend<'a>(
    origin: &Origin,
    bytes: &'a [u8],
    arena: &'a Arena,
    depth: usize,
    leaves: &mut Vec<Result<LeafFile<'a>>>,
) -> Result<()> {
    let mut visit = |name: &[u8], bytes: Result<&'a [u8]>| {
        let inner = origin.with_inner_member(name);
        if let Err(error) = bytes.and_then(|bytes| descend(&inner, bytes, arena, depth + 1, leaves)) {
            leaves.push(Err(error.within(&inner)));
        }
    };
    match read::identify(bytes) {
        FileKind::Archive | FileKind::Universal if depth >= MAX_NESTING => {
            return Err(Error::limit(format!("archives are nested more than {MAX_NESTING} deep")));
        }
        FileKind::Archive => {
            let flattened = if depth == 0 { nested::flatten(origin, bytes, arena)? } else { None };
            let archive = Archive::parse(flattened.map_or(bytes, |flat| flat.bytes))?;
            // No archiver nests a thin archive, and one that named itself would be read once for each of its members.
            if archive.is_thin() && depth > 0 {
                return Err(Error::damaged("a thin archive is nested in another file"));
            }
            for member in archive.each_member() {
                let member = member?;
                visit(member.name, member.bytes(origin, arena));
            }
        }
        FileKind::Universal => {
            read::slices(bytes)?.into_iter().for_each(|(cpu, slice)| visit(cpu.as_bytes(), Ok(slice)))
        }
        kind => match read_leaf(origin, bytes, kind, arena)? {
            Some(leaf) => leaves.push(Ok(leaf)),
            None if depth > 0 && is_packed(bytes) => leaves.push(Ok(LeafFile::unopened(origin, bytes.len()))),
            // A member of an unknown kind is passed over, but the file that the user named must be understood.
            None if depth > 0 => {}
            None if is_packed(bytes) => return Err(cannot_open_archive()),
            None if bytes.is_empty() => return Err(Error::unsupported("the file is empty")),
            None => return Err(Error::unsupported("not an object, archive, program, container or device image")),
        },
    }
    Ok(())
}

/// Reads a file that has no members. Returns `None` if it is of no known kind.
fn read_leaf<'a>(origin: &Origin, bytes: &'a [u8], kind: FileKind, arena: &'a Arena) -> Result<Option<LeafFile<'a>>> {
    let file = whole_file(bytes, SectionRole::Finished);
    let (host, mut images) = if container::recognise(bytes).is_some() {
        (None, in_containers(&file, arena)?)
    } else if let Some(images) = text_bundle(bytes)? {
        (None, images.into_iter().map(|stored| FoundImage::new(&file, ImagePlace::Declared, 0, stored)).collect())
    } else if let Some(target) = bare_target(bytes)? {
        (None, vec![FoundImage::new(&file, ImagePlace::Bare, 0, StoredImage::bare(target, bytes))])
    } else if kind != FileKind::Other {
        (Some(bytes), in_host_file(bytes, arena)?)
    } else {
        return Ok(None);
    };
    if host.is_none() {
        // No section tells the role of these images. Bitcode nearly always awaits a link.
        for image in images.iter_mut().filter(|image| image.stored.format() == ImageFormat::Bitcode) {
            image.role = SectionRole::Unlinked;
        }
    }
    Ok(Some(LeafFile {
        origin: origin.clone(),
        file: origin.clone(),
        size: bytes.len(),
        host,
        images,
        is_unopened: false,
    }))
}

/// Returns the images in a host file's device sections and among its other data, in file order.
fn in_host_file<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    let mut images = in_object(bytes, arena)?;
    let data = read::data_sections(bytes)?;
    let search = |section| search::in_data(section, arena);
    let is_small = data.iter().map(|section| section.bytes.len()).sum::<usize>() < PARALLEL_SEARCH_SIZE;
    let searched: Vec<Result<_>> = if is_small {
        data.iter().map(search).collect()
    } else {
        data.par_iter().with_max_len(1).map(search).collect()
    };
    for section_images in searched {
        images.extend(section_images?);
    }
    images.sort_by_key(|image| image.container_offset);
    Ok(images)
}

/// The target of a file that is itself device code. Code for a CPU counts as the host's.
pub(crate) fn bare_target(bytes: &[u8]) -> Result<Option<Target>> {
    let without_processor = |triple| Some(Target::new(triple, ""));
    Ok(match ImageFormat::of(bytes) {
        ImageFormat::Elf | ImageFormat::Unknown => None,
        ImageFormat::Bitcode => payload::target(bytes)?.filter(|target| target.vendor() != Vendor::Cpu),
        ImageFormat::Spirv => without_processor("spirv64"),
        ImageFormat::Hsaco => payload::target(bytes)?.or_else(|| without_processor(AMD_TRIPLE)),
        _ => payload::target(bytes)?.or_else(|| without_processor(NVIDIA_TRIPLE)),
    })
}

/// The entries of bundled source text, which opens with a marker in a comment.
fn text_bundle(bytes: &[u8]) -> Result<Option<Vec<StoredImage<'_>>>> {
    let opens_with_marker = |comment: &&str| {
        let rest = bytes.trim_ascii_start().strip_prefix(comment.as_bytes());
        rest.is_some_and(|rest| rest.trim_ascii_start().starts_with(bundle::MAGIC))
    };
    let Some(comment) = ["//", "#", ";"].into_iter().find(opens_with_marker) else { return Ok(None) };
    let offset = |part: &[u8]| part.as_ptr().addr().saturating_sub(bytes.as_ptr().addr());
    let entries = bundle::text::read(bytes, comment)?.into_iter();
    Ok(Some(entries.filter_map(|entry| bundle::plain_image(entry.id, entry.bytes, offset(entry.bytes))).collect()))
}
