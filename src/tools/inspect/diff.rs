//! Compares the device code of two files, target by target and kernel by kernel.
//!
//! Images are grouped by their *label*, which is their target and their format. A pair of values, such as `sides` or
//! `paths`, has the earlier file first and the later file second.
//!
//! An *image* is the device code for one target, and its *stored* size is what it takes in the file, perhaps
//! compressed. A kernel's *figures* are its use of registers, stack and the like. A *selection* is the user's list of
//! GPUs. A *leaf* is a file or archive member that holds no further files, and its *inventory* tells which images a GPU
//! loads.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
};

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::{ImageReport, Kernels, Options, list::list_any};
use crate::{
    base::{Arena, Error, ErrorKind, ImageFormat, Result, Target},
    format::{
        container::ImageLabel,
        images,
        payload::{ImageHashes, Kernel, names},
    },
    tools::loading::{GpuSelection, Inventory},
};

/// How the device code of two files differs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The targets whose code changed, appeared or went away.
    pub changed: Vec<TargetChange>,
    /// The number of targets that have the same code in both files, stored in the same size.
    pub unchanged: usize,
    /// The size in bytes of the earlier file and of the later one. A wheel counts with its packed size.
    pub sizes: [u64; 2],
    /// The bytes that the compared images take in the earlier file and in the later one.
    pub stored_sizes: [u64; 2],
}

/// The change in one target's images of one format.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TargetChange {
    /// The target ID, or the triple where there is none.
    pub target: String,
    /// The images' format.
    pub format: ImageFormat,
    /// The totals in the earlier file, or `None` if the target is new.
    pub before: Option<Totals>,
    /// The totals in the later file, or `None` if the target is gone.
    pub after: Option<Totals>,
    /// Whether the uncompressed images are the same in all that a loader or a debugger reads.
    pub same_code: bool,
    /// The kernels that are new, gone or changed. None are listed for a target that is new. For a target that is gone,
    /// only the kernels that a chosen GPU has lost with it are listed.
    pub kernels: Vec<KernelChange>,
    /// The device functions, other than kernels, that are new, gone or changed.
    pub functions: Vec<String>,
    /// The variables that are new or gone, or have another size or initial value.
    pub variables: Vec<String>,
    /// Whether the debug data differs although no kernel, function or variable does.
    pub debug_data: bool,
    /// Whether the fatbin has its PTX or LTO-IR compiled with other options.
    pub compiler_options: bool,
}

/// The number and the total size of some images.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The number of images.
    pub images: u64,
    /// The uncompressed size of the images, in bytes.
    pub size: u64,
    /// The bytes that the images take in the file.
    pub stored_size: u64,
}

impl Totals {
    /// Adds up the images.
    pub fn of<'a>(images: impl IntoIterator<Item = &'a ImageReport>) -> Self {
        images.into_iter().fold(Self::default(), |sum, image| Self {
            images: sum.images + 1,
            size: sum.size.saturating_add(image.size),
            stored_size: sum.stored_size.saturating_add(image.stored_size),
        })
    }
}

/// A kernel that is new or gone, or has other code or resources.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelChange {
    /// The kernel in the earlier file, or `None` if it is new.
    pub before: Option<Kernel>,
    /// The kernel in the later file, or `None` if it is gone.
    pub after: Option<Kernel>,
    /// Whether what is new or gone is only a further copy of a kernel that both files have.
    pub is_copy: bool,
}

impl KernelChange {
    /// Returns the number of bytes by which the kernel's code grew.
    pub fn growth(&self) -> i128 {
        let size = |kernel: &Option<Kernel>| i128::from(kernel.as_ref().and_then(|kernel| kernel.size).unwrap_or(0));
        size(&self.after) - size(&self.before)
    }
}

/// Compares two files, wheels or folders target by target. The order of images and the members that they lie in do not count.
pub fn diff(before: impl AsRef<Path>, after: impl AsRef<Path>) -> Result<Difference> {
    diff_of_targets([before.as_ref(), after.as_ref()], None)
}

