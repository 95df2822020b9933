//! Answers "will this run there?" from the file alone.
//!
//! Each object, program or container is [examined](examine) by itself. Its images are [`opened`], its [`registration`]
//! and [`records`] are checked, and its [`coverage`] of each GPU is worked out. The verdict on a whole wheel or folder
//! comes last.
//!
//! A *leaf* is a file or archive member that holds no further files. An *offer* sums up which GPUs a file has code for.
//! A *census* lists the libraries of a package, each with its *standing*: whether it serves one GPU.
//!
//! A file *serves* a GPU that can load its code. Its *registration* hands that code to a runtime at start-up, through
//! the *records* that point at it. Its *coverage* of a GPU is the images that the GPU loads and the kernels that it
//! lacks. A *container index* is an OCI index, which has one container image for each *platform*; any other *container*
//! is an offload binary, a HIP bundle or a fatbin.

mod coverage;
mod examine;
mod offer;
mod opened;
pub(super) mod reach;
mod records;
mod registration;
pub(super) mod support;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::Serialize;

use self::{
    coverage::{CheckedGpu, Coverage},
    examine::Examination,
    offer::GpuOffer,
    opened::OpenedImage,
};
use super::{check_opens, each_as_text, path_as_text};
use crate::{
    base::{Arena, Diagnostic, ImageFormat, OffloadKind, Origin, Result, text},
    format::images::{self, LeafFile, collection::Platform},
    tools::loading::{Driver, Inventory, LibraryCensus},
};

/// The checks that [`verify`] makes beyond the file's soundness.
#[derive(Clone, Debug, Default)]
pub struct Checks {
    gpus: Vec<String>,
    drivers: Vec<String>,
    partial: bool,
}

impl Checks {
    /// Also checks that the code runs on this GPU, given by its target ID or product name, or on all of a family, glob
    /// or list. Each call adds to the earlier ones.
    pub fn gpu(mut self, name: impl Into<String>) -> Self {
        self.gpus.push(name.into());
        self
    }

    /// Also checks that this NVIDIA driver or ROCm can load the code, as in `550.54`, `cuda-12.4` or `rocm-6.3`. Each
    /// call adds a driver.
    pub fn driver(mut self, version: impl Into<String>) -> Self {
        self.drivers.push(version.into());
        self
    }

    /// Accepts that some kernels have no code for some GPUs, as in a library that picks its kernels at run time.
    pub fn partial(self, partial: bool) -> Self {
        Self { partial, ..self }
    }
}

/// The outcome of [`verify`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The input's path, as it was given.
    #[serde(serialize_with = "path_as_text")]
    pub path: PathBuf,
    /// The number of files with device code, if the input is a wheel or folder.
    pub files_checked: Option<usize>,
    /// The number of images that were read and found sound.
    pub sound_images: usize,
    /// The runtimes that the file registers device code with.
    pub registered: BTreeSet<OffloadKind>,
    /// The number of registration records that were followed to their device code.
    pub records_followed: usize,
    /// The number of the host's kernels that were looked up in the device code.
    pub kernels_checked: usize,
    /// The images that would serve each GPU that was asked about.
    pub choices: Vec<Choice>,
    /// The reasons why the file would not run.
    #[serde(serialize_with = "each_as_text")]
    pub problems: Vec<Diagnostic>,
    /// The things that may be wrong, or that could not be checked.
    #[serde(serialize_with = "each_as_text")]
    pub warnings: Vec<Diagnostic>,
}

impl Verdict {
    /// Whether no problem was found.
    pub fn passed(&self) -> bool {
        self.problems.is_empty()
    }

    fn add(&mut self, finding: Diagnostic, is_problem: bool) {
        if is_problem { self.problems.push(finding) } else { self.warnings.push(finding) }
    }
}

/// Images of one target and format that a GPU would be given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// The GPU's target ID, with the feature settings that were assumed where they matter.
    pub gpu: String,
    /// The images' target.
    pub target: String,
    /// The images' format.
    pub format: ImageFormat,
    /// The number of images.
    pub images: usize,
    /// Whether the runtime compiles them when it loads them.
    pub compiled_at_load: bool,
    /// Whether the code is finished. It is false for code that awaits a device link.
    pub linked: bool,
}

