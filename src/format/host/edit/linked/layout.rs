//! Plans how freed pages are cut out of a linked ELF file, while all addresses stay as they are.
//!
//! A segment is split in two around the pages that leave it. Each split needs one more program header, for which
//! [`HeaderRoom`] finds the room.
//!
//! The pages were freed by pruning, which removes the device code for unwanted GPUs. The parent module passes in the
//! freed ranges, and gets back splices, each of which is a range of the old file and the bytes that replace it. To cut
//! bytes is to remove them from the file. To make room for the headers, sections near the start are shifted by a few
//! bytes, or evicted, which means moved into a freed range. A segment's `bias` is its address less its file offset, and
//! its `zeros` are `p_memsz` less `p_filesz`.

use std::ops::Range;

use object::{LittleEndian as Le, elf, pod};

use super::{
    ElfHeader, InstructionSet, LinkedElf, Segment, Splice,
    header_room::{self, HeaderRoom},
};
use crate::base::{Pieces, Result};

/// The smallest page that any system uses.
pub(crate) const SMALLEST_PAGE: usize = 4 << 10;
/// The largest page that Linux uses on AArch64.
const ARM_PAGE: usize = 64 << 10;

/// A gap, which is a range of bytes that nothing uses any more. Its last `cut` bytes leave the file, and the others
/// become zeros.
struct FreedRange {
    range: Range<usize>,
    cut: usize,
}

/// Sections that get another place, and with it another address, to make room for the program headers.
pub(super) struct SectionMove {
    pub(super) old: Range<usize>,
    pub(super) new_start: usize,
}

/// The plan of the new file. All places in it are offsets in the old file.
pub(super) struct ShrunkLayout {
    gaps: Vec<FreedRange>,
    /// The segments after the splits.
    pub(super) segments: Vec<Segment>,
    /// The range that is written anew. It starts with the program headers.
    pub(super) head: Range<usize>,
    pub(super) moves: Vec<SectionMove>,
}

impl ShrunkLayout {
    /// Plans the file without the `freed` ranges. Whatever cannot be cut out of them becomes zeros.
    pub(super) fn new(file: &LinkedElf<'_>, freed: Vec<Range<usize>>) -> Result<Self> {
        // A program may find data that was appended to it by its offset in the file, so such a file keeps its length.
        let with_cuts = if file.has_appended_data() { None } else { Self::with_cuts(file, freed.clone())? };
        Ok(with_cuts.unwrap_or_else(|| Self {
            gaps: freed.into_iter().map(|range| FreedRange { range, cut: 0 }).collect(),
            segments: file.segments.clone(),
            head: file.program_headers.clone(),
            moves: Vec::new(),
        }))
    }

    /// Plans a file from which whole pages are cut. Returns `None` if nothing can be cut.
    fn with_cuts(file: &LinkedElf<'_>, mut freed: Vec<Range<usize>>) -> Result<Option<Self>> {
        let mut segments = file.segments.clone();
        if let Some(range) = remove_header_segment(file, &mut segments) {
            freed.push(range);
        }

        let Some(granularity) = cut_granularity(file) else { return Ok(None) };
        let with_whole_pages = |range: Range<usize>| FreedRange {
            cut: if can_cut(&segments, &range) { range.len() / granularity * granularity } else { 0 },
            range,
        };
        let mut gaps: Vec<FreedRange> = widened(file, freed).into_iter().map(with_whole_pages).collect();
        if gaps.iter().all(|gap| gap.cut == 0) {
            return Ok(None);
        }
        let count = segments.len() + gaps.iter().filter(|gap| gap.cut > 0 && splits(&segments, &gap.range)).count();
        let Some(room) = HeaderRoom::find(file, count)? else { return Ok(None) };
        let mut moves = Vec::new();
        if !room.shifted.is_empty() {
            moves.push(SectionMove { old: room.shifted.clone(), new_start: room.shifted.start + room.distance });
        }
        if !room.evicted.is_empty() {
            let Some(new_start) = take_from_a_gap(&mut gaps, &segments, &room.evicted, granularity) else {
                return Ok(None);
            };
            moves.push(SectionMove { old: room.evicted.clone(), new_start });
        }
        for gap in gaps.iter().filter(|gap| gap.cut > 0) {
            split(&mut segments, &gap.range);
        }

        let old_table = &file.program_headers;
        let table =
            size_of::<ElfHeader>()..size_of::<ElfHeader>() + segments.len() * size_of::<elf::ProgramHeader64<Le>>();
        let head_end = [table.end, room.end(), if old_table.start == table.start { old_table.end } else { 0 }];
        let head = table.start..head_end.into_iter().fold(0, usize::max);
        move_other_segments(file, &mut segments, &table, &room);
        Ok(gaps.iter().any(|gap| gap.cut > 0).then_some(Self { gaps, segments, head, moves }))
    }

