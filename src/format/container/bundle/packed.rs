//! Reads and writes the compressed form of clang's offload bundle, which holds HIP's device code. It is the magic
//! number `CCOB`, a version, a compression method, sizes, a hash, and then one compressed binary bundle.
//!
//! Version 1 stores the plain size, version 2 also the total size, and version 3 both in 64 bits. The hash is the
//! first 8 bytes of the plain bundle's MD5.
//!
//! Some of LLVM's readers take a compressed bundle to end at the next `CCOB`, so a bundle that is written here holds
//! those bytes only at its start.
//!
//! The "plain" bundle is the uncompressed one. It starts with a table of entries, each with an ID and the range of an
//! image, which is the code for one GPU. `Pieces` is output kept as a list of byte slices, to avoid copies.

use std::{
    io::{self, Read},
    ops::Range,
    sync::{Arc, OnceLock},
    thread,
};

use md5::{Digest, Md5};

use super::{BundleTable, COMPRESSED_MAGIC, COUNT_SIZE, ENTRY_FIELDS_SIZE, MAGIC, MAX_ID_LENGTH, plain_image};
use crate::{
    base::{Arena, Cursor, Error, ImageFormat, Pieces, Result},
    format::{
        compress::{self, Codec, Compressed, Compression, SharedStream},
        container::{MAX_IMAGES, StoredImage, stored::Data},
    },
};

/// The codecs, by method number.
const METHODS: [Codec; 2] = [Codec::Zlib, Codec::Zstd];

/// The magic number turns up by chance once in 4 GiB of a stream, so this many tries are enough for any bundle.
const MAX_ATTEMPTS: usize = 64;

/// How a bundle is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BundleCompression {
    pub(crate) version: u16,
    pub(crate) compression: Compression,
}

impl BundleCompression {
    /// Compresses a plain bundle, and tries again with other block boundaries for as long as the result holds a second
    /// `CCOB`.
    pub(crate) fn compress<'a>(self, plain: &Pieces<'_>) -> Result<Pieces<'a>> {
        let mut breaks = Vec::new();
        for attempt in 1..=MAX_ATTEMPTS {
            let packed = self.compress_with_breaks(plain, &breaks)?;
            if magics_in(&packed).len() == 1 {
                return Ok(packed);
            }
            // Bytes that do not compress are stored as they are, so a block must end inside each magic number among
            // them. A break near the start moves all later blocks, and with them a number that arose by chance.
            breaks = magics_in(plain).into_iter().map(|at| at + 1).collect();
            breaks.push(attempt.min(plain.len()));
            breaks.sort_unstable();
        }
        Err(Error::limit("the bundle cannot be compressed so that all of LLVM's tools read it").help("leave it plain"))
    }

    /// Writes the header and the stream, in which a block ends at each of the plain offsets in `breaks`.
    fn compress_with_breaks<'a>(self, plain: &Pieces<'_>, breaks: &[usize]) -> Result<Pieces<'a>> {
        let method = (0u16..).zip(METHODS).find(|&(_, codec)| codec == self.compression.codec);
        let (method, _) =
            method.ok_or_else(|| Error::usage("a bundle is compressed with zstd or zlib, not with lz4"))?;
        let (width, has_total) = size_fields_of(self.version)
            .ok_or_else(|| Error::usage(format!("a compressed bundle has version 1, 2 or 3, not {}", self.version)))?;
        let mut hash = [0; 8];
        let stream = thread::scope(|scope| {
            scope.spawn(|| hash = hash_of(plain.iter()));
            self.compression.apply_across(plain, breaks)
        })?;
        // The magic number, the version and the method take 8 bytes.
        let total = 8 + 2 * width + hash.len() + stream.len();
        let mut head = [COMPRESSED_MAGIC, &self.version.to_le_bytes(), &method.to_le_bytes()].concat();
        let sizes: &[usize] = if has_total { &[total, plain.len()] } else { &[plain.len()] };
        for &size in sizes {
            if width == 4 && u32::try_from(size).is_err() {
                return Err(Error::limit(format!(
                    "a compressed bundle of version {} holds less than 4 GiB",
                    self.version
                ))
                .help("use version 3"));
            }
            head.extend(&(size as u64).to_le_bytes()[..width]);
        }
        head.extend(hash);
        let mut out = Pieces::from(head);
        out.push(stream);
        Ok(out)
    }
}

