//! Turns a user's list of GPUs into single GPUs, and finds the images of a file that they need.
//!
//! The list may hold target IDs, products, families, globs and aliases. `compute_90` asks for a GPU's PTX rather than
//! its machine code, and `9.0+PTX` adds all later GPUs. An image's *label* is its target and its format. A *machine* is
//! a GPU with all of its settings, so one GPU stands for several machines.
//!
//! `prune`, `verify`, `diff` and `inspect` parse their lists into a [`GpuSelection`]. A *family* is a generation of
//! GPUs, except that the family of a target such as `sm_100f` is the GPUs that run its code. A *suffix* is that `f`, or
//! the `a` of `sm_90a`. A file's *inventory* tells which images a machine loads from each of its fat binaries.

use std::{collections::BTreeSet, fmt};

use super::{GpuSetup, Inventory, LoadedImages};
use crate::{
    base::{
        ImageFormat, Result, Target, Vendor,
        target::{Selector, Sm, Suffix, alias::GPUS},
    },
    format::container::ImageLabel,
};

/// A made-up target for the GPUs that NVIDIA has yet to make. They run nothing but PTX without a suffix.
const FUTURE_GPU: &str = "sm_9990";

/// A user's list of GPUs.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuSelection {
    /// One selector for each name in the list.
    selectors: Vec<Selector>,
}

/// One GPU that the list stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChosenGpu {
    pub(crate) target: Target,
    preference: Preference,
    pub(crate) naming: Naming,
}

/// How a GPU came to be chosen, which decides whether the input must have code for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Naming {
    /// The list names the GPU itself, so the input must have code for it.
    Listed,
    /// An alias or `native` names the GPU. An alias may span vendors and be used for many files, so code may be
    /// missing.
    InAlias,
    /// The GPU belongs to a family, to a glob's matches, or to the GPUs after `N+PTX`. The number tells the groups
    /// apart.
    InGroup(usize),
}

/// The images that the list asks for on a GPU's behalf. The GPU gets them only if they hold every kernel and variable
/// that it would get from the whole file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Preference {
    /// The GPU gets what it would load from the whole file.
    None,
    /// A name such as `compute_90` asks for code that is compiled when it is loaded.
    Ptx,
    /// `9.0+PTX` asks for PTX on behalf of the later GPUs. A cubin with a suffix is included too: it uses instructions
    /// that other PTX cannot express, so in the PTX its kernels would be there only in name.
    PtxOrSuffixedCubin,
    /// A generic AMD processor, or an NVIDIA family such as `sm_100f`, asks for that code on each of its GPUs.
    Code(Target),
}

impl Preference {
    fn includes(&self, (target, format): &ImageLabel) -> bool {
        match self {
            Self::None => true,
            Self::Ptx => *format != ImageFormat::Cubin,
            Self::PtxOrSuffixedCubin => {
                *format != ImageFormat::Cubin || target.sm().is_some_and(|sm| sm.suffix != Suffix::None)
            }
            Self::Code(named) => named.is_refined_by(target),
        }
    }
}

impl ChosenGpu {
    pub(crate) fn listed(target: Target) -> Self {
        Self { target, preference: Preference::None, naming: Naming::Listed }
    }

    /// Whether the user has accepted that this GPU's code is compiled when it is loaded.
    pub(crate) fn accepts_ptx(&self) -> bool {
        matches!(self.preference, Preference::Ptx | Preference::PtxOrSuffixedCubin)
    }

    /// Whether the list names the GPU by a virtual architecture, such as `compute_90`.
    pub(crate) fn is_virtual(&self) -> bool {
        self.preference == Preference::Ptx
    }

    /// Whether an image with this label may serve the GPU, with any setting or driver.
    pub(crate) fn may_load(&self, label: &ImageLabel) -> bool {
        self.machines().iter().any(|machine| machine.may_load(label))
    }

    /// Whether an image with this label may serve the GPU, and is of the kind that the list asks for.
    pub(crate) fn prefers(&self, label: &ImageLabel) -> bool {
        self.preference.includes(label) && self.may_load(label)
    }

    /// Whether the GPU only comes along with another that the list names, as the GPUs after `N+PTX` do.
    pub(crate) fn is_extra(&self) -> bool {
        matches!(self.preference, Preference::PtxOrSuffixedCubin | Preference::Code(_))
    }

    /// Whether this stands for the GPUs that NVIDIA has yet to make.
    pub(crate) fn is_future(&self) -> bool {
        self.target.arch() == FUTURE_GPU
    }

    /// Whether fatlink's table has the GPU's processor. An unknown GPU is newer than fatlink, or its name is mistyped.
    pub(crate) fn is_known(&self) -> bool {
        let is_generic = self.target.amd().is_some_and(|id| id.is_generic());
        let is_this_gpu = |known: &Target| known.is_refined_by(&self.target) || (is_generic && self.target.fits(known));
        self.is_future() || GPUS.iter().any(|known| is_this_gpu(&known.target))
    }

