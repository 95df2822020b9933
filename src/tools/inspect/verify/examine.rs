//! Runs the checks of `verify` on one object, program or container.
//!
//! The images are opened, the registration is checked, and then each GPU's coverage is worked out. A finding is either
//! a *problem*, which fails the verdict, or a *warning*.
//!
//! A GPU's *coverage* is the images that it loads, which *serve* it, and the kernels that it lacks. The *offer* sums up
//! which GPUs the file serves, for the verdict on a whole package. The *inventory* groups the images into *fat
//! binaries*, which are sets among which a loader chooses, and one is *emptied* if `fatlink prune` has dropped all its
//! images. A *machine* is a GPU with its settings and driver. A *choice* names the images that a GPU would load.

use std::{collections::BTreeSet, fmt};

use foldhash::HashSet;
use rayon::prelude::*;

use super::{
    Choice, CoverageObserver, FileCoverage, Verdict, VerifyCriteria,
    coverage::{CheckedFile, CheckedGpu, Coverage, Registered},
    offer::GpuOffer,
    opened::OpenedImage,
    registration,
};
use crate::{
    base::{Arena, Diagnostic, Phrase, Result, Target, Vendor, text},
    format::{
        host::{nvcc, read},
        images::LeafFile,
        payload::names,
    },
    tools::loading::{Fit, GpuSetup, Inventory, Loader, Requirement},
};

/// The checks of one leaf, which is a file or archive member that holds no further files.
pub(super) struct Examination<'e, 'a> {
    criteria: VerifyCriteria<'e>,
    leaf: &'e LeafFile<'a>,
    pub(super) verdict: &'e mut Verdict,
    /// The GPUs that the leaf has been found to serve.
    offer: GpuOffer,
}

impl<'e, 'a> Examination<'e, 'a> {
    pub(super) fn new(criteria: VerifyCriteria<'e>, leaf: &'e LeafFile<'a>, verdict: &'e mut Verdict) -> Self {
        Self { criteria, leaf, verdict, offer: GpuOffer::default() }
    }

    pub(super) fn problem(&mut self, problem: Diagnostic) {
        self.add(problem, true);
    }

    pub(super) fn warning(&mut self, warning: Diagnostic) {
        self.add(warning, false);
    }

    fn add(&mut self, finding: Diagnostic, is_problem: bool) {
        self.verdict.add(finding.within(&self.leaf.origin), is_problem);
    }

    /// Runs the checks, adds the findings to the verdict, and returns which GPUs are served. The observer is shown what
    /// the leaf has for each GPU.
    pub(super) fn run(mut self, observer: &mut CoverageObserver<'_>, arena: &'a Arena) -> Result<GpuOffer> {
        let leaf = self.leaf;
        if let Some(host) = leaf.host
            && leaf.images.is_empty()
            && self.code_is_elsewhere(host, arena)?
        {
            return Ok(self.offer);
        }
        self.offer.labels.extend(leaf.images.iter().map(|image| image.stored.label()));
        let has_cuda = self.offer.labels.iter().any(|(target, _)| target.vendor() == Vendor::Nvidia);
        self.offer.is_from_nvcc = has_cuda && leaf.host.is_some_and(nvcc::has_made);
        let Some(mut images) = self.open_images() else {
            self.offer.is_incomplete = true;
            return Ok(self.offer);
        };
        let inventory = Inventory::of(leaf)?;
        let registered = match leaf.host {
            Some(host) => registration::check(host, &inventory, &mut images, arena, &mut self)?,
            None => Vec::new(),
        };
        let kernels = self.kernels_present(registered, &inventory, &images);
        self.report_emptied(&inventory);

        // A package's loose libraries of device functions, such as libdevice, are no sign that it runs on any GPU.
        let is_loose = leaf.host.is_none() && self.verdict.files_checked.is_some();
        if is_loose && !images.iter().any(OpenedImage::may_have_kernels) {
            return Ok(GpuOffer::default());
        }
        let checked_file = CheckedFile::new(&inventory, &images, &kernels);
        if self.criteria.gpus.is_empty() {
            self.check_targeted_gpus(&checked_file)?;
        }
        // Each coverage may list every kernel, so only one for each thread is held at a time.
        let width = rayon::current_num_threads();
        for (start, gpus) in (0..).step_by(width).zip(self.criteria.gpus.chunks(width)) {
            let coverages: Vec<Result<Coverage<'_>>> = gpus.par_iter().map(|gpu| checked_file.coverage(gpu)).collect();
            for (index, coverage) in (start..).zip(coverages) {
                let coverage = coverage?;
                observer(FileCoverage {
                    gpu: index,
                    coverage: &coverage,
                    leaf,
                    inventory: &inventory,
                    images: &images,
                })?;
                self.report_coverage(&self.criteria.gpus[index], coverage, &checked_file);
            }
        }
        Ok(self.offer)
    }

