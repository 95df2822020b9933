//! Opens device images for `verify`, checks that each is sound, and keeps what the later checks need of it.
//!
//! An image's *label* is the target and format that its container states. A runtime picks an image by its label alone,
//! so the content must agree with the label.
//!
//! A *machine* is a GPU with its settings and driver. A target is *narrower* than another if it fits fewer GPUs, as
//! `sm_90a` does beside `sm_90`. An image's *role* says whether its section is for a later link or, if *finished*, for
//! the runtime. Its *place* says how it was found: in a section or container for device code, among other data, or
//! *bare*, as a file of its own.

use foldhash::HashSet;
use rayon::prelude::*;

use crate::{
    base::{Error, ImageFormat, OffloadKind, Result, Target, Vendor, target::Suffix},
    format::{
        container::{Container, ImageReader},
        host::read::{self, FileKind, SectionRole},
        images::{FoundImage, ImagePlace},
        payload,
    },
    tools::loading::{GpuSetup, Requirement, is_unknown_kind},
};

/// A sound image, and what was learnt from opening it.
pub(super) struct OpenedImage {
    pub(super) target: Target,
    pub(super) format: ImageFormat,
    pub(super) kind: Option<OffloadKind>,
    pub(super) role: SectionRole,
    pub(super) place: ImagePlace,
    /// Whether a runtime or a later link would get the image. The check of the registration clears this where none
    /// would.
    pub(super) is_reached: bool,
    /// Whether the image is a fatbin entry of a kind that fatlink cannot read.
    pub(super) is_of_unknown_kind: bool,
    /// The target that the code itself names, if that may be narrower than the label's.
    declared_target: Option<Target>,
    /// Whether the image needs a link that its runtime does not do.
    needs_link: bool,
    /// The names that the image defines, or `None` if its format does not list them.
    pub(super) names: Option<HashSet<Box<[u8]>>>,
    /// The symbols of the image's kernels.
    pub(super) kernels: Vec<Box<[u8]>>,
    /// The oldest driver or ROCm that can load the image.
    pub(super) requirement: Option<Requirement>,
}

