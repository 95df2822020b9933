//! Decides which device images of one object, program or container stay when it is pruned.
//!
//! An image stays if a chosen GPU may load it, or if removing it would be unsafe. The plan is then checked: no chosen
//! GPU may lose a kernel, a variable or its machine code.
//!
//! A *fat binary* is a set of images among which a loader chooses. An image's *label* is its target and its format. The
//! *leftovers* are the inputs of a device link, which nvcc leaves in the program for the driver to link again. A
//! *stray* container is one that no registration record leads to. A GPU's *machines* differ in their settings or
//! driver. Each list of booleans has one for each image of the file.
//!
//! `rewrite` makes a [`PrunePlan`] for each file or archive member, from the user's options (the *request*) and the
//! file's fat binaries (its *inventory*). An image is *allowed* if the options on formats and leftovers let it stay,
//! and *needed* if it is allowed and the chosen GPUs call for it. A *registration record* is the data that points a
//! runtime at a fat binary.

use foldhash::{HashMap, HashSet};

use super::PruneRequest;
use crate::{
    base::{Error, ErrorKind, ImageFormat, Result, Target, Vendor, text},
    format::{
        container::ImageLabel,
        images::{FoundImage, LeafFile},
    },
    tools::loading::{
        ChosenGpu, FatBinaryImages, Inventory, LoadedImages, Loader, Loss, ServiceToGpu, is_unknown_kind,
    },
};

/// The fate of each image of one file or archive member.
pub(super) struct PrunePlan {
    /// Whether the user wants each image. Some images that are not wanted have to stay all the same.
    pub(super) wanted: Vec<bool>,
    /// Whether each image stays.
    pub(super) kept: Vec<bool>,
    /// Whether an image that could have been dropped stays because the list of GPUs asks for it.
    pub(super) serves_the_list: bool,
    /// The labels that are dropped from each container, by the container's offset.
    dropped: HashMap<usize, HashSet<ImageLabel>>,
}

impl PrunePlan {
    /// Makes the plan, and fails if a chosen GPU would lose a kernel, a variable or its machine code by it.
    pub(super) fn new(request: &PruneRequest<'_>, inventory: &Inventory<'_, '_>) -> Result<Self> {
        let allowed = allowed(request, inventory);
        let needed = match &request.selection {
            Some(selection) => selection.needed(inventory, &allowed)?,
            None => allowed,
        };
        let wants_image = |image: usize| is_wanted(request, &inventory.images[image].stored.label(), needed[image]);
        let mut wanted: Vec<bool> = (0..needed.len()).map(wants_image).collect();
        keep_stubs(inventory, &mut wanted);

        let gpus = chosen_gpus(request, inventory);
        let mut kept = wanted.clone();
        if relies_on_leftovers(&gpus, inventory, &kept)? {
            keep_device_links_whole(inventory, &mut kept);
        }
        for fat_binary in &inventory.fat_binaries {
            keep_what_cannot_be_removed(inventory, fat_binary, &mut kept);
        }
        let dropped = dropped_labels(inventory, &kept);
        if !dropped.is_empty() {
            gpus.iter().try_for_each(|gpu| refuse_loss(request, gpu, inventory, &kept))?;
        }

        let prunable = inventory.fat_binaries.iter().filter(|fat_binary| !fat_binary.is_stray);
        let images = prunable.flat_map(|fat_binary| fat_binary.images.iter().copied());
        let serves_the_list = inventory.has_code_among(images.filter(|&image| needed[image]));
        Ok(Self { wanted, kept, serves_the_list, dropped })
    }

    pub(super) fn drops_any(&self) -> bool {
        !self.dropped.is_empty()
    }

    /// Whether any image is dropped from the container at this offset.
    pub(super) fn drops_from(&self, container: usize) -> bool {
        self.dropped.contains_key(&container)
    }

    /// Whether the images with this label stay in the container at this offset.
    pub(super) fn keeps(&self, container: usize, label: &ImageLabel) -> bool {
        self.dropped.get(&container).is_none_or(|labels| !labels.contains(label))
    }
}

/// How finely the images of a fat binary can be removed.
enum Removal {
    /// The images of each label stay or go together, since a container is pruned by its labels.
    ByLabel,
    /// No image can be removed.
    Impossible,
}

/// Keeps the images of a fat binary that nobody needs, but that cannot be removed safely.
fn keep_what_cannot_be_removed(inventory: &Inventory<'_, '_>, fat_binary: &FatBinaryImages, kept: &mut [bool]) {
    let label = |image: usize| inventory.images[image].stored.label();
    let staying: HashSet<ImageLabel> =
        fat_binary.images.iter().filter(|&&image| kept[image]).map(|&image| label(image)).collect();
    let removal = match fat_binary.loader {
        // No registration record leads to a stray container, so the program's code may know its size.
        _ if fat_binary.is_stray => Removal::Impossible,
        // An OpenMP record with no image would silently run every target region on the host.
        Loader::OpenMp if staying.is_empty() => Removal::Impossible,
        _ => Removal::ByLabel,
    };
    for &image in &fat_binary.images {
        kept[image] = match removal {
            Removal::ByLabel => staying.contains(&label(image)),
            Removal::Impossible => true,
        };
    }
}

