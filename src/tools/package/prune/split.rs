//! Splits one Python wheel into several variants, each of which is pruned for its own GPUs.
//!
//! A variant's name becomes a local version label (PEP 440), as in `1.0+hopper`. A *leaf* is a file of the wheel, or a
//! member of one of its archives. A *loose* file is a bare image or container, which can only be dropped whole.
//!
//! [`split`] is the work of `fatlink split`. To *prune* is to drop the device images that the GPUs do not need. A file
//! *serves* a GPU that can load its code, and its *service* says how well. A *census* counts the libraries that serve a
//! GPU. A leaf's *inventory* tells which images a *machine*, a GPU with its settings and driver, loads. A *stub* is an
//! image that defines nothing, and a *stray* container is not registered with a runtime.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use indexmap::IndexSet;
use rayon::prelude::*;
use serde::Serialize;

use super::{PruneOptions, PruneRequest, members, original::Original, output::PruneOutput, plan::PrunePlan};
use crate::{
    base::{Arena, Diagnostic, Error, ErrorKind, ImageFormat, Origin, Phrase, Result, Target, target::alias::GPUS},
    format::{
        images::LeafFile,
        package::wheel::{self, Wheel},
    },
    tools::{
        each_as_text,
        loading::{Fit, GpuSetup, Inventory, LibraryCensus, Loader, ServiceToGpu},
        path_as_text,
    },
};

/// The wheels that [`split`] makes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SplitOptions {
    /// Each variant's name, and its list of GPUs. If this is empty, a variant is made for each family of GPUs that the
    /// wheel has machine code for.
    pub variants: Vec<(String, String)>,
    /// The options for pruning each variant. The variant's list takes the place of [`keep`](PruneOptions::keep).
    pub prune: PruneOptions,
}

/// The result of [`split`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Split {
    /// The bytes of the original wheel.
    pub size: u64,
    /// The new wheels, in the order of the options.
    pub variants: Vec<WheelVariant>,
    /// The GPUs that the original serves, and none of the variants does.
    pub unserved: Vec<String>,
    /// A warning for each family that got no wheel, and the warnings from pruning.
    #[serde(serialize_with = "each_as_text")]
    pub warnings: Vec<Diagnostic>,
}

/// One of the new wheels.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WheelVariant {
    /// The local label that the wheel's version has gained.
    pub name: String,
    /// The path of the new wheel.
    #[serde(serialize_with = "path_as_text")]
    pub path: PathBuf,
    /// The wheel's size in bytes.
    pub size: u64,
    /// The GPUs that the wheel serves as the original does.
    pub gpus: Vec<String>,
}

/// Writes a wheel for each variant into `folder`. Its version has the variant's name as a local label, as in
/// `1.0+hopper`.
///
/// Each wheel is held to the same checks as in [`prune`](super::prune). If a variant that the caller named fails them,
/// no wheel is written.
pub fn split(input: &Path, folder: &Path, options: &SplitOptions) -> Result<Split> {
    let origin = Origin::file(input);
    split_wheel(&origin, folder, options).map_err(|error| error.within(&origin))
}

/// Plans a wheel for each variant that the caller has named, and refuses two with the same label.
fn named_variants(origin: &Origin, options: &SplitOptions) -> Result<Vec<PlannedWheel>> {
    let mut variants = Vec::new();
    for (name, gpus) in &options.variants {
        variants.push(PlannedWheel::new(name, gpus, origin, &options.prune)?);
    }
    let mut labels = BTreeSet::new();
    if let Some(repeated) = variants.iter().find(|variant| !labels.insert(&variant.label)) {
        return Err(Error::usage(format!("two variants are called `{}`", repeated.label)));
    }
    Ok(variants)
}

