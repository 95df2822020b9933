//! Lists a file's device images, their kernels, and the host's entries.
//!
//! An entry is the record that the compiler leaves in the host's code for each kernel and device variable. A *leaf* is
//! a file or archive member that holds no further files.
//!
//! [`list`] takes a path and returns a [`FileReport`], which `inspect` prints and `diff` compares. An *image* is the
//! device code for one target. It lies in a *container* (an offload binary, a HIP bundle or a fatbin), or is *bare*, in
//! a file of its own. To *open* an image is to decompress and parse it, and one that is not opened stays *closed*. A
//! *finished* image awaits no device link. `Overhead` is the size of symbol names and debug data.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
};

use foldhash::HashSet;
use indexmap::IndexMap;
use serde::Serialize;

use super::{check_opens, each_as_text, largest, map_images, path_as_text};
use crate::{
    base::{Arena, Error, ImageFormat, OffloadKind, Origin, Result, Target, target::Selector},
    format::{
        compress::Codec,
        container::{Container, ImageLabel},
        host::read::{self, OffloadEntry, SectionRole},
        images::{
            self, FoundImage, ImagePlace, LeafFile,
            collection::{CollectedFile, OpenedInput},
        },
        payload::{self, Kernel, Overhead},
    },
};

/// Whether to read the kernels, for which every image must be decompressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// The kernels are not read, only the containers' headers.
    #[default]
    Never,
    /// The kernels are read if the images have at most this many uncompressed bytes in all.
    UpTo(u64),
    /// The kernels are read whatever the images' size.
    Always,
}

/// The options that say what [`list`] reads. By default it lists every image, and opens none.
#[derive(Clone, Debug, Default)]
pub struct Options {
    kernels: Kernels,
    entries: bool,
    targets: Vec<String>,
    largest: Option<usize>,
    /// If this is set, only the images with these pairs of target and format are listed.
    pub(super) labels: Option<BTreeSet<ImageLabel>>,
    /// Whether each image is hashed for `diff`, which fills [`ImageReport::contents`].
    pub(super) for_diff: bool,
}

impl Options {
    /// Sets when the kernels are read.
    pub fn kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// Sets whether the host's entries are read.
    pub fn entries(self, entries: bool) -> Self {
        Self { entries, ..self }
    }

    /// Says that only the `count` largest kernels are wanted, which is faster. An image that has none of them may then
    /// stay closed. Nothing is hashed, so the report is of no use for [`duplicates`](super::duplicates).
    pub fn largest(self, count: usize) -> Self {
        Self { largest: Some(count), ..self }
    }

    /// Keeps the images for this target, which may be an ID, a product, a family or a glob. Each call adds a target.
    pub fn target(mut self, name: impl Into<String>) -> Self {
        self.targets.push(name.into());
        self
    }
}

/// The device code that a file holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileReport {
    /// The input's path, as it was given.
    #[serde(serialize_with = "path_as_text")]
    pub path: PathBuf,
    /// The input's size in bytes. For a thin archive, a wheel or a folder, it is the size of all the files in it.
    pub size: u64,
    /// The packed size in bytes, if the input is a wheel, a conda package or a container image.
    pub packed_size: Option<u64>,
    /// The files with device code, if the input is a package or a folder.
    pub files: Option<Vec<InnerFile>>,
    /// The images, in the order of the file.
    pub images: Vec<ImageReport>,
    /// The number of images in the input, including the ones that the filter has left out.
    #[serde(skip)]
    pub image_count: usize,
    /// Whether the images were opened to read their kernels.
    pub kernels_read: bool,
    /// The host's entries. The list is empty unless they were asked for.
    pub entries: Vec<EntryReport>,
    /// The sections that point to device code which cannot be listed, because it is another compiler's or because
    /// ROCm's kpack has moved it out.
    pub foreign_sections: Vec<String>,
    /// The files inside the input that cannot be opened and may hold device code, such as compressed archives.
    pub unopened: Vec<String>,
    /// An error for each part that could not be read. The other fields describe the rest of the input.
    #[serde(serialize_with = "each_as_text")]
    pub errors: Vec<Error>,
    /// The objects, programs and containers that have device code.
    #[serde(skip)]
    pub(crate) files_with_images: Vec<FileWithImages>,
    /// The files with no device code in a package or folder, by name. Each has its size and, if the kernels were read,
    /// the bytes of its symbol names and debug data.
    #[serde(skip)]
    pub(crate) other_files: IndexMap<String, (u64, Overhead)>,
}

