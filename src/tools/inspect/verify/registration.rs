//! Whether a host file registers its device code, and which kernels it expects there.
//!
//! A link with no offload wrapper succeeds: the linker drops the device code and keeps the host's side. What is left to
//! show the mistake is the table of entries, or after `--gc-sections` the launch code.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{Opened, examine::Examination, records};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Result},
    format::{
        host::read::{self, FileKind, LinkedNames, SectionRole},
        images::ImagePlace,
        payload::names,
    },
    tools::loading::Inventory,
};

const STUB_MARK: &str = "__device_stub__";
const RELINK: &str = "link through fatlink: run `fatlink setup DIR`, and add `-B DIR` to the link command";

struct Runtime {
    kind: OffloadKind,
    register: &'static [u8],
    /// What only the host side of a kernel calls.
    launch: &'static [u8],
    /// How the name of the section with the fat binaries' descriptors starts, even when cut to eight bytes.
    descriptors: &'static [&'static [u8]],
}

const RUNTIMES: [Runtime; 3] = [
    Runtime {
        kind: OffloadKind::OpenMp,
        register: b"__tgt_register_lib",
        launch: b"__tgt_target_kernel",
        descriptors: &[],
    },
    Runtime {
        kind: OffloadKind::Cuda,
        register: b"__cudaRegisterFatBinary",
        launch: b"__cudaPopCallConfiguration",
        descriptors: &[b".nvFatBi", b"__NV_CUDA,__fatbin"],
    },
    Runtime {
        kind: OffloadKind::Hip,
        register: b"__hipRegisterFatBinary",
        launch: b"__hipPopCallConfiguration",
        descriptors: &[b".hipFatB", b"__HIP,__fatbin"],
    },
];

/// What only a device link defines, for objects of `nvcc -rdc` and of HIP's old driver.
const DEVICE_LINK_SYMBOLS: [&[u8]; 2] = [b"__cudaRegisterLinkedBinary_", b"__hip_fatbin"];

/// A kernel or variable that the host expects in the device code.
pub(super) struct Registered {
    pub(super) name: Box<[u8]>,
    pub(super) kind: OffloadKind,
    pub(super) is_kernel: bool,
}

impl Registered {
    pub(super) fn is_in(&self, image: &Opened) -> bool {
        image.kind.is_none_or(|kind| kind == self.kind) && image.may_define(&self.name)
    }
}

/// Reports what is wrong with the registration, and gives what the host registers. The images that neither a runtime nor a
/// later link would get are marked as not reached.
pub(super) fn check<'a>(
    host: &'a [u8],
    inventory: &Inventory<'_, '_>,
    images: &mut [Opened],
    arena: &'a Arena,
    examination: &mut Examination<'_, '_>,
) -> Result<Vec<Registered>> {
    let mut seen = HashSet::default();
    let entries = read::all_entries(host, arena)?
        .into_iter()
        .filter(|entry| entry.needs_device_symbol() && seen.insert(entry.name));
    let registered = entries.filter_map(|entry| {
        Some(Registered { name: entry.name.into(), kind: entry.kind?, is_kernel: entry.is_kernel() })
    });
    let mut registered: Vec<_> = registered.collect();
    if !matches!(read::identify(host), FileKind::Executable | FileKind::SharedLibrary) {
        // An object's code may be registered by another object.
        records::check(host, &BTreeSet::new(), inventory, images, arena, examination)?;
        return Ok(registered);
    }
    // Some linkers copy the unlinked code into the program, where nothing loads it.
    for image in images.iter_mut() {
        image.is_reached = matches!(image.role, SectionRole::Finished | SectionRole::NvccRelocatable);
    }
    let names = read::names(host)?;
    if let Some(symbol) =
        names.imported.iter().find(|name| DEVICE_LINK_SYMBOLS.iter().any(|start| name.starts_with(start)))
    {
        let symbol = String::from_utf8_lossy(symbol);
        examination.problem(Diagnostic::new(format!("linked with no device link: {symbol} is undefined")).help(RELINK));
    }
    let stubs = stub_kernels(&names);
    let mut is_reported = RUNTIMES.iter().any(|runtime| inventory.is_registered_without_code(runtime.kind));
    let mut kinds = BTreeSet::new();
    for runtime in &RUNTIMES {
        let has_entries = registered.iter().any(|entry| entry.kind == runtime.kind);
        let own: Vec<_> = images
            .iter()
            .filter(|image| image.role == SectionRole::Finished && image.kind == Some(runtime.kind))
            .collect();
        if !own.is_empty() {
            kinds.extend(runtime.check_registered(&names, &own, has_entries, examination).then_some(runtime.kind));
        } else if (has_entries || names.imported.contains(&runtime.launch))
            && !inventory.is_registered_without_code(runtime.kind)
        {
            examination.problem(no_wrapper(&format!("{} kernels or variables", runtime.kind)));
            registered.retain(|entry| entry.kind != runtime.kind);
            is_reported = true;
        }
    }
    let has_regions = names.defined.iter().any(|name| name.ends_with(b".region_id"));
    if !images.iter().any(|image| image.is_reached) && !is_reported && (has_regions || !stubs.is_empty()) {
        examination.problem(no_wrapper("kernels"));
    }
    records::check(host, &kinds, inventory, images, arena, examination)?;
    examination.verdict.registered.extend(kinds);
    if !images.iter().any(|image| image.is_reached && image.kind == Some(OffloadKind::Cuda)) {
        add_hip_stubs(stubs, images, &mut registered);
    }
    Ok(registered)
}

