//! Cutting freed pages out of a linked file.
//!
//! A segment is split in two around the pages that leave it. Each split needs one more program header, for which
//! [`HeaderRoom`] finds the room.

use std::ops::Range;

use object::{LittleEndian as Le, elf, pod};

use super::{
    ElfHeader, InstructionSet, LinkedElf, Segment, Splice,
    header_room::{self, HeaderRoom},
};
use crate::base::{Pieces, Result};

pub(crate) const SMALLEST_PAGE: usize = 4 << 10;
/// The largest page that Linux uses on AArch64.
const ARM_PAGE: usize = 64 << 10;

/// Bytes that nothing uses any more. The last `cut` of them leave the file, and the others become zeros.
struct FreedRange {
    range: Range<usize>,
    cut: usize,
}

/// Sections that get another place, and with it another address, to make room for the program headers.
pub(super) struct Relocation {
    pub(super) old: Range<usize>,
    pub(super) new_start: usize,
}

/// All places are offsets in the old file.
pub(super) struct ShrunkLayout {
    gaps: Vec<FreedRange>,
    pub(super) segments: Vec<Segment>,
    /// The bytes that are written anew for the program headers, which start there.
    pub(super) head: Range<usize>,
    pub(super) relocations: Vec<Relocation>,
}

impl ShrunkLayout {
    pub(super) fn new(file: &LinkedElf<'_>, freed: Vec<Range<usize>>) -> Result<Self> {
        // A program may find data that was appended to it by its offset in the file, so such a file keeps its length.
        let with_cuts = if file.has_appended_data() { None } else { Self::with_cuts(file, freed.clone())? };
        Ok(with_cuts.unwrap_or_else(|| Self {
            gaps: freed.into_iter().map(|range| FreedRange { range, cut: 0 }).collect(),
            segments: file.segments.clone(),
            head: file.program_headers.clone(),
            relocations: Vec::new(),
        }))
    }

    /// `None` if nothing can be cut.
    fn with_cuts(file: &LinkedElf<'_>, mut freed: Vec<Range<usize>>) -> Result<Option<Self>> {
        let mut segments = file.segments.clone();
        // Release 0.1.0 gave the program headers a segment of their own, in the freed bytes.
        let old_table = &file.program_headers;
        let holds_only_the_table = |load: &Segment| {
            let is_inside = |range: &Range<usize>| !range.is_empty() && load.range.contains(&range.start);
            load.is(elf::PT_LOAD)
                && load.range.start == old_table.start
                && !file.sections.iter().any(|section| is_inside(&section.range))
        };
        if let Some(index) = segments.iter().position(holds_only_the_table) {
            freed.push(old_table.start..old_table.end.max(segments.remove(index).range.end));
        }

        let Some(unit) = cut_unit(file) else { return Ok(None) };
        let with_whole_pages = |range: Range<usize>| FreedRange {
            cut: if can_cut(&segments, &range) { range.len() / unit * unit } else { 0 },
            range,
        };
        let mut gaps: Vec<FreedRange> = widened(file, freed).into_iter().map(with_whole_pages).collect();
        if gaps.iter().all(|gap| gap.cut == 0) {
            return Ok(None);
        }
        let count = segments.len() + gaps.iter().filter(|gap| gap.cut > 0 && splits(&segments, &gap.range)).count();
        let Some(room) = HeaderRoom::find(file, count)? else { return Ok(None) };
        let mut relocations = Vec::new();
        if !room.shifted.is_empty() {
            relocations.push(Relocation { old: room.shifted.clone(), new_start: room.shifted.start + room.distance });
        }
        if !room.evicted.is_empty() {
            let Some(new_start) = take_from_a_gap(&mut gaps, &segments, &room.evicted, unit) else { return Ok(None) };
            relocations.push(Relocation { old: room.evicted.clone(), new_start });
        }
        for gap in gaps.iter().filter(|gap| gap.cut > 0) {
            split(&mut segments, &gap.range);
        }

        let table =
            size_of::<ElfHeader>()..size_of::<ElfHeader>() + segments.len() * size_of::<elf::ProgramHeader64<Le>>();
        let head_end = [table.end, room.end(), if old_table.start == table.start { old_table.end } else { 0 }];
        let head = table.start..head_end.into_iter().fold(0, usize::max);
        let bias = file.loads().next().map_or(0, Segment::bias);
        for segment in segments.iter_mut().filter(|segment| !segment.is(elf::PT_LOAD)) {
            if segment.is(elf::PT_PHDR) {
                segment.range = table.clone();
                segment.address = bias.wrapping_add(table.start);
            } else if !segment.range.is_empty() && room.shifted.contains(&segment.range.start) {
                segment.range = segment.range.start + room.distance..segment.range.end + room.distance;
                segment.address += room.distance;
            }
        }
        Ok(gaps.iter().any(|gap| gap.cut > 0).then_some(Self { gaps, segments, head, relocations }))
    }

