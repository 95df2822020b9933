//! Links that end with the device code: no registration, and no host link.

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

/// Calls the device code of a compile after its source, since clang hands it over in a temporary file. Gives that source.
pub(super) fn name_after_source(program: &mut ProgramUnits<'_>) -> Option<PathBuf> {
    let [unit] = &mut program.units[..] else { return None };
    let name = unit.code.iter().find_map(|code| read::source_name(code.image.bytes)).filter(|name| !name.is_empty())?;
    let source = PathBuf::from(files::os_string(&name));
    unit.origin = Origin::file(&source);
    Some(source)
}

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
            let binaries =
                kind.map_or(Ok(Vec::new()), |kind| register::fat_binaries(options, program, linked, kind))?;
            files::write_atomically(output, |out| binaries.iter().try_for_each(|binary| binary.bytes.write_to(out)))
        }
    }
}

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
