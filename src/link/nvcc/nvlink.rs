//! Works out what nvlink, NVIDIA's device linker, must be given so that it makes the same image as under nvcc.
//!
//! fatlink normally gives a device linker the bare images of the link's *members*, and nvlink needs more in two cases.
//! The first is LTO: nvlink reads nvcc's intermediate code (LTO-IR) only from the objects that hold it. The second is
//! *pruning*: nvcc's objects record which kernels and variables their host code refers to, and nvlink drops the others
//! if it is given those objects. Pruning is safe only if no other host code refers to what is dropped.
//!
//! A *unit* is one object with its device code.
//!
//! An *image* is device code for one GPU, such as a cubin, and is *bare* if no host object is around it. A member is
//! one image of a unit that the link takes. A *module* is one compilation by `nvcc -rdc=true`. `link/plan.rs` calls
//! [`Nvlink::plan`] for each device link, and applies the result to its options and inputs.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};

use crate::{
    backend::{DeviceCommand, DeviceInput},
    base::{Arena, Error, ImageFormat, Origin, Result, Symbol},
    format::{
        host::{archive, nvcc, read},
        images,
    },
    jobs::job::Arg,
    link::{
        HostInputs,
        members::{DeviceCodeSources, DeviceMember},
        units::unit::{UnitId, UnitSource},
    },
    linkers::line::LinkLine,
};

/// The host linker's options that let code outside the link find a program's symbols.
const EXPORTING_OPTIONS: [&str; 4] =
    ["export-dynamic", "export-dynamic-symbol", "export-dynamic-symbol-list", "dynamic-list"];

/// The option with which nvlink keeps the kernels and variables that no host code refers to.
pub(super) const KEEP_EVERYTHING: &str = "--ignore-host-info";

/// Whether the argument is [`KEEP_EVERYTHING`], with two dashes or with one.
pub(super) fn keeps_everything(arg: &OsStr) -> bool {
    arg == KEEP_EVERYTHING || *arg == KEEP_EVERYTHING[1..]
}

/// How one device link differs from a link of its members' bare images.
#[derive(Default)]
pub(in crate::link) struct Nvlink<'a> {
    /// The arguments to add to nvlink's line.
    pub(in crate::link) options: Vec<Arg>,
    /// For each member, the object that nvlink gets in the place of its image, if any. The list is empty if the link
    /// needs neither LTO nor pruning.
    objects: Vec<Option<&'a [u8]>>,
    /// The members of the device runtime that nvlink may add.
    pub(super) device_runtime: Vec<RuntimeMember<'a>>,
    /// The kernels and variables that nvlink drops unless nvcc's objects record a reference to them.
    pub(super) droppable: HashSet<&'a [u8]>,
}

/// A member of CUDA's device runtime (`libcudadevrt`) that nvlink may take. fatlink cannot see what LTO-IR calls, so
/// only the linked image tells whether nvlink took the member.
pub(super) struct RuntimeMember<'a> {
    /// The path of the library.
    pub(super) archive: PathBuf,
    /// The `__cudaRegisterLinkedBinary_ID` functions that the member's host code calls.
    pub(super) modules: Vec<&'a [u8]>,
    /// The strong symbols that the member's device code defines.
    pub(super) names: Vec<&'a [u8]>,
}

impl<'a> Nvlink<'a> {
    /// Plans the link of `command`. The plan is empty unless the link makes a cubin. Under LTO the members of the
    /// device runtime are removed from `members`, since nvlink is given that whole library.
    pub(in crate::link) fn plan(
        command: &DeviceCommand,
        members: &mut Vec<DeviceMember<'_, 'a>>,
        sources: &DeviceCodeSources<'_, 'a>,
        arena: &'a Arena,
    ) -> Result<Self> {
        let mut nvlink = Self::default();
        if command.variant.jit || command.variant.target.sm().is_none() {
            return Ok(nvlink);
        }
        refuse_merged_lto_ir(members)?;
        let options = || command.line.before.iter().chain(&command.line.after).flatten().map(Arg::spelled);
        let is_lto_requested = options().any(|arg| nvcc::asks_for_lto(&arg));
        let is_told_to_keep = options().any(|arg| keeps_everything(&arg));
        let is_lto = is_lto_requested || members.iter().any(|member| needs_lto(member, command));
        if is_lto {
            members.retain(|member| !member.unit.is_cuda_device_runtime());
        }
        let droppable = if is_told_to_keep { None } else { droppable(members, sources, arena) };
        let prunes = droppable.is_some();
        nvlink.droppable = droppable.unwrap_or_default();
        if is_lto {
            if !is_lto_requested {
                nvlink.options.push(Arg::literal("--dlto"));
            }
            if !prunes && !is_told_to_keep {
                nvlink.options.push(Arg::literal(KEEP_EVERYTHING));
            }
            if let Some(archive) = &command.runtime {
                nvlink.options.push(Arg::path("", archive));
                nvlink.device_runtime = runtime_members(archive, arena)?;
            }
        }
        if is_lto || prunes {
            for member in members.iter() {
                nvlink.objects.push(object_for(member, members, arena)?);
            }
        }
        Ok(nvlink)
    }

