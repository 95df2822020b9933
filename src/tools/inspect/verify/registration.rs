//! Checks that a host file registers its device code with a runtime, and finds which kernels the host expects there.
//!
//! A link with no offload wrapper succeeds: the linker drops the device code and keeps the host's side. What is left to
//! show the mistake is the table of offload entries, which names each kernel and device variable. After
//! `--gc-sections`, only the code that launches the kernels is left.
//!
//! The *offload wrapper* is `clang-linker-wrapper`, or fatlink in its place, which links the device code and registers
//! it. `verify` calls [`check`] for each host file, and the findings go to its `Examination`. A *finished* image is in
//! a section for the runtime, and not for a later link. HIP's *old driver* is clang without `--offload-new-driver`.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{OpenedImage, coverage::Registered, examine::Examination, records};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Result},
    format::{
        host::read::{self, FileKind, LinkedNames, SectionRole},
        images::ImagePlace,
        payload::names,
    },
    tools::loading::Inventory,
};

/// The text that the compiler puts into the name of a launch stub, which is the host function that starts a kernel.
const STUB_MARK: &str = "__device_stub__";
/// The advice for a file that was linked with no offload wrapper.
const RELINK_ADVICE: &str = "link through fatlink: run `fatlink setup DIR`, and add `-B DIR` to the link command";

/// The names by which a program's use of one runtime is recognised.
struct Runtime {
    kind: OffloadKind,
    /// The function that registers device code.
    register: &'static [u8],
    /// A function that only the host side of a kernel calls.
    launch: &'static [u8],
    /// The prefixes of the name of the section with the descriptors, which point the runtime at the fat binaries. They
    /// match even where COFF has cut the name to eight bytes.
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

/// The prefixes of the symbols that only a device link defines, for objects of `nvcc -rdc` and of HIP's old driver.
const DEVICE_LINK_SYMBOLS: [&[u8]; 2] = [b"__cudaRegisterLinkedBinary_", b"__hip_fatbin"];

/// Reports what is wrong with the registration, and returns what the host registers. The images that neither a runtime
/// nor a later link would get are marked as not reached.
pub(super) fn check<'a>(
    host: &'a [u8],
    inventory: &Inventory<'_, '_>,
    images: &mut [OpenedImage],
    arena: &'a Arena,
    examination: &mut Examination<'_, '_>,
) -> Result<Vec<Registered>> {
    let mut registered = registered_entries(host, arena)?;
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
        examination
            .problem(Diagnostic::new(format!("linked with no device link: {symbol} is undefined")).help(RELINK_ADVICE));
    }
    let stubs = stub_kernels(&names);
    // Missing device code is explained only once. An empty fat binary is explanation enough.
    let mut is_explained = RUNTIMES.iter().any(|runtime| inventory.is_registered_without_code(runtime.kind));
    let mut registered_kinds = BTreeSet::new();
    for runtime in &RUNTIMES {
        let has_entries = registered.iter().any(|entry| entry.kind == runtime.kind);
        let finished: Vec<_> = images
            .iter()
            .filter(|image| image.role == SectionRole::Finished && image.kind == Some(runtime.kind))
            .collect();
        if !finished.is_empty() {
            if runtime.check_registered(&names, &finished, has_entries, examination) {
                registered_kinds.insert(runtime.kind);
            }
        } else if (has_entries || names.imported.contains(&runtime.launch))
            && !inventory.is_registered_without_code(runtime.kind)
        {
            examination.problem(no_wrapper(&format!("{} kernels or variables", runtime.kind)));
            registered.retain(|entry| entry.kind != runtime.kind);
            is_explained = true;
        }
    }
    // Clang leaves a symbol that ends in `.region_id` for each OpenMP target region.
    let has_regions = names.defined.iter().any(|name| name.ends_with(b".region_id"));
    if !images.iter().any(|image| image.is_reached) && !is_explained && (has_regions || !stubs.is_empty()) {
        examination.problem(no_wrapper("kernels"));
    }
    records::check(host, &registered_kinds, inventory, images, arena, examination)?;
    examination.verdict.registered.extend(registered_kinds);
    if !images.iter().any(|image| image.is_reached && image.kind == Some(OffloadKind::Cuda)) {
        add_hip_stubs(stubs, images, &mut registered);
    }
    Ok(registered)
}

