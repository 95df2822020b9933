//! Reads and writes one entry of NVIDIA's fatbin, which holds a cubin, PTX, LTO-IR or Tile IR for one GPU.
//!
//! Its header has 64 bytes of fields (kind, sizes, SM number, flags), and then perhaps a name and a block of options.
//! The payload follows, padded to 8 bytes. Each payload is compressed on its own, or not at all. PTX ends in a NUL.
//!
//! That content is called an image, and "plain" means uncompressed. The parent module handles the fatbin's own header,
//! and calls this file for each entry. A constant whose name ends in `_AT` is an offset in the entry's header. `Pieces`
//! is output kept as a list of byte slices, to avoid copies.

use std::borrow::Cow;

use super::{ALIGNMENT, concat};
use crate::{
    base::{
        Cursor, Error, Image, ImageFormat, OffloadKind, Pieces, Result, Target,
        machine::ObjectFormat,
        target::{NVIDIA_TRIPLE, Sm, Suffix},
    },
    format::{
        compress::{Codec, Compressed, Compression},
        container::{
            Container, ImageLabel, StoredImage,
            stored::{Data, ptx_text},
        },
        payload::{self, cubin},
    },
};

/// The size of the fixed fields at the start of an entry's header.
pub(super) const FIELDS_SIZE: usize = 64;
/// A block of options starts with the offset and the length of its data.
const OPTIONS_FIELDS_SIZE: usize = 8;

const KIND_PTX: u16 = 0x1;
const KIND_CUBIN: u16 = 0x2;
const KIND_LTO_IR: u16 = 0x8;
const KIND_TILE_IR: u16 = 0x80;
/// The kind of the entry that `nvcc --concat` writes, which compresses several images as one stream.
const KIND_CONCAT: u16 = 0x100;
/// The two bytes that follow the kind in every known entry.
const ENTRY_VERSION: [u8; 2] = [1, 1];

const FLAG_64_BIT: u64 = 0x1;
const FLAG_LINUX: u64 = 0x10;
const FLAG_MACOS: u64 = 0x20;
const FLAG_WINDOWS: u64 = 0x40;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// The code is for a target with the suffix `a`, such as `sm_90a`.
const FLAG_SPECIFIC: u64 = 0x10_0000;
/// The code is for a target with the suffix `f`, such as `sm_100f`.
const FLAG_FAMILY: u64 = 0x20_0000;
/// The options block holds a zero byte and then a copy of the cubin's `.nv.compat` section.
const FLAG_COMPAT: u64 = 0x100_0000;
/// Cubins for this GPU and later ones get [`FLAG_COMPAT`].
const FIRST_SM_WITH_COMPAT: u32 = 100;

// These are the offsets of the fields that are written.
const KIND_AT: usize = 0;
pub(super) const HEADER_SIZE_AT: usize = 4;
pub(super) const PAYLOAD_SIZE_AT: usize = 8;
const COMPRESSED_SIZE_AT: usize = 16;
const OPTIONS_AT: usize = 20;
const CODE_VERSION_AT: usize = 24;
const FLAGS_AT: usize = 40;
const PLAIN_SIZE_AT: usize = 56;

/// The fields at the start of an entry's header. Offsets count from that start.
#[derive(Clone, Copy)]
pub(super) struct EntryFields {
    kind: u16,
    pub(super) header_size: u32,
    pub(super) payload_size: u64,
    compressed_size: u32,
    /// The offset of the block of options, or zero if there is none.
    pub(super) options_offset: u32,
    /// The version of the code, with its major number in the high half.
    pub(super) code_version: u32,
    sm_number: u32,
    name_offset: u32,
    name_size: u32,
    flags: u64,
    plain_size: u64,
}

impl EntryFields {
    /// Reads the fields at the cursor's position.
    pub(super) fn read(mut cursor: Cursor<'_>) -> Result<Self> {
        let kind = cursor.u16()?;
        let _entry_version = cursor.u16()?;
        Ok(Self {
            kind,
            header_size: cursor.u32()?,
            payload_size: cursor.u64()?,
            compressed_size: cursor.u32()?,
            options_offset: cursor.u32()?,
            code_version: cursor.u32()?,
            sm_number: cursor.u32()?,
            name_offset: cursor.u32()?,
            name_size: cursor.u32()?,
            flags: cursor.u64()?,
            // The field before `plain_size` is used only by LTO-IR, and is skipped.
            plain_size: cursor.u64().and_then(|_| cursor.u64())?,
        })
    }

