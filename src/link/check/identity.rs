//! Names that are meant to be unique to one compilation, and what happens when they are not.
//!
//! CUDA and HIP give a file-static kernel or variable a suffix, the hash of the compilation unit's ID (CUID); HIP also
//! defines `__hip_cuid_HASH`. nvcc gives each object a module ID.

use bstr::ByteSlice;
use foldhash::HashMap;

use super::Findings;
use crate::{
    base::{Diagnostic, OffloadKind, llvm::Release},
    format::{host::nvcc::DESCRIPTOR, payload::names},
    link::units::unit::{Unit, is_named},
};

pub(super) fn has_cuid(name: &[u8]) -> bool {
    name.to_str().is_ok_and(|name| names::without_unit_id(name) != name)
}

/// Refuses two objects with one CUID or module ID.
pub(crate) fn check(units: &[Unit<'_>], findings: &mut Findings) {
    let mut owners: HashMap<&[u8], &Unit<'_>> = HashMap::default();
    for unit in units {
        let statics = unit.entries.iter().map(|entry| entry.name).filter(|name| has_cuid(name));
        let mut unique = unit.identifying_symbols().chain(statics);
        let clash = unique.find_map(|name| {
            let owner = *owners.entry(name).or_insert(unit);
            (owner.id != unit.id).then_some((name, owner))
        });
        match clash {
            // The same object twice is the host linker's to report.
            Some((_, owner)) if owner.origin == unit.origin => {}
            Some((name, owner)) if is_named(name, DESCRIPTOR) => findings.errors.push(
                Diagnostic::new(format!("{} and {} have the same module ID", owner.origin, unit.origin))
                    .note("nvcc derives the ID from the source's path, and from its first external name or else from -frandom-seed")
                    .help("compile each with its own -frandom-seed=NUMBER, or give each its own first external name"),
            ),
            Some((name, owner)) => findings.errors.push(
                Diagnostic::new(format!(
                    "{} and {} have the same compilation-unit ID (CUID)",
                    owner.origin, unit.origin
                ))
                .note(format!(
                    "both define `{}`; clang derives the ID from the file's path as given and the options",
                    names::readable(name)
                ))
                .help(if Release::of(unit.llvm_major).passes_cuid {
                    "compile each with its own -cuid=NAME, or with -fuse-cuid=random"
                } else {
                    "compile each with its own -Xclang -cuid=NAME; this clang's new offload driver ignores a plain -cuid="
                }),
            ),
            None => {}
        }
    }
}

/// Says where the device side defines `name` under another unit's ID, if it does.
pub(super) fn under_other_id(name: &[u8], unit: &Unit<'_>, units: &[Unit<'_>]) -> Option<String> {
    let stem = |name: &[u8]| names::without_build_ids(&name.to_str_lossy());
    let wanted = Some(stem(name)).filter(|wanted| wanted.as_bytes() != name)?;
    [unit].into_iter().chain(units).find_map(|other| {
        let registered = |name: &[u8]| other.entries.iter().any(|entry| name.starts_with(entry.name));
        let mut symbols = other.code.iter().filter_map(|code| code.symbols().ok()).flatten();
        let twin = symbols.find(|symbol| symbol.is_defined() && stem(symbol.name) == wanted && !registered(symbol.name))?;
        Some(format!(
            "host and device disagree on the compilation-unit ID: {} registers {}, but the device code in {} defines {}",
            unit.origin, name.as_bstr(), other.origin, twin.name.as_bstr()
        ))
    })
}

pub(super) fn cure_for_mismatch(kind: OffloadKind) -> &'static str {
    match kind {
        OffloadKind::OpenMp => "compile host and device from the very same file, not from a copy or a preprocessed one",
        _ => "give the host and device compilations one -cuid=NAME; -fuse-cuid=random and differing options give two",
    }
}
