//! A file's images as its loaders see them, and what a machine gets from them.

use std::{collections::BTreeSet, sync::OnceLock};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::{
    Fit, GpuSetup, Loader, is_for_vendor, is_unknown_kind,
    names::NameCache,
    rules::{self, Pick},
};
use crate::{
    base::{Arena, OffloadKind, Result, Target, Vendor},
    format::{
        container::{self, Container, Label},
        host::read::{self, Records, SectionRole},
        images::{FoundImage, ImagePlace, Leaf},
    },
};

/// Which of a vendor's GPUs a library's kernels are meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum KernelScope {
    NoKernels,
    /// All its kernels have the suffix `a` or `f`, or `prune` has dropped them all, which it does only in a package that
    /// serves the chosen GPUs without them.
    CertainGpus,
    AnyGpu,
}

/// Images among which a loader chooses.
pub(crate) struct FatBinaryImages {
    pub(crate) loader: Loader,
    /// The indices of its images in the file's list, in the order in which the loader meets them.
    pub(crate) images: Vec<usize>,
    /// Whether it lies among the program's other data, where no registration record leads to it.
    pub(crate) is_stray: bool,
    /// Whether it is the result of a device link whose inputs the driver can link again.
    pub(crate) has_leftovers: bool,
    /// The index of its loader and labels among the distinct ones.
    shape: usize,
}

impl FatBinaryImages {
    /// Whether it is the result of one of nvcc's device links that the driver can make again, or an input of that link.
    pub(crate) fn is_of_device_link(&self) -> bool {
        self.has_leftovers || self.loader == Loader::Leftover
    }
}

/// The fat binaries of one object, program or container.
pub(crate) struct Inventory<'l, 'a> {
    pub(crate) images: &'l [FoundImage<'a>],
    pub(crate) fat_binaries: Vec<FatBinaryImages>,
    /// `None` if the file's registration records cannot be read, or it is no host file.
    pub(crate) records: Option<Records>,
    /// The runtimes that are given a fat binary which `prune` has emptied.
    pub(crate) emptied: BTreeSet<OffloadKind>,
    /// The runtimes that are given any fat binary without an image.
    given_empty: BTreeSet<OffloadKind>,
    /// The number of device links whose inputs are left over, and of those whose own fat binary is empty.
    device_links: usize,
    empty_device_links: usize,
    /// A library has thousands of fat binaries, but few different lists of labels.
    shapes: IndexSet<(Loader, Vec<Label>)>,
    /// What is known of each image's names. They are read only when the labels do not tell enough.
    pub(super) names: NameCache,
    /// What its kernels for AMD, and those for NVIDIA, are meant for.
    pub(super) purposes: [OnceLock<KernelScope>; 2],
}

/// What one machine gets from one fat binary. The numbers are indices in the file's list of images.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LoadedImages {
    pub(crate) images: Vec<(usize, Fit)>,
    /// The images that may be used as well, or instead.
    pub(crate) possible: Vec<usize>,
}

impl LoadedImages {
    /// The images that are loaded, and those that may be.
    pub(crate) fn all(&self) -> impl Iterator<Item = usize> {
        self.images.iter().map(|&(image, _)| image).chain(self.possible.iter().copied())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.images.is_empty() && self.possible.is_empty()
    }
}

impl<'l, 'a> Inventory<'l, 'a> {
    pub(crate) fn of(leaf: &'l Leaf<'a>) -> Result<Self> {
        Self::with_cache(leaf, NameCache::new(leaf))
    }

    /// `names` must have been made for this leaf.
    pub(crate) fn with_cache(leaf: &'l Leaf<'a>, names: NameCache) -> Result<Self> {
        let images = &leaf.images[..];
        let records = leaf.host.map(|host| read::records(host, &openmp_starts(images))).transpose()?.flatten();
        let mut inventory = Self {
            images,
            fat_binaries: Vec::new(),
            records: None,
            emptied: BTreeSet::new(),
            given_empty: BTreeSet::new(),
            device_links: 0,
            empty_device_links: 0,
            shapes: IndexSet::new(),
            names,
            purposes: Default::default(),
        };
        let no_records = Records::default();
        inventory.add_fat_binaries(records.as_ref().unwrap_or(&no_records), leaf.is_linked());
        if let Some((host, records)) = leaf.host.zip(records.as_ref()) {
            inventory.note_empty_fat_binaries(host, records);
        }
        inventory.records = records;
        Ok(inventory)
    }