    /// Puts nvcc's objects in the place of their images. `inputs` has one element for each member, in the same order.
    pub(in crate::link) fn replace_inputs(&self, inputs: &mut [DeviceInput<'_, 'a>]) {
        for (input, object) in inputs.iter_mut().zip(&self.objects) {
            input.bytes = object.unwrap_or(input.bytes);
        }
    }
}

/// The object that nvlink gets in the place of the image of `member`, or `None` if it gets the image. LTO-IR that
/// cannot be given as an object is an error.
fn object_for<'a>(
    member: &DeviceMember<'_, 'a>,
    members: &[DeviceMember<'_, 'a>],
    arena: &'a Arena,
) -> Result<Option<&'a [u8]>> {
    if member.unit.is_bare_library() {
        // The file itself can stand for an image only if the link takes no other image of it.
        let is_alone = members.iter().filter(|other| other.unit.id == member.unit.id).count() == 1;
        if !is_alone && member.code.is_lto_ir {
            return Err(Error::unsupported("nvlink reads only one of its LTO-IR images for a GPU")
                .within(&member.unit.origin)
                .help("name the files that it was made from instead"));
        }
        return Ok(is_alone.then_some(member.unit.bytes));
    }
    // Only the object's device sections are passed, so that an edit to its host code leaves the link in the cache.
    let is_one_module = member.unit.nvcc_modules().count() == 1;
    let device_part = if is_one_module { nvcc::device_part(member.unit.bytes)? } else { None };
    if device_part.is_none() && member.code.is_lto_ir {
        return Err(Error::unsupported("fatlink links nvcc's LTO-IR only from ELF objects")
            .within(&member.unit.origin)
            .help("compile without -dlto, or run nvcc -dlink -dlto first and add its object to the line"));
    }
    Ok(device_part.map(|part| arena.keep(part)))
}

/// Fails if an object that `ld -r` has merged from several of nvcc's objects needs its LTO-IR. nvlink reads only the
/// first of the merged modules. The images of the others can be given to it one by one, but their LTO-IR cannot.
fn refuse_merged_lto_ir(members: &[DeviceMember<'_, '_>]) -> Result<()> {
    for of_one_unit in members.chunk_by(|member, next| member.unit.id == next.unit.id) {
        let unit = of_one_unit[0].unit;
        let images = of_one_unit.iter().filter(|member| !member.code.is_lto_ir).count();
        let modules = unit.nvcc_modules().count();
        if modules > images.max(1) && unit.code.iter().any(|code| code.is_lto_ir) {
            return Err(Error::unsupported("nvlink cannot read the LTO-IR of objects that ld -r has merged")
                .within(&unit.origin)
                .help("link the objects themselves, or put them in a static library"));
        }
    }
    Ok(())
}

/// Whether the member makes the link use LTO: its unit has LTO-IR for the target, and no cubin was chosen. An object
/// that has both, as libraries often do, leaves the choice to the link's options.
fn needs_lto(member: &DeviceMember<'_, '_>, command: &DeviceCommand) -> bool {
    member.code.image.format() != ImageFormat::Cubin
        && member.unit.code.iter().any(|code| code.is_lto_ir && code.serves(&command.variant.target))
}

