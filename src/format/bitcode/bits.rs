//! A cursor over LLVM's bitstream, which counts in bits and checks every read against the end of the data.
//!
//! The stream is read from the lowest bit of each byte. A number either has a fixed width, or is a VBR (variable bit
//! rate) number: a run of chunks, in each of which the top bit says whether another chunk follows.
//!
//! [`super::stream`] builds the blocks and records of LLVM bitcode on this cursor.

use crate::base::{Error, Result};

/// A position in a bitstream, with the bytes that may be read.
#[derive(Clone, Copy, Default)]
pub(super) struct Bits<'a> {
    /// The file up to the end of what may be read. It starts where the file does, so that errors carry file offsets.
    data: &'a [u8],
    /// The byte of `data` at which the bitstream starts. Alignment to 32 bits is counted from this byte.
    origin: usize,
    /// The next bit to read, counted from the start of `data`.
    pub(super) position: usize,
}

impl<'a> Bits<'a> {
    pub(super) fn new(data: &'a [u8], origin: usize) -> Self {
        Self { data, origin, position: origin * 8 }
    }

    /// The offset in the file of the byte that holds the next bit.
    pub(super) fn offset(&self) -> usize {
        self.position / 8
    }

    /// The remaining bytes, starting with the one that holds the next bit.
    pub(super) fn rest(&self) -> &'a [u8] {
        self.data.get(self.offset()..).unwrap_or_default()
    }

    pub(super) fn bits_left(&self) -> u64 {
        (self.data.len() * 8).saturating_sub(self.position) as u64
    }

    /// Reads a field of at most 32 bits.
    #[inline]
    pub(super) fn fixed(&mut self, width: u32) -> Result<u64> {
        let rest = self.rest();
        let word = match rest.first_chunk() {
            Some(word) => u64::from_le_bytes(*word),
            None if u64::from(width) <= self.bits_left() => {
                rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
            }
            None => return Err(self.damaged("cut short")),
        };
        let value = (word >> (self.position % 8)) & ((1 << width) - 1);
        self.position += width as usize;
        Ok(value)
    }

    /// Reads a VBR number whose chunks have `width` bits.
    #[inline]
    pub(super) fn vbr(&mut self, width: u32) -> Result<u64> {
        let continuation_bit = 1 << (width - 1);
        let mut value = 0;
        let mut shift = 0;
        while shift < u64::BITS {
            let chunk = self.fixed(width)?;
            value |= (chunk & (continuation_bit - 1)) << shift;
            if chunk & continuation_bit == 0 {
                return Ok(value);
            }
            shift += width - 1;
        }
        Err(self.damaged("a number has more than 64 bits"))
    }

    /// Steps over `count` VBR numbers with chunks of 6 bits, which is how LLVM stores a table of numbers.
    pub(super) fn skip_vbr6(&mut self, mut count: u64) -> Result<()> {
        /// The number of 6-bit chunks that one read of at most 32 bits takes.
        const CHUNKS: u32 = 5;
        /// The continuation bit of each of those chunks.
        const TOP_BITS: u64 = 0b100000_100000_100000_100000_100000;
        // A chunk whose top bit is clear ends a number, so one read passes at most `CHUNKS` numbers.
        while count >= CHUNKS.into() {
            count -= u64::from((!self.fixed(6 * CHUNKS)? & TOP_BITS).count_ones());
        }
        (0..count).try_for_each(|_| self.vbr(6).map(drop))
    }

    /// Moves on to a multiple of 32 bits.
    pub(super) fn align(&mut self) {
        let origin = self.origin * 8;
        self.position = origin + (self.position - origin).next_multiple_of(32);
    }

    /// Steps over `size` bytes, and gives a cursor that is confined to them.
    pub(super) fn split_off(&mut self, size: u64) -> Result<Self> {
        let start = self.position;
        self.packed(size)?;
        Ok(Self { data: &self.data[..self.offset().min(self.data.len())], position: start, ..*self })
    }

    /// Steps over `count` bytes, which need not start at a byte boundary.
    pub(super) fn packed(&mut self, count: u64) -> Result<PackedBytes<'a>> {
        let left = self.bits_left() / 8;
        let Some(len) = usize::try_from(count).ok().filter(|&len| len as u64 <= left) else {
            return Err(self.damaged(&format!("cut short: {count} bytes needed, {left} left")));
        };
        let packed = PackedBytes { bytes: self.rest(), shift: self.position % 8, len };
        self.position += len * 8;
        Ok(packed)
    }

    /// The error for damage at the cursor's position.
    #[cold]
    pub(super) fn damaged(&self, problem: &str) -> Error {
        Error::damaged(format!("damaged bitcode: {problem}")).at(self.offset())
    }
}

/// Bytes that lie in the stream at any bit position.
#[derive(Clone, Copy)]
pub(super) struct PackedBytes<'a> {
    bytes: &'a [u8],
    /// How many bits of the first byte come before the content.
    shift: usize,
    len: usize,
}

impl PackedBytes<'_> {
    pub(super) fn to_vec(self) -> Vec<u8> {
        let low = &self.bytes[..self.len];
        let shift = self.shift;
        if shift == 0 {
            return low.to_vec();
        }
        low.iter().zip(&self.bytes[1..]).map(|(low, high)| low >> shift | high << (8 - shift)).collect()
    }
}