    fn add_fat_binaries(&mut self, records: &Records, is_linked: bool) {
        let images = self.images;
        let mut is_listed = vec![false; images.len()];
        let by_start = openmp_images_by_start(images);
        for record in &records.openmp {
            let listed = record.images.iter().flatten().filter_map(|code| by_start.get(&code.start));
            let listed: Vec<usize> = listed.flatten().copied().collect();
            listed.iter().for_each(|&image| is_listed[image] = true);
            self.add(Loader::OpenMp, listed, false, false);
        }

        let record_of: HashMap<usize, _> =
            records.fat_binaries.iter().filter_map(|record| Some((record.target()?, record))).collect();
        let unlisted: Vec<usize> = (0..images.len()).filter(|&image| !is_listed[image]).collect();
        for indices in unlisted.chunk_by(|&one, &other| are_alternatives(&images[one], &images[other])) {
            let first = &images[indices[0]];
            let record = record_of.get(&first.container_offset);
            let loader = match first.role {
                SectionRole::NvccRelocatable if is_linked => Loader::Leftover,
                SectionRole::NvccRelocatable => Loader::Nvlink,
                SectionRole::Unlinked | SectionRole::OldDriver => Loader::ClangLinker,
                _ if first.place != ImagePlace::Bare && first.stored.container == Container::OffloadBinary => {
                    Loader::ClangLinker
                }
                _ => Loader::Runtime,
            };
            let is_stray = first.place == ImagePlace::Searched && record.is_none();
            let has_leftovers = is_linked && record.is_some_and(|record| record.lists_link_inputs);
            self.add(loader, indices.to_vec(), is_stray, has_leftovers);
        }
        self.device_links = records.fat_binaries.iter().filter(|record| record.lists_link_inputs).count();
        self.empty_device_links = self.device_links - self.fat_binaries.iter().filter(|it| it.has_leftovers).count();
    }

    fn add(&mut self, loader: Loader, images: Vec<usize>, is_stray: bool, has_leftovers: bool) {
        if images.is_empty() {
            return;
        }
        let labels = images.iter().map(|&image| self.images[image].stored.label()).collect();
        let (shape, _) = self.shapes.insert_full((loader, labels));
        self.fat_binaries.push(FatBinaryImages { loader, images, is_stray, has_leftovers, shape });
    }

