//! Reads, writes and prunes clang's offload bundle, the container of HIP's device code.
//!
//! The binary form is a magic string, a count, and for each entry its offset, size and ID; the payloads follow. It has
//! no total size: it ends with its last payload. An ID reads `kind-arch-vendor-os-environment-targetid`, such as
//! `hipv4-amdgcn-amd-amdhsa--gfx90a:xnack+`. One entry belongs to the host, and is empty in a finished program.
//! The whole bundle may be compressed (`packed`), and source files are bundled as text (`text`).
//! See <https://clang.llvm.org/docs/ClangOffloadBundler.html>.
//!
//! A payload is an entry's content, and for a device it is also called an image. "Plain" means uncompressed. To prune
//! is to rewrite a bundle without the images for unwanted GPUs. HIP's old driver is clang without
//! `--offload-new-driver`. `Read<T>` is a result together with the number of input bytes used. `Pieces` is output kept
//! as a list of byte slices, to avoid copies. An `Arena` keeps buffers alive, so that results can borrow from them.

mod packed;
pub(crate) mod text;
mod variables;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

pub(crate) use self::{
    packed::{BundleCompression, CompressedBundle},
    variables::Variables,
};
use super::{Container, ContainerFormat, NewImage, PackSettings, Pruning, Read, StoredImage, check_count};
use crate::{
    base::{Arena, Cursor, Error, ImageFormat, OffloadKind, Pieces, ReadAllowance, Result, Target, llvm::Release},
    format::compress::{Codec, Compression},
};

/// The magic string of a binary bundle. It also starts the name of each section that HIP's old driver adds to an
/// object.
pub(crate) const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub(crate) const COMPRESSED_MAGIC: &[u8] = b"CCOB";
/// The HIP runtime maps code objects in place, so each starts on a page.
pub(crate) const RUNTIME_ALIGNMENT: usize = 4096;
const MAX_ID_LENGTH: u64 = 1024;
/// The number of entries follows the magic string, in 64 bits.
const COUNT_SIZE: usize = 8;
/// Each ID follows its entry's offset, its entry's size and its own length, in 64 bits each.
const ENTRY_FIELDS_SIZE: usize = 24;

pub(super) static FORMAT: ContainerFormat = ContainerFormat {
    name: "bundle",
    extensions: &["hipfb", "bundle"],
    runtime: Some((OffloadKind::Hip, &[ImageFormat::Hsaco])),
    has_properties: false,
    codecs: &[Codec::Zstd, Codec::Zlib],
    alignment: RUNTIME_ALIGNMENT,
    parse,
    pack,
    prune,
};

/// An entry's ID and its uncompressed payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BundleEntry<'a> {
    pub(crate) id: &'a str,
    pub(crate) bytes: &'a [u8],
}

/// Returns the language and the target that an entry's ID names, or `None` for the host's entry.
pub(crate) fn target_of_id(id: &str) -> Option<(Option<OffloadKind>, Target)> {
    let (kind, triple, arch) = split_id(id);
    let kind = match kind {
        "host" => return None,
        "hipv4" => Some(OffloadKind::Hip),
        other => OffloadKind::from_name(other),
    };
    Some((kind, Target::new(triple, arch)))
}

/// Splits an ID into its kind, its triple and its target ID. Older IDs leave out the triple's environment, and a target
/// ID may hold dashes.
pub(crate) fn split_id(id: &str) -> (&str, &str, &str) {
    let (kind, rest) = id.split_once('-').unwrap_or((id, ""));
    let is_processor = |text: &str| ["gfx", "sm_", "amdgcnspirv"].iter().any(|start| text.starts_with(start));
    // The triple ends at its fourth dash, or earlier where a processor's name follows.
    let mut dashes = rest.match_indices('-').map(|(at, _)| at).enumerate();
    match dashes.find(|&(index, at)| index == 3 || is_processor(&rest[at + 1..])) {
        Some((_, at)) => (kind, &rest[..at], &rest[at + 1..]),
        None => (kind, rest, ""),
    }
}

/// Finds two targets that one bundle cannot hold: they have the same processor, and only one of them sets some feature.
pub(crate) fn conflict(targets: &[Target]) -> Option<(&Target, &Target)> {
    let mut first_by_processor = HashMap::new();
    targets.iter().find_map(|target| {
        let id = target.amd()?;
        let features = (id.sramecc.is_some(), id.xnack.is_some());
        let &mut (first, first_features) = first_by_processor.entry(id.processor).or_insert((target, features));
        (first_features != features).then_some((first, target))
    })
}