/// A file in a wheel or folder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InnerFile {
    /// The file's path inside the wheel or folder.
    pub name: String,
    /// The file's unpacked size in bytes.
    pub size: u64,
    /// The bytes that the file takes in its wheel.
    pub packed_size: Option<u64>,
}

/// An object, program or container that holds device images.
#[derive(Clone, Debug)]
pub(crate) struct FileWithImages {
    pub(crate) name: String,
    pub(crate) size: u64,
    /// The indices of the file's images in [`FileReport::images`].
    pub(crate) images: Range<usize>,
    /// The stored bytes of the images that the filter has left out.
    pub(crate) left_out: u64,
    /// The bytes of the host's own symbol names and debug data, if the kernels were read.
    pub(crate) overhead: Overhead,
    /// Whether the file is a program or a shared library. Any unlinked image in one is left over from a device link.
    pub(crate) is_linked: bool,
}

/// Device code for one target.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageReport {
    /// The image's position among all the input's images, counted from 1. A filter does not change it, and
    /// [`extract`](crate::package::extract) puts the same number in the image's name.
    pub number: usize,
    /// The target ID, such as `gfx90a:xnack+`. It is empty for code that fits any processor of its triple.
    pub arch: String,
    /// The image's format.
    pub format: ImageFormat,
    /// The image's uncompressed size in bytes.
    pub size: u64,
    /// The bytes that the image takes in the file. In a compressed bundle, this is its share of the bundle.
    pub stored_size: u64,
    /// The target triple.
    pub triple: String,
    /// The programming model, if the container names one.
    pub kind: Option<OffloadKind>,
    /// The kind of container that holds the image, or `None` for a bare image.
    pub container: Option<Container>,
    /// The codec that the image is compressed with, or `None` if it is not compressed.
    pub compression: Option<Codec>,
    /// Whether the image is finished. It is false for code that awaits a device link.
    pub linked: bool,
    /// The [file](InnerFile::name) that holds the image, if the input is a wheel or folder.
    pub file: Option<String>,
    /// The member of an archive or wheel, or the slice of a universal file, that holds the image.
    pub member: Option<String>,
    /// The section of the host file that holds the image.
    pub section: Option<String>,
    /// The image's offset from the start of its file or member.
    pub offset: u64,
    /// The key and value pairs of an offload binary, a bundle entry's `id`, or a fatbin entry's `ident`.
    pub properties: std::collections::BTreeMap<String, String>,
    /// The hash of the uncompressed bytes, if the image was opened.
    pub blake3: Option<String>,
    /// The image's kernels. They are `None` if the image was not opened, or if its format does not list them.
    pub kernels: Option<Vec<Kernel>>,
    /// The bytes of the image's symbol names and debug data, if it was opened.
    #[serde(skip)]
    pub(crate) overhead: Overhead,
    /// Whether the image lies among the host's other data, where `prune` cannot give its room back.
    #[serde(skip)]
    pub(crate) is_among_data: bool,
    /// The hashes that `diff` compares, if the image was opened for `diff`.
    #[serde(skip)]
    pub(super) contents: Option<payload::ImageHashes>,
}

impl ImageReport {
    /// Returns the target ID, or the triple where there is none.
    pub fn target(&self) -> &str {
        if self.arch.is_empty() { &self.triple } else { &self.arch }
    }

