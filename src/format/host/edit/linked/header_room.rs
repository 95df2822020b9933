//! Finds room for more program headers in a linked ELF file. Removing unwanted device code from the middle of a segment
//! splits that segment in two, and each split needs one more header. The freed bytes are those that the removed code
//! took, and a device section holds containers of device code, such as fatbins.
//!
//! The table of program headers must stay right after the ELF header. Core dumps hold only a file's first page, and
//! `strip`, `eu-strip` and LIEF each lose or misplace a table that lies elsewhere. The sections after it make way:
//!
//! - The interpreter's name and the notes move up by a few bytes. The build ID thus stays in the first page too.
//! - One of the dynamic loader's tables, which follow the notes, moves into the freed bytes. Only the dynamic section says
//!   where those tables are.
//! - If a device section follows the notes instead, as with lld, its containers start a little later.

use std::ops::Range;

use object::{LittleEndian as Le, elf};

use super::{ElfHeader, LinkedElf, LinkedSection};
use crate::base::Result;

/// The entries of the dynamic section that hold the address of a table which may move.
pub(super) const TABLE_TAGS: [elf::DynamicTag; 7] =
    [elf::DT_HASH, elf::DT_GNU_HASH, elf::DT_SYMTAB, elf::DT_STRTAB, elf::DT_VERSYM, elf::DT_VERNEED, elf::DT_VERDEF];
/// No section that may move needs more alignment than this, so each moves by a multiple of this number.
pub(super) const ALIGNMENT: usize = 8;
/// The most sections that are considered for moving. Real files have about ten that may move.
const MAX_MOVABLE: usize = 32;

/// The sections that make way for a longer table. The ranges are of the old file, and either may be empty.
#[derive(Default)]
pub(super) struct HeaderRoom {
    /// The sections in this range move towards the end of the file, by `distance`.
    pub(super) shifted: Range<usize>,
    pub(super) distance: usize,
    /// The sections in this range leave the start of the file, and go into the freed bytes.
    pub(super) evicted: Range<usize>,
}

impl HeaderRoom {
    /// Finds the way to make room for `count` headers that evicts the fewest bytes. Returns `None` if there is no way,
    /// as in a static program.
    pub(super) fn find(file: &LinkedElf<'_>, count: usize) -> Result<Option<Self>> {
        let table_end = size_of::<ElfHeader>() + count * size_of::<elf::ProgramHeader64<Le>>();
        let Some(first_load) = file.loads().next().filter(|load| load.range.start == 0) else { return Ok(None) };
        let (sections, movable) = sections_in_order(file);
        let start_of = |index: usize| {
            sections.get(index).map_or(usize::MAX, |section| section.range.start).min(first_load.range.end)
        };
        let distance = table_end.saturating_sub(start_of(0)).next_multiple_of(ALIGNMENT);
        let span = |sections: &[&LinkedSection<'_>]| {
            sections.first().zip(sections.last()).map_or(0..0, |(first, last)| first.range.start..last.range.end)
        };

        // Each way shifts some of the first sections, and evicts some of the loader's tables that follow them.
        let mut candidates = Vec::new();
        for first_evicted in 0..=movable {
            let tables =
                sections[first_evicted..movable].iter().take_while(|section| is_loaders_table(file, section)).count();
            for after_evicted in first_evicted..=first_evicted + tables {
                let shifted = span(&sections[..first_evicted]);
                let evicted = span(&sections[first_evicted..after_evicted]);
                if table_end.max(shifted.end + distance) <= start_of(after_evicted)
                    && evicted.end <= first_load.range.end
                {
                    candidates.push(Self { shifted, distance, evicted });
                }
            }
        }
        let best = candidates.into_iter().min_by_key(|candidate| (candidate.evicted.len(), candidate.shifted.len()));
        let Some(room) = best.filter(|room| room.splits_no_segment(file, table_end)) else { return Ok(None) };
        Ok((!room.is_referred_to(file)?).then_some(room))
    }

