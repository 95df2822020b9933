//! Groups the images of a file into fat binaries, and works out which images a machine loads from each.
//!
//! A *fat binary* is a set of images among which one [`Loader`] chooses. The choice goes by each image's *label*,
//! which is its target and its format.
//!
//! A *registration record* is the data in a host file that hands a fat binary to its runtime. A *stray* fat binary
//! lies among the program's other data, and no record leads to it.
//!
//! The *leftovers* are the inputs of a device link, which nvcc leaves in the program beside the link's result.
//! NVIDIA's driver can link them again for a GPU that the result does not serve.
//!
//! An image is known by its index in the file's list. A slice of booleans, such as `present`, has one for each image.
//!
//! A *machine* is a GPU with its settings and driver, and an image *serves* a machine that loads it. `verify`, `diff`
//! and `prune`, which drops the images for unwanted GPUs, take an [`Inventory`] of each file and query it. HIP's *old
//! driver* is clang without `--offload-new-driver`. A *finished* image awaits no device link.

use std::{collections::BTreeSet, sync::OnceLock};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::{
    Fit, GpuSetup, Loader, is_unknown_kind,
    names::NameCache,
    rules::{self, Pick},
};
use crate::{
    base::{Arena, OffloadKind, Result, Target, Vendor},
    format::{
        container::{self, Container, ImageLabel},
        host::read::{self, Records, SectionRole},
        images::{FoundImage, ImagePlace, LeafFile},
    },
};

/// Which of a vendor's GPUs a library's kernels are meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum KernelScope {
    /// The library has no kernels for the vendor.
    NoKernels,
    /// All the kernels are for targets with the suffix `a` or `f`, or `prune` has emptied a fat binary. It does that
    /// only in a package that serves the chosen GPUs without the dropped kernels.
    CertainGpus,
    /// The kernels are of general use, so a GPU that gets none of them is missing something.
    AnyGpu,
}

/// One fat binary: a set of images among which a loader chooses.
pub(crate) struct FatBinaryImages {
    pub(crate) loader: Loader,
    /// The indices of the images in the file's list, in the order in which the loader meets them.
    pub(crate) images: Vec<usize>,
    /// Whether the fat binary lies among the program's other data, where no registration record leads to it.
    pub(crate) is_stray: bool,
    /// Whether the fat binary is the result of a device link whose inputs the driver can link again.
    pub(crate) has_leftovers: bool,
    /// The index of this fat binary's loader and labels in `Inventory::shapes`.
    shape: usize,
}

impl FatBinaryImages {
    /// Whether this is the result of a device link that the driver can make again, or a leftover input of that link.
    pub(crate) fn is_of_device_link(&self) -> bool {
        self.has_leftovers || self.loader == Loader::Leftover
    }
}

/// The fat binaries of one object, program or container.
pub(crate) struct Inventory<'l, 'a> {
    pub(crate) images: &'l [FoundImage<'a>],
    pub(crate) fat_binaries: Vec<FatBinaryImages>,
    /// The file's registration records. They are `None` if they cannot be read, or if the file is no host file.
    pub(crate) records: Option<Records>,
    /// The runtimes that are given a fat binary which `prune` has emptied.
    pub(crate) emptied: BTreeSet<OffloadKind>,
    /// The runtimes that are given any fat binary without an image.
    kinds_with_empty_fat_binary: BTreeSet<OffloadKind>,
    /// The number of device links whose inputs are left over.
    device_links: usize,
    /// The number of device links whose inputs are left over, and whose own fat binary is empty.
    empty_device_links: usize,
    /// The distinct pairs of a loader and a list of labels. A library has thousands of fat binaries but few such
    /// shapes, so the rules are applied once for each shape.
    shapes: IndexSet<(Loader, Vec<ImageLabel>)>,
    /// The names in each image. They are read only when the labels do not tell enough.
    pub(super) names: NameCache,
    /// The scope of the file's kernels for AMD, which is worked out on first use.
    pub(super) amd_scope: OnceLock<KernelScope>,
    /// The scope of the file's kernels for NVIDIA, which is worked out on first use.
    pub(super) nvidia_scope: OnceLock<KernelScope>,
}

/// The images that one machine gets from one fat binary, by their indices in the file's list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LoadedImages {
    /// The images that are loaded, each with how well it suits the machine.
    pub(crate) images: Vec<(usize, Fit)>,
    /// The images that may be used as well, or instead.
    pub(crate) possible: Vec<usize>,
}