    fn new(origin: &Origin, file: Option<&str>, found: &FoundImage<'_>) -> Self {
        let stored = &found.stored;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            number: 0,
            arch: stored.target.arch().to_owned(),
            format: stored.format(),
            size: stored.size,
            stored_size: stored.stored_size,
            triple: stored.target.triple().to_owned(),
            kind: stored.kind,
            container: (found.place != ImagePlace::Bare).then_some(stored.container),
            compression: stored.compression(),
            linked: found.role == SectionRole::Finished,
            file: file.map(str::to_owned),
            member: origin.member().map(str::to_owned),
            section: (!found.section.is_empty()).then(|| found.section.to_string()),
            offset: stored.offset as u64,
            properties: stored.properties.iter().map(|(key, value)| (text(key), text(value))).collect(),
            blake3: None,
            contents: None,
            kernels: None,
            overhead: Overhead::default(),
            is_among_data: found.place == ImagePlace::Searched,
        }
    }

    /// Decompresses the image, and fills in the fields that need its content.
    fn open(&mut self, found: &FoundImage<'_>, options: &Options) -> Result<()> {
        let with_hashes = options.largest.is_none();
        let bytes = found.stored.read()?;
        self.blake3 = with_hashes.then(|| blake3::hash(&bytes).to_string());
        self.contents = options.for_diff.then(|| payload::ImageHashes::of(&bytes, found.stored.compiler_options));
        self.overhead = Overhead::of(&bytes);
        self.kernels = payload::described_kernels(&bytes, with_hashes).map_err(|error| found.unreadable(error))?;
        Ok(())
    }
}

/// The kind of thing that an entry stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EntryType {
    /// The entry is for a kernel or an OpenMP target region.
    Kernel,
    /// The entry is for a variable of any sort, or for one of HIP's textures and surfaces.
    Variable,
    /// The entry needs nothing in the device code. Examples are OpenMP's `requires`, and a variable that is only
    /// declared.
    Declaration,
}

/// A record by which the host registers a kernel or variable with the runtime.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EntryReport {
    /// The name in the source.
    pub name: String,
    /// The name in the device code.
    pub symbol: String,
    /// The kind of thing that the entry stands for.
    pub r#type: EntryType,
    /// The programming model, if it is a known one.
    pub kind: Option<OffloadKind>,
    /// The size of a variable, in bytes.
    pub size: u64,
    /// The entry's flags, as they are stored.
    pub flags: u32,
    /// The archive member or universal slice that holds the entry.
    pub member: Option<String>,
}

impl EntryReport {
    fn new(origin: &Origin, entry: &OffloadEntry<'_>) -> Self {
        let r#type = match (entry.is_kernel(), entry.needs_device_symbol()) {
            (true, _) => EntryType::Kernel,
            (_, true) => EntryType::Variable,
            _ => EntryType::Declaration,
        };
        Self {
            name: payload::names::readable(entry.name),
            symbol: String::from_utf8_lossy(entry.name).into_owned(),
            r#type,
            kind: entry.kind,
            size: entry.size,
            flags: entry.flags,
            member: origin.member().map(str::to_owned),
        }
    }
}

/// Lists the device code in a file, a wheel or a folder.
///
/// It fails if the input cannot be opened, or if a target's name is wrong. What cannot be read inside the input is in
/// the report's [`errors`](FileReport::errors), beside the sound parts.
pub fn list(path: impl AsRef<Path>, options: &Options) -> Result<FileReport> {
    check_opens(path.as_ref())?;
    list_any(path.as_ref(), options)
}