/// Compares two files. With a `selection`, only the targets that its GPUs need in either file are compared.
pub(super) fn diff_of_targets(paths: [&Path; 2], selection: Option<&GpuSelection>) -> Result<Difference> {
    let mut options = Options::default().kernels(Kernels::Always);
    options.for_diff = true;
    options.labels = selection.map(|selection| labels_needed(paths, selection)).transpose()?;
    let mut targets: BTreeMap<(Target, ImageFormat), [Vec<ImageReport>; 2]> = BTreeMap::new();
    let mut sizes = [0; 2];
    let mut stored_sizes = [0; 2];
    let read = |path| {
        let mut report = list_any(path, &options)?;
        let error = report.errors.drain(..).next();
        error.map_or(Ok(report), Err)
    };
    let reports = [read(paths[0])?, read(paths[1])?];
    let linked = reports.each_ref().map(|report| linked_kernels(&report.images));
    for (side, mut report) in reports.into_iter().enumerate() {
        let other_side = 1 - side;
        let dropped = linked[other_side].difference(&linked[side]).collect();
        sizes[side] = report.packed_size.unwrap_or(report.size);
        for file in &report.files_with_images {
            forget_linked_inputs(&mut report.images[file.images.clone()], &dropped);
        }
        for image in report.images {
            stored_sizes[side] += image.stored_size;
            targets.entry(label(&image)).or_default()[side].push(image);
        }
    }
    if let Some(selection) = selection {
        refuse_unmatched_gpus(paths, selection, &targets.keys().collect::<Vec<&ImageLabel>>())?;
    }
    let count = targets.len();
    let mut changed = Vec::new();
    let lost = if selection.is_some() { kernels_lost_with_their_targets(&targets) } else { BTreeMap::new() };
    for (label, sides) in targets {
        let Some(mut change) = compare(&label.0, label.1, sides) else { continue };
        change.kernels.extend(lost.get(&label).into_iter().flatten().cloned());
        changed.push(change);
    }
    Ok(Difference { unchanged: count - changed.len(), changed, sizes, stored_sizes })
}

/// Returns the labels of the images that the selected GPUs need, in either file.
fn labels_needed(paths: [&Path; 2], selection: &GpuSelection) -> Result<BTreeSet<ImageLabel>> {
    let mut labels = BTreeSet::new();
    for path in paths {
        let arena = Arena::default();
        for leaf in images::open(path, &arena).leaves.iter().flatten().filter(|leaf| !leaf.images.is_empty()) {
            let needed =
                Inventory::of(leaf).and_then(|inventory| selection.needed(&inventory, &inventory.everything()));
            let images = leaf.images.iter().zip(needed.map_err(|error| error.within(&leaf.origin))?);
            labels.extend(images.filter(|(_, is_needed)| *is_needed).map(|(image, _)| image.stored.label()));
        }
    }
    Ok(labels)
}

/// Returns, for each target that is gone, its kernels that none of the remaining targets has taken over.
fn kernels_lost_with_their_targets(
    targets: &BTreeMap<ImageLabel, [Vec<ImageReport>; 2]>,
) -> BTreeMap<ImageLabel, Vec<KernelChange>> {
    let kernels_of = |images: &[ImageReport]| -> Vec<Kernel> {
        images.iter().flat_map(|image| image.kernels.iter().flatten().cloned()).collect()
    };
    let mut lost = BTreeMap::new();
    for (label, [before, _]) in targets.iter().filter(|(_, [_, after])| after.is_empty()) {
        let remaining = targets.values().flat_map(|[_, after]| kernels_of(after)).collect();
        let mut changes = kernel_changes(kernels_of(before), remaining);
        changes.retain(|change| change.after.is_none() && !change.is_copy);
        lost.insert(label.clone(), changes);
    }
    lost
}

fn label(image: &ImageReport) -> ImageLabel {
    (Target::new(&image.triple, &image.arch), image.format)
}

/// Refuses a name in the list of GPUs that chooses none of the images, since a check of that GPU would always pass.
fn refuse_unmatched_gpus(paths: [&Path; 2], selection: &GpuSelection, chosen: &[&ImageLabel]) -> Result<()> {
    let targets: Vec<&Target> = chosen.iter().map(|(target, _)| target).collect();
    let mut unmatched = selection.unserved(&targets, |gpu| chosen.iter().any(|label| gpu.prefers(label)));
    if unmatched.is_empty() && chosen.is_empty() {
        unmatched.push("the chosen targets".to_owned());
    }
    if unmatched.is_empty() {
        return Ok(());
    }
    let [before, after] = paths.map(Path::display);
    Err(Error::new(ErrorKind::Check, format!("neither {before} nor {after} has code for {}", unmatched.join(", "))))
}