/// Returns the offset of each `CCOB`, even of one that spans two pieces.
fn magics_in(bytes: &Pieces<'_>) -> Vec<usize> {
    let overlap = COMPRESSED_MAGIC.len() - 1;
    let mut offsets = Vec::new();
    let mut start = 0;
    // The seam holds the last bytes before a piece and the piece's first bytes.
    let mut seam = Vec::new();
    for piece in bytes.iter() {
        let seam_start = start - seam.len();
        seam.extend(piece.iter().take(overlap));
        offsets.extend(memchr::memmem::find(&seam, COMPRESSED_MAGIC).map(|at| seam_start + at));
        offsets.extend(memchr::memmem::find_iter(piece, COMPRESSED_MAGIC).map(|at| start + at));
        let before_next = if piece.len() < overlap { &seam[..] } else { piece };
        seam = before_next[before_next.len().saturating_sub(overlap)..].to_vec();
        start += piece.len();
    }
    offsets
}

/// Returns the width of a version's size fields, and whether the total size is among them. Returns `None` for an
/// unknown version.
fn size_fields_of(version: u16) -> Option<(usize, bool)> {
    match version {
        1 => Some((4, false)),
        2 => Some((4, true)),
        3 => Some((8, true)),
        _ => None,
    }
}

fn hash_of<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> [u8; 8] {
    let digest = pieces.into_iter().fold(Md5::new(), Md5::chain_update).finalize();
    std::array::from_fn(|index| digest[index])
}

/// A compressed bundle whose header has been read. Its stream is decompressed only on demand.
#[derive(Debug)]
pub(crate) struct CompressedBundle<'a> {
    version: u16,
    hash: [u8; 8],
    pub(crate) stream: SharedStream<'a>,
    /// The number of bytes that the bundle takes in its file, with its header.
    pub(super) length: usize,
    /// The remembered result of [`Self::check_hash`].
    hash_matches: OnceLock<bool>,
}

