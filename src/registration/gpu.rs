//! CUDA's and HIP's runtimes are given one fat binary, for which they return a handle, and then each kernel and
//! variable. Entries of every clang version, and objects that register their own symbols, all share that handle.

use std::collections::BTreeSet;

use super::{NULL, Registration, RegistrationPurpose, TableBuilder, bounds_of, entry_array, nvcc};
use crate::{
    base::{Error, OffloadKind, Result, llvm::EntryLayout, machine::ObjectFormat, text},
    format::host::write::{Role, SectionItem, c_name},
};

/// libcudart 12 has no function for surfaces or textures.
pub(super) const CUDA_FUNCTIONS: [Option<&str>; 8] = [
    Some("__cudaRegisterFatBinary"),
    Some("__cudaUnregisterFatBinary"),
    Some("__cudaRegisterFunction"),
    Some("__cudaRegisterVar"),
    Some("__cudaRegisterManagedVar"),
    None,
    None,
    Some("__cudaRegisterFatBinaryEnd"),
];

pub(super) const HIP_FUNCTIONS: [Option<&str>; 8] = [
    Some("__hipRegisterFatBinary"),
    Some("__hipUnregisterFatBinary"),
    Some("__hipRegisterFunction"),
    Some("__hipRegisterVar"),
    Some("__hipRegisterManagedVar"),
    Some("__hipRegisterSurface"),
    Some("__hipRegisterTexture"),
    None,
];

/// The fields of `struct gpu`.
pub(super) fn runtime<'a>(
    tables: &mut TableBuilder<'_, 'a>,
    registration: &Registration<'a>,
    purpose: RegistrationPurpose,
) -> Result<Vec<SectionItem<'a>>> {
    let kind = registration.kind;
    let [binary] = &registration.binaries[..] else {
        return Err(Error::unsupported(format!("{kind} device code must be registered as one fat binary")));
    };
    refuse_old_managed_variables(registration)?;
    let name = |part: &str| format!("fatlink_{}_{part}", kind.name());
    let (magic, kind_number) = if kind == OffloadKind::Cuda { (0x4662_43b1, 2) } else { (0x4849_5046, 4) };

    let image = tables.add_image(kind, &name("image"), &binary.bytes);
    let handle = tables.add(Role::Zeroed, &name("handle"), [SectionItem::ZeroWords(1)]);
    define_old_driver_symbols(tables, registration, &name("image"), &name("handle"));
    let modules = nvcc::modules(tables, registration);
    let (version, module_list) = modules.as_ref().map_or((1, NULL), |_| (2, tables.pointer(nvcc::MODULE_LIST)));
    let descriptor = [SectionItem::U32(magic), SectionItem::U32(version), image, module_list];

    let mut fields = tables.functions(kind);
    fields.extend([
        SectionItem::Word(kind_number),
        tables.add(Role::Descriptor(kind), &name("descriptor"), descriptor),
        handle,
    ]);
    let has_old =
        purpose == RegistrationPurpose::Wrap || registration.entries.iter().any(|e| e.layout != EntryLayout::Llvm21);
    if has_old && tables.machine.format != ObjectFormat::MachO {
        fields.extend(bounds_of(entry_array(kind, EntryLayout::Llvm20)));
    } else {
        fields.extend([NULL, NULL]);
    }
    if purpose == RegistrationPurpose::NvccDeviceLink {
        fields.extend([NULL, NULL]);
    } else {
        fields.extend(bounds_of(entry_array(kind, EntryLayout::Llvm21)));
    }
    fields.extend(modules.unwrap_or_else(|| vec![NULL, NULL, NULL]));
    Ok(fields)
}

/// clang 19's record does not say where the host's pointer to the variable is, so it would stay null.
fn refuse_old_managed_variables(registration: &Registration<'_>) -> Result<()> {
    const TYPE_MASK: u32 = 7;
    const MANAGED: u32 = 1;
    let mut old = registration.entries.iter().filter(|entry| entry.layout == EntryLayout::Llvm19);
    let Some(managed) = old.find(|entry| entry.flags & TYPE_MASK == MANAGED) else { return Ok(()) };
    let name = text::demangle(managed.name.strip_suffix(b".managed").unwrap_or(managed.name));
    Err(Error::unsupported(format!("the managed variable `{name}` cannot be registered"))
        .note("clang 19's new offload driver leaves out the address of the host's pointer to it")
        .help("compile its file with clang 20 or later, or with --no-offload-new-driver"))
}

fn define_old_driver_symbols(
    tables: &mut TableBuilder<'_, '_>,
    registration: &Registration<'_>,
    image: &str,
    handle: &str,
) {
    let bundle = c_name(tables.machine, "__hip_fatbin");
    let unnumbered_handle = c_name(tables.machine, "__hip_gpubin_handle");
    let mut symbols: BTreeSet<&[u8]> = registration.old_driver_symbols.iter().copied().collect();
    // Before the names had a suffix, each object had a weak handle, which this one replaces.
    if symbols.contains(&bundle[..]) {
        symbols.insert(&unnumbered_handle);
    }
    for symbol in symbols {
        tables.alias(symbol, if symbol.starts_with(&bundle) { image } else { handle });
    }
}
