//! Finds the registration records in an object or a program. A program hands these structures to a runtime at start-up,
//! to tell it where the device code is. `inspect` and `prune` use them to learn which code the runtime will be given.
//!
//! | Runtime | Record | Where |
//! |---|---|---|
//! | CUDA, HIP | magic, version (u32 each), pointer to a fat binary, one more pointer | mostly in a section of their own |
//! | OpenMP | count (u32), pointer to that many images, bounds of the entries | among ordinary data |
//!
//! An OpenMP image is four pointers: the bounds of its code, and of the entries. Its record has no magic number and,
//! once stripped, no name, so it is known by where it leads.
//!
//! A fat binary is a container with the images for all GPUs, and an image is the code for one. The entries are OpenMP's
//! table of kernels and variables. A native file is one of machine code, and not bitcode. A `ReadAllowance` caps the
//! bytes that a file's tables may refer to, since they can name the same bytes many times.

use std::ops::Range;

use object::{BinaryFormat, Endian, File, Object, ObjectKind, ObjectSection};

use super::{
    HostFile, data_sections,
    pointers::{Pointee, Pointers},
};
use crate::base::{OffloadKind, ReadAllowance, Result};

/// Each runtime's magic number, and the versions that it takes.
const MAGICS: [(OffloadKind, u32, &[u64]); 2] =
    [(OffloadKind::Cuda, 0x4662_43b1, &[1, 2]), (OffloadKind::Hip, 0x4849_5046, &[1])];
/// The version of the record that a CUDA device link writes.
const CUDA_DEVICE_LINK_VERSION: u64 = 2;
/// A larger count than this shows that the bytes are no OpenMP record.
const MAX_OPENMP_IMAGES: u64 = 1 << 16;

/// Where a record's pointer leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PointerDestination {
    /// The pointer leads to this offset in the file.
    To(usize),
    /// The pointer leads to a symbol that another file defines.
    Elsewhere,
    /// The pointer is null, or leads to no bytes of the file.
    Nowhere,
}

/// The record that registers a fat binary with CUDA or HIP. CUDA's headers call it `__fatBinC_Wrapper_t`.
pub(crate) struct FatBinaryRecord {
    pub(crate) offset: usize,
    pub(crate) kind: OffloadKind,
    /// Where the record's pointer leads, or `None` if the runtime does not know the record's magic number or version.
    pub(crate) destination: Option<PointerDestination>,
    /// Whether it lies in a section for these records. A record among ordinary data may be something else that has the
    /// same first bytes.
    pub(crate) is_declared: bool,
    /// Whether it is the record of a device link, which also hands the driver that link's inputs.
    pub(crate) lists_link_inputs: bool,
}

impl FatBinaryRecord {
    /// The offset of its fat binary, if that is in this file.
    pub(crate) fn target(&self) -> Option<usize> {
        if let Some(PointerDestination::To(target)) = self.destination { Some(target) } else { None }
    }
}

/// The record that registers images with OpenMP's runtime, which calls it `__tgt_bin_desc`.
pub(crate) struct OpenMpRecord {
    pub(crate) offset: usize,
    /// Where the list of its images is.
    pub(crate) list: usize,
    /// The range of each image's code, in the order in which the runtime tries them. An image that is not in the file
    /// has `None`.
    pub(crate) images: Vec<Option<Range<usize>>>,
}

#[derive(Default)]
pub(crate) struct Records {
    pub(crate) fat_binaries: Vec<FatBinaryRecord>,
    pub(crate) openmp: Vec<OpenMpRecord>,
}

/// Finds the registration records in a native file. `openmp_images` are the sorted offsets at which an OpenMP image may
/// start.
///
/// Returns `None` for bitcode, and for a file with no section table, whose relocations are not read.
pub(crate) fn records(bytes: &[u8], openmp_images: &[usize]) -> Result<Option<Records>> {
    let HostFile::Native(file) = HostFile::parse(bytes)? else { return Ok(None) };
    if file.sections().next().is_none() {
        return Ok(None);
    }
    let mut allowance = ReadAllowance::new(bytes.len(), "object file");
    let reader = RecordReader { data: Pointers::of_file(&file, bytes, &mut allowance)?, bytes };
    let mut declared: Vec<_> = file.sections().filter_map(|section| declared_records(&section, bytes)).collect();
    declared.sort_by_key(|(range, _)| range.start);
    let mut records = Records::default();
    for (range, kind) in &declared {
        allowance.spend(range.len())?;
        reader.add_declared(range.clone(), *kind, &mut records.fat_binaries);
    }
    let mut data: Vec<_> =
        data_sections(bytes)?.iter().map(|section| section.offset..section.offset + section.bytes.len()).collect();
    data.retain(|range| declared.binary_search_by_key(&range.start, |(range, _)| range.start).is_err());
    let undeclared = reader.magics(&file, &data).into_iter();
    records.fat_binaries.extend(undeclared.map(|(start, kind)| reader.fat_binary(start, kind, false)));
    if openmp_images.is_empty() {
        return Ok(Some(records));
    }
    for range in data {
        for record in range.step_by(reader.data.pointer_size()).filter_map(|at| reader.openmp(at, openmp_images)) {
            allowance.spend(record.images.len() * 4 * reader.data.pointer_size())?;
            records.openmp.push(record);
        }
    }
    Ok(Some(records))
}

