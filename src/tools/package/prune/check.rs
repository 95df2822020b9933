//! Reads a pruned file back as its loader and its runtime would, and compares it with the original and with the plan.
//!
//! The plan says which images stay. A *leaf* is a file or archive member that holds no further files, and has one plan.
//! In a linked file, the *registration records* that hand each fat binary to its runtime must still point at the same
//! code.
//!
//! To *prune* a file is to drop the device images for unwanted GPUs. `rewrite` calls [`read_back`] before the new file
//! gets its final name. A *container* is a fatbin, a HIP bundle or an offload binary, and an image's *stored* bytes are
//! those in the file, perhaps compressed.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet, quality::FixedState};
use rayon::prelude::*;

use super::plan::PrunePlan;
use crate::{
    base::{Diagnostic, Error, ErrorKind, ImageFormat, Phrase, Result, Target},
    format::{
        container::{ImageReader, Storage},
        host::{edit::linked::LinkedElf, read},
        images::{FoundImage, LeafFile},
    },
    tools::loading::Requirement,
};

/// A file that has passed the check.
pub(super) struct Checked<'a> {
    /// The leaves of the new file.
    pub(super) leaves: Vec<LeafFile<'a>>,
    /// The stored bytes of the images that the user did not want, and that are still there.
    pub(super) size_stayed: u64,
}

/// Where things must be in a pruned program or library.
///
/// Each place is an offset in the old file, even if it is a new place. It stands for the address at which that offset
/// was loaded, since pruning changes offsets but not the addresses of sections.
pub(super) struct ExpectedLayout<'a> {
    /// The file before it was pruned.
    pub(super) old: LinkedElf<'a>,
    /// The old and the new start of each container that stays.
    pub(super) moves: Vec<(usize, usize)>,
    /// The places that the registration records must point at: the fat binaries of CUDA and HIP, and then the start and
    /// end of each OpenMP image.
    pub(super) record_targets: Vec<usize>,
    /// Whether the file has any OpenMP registration record.
    pub(super) has_openmp: bool,
}

/// A hash of an image's target and content.
type Fingerprint = u64;

/// Checks that the new file holds every image that the plans keep, and nothing but images of the old file.
///
/// Each plan was checked against what the chosen GPUs load, so each of them then gets all that it got before. For a
/// linked file, `layout` has the expected layout and the bytes that were written.
pub(super) fn read_back<'n>(
    old: &[LeafFile<'_>],
    plans: &[PrunePlan],
    new: Vec<Result<LeafFile<'n>>>,
    layout: Option<(&ExpectedLayout<'_>, &[u8])>,
    storage: Option<Storage>,
) -> Result<Checked<'n>> {
    let new: Vec<LeafFile<'n>> = new.into_iter().collect::<Result<_>>().map_err(|error| failed(error.to_string()))?;
    let old_images: Vec<&FoundImage<'_>> = old.iter().flat_map(|leaf| &leaf.images).collect();
    let new_images: Vec<&FoundImage<'_>> = new.iter().flat_map(|leaf| &leaf.images).collect();
    let may_be_recompressed = storage.is_some() || old_images.iter().any(|image| image.stored.stored_bytes().is_none());
    let targets: HashSet<&Target> = new_images.iter().map(|image| &image.stored.target).collect();
    let old_fingerprints = fingerprints(&old_images, &targets, may_be_recompressed);
    let new_fingerprints = fingerprints(&new_images, &targets, may_be_recompressed);

    let size_stayed = pair_images(&old_images, plans, &old_fingerprints, &new_fingerprints)?;

    if let Some((layout, written)) = layout {
        let containers = [by_container(&old_images, &old_fingerprints), by_container(&new_images, &new_fingerprints)];
        if let Some(fault) = layout.fault(written, &containers).unwrap_or_else(|error| Some(error.to_string())) {
            return Err(failed(fault));
        }
    }
    Ok(Checked { leaves: new, size_stayed })
}

fn failed(fault: String) -> Error {
    Error::new(ErrorKind::Check, "the pruned file failed its check, and was not written").note(fault)
}

