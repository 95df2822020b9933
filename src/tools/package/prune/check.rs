//! Reads a pruned file back as its loader and its runtime would, and compares it with the original and the plan.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet, quality::FixedState};
use rayon::prelude::*;

use super::plan::PrunePlan;
use crate::{
    base::{Diagnostic, Error, ErrorKind, ImageFormat, Phrase, Result, Target},
    format::{
        container::{ImageReader, Storage},
        host::{edit::linked::LinkedElf, read},
        images::{FoundImage, Leaf},
    },
    tools::loading::Requirement,
};

/// A file that has passed the check.
pub(super) struct Checked<'a> {
    pub(super) leaves: Vec<Leaf<'a>>,
    /// The stored bytes of the images that the user did not want, and that are still there.
    pub(super) size_stayed: u64,
}

/// Where things must be in a pruned program or library. Places are offsets in the old file, which tell the address.
pub(super) struct ExpectedLayout<'a> {
    pub(super) old: LinkedElf<'a>,
    /// The old and the new start of each container that stays.
    pub(super) moves: Vec<(usize, usize)>,
    /// The targets of the records' pointers: those of CUDA and HIP, then the bounds of OpenMP's images.
    pub(super) leads: Vec<usize>,
    pub(super) has_openmp: bool,
}

/// A hash of an image's target and content.
type Fingerprint = u64;

/// The new file must hold every image that the plans keep, and nothing but images of the old file. The plans have been
/// held to the model, so each chosen GPU then gets all that it got before. A linked file comes with its `layout` and bytes.
pub(super) fn read_back<'n>(
    old: &[Leaf<'_>],
    plans: &[PrunePlan],
    new: Vec<Result<Leaf<'n>>>,
    layout: Option<(&ExpectedLayout<'_>, &[u8])>,
    storage: Option<Storage>,
) -> Result<Checked<'n>> {
    let failed = |fault: String| {
        Error::new(ErrorKind::Check, "the pruned file failed its check, and was not written").note(fault)
    };
    let new: Vec<Leaf<'n>> = new.into_iter().collect::<Result<_>>().map_err(|error| failed(error.to_string()))?;
    let old_images: Vec<&FoundImage<'_>> = old.iter().flat_map(|leaf| &leaf.images).collect();
    let new_images: Vec<&FoundImage<'_>> = new.iter().flat_map(|leaf| &leaf.images).collect();
    let is_recoded = storage.is_some() || old_images.iter().any(|image| image.stored.stored_bytes().is_none());
    let targets: HashSet<&Target> = new_images.iter().map(|image| &image.stored.target).collect();
    let old_prints = fingerprints(&old_images, &targets, is_recoded);
    let new_prints = fingerprints(&new_images, &targets, is_recoded);

    // Each image of the new file is paired with one of the old file, and with one that had to stay before any other.
    let mut unpaired: HashMap<Option<Fingerprint>, usize> = HashMap::default();
    new_prints.iter().for_each(|&print| *unpaired.entry(print).or_default() += 1);
    let mut pair = |print| unpaired.get_mut(&print).filter(|count| **count > 0).map(|count| *count -= 1).is_some();
    let fates = plans.iter().flat_map(|plan| plan.kept.iter().zip(&plan.wanted));
    let (planned, others): (Vec<_>, Vec<_>) =
        old_images.iter().zip(&old_prints).zip(fates).partition(|(_, (kept, _))| **kept);
    let mut size_stayed = 0;
    for ((image, &print), (&is_kept, &is_wanted)) in planned.into_iter().chain(others) {
        let is_there = pair(print);
        if is_kept && !is_there {
            return Err(failed(format!(
                "an image for {} would be missing, or differ from its original",
                image.stored.target
            )));
        }
        if is_there && !is_wanted {
            size_stayed += image.stored.stored_size;
        }
    }
    if unpaired.values().any(|&count| count > 0) {
        return Err(failed("an image would differ from its original".to_owned()));
    }

    if let Some((layout, written)) = layout {
        let containers = [by_container(&old_images, &old_prints), by_container(&new_images, &new_prints)];
        if let Some(fault) = layout.fault(written, &containers).unwrap_or_else(|error| Some(error.to_string())) {
            return Err(failed(fault));
        }
    }
    Ok(Checked { leaves: new, size_stayed })
}