    pub(super) fn format(&self) -> ImageFormat {
        match self.kind {
            KIND_PTX => ImageFormat::Ptx,
            KIND_CUBIN => ImageFormat::Cubin,
            KIND_LTO_IR => ImageFormat::LtoIr,
            KIND_TILE_IR => ImageFormat::TileIr,
            _ => ImageFormat::Unknown,
        }
    }

    fn codec(&self) -> Option<Codec> {
        let codecs = [(FLAG_LZ4, Codec::Lz4), (FLAG_ZSTD, Codec::Zstd)];
        codecs.into_iter().find(|(flag, _)| self.flags & flag != 0).map(|(_, codec)| codec)
    }

    /// The offset and the length of the data in the block of options.
    fn options(&self, header: &[u8]) -> Option<(usize, usize)> {
        if self.options_offset == 0 {
            return None;
        }
        let mut block = Cursor::new(header, "fatbin").at(self.options_offset.into()).ok()?;
        Some((block.u32().ok()? as usize, block.u32().ok()? as usize))
    }

    /// Returns the length of the header that `bytes` start with, worked out from where its name and its options end.
    /// Each of those takes one byte more than its length says.
    pub(super) fn length_of_parts(&self, bytes: &[u8]) -> usize {
        let name = Some((self.name_offset as usize, self.name_size as usize)).filter(|&(offset, _)| offset != 0);
        let ends = name.into_iter().chain(self.options(bytes)).map(|(offset, length)| offset + length + 1);
        ends.fold(FIELDS_SIZE, usize::max).next_multiple_of(ALIGNMENT)
    }

    /// Returns the suffix of the target's name. A cubin of Tile kernels is specific to its GPU, though only the copy of
    /// its `.nv.compat` says so.
    fn suffix(&self, header: &[u8]) -> Suffix {
        let compat = if self.flags & FLAG_COMPAT != 0 { self.options(header) } else { None };
        let compat = compat.and_then(|(offset, length)| header.get(offset + 1..)?.get(..length));
        if self.flags & FLAG_SPECIFIC != 0 || compat.is_some_and(cubin::is_marked_specific) {
            Suffix::Specific
        } else if self.flags & FLAG_FAMILY != 0 {
            Suffix::Family
        } else {
            Suffix::None
        }
    }

    /// The image that this header describes, whose payload lies at `offset`.
    pub(super) fn image<'a>(&self, header: &'a [u8], offset: usize, data: Data<'a>, size: u64) -> StoredImage<'a> {
        let name = header.get(self.name_offset as usize..).and_then(|rest| rest.get(..self.name_size as usize));
        let sm = Sm { number: self.sm_number, suffix: self.suffix(header) };
        let options = if matches!(self.kind, KIND_PTX | KIND_LTO_IR) { self.options(header) } else { None };
        let options = options.and_then(|(offset, length)| header.get(offset..)?.get(..length));
        StoredImage {
            container: Container::Fatbin,
            kind: Some(OffloadKind::Cuda),
            target: Target::new(NVIDIA_TRIPLE, &sm.to_string()),
            offset,
            stored_size: self.payload_size,
            size,
            properties: name.filter(|name| !name.is_empty()).map(|name| (&b"ident"[..], name)).into_iter().collect(),
            compiler_options: options.unwrap_or_default(),
            format: self.format(),
            data,
        }
    }
}

/// An image, and the header that describes it.
pub(super) struct DescribedImage<'a> {
    pub(super) header: &'a [u8],
    pub(super) image: StoredImage<'a>,
}

/// An entry as it is stored.
pub(super) struct FatbinEntry<'a> {
    pub(super) header: &'a [u8],
    payload: &'a [u8],
    /// The entry's images. There is one, unless `nvcc --concat` wrote the entry.
    pub(super) members: Vec<DescribedImage<'a>>,
}

