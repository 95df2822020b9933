//! Reads, writes and prunes NVIDIA's fatbin, the container of CUDA's device code. The format is not published; this
//! file follows what `fatbinary` of CUDA 12 and 13 writes.
//!
//! A 16-byte header (magic, version, header size, size of the entries) is followed by the entries. An [`entry`] holds
//! one image, or with `nvcc --concat` [several](concat) in one compressed stream.
//!
//! An image is the code for one GPU, such as a cubin or PTX, and an entry's `members` are its images. To prune is to
//! rewrite a fatbin without the images for unwanted GPUs. `Read<T>` is a result together with the number of input bytes
//! used. `Pieces` is output kept as a list of byte slices, to avoid copies.

mod concat;
mod entry;

use rayon::prelude::*;

use self::entry::FatbinEntry;
use super::{Container, ContainerFormat, NewImage, PackSettings, Pruning, Read, Storage, StoredImage, check_count};
use crate::{
    base::{Cursor, Error, Image, ImageFormat, OffloadKind, Pieces, Result, machine::ObjectFormat},
    format::compress::{Codec, Compression},
};

pub(super) const MAGIC: &[u8] = b"\x50\xed\x55\xba";
const VERSION: u16 = 1;
const HEADER_SIZE: u16 = 16;
const ALIGNMENT: usize = 8;

/// `prune` puts this many zeros after a fatbin that it has emptied, and they count as part of that fatbin.
///
/// The mark is needed because NVIDIA's libraries hold empty fatbins too, with nothing between them, and only the pruned
/// ones stand for kernels that are gone. It is made of zeros because every reader skips those, whereas `cuobjdump`
/// refuses any other header.
const EMPTIED_PADDING: usize = 32;

pub(super) static FORMAT: ContainerFormat = ContainerFormat {
    name: "fatbin",
    extensions: &["fatbin"],
    runtime: Some((OffloadKind::Cuda, &[ImageFormat::Cubin, ImageFormat::Ptx])),
    has_properties: false,
    codecs: &[Codec::Zstd, Codec::Lz4],
    alignment: ALIGNMENT,
    parse: |bytes, _| parse(bytes),
    pack,
    prune,
};

/// The entries of the fatbin at the start of `bytes`, and its length.
fn read(bytes: &[u8]) -> Read<Vec<FatbinEntry<'_>>> {
    if is_emptied(bytes) {
        return Ok((Vec::new(), emptied().len()));
    }
    let mut header = Cursor::new(bytes, "fatbin");
    header.take(MAGIC.len() as u64)?;
    let version = header.u16()?;
    let header_size = header.u16()?;
    let size = header.u64()?;
    if version != VERSION {
        return Err(Error::unsupported(format!("fatbin of unknown version {version}")).at(MAGIC.len()));
    }
    if header_size < HEADER_SIZE {
        return Err(header.damaged("its header is too small"));
    }
    let mut body = header.at(header_size.into())?;
    body.take(size)?;
    let length = body.position();
    let mut cursor = Cursor::new(&bytes[..length], "fatbin").at(header_size.into())?;
    let mut entries = Vec::new();
    let mut image_count = 0;
    while !cursor.rest().is_empty() {
        image_count += entries.push_mut(FatbinEntry::read(&mut cursor)?).members.len();
        check_count(image_count as u64, Container::Fatbin)?;
    }
    Ok((entries, length))
}

fn parse(bytes: &[u8]) -> Read<Vec<StoredImage<'_>>> {
    let (entries, length) = read(bytes)?;
    let images = entries.into_iter().flat_map(|entry| entry.members).map(|member| member.image);
    Ok((images.collect(), length))
}

/// Whether `bytes` start with a fatbin from which `prune` has removed every image.
pub(super) fn is_emptied(bytes: &[u8]) -> bool {
    let padding = bytes.strip_prefix(&header(0)).and_then(|rest| rest.get(..EMPTIED_PADDING));
    padding.is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
}

/// Returns a fatbin with no entries, followed by the [`EMPTIED_PADDING`].
fn emptied() -> Vec<u8> {
    [&header(0)[..], &[0; EMPTIED_PADDING]].concat()
}

/// Writes a fatbin of cubins and PTX, for a program whose objects have the format `host`.
pub(super) fn write<'a>(
    images: &[Image<'a>],
    host: ObjectFormat,
    compression: Option<Compression>,
) -> Result<Pieces<'a>> {
    let entry = |image| entry::for_image(image, host, compression);
    // Threads cost more to start than plain entries do to write.
    let entries: Result<_> =
        if compression.is_some() { images.par_iter().map(entry).collect() } else { images.iter().map(entry).collect() };
    assemble(entries?)
}

fn pack<'a>(images: &[NewImage<'a>], settings: &PackSettings) -> Result<Pieces<'a>> {
    if let Some(version) = settings.version.filter(|&version| version != VERSION) {
        return Err(Error::usage(format!("a fatbin has version {VERSION}, not {version}")));
    }
    let host = if cfg!(windows) { ObjectFormat::Msvc } else { ObjectFormat::Elf };
    // Each entry is first tried without compression, so that a refusal can name its file.
    for new in images {
        entry::for_image(&new.image, host, None).map_err(|error| error.within(&new.origin))?;
    }
    write(&images.iter().map(|new| new.image.clone()).collect::<Vec<_>>(), host, compression(settings.storage)?)
}

/// Returns the fatbin at the start of `bytes` without the images that do not stay, and the old fatbin's length.
fn prune<'a>(bytes: &'a [u8], pruning: &Pruning<'_>) -> Read<Pieces<'a>> {
    let (entries, length) = read(bytes)?;
    let new_compression = pruning.storage.map(compression).transpose()?;
    let prune_entry = |entry: &FatbinEntry<'a>| entry.pruned(pruning.stays, new_compression);
    let mut pruned: Vec<Pieces<'a>> = match new_compression {
        Some(_) => entries.par_iter().map(prune_entry).collect::<Result<_>>()?,
        None => entries.iter().map(prune_entry).collect::<Result<_>>()?,
    };
    pruned.retain(|entry| entry.len() > 0);
    let new = match (entries.is_empty(), pruned.is_empty()) {
        // A fatbin that was empty before stays as it is, and one that loses all its entries is marked as emptied.
        (true, _) => bytes[..length].into(),
        (false, true) => emptied().into(),
        (false, false) => assemble(pruned)?,
    };
    Ok((new, length))
}

/// Returns the compression that `storage` asks for. The default is LZ4, since old drivers read nothing else. LZ4 has no
/// levels, so a level asks for zstd.
fn compression(storage: Storage) -> Result<Option<Compression>> {
    let has_level = matches!(storage, Storage::Compressed { level: Some(_), .. });
    storage.compression(if has_level { Codec::Zstd } else { Codec::Lz4 })
}

/// Puts the header before finished entries.
fn assemble(entries: Vec<Pieces<'_>>) -> Result<Pieces<'_>> {
    check_count(entries.len() as u64, Container::Fatbin)?;
    let mut out = Pieces::from(header(entries.iter().map(Pieces::len).sum()).to_vec());
    entries.into_iter().for_each(|entry| out.append(entry));
    Ok(out)
}

/// Returns the header of a fatbin whose entries take `entries_size` bytes.
fn header(entries_size: usize) -> [u8; HEADER_SIZE as usize] {
    let fields = [MAGIC, &VERSION.to_le_bytes(), &HEADER_SIZE.to_le_bytes(), &(entries_size as u64).to_le_bytes()];
    let mut bytes = fields.into_iter().flatten().copied();
    std::array::from_fn(|_| bytes.next().unwrap_or_default())
}
