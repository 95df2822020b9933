//! Reads, writes and prunes LLVM's offload binary, the container of OpenMP and of clang's new offload driver.
//!
//! A 32-byte header (magic, version, total size, where the entries are) leads to 40-byte entries: image kind, offload
//! kind, flags, where its key and value pairs are, and where its image is. The pairs point into a string table; `triple`
//! and `arch` name the target. Version 1 holds one entry, so several images are several containers back to back.
//! Version 2 holds any number, and stores each value's length. Offsets count from the container's first byte.
//! See <https://clang.llvm.org/docs/ClangOffloadPackager.html>.
//!
//! An image is device code for one target. To prune is to rewrite a container without the images for unwanted GPUs.
//! `Read<T>` is a result together with the number of input bytes used. `Pieces` is output kept as a list of byte
//! slices, to avoid copies. A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the
//! same bytes many times.

use std::collections::HashMap;

use super::{Container, ContainerFormat, NewImage, PackSettings, Pruning, Read, Storage, StoredImage, check_count};
use crate::base::{
    Cursor, Error, Image, ImageFormat, OffloadKind, Pieces, ReadAllowance, Result, Target, llvm::Release,
};

pub(crate) const MAGIC: &[u8] = b"\x10\xff\x10\xad";
const HEADER_SIZE: usize = 32;
/// The offset of the container's total size in its header.
const SIZE_AT: usize = 8;
const ENTRY_SIZE: usize = 40;
pub(super) const ALIGNMENT: usize = 8;
/// An entry with this flag carries pairs and no image.
const METADATA_ONLY: u32 = 1;
/// The most bytes of pairs and their text in one container. Entries may share them, so the file's size is no bound.
const MAX_PAIR_BYTES: usize = 64 << 20;
// These are the values of LLVM's `ImageKind`.
const IMG_NONE: u16 = 0;
pub(super) const IMG_OBJECT: u16 = 1;
const IMG_BITCODE: u16 = 2;
const IMG_CUBIN: u16 = 3;
const IMG_FATBINARY: u16 = 4;
const IMG_PTX: u16 = 5;

// These are the values of LLVM's `OffloadKind`. HIP's changed when the kinds became bits.
const OFK_NONE: u16 = 0;
const OFK_OPENMP: u16 = 1;
const OFK_CUDA: u16 = 2;
const OFK_HIP_BEFORE_BITS: u16 = 3;
const OFK_HIP: u16 = 4;
const OFK_SYCL: u16 = 8;

pub(super) static FORMAT: ContainerFormat = ContainerFormat {
    name: "offload-binary",
    extensions: &[],
    runtime: None,
    has_properties: true,
    codecs: &[],
    alignment: 1,
    parse: |bytes, _| parse(bytes),
    pack,
    prune,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OffloadBinaryVersion {
    One = 1,
    Two = 2,
}

impl OffloadBinaryVersion {
    /// Returns the size of a pair's record: the offsets of its key and its value, and in version 2 the value's length.
    fn pair_size(self) -> usize {
        match self {
            Self::One => 16,
            Self::Two => 24,
        }
    }
}

/// One entry of an offload binary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OffloadImage<'a> {
    /// LLVM's `ImageKind`, as [`image_kind`] gives it.
    pub(crate) image_kind: u16,
    /// LLVM's `OffloadKind`, as [`kind_number`] gives it.
    pub(crate) offload_kind: u16,
    pub(crate) flags: u32,
    pub(crate) pairs: Vec<(&'a [u8], &'a [u8])>,
    pub(crate) image: &'a [u8],
}

impl<'a> OffloadImage<'a> {
    /// Returns an entry with only its target's keys, for this release of LLVM.
    pub(super) fn new(image: &'a Image<'_>, image_kind: u16, kind: OffloadKind, llvm_major: Option<u32>) -> Self {
        let pairs = vec![(&b"triple"[..], image.target.triple().as_bytes()), (b"arch", image.target.arch().as_bytes())];
        Self { image_kind, offload_kind: kind_number(Some(kind), llvm_major), flags: 0, pairs, image: image.bytes }
    }

