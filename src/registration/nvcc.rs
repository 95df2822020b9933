//! Builds the tables that register the objects of `nvcc -rdc=true`.
//!
//! Each such compilation is a *module* with an ID. An object holds one module, or several if `ld -r` has merged
//! objects. A module's constructor calls `__cudaRegisterLinkedBinary_ID`, which the device link must define. Here all
//! of those names are aliases of `fatlink_register_module` in `stubs/register.c`, which registers the linked fat binary
//! once every module has called.
//!
//! `gpu.rs` calls [`modules`] while it fills in `struct gpu` of that C file, for the object that fatlink adds to the
//! host link. A *fat binary* is a container with the device code for each GPU. A `SectionItem` is one field of data, in
//! which a *word* has the size of a pointer.

use std::collections::BTreeSet;

use super::{Registration, TableBuilder};
use crate::format::host::write::{PointerTarget, SectionItem, SectionPurpose, c_name};

/// The symbol of the list of the modules' own fat binaries, which is filled in as their constructors run.
pub(super) const MODULE_LIST: &str = "fatlink_cuda_modules";

/// Defines the symbols that `nvcc -dlink` would define, and returns the last fields of `struct gpu`: `module_count`,
/// `modules_seen` and `module_callbacks`. It returns `None` if the program has no modules.
pub(super) fn modules<'a>(
    tables: &mut TableBuilder<'_, 'a>,
    registration: &Registration<'a>,
) -> Option<Vec<SectionItem<'a>>> {
    let prefix = c_name(tables.machine, "__cudaRegisterLinkedBinary");
    let ids: BTreeSet<&[u8]> =
        registration.nvcc_modules.iter().filter_map(|function| function.strip_prefix(&prefix[..])).collect();
    if ids.is_empty() {
        return None;
    }
    let mut fields = vec![
        SectionItem::Word(ids.len() as u64),
        tables.add(SectionPurpose::Zeroed, "fatlink_cuda_modules_seen", [SectionItem::ZeroWords(1)]),
        tables.add(SectionPurpose::Zeroed, "fatlink_cuda_callbacks", [SectionItem::ZeroWords(ids.len())]),
    ];
    // The list ends with a null pointer.
    tables.add(SectionPurpose::Zeroed, MODULE_LIST, [SectionItem::ZeroWords(ids.len() + 1)]);
    // The pointers that follow the structure are never read, and only keep their targets in the program. The first
    // points to the IDs, which tell a later nvlink that these modules are linked. Each of the others points to a
    // module's `__fatbinwrap_ID`, so that the host linker loads every module that is counted, even from an archive.
    let definitions = ids.iter().map(|id| SectionItem::Bytes([b"def ", *id, b"\0"].concat().into()));
    fields.push(tables.add(SectionPurpose::ModuleIds, "fatlink_cuda_module_ids", definitions));
    for id in ids {
        tables.alias(&[&prefix, id].concat(), "fatlink_register_module");
        let descriptor = [&c_name(tables.machine, "__fatbinwrap"), id].concat();
        fields.push(SectionItem::Pointer(PointerTarget::Symbol(descriptor, 0)));
    }
    Some(fields)
}
