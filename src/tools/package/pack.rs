//! Packs device images into a container, or into a host object that carries them to a link.
//!
//! The containers are LLVM's offload binary, HIP's bundle and CUDA's fatbin.
//!
//! [`pack`] is the work of `fatlink pack`. An *image* is the device code for one target, and a *bare* one is a file of
//! its own. An image's *properties* are the keys and values that an offload binary stores with it.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use super::Storage;
use crate::{
    base::{
        Arena, Error, Image, ImageFormat, OffloadKind, Origin, Phrase, Pieces, Result, Target, Vendor,
        machine::Machine, sys::files, target,
    },
    format::{
        container::{self, Container, NewImage, PackSettings, StoredImage},
        host::{
            read::{self, FileKind},
            write::{self, ObjectPlan},
        },
        payload,
    },
};

/// A file to pack, which is one image or a container whose images are taken over. A field that is not set is worked out
/// from the file's bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Input {
    /// The file.
    pub path: PathBuf,
    /// The GPU, by any of its names.
    pub arch: Option<String>,
    /// The device's triple, where `arch` does not imply it.
    pub triple: Option<String>,
    /// The programming model. The default is CUDA for NVIDIA's GPUs, HIP for AMD's, and OpenMP for any other device.
    pub kind: Option<OffloadKind>,
    /// Further keys and values to store with the image. Only an offload binary can hold them.
    pub properties: Vec<(String, String)>,
}

impl Input {
    /// Creates an input whose target is read from its bytes.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

/// The kind of output that [`pack`] writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PackOptions {
    /// The kind of container. The default is the one that the output's extension implies, or else the one that the
    /// images' runtime loads.
    pub container: Option<Container>,
    /// Whether the images are compressed.
    pub storage: Storage,
    /// The version of an offload binary (1 or 2) or of a compressed bundle (1 to 3).
    pub version: Option<u16>,
    /// The release of LLVM that will read the output. The default is the latest.
    pub llvm_major: Option<u32>,
    /// A host triple. If it is set, the output is an object for that host, which carries the images in an offload
    /// binary to a later link.
    pub host: Option<String>,
}

/// The result of [`pack`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The container that holds the images.
    pub container: Container,
    /// The number of images in the container.
    pub images: usize,
}

/// Writes the inputs to `output` as one container, or as a host object.
pub fn pack(inputs: &[Input], output: &Path, options: &PackOptions) -> Result<Packed> {
    let arena = Arena::default();
    let mut images = Vec::new();
    for input in inputs {
        let bytes = arena.map(&input.path)?;
        images.extend(images_of(input, bytes, &arena).map_err(|error| error.within(&Origin::file(&input.path)))?);
    }
    if images.is_empty() {
        return Err(Error::usage("there is no image to pack"));
    }
    if options.host.is_some() {
        images.iter().try_for_each(check_unlinked)?;
        images.iter().try_for_each(check_linkable)?;
    }
    let container = options.container.unwrap_or_else(|| default_container(&images, output, options));
    let needs_offload_binary = |what: &str| Error::usage(format!("{what} needs an offload binary, not a {container}"));
    if options.host.is_some() && container != Container::OffloadBinary {
        return Err(needs_offload_binary("a host object").advise(Phrase::WrapTheContainer));
    }
    if let Some((key, _)) = inputs.iter().find_map(|input| input.properties.first())
        && !container.format().has_properties
    {
        return Err(needs_offload_binary(&format!("the key `{key}`")));
    }
    let settings = PackSettings { storage: options.storage, version: options.version, llvm_major: options.llvm_major };
    let content = (container.format().pack)(&images, &settings)?;
    let save = |content: &Pieces<'_>| files::write_atomically(output, |out| content.write_to(out));
    match &options.host {
        Some(triple) => save(&write::object(&ObjectPlan::carrying(content), &Machine::from_triple(triple)?)?)?,
        None => save(&content)?,
    }
    Ok(Packed { container, images: images.len() })
}

/// Refuses a property whose key an offload binary cannot store, or would confuse with another.
fn check_properties(input: &Input) -> Result<()> {
    for (index, (key, value)) in input.properties.iter().enumerate() {
        let is_reserved = ["", "arch", "triple"].contains(&key.as_str());
        if is_reserved || input.properties[..index].iter().any(|(earlier, _)| earlier == key) {
            return Err(Error::usage(format!("the key `{key}` is empty, reserved or given twice")));
        }
        if key.contains('\0') || value.contains('\0') {
            return Err(Error::usage(format!("the key `{key}` or its value holds a NUL")));
        }
    }
    Ok(())
}