impl LoadedImages {
    /// Returns the images that are loaded, and then the images that may be.
    pub(crate) fn all(&self) -> impl Iterator<Item = usize> {
        self.images.iter().map(|&(image, _)| image).chain(self.possible.iter().copied())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.images.is_empty() && self.possible.is_empty()
    }
}

impl<'l, 'a> Inventory<'l, 'a> {
    /// Takes the inventory of a leaf, which is a file or archive member that holds no further files.
    pub(crate) fn of(leaf: &'l LeafFile<'a>) -> Result<Self> {
        Self::with_cache(leaf, NameCache::new(leaf))
    }

    /// Takes the inventory of a leaf, reusing the `names` that have been read. They must belong to the same leaf.
    pub(crate) fn with_cache(leaf: &'l LeafFile<'a>, names: NameCache) -> Result<Self> {
        let images = &leaf.images[..];
        let records = leaf.host.map(|host| read::records(host, &openmp_starts(images))).transpose()?.flatten();
        let mut inventory = Self {
            images,
            fat_binaries: Vec::new(),
            records: None,
            emptied: BTreeSet::new(),
            kinds_with_empty_fat_binary: BTreeSet::new(),
            device_links: 0,
            empty_device_links: 0,
            shapes: IndexSet::new(),
            names,
            amd_scope: OnceLock::new(),
            nvidia_scope: OnceLock::new(),
        };
        let no_records = Records::default();
        inventory.add_fat_binaries(records.as_ref().unwrap_or(&no_records), leaf.is_linked());
        if let Some((host, records)) = leaf.host.zip(records.as_ref()) {
            inventory.note_empty_fat_binaries(host, records);
        }
        inventory.records = records;
        Ok(inventory)
    }

    /// Puts every image into a fat binary.
    fn add_fat_binaries(&mut self, records: &Records, is_linked: bool) {
        let is_listed = self.add_openmp_fat_binaries(records);
        let unlisted: Vec<usize> = (0..self.images.len()).filter(|&image| !is_listed[image]).collect();
        self.add_other_fat_binaries(&unlisted, records, is_linked);

        self.device_links = records.fat_binaries.iter().filter(|record| record.lists_link_inputs).count();
        let links_with_images = self.fat_binaries.iter().filter(|fat_binary| fat_binary.has_leftovers).count();
        self.empty_device_links = self.device_links - links_with_images;
    }

    /// Adds a fat binary for each OpenMP record, with the images that it lists. Returns whether each image is listed.
    fn add_openmp_fat_binaries(&mut self, records: &Records) -> Vec<bool> {
        let mut is_listed = vec![false; self.images.len()];
        let by_start = openmp_images_by_start(self.images);
        for record in &records.openmp {
            let listed = record.images.iter().flatten().filter_map(|code| by_start.get(&code.start));
            let listed: Vec<usize> = listed.flatten().copied().collect();
            listed.iter().for_each(|&image| is_listed[image] = true);
            self.add(Loader::OpenMp, listed, false, false);
        }
        is_listed
    }

    /// Adds a fat binary for each run of alternatives among the images that no OpenMP record lists.
    fn add_other_fat_binaries(&mut self, unlisted: &[usize], records: &Records, is_linked: bool) {
        let images = self.images;
        let record_of: HashMap<usize, _> =
            records.fat_binaries.iter().filter_map(|record| Some((record.target()?, record))).collect();
        for indices in unlisted.chunk_by(|&left, &right| are_alternatives(&images[left], &images[right])) {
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
    }

    fn add(&mut self, loader: Loader, images: Vec<usize>, is_stray: bool, has_leftovers: bool) {
        if images.is_empty() {
            return;
        }
        let labels = images.iter().map(|&image| self.images[image].stored.label()).collect();
        let (shape, _) = self.shapes.insert_full((loader, labels));
        self.fat_binaries.push(FatBinaryImages { loader, images, is_stray, has_leftovers, shape });
    }

    /// Notes which runtimes are given a fat binary without images, and whether `prune` has emptied it.
    ///
    /// An empty input of a device link is ignored. A device link's own fat binary does not count as emptied while
    /// leftovers remain, since the driver falls back on them.
    fn note_empty_fat_binaries(&mut self, host: &[u8], records: &Records) {
        let arena = Arena::default();
        let sections = read::device_sections(host, &arena).unwrap_or_default();
        let with_images: HashSet<usize> = self.images.iter().map(|image| image.container_offset).collect();
        let has_leftovers = self.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover);
        for record in &records.fat_binaries {
            let Some(start) = record.target().filter(|start| !with_images.contains(start)) else { continue };
            let section =
                sections.iter().find(|section| (section.offset..section.offset + section.bytes.len()).contains(&start));
            let bytes = section.map_or(&host[start..], |section| &section.bytes[start - section.offset..]);
            let is_empty = container::parse_one(bytes, &arena).is_ok_and(|(images, _)| images.is_empty());
            if !is_empty || section.is_some_and(|section| section.role == SectionRole::NvccRelocatable) {
                continue;
            }
            self.kinds_with_empty_fat_binary.insert(record.kind);
            if container::is_emptied(bytes) && !(record.lists_link_inputs && has_leftovers) {
                self.emptied.insert(record.kind);
            }
        }
    }