    pub(crate) fn value(&self, key: &[u8]) -> Option<&'a [u8]> {
        self.pairs.iter().find(|(name, _)| *name == key).map(|&(_, value)| value)
    }

    pub(crate) fn target(&self) -> Target {
        let text = |key| String::from_utf8_lossy(self.value(key).unwrap_or_default());
        Target::new(&text(b"triple"), &text(b"arch"))
    }

    /// Puts the keys that clang uses in the order that LLVM's packager does, and any others after them by name.
    pub(crate) fn sort_pairs(&mut self) {
        const CLANG_KEYS: [&[u8]; 3] = [b"feature", b"arch", b"triple"];
        self.pairs.sort_by_key(|&(key, _)| {
            (CLANG_KEYS.iter().position(|usual| *usual == key).unwrap_or(CLANG_KEYS.len()), key)
        });
    }

    /// Whether the entry holds an image, and not only keys and values.
    pub(crate) fn has_image(&self) -> bool {
        self.flags & METADATA_ONLY == 0 || !self.image.is_empty()
    }
}

/// The file extension for each of LLVM's `ImageKind` values, indexed by that value.
#[cfg(feature = "cli")]
pub(crate) const EXTENSIONS: [&str; 6] = ["", "o", "bc", "cubin", "fatbin", "s"];

/// Returns the `ImageKind` that LLVM gives to these bytes.
pub(crate) fn image_kind(image: &[u8]) -> u16 {
    match ImageFormat::of(image) {
        ImageFormat::Elf | ImageFormat::Hsaco => IMG_OBJECT,
        ImageFormat::Bitcode => IMG_BITCODE,
        ImageFormat::Cubin => IMG_CUBIN,
        ImageFormat::Ptx => IMG_PTX,
        _ if image.starts_with(super::fatbin::MAGIC) => IMG_FATBINARY,
        _ => IMG_NONE,
    }
}

/// The number by which a release of LLVM knows an offload kind; by default the latest release.
pub(crate) fn kind_number(kind: Option<OffloadKind>, llvm_major: Option<u32>) -> u16 {
    let kinds_are_bits = Release::of(llvm_major).kinds_are_bits;
    match kind {
        Some(OffloadKind::OpenMp) => OFK_OPENMP,
        Some(OffloadKind::Cuda) => OFK_CUDA,
        Some(OffloadKind::Hip) if kinds_are_bits => OFK_HIP,
        Some(OffloadKind::Hip) => OFK_HIP_BEFORE_BITS,
        Some(OffloadKind::Sycl) if kinds_are_bits => OFK_SYCL,
        _ => OFK_NONE,
    }
}

/// One container that has been read.
pub(crate) struct OffloadBinary<'a> {
    pub(crate) version: OffloadBinaryVersion,
    /// Each entry, and the offset of its image.
    pub(crate) entries: Vec<(OffloadImage<'a>, usize)>,
    /// The whole container, as it is stored.
    pub(crate) bytes: &'a [u8],
}

/// Reads the container at the start of `bytes`.
pub(crate) fn read(bytes: &[u8]) -> Result<OffloadBinary<'_>> {
    let file = Cursor::new(bytes, "offload binary");
    let mut header = file;
    if header.take(4)? != MAGIC {
        return Err(file.damaged("the magic number is missing"));
    }
    let version = match header.u32()? {
        1 => OffloadBinaryVersion::One,
        2 => OffloadBinaryVersion::Two,
        other => {
            return Err(Error::unsupported(format!("offload binary of unknown version {other}"))
                .help("fatlink reads versions 1 and 2; the file is damaged or comes from a newer compiler")
                .at(4));
        }
    };
    let size = header.u64()?;
    let entries_at = header.u64()?;
    let count = header.u64()?;
    if size < HEADER_SIZE as u64 {
        return Err(file.damaged(&format!("its size of {size} bytes is less than its header")));
    }
    let bytes = { file }.take(size)?;
    // Version 1 has the size of its one entry in the place of the count.
    let count = if version == OffloadBinaryVersion::One { 1 } else { count };
    check_count(count, Container::OffloadBinary)?;
    let mut table = Cursor::new(bytes, "offload binary").at(entries_at)?;
    let mut pair_bytes = 0;
    let entries: Vec<_> =
        (0..count).map(|_| read_entry(&mut table, version, &mut pair_bytes)).collect::<Result<_>>()?;
    let mut allowance = ReadAllowance::new(bytes.len(), "offload binary");
    allowance.spend(pair_bytes)?;
    entries.iter().try_for_each(|(entry, _)| allowance.spend(entry.image.len()))?;
    Ok(OffloadBinary { version, entries, bytes })
}

