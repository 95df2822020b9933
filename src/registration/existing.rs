//! Recognises a registration object among a link's inputs. A registration object is the host object that a linker
//! wrapper (LLVM's or fatlink) or `fatlink wrap` writes to hand a program's device code to its runtime.
//!
//! Such an object calls a runtime's registration function, and refers to the start of an array of offload entries by
//! its plain name, such as `__start_llvm_offload_entries`. Two other kinds of object look similar. An ordinary object
//! with finished device code makes the call, but refers to no array. The output of a `-r` link has a suffix on the
//! array's name.
//!
//! An *offload entry* is clang's record of one kernel or device variable. Device code is *finished* if it needs no
//! link. `fatlink wrap` registers the user's ready-made device code. `link/finished/mod.rs` asks these functions
//! about the link's objects, so that no code is registered twice.

use super::{PROGRAM_TABLE, WRAP_MARK, runtime_functions};
use crate::{
    base::{OffloadKind, Result},
    format::host::{read, write::MACHO_ENTRIES_START},
};

/// The languages that this object registers, if a linker wrapper made it for the link that it is in.
pub(crate) fn already_registered(object: &[u8]) -> Result<Vec<OffloadKind>> {
    registered_kinds(object, false)
}

/// The languages that this object registers, if `fatlink wrap` made it. It registers all the link's entries of those
/// languages.
pub(crate) fn wrapped_kinds(object: &[u8]) -> Result<Vec<OffloadKind>> {
    registered_kinds(object, true)
}

/// Whether fatlink wrote this registration object, as `fatlink dlink` does.
pub(crate) fn is_ours(object: &[u8]) -> bool {
    let mut has_tables = false;
    let scan = read::each_c_symbol(object, |name, _| has_tables |= name == PROGRAM_TABLE.as_bytes());
    scan.is_ok() && has_tables
}

/// The languages that a registration object registers. The list is empty for any other object, and for one from the
/// wrong maker: with `by_wrap` only objects from `fatlink wrap` count, and without it only the others.
fn registered_kinds(object: &[u8], by_wrap: bool) -> Result<Vec<OffloadKind>> {
    let mut kinds = Vec::new();
    let mut is_wrapped = false;
    let mut walks_entries = false;
    read::each_c_symbol(object, |name, is_undefined| {
        is_wrapped |= name == WRAP_MARK.as_bytes();
        walks_entries |=
            name == MACHO_ENTRIES_START.as_bytes() || name.strip_prefix(b"__start_").is_some_and(read::is_entry_array);
        if is_undefined && name.starts_with(b"__") {
            let is_register_function_of =
                |kind: &OffloadKind| runtime_functions(*kind)[0].is_some_and(|function| function.as_bytes() == name);
            if let Some(kind) = OffloadKind::LINKED.into_iter().find(is_register_function_of) {
                kinds.push(kind);
            }
        }
    })?;
    kinds.sort_unstable();
    Ok(if walks_entries && is_wrapped == by_wrap { kinds } else { Vec::new() })
}
