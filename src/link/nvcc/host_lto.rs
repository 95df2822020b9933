//! nvcc's objects under the host's LTO.
//!
//! nvcc writes each fatbin in top-level assembly, under the name `fatbinData`. LTO puts the assembly of all objects into
//! one file, and an object with no machine code shows no fatbin at all.

use super::modules_in;
use crate::{
    base::{Arena, Diagnostic, Origin, text},
    format::host::{archive::File, read},
    link::{HostInputs, units},
    linkers::inputs::Inputs,
};

/// Why a host link of these inputs has failed, if the cause is that nvcc's objects were compiled with `-flto`.
pub(in crate::link) fn host_lto_fault<'a>(
    inputs: &Inputs<'a>,
    host: Option<&HostInputs<'a>>,
    arena: &'a Arena,
) -> Option<Diagnostic> {
    let objects: Vec<File<'a>> = match host {
        Some(host) => host.selection.loaded.iter().map(|object| (object.origin.clone(), object.bytes)).collect(),
        None => {
            let files = inputs.files().into_iter().filter_map(|path| units::read::files_in(&path, arena).ok());
            files.flatten().filter(|(origin, _)| origin.member().is_none()).collect()
        }
    };
    let is_module =
        |bytes: &'a [u8]| read::linker_symbols(bytes, arena).is_ok_and(|symbols| modules_in(&symbols).next().is_some());
    let modules: Vec<&File<'a>> = objects.iter().filter(|(_, bytes)| read::is_lto(bytes) && is_module(bytes)).collect();
    let hides_fatbin = |(_, bytes): &&File<'a>| read::device_sections(bytes, arena).is_ok_and(|all| all.is_empty());
    if modules.len() < 2 && !modules.iter().any(hides_fatbin) {
        return None;
    }
    let names: Vec<&Origin> = modules.iter().map(|(origin, _)| origin).collect();
    let fault = Diagnostic::new(format!("nvcc has compiled the host code of {} with -flto", text::some_of(names)))
        .note("the host's LTO hides the device code of such objects, or defines `fatbinData` twice")
        .help(
            "compile .cu files with -Xcompiler -fno-lto; other files can keep -flto, and -dlto optimises device code",
        );
    Some(fault)
}
