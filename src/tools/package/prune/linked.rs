//! Prunes a linked ELF file, which is a program or a shared library.
//!
//! Each container of device images is handed to its runtime by a *registration record*, which points at it. The pruned
//! containers move to the front of their section, and the records' pointers are changed to follow them.
//!
//! A container that anything other than a record may point at is *pinned*: it keeps its address, and the whole range
//! that it occupied stays in memory.
//!
//! To *prune* is to drop the images for unwanted GPUs, which the `Editor` does inside one container: a fatbin, a HIP
//! bundle or an offload binary. `rewrite` calls [`prune`], and gets the new file with the layout to check it against. A
//! *slot* is one container with its old and its new position.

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
        container::{self, Container, ImageLabel},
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

/// The size of a pointer in the host file.
const POINTER_SIZE: usize = 8;
/// The offset of the pointer in a record of CUDA or HIP (`__fatBinC_Wrapper_t`), after its magic number and version.
const FAT_BINARY_POINTER_OFFSET: usize = 8;
/// The size of an item in OpenMP's list of images (`__tgt_device_image`), which starts with `ImageStart` and
/// `ImageEnd`.
const TGT_DEVICE_IMAGE_SIZE: usize = 4 * POINTER_SIZE;

/// The images of one OpenMP record. Each has the index of its container's slot, and the old offsets of its code.
type OpenMpList = Vec<(usize, Range<usize>)>;

/// A pruned program or library.
pub(super) struct PrunedLinkedFile<'a> {
    pub(super) content: Pieces<'a>,
    /// The layout that the new file is checked against.
    pub(super) expected: ExpectedLayout<'a>,
    /// The bytes that were freed, but stay in the file as zeros.
    pub(super) zeroed: usize,
}

/// A container of the file, and what becomes of it.
struct ContainerSlot<'a> {
    /// The bytes that the container occupied in the old file.
    old: Range<usize>,
    /// The target and format of each image in the container.
    labels: Vec<ImageLabel>,
    /// The section of containers that this container lies in, or `None` if it lies among other data.
    section: Option<Range<usize>>,
    container: Container,
    /// The container's new bytes. They are empty for an OpenMP image that is dropped.
    content: Pieces<'a>,
    alignment: usize,
    is_pinned: bool,
    /// The container's new place, counted as an offset in the old file.
    new_start: usize,
}

impl ContainerSlot<'_> {
    fn new_range(&self) -> Range<usize> {
        self.new_start..self.new_start + self.content.len()
    }

    /// Returns where an offset inside the container is once the container has moved.
    fn moved(&self, offset: usize) -> usize {
        self.new_start + (offset - self.old.start)
    }
}

/// The containers of the file, in the order of their offsets.
struct ContainerSlots<'a>(Vec<ContainerSlot<'a>>);

/// Prunes the linked ELF file in `bytes`, which has these images and registration records.
pub(super) fn prune<'a>(
    editor: Editor<'_, 'a>,
    origin: &Origin,
    bytes: &'a [u8],
    images: &[FoundImage<'a>],
    records: &Records,
) -> Result<PrunedLinkedFile<'a>> {
    let file = LinkedElf::parse(bytes)?;
    let mut slots = ContainerSlots::find(&file, bytes, images, records, editor.arena)?;
    let mut spans: Vec<Range<usize>> = slots.0.iter().map(ContainerSlot::span).collect();
    spans.dedup();
    let references = file.references(&spans)?;
    slots.pin(records, &references);
    slots.prune_fat_binaries(editor, origin, bytes)?;
    let lists = slots.prune_openmp(editor, &records.openmp);

    let mut changes = LinkedChanges::default();
    for section in slots.0.chunk_by_mut(|left, right| left.span() == right.span()) {
        let header_room = file.lead_wanted(&section[0].span(), spans.len());
        changes.contents.push(repack_section(section, header_room)?);
    }
    changes.moves = slots.0.iter().map(|slot| (slot.old.clone(), slot.new_range())).collect();

    let mut record_targets = Vec::new();
    let mut redirect = |pointer_offset: usize, target: Option<usize>| {
        if let Some(pointer) = references.pointers.get(&pointer_offset) {
            changes.pointers.push((pointer, target));
        }
    };
    for (pointer_offset, target) in records.fat_binaries.iter().filter_map(pointer_and_target) {
        let target = slots.at(target).map_or(target, |index| slots.0[index].moved(target));
        redirect(pointer_offset, Some(target));
        record_targets.push(target);
    }
    // A record whose list could not be followed has an empty one here, and is left as it is.
    let rewritten_lists = || records.openmp.iter().zip(&lists).filter(|(_, list)| !list.is_empty());
    for (record, list) in rewritten_lists() {
        let mut new_bounds =
            list.iter().map(|(index, code)| [code.start, code.end].map(|bound| slots.0[*index].moved(bound)));
        record_targets.extend(new_bounds.clone().flatten());
        // The images that stay fill the first items. The other items are cleared, so that they point at nothing.
        for [start_pointer, end_pointer] in image_pointers(record) {
            let bounds = new_bounds.next();
            redirect(start_pointer, bounds.map(|[start, _]| start));
            redirect(end_pointer, bounds.map(|[_, end]| end));
        }
    }
    let image_counts =
        rewritten_lists().filter_map(|(record, list)| Some((record.offset, list.len().try_into().ok()?)));
    changes.counts.extend(image_counts);

    let content = file.edit(changes)?;
    let shrinkage = bytes.len().saturating_sub(content.len());
    let zeroed = slots.freed_size().saturating_sub(shrinkage);
    let staying = slots.0.iter().filter(|slot| slot.content.len() > 0);
    let moves = staying.map(|slot| (slot.old.start, slot.new_start)).collect();
    let expected = ExpectedLayout { old: file, moves, record_targets, has_openmp: !lists.is_empty() };
    Ok(PrunedLinkedFile { content, zeroed, expected })
}

