//! Whether a machine still gets all that it got from a file, once some of the file's images are gone.
//!
//! Mostly it loads the same images as before, and the labels tell so. Only where it loads others are they opened, and the
//! names of their kernels and variables compared.

use std::hash::BuildHasher;

use foldhash::{HashSet, quality::FixedState};
use indexmap::IndexSet;
use rayon::prelude::*;

use super::{Fit, GpuSetup, Inventory, LoadedImages, is_unknown_kind, names::HashedInterface};
use crate::{
    base::{ImageFormat, Result},
    format::{
        container::ImageReader,
        payload::{self, Interface},
    },
};

/// An image of more plain bytes than this is not opened to learn whether it holds nothing.
const LARGEST_STUB: u64 = 4 << 10;

fn hash_of(name: &[u8]) -> u64 {
    FixedState::default().hash_one(name)
}

/// What a machine no longer gets from some fat binaries.
pub(crate) struct Loss {
    /// The fat binaries, by their indices. There are several for a device link and its leftovers.
    pub(super) fat_binaries: Vec<usize>,
    /// The images that the machine took from them before, and does not take now.
    pub(crate) images: Vec<usize>,
    /// The images that it takes now.
    remaining: Vec<usize>,
    /// Whether it still gets every kernel and variable, but no longer as machine code.
    pub(crate) is_only_machine_code: bool,
}

impl Inventory<'_, '_> {
    /// What the machine loses if only the images that are `kept` stay in the file.
    pub(crate) fn losses(&self, machine: &GpuSetup, kept: &[bool]) -> Result<Vec<Loss>> {
        let before = self.load(machine, &self.everything())?;
        let after = self.load(machine, kept)?;
        // The driver takes a device link's image or its leftovers, so those count as one.
        let is_of_device_link = |&index: &usize| self.fat_binaries[index].is_of_device_link();
        let (device_links, others): (Vec<usize>, Vec<usize>) =
            (0..self.fat_binaries.len()).partition(is_of_device_link);
        let mut groups: Vec<Vec<usize>> =
            others.into_iter().filter(|&index| before[index] != after[index]).map(|index| vec![index]).collect();
        groups.push(device_links);

        let compare = |group: Vec<usize>| {
            let [before, after] = [&before, &after].map(|all| merged(group.iter().map(|&index| &all[index])));
            self.loss(group, &before, &after).transpose()
        };
        groups.into_par_iter().filter_map(compare).collect::<Vec<_>>().into_iter().collect()
    }

    fn loss(&self, fat_binaries: Vec<usize>, before: &LoadedImages, after: &LoadedImages) -> Result<Option<Loss>> {
        let remaining: Vec<usize> = after.images.iter().map(|&(image, _)| image).collect();
        let still_loaded: HashSet<usize> = remaining.iter().copied().collect();
        let replaced: Vec<_> =
            before.images.iter().copied().filter(|(image, _)| !still_loaded.contains(image)).collect();
        let mut images: Vec<usize> = replaced.iter().map(|&(image, _)| image).collect();
        let is_only_machine_code = if before.images.is_empty() {
            // An image that may serve is all that the machine had, and nothing is known to replace it.
            let still_possible: HashSet<usize> = after.all().collect();
            images.extend(before.all().filter(|image| !still_possible.contains(image)));
            false
        } else {
            !images.is_empty() && self.is_replaced(&images, &remaining)?
        };
        let has_machine_code = |images: &[(usize, Fit)]| images.iter().any(|&(_, fit)| fit == Fit::Native);
        let loses_machine_code = has_machine_code(&replaced) && !has_machine_code(&after.images);
        if images.is_empty() || (is_only_machine_code && !loses_machine_code) {
            return Ok(None);
        }
        Ok(Some(Loss { fat_binaries, images, remaining, is_only_machine_code }))
    }