/// Reads the containers that lie end to end.
pub(crate) fn read_all(bytes: &[u8]) -> Result<Vec<OffloadBinary<'_>>> {
    let mut binaries = Vec::new();
    super::for_each(bytes, |start| Ok(binaries.push_mut(read(&bytes[start..])?).bytes.len()))?;
    Ok(binaries)
}

/// Reads the entry at the cursor, and returns it with the offset of its image. `pair_bytes` adds up the size of all the
/// container's pairs.
fn read_entry<'a>(
    table: &mut Cursor<'a>,
    version: OffloadBinaryVersion,
    pair_bytes: &mut usize,
) -> Result<(OffloadImage<'a>, usize)> {
    let image_kind = table.u16()?;
    let offload_kind = table.u16()?;
    let flags = table.u32()?;
    let pairs_at = table.u64()?;
    let pair_count = table.u64()?;
    let image_at = table.u64()?;
    let image_size = table.u64()?;
    let mut pair = table.at(pairs_at)?;
    let mut pairs = Vec::new();
    for _ in 0..pair_count {
        let key = table.at(pair.u64()?)?.c_string()?;
        let mut value = table.at(pair.u64()?)?;
        let value = if version == OffloadBinaryVersion::One { value.c_string()? } else { value.take(pair.u64()?)? };
        *pair_bytes += version.pair_size() + key.len() + value.len();
        if *pair_bytes > MAX_PAIR_BYTES {
            let limit = MAX_PAIR_BYTES >> 20;
            return Err(Error::limit(format!(
                "the keys and values of an offload binary pass the limit of {limit} MiB"
            )));
        }
        pairs.push((key, value));
    }
    let mut image = table.at(image_at)?;
    let offset = image.position();
    Ok((OffloadImage { image_kind, offload_kind, flags, pairs, image: image.take(image_size)? }, offset))
}

fn parse(bytes: &[u8]) -> Read<Vec<StoredImage<'_>>> {
    let binary = read(bytes)?;
    let images = binary.entries.into_iter().filter(|(entry, _)| entry.has_image()).map(|(entry, offset)| {
        let kind = OffloadKind::from_number(entry.offload_kind);
        let image = StoredImage::plain(Container::OffloadBinary, kind, entry.target(), entry.image);
        StoredImage { offset, properties: entry.pairs, ..image }
    });
    Ok((images.collect(), binary.bytes.len()))
}

fn pack<'a>(images: &'a [NewImage<'a>], settings: &PackSettings) -> Result<Pieces<'a>> {
    if settings.storage != Storage::Plain {
        return Err(Error::usage("an offload binary cannot be compressed").help("pack a bundle or a fatbin"));
    }
    let version = match settings.version {
        None | Some(1) => OffloadBinaryVersion::One,
        Some(2) => OffloadBinaryVersion::Two,
        Some(other) => return Err(Error::usage(format!("an offload binary has version 1 or 2, not {other}"))),
    };
    settings.check_readable("an offload binary", |release| release.reads_offload_binary)?;
    let entries = images.iter().map(|NewImage { image, kind, pairs, .. }| {
        let mut entry = OffloadImage::new(image, image_kind(image.bytes), *kind, settings.llvm_major);
        entry.pairs.extend(pairs);
        entry.sort_pairs();
        entry
    });
    Ok(write(&entries.collect::<Vec<_>>(), version))
}

/// Prunes all the containers that lie end to end in `bytes`. They belong together, since a compiler writes one for each
/// target.
fn prune<'a>(bytes: &'a [u8], pruning: &Pruning<'_>) -> Read<Pieces<'a>> {
    let binaries = read_all(bytes)?;
    let stays = |entry: &OffloadImage<'_>| {
        !entry.has_image() || (pruning.stays)(&(entry.target(), ImageFormat::of(entry.image)))
    };
    let mut out = Pieces::default();
    for binary in binaries {
        let count = binary.entries.len();
        let entries = binary.entries.into_iter().map(|(entry, _)| entry);
        let kept: Vec<_> = entries.filter(stays).collect();
        out.append(if kept.len() == count { binary.bytes.into() } else { write(&kept, binary.version) });
    }
    Ok((out, bytes.len()))
}

