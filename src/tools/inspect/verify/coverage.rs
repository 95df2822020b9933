//! Which kernels of one file a GPU gets. The [model](crate::tools::loading) tells which images it loads.

use std::fmt;

use foldhash::HashSet;

use super::{Opened, registration::Registered};
use crate::{
    base::{Error, OffloadKind, Result, Target, target::Sm},
    format::{container::Label, host::read::SectionRole},
    tools::loading::{
        ChosenGpu, Driver, Fit, GpuSelection, GpuSetup, Inventory, LoadedImages, Loader, Naming, Service, is_for_vendor,
    },
};

/// A GPU that a file is held to.
pub(super) struct CheckedGpu {
    chosen: ChosenGpu,
    /// The machines that its name may stand for, with the assumed one first.
    machines: Vec<GpuSetup>,
    /// Whether it is an embedded GPU that came with its family. Few builds are meant for those, so it gets only warnings.
    pub(super) is_optional: bool,
}

impl CheckedGpu {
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
                    Some(known) => known.is_optional &= gpu.is_optional,
                    None => gpus.push(gpu),
                }
            }
        }
        Ok(gpus)
    }

    pub(super) fn new(chosen: ChosenGpu, drivers: &[Driver]) -> Self {
        let is_optional =
            chosen.target.sm().is_some_and(Sm::is_embedded) && matches!(chosen.naming, Naming::InGroup(_));
        Self { machines: GpuSetup::all(&chosen.target, drivers), chosen, is_optional }
    }

    pub(super) fn target(&self) -> &Target {
        &self.chosen.target
    }

    /// Its target with the settings that are assumed.
    pub(super) fn assumed(&self) -> &Target {
        &self.machines[0].gpu
    }

    /// Whether an image with this label may serve it, with the drivers that were named.
    pub(super) fn may_load(&self, label: &Label) -> bool {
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
    pub(super) serving: Vec<(Fit, &'i Opened)>,
    /// The kernels that none of those has.
    pub(super) missing: HashSet<&'i [u8]>,
    /// Whether further kernels are gone whose names are not known.
    pub(super) has_gaps: bool,
    /// The other settings of an AMD GPU, under which it would get fewer kernels.
    pub(super) other_settings: Vec<Target>,
    /// Whether another machine than the assumed one would be served.
    pub(super) is_perhaps_served: bool,
    /// Whether any image has been through a device link.
    pub(super) has_linked_code: bool,
    /// What the assumed machine gets, in sum.
    pub(super) service: Service,
}

impl Coverage<'_> {
    pub(super) fn is_served(&self) -> bool {
        is_sure(self.service)
    }
}

fn is_sure(service: Service) -> bool {
    service.best_fit() > Some(Fit::Perhaps)
}

/// A file whose images have been opened.
pub(super) struct Subject<'s, 'a> {
    pub(super) inventory: &'s Inventory<'s, 'a>,
    pub(super) images: &'s [Opened],
    /// The kernels that the host registers.
    pub(super) kernels: &'s [Registered],
    /// Whether any image has been through a device link.
    pub(super) has_linked_code: bool,
    /// Whether each image is one that a runtime or a later link would get.
    is_reached: Vec<bool>,
}

impl<'s, 'a> Subject<'s, 'a> {
    pub(super) fn new(inventory: &'s Inventory<'s, 'a>, images: &'s [Opened], kernels: &'s [Registered]) -> Self {
        let has_linked_code = images.iter().any(|image| image.is_reached && image.role == SectionRole::Finished)
            || inventory.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover);
        let is_reached = images.iter().map(|image| image.is_reached).collect();
        Self { inventory, images, kernels, has_linked_code, is_reached }
    }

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
            let its_serving = self.images_of(&other);
            let its_missing = self.missing(machine, &other, &its_serving);
            is_perhaps_served |= is_sure(self.inventory.service(vendor, &other));
            if machine.gpu != assumed.gpu && (its_serving.is_empty() || !its_missing.is_subset(&missing)) {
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

    /// The images that the machine loads.
    pub(super) fn serving(&self, machine: &GpuSetup) -> Result<Vec<(Fit, &'s Opened)>> {
        Ok(self.images_of(&self.load(machine)?))
    }

    /// The model goes by labels, as the runtimes do. An image that is picked by its label may still fail to load.
    fn load(&self, machine: &GpuSetup) -> Result<Vec<LoadedImages>> {
        let mut all = self.inventory.load(machine, &self.is_reached)?;
        for loaded in &mut all {
            loaded.images.retain(|&(image, _)| self.images[image].loads_on(machine));
        }
        Ok(all)
    }

    fn images_of(&self, all: &[LoadedImages]) -> Vec<(Fit, &'s Opened)> {
        all.iter().flat_map(|loaded| &loaded.images).map(|&(image, fit)| (fit, &self.images[image])).collect()
    }

    /// The kernels that the host registers, or that a fat binary holds for other GPUs alone, and that the machine does not get.
    fn missing(&self, machine: &GpuSetup, all: &[LoadedImages], serving: &[(Fit, &'s Opened)]) -> HashSet<&'s [u8]> {
        let is_own_vendors = |image: &&Opened| image.is_reached && is_for_vendor(&image.target, machine.gpu.vendor());
        // A runtime whose code is all for other kinds of device does not use this GPU.
        let kinds: HashSet<_> = self.images.iter().filter(is_own_vendors).map(|image| image.kind).collect();
        let registered = self.kernels.iter().filter(|kernel| kinds.contains(&Some(kernel.kind)));
        let mut missing: HashSet<&[u8]> = registered.map(|kernel| &*kernel.name).collect();

        let has_leftovers = self.inventory.fat_binaries.iter().any(|it| it.loader == Loader::Leftover);
        let picks = if has_leftovers { self.inventory.pick(machine, &self.is_reached) } else { Vec::new() };
        for (index, (fat_binary, loaded)) in self.inventory.fat_binaries.iter().zip(all).enumerate() {
            let is_lacking = match fat_binary.loader {
                _ if fat_binary.is_stray => false,
                // nvcc's device link leaves out an object that has no code for its GPU, and succeeds.
                Loader::Leftover => picks[index].is_empty(),
                _ => !loaded.images.iter().any(|&(image, _)| self.images[image].may_have_kernels()),
            };
            if is_lacking {
                let images = fat_binary.images.iter().map(|&image| &self.images[image]).filter(is_own_vendors);
                missing.extend(images.flat_map(|image| &image.kernels).map(|name| &**name));
            }
        }
        serving.iter().for_each(|(_, image)| image.remove_defined(&mut missing));
        missing
    }

    /// The registered kernels that the machine does not get, of each runtime of which some image that fits it has a kernel.
    pub(super) fn registered_but_missing(&self, machine: &GpuSetup, serving: &[(Fit, &Opened)]) -> HashSet<&'s [u8]> {
        let fitting = self.images.iter().filter(|image| image.is_reached && image.target.fits(&machine.gpu));
        let fitting: Vec<&Opened> = fitting.chain(serving.iter().map(|(_, image)| *image)).collect();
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
