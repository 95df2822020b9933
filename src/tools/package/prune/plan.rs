//! Which images of one object, program or container stay.

use foldhash::{HashMap, HashSet};

use super::PruneRequest;
use crate::{
    base::{Error, ErrorKind, ImageFormat, Result, Target, Vendor, text},
    format::{
        container::Label,
        images::{FoundImage, Leaf},
    },
    tools::loading::{ChosenGpu, FatBinaryImages, Inventory, LoadedImages, Loader, Loss, Service, is_unknown_kind},
};

pub(super) struct PrunePlan {
    /// Whether the user wants each image. Some that are not wanted have to stay.
    pub(super) wanted: Vec<bool>,
    /// Whether each image stays.
    pub(super) kept: Vec<bool>,
    /// Whether an image that could have been dropped stays because the list of GPUs asks for it.
    pub(super) serves_the_list: bool,
    /// The labels that go from each container, by the container's offset.
    dropped: HashMap<usize, HashSet<Label>>,
}

impl PrunePlan {
    /// Fails if a chosen GPU would lose a kernel, a variable or its machine code.
    pub(super) fn new(request: &PruneRequest<'_>, inventory: &Inventory<'_, '_>) -> Result<Self> {
        let allowed = allowed(request, inventory);
        let needed = match &request.selection {
            Some(selection) => selection.needed(inventory, &allowed)?,
            None => allowed,
        };
        let label = |image: usize| inventory.images[image].stored.label();
        let is_wanted = |image: usize| always_stays(request, &label(image)).unwrap_or(needed[image]);
        let mut wanted: Vec<bool> = (0..needed.len()).map(is_wanted).collect();
        keep_stubs(inventory, &mut wanted);

        let gpus = chosen_gpus(request, inventory);
        let mut kept = wanted.clone();
        if relies_on_leftovers(&gpus, inventory, &kept)? {
            keep_device_links_whole(inventory, &mut kept);
        }
        let mut dropped = HashMap::default();
        for fat_binary in &inventory.fat_binaries {
            // A container is pruned by its labels, so images that share one share their fate.
            let staying: HashSet<Label> =
                fat_binary.images.iter().filter(|&&it| kept[it]).map(|&it| label(it)).collect();
            for &image in &fat_binary.images {
                kept[image] = must_stay_whole(fat_binary, &staying) || staying.contains(&label(image));
            }
        }
        for fat_binary in &inventory.fat_binaries {
            let going: HashSet<Label> =
                fat_binary.images.iter().filter(|&&it| !kept[it]).map(|&it| label(it)).collect();
            let containers = fat_binary.images.iter().map(|&image| inventory.images[image].container_offset);
            for container in containers.filter(|_| !going.is_empty()) {
                dropped.entry(container).or_insert_with(|| going.clone());
            }
        }
        if !dropped.is_empty() {
            gpus.iter().try_for_each(|gpu| refuse_loss(request, gpu, inventory, &kept))?;
        }

        let touchable = inventory.fat_binaries.iter().filter(|fat_binary| !fat_binary.is_stray);
        let images = touchable.flat_map(|fat_binary| fat_binary.images.iter().copied());
        let serves_the_list = inventory.has_code_among(images.filter(|&image| needed[image]));
        Ok(Self { wanted, kept, serves_the_list, dropped })
    }

    pub(super) fn drops_any(&self) -> bool {
        !self.dropped.is_empty()
    }

    /// Whether any image goes from the container at this offset.
    pub(super) fn drops_from(&self, container: usize) -> bool {
        self.dropped.contains_key(&container)
    }

    /// Whether the images with this label stay in the container at this offset.
    pub(super) fn keeps(&self, container: usize, label: &Label) -> bool {
        self.dropped.get(&container).is_none_or(|labels| !labels.contains(label))
    }
}

/// Code may know the size of a container that no record leads to. An OpenMP record with no image would send every region
/// to the host, without a word.
fn must_stay_whole(fat_binary: &FatBinaryImages, staying: &HashSet<Label>) -> bool {
    fat_binary.is_stray || (fat_binary.loader == Loader::OpenMp && staying.is_empty())
}

/// The images that the options do not rule out.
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

/// Whether an image stays, if that does not depend on the chosen GPUs.
fn always_stays(request: &PruneRequest<'_>, label: &Label) -> Option<bool> {
    if is_unknown_kind(label) {
        return Some(true);
    }
    let is_named = || request.selection.as_ref().is_some_and(|selection| selection.matches(label));
    (label.0.vendor() == Vendor::Cpu).then(|| !request.options.drop_cpu || is_named())
}

/// The GPUs of the user's list or, with no list, those that the file has images for.
pub(super) fn chosen_gpus(request: &PruneRequest<'_>, inventory: &Inventory<'_, '_>) -> Vec<ChosenGpu> {
    if let Some(selection) = &request.selection {
        let labels = inventory.labels(|_| true);
        return selection.gpus(&labels.iter().map(|(target, _)| target).collect::<Vec<&Target>>());
    }
    inventory.own_gpus().into_iter().map(ChosenGpu::listed).collect()
}

/// The images that no listed GPU needs, in a file that is not rewritten.
pub(super) fn images_for_other_gpus<'l, 'a>(
    request: &PruneRequest<'_>,
    leaf: &'l Leaf<'a>,
) -> Result<Vec<&'l FoundImage<'a>>> {
    let Some(selection) = request.selection.as_ref().filter(|_| !leaf.images.is_empty()) else { return Ok(Vec::new()) };
    let inventory = Inventory::of(leaf)?;
    let needed = selection.needed(&inventory, &inventory.everything())?;
    let others = leaf
        .images
        .iter()
        .zip(needed)
        .filter(|(image, is_needed)| !always_stays(request, &image.stored.label()).unwrap_or(*is_needed));
    Ok(others.map(|(image, _)| image).collect())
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

/// Leaves the smallest image in each fat binary that holds nothing, since an emptied one tells of lost kernels.
fn keep_stubs(inventory: &Inventory<'_, '_>, kept: &mut [bool]) {
    if inventory.records.is_none() {
        return;
    }
    for fat_binary in inventory.fat_binaries.iter().filter(|it| it.loader == Loader::Runtime && !it.is_stray) {
        if fat_binary.images.iter().all(|&image| !kept[image]) && inventory.are_stubs(fat_binary.images.iter().copied())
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

/// Asks the model what the GPU gets with and without the dropped images.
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

/// `count` is the number of fat binaries in which the GPU loses something. The first one's loss is described.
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

/// What the GPU gets from the images that stay.
pub(super) fn service(gpu: &ChosenGpu, inventory: &Inventory<'_, '_>, kept: &[bool]) -> Result<Service> {
    let machines = gpu.machines();
    let on = |machine| inventory.load(machine, kept).map(|loaded| inventory.service(gpu.target.vendor(), &loaded));
    let mut service = on(&machines[0])?;
    if service.fit.is_none() {
        for other in &machines[1..] {
            service = service.or(on(other)?.in_doubt());
        }
    }
    Ok(service)
}
