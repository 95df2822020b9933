//! Works out which kernels of one file a GPU gets.
//!
//! The [model of loading](crate::tools::loading) says which images the GPU loads. A GPU's name stands for several
//! *machines*, which differ in their settings or driver. The first is *assumed*, and the others only lead to remarks.
//!
//! `examine` builds a [`CheckedFile`], and asks it for the [`Coverage`] of each GPU. An image *serves* a GPU that loads
//! it, and its `Fit` says whether it is machine code, must be compiled first, or is only perhaps usable. The
//! *inventory* groups the file's images into *fat binaries*, which are sets among which a loader chooses. A *stray* one
//! is not registered with any runtime. *Leftovers* are the inputs of a device link that nvcc has left in a program.
//! `prune` is the command that drops the images for unwanted GPUs.

use std::fmt;

use foldhash::HashSet;

use super::OpenedImage;
use crate::{
    base::{Error, OffloadKind, Result, Target, target::Sm},
    format::{container::ImageLabel, host::read::SectionRole},
    tools::loading::{
        ChosenGpu, Driver, Fit, GpuSelection, GpuSetup, Inventory, LoadedImages, Loader, Naming, ServiceToGpu,
    },
};

/// A kernel or variable that the host expects in the device code.
pub(super) struct Registered {
    pub(super) name: Box<[u8]>,
    pub(super) kind: OffloadKind,
    pub(super) is_kernel: bool,
}

impl Registered {
    pub(super) fn is_in(&self, image: &OpenedImage) -> bool {
        image.kind.is_none_or(|kind| kind == self.kind) && image.may_define(&self.name)
    }
}

/// A GPU that the file is checked against.
pub(super) struct CheckedGpu {
    chosen: ChosenGpu,
    /// The machines that the GPU's name may stand for, with the assumed one first.
    machines: Vec<GpuSetup>,
    /// Whether this is an embedded GPU that was chosen only as part of a group, such as a family. Few builds are meant
    /// for embedded GPUs, so missing code for it is only a warning.
    pub(super) is_optional: bool,
    /// Whether the GPU was chosen only as part of a group, so that a driver need not know it.
    pub(super) is_in_group: bool,
}

impl CheckedGpu {
    /// Returns each GPU that the user's lists name, once. A name that stands for no GPU is an error.
    pub(super) fn all_named(lists: &[String], drivers: &[Driver]) -> Result<Vec<Self>> {
        let mut gpus: Vec<Self> = Vec::new();
        for list in lists {
            let selection = GpuSelection::parse(std::slice::from_ref(list))?.unwrap_or_default();
            let chosen = selection.gpus(&[]);
            if chosen.is_empty() || !selection.patterns_without_match(&[]).is_empty() {
                return Err(Error::usage(format!("`{list}` has a name that stands for no GPU"))
                    .help("`fatlink targets` lists the names"));
            }
            for gpu in chosen.into_iter().map(|chosen| Self::new(chosen, drivers)) {
                match gpus.iter_mut().find(|known| known.target() == gpu.target()) {
                    Some(known) => {
                        known.is_optional &= gpu.is_optional;
                        known.is_in_group &= gpu.is_in_group;
                    }
                    None => gpus.push(gpu),
                }
            }
        }
        Ok(gpus)
    }

    pub(super) fn new(chosen: ChosenGpu, drivers: &[Driver]) -> Self {
        let is_in_group = matches!(chosen.naming, Naming::InGroup(_));
        let is_optional = is_in_group && chosen.target.sm().is_some_and(Sm::is_embedded);
        Self { machines: GpuSetup::all(&chosen.target, drivers), chosen, is_optional, is_in_group }
    }

    pub(super) fn target(&self) -> &Target {
        &self.chosen.target
    }

    /// Returns the GPU's target with the settings that are assumed.
    pub(super) fn assumed(&self) -> &Target {
        &self.machines[0].gpu
    }

