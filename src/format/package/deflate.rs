//! Deflates in pieces, so that all cores can work on one stream, and so that what several streams share is deflated
//! once.
//!
//! A deflate stream is a row of blocks, each of which may refer to the 32 KiB of plain bytes before it. A flush ends the
//! blocks at a byte, so pieces that were deflated apart can be joined. See RFC 1951.
//!
//! The streams are the members of zip files such as wheels. Pruning, which removes the device code (images) for
//! unwanted GPUs, can make several copies of a wheel whose libraries have much in common. "Plain" bytes are the
//! uncompressed ones. `Arena::spill` stores bytes in a temporary file, and returns them as a slice.

use std::{
    io::{self, Write},
    ops::Range,
};

use flate2::{Compress, Compression, Crc, FlushCompress};
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use rayon::prelude::*;

use crate::{
    base::{Arena, Result},
    format::compress::{self, Codec},
};

/// A flush ends in an empty stored block, whose length and its complement are these bytes.
const END_OF_FLUSH: [u8; 4] = [0, 0, 0xff, 0xff];
/// A piece may refer to this many bytes before it. With deflate's full 32 KiB, fewer pieces would be alike.
const WINDOW: usize = 16 << 10;
/// The level of compression. On device code the default of 6 takes a fifth longer, and saves only half a percent.
const LEVEL: Compression = Compression::new(5);
const SHORTEST_PIECE: usize = 16 << 10;
const LONGEST_PIECE: usize = 256 << 10;
/// The deflated bytes of this many pieces are in memory at one time.
const PIECES_PER_BATCH: usize = 512;

/// Deflates a `piece` that follows the plain bytes of `window`. The blocks end at a byte, and none of them is final.
///
/// A piece whose flush is unfinished would spoil the whole stream, so the compressor gets room for all of it at once.
pub(super) fn blocks(window: &[u8], piece: &[u8], level: Compression) -> io::Result<Vec<u8>> {
    const ROOM_FOR_HEADERS: usize = 1 << 10;
    let mut deflated = Vec::with_capacity(2 * piece.len() + ROOM_FOR_HEADERS);
    let mut compressor = Compress::new(level, false);
    if !window.is_empty() {
        compressor.set_dictionary(window)?;
    }
    let consumed_before = compressor.total_in();
    compressor.compress_vec(piece, &mut deflated, FlushCompress::Sync)?;
    if compressor.total_in() - consumed_before != piece.len() as u64 || !deflated.ends_with(&END_OF_FLUSH) {
        return Err(io::Error::other("the compressor has not finished a piece"));
    }
    Ok(deflated)
}

/// The deflate stream of one file, without its final block.
pub(super) struct Deflated<'a> {
    pub(super) pieces: Vec<&'a [u8]>,
    /// The CRC-32 of the plain bytes.
    pub(super) crc: u32,
}

/// Deflates each of the `contents`. The result for one depends neither on the others nor on the number of cores.
pub(super) fn deflate_all<'a>(contents: &[&[u8]], arena: &'a Arena) -> Result<Vec<Deflated<'a>>> {
    let pieces_and_crcs: Vec<(Vec<Piece<'_>>, u32)> =
        contents.par_iter().with_max_len(1).map(|content| (pieces_of(content), crc_of(content))).collect();
    // Equal pieces get the same number, and each number is deflated once.
    let mut distinct: IndexSet<Piece<'_>, RandomState> = IndexSet::default();
    let mut numbered: Vec<(Vec<usize>, u32)> = Vec::new();
    for (pieces, crc) in pieces_and_crcs {
        numbered.push((pieces.into_iter().map(|piece| distinct.insert_full(piece).0).collect(), crc));
    }
    let deflated = deflate_pieces(&Vec::from_iter(distinct), arena)?;
    let joined = |(numbers, crc): (Vec<usize>, u32)| Deflated {
        pieces: numbers.iter().map(|&number| deflated[number]).collect(),
        crc,
    };
    Ok(numbered.into_iter().map(joined).collect())
}

/// Returns the blocks of each piece, which are kept in a temporary file.
fn deflate_pieces<'a>(pieces: &[Piece<'_>], arena: &'a Arena) -> Result<Vec<&'a [u8]>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    let all = arena.spill(|mut file| {
        for batch in pieces.chunks(PIECES_PER_BATCH) {
            let deflated: Vec<_> = batch.par_iter().with_max_len(1).map(Piece::deflate).collect();
            for blocks in deflated {
                let blocks = blocks.map_err(compress::failed)?;
                file.write_all(&blocks).map_err(Arena::spill_failed)?;
                let start = ranges.last().map_or(0, |last| last.end);
                ranges.push(start..start + blocks.len());
            }
        }
        Ok(())
    })?;
    Ok(ranges.into_iter().map(|range| &all[range]).collect())
}

