//! The ledger, which sums up what pruning has done to the files so far, and judges whether the list of GPUs suits them.
//!
//! A mistyped or unsuitable list would cost the code that it was meant to keep, so the `judge_` functions run before
//! any file is replaced. An image's *label* is its target and its format. A *loose* file is a bare image or container
//! in a package, which can only be dropped whole.
//!
//! Pruning drops the device images that no GPU of the user's list needs. A *bare* image is a file of its own. A file
//! *serves* a GPU that can load its code, and its *service* says how well: with machine code, with code to compile, or
//! only perhaps. A *census* counts the libraries that serve a GPU and those that do not. A *group* is the GPUs that one
//! name of the list stands for, such as a family or a glob.

use std::collections::BTreeSet;

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};

use super::{PruneRequest, Pruned, PrunedFile, PrunedGpu};
use crate::{
    base::{Diagnostic, Error, ErrorKind, ImageFormat, Origin, Phrase, Result, Target, text},
    format::{
        container::{ImageLabel, Storage},
        images::LeafFile,
    },
    tools::{
        loading::{ChosenGpu, Fit, LibraryCensus, Naming, ServiceToGpu},
        package::nothing_matches,
    },
};

/// What one file has for each chosen GPU of the vendors that it has code for.
pub(super) type Services = IndexMap<ChosenGpu, ServiceToGpu>;

/// The report on some files, with the facts that are needed to judge the list of GPUs against them.
#[derive(Default)]
pub(super) struct PruneLedger {
    pub(super) report: Pruned,
    /// The labels of the images that could have been dropped.
    pub(super) labels: BTreeSet<ImageLabel>,
    /// The labels of the images in the loose files that could have been dropped.
    pub(super) loose_labels: BTreeSet<ImageLabel>,
    /// Whether the list of GPUs asks for any of the images that `labels` describes.
    pub(super) serves_the_list: bool,
    /// Whether any container could take the codec that was asked for.
    pub(super) can_compress: bool,
    /// The reasons why some files of a wheel or folder cannot be pruned, though they are sound.
    pub(super) left_alone: Vec<Error>,
    /// Each library or program with device code, and what it has for the chosen GPUs.
    libraries: Vec<(Origin, Services)>,
}

impl PruneLedger {
    pub(super) fn add_file(&mut self, origin: &Origin, mut file: PrunedFile, services: Services) {
        let lacking = services.iter().filter(|(_, service)| service.best_fit().is_none());
        file.nothing_for = lacking.map(|(gpu, _)| gpu.to_string()).collect::<IndexSet<String>>().into_iter().collect();
        self.report.kept += file.kept;
        self.report.removed += file.removed;
        self.report.size_before += file.size_before;
        self.report.size_after += file.size_after;
        self.report.size_stayed += file.size_stayed;
        self.report.files.push(file);
        self.libraries.push((origin.clone(), services));
    }

    pub(super) fn add_dropped_file(&mut self, leaf: &LeafFile<'_>) {
        let name = leaf.origin.member().map_or_else(|| leaf.origin.path().to_string_lossy(), Into::into);
        self.report.dropped_files.push(name.into_owned());
        self.report.removed += leaf.images.len();
        self.report.size_before += leaf.size as u64;
        self.report.size_dropped += leaf.size as u64;
    }

    /// Adds all that another ledger holds.
    pub(super) fn add(&mut self, other: Self) {
        let report = &mut self.report;
        report.kept += other.report.kept;
        report.removed += other.report.removed;
        report.size_before += other.report.size_before;
        report.size_after += other.report.size_after;
        report.size_still_linked += other.report.size_still_linked;
        report.size_stayed += other.report.size_stayed;
        report.files.extend(other.report.files);
        report.warnings.extend(other.report.warnings);
        report.errors.extend(other.report.errors);
        report.dropped_files.extend(other.report.dropped_files);
        report.size_dropped += other.report.size_dropped;
        self.labels.extend(other.labels);
        self.loose_labels.extend(other.loose_labels);
        self.serves_the_list |= other.serves_the_list;
        self.can_compress |= other.can_compress;
        self.left_alone.extend(other.left_alone);
        self.libraries.extend(other.libraries);
    }