fn no_wrapper(what: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "linked with no offload wrapper: the host code has {what}, but no device code is registered"
    ))
    .help(RELINK)
}

impl Runtime {
    /// Whether the file is seen to call the runtime's registration function.
    fn check_registered(
        &self,
        names: &LinkedNames<'_>,
        images: &[&Opened],
        has_entries: bool,
        examination: &mut Examination<'_, '_>,
    ) -> bool {
        let kind = self.kind;
        let has = |name| names.imported.contains(&name) || names.defined.contains(&name);
        let has_descriptors =
            self.descriptors.iter().any(|start| names.sections.iter().any(|name| name.starts_with(start)));
        // A runtime that is linked statically may have been stripped of its names.
        let launch_is_imported = names.imported.contains(&self.launch);
        let is_registered = has(self.register) || (has_descriptors && !launch_is_imported);
        let is_optional = !has_entries && !launch_is_imported;
        if !is_registered && is_optional && images.iter().all(|image| image.place == ImagePlace::Searched) {
            // The program loads these by hand.
            return false;
        } else if !is_registered && names.is_stripped && !launch_is_imported {
            examination.warning(Diagnostic::new(format!(
                "the file is stripped, so its registration with {kind} could not be checked"
            )));
        } else if !is_registered {
            let function = String::from_utf8_lossy(self.register);
            examination.problem(
                Diagnostic::new(format!("the {kind} device code is never registered: nothing calls {function}"))
                    .help(RELINK),
            );
            return false;
        }
        // Only OpenMP always registers through a table. A file with no section headers hides it.
        let has_regions = || images.iter().flat_map(|image| &image.kernels).any(|name| names::is_target_region(name));
        if kind == OffloadKind::OpenMp
            && !has_entries
            && has(self.launch)
            && !names.sections.is_empty()
            && has_regions()
        {
            examination.problem(
                Diagnostic::new(
                    "the linker has dropped the table of offload entries, so no target region is registered",
                )
                .help(RELINK),
            );
        }
        is_registered
    }
}

/// The kernels that have a launch stub in the symbol table, by their readable names.
fn stub_kernels(names: &LinkedNames<'_>) -> Vec<String> {
    let finder = memchr::memmem::Finder::new(STUB_MARK);
    // A dot marks a copy that the optimiser made, a dollar mold's entry in the PLT, and a question mark Microsoft's mangling.
    let stubs = names
        .defined
        .iter()
        .filter(|name| finder.find(name).is_some() && !name.iter().any(|byte| b".$?".contains(byte)));
    let readable = stubs.map(|name| names::readable(name)).filter(|name| !name.starts_with("_Z"));
    let mut kernels: Vec<_> = readable.map(|name| name.replacen(STUB_MARK, "", 1)).collect();
    kernels.sort();
    kernels.dedup();
    kernels
}

/// HIP's old driver and whole-program compilation register kernels by code, not by a table. The stubs name them.
fn add_hip_stubs(stubs: Vec<String>, images: &[Opened], registered: &mut Vec<Registered>) {
    let kind = OffloadKind::Hip;
    let images: Vec<_> = images.iter().filter(|image| image.is_reached && image.kind == Some(kind)).collect();
    if stubs.is_empty() || images.is_empty() || images.iter().any(|image| image.names.is_none()) {
        return;
    }
    let in_table: HashSet<_> = registered.iter().map(|entry| names::readable(&entry.name)).collect();
    let symbols: HashSet<_> = images.iter().flat_map(|image| &image.kernels).collect();
    let mut on_device: HashMap<String, &[u8]> = HashMap::default();
    for symbol in symbols {
        on_device.entry(names::readable(symbol)).and_modify(|known| *known = (*known).min(symbol)).or_insert(symbol);
    }
    for stub in stubs.iter().filter(|stub| !in_table.contains(*stub)) {
        let name = on_device.get(stub).copied().unwrap_or(stub.as_bytes());
        registered.push(Registered { name: name.into(), kind, is_kernel: true });
    }
}