    /// Opens every image, and reports the ones that are damaged or cannot be loaded. Returns `None` if any is damaged.
    fn open_images(&mut self) -> Option<Vec<OpenedImage>> {
        let mut images = Vec::new();
        for opened in OpenedImage::all(&self.leaf.images) {
            match opened {
                Ok(image) => images.push(image),
                Err(error) => self.problem(error.diagnostic().clone()),
            }
        }
        self.verdict.sound_images += images.len();
        if images.len() < self.leaf.images.len() {
            return None;
        }
        // A bare code object that is not linked is just a compiler's output, and no fault unless a GPU was asked about.
        let should_load = self.leaf.host.is_some() || !self.criteria.gpus.is_empty();
        let mut remarks = BTreeSet::new();
        for image in &images {
            let (target, format) = (&image.target, image.format.name());
            if image.is_unlinked_but_final() && should_load {
                remarks.insert(format!("the {format} image for {target} is not linked, so the runtime cannot load it"));
            } else if image.is_of_unknown_kind {
                remarks
                    .insert("a fatbin has an entry of a kind that fatlink does not know, and cannot check".to_owned());
            }
        }
        remarks.into_iter().for_each(|remark| self.warning(Diagnostic::new(remark)));
        Some(images)
    }

    /// Reports a file without images whose code is somewhere else: a separate debug file, or a file whose device code
    /// fatlink cannot read. Returns whether the file is one of these.
    fn code_is_elsewhere(&mut self, host: &'a [u8], arena: &'a Arena) -> Result<bool> {
        if read::is_debug_file(host) {
            if self.verdict.files_checked.is_none() {
                let problem = Diagnostic::new("this is a separate debug file, which holds no code");
                self.problem(problem.help("verify the program or library that it belongs to"));
                self.offer.is_incomplete = true;
            }
            return Ok(true);
        }
        let Some(section) = read::unread_sections(host, arena)?.into_iter().next() else { return Ok(false) };
        let mut finding =
            Diagnostic::new(format!("it has {}, which cannot be checked", read::describe_unread(&section)));
        if read::is_kpack(&section) {
            finding = finding.help("verify the library as it was before kpack ran");
        }
        self.offer.is_incomplete = true;
        self.verdict.add(finding.within(&self.leaf.file), !self.criteria.gpus.is_empty());
        Ok(true)
    }

    /// Reports the registered names that no image defines, and gives the kernels that some image does.
    fn kernels_present(
        &mut self,
        mut registered: Vec<Registered>,
        inventory: &Inventory<'_, '_>,
        images: &[OpenedImage],
    ) -> Vec<Registered> {
        self.verdict.kernels_checked += registered.iter().filter(|entry| entry.is_kernel).count();
        let is_missing = |entry: &mut Registered| !images.iter().any(|image| entry.is_in(image));
        let missing = registered.extract_if(.., is_missing).filter(|entry| !inventory.emptied.contains(&entry.kind));
        let (kernels, variables): (Vec<_>, Vec<_>) = missing.partition(|entry| entry.is_kernel);
        if !kernels.is_empty() {
            let names = some_readable_names(kernels.iter().map(|entry| &*entry.name));
            let problem = Diagnostic::new(format!("the host registers kernels that no image holds: {names}"));
            self.problem(
                problem.help("link again through fatlink, which names the object whose device code is missing"),
            );
        }
        // A device linker may drop a variable that no kernel uses, which does harm only if the host copies to it.
        if !variables.is_empty() {
            let names = some_readable_names(variables.iter().map(|entry| &*entry.name));
            self.warning(Diagnostic::new(format!("the host registers variables that no image holds: {names}")));
        }
        registered.retain(|entry| entry.is_kernel);
        registered
    }