    /// Counts another ledger's files when this ledger is judged, but leaves them out of the report.
    pub(super) fn add_libraries_of(&mut self, other: &Self) {
        self.libraries.extend(other.libraries.iter().cloned());
        self.labels.extend(other.labels.iter().cloned());
        self.serves_the_list |= other.serves_the_list;
    }

    /// Fails if no file of a package could be pruned and some were left alone, with the reasons why they were.
    pub(super) fn refuse_if_all_are_left_alone(&self) -> Result<()> {
        if !self.report.files.is_empty() {
            return Ok(());
        }
        all_in_one(self.left_alone.clone()).map_or(Ok(()), Err)
    }

    /// Refuses a list with a name that chooses nothing. A mistyped name would cost the code that it was meant to keep.
    pub(super) fn judge_list(&self, request: &PruneRequest<'_>) -> Result<()> {
        let targets: Vec<&Target> = self.labels.union(&self.loose_labels).map(|(target, _)| target).collect();
        // Code that names no processor, such as a compiler's device library, is no sign that a package is for a GPU.
        let has_loose_file =
            |gpu: &ChosenGpu| self.loose_labels.iter().any(|label| !label.0.arch().is_empty() && gpu.may_load(label));
        let mut chosen = request.selection.iter().flat_map(|selection| selection.gpus(&targets));
        let serves_the_list = self.serves_the_list || chosen.any(|gpu| has_loose_file(&gpu));
        if !serves_the_list && (request.selection.is_some() || !self.can_compress) {
            if request.selection.is_some() && !targets.is_empty() {
                return Err(self.no_image_matches(&text::join(&request.options.keep, ", ")));
            }
            return Err(self.with_left_alone(nothing_matches(self.label_names())));
        }
        let Some(selection) = &request.selection else { return Ok(()) };
        let is_served = |gpu: &ChosenGpu| {
            self.libraries.iter().any(|(_, services)| services.get(gpu).is_some_and(|service| service.fit.is_some()))
                && (!gpu.is_virtual() || self.labels.iter().any(|label| gpu.prefers(label)))
        };
        let unserved = selection.unserved(&targets, |gpu| is_served(gpu) || has_loose_file(gpu));
        if unserved.is_empty() {
            return Ok(());
        }
        Err(self.no_image_matches(&unserved.join(", ")))
    }

    fn no_image_matches(&self, gpus: &str) -> Error {
        let error = Error::new(ErrorKind::Check, format!("no image matches {gpus}"));
        self.with_left_alone(error.note(format!("there is code for {}", text::join(self.label_names(), ", "))))
    }

    /// Puts the files that cannot be pruned before a refusal, since the code that the refusal misses may be in one of
    /// them.
    fn with_left_alone(&self, refusal: Error) -> Error {
        all_in_one(self.left_alone.iter().cloned().chain([refusal.clone()]).collect()).unwrap_or(refusal)
    }

    /// Judges one platform of a container image. A platform need not serve every GPU of the list, but it must not lose
    /// all its device code.
    pub(super) fn judge_platform(&self, request: &PruneRequest<'_>) -> Result<()> {
        self.judge_package(request)?;
        let loses_all = request.selection.is_some() && !self.labels.is_empty() && !self.serves_the_list;
        if loses_all && !request.options.force {
            let error = self.no_image_matches(&text::join(&request.options.keep, ", "));
            return Err(error.advise(Phrase::ForceThePlatform));
        }
        Ok(())
    }