/// Writes one container for all entries in version 2, or one container for each entry in version 1.
pub(crate) fn write<'a>(entries: &[OffloadImage<'a>], version: OffloadBinaryVersion) -> Pieces<'a> {
    let mut out = Pieces::default();
    for group in entries.chunks(if version == OffloadBinaryVersion::One { 1 } else { usize::MAX }) {
        out.push(head(group, version));
        group.iter().for_each(|entry| out.push(entry.image));
        out.align(ALIGNMENT);
    }
    out
}

/// Pads the containers to exactly `size` bytes. The padding counts as part of the last container, because LLVM's reader
/// does not skip zeros between containers.
pub(crate) fn padded_to(containers: &[u8], size: usize) -> Result<Vec<u8>> {
    let last = read_all(containers)?.last().map_or(0, |last| last.bytes.len());
    let mut out = containers.to_vec();
    if last > 0
        && let Some(rest) = size.checked_sub(containers.len())
    {
        out[containers.len() - last + SIZE_AT..][..8].copy_from_slice(&((last + rest) as u64).to_le_bytes());
        out.resize(size, 0);
    }
    Ok(out)
}

/// Writes all that comes before the images: the header, the entries, their pairs and the string table.
pub(super) fn head(entries: &[OffloadImage<'_>], version: OffloadBinaryVersion) -> Vec<u8> {
    let pairs = || entries.iter().flat_map(|entry| &entry.pairs);
    let (strings, string_at) = string_table(pairs().flat_map(|&(key, value)| [key, value]).collect());
    let mut pairs_at = HEADER_SIZE + entries.len() * ENTRY_SIZE;
    let strings_at = pairs_at + pairs().count() * version.pair_size();
    let images_at = (strings_at + strings.len()).next_multiple_of(ALIGNMENT);
    let size = (images_at + entries.iter().map(|entry| entry.image.len()).sum::<usize>()).next_multiple_of(ALIGNMENT);

    let put = |out: &mut Vec<u8>, fields: &[usize]| out.extend(fields.iter().flat_map(|&f| (f as u64).to_le_bytes()));
    let mut out = [MAGIC, &(version as u32).to_le_bytes()].concat();
    put(&mut out, &[size, HEADER_SIZE, if version == OffloadBinaryVersion::One { ENTRY_SIZE } else { entries.len() }]);
    let mut image_at = images_at;
    for entry in entries {
        out.extend(entry.image_kind.to_le_bytes());
        out.extend(entry.offload_kind.to_le_bytes());
        out.extend(entry.flags.to_le_bytes());
        put(&mut out, &[pairs_at, entry.pairs.len(), image_at, entry.image.len()]);
        pairs_at += entry.pairs.len() * version.pair_size();
        image_at += entry.image.len();
    }
    for (key, value) in pairs() {
        let fields = [strings_at + string_at[key], strings_at + string_at[value], value.len()];
        put(&mut out, &fields[..version.pair_size() / 8]);
    }
    out.extend(strings);
    out.resize(images_at, 0);
    out
}

/// Returns a string table and the offset of each string. As in LLVM, the strings are sorted by their endings, so that a
/// string which ends another one can share its tail.
fn string_table(mut strings: Vec<&[u8]>) -> (Vec<u8>, HashMap<&[u8], usize>) {
    strings.sort_unstable_by(|a, b| b.iter().rev().cmp(a.iter().rev()));
    let mut table = vec![0];
    let mut offsets = HashMap::from([(&b""[..], 0)]);
    let mut last: &[u8] = b"";
    for string in strings.into_iter().filter(|string| !string.is_empty()) {
        if !last.ends_with(string) {
            table.extend(string);
            table.push(0);
            last = string;
        }
        offsets.insert(string, table.len() - 1 - string.len());
    }
    (table, offsets)
}