    fn report_emptied(&mut self, inventory: &Inventory<'_, '_>) {
        for &kind in &inventory.emptied {
            let finding =
                Diagnostic::new(format!("a {kind} fat binary is empty, so any kernels that it had run nowhere"))
                    .note("`prune` leaves it so if it has no code for the chosen GPUs");
            let is_asked_about = self.criteria.gpus.iter().any(|gpu| kind.vendor() == Some(gpu.target().vendor()));
            if is_asked_about && !self.criteria.is_partial {
                self.problem(finding.advise(Phrase::AcceptEmptyFatBinaries));
            } else {
                self.warning(finding);
            }
        }
    }

    /// Checks the file against the GPUs that it has images for, when no GPU is named. A file that has some of its
    /// registered kernels for a GPU claims to run there, and must have them all.
    fn check_targeted_gpus(&mut self, checked_file: &CheckedFile<'_, '_>) -> Result<()> {
        if checked_file.kernels.is_empty() && self.criteria.drivers.is_empty() {
            return Ok(());
        }
        let cpu_devices =
            checked_file.images.iter().map(|image| &image.target).filter(|target| target.vendor() == Vendor::Cpu);
        let mut targets = checked_file.inventory.own_gpus();
        targets.extend(cpu_devices.cloned());
        let driver_knows_some = targets.iter().any(|target| self.driver_knows(target));
        for target in targets {
            let Some(machine) = GpuSetup::all(&target, self.criteria.drivers).into_iter().next() else { continue };
            let serving = checked_file.serving(&machine)?;
            let missing = checked_file.registered_but_missing(&machine, &serving);
            self.report_missing(&target, &target.to_string(), missing, checked_file, false);
            if self.driver_knows(&target) || !driver_knows_some {
                self.check_driver(&target.to_string(), &serving, None, false);
            }
        }
        Ok(())
    }

    /// Reports what the leaf lacks for a GPU, and records the images that serve it.
    fn report_coverage(&mut self, gpu: &CheckedGpu, coverage: Coverage<'_>, checked_file: &CheckedFile<'_, '_>) {
        let is_served = coverage.is_served();
        let Coverage { serving, missing, other_settings, is_perhaps_served, service, .. } = coverage;
        self.offer.add_service(gpu.target(), service);
        // A whole file that has nothing for the GPU is reported once, with the targets that it does have.
        if !serving.is_empty() || self.leaf.origin != self.leaf.file {
            self.report_missing(gpu.target(), &gpu.to_string(), missing, checked_file, gpu.is_optional);
        }
        if !is_served {
            if is_perhaps_served {
                self.offer.perhaps_served.insert(gpu.target().clone());
            }
            return;
        }
        self.offer.served.insert(gpu.target().clone());
        if let Some(other) = other_settings.first() {
            let warning =
                Diagnostic::new(format!("{} is served, but {other} lacks some or all of that code", gpu.assumed()));
            self.warning(warning.help(format!("if your GPUs may be set up so, compile with {}", other.compile_flag())));
        }
        if !gpu.is_in_group || self.driver_knows(gpu.target()) {
            self.check_driver(&gpu.to_string(), &serving, Requirement::of_gpu(gpu.target()), gpu.is_optional);
        }

        self.record_choices(gpu, serving, checked_file);
    }

    /// Adds the images that serve a GPU to the verdict, with one choice for each target and format.
    fn record_choices(
        &mut self,
        gpu: &CheckedGpu,
        mut serving: Vec<(Fit, &OpenedImage)>,
        checked_file: &CheckedFile<'_, '_>,
    ) {
        let has_features = checked_file.images.iter().any(|image| image.target.arch().contains(':'));
        let name =
            if has_features && gpu.target().amd().is_some() { gpu.assumed().to_string() } else { gpu.to_string() };
        serving.sort_by_key(|(_, image)| (&image.target, image.format));
        for alike in
            serving.chunk_by(|(_, left), (_, right)| (&left.target, left.format) == (&right.target, right.format))
        {
            let (fit, image) = alike[0];
            self.record_choice(Choice {
                gpu: name.clone(),
                target: image.target.to_string(),
                format: image.format,
                images: alike.len(),
                compiled_at_load: checked_file.has_linked_code && fit == Fit::Compiled,
                linked: checked_file.has_linked_code,
            });
        }
    }