    /// Refuses a wheel or folder in which most libraries have nothing for a chosen GPU, since pruning would empty them.
    pub(super) fn judge_package(&self, request: &PruneRequest<'_>) -> Result<()> {
        if request.options.force {
            return Ok(());
        }
        // A group of GPUs is judged as one, and a library serves it if it serves any of them.
        let are_judged_together = |gpu: &ChosenGpu, other: &ChosenGpu| match gpu.naming {
            Naming::InGroup(_) => gpu.naming == other.naming && gpu.target.vendor() == other.target.vendor(),
            Naming::Listed | Naming::InAlias => gpu.target == other.target,
        };
        let chosen = self.libraries.iter().flat_map(|(_, services)| services.keys());
        let chosen: IndexSet<&ChosenGpu> = chosen.filter(|gpu| !gpu.is_extra()).collect();
        for &gpu in &chosen {
            let mut census = LibraryCensus::default();
            for (library, services) in &self.libraries {
                let of_group = services.iter().filter(|(other, _)| are_judged_together(gpu, other));
                let service = of_group.map(|(_, service)| *service).reduce(ServiceToGpu::or);
                if let Some(standing) = service.and_then(|service| service.standing(Fit::Perhaps)) {
                    census.add(library, standing);
                }
            }
            if census.is_mostly_lacking() {
                let gpus: IndexSet<String> =
                    chosen.iter().filter(|other| are_judged_together(gpu, other)).map(ToString::to_string).collect();
                let gpus = text::some_of(gpus);
                if census.is_wholly_lacking() {
                    return Err(self.no_image_matches(&gpus));
                }
                return Err(
                    Error::from_diagnostic(ErrorKind::Check, census.describe(&gpus)).advise(Phrase::ForceThePackage)
                );
            }
        }
        Ok(())
    }

    /// Returns each target that there is code for. The format is added for PTX, and where a target has several formats.
    fn label_names(&self) -> impl Iterator<Item = String> {
        self.labels.union(&self.loose_labels).map(|(target, format)| {
            let has_other_format = self.labels.iter().any(|other| other.0 == *target && other.1 != *format);
            if has_other_format || *format == ImageFormat::Ptx {
                format!("{target} ({})", format.name())
            } else {
                target.to_string()
            }
        })
    }

    /// Completes the report with the last warnings, and with what each chosen GPU gets.
    pub(super) fn into_report(mut self, request: &PruneRequest<'_>) -> Pruned {
        let warning = |error: &Error| error.diagnostic().clone().note("the file is left as it is");
        self.report.warnings.extend(self.left_alone.iter().map(warning));
        let asks_for_compression = request.options.storage.is_some_and(|storage| storage != Storage::Plain);
        if asks_for_compression && !self.can_compress && !self.report.files.is_empty() {
            let message = "nothing was compressed, since only bundles (zstd, zlib) and fatbins (zstd, lz4) can be";
            self.report.warnings.push(Diagnostic::new(message));
        }
        Pruned { gpus: self.count_files_by_gpu(), ..self.report }
    }

    /// Counts, for each chosen GPU, the files that serve it in each way.
    fn count_files_by_gpu(&self) -> Vec<PrunedGpu> {
        let mut gpus: IndexMap<&Target, PrunedGpu> = IndexMap::new();
        for (_, services) in &self.libraries {
            let mut counted = HashSet::default();
            for (gpu, service) in services {
                if !counted.insert(&gpu.target) {
                    continue;
                }
                let counts = gpus
                    .entry(&gpu.target)
                    .or_insert_with(|| PrunedGpu { gpu: gpu.to_string(), ..PrunedGpu::default() });
                match service.best_fit() {
                    Some(Fit::Native) => counts.native += 1,
                    Some(Fit::Compiled) => counts.compiled += 1,
                    Some(Fit::Perhaps) => counts.perhaps += 1,
                    None => counts.nothing += 1,
                }
            }
        }
        gpus.sort_keys();
        gpus.into_values().collect()
    }
}

/// Joins errors into one that shows them all, so that none hides another. Returns `None` if there are none.
pub(super) fn all_in_one(errors: Vec<Error>) -> Option<Error> {
    let mut errors = errors.into_iter();
    let first = errors.next()?;
    Some(errors.fold(first, |all, other| all.note(format!("also {}", other.diagnostic().headline()))))
}
