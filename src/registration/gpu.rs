//! Builds the table that registers CUDA or HIP code, which is `struct gpu` in `stubs/register.c`.
//!
//! The runtime is given one fat binary, for which it returns a handle. It is then told of each kernel and variable
//! under that handle. Two kinds of object share the handle: those with offload entries, which are the records that
//! clang leaves for each kernel and variable, and those that register their symbols in a constructor of their own.
//!
//! `registration/mod.rs` calls [`runtime`] while it plans the object that fatlink adds to the host link. A *fat binary*
//! is a container with the device code for each GPU, and its *descriptor* is the structure that points the runtime at
//! it. A `SectionItem` is one field of data, in which a *word* has the size of a pointer. An nvcc *module* is one
//! object from `nvcc -rdc=true`, and *HIP's old driver* is clang without `--offload-new-driver`.

use std::collections::BTreeSet;

use super::{NULL, Registration, RegistrationPurpose, TableBuilder, bounds_of, entry_array, nvcc};
use crate::{
    base::{Error, OffloadKind, Result, llvm::EntryLayout, machine::ObjectFormat, text},
    format::host::write::{SectionItem, SectionPurpose, c_name},
};

/// The magic number of CUDA's fat binary descriptor: `FATBINC_MAGIC` in NVIDIA's headers, and `CudaFatMagic` in LLVM.
const CUDA_FAT_MAGIC: u32 = 0x4662_43b1;
/// The magic number of HIP's fat binary descriptor, which spells "HIPF": `HIPFatMagic` in LLVM.
const HIP_FAT_MAGIC: u32 = 0x4849_5046;
/// The version of a descriptor that points to a fat binary alone.
const FATBINC_VERSION: u32 = 1;
/// The version of a descriptor that also points to the list of the nvcc modules that were linked into the fat binary.
const FATBINC_LINK_VERSION: u32 = 2;
/// The `kind` of a CUDA entry, from LLVM's `OffloadKind`.
const OFK_CUDA: u64 = 2;
/// The `kind` of a HIP entry, from LLVM's `OffloadKind`.
const OFK_HIP: u64 = 4;

/// libcudart's functions, in the order of the fields of `struct gpu`. libcudart 12 has none for surfaces or textures.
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

/// libamdhip64's functions, in the order of the fields of `struct gpu`. HIP has no call that ends a registration.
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

/// Adds the fat binary and its descriptor to the object, and returns the fields of `struct gpu`.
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
    let (magic, kind_number) =
        if kind == OffloadKind::Cuda { (CUDA_FAT_MAGIC, OFK_CUDA) } else { (HIP_FAT_MAGIC, OFK_HIP) };

    let image = tables.add_image(kind, &name("image"), &binary.bytes);
    let handle = tables.add(SectionPurpose::Zeroed, &name("handle"), [SectionItem::ZeroWords(1)]);
    define_old_driver_symbols(tables, registration, &name("image"), &name("handle"));
    let modules = nvcc::modules(tables, registration);
    let (version, module_list) = match modules {
        Some(_) => (FATBINC_LINK_VERSION, tables.pointer(nvcc::MODULE_LIST)),
        None => (FATBINC_VERSION, NULL),
    };
    let descriptor = [SectionItem::U32(magic), SectionItem::U32(version), image, module_list];

    let mut fields = tables.functions(kind);
    fields.extend([
        SectionItem::Word(kind_number),
        tables.add(SectionPurpose::Descriptor(kind), &name("descriptor"), descriptor),
        handle,
    ]);
    // `own_entries`: up to clang 20, each language has an array of its own. `fatlink wrap` cannot see the entries.
    let may_have_old_entries = purpose == RegistrationPurpose::Wrap
        || registration.entries.iter().any(|entry| entry.layout != EntryLayout::Llvm21);
    if may_have_old_entries && tables.machine.format != ObjectFormat::MachO {
        fields.extend(bounds_of(entry_array(kind, EntryLayout::Llvm20)));
    } else {
        fields.extend([NULL, NULL]);
    }
    // `shared_entries`: from clang 21, all languages share one array. Its entries do not belong to the images of
    // `fatlink dlink`.
    if purpose == RegistrationPurpose::NvccDeviceLink {
        fields.extend([NULL, NULL]);
    } else {
        fields.extend(bounds_of(entry_array(kind, EntryLayout::Llvm21)));
    }
    // The last three fields are `module_count`, `modules_seen` and `module_callbacks`.
    fields.extend(modules.unwrap_or_else(|| vec![NULL, NULL, NULL]));
    Ok(fields)
}

/// Fails if a managed variable has an entry from clang 19. That entry does not say where the host's pointer to the
/// variable is, so the pointer would stay null.
fn refuse_old_managed_variables(registration: &Registration<'_>) -> Result<()> {
    let mut old = registration.entries.iter().filter(|entry| entry.layout == EntryLayout::Llvm19);
    let Some(managed) = old.find(|entry| entry.is_managed()) else { return Ok(()) };
    let name = text::demangle(managed.name.strip_suffix(b".managed").unwrap_or(managed.name));
    Err(Error::unsupported(format!("the managed variable `{name}` cannot be registered"))
        .note("clang 19's new offload driver leaves out the address of the host's pointer to it")
        .help("compile its file with clang 20 or later, or with --no-offload-new-driver"))
}

/// Defines the symbols that objects from HIP's old driver leave undefined. Each `__hip_fatbin*` becomes an alias of the
/// symbol `image`, and each `__hip_gpubin_handle*` an alias of the symbol `handle`.
fn define_old_driver_symbols(
    tables: &mut TableBuilder<'_, '_>,
    registration: &Registration<'_>,
    image: &str,
    handle: &str,
) {
    let bundle = c_name(tables.machine, "__hip_fatbin");
    let unnumbered_handle = c_name(tables.machine, "__hip_gpubin_handle");
    let mut symbols: BTreeSet<&[u8]> = registration.old_driver_symbols.iter().copied().collect();
    // Older versions of clang put no suffix on these names, and give each object a weak handle, which the alias
    // replaces.
    if symbols.contains(&bundle[..]) {
        symbols.insert(&unnumbered_handle);
    }
    for symbol in symbols {
        tables.alias(symbol, if symbol.starts_with(&bundle) { image } else { handle });
    }
}