    /// Adds a choice to the verdict, or adds its count to an earlier choice that is otherwise the same.
    fn record_choice(&mut self, choice: Choice) {
        let is_alike = |known: &&mut Choice| Choice { images: choice.images, ..(*known).clone() } == choice;
        match self.verdict.choices.iter_mut().find(is_alike) {
            Some(known) => known.images += choice.images,
            None => self.verdict.choices.push(choice),
        }
    }

    /// Whether the user's driver is new enough for the GPU. If it is not, no machine with that driver has the GPU.
    fn driver_knows(&self, gpu: &Target) -> bool {
        Requirement::of_gpu(gpu).is_none_or(|needed| !needed.is_beyond(self.criteria.drivers))
    }

    /// Reports the newest driver that the GPU itself or one of its serving images needs, if the user's driver is older.
    fn check_driver(
        &mut self,
        gpu: &str,
        serving: &[(Fit, &OpenedImage)],
        of_gpu: Option<Requirement>,
        is_optional: bool,
    ) {
        let needed_for = |is_counted: &dyn Fn(Fit) -> bool| {
            let images = serving.iter().filter(|(fit, image)| is_counted(*fit) && image.may_have_kernels());
            let needed = images.filter_map(|(_, image)| image.requirement.as_ref()).chain(&of_gpu).max();
            needed.filter(|needed| needed.is_beyond(self.criteria.drivers))
        };
        let Some(needed) = needed_for(&|_| true) else { return };
        // Beside machine code that loads, PTX that is too new costs only the kernels that it alone has.
        let costs_only_some =
            serving.iter().any(|(fit, _)| *fit == Fit::Native) && needed_for(&|fit| fit == Fit::Native).is_none();
        let finding = Diagnostic::new(format!("on {gpu} it needs {needed} or later, for {}", needed.cause));
        let is_excused = is_optional || (self.criteria.is_partial && costs_only_some);
        self.verdict.add(finding.within(&self.leaf.file), !is_excused);
    }

    /// Reports the kernels that have no code for a GPU. `gpu` is the name under which the `target` is shown.
    fn report_missing(
        &mut self,
        target: &Target,
        gpu: &str,
        kernels: HashSet<&[u8]>,
        checked_file: &CheckedFile<'_, '_>,
        is_optional: bool,
    ) {
        if kernels.is_empty() {
            return;
        }
        let mut kernels = Vec::from_iter(kernels);
        kernels.sort_unstable();
        let lists = checked_file.inventory.fat_binaries.iter().filter(|fat_binary| fat_binary.loader == Loader::OpenMp);
        let mut later_images = lists.flat_map(|list| &list.images[1..]).map(|&image| &checked_file.images[image]);
        let is_in_a_later_image = later_images.any(|image| kernels.iter().any(|name| image.may_define(name)));
        let mut finding =
            Diagnostic::new(format!("some kernels have no code for {gpu}: {}", some_readable_names(kernels)));
        if is_in_a_later_image {
            finding = finding.note("OpenMP loads only the first image that fits");
        }
        if self.criteria.is_partial || is_optional {
            return self.warning(finding);
        }
        let flag = self.offer.flag_for(target);
        self.problem(finding.advise(Phrase::CompileOrAcceptGaps { flag }));
    }
}

/// Returns a few of the symbols by their readable names, for a message.
fn some_readable_names<'n>(symbols: impl IntoIterator<Item = &'n [u8]>) -> String {
    // The formatting is lazy, so only the symbols that are shown are demangled.
    let quoted = |symbol| fmt::from_fn(move |f| write!(f, "`{}`", names::readable(symbol)));
    text::some_of(symbols.into_iter().map(quoted))
}