    /// Whether an image with this target and format may serve the GPU, with the drivers that were named.
    pub(super) fn may_load(&self, label: &ImageLabel) -> bool {
        self.machines.iter().any(|machine| machine.may_load(label))
    }
}

impl fmt::Display for CheckedGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.chosen.fmt(f)
    }
}

/// What one object or program has for a GPU.
pub(super) struct Coverage<'i> {
    /// The images that the assumed machine loads.
    pub(super) serving: Vec<(Fit, &'i OpenedImage)>,
    /// The kernels that none of the serving images has.
    pub(super) missing: HashSet<&'i [u8]>,
    /// Whether `prune` has emptied a fat binary, so that further kernels are gone whose names are not known.
    pub(super) has_gaps: bool,
    /// The other settings of an AMD GPU, under which it would get fewer kernels.
    pub(super) other_settings: Vec<Target>,
    /// Whether another machine than the assumed one would be served.
    pub(super) is_perhaps_served: bool,
    /// Whether any image has been through a device link.
    pub(super) has_linked_code: bool,
    /// A summary of what the assumed machine gets.
    pub(super) service: ServiceToGpu,
}

impl Coverage<'_> {
    pub(super) fn is_served(&self) -> bool {
        is_sure(self.service)
    }
}

/// Whether the GPU gets code that it is sure to load.
fn is_sure(service: ServiceToGpu) -> bool {
    service.best_fit() > Some(Fit::Perhaps)
}

/// The file that is being checked, with its images opened.
pub(super) struct CheckedFile<'s, 'a> {
    pub(super) inventory: &'s Inventory<'s, 'a>,
    pub(super) images: &'s [OpenedImage],
    /// The kernels that the host registers.
    pub(super) kernels: &'s [Registered],
    /// Whether any image has been through a device link.
    pub(super) has_linked_code: bool,
    /// Whether each image is one that a runtime or a later link would get.
    is_reached: Vec<bool>,
}