/// Lists an input as [`list`] does, but also gives a report on one that cannot be opened.
pub(crate) fn list_any(path: &Path, options: &Options) -> Result<FileReport> {
    let selectors = Selector::parse_all(&options.targets)?;
    let arena = Arena::default();
    let OpenedInput { leaves, size, files, other_files, packed_size, .. } = images::open(path, &arena);
    let unwanted = unwanted_targets(&leaves, &selectors);
    let inner = |file: CollectedFile| InnerFile {
        name: name_in(path, &file.origin),
        size: file.size,
        packed_size: file.packed_size,
    };
    let mut report = FileReport {
        path: path.to_owned(),
        size,
        packed_size,
        files: files.map(|files| files.into_iter().map(inner).collect()),
        images: Vec::new(),
        image_count: 0,
        kernels_read: false,
        entries: Vec::new(),
        foreign_sections: Vec::new(),
        unopened: Vec::new(),
        errors: Vec::new(),
        files_with_images: Vec::new(),
        other_files: other_files
            .into_iter()
            .map(inner)
            .map(|file| (file.name, (file.size, Overhead::default())))
            .collect(),
    };
    let images = leaves.iter().flatten().flat_map(|leaf| &leaf.images).map(|image| &image.stored);
    let plain_sizes = images.filter(|image| !unwanted.contains(&image.target)).map(|image| image.size);
    report.kernels_read = match options.kernels {
        Kernels::Never => false,
        Kernels::UpTo(limit) => plain_sizes.fold(0, u64::saturating_add) <= limit,
        Kernels::Always => true,
    };
    let closed =
        options.largest.map(|count| images_without_largest_kernels(&leaves, &unwanted, count)).unwrap_or_default();
    for (index, leaf) in leaves.into_iter().enumerate() {
        let is_closed = |image: &FoundImage<'_>| closed.contains(&(index, image.stored.offset));
        if let Err(error) = leaf.and_then(|leaf| report.add(leaf, options, &unwanted, is_closed, &arena)) {
            report.errors.push(error);
        }
    }
    // Every image of a damaged compressed bundle fails in the same way.
    report.errors.dedup_by(|later, earlier| later.diagnostic() == earlier.diagnostic());
    Ok(report)
}