impl<'a> FatbinEntry<'a> {
    /// Reads the entry at the cursor, and moves the cursor past it.
    pub(super) fn read(cursor: &mut Cursor<'a>) -> Result<Self> {
        let start = cursor.position();
        let fields = EntryFields::read(*cursor)?;
        if (fields.header_size as usize) < FIELDS_SIZE {
            return Err(cursor.damaged("an entry's header is too small"));
        }
        let header = cursor.take(fields.header_size.into())?;
        let at_payload = *cursor;
        let offset = cursor.position();
        let payload = cursor.take(fields.payload_size)?;
        let stream = |codec| {
            let stored = payload.get(..fields.compressed_size as usize);
            let stored =
                stored.ok_or_else(|| at_payload.damaged("an entry's compressed size is larger than the entry"))?;
            Compressed::new(codec, stored, fields.plain_size).map_err(|error| error.at(start))
        };

        let (data, size) = match (fields.format(), fields.codec()) {
            (_, Some(codec)) if fields.kind == KIND_CONCAT && concat::is_known(&fields) => {
                let members =
                    concat::members(&fields, header, stream(codec)?, offset).map_err(|error| error.at(start))?;
                return Ok(Self { header, payload, members });
            }
            // The size of PTX is given without the NUL at its end.
            (ImageFormat::Ptx, Some(codec)) => (Data::Compressed(stream(codec)?), fields.plain_size.saturating_sub(1)),
            (ImageFormat::Ptx, None) => (Data::Plain(ptx_text(payload)), ptx_text(payload).len() as u64),
            (ImageFormat::Cubin | ImageFormat::TileIr, Some(codec)) => {
                (Data::Compressed(stream(codec)?), fields.plain_size)
            }
            // LTO-IR is scrambled as well as compressed. Like an unknown kind, it can only be copied.
            _ => (Data::Plain(payload), fields.payload_size),
        };
        let image = fields.image(header, offset, data, size);
        Ok(Self { header, payload, members: vec![DescribedImage { header, image }] })
    }

    /// Returns the entry with only the images that stay, or no bytes at all if none does.
    ///
    /// A `new_compression` of `None` stores the images as before, and one of `Some(None)` stores them plain.
    pub(super) fn pruned(
        &self,
        stays: &dyn Fn(&ImageLabel) -> bool,
        new_compression: Option<Option<Compression>>,
    ) -> Result<Pieces<'a>> {
        let kept: Vec<&DescribedImage<'a>> =
            self.members.iter().filter(|member| stays(&member.image.label())).collect();
        let Some(first) = kept.first() else { return Ok(Pieces::default()) };
        let keeps_all_images = kept.len() == self.members.len();
        let can_be_rewritten = matches!(first.image.format(), ImageFormat::Cubin | ImageFormat::Ptx);
        if keeps_all_images && (new_compression.is_none() || !can_be_rewritten) {
            return Ok(self.unchanged());
        }
        let old_codec = first.image.compression();
        let compression = new_compression.unwrap_or(old_codec.map(|codec| Compression { codec, level: None }));
        let new = match compression {
            Some(compression) if kept.len() > 1 => concat::write(self, &kept, compression)?,
            _ => {
                let mut entries = Pieces::default();
                for member in &kept {
                    entries.append(member.as_entry(compression)?);
                }
                entries
            }
        };
        // The old entry may have been compressed harder, and then stays as it is.
        let is_no_better = keeps_all_images
            && old_codec.is_some()
            && old_codec == compression.map(|compression| compression.codec)
            && new.len() >= self.length();
        Ok(if is_no_better { self.unchanged() } else { new })
    }

    fn length(&self) -> usize {
        self.header.len() + self.payload.len()
    }

    fn unchanged(&self) -> Pieces<'a> {
        let mut out = Pieces::from(self.header);
        out.push(self.payload);
        out
    }
}

impl<'a> DescribedImage<'a> {
    /// Writes the image as an entry of its own, with its old header.
    fn as_entry(&self, compression: Option<Compression>) -> Result<Pieces<'a>> {
        let plain = match self.image.data {
            Data::Plain(plain) => Cow::Borrowed(plain),
            _ => Cow::Owned(self.image.read()?.into_owned()),
        };
        finish(self.header.to_vec(), terminated(self.image.format(), plain), compression)
    }
}