    /// Returns the offset in the new file of the byte at `old`.
    pub(super) fn offset(&self, old: usize) -> usize {
        old - self.gaps.iter().map(|gap| old.saturating_sub(gap.range.end - gap.cut).min(gap.cut)).sum::<usize>()
    }

    /// Returns the new place of a byte that moves to make room for the program headers, or `None` if the byte stays.
    pub(super) fn relocated(&self, old: usize) -> Option<usize> {
        let section_move = self.moves.iter().find(|section_move| section_move.old.contains(&old))?;
        Some(section_move.new_start + (old - section_move.old.start))
    }

    /// Returns the replacements for the program headers, the relocated sections and the gaps. `contents` has the bytes
    /// of each move.
    pub(super) fn splices<'a>(&self, contents: Vec<Vec<u8>>) -> Vec<Splice<'a>> {
        let headers: Vec<_> = self.segments.iter().map(|segment| self.header(segment)).collect();
        let mut head = pod::bytes_of_slice(&headers).to_vec();
        head.resize(self.head.len(), 0);
        let mut splices = Vec::new();
        for (SectionMove { new_start, .. }, content) in self.moves.iter().zip(contents) {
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

    /// Returns the program header that describes the segment in the new file.
    fn header(&self, segment: &Segment) -> elf::ProgramHeader64<Le> {
        let mut header = segment.header;
        let offset = self.offset(segment.range.start);
        let step = (segment.address as u64).wrapping_sub(header.p_vaddr.get(Le));
        header.p_paddr.set(Le, header.p_paddr.get(Le).wrapping_add(step));
        header.p_vaddr.set(Le, segment.address as u64);
        header.p_offset.set(Le, offset as u64);
        header.p_filesz.set(Le, segment.range.len() as u64);
        header.p_memsz.set(Le, (segment.range.len() + segment.zeros) as u64);
        // A segment's offset and address must agree in the low bits that `p_align` covers. Old linkers ask for 21 bits
        // though a page has 12, so `p_align` is lowered to what still holds.
        if segment.is(elf::PT_LOAD) && offset != segment.range.start {
            header.p_align.set(Le, segment.alignment.min(1 << (segment.range.start - offset).trailing_zeros()) as u64);
        }
        header
    }
}

/// Removes the segment that holds only the program headers, and returns the bytes that this frees. A file that fatlink
/// 0.1.0 has shrunk has that segment.
fn remove_header_segment(file: &LinkedElf<'_>, segments: &mut Vec<Segment>) -> Option<Range<usize>> {
    let old_table = &file.program_headers;
    let holds_only_the_table = |load: &Segment| {
        let is_inside = |range: &Range<usize>| !range.is_empty() && load.range.contains(&range.start);
        load.is(elf::PT_LOAD)
            && load.range.start == old_table.start
            && !file.sections.iter().any(|section| is_inside(&section.range))
    };
    let index = segments.iter().position(holds_only_the_table)?;
    let removed = segments.remove(index);
    Some(old_table.start..old_table.end.max(removed.range.end))
}

/// Points `PT_PHDR` at the new `table` of program headers, and moves the segments of the shifted sections along.
fn move_other_segments(file: &LinkedElf<'_>, segments: &mut [Segment], table: &Range<usize>, room: &HeaderRoom) {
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
}

/// Returns the size that every cut must be a multiple of, so that each segment stays aligned.
fn cut_granularity(file: &LinkedElf<'_>) -> Option<usize> {
    let largest_page = if file.cpu == InstructionSet::Aarch64 { ARM_PAGE } else { SMALLEST_PAGE };
    let needed_alignment = |segment: &Segment| {
        if segment.is(elf::PT_LOAD) { segment.alignment.min(largest_page) } else { segment.alignment }
    };
    file.segments.iter().map(needed_alignment).fold(SMALLEST_PAGE, usize::max).checked_next_power_of_two()
}

/// Returns the `freed` ranges in order, each with the zeros that follow it, and joined where they touch.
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

/// Whether every segment that overlaps the gap can do without it.
fn can_cut(segments: &[Segment], gap: &Range<usize>) -> bool {
    let mut overlapping =
        segments.iter().filter(|segment| segment.range.start < gap.end && gap.start < segment.range.end);
    overlapping.all(|segment| match segment.header.p_type.get(Le) {
        // The table of program headers is written anew in any case.
        elf::PT_PHDR => true,
        // Bytes must stay before the gap, and also after it if zeros follow, since those cannot stand alone.
        elf::PT_LOAD => segment.range.start < gap.start && (segment.zeros == 0 || gap.end < segment.range.end),
        // Other segments, such as RELRO, cannot be split.
        _ => false,
    })
}

/// Whether cutting the gap leaves two parts of one segment, and so needs another program header.
fn splits(segments: &[Segment], gap: &Range<usize>) -> bool {
    segments
        .iter()
        .any(|segment| segment.is(elf::PT_LOAD) && segment.range.start < gap.start && gap.end < segment.range.end)
}

/// Takes the start of a gap for the `evicted` sections, which the loader must be able to read, and gives their new start.
fn take_from_a_gap(
    gaps: &mut Vec<FreedRange>,
    segments: &[Segment],
    evicted: &Range<usize>,
    granularity: usize,
) -> Option<usize> {
    let range_taken_from = |gap: &FreedRange| {
        let start = gap.range.start.next_multiple_of(header_room::ALIGNMENT) + evicted.start % header_room::ALIGNMENT;
        start..start + evicted.len()
    };
    let has_room = |gap: &FreedRange| {
        let is_loaded_by = |load: &Segment| {
            let is_readable = load.header.p_flags.get(Le).0 & elf::PF_R.0 != 0;
            load.is(elf::PT_LOAD)
                && is_readable
                && load.range.start <= gap.range.start
                && range_taken_from(gap).end <= load.range.end
        };
        range_taken_from(gap).end <= gap.range.end && segments.iter().any(is_loaded_by)
    };
    let index = gaps.iter().position(has_room)?;
    let FreedRange { range, cut } = &gaps[index];
    let destination = range_taken_from(&gaps[index]);
    let before = FreedRange { range: range.start..destination.start, cut: 0 };
    let after = FreedRange {
        range: destination.end..range.end,
        cut: (*cut).min((range.end - destination.end) / granularity * granularity),
    };
    gaps.splice(index..=index, [before, after]);
    Some(destination.start)
}

/// Ends the `PT_LOAD` segment around the gap at the gap's start, and adds a segment for any bytes after the gap.
fn split(segments: &mut Vec<Segment>, gap: &Range<usize>) {
    let is_around = |load: &Segment| load.is(elf::PT_LOAD) && load.range.contains(&gap.start);
    let Some(index) = segments.iter().position(is_around) else { return };
    let head = &mut segments[index];
    let tail = Segment { range: gap.end..head.range.end, address: head.bias().wrapping_add(gap.end), ..head.clone() };
    head.range.end = gap.start;
    head.zeros = 0;
    if !tail.range.is_empty() {
        segments.insert(index + 1, tail);
    }
}