/// Returns the targets in the leaves that the user's filter leaves out. Each distinct target is matched only once,
/// since matching a glob is slow and a library has thousands of images for each of its targets.
fn unwanted_targets(leaves: &[Result<LeafFile<'_>>], selectors: &[Selector]) -> HashSet<Target> {
    if selectors.is_empty() {
        return HashSet::default();
    }
    let images = leaves.iter().flatten().flat_map(|leaf| &leaf.images);
    let targets: HashSet<&Target> = images.map(|image| &image.stored.target).collect();
    targets.into_iter().filter(|target| !Selector::admit(selectors, target)).cloned().collect()
}

/// Returns the images that are known to hold none of the `count` largest kernels, each as its leaf's index and its
/// offset.
///
/// Only the finished images of fatbins are considered. Unlinked code may not count in a ranking, and the images of a
/// compressed bundle share one offset.
fn images_without_largest_kernels(
    leaves: &[Result<LeafFile<'_>>],
    unwanted: &HashSet<Target>,
    count: usize,
) -> HashSet<(usize, usize)> {
    let is_considered = |image: &&FoundImage<'_>| {
        image.role == SectionRole::Finished
            && image.stored.container == Container::Fatbin
            && !unwanted.contains(&image.stored.target)
    };
    let mut positions = Vec::new();
    let mut images = Vec::new();
    for (index, leaf) in leaves.iter().enumerate() {
        for image in leaf.iter().flat_map(|leaf| &leaf.images).filter(is_considered) {
            positions.push((index, image.stored.offset));
            images.push(&image.stored);
        }
    }
    let with_candidacy = positions.into_iter().zip(largest::candidates(&images, count));
    with_candidacy.filter(|(_, is_candidate)| !is_candidate).map(|(place, _)| place).collect()
}

/// Returns the path of a file or member, relative to the wheel, folder or archive at `root`.
fn name_in(root: &Path, origin: &Origin) -> String {
    let path = origin.path().strip_prefix(root).unwrap_or(origin.path()).to_string_lossy();
    match origin.member() {
        Some(member) if path.is_empty() => member.to_owned(),
        Some(member) => format!("{path}({member})"),
        None if path.is_empty() => root.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        None => path.into_owned(),
    }
}

impl FileReport {
    /// Returns each image with its index. The inputs of a device link that have stayed in a program are left out, since
    /// they repeat its kernels.
    pub(crate) fn loaded_images(&self) -> impl Iterator<Item = (usize, &ImageReport)> {
        self.files_with_images.iter().flat_map(|file| {
            let images = file.images.clone().map(|index| (index, &self.images[index]));
            images.filter(|(_, image)| image.linked || !file.is_linked)
        })
    }

    /// Adds a leaf's images and entries to the report. An image for which `is_closed` holds is listed, but not opened.
    fn add<'a>(
        &mut self,
        leaf: LeafFile<'a>,
        options: &Options,
        unwanted: &HashSet<Target>,
        is_closed: impl Fn(&FoundImage<'_>) -> bool + Sync,
        arena: &'a Arena,
    ) -> Result<()> {
        if leaf.is_unopened {
            self.unopened.push(name_in(&self.path, &leaf.origin));
        }
        let is_linked = leaf.is_linked();
        let LeafFile { origin, file, size, host, mut images, .. } = leaf;
        let has_images = !images.is_empty();
        let first = self.images.len();
        let is_left_out = |image: &FoundImage<'_>| {
            let has_other_label = options.labels.as_ref().is_some_and(|labels| !labels.contains(&image.stored.label()));
            has_other_label || unwanted.contains(&image.stored.target)
        };
        let numbered = images.iter().zip(self.image_count + 1..);
        let numbers: Vec<usize> = numbered.filter(|(image, _)| !is_left_out(image)).map(|(_, number)| number).collect();
        self.image_count += images.len();
        let left_out = images.extract_if(.., |image| is_left_out(image));
        let left_out = left_out.map(|image| image.stored.stored_size).fold(0, u64::saturating_add);
        let file = self.files.as_ref().map(|_| name_in(&self.path, &file));
        let describe = |found: &FoundImage<'_>| ImageReport::new(&origin, file.as_deref(), found);
        if self.kernels_read {
            let opened = map_images(images, |found| {
                let mut image = describe(found);
                let error = if is_closed(found) { None } else { image.open(found, options).err() };
                (error, image)
            });
            for (error, image) in opened {
                if let Some(error) = error {
                    self.errors.push(error.within(&origin));
                }
                self.images.push(image);
            }
        } else {
            self.images.extend(images.iter().map(describe));
        }
        for (image, number) in self.images[first..].iter_mut().zip(numbers) {
            image.number = number;
        }
        if has_images {
            self.files_with_images.push(FileWithImages {
                name: name_in(&self.path, &origin),
                size: size as u64,
                images: first..self.images.len(),
                left_out,
                overhead: match host {
                    Some(host) if self.kernels_read => Overhead::of(host),
                    _ => Overhead::default(),
                },
                is_linked,
            });
        }
        let Some(host) = host else { return Ok(()) };
        if self.kernels_read
            && let Some(file) = file
            && let Some((_, overhead)) = self.other_files.get_mut(&file)
        {
            let of_leaf = Overhead::of(host);
            overhead.names = overhead.names.saturating_add(of_leaf.names);
            overhead.debug = overhead.debug.saturating_add(of_leaf.debug);
        }
        if !has_images {
            self.foreign_sections.extend(read::unread_sections(host, arena).map_err(|error| error.within(&origin))?);
        }
        if options.entries {
            let entries = read::all_entries(host, arena).map_err(|error| error.within(&origin))?;
            self.entries.extend(entries.iter().map(|entry| EntryReport::new(&origin, entry)));
        }
        Ok(())
    }
}