fn crc_of(content: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(content);
    crc.sum()
}

/// A part of a file, with the bytes before it that its blocks may refer to. Equal pieces deflate alike.
#[derive(PartialEq, Eq, Hash)]
struct Piece<'c> {
    window: &'c [u8],
    bytes: &'c [u8],
}

impl Piece<'_> {
    fn deflate(&self) -> io::Result<Vec<u8>> {
        if is_incompressible(self.bytes) {
            return blocks(&[], self.bytes, Compression::none());
        }
        blocks(self.window, self.bytes, LEVEL)
    }
}

/// Whether compression gains less than a percent on these bytes.
///
/// Deflate is at its slowest on images that are compressed already, and zstd finds that out many times sooner. For most
/// other bytes a short sample is enough to show a gain.
fn is_incompressible(bytes: &[u8]) -> bool {
    const SAMPLE: usize = 2 << 10;
    const PROBE: compress::Compression = compress::Compression { codec: Codec::Zstd, level: Some(1) };
    let gains_nothing = |plain: &[u8]| PROBE.apply(plain).is_ok_and(|packed| packed.len() * 100 > plain.len() * 99);
    // zstd's header would hide the gain on a short text.
    bytes.len() > SAMPLE && gains_nothing(&bytes[..SAMPLE]) && gains_nothing(bytes)
}

fn pieces_of(content: &[u8]) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut start = 0;
    while start < content.len() {
        let end = start + length_of_first_piece(&content[start..]);
        pieces.push(Piece { window: &content[start.saturating_sub(WINDOW)..start], bytes: &content[start..end] });
        start = end;
    }
    pieces
}

/// Returns the length of the piece that `rest` starts with. This is content-defined chunking: a piece ends before 8
/// bytes whose hash has a certain value, so a run of bytes is divided alike wherever pruning has moved it to. Device
/// code only ever moves by multiples of 8 bytes.
fn length_of_first_piece(rest: &[u8]) -> usize {
    const HASHED_BYTES: usize = 8;
    /// With a hash of this many bits, one position in 2,048 ends a piece.
    const HASH_BITS: u32 = 11;
    const FIBONACCI_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = |word: &[u8; HASHED_BYTES]| {
        u64::from_le_bytes(*word).wrapping_mul(FIBONACCI_MULTIPLIER) >> (u64::BITS - HASH_BITS)
    };
    let longest = rest.len().min(LONGEST_PIECE);
    let (words, _) = rest[longest.min(SHORTEST_PIECE)..longest].as_chunks::<HASHED_BYTES>();
    // Zeros hash to 0, and a run of them is best left in one piece.
    words.iter().position(|word| hash(word) == 1).map_or(longest, |index| SHORTEST_PIECE + index * HASHED_BYTES)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn random_bytes(seed: u64, length: usize, mask: u8) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..length).map(|_| random.u8(..) & mask).collect()
    }

    #[test]
    fn a_run_that_has_moved_is_deflated_once() {
        let shared = random_bytes(1, 600_000, 0x0f);
        let moved = [&random_bytes(2, 50_008, 0xff)[..], &shared].concat();
        let arena = Arena::default();
        let streams = deflate_all(&[&shared, &moved], &arena).unwrap();
        let is_reused = |piece: &&&[u8]| streams[0].pieces.iter().any(|other| std::ptr::eq(*other, **piece));
        assert!(2 * streams[1].pieces.iter().filter(is_reused).count() > streams[1].pieces.len());
        assert!(streams[1].pieces == deflate_all(&[&moved], &arena).unwrap()[0].pieces);
    }

    #[test]
    fn streams_give_back_their_content_and_are_no_larger_than_they_need_be() {
        const EMPTY_FINAL_BLOCK: [u8; 2] = [3, 0];
        let noise = random_bytes(3, 200_000, 0xff);
        let repeated_noise = noise[..10_000].repeat(20);
        let zeros = vec![0; 4 * LONGEST_PIECE + 5];
        let contents = [&[][..], &noise, &repeated_noise, &zeros];
        let arena = Arena::default();
        let streams = deflate_all(&contents, &arena).unwrap();
        for ((content, stream), max_size) in contents.iter().zip(streams).zip([2, 200_200, 15_000, 2_000]) {
            let packed = [&stream.pieces.concat()[..], &EMPTY_FINAL_BLOCK].concat();
            let mut read = Vec::new();
            flate2::bufread::DeflateDecoder::new(&packed[..]).read_to_end(&mut read).unwrap();
            assert!(read == *content);
            assert!(packed.len() <= max_size, "{} bytes", packed.len());
        }
    }
}