    pub(crate) fn machines(&self) -> Vec<GpuSetup> {
        GpuSetup::all(&self.target, &[])
    }
}

impl fmt::Display for ChosenGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_future() { f.write_str("future GPUs") } else { self.target.fmt(f) }
    }
}

impl GpuSelection {
    /// Parses the user's lists into one selection. Returns `None` if they name nothing.
    pub(crate) fn parse(lists: &[String]) -> Result<Option<Self>> {
        let selectors = Selector::parse_all(lists)?;
        Ok((!selectors.is_empty()).then_some(Self { selectors }))
    }

    pub(crate) fn of_gpu(gpu: &Target) -> Self {
        Self { selectors: vec![Selector::Gpu(gpu.clone())] }
    }

    /// Returns the names in the list that must choose some code and do not, in a file with the `present` targets.
    ///
    /// Of a family or an alias, only some GPUs need be served. But an ID that neither fatlink nor the file knows is
    /// taken to be mistyped, even inside an alias, and even if older code would run on a GPU of that name.
    pub(crate) fn unserved(&self, present: &[&Target], is_served: impl Fn(&ChosenGpu) -> bool) -> Vec<String> {
        let is_mistyped =
            |gpu: &ChosenGpu| !gpu.is_known() && !present.iter().any(|target| gpu.target.is_refined_by(target));
        let is_at_fault = |gpu: &ChosenGpu| match gpu.naming {
            Naming::Listed => is_mistyped(gpu) || !is_served(gpu),
            Naming::InAlias => is_mistyped(gpu),
            Naming::InGroup(_) => false,
        };
        let name = |gpu: ChosenGpu| {
            if gpu.is_virtual() { gpu.to_string().replace("sm_", "compute_") } else { gpu.to_string() }
        };
        let gpus = self.gpus(present).into_iter().filter(is_at_fault);
        gpus.map(name).chain(self.patterns_without_match(present)).collect()
    }

    /// Returns the globs and GPU triples of the list that match neither a known GPU nor a `present` target. They are
    /// probably mistyped.
    pub(crate) fn patterns_without_match(&self, present: &[&Target]) -> Vec<String> {
        let all = || GPUS.iter().map(|known| &known.target).chain(present.iter().copied());
        let mut without_match = Vec::new();
        let mut waiting: Vec<&Selector> = self.selectors.iter().rev().collect();
        while let Some(selector) = waiting.pop() {
            match selector {
                Selector::List(items) => waiting.extend(items.iter().rev()),
                _ if all().any(|target| selector.matches(target)) => {}
                Selector::Glob(pattern, _) => without_match.push(pattern.to_string()),
                Selector::Triple(triple)
                    if matches!(Target::new(triple, "").vendor(), Vendor::Amd | Vendor::Nvidia) =>
                {
                    without_match.push(triple.clone());
                }
                _ => {}
            }
        }
        without_match
    }

    /// Returns the GPUs that the list stands for, among the known GPUs and the `present` targets.
    ///
    /// A GPU appears once for each name that includes it.
    pub(crate) fn gpus(&self, present: &[&Target]) -> Vec<ChosenGpu> {
        let is_unknown_gpu = |target: &&Target| {
            (target.sm().is_some() || target.amd().is_some()) && !ChosenGpu::listed((*target).clone()).is_known()
        };
        let unknown: BTreeSet<&Target> = present.iter().copied().filter(is_unknown_gpu).collect();
        let all: Vec<&Target> = GPUS.iter().map(|known| &known.target).chain(unknown).collect();
        let mut expansion = GpuExpansion { all: &all, groups: 0, gpus: Vec::new() };
        self.selectors.iter().for_each(|selector| expansion.add(selector, Naming::Listed));
        expansion.gpus
    }

    /// Whether the list asks for the image by its own label. `compute_90` asks for no cubin.
    pub(crate) fn matches(&self, label: &ImageLabel) -> bool {
        fn matches(selector: &Selector, label: &ImageLabel) -> bool {
            match selector {
                Selector::List(items) => items.iter().any(|item| matches(item, label)),
                Selector::Virtual(_) => label.1 != ImageFormat::Cubin && selector.matches(&label.0),
                _ => selector.matches(&label.0),
            }
        }
        self.selectors.iter().any(|selector| matches(selector, label))
    }