    /// Returns the offset at which the shifted and the evicted sections end. The file is written anew up to there.
    pub(super) fn end(&self) -> usize {
        self.evicted.end.max(self.shifted.end + self.distance)
    }

    /// Whether every segment in the way, other than `PT_LOAD` and `PT_PHDR`, moves as a whole. The segments of the
    /// notes and of the interpreter's name do, along with their sections.
    fn splits_no_segment(&self, file: &LinkedElf<'_>, table_end: usize) -> bool {
        let others = file
            .segments
            .iter()
            .filter(|segment| !segment.is(elf::PT_LOAD) && !segment.is(elf::PT_PHDR) && !segment.range.is_empty());
        let mut in_the_way = others.filter(|segment| segment.range.start < self.end().max(table_end));
        in_the_way.all(|segment| self.shifted.start <= segment.range.start && segment.range.end <= self.shifted.end)
    }

    /// Whether code or data refers to a section that would move. A program may read its own build ID by a symbol, for
    /// instance.
    fn is_referred_to(&self, file: &LinkedElf<'_>) -> Result<bool> {
        let moved: Vec<Range<usize>> =
            [&self.shifted, &self.evicted].into_iter().filter(|range| !range.is_empty()).cloned().collect();
        let sections = file.sections.iter().map(|section| section.range.clone());
        let is_moved = |offset: usize| moved.iter().any(|range| range.contains(&offset));
        let ranges: Vec<_> = sections.filter(|section| !section.is_empty() && is_moved(section.start)).collect();
        if ranges.is_empty() {
            return Ok(false);
        }
        let references = file.references(&ranges)?;
        // A reference to the byte after the last moved section does not count, since that byte starts a section that
        // stays.
        Ok(references.fixed.iter().any(|range| is_moved(range.start))
            || references.pointers.values().any(|pointer| is_moved(pointer.target)))
    }
}

impl LinkedElf<'_> {
    /// Returns the number of bytes to leave free at the start of this section, so that one more program header fits for
    /// each of the `cuts`, which are the ranges that may be removed from the file. The number is zero unless the
    /// section is in the headers' way.
    pub(crate) fn lead_wanted(&self, section: &Range<usize>, cuts: usize) -> usize {
        let (sections, movable) = sections_in_order(self);
        let is_in_the_way = sections.get(movable).is_some_and(|first_fixed| first_fixed.range == *section)
            && !sections[..movable].iter().any(|section| is_loaders_table(self, section));
        if is_in_the_way { cuts * size_of::<elf::ProgramHeader64<Le>>() + ALIGNMENT } else { 0 }
    }
}

/// Returns the sections that take room in the file, in file order, and how many of the first ones may move.
fn sections_in_order<'f, 'a>(file: &'f LinkedElf<'a>) -> (Vec<&'f LinkedSection<'a>>, usize) {
    let mut sections: Vec<&LinkedSection<'a>> =
        file.sections.iter().filter(|section| !section.range.is_empty()).collect();
    sections.sort_by_key(|section| section.range.start);
    let movable = sections.iter().take(MAX_MOVABLE).take_while(|section| may_move(file, section)).count();
    (sections, movable)
}

/// Whether the section may get another address. Only the interpreter's name, notes and the loader's tables may, since
/// the headers that lead to them can be updated.
pub(super) fn may_move(file: &LinkedElf<'_>, section: &LinkedSection<'_>) -> bool {
    let is_interpreter =
        file.segments.iter().any(|segment| segment.is(elf::PT_INTERP) && segment.range == section.range);
    let is_known = is_interpreter || section.is(elf::SHT_NOTE) || is_loaders_table(file, section);
    is_known && section.has(elf::SHF_ALLOC) && section.header.sh_addralign.get(Le) <= ALIGNMENT as u64
}

/// Whether the dynamic section points at this section as at one of the tables that may move.
fn is_loaders_table(file: &LinkedElf<'_>, section: &LinkedSection<'_>) -> bool {
    file.table_addresses().any(|(_, address)| address == section.address as u64)
}
