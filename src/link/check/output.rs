//! Checks the file that the host linker has written.
//!
//! The compiler leaves an *entry* for each kernel and device variable in a section such as `omp_offloading_entries`.
//! The linker must gather these sections into one table, because registration walks from the section's `__start_`
//! symbol to its `__stop_` symbol.
//!
//! `link/host/audit.rs` passes in the bytes of the program or library after the host link.

use crate::{
    base::{Error, ErrorKind, Result},
    format::host::read,
};

/// Refuses an output that has two tables of entries with the same name.
///
/// mold keeps the read-only and the writable input sections of one name apart, and `__start_` and `__stop_` enclose
/// only one of the two. Entries are read-only in objects that were compiled with `-fno-pic`.
pub(crate) fn check_entry_tables(output: &[u8]) -> Result<()> {
    let is_entry_table = |name: &str| name.ends_with("offload_entries") || name.ends_with("offloading_entries");
    let sections = read::sections_named(output, is_entry_table).unwrap_or_default().into_iter();
    let mut table_names: Vec<&str> = sections.filter(|(_, bytes)| !bytes.is_empty()).map(|(name, _)| name).collect();
    table_names.sort_unstable();
    match table_names.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(Error::new(
            ErrorKind::Check,
            format!("the linker split {} in two, so some kernels would not be registered", pair[0]),
        )
        .help("compile all offload objects with -fPIC, or all with -fno-pic; or link with lld or GNU ld")),
    }
}