    /// Where a byte of the old file is in the new one.
    pub(super) fn offset(&self, old: usize) -> usize {
        old - self.gaps.iter().map(|gap| old.saturating_sub(gap.range.end - gap.cut).min(gap.cut)).sum::<usize>()
    }

    /// The new place of a byte that is moved to make room for the program headers.
    pub(super) fn relocated(&self, old: usize) -> Option<usize> {
        let relocation = self.relocations.iter().find(|relocation| relocation.old.contains(&old))?;
        Some(relocation.new_start + (old - relocation.old.start))
    }

    /// The program headers, the relocated sections and the gaps. `contents` has the bytes of each relocation.
    pub(super) fn splices<'a>(&self, contents: Vec<Vec<u8>>) -> Vec<Splice<'a>> {
        let headers: Vec<_> = self.segments.iter().map(|segment| self.header(segment)).collect();
        let mut head = pod::bytes_of_slice(&headers).to_vec();
        head.resize(self.head.len(), 0);
        let mut splices = Vec::new();
        for (Relocation { new_start, .. }, content) in self.relocations.iter().zip(contents) {
            if self.head.contains(new_start) {
                head[new_start - self.head.start..][..content.len()].copy_from_slice(&content);
            } else {
                splices.push((*new_start..new_start + content.len(), content.into()));
            }
        }
        splices.push((self.head.clone(), head.into()));
        for gap in &self.gaps {
            let mut zeros = Pieces::default();
            zeros.push_zeros(gap.range.len() - gap.cut);
            splices.push((gap.range.clone(), zeros));
        }
        splices
    }

    fn header(&self, segment: &Segment) -> elf::ProgramHeader64<Le> {
        let (mut header, offset) = (segment.header, self.offset(segment.range.start));
        let step = (segment.address as u64).wrapping_sub(header.p_vaddr.get(Le));
        header.p_paddr.set(Le, header.p_paddr.get(Le).wrapping_add(step));
        header.p_vaddr.set(Le, segment.address as u64);
        header.p_offset.set(Le, offset as u64);
        header.p_filesz.set(Le, segment.range.len() as u64);
        header.p_memsz.set(Le, (segment.range.len() + segment.zeros) as u64);
        // Offset and address must agree in their low bits. Old linkers ask for 21 of those, though a page has 12.
        if segment.is(elf::PT_LOAD) && offset != segment.range.start {
            header.p_align.set(Le, segment.alignment.min(1 << (segment.range.start - offset).trailing_zeros()) as u64);
        }
        header
    }
}

/// What every cut is a multiple of.
fn cut_unit(file: &LinkedElf<'_>) -> Option<usize> {
    let largest_page = if file.cpu == InstructionSet::Aarch64 { ARM_PAGE } else { SMALLEST_PAGE };
    let of_segment = |it: &Segment| if it.is(elf::PT_LOAD) { it.alignment.min(largest_page) } else { it.alignment };
    file.segments.iter().map(of_segment).fold(SMALLEST_PAGE, usize::max).checked_next_power_of_two()
}