impl<'a> CompressedBundle<'a> {
    pub(super) fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes, "compressed bundle");
        cursor.take(COMPRESSED_MAGIC.len() as u64)?;
        let version = cursor.u16()?;
        let method = cursor.u16()?;
        let unknown = |what: &str, number| Error::unsupported(format!("compressed bundle of unknown {what} {number}"));
        // `at` gives an error its offset: the version lies at 4, the method at 6, and the sizes from 8 on.
        let (width, has_total) = size_fields_of(version).ok_or_else(|| unknown("version", version).at(4))?;
        let codec = *METHODS.get(usize::from(method)).ok_or_else(|| unknown("method", method).at(6))?;
        let mut size = || if width == 4 { cursor.u32().map(u64::from) } else { cursor.u64() };
        let total = has_total.then(&mut size).transpose()?;
        let plain_size = size()?;
        let hash = cursor.array()?;
        let header_size = cursor.position();
        let stream_size = match total {
            Some(total) => total.saturating_sub(header_size as u64),
            None => compress::stream_length(codec, cursor.rest()).map_err(|error| error.at(header_size))? as u64,
        };
        let stream = Compressed::new(codec, cursor.take(stream_size)?, plain_size).map_err(|error| error.at(8))?;
        Ok(Self {
            version,
            hash,
            stream: SharedStream::new(stream),
            length: cursor.position(),
            hash_matches: OnceLock::new(),
        })
    }

    pub(crate) fn codec(&self) -> Codec {
        self.stream.compressed.codec
    }

    /// Returns the settings with which a new bundle is compressed as this one is.
    pub(crate) fn packing(&self) -> BundleCompression {
        BundleCompression { version: self.version, compression: Compression { codec: self.codec(), level: None } }
    }

    /// Checks the plain bundle against the header's hash. No runtime does, and hashing takes longer than decompressing,
    /// so only `verify` calls this.
    pub(crate) fn check_hash(&self, plain: &[u8]) -> Result<()> {
        if *self.hash_matches.get_or_init(|| hash_of([plain]) == self.hash) {
            return Ok(());
        }
        Err(Error::damaged("damaged compressed bundle: its content does not match its hash"))
    }

    /// Lists the images, and decompresses little more than the header to do so. Past the first megabyte, an image is
    /// taken to have the format of an earlier one for the same triple.
    pub(super) fn images(self: &Arc<Self>, arena: &'a Arena) -> Result<Vec<StoredImage<'a>>> {
        const ALWAYS_PROBED_BYTES: usize = 1 << 20;
        let (table, mut stream) = self.table_and_rest(arena)?;
        let mut entries = table.entries;
        entries.sort_by_key(|(_, range)| range.start);
        let mut images: Vec<StoredImage<'a>> = Vec::new();
        for (id, range) in entries {
            let Some(mut image) = plain_image(id, &[], 0) else { continue };
            let earlier = images.last().filter(|earlier| earlier.target.same_triple(&image.target));
            image.format = match earlier {
                Some(earlier) if range.start > ALWAYS_PROBED_BYTES || range.start < stream.position => earlier.format,
                _ => ImageFormat::of(&stream.read_at(range.start, range.len().min(16 << 10))?),
            };
            image.size = range.len() as u64;
            image.stored_size = self.stream.share_of(range.clone(), self.length as u64);
            image.data = Data::Part(Arc::clone(self), range);
            images.push(image);
        }
        Ok(images)
    }

    /// Returns each entry's ID and its range in the plain bundle. Only the table of entries is decompressed.
    pub(super) fn entries(&self, arena: &'a Arena) -> Result<Vec<(&'a str, Range<usize>)>> {
        let (table, _) = self.table_and_rest(arena)?;
        Ok(table.entries)
    }

    /// Decompresses the header, and gives the stream that goes on after it.
    fn table_and_rest(&self, arena: &'a Arena) -> Result<(BundleTable<'a>, PlainBundleReader<'a>)> {
        let mut stream =
            PlainBundleReader { reader: self.stream.compressed.reader()?, position: 0, codec: self.codec() };
        let table = BundleTable::read(arena.keep(stream.header()?), self.stream.compressed.plain_size())?;
        Ok((table, stream))
    }
}

/// Reads forward through a compressed bundle.
struct PlainBundleReader<'a> {
    reader: Box<dyn Read + 'a>,
    position: usize,
    codec: Codec,
}

impl PlainBundleReader<'_> {
    /// Skips ahead to `offset` and reads `size` plain bytes, or fewer at the end of the stream.
    fn read_at(&mut self, offset: usize, size: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let gap = offset.saturating_sub(self.position);
        io::copy(&mut self.reader.by_ref().take(gap as u64), &mut io::sink())
            .and_then(|_| self.reader.by_ref().take(size as u64).read_to_end(&mut bytes))
            .map_err(|cause| self.codec.damaged(cause))?;
        self.position += gap + size;
        Ok(bytes)
    }

    /// Reads the bytes of the table of entries. It stops early at a fault, which [`BundleTable::read`] then describes.
    fn header(&mut self) -> Result<Vec<u8>> {
        let last_field = |head: &[u8]| head.last_chunk().map_or(0, |field| u64::from_le_bytes(*field));
        let mut head = self.read_at(0, MAGIC.len() + COUNT_SIZE)?;
        for _ in 0..last_field(&head).min(MAX_IMAGES) {
            head.extend(self.read_at(self.position, ENTRY_FIELDS_SIZE)?);
            match usize::try_from(last_field(&head)) {
                Ok(length) if length as u64 <= MAX_ID_LENGTH => head.extend(self.read_at(self.position, length)?),
                _ => break,
            }
        }
        Ok(head)
    }
}