/// Returns the labels that are dropped from each container, by the container's offset.
fn dropped_labels(inventory: &Inventory<'_, '_>, kept: &[bool]) -> HashMap<usize, HashSet<ImageLabel>> {
    let mut dropped = HashMap::default();
    for fat_binary in &inventory.fat_binaries {
        let dropped_images = fat_binary.images.iter().filter(|&&image| !kept[image]);
        let labels: HashSet<ImageLabel> = dropped_images.map(|&image| inventory.images[image].stored.label()).collect();
        if labels.is_empty() {
            continue;
        }
        for &image in &fat_binary.images {
            dropped.entry(inventory.images[image].container_offset).or_insert_with(|| labels.clone());
        }
    }
    dropped
}

/// Returns whether each image is allowed to stay by the options that name formats and drop the leftovers.
fn allowed(request: &PruneRequest<'_>, inventory: &Inventory<'_, '_>) -> Vec<bool> {
    let formats = &request.options.formats;
    let has_format = |format| formats.is_empty() || formats.contains(&format);
    let mut allowed: Vec<bool> = inventory.images.iter().map(|image| has_format(image.stored.format())).collect();
    if request.options.drop_unlinked {
        let leftovers = inventory.fat_binaries.iter().filter(|fat_binary| fat_binary.loader == Loader::Leftover);
        leftovers.flat_map(|fat_binary| &fat_binary.images).for_each(|&image| allowed[image] = false);
    }
    allowed
}

/// Whether the user wants an image with this label. `is_needed` says whether the chosen GPUs and formats call for it.
fn is_wanted(request: &PruneRequest<'_>, label: &ImageLabel, is_needed: bool) -> bool {
    let (target, _) = label;
    let is_named = || request.selection.as_ref().is_some_and(|selection| selection.matches(label));
    match target.vendor() {
        // Nothing shows which GPUs use a fatbin entry of an unknown kind, so it always stays.
        _ if is_unknown_kind(label) => true,
        // OpenMP's code for the CPU device is for no GPU, so it goes only on request.
        Vendor::Cpu => !request.options.drop_cpu || is_named(),
        _ => is_needed,
    }
}

/// Returns the GPUs of the user's list or, if there is no list, the GPUs that the file has images for.
pub(super) fn chosen_gpus(request: &PruneRequest<'_>, inventory: &Inventory<'_, '_>) -> Vec<ChosenGpu> {
    if let Some(selection) = &request.selection {
        let labels = inventory.labels(|_| true);
        return selection.gpus(&labels.iter().map(|(target, _)| target).collect::<Vec<&Target>>());
    }
    inventory.own_gpus().into_iter().map(ChosenGpu::listed).collect()
}

/// Returns the images that no listed GPU needs, in a file that is not rewritten.
pub(super) fn images_for_other_gpus<'l, 'a>(
    request: &PruneRequest<'_>,
    leaf: &'l LeafFile<'a>,
) -> Result<Vec<&'l FoundImage<'a>>> {
    let Some(selection) = &request.selection else { return Ok(Vec::new()) };
    if leaf.images.is_empty() {
        return Ok(Vec::new());
    }
    let inventory = Inventory::of(leaf)?;
    let needed = selection.needed(&inventory, &inventory.everything())?;
    let images = leaf.images.iter().zip(needed);
    let unwanted = images.filter(|(image, is_needed)| !is_wanted(request, &image.stored.label(), *is_needed));
    Ok(unwanted.map(|(image, _)| image).collect())
}

