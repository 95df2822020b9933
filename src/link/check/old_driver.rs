//! The members of archives on the line of HIP's old driver.
//!
//! That driver links the device code of every member, before anything is known of the host. So what depends on the members
//! that the host loads is checked in the host link, with the images that the driver has made.

use std::{cell::LazyCell, path::PathBuf};

use foldhash::HashSet;

use super::{
    Findings,
    variables::{self, FinishedDeviceLink},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, OffloadKind, Prevailing, Result, Strength, Symbol, text},
    format::{host, images},
    link::{
        driver::Clang,
        members::{self, DeviceMember, LazyLibrary},
        units::{
            read,
            unit::{Unit, UnitSource},
        },
    },
    linkers::{inputs::HostSelection, line::LinkLine},
};

/// `bundle` is the object with the driver's images. `units` are the loaded objects that still have device code, which
/// the driver leaves only in the members of archives.
pub(in crate::link) fn members<'a>(
    clang: &Clang,
    bundle: &'a [u8],
    units: &[Unit<'a>],
    selection: &HostSelection<'a>,
    line: &LinkLine,
    arena: &'a Arena,
) -> Result<Findings> {
    let users_files = clang.input_files(arena);
    let unextracted: LazyLibrary<'_, 'a> =
        LazyCell::new(Box::new(|| unextracted_units(selection, &users_files, arena)));
    let mut findings =
        Findings { errors: one_sided_overrides(members::units_of(&unextracted)?, selection), warnings: Vec::new() };

    let libraries = selection.inputs.shared_files();
    let has_images = |bytes| host::read::device_sections(bytes, arena).is_ok_and(|sections| !sections.is_empty());
    if units.is_empty() || !libraries.iter().any(|(_, bytes)| has_images(bytes)) {
        return Ok(findings);
    }
    let objects = users_files.iter().flat_map(|path| read::file(path, UnitSource::Host, arena).unwrap_or_default());
    let objects: Vec<Unit<'a>> = objects.filter(|unit| unit.origin.member().is_none()).collect();
    let loaded: Vec<&Unit<'a>> = objects.iter().chain(units).filter(|unit| unit.is_bundled).collect();
    for image in images::in_object(bundle, arena)? {
        let variant = &Variant::new(OffloadKind::Hip, image.stored.target.clone());
        let members = &members::needed_by(variant, &loaded, &unextracted)?;
        let link = FinishedDeviceLink { variant, members, image: image.stored.bytes(arena)?, is_in_process: false };
        let is_loaded = |member: &DeviceMember<'_, 'a>| member.pulled.is_none();
        let copies = variables::in_libraries(&[link], &libraries, &is_loaded, line, arena);
        if !copies.is_empty() {
            findings.errors.extend(variables::in_any_library(&copies).errors);
            break;
        }
    }
    Ok(findings)
}

/// The members that the host does not load, and whose device code the driver has linked.
fn unextracted_units<'a>(
    selection: &HostSelection<'a>,
    users_files: &[PathBuf],
    arena: &'a Arena,
) -> Result<Vec<Unit<'a>>> {
    let mut units = Vec::new();
    for (index, library) in selection.unextracted.iter().enumerate() {
        let mut files = library.members().unwrap_or_default();
        files.retain(|(origin, _)| users_files.iter().any(|path| path == origin.path()));
        units.extend(
            read::all(&files, UnitSource::Unextracted(index), arena)?.into_iter().filter(|unit| unit.is_bundled),
        );
    }
    Ok(units)
}

/// The definitions in `unextracted` that replace a weak one on the device, while the host keeps the weak one.
fn one_sided_overrides<'a>(unextracted: &[Unit<'a>], selection: &HostSelection<'a>) -> Vec<Diagnostic> {
    let on_host = LazyCell::new(|| {
        let mut prevailing = Prevailing::default();
        for object in &selection.loaded {
            for symbol in host::read::symbols(object.bytes).unwrap_or_default() {
                prevailing.add(&symbol, object);
            }
        }
        prevailing
    });
    let is_strong = |symbol: &&Symbol<'a>| symbol.is_defined() && !symbol.weak;
    let fault = |unit: &Unit<'a>| {
        let on_device: LazyCell<HashSet<&[u8]>, _> = LazyCell::new(|| {
            unit.symbols_on_any_target(OffloadKind::Hip).iter().filter(is_strong).map(|symbol| symbol.name).collect()
        });
        let (name, owner) = unit.host_symbols.iter().filter(is_strong).find_map(|symbol| {
            let (owner, strength) = on_host.get(symbol.name)?;
            (strength == Strength::Weak && on_device.contains(symbol.name)).then_some((symbol.name, owner))
        })?;
        let message = format!(
            "the GPUs would take this member's `{}`, but the host does not load the member and keeps the weak one",
            text::demangle(name)
        );
        let mut finding = Diagnostic::new(message).within(&unit.origin);
        // The driver gives the host linker a temporary copy of each object that has device code.
        if owner.member.is_some() {
            finding = finding.note(format!("the weak definition is in {}", owner.origin));
        }
        let finding = finding
            .note("HIP's old driver links the device code of every member of an archive")
            .help(
                "name its object on the line, or put its archive after -Wl,--whole-archive, so that both sides take it",
            )
            .help("if neither is meant to, take the member out of the archive");
        Some(finding)
    };
    unextracted.iter().filter_map(fault).collect()
}
