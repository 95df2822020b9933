//! Recognising a registration object among a link's inputs.
//!
//! Such an object calls a runtime's registration function and refers to the bounds of an entry array by their plain
//! names. An object with finished device code of its own does only the first, and the output of a `-r` link has a
//! suffix on its bounds.

use super::{PROGRAM_TABLE, WRAP_MARK, runtime_functions};
use crate::{
    base::{OffloadKind, Result},
    format::host::{read, write::MACHO_ENTRIES_START},
};

/// The kinds for which this object is what a linker wrapper, LLVM's or fatlink, made for the link that it is in.
pub(crate) fn already_registered(object: &[u8]) -> Result<Vec<OffloadKind>> {
    registered_kinds(object, false)
}

/// The kinds for which this object, from `fatlink wrap`, registers images and all the link's entries.
pub(crate) fn wrapped_kinds(object: &[u8]) -> Result<Vec<OffloadKind>> {
    registered_kinds(object, true)
}

/// Whether fatlink has written this registration object, as `fatlink dlink` does.
pub(crate) fn is_ours(object: &[u8]) -> bool {
    let mut has_tables = false;
    read::each_c_symbol(object, |name, _| has_tables |= name == PROGRAM_TABLE.as_bytes()).is_ok() && has_tables
}

fn registered_kinds(object: &[u8], by_wrap: bool) -> Result<Vec<OffloadKind>> {
    let (mut kinds, mut is_wrapped, mut walks_entries) = (Vec::new(), false, false);
    read::each_c_symbol(object, |name, is_undefined| {
        is_wrapped |= name == WRAP_MARK.as_bytes();
        walks_entries |=
            name == MACHO_ENTRIES_START.as_bytes() || name.strip_prefix(b"__start_").is_some_and(read::is_entry_array);
        if is_undefined && name.starts_with(b"__") {
            let registers = |kind: &OffloadKind| runtime_functions(*kind)[0].is_some_and(|f| f.as_bytes() == name);
            kinds.extend(OffloadKind::LINKED.into_iter().find(registers));
        }
    })?;
    kinds.sort_unstable();
    Ok(if walks_entries && is_wrapped == by_wrap { kinds } else { Vec::new() })
}
