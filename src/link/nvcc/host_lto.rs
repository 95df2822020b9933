//! Explains a host link that has failed because nvcc's objects were compiled with the host compiler's `-flto`.
//!
//! nvcc embeds each object's device code through top-level assembly, always under the name `fatbinData`. The host's LTO
//! puts the assembly of all objects into one file, so two such objects define the name twice. An LTO object with no
//! machine code also has no section in which a device link could find the device code.
//!
//! `link/host/linker.rs` calls [`host_lto_fault`] after the failure, and shows the result in place of its own error. A
//! *module* is one compilation by `nvcc -rdc=true`, which its symbols reveal.

use super::modules_in;
use crate::{
    base::{Arena, Diagnostic, Origin, text},
    format::host::{archive::File, read},
    link::{HostInputs, units},
    linkers::inputs::Inputs,
};

/// The fault to report for a failed host link, if nvcc's objects among its inputs were compiled with `-flto` in a way
/// that cannot work. If `host` is `None`, the loaded archive members are unknown, and only objects outside archives are
/// examined.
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
    let is_from_nvcc =
        |bytes: &'a [u8]| read::linker_symbols(bytes, arena).is_ok_and(|symbols| modules_in(&symbols).next().is_some());
    let lto_objects: Vec<&File<'a>> =
        objects.iter().filter(|(_, bytes)| read::is_lto(bytes) && is_from_nvcc(bytes)).collect();
    let hides_fatbin = |(_, bytes): &&File<'a>| read::device_sections(bytes, arena).is_ok_and(|all| all.is_empty());
    if lto_objects.len() < 2 && !lto_objects.iter().any(hides_fatbin) {
        return None;
    }
    let names: Vec<&Origin> = lto_objects.iter().map(|(origin, _)| origin).collect();
    let fault = Diagnostic::new(format!("nvcc has compiled the host code of {} with -flto", text::some_of(names)))
        .note("the host's LTO hides the device code of such objects, or defines `fatbinData` twice")
        .help(
            "compile .cu files with -Xcompiler -fno-lto; other files can keep -flto, and -dlto optimises device code",
        );
    Some(fault)
}
