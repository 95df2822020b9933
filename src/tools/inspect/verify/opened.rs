//! What `verify` keeps of an image once it has read it.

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
pub(super) struct Opened {
    pub(super) target: Target,
    pub(super) format: ImageFormat,
    pub(super) kind: Option<OffloadKind>,
    pub(super) role: SectionRole,
    pub(super) place: ImagePlace,
    /// Whether a runtime or a later link would get it. The check of the registration clears this.
    pub(super) is_reached: bool,
    /// Whether it is a fatbin's entry that fatlink cannot read.
    pub(super) is_of_unknown_kind: bool,
    /// The target that the code itself names, where that is narrower than its label may be.
    own_target: Option<Target>,
    /// Whether it needs a link which its runtime does not do.
    needs_link: bool,
    /// The names that it defines. `None` if the format does not tell.
    pub(super) names: Option<HashSet<Box<[u8]>>>,
    pub(super) kernels: Vec<Box<[u8]>>,
    pub(super) requirement: Option<Requirement>,
}

impl Opened {
    /// Opens the images on all cores, and gives the results in order.
    pub(super) fn all(images: &[FoundImage<'_>]) -> Vec<Result<Self>> {
        let open_together = |images: &[FoundImage<'_>]| {
            let mut reader = ImageReader::default();
            images.iter().map(|image| Self::new(image, &mut reader)).collect::<Vec<_>>()
        };
        // The images of one compressed stream share its offset.
        images
            .par_chunk_by(|one, other| one.stored.offset == other.stored.offset)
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
            let own = check_content(&bytes, format, &stored.target)?;
            Ok((own, payload::defined_names(&bytes)?, payload::kernel_symbols(&bytes)?))
        };
        let (own, names, kernels) = open().map_err(|error| found.unreadable(error))?;
        if format == ImageFormat::Hsaco && !needs_link {
            let checked = payload::check_loadable(&bytes, &stored.target);
            checked.map_err(|error| error.at(stored.offset))?;
        }
        let is_narrower = |own: &Target| {
            own.amd().is_some()
                || (format == ImageFormat::Cubin && own.sm().is_some_and(|sm| sm.suffix == Suffix::Specific))
        };
        Ok(Self {
            target: stored.target.clone(),
            format,
            kind: stored.kind,
            role: found.role,
            place: found.place,
            is_reached: true,
            is_of_unknown_kind,
            own_target: own.filter(is_narrower).map(|own| stored.target.with_arch(own.arch())),
            needs_link,
            names: names.map(|names| names.into_iter().map(Box::from).collect()),
            kernels: kernels.into_iter().map(Box::from).collect(),
            requirement: Requirement::of_code(stored, &bytes).max(Requirement::of_compression(stored)),
        })
    }

    /// Whether it needs a link, but lies where none will come.
    pub(super) fn is_stranded(&self) -> bool {
        self.needs_link && self.role == SectionRole::Finished
    }

    /// Whether it loads on a machine that has picked it by its label.
    pub(super) fn loads_on(&self, machine: &GpuSetup) -> bool {
        !self.is_stranded()
            && self.format != ImageFormat::Unknown
            && self.own_target.as_ref().is_none_or(|own| machine.runs(own))
    }

    /// Whether `prune` drops it for a GPU that does not need it.
    pub(super) fn is_for_a_gpu(&self) -> bool {
        !self.is_of_unknown_kind && self.target.vendor() != Vendor::Cpu
    }

    pub(super) fn may_have_kernels(&self) -> bool {
        self.names.is_none() || !self.kernels.is_empty()
    }

    /// Takes the names that it may define out of those that are `wanted`.
    pub(super) fn remove_defined(&self, wanted: &mut HashSet<&[u8]>) {
        match &self.names {
            Some(names) if names.len() < wanted.len() => names.iter().for_each(|name| _ = wanted.remove(&**name)),
            // Tile IR holds only the kernels of its own fatbin, which are never among the missing ones.
            None if self.format == ImageFormat::TileIr => {}
            _ => wanted.retain(|name| !self.may_define(name)),
        }
    }

    pub(super) fn may_define(&self, name: &[u8]) -> bool {
        self.is_reached
            && self.format != ImageFormat::Unknown
            && self.names.as_ref().is_none_or(|names| names.contains(name))
    }
}

/// A runtime picks an image by its container's label, so the content must agree with it. Gives the content's target.
fn check_content(bytes: &[u8], format: ImageFormat, label: &Target) -> Result<Option<Target>> {
    if format == ImageFormat::Unknown && matches!(label.vendor(), Vendor::Amd | Vendor::Nvidia) {
        return Err(Error::damaged("it is in no format that the GPU's runtime loads"));
    }
    if matches!(format, ImageFormat::Cubin | ImageFormat::Ptx) && ImageFormat::of(bytes) != format {
        let lacking = if format == ImageFormat::Ptx { "`.version` and `.target`" } else { "a cubin's header" };
        return Err(Error::damaged(format!("it does not start with {lacking}")));
    }
    let names_gpu = matches!(format, ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Ptx);
    let Some(own) = payload::target(bytes)?.filter(|_| names_gpu) else { return Ok(None) };
    let agrees = match (own.sm().zip(label.sm()), own.amd().zip(label.amd())) {
        (Some((own, label)), _) if format == ImageFormat::Ptx => own.compiles_for(label),
        (Some((own, label)), _) => own.number / 10 == label.number / 10 && own.number <= label.number,
        (_, Some((own, label))) => own.covers_processor(&label) && own.meet(&label).is_some(),
        _ => label.arch().is_empty(),
    };
    if agrees { Ok(Some(own)) } else { Err(Error::damaged(format!("it holds code for {own}"))) }
}