/// Checks that a file's containers and hashes are sound, that a linked file registers its device code, that every
/// registered kernel is present, and that the GPUs in `checks` are served. It fails if the input cannot be opened, or
/// if the name of a GPU or driver is wrong. All that is wrong inside the input is in the verdict.
///
/// In a wheel or folder, each program and library must serve the GPUs of the vendors that it has code for. With
/// [`Checks::partial`], most of them must. Each platform of a container index is judged by itself.
pub fn verify(path: impl AsRef<Path>, checks: &Checks) -> Result<Verdict> {
    check_opens(path.as_ref())?;
    verify_any(path.as_ref(), checks)
}

/// Checks an input as [`verify`] does, but also gives a verdict on one that cannot be opened.
pub(crate) fn verify_any(path: &Path, checks: &Checks) -> Result<Verdict> {
    let drivers: Vec<Driver> =
        checks.drivers.iter().flat_map(|text| text.trim().split('\n')).map(str::parse).collect::<Result<_>>()?;
    let gpus = CheckedGpu::all_named(&checks.gpus, &drivers)?;
    let criteria = VerifyCriteria { gpus: &gpus, drivers: &drivers, is_partial: checks.partial };
    Ok(criteria.judge(path, &mut |_| Ok(())).verdict)
}

/// The GPUs and drivers that a file is checked against.
#[derive(Clone, Copy)]
struct VerifyCriteria<'q> {
    gpus: &'q [CheckedGpu],
    drivers: &'q [Driver],
    /// Whether some kernels may lack code for some of the GPUs.
    is_partial: bool,
}

/// What one object, program or container has for one GPU.
struct FileCoverage<'s, 'a> {
    /// The GPU's index in [`VerifyCriteria::gpus`].
    gpu: usize,
    coverage: &'s Coverage<'s>,
    leaf: &'s LeafFile<'a>,
    inventory: &'s Inventory<'s, 'a>,
    images: &'s [OpenedImage],
}

/// A function that is shown each file's coverage of each GPU. `runs_on` and `compare` use it to gather more than the
/// verdict holds.
type CoverageObserver<'o> = dyn FnMut(FileCoverage<'_, '_>) -> Result<()> + 'o;

/// The result of checking an input against [`VerifyCriteria`].
struct Judgement {
    verdict: Verdict,
    /// For each GPU that was checked, how the libraries of a wheel or folder serve it. For any other input, each census
    /// is empty.
    censuses: Vec<LibraryCensus>,
}

/// Files that run together: those of one platform of a container index, or else all of the input.
#[derive(Default)]
struct FileSet {
    platform: Option<String>,
    /// What all the files offer together.
    whole: GpuOffer,
    /// What each library or program of a package offers.
    libraries: Vec<(Origin, GpuOffer)>,
}

/// Reports the files inside the input that could not be opened, if there are any.
fn report_unopened(unopened: &[Origin], input: &Origin, verdict: &mut Verdict) {
    if unopened.is_empty() {
        return;
    }
    // An archive whose content is all out of reach has not been verified in any sense.
    let is_problem = verdict.sound_images == 0 && !input.path().is_dir();
    let names = text::some_of(unopened.iter().map(Origin::file_name));
    let finding = Diagnostic::new(format!("some files in it cannot be opened, and may hold device code: {names}"))
        .help("unpack the archives among them, and verify their folders");
    verdict.add(finding.within(input), is_problem);
}

