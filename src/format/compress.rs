//! Compresses and decompresses the device images in HIP's offload bundles and CUDA's fatbins, with zstd, zlib or LZ4.
//!
//! "Plain" bytes are the uncompressed ones. A file states their number, and that number is checked against limits
//! before any memory is reserved.
//!
//! "Stored" bytes are the compressed ones, as they lie in the file. `Pieces` is output kept as a list of byte slices,
//! to avoid copies.

use std::{
    cell::RefCell,
    io::{self, Read, Write},
    num::NonZero,
    ops::Range,
    sync::OnceLock,
    thread,
};

use lz4_flex::block::DecompressError;
use zstd::zstd_safe::CParameter;

use crate::base::{Error, Pieces, Result, sys::pages};

/// The most that one compressed stream may expand to. The largest bundles in ROCm are a little over 4 GiB.
const MAX_PLAIN_SIZE: u64 = 16 << 30;

pub(crate) const ZSTD_MAGIC: [u8; 4] = zstd::zstd_safe::MAGICNUMBER.to_le_bytes();

thread_local! {
    // Setting up zstd's tables takes longer than coding a small image, and a library has thousands.
    static DECODER: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
    static ENCODER: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
}

/// How data is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// One zstd frame, in bundles and fatbins.
    Zstd,
    /// One zlib stream, in bundles.
    Zlib,
    /// One raw LZ4 block, in fatbins.
    Lz4,
}

impl Codec {
    /// The name on command lines and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Zlib => "zlib",
            Self::Lz4 => "lz4",
        }
    }

    /// Returns the largest factor by which a valid stream can expand.
    fn best_ratio(self) -> u64 {
        match self {
            Self::Zstd => 1 << 15,
            Self::Zlib => 1032,
            Self::Lz4 => 255,
        }
    }

    pub(crate) fn damaged(self, cause: impl std::fmt::Display) -> Error {
        Error::damaged(format!("damaged {} data: {cause}", self.name()))
    }
}

/// A compressed stream whose claimed plain size has passed the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Compressed<'a> {
    pub(crate) codec: Codec,
    stored: &'a [u8],
    /// The number of plain bytes.
    size: usize,
}

impl<'a> Compressed<'a> {
    pub(crate) fn new(codec: Codec, stored: &'a [u8], size: u64) -> Result<Self> {
        let checked = match usize::try_from(size) {
            Ok(checked) if size <= MAX_PLAIN_SIZE => checked,
            _ => {
                let limit = MAX_PLAIN_SIZE >> 30;
                return Err(Error::limit(format!("compressed data expands to {size} bytes; the limit is {limit} GiB")));
            }
        };
        if size > (stored.len() as u64).saturating_mul(codec.best_ratio()) {
            return Err(codec.damaged(format_args!("{} bytes cannot expand to {size}", stored.len())));
        }
        Ok(Self { codec, stored, size: checked })
    }

    pub(crate) fn plain_size(&self) -> usize {
        self.size
    }

