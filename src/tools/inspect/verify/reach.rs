//! Finds the kernels that a GPU got from an earlier file and no longer gets from a later one, for the rule `lost-gpu`.
//!
//! Kernels are matched by *stable* names, which leave out what differs from one build to the next.
//!
//! The rule belongs to `diff --fail-on`. Each file goes through the checks of `verify`, which show the device images
//! that each GPU loads (its `serving` images). A kernel's *family* is the template that it is an instance of.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::{VerifyCriteria, coverage::CheckedGpu};
use crate::{
    base::{ImageFormat, Target, target::alias::GPUS},
    format::payload::names,
    tools::loading::{ChosenGpu, GpuSelection},
};

/// A kernel that the later file still has, but no longer for some GPUs that got it from the earlier one.
pub(crate) struct KernelLostByGpus {
    pub(crate) name: String,
    /// The template that the kernel is an instance of, or else its own name.
    pub(crate) family: String,
    /// The GPUs that have lost the kernel.
    pub(crate) gpus: Vec<String>,
}

/// Gives each kernel a number that is the same in both files.
#[derive(Default)]
struct KernelNumbering {
    by_symbol: HashMap<Box<[u8]>, usize>,
    /// Each kernel's stable name, and its family.
    kernels: IndexMap<String, String>,
}

impl KernelNumbering {
    fn number(&mut self, symbol: &[u8]) -> usize {
        if let Some(&number) = self.by_symbol.get(symbol) {
            return number;
        }
        let text = String::from_utf8_lossy(symbol);
        let readable = names::readable(symbol);
        let family = names::family_of(&text, &readable);
        // A target region's name holds its line, which any edit may change.
        let name =
            if names::is_target_region(symbol) { family.clone() } else { names::without_build_namespaces(&readable) };
        let (number, _) = self.kernels.insert_full(name, family);
        self.by_symbol.insert(symbol.into(), number);
        number
    }
}

/// The kernels of one file, by their numbers in the [`KernelNumbering`].
struct KernelReach {
    /// The kernels that any image has.
    built: HashSet<usize>,
    /// The kernels that each GPU gets. They are `None` if the GPU loads an image that does not list its kernels, and so
    /// may get them all.
    by_gpu: Vec<Option<HashSet<usize>>>,
}

impl KernelReach {
    fn of(path: &Path, gpus: &[CheckedGpu], numbering: &mut KernelNumbering) -> Self {
        let mut reach = Self { built: HashSet::default(), by_gpu: vec![Some(HashSet::default()); gpus.len()] };
        VerifyCriteria { gpus, drivers: &[], is_partial: true }.judge(path, &mut |file_coverage| {
            // The images are shown once for each GPU, and need counting only once.
            if file_coverage.gpu == 0 {
                let symbols = file_coverage.images.iter().flat_map(|image| &image.kernels);
                reach.built.extend(symbols.map(|symbol| numbering.number(symbol)));
            }
            for (_, image) in &file_coverage.coverage.serving {
                let kernels = &mut reach.by_gpu[file_coverage.gpu];
                if image.names.is_none() && image.format != ImageFormat::Unknown {
                    *kernels = None;
                }
                if let Some(kernels) = kernels {
                    kernels.extend(image.kernels.iter().map(|symbol| numbering.number(symbol)));
                }
            }
            Ok(())
        });
        reach
    }
}

/// Returns the kernels that some GPU has lost between the two files. The GPUs are the `selection`'s, or else all known
/// GPUs.
pub(crate) fn kernels_lost_by_gpus(
    [before, after]: [&Path; 2],
    selection: Option<&GpuSelection>,
) -> Vec<KernelLostByGpus> {
    let mut targets: Vec<Target> = match selection {
        Some(selection) => selection.gpus(&[]).into_iter().map(|gpu| gpu.target).collect(),
        None => GPUS.iter().map(|known| known.target.clone()).collect(),
    };
    targets.sort();
    targets.dedup();
    let gpus: Vec<CheckedGpu> =
        targets.into_iter().map(|target| CheckedGpu::new(ChosenGpu::listed(target), &[])).collect();
    let mut numbering = KernelNumbering::default();
    let before = KernelReach::of(before, &gpus, &mut numbering);
    let after = KernelReach::of(after, &gpus, &mut numbering);

    let mut lost_kernels = Vec::new();
    for (number, (name, family)) in
        numbering.kernels.into_iter().enumerate().filter(|(number, _)| after.built.contains(number))
    {
        let has_lost_it = |&index: &usize| {
            let had_it = before.by_gpu[index].as_ref().is_some_and(|kernels| kernels.contains(&number));
            had_it && after.by_gpu[index].as_ref().is_some_and(|kernels| !kernels.contains(&number))
        };
        let lost_by: Vec<String> = (0..gpus.len()).filter(has_lost_it).map(|index| gpus[index].to_string()).collect();
        if !lost_by.is_empty() {
            lost_kernels.push(KernelLostByGpus { name, family, gpus: lost_by });
        }
    }
    lost_kernels
}
