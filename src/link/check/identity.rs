//! Checks the names that are meant to be unique to one compilation.
//!
//! For CUDA and HIP, clang gives a file-static kernel or variable a suffix, which is the hash of the compilation unit's
//! ID (CUID). For HIP it also defines `__hip_cuid_HASH`. nvcc gives each object a module ID instead. Two things can go
//! wrong: two objects may have the same ID, or the host and device compilations of one source may have different IDs.
//!
//! A *unit* is an object with its device code. Its *entries* name the kernels and variables that it registers.
//!
//! [`check`] looks for the first fault before the device links. `entries.rs` asks [`under_other_id`] about the second
//! when a registered name is missing from the linked code.

use bstr::ByteSlice;
use foldhash::HashMap;

use super::Findings;
use crate::{
    base::{Diagnostic, OffloadKind, llvm::Release},
    format::{host::nvcc::DESCRIPTOR, payload::names},
    link::units::unit::{Unit, is_named},
};

/// Whether the name ends with the hash of a CUID, as that of a file-static kernel or variable does.
pub(super) fn has_cuid(name: &[u8]) -> bool {
    name.to_str().is_ok_and(|name| names::without_unit_id(name) != name)
}

/// Adds an error to `findings` for two objects with one CUID or module ID. A module ID shows in the symbol
/// `__fatbinwrap_ID`, whose prefix is `DESCRIPTOR`.
pub(crate) fn check(units: &[Unit<'_>], findings: &mut Findings) {
    let mut owners: HashMap<&[u8], &Unit<'_>> = HashMap::default();
    for unit in units {
        let statics = unit.entries.iter().map(|entry| entry.name).filter(|name| has_cuid(name));
        let mut unique_names = unit.identifying_symbols().chain(statics);
        let clash = unique_names.find_map(|name| {
            let owner = *owners.entry(name).or_insert(unit);
            (owner.id != unit.id).then_some((name, owner))
        });
        match clash {
            // If one object is on the command line twice, the host linker reports that.
            Some((_, owner)) if owner.origin == unit.origin => {}
            Some((name, owner)) if is_named(name, DESCRIPTOR) => findings.errors.push(same_module_id(owner, unit)),
            Some((name, owner)) => findings.errors.push(same_cuid(owner, unit, name)),
            None => {}
        }
    }
}

/// Words the error for two objects from nvcc with one module ID.
fn same_module_id(first: &Unit<'_>, second: &Unit<'_>) -> Diagnostic {
    Diagnostic::new(format!("{} and {} have the same module ID", first.origin, second.origin))
        .note("nvcc derives the ID from the source's path, and from its first external name or else from -frandom-seed")
        .help("compile each with its own -frandom-seed=NUMBER, or give each its own first external name")
}

/// Words the error for two objects from clang with one CUID, which both define `name`.
fn same_cuid(first: &Unit<'_>, second: &Unit<'_>, name: &[u8]) -> Diagnostic {
    let cure = if Release::of(second.llvm_major).passes_cuid {
        "compile each with its own -cuid=NAME, or with -fuse-cuid=random"
    } else {
        "compile each with its own -Xclang -cuid=NAME; this clang's new offload driver ignores a plain -cuid="
    };
    Diagnostic::new(format!("{} and {} have the same compilation-unit ID (CUID)", first.origin, second.origin))
        .note(format!(
            "both define `{}`; clang derives the ID from the file's path as given and the options",
            names::readable(name)
        ))
        .help(cure)
}

/// Looks for device code that defines `name`, which `unit` registers, with a different ID in it. Returns a note that
/// describes the mismatch. The unit's own device code is searched first.
pub(super) fn under_other_id(name: &[u8], unit: &Unit<'_>, units: &[Unit<'_>]) -> Option<String> {
    let without_ids = |name: &[u8]| names::without_build_ids(&name.to_str_lossy());
    let plain_name = without_ids(name);
    if plain_name.as_bytes() == name {
        return None;
    }
    [unit].into_iter().chain(units).find_map(|candidate| {
        // A definition that the candidate registers is its own, and merely has the same name in the source.
        let is_registered = |name: &[u8]| candidate.entries.iter().any(|entry| name.starts_with(entry.name));
        let mut symbols = candidate.code.iter().filter_map(|code| code.symbols().ok()).flatten();
        let definition = symbols
            .find(|symbol| symbol.is_defined() && without_ids(symbol.name) == plain_name && !is_registered(symbol.name))?;
        Some(format!(
            "host and device disagree on the compilation-unit ID: {} registers {}, but the device code in {} defines {}",
            unit.origin, name.as_bstr(), candidate.origin, definition.name.as_bstr()
        ))
    })
}

/// Returns the advice for host and device code that disagree on the ID.
pub(super) fn cure_for_mismatch(kind: OffloadKind) -> &'static str {
    match kind {
        OffloadKind::OpenMp => "compile host and device from the very same file, not from a copy or a preprocessed one",
        _ => "give the host and device compilations one -cuid=NAME; -fuse-cuid=random and differing options give two",
    }
}