/// Pairs each image of the new file with an image of the old file that has the same fingerprint, and fails if a new
/// image or a kept one has no partner. Returns the stored bytes of the unwanted images that are still there.
fn pair_images(
    old_images: &[&FoundImage<'_>],
    plans: &[PrunePlan],
    old_fingerprints: &[Option<Fingerprint>],
    new_fingerprints: &[Option<Fingerprint>],
) -> Result<u64> {
    let mut unpaired: HashMap<Option<Fingerprint>, usize> = HashMap::default();
    new_fingerprints.iter().for_each(|&fingerprint| *unpaired.entry(fingerprint).or_default() += 1);
    let mut pair = |fingerprint| match unpaired.get_mut(&fingerprint) {
        Some(count) if *count > 0 => {
            *count -= 1;
            true
        }
        _ => false,
    };
    // Images may be identical, so the ones that had to stay are paired before any other.
    let kept_and_wanted = plans.iter().flat_map(|plan| plan.kept.iter().zip(&plan.wanted));
    let (planned, others): (Vec<_>, Vec<_>) =
        old_images.iter().zip(old_fingerprints).zip(kept_and_wanted).partition(|(_, (kept, _))| **kept);
    let mut size_stayed = 0;
    for ((image, &fingerprint), (&is_kept, &is_wanted)) in planned.into_iter().chain(others) {
        let is_there = pair(fingerprint);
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
    Ok(size_stayed)
}

/// Returns a fingerprint for each image that has one of the `targets`, and `None` for any other image.
///
/// The stored bytes are hashed, unless `may_be_recompressed` says that the images may now be compressed in another way,
/// or together with other images than before. In that case they are decompressed first.
fn fingerprints(
    images: &[&FoundImage<'_>],
    targets: &HashSet<&Target>,
    may_be_recompressed: bool,
) -> Vec<Option<Fingerprint>> {
    let of_container = |images: &[&FoundImage<'_>]| {
        let mut reader = ImageReader::default();
        let of_image = |image: &&FoundImage<'_>| {
            let stored = &image.stored;
            targets.get(&stored.target)?;
            // An image that cannot be decompressed can still be copied, so its stored bytes are hashed.
            let plain = if may_be_recompressed { reader.read(stored).ok() } else { None };
            let content = plain.as_deref().or(stored.stored_bytes()).unwrap_or_default();
            // Trailing zeros are ignored, since a fatbin counts its padding as part of an uncompressed cubin.
            let length = content.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            Some(FixedState::default().hash_one((&stored.target, &content[..length])))
        };
        images.iter().map(of_image).collect::<Vec<_>>()
    };
    images
        .par_chunk_by(|left, right| left.container_offset == right.container_offset)
        .flat_map_iter(of_container)
        .collect()
}

/// The fingerprints of the images in each container, by the container's offset.
type Containers = HashMap<usize, Vec<Option<Fingerprint>>>;

fn by_container(images: &[&FoundImage<'_>], fingerprints: &[Option<Fingerprint>]) -> Containers {
    let mut containers = Containers::default();
    images
        .iter()
        .zip(fingerprints)
        .for_each(|(image, &fingerprint)| containers.entry(image.container_offset).or_default().push(fingerprint));
    containers
}

impl ExpectedLayout<'_> {
    /// Returns the first way in which the written file departs from this layout, in words.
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
            new_containers.get(&start).into_iter().flatten().all(|fingerprint| had.contains(fingerprint))
        };
        Ok((!self.moves.iter().all(is_in_its_place)).then(|| "a fat binary would take another's place".to_owned()))
    }

    /// Returns the offset in the new file that is loaded at the address of `place`, which is an offset in the old file.
    fn offset_in(&self, new: &LinkedElf<'_>, place: usize) -> Option<usize> {
        new.offset_of(self.old.address_of(place)?)
    }

    /// Whether the registration records of the new file point at the expected addresses.
    fn has_records(&self, new: &LinkedElf<'_>, written: &[u8]) -> Result<bool> {
        let mut openmp_starts: Vec<usize> = Vec::new();
        if self.has_openmp {
            openmp_starts.extend(self.record_targets.iter().filter_map(|&target| self.offset_in(new, target)));
            openmp_starts.sort_unstable();
        }
        let records = read::records(written, &openmp_starts)?.unwrap_or_default();
        let fat_binaries = records.fat_binaries.iter().filter_map(|record| record.target());
        let openmp_images = records.openmp.iter().flat_map(|record| record.images.iter().flatten());
        let targets: Vec<usize> = fat_binaries.chain(openmp_images.flat_map(|code| [code.start, code.end])).collect();
        // The end of an image is compared by its last byte, since the next byte of the file may be loaded elsewhere.
        let is_same = |(&now, &was): (&usize, &usize)| {
            let agrees =
                |back| new.address_of(now.saturating_sub(back)) == self.old.address_of(was.saturating_sub(back));
            agrees(0) || agrees(1)
        };
        Ok(targets.len() == self.record_targets.len() && targets.iter().zip(&self.record_targets).all(is_same))
    }
}

/// Returns a warning for each vendor whose older drivers could load the `old` images, but not the `new` ones with their
/// new compression.
pub(super) fn newer_drivers_needed(old: &[LeafFile<'_>], new: &[LeafFile<'_>]) -> Result<Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    for (machine_code, is_rocm) in [(ImageFormat::Cubin, false), (ImageFormat::Hsaco, true)] {
        let for_compression = |leaves: &[LeafFile<'_>]| {
            let all = leaves
                .iter()
                .flat_map(|leaf| &leaf.images)
                .filter_map(|image| Requirement::of_compression(&image.stored));
            all.filter(|requirement| requirement.is_rocm == is_rocm).max()
        };
        let Some(needed) = for_compression(new) else { continue };
        let sample = new
            .iter()
            .flat_map(|leaf| &leaf.images)
            .map(|image| &image.stored)
            .find(|image| image.format() == machine_code);
        let for_code = sample.map(|image| image.read().map(|plain| Requirement::of_code(image, &plain))).transpose()?;
        if for_compression(old).max(for_code.flatten()).is_none_or(|before| before.release < needed.release) {
            let cure = if is_rocm { Phrase::DoNotCompress } else { Phrase::CompressWithLz4 };
            let warning = Diagnostic::new(format!("the file now needs {needed} or later, for {}", needed.cause));
            warnings.push(warning.advise(cure));
        }
    }
    Ok(warnings)
}