    pub(crate) fn stored(&self) -> &'a [u8] {
        self.stored
    }

    pub(crate) fn decompress(&self) -> Result<Vec<u8>> {
        self.decompress_with(|_| ())
    }

    /// Decompresses the stream. `prepare` is given the empty buffer once its room is reserved.
    fn decompress_with(&self, prepare: fn(&mut Vec<u8>)) -> Result<Vec<u8>> {
        let mut plain = Vec::new();
        plain
            .try_reserve_exact(self.size)
            .map_err(|_| Error::limit(format!("not enough memory to decompress {} bytes", self.size)))?;
        prepare(&mut plain);
        let written = match self.codec {
            Codec::Zstd => DECODER.with_borrow_mut(|decoder| decoder.decompress_to_buffer(self.stored, &mut plain)),
            Codec::Zlib => {
                flate2::read::ZlibDecoder::new(self.stored).take(self.size as u64 + 1).read_to_end(&mut plain)
            }
            Codec::Lz4 => {
                plain.resize(self.size, 0);
                lz4_flex::block::decompress_into(self.stored, &mut plain).map_err(io::Error::other)
            }
        };
        match written.map_err(|cause| self.codec.damaged(cause))? {
            written if written == self.size => Ok(plain),
            written => Err(self.codec.damaged(format_args!("it holds {written} bytes, not {}", self.size))),
        }
    }

    /// Returns at most the first `length` plain bytes. With LZ4, zeros stand for the last sequence, which does not fit.
    pub(crate) fn head(&self, length: usize) -> Result<Vec<u8>> {
        let mut head = Vec::with_capacity(length.min(self.size));
        if self.codec == Codec::Lz4 {
            head.resize(length.min(self.size), 0);
            return match lz4_flex::block::decompress_into(self.stored, &mut head) {
                Ok(_) | Err(DecompressError::OutputTooSmall { .. }) => Ok(head),
                Err(cause) => Err(self.codec.damaged(cause)),
            };
        }
        self.reader()?.take(length as u64).read_to_end(&mut head).map_err(|cause| self.codec.damaged(cause))?;
        Ok(head)
    }

    /// The plain bytes as a stream, for a reader that needs only the first of them.
    pub(crate) fn reader(&self) -> Result<Box<dyn Read + 'a>> {
        Ok(match self.codec {
            Codec::Zstd => {
                let damaged = |cause| self.codec.damaged(cause);
                let mut decoder = zstd::Decoder::with_buffer(self.stored).map_err(damaged)?;
                // This accepts streams whose window is as large as 2^30 bytes.
                decoder.window_log_max(30).map_err(damaged)?;
                Box::new(decoder)
            }
            Codec::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(self.stored)),
            Codec::Lz4 => Box::new(io::Cursor::new(self.decompress()?)),
        })
    }
}

/// A stream that holds several images. It is decompressed once, when the first of them is read, and the result is kept.
#[derive(Debug)]
pub(crate) struct SharedStream<'a> {
    pub(crate) compressed: Compressed<'a>,
    plain: OnceLock<Result<Vec<u8>>>,
}

impl<'a> SharedStream<'a> {
    pub(crate) fn new(compressed: Compressed<'a>) -> Self {
        Self { compressed, plain: OnceLock::new() }
    }

    /// Decompresses the stream anew, and does not keep the result.
    pub(crate) fn decompress(&self) -> Result<Vec<u8>> {
        self.compressed.decompress_with(pages::prefer_huge_pages)
    }

    /// The plain bytes, which stay in memory for as long as this stream lives.
    pub(crate) fn plain(&self) -> Result<&[u8]> {
        self.plain.get_or_init(|| self.decompress()).as_deref().map_err(Error::clone)
    }

    /// Returns the share of `stored_size` that is in proportion to this range of the plain bytes. Reports use it as the
    /// compressed size of one image in the stream.
    pub(crate) fn share_of(&self, range: Range<usize>, stored_size: u64) -> u64 {
        let share = u128::from(stored_size) * range.len() as u128 / self.compressed.size.max(1) as u128;
        u64::try_from(share).unwrap_or(stored_size)
    }
}

/// The length of the zstd frame or zlib stream at the start of `bytes`.
pub(crate) fn stream_length(codec: Codec, bytes: &[u8]) -> Result<usize> {
    if codec == Codec::Zstd {
        return zstd::zstd_safe::find_frame_compressed_size(bytes)
            .map_err(|code| codec.damaged(zstd::zstd_safe::get_error_name(code)));
    }
    let mut decoder = flate2::bufread::ZlibDecoder::new(bytes);
    io::copy(&mut decoder.by_ref().take(MAX_PLAIN_SIZE), &mut io::sink()).map_err(|cause| codec.damaged(cause))?;
    Ok(bytes.len() - decoder.into_inner().len())
}

/// A codec and how hard it tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Compression {
    pub(crate) codec: Codec,
    /// The level, or `None` for the codec's default. LZ4 has no levels.
    pub(crate) level: Option<i32>,
}

