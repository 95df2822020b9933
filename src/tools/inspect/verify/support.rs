//! Makes the table of the GPUs that a file runs on, by the same rules as `verify --gpu`.
//!
//! This is the table of `inspect --runs-on`. The checks of `verify` show each file's *coverage* of each GPU: the images
//! that the GPU loads, which *serve* it, and the kernels that it lacks. A [`Tally`] adds these up for one GPU. A GPU's
//! default settings and driver are the *assumed* ones. *Pruning* drops the images that a GPU does not need, except
//! *bare* ones, which are files of their own, and *stray* ones, which are not registered with a runtime.

use std::{collections::BTreeSet, path::Path};

use serde::Serialize;

use super::{FileCoverage, OpenedImage, VerifyCriteria, check_opens, coverage::CheckedGpu};
use crate::{
    base::{Origin, Result, Target, target::alias::GPUS},
    format::images::ImagePlace,
    tools::loading::{ChosenGpu, Fit, GpuSelection, LibraryCensus, Requirement},
};

/// How a file runs on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SupportLevel {
    /// The GPU gets machine code.
    Native,
    /// The runtime compiles some of the code when it loads the file.
    CompiledAtLoad,
    /// The code fits the GPU, but awaits a device link.
    OnceLinked,
    /// Some kernels or some libraries have no code for the GPU, but most libraries do.
    Partly,
    /// The GPU is served only with a setting or a driver that is not the assumed one.
    Perhaps,
    /// Nothing serves the GPU or, in a wheel or folder, most libraries have nothing for it.
    No,
}

/// One row of the table: GPUs of one generation that all get the same from the file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Support {
    /// The name of the GPUs' family.
    pub generation: &'static str,
    /// The GPUs' target IDs.
    pub gpus: Vec<String>,
    /// The products that have these GPUs.
    pub products: Vec<&'static str>,
    /// What each of the GPUs gets from the file.
    #[serde(flatten)]
    pub outcome: GpuOutcome,
}

/// What a GPU gets from a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuOutcome {
    /// Whether the file runs on the GPU, and how.
    pub runs: SupportLevel,
    /// The number of kernels that have code for the GPU.
    pub kernels: usize,
    /// The number of kernels that have no code for the GPU.
    pub missing_kernels: usize,
    /// The oldest driver or ROCm that loads the code.
    pub needs: Option<String>,
    /// The feature of the file, or the GPU itself, that calls for the driver in `needs`.
    pub needed_for: Option<String>,
    /// The stored bytes of the images that pruning for the GPU would drop.
    pub prune_saves: u64,
    /// The number of libraries in a wheel or folder that have code for the GPU's vendor.
    pub libraries: usize,
    /// The file names of the libraries that have code for the vendor, but nothing for the GPU.
    pub libraries_without_code: Vec<String>,
    /// The file names of the libraries that lack only some kernels for the GPU.
    pub libraries_with_gaps: Vec<String>,
}

/// What has been seen for one GPU so far.
#[derive(Clone, Default)]
struct Tally {
    /// Whether any image is for the GPU's vendor.
    is_relevant: bool,
    /// The worst fit among the images that serve the GPU.
    fit: Option<Fit>,
    kernels: usize,
    missing: usize,
    /// Whether `prune` has emptied a fat binary, so that kernels are gone whose names are not known.
    has_gaps: bool,
    has_linked_code: bool,
    requirement: Option<Requirement>,
    /// The stored bytes of the images that pruning for the GPU would drop.
    dropped: u64,
    /// The files that lack some kernels.
    with_gaps: Vec<Origin>,
    /// The files that serve only with another setting or driver.
    perhaps_serving: Vec<Origin>,
}

/// Tells which GPUs run a file, the oldest generation of each vendor first. `targets` lists IDs, products, families or
/// globs. If it is empty, all known GPUs of the vendors that the file has code for are judged.
///
/// Code that cannot be read serves no GPU, and [`verify`](super::verify) tells what is wrong with it.
pub fn runs_on(path: impl AsRef<Path>, targets: &[String]) -> Result<Vec<Support>> {
    check_opens(path.as_ref())?;
    Ok(support_table(path.as_ref(), GpuSelection::parse(targets)?.as_ref()))
}

/// Returns the rows for each vendor that the file has code for, with the oldest generation first. With a `selection`,
/// only its GPUs are judged.
pub(crate) fn support_table(path: &Path, selection: Option<&GpuSelection>) -> Vec<Support> {
    let targets: BTreeSet<Target> = match selection {
        Some(selection) => {
            selection.gpus(&[]).into_iter().filter(|gpu| !gpu.is_future()).map(|gpu| gpu.target).collect()
        }
        None => GPUS.iter().map(|known| known.target.clone()).collect(),
    };
    let row_of = |gpu: &Target| GPUS.iter().position(|row| row.target.is_refined_by(gpu)).unwrap_or(GPUS.len());
    let mut targets = Vec::from_iter(targets);
    targets.sort_by_cached_key(row_of);
    let gpus: Vec<CheckedGpu> =
        targets.iter().map(|target| CheckedGpu::new(ChosenGpu::listed(target.clone()), &[])).collect();
    let mut tallies = vec![Tally::default(); gpus.len()];
    let criteria = VerifyCriteria { gpus: &gpus, drivers: &[], is_partial: true };
    let judgement = criteria.judge(path, &mut |file_coverage| {
        tallies[file_coverage.gpu].add(gpus[file_coverage.gpu].target(), &file_coverage)
    });

    let mut rows: Vec<Support> = Vec::new();
    for ((gpu, tally), census) in targets.iter().zip(tallies).zip(judgement.censuses) {
        if !tally.is_relevant {
            continue;
        }
        let known = GPUS.get(row_of(gpu));
        let generation = known.map_or("other", |known| known.family);
        let outcome = tally.outcome(gpu, &census);
        let alike = rows.iter().position(|row| row.generation == generation && row.outcome == outcome);
        // A new row goes after the last row of its generation.
        let index = alike.unwrap_or_else(|| {
            let end = rows.iter().rposition(|row| row.generation == generation).map_or(rows.len(), |last| last + 1);
            rows.insert(end, Support { generation, gpus: Vec::new(), products: Vec::new(), outcome });
            end
        });
        rows[index].gpus.push(gpu.arch().to_owned());
        rows[index].products.extend(known.iter().flat_map(|known| &known.products));
    }
    rows
}