    /// Whether the `new` images offer every name that the `old` ones did.
    fn is_replaced(&self, old: &[usize], new: &[usize]) -> Result<bool> {
        let mut offered: HashSet<u64> = HashSet::default();
        for &image in new {
            match self.names_in(image)? {
                Some(names) => offered.extend(names.offered.iter().chain(&names.weak)),
                // Only a link with -dlto reads LTO-IR, so it replaces nothing.
                None if self.images[image].stored.format() == ImageFormat::LtoIr => {}
                // SPIR-V and Tile IR are compiled from the same source as the machine code beside them.
                None => return Ok(true),
            }
        }
        for &image in old {
            let Some(names) = self.names_in(image)? else { return Ok(false) };
            if !names.offered.iter().all(|name| offered.contains(name)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether every name that one of these images needs is defined by one of them.
    pub(super) fn can_be_linked(&self, images: &[usize]) -> Result<bool> {
        let all: Vec<Option<&HashedInterface>> =
            images.iter().map(|&image| self.names_in(image)).collect::<Result<_>>()?;
        let known = || all.iter().flatten();
        let defined: HashSet<&u64> = known().flat_map(|names| names.offered.iter().chain(&names.weak)).collect();
        Ok(known().flat_map(|names| &names.needed).all(|name| defined.contains(name)))
    }

    /// The readable names of the kernels and variables that are lost, as far as the images tell them.
    pub(crate) fn lost_names(&self, loss: &Loss) -> Result<Vec<String>> {
        let mut remaining: HashSet<u64> = HashSet::default();
        for &image in &loss.remaining {
            remaining.extend(self.names_in(image)?.iter().flat_map(|names| names.offered.iter().chain(&names.weak)));
        }
        let mut lost = IndexSet::new();
        for &image in &loss.images {
            let mut reader = ImageReader::default();
            let bytes = reader.read(&self.images[image].stored)?;
            let offered = Interface::of(&bytes)?.unwrap_or_default().offered;
            let is_lost = |name: &&[u8]| !remaining.contains(&hash_of(name));
            lost.extend(offered.into_iter().filter(is_lost).map(payload::names::readable));
        }
        Ok(lost.into_iter().collect())
    }

    /// An image whose names cannot be read may have kernels. An entry of an unknown kind is taken to have none.
    pub(super) fn may_have_kernels(&self, image: usize) -> bool {
        let has_none = || matches!(self.names_in(image), Ok(Some(names)) if !names.has_kernels);
        !is_unknown_kind(&self.images[image].stored.label()) && !has_none()
    }

    /// Whether the image holds no kernel, variable or function, like the one that nvcc adds to each library that it links.
    pub(crate) fn is_stub(&self, image: usize) -> bool {
        self.are_stubs([image].into_iter())
    }

    /// Whether all of these images are stubs. None is opened if the size of one tells that it is no stub, since a small
    /// image may lie in a large compressed bundle.
    pub(crate) fn are_stubs(&self, mut images: impl Iterator<Item = usize> + Clone) -> bool {
        let holds_nothing = |names: &HashedInterface| names.offered.is_empty() && !names.has_kernels;
        images.clone().all(|image| self.images[image].stored.size <= LARGEST_STUB)
            && images.all(|image| matches!(self.names_in(image), Ok(Some(names)) if holds_nothing(names)))
    }

    /// Prepares for questions about many GPUs. Each GPU's answer opens the image with code that is cheapest to read. If
    /// that is compressed together with those for the other GPUs, they are all read now, with one decompression.
    pub(crate) fn read_ahead_for_all_gpus(&self) {
        let stored = || self.images.iter().map(|image| &image.stored);
        let cheapest = stored().filter(|image| image.size > LARGEST_STUB).min_by_key(|image| image.size_to_read());
        let Some(cheapest) = cheapest.filter(|image| image.stored_bytes().is_none()) else { return };
        let mut reader = ImageReader::default();
        // The images of one compressed stream share its offset.
        for (image, _) in stored().enumerate().filter(|(_, image)| image.offset == cheapest.offset) {
            // An error is cached like any other result, and reported to whoever asks about that image.
            let _ = self.names_read_with(image, &mut reader);
        }
    }

    /// `None` if the image's format does not tell.
    fn names_in(&self, image: usize) -> Result<Option<&HashedInterface>> {
        self.names_read_with(image, &mut ImageReader::default())
    }

    fn names_read_with(&self, image: usize, reader: &mut ImageReader) -> Result<Option<&HashedInterface>> {
        let read = || {
            let found = &self.images[image];
            let bytes = reader.read(&found.stored)?;
            let hashes = |names: Vec<&[u8]>| names.into_iter().map(hash_of).collect();
            let interface = Interface::of(&bytes).map_err(|error| found.unreadable(error))?;
            let kernels = payload::kernel_symbols(&bytes).map_err(|error| found.unreadable(error))?;
            Ok(interface.map(|it| HashedInterface {
                has_kernels: !kernels.is_empty(),
                offered: hashes(it.offered),
                weak: hashes(it.weak),
                needed: hashes(it.needed),
            }))
        };
        self.names.0[image].get_or_init(read).as_ref().map(Option::as_ref).map_err(Clone::clone)
    }
}

fn merged<'l>(parts: impl Iterator<Item = &'l LoadedImages>) -> LoadedImages {
    let mut all = LoadedImages::default();
    for part in parts {
        all.images.extend(&part.images);
        all.possible.extend(&part.possible);
    }
    all
}
