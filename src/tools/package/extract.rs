//! Extracts device images from any file that holds them: a container, an object, a library, a program or a package.
//!
//! [`extract`] is the work of `fatlink extract`. An *image* is the device code for one target, and a *container* is an
//! offload binary, a HIP bundle or a fatbin. A *leaf* is a file or archive member that holds no further files, and an
//! `Origin` is its name. A `Selector` is one parsed name from the user's list of targets.

use std::{
    collections::BTreeSet,
    fs, iter,
    path::{Path, PathBuf},
};

use rayon::prelude::*;

use super::nothing_matches;
use crate::{
    base::{
        Arena, Diagnostic, Error, ErrorKind, ImageFormat, OffloadKind, Origin, Result,
        sys::files::{self, StagedFile},
        target::Selector,
        text,
    },
    format::{
        container::StoredImage,
        host::edit::archive::{self, NewMember},
        images,
    },
};

/// The filters that choose which images [`extract`] takes. An image must pass every list that is not empty.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExtractOptions {
    /// The wanted targets, as target IDs, products, families, triples or globs.
    pub targets: Vec<String>,
    /// The wanted programming models.
    pub kinds: Vec<OffloadKind>,
    /// The wanted image formats.
    pub formats: Vec<ImageFormat>,
    /// The wanted sections of the host file, such as `.nv_fatbin`.
    pub sections: Vec<String>,
}

/// The place where [`extract`] puts the images.
///
/// In a folder or an archive, each image is named `STEM.NUMBER.TARGET.EXTENSION`. The stem is that of the file or
/// member that held the image. The number is the image's position among all images of the inputs, so a filter does not
/// change a name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Destination {
    /// Each image becomes a file in this folder, which is made if need be.
    Folder(PathBuf),
    /// The image becomes this file. Exactly one image must match.
    File(PathBuf),
    /// The images become the members of this static library, which gets a symbol index.
    Archive(PathBuf),
    /// The image goes to the process's standard output. Exactly one image must match.
    StandardOutput,
}

/// An image that [`extract`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Extracted {
    /// The new file, or the name of the new member.
    pub path: PathBuf,
    /// The file or member that held the image.
    pub origin: Origin,
    /// The image's target ID, or its triple if it has none.
    pub target: String,
    /// The image's format.
    pub format: ImageFormat,
}

/// The result of [`extract`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Extraction {
    /// The images that were written.
    pub images: Vec<Extracted>,
    /// A warning for each GPU that was named, and that no written image is for.
    pub warnings: Vec<Diagnostic>,
}

