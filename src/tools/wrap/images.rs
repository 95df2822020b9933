//! The files given to `wrap`, brought into the form that their runtime loads.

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

pub(super) struct WrappedImages<'a> {
    arena: &'a Arena,
    found: Vec<(Origin, StoredImage<'a>)>,
    /// The only file, if the runtime can be given it as it is.
    ready: Option<&'a [u8]>,
    /// Whether some image took its target from `--arch`.
    uses_arch: bool,
}

impl<'a> WrappedImages<'a> {
    pub(super) fn read(options: &Options, arena: &'a Arena) -> Result<Self> {
        if options.images.is_empty() {
            return Err(Error::usage("there is no image to wrap"));
        }
        if options.compress && options.kind == OffloadKind::OpenMp {
            return Err(Error::usage("OpenMP images cannot be compressed"));
        }
        let arch = options.arch.as_deref().map(target::gpu).transpose()?;
        let mut images = Self { arena, found: Vec::new(), ready: None, uses_arch: false };
        for path in &options.images {
            let origin = Origin::file(path);
            images.add(&origin, arena.map(path)?, options, arch.as_ref()).map_err(|error| error.within(&origin))?;
        }
        for (index, (origin, image)) in images.found.iter().enumerate() {
            check(image, options.kind, &images.found[..index]).map_err(|error| error.within(origin))?;
            if let Some(arch) = arch.as_ref().filter(|_| !images.uses_arch) {
                payload::check_runs_on(image.format(), &image.target, arch).map_err(|error| error.within(origin))?;
            }
        }
        if options.kind == OffloadKind::Hip {
            bundle::refuse_conflict(&images.found.iter().map(|(_, image)| image.target.clone()).collect::<Vec<_>>())?;
        }
        Ok(images)
    }

    fn add(&mut self, origin: &Origin, bytes: &'a [u8], options: &Options, arch: Option<&Target>) -> Result<()> {
        if bytes.is_empty() {
            return Err(Error::damaged("the file is empty"));
        }
        let may_pass = options.images.len() == 1 && options.kind != OffloadKind::OpenMp && !options.compress;
        if let Some(container) = container::recognise(bytes) {
            let (first, _) = container::parse_one(bytes, self.arena)?;
            let all = container::parse(bytes, self.arena)?;
            let is_loaded_whole = container.format().runtime.is_some_and(|(kind, _)| kind == options.kind);
            if may_pass && is_loaded_whole && first.len() == all.len() {
                self.ready = Some(bytes);
            }
            if all.is_empty() {
                return Err(Error::damaged(format!("the {container} holds no device image")));
            }
            self.found.extend(all.into_iter().map(|image| (origin.clone(), image)));
            return Ok(());
        }
        let own = payload::target(bytes)?;
        self.uses_arch |= own.is_none();
        let target = match own.or_else(|| arch.cloned()) {
            Some(target) => target,
            None if options.kind == OffloadKind::OpenMp => Target::new(&options.host, ""),
            None if may_pass && ImageFormat::of(bytes) == ImageFormat::Unknown => {
                self.ready = Some(bytes);
                return Ok(());
            }
            None => return Err(Error::usage("the image does not say which GPU it is for").advise(Phrase::NameTheGpu)),
        };
        self.found.push((origin.clone(), StoredImage::bare(target, bytes)));
        Ok(())
    }

    /// The version of the clang that compiled the first image, if it says.
    pub(super) fn llvm_major(&self) -> Option<u32> {
        let (_, image) = self.found.first()?;
        host::read::producer(&image.read().ok()?).map(|producer| producer.llvm_major)
    }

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
        self.found.iter().filter(|(_, image)| is_unlinked(image)).map(warn).collect()
    }

    pub(super) fn defined_names(&self) -> Result<BTreeSet<Vec<u8>>> {
        let mut names = BTreeSet::new();
        for (origin, image) in self.found.iter().filter(|(_, image)| image.format() != ImageFormat::LtoIr) {
            let bytes = image.read().map_err(|error| error.within(origin))?;
            let defined = payload::defined_names(&bytes).map_err(|error| error.within(origin))?;
            names.extend(defined.into_iter().flatten().map(<[u8]>::to_vec));
        }
        Ok(names)
    }

    pub(super) fn for_runtime(&self, options: &Options) -> Result<Vec<FatBinary<'a>>> {
        if let Some(bytes) = self.ready {
            return Ok(vec![Pieces::from(bytes).into()]);
        }
        let mut images = Vec::new();
        for (origin, stored) in &self.found {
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

/// Refuses what the runtime would fail on, or pass over without a word.
fn check(image: &StoredImage<'_>, kind: OffloadKind, earlier: &[(Origin, StoredImage<'_>)]) -> Result<()> {
    use ImageFormat::{Bitcode, Cubin, Elf, Hsaco, LtoIr, Ptx, Spirv};
    let format = image.format();
    let is_foreign = match kind {
        OffloadKind::Cuda => matches!(format, Hsaco | Spirv | Elf | Bitcode) || image.target.sm().is_none(),
        OffloadKind::Hip => matches!(format, Cubin | Ptx | LtoIr | Elf | Bitcode),
        _ => return Ok(()),
    };
    if is_foreign {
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
