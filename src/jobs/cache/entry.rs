//! The format of an *entry*, a file in fatlink's cache. It holds the output files of a job, such as the link for one
//! GPU, and the log that its tools printed. An entry's *name* is the hash that it is stored under. Numbers are
//! little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 32 | BLAKE3 of all that follows, keyed with the entry's name, so that a file under a wrong name fails too |
//! | 8 | the number of parts: the log, then each output |
//! | 8 each | their sizes |
//! | | the parts, each at a multiple of 16 |

use std::io::{self, Write};

use blake3::{Hash, Hasher};

use crate::base::{Cursor, Pieces};

/// The log and each output start at a multiple of this many bytes.
const ALIGNMENT: usize = 16;

/// The result of a job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct JobOutput<'a> {
    pub(crate) outputs: Vec<&'a [u8]>,
    /// What the tools printed.
    pub(crate) log: Vec<u8>,
}

impl<'a> JobOutput<'a> {
    /// Parses the entry called `name`. Returns `None` if the file is damaged in any way, or is another entry.
    pub(super) fn parse(name: &Hash, file: &'a [u8]) -> Option<Self> {
        let (checksum, body) = file.split_first_chunk()?;
        if blake3::keyed_hash(name.as_bytes(), body) != *checksum {
            return None;
        }
        let mut cursor = Cursor::new(body, "cache entry");
        let sizes: Vec<u64> = (0..cursor.u64().ok()?).map(|_| cursor.u64().ok()).collect::<Option<_>>()?;
        let mut parts = sizes.into_iter().map(|size| {
            cursor = cursor.at(cursor.position().next_multiple_of(ALIGNMENT) as u64).ok()?;
            cursor.take(size).ok()
        });
        Some(Self { log: parts.next()??.to_vec(), outputs: parts.collect::<Option<_>>()? })
    }

    pub(super) fn file_size(&self) -> u64 {
        (blake3::OUT_LEN + self.body().len()) as u64
    }

    pub(super) fn write(&self, name: &Hash, out: &mut dyn Write) -> io::Result<()> {
        let body = self.body();
        let mut checksum = Hasher::new_keyed(name.as_bytes());
        body.write_to(&mut checksum)?;
        out.write_all(checksum.finalize().as_bytes())?;
        body.write_to(out)
    }

    /// Returns all of the file that follows the checksum.
    fn body(&self) -> Pieces<'_> {
        let mut parts: Vec<&[u8]> = vec![&self.log];
        parts.extend(&self.outputs);
        let numbers = [parts.len()].into_iter().chain(parts.iter().map(|part| part.len()));
        let mut body = Pieces::from(numbers.flat_map(|number| (number as u64).to_le_bytes()).collect::<Vec<u8>>());
        for part in parts {
            body.align(ALIGNMENT);
            body.push(part);
        }
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_file_under_its_own_name_is_read() {
        let (name, entry) =
            (blake3::hash(b"job"), JobOutput { outputs: vec![b"image", b""], log: b"warning".to_vec() });
        let mut file = Vec::new();
        entry.write(&name, &mut file).unwrap();
        assert_eq!(file.len() as u64, entry.file_size());
        assert_eq!(JobOutput::parse(&name, &file), Some(entry));
        assert_eq!(JobOutput::parse(&blake3::hash(b"other job"), &file), None);
        for position in 0..file.len() {
            let mut flipped = file.clone();
            flipped[position] ^= 1;
            assert_eq!(JobOutput::parse(&name, &flipped), None);
            assert_eq!(JobOutput::parse(&name, &file[..position]), None);
        }
    }
}