fn split_wheel(origin: &Origin, folder: &Path, options: &SplitOptions) -> Result<Split> {
    let mut variants = named_variants(origin, options)?;

    let arena = Arena::default();
    let bytes = arena.map(origin.path())?;
    let wheel = Wheel::parse(bytes)?;
    let mut files = members::files_of_wheel(&wheel, origin, &arena)?;
    let originals: Vec<Original<'_>> = files
        .par_iter()
        .with_max_len(1)
        .map(|file| Original::read_packaged(&file.origin, file.bytes, &arena))
        .collect();
    let mut prunable = Vec::new();
    for (file, original) in files.iter_mut().zip(&originals) {
        file.original = Some(original);
        prunable.extend(prunable_leaves(original, &options.prune)?);
    }
    if variants.is_empty() {
        for family in families_with_machine_code(&prunable) {
            // A family's name starts with its vendor's, which the label leaves out.
            let (_, name) = family.split_once('-').unwrap_or_default();
            variants.push(PlannedWheel::new(name, family, origin, &options.prune)?);
        }
    }

    let served = served_gpus(&prunable)?;
    let prune_variant = |variant: &PlannedWheel| {
        let request = PruneRequest::new(&variant.options)?;
        let (ledger, revisions) = members::prune_all(&request, &files, &arena)?;
        ledger.judge_list(&request)?;
        let pruned = ledger.into_report(&request);
        let gpus = variant.gpus_among(&served, &prunable, &pruned.dropped_files)?;
        Ok((wheel.changes(revisions, Some(&variant.label), &arena)?, gpus, pruned))
    };
    let results: Vec<Result<_>> = variants.par_iter().with_max_len(1).map(prune_variant).collect();
    let mut report =
        Split { size: bytes.len() as u64, variants: Vec::new(), unserved: Vec::new(), warnings: Vec::new() };
    let mut change_sets = Vec::new();
    for (variant, result) in variants.iter().zip(results) {
        match result {
            Ok((changes, gpus, pruned)) => {
                let path = folder.join(&variant.file_name);
                report.variants.push(WheelVariant { name: variant.label.clone(), path, size: 0, gpus });
                report.warnings.extend(pruned.warnings);
                change_sets.push(changes);
            }
            // A family may have machine code in only a few special libraries, so a variant that nobody asked for may
            // fail.
            Err(error) if options.variants.is_empty() && error.kind() == ErrorKind::Check => {
                let warning = Diagnostic::new(format!("no wheel is made for {}", variant.label));
                report.warnings.push(warning.note(error.diagnostic().headline().to_string()).within(origin));
            }
            Err(error) => return Err(error.note(format!("in the variant {}; no wheel was written", variant.label))),
        }
    }
    if change_sets.is_empty() {
        return Err(Error::new(ErrorKind::Check, "its libraries have machine code for no family of GPUs")
            .advise(Phrase::NameTheVariants));
    }
    let contents = wheel.zip.revised_copies(&change_sets, &arena)?;
    for (variant, content) in report.variants.iter_mut().zip(&contents) {
        variant.size = content.len() as u64;
    }
    let is_in_a_variant = |gpu: &String| report.variants.iter().any(|variant| variant.gpus.contains(gpu));
    report.unserved = served.iter().map(ToString::to_string).filter(|gpu| !is_in_a_variant(gpu)).collect();
    if !options.prune.dry_run {
        write_all(origin.path(), folder, &report.variants, &contents)?;
    }
    Ok(report)
}

/// Writes the wheels into the folder. No wheel gets its final name before all are written.
fn write_all(input: &Path, folder: &Path, variants: &[WheelVariant], contents: &[&[u8]]) -> Result<()> {
    if let Some(variant) = variants.iter().find(|variant| variant.path.is_dir()) {
        return Err(Error::io("write", &variant.path, &io::ErrorKind::IsADirectory.into()));
    }
    fs::create_dir_all(folder).map_err(|cause| Error::io("make", folder, &cause))?;
    let write = |(variant, content): (&WheelVariant, &&[u8])| {
        let mut output = PruneOutput::from_input(input, &variant.path, false)?;
        output.write(|out| out.write_all(content), &Arena::default())?;
        output.prepare()?;
        Ok(output)
    };
    let outputs: Vec<Result<PruneOutput>> = variants.par_iter().zip(contents).with_max_len(1).map(write).collect();
    let outputs: Vec<PruneOutput> = outputs.into_iter().collect::<Result<_>>()?;
    outputs.into_iter().try_for_each(PruneOutput::commit)
}

