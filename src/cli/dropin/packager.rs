//! The command line of fatlink's stand-in for `llvm-offload-binary`, which up to LLVM 21 was called
//! `clang-offload-packager`.
//!
//! clang runs it in the real tool's place. With `-o` it packs device images into an offload binary, which is LLVM's
//! container, and with an input file it extracts them. An image's *kind* is its programming model, such as OpenMP.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use super::{
    files,
    options::{OptionDefinition, ToolSyntax},
};
use crate::{
    base::{Arena, Error, OffloadKind, Result, sys::files::os_string},
    cli::output,
    tools::dropin::packager::{self, ImageRequest},
};

pub(super) const NAME: &str = "llvm-offload-binary";
pub(super) const OLD_NAME: &str = "clang-offload-packager";

/// The tool's options. Each row has the name, the value's name (empty for a flag) and the help text.
const OPTIONS: &[OptionDefinition] = &[
    ("o", "FILE", "Pack the images into this file"),
    ("image", "KEY=VALUE,...", "An image to pack or to extract: file, triple, arch, kind and free keys"),
    ("archive", "", "Write the extracted images to the static library that `file` names"),
    ("allow-missing-packages", "", "Write an empty file for an --image that matches nothing"),
];

pub(super) fn run(name: &'static str, args: &[OsString]) -> Result<()> {
    let tool = ToolSyntax { name, usage: "[OPTIONS] [FILE TO EXTRACT FROM]", options: OPTIONS };
    let Some(options) = tool.parse(args)? else { return Ok(()) };
    let images: Vec<ImageRequest> = options.all("image").map(parse_image_option).collect();
    // The real tool is left to handle an unknown kind, and also SYCL, for which Intel's tool has its own number.
    let needs_real_tool =
        |image: &ImageRequest| image.kind.is_some_and(|kind| kind.is_none_or(|kind| kind == OffloadKind::Sycl));
    if images.iter().any(needs_real_tool)
        && let Some(error) = super::hand_over(name, args)
    {
        return Err(error);
    }
    let arena = Arena::default();
    match (options.last("o"), options.positional.as_slice()) {
        (None, []) => tool.print_help(),
        (Some(output), []) => {
            let read = |path: &Path| files::read(path, &arena).map(|(_, bytes)| bytes);
            files::write(&[(output, packager::pack(&images, name == OLD_NAME, read)?)])
        }
        (None, [input]) => {
            let to_archive = options.is_set("archive")?;
            let input = files::read(input.as_ref(), &arena)?;
            let allows_missing = options.is_set("allow-missing-packages")?;
            files::write(&packager::extract(&input, images, to_archive, allows_missing, &arena, output::warning)?)
        }
        (Some(_), _) => Err(Error::usage("packing to -o and extracting from a file exclude each other")),
        (None, _) => Err(Error::usage("only one file can be extracted from")),
    }
}

/// Parses the value of one `--image`, which is a list of `KEY=VALUE` with commas.
fn parse_image_option(text: &OsStr) -> ImageRequest {
    let mut request = ImageRequest::default();
    let items: Vec<&[u8]> = text.as_encoded_bytes().split_str(",").collect();
    let mut rest = items.as_slice();
    while let [item, after @ ..] = rest {
        let (key, value) = item.split_once_str("=").unwrap_or((item, b""));
        rest = after;
        if key == b"file" {
            request.files.push(file_name(value, &mut rest));
        } else if key == b"kind" {
            request.kind = Some(value.to_str().ok().and_then(OffloadKind::from_name));
        } else if let Some((_, earlier)) = request.pairs.iter_mut().find(|(known, _)| known == key) {
            earlier.push(b',');
            earlier.extend(value);
        } else {
            request.pairs.push((key.to_vec(), value.to_vec()));
        }
    }
    request
}

/// Returns the file name that begins with `start`, and takes the items that belong to it off the front of `rest`.
///
/// Clang names its temporary files after the source, commas included, and does not quote them. The name therefore takes
/// as many items as make it the name of an existing file. Failing that, it takes the items up to the next `KEY=VALUE`.
fn file_name(start: &[u8], rest: &mut &[&[u8]]) -> PathBuf {
    let joined = |count: usize| PathBuf::from(os_string(&bstr::join(",", [start].iter().chain(&rest[..count]))));
    let existing = (0..=rest.len()).rev().find(|&count| joined(count).is_file());
    let count = existing.unwrap_or_else(|| rest.iter().take_while(|item| !item.contains(&b'=')).count());
    let name = joined(count);
    *rest = &rest[count..];
    name
}
