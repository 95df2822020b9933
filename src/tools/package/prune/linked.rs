//! Pruning a linked ELF file.
//!
//! Containers move to the front of their section, and their registration records follow them. One that anything else
//! may point at is pinned: it keeps its place, and all of its old bytes stay in memory.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use foldhash::HashSet;
use rayon::prelude::*;

use super::{
    check::ExpectedLayout,
    editor::{Editor, storage_for},
};
use crate::{
    base::{Arena, Origin, Pieces, Result},
    format::{
        container::{self, Container, Label},
        host::{
            edit::{
                self,
                linked::{LinkedChanges, LinkedElf, NewContent, References, SMALLEST_PAGE},
            },
            read::{self, FatBinaryRecord, OpenMpRecord, Records, SectionRole},
        },
        images::{FoundImage, ImagePlace},
    },
};

const POINTER: usize = 8;
/// An item in OpenMP's list of images has the bounds of the code, and two more pointers.
const OPENMP_ITEM: usize = 4 * POINTER;

/// A pruned program or library.
pub(super) struct Shrunk<'a> {
    pub(super) content: Pieces<'a>,
    pub(super) expected: ExpectedLayout<'a>,
    /// The bytes that were freed, but stay in the file as zeros.
    pub(super) zeroed: usize,
}

/// A container of the file, and what becomes of it.
struct ContainerSlot<'a> {
    old: Range<usize>,
    labels: Vec<Label>,
    /// The section of containers that it lies in. `None` for one among other data.
    section: Option<Range<usize>>,
    container: Container,
    /// It is empty for an OpenMP image that is dropped.
    content: Pieces<'a>,
    alignment: usize,
    is_pinned: bool,
    new_start: usize,
}

impl ContainerSlot<'_> {
    fn new_range(&self) -> Range<usize> {
        self.new_start..self.new_start + self.content.len()
    }

    fn moved(&self, offset: usize) -> usize {
        self.new_start + (offset - self.old.start)
    }
}

/// In the order of the file.
struct ContainerSlots<'a>(Vec<ContainerSlot<'a>>);

pub(super) fn prune<'a>(
    editor: Editor<'_, 'a>,
    origin: &Origin,
    bytes: &'a [u8],
    images: &[FoundImage<'a>],
    records: &Records,
) -> Result<Shrunk<'a>> {
    let file = LinkedElf::parse(bytes)?;
    let mut slots = ContainerSlots::find(&file, bytes, images, records, editor.arena)?;
    let mut spans: Vec<Range<usize>> = slots.0.iter().map(ContainerSlot::span).collect();
    spans.dedup();
    let references = file.references(&spans)?;
    slots.pin(records, &references);
    slots.prune_fat_binaries(editor, origin, bytes)?;
    let lists = slots.prune_openmp(editor, &records.openmp);

    let mut changes = LinkedChanges::default();
    for section in slots.0.chunk_by_mut(|one, other| one.span() == other.span()) {
        let lead = file.lead_wanted(&section[0].span(), spans.len());
        changes.contents.push(pack(section, lead)?);
    }
    let mut leads = Vec::new();
    changes.moves = slots.0.iter().map(|slot| (slot.old.clone(), slot.new_range())).collect();
    let mut redirect = |at: usize, target: Option<usize>| {
        changes.pointers.extend(references.pointers.get(&at).map(|pointer| (pointer, target)));
    };
    for (at, target) in records.fat_binaries.iter().filter_map(lead) {
        let target = slots.at(target).map_or(target, |index| slots.0[index].moved(target));
        redirect(at, Some(target));
        leads.push(target);
    }
    for (record, list) in records.openmp.iter().zip(&lists) {
        let mut codes = list.iter().map(|(index, code)| [code.start, code.end].map(|end| slots.0[*index].moved(end)));
        leads.extend(codes.clone().flatten());
        // An item that is no longer counted must not seem to point at anything.
        for bounds in bounds(record).filter(|_| !list.is_empty()) {
            let code = codes.next();
            (0..2).for_each(|side| redirect(bounds[side], code.map(|code| code[side])));
        }
    }
    let counts = records.openmp.iter().zip(&lists).filter(|(_, list)| !list.is_empty());
    changes.counts.extend(counts.filter_map(|(record, list)| Some((record.offset, list.len().try_into().ok()?))));

    let content = file.edit(changes)?;
    let room = |slot: &ContainerSlot<'_>, length: usize| length.next_multiple_of(slot.alignment);
    let freed = slots.0.iter().map(|slot| room(slot, slot.old.len()).saturating_sub(room(slot, slot.content.len())));
    let zeroed = freed.sum::<usize>().saturating_sub(bytes.len().saturating_sub(content.len()));
    let staying = slots.0.iter().filter(|slot| slot.content.len() > 0);
    let moves = staying.map(|slot| (slot.old.start, slot.new_start)).collect();
    Ok(Shrunk { content, zeroed, expected: ExpectedLayout { old: file, moves, leads, has_openmp: !lists.is_empty() } })
}

