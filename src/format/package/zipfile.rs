//! The zip file that a wheel or a conda package is.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, BufWriter, Cursor, Read, Write},
};

use bytesize::ByteSize;
use rayon::prelude::*;
use zip::{ZipArchive, ZipWriter};

use super::{Revision, Revisions, inflation::InflationLimit};
use crate::base::{Arena, Error, Result};

pub(super) const MAGIC: &[u8] = b"PK\x03\x04";
const INFLATION_LIMIT: InflationLimit = InflationLimit { floor: 256 << 20, ceiling: 64 << 30 };
/// A larger member is inflated into a temporary file.
const SMALL_MEMBER: u64 = 256 << 10;

pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) packed_size: u64,
}

pub(crate) struct ZipFile<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    pub(crate) members: Vec<Member>,
    /// What messages call it.
    noun: &'static str,
}

impl<'a> ZipFile<'a> {
    /// Checks the names and sizes, and inflates nothing.
    pub(super) fn parse(bytes: &'a [u8], noun: &'static str) -> Result<Self> {
        let damaged = |cause: &dyn Display| damaged(noun, cause);
        let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(|cause| damaged(&cause))?;
        if zip.has_duplicate_names() || zip.has_overlapping_entries().map_err(|cause| damaged(&cause))? {
            return Err(damaged(&"two members have the same name or the same bytes"));
        }
        let member = |index| {
            let entry = zip.by_index_data(index).map_err(|cause| damaged(&cause))?;
            let name = entry.name().map_err(|cause| damaged(&cause))?.into_owned();
            let mut parts = name.split(['/', '\\']);
            if name.starts_with(['/', '\\']) || name.get(1..2) == Some(":") || parts.any(|part| part == "..") {
                return Err(damaged(&format_args!("the member `{name}` lies outside it")));
            }
            Ok(Member { name, size: entry.size(), packed_size: entry.compressed_size() })
        };
        let members: Vec<Member> = (0..zip.len()).map(member).collect::<Result<_>>()?;
        let size = members.iter().map(|member| member.size).fold(0, u64::saturating_add);
        if size > INFLATION_LIMIT.for_packed_size(bytes.len() as u64) {
            let size = ByteSize(size);
            return Err(Error::limit(format!("the {noun} inflates to {size}; the limit is {INFLATION_LIMIT}")));
        }
        Ok(Self { zip, members, noun })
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

    pub(super) fn content(&self, index: usize, arena: &'a Arena) -> Result<&'a [u8]> {
        self.inflate_one(index, |_, _| true, arena).map(Option::unwrap_or_default)
    }

    fn inflate_one(
        &self,
        index: usize,
        is_wanted: impl Fn(&str, &[u8]) -> bool,
        arena: &'a Arena,
    ) -> Result<Option<&'a [u8]>> {
        let (Member { name, size, .. }, mut zip) = (&self.members[index], self.zip.clone());
        let damaged = |cause: &dyn Display| damaged(self.noun, format_args!("`{name}`: {cause}"));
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

    /// The file with these revisions, and with each member under the name that `rename` gives. Members that are not revised
    /// are copied as they are stored.
    pub(super) fn revised(
        &self,
        revisions: &Revisions<'_>,
        rename: impl Fn(&str) -> Cow<'_, str>,
        arena: &'a Arena,
    ) -> Result<&'a [u8]> {
        arena.spill(|file| {
            let write = || -> io::Result<()> {
                let mut zip = self.zip.clone();
                let mut out = ZipWriter::new(BufWriter::new(file));
                out.set_raw_comment(zip.comment().into())?;
                for (index, member) in self.members.iter().enumerate() {
                    let old = zip.by_index_raw(index)?;
                    match (revisions.get(&index), rename(&member.name)) {
                        (Some(Revision::Removed), _) => {}
                        (Some(Revision::Replaced(content)), name) => {
                            out.start_file(name, old.options())?;
                            out.write_all(content)?;
                        }
                        (None, Cow::Borrowed(_)) => out.raw_copy_file(old)?,
                        (None, Cow::Owned(name)) => out.raw_copy_file_rename(old, name)?,
                    }
                }
                out.finish()?.flush()
            };
            write().map_err(Arena::spill_failed)
        })
    }
}

pub(super) fn damaged(noun: &str, cause: impl Display) -> Error {
    Error::damaged(format!("damaged {noun}: {cause}"))
}