impl VerifyCriteria<'_> {
    /// Examines every file in the input, and then judges the input as a whole for each GPU.
    fn judge(self, path: &Path, observer: &mut CoverageObserver<'_>) -> Judgement {
        let arena = Arena::default();
        let contents = images::open(path, &arena);
        let files_checked = contents.files.map(|files| files.len());
        let mut verdict = Verdict { path: path.to_owned(), files_checked, ..Verdict::default() };
        let of_platform = |platform: &Platform| FileSet { platform: Some(platform.name.clone()), ..FileSet::default() };
        let mut sets: Vec<FileSet> = contents.platforms.iter().map(of_platform).collect();
        if sets.is_empty() {
            sets.push(FileSet::default());
        }
        let mut unopened = Vec::new();
        for (index, leaf) in contents.leaves.into_iter().enumerate() {
            let set = contents.platforms.partition_point(|platform| platform.leaves.end <= index);
            let FileSet { whole, libraries, .. } = &mut sets[set];
            let examined = leaf.and_then(|leaf| {
                if leaf.is_unopened {
                    unopened.push(leaf.origin);
                    return Ok(());
                }
                let examination = Examination::new(self, &leaf, &mut verdict);
                let offer = examination.run(observer, &arena).map_err(|error| error.within(&leaf.origin))?;
                whole.add(&offer);
                match libraries.last_mut() {
                    Some((last, of_archive)) if *last == leaf.file => of_archive.add(&offer),
                    // Only a host file counts as a library. Bare images and containers are loaded by name, often one
                    // for each GPU, so none of them need serve every GPU.
                    _ if leaf.host.is_some() && files_checked.is_some() => libraries.push((leaf.file, offer)),
                    _ => {}
                }
                Ok(())
            });
            if let Err(error) = examined {
                whole.is_incomplete = true;
                verdict.problems.push(error.diagnostic().clone());
            }
        }
        verdict.problems.dedup();
        verdict.warnings.dedup();

        let input = Origin::file(path);
        report_unopened(&unopened, &input, &mut verdict);
        let censuses = self.gpus.iter().map(|gpu| self.judge_sets(gpu, &input, &sets, &mut verdict)).collect();
        Judgement { verdict, censuses }
    }

    /// Judges each set by itself. Returns the census of the first set that mostly lacks code for the GPU or, if there
    /// is none, the joint census of all sets.
    fn judge_sets(self, gpu: &CheckedGpu, input: &Origin, sets: &[FileSet], verdict: &mut Verdict) -> LibraryCensus {
        let has_device_code = |set: &FileSet| set.whole.has_device_code();
        let any_has_device_code = sets.iter().any(has_device_code);
        let mut censuses = Vec::new();
        for set in sets {
            // An index may have a platform that is meant for CPUs alone.
            let is_for_cpus = any_has_device_code && !has_device_code(set);
            censuses.push(self.judge_for(gpu, input, set, !gpu.is_optional && !is_for_cpus, verdict));
        }
        match censuses.iter().position(LibraryCensus::is_mostly_lacking) {
            Some(lacking) => censuses.swap_remove(lacking),
            None => LibraryCensus::joined(censuses),
        }
    }

    /// Reports that the whole set has nothing for the GPU, or else which of its libraries have nothing. The findings
    /// are only warnings unless the set `must_serve` the GPU.
    fn judge_for(
        self,
        gpu: &CheckedGpu,
        input: &Origin,
        set: &FileSet,
        must_serve: bool,
        verdict: &mut Verdict,
    ) -> LibraryCensus {
        let FileSet { platform, whole, libraries } = set;
        let about_the_set = |finding: Diagnostic| match platform {
            Some(platform) => finding.note(format!("in the image for {platform}")).within(input),
            None => finding.within(input),
        };
        let mut census = LibraryCensus::default();
        let mut findings = Vec::new();
        for (library, offer) in libraries {
            let Some(standing) = offer.standing(gpu) else { continue };
            census.add(library, standing);
            // A library that `prune` has left with no image at all has been reported as emptied already.
            if offer.fails(gpu) && !offer.labels.is_empty() {
                findings.push(offer.why_unserved(gpu).within(library));
            }
        }
        if whole.fails(gpu) {
            verdict.add(about_the_set(whole.why_unserved(gpu)), must_serve);
        } else if self.is_partial && census.is_mostly_lacking() {
            verdict.add(about_the_set(census.describe(&gpu.to_string())), must_serve);
        } else {
            findings.into_iter().for_each(|finding| verdict.add(finding, must_serve && !self.is_partial));
        }
        census
    }
}
