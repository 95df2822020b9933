//! Writes the output of a link that ends with the device code, and has neither registration nor a host link.
//!
//! `--emit-images` asks for one file for each image. Otherwise the output is the fat binary alone, which clang asks for
//! with the wrapper's `--emit-fatbin-only` when it compiles a source.
//!
//! A *unit* is one object with its device code.
//!
//! An *image* is the linked device code for one GPU, and a *fat binary* is a container of images. *Registration* would
//! hand them to a GPU runtime when a program starts. The *wrapper* is `clang-linker-wrapper`, which fatlink replaces.
//! `stages.rs` calls [`write()`] in place of the host link.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Options, device::LinkedImages, register, units::ProgramUnits};
use crate::{
    base::{
        Error, ImageFormat, OffloadKind, Origin, Result,
        sys::files::{self, StagedFile},
    },
    format::host::read,
};

/// Makes messages name the only unit after its source file, and gives that file's path. In a compile, clang hands the
/// device code over in a temporary file, whose name means nothing to the user.
pub(super) fn name_after_source(program: &mut ProgramUnits<'_>) -> Option<PathBuf> {
    let [unit] = &mut program.units[..] else { return None };
    let name = unit.code.iter().find_map(|code| read::source_name(code.image.bytes)).filter(|name| !name.is_empty())?;
    let source = PathBuf::from(files::os_string(&name));
    unit.origin = Origin::file(&source);
    Some(source)
}

/// Writes the images into the folder of `--emit-images`, or else the fat binary to `output`.
pub(super) fn write(
    options: &Options,
    output: &Path,
    program: &ProgramUnits<'_>,
    linked: &LinkedImages<'_>,
) -> Result<()> {
    match &options.emit_images {
        _ if options.dry_run => Ok(()),
        Some(folder) => one_file_each(linked, folder),
        None => {
            let kind = OffloadKind::LINKED.into_iter().rfind(|kind| program.uses(*kind));
            let binaries = match kind {
                Some(kind) => register::fat_binaries(options, program, linked, kind)?,
                None => Vec::new(),
            };
            files::write_atomically(output, |out| binaries.iter().try_for_each(|binary| binary.bytes.write_to(out)))
        }
    }
}

/// Writes each image as `LANGUAGE-TARGET.EXTENSION`, such as `cuda-sm_80.cubin`. No file gets its final name before all
/// have been written.
fn one_file_each(linked: &LinkedImages<'_>, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
    let mut staged = Vec::new();
    for (variant, image) in &linked.images {
        let extension = match ImageFormat::of(image) {
            ImageFormat::Bitcode => "bc",
            ImageFormat::Elf => "so",
            other => other.name(),
        };
        let name = format!("{}-{variant}.{extension}", variant.kind.name()).replace([':', '/', '\\'], "_");
        staged.push(StagedFile::write(&folder.join(name), |out| out.write_all(image))?);
    }
    staged.into_iter().try_for_each(StagedFile::commit)
}