/// An image as a payload holds it, which for PTX is with a NUL at its end.
pub(super) fn terminated(format: ImageFormat, plain: Cow<'_, [u8]>) -> Pieces<'_> {
    let mut payload = Pieces::default();
    payload.push(plain);
    if format == ImageFormat::Ptx {
        payload.push_zeros(1);
    }
    payload
}

/// Writes a new entry for a cubin or PTX, for a program whose objects have the format `host`.
pub(super) fn for_image<'a>(
    image: &Image<'a>,
    host: ObjectFormat,
    compression: Option<Compression>,
) -> Result<Pieces<'a>> {
    let format = image.format();
    let target = &image.target;
    let sm =
        target.sm().ok_or_else(|| Error::usage(format!("a fatbin holds only NVIDIA code, not code for {target}")))?;
    let mut flags = FLAG_64_BIT;
    flags |= match host {
        ObjectFormat::Elf => FLAG_LINUX,
        ObjectFormat::MachO => FLAG_MACOS,
        ObjectFormat::Msvc | ObjectFormat::MinGw => FLAG_WINDOWS,
    };
    flags |= match sm.suffix {
        Suffix::None => 0,
        Suffix::Family => FLAG_FAMILY,
        Suffix::Specific => FLAG_SPECIFIC,
    };
    let plain = match format {
        // The driver's compiler does not take the byte-order mark that some editors add.
        ImageFormat::Ptx => ptx_text(image.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(image.bytes)),
        _ => image.bytes,
    };
    let (kind, (major, minor), options) = match format {
        ImageFormat::Ptx => (KIND_PTX, ptx_version(plain)?, Some(&[][..])),
        ImageFormat::Cubin => {
            let compat = if sm.number >= FIRST_SM_WITH_COMPAT { cubin::compat_section(plain) } else { None };
            if compat.is_some() {
                flags |= FLAG_COMPAT;
            }
            let abi_version = plain[std::mem::offset_of!(object::elf::Ident, abi_version)];
            (KIND_CUBIN, (1, abi_version.into()), compat)
        }
        other => {
            let format = other.name();
            return Err(Error::unsupported(format!(
                "the image for {target} is {format}; a fatbin takes cubins and PTX"
            )));
        }
    };

    let mut header = header_with_options(options)?;
    put(&mut header, KIND_AT, &[kind.to_le_bytes(), ENTRY_VERSION].concat());
    let version_and_sm = [&minor.to_le_bytes()[..], &major.to_le_bytes(), &sm.number.to_le_bytes()].concat();
    put(&mut header, CODE_VERSION_AT, &version_and_sm);
    put(&mut header, FLAGS_AT, &flags.to_le_bytes());
    finish(header, terminated(format, plain.into()), compression)
}

/// Returns a header of zeros, followed by a block with these options if there are any.
fn header_with_options(options: Option<&[u8]>) -> Result<Vec<u8>> {
    let mut header = vec![0; FIELDS_SIZE];
    if let Some(options) = options {
        header.extend(size_field(FIELDS_SIZE + OPTIONS_FIELDS_SIZE)?);
        header.extend(size_field(options.len())?);
        header.push(0);
        header.extend(options);
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        put(&mut header, OPTIONS_AT, &size_field(FIELDS_SIZE)?);
    }
    Ok(header)
}

/// Fills in the header's size and the fields that depend on how the payload is stored, and appends the payload.
pub(super) fn finish(mut header: Vec<u8>, plain: Pieces<'_>, compression: Option<Compression>) -> Result<Pieces<'_>> {
    let mut flags = EntryFields::read(Cursor::new(&header, "fatbin"))?.flags & !(FLAG_LZ4 | FLAG_ZSTD);
    let mut payload = plain;
    let mut compressed_size = 0;
    let mut plain_size = 0;
    if let Some(compression) = compression {
        flags |= match compression.codec {
            Codec::Lz4 => FLAG_LZ4,
            Codec::Zstd => FLAG_ZSTD,
            Codec::Zlib => return Err(Error::usage("a fatbin is compressed with zstd or lz4, not with zlib")),
        };
        plain_size = payload.len();
        payload = compression.apply(&payload.joined())?.into();
        compressed_size = payload.len();
    }
    payload.align(ALIGNMENT);
    let header_size = size_field(header.len())?;
    put(&mut header, HEADER_SIZE_AT, &header_size);
    put(&mut header, PAYLOAD_SIZE_AT, &(payload.len() as u64).to_le_bytes());
    put(&mut header, COMPRESSED_SIZE_AT, &size_field(compressed_size)?);
    put(&mut header, FLAGS_AT, &flags.to_le_bytes());
    put(&mut header, PLAIN_SIZE_AT, &(plain_size as u64).to_le_bytes());
    let mut out = Pieces::from(header);
    out.append(payload);
    Ok(out)
}

/// Overwrites the header's bytes at the offset `at`.
pub(super) fn put(header: &mut [u8], at: usize, value: &[u8]) {
    header[at..at + value.len()].copy_from_slice(value);
}

/// Encodes a size as a field of 32 bits.
pub(super) fn size_field(size: usize) -> Result<[u8; 4]> {
    u32::try_from(size).map(u32::to_le_bytes).map_err(|_| Error::limit("a compressed fatbin entry is limited to 4 GiB"))
}

fn ptx_version(ptx: &[u8]) -> Result<(u16, u16)> {
    let version = payload::ptx_version(ptx).and_then(|(major, minor)| major.try_into().ok().zip(minor.try_into().ok()));
    version.ok_or_else(|| Error::damaged("damaged PTX: it has no `.version` line"))
}