/// Returns the range and the language of a section that is meant for CUDA's or HIP's records. The short names are there
/// because Windows linkers cut a section's name to eight bytes.
fn declared_records(section: &object::Section<'_, '_>, bytes: &[u8]) -> Option<(Range<usize>, OffloadKind)> {
    let kind = match (section.segment_name_bytes().ok()?, section.name_bytes().ok()?) {
        (Some(b"__NV_CUDA"), b"__fatbin") | (_, b".nvFatBinSegment" | b".nvFatBinSegmentAlt" | b".nvFatBi") => {
            OffloadKind::Cuda
        }
        (Some(b"__HIP"), b"__fatbin") | (_, b".hipFatBinSegment" | b".hipFatB") => OffloadKind::Hip,
        _ => return None,
    };
    let data = section.data().ok()?;
    let start = bytes.element_offset(data.first()?)?;
    Some((start..start + data.len(), kind))
}

struct RecordReader<'a, 'file> {
    data: Pointers<'a, 'file>,
    bytes: &'a [u8],
}

impl RecordReader<'_, '_> {
    /// Tells where the pointer at `offset` leads. `back` is taken off the pointer, so that a pointer just past the end
    /// of a section can be followed.
    fn destination(&self, offset: usize, back: u64) -> PointerDestination {
        match self.data.pointee(offset, back) {
            Pointee::Bytes(rest) => {
                self.bytes.element_offset(&rest[0]).map_or(PointerDestination::Nowhere, PointerDestination::To)
            }
            Pointee::Elsewhere => PointerDestination::Elsewhere,
            Pointee::Nowhere => PointerDestination::Nowhere,
        }
    }

    fn follow(&self, offset: usize, back: u64) -> Option<usize> {
        if let PointerDestination::To(target) = self.destination(offset, back) { Some(target) } else { None }
    }

    /// Reads the bytes at `offset` as a record of CUDA's or HIP's.
    fn fat_binary(&self, offset: usize, kind: OffloadKind, is_declared: bool) -> FatBinaryRecord {
        let header = self.data.integer(offset, 4).zip(self.data.integer(offset + 4, 4));
        let is_known = MAGICS.iter().any(|&(runtime, magic, versions)| {
            runtime == kind
                && header.is_some_and(|(stored_magic, version)| {
                    stored_magic == u64::from(magic) && versions.contains(&version)
                })
        });
        let lists_link_inputs = is_known && header.is_some_and(|(_, version)| version == CUDA_DEVICE_LINK_VERSION);
        FatBinaryRecord {
            offset,
            kind,
            destination: is_known.then(|| self.destination(offset + 8, 0)),
            is_declared,
            lists_link_inputs,
        }
    }

    /// Adds the records in a section that is meant for them. It stops after an unknown record, whose size it cannot
    /// tell.
    fn add_declared(&self, section: Range<usize>, kind: OffloadKind, records: &mut Vec<FatBinaryRecord>) {
        let mut offset = section.start;
        while offset < section.end {
            // Linkers pad between contributions.
            if self.data.integer(offset, 4) == Some(0) {
                offset += 4;
                continue;
            }
            let record = self.fat_binary(offset, kind, true);
            let is_known = record.destination.is_some();
            records.push(record);
            if !is_known {
                return;
            }
            // A record is the magic number and the version, in 8 bytes, and two pointers.
            offset += 8 + 2 * self.data.pointer_size();
        }
    }

    /// Returns the offsets in these sections at which a magic number may start a record, in order.
    fn magics(&self, file: &File<'_>, sections: &[Range<usize>]) -> Vec<(usize, OffloadKind)> {
        let is_little = file.endianness().is_little_endian();
        let magics =
            MAGICS.map(|(kind, magic, _)| (kind, if is_little { magic.to_le_bytes() } else { magic.to_be_bytes() }));
        let mut candidates = Vec::new();
        if (file.format(), file.kind()) == (BinaryFormat::Elf, ObjectKind::Dynamic) {
            // In a position-independent file every pointer has a relocation, and there are far fewer relocations than
            // bytes.
            for start in self.data.relocated().filter_map(|pointer| pointer.checked_sub(8)) {
                let first_bytes = self.bytes.get(start..).and_then(<[u8]>::first_chunk);
                if let Some(&(kind, _)) = magics.iter().find(|(_, magic)| first_bytes == Some(magic))
                    && sections.iter().any(|section| section.contains(&start))
                {
                    candidates.push((start, kind));
                }
            }
        } else {
            for (section, (kind, magic)) in sections.iter().flat_map(|section| magics.map(|magic| (section, magic))) {
                let starts = memchr::memmem::find_iter(self.bytes.get(section.clone()).unwrap_or_default(), &magic);
                candidates.extend(starts.map(|start| (section.start + start, kind)));
            }
        }
        candidates.sort_unstable();
        candidates
    }

    /// Reads the OpenMP record at `offset`. The bytes count as one only if their first image starts at a `image_starts`
    /// offset.
    fn openmp(&self, offset: usize, image_starts: &[usize]) -> Option<OpenMpRecord> {
        let pointer_width = self.data.pointer_size();
        let count = self.data.integer(offset, 4).filter(|count| (1..=MAX_OPENMP_IMAGES).contains(count))?;
        // The padding tells a count from the low half of a pointer.
        let is_padded = self.data.integer(offset + 4, pointer_width - 4) == Some(0) && !self.data.is_relocated(offset);
        if !is_padded {
            return None;
        }
        let images = self.follow(offset + pointer_width, 0)?;
        image_starts.binary_search(&self.follow(images, 0)?).ok()?;
        let image = |index| {
            let at = images + index * 4 * pointer_width;
            Some(self.follow(at, 0)?..self.follow(at + pointer_width, 1)? + 1)
        };
        Some(OpenMpRecord { offset, list: images, images: (0..usize::try_from(count).ok()?).map(image).collect() })
    }
}