impl<'s, 'a> CheckedFile<'s, 'a> {
    pub(super) fn new(inventory: &'s Inventory<'s, 'a>, images: &'s [OpenedImage], kernels: &'s [Registered]) -> Self {
        let has_linked_code = images.iter().any(|image| image.is_reached && image.role == SectionRole::Finished)
            || inventory.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover);
        let is_reached = images.iter().map(|image| image.is_reached).collect();
        Self { inventory, images, kernels, has_linked_code, is_reached }
    }

    /// Works out what the file has for one GPU.
    pub(super) fn coverage(&self, gpu: &CheckedGpu) -> Result<Coverage<'s>> {
        let assumed = &gpu.machines[0];
        let vendor = assumed.gpu.vendor();
        let loaded = self.load(assumed)?;
        let serving = self.images_of(&loaded);
        let missing = self.missing(assumed, &loaded, &serving);
        let mut other_settings = Vec::new();
        let mut is_perhaps_served = false;
        for machine in &gpu.machines[1..] {
            let other = self.load(machine)?;
            if other == loaded {
                continue;
            }
            let other_serving = self.images_of(&other);
            let other_missing = self.missing(machine, &other, &other_serving);
            is_perhaps_served |= is_sure(self.inventory.service(vendor, &other));
            if machine.gpu != assumed.gpu && (other_serving.is_empty() || !other_missing.is_subset(&missing)) {
                other_settings.push(machine.gpu.clone());
            }
        }
        let has_gaps = self.inventory.has_emptied(vendor);
        Ok(Coverage {
            serving,
            missing,
            has_gaps,
            other_settings,
            is_perhaps_served,
            service: self.inventory.service(vendor, &loaded),
            has_linked_code: self.has_linked_code,
        })
    }

    /// Returns the images that the machine loads.
    pub(super) fn serving(&self, machine: &GpuSetup) -> Result<Vec<(Fit, &'s OpenedImage)>> {
        Ok(self.images_of(&self.load(machine)?))
    }

    /// Returns what the machine loads from each fat binary. A runtime picks an image by the target and format that its
    /// container states, but the image may still fail to load, and is then left out here.
    fn load(&self, machine: &GpuSetup) -> Result<Vec<LoadedImages>> {
        let mut loaded_by_fat_binary = self.inventory.load(machine, &self.is_reached)?;
        for loaded in &mut loaded_by_fat_binary {
            loaded.images.retain(|&(image, _)| self.images[image].loads_on(machine));
        }
        Ok(loaded_by_fat_binary)
    }

    fn images_of(&self, loaded_by_fat_binary: &[LoadedImages]) -> Vec<(Fit, &'s OpenedImage)> {
        loaded_by_fat_binary
            .iter()
            .flat_map(|loaded| &loaded.images)
            .map(|&(image, fit)| (fit, &self.images[image]))
            .collect()
    }

    /// Returns the kernels that the machine does not get. A kernel is expected if the host registers it, or if it is in
    /// a fat binary that has kernels only for the vendor's other GPUs.
    fn missing(
        &self,
        machine: &GpuSetup,
        loaded_by_fat_binary: &[LoadedImages],
        serving: &[(Fit, &'s OpenedImage)],
    ) -> HashSet<&'s [u8]> {
        let is_for_this_vendor =
            |image: &&OpenedImage| image.is_reached && image.target.is_for_vendor(machine.gpu.vendor());
        // A runtime whose code is all for other kinds of device does not use this GPU.
        let kinds: HashSet<_> = self.images.iter().filter(is_for_this_vendor).map(|image| image.kind).collect();
        let registered = self.kernels.iter().filter(|kernel| kinds.contains(&Some(kernel.kind)));
        let mut missing: HashSet<&[u8]> = registered.map(|kernel| &*kernel.name).collect();

        let has_leftovers = self.inventory.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover);
        let picks = if has_leftovers { self.inventory.pick(machine, &self.is_reached) } else { Vec::new() };
        for (index, (fat_binary, loaded)) in self.inventory.fat_binaries.iter().zip(loaded_by_fat_binary).enumerate() {
            let is_lacking = match fat_binary.loader {
                // No registration record leads to a stray container, so no runtime misses its kernels.
                _ if fat_binary.is_stray => false,
                // This is an input of nvcc's device link, which silently leaves out an object with no code for its GPU.
                Loader::Leftover => picks[index].is_empty(),
                _ => !loaded.images.iter().any(|&(image, _)| self.images[image].may_have_kernels()),
            };
            if is_lacking {
                let images = fat_binary.images.iter().map(|&image| &self.images[image]).filter(is_for_this_vendor);
                missing.extend(images.flat_map(|image| &image.kernels).map(|name| &**name));
            }
        }
        serving.iter().for_each(|(_, image)| image.remove_defined(&mut missing));
        missing
    }

    /// Returns the registered kernels that the machine does not get. A runtime's kernels count only if an image that
    /// fits the machine has at least one of them, since the file then claims to run there.
    pub(super) fn registered_but_missing(
        &self,
        machine: &GpuSetup,
        serving: &[(Fit, &OpenedImage)],
    ) -> HashSet<&'s [u8]> {
        let fitting = self.images.iter().filter(|image| image.is_reached && image.target.fits(&machine.gpu));
        let fitting: Vec<&OpenedImage> = fitting.chain(serving.iter().map(|(_, image)| *image)).collect();
        let mut missing = HashSet::default();
        for kind in OffloadKind::LINKED {
            let kernels = self.kernels.iter().filter(|kernel| kernel.kind == kind);
            if kernels.clone().any(|kernel| fitting.iter().any(|image| kernel.is_in(image))) {
                let is_missing = |kernel: &&Registered| !serving.iter().any(|(_, image)| kernel.is_in(image));
                missing.extend(kernels.filter(is_missing).map(|kernel| &*kernel.name));
            }
        }
        missing
    }
}