/// Returns a kernel's name without the parts that differ between builds.
fn stable_name(kernel: &Kernel) -> String {
    names::without_build_namespaces(&kernel.name)
}

/// Returns the label and stable name of each kernel in the images that have been through a device link.
fn linked_kernels(images: &[ImageReport]) -> HashSet<(ImageLabel, String)> {
    let linked = images.iter().filter(|image| image.linked);
    linked.flat_map(|image| image.kernels.iter().flatten().map(|kernel| (label(image), stable_name(kernel)))).collect()
}

/// Removes from the unlinked images the kernels that would otherwise count as changes.
///
/// nvcc keeps the inputs of a device link beside its result, so each kernel is there twice. The inputs also still have
/// the kernels that this file's link has `dropped`, and that the other file's link has kept.
fn forget_linked_inputs(images: &mut [ImageReport], dropped: &HashSet<&(ImageLabel, String)>) {
    let (linked, inputs): (Vec<_>, Vec<_>) = images.iter_mut().partition(|image| image.linked);
    let labels: HashSet<ImageLabel> = linked.iter().map(|image| label(image)).collect();
    let linked_symbols: HashSet<_> = linked
        .iter()
        .flat_map(|image| image.kernels.iter().flatten().map(|kernel| (label(image), &kernel.symbol)))
        .collect();
    for image in inputs {
        let label = label(image);
        let is_dropped =
            |kernel: &Kernel| labels.contains(&label) && dropped.contains(&(label.clone(), stable_name(kernel)));
        if let Some(kernels) = &mut image.kernels {
            kernels.retain(|kernel| !linked_symbols.contains(&(label.clone(), &kernel.symbol)) && !is_dropped(kernel));
        }
    }
}

/// Compares the images of one target and format. Returns `None` if their code and their sizes are the same.
fn compare(target: &Target, format: ImageFormat, sides: [Vec<ImageReport>; 2]) -> Option<TargetChange> {
    let [before, after] = sides.each_ref().map(|images| (!images.is_empty()).then(|| Totals::of(images)));
    let differs = |hash: fn(&ImageHashes) -> [u8; 32]| {
        let [old, new] = sides.each_ref().map(|images| {
            let mut hashes: Vec<_> = images.iter().map(|image| image.contents.as_ref().map(hash)).collect();
            hashes.sort_unstable();
            hashes
        });
        old != new
    };
    let same_code = !differs(|contents| contents.whole);
    if same_code && before == after {
        return None;
    }
    let mut change = TargetChange {
        target: target.to_string(),
        format,
        before,
        after,
        same_code,
        kernels: Vec::new(),
        functions: Vec::new(),
        variables: Vec::new(),
        debug_data: false,
        compiler_options: false,
    };
    if before.is_none() || after.is_none() {
        return Some(change);
    }
    let has_other_debug_data = differs(|contents| contents.debug);
    let [old_options, new_options] = sides.each_ref().map(|images| {
        images
            .iter()
            .flat_map(|image| &image.contents)
            .map(|contents| contents.compiler_options)
            .collect::<BTreeSet<_>>()
    });
    change.compiler_options = old_options != new_options;
    (change.functions, change.variables) = definition_changes(&sides);
    let [old, new] =
        sides.map(|images| images.into_iter().flat_map(|image| image.kernels.unwrap_or_default()).collect());
    change.kernels = kernel_changes(old, new);
    // Debug data describes the code, so a change in it is reported only if the code is the same.
    let is_explained = !change.kernels.is_empty() || !change.functions.is_empty() || !change.variables.is_empty();
    change.debug_data = has_other_debug_data && !is_explained;
    Some(change)
}