/// A variant that is yet to be made.
struct PlannedWheel {
    /// The local label that the version gains.
    label: String,
    file_name: String,
    options: PruneOptions,
}

impl PlannedWheel {
    fn new(name: &str, gpus: &str, wheel: &Origin, common: &PruneOptions) -> Result<Self> {
        let label = local_label(name).ok_or_else(|| {
            Error::usage(format!("`{name}` cannot be part of a version")).help(
                "name a variant with letters and digits, and with single dots, dashes or underscores between them",
            )
        })?;
        let file_name = wheel::name_with_label(&wheel.file_name(), &label).ok_or_else(|| {
            Error::usage("it is not named like a wheel")
                .help("give it its name back: PROJECT-VERSION-PYTHON-ABI-PLATFORM.whl")
        })?;
        let options = PruneOptions { keep: vec![gpus.to_owned()], ..common.clone() };
        // The list is parsed now, so that a mistake in it is reported before any work is done.
        PruneRequest::new(&options)?;
        Ok(Self { label, file_name, options })
    }

    /// Returns the GPUs that this variant serves, among the GPUs that the original has `served`. They are the GPUs on
    /// the variant's list, and any other that keeps every image which it loads from the original.
    fn gpus_among(
        &self,
        served: &[&Target],
        prunable: &[PrunableLeaf<'_>],
        dropped_files: &[String],
    ) -> Result<Vec<String>> {
        let request = PruneRequest::new(&self.options)?;
        let chosen = request.selection.iter().flat_map(|selection| selection.gpus(&[])).collect::<Vec<_>>();
        let dropped_files: BTreeSet<&str> = dropped_files.iter().map(String::as_str).collect();
        let mut kept = Vec::new();
        for PrunableLeaf { leaf, inventory } in prunable {
            kept.push(match leaf.host {
                Some(_) => PrunePlan::new(&request, inventory)?.kept,
                None => vec![!leaf.file.member().is_some_and(|name| dropped_files.contains(name)); leaf.images.len()],
            });
        }
        let keeps_its_images = |gpu: &Target| {
            let machine = &GpuSetup::all(gpu, &[])[0];
            prunable.iter().zip(&kept).all(|(PrunableLeaf { inventory, .. }, kept)| {
                let picks = inventory.pick(machine, &inventory.everything());
                let with_picks = inventory.fat_binaries.iter().zip(&picks);
                let linked = with_picks.filter(|(fat_binary, _)| fat_binary.loader != Loader::Leftover);
                linked.flat_map(|(_, pick)| &pick.images).all(|&(image, _)| kept[image] || inventory.is_stub(image))
            })
        };
        let is_served =
            |gpu: &&&Target| chosen.iter().any(|listed| gpu.is_refined_by(&listed.target)) || keeps_its_images(gpu);
        Ok(served.iter().filter(is_served).map(ToString::to_string).collect())
    }
}

/// Returns a name in the normal form of a local version, in which installers compare it. Returns `None` if the name is
/// not valid in a version.
fn local_label(name: &str) -> Option<String> {
    let normal = |part: &str| match part.parse::<u64>() {
        _ if part.is_empty() || !part.bytes().all(|byte| byte.is_ascii_alphanumeric()) => None,
        Ok(number) => Some(number.to_string()),
        Err(_) => Some(part.to_lowercase()),
    };
    Some(name.trim().split(['.', '-', '_']).map(normal).collect::<Option<Vec<String>>>()?.join("."))
}

/// A leaf with code for some GPU, which a variant may lose.
struct PrunableLeaf<'a> {
    leaf: &'a LeafFile<'a>,
    inventory: Inventory<'a, 'a>,
}