/// Fails with an error for the user if the targets have a [`conflict`].
pub(crate) fn refuse_conflict(targets: &[Target]) -> Result<()> {
    let Some((first, second)) = conflict(targets) else { return Ok(()) };
    Err(Error::usage(format!("one bundle cannot hold both {first} and {second}"))
        .help("a feature must be set in all of a processor's images or in none"))
}

/// Returns the ID of a device's entry. A triple of three parts gets an empty environment.
pub(crate) fn device_id(kind: &str, target: &Target) -> String {
    let environment = if target.triple().split('-').count() == 3 { "-" } else { "" };
    format!("{kind}-{}{environment}-{}", target.triple(), target.arch())
}

/// The IDs in a plain bundle's header, and where their payloads lie.
struct BundleTable<'a> {
    entries: Vec<(&'a str, Range<usize>)>,
    /// The length of the plain bundle, up to the end of its last payload.
    length: usize,
}

impl<'a> BundleTable<'a> {
    /// Reads the table. `head` holds at least the header of a bundle that may take up `available` bytes.
    fn read(head: &'a [u8], available: usize) -> Result<Self> {
        let mut cursor = Cursor::new(head, "bundle");
        if cursor.take(MAGIC.len() as u64)? != MAGIC {
            return Err(Error::damaged("damaged bundle: the magic string is missing"));
        }
        let count = cursor.u64()?;
        check_count(count, Container::Bundle)?;
        let mut entries = Vec::new();
        for _ in 0..count {
            let record = cursor;
            let offset = cursor.u64()?;
            let size = cursor.u64()?;
            let id_length = cursor.u64()?;
            if id_length > MAX_ID_LENGTH {
                return Err(record.damaged(&format!("an ID of {id_length} bytes; the limit is {MAX_ID_LENGTH}")));
            }
            let id = str::from_utf8(cursor.take(id_length)?).map_err(|_| record.damaged("an ID is not text"))?;
            let range = usize::try_from(offset).ok().zip(usize::try_from(offset.saturating_add(size)).ok());
            let Some((start, end)) = range.filter(|&(_, end)| end <= available) else {
                return Err(record.damaged(&format!("cut short: {id} lies outside its {available} bytes")));
            };
            entries.push((id, start..end));
        }
        let length = entries.iter().map(|(_, range)| range.end).fold(cursor.position(), usize::max);
        let mut allowance = ReadAllowance::new(length, "bundle");
        entries.iter().try_for_each(|(_, range)| allowance.spend(range.len()))?;
        Ok(Self { entries, length })
    }
}

/// A bundle with its payloads in plain form.
pub(crate) struct Bundle<'a> {
    pub(crate) entries: Vec<BundleEntry<'a>>,
    /// The largest power of two, up to a page, that every payload's offset is a multiple of.
    pub(crate) alignment: usize,
    /// How the bundle was compressed, if it was.
    pub(crate) packing: Option<BundleCompression>,
    /// The number of bytes that the bundle takes in its file.
    pub(crate) length: usize,
}

/// Reads the bundle at the start of `bytes`, and decompresses it if need be.
pub(crate) fn read<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Bundle<'a>> {
    let packed = if bytes.starts_with(COMPRESSED_MAGIC) { Some(CompressedBundle::read(bytes)?) } else { None };
    let plain = match &packed {
        Some(packed) => arena.keep(packed.stream.decompress()?),
        None => bytes,
    };
    let table = BundleTable::read(plain, plain.len())?;
    let offsets = table.entries.iter().fold(RUNTIME_ALIGNMENT, |bits, (_, range)| bits | range.start);
    Ok(Bundle {
        entries: table.entries.into_iter().map(|(id, range)| BundleEntry { id, bytes: &plain[range] }).collect(),
        alignment: 1 << offsets.trailing_zeros(),
        packing: packed.as_ref().map(CompressedBundle::packing),
        length: packed.map_or(table.length, |packed| packed.length),
    })
}