/// Writes the matching images, uncompressed. On failure nothing is written, and it is a failure if nothing matches.
pub fn extract(inputs: &[PathBuf], destination: &Destination, options: &ExtractOptions) -> Result<Extraction> {
    let arena = Arena::default();
    let selectors = Selector::parse_all(&options.targets)?;
    let (mut reports, images): (Vec<Extracted>, Vec<StoredImage<'_>>) =
        choose(inputs, &selectors, options, &arena)?.into_iter().unzip();
    let unmatched = selectors
        .iter()
        .filter_map(Selector::gpu)
        .filter(|gpu| !images.iter().any(|image| gpu.is_refined_by(&image.target)));
    let warnings = unmatched.map(|gpu| Diagnostic::new(format!("no image matches {gpu}"))).collect();
    match destination {
        Destination::Folder(folder) => {
            reports.iter_mut().for_each(|report| report.path = folder.join(&report.path));
            let is_new = !folder.exists();
            fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
            let written = write_files(&reports, images);
            if written.is_err() && is_new {
                // `remove_dir` removes only an empty folder. Its own failure is ignored, since the write's is the one
                // to report.
                let _ = fs::remove_dir(folder);
            }
            written?;
        }
        Destination::File(_) | Destination::StandardOutput if reports.len() > 1 => {
            let names = reports.iter().map(|report| report.path.display());
            return Err(Error::new(ErrorKind::Check, format!("{} images match, but one file is named", reports.len()))
                .note(text::some_of(names))
                .help("narrow the choice, or extract to a folder or an archive"));
        }
        Destination::File(path) => {
            reports.iter_mut().for_each(|report| report.path.clone_from(path));
            write_files(&reports, images)?;
        }
        Destination::StandardOutput => {
            let content = images[0].read().map_err(|error| error.within(&reports[0].origin))?;
            files::write_standard_output(|out| out.write_all(&content))?;
        }
        Destination::Archive(path) => {
            let member = |(report, image): (&Extracted, StoredImage<'_>)| {
                let content = image.read().map_err(|error| error.within(&report.origin))?.into_owned();
                Ok((report.path.to_string_lossy().into_owned(), content.into()))
            };
            let members: Vec<NewMember<'_>> = reports.par_iter().zip(images).map(member).collect::<Result<_>>()?;
            files::write_atomically(path, |out| archive::write(&members, None, out))?;
        }
    }
    Ok(Extraction { images: reports, warnings })
}

/// Returns the images that pass the filters, each with its report. If none does, the error lists what there is.
fn choose<'a>(
    inputs: &[PathBuf],
    selectors: &[Selector],
    options: &ExtractOptions,
    arena: &'a Arena,
) -> Result<Vec<(Extracted, StoredImage<'a>)>> {
    let mut chosen = Vec::new();
    let mut rejected = BTreeSet::new();
    let mut number = 0;
    for input in inputs {
        let leaves = images::open(input, arena).leaves.into_iter().collect::<Result<Vec<_>>>()?;
        for (origin, found) in leaves.into_iter().flat_map(|leaf| iter::repeat(leaf.origin).zip(leaf.images)) {
            let (image, format) = (&found.stored, found.stored.format());
            number += 1;
            if Selector::admit(selectors, &image.target)
                && (options.kinds.is_empty() || image.kind.is_some_and(|kind| options.kinds.contains(&kind)))
                && (options.formats.is_empty() || options.formats.contains(&format))
                && (options.sections.is_empty() || options.sections.iter().any(|name| *name == found.section))
            {
                let target = image.target.to_string();
                let path = file_name(&origin, number, &target, format);
                chosen.push((Extracted { path, origin, target, format }, found.stored));
            } else {
                let section = (!options.sections.is_empty() && !found.section.is_empty()).then_some(found.section);
                rejected.insert((found.stored.target, found.stored.kind, format, section));
            }
        }
    }
    if chosen.is_empty() {
        let present = rejected.into_iter().map(|(target, kind, format, section)| {
            let place = section.map(|name| format!(" in {name}")).unwrap_or_default();
            let kind_and_format = text::join(kind.map(OffloadKind::name).into_iter().chain([format.name()]), " ");
            format!("{target} ({kind_and_format}){place}")
        });
        let error = nothing_matches(present);
        return Err(if let [input] = inputs { error.within(&Origin::file(input)) } else { error });
    }
    Ok(chosen)
}

/// Writes all the images under temporary names, and then renames them. Each image is decompressed only while it is
/// written, so memory does not grow with their number.
fn write_files(reports: &[Extracted], images: Vec<StoredImage<'_>>) -> Result<()> {
    let stage = |(report, image): (&Extracted, StoredImage<'_>)| {
        let content = image.read().map_err(|error| error.within(&report.origin))?;
        StagedFile::write(&report.path, |out| out.write_all(&content))
    };
    let staged: Vec<StagedFile> = reports.par_iter().zip(images).map(stage).collect::<Result<_>>()?;
    staged.into_iter().try_for_each(StagedFile::commit)
}

/// Returns the name for an extracted image. The member's name and the target come from the input, so only their
/// harmless characters are kept.
fn file_name(origin: &Origin, number: usize, target: &str, format: ImageFormat) -> PathBuf {
    /// The most bytes that are kept of the stem, and of the target.
    const MAX_COMPONENT_LENGTH: usize = 100;
    let sanitise = |text: &str| {
        let safe = text.replace(|c: char| !c.is_alphanumeric() && !"._+-".contains(c), "_");
        safe[..safe.floor_char_boundary(MAX_COMPONENT_LENGTH)].trim_start_matches(['.', '-']).to_owned()
    };
    let source = origin.member().map_or(origin.path(), Path::new);
    let stem = sanitise(&source.file_stem().unwrap_or_default().to_string_lossy());
    let extension = match format {
        ImageFormat::Bitcode => "bc",
        ImageFormat::Spirv => "spv",
        ImageFormat::Elf => "o",
        ImageFormat::Unknown => "bin",
        other => other.name(),
    };
    format!("{}.{number}.{}.{extension}", if stem.is_empty() { "image" } else { &stem }, sanitise(target)).into()
}
