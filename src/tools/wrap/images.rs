//! Reads the files that are given to `wrap`, and brings them into the form that their runtime loads.
//!
//! Each file is a device image, or a container of images. CUDA's runtime loads a fatbin, HIP's a bundle, and OpenMP's
//! loads offload binaries.
//!
//! `wrap` puts the images into a host object that hands them to the runtime at start-up. It reads them into
//! [`WrappedImages`], and gets back the *fat binaries*, which are the containers that the runtime is given.

use std::collections::BTreeSet;

use super::Options;
use crate::{
    base::{Arena, Diagnostic, Error, Image, ImageFormat, OffloadKind, Origin, Phrase, Pieces, Result, Target, target},
    format::{
        container::{self, FatBinary, RuntimeFormat, StoredImage, bundle},
        host::{self, read::FileKind},
        payload,
    },
};

/// The images of all input files.
pub(super) struct WrappedImages<'a> {
    arena: &'a Arena,
    /// Each image, with the file that it came from.
    images: Vec<(Origin, StoredImage<'a>)>,
    /// The bytes of the only input file, if the runtime can be given them unchanged.
    verbatim: Option<&'a [u8]>,
    /// Whether some image took its target from `--arch`.
    uses_arch: bool,
}

impl<'a> WrappedImages<'a> {
    /// Reads the input files, and refuses images that the runtime could not load.
    pub(super) fn read(options: &Options, arena: &'a Arena) -> Result<Self> {
        if options.images.is_empty() {
            return Err(Error::usage("there is no image to wrap"));
        }
        if options.compress && options.kind == OffloadKind::OpenMp {
            return Err(Error::usage("OpenMP images cannot be compressed"));
        }
        let arch = options.arch.as_deref().map(target::gpu).transpose()?;
        let mut inputs = Self { arena, images: Vec::new(), verbatim: None, uses_arch: false };
        for path in &options.images {
            let origin = Origin::file(path);
            inputs.add(&origin, arena.map(path)?, options, arch.as_ref()).map_err(|error| error.within(&origin))?;
        }
        for (index, (origin, image)) in inputs.images.iter().enumerate() {
            check_loadable(image, options.kind, &inputs.images[..index]).map_err(|error| error.within(origin))?;
            // If no image needed `--arch` as its target, the option names a GPU that every image must run on.
            if let Some(arch) = &arch
                && !inputs.uses_arch
            {
                payload::check_runs_on(image.format(), &image.target, arch).map_err(|error| error.within(origin))?;
            }
        }
        if options.kind == OffloadKind::Hip {
            let targets: Vec<Target> = inputs.images.iter().map(|(_, image)| image.target.clone()).collect();
            bundle::refuse_conflict(&targets)?;
        }
        Ok(inputs)
    }

    /// Adds the images of one file. `arch` is the target for an image that does not name its own.
    fn add(&mut self, origin: &Origin, bytes: &'a [u8], options: &Options, arch: Option<&Target>) -> Result<()> {
        if bytes.is_empty() {
            return Err(Error::damaged("the file is empty"));
        }
        let may_be_verbatim = options.images.len() == 1 && options.kind != OffloadKind::OpenMp && !options.compress;
        if let Some(container) = container::recognise(bytes) {
            let (in_first_container, _) = container::parse_one(bytes, self.arena)?;
            let in_all_containers = container::parse(bytes, self.arena)?;
            let is_loaded_whole = container.format().runtime.is_some_and(|(kind, _)| kind == options.kind);
            if may_be_verbatim && is_loaded_whole && in_first_container.len() == in_all_containers.len() {
                self.verbatim = Some(bytes);
            }
            if in_all_containers.is_empty() {
                return Err(Error::damaged(format!("the {container} holds no device image")));
            }
            self.images.extend(in_all_containers.into_iter().map(|image| (origin.clone(), image)));
            return Ok(());
        }
        let declared_target = payload::target(bytes)?;
        self.uses_arch |= declared_target.is_none();
        let target = match declared_target.or_else(|| arch.cloned()) {
            Some(target) => target,
            None if options.kind == OffloadKind::OpenMp => Target::new(&options.host, ""),
            None if may_be_verbatim && ImageFormat::of(bytes) == ImageFormat::Unknown => {
                self.verbatim = Some(bytes);
                return Ok(());
            }
            None => return Err(Error::usage("the image does not say which GPU it is for").advise(Phrase::NameTheGpu)),
        };
        self.images.push((origin.clone(), StoredImage::bare(target, bytes)));
        Ok(())
    }