impl Compression {
    /// Refuses a level that the codec does not have.
    pub(crate) fn checked(codec: Codec, level: Option<i32>) -> Result<Self> {
        let name = codec.name();
        let levels = match codec {
            Codec::Zstd => zstd::compression_level_range(),
            Codec::Zlib => 0..=9,
            Codec::Lz4 if level.is_some() => return Err(Error::usage("lz4 has no levels")),
            Codec::Lz4 => return Ok(Self { codec, level }),
        };
        match level.filter(|level| !levels.contains(level)) {
            Some(level) => Err(Error::usage(format!("{name} has no level {level}; its highest is {}", levels.end()))),
            None => Ok(Self { codec, level }),
        }
    }

    /// Compresses one image on the calling thread.
    pub(crate) fn apply(self, plain: &[u8]) -> Result<Vec<u8>> {
        match self.codec {
            Codec::Zstd => ENCODER.with_borrow_mut(|encoder| {
                encoder
                    .set_compression_level(self.level.unwrap_or(0))
                    .and_then(|()| encoder.compress(plain))
                    .map_err(failed)
            }),
            Codec::Zlib => self.zlib(&plain.into(), &[]).map_err(failed),
            Codec::Lz4 => Ok(lz4_flex::block::compress(plain)),
        }
    }

    /// Compresses several images as one stream, finding what they share, and with zstd on all cores. A block of the
    /// stream ends at each of the `breaks`, which are ascending offsets in the plain bytes.
    pub(crate) fn apply_across(self, plain: &Pieces<'_>, breaks: &[usize]) -> Result<Vec<u8>> {
        match self.codec {
            Codec::Zstd => self.zstd_as_one_stream(plain, breaks).map_err(failed),
            Codec::Zlib => self.zlib(plain, breaks).map_err(failed),
            Codec::Lz4 => self.apply(&plain.joined()),
        }
    }

    fn zstd_as_one_stream(self, plain: &Pieces<'_>, breaks: &[usize]) -> io::Result<Vec<u8>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), self.level.unwrap_or(0))?;
        encoder.set_pledged_src_size(Some(plain.len() as u64))?;
        encoder.long_distance_matching(true)?;
        use_all_cores(&mut encoder)?;
        // zstd's own choice of 2 MiB for each worker's job makes a bundle a fifth larger than one thread would.
        encoder.set_parameter(CParameter::JobSize(16 << 20))?;
        // The value 9 lets each worker refer to a whole window of the bytes before its job.
        encoder.set_parameter(CParameter::OverlapSizeLog(9))?;
        write_with_breaks(plain, breaks, &mut encoder)?;
        encoder.finish()
    }

    fn zlib(self, plain: &Pieces<'_>, breaks: &[usize]) -> io::Result<Vec<u8>> {
        let level = self.level.map(|level| flate2::Compression::new(level.clamp(0, 9).unsigned_abs()));
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), level.unwrap_or_default());
        write_with_breaks(plain, breaks, &mut encoder)?;
        encoder.finish()
    }
}

/// Gives the encoder a worker for each core. zstd writes the same bytes for every number of workers from one up.
pub(super) fn use_all_cores(encoder: &mut zstd::Encoder<'_, impl Write>) -> io::Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    encoder.multithread(u32::try_from(cores).unwrap_or(1))
}

/// Writes the plain bytes with a flush at each of the `breaks`, which ends a block there.
fn write_with_breaks(plain: &Pieces<'_>, breaks: &[usize], encoder: &mut dyn Write) -> io::Result<()> {
    let mut start = 0;
    for &end in breaks {
        plain.slice(start..end).write_to(encoder)?;
        encoder.flush()?;
        start = end;
    }
    plain.slice(start..plain.len()).write_to(encoder)
}

pub(super) fn failed(cause: io::Error) -> Error {
    Error::limit(format!("cannot compress: {cause}"))
}
