//! A cache entry as the server holds it. Numbers are little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 32 | BLAKE3 of the next two fields, keyed with the entry's name |
//! | 8 | the size of the entry |
//! | 8 | the microseconds that its job took |
//! | | one zstd frame of the entry, as the local cache holds it |
//!
//! The header has a checksum of its own, so that a wrong answer is known by its first bytes.

use std::{
    io::{self, Read},
    time::Duration,
};

use blake3::Hash;

use crate::jobs::cache::JobOutput;

/// The largest entry that is uploaded or accepted.
const MAX_ENTRY_SIZE: u64 = 1 << 30;
/// Progress is reported each time that this much of the entry has arrived.
const PROGRESS_STEP: u64 = 128 << 10;

pub(super) fn write(name: &Hash, entry: &JobOutput<'_>, duration: Duration) -> io::Result<Vec<u8>> {
    let size = entry.file_size();
    check_size(size)?;
    let microseconds = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
    let mut encoder = zstd::Encoder::new(header(name, size, microseconds), zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.set_pledged_src_size(Some(size))?;
    entry.write(name, &mut encoder)?;
    encoder.finish()
}

fn header(name: &Hash, size: u64, microseconds: u64) -> Vec<u8> {
    let fields = [size.to_le_bytes(), microseconds.to_le_bytes()].concat();
    [blake3::keyed_hash(name.as_bytes(), &fields).as_slice(), &fields].concat()
}

/// Gives the entry if it is whole and has this name.
///
/// While it arrives, `progress` is told what share of the job's time the latest bytes stand for. It gives `false` to stop.
pub(super) fn read(name: &Hash, mut body: impl Read, progress: impl Fn(Duration) -> bool) -> io::Result<Vec<u8>> {
    let (mut checksum, mut size, mut microseconds) = ([0; blake3::OUT_LEN], [0; 8], [0; 8]);
    for field in [&mut checksum[..], &mut size, &mut microseconds] {
        body.read_exact(field).map_err(|_| damaged())?;
    }
    let size = u64::from_le_bytes(size);
    let microseconds = u64::from_le_bytes(microseconds);
    if !header(name, size, microseconds).starts_with(&checksum) {
        return Err(damaged());
    }
    check_size(size)?;

    // zstd makes nothing notably larger, so a longer body is no frame of this entry.
    let mut decoder = zstd::Decoder::new(body.take(2 * size + 1024))?.take(size + 1);
    let mut entry = Vec::new();
    loop {
        let arrived = decoder.by_ref().take(PROGRESS_STEP).read_to_end(&mut entry).map_err(|_| damaged())?;
        if arrived == 0 {
            break;
        }
        let share = arrived as f64 / (size + 1) as f64;
        if !progress(Duration::from_micros(microseconds).mul_f64(share)) {
            return Err(io::Error::other("an entry too late"));
        }
    }
    let is_whole = entry.len() as u64 == size && JobOutput::parse(name, &entry).is_some();
    if is_whole { Ok(entry) } else { Err(damaged()) }
}

fn check_size(size: u64) -> io::Result<()> {
    if size > MAX_ENTRY_SIZE {
        return Err(io::Error::other(format!("an entry of over {}, the limit", bytesize::ByteSize(MAX_ENTRY_SIZE))));
    }
    Ok(())
}

fn damaged() -> io::Error {
    io::Error::other("something other than the entry that was asked for")
}

/// Reads the input as a whole answer, and as the frame behind a right header, which a fuzzer could not guess.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_for_fuzzer(input: &[u8]) {
    let name = blake3::hash(b"job");
    for body in [input.to_vec(), [&header(&name, 1 << 16, u64::MAX), input].concat()] {
        std::hint::black_box(read(&name, body.as_slice(), |_| true).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_the_whole_entry_under_its_own_name_is_read() {
        let name = blake3::hash(b"job");
        let entry = JobOutput { outputs: vec![b"image"], log: b"warning".to_vec() };
        let packet = write(&name, &entry, Duration::from_secs(100)).unwrap();
        let saved = Cell::new(Duration::ZERO);
        let count = |time| {
            saved.set(saved.get() + time);
            true
        };
        let file = read(&name, packet.as_slice(), count).unwrap();
        assert_eq!(JobOutput::parse(&name, &file), Some(entry));
        assert!((95..100).contains(&saved.get().as_secs()));

        let accepted = |name: &Hash, body: &[u8]| read(name, body, |_| true).ok();
        assert_eq!(accepted(&blake3::hash(b"other job"), &packet), None);
        for position in 0..packet.len() {
            let mut flipped = packet.clone();
            flipped[position] ^= 1;
            assert!(accepted(&name, &flipped).is_none_or(|read| read == file));
            assert_eq!(accepted(&name, &packet[..position]), None);
        }
    }

    #[test]
    fn no_more_is_read_than_the_header_and_the_limit_allow() {
        let name = blake3::hash(b"job");
        let endless =
            |size| read(&name, header(&name, size, 0).chain(io::repeat(0)), |_| true).unwrap_err().to_string();
        assert!(endless(MAX_ENTRY_SIZE + 1).contains("over 1.0 GiB"));
        assert!(endless(100).contains("something other"));
        let bomb = [header(&name, 100, 0), zstd::encode_all(io::repeat(0).take(1 << 24), 1).unwrap()].concat();
        assert!(read(&name, bomb.as_slice(), |_| true).is_err());
    }
}