    /// An emptied input of a device link tells nothing. Nor does the link's own fat binary while inputs are left, since
    /// the driver falls back on those.
    fn note_empty_fat_binaries(&mut self, host: &[u8], records: &Records) {
        let arena = Arena::default();
        let sections = read::device_sections(host, &arena).unwrap_or_default();
        let with_images: HashSet<usize> = self.images.iter().map(|image| image.container_offset).collect();
        let has_leftovers = self.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover);
        for record in &records.fat_binaries {
            let Some(start) = record.target().filter(|start| !with_images.contains(start)) else { continue };
            let section = sections.iter().find(|it| (it.offset..it.offset + it.bytes.len()).contains(&start));
            let bytes = section.map_or(&host[start..], |section| &section.bytes[start - section.offset..]);
            let is_empty = container::parse_one(bytes, &arena).is_ok_and(|(images, _)| images.is_empty());
            if !is_empty || section.is_some_and(|section| section.role == SectionRole::NvccRelocatable) {
                continue;
            }
            self.given_empty.insert(record.kind);
            if container::is_emptied(bytes) && !(record.lists_link_inputs && has_leftovers) {
                self.emptied.insert(record.kind);
            }
        }
    }

    /// What the machine takes from each fat binary, of the images that are `present`.
    ///
    /// Each leftover is judged by itself here. [`load`](Self::load) also tells whether the driver would use them.
    pub(crate) fn pick(&self, machine: &GpuSetup, present: &[bool]) -> Vec<LoadedImages> {
        let mut known: HashMap<(usize, Vec<bool>), Pick> = HashMap::default();
        let pick_from = |fat_binary: &FatBinaryImages| {
            let is_present: Vec<bool> = fat_binary.images.iter().map(|&image| present[image]).collect();
            let pick = known.entry((fat_binary.shape, is_present)).or_insert_with_key(|(shape, is_present)| {
                let (loader, labels) = &self.shapes[*shape];
                let labels: Vec<_> = labels.iter().zip(is_present).map(|(label, &is)| is.then_some(label)).collect();
                rules::pick(machine, *loader, &labels)
            });
            LoadedImages {
                images: pick.loaded.iter().map(|&(position, fit)| (fat_binary.images[position], fit)).collect(),
                possible: pick.possible.iter().map(|&position| fat_binary.images[position]).collect(),
            }
        };
        self.fat_binaries.iter().map(pick_from).collect()
    }

    /// What the machine gets from each fat binary, of the images that are `present`.
    pub(crate) fn load(&self, machine: &GpuSetup, present: &[bool]) -> Result<Vec<LoadedImages>> {
        let mut all = self.pick(machine, present);
        let leftovers_fit = self.fit_of_leftovers(&all)?;
        for (fat_binary, loaded) in self.fat_binaries.iter().zip(&mut all) {
            match leftovers_fit {
                _ if fat_binary.loader != Loader::Leftover => {}
                None => *loaded = LoadedImages::default(),
                Some(Fit::Perhaps) => *loaded = LoadedImages { images: Vec::new(), possible: loaded.all().collect() },
                Some(fit) => loaded.images.iter_mut().for_each(|image| image.1 = fit),
            }
        }
        Ok(all)
    }

    /// The driver turns to the leftovers only where a device link's own images do not serve. It links them, so they
    /// serve only if every name that one of them needs is in another.
    fn fit_of_leftovers(&self, picks: &[LoadedImages]) -> Result<Option<Fit>> {
        let each = || self.fat_binaries.iter().zip(picks);
        let leftovers = || each().filter(|(fat_binary, _)| fat_binary.loader == Loader::Leftover).map(|(_, pick)| pick);
        if leftovers().all(LoadedImages::is_empty) {
            return Ok(None);
        }
        if self.records.is_none() {
            return Ok(Some(Fit::Perhaps));
        }
        let is_unserved =
            |(fat_binary, pick): (&FatBinaryImages, &LoadedImages)| fat_binary.has_leftovers && pick.images.is_empty();
        if self.empty_device_links == 0 && !each().any(is_unserved) {
            return Ok(None);
        }
        let inputs: Vec<usize> = leftovers().flat_map(|pick| &pick.images).map(|&(image, _)| image).collect();
        if !inputs.is_empty() && self.can_be_linked(&inputs)? {
            return Ok(Some(Fit::Compiled));
        }
        // The file does not tell which leftovers belong to which link, so what is lacking may concern only one of several.
        Ok((self.device_links > 1).then_some(Fit::Perhaps))
    }

    /// Whether a loader would look in this fat binary for the code of one of the vendor's GPUs.
    pub(crate) fn concerns(&self, fat_binary: &FatBinaryImages, vendor: Vendor) -> bool {
        let (_, labels) = &self.shapes[fat_binary.shape];
        !fat_binary.is_stray && labels.iter().any(|(target, _)| is_for_vendor(target, vendor))
    }

    /// Whether the file has, or had before it was pruned, code that a loader looks at for the vendor's GPUs.
    pub(crate) fn has_code_for(&self, vendor: Vendor) -> bool {
        self.is_gutted(vendor)
            || self.has_emptied(vendor)
            || self.fat_binaries.iter().any(|it| self.concerns(it, vendor))
    }

    /// Whether the vendor's runtime is given nothing but empty fat binaries.
    pub(crate) fn is_gutted(&self, vendor: Vendor) -> bool {
        self.given_empty.iter().any(|kind| kind.vendor() == Some(vendor))
            && !self.fat_binaries.iter().any(|fat_binary| self.concerns(fat_binary, vendor))
    }

    /// The GPUs that the file has images for. The leftovers of a device link add none, since NVIDIA's own are for every GPU.
    pub(crate) fn own_gpus(&self) -> BTreeSet<Target> {
        let labels = self.labels(|fat_binary| !fat_binary.is_stray && fat_binary.loader != Loader::Leftover);
        let of_known_kind = labels.into_iter().filter(|label| !is_unknown_kind(label));
        let targets = of_known_kind.map(|(target, _)| target);
        targets.filter(|target| target.sm().is_some() || target.amd().is_some()).cloned().collect()
    }

    /// Whether the runtime is given a fat binary that holds no image, whoever left it so.
    pub(crate) fn is_registered_without_code(&self, kind: OffloadKind) -> bool {
        self.given_empty.contains(&kind)
    }

    /// Whether one of the vendor's runtimes is given a fat binary that `prune` has emptied.
    pub(crate) fn has_emptied(&self, vendor: Vendor) -> bool {
        self.emptied.iter().any(|kind| kind.vendor() == Some(vendor))
    }

    /// The distinct labels of the images that are in these fat binaries.
    pub(crate) fn labels(&self, is_wanted: impl Fn(&FatBinaryImages) -> bool) -> IndexSet<&Label> {
        let shapes: IndexSet<usize> = self.fat_binaries.iter().filter(|it| is_wanted(it)).map(|it| it.shape).collect();
        shapes.into_iter().flat_map(|shape| &self.shapes[shape].1).collect()
    }

    /// A mask in which every image is present.
    pub(crate) fn everything(&self) -> Vec<bool> {
        vec![true; self.images.len()]
    }
}

/// Whether the two stand in for each other on different GPUs. An offload binary, or a section of HIP's old driver, holds
/// one image, and its alternatives lie beside it.
fn are_alternatives(one: &FoundImage<'_>, other: &FoundImage<'_>) -> bool {
    let is_alone = |image: &FoundImage<'_>| {
        image.stored.container == Container::OffloadBinary || image.role == SectionRole::OldDriver
    };
    let are_alike = (one.role, one.place) == (other.role, other.place);
    one.container_offset == other.container_offset || (is_alone(one) && is_alone(other) && are_alike)
}

/// OpenMP's finished images, by the offsets at which a record may point to them. A record points at the image, but older
/// releases of LLVM had it point at the container.
pub(crate) fn openmp_images_by_start(images: &[FoundImage<'_>]) -> HashMap<usize, Vec<usize>> {
    let mut by_start: HashMap<usize, Vec<usize>> = HashMap::default();
    for (index, image) in images.iter().enumerate() {
        if image.stored.container == Container::OffloadBinary && image.role == SectionRole::Finished {
            by_start.entry(image.container_offset).or_default().push(index);
            by_start.entry(image.stored.offset).or_default().push(index);
        }
    }
    by_start
}

fn openmp_starts(images: &[FoundImage<'_>]) -> Vec<usize> {
    let mut starts: Vec<usize> = openmp_images_by_start(images).into_keys().collect();
    starts.sort_unstable();
    starts
}