impl OpenedImage {
    /// Opens the images on all cores, and gives the results in order.
    pub(super) fn all(images: &[FoundImage<'_>]) -> Vec<Result<Self>> {
        let open_together = |images: &[FoundImage<'_>]| {
            let mut reader = ImageReader::default();
            images.iter().map(|image| Self::new(image, &mut reader)).collect::<Vec<_>>()
        };
        // The images of one compressed stream share its offset.
        images
            .par_chunk_by(|left, right| left.stored.offset == right.stored.offset)
            .flat_map_iter(open_together)
            .collect()
    }

    fn new(found: &FoundImage<'_>, reader: &mut ImageReader) -> Result<Self> {
        let stored = &found.stored;
        reader.check_hash(stored)?;
        let bytes = reader.read(stored)?;
        let format = stored.format();
        let is_of_unknown_kind = found.place != ImagePlace::Bare
            && stored.container == Container::Fatbin
            && is_unknown_kind(&stored.label());
        let needs_link = match format {
            ImageFormat::Bitcode => matches!(stored.kind, Some(OffloadKind::Hip | OffloadKind::Cuda)),
            ImageFormat::Hsaco => read::identify(&bytes) == FileKind::Object,
            _ => false,
        };
        let open = || -> Result<_> {
            if is_of_unknown_kind {
                return Ok((None, None, Vec::new()));
            }
            let declared = check_content(&bytes, format, &stored.target)?;
            Ok((declared, payload::defined_names(&bytes)?, payload::kernel_symbols(&bytes)?))
        };
        let (declared, names, kernels) = open().map_err(|error| found.unreadable(error))?;
        if format == ImageFormat::Hsaco && !needs_link {
            let checked = payload::check_loadable(&bytes, &stored.target);
            checked.map_err(|error| error.at(stored.offset))?;
        }
        let is_narrower = |declared: &Target| {
            declared.amd().is_some()
                || (format == ImageFormat::Cubin && declared.sm().is_some_and(|sm| sm.suffix == Suffix::Specific))
        };
        Ok(Self {
            target: stored.target.clone(),
            format,
            kind: stored.kind,
            role: found.role,
            place: found.place,
            is_reached: true,
            is_of_unknown_kind,
            declared_target: declared.filter(is_narrower).map(|declared| stored.target.with_arch(declared.arch())),
            needs_link,
            names: names.map(|names| names.into_iter().map(Box::from).collect()),
            kernels: kernels.into_iter().map(Box::from).collect(),
            requirement: Requirement::of_image(stored, &bytes),
        })
    }

    /// Whether the image needs a link, but lies where no link will come.
    pub(super) fn is_unlinked_but_final(&self) -> bool {
        self.needs_link && self.role == SectionRole::Finished
    }

    /// Whether the image loads on a machine that has picked it by its label.
    pub(super) fn loads_on(&self, machine: &GpuSetup) -> bool {
        !self.is_unlinked_but_final()
            && self.format != ImageFormat::Unknown
            && self.declared_target.as_ref().is_none_or(|declared| machine.runs(declared))
    }

    /// Whether the image is for a GPU, so that `prune` drops it when no chosen GPU needs it.
    pub(super) fn is_for_a_gpu(&self) -> bool {
        !self.is_of_unknown_kind && self.target.vendor() != Vendor::Cpu
    }

    pub(super) fn may_have_kernels(&self) -> bool {
        self.names.is_none() || !self.kernels.is_empty()
    }

    /// Removes from the `wanted` names every name that the image may define.
    pub(super) fn remove_defined(&self, wanted: &mut HashSet<&[u8]>) {
        match &self.names {
            // Going through the smaller of the two sets is faster.
            Some(names) if names.len() < wanted.len() => names.iter().for_each(|name| _ = wanted.remove(&**name)),
            // Tile IR holds only the kernels of its own fatbin, which are never among the missing ones.
            None if self.format == ImageFormat::TileIr => {}
            _ => wanted.retain(|name| !self.may_define(name)),
        }
    }

    /// Whether a runtime or a later link may find this name in the image.
    pub(super) fn may_define(&self, name: &[u8]) -> bool {
        self.is_reached
            && self.format != ImageFormat::Unknown
            && self.names.as_ref().is_none_or(|names| names.contains(name))
    }
}

/// Fails if an image's content disagrees with its label. Returns the target that the content itself names, if any.
fn check_content(bytes: &[u8], format: ImageFormat, label: &Target) -> Result<Option<Target>> {
    if format == ImageFormat::Unknown && matches!(label.vendor(), Vendor::Amd | Vendor::Nvidia) {
        return Err(Error::damaged("it is in no format that the GPU's runtime loads"));
    }
    if matches!(format, ImageFormat::Cubin | ImageFormat::Ptx) && ImageFormat::of(bytes) != format {
        let lacking = if format == ImageFormat::Ptx { "`.version` and `.target`" } else { "a cubin's header" };
        return Err(Error::damaged(format!("it does not start with {lacking}")));
    }
    let names_gpu = matches!(format, ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Ptx);
    let Some(declared) = payload::target(bytes)? else { return Ok(None) };
    if !names_gpu {
        return Ok(None);
    }
    let agrees = match (declared.sm().zip(label.sm()), declared.amd().zip(label.amd())) {
        (Some((declared, label)), _) if format == ImageFormat::Ptx => declared.compiles_for(label),
        // A cubin runs on the GPUs of its major version, from its own minor version on.
        (Some((declared, label)), _) => declared.number / 10 == label.number / 10 && declared.number <= label.number,
        (_, Some((declared, label))) => declared.covers_processor(&label) && declared.meet(&label).is_some(),
        _ => label.arch().is_empty(),
    };
    if agrees { Ok(Some(declared)) } else { Err(Error::damaged(format!("it holds code for {declared}"))) }
}
