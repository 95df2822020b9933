//! Follows each registration record to its device code.
//!
//! A registration record is the data that a program hands to its runtime when it starts. CUDA's and HIP's point at one
//! fat binary, and OpenMP's at a list of images. A runtime never looks at sections, so it gets only what a record
//! points at.
//!
//! `verify` runs this check on each host file, and the findings go to its `Examination`. The *inventory* has the file's
//! records and images. A *container* is a fatbin, a HIP bundle or an offload binary. A *finished* image is in a section
//! for the runtime, and not for a later link.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{OpenedImage, examine::Examination};
use crate::{
    base::{Arena, Error, OffloadKind, Result, text},
    format::{
        container::{self, Container},
        host::read::{FatBinaryRecord, OpenMpRecord, PointerDestination, SectionRole},
        images::{FoundImage, ImagePlace},
    },
    tools::loading::{Inventory, Loader, openmp_images_by_start},
};

/// The advice that goes with each problem of a record.
const RELINK_ADVICE: &str = "link it again; if a tool edits the file after the link, check that step";

/// Reports the records that lead to no device code. For the runtimes that are `registered`, it also reports the images
/// that no record leads to, and marks them as not reached.
pub(super) fn check<'a>(
    host: &'a [u8],
    registered: &BTreeSet<OffloadKind>,
    inventory: &Inventory<'_, '_>,
    images: &mut [OpenedImage],
    arena: &'a Arena,
    examination: &mut Examination<'_, '_>,
) -> Result<()> {
    let Some(records) = &inventory.records else { return Ok(()) };
    let parsed: HashSet<usize> = inventory.images.iter().map(|image| image.container_offset).collect();
    // This holds the offsets of the containers that a record leads to.
    let mut reached = HashSet::default();
    // These are the runtimes whose records are known. A CUDA or HIP program with no record may build one while it runs.
    let mut followed = BTreeSet::from([OffloadKind::OpenMp]);
    // Only the first faulty record of each runtime is reported.
    let mut faulty = BTreeSet::new();
    for record in &records.fat_binaries {
        match follow_record(record, host, &parsed, arena) {
            Ok(Some(start)) => {
                examination.verdict.records_followed += 1;
                followed.insert(record.kind);
                reached.insert(start);
            }
            Err(fault) if record.is_declared && faulty.insert(record.kind) => {
                report(record.kind, record.offset, &fault, examination);
            }
            _ => {}
        }
    }
    let by_start = openmp_images_by_start(inventory.images);
    for record in &records.openmp {
        match check_openmp_list(record, &by_start, inventory.images) {
            Ok(()) => examination.verdict.records_followed += 1,
            Err(fault) if faulty.insert(OffloadKind::OpenMp) => {
                report(OffloadKind::OpenMp, record.offset, &fault, examination)
            }
            Err(_) => {}
        }
    }
    let lists = inventory.fat_binaries.iter().filter(|fat_binary| fat_binary.loader == Loader::OpenMp);
    reached.extend(lists.flat_map(|list| &list.images).map(|&image| inventory.images[image].container_offset));

    for &kind in registered.iter().filter(|kind| followed.contains(kind) && !faulty.contains(kind)) {
        report_unreached(kind, &reached, inventory, images, examination);
    }
    Ok(())
}

/// Marks the finished images of one runtime that no record leads to, and reports them if they may have kernels. An
/// image among the program's other data is passed over, since the program may load it by hand.
fn report_unreached(
    kind: OffloadKind,
    reached_containers: &HashSet<usize>,
    inventory: &Inventory<'_, '_>,
    images: &mut [OpenedImage],
    examination: &mut Examination<'_, '_>,
) {
    let mut lost = Vec::new();
    for (image, found) in images.iter_mut().zip(inventory.images) {
        let should_be_reached =
            image.kind == Some(kind) && image.role == SectionRole::Finished && image.place == ImagePlace::Declared;
        if should_be_reached && !reached_containers.contains(&found.container_offset) {
            image.is_reached = false;
            if image.may_have_kernels() {
                lost.push(found);
            }
        }
    }
    if let Some(first) = lost.first() {
        let targets = text::some_of(lost.iter().map(|image| &image.stored.target).collect::<BTreeSet<_>>());
        let problem = Error::damaged(format!("no registration record leads to the {kind} code for {targets}"));
        examination.problem(problem.at(first.container_offset).help(RELINK_ADVICE).diagnostic().clone());
    }
}

/// Reports the record at this offset of the file. `fault` completes the sentence that says what is wrong with it.
fn report(kind: OffloadKind, offset: usize, fault: &str, examination: &mut Examination<'_, '_>) {
    let problem = Error::damaged(format!("the record that registers {kind} code {fault}"));
    examination.problem(problem.at(offset).help(RELINK_ADVICE).diagnostic().clone());
}

/// Returns where a record's fat binary starts, or `None` if it is in another file. The error says what is wrong with
/// the record. The containers at the `parsed` offsets are known to be sound.
fn follow_record<'a>(
    record: &FatBinaryRecord,
    host: &'a [u8],
    parsed: &HashSet<usize>,
    arena: &'a Arena,
) -> Result<Option<usize>, String> {
    let wanted = if record.kind == OffloadKind::Cuda { Container::Fatbin } else { Container::Bundle };
    // A container without images is not among the parsed ones, so it is parsed here.
    let is_sound = |start: usize| {
        container::recognise(&host[start..]) == Some(wanted)
            && (parsed.contains(&start) || container::parse_one(&host[start..], arena).is_ok())
    };
    match record.destination {
        None => Err("has a magic number or version that the runtime does not know".to_owned()),
        Some(PointerDestination::Elsewhere) => Ok(None),
        Some(PointerDestination::Nowhere) => Err("points at nothing in the file".to_owned()),
        Some(PointerDestination::To(start)) if is_sound(start) => Ok(Some(start)),
        Some(PointerDestination::To(start)) => Err(format!("points at offset {start:#x}, where no {wanted} starts")),
    }
}

/// Says what is wrong with the record's list of images, if anything is.
fn check_openmp_list(
    record: &OpenMpRecord,
    by_start: &HashMap<usize, Vec<usize>>,
    images: &[FoundImage<'_>],
) -> Result<(), String> {
    for (position, code) in record.images.iter().enumerate() {
        let found = code.as_ref().and_then(|code| Some((code, by_start.get(&code.start)?)));
        let (code, indices) = found.ok_or_else(|| format!("points at no image in its item {position}"))?;
        for image in indices.iter().map(|&index| &images[index].stored) {
            if (code.end as u64) < (image.offset as u64).saturating_add(image.stored_size) {
                return Err(format!("leaves out the end of the image for {}", image.target));
            }
        }
    }
    Ok(())
}