    /// Returns whether each image is needed, because the list matches its label or one of the list's GPUs may load it.
    /// Only images that are `allowed` can be needed.
    pub(crate) fn needed(&self, inventory: &Inventory<'_, '_>, allowed: &[bool]) -> Result<Vec<bool>> {
        let labels = inventory.labels(|_| true);
        let matched: BTreeSet<&ImageLabel> = labels.iter().copied().filter(|label| self.matches(label)).collect();
        let is_matched = |image: usize| allowed[image] && matched.contains(&inventory.images[image].stored.label());
        let mut needed: Vec<bool> = (0..inventory.images.len()).map(is_matched).collect();

        let targets: Vec<&Target> = labels.iter().map(|(target, _)| target).collect();
        let mut gpus = self.gpus(&targets);
        gpus.retain(|gpu| targets.iter().any(|target| target.is_for_vendor(gpu.target.vendor())));
        let mut with_preference = Vec::new();
        for gpu in &gpus {
            let is_preferred =
                |image: usize| allowed[image] && gpu.preference.includes(&inventory.images[image].stored.label());
            let preferred: Vec<bool> = (0..allowed.len()).map(is_preferred).collect();
            for machine in gpu.machines() {
                mark(&mut needed, inventory.pick(&machine, &preferred).iter().flat_map(LoadedImages::all));
                if gpu.preference != Preference::None {
                    mark(&mut needed, own_choice_where_lacking(inventory, &machine, &preferred, allowed)?);
                    with_preference.push(machine);
                }
            }
        }
        // An image that stays for one GPU may be what another GPU now loads in the place of the image that it prefers.
        // The check is therefore repeated until it adds no image.
        loop {
            let before = needed.clone();
            for machine in &with_preference {
                let lacking = own_choice_where_lacking(inventory, machine, &needed, allowed)?;
                mark(&mut needed, lacking);
            }
            if needed == before {
                return Ok(needed);
            }
        }
    }
}

fn mark(mask: &mut [bool], images: impl IntoIterator<Item = usize>) {
    images.into_iter().for_each(|image| mask[image] = true);
}

/// Finds the fat binaries in which the machine would lose a kernel or variable if only the `offered` images stayed.
/// Returns the images that the machine would itself choose from them, among the `allowed` ones.
fn own_choice_where_lacking(
    inventory: &Inventory<'_, '_>,
    machine: &GpuSetup,
    offered: &[bool],
    allowed: &[bool],
) -> Result<Vec<usize>> {
    let own_choice = inventory.pick(machine, allowed);
    let losses = inventory.losses(machine, offered)?.into_iter().filter(|loss| !loss.is_only_machine_code);
    Ok(losses.flat_map(|loss| loss.fat_binaries).flat_map(|index| own_choice[index].all()).collect())
}

/// Turns the names of a list into GPUs.
struct GpuExpansion<'e> {
    /// Every GPU that a group may include.
    all: &'e [&'e Target],
    /// The number of groups so far, which is also the number of the next group.
    groups: usize,
    gpus: Vec<ChosenGpu>,
}

impl GpuExpansion<'_> {
    fn add(&mut self, selector: &Selector, naming: Naming) {
        let all = self.all.iter().map(|&gpu| gpu.clone());
        match selector {
            Selector::Gpu(gpu) => self.add_with_its_family(gpu, naming),
            Selector::Virtual(gpu) => {
                self.gpus.push(ChosenGpu { target: gpu.clone(), preference: Preference::Ptx, naming })
            }
            Selector::Onward(first) => {
                self.add_with_its_family(first, naming);
                let number = |gpu: &Target| gpu.sm().map(|sm| sm.number);
                let later = all.filter(|gpu| number(gpu) > number(first)).chain([first.with_arch(FUTURE_GPU)]);
                self.add_group(later, &Preference::PtxOrSuffixedCubin);
            }
            Selector::List(items) => items.iter().for_each(|item| self.add(item, Naming::InAlias)),
            Selector::Glob(pattern, aliases) => {
                let without_aliases = Selector::Glob(pattern.clone(), Vec::new());
                self.add_group(all.filter(|gpu| without_aliases.matches(gpu)), &Preference::None);
                aliases.iter().for_each(|alias| self.add(alias, Naming::InAlias));
            }
            Selector::Triple(_) | Selector::Family(_) => {
                self.add_group(all.filter(|gpu| selector.matches(gpu)), &Preference::None);
            }
        }
    }

    /// Adds a GPU and, if it is a generic AMD processor or an NVIDIA target with the suffix `f`, the GPUs that share
    /// its code.
    fn add_with_its_family(&mut self, target: &Target, naming: Naming) {
        self.gpus.push(ChosenGpu { naming, ..ChosenGpu::listed(target.clone()) });
        let all = self.all.iter();
        let preference = Preference::Code(target.clone());
        match (target.amd(), target.sm()) {
            (Some(generic), _) if generic.is_generic() => {
                self.add_group(all.filter_map(|gpu| gpu.with_features_of(target)), &preference);
            }
            (_, Some(family @ Sm { suffix: Suffix::Family, .. })) => {
                let is_later_member = |gpu: Sm| gpu.number > family.number && family.fits(gpu);
                let members = all.filter(|gpu| gpu.sm().is_some_and(is_later_member));
                self.add_group(members.map(|&gpu| gpu.clone()), &preference);
            }
            _ => {}
        }
    }

    fn add_group(&mut self, members: impl Iterator<Item = Target>, preference: &Preference) {
        let naming = Naming::InGroup(self.groups);
        self.groups += 1;
        self.gpus.extend(members.map(|target| ChosenGpu { target, preference: preference.clone(), naming }));
    }
}