/// Returns the kernels and variables that the host's table of entries names, each once.
fn registered_entries<'a>(host: &'a [u8], arena: &'a Arena) -> Result<Vec<Registered>> {
    let mut seen = HashSet::default();
    let mut registered = Vec::new();
    for entry in read::all_entries(host, arena)? {
        if entry.needs_device_symbol()
            && seen.insert(entry.name)
            && let Some(kind) = entry.kind
        {
            registered.push(Registered { name: entry.name.into(), kind, is_kernel: entry.is_kernel() });
        }
    }
    Ok(registered)
}

fn no_wrapper(what: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "linked with no offload wrapper: the host code has {what}, but no device code is registered"
    ))
    .help(RELINK_ADVICE)
}

impl Runtime {
    /// Reports a file that has this runtime's images and does not register them. Returns whether the file is seen to
    /// register them.
    fn check_registered(
        &self,
        names: &LinkedNames<'_>,
        images: &[&OpenedImage],
        has_entries: bool,
        examination: &mut Examination<'_, '_>,
    ) -> bool {
        let kind = self.kind;
        let has_symbol = |name| names.imported.contains(&name) || names.defined.contains(&name);
        let has_descriptors =
            self.descriptors.iter().any(|start| names.sections.iter().any(|name| name.starts_with(start)));
        // A runtime that is linked statically may have been stripped of its names.
        let launch_is_imported = names.imported.contains(&self.launch);
        let is_registered = has_symbol(self.register) || (has_descriptors && !launch_is_imported);
        let is_optional = !has_entries && !launch_is_imported;
        if !is_registered && is_optional && images.iter().all(|image| image.place == ImagePlace::Searched) {
            // Images among the program's other data need no registration, since it can load them by hand.
            return false;
        } else if !is_registered && names.is_stripped && !launch_is_imported {
            examination.warning(Diagnostic::new(format!(
                "the file is stripped, so its registration with {kind} could not be checked"
            )));
        } else if !is_registered {
            let function = String::from_utf8_lossy(self.register);
            examination.problem(
                Diagnostic::new(format!("the {kind} device code is never registered: nothing calls {function}"))
                    .help(RELINK_ADVICE),
            );
            return false;
        }
        // Only OpenMP always registers through a table of entries. The table cannot be found in a file with no section
        // headers.
        let has_regions = || images.iter().flat_map(|image| &image.kernels).any(|name| names::is_target_region(name));
        if kind == OffloadKind::OpenMp
            && !has_entries
            && has_symbol(self.launch)
            && !names.sections.is_empty()
            && has_regions()
        {
            examination.problem(
                Diagnostic::new(
                    "the linker has dropped the table of offload entries, so no target region is registered",
                )
                .help(RELINK_ADVICE),
            );
        }
        is_registered
    }
}

/// Returns the readable names of the kernels that have a launch stub in the symbol table.
fn stub_kernels(names: &LinkedNames<'_>) -> Vec<String> {
    let finder = memchr::memmem::Finder::new(STUB_MARK);
    // Some symbols with the mark are passed over. A dot shows a copy that the optimiser made, a dollar shows mold's
    // entry in the PLT, and a question mark shows Microsoft's mangling.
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

/// Adds the HIP kernels that only their launch stubs name. HIP's old driver and whole-program compilation register
/// kernels by code, and not by a table.
fn add_hip_stubs(stubs: Vec<String>, images: &[OpenedImage], registered: &mut Vec<Registered>) {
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
