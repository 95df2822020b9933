//! Which images of one fat binary a machine takes. Like every runtime, these rules go by the images' labels alone.

use super::GpuSetup;
use crate::{
    base::{ImageFormat, Target, Vendor},
    format::container::Label,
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
    /// The input of a device link that nvcc has left in a program. The driver links such inputs again for a GPU that the
    /// linked image does not serve.
    Leftover,
}

/// How well an image suits a machine, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// The runtime would not load it, but a library may link it while it runs, or a newer driver may know its kind.
    Perhaps,
    /// It must be compiled first.
    Compiled,
    /// It is machine code.
    Native,
}

/// The images that a machine takes from one fat binary, by their positions in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Pick {
    pub(super) loaded: Vec<(usize, Fit)>,
    /// The images that may be used as well, or instead.
    pub(super) possible: Vec<usize>,
}

/// Whether the image is for some GPU of this vendor. AMD's runtime compiles SPIR-V whose triple names AMD.
pub(crate) fn is_for_vendor(image: &Target, vendor: Vendor) -> bool {
    image.vendor() == vendor || (vendor == Vendor::Amd && is_amd_spirv(image))
}

fn is_amd_spirv(image: &Target) -> bool {
    image.vendor() == Vendor::Spirv && image.triple().contains("-amd-")
}

/// Whether this is a fatbin's entry of a kind that fatlink does not know. Even its GPU may not be what its label says.
pub(crate) fn is_unknown_kind((target, format): &Label) -> bool {
    target.vendor() == Vendor::Nvidia && *format == ImageFormat::Unknown
}

/// `None` if the image cannot serve the machine.
pub(super) fn fit(machine: &GpuSetup, loader: Loader, label: &Label) -> Option<Fit> {
    let (image, format) = label;
    if !is_for_vendor(image, machine.gpu.vendor()) {
        return None;
    }
    if is_unknown_kind(label) {
        return Some(Fit::Perhaps);
    }
    // OpenMP's runtime asks of bitcode what it asks of a cubin.
    let is_portable = *format != ImageFormat::Cubin && !(*format == ImageFormat::Bitcode && loader == Loader::OpenMp);
    let runs_there = match image.sm().zip(machine.gpu.sm()) {
        Some((code, gpu)) if is_portable => code.compiles_under(machine.jetson_rules, gpu),
        _ => is_amd_spirv(image) || machine.runs(image) || (image.arch().is_empty() && image.vendor() != Vendor::Cpu),
    };
    let fit = match format {
        ImageFormat::LtoIr => Fit::Perhaps,
        ImageFormat::Ptx | ImageFormat::TileIr | ImageFormat::Bitcode | ImageFormat::Spirv => Fit::Compiled,
        _ if is_amd_spirv(image) => Fit::Compiled,
        _ => Fit::Native,
    };
    runs_there.then_some(fit)
}

impl GpuSetup {
    /// Whether a runtime may give it an image with this label.
    pub(crate) fn may_load(&self, label: &Label) -> bool {
        fit(self, Loader::Runtime, label).is_some()
    }
}

/// Among images that fit equally well, a runtime prefers the one for which this is greatest.
fn closeness(machine: &GpuSetup, image: &Target) -> u32 {
    match (image.sm(), image.amd()) {
        (Some(sm), _) => machine.jetson_rules.number(sm),
        (_, Some(id)) if id.is_generic() => 1,
        (_, Some(_)) => 2,
        _ => 0,
    }
}

/// `labels` are those of the images in one fat binary, with `None` for each that is gone.
pub(super) fn pick(machine: &GpuSetup, loader: Loader, labels: &[Option<&Label>]) -> Pick {
    let mut candidates = Vec::new();
    for (position, label) in labels.iter().enumerate() {
        let Some(label) = label else { continue };
        if let Some(fit) = fit(machine, loader, label) {
            let rank = (fit, closeness(machine, &label.0));
            candidates.push(FittingImage { position, label, rank });
        }
    }
    let (doubtful, usable): (Vec<_>, Vec<_>) = candidates.iter().partition(|it| it.rank.0 == Fit::Perhaps);
    let mut pick = Pick::default();
    match loader {
        Loader::OpenMp => pick.loaded.extend(usable.first().map(|first| first.as_loaded())),
        Loader::ClangLinker => pick.loaded.extend(usable.iter().map(|each| each.as_loaded())),
        Loader::Runtime | Loader::Nvlink | Loader::Leftover => pick_closest(&usable, &mut pick),
    }

    let (lto_ir, unknown): (Vec<_>, Vec<_>) = doubtful.into_iter().partition(|it| it.label.1 == ImageFormat::LtoIr);
    let lto_ir = closest(&lto_ir);
    if loader == Loader::Nvlink && pick.loaded.is_empty() {
        pick.loaded.extend(lto_ir.first().map(|first| (first.position, Fit::Compiled)));
    }
    pick.possible.extend(lto_ir.iter().chain(&unknown).map(|image| image.position));
    pick
}

/// An image that fits.
struct FittingImage<'l> {
    position: usize,
    label: &'l Label,
    /// The image's fit, and its closeness.
    rank: (Fit, u32),
}

impl FittingImage<'_> {
    fn as_loaded(&self) -> (usize, Fit) {
        (self.position, self.rank.0)
    }
}

/// The runtime loads one image. Which of several equally close ones is not documented, so the others are possible.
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

/// The images of the highest rank, with the most specific target first.
fn closest<'c, 'l>(images: &[&'c FittingImage<'l>]) -> Vec<&'c FittingImage<'l>> {
    let best = images.iter().map(|image| image.rank).max();
    let mut closest: Vec<_> = images.iter().copied().filter(|image| Some(image.rank) == best).collect();
    closest.sort_by(|one, other| other.label.0.cmp(&one.label.0));
    closest
}
