//! Reads objects and archive members into units. A unit is the device code of one object, together with the *entries*
//! that tell the runtime of its kernels and variables.
//!
//! Three shapes of file can be a unit: a host object with device code in its sections, a container of images with no
//! host side, and a bare image such as a cubin or GPU bitcode.
//!
//! An *image* is device code for one target. A *container* holds several: LLVM's offload binary, HIP's bundle or CUDA's
//! fatbin. *HIP's old driver* is clang without `--offload-new-driver`. `source` tells where the link found the files,
//! and becomes part of each unit's ID.

use std::path::Path;

use rayon::prelude::*;

use super::unit::{Constructor, DeviceCode, Unit, UnitId, UnitSource};
use crate::{
    base::{Arena, Image, ImageFormat, OffloadKind, Origin, Result, Vendor},
    format::{
        container::{self, Container, bundle},
        host::{
            archive::{self, File},
            nvcc::is_bare_input,
            read::{self, DeviceSection, FileKind, SectionRole},
        },
        images::{self, FoundImage},
        payload,
    },
    linkers::inputs,
};

/// Reads `files` in parallel, and returns a unit for each one that has device code or entries, in order.
pub(crate) fn all<'a>(files: &[File<'a>], source: UnitSource, arena: &'a Arena) -> Result<Vec<Unit<'a>>> {
    let read = |(index, (origin, bytes)): (usize, &File<'a>)| {
        one(UnitId { source, index }, origin, bytes, &mut Vec::new(), arena).map_err(|error| error.within(origin))
    };
    // All results are collected before any error is looked at, so that the error of the first file is reported.
    let units: Vec<Result<Option<Unit<'a>>>> =
        files.par_iter().enumerate().filter(|(_, (_, bytes))| !inputs::is_ordinary(bytes)).map(read).collect();
    units.into_iter().filter_map(Result::transpose).collect()
}

/// The units of the members of an archive, or the unit of any other file.
pub(crate) fn file<'a>(path: &Path, source: UnitSource, arena: &'a Arena) -> Result<Vec<Unit<'a>>> {
    all(&files_in(path, arena)?, source, arena)
}

/// Whether the file, or any of its members, has device code that awaits a link. A file that cannot be read has none.
pub(crate) fn has_device_code(path: &Path, arena: &Arena) -> bool {
    file(path, UnitSource::Host, arena).is_ok_and(|units| units.iter().any(|unit| !unit.code.is_empty()))
}

/// Reads one file, and returns `None` if it has neither device code nor entries. The device sections of a host object
/// are stored in `sections`, so that the caller need not find them again.
pub(in crate::link) fn one<'a>(
    id: UnitId,
    origin: &Origin,
    bytes: &'a [u8],
    sections: &mut Vec<DeviceSection<'a>>,
    arena: &'a Arena,
) -> Result<Option<Unit<'a>>> {
    let mut unit = Unit::empty(id, origin.clone(), bytes);
    // `host` is the file's host object, if it has one.
    let host = match container::recognise(bytes) {
        // Of all containers, only a bundle from HIP's old driver can have a host side.
        Some(Container::Bundle) => bundle::host_entry(bytes, arena)?.filter(|host| !host.is_empty()),
        Some(_) => None,
        None if matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode) => Some(bytes),
        None if is_bare_input(bytes) => None,
        None => return Ok(None),
    };
    if let Some(code) = bare_device_code(bytes)? {
        unit.code.push(code);
    } else if let Some(host) = host {
        let awaits_link = |image: &FoundImage<'a>| !matches!(image.role, SectionRole::Finished | SectionRole::Foreign);
        let embedded = if container::recognise(bytes).is_some() {
            images::in_object(bytes, arena)?
        } else {
            *sections = read::device_sections(bytes, arena)?;
            images::in_sections(sections, arena)?
        };
        for image in embedded.into_iter().filter(awaits_link) {
            unit.is_bundled |= image.role == SectionRole::OldDriver;
            unit.code.push(device_code(&image.stored, arena)?);
        }
        unit.entries = read::entries(host, arena)?;
        if unit.is_empty() {
            return Ok(None);
        }
        unit.host_symbols = read::symbols(host)?;
        unit.constructor = Constructor::of(&unit.host_symbols);
    } else {
        unit.code =
            container::parse(bytes, arena)?.iter().map(|stored| device_code(stored, arena)).collect::<Result<_>>()?;
    }
    // Device bitcode names the compiler that made it. If there is none, the host object may name it.
    let first_bitcode =
        unit.code.iter().map(|code| code.image.bytes).find(|bytes| ImageFormat::of(bytes) == ImageFormat::Bitcode);
    unit.llvm_major = first_bitcode.or(host).and_then(read::producer).map(|producer| producer.llvm_major);
    Ok(Some(unit))
}

/// Takes an image out of its container. The images of a fatbin, which names no language, are CUDA.
fn device_code<'a>(stored: &container::StoredImage<'a>, arena: &'a Arena) -> Result<DeviceCode<'a>> {
    Ok(DeviceCode {
        kind: stored.kind.or((stored.container == Container::Fatbin).then_some(OffloadKind::Cuda)),
        image: Image { target: stored.target.clone(), bytes: stored.bytes(arena)? },
        features: stored.property("feature").filter(|list| !list.is_empty()).map(str::to_owned),
        is_lto_ir: stored.format() == ImageFormat::LtoIr,
    })
}

/// Whether the file is device code with no host side.
pub(crate) fn is_device_only(bytes: &[u8]) -> bool {
    container::recognise(bytes) == Some(Container::OffloadBinary)
        || is_bare_input(bytes)
        || bare_device_code(bytes).is_ok_and(|code| code.is_some())
}

/// The file as an image, if it is an object, bitcode, PTX or LTO-IR for a GPU.
fn bare_device_code(bytes: &[u8]) -> Result<Option<DeviceCode<'_>>> {
    let format = ImageFormat::of(bytes);
    let is_image =
        matches!(format, ImageFormat::Bitcode | ImageFormat::Cubin | ImageFormat::Hsaco) || is_bare_input(bytes);
    if !is_image || container::recognise(bytes).is_some() {
        return Ok(None);
    }
    let target = payload::target(bytes)?.filter(|target| target.vendor() != Vendor::Cpu);
    let is_lto_ir = format == ImageFormat::LtoIr;
    Ok(target.map(|target| DeviceCode { kind: None, image: Image { target, bytes }, features: None, is_lto_ir }))
}

/// The members of the archive at `path`, or the file itself if it is no archive.
pub(in crate::link) fn files_in<'a>(path: &Path, arena: &'a Arena) -> Result<Vec<File<'a>>> {
    archive::files_in(&Origin::file(path), arena.map(path)?, arena)
}