/// The sections whose containers a runtime can see, in the order of the file.
fn loaded_sections<'a>(file: &LinkedElf<'_>, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<Range<usize>>> {
    let mut sections = read::device_sections(bytes, arena)?;
    sections.retain(|section| {
        let is_loaded = matches!(section.role, SectionRole::Finished | SectionRole::NvccRelocatable);
        is_loaded && section.has_containers() && file.address_of(section.offset).is_some()
    });
    sections.sort_by_key(|section| section.offset);
    Ok(sections.iter().map(|section| section.offset..section.offset + section.bytes.len()).collect())
}

/// Where a record's pointer is, and what it points at.
fn lead(record: &FatBinaryRecord) -> Option<(usize, usize)> {
    Some((record.offset + POINTER, record.target()?))
}

/// Where the pointers to the start and end of each image are.
fn bounds(record: &OpenMpRecord) -> impl Iterator<Item = [usize; 2]> {
    (record.list..).step_by(OPENMP_ITEM).take(record.images.len()).map(|item| [item, item + POINTER])
}

impl<'a> ContainerSlot<'a> {
    fn read(bytes: &'a [u8], start: usize, section: Option<Range<usize>>, arena: &'a Arena) -> Result<Self> {
        let rest = &bytes[start..section.as_ref().map_or(bytes.len(), |section| section.end)];
        let (images, length) = container::parse_one(rest, arena)?;
        Ok(Self {
            old: start..start + length,
            labels: images.iter().map(|image| image.label()).collect(),
            is_pinned: section.is_none(),
            section,
            container: container::recognise(rest).unwrap_or(Container::OffloadBinary),
            content: rest[..length].into(),
            alignment: 1 << (POINTER | start).trailing_zeros(),
            new_start: start,
        })
    }

    /// The bytes that it shares with the containers that it is packed with.
    fn span(&self) -> Range<usize> {
        self.section.as_ref().unwrap_or(&self.old).clone()
    }

    fn is_offload_binary(&self) -> bool {
        self.container == Container::OffloadBinary
    }
}

impl<'a> ContainerSlots<'a> {
    /// A container among other data gets a slot only if a record leads to it. Otherwise code may know its size.
    fn find(
        file: &LinkedElf<'_>,
        bytes: &'a [u8],
        images: &[FoundImage<'a>],
        records: &Records,
        arena: &'a Arena,
    ) -> Result<Self> {
        let mut slots = Vec::new();
        for section in loaded_sections(file, bytes, arena)? {
            container::each(&bytes[section.clone()], |start| {
                let slot = ContainerSlot::read(bytes, section.start + start, Some(section.clone()), arena)?;
                Ok(slots.push_mut(slot).old.len())
            })?;
        }
        let recorded: HashSet<usize> = records.fat_binaries.iter().filter_map(FatBinaryRecord::target).collect();
        for container in images.chunk_by(|one, other| one.container_offset == other.container_offset) {
            let start = container[0].container_offset;
            if container[0].place == ImagePlace::Searched && recorded.contains(&start) {
                slots.push(ContainerSlot::read(bytes, start, None, arena)?);
            }
        }
        slots.sort_by_key(|slot| slot.old.start);
        Ok(Self(slots))
    }

    fn at(&self, offset: usize) -> Option<usize> {
        self.overlapping(offset..offset + 1).next()
    }

    fn overlapping(&self, range: Range<usize>) -> Range<usize> {
        self.0.partition_point(|slot| slot.old.end <= range.start)
            ..self.0.partition_point(|slot| slot.old.start < range.end)
    }

    /// With no record, something that was not found must point at a container.
    fn pin(&mut self, records: &Records, references: &References) {
        let (mut known, mut recorded, mut fixed) = (HashSet::default(), HashSet::default(), references.fixed.clone());
        for (at, target) in records.fat_binaries.iter().filter_map(lead) {
            if references.pointers.contains_key(&at) && self.at(target).is_some_and(|it| self.0[it].old.start == target)
            {
                known.insert(at);
                recorded.extend(self.at(target));
            }
        }
        for record in &records.openmp {
            let is_free = |at| references.pointers.get(&at).is_some_and(|pointer| pointer.can_be_redirected());
            match self.listed(record) {
                Some(list) if bounds(record).flatten().all(is_free) => {
                    known.extend(bounds(record).flatten());
                    recorded.extend(list.into_iter().map(|(index, _)| index));
                }
                _ => fixed.extend(record.images.iter().flatten().cloned()),
            }
        }
        let unknown = references.pointers.iter().filter(|(at, _)| !known.contains(*at));
        for range in fixed.into_iter().chain(unknown.map(|(_, pointer)| pointer.target..pointer.target + 1)) {
            self.overlapping(range).for_each(|index| self.0[index].is_pinned = true);
        }
        self.0.iter_mut().enumerate().for_each(|(index, slot)| slot.is_pinned |= !recorded.contains(&index));
    }

    /// Each image of a record, and the container that it is in.
    fn listed(&self, record: &OpenMpRecord) -> Option<Vec<(usize, Range<usize>)>> {
        let place = |code: &Range<usize>| {
            let holds = |&index: &usize| {
                self.0[index].is_offload_binary() && (code.start..=self.0[index].old.end).contains(&code.end)
            };
            Some((self.at(code.start).filter(holds)?, code.clone()))
        };
        record.images.iter().map(|code| place(code.as_ref()?)).collect()
    }

    fn prune_fat_binaries(&mut self, editor: Editor<'_, 'a>, origin: &Origin, bytes: &'a [u8]) -> Result<()> {
        let count = self.0.len();
        let done = AtomicUsize::new(0);
        let prune_one = |slot: &mut ContainerSlot<'a>| {
            let start = slot.old.start;
            if editor.plan.drops_from(start) || storage_for(slot.container, editor.request.options.storage).is_some() {
                slot.content = editor.container(bytes, start, start).map_err(|error| error.at(start))?.0.bytes;
            }
            slot.alignment = 1 << (slot.container.format().alignment | start).trailing_zeros();
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            editor.request.report_progress(origin, &format!("{done} of {count} fat binaries done"));
            Ok(())
        };
        let results: Vec<Result<()>> =
            self.0.par_iter_mut().filter(|slot| !slot.is_offload_binary()).map(prune_one).collect();
        results.into_iter().collect()
    }