/// The kernels and variables that nvlink may drop, as it does under nvcc, or `None` if it must keep them all.
///
/// Only nvcc's relocatable objects record what their host code refers to. Everything must therefore stay if another
/// input of the host link refers to a kernel or variable, if an input cannot be read, or if code outside this link can
/// use the output.
fn droppable<'a>(
    members: &[DeviceMember<'_, 'a>],
    sources: &DeviceCodeSources<'_, 'a>,
    arena: &'a Arena,
) -> Option<HashSet<&'a [u8]>> {
    let member_units: HashSet<UnitId> = members.iter().map(|member| member.unit.id).collect();
    // Every member must come from nvcc's object, or from a file with no host code. No object may be several members, as
    // it is after `ld -r`, since nvlink would get it twice.
    let is_all_recorded = member_units.len() == members.len()
        && members.iter().all(|member| member.unit.is_from_nvcc() || member.unit.is_bare_library());
    if !is_all_recorded || has_unknown_users(sources.line) {
        return None;
    }

    let mut definers: HashMap<&[u8], &DeviceMember<'_, 'a>> = HashMap::default();
    for member in members {
        let symbols = if member.code.is_lto_ir { &member.unit.host_symbols } else { &member.symbols };
        // Other host code can reach a kernel or variable only through its symbol on the host.
        let is_on_host: HashSet<&[u8]> = member.unit.host_symbols.iter().map(|symbol| symbol.name).collect();
        let defined = symbols.iter().filter(|symbol| symbol.is_defined() && is_on_host.contains(symbol.name));
        definers.extend(defined.map(|symbol| (symbol.name, member)));
    }
    // `fatlink dlink` has no host link, and so sees no more of the host than nvlink does. If its inputs hide their
    // references, it has already asked to keep everything.
    let Some(HostInputs { selection, .. }) = sources.host else { return Some(definers.into_keys().collect()) };
    if !selection.inputs.unknown().is_empty() {
        return None;
    }
    // The host's symbols stand in for those of LTO-IR, and most of them are ordinary host functions. Only those that
    // the object may register count.
    let is_registered = |name: &[u8]| {
        definers.get(name).is_some_and(|member| !member.code.is_lto_ir || nvcc::may_register(member.unit.bytes, name))
    };

    let loaded = selection.loaded.iter().enumerate();
    let mut others = loaded.filter(|&(index, _)| !member_units.contains(&UnitId { source: UnitSource::Host, index }));
    let shared_libraries = selection.inputs.shared_libraries();
    let is_named = others.any(|(_, object)| refers_to_any(object.bytes, is_registered))
        || shared_libraries
            .iter()
            .any(|path| arena.map(path).map_or(true, |bytes| refers_to_any(bytes, is_registered)))
        || selection.inputs.symbols_named_by_options().any(is_registered);
    (!is_named).then(|| definers.into_keys().collect())
}

/// Whether code outside this link can refer to the output's symbols.
fn has_unknown_users(line: &LinkLine) -> bool {
    let exports =
        EXPORTING_OPTIONS.iter().any(|option| line.has_flag(option)) || line.args().iter().any(|arg| arg == "-E");
    line.shared() || line.relocatable() || exports
}

/// Whether a host object or shared library refers to an undefined symbol that `is_wanted` accepts. A file that cannot
/// be read counts as doing so.
pub(super) fn refers_to_any(file: &[u8], is_wanted: impl Fn(&[u8]) -> bool) -> bool {
    let arena = Arena::default();
    let symbols = match read::identify(file) {
        read::FileKind::Object | read::FileKind::Bitcode => read::linker_symbols(file, &arena),
        _ => read::symbols(file),
    };
    symbols.map_or(true, |symbols| symbols.iter().any(|symbol| !symbol.is_defined() && is_wanted(symbol.name)))
}

/// Reads the members of the device runtime at `path`.
fn runtime_members<'a>(path: &Path, arena: &'a Arena) -> Result<Vec<RuntimeMember<'a>>> {
    let read = |bytes: &'a [u8]| -> Result<RuntimeMember<'a>> {
        let is_module = |symbol: &Symbol<'_>| !symbol.is_defined() && symbol.name.starts_with(nvcc::REGISTER_MODULE);
        let modules = read::symbols(bytes)?.into_iter().filter(is_module).map(|symbol| symbol.name).collect();
        // One GPU's cubin has all the names that matter, so the others are not decompressed.
        let images = images::in_object(bytes, arena)?;
        let cubin = images.iter().find(|image| image.stored.format() == ImageFormat::Cubin);
        let symbols = cubin.map(|image| read::symbols(image.stored.bytes(arena)?)).transpose()?.unwrap_or_default();
        let names = symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak).map(|symbol| symbol.name);
        Ok(RuntimeMember { archive: path.to_owned(), modules, names: names.collect() })
    };
    let files = archive::files_in(&Origin::file(path), arena.map(path)?, arena)?;
    files.into_iter().map(|(origin, bytes)| read(bytes).map_err(|error| error.within(&origin))).collect()
}
