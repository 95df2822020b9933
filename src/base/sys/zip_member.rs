//! Adds a member that is already deflated to a zip file, which the `zip` crate marks as unsafe.
//!
//! The caller can thus supply compressed data that it already has. The function is in `sys/` only because all `unsafe`
//! code is.

use std::io::{self, Seek, Write};

use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

/// Adds the member `name`, whose `blocks` are the deflate blocks of `size` plain bytes with this `crc`.
///
/// The blocks must end at a byte boundary, and none may be final. The crate's own compressor is given nothing, and so
/// ends the stream with an empty final block.
pub(crate) fn add_deflated<'b>(
    zip: &mut ZipWriter<impl Write + Seek>,
    name: &str,
    options: SimpleFileOptions,
    mut blocks: impl Iterator<Item = &'b [u8]>,
    size: u64,
    crc: u32,
) -> io::Result<()> {
    zip.start_file(name, options.compression_method(CompressionMethod::Deflated))?;
    // SAFETY: the bytes are appended to the open member, whose packed size the crate takes from the file's position.
    let out = unsafe { zip.get_mut() }.ok_or_else(|| io::Error::other("the zip file is closed"))?;
    blocks.try_for_each(|bytes| out.write_all(bytes))?;
    // SAFETY: a member is open, and these are the size and CRC of its content.
    Ok(unsafe { zip.set_file_metadata(size, crc) }?)
}
