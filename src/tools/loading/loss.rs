//! Decides whether a machine still gets all that it got from a file, once some of the file's images are gone.
//!
//! Mostly the machine loads the same images as before, which their targets and formats are enough to show. Only where
//! it loads other images are they opened, and the names of their kernels and variables compared.
//!
//! An image is known by its index in the file's list. A *stub* is an image that defines nothing. The *leftovers* of a
//! device link are its inputs, which nvcc leaves in the program for the driver to link again.
//!
//! A *machine* is a GPU with its settings and driver, and a *fat binary* is a set of images among which a loader
//! chooses. An image *offers* its kernels, its variables, and the functions that it alone defines. `prune` asks for the
//! [`losses`](Inventory::losses) before it drops any image.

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

/// The largest size, uncompressed, at which an image is opened to learn whether it is a stub.
const LARGEST_STUB: u64 = 4 << 10;

fn hash_of(name: &[u8]) -> u64 {
    FixedState::default().hash_one(name)
}

/// What a machine no longer gets from some fat binaries.
pub(crate) struct Loss {
    /// The indices of the fat binaries. There is one, except for the device links and their leftovers, which count
    /// together.
    pub(super) fat_binaries: Vec<usize>,
    /// The images that the machine took from these fat binaries before, and does not take now.
    pub(crate) images: Vec<usize>,
    /// The images that the machine takes now.
    remaining: Vec<usize>,
    /// Whether the machine still gets every kernel and variable, but no longer as machine code.
    pub(crate) is_only_machine_code: bool,
}

impl Inventory<'_, '_> {
    /// Returns what the machine loses if only the images that are `kept` stay in the file.
    pub(crate) fn losses(&self, machine: &GpuSetup, kept: &[bool]) -> Result<Vec<Loss>> {
        let before = self.load(machine, &self.everything())?;
        let after = self.load(machine, kept)?;
        // The driver takes either a device link's image or its leftovers, so they are compared as one group.
        let is_of_device_link = |&index: &usize| self.fat_binaries[index].is_of_device_link();
        let (device_links, others): (Vec<usize>, Vec<usize>) =
            (0..self.fat_binaries.len()).partition(is_of_device_link);
        let mut groups: Vec<Vec<usize>> =
            others.into_iter().filter(|&index| before[index] != after[index]).map(|index| vec![index]).collect();
        groups.push(device_links);

        let compare = |group: Vec<usize>| {
            let before = merged(group.iter().map(|&index| &before[index]));
            let after = merged(group.iter().map(|&index| &after[index]));
            self.loss(group, &before, &after).transpose()
        };
        // All results are collected first, so that the error reported does not depend on the threads' timing.
        groups.into_par_iter().filter_map(compare).collect::<Vec<_>>().into_iter().collect()
    }

    /// Compares what a machine gets from some fat binaries before and after. Returns `None` if it loses nothing.
    fn loss(&self, fat_binaries: Vec<usize>, before: &LoadedImages, after: &LoadedImages) -> Result<Option<Loss>> {
        let remaining: Vec<usize> = after.images.iter().map(|&(image, _)| image).collect();
        let still_loaded: HashSet<usize> = remaining.iter().copied().collect();
        let no_longer_loaded: Vec<_> =
            before.images.iter().copied().filter(|(image, _)| !still_loaded.contains(image)).collect();
        let mut images: Vec<usize> = no_longer_loaded.iter().map(|&(image, _)| image).collect();
        let has_every_name = if before.images.is_empty() {
            // An image that may serve is all that the machine had, and nothing is known to replace it.
            let still_possible: HashSet<usize> = after.all().collect();
            images.extend(before.all().filter(|image| !still_possible.contains(image)));
            false
        } else {
            !images.is_empty() && self.is_replaced(&images, &remaining)?
        };
        let has_machine_code = |images: &[(usize, Fit)]| images.iter().any(|&(_, fit)| fit == Fit::Native);
        let loses_machine_code = has_machine_code(&no_longer_loaded) && !has_machine_code(&after.images);
        if images.is_empty() || (has_every_name && !loses_machine_code) {
            return Ok(None);
        }
        Ok(Some(Loss { fat_binaries, images, remaining, is_only_machine_code: has_every_name }))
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
        let interfaces: Vec<Option<&HashedInterface>> =
            images.iter().map(|&image| self.names_in(image)).collect::<Result<_>>()?;
        let known = || interfaces.iter().flatten();
        let defined: HashSet<&u64> = known().flat_map(|names| names.offered.iter().chain(&names.weak)).collect();
        Ok(known().flat_map(|names| &names.needed).all(|name| defined.contains(name)))
    }

    /// Returns the readable names of the kernels and variables that are lost, as far as the images record them.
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

    /// Whether the image may have kernels. An image whose names cannot be read may have some, but a fatbin entry of an
    /// unknown kind is taken to have none.
    pub(super) fn may_have_kernels(&self, image: usize) -> bool {
        let has_none = || matches!(self.names_in(image), Ok(Some(names)) if !names.has_kernels);
        !is_unknown_kind(&self.images[image].stored.label()) && !has_none()
    }

    /// Whether the image holds no kernel, variable or function. nvcc adds a stub like that to each library that it
    /// links.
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

    /// Reads names ahead for a caller that will ask about many GPUs.
    ///
    /// The answer for each GPU opens its image that is cheapest to read, stubs aside. If the cheapest image of all is
    /// compressed together with others, they are all read now, so that their stream is decompressed only once.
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

    /// Returns the names in an image, or `None` if its format does not record them.
    fn names_in(&self, image: usize) -> Result<Option<&HashedInterface>> {
        self.names_read_with(image, &mut ImageReader::default())
    }

    /// Does the work of `names_in` with a reader that may have decompressed the image's stream already.
    fn names_read_with(&self, image: usize, reader: &mut ImageReader) -> Result<Option<&HashedInterface>> {
        let read = || {
            let found_image = &self.images[image];
            let bytes = reader.read(&found_image.stored)?;
            let hashes = |names: Vec<&[u8]>| names.into_iter().map(hash_of).collect();
            let interface = Interface::of(&bytes).map_err(|error| found_image.unreadable(error))?;
            let kernels = payload::kernel_symbols(&bytes).map_err(|error| found_image.unreadable(error))?;
            Ok(interface.map(|interface| HashedInterface {
                has_kernels: !kernels.is_empty(),
                offered: hashes(interface.offered),
                weak: hashes(interface.weak),
                needed: hashes(interface.needed),
            }))
        };
        self.names.0[image].get_or_init(read).as_ref().map(Option::as_ref).map_err(Clone::clone)
    }
}

/// Joins what a machine gets from several fat binaries.
fn merged<'l>(parts: impl Iterator<Item = &'l LoadedImages>) -> LoadedImages {
    let mut all = LoadedImages::default();
    for part in parts {
        all.images.extend(&part.images);
        all.possible.extend(&part.possible);
    }
    all
}
