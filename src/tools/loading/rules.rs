//! The rules for which images of one fat binary a machine takes.
//!
//! A fat binary holds the same device code for several GPUs, and a machine is one GPU with its settings and driver.
//! Like the runtimes, the rules go only by each image's *label*, which is its target and its format.
//!
//! An `Inventory` calls [`pick`] for the fat binaries of a file. An image *serves* a machine that can use it. *LTO-IR*
//! is nvcc's code for link-time optimisation, and *Tile IR* is NVIDIA's portable code for tile kernels.

use super::GpuSetup;
use crate::{
    base::{ImageFormat, Target, Vendor},
    format::container::ImageLabel,
};

/// The program that chooses among the images of a fat binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Loader {
    /// CUDA and HIP take the closest machine code, or else the closest code that they can compile.
    Runtime,
    /// OpenMP takes the first image that fits, in the order of its registration record.
    OpenMp,
    /// nvlink chooses as the CUDA runtime does, but can also use LTO-IR.
    Nvlink,
    /// The linkers of clang's objects take every image that fits, since a section may hold those of several sources.
    ClangLinker,
    /// The fat binary is an input of a device link, which nvcc has left in a program. NVIDIA's driver links these
    /// inputs again for a GPU that the linked image does not serve.
    Leftover,
}

/// How well an image suits a machine, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// The runtime would not load the image, but a library may link it while it runs, or a newer driver may know its
    /// kind.
    Perhaps,
    /// The image must be compiled before it can run.
    Compiled,
    /// The image is machine code.
    Native,
}

/// The images that a machine takes from one fat binary, by their positions in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Pick {
    /// The images that are loaded, each with how well it suits the machine.
    pub(super) loaded: Vec<(usize, Fit)>,
    /// The images that may be used as well, or instead.
    pub(super) possible: Vec<usize>,
}

/// Whether this is a fatbin's entry of a kind that fatlink does not know. Even its GPU may not be what its label says.
pub(crate) fn is_unknown_kind((target, format): &ImageLabel) -> bool {
    target.vendor() == Vendor::Nvidia && *format == ImageFormat::Unknown
}

/// Returns how well an image with this label suits the machine, or `None` if it cannot serve the machine.
pub(super) fn fit(machine: &GpuSetup, loader: Loader, label: &ImageLabel) -> Option<Fit> {
    let (image, format) = label;
    if !image.is_for_vendor(machine.gpu.vendor()) {
        return None;
    }
    if is_unknown_kind(label) {
        return Some(Fit::Perhaps);
    }
    // Portable code is compiled for the GPU, and so serves later GPUs too. OpenMP's runtime, however, holds bitcode to
    // the same rules as a cubin.
    let is_portable = *format != ImageFormat::Cubin && !(*format == ImageFormat::Bitcode && loader == Loader::OpenMp);
    let runs_there = match image.sm().zip(machine.gpu.sm()) {
        Some((code, gpu)) if is_portable => code.compiles_under(machine.jetson_rules, gpu),
        _ => image.is_amd_spirv() || machine.runs(image) || (image.arch().is_empty() && image.vendor() != Vendor::Cpu),
    };
    let fit = match format {
        ImageFormat::LtoIr => Fit::Perhaps,
        ImageFormat::Ptx | ImageFormat::TileIr | ImageFormat::Bitcode | ImageFormat::Spirv => Fit::Compiled,
        _ if image.is_amd_spirv() => Fit::Compiled,
        _ => Fit::Native,
    };
    runs_there.then_some(fit)
}

impl GpuSetup {
    /// Whether a runtime may give this machine an image with this label.
    pub(crate) fn may_load(&self, label: &ImageLabel) -> bool {
        fit(self, Loader::Runtime, label).is_some()
    }
}

/// Returns how close an image's target is to the machine. Of the images that fit equally well, a runtime prefers the
/// closest: the latest NVIDIA architecture, or a specific AMD processor before a generic one.
fn closeness(machine: &GpuSetup, image: &Target) -> u32 {
    match (image.sm(), image.amd()) {
        (Some(sm), _) => machine.jetson_rules.number(sm),
        (_, Some(id)) if id.is_generic() => 1,
        (_, Some(_)) => 2,
        _ => 0,
    }
}

/// Returns the images that the loader takes from one fat binary. `labels` has the label of each of its images, with
/// `None` for an image that is gone.
pub(super) fn pick(machine: &GpuSetup, loader: Loader, labels: &[Option<&ImageLabel>]) -> Pick {
    let mut candidates = Vec::new();
    for (position, label) in labels.iter().enumerate() {
        let Some(label) = label else { continue };
        if let Some(fit) = fit(machine, loader, label) {
            let rank = (fit, closeness(machine, &label.0));
            candidates.push(FittingImage { position, label, rank });
        }
    }
    let (doubtful, usable): (Vec<_>, Vec<_>) = candidates.iter().partition(|image| image.rank.0 == Fit::Perhaps);
    let mut pick = Pick::default();
    match loader {
        Loader::OpenMp => pick.loaded.extend(usable.first().map(|first| first.as_loaded())),
        Loader::ClangLinker => pick.loaded.extend(usable.iter().map(|image| image.as_loaded())),
        Loader::Runtime | Loader::Nvlink | Loader::Leftover => pick_closest(&usable, &mut pick),
    }

    let (lto_ir, unknown): (Vec<_>, Vec<_>) =
        doubtful.into_iter().partition(|image| image.label.1 == ImageFormat::LtoIr);
    let lto_ir = closest(&lto_ir);
    if loader == Loader::Nvlink && pick.loaded.is_empty() {
        pick.loaded.extend(lto_ir.first().map(|first| (first.position, Fit::Compiled)));
    }
    pick.possible.extend(lto_ir.iter().chain(&unknown).map(|image| image.position));
    pick
}

/// An image that the machine can use, and so a candidate for the loader.
struct FittingImage<'l> {
    /// The image's position in its fat binary.
    position: usize,
    label: &'l ImageLabel,
    /// The image's fit and then its closeness. A loader prefers the higher rank.
    rank: (Fit, u32),
}

impl FittingImage<'_> {
    fn as_loaded(&self) -> (usize, Fit) {
        (self.position, self.rank.0)
    }
}

/// Picks the one image that a runtime loads. Which of several equally close images it loads is not documented, so the
/// others are possible.
///
/// Tile IR is possible even beside machine code. It is small, and nothing is published about when a driver prefers it.
fn pick_closest(usable: &[&FittingImage<'_>], pick: &mut Pick) {
    let best = closest(usable);
    pick.loaded.extend(best.first().map(|first| first.as_loaded()));
    pick.possible.extend(best.iter().skip(1).map(|image| image.position));
    let (tile_ir, others): (Vec<_>, Vec<_>) = usable.iter().partition(|image| image.label.1 == ImageFormat::TileIr);
    if !tile_ir.is_empty() {
        // Tile IR holds other kernels than PTX does, so neither replaces the other.
        pick.possible.extend(closest(&tile_ir).iter().chain(&closest(&others)).map(|image| image.position));
    }
}

/// Returns the images of the highest rank, with the most specific target first.
fn closest<'c, 'l>(images: &[&'c FittingImage<'l>]) -> Vec<&'c FittingImage<'l>> {
    let best = images.iter().map(|image| image.rank).max();
    let mut closest: Vec<_> = images.iter().copied().filter(|image| Some(image.rank) == best).collect();
    closest.sort_by(|left, right| right.label.0.cmp(&left.label.0));
    closest
}
