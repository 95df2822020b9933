//! The entries in the linker's output against those of the objects whose device code was linked.
//!
//! Each kernel and variable has an entry in the output. One that was not expected has no device code, and an expected one
//! that is absent is never registered. This catches a script that discards entries. With a linker that does not report
//! what it loads, it is also the only check of the forecast.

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

const OFF: &str = "--fatlink-check=off keeps the output regardless";

pub(super) fn check(path: &Path, host: Option<&HostInputs<'_>>, units: &[Unit<'_>]) -> Result<()> {
    // An arena of its own, since Windows cannot remove a file that is mapped.
    let arena = &Arena::default();
    // A linker can also write raw memory images and the like, which tell nothing.
    let Ok(output) = arena.map(path) else { return Ok(()) };
    let Ok(found) = read::entries(output, arena) else { return Ok(()) };
    check::output::check_entry_tables(output)?;
    let found = names_of(&found);
    let foreseen: HashSet<&[u8]> = units.iter().flat_map(|unit| names_of(&unit.entries)).collect();
    let is_linked = |unit: &&Unit<'_>| unit.id.source == UnitSource::Host;
    if let Some(unit) = units.iter().filter(is_linked).find(|unit| !names_of(&unit.entries).is_subset(&found))
        && !has_tables_elsewhere(output, &found)
    {
        let lost = list(names_of(&unit.entries).difference(&found).copied());
        return Err(Error::new(
            ErrorKind::Check,
            format!("the linker's output has no entry for {lost}, which would never be registered"),
        )
        .within(&unit.origin)
        .note("a script discards or renames the section of entries, or the linker loaded another file in its place")
        .help(format!(
            "name the objects that are meant on the line, and keep llvm_offload_entries in scripts; {OFF}"
        )));
    }

    // Those that another wrapper's object registers are not among the units' entries.
    let of_loaded = LazyCell::new(|| {
        let loaded =
            host.iter().flat_map(|host| &host.selection.loaded).filter(|object| !read::is_ordinary(object.bytes));
        loaded
            .flat_map(|object| names_of(&read::entries(object.bytes, arena).unwrap_or_default()))
            .collect::<HashSet<_>>()
    });
    let is_unforeseen = |name: &&[u8]| !foreseen.contains(name) && !of_loaded.contains(name);
    let extra: Vec<&[u8]> = found.iter().copied().filter(is_unforeseen).collect();
    if extra.is_empty() {
        return Ok(());
    }
    let message = format!("the device code of {} was not linked for any target", list(extra.into_iter()));
    Err(Error::new(ErrorKind::Check, message)
        .note("the linker loaded an object that its line does not name, and did not report which")
        .help(format!("name the object or its library on the linker's line; {OFF}")))
}

/// The script that makes lld keep every entry under `--gc-sections`, as the other linkers do unasked.
pub(super) fn keep_script(units: &[Unit<'_>]) -> String {
    let entries = units.iter().flat_map(|unit| &unit.entries);
    let tables: BTreeSet<&str> =
        entries.filter_map(|entry| Some(read::entry_array_name(entry.kind?, entry.layout))).collect();
    tables.iter().map(|table| format!("OVERWRITE_SECTIONS {{ {table} : {{ KEEP(*({table})) }} }}\n")).collect()
}

/// Whether a script of the user's may decide where the entries go.
pub(super) fn has_script_for_entries(line: &LinkLine) -> bool {
    let may_place_entries = |text: Vec<u8>| ["_entries", "INCLUDE"].iter().any(|word| text.contains_str(word));
    line.values("script").iter().any(|path| fs::read(path).map_or(true, may_place_entries))
}

fn names_of<'a>(entries: &[OffloadEntry<'a>]) -> HashSet<&'a [u8]> {
    entries.iter().filter(|entry| entry.needs_device_symbol()).map(|entry| entry.name).collect()
}

fn list<'a>(entries: impl Iterator<Item = &'a [u8]>) -> String {
    text::some_of(entries.map(|name| format!("`{}`", names::readable(name))).collect::<BTreeSet<_>>())
}

/// Whether a script has put the entries in another section and marks their bounds itself, or no section has a name.
fn has_tables_elsewhere(output: &[u8], found: &HashSet<&[u8]>) -> bool {
    let is_bound = |name: &&[u8]| name.strip_prefix(b"__start_").is_some_and(read::is_entry_array);
    let has_table = |sections: &[Vec<u8>]| sections.iter().any(|name| read::is_entry_array(name));
    found.is_empty()
        && read::names(output).is_ok_and(|names| {
            names.sections.is_empty() || (!has_table(&names.sections) && names.defined.iter().any(is_bound))
        })
}