/// Returns the sections whose containers a runtime can see, in the order of the file.
fn loaded_sections<'a>(file: &LinkedElf<'_>, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<Range<usize>>> {
    let mut sections = read::device_sections(bytes, arena)?;
    sections.retain(|section| {
        let is_loaded = matches!(section.role, SectionRole::Finished | SectionRole::NvccRelocatable);
        is_loaded && section.has_containers() && file.address_of(section.offset).is_some()
    });
    sections.sort_by_key(|section| section.offset);
    Ok(sections.iter().map(|section| section.offset..section.offset + section.bytes.len()).collect())
}

/// Returns the offset of a CUDA or HIP record's pointer, and the offset of the fat binary that it points at.
fn pointer_and_target(record: &FatBinaryRecord) -> Option<(usize, usize)> {
    Some((record.offset + FAT_BINARY_POINTER_OFFSET, record.target()?))
}

/// Returns the offsets of the pointers to the start and to the end of each image of an OpenMP record.
fn image_pointers(record: &OpenMpRecord) -> impl Iterator<Item = [usize; 2]> {
    (record.list..).step_by(TGT_DEVICE_IMAGE_SIZE).take(record.images.len()).map(|item| [item, item + POINTER_SIZE])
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
            alignment: 1 << (POINTER_SIZE | start).trailing_zeros(),
            new_start: start,
        })
    }

    /// Returns the range within which the container is laid out: its section, or its own bytes if it lies among other
    /// data.
    fn span(&self) -> Range<usize> {
        self.section.as_ref().unwrap_or(&self.old).clone()
    }

    fn is_offload_binary(&self) -> bool {
        self.container == Container::OffloadBinary
    }
}

impl<'a> ContainerSlots<'a> {
    /// Finds the containers that may be changed. A container among other data is one of them only if a record leads to
    /// it. Without a record, the program's code may know its size.
    fn find(
        file: &LinkedElf<'_>,
        bytes: &'a [u8],
        images: &[FoundImage<'a>],
        records: &Records,
        arena: &'a Arena,
    ) -> Result<Self> {
        let mut slots = Vec::new();
        for section in loaded_sections(file, bytes, arena)? {
            container::for_each(&bytes[section.clone()], |start| {
                let slot = ContainerSlot::read(bytes, section.start + start, Some(section.clone()), arena)?;
                Ok(slots.push_mut(slot).old.len())
            })?;
        }
        let recorded: HashSet<usize> = records.fat_binaries.iter().filter_map(FatBinaryRecord::target).collect();
        for container in images.chunk_by(|left, right| left.container_offset == right.container_offset) {
            let start = container[0].container_offset;
            if container[0].place == ImagePlace::Searched && recorded.contains(&start) {
                slots.push(ContainerSlot::read(bytes, start, None, arena)?);
            }
        }
        slots.sort_by_key(|slot| slot.old.start);
        Ok(Self(slots))
    }

    /// Returns the index of the slot that holds this offset of the old file.
    fn at(&self, offset: usize) -> Option<usize> {
        self.overlapping(offset..offset + 1).next()
    }

    /// Returns the indices of the slots that overlap this range of the old file.
    fn overlapping(&self, range: Range<usize>) -> Range<usize> {
        self.0.partition_point(|slot| slot.old.end <= range.start)
            ..self.0.partition_point(|slot| slot.old.start < range.end)
    }

    /// Returns the number of bytes that the containers no longer need, padding included.
    fn freed_size(&self) -> usize {
        let freed_in = |slot: &ContainerSlot<'_>| {
            let old_room = slot.old.len().next_multiple_of(slot.alignment);
            let new_room = slot.content.len().next_multiple_of(slot.alignment);
            old_room.saturating_sub(new_room)
        };
        self.0.iter().map(freed_in).sum()
    }

