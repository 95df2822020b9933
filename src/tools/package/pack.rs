//! Images into a container, or into a host object that carries them to a link.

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

/// A file to pack: one image, or a container whose images are taken over. What is left out is read from its bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Input {
    /// The file.
    pub path: PathBuf,
    /// The GPU, by any of its names.
    pub arch: Option<String>,
    /// The device's triple, where `arch` does not imply it.
    pub triple: Option<String>,
    /// By default CUDA for NVIDIA's GPUs, HIP for AMD's, and otherwise OpenMP.
    pub kind: Option<OffloadKind>,
    /// Free keys and values, which only an offload binary can hold.
    pub properties: Vec<(String, String)>,
}

impl Input {
    /// An input whose bytes tell its target.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

/// What [`pack`] writes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PackOptions {
    /// By default what the output's extension implies, or else the container that the images' runtime loads.
    pub container: Option<Container>,
    /// Whether the images are compressed.
    pub storage: Storage,
    /// The version of an offload binary (1 or 2) or of a compressed bundle (1 to 3).
    pub version: Option<u16>,
    /// The release of LLVM that will read the output; by default the latest.
    pub llvm_major: Option<u32>,
    /// Write an object for this host triple, which carries the images in an offload binary to a later link.
    pub host: Option<String>,
}

/// What [`pack`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The container that holds the images.
    pub container: Container,
    /// How many images it holds.
    pub images: usize,
}

/// Writes the inputs to `output` as one container, or as a host object.
pub fn pack(inputs: &[Input], output: &Path, options: &PackOptions) -> Result<Packed> {
    let arena = Arena::default();
    let mut items = Vec::new();
    for input in inputs {
        let bytes = arena.map(&input.path)?;
        items.extend(items_of(input, bytes, &arena).map_err(|error| error.within(&Origin::file(&input.path)))?);
    }
    if items.is_empty() {
        return Err(Error::usage("there is no image to pack"));
    }
    if options.host.is_some() {
        items.iter().try_for_each(check_unlinked)?;
        items.iter().try_for_each(check_linkable)?;
    }
    let container = options.container.unwrap_or_else(|| usual_container(&items, output, options));
    let only = |what: &str| Error::usage(format!("{what} needs an offload binary, not a {container}"));
    if options.host.is_some() && container != Container::OffloadBinary {
        return Err(only("a host object").advise(Phrase::WrapTheContainer));
    }
    if let Some((key, _)) = inputs.iter().find_map(|input| input.properties.first())
        && !container.format().has_properties
    {
        return Err(only(&format!("the key `{key}`")));
    }
    let wishes = PackSettings { storage: options.storage, version: options.version, llvm_major: options.llvm_major };
    let content = (container.format().pack)(&items, &wishes)?;
    let save = |content: &Pieces<'_>| files::write_atomically(output, |out| content.write_to(out));
    match &options.host {
        Some(triple) => save(&write::object(&ObjectPlan::carrying(content), &Machine::from_triple(triple)?)?)?,
        None => save(&content)?,
    }
    Ok(Packed { container, images: items.len() })
}

fn items_of<'a>(input: &'a Input, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<NewImage<'a>>> {
    for (index, (key, value)) in input.properties.iter().enumerate() {
        let is_taken = ["", "arch", "triple"].contains(&key.as_str());
        if is_taken || input.properties[..index].iter().any(|(earlier, _)| earlier == key) {
            return Err(Error::usage(format!("the key `{key}` is empty, reserved or given twice")));
        }
        if key.contains('\0') || value.contains('\0') {
            return Err(Error::usage(format!("the key `{key}` or its value holds a NUL")));
        }
    }
    let item = |image: Image<'a>, kind: Option<OffloadKind>, stored: &[(&'a [u8], &'a [u8])]| {
        let usual = match image.target.vendor() {
            Vendor::Nvidia => OffloadKind::Cuda,
            Vendor::Amd => OffloadKind::Hip,
            Vendor::Spirv | Vendor::Cpu => OffloadKind::OpenMp,
        };
        let mut pairs: Vec<_> =
            input.properties.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())).collect();
        let mut taken: HashSet<&[u8]> = pairs.iter().map(|&(key, _)| key).chain([&b"arch"[..], b"triple"]).collect();
        pairs.extend(stored.iter().filter(|(key, _)| taken.insert(key)));
        NewImage { origin: Origin::file(&input.path), image, kind: input.kind.or(kind).unwrap_or(usual), pairs }
    };
    if container::recognise(bytes).is_none() {
        if read::device_sections(bytes, arena).is_ok_and(|sections| !sections.is_empty()) {
            return Err(
                Error::usage("this is a host file that holds device code, not an image").advise(Phrase::ExtractFirst)
            );
        }
        return Ok(vec![item(Image { target: target_of(input, bytes)?, bytes }, None, &[])]);
    }
    let stored = container::parse(bytes, arena)?.into_iter().map(|stored| {
        let pairs = if stored.container.format().has_properties { &stored.properties[..] } else { &[] };
        Ok(item(Image { target: stored_target(input, &stored)?, bytes: stored.bytes(arena)? }, stored.kind, pairs))
    });
    stored.collect()
}

/// The target that the user gave, completed by the image's `own`.
fn given_target(input: &Input, own: Option<&Target>) -> Result<Option<Target>> {
    Ok(match (&input.triple, &input.arch) {
        (Some(triple), Some(arch)) => {
            Some(Target::new(triple, target::gpu(arch).as_ref().map_or(arch, |gpu| gpu.arch())))
        }
        (None, Some(arch)) => Some(target::gpu(arch)?),
        (Some(triple), None) => Some(Target::new(triple, own.map_or("", Target::arch))),
        (None, None) => None,
    })
}

fn target_of(input: &Input, bytes: &[u8]) -> Result<Target> {
    let own = payload::target(bytes);
    let Some(given) = given_target(input, own.as_ref().ok().and_then(Option::as_ref))? else {
        return own?
            .ok_or_else(|| Error::usage("the file does not say what target it is for").advise(Phrase::NameTheTarget));
    };
    // A wrong label would show only on the GPU.
    let format = ImageFormat::of(bytes);
    if let (Ok(Some(own)), ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Ptx) = (own, format) {
        payload::check_runs_on(format, &own, &given)?;
    }
    Ok(given)
}

/// An image from a container keeps its label, unless that names no processor.
fn stored_target(input: &Input, stored: &StoredImage<'_>) -> Result<Target> {
    let Some(given) = given_target(input, Some(&stored.target))? else { return Ok(stored.target.clone()) };
    payload::check_runs_on(stored.format(), &stored.target, &given)?;
    Ok(if stored.target.arch().is_empty() { given } else { stored.target.clone() })
}

/// A device link takes no code from an image that is already linked.
fn check_unlinked(item: &NewImage<'_>) -> Result<()> {
    if !matches!(read::identify(item.image.bytes), FileKind::Executable | FileKind::SharedLibrary) {
        return Ok(());
    }
    let message = Phrase::AlreadyLinked { target: item.image.target.to_string() };
    Err(Error::usage_of_option(message).advise(Phrase::WrapTheImages).within(&item.origin))
}

/// nvlink reads nvcc's LTO-IR only from nvcc's own files, and no device linker reads bytes of no known format.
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

fn usual_container(items: &[NewImage<'_>], output: &Path, options: &PackOptions) -> Container {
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
    usual.filter(|_| options.host.is_none()).unwrap_or(Container::OffloadBinary)
}
