//! Reads and writes the entry that `nvcc --concat` puts in a fatbin. An ordinary entry is a header and one image (a
//! cubin or PTX), whereas this one compresses several images of one kind, its members, as one stream. "Plain" means
//! uncompressed.
//!
//! Where a header has options, it has a table: the number of images, the table's size, and then each image's header as
//! an ordinary entry would have it. In those headers, the field for the header's size holds the image's offset in the
//! plain stream. The entry's own SM number is 0.

use std::sync::Arc;

use super::{
    ALIGNMENT,
    entry::{self, DescribedImage, EntryFields, FatbinEntry},
};
use crate::{
    base::{Cursor, Pieces, ReadAllowance, Result},
    format::{
        compress::{Compressed, Compression, SharedStream},
        container::{Container, ImageReader, check_count, stored::Data},
    },
};

/// The only known version of this entry, which is 0.1. The major number is in the high half.
const VERSION: u32 = 0x0000_0001;
/// The table starts with the number of images and its own size.
const TABLE_FIELDS_SIZE: usize = 8;

/// Whether the entry has the layout that is described above. Any other is an entry of an unknown kind.
pub(super) fn is_known(fields: &EntryFields) -> bool {
    fields.code_version == VERSION && fields.options_offset as usize == entry::FIELDS_SIZE
}

/// Returns the images of an entry whose payload lies at `offset`. Each is given a share of the stored size.
pub(super) fn members<'a>(
    fields: &EntryFields,
    header: &'a [u8],
    stream: Compressed<'a>,
    offset: usize,
) -> Result<Vec<DescribedImage<'a>>> {
    let mut table = Cursor::new(header, "fatbin").at(fields.options_offset.into())?;
    let count = table.u32()?;
    let _table_size = table.u32()?;
    check_count(count.into(), Container::Fatbin)?;
    if count == 0 {
        return Err(table.damaged("a concatenated entry holds no image"));
    }
    let plain_size = stream.plain_size();
    let stream = Arc::new(SharedStream::new(stream));
    let mut allowance = ReadAllowance::new(plain_size, "fatbin");
    let mut members = Vec::new();
    for _ in 0..count {
        let member_fields = EntryFields::read(table)?;
        let start = member_fields.header_size as usize;
        let end = usize::try_from(member_fields.payload_size).ok().and_then(|size| size.checked_add(start));
        let Some(end) = end.filter(|&end| end <= plain_size) else {
            return Err(table.damaged("an image lies outside its concatenated entry"));
        };
        allowance.spend(end - start)?;
        let header = table.take(member_fields.length_of_parts(table.rest()) as u64)?;
        let data = Data::Concatenated(Arc::clone(&stream), start..end);
        let mut image = member_fields.image(header, offset, data, member_fields.payload_size);
        image.stored_size = stream.share_of(start..end, fields.payload_size);
        members.push(DescribedImage { header, image });
    }
    Ok(members)
}

/// Writes the `old` entry anew with only these members.
pub(super) fn write<'a>(
    old: &FatbinEntry<'_>,
    members: &[&DescribedImage<'_>],
    compression: Compression,
) -> Result<Pieces<'a>> {
    let mut reader = ImageReader::default();
    let mut headers = Vec::new();
    let mut plain = Pieces::default();
    for member in members {
        let start = plain.len();
        let image = reader.read(&member.image)?.into_owned();
        plain.append(entry::terminated(member.image.format(), image.into()));
        plain.align(ALIGNMENT);
        let mut header = member.header.to_vec();
        entry::put(&mut header, entry::HEADER_SIZE_AT, &entry::size_field(start)?);
        entry::put(&mut header, entry::PAYLOAD_SIZE_AT, &((plain.len() - start) as u64).to_le_bytes());
        headers.extend(header);
    }
    let count = entry::size_field(members.len())?;
    let table_size = entry::size_field(TABLE_FIELDS_SIZE + headers.len())?;
    let header = [&old.header[..entry::FIELDS_SIZE], &count, &table_size, &headers].concat();
    entry::finish(header, plain, Some(compression))
}
