//! Compares the offload entries in the host linker's output with those of the objects whose device code was linked.
//!
//! An *entry* is the record that clang leaves for each kernel and device variable, so that it is registered when the
//! program starts. An entry that fatlink did not expect has no device code, and an expected entry that is absent is
//! never registered. The comparison catches a linker script that discards entries. If the linker does not report what
//! it loads, the comparison is also the only check that it loaded the objects which fatlink expected.
//!
//! A *unit* is one object with its device code.
//!
//! `linker.rs` calls [`check`] after the host link. Before that link, it uses [`keep_script`] and
//! [`has_script_for_entries`] to keep lld from discarding entries. A *table* is an output section that holds entries.

use std::{cell::LazyCell, collections::BTreeSet, fs, path::Path};

use bstr::ByteSlice;
use foldhash::HashSet;

use super::HostInputs;
use crate::{
    base::{Arena, Error, ErrorKind, Result, text},
    format::{
        host::read::{self, OffloadEntry},
        payload::names,
    },
    link::{
        check,
        units::unit::{Unit, UnitSource},
    },
    linkers::line::LinkLine,
};

/// The end of each error's advice, which tells how to turn the check off.
const CHECK_OFF_HINT: &str = "--fatlink-check=off keeps the output regardless";

/// Checks the entries in the output at `path`. `units` are the objects whose device code was linked.
pub(super) fn check(path: &Path, host: Option<&HostInputs<'_>>, units: &[Unit<'_>]) -> Result<()> {
    // The output is mapped only for this check, since Windows cannot remove a file that is mapped.
    let arena = &Arena::default();
    // An output that cannot be read passes, since a linker can also write raw memory images and the like.
    let Ok(output) = arena.map(path) else { return Ok(()) };
    let Ok(entries) = read::entries(output, arena) else { return Ok(()) };
    check::output::check_entry_tables(output)?;
    let in_output = names_of(&entries);
    refuse_lost_entries(output, &in_output, units)?;
    refuse_unexpected_entries(&in_output, host, units, arena)
}

/// Fails if the output lacks an entry of a unit that the host linker was expected to load.
fn refuse_lost_entries(output: &[u8], in_output: &HashSet<&[u8]>, units: &[Unit<'_>]) -> Result<()> {
    let mut loaded = units.iter().filter(|unit| unit.id.source == UnitSource::Host);
    let Some(unit) = loaded.find(|unit| !names_of(&unit.entries).is_subset(in_output)) else { return Ok(()) };
    if has_tables_elsewhere(output, in_output) {
        return Ok(());
    }
    let lost = list(names_of(&unit.entries).difference(in_output).copied());
    let message = format!("the linker's output has no entry for {lost}, which would never be registered");
    let cure = format!(
        "name the objects that are meant on the line, and keep llvm_offload_entries in scripts; {CHECK_OFF_HINT}"
    );
    Err(Error::new(ErrorKind::Check, message)
        .within(&unit.origin)
        .note("a script discards or renames the section of entries, or the linker loaded another file in its place")
        .help(cure))
}

/// Fails if the output has an entry that comes from no object which the host linker was expected to load.
fn refuse_unexpected_entries(
    in_output: &HashSet<&[u8]>,
    host: Option<&HostInputs<'_>>,
    units: &[Unit<'_>],
    arena: &Arena,
) -> Result<()> {
    let in_units: HashSet<&[u8]> = units.iter().flat_map(|unit| names_of(&unit.entries)).collect();
    // The units lack the entries that another tool, such as `clang-linker-wrapper`, has already registered, so the
    // objects are read again if needed.
    let in_loaded_objects = LazyCell::new(|| {
        let loaded =
            host.iter().flat_map(|host| &host.selection.loaded).filter(|object| !read::is_ordinary(object.bytes));
        loaded
            .flat_map(|object| names_of(&read::entries(object.bytes, arena).unwrap_or_default()))
            .collect::<HashSet<_>>()
    });
    let is_unexpected = |name: &&[u8]| !in_units.contains(name) && !in_loaded_objects.contains(name);
    let unexpected: Vec<&[u8]> = in_output.iter().copied().filter(is_unexpected).collect();
    if unexpected.is_empty() {
        return Ok(());
    }
    let message = format!("the device code of {} was not linked for any target", list(unexpected.into_iter()));
    Err(Error::new(ErrorKind::Check, message)
        .note("the linker loaded an object that its line does not name, and did not report which")
        .help(format!("name the object or its library on the linker's line; {CHECK_OFF_HINT}")))
}

/// The script that makes lld keep every entry under `--gc-sections`, as the other linkers do unasked.
pub(super) fn keep_script(units: &[Unit<'_>]) -> String {
    let entries = units.iter().flat_map(|unit| &unit.entries);
    let tables: BTreeSet<&str> =
        entries.filter_map(|entry| Some(read::entry_array_name(entry.kind?, entry.layout))).collect();
    tables.iter().map(|table| format!("OVERWRITE_SECTIONS {{ {table} : {{ KEEP(*({table})) }} }}\n")).collect()
}

/// Whether one of the user's linker scripts may decide where the entries go. A script that cannot be read, or that
/// includes another, may do so.
pub(super) fn has_script_for_entries(line: &LinkLine) -> bool {
    let may_place_entries = |text: Vec<u8>| ["_entries", "INCLUDE"].iter().any(|word| text.contains_str(word));
    line.values("script").iter().any(|path| fs::read(path).map_or(true, may_place_entries))
}

/// The names of the entries that a runtime looks up in the image.
fn names_of<'a>(entries: &[OffloadEntry<'a>]) -> HashSet<&'a [u8]> {
    entries.iter().filter(|entry| entry.needs_device_symbol()).map(|entry| entry.name).collect()
}

/// Lists some of these names for a message, in sorted order.
fn list<'a>(entries: impl Iterator<Item = &'a [u8]>) -> String {
    text::some_of(entries.map(|name| format!("`{}`", names::readable(name))).collect::<BTreeSet<_>>())
}

/// Whether an output in which no entries were found may still have them. It may if no section has a name, or if a
/// script has put the entries in another section and defines their start symbol itself.
fn has_tables_elsewhere(output: &[u8], in_output: &HashSet<&[u8]>) -> bool {
    let is_start_symbol = |name: &&[u8]| name.strip_prefix(b"__start_").is_some_and(read::is_entry_array);
    let has_table = |sections: &[Vec<u8>]| sections.iter().any(|name| read::is_entry_array(name));
    in_output.is_empty()
        && read::names(output).is_ok_and(|names| {
            names.sections.is_empty() || (!has_table(&names.sections) && names.defined.iter().any(is_start_symbol))
        })
}