/// The fingerprint of each image that has one of the `targets`. The stored bytes tell the content, unless the images are
/// `recoded`: compressed in another way, or together with others than before.
fn fingerprints(images: &[&FoundImage<'_>], targets: &HashSet<&Target>, is_recoded: bool) -> Vec<Option<Fingerprint>> {
    let of_container = |images: &[&FoundImage<'_>]| {
        let mut reader = ImageReader::default();
        let of_image = |image: &&FoundImage<'_>| {
            let stored = &image.stored;
            targets.get(&stored.target)?;
            // An image that cannot be decompressed can still be copied.
            let plain = is_recoded.then(|| reader.read(stored).ok()).flatten();
            let content = plain.as_deref().or(stored.stored_bytes()).unwrap_or_default();
            // A fatbin counts padding as part of a plain cubin.
            let length = content.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            Some(FixedState::default().hash_one((&stored.target, &content[..length])))
        };
        images.iter().map(of_image).collect::<Vec<_>>()
    };
    images
        .par_chunk_by(|one, other| one.container_offset == other.container_offset)
        .flat_map_iter(of_container)
        .collect()
}

type Containers = HashMap<usize, Vec<Option<Fingerprint>>>;

fn by_container(images: &[&FoundImage<'_>], prints: &[Option<Fingerprint>]) -> Containers {
    let mut containers = Containers::default();
    images
        .iter()
        .zip(prints)
        .for_each(|(image, &print)| containers.entry(image.container_offset).or_default().push(print));
    containers
}

impl ExpectedLayout<'_> {
    fn fault(&self, written: &[u8], [old_containers, new_containers]: &[Containers; 2]) -> Result<Option<String>> {
        let new = LinkedElf::parse(written)?;
        if !new.is_loaded_like(&self.old) {
            return Ok(Some("a section or segment would get another address".to_owned()));
        }
        if !self.has_records(&new, written)? {
            return Ok(Some("a registration record would lead to another place".to_owned()));
        }
        let is_in_its_place = |&(old_start, new_start): &(usize, usize)| {
            let Some(start) = self.offset_in(&new, new_start) else { return false };
            let had = old_containers.get(&old_start).map_or(&[][..], Vec::as_slice);
            new_containers.get(&start).into_iter().flatten().all(|print| had.contains(print))
        };
        Ok((!self.moves.iter().all(is_in_its_place)).then(|| "a fat binary would take another's place".to_owned()))
    }

    fn offset_in(&self, new: &LinkedElf<'_>, place: usize) -> Option<usize> {
        new.offset_of(self.old.address_of(place)?)
    }

    fn has_records(&self, new: &LinkedElf<'_>, written: &[u8]) -> Result<bool> {
        let leads = self.leads.iter().filter(|_| self.has_openmp);
        let mut starts: Vec<usize> = leads.filter_map(|&lead| self.offset_in(new, lead)).collect();
        starts.sort_unstable();
        let records = read::records(written, &starts)?.unwrap_or_default();
        let bounds = records.openmp.iter().flat_map(|record| record.images.iter().flatten());
        let leads = records.fat_binaries.iter().filter_map(|record| record.target());
        let leads: Vec<usize> = leads.chain(bounds.flat_map(|code| [code.start, code.end])).collect();
        // An end is known by its last byte, since the next one in the file may be loaded elsewhere.
        let is_same = |(&now, &was): (&usize, &usize)| {
            let agrees =
                |back| new.address_of(now.saturating_sub(back)) == self.old.address_of(was.saturating_sub(back));
            agrees(0) || agrees(1)
        };
        Ok(leads.len() == self.leads.len() && leads.iter().zip(&self.leads).all(is_same))
    }
}

/// A warning for each vendor whose older drivers could load the `old` images, but not the `new` ones.
pub(super) fn newer_drivers_needed(old: &[Leaf<'_>], new: &[Leaf<'_>]) -> Result<Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    for (machine_code, is_rocm) in [(ImageFormat::Cubin, false), (ImageFormat::Hsaco, true)] {
        let for_compression = |leaves: &[Leaf<'_>]| {
            let all = leaves
                .iter()
                .flat_map(|leaf| &leaf.images)
                .filter_map(|image| Requirement::of_compression(&image.stored));
            all.filter(|requirement| requirement.is_rocm == is_rocm).max()
        };
        let Some(needed) = for_compression(new) else { continue };
        let sample =
            new.iter().flat_map(|leaf| &leaf.images).map(|image| &image.stored).find(|it| it.format() == machine_code);
        let for_code = sample.map(|image| image.read().map(|plain| Requirement::of_code(image, &plain))).transpose()?;
        if for_compression(old).max(for_code.flatten()).is_none_or(|before| before.release < needed.release) {
            let cure = if is_rocm { Phrase::DoNotCompress } else { Phrase::CompressWithLz4 };
            let warning = Diagnostic::new(format!("the file now needs {needed} or later, for {}", needed.cause));
            warnings.push(warning.advise(cure));
        }
    }
    Ok(warnings)
}
