//! Tells whether host code may read or write device variables through a runtime, as with `cudaMemcpyToSymbol`.
//!
//! For CUDA and HIP, the evidence is the runtime's functions that the code calls. An object always shows them among its
//! undefined symbols, but a linked file shows them only if its runtime is a shared library.

use bstr::ByteSlice;
use foldhash::HashSet;
use rayon::prelude::*;

use super::FinishedDeviceLink;
use crate::{
    base::{Arena, OffloadKind, Symbol, text::starts_with_any},
    format::host::{read, variable_record::HostCalls},
};

/// Whether the linked file imports a function that accesses device variables.
pub(super) fn is_imported_by(file: &[u8]) -> bool {
    read::symbols(file).is_ok_and(|symbols| accesses_device_variables(&symbols))
}

/// Whether the language lets host code reach device variables with no call that shows it. In OpenMP any `map` clause
/// may do so: it copies with `always`, it sets a pointer whose target it maps, and it hands a variable's device address
/// to a kernel.
pub(super) fn is_implicit_in(kind: OffloadKind) -> bool {
    kind == OffloadKind::OpenMp
}

/// Tells whether the host objects of the link may read or write device variables.
pub(super) fn of_link<'a>(link: &FinishedDeviceLink<'_, 'a>, arena: &'a Arena) -> HostCalls {
    let units = link.members.iter().filter(|member| member.pulled.is_none()).map(|member| member.unit);
    if is_implicit_in(link.variant.kind) || units.clone().any(|unit| accesses_device_variables(&unit.host_symbols)) {
        return HostCalls::Present;
    }
    let Some(objects) = link.host_objects else { return HostCalls::Unknown };
    let examined: HashSet<*const u8> = units.map(|unit| unit.bytes.as_ptr()).collect();
    let others: Vec<&[u8]> =
        objects.iter().map(|object| object.bytes).filter(|bytes| !examined.contains(&bytes.as_ptr())).collect();
    let may_access = |bytes| match read::linker_symbols(bytes, arena) {
        Ok(symbols) => accesses_device_variables(&symbols),
        Err(_) => true,
    };
    if others.into_par_iter().any(may_access) { HostCalls::Present } else { HostCalls::Absent }
}

/// Whether host code with these symbols calls a runtime to read or write any device variable, or to get its address.
pub(super) fn accesses_device_variables(symbols: &[Symbol<'_>]) -> bool {
    const RUNTIME_PREFIXES: [&str; 2] = ["cu", "hip"];
    const ACCESS_FUNCTIONS: [&str; 4] = ["ToSymbol", "FromSymbol", "GetSymbolAddress", "GetGlobal"];
    symbols.iter().filter(|symbol| !symbol.is_defined()).any(|Symbol { name, .. }| {
        starts_with_any(name, &RUNTIME_PREFIXES) && ACCESS_FUNCTIONS.iter().any(|fragment| name.contains_str(fragment))
    })
}