/// Returns the content of a compressed bundle, or else `bytes` themselves. The content may be a text bundle.
#[cfg(any(feature = "cli", fuzzing, test))]
pub(crate) fn unwrapped<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<&'a [u8]> {
    if bytes.starts_with(COMPRESSED_MAGIC) {
        Ok(arena.keep(CompressedBundle::read(bytes)?.stream.decompress()?))
    } else {
        Ok(bytes)
    }
}

/// Returns the payload of the host's entry, if that is not empty. With `-flto`, each object of HIP's old driver is a
/// bundle with the host's bitcode in that entry.
pub(crate) fn host_entry<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Option<&'a [u8]>> {
    let entries = read(bytes, arena)?.entries;
    Ok(entries
        .iter()
        .find(|entry| target_of_id(entry.id).is_none() && !entry.bytes.is_empty())
        .map(|entry| entry.bytes))
}

fn parse<'a>(bytes: &'a [u8], arena: &'a Arena) -> Read<Vec<StoredImage<'a>>> {
    if bytes.starts_with(COMPRESSED_MAGIC) {
        let packed = Arc::new(CompressedBundle::read(bytes)?);
        return Ok((packed.images(arena)?, packed.length));
    }
    let table = BundleTable::read(bytes, bytes.len())?;
    let images =
        table.entries.into_iter().filter_map(|(id, range)| plain_image(id, &bytes[range.clone()], range.start));
    Ok((images.collect(), table.length))
}

/// Describes an entry that lies uncompressed at `offset`, in a bundle or in a section of its own. Returns `None` for
/// the host's entry.
pub(crate) fn plain_image<'a>(id: &'a str, bytes: &'a [u8], offset: usize) -> Option<StoredImage<'a>> {
    let (kind, target) = target_of_id(id)?;
    let properties = vec![(&b"id"[..], id.as_bytes())];
    Some(StoredImage { offset, properties, ..StoredImage::plain(Container::Bundle, kind, target, bytes) })
}

fn pack<'a>(images: &[NewImage<'a>], settings: &PackSettings) -> Result<Pieces<'a>> {
    let compression = settings.storage.compression(Codec::Zstd)?;
    if compression.is_none() && settings.version.is_some() {
        return Err(Error::usage("only a compressed bundle has a version"));
    }
    settings.check_readable("a compressed bundle", |release| release.reads_compressed_bundle)?;
    refuse_conflict(&images.iter().map(|new| new.image.target.clone()).collect::<Vec<_>>())?;
    let mut seen = HashSet::new();
    if let Some(NewImage { origin, image, .. }) = images.iter().find(|new| !seen.insert((new.kind, &new.image.target)))
    {
        return Err(Error::usage(format!("a second image for {} in one bundle", image.target)).within(origin));
    }
    let entries = images.iter().map(|NewImage { image, kind, .. }| {
        let kind = match kind {
            // Clang gives finished code objects this kind, and old runtimes look for it.
            OffloadKind::Hip if image.format() == ImageFormat::Hsaco => "hipv4",
            // LLVM's bundler has no kind for CUDA, and has always held NVIDIA's code as OpenMP's.
            OffloadKind::Cuda => OffloadKind::OpenMp.name(),
            other => other.name(),
        };
        (device_id(kind, &image.target), image.bytes)
    });
    let release_version = settings.llvm_major.map(|major| Release::of(Some(major)).writes_compressed_bundle);
    finished(entries, compression, settings.version.or(release_version), settings.llvm_major)
}

/// Writes a bundle as the runtime of a release of LLVM loads it, with an empty entry for the host. `devices` are the
/// IDs and payloads of the other entries.
pub(super) fn finished<'a>(
    devices: impl Iterator<Item = (String, &'a [u8])>,
    compression: Option<Compression>,
    version: Option<u16>,
    llvm_major: Option<u32>,
) -> Result<Pieces<'a>> {
    let release = Release::of(llvm_major);
    let entries: Vec<_> = [(release.placeholder_host_id.to_owned(), &[][..])].into_iter().chain(devices).collect();
    let version = version.unwrap_or_else(|| portable_version(&entries));
    write(&entries, RUNTIME_ALIGNMENT, compression.map(|compression| BundleCompression { version, compression }))
}

/// Returns the version of a compressed bundle that the most runtimes read. Every HIP runtime that reads compressed
/// bundles reads version 2, and ROCm 6 no later one. The sizes in version 2 have 32 bits, so a large bundle needs
/// version 3.
fn portable_version<Id>(entries: &[(Id, &[u8])]) -> u16 {
    if entries.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>() >= 1 << 31 { 3 } else { 2 }
}

