//! Reads objects and library members into units.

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
    link::nvcc,
    linkers::inputs,
};

/// The units of those files that have device code or entries, in order.
pub(crate) fn all<'a>(files: &[File<'a>], source: UnitSource, arena: &'a Arena) -> Result<Vec<Unit<'a>>> {
    let read = |(index, (origin, bytes)): (usize, &File<'a>)| {
        one(UnitId { source, index }, origin, bytes, &mut Vec::new(), arena).map_err(|error| error.within(origin))
    };
    // Collected before the errors are looked at, so that the first on the line is the one reported.
    let units: Vec<Result<Option<Unit<'a>>>> =
        files.par_iter().enumerate().filter(|(_, (_, bytes))| !inputs::is_ordinary(bytes)).map(read).collect();
    units.into_iter().filter_map(Result::transpose).collect()
}

/// The units of an archive, or else the file's own.
pub(crate) fn file<'a>(path: &Path, source: UnitSource, arena: &'a Arena) -> Result<Vec<Unit<'a>>> {
    all(&files_in(path, arena)?, source, arena)
}

pub(crate) fn has_device_code(path: &Path, arena: &Arena) -> bool {
    file(path, UnitSource::Host, arena).is_ok_and(|units| units.iter().any(|unit| !unit.code.is_empty()))
}

/// `sections` gets the object's device sections, so that the caller need not find them again.
pub(in crate::link) fn one<'a>(
    id: UnitId,
    origin: &Origin,
    bytes: &'a [u8],
    sections: &mut Vec<DeviceSection<'a>>,
    arena: &'a Arena,
) -> Result<Option<Unit<'a>>> {
    let mut unit = Unit::empty(id, origin.clone(), bytes);
    let host = match container::recognise(bytes) {
        // Only the old HIP driver's bundles have a host side.
        Some(Container::Bundle) => bundle::host_entry(bytes, arena)?.filter(|host| !host.is_empty()),
        Some(_) => None,
        None if matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode) => Some(bytes),
        None if is_bare_input(bytes) => None,
        None => return Ok(None),
    };
    if let Some(code) = bare_device_code(bytes)? {
        unit.code.push(code);
    } else if let Some(host) = host {
        let unlinked = |image: &FoundImage<'a>| !matches!(image.role, SectionRole::Finished | SectionRole::Foreign);
        let found = if container::recognise(bytes).is_some() {
            images::in_object(bytes, arena)?
        } else {
            *sections = read::device_sections(bytes, arena)?;
            images::in_sections(sections, arena)?
        };
        for image in found.into_iter().filter(unlinked) {
            unit.is_bundled |= image.role == SectionRole::OldDriver;
            unit.code.push(device_code(&image.stored, arena)?);
        }
        unit.entries = read::entries(host, arena)?;
        if unit.is_empty() {
            return Ok(None);
        }
        unit.host_symbols = read::symbols(host)?;
        unit.constructor =
            nvcc::constructor(&unit.host_symbols).or_else(|| Constructor::of_old_hip_driver(&unit.host_symbols));
    } else {
        unit.code =
            container::parse(bytes, arena)?.iter().map(|stored| device_code(stored, arena)).collect::<Result<_>>()?;
    }
    let mut bitcode =
        unit.code.iter().map(|code| code.image.bytes).filter(|bytes| ImageFormat::of(bytes) == ImageFormat::Bitcode);
    unit.llvm_major = bitcode.next().or(host).and_then(read::producer).map(|producer| producer.llvm_major);
    Ok(Some(unit))
}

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

/// The file itself, if it is an object, bitcode, PTX or LTO-IR for a GPU.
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

pub(in crate::link) fn files_in<'a>(path: &Path, arena: &'a Arena) -> Result<Vec<File<'a>>> {
    archive::files_in(&Origin::file(path), arena.map(path)?, arena)
}