    /// Gives what stays of each record's list, or nothing for a list that cannot be followed.
    fn prune_openmp(&mut self, editor: Editor<'_, '_>, records: &[OpenMpRecord]) -> Vec<Vec<(usize, Range<usize>)>> {
        for slot in self.0.iter_mut().filter(|slot| slot.is_offload_binary() && !slot.is_pinned) {
            if !slot.labels.iter().any(|label| editor.plan.keeps(slot.old.start, label)) {
                slot.content = Pieces::default();
            }
        }
        let staying = |record| {
            let mut list = self.listed(record).unwrap_or_default();
            list.retain(|&(index, _)| self.0[index].content.len() > 0);
            list
        };
        records.iter().map(staying).collect()
    }
}

/// Gives the containers of one section their places, and gives its new content. The first `lead` bytes are left free if
/// that is possible and some pages are freed all the same.
fn pack<'a>(slots: &mut [ContainerSlot<'a>], lead: usize) -> Result<NewContent<'a>> {
    let span = slots[0].span();
    let pinned = slots.iter().filter(|slot| slot.is_pinned);
    if pinned.clone().any(|slot| slot.content.len() > slot.old.len()) {
        return Err(edit::grown());
    }
    let pinned: Vec<Range<usize>> = pinned.map(|slot| slot.old.clone()).collect();
    let is_lead_free = lead > 0 && pinned.first().is_none_or(|first| first.start >= span.start + lead);
    let has_lead = is_lead_free && place(slots, span.start + lead, &pinned) + SMALLEST_PAGE <= span.end;
    if !has_lead {
        place(slots, span.start, &pinned);
    }

    let mut order: Vec<&ContainerSlot<'a>> = slots.iter().filter(|slot| slot.content.len() > 0).collect();
    order.sort_by_key(|slot| slot.new_start);
    let start = order.first().filter(|_| has_lead).map_or(span.start, |first| first.new_start);
    let mut bytes = Pieces::default();
    for slot in order {
        bytes.push_zeros((slot.new_start - start).checked_sub(bytes.len()).ok_or_else(edit::grown)?);
        bytes.append(slot.content.clone());
    }
    bytes.push_zeros(pinned.last().map_or(0, |last| (last.end - start).saturating_sub(bytes.len())));
    Ok(NewContent { lead: start - span.start, range: span, bytes })
}

/// Lays the containers out from `start` on, around those that are pinned, and gives the end of the last.
fn place(slots: &mut [ContainerSlot<'_>], start: usize, pinned: &[Range<usize>]) -> usize {
    let mut end = start;
    let mut ahead = pinned.iter().peekable();
    for slot in slots.iter_mut().filter(|slot| !slot.is_pinned) {
        let size = slot.content.len();
        while let Some(passed) = ahead.next_if(|next| end.next_multiple_of(slot.alignment) + size > next.start) {
            end = passed.end;
        }
        slot.new_start = end.next_multiple_of(slot.alignment);
        end = slot.new_start + size;
    }
    pinned.last().map_or(end, |last| end.max(last.end))
}
