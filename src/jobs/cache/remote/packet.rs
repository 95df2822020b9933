//! The packet: a cache entry as the remote cache's server holds it, compressed and with a header.
//!
//! | Bytes | Content |
//! |---|---|
//! | 32 | BLAKE3 of the next field, keyed with the entry's name |
//! | 8 | the size of the entry, little-endian |
//! | | one zstd frame of the entry, as the local cache holds it |
//!
//! The header has a checksum of its own, so that a wrong answer is known by its first bytes.
//!
//! An *entry* is the stored result of a job, such as the link for one GPU, and its *name* is the hash that it is stored
//! under. The *remote cache* is an HTTP server, and a packet is the body of a PUT to it or of its answer to a GET.

use std::{
    fmt,
    io::{self, Read},
};

use blake3::Hash;
use bytesize::ByteSize;

use crate::jobs::cache::JobOutput;

/// The largest entry that is uploaded or accepted.
const MAX_ENTRY_SIZE: u64 = 1 << 30;
/// A download can be cancelled each time that this much of the entry has arrived.
const CHUNK_SIZE: u64 = 128 << 10;

/// Why a packet was not made or not accepted.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum PacketError {
    WrongEntry,
    Damaged,
    TooLarge,
    Cancelled,
}

impl From<io::Error> for PacketError {
    fn from(_: io::Error) -> Self {
        Self::Damaged
    }
}

impl fmt::Display for PacketError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongEntry => f.write_str("it is not the entry that was asked for"),
            Self::Damaged => f.write_str("it is damaged or cut off"),
            Self::TooLarge => write!(f, "it is over {}, the limit for an entry", ByteSize(MAX_ENTRY_SIZE)),
            Self::Cancelled => f.write_str("it is no longer needed"),
        }
    }
}

/// Makes the packet for the entry called `name`.
pub(super) fn write(name: &Hash, entry: &JobOutput<'_>) -> Result<Vec<u8>, PacketError> {
    let size = entry.file_size();
    if size > MAX_ENTRY_SIZE {
        return Err(PacketError::TooLarge);
    }
    let mut encoder = zstd::Encoder::new(header(name, size), zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.set_pledged_src_size(Some(size))?;
    entry.write(name, &mut encoder)?;
    Ok(encoder.finish()?)
}

fn header(name: &Hash, size: u64) -> Vec<u8> {
    let size = size.to_le_bytes();
    [blake3::keyed_hash(name.as_bytes(), &size).as_slice(), &size].concat()
}

/// Reads a packet and returns the entry in it, if that is whole and is called `name`. The reading stops early once
/// `is_wanted` returns false.
pub(super) fn read(name: &Hash, mut body: impl Read, is_wanted: impl Fn() -> bool) -> Result<Vec<u8>, PacketError> {
    let mut checksum = [0; blake3::OUT_LEN];
    let mut size = [0; 8];
    body.read_exact(&mut checksum)?;
    body.read_exact(&mut size)?;
    let size = u64::from_le_bytes(size);
    if !header(name, size).starts_with(&checksum) {
        return Err(PacketError::WrongEntry);
    } else if size > MAX_ENTRY_SIZE {
        return Err(PacketError::TooLarge);
    }

    // Compression never makes data much larger, so a longer body is no frame of this entry.
    let mut decoder = zstd::Decoder::new(body.take(2 * size + 1024))?.take(size + 1);
    let mut entry = Vec::new();
    while decoder.by_ref().take(CHUNK_SIZE).read_to_end(&mut entry)? > 0 {
        if !is_wanted() {
            return Err(PacketError::Cancelled);
        }
    }
    let is_whole = entry.len() as u64 == size && JobOutput::parse(name, &entry).is_some();
    if is_whole { Ok(entry) } else { Err(PacketError::Damaged) }
}

/// Reads the input as a whole answer, and as the frame behind a right header, which a fuzzer could not guess.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_for_fuzzer(input: &[u8]) {
    let name = blake3::hash(b"job");
    for body in [input.to_vec(), [&header(&name, 1 << 16), input].concat()] {
        std::hint::black_box(read(&name, body.as_slice(), || true).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_entry_under_its_own_name_is_read() {
        let name = blake3::hash(b"job");
        let entry = JobOutput { outputs: vec![b"image"], log: b"warning".to_vec() };
        let packet = write(&name, &entry).unwrap();
        let received = |name: &Hash, body: &[u8]| read(name, body, || true);
        let file = received(&name, &packet).unwrap();
        assert_eq!(JobOutput::parse(&name, &file), Some(entry));

        assert_eq!(received(&blake3::hash(b"other job"), &packet), Err(PacketError::WrongEntry));
        assert_eq!(read(&name, packet.as_slice(), || false), Err(PacketError::Cancelled));
        for position in 0..packet.len() {
            let mut flipped = packet.clone();
            flipped[position] ^= 1;
            assert!(received(&name, &flipped).ok().is_none_or(|read| read == file));
            assert_eq!(received(&name, &packet[..position]), Err(PacketError::Damaged));
        }
    }

    #[test]
    fn no_more_is_read_than_the_header_and_the_limit_allow() {
        let name = blake3::hash(b"job");
        let endless = |size| read(&name, header(&name, size).chain(io::repeat(0)), || true);
        assert_eq!(endless(MAX_ENTRY_SIZE + 1), Err(PacketError::TooLarge));
        assert_eq!(endless(100), Err(PacketError::Damaged));
        let bomb = [header(&name, 100), zstd::encode_all(io::repeat(0).take(1 << 24), 1).unwrap()].concat();
        assert_eq!(read(&name, bomb.as_slice(), || true), Err(PacketError::Damaged));
    }
}