/// Returns the bundle at the start of `bytes` without the images that do not stay, and the old bundle's length.
fn prune<'a>(bytes: &'a [u8], pruning: &Pruning<'_>) -> Read<Pieces<'a>> {
    // A library has many compressed bundles, so each one's plain bytes are freed at once.
    let arena = Arena::default();
    if let Some(emptied) = emptied_without_decompressing(bytes, pruning, &arena)? {
        return Ok(emptied);
    }
    let old = read(bytes, &arena)?;
    let unchanged = (bytes[..old.length].into(), old.length);
    let mut kept: Vec<_> = old.entries.iter().map(|entry| (entry.id, entry.bytes)).collect();
    // The host's entry has no target, and stays.
    kept.retain(|(id, bytes)| {
        target_of_id(id).is_none_or(|(_, target)| (pruning.stays)(&(target, ImageFormat::of(bytes))))
    });
    let packing = match pruning.storage {
        Some(storage) => {
            let version = old.packing.map_or_else(|| portable_version(&kept), |packing| packing.version);
            storage.compression(Codec::Zstd)?.map(|compression| BundleCompression { version, compression })
        }
        None if kept.len() == old.entries.len() => return Ok(unchanged),
        None => old.packing,
    };
    let new = write(&kept, old.alignment, packing)?;
    // The old bundle may have been compressed harder, and then stays as it is.
    let codec = |packing: Option<BundleCompression>| packing.map(|packing| packing.compression.codec);
    let is_no_better =
        kept.len() == old.entries.len() && codec(packing) == codec(old.packing) && new.len() >= old.length;
    Ok(if is_no_better { unchanged } else { (new.borrowing_only(bytes), old.length) })
}

/// Prunes a compressed bundle from which every image goes, without decompressing its payloads. Returns `None` for any
/// other bundle.
fn emptied_without_decompressing(
    bytes: &[u8],
    pruning: &Pruning<'_>,
    arena: &Arena,
) -> Result<Option<(Pieces<'static>, usize)>> {
    if !bytes.starts_with(COMPRESSED_MAGIC) || pruning.storage.is_some() {
        return Ok(None);
    }
    let packed = Arc::new(CompressedBundle::read(bytes)?);
    let images = packed.images(arena)?;
    let mut hosts = packed.entries(arena)?;
    hosts.retain(|(id, _)| target_of_id(id).is_none());
    let all_go = !images.is_empty() && images.iter().all(|image| !(pruning.stays)(&image.label()));
    if !all_go || hosts.iter().any(|(_, range)| !range.is_empty()) {
        return Ok(None);
    }
    let placeholders: Vec<(&str, &[u8])> = hosts.iter().map(|&(id, _)| (id, &[][..])).collect();
    Ok(Some((write(&placeholders, RUNTIME_ALIGNMENT, Some(packed.packing()))?, packed.length)))
}

/// Writes a binary bundle of IDs and their payloads. Each payload starts at a multiple of `alignment`.
pub(crate) fn write<'a>(
    entries: &[(impl AsRef<str>, &'a [u8])],
    alignment: usize,
    packing: Option<BundleCompression>,
) -> Result<Pieces<'a>> {
    check_count(entries.len() as u64, Container::Bundle)?;
    let table_size: usize = entries.iter().map(|(id, _)| ENTRY_FIELDS_SIZE + id.as_ref().len()).sum();
    let mut offset = MAGIC.len() + COUNT_SIZE + table_size;
    let mut head = [MAGIC, &(entries.len() as u64).to_le_bytes()].concat();
    for (id, bytes) in entries {
        let id = id.as_ref();
        if id.len() as u64 > MAX_ID_LENGTH {
            return Err(Error::limit(format!("a bundle ID of {} bytes; the limit is {MAX_ID_LENGTH}", id.len())));
        }
        offset = offset.next_multiple_of(alignment);
        head.extend([offset, bytes.len(), id.len()].into_iter().flat_map(|field| (field as u64).to_le_bytes()));
        head.extend(id.as_bytes());
        offset += bytes.len();
    }
    let mut out = Pieces::from(head);
    for (_, bytes) in entries {
        out.align(alignment);
        out.push(*bytes);
    }
    match packing {
        Some(packing) => packing.compress(&out),
        None => Ok(out),
    }
}
