//! Packs and extracts offload binaries as LLVM's `llvm-offload-binary` does. Up to LLVM 21 that tool was called
//! `clang-offload-packager`.
//!
//! An offload binary holds device images, each with an offload kind and with keys and values such as `triple` and
//! `arch`.
//!
//! An *entry* is one image with that description. The caller is fatlink's replacement for the tool, which parses the
//! command line and writes the bytes that are returned here.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::consuming_llvm_major;
use crate::{
    base::{Arena, Diagnostic, Error, ImageFormat, OffloadKind, Origin, Pieces, Result},
    format::{
        container::{
            self, Container,
            offload_binary::{self, EXTENSIONS, OffloadBinaryVersion, OffloadImage},
        },
        host::{
            archive::{File, files_in},
            read::{self, FileKind},
        },
    },
};

/// One `--image` option, which describes the images to pack or to extract.
#[derive(Default)]
pub(crate) struct ImageRequest {
    pub(crate) files: Vec<PathBuf>,
    /// The value of the key `kind`. It is `None` if the key is not given, and `Some(None)` if it names no known kind.
    pub(crate) kind: Option<Option<OffloadKind>>,
    /// The other keys and their values. The values of a key that is given several times are joined with commas.
    pub(crate) pairs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl ImageRequest {
    fn matches(&self, entry: &OffloadImage<'_>) -> bool {
        self.kind.is_none_or(|kind| kind == OffloadKind::from_number(entry.offload_kind))
            && self.pairs.iter().all(|(key, value)| entry.value(key).unwrap_or_default() == value)
    }
}

/// Packs the files of all requests. `has_old_tool_name` says that the tool was called by the name that it had up to
/// LLVM 21, so that the output may be for an old release.
pub(crate) fn pack<'a>(
    requests: &'a [ImageRequest],
    has_old_tool_name: bool,
    read: impl Fn(&Path) -> Result<&'a [u8]>,
) -> Result<Pieces<'a>> {
    let mut inputs = Vec::new();
    for request in requests {
        if request.files.is_empty() {
            return Err(Error::usage("'file' is required in every --image"));
        }
        for path in &request.files {
            inputs.push((request, path, read(path)?));
        }
    }
    let llvm_major =
        if has_old_tool_name { consuming_llvm_major(inputs.iter().map(|&(.., image)| image)) } else { None };
    let entries = inputs.into_iter().map(|(request, path, image)| {
        // The extension decides the image's kind. Clang names bitcode `.o` too, so bitcode is recognised by its
        // content.
        let extension =
            if ImageFormat::of(image) == ImageFormat::Bitcode { Some("bc".as_ref()) } else { path.extension() };
        let image_kind = (0..).zip(EXTENSIONS).find(|&(_, known)| extension == Some(known.as_ref()));
        let mut entry = OffloadImage {
            image_kind: image_kind.map_or(0, |(number, _)| number),
            offload_kind: offload_binary::kind_number(request.kind.flatten(), llvm_major),
            flags: 0,
            pairs: request.pairs.iter().map(|(key, value)| (&key[..], &value[..])).collect(),
            image,
        };
        entry.sort_pairs();
        entry
    });
    Ok(offload_binary::write(&entries.collect::<Vec<_>>(), OffloadBinaryVersion::One))
}

/// Returns the path and content of each file to write for the requests. With no request, every image is extracted.
pub(crate) fn extract<'a>(
    (origin, bytes): &File<'a>,
    mut requests: Vec<ImageRequest>,
    to_archive: bool,
    allows_missing: bool,
    arena: &'a Arena,
    warn: fn(&Diagnostic),
) -> Result<Vec<(PathBuf, Pieces<'a>)>> {
    let entries = entries_in_file(origin, bytes, arena)?;
    if requests.is_empty() {
        requests.push(ImageRequest::default());
    }
    let mut outputs: Vec<(PathBuf, Pieces<'_>)> = Vec::new();
    for request in &requests {
        let matching: Vec<&(String, OffloadImage<'_>)> =
            entries.iter().filter(|(_, entry)| request.matches(entry)).collect();
        if matching.is_empty() && allows_missing {
            if let Some(file) = request.files.last() {
                let empty = if to_archive { super::archive_bytes(&[], file)? } else { Vec::new() };
                outputs.push((file.clone(), empty.into()));
            }
            continue;
        }
        let Some((_, last)) = matching.last() else {
            let warning = Diagnostic::new("no image matches, so none is written").within(origin);
            warn(&warning.help("`fatlink inspect` lists the images"));
            continue;
        };
        match request.files.last() {
            Some(file) if to_archive => {
                let members: Vec<_> = matching.iter().map(|(name, entry)| (name.clone(), entry.image.into())).collect();
                outputs.push((file.clone(), super::archive_bytes(&members, file)?.into()));
            }
            None if to_archive => return Err(Error::usage("with --archive, 'file' is required in every --image")),
            Some(file) => {
                if matching.len() > 1 {
                    let message = format!("several images match; {} gets the last", file.display());
                    warn(&Diagnostic::new(message).within(origin));
                }
                outputs.push((file.clone(), last.image.into()));
            }
            None => {
                for (index, (_, entry)) in matching.iter().enumerate() {
                    outputs.push((name_for(origin.path(), entry, index), entry.image.into()));
                }
            }
        }
    }
    Ok(outputs)
}

/// Returns the name `STEM-TRIPLE-ARCH.INDEX.EXTENSION` for an extracted image. Separators in the input's strings are
/// replaced, so the file is always in the current folder.
fn name_for(input: &Path, entry: &OffloadImage<'_>, index: usize) -> PathBuf {
    let text = |key| {
        let is_unsafe = |c: char| c.is_control() || std::path::is_separator(c) || (cfg!(windows) && c == ':');
        entry.value(key).unwrap_or_default().to_str_lossy().replace(is_unsafe, "_")
    };
    let extension = EXTENSIONS.get(usize::from(entry.image_kind)).unwrap_or(&"");
    let mut name = input.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{}-{}.{index}.{extension}", text(b"triple"), text(b"arch")));
    name.into()
}

/// Returns each image in a file or archive, with the name of the file or member that holds it.
fn entries_in_file<'a>(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<(String, OffloadImage<'a>)>> {
    let mut named_entries = Vec::new();
    for (origin, bytes) in files_in(origin, bytes, arena)? {
        let name = origin.member().map_or_else(|| origin.path().to_string_lossy().into_owned(), str::to_owned);
        let entries = entries_in_object(bytes, arena).map_err(|error| error.within(&origin))?;
        named_entries.extend(entries.into_iter().map(|entry| (name.clone(), entry)));
    }
    Ok(named_entries)
}

fn entries_in_object<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<OffloadImage<'a>>> {
    let regions = match read::identify(bytes) {
        FileKind::Archive | FileKind::Universal | FileKind::Other => vec![(0, bytes)],
        _ => read::device_sections(bytes, arena)?.iter().map(|section| (section.offset, section.bytes)).collect(),
    };
    let mut entries = Vec::new();
    for (offset, bytes) in regions {
        if container::recognise(bytes) == Some(Container::OffloadBinary) {
            let binaries = offload_binary::read_all(bytes).map_err(|error| error.at(offset))?;
            entries.extend(binaries.into_iter().flat_map(|binary| binary.entries).map(|(entry, _)| entry));
        }
    }
    Ok(entries)
}