    /// Pins each container that cannot safely move. A container may move only if a record leads to it, and nothing else
    /// refers to it.
    fn pin(&mut self, records: &Records, references: &References) {
        // These are the offsets of the records' pointers that can follow a move, and the slots that they lead to.
        let mut record_pointers = HashSet::default();
        let mut recorded_slots = HashSet::default();
        let mut fixed_targets = references.fixed.clone();
        for (pointer_offset, target) in records.fat_binaries.iter().filter_map(pointer_and_target) {
            if references.pointers.contains_key(&pointer_offset)
                && let Some(index) = self.at(target)
                && self.0[index].old.start == target
            {
                record_pointers.insert(pointer_offset);
                recorded_slots.insert(index);
            }
        }
        for record in &records.openmp {
            let can_be_redirected =
                |offset| references.pointers.get(&offset).is_some_and(|pointer| pointer.can_be_redirected());
            match self.listed(record) {
                Some(list) if image_pointers(record).flatten().all(can_be_redirected) => {
                    record_pointers.extend(image_pointers(record).flatten());
                    recorded_slots.extend(list.into_iter().map(|(index, _)| index));
                }
                // A list that cannot be rewritten as a whole keeps all its images where they are.
                _ => fixed_targets.extend(record.images.iter().flatten().cloned()),
            }
        }

        // A reference that is no record's pointer would not follow a move.
        let other_pointers = references.pointers.iter().filter(|(offset, _)| !record_pointers.contains(*offset));
        fixed_targets.extend(other_pointers.map(|(_, pointer)| pointer.target..pointer.target + 1));
        for range in fixed_targets {
            self.overlapping(range).for_each(|index| self.0[index].is_pinned = true);
        }
        // If no record leads to a container, something that was not found must point at it.
        for (index, slot) in self.0.iter_mut().enumerate() {
            slot.is_pinned |= !recorded_slots.contains(&index);
        }
    }

    /// Returns the images of an OpenMP record, or `None` if one of them does not lie within an offload binary's slot.
    fn listed(&self, record: &OpenMpRecord) -> Option<OpenMpList> {
        let place = |code: &Range<usize>| {
            let holds = |&index: &usize| {
                self.0[index].is_offload_binary() && (code.start..=self.0[index].old.end).contains(&code.end)
            };
            Some((self.at(code.start).filter(holds)?, code.clone()))
        };
        record.images.iter().map(|code| place(code.as_ref()?)).collect()
    }

    /// Gives each fatbin and bundle its pruned content, on all cores.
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

    /// Empties each offload binary that can move and has no image that stays. Returns what is left of each record's
    /// list, which is nothing for a list that cannot be followed.
    fn prune_openmp(&mut self, editor: Editor<'_, '_>, records: &[OpenMpRecord]) -> Vec<OpenMpList> {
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

/// Gives the containers of one section their new places, and returns the section's new content.
///
/// The first `header_room` bytes are wanted for more program headers. They are left free if no pinned container is in
/// the way, and at least a page is freed all the same.
fn repack_section<'a>(slots: &mut [ContainerSlot<'a>], header_room: usize) -> Result<NewContent<'a>> {
    let span = slots[0].span();
    let pinned = slots.iter().filter(|slot| slot.is_pinned);
    if pinned.clone().any(|slot| slot.content.len() > slot.old.len()) {
        return Err(edit::grown());
    }
    let pinned: Vec<Range<usize>> = pinned.map(|slot| slot.old.clone()).collect();
    let is_header_room_free =
        header_room > 0 && pinned.first().is_none_or(|first| first.start >= span.start + header_room);
    let has_header_room =
        is_header_room_free && assign_offsets(slots, span.start + header_room, &pinned) + SMALLEST_PAGE <= span.end;
    if !has_header_room {
        assign_offsets(slots, span.start, &pinned);
    }

    let mut order: Vec<&ContainerSlot<'a>> = slots.iter().filter(|slot| slot.content.len() > 0).collect();
    order.sort_by_key(|slot| slot.new_start);
    let start = order.first().filter(|_| has_header_room).map_or(span.start, |first| first.new_start);
    let mut bytes = Pieces::default();
    for slot in order {
        bytes.push_zeros((slot.new_start - start).checked_sub(bytes.len()).ok_or_else(edit::grown)?);
        bytes.append(slot.content.clone());
    }
    bytes.push_zeros(pinned.last().map_or(0, |last| (last.end - start).saturating_sub(bytes.len())));
    Ok(NewContent { lead: start - span.start, range: span, bytes })
}

/// Lays the containers out from `start` on, around the pinned ones, and returns the end of the last.
fn assign_offsets(slots: &mut [ContainerSlot<'_>], start: usize, pinned: &[Range<usize>]) -> usize {
    let mut end = start;
    let mut pinned_ahead = pinned.iter().peekable();
    for slot in slots.iter_mut().filter(|slot| !slot.is_pinned) {
        let size = slot.content.len();
        while let Some(passed) = pinned_ahead.next_if(|next| end.next_multiple_of(slot.alignment) + size > next.start) {
            end = passed.end;
        }
        slot.new_start = end.next_multiple_of(slot.alignment);
        end = slot.new_start + size;
    }
    pinned.last().map_or(end, |last| end.max(last.end))
}