/// The ranges in order, each with the padding that follows it, and joined where they touch.
fn widened(file: &LinkedElf<'_>, mut freed: Vec<Range<usize>>) -> Vec<Range<usize>> {
    let sections = file.sections.iter().filter(|section| !section.is(elf::SHT_NOBITS)).map(|section| &section.range);
    let used = sections.chain(file.segments.iter().map(|segment| &segment.range));
    let used = used.chain([&file.section_headers, &file.program_headers]);
    freed.sort_by_key(|range| range.start);
    let mut gaps: Vec<Range<usize>> = Vec::new();
    for range in freed {
        let next = used.clone().map(|used| used.start).filter(|&start| start >= range.end).min();
        let padding = next.and_then(|next| file.bytes.get(range.end..next)).unwrap_or_default();
        let end = range.end + if padding.iter().all(|&byte| byte == 0) { padding.len() } else { 0 };
        match gaps.last_mut() {
            Some(last) if last.end >= range.start => last.end = last.end.max(end),
            _ => gaps.push(range.start..end),
        }
    }
    gaps
}

/// Other segments, such as RELRO, cannot be split. Nor can a segment's zeros stand alone.
fn can_cut(segments: &[Segment], gap: &Range<usize>) -> bool {
    let mut overlapping = segments.iter().filter(|it| it.range.start < gap.end && gap.start < it.range.end);
    overlapping.all(|it| {
        it.is(elf::PT_PHDR)
            || (it.is(elf::PT_LOAD) && it.range.start < gap.start && (it.zeros == 0 || gap.end < it.range.end))
    })
}

fn splits(segments: &[Segment], gap: &Range<usize>) -> bool {
    segments.iter().any(|it| it.is(elf::PT_LOAD) && it.range.start < gap.start && gap.end < it.range.end)
}

/// Takes the start of a gap for the `evicted` sections, which the loader must be able to read, and gives their new start.
fn take_from_a_gap(
    gaps: &mut Vec<FreedRange>,
    segments: &[Segment],
    evicted: &Range<usize>,
    unit: usize,
) -> Option<usize> {
    let taken = |gap: &FreedRange| {
        let start = gap.range.start.next_multiple_of(header_room::ALIGNMENT) + evicted.start % header_room::ALIGNMENT;
        start..start + evicted.len()
    };
    let has_room = |gap: &FreedRange| {
        let holds_it = |load: &Segment| {
            let is_readable = load.header.p_flags.get(Le).0 & elf::PF_R.0 != 0;
            load.is(elf::PT_LOAD)
                && is_readable
                && load.range.start <= gap.range.start
                && taken(gap).end <= load.range.end
        };
        taken(gap).end <= gap.range.end && segments.iter().any(holds_it)
    };
    let index = gaps.iter().position(has_room)?;
    let FreedRange { range, cut } = &gaps[index];
    let place = taken(&gaps[index]);
    let before = FreedRange { range: range.start..place.start, cut: 0 };
    let after = FreedRange { range: place.end..range.end, cut: (*cut).min((range.end - place.end) / unit * unit) };
    gaps.splice(index..=index, [before, after]);
    Some(place.start)
}

fn split(segments: &mut Vec<Segment>, gap: &Range<usize>) {
    let is_around = |load: &Segment| load.is(elf::PT_LOAD) && load.range.contains(&gap.start);
    let Some(index) = segments.iter().position(is_around) else { return };
    let head = &mut segments[index];
    let tail = Segment { range: gap.end..head.range.end, address: head.bias().wrapping_add(gap.end), ..head.clone() };
    (head.range.end, head.zeros) = (gap.start, 0);
    if !tail.range.is_empty() {
        segments.insert(index + 1, tail);
    }
}
