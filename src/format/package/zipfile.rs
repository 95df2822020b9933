//! Reads and rewrites a zip file, which is the outer form of a wheel and of a conda package.
//!
//! Members that do not change are copied as they are stored.
//!
//! A `Revision` replaces or removes one member. An `Arena` keeps buffers alive so that results can borrow from them,
//! and its `spill` stores the bytes in a temporary file.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, BufWriter, Cursor, Read, Write},
};

use bytesize::ByteSize;
use rayon::prelude::*;
use zip::{CompressionMethod, ZIP64_BYTES_THR, ZipArchive, ZipWriter};

use super::{
    Revision, Revisions,
    deflate::{self, Deflated},
    inflation::InflationLimit,
};
use crate::base::{Arena, Error, Result, sys::zip_member};

pub(super) const MAGIC: &[u8] = b"PK\x03\x04";
/// The limit on the members' total uncompressed size, so that a small file cannot fill the disk.
const INFLATION_LIMIT: InflationLimit = InflationLimit { floor: 256 << 20, ceiling: 64 << 30 };
/// The size up to which a member is inflated into memory. A larger one goes into a temporary file.
const SMALL_MEMBER: u64 = 256 << 10;
const WRITE_BUFFER: usize = 256 << 10;

pub(crate) struct ZipEntry {
    pub(crate) name: String,
    pub(crate) size: u64,
    /// The compressed size.
    pub(crate) packed_size: u64,
    is_deflated: bool,
}

/// How a new zip file differs from the old one. Members are known by their indices.
#[derive(Default)]
pub(crate) struct ZipChanges<'a> {
    pub(super) revisions: Revisions<'a>,
    pub(super) new_names: BTreeMap<usize, String>,
}

pub(crate) struct ZipFile<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    pub(crate) members: Vec<ZipEntry>,
    /// What messages call the file, such as "wheel".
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
            let is_deflated = entry.compression() == CompressionMethod::Deflated;
            Ok(ZipEntry { name, size: entry.size(), packed_size: entry.compressed_size(), is_deflated })
        };
        let members: Vec<ZipEntry> = (0..zip.len()).map(member).collect::<Result<_>>()?;
        let size = members.iter().map(|member| member.size).fold(0, u64::saturating_add);
        if size > INFLATION_LIMIT.for_packed_size(bytes.len() as u64) {
            let size = ByteSize(size);
            return Err(Error::limit(format!("the {noun} inflates to {size}; the limit is {INFLATION_LIMIT}")));
        }
        Ok(Self { zip, members, noun })
    }

    /// Returns the index and the content of each member that is wanted, judged by its name and first bytes. The other
    /// members are inflated too, to check them.
    pub(crate) fn inflate(
        &self,
        is_wanted: impl Fn(&str, &[u8]) -> bool + Sync,
        arena: &'a Arena,
    ) -> Result<Vec<(usize, &'a [u8])>> {
        let indices = (0..self.members.len()).into_par_iter().with_max_len(1);
        let inflated: Vec<_> = indices.map(|index| self.inflate_one(index, &is_wanted, arena)).collect();
        let mut contents = Vec::new();
        for (index, content) in inflated.into_iter().enumerate() {
            if let Some(content) = content? {
                contents.push((index, content));
            }
        }
        Ok(contents)
    }

    pub(super) fn content(&self, index: usize, arena: &'a Arena) -> Result<&'a [u8]> {
        self.inflate_one(index, |_, _| true, arena).map(Option::unwrap_or_default)
    }

    /// Inflates and checks one member, and returns its content if that is wanted.
    fn inflate_one(
        &self,
        index: usize,
        is_wanted: impl Fn(&str, &[u8]) -> bool,
        arena: &'a Arena,
    ) -> Result<Option<&'a [u8]>> {
        let ZipEntry { name, size, .. } = &self.members[index];
        let mut zip = self.zip.clone();
        let damaged = |cause: &dyn Display| damaged(self.noun, format_args!("`{name}`: {cause}"));
        // Asking for one byte more shows whether the stated size is false, and lets the reader reach the end, where it
        // checks the CRC.
        let mut source = zip.by_index(index).map_err(|cause| damaged(&cause))?.take(size + 1);
        let mut head = Vec::new();
        source.by_ref().take(SMALL_MEMBER).read_to_end(&mut head).map_err(|cause| damaged(&cause))?;
        let mut copy = |out: &mut dyn Write| -> Result<()> {
            let mut block = head.clone();
            let mut length = 0;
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

    pub(crate) fn revised(&self, changes: ZipChanges<'_>, arena: &'a Arena) -> Result<&'a [u8]> {
        Ok(self.revised_copies(&[changes], arena)?[0])
    }

    /// Writes one copy of the zip file for each set of changes. What their new members have in common is deflated only
    /// once.
    pub(crate) fn revised_copies(&self, change_sets: &[ZipChanges<'_>], arena: &'a Arena) -> Result<Vec<&'a [u8]>> {
        let mut copy_and_member_indices = Vec::new();
        let mut contents = Vec::new();
        for (copy_index, changes) in change_sets.iter().enumerate() {
            for (&index, revision) in changes.revisions.iter().filter(|(index, _)| self.members[**index].is_deflated) {
                let Revision::Replaced(content) = *revision else { continue };
                copy_and_member_indices.push((copy_index, index));
                contents.push(content);
            }
        }
        let mut deflated: Vec<BTreeMap<usize, Deflated<'_>>> = change_sets.iter().map(|_| BTreeMap::new()).collect();
        for ((copy_index, index), stream) in
            copy_and_member_indices.into_iter().zip(deflate::deflate_all(&contents, arena)?)
        {
            deflated[copy_index].insert(index, stream);
        }
        let write =
            |(changes, deflated)| arena.spill(|file| self.write(changes, deflated, file).map_err(Arena::spill_failed));
        let written: Vec<Result<_>> = change_sets.par_iter().zip(&deflated).with_max_len(1).map(write).collect();
        written.into_iter().collect()
    }

    /// Writes one changed copy. `deflated` has the new content of the members that were deflated before. Members that
    /// are not revised are copied as they are stored.
    fn write(&self, changes: &ZipChanges<'_>, deflated: &BTreeMap<usize, Deflated<'_>>, file: &File) -> io::Result<()> {
        let mut zip = self.zip.clone();
        let mut out = ZipWriter::new(BufWriter::with_capacity(WRITE_BUFFER, file));
        out.set_raw_comment(zip.comment().into())?;
        for (index, member) in self.members.iter().enumerate() {
            let old = zip.by_index_raw(index)?;
            match (changes.revisions.get(&index), changes.new_names.get(&index)) {
                (Some(Revision::Removed), _) => {}
                (Some(Revision::Replaced(content)), new_name) => {
                    let name = new_name.unwrap_or(&member.name);
                    let size = content.len() as u64;
                    // Bytes that do not compress grow a little, so there is a margin.
                    let options = old.options().large_file(size + size / 16 >= ZIP64_BYTES_THR);
                    if let Some(Deflated { pieces, crc }) = deflated.get(&index) {
                        zip_member::add_deflated(&mut out, name, options, pieces.iter().copied(), size, *crc)?;
                    } else {
                        out.start_file(name, options)?;
                        out.write_all(content)?;
                    }
                }
                (None, None) => out.raw_copy_file(old)?,
                (None, Some(name)) => out.raw_copy_file_rename(old, name)?,
            }
        }
        out.finish()?.flush()
    }
}

pub(super) fn damaged(noun: &str, cause: impl Display) -> Error {
    Error::damaged(format!("damaged {noun}: {cause}"))
}
