//! The tables with which the registration waits for the constructors of nvcc's objects.

use std::collections::BTreeSet;

use super::{Registration, TableBuilder};
use crate::format::host::write::{PointerTarget, Role, SectionItem, c_name};

/// The list of the modules' own fat binaries, which their constructors fill in.
pub(super) const MODULE_LIST: &str = "fatlink_cuda_modules";

/// Defines what `nvcc -dlink` would, and gives the last fields of `struct gpu`.
pub(super) fn modules<'a>(
    tables: &mut TableBuilder<'_, 'a>,
    registration: &Registration<'a>,
) -> Option<Vec<SectionItem<'a>>> {
    let prefix = c_name(tables.machine, "__cudaRegisterLinkedBinary");
    let ids: BTreeSet<&[u8]> = registration.nvcc_modules.iter().filter_map(|m| m.strip_prefix(&prefix[..])).collect();
    if ids.is_empty() {
        return None;
    }
    let mut fields = vec![
        SectionItem::Word(ids.len() as u64),
        tables.add(Role::Zeroed, "fatlink_cuda_modules_seen", [SectionItem::ZeroWords(1)]),
        tables.add(Role::Zeroed, "fatlink_cuda_callbacks", [SectionItem::ZeroWords(ids.len())]),
    ];
    tables.add(Role::Zeroed, MODULE_LIST, [SectionItem::ZeroWords(ids.len() + 1)]);
    // The pointers after the structure are never read. The first keeps the IDs, which tell a later nvlink that these
    // modules are linked. The others make the host linker load each module that is counted, even from an archive.
    let definitions = ids.iter().map(|id| SectionItem::Bytes([b"def ", *id, b"\0"].concat().into()));
    fields.push(tables.add(Role::ModuleIds, "fatlink_cuda_module_ids", definitions));
    for id in ids {
        tables.alias(&[&prefix, id].concat(), "fatlink_register_module");
        let descriptor = [&c_name(tables.machine, "__fatbinwrap"), id].concat();
        fields.push(SectionItem::Pointer(PointerTarget::Symbol(descriptor, 0)));
    }
    Some(fields)
}