/// Whether the driver would link the leftovers for some GPU.
fn relies_on_leftovers(gpus: &[ChosenGpu], inventory: &Inventory<'_, '_>, kept: &[bool]) -> Result<bool> {
    if !inventory.fat_binaries.iter().any(|fat_binary| fat_binary.loader == Loader::Leftover) {
        return Ok(false);
    }
    let is_used_leftover = |(fat_binary, loaded): (&FatBinaryImages, LoadedImages)| {
        fat_binary.loader == Loader::Leftover && !loaded.is_empty()
    };
    for machine in gpus.iter().flat_map(ChosenGpu::machines) {
        if inventory.fat_binaries.iter().zip(inventory.load(&machine, kept)?).any(is_used_leftover) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Leaves the smallest image in each fat binary of a device link that would be empty, so that the driver finds the link
/// as nvcc makes it.
fn keep_device_links_whole(inventory: &Inventory<'_, '_>, kept: &mut [bool]) {
    for fat_binary in &inventory.fat_binaries {
        if fat_binary.is_of_device_link() {
            keep_an_image(inventory, fat_binary, kept);
        }
    }
}

/// Leaves the smallest image in each fat binary whose images are all stubs, which define nothing. An emptied fat binary
/// would later be taken as a sign that kernels were dropped.
fn keep_stubs(inventory: &Inventory<'_, '_>, kept: &mut [bool]) {
    if inventory.records.is_none() {
        return;
    }
    for fat_binary in &inventory.fat_binaries {
        let is_given_to_runtime = fat_binary.loader == Loader::Runtime && !fat_binary.is_stray;
        if is_given_to_runtime
            && fat_binary.images.iter().all(|&image| !kept[image])
            && inventory.are_stubs(fat_binary.images.iter().copied())
        {
            keep_an_image(inventory, fat_binary, kept);
        }
    }
}

/// Keeps the smallest image of the fat binary, if none would stay otherwise.
fn keep_an_image(inventory: &Inventory<'_, '_>, fat_binary: &FatBinaryImages, kept: &mut [bool]) {
    if fat_binary.images.iter().any(|&image| kept[image]) {
        return;
    }
    if let Some(&smallest) = fat_binary.images.iter().min_by_key(|&&image| inventory.images[image].stored.stored_size) {
        kept[smallest] = true;
    }
}

/// Fails if the GPU gets less from the images that are `kept` than from the whole file. It may lose machine code alone
/// only if the user has asked for code that is compiled at load.
fn refuse_loss(
    request: &PruneRequest<'_>,
    gpu: &ChosenGpu,
    inventory: &Inventory<'_, '_>,
    kept: &[bool],
) -> Result<()> {
    let formats = &request.options.formats;
    let asks_for_ptx_alone = formats.iter().any(|format| is_compiled_at_load(*format))
        && !formats.iter().any(|format| matches!(format, ImageFormat::Cubin | ImageFormat::Hsaco));
    let may_lose_machine_code = gpu.accepts_ptx() || asks_for_ptx_alone;
    for machine in gpu.machines() {
        let mut losses = inventory.losses(&machine, kept)?;
        losses.retain(|loss| !(loss.is_only_machine_code && may_lose_machine_code));
        if let Some(first) = losses.first() {
            return Err(describe_loss(request, gpu, inventory, first, losses.len())?);
        }
    }
    Ok(())
}

fn is_compiled_at_load(format: ImageFormat) -> bool {
    matches!(format, ImageFormat::Ptx | ImageFormat::TileIr | ImageFormat::Spirv | ImageFormat::Bitcode)
}

/// Returns the error that describes one loss. `count` is the number of fat binaries in which the GPU loses something.
fn describe_loss(
    request: &PruneRequest<'_>,
    gpu: &ChosenGpu,
    inventory: &Inventory<'_, '_>,
    loss: &Loss,
    count: usize,
) -> Result<Error> {
    let names = inventory.lost_names(loss)?;
    let what = match (loss.is_only_machine_code, names.is_empty()) {
        (true, _) => "its machine code".to_owned(),
        (false, true) => "code that it could load".to_owned(),
        (false, false) => text::some_of(names.iter().map(|name| format!("`{name}`"))),
    };
    let lost = &inventory.images[loss.images[0]].stored;
    let mut error = Error::new(ErrorKind::Check, format!("{gpu} would lose {what}")).note(format!(
        "it gets that from the {} image for {}",
        lost.format().name(),
        lost.target
    ));
    if count > 1 {
        error = error.note(format!("it would lose something in {count} fat binaries in all"));
    }
    let formats = &request.options.formats;
    if !formats.is_empty() && !formats.contains(&lost.format()) {
        error = error.help(format!("keep the format {} too", lost.format().name()));
    } else if request.options.drop_unlinked {
        error = error
            .help("keep the unlinked images: the driver links those for a GPU that the linked image does not serve");
    }
    Ok(error.help(if request.selection.is_some() {
        format!("or leave {gpu} out of the list of GPUs")
    } else {
        "or list the GPUs to keep; with no list, all that the file has images for are kept".to_owned()
    }))
}

/// Returns what the GPU gets from the images that stay. If it gets nothing with the default settings and driver, what
/// it gets with any others counts as doubtful.
pub(super) fn service(gpu: &ChosenGpu, inventory: &Inventory<'_, '_>, kept: &[bool]) -> Result<ServiceToGpu> {
    let machines = gpu.machines();
    let service_on =
        |machine| inventory.load(machine, kept).map(|loaded| inventory.service(gpu.target.vendor(), &loaded));
    let mut service = service_on(&machines[0])?;
    if service.fit.is_none() {
        for other in &machines[1..] {
            service = service.or(service_on(other)?.in_doubt());
        }
    }
    Ok(service)
}