    /// Returns the major version of the clang that compiled the first image, if that image records it.
    pub(super) fn llvm_major(&self) -> Option<u32> {
        let (_, image) = self.images.first()?;
        host::read::producer(&image.read().ok()?).map(|producer| producer.llvm_major)
    }

    /// Returns a warning for each image that is still a relocatable object, which a runtime cannot load.
    pub(super) fn warnings(&self) -> Vec<Diagnostic> {
        let is_unlinked = |image: &StoredImage<'_>| {
            matches!(image.format(), ImageFormat::Hsaco | ImageFormat::Elf)
                && image.read().is_ok_and(|bytes| host::read::identify(&bytes) == FileKind::Object)
        };
        let warn = |(origin, image): &(Origin, StoredImage<'_>)| {
            Diagnostic::new(format!("the image for {} is not linked, so the runtime cannot load it", image.target))
                .advise(Phrase::LinkOrPack)
                .within(origin)
        };
        self.images.iter().filter(|(_, image)| is_unlinked(image)).map(warn).collect()
    }

    /// Returns the names that the images define. LTO-IR is passed over.
    pub(super) fn defined_names(&self) -> Result<BTreeSet<Vec<u8>>> {
        let mut names = BTreeSet::new();
        for (origin, image) in self.images.iter().filter(|(_, image)| image.format() != ImageFormat::LtoIr) {
            let bytes = image.read().map_err(|error| error.within(origin))?;
            let defined = payload::defined_names(&bytes).map_err(|error| error.within(origin))?;
            names.extend(defined.into_iter().flatten().map(<[u8]>::to_vec));
        }
        Ok(names)
    }

    /// Returns the fat binaries that are to be registered with the runtime.
    pub(super) fn for_runtime(&self, options: &Options) -> Result<Vec<FatBinary<'a>>> {
        if let Some(bytes) = self.verbatim {
            return Ok(vec![Pieces::from(bytes).into()]);
        }
        let mut images = Vec::new();
        for (origin, stored) in &self.images {
            let bytes = stored.bytes(self.arena).map_err(|error| error.within(origin))?;
            images.push(Image { target: stored.target.clone(), bytes });
        }
        let format = RuntimeFormat {
            fatbin_codec: None,
            host_triple: &options.host,
            llvm_major: self.llvm_major(),
            compress: options.compress,
            level: None,
        };
        container::for_runtime(options.kind, &images, &format)
    }
}

/// Refuses an image that the runtime would fail on, or would silently pass over for one of the `earlier` images.
fn check_loadable(image: &StoredImage<'_>, kind: OffloadKind, earlier: &[(Origin, StoredImage<'_>)]) -> Result<()> {
    use ImageFormat::{Bitcode, Cubin, Elf, Hsaco, LtoIr, Ptx, Spirv};
    let format = image.format();
    let is_for_other_runtime = match kind {
        OffloadKind::Cuda => matches!(format, Hsaco | Spirv | Elf | Bitcode) || image.target.sm().is_none(),
        OffloadKind::Hip => matches!(format, Cubin | Ptx | LtoIr | Elf | Bitcode),
        // Images of an unknown format may each be for another device, whatever target they were given.
        OffloadKind::OpenMp if format != ImageFormat::Unknown => false,
        _ => return Ok(()),
    };
    if is_for_other_runtime {
        let message = format!("the {kind} runtime cannot load this image ({} for {})", format.name(), image.target);
        let error = Error::usage(message);
        return Err(if format == Bitcode { error.help("link it first") } else { error.advise(Phrase::CheckTheKind) });
    }
    match earlier.iter().find(|(_, other)| other.target == image.target && other.format() == format) {
        Some((first, _)) => Err(Error::usage(format!("a second {} image for {}", format.name(), image.target))
            .note(format!("the first is in {first}, and the runtime would load only one of them"))
            .help("link the two into one image")),
        None => Ok(()),
    }
}