impl Tally {
    /// Adds what one object, program or container has for the GPU.
    fn add(&mut self, gpu: &Target, file_coverage: &FileCoverage<'_, '_>) -> Result<()> {
        let FileCoverage { coverage, leaf, images, .. } = file_coverage;
        self.is_relevant |= images.iter().any(|image| image.target.is_for_vendor(gpu.vendor()));
        self.has_gaps |= coverage.has_gaps;
        // A file of nothing but variables is served all the same.
        let has_no_kernels = !images.iter().any(OpenedImage::may_have_kernels);
        for &(fit, image) in coverage.serving.iter().filter(|(_, image)| has_no_kernels || image.may_have_kernels()) {
            self.has_linked_code |= coverage.has_linked_code;
            self.fit = Some(self.fit.map_or(fit, |worst| worst.min(fit)));
            self.kernels += image.kernels.len();
        }
        let needs = coverage.serving.iter().filter_map(|(_, image)| image.requirement.as_ref());
        self.requirement = needs.chain(&self.requirement).max().cloned();
        // A bare image is loaded by name, so one for another GPU is not missed.
        if images.iter().all(|image| image.place != ImagePlace::Bare) {
            self.missing += coverage.missing.len();
            if coverage.has_gaps || !coverage.missing.is_empty() {
                self.with_gaps.push(leaf.file.clone());
            }
        }
        if coverage.is_perhaps_served && !coverage.is_served() {
            self.perhaps_serving.push(leaf.file.clone());
        }

        self.add_prune_savings(gpu, file_coverage)
    }

    /// Adds the size of the images that pruning for the GPU would drop.
    fn add_prune_savings(&mut self, gpu: &Target, file_coverage: &FileCoverage<'_, '_>) -> Result<()> {
        let FileCoverage { leaf, inventory, images, .. } = file_coverage;
        let needed = GpuSelection::of_gpu(gpu).needed(inventory, &inventory.everything())?;
        let prunable = inventory
            .fat_binaries
            .iter()
            .filter(|fat_binary| !fat_binary.is_stray)
            .flat_map(|fat_binary| &fat_binary.images);
        let is_dropped = |&&image: &&usize| {
            !needed[image] && images[image].place != ImagePlace::Bare && images[image].is_for_a_gpu()
        };
        self.dropped += prunable.filter(is_dropped).map(|&image| leaf.images[image].stored.stored_size).sum::<u64>();
        Ok(())
    }

    /// Sums up the tally. The `census` says how the libraries of a wheel or folder serve the GPU.
    fn outcome(mut self, gpu: &Target, census: &LibraryCensus) -> GpuOutcome {
        let could_run =
            !self.perhaps_serving.is_empty() && !census.if_served_by(&self.perhaps_serving).is_mostly_lacking();
        let fit = if census.is_mostly_lacking() { None } else { self.fit };
        let runs = match fit {
            None if could_run => SupportLevel::Perhaps,
            None => SupportLevel::No,
            Some(_) if self.missing > 0 || self.has_gaps || census.lacking().next().is_some() => SupportLevel::Partly,
            Some(_) if !self.has_linked_code => SupportLevel::OnceLinked,
            Some(Fit::Native) => SupportLevel::Native,
            Some(_) => SupportLevel::CompiledAtLoad,
        };
        let requirement = match runs {
            SupportLevel::No | SupportLevel::OnceLinked => None,
            SupportLevel::Perhaps => {
                Requirement::of_jetson_rules(gpu).and_then(|rules| Requirement::of_gpu(gpu).max(Some(rules)))
            }
            _ => self.requirement.max(Requirement::of_gpu(gpu)),
        };
        let is_served = !matches!(runs, SupportLevel::No | SupportLevel::Perhaps);
        self.with_gaps.dedup();
        self.with_gaps.retain(|library| {
            is_served && census.library_count() > 0 && !census.lacking().any(|lacking| lacking == library)
        });
        GpuOutcome {
            runs,
            kernels: if is_served { self.kernels } else { 0 },
            missing_kernels: if is_served { self.missing } else { 0 },
            needs: requirement.as_ref().map(Requirement::to_string),
            needed_for: requirement.map(|requirement| requirement.cause),
            prune_saves: if runs == SupportLevel::No { 0 } else { self.dropped },
            libraries: census.library_count(),
            libraries_without_code: census.lacking().map(Origin::file_name).collect(),
            libraries_with_gaps: self.with_gaps.iter().map(Origin::file_name).collect(),
        }
    }
}
