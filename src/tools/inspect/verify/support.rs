//! The table of the GPUs that a file runs on, by the same rules as `verify --gpu`.

use std::{collections::BTreeSet, path::Path};

use serde::Serialize;

use super::{Opened, Question, Sighting, coverage::Gpu};
use crate::{
    base::{Origin, Result, Target, target::alias::GPUS},
    format::images::Place,
    tools::loading::{Census, ChosenGpu, Fit, Requirement, Selection, is_for_vendor},
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Runs {
    Native,
    CompiledAtLoad,
    OnceLinked,
    /// Some kernels or some libraries have no code for the GPU, but most libraries do.
    Partly,
    /// The GPU is served only with a setting or a driver that is not the assumed one.
    Perhaps,
    /// Nothing serves the GPU or, in a wheel or folder, most libraries have nothing for it.
    No,
}

/// GPUs of one generation that fare alike.
#[derive(Serialize)]
pub(crate) struct Support {
    pub(crate) generation: &'static str,
    pub(crate) gpus: Vec<String>,
    pub(crate) products: Vec<&'static str>,
    #[serde(flatten)]
    pub(crate) outcome: Outcome,
}

#[derive(PartialEq, Eq, Serialize)]
pub(crate) struct Outcome {
    pub(crate) runs: Runs,
    /// How many kernels have code for them, and how many have none.
    pub(crate) kernels: usize,
    pub(crate) missing_kernels: usize,
    /// The oldest driver or ROCm, and why.
    pub(crate) needs: Option<String>,
    pub(crate) needed_for: Option<String>,
    /// The stored bytes of the images that `prune --gpu` would drop for one of them.
    pub(crate) prune_saves: u64,
    /// The number of libraries in a wheel or folder that have code for their vendor.
    pub(crate) libraries: usize,
    /// The file names of those libraries that have nothing for them.
    pub(crate) libraries_without_code: Vec<String>,
    /// The file names of those that lack only some kernels.
    pub(crate) libraries_with_gaps: Vec<String>,
}

/// What has been seen for one GPU so far.
#[derive(Clone, Default)]
struct Tally {
    is_relevant: bool,
    /// The worst among the images that serve.
    fit: Option<Fit>,
    kernels: usize,
    missing: usize,
    has_gaps: bool,
    has_linked_code: bool,
    requirement: Option<Requirement>,
    dropped: u64,
    /// The files that lack some kernels.
    with_gaps: Vec<Origin>,
    /// The files that serve only with another setting or driver.
    perhaps_serving: Vec<Origin>,
}

/// The generations of each vendor that the file has code for, the oldest first. With a `selection`, only its GPUs.
pub(crate) fn table(path: &Path, selection: Option<&Selection>) -> Vec<Support> {
    let targets: BTreeSet<Target> = match selection {
        Some(selection) => {
            selection.gpus(&[]).into_iter().filter(|gpu| !gpu.is_future()).map(|gpu| gpu.target).collect()
        }
        None => GPUS.iter().map(|known| known.target.clone()).collect(),
    };
    let row_of = |gpu: &Target| GPUS.iter().position(|row| row.target.is_refined_by(gpu)).unwrap_or(GPUS.len());
    let mut targets = Vec::from_iter(targets);
    targets.sort_by_cached_key(row_of);
    let gpus: Vec<Gpu> = targets.iter().map(|target| Gpu::new(ChosenGpu::listed(target.clone()), &[])).collect();
    let mut tallies = vec![Tally::default(); gpus.len()];
    let question = Question { gpus: &gpus, drivers: &[], is_partial: true };
    let judgement =
        question.judge(path, &mut |sighting| tallies[sighting.gpu].add(gpus[sighting.gpu].target(), &sighting));

    let mut rows: Vec<Support> = Vec::new();
    for ((gpu, tally), census) in targets.iter().zip(tallies).zip(judgement.censuses) {
        if !tally.is_relevant {
            continue;
        }
        let known = GPUS.get(row_of(gpu));
        let generation = known.map_or("other", |known| known.family);
        let outcome = tally.outcome(gpu, &census);
        let alike = rows.iter().position(|row| row.generation == generation && row.outcome == outcome);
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
    fn add(&mut self, gpu: &Target, sighting: &Sighting<'_, '_>) -> Result<()> {
        let Sighting { coverage, leaf, inventory, images, .. } = sighting;
        self.is_relevant |= images.iter().any(|image| is_for_vendor(&image.target, gpu.vendor()));
        self.has_gaps |= coverage.has_gaps;
        // A file of nothing but variables is served all the same.
        let has_no_kernels = !images.iter().any(Opened::may_have_kernels);
        for &(fit, image) in coverage.serving.iter().filter(|(_, image)| has_no_kernels || image.may_have_kernels()) {
            self.has_linked_code |= coverage.has_linked_code;
            self.fit = Some(self.fit.map_or(fit, |worst| worst.min(fit)));
            self.kernels += image.kernels.len();
        }
        let needs = coverage.serving.iter().filter_map(|(_, image)| image.requirement.as_ref());
        self.requirement = needs.chain(&self.requirement).max().cloned();
        // A bare image is loaded by name, so one for another GPU is not missed.
        if images.iter().all(|image| image.place != Place::Bare) {
            self.missing += coverage.missing.len();
            if coverage.has_gaps || !coverage.missing.is_empty() {
                self.with_gaps.push(leaf.file.clone());
            }
        }
        if coverage.is_perhaps_served && !coverage.is_served() {
            self.perhaps_serving.push(leaf.file.clone());
        }

        let needed = Selection::of_gpu(gpu).needed(inventory, &inventory.everything())?;
        let touchable =
            inventory.fat_binaries.iter().filter(|fat_binary| !fat_binary.is_stray).flat_map(|it| &it.images);
        let is_dropped =
            |&&image: &&usize| !needed[image] && images[image].place != Place::Bare && images[image].is_for_a_gpu();
        self.dropped += touchable.filter(is_dropped).map(|&image| leaf.images[image].stored.stored_size).sum::<u64>();
        Ok(())
    }

    fn outcome(mut self, gpu: &Target, census: &Census) -> Outcome {
        let could_run =
            !self.perhaps_serving.is_empty() && !census.if_served_by(&self.perhaps_serving).is_mostly_lacking();
        let runs = match self.fit.filter(|_| !census.is_mostly_lacking()) {
            None if could_run => Runs::Perhaps,
            None => Runs::No,
            Some(_) if self.missing > 0 || self.has_gaps || census.lacking().next().is_some() => Runs::Partly,
            Some(_) if !self.has_linked_code => Runs::OnceLinked,
            Some(Fit::Native) => Runs::Native,
            Some(_) => Runs::CompiledAtLoad,
        };
        let requirement = match runs {
            Runs::No | Runs::OnceLinked => None,
            Runs::Perhaps => Requirement::of_jetson_rules(gpu),
            _ => self.requirement.max(Requirement::of_gpu(gpu)),
        };
        let is_served = !matches!(runs, Runs::No | Runs::Perhaps);
        self.with_gaps.dedup();
        self.with_gaps
            .retain(|library| is_served && census.library_count() > 0 && !census.lacking().any(|it| it == library));
        Outcome {
            runs,
            kernels: if is_served { self.kernels } else { 0 },
            missing_kernels: if is_served { self.missing } else { 0 },
            needs: requirement.as_ref().map(Requirement::to_string),
            needed_for: requirement.map(|requirement| requirement.cause),
            prune_saves: if runs == Runs::No { 0 } else { self.dropped },
            libraries: census.library_count(),
            libraries_without_code: census.lacking().map(Origin::file_name).collect(),
            libraries_with_gaps: self.with_gaps.iter().map(Origin::file_name).collect(),
        }
    }
}