    /// Returns what the machine takes from each fat binary, of the images that are `present`.
    ///
    /// Each leftover is judged by itself here. [`load`](Self::load) also decides whether the driver uses the leftovers.
    pub(crate) fn pick(&self, machine: &GpuSetup, present: &[bool]) -> Vec<LoadedImages> {
        let mut pick_by_shape: HashMap<(usize, Vec<bool>), Pick> = HashMap::default();
        let pick_from = |fat_binary: &FatBinaryImages| {
            let is_present: Vec<bool> = fat_binary.images.iter().map(|&image| present[image]).collect();
            let pick = pick_by_shape.entry((fat_binary.shape, is_present)).or_insert_with_key(|(shape, is_present)| {
                let (loader, labels) = &self.shapes[*shape];
                let labels: Vec<_> =
                    labels.iter().zip(is_present).map(|(label, &present)| present.then_some(label)).collect();
                rules::pick(machine, *loader, &labels)
            });
            LoadedImages {
                images: pick.loaded.iter().map(|&(position, fit)| (fat_binary.images[position], fit)).collect(),
                possible: pick.possible.iter().map(|&position| fat_binary.images[position]).collect(),
            }
        };
        self.fat_binaries.iter().map(pick_from).collect()
    }

    /// Returns what the machine gets from each fat binary, of the images that are `present`.
    ///
    /// This differs from [`pick`](Self::pick) only for the leftovers, which the driver uses all together or not at all.
    pub(crate) fn load(&self, machine: &GpuSetup, present: &[bool]) -> Result<Vec<LoadedImages>> {
        let mut picks = self.pick(machine, present);
        let leftovers_fit = self.fit_of_leftovers(&picks)?;
        for (fat_binary, loaded) in self.fat_binaries.iter().zip(&mut picks) {
            if fat_binary.loader != Loader::Leftover {
                continue;
            }
            match leftovers_fit {
                None => *loaded = LoadedImages::default(),
                Some(Fit::Perhaps) => *loaded = LoadedImages { images: Vec::new(), possible: loaded.all().collect() },
                Some(fit) => loaded.images.iter_mut().for_each(|(_, image_fit)| *image_fit = fit),
            }
        }
        Ok(picks)
    }

    /// Returns how well the leftovers serve a machine with these picks, or `None` if the driver does not use them.
    ///
    /// The driver turns to the leftovers only where a device link's own images do not serve. It links them, so they
    /// serve only if every name that one of them needs is defined in one of them.
    fn fit_of_leftovers(&self, picks: &[LoadedImages]) -> Result<Option<Fit>> {
        let with_picks = || self.fat_binaries.iter().zip(picks);
        let leftovers =
            || with_picks().filter(|(fat_binary, _)| fat_binary.loader == Loader::Leftover).map(|(_, pick)| pick);
        if leftovers().all(LoadedImages::is_empty) {
            return Ok(None);
        }
        if self.records.is_none() {
            return Ok(Some(Fit::Perhaps));
        }
        let is_unserved =
            |(fat_binary, pick): (&FatBinaryImages, &LoadedImages)| fat_binary.has_leftovers && pick.images.is_empty();
        if self.empty_device_links == 0 && !with_picks().any(is_unserved) {
            return Ok(None);
        }
        let inputs: Vec<usize> = leftovers().flat_map(|pick| &pick.images).map(|&(image, _)| image).collect();
        if !inputs.is_empty() && self.can_be_linked(&inputs)? {
            return Ok(Some(Fit::Compiled));
        }
        // The file does not tell which leftovers belong to which link, so what is lacking may concern only one of
        // several.
        Ok((self.device_links > 1).then_some(Fit::Perhaps))
    }