/// Returns the names of the functions, and of the variables, that one side has more often or with other bytes than the
/// other side.
fn definition_changes(sides: &[Vec<ImageReport>; 2]) -> (Vec<String>, Vec<String>) {
    let kernels: HashSet<&str> =
        sides.iter().flatten().flat_map(|image| image.kernels.iter().flatten()).map(|kernel| &*kernel.symbol).collect();
    // A definition counts 1 in the earlier file and -1 in the later one, so the unchanged ones cancel out.
    let mut surplus: HashMap<_, i64> = HashMap::default();
    for (images, count) in sides.iter().zip([1, -1]) {
        let definitions = images.iter().flat_map(|image| &image.contents).flat_map(|contents| &contents.definitions);
        for definition in definitions.filter(|definition| !kernels.contains(&*definition.symbol)) {
            *surplus.entry((definition.is_variable, &definition.symbol, definition.hash)).or_default() += count;
        }
    }
    // A symbol may hold a namespace that differs between builds, so the definitions that are left are paired again by
    // their names in the source.
    let mut by_name: BTreeMap<_, i64> = BTreeMap::new();
    for ((is_variable, symbol, hash), count) in surplus.into_iter().filter(|(_, count)| *count != 0) {
        let name = names::without_build_namespaces(&names::readable(symbol.as_bytes()));
        *by_name.entry((is_variable, name, hash)).or_default() += count;
    }
    let mut functions = BTreeSet::new();
    let mut variables = BTreeSet::new();
    for ((is_variable, name, _), _) in by_name.into_iter().filter(|(_, count)| *count != 0) {
        if is_variable {
            variables.insert(name);
        } else {
            functions.insert(name);
        }
    }
    (Vec::from_iter(functions), Vec::from_iter(variables))
}

/// Returns the kernels that are changed, gone or new.
///
/// The kernels are paired by ever looser keys, since a name may occur in several images, and may hold a line number or
/// a namespace that differs between builds.
fn kernel_changes(mut old: Vec<Kernel>, mut new: Vec<Kernel>) -> Vec<KernelChange> {
    let resources = |kernel: &Kernel| kernel.figures().map(|(_, value)| value);
    let figures = |kernel: &Kernel| (resources(kernel), kernel.code_hash);
    let same = take_pairs(&mut old, &mut new, |kernel| (stable_name(kernel), figures(kernel)));
    let mut pairs = take_pairs(&mut old, &mut new, |kernel| (stable_name(kernel), resources(kernel), kernel.size));
    pairs.extend(take_pairs(&mut old, &mut new, stable_name));
    // An OpenMP target region's name holds its line. The regions of one function are paired in the order of their
    // lines.
    for kernels in [&mut old, &mut new] {
        kernels.sort_by_key(|kernel| names::target_region(&kernel.symbol).map(|(_, line)| line));
    }
    pairs.extend(take_pairs(&mut old, &mut new, |kernel| {
        names::target_region(&kernel.symbol).map_or(&*kernel.symbol, |(function, _)| function).to_owned()
    }));
    let in_both: HashSet<String> = same.iter().chain(&pairs).map(|(_, after)| stable_name(after)).collect();
    let changed = pairs.into_iter().filter(|(before, after)| figures(before) != figures(after));
    let changed =
        changed.map(|(before, after)| KernelChange { before: Some(before), after: Some(after), is_copy: false });
    let gone = old.into_iter().map(|kernel| KernelChange {
        is_copy: in_both.contains(&stable_name(&kernel)),
        before: Some(kernel),
        after: None,
    });
    let added = new.into_iter().map(|kernel| KernelChange {
        is_copy: in_both.contains(&stable_name(&kernel)),
        before: None,
        after: Some(kernel),
    });
    changed.chain(gone).chain(added).collect()
}

/// Pairs the old and the new kernels that have the same key, in order, and removes the paired ones from both lists.
fn take_pairs<K: std::hash::Hash + Eq>(
    old: &mut Vec<Kernel>,
    new: &mut Vec<Kernel>,
    key: impl Fn(&Kernel) -> K,
) -> Vec<(Kernel, Kernel)> {
    let mut waiting: HashMap<K, VecDeque<usize>> = HashMap::default();
    for (index, kernel) in new.iter().enumerate() {
        waiting.entry(key(kernel)).or_default().push_back(index);
    }
    let mut unpaired: Vec<_> = new.drain(..).map(Some).collect();
    let mut pairs = Vec::new();
    for kernel in std::mem::take(old) {
        match waiting.get_mut(&key(&kernel)).and_then(|indices| unpaired[indices.pop_front()?].take()) {
            Some(partner) => pairs.push((kernel, partner)),
            None => old.push(kernel),
        }
    }
    new.extend(unpaired.into_iter().flatten());
    pairs
}