/// Returns the images to pack from one input: the file itself, or each image in it if it is a container.
fn images_of<'a>(input: &'a Input, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<NewImage<'a>>> {
    check_properties(input)?;
    let new_image = |image: Image<'a>, kind: Option<OffloadKind>, stored: &[(&'a [u8], &'a [u8])]| {
        let default_kind = match image.target.vendor() {
            Vendor::Nvidia => OffloadKind::Cuda,
            Vendor::Amd => OffloadKind::Hip,
            Vendor::Spirv | Vendor::Cpu => OffloadKind::OpenMp,
        };
        let mut pairs: Vec<_> =
            input.properties.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())).collect();
        let mut used_keys: HashSet<&[u8]> =
            pairs.iter().map(|&(key, _)| key).chain([&b"arch"[..], b"triple"]).collect();
        // The user's properties take precedence over the ones that were stored with the image.
        pairs.extend(stored.iter().filter(|(key, _)| used_keys.insert(key)));
        NewImage { origin: Origin::file(&input.path), image, kind: input.kind.or(kind).unwrap_or(default_kind), pairs }
    };
    if container::recognise(bytes).is_none() {
        if read::device_sections(bytes, arena).is_ok_and(|sections| !sections.is_empty()) {
            return Err(
                Error::usage("this is a host file that holds device code, not an image").advise(Phrase::ExtractFirst)
            );
        }
        return Ok(vec![new_image(Image { target: target_of(input, bytes)?, bytes }, None, &[])]);
    }
    let stored = container::parse(bytes, arena)?.into_iter().map(|stored| {
        let pairs = if stored.container.format().has_properties { &stored.properties[..] } else { &[] };
        Ok(new_image(Image { target: stored_target(input, &stored)?, bytes: stored.bytes(arena)? }, stored.kind, pairs))
    });
    stored.collect()
}

/// Returns the target that the user gave for an input, if any. A triple that is given alone takes its processor from
/// the target that the image has `declared`.
fn requested_target(input: &Input, declared: Option<&Target>) -> Result<Option<Target>> {
    Ok(match (&input.triple, &input.arch) {
        (Some(triple), Some(arch)) => {
            Some(Target::new(triple, target::gpu(arch).as_ref().map_or(arch, |gpu| gpu.arch())))
        }
        (None, Some(arch)) => Some(target::gpu(arch)?),
        (Some(triple), None) => Some(Target::new(triple, declared.map_or("", Target::arch))),
        (None, None) => None,
    })
}

/// Returns the target of a bare image: the one that the user gave, or else the one that the image declares.
fn target_of(input: &Input, bytes: &[u8]) -> Result<Target> {
    let declared = payload::target(bytes);
    let Some(given) = requested_target(input, declared.as_ref().ok().and_then(Option::as_ref))? else {
        return declared?
            .ok_or_else(|| Error::usage("the file does not say what target it is for").advise(Phrase::NameTheTarget));
    };
    // A wrong target is refused now, since it would otherwise show only when the program runs on the GPU.
    let format = ImageFormat::of(bytes);
    if let (Ok(Some(declared)), ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Ptx) = (declared, format) {
        payload::check_runs_on(format, &declared, &given)?;
    }
    Ok(given)
}

/// Returns the target of an image from a container. The image keeps its stored target, unless that names no processor.
fn stored_target(input: &Input, stored: &StoredImage<'_>) -> Result<Target> {
    let Some(given) = requested_target(input, Some(&stored.target))? else { return Ok(stored.target.clone()) };
    payload::check_runs_on(stored.format(), &stored.target, &given)?;
    Ok(if stored.target.arch().is_empty() { given } else { stored.target.clone() })
}

/// Refuses an image that is already linked, since a device link would take no code from it.
fn check_unlinked(item: &NewImage<'_>) -> Result<()> {
    if !matches!(read::identify(item.image.bytes), FileKind::Executable | FileKind::SharedLibrary) {
        return Ok(());
    }
    let message = Phrase::AlreadyLinked { target: item.image.target.to_string() };
    Err(Error::usage_of_option(message).advise(Phrase::WrapTheImages).within(&item.origin))
}

/// Refuses an image that no link can take from a host object. nvlink reads nvcc's LTO-IR only from nvcc's own files,
/// and no device linker reads bytes of an unknown format.
fn check_linkable(item: &NewImage<'_>) -> Result<()> {
    if !matches!(item.image.format(), ImageFormat::LtoIr | ImageFormat::Unknown) {
        return Ok(());
    }
    let message = format!(
        "the image for {} is LTO-IR or of no known format, and no link can take it from a host object",
        item.image.target
    );
    Err(Error::usage(message)
        .help("name a fatbin or a file of LTO-IR on the link's line as it is")
        .within(&item.origin))
}

/// Chooses the container when the user has named none.
fn default_container(items: &[NewImage<'_>], output: &Path, options: &PackOptions) -> Container {
    if options.host.is_some() {
        return Container::OffloadBinary;
    }
    let extension = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named = |container: &Container| container.format().extensions.contains(&&*extension);
    let suits_runtime = |container: &Container| {
        container.format().runtime.is_some_and(|(kind, formats)| {
            items
                .iter()
                .all(|item| item.kind == kind && item.pairs.is_empty() && formats.contains(&item.image.format()))
        })
    };
    let usual = Container::ALL.into_iter().find(is_named).or_else(|| Container::ALL.into_iter().find(suits_runtime));
    usual.unwrap_or(Container::OffloadBinary)
}
