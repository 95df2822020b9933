//! Tells whether host code may read or write device variables through a runtime, as with `cudaMemcpyToSymbol`.
//!
//! The evidence is the runtime's functions that the code calls. An object always shows them among its undefined
//! symbols, but a linked file shows them only if its runtime is a shared library.

use bstr::ByteSlice;
use foldhash::HashSet;

use super::FinishedDeviceLink;
use crate::{
    base::{Arena, OffloadKind, Symbol},
    format::host::{read, variable_record::HostCalls},
};

/// Whether the linked file imports a function that accesses device variables.
pub(super) fn is_imported_by(file: &[u8]) -> bool {
    read::symbols(file).is_ok_and(|symbols| accesses_device_variables(&symbols))
}

/// Tells whether the host objects of the link may read or write device variables.
pub(super) fn of_link<'a>(link: &FinishedDeviceLink<'_, 'a>, arena: &'a Arena) -> HostCalls {
    let may_access = |object: &'a [u8], symbols: &[Symbol<'a>]| {
        let uses_openmp = || symbols.iter().any(|symbol| !symbol.is_defined() && symbol.name.starts_with(b"__tgt_"));
        accesses_device_variables(symbols)
            || (link.variant.kind == OffloadKind::OpenMp && uses_openmp() && may_map_always(object))
    };
    let units = link.members.iter().filter(|member| member.pulled.is_none()).map(|member| member.unit);
    if units.clone().any(|unit| may_access(unit.bytes, &unit.host_symbols)) {
        return HostCalls::Present;
    }
    let Some(objects) = link.host_objects else { return HostCalls::Unknown };
    let examined: HashSet<*const u8> = units.map(|unit| unit.bytes.as_ptr()).collect();
    let mut others = objects.iter().map(|object| object.bytes).filter(|bytes| !examined.contains(&bytes.as_ptr()));
    let is_caller = |bytes| read::linker_symbols(bytes, arena).map_or(true, |symbols| may_access(bytes, &symbols));
    if others.any(is_caller) { HostCalls::Present } else { HostCalls::Absent }
}

/// Whether host code with these symbols calls a runtime to read or write any device variable, or to get its address.
pub(super) fn accesses_device_variables(symbols: &[Symbol<'_>]) -> bool {
    const RUNTIME_PREFIXES: [&str; 4] = ["cu", "hip", "__tgt_", "omp_"];
    const ACCESS_FUNCTIONS: [&str; 6] =
        ["ToSymbol", "FromSymbol", "GetSymbolAddress", "GetGlobal", "target_data_update", "get_mapped_ptr"];
    symbols.iter().filter(|symbol| !symbol.is_defined()).any(|Symbol { name, .. }| {
        RUNTIME_PREFIXES.iter().any(|prefix| name.starts_with_str(prefix))
            && ACCESS_FUNCTIONS.iter().any(|fragment| name.contains_str(fragment))
    })
}

/// Whether an OpenMP object may have a `map(always, to: …)` clause, which overwrites a device variable with no call of
/// its own. clang stores the flags of each clause as a 64-bit word in `.rodata`, under no symbol, so any word that
/// looks like those flags counts.
fn may_map_always(object: &[u8]) -> bool {
    // These are libomptarget's `OMP_TGT_MAPTYPE_TO` and `OMP_TGT_MAPTYPE_ALWAYS`, and a bound on all its flags.
    const ALWAYS_TO: u64 = 0x1 | 0x4;
    const FLAGS_END: u64 = 0x1_0000;
    let is_always_to = |word: &[u8; 8]| {
        let flags = u64::from_le_bytes(*word);
        flags < FLAGS_END && flags & ALWAYS_TO == ALWAYS_TO
    };
    let is_constant_data = |name: &str| name.starts_with(".rodata") && !name.starts_with(".rodata.str");
    match read::sections_named(object, is_constant_data) {
        Ok(sections) => sections.iter().any(|(_, bytes)| bytes.as_chunks().0.iter().any(is_always_to)),
        // The host code is bitcode, so its constants cannot be searched.
        Err(_) => true,
    }
}