/// Returns the leaves of a file from which a variant may lose code. A damaged file has none, and is reported when it is
/// pruned.
fn prunable_leaves<'a>(original: &'a Original<'a>, options: &PruneOptions) -> Result<Vec<PrunableLeaf<'a>>> {
    let is_library = super::is_library(original.bytes);
    let mut prunable = Vec::new();
    for (index, leaf) in original.leaves.iter().enumerate() {
        let names_a_gpu = leaf.images.iter().any(|image| !image.stored.target.arch().is_empty());
        let may_be_dropped = options.drop_files && leaf.host.is_none();
        if names_a_gpu && (is_library || may_be_dropped) {
            prunable.push(PrunableLeaf { leaf, inventory: original.inventory(index)? });
        }
    }
    Ok(prunable)
}

/// Returns the families of GPUs that the leaves have machine code for. Images that define nothing, stray containers and
/// the leftover inputs of device links do not count.
fn families_with_machine_code(prunable: &[PrunableLeaf<'_>]) -> IndexSet<&'static str> {
    let mut targets: BTreeSet<&Target> = BTreeSet::new();
    for PrunableLeaf { inventory, .. } in prunable {
        let loaded = inventory
            .fat_binaries
            .iter()
            .filter(|fat_binary| !fat_binary.is_stray && fat_binary.loader != Loader::Leftover);
        for &image in loaded.flat_map(|fat_binary| &fat_binary.images) {
            let stored = &inventory.images[image].stored;
            let is_machine_code = matches!(stored.format(), ImageFormat::Cubin | ImageFormat::Hsaco);
            if is_machine_code && !targets.contains(&stored.target) && !inventory.is_stub(image) {
                targets.insert(&stored.target);
            }
        }
    }
    let is_for = |code: &Target, gpu: &Target| gpu.is_refined_by(code) || gpu.with_features_of(code).is_some();
    GPUS.iter().filter(|gpu| targets.iter().any(|code| is_for(code, &gpu.target))).map(|gpu| gpu.family).collect()
}

/// Returns the known GPUs that the original wheel serves. Most of its libraries must be sure to serve a GPU. If no
/// library has kernels for the GPU's vendor, one loose file that serves it is enough.
fn served_gpus(prunable: &[PrunableLeaf<'_>]) -> Result<Vec<&'static Target>> {
    let files: Vec<&[PrunableLeaf<'_>]> = prunable.chunk_by(|left, right| left.leaf.file == right.leaf.file).collect();
    let for_each_gpu = |file: &&[PrunableLeaf<'_>]| {
        file.iter().for_each(|prunable| prunable.inventory.read_ahead_for_all_gpus());
        GPUS.iter().map(|known| service(file, &known.target)).collect()
    };
    let services: Vec<Result<Vec<_>>> = files.par_iter().with_max_len(1).map(for_each_gpu).collect();
    let services: Vec<Vec<Option<ServiceToGpu>>> = services.into_iter().collect::<Result<_>>()?;

    let mut served = Vec::new();
    for (index, gpu) in GPUS.iter().map(|known| &known.target).enumerate() {
        let mut census = LibraryCensus::default();
        let mut has_loose_file = false;
        for (file, services) in files.iter().zip(&services) {
            let leaf = file[0].leaf;
            match services[index] {
                Some(service) if leaf.host.is_none() => has_loose_file |= service.fit > Some(Fit::Perhaps),
                Some(service) => {
                    if let Some(standing) = service.standing(Fit::Compiled) {
                        census.add(&leaf.file, standing);
                    }
                }
                None => {}
            }
        }
        let is_served = if census.library_count() == 0 { has_loose_file } else { !census.is_mostly_lacking() };
        if is_served {
            served.push(gpu);
        }
    }
    Ok(served)
}

/// Returns what the GPU gets from the leaves of one file, or `None` if they have no code for its vendor.
fn service(file: &[PrunableLeaf<'_>], gpu: &Target) -> Result<Option<ServiceToGpu>> {
    let machine = &GpuSetup::all(gpu, &[])[0];
    let mut services = Vec::new();
    for inventory in
        file.iter().map(|prunable| &prunable.inventory).filter(|inventory| inventory.has_code_for(gpu.vendor()))
    {
        services.push(inventory.service(gpu.vendor(), &inventory.load(machine, &inventory.everything())?));
    }
    Ok(services.into_iter().reduce(ServiceToGpu::or))
}
