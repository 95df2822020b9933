//! A Python wheel: a zip file with a folder `NAME.dist-info`.
//!
//! In that folder, `RECORD` is a CSV file with a line for each member: its name, the hash of its content in URL-safe
//! base 64, and its size. `RECORD.jws` or `RECORD.p7s` signs it.
//! See <https://packaging.python.org/en/latest/specifications/binary-distribution-format/>.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, BufWriter, Cursor, Read, Write},
    path::Path,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytesize::ByteSize;
use rayon::prelude::*;
use sha2::{Digest, Sha256};
use zip::{ZipArchive, ZipWriter};

use crate::base::{Arena, Error, Result};

const MAX_SIZE: u64 = 64 << 30;
/// Libraries of plain device code shrink to a twentieth at best. A wheel that inflates to little may do so by any factor.
const MAX_RATIO: u64 = 100;
const ALWAYS_INFLATED: u64 = 256 << 20;
/// A larger member is inflated into a temporary file.
const SMALL_MEMBER: u64 = 256 << 10;

pub(crate) fn is_wheel(path: &Path, bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || has_extension(path)
}

pub(crate) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("whl"))
}

pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) packed_size: u64,
}

pub(crate) struct Wheel<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    pub(crate) members: Vec<Member>,
}

impl<'a> Wheel<'a> {
    /// Checks the names and sizes, and inflates nothing.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        if zip.has_duplicate_names() || zip.has_overlapping_entries().map_err(damaged)? {
            return Err(damaged("two members have the same name or the same bytes"));
        }
        let member = |index| {
            let entry = zip.by_index_data(index).map_err(damaged)?;
            let name = entry.name().map_err(damaged)?.into_owned();
            let mut parts = name.split(['/', '\\']);
            if name.starts_with(['/', '\\']) || name.get(1..2) == Some(":") || parts.any(|part| part == "..") {
                return Err(damaged(format_args!("the member `{name}` lies outside it")));
            } else if has_extension(Path::new(&name)) {
                return Err(Error::unsupported(format!("the wheel `{name}` is nested in this one"))
                    .help("unpack the outer wheel, and give its folder"));
            }
            Ok(Member { name, size: entry.size(), packed_size: entry.compressed_size() })
        };
        let members: Vec<Member> = (0..zip.len()).map(member).collect::<Result<_>>()?;
        let size = members.iter().map(|member| member.size).fold(0, u64::saturating_add);
        if size > (bytes.len() as u64).saturating_mul(MAX_RATIO).clamp(ALWAYS_INFLATED, MAX_SIZE) {
            let limit = format!("{MAX_RATIO} times its size, or {}", ByteSize(MAX_SIZE));
            return Err(Error::limit(format!("the wheel inflates to {}; the limit is {limit}", ByteSize(size))));
        }
        Ok(Self { zip, members })
    }

    /// The index and content of each member that is wanted, by its name and first bytes. All others are checked too.
    pub(crate) fn inflate(
        &self,
        is_wanted: impl Fn(&str, &[u8]) -> bool + Sync,
        arena: &'a Arena,
    ) -> Result<Vec<(usize, &'a [u8])>> {
        let each = (0..self.members.len()).into_par_iter().with_max_len(1);
        let inflated: Vec<_> = each.map(|index| self.inflate_one(index, &is_wanted, arena)).collect();
        inflated.into_iter().enumerate().filter_map(|(index, it)| Some(it.transpose()?.map(|it| (index, it)))).collect()
    }

    fn inflate_one(
        &self,
        index: usize,
        is_wanted: impl Fn(&str, &[u8]) -> bool,
        arena: &'a Arena,
    ) -> Result<Option<&'a [u8]>> {
        let (Member { name, size, .. }, mut zip) = (&self.members[index], self.zip.clone());
        let damaged = |cause: &dyn Display| damaged(format_args!("`{name}`: {cause}"));
        // One byte more tells that the size is a lie, and lets the reader reach the end, where it checks the CRC.
        let mut source = zip.by_index(index).map_err(|cause| damaged(&cause))?.take(size + 1);
        let mut head = Vec::new();
        source.by_ref().take(SMALL_MEMBER).read_to_end(&mut head).map_err(|cause| damaged(&cause))?;
        let mut copy = |out: &mut dyn Write| -> Result<()> {
            let (mut block, mut length) = (head.clone(), 0);
            while !block.is_empty() {
                length += block.len() as u64;
                out.write_all(&block).map_err(Arena::spill_failed)?;
                block.clear();
                source.by_ref().take(SMALL_MEMBER).read_to_end(&mut block).map_err(|cause| damaged(&cause))?;
            }
            if length == *size { Ok(()) } else { Err(damaged(&format_args!("it does not hold {size} bytes"))) }
        };
        let is_wanted = is_wanted(name, &head);
        if is_wanted && *size > SMALL_MEMBER {
            return arena.spill(|mut file| copy(&mut file)).map(Some);
        }
        copy(&mut io::sink())?;
        Ok(is_wanted.then(|| arena.keep(head)))
    }

    /// The wheel with other content in these members, and its `RECORD` to match. The rest is copied as it is stored.
    pub(crate) fn with_members(&self, mut replaced: BTreeMap<usize, &'a [u8]>, arena: &'a Arena) -> Result<&'a [u8]> {
        let index = self.record()?;
        let old = self.inflate_one(index, |_, _| true, arena)?.unwrap_or_default();
        let record = updated_record(old, replaced.iter().map(|(&at, &it)| (&*self.members[at].name, it)).collect())?;
        replaced.insert(index, arena.keep(record));
        arena.spill(|file| {
            let write = || -> io::Result<()> {
                let (mut zip, mut out) = (self.zip.clone(), ZipWriter::new(BufWriter::new(file)));
                out.set_raw_comment(zip.comment().into())?;
                for (index, member) in self.members.iter().enumerate() {
                    let old = zip.by_index_raw(index)?;
                    if let Some(content) = replaced.get(&index) {
                        out.start_file(&member.name, old.options())?;
                        out.write_all(content)?;
                    } else {
                        out.raw_copy_file(old)?;
                    }
                }
                out.finish()?.flush()
            };
            write().map_err(Arena::spill_failed)
        })
    }

    /// The index of `RECORD`, if the wheel may be changed.
    pub(crate) fn record(&self) -> Result<usize> {
        let find = |file: &str| -> Vec<usize> {
            let is_it =
                |name: &str| name.split_once('/').is_some_and(|it| it.0.ends_with(".dist-info") && it.1 == file);
            (0..self.members.len()).filter(|&index| is_it(&self.members[index].name)).collect()
        };
        if let Some(&signature) = [find("RECORD.jws"), find("RECORD.p7s")].concat().first() {
            return Err(Error::unsupported("the wheel is signed, and a change would break its signature")
                .help(format!("remove {}, and sign the result again", self.members[signature].name)));
        }
        match find("RECORD")[..] {
            [index] => Ok(index),
            _ => Err(damaged("it does not have one .dist-info folder with a RECORD")),
        }
    }
}

/// Only the hashes and sizes of the `changed` members differ, so the other lines keep their quotes and line ends.
fn updated_record(old: &[u8], mut changed: BTreeMap<&str, &[u8]>) -> Result<Vec<u8>> {
    let mut new = Vec::new();
    for line in old.split_inclusive(|byte| b"\r\n".contains(byte)) {
        let row = csv::ReaderBuilder::new().has_headers(false).from_reader(line).into_records().next();
        let Some(content) = row.and_then(|row| changed.remove(row.ok()?.get(0)?)) else {
            new.extend(line);
            continue;
        };
        let fields = line.trim_ascii_end();
        let name = fields.rsplitn(3, |&byte| byte == b',').last().unwrap_or_default();
        let hash = URL_SAFE_NO_PAD.encode(Sha256::digest(content));
        new.extend([name, format!(",sha256={hash},{}", content.len()).as_bytes(), &line[fields.len()..]].concat());
    }
    changed.keys().next().map_or(Ok(new), |name| Err(damaged(format_args!("its RECORD does not list `{name}`"))))
}

fn damaged(cause: impl Display) -> Error {
    Error::damaged(format!("damaged wheel: {cause}"))
}
