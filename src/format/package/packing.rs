//! Compresses and decompresses a whole tar file as a stream, with gzip or zstd.
//!
//! The tar file is a layer of an OCI image, the archive around such an image, or a member of a conda package. "Packed"
//! means compressed, and "plain" uncompressed.

use std::io::{self, Read, Write};

use flate2::{Compression, Crc, bufread::MultiGzDecoder};
use rayon::prelude::*;

use super::deflate;
use crate::format::compress::{self, ZSTD_MAGIC};

/// The header of a gzip file: the magic number and the method, then no flags, no time, and an unknown system. See RFC
/// 1952.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const GZIP_MAGIC_LENGTH: usize = 3;
/// The block that ends a deflate stream.
const EMPTY_FINAL_BLOCK: [u8; 2] = [3, 0];
/// Each piece of a gzip stream is compressed by itself. Its size is fixed, so that the result does not depend on the cores.
const GZIP_PIECE_SIZE: usize = 1 << 20;
/// The encoder gathers this many pieces for each thread before it compresses them.
const PIECES_PER_THREAD: usize = 4;
/// Docker and skopeo use zstd's default level.
pub(super) const USUAL_ZSTD_LEVEL: i32 = 3;

/// How a tar file is compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Plain,
    Gzip,
    Zstd,
}

impl Packing {
    pub(super) fn of(bytes: &[u8]) -> Self {
        if bytes.starts_with(&GZIP_HEADER[..GZIP_MAGIC_LENGTH]) {
            Self::Gzip
        } else if bytes.starts_with(&ZSTD_MAGIC) {
            Self::Zstd
        } else {
            Self::Plain
        }
    }

    pub(super) fn reader(self, packed: &[u8]) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Plain => Box::new(packed),
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
        })
    }

    /// Compresses what `content` writes, on all cores.
    pub(super) fn write<T>(
        self,
        zstd_level: i32,
        out: &mut dyn Write,
        content: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> io::Result<T> {
        match self {
            Self::Plain => content(out),
            Self::Gzip => {
                let mut encoder = GzipEncoder::new(out)?;
                let result = content(&mut encoder)?;
                encoder.finish()?;
                Ok(result)
            }
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(out, zstd_level)?;
                compress::use_all_cores(&mut encoder)?;
                let result = content(&mut encoder)?;
                encoder.finish()?;
                Ok(result)
            }
        }
    }
}

/// Writes one gzip member, whose deflate stream is made of pieces that each end at a byte.
struct GzipEncoder<'o> {
    out: &'o mut dyn Write,
    /// The plain bytes that have not been compressed yet.
    waiting: Vec<u8>,
    checksum: Crc,
}

impl<'o> GzipEncoder<'o> {
    fn new(out: &'o mut dyn Write) -> io::Result<Self> {
        out.write_all(&GZIP_HEADER)?;
        Ok(Self { out, waiting: Vec::new(), checksum: Crc::new() })
    }

    fn compress_waiting(&mut self) -> io::Result<()> {
        let deflate = |piece| deflate::blocks(&[], piece, Compression::default());
        let pieces: Vec<Vec<u8>> = self.waiting.par_chunks(GZIP_PIECE_SIZE).map(deflate).collect::<io::Result<_>>()?;
        self.checksum.update(&self.waiting);
        self.waiting.clear();
        pieces.iter().try_for_each(|piece| self.out.write_all(piece))
    }

    fn finish(mut self) -> io::Result<()> {
        self.compress_waiting()?;
        self.out.write_all(&EMPTY_FINAL_BLOCK)?;
        self.out.write_all(&self.checksum.sum().to_le_bytes())?;
        self.out.write_all(&self.checksum.amount().to_le_bytes())
    }
}

impl Write for GzipEncoder<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let batch = GZIP_PIECE_SIZE * PIECES_PER_THREAD * rayon::current_num_threads();
        let accepted = bytes.len().min(batch - self.waiting.len());
        self.waiting.extend(&bytes[..accepted]);
        if self.waiting.len() == batch {
            self.compress_waiting()?;
        }
        Ok(accepted)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gzip_gives_back_several_pieces_that_hardly_compress() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut plain = vec![0; 9 * GZIP_PIECE_SIZE + 77];
        plain.chunks_exact_mut(100_000).for_each(|run| random.fill(&mut run[..90_000]));
        let mut packed = Vec::new();
        Packing::Gzip.write(0, &mut packed, |out| out.write_all(&plain)).unwrap();
        let mut read = Vec::new();
        flate2::bufread::GzDecoder::new(&packed[..]).read_to_end(&mut read).unwrap();
        assert!(read == plain);
    }
}