    /// Whether a loader would look in this fat binary for the code of one of the vendor's GPUs.
    pub(crate) fn concerns(&self, fat_binary: &FatBinaryImages, vendor: Vendor) -> bool {
        let (_, labels) = &self.shapes[fat_binary.shape];
        !fat_binary.is_stray && labels.iter().any(|(target, _)| target.is_for_vendor(vendor))
    }

    /// Whether the file has, or had before it was pruned, code that a loader looks at for the vendor's GPUs.
    pub(crate) fn has_code_for(&self, vendor: Vendor) -> bool {
        self.has_only_empty_fat_binaries(vendor)
            || self.has_emptied(vendor)
            || self.fat_binaries.iter().any(|fat_binary| self.concerns(fat_binary, vendor))
    }

    /// Whether the vendor's runtime is given nothing but empty fat binaries.
    pub(crate) fn has_only_empty_fat_binaries(&self, vendor: Vendor) -> bool {
        self.kinds_with_empty_fat_binary.iter().any(|kind| kind.vendor() == Some(vendor))
            && !self.fat_binaries.iter().any(|fat_binary| self.concerns(fat_binary, vendor))
    }

    /// Returns the GPUs that the file has images for. Leftovers do not count, since the leftovers of NVIDIA's own
    /// libraries are for every GPU.
    pub(crate) fn own_gpus(&self) -> BTreeSet<Target> {
        let labels = self.labels(|fat_binary| !fat_binary.is_stray && fat_binary.loader != Loader::Leftover);
        let of_known_kind = labels.into_iter().filter(|label| !is_unknown_kind(label));
        let targets = of_known_kind.map(|(target, _)| target);
        targets.filter(|target| target.sm().is_some() || target.amd().is_some()).cloned().collect()
    }

    /// Whether the runtime is given a fat binary that holds no image, whoever left it so.
    pub(crate) fn is_registered_without_code(&self, kind: OffloadKind) -> bool {
        self.kinds_with_empty_fat_binary.contains(&kind)
    }

    /// Whether one of the vendor's runtimes is given a fat binary that `prune` has emptied.
    pub(crate) fn has_emptied(&self, vendor: Vendor) -> bool {
        self.emptied.iter().any(|kind| kind.vendor() == Some(vendor))
    }

    /// Returns the distinct labels of the images in the fat binaries that are wanted.
    pub(crate) fn labels(&self, is_wanted: impl Fn(&FatBinaryImages) -> bool) -> IndexSet<&ImageLabel> {
        let wanted = self.fat_binaries.iter().filter(|fat_binary| is_wanted(fat_binary));
        let shapes: IndexSet<usize> = wanted.map(|fat_binary| fat_binary.shape).collect();
        shapes.into_iter().flat_map(|shape| &self.shapes[shape].1).collect()
    }

    /// Returns a mask in which every image is present.
    pub(crate) fn everything(&self) -> Vec<bool> {
        vec![true; self.images.len()]
    }
}

/// Whether two neighbouring images stand in for each other on different GPUs, and so belong to one fat binary.
///
/// The images of one container are alternatives. An offload binary, or a section of HIP's old driver, holds only one
/// image, and its alternatives lie beside it.
fn are_alternatives(left: &FoundImage<'_>, right: &FoundImage<'_>) -> bool {
    let is_alone = |image: &FoundImage<'_>| {
        image.stored.container == Container::OffloadBinary || image.role == SectionRole::OldDriver
    };
    let are_alike = (left.role, left.place) == (right.role, right.place);
    left.container_offset == right.container_offset || (is_alone(left) && is_alone(right) && are_alike)
}

/// Returns OpenMP's finished images, by the offsets at which a record may point to them. A record points at the image,
/// but older releases of LLVM had it point at the container.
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

/// Returns the sorted offsets at which an OpenMP record may point to an image.
fn openmp_starts(images: &[FoundImage<'_>]) -> Vec<usize> {
    let mut starts: Vec<usize> = openmp_images_by_start(images).into_keys().collect();
    starts.sort_unstable();
    starts
}
