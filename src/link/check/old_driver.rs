//! Checks the archive members in a link that HIP's old offload driver runs (clang without `--offload-new-driver`).
//!
//! The old driver links the device code of every member of an archive, before anyone knows which members the host
//! linker will load. The checks that depend on the loaded members therefore run during the host link, on the images
//! that the driver has already made.
//!
//! A *unit* is an object with its device code. An *unextracted* unit is an archive member that the host does not load.
//!
//! An *image* is the linked device code for one GPU, and a *bundle* is HIP's container of images. A unit `is_bundled`
//! if the old driver compiled it. `finished/mod.rs` calls [`members`], and reports the errors that it returns.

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

/// Finds the definitions that override a weak one only on the device, and the variables that exist both in the
/// program's images and in those of a shared library.
///
/// `bundle` is the object with the driver's images. `units` are the loaded objects that still have device code, which
/// the driver leaves only in the members of archives. `selection` tells which objects the host linker loads, and `line`
/// is that linker's command line.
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
    let errors = device_only_overrides(members::units_of(&unextracted)?, selection);
    let mut findings = Findings { errors, warnings: Vec::new() };

    let libraries = selection.inputs.shared_files();
    let has_images = |bytes| host::read::device_sections(bytes, arena).is_ok_and(|sections| !sections.is_empty());
    if units.is_empty() || !libraries.iter().any(|(_, bytes)| has_images(bytes)) {
        return Ok(findings);
    }
    // The host linker gets copies of the user's objects without device code, so the originals are read here.
    let objects = users_files.iter().flat_map(|path| read::file(path, UnitSource::Host, arena).unwrap_or_default());
    let objects: Vec<Unit<'a>> = objects.filter(|unit| unit.origin.member().is_none()).collect();
    let loaded: Vec<&Unit<'a>> = objects.iter().chain(units).filter(|unit| unit.is_bundled).collect();
    for image in images::in_object(bundle, arena)? {
        let variant = &Variant::new(OffloadKind::Hip, image.stored.target.clone());
        let members = &members::needed_by(variant, &loaded, &unextracted)?;
        let image = image.stored.bytes(arena)?;
        let host_objects = Some(&selection.loaded[..]);
        let link = FinishedDeviceLink { variant, members, image, is_in_process: false, host_objects, cache: None };
        let is_loaded = |member: &DeviceMember<'_, 'a>| member.pulled.is_none();
        let copies = variables::in_libraries(&[link], &libraries, &is_loaded, line, arena);
        if !copies.is_empty() {
            findings.errors.extend(variables::in_any_library(&copies).errors);
            break;
        }
    }
    Ok(findings)
}

/// Reads the archive members that the host does not load, but whose device code the driver has linked.
fn unextracted_units<'a>(
    selection: &HostSelection<'a>,
    users_files: &[PathBuf],
    arena: &'a Arena,
) -> Result<Vec<Unit<'a>>> {
    let mut units = Vec::new();
    for (index, library) in selection.unextracted.iter().enumerate() {
        let mut files = library.members().unwrap_or_default();
        files.retain(|(origin, _)| users_files.iter().any(|path| path == origin.path()));
        let library_units = read::all(&files, UnitSource::Unextracted(index), arena)?;
        units.extend(library_units.into_iter().filter(|unit| unit.is_bundled));
    }
    Ok(units)
}

/// Returns an error for each unextracted unit with a strong definition that replaces a weak one on the device, while
/// the host keeps the weak one.
fn device_only_overrides<'a>(unextracted: &[Unit<'a>], selection: &HostSelection<'a>) -> Vec<Diagnostic> {
    let host_definitions = LazyCell::new(|| {
        let mut prevailing = Prevailing::default();
        for object in &selection.loaded {
            for symbol in host::read::symbols(object.bytes).unwrap_or_default() {
                prevailing.add(&symbol, object);
            }
        }
        prevailing
    });
    let is_strong_definition = |symbol: &&Symbol<'a>| symbol.is_defined() && !symbol.weak;
    let override_in = |unit: &Unit<'a>| {
        let strong_on_device: LazyCell<HashSet<&[u8]>, _> = LazyCell::new(|| {
            unit.symbols_on_any_target(OffloadKind::Hip)
                .iter()
                .filter(is_strong_definition)
                .map(|symbol| symbol.name)
                .collect()
        });
        let (name, weak_owner) = unit.host_symbols.iter().filter(is_strong_definition).find_map(|symbol| {
            let (owner, strength) = host_definitions.get(symbol.name)?;
            (strength == Strength::Weak && strong_on_device.contains(symbol.name)).then_some((symbol.name, owner))
        })?;
        let message = format!(
            "the GPUs would take this member's `{}`, but the host does not load the member and keeps the weak one",
            text::demangle(name)
        );
        let mut finding = Diagnostic::new(message).within(&unit.origin);
        // Only an archive member is named. The driver gives the host linker a temporary copy of each plain object that
        // has device code, and the name of that copy would mean nothing to the user.
        if weak_owner.member.is_some() {
            finding = finding.note(format!("the weak definition is in {}", weak_owner.origin));
        }
        let finding = finding
            .note("HIP's old driver links the device code of every member of an archive")
            .help(
                "name its object on the line, or put its archive after -Wl,--whole-archive, so that both sides take it",
            )
            .help("if neither is meant to, take the member out of the archive");
        Some(finding)
    };
    unextracted.iter().filter_map(override_in).collect()
}
