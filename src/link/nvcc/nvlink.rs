//! What nvlink must be given to make the same image as under nvcc.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};

use crate::{
    backend::{Command, Input},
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

pub(super) fn keeps_everything(word: &OsStr) -> bool {
    word == KEEP_EVERYTHING || *word == KEEP_EVERYTHING[1..]
}

/// How one device link differs from a link of its members' images.
#[derive(Default)]
pub(in crate::link) struct Nvlink<'a> {
    pub(in crate::link) options: Vec<Arg>,
    /// For each member, the object to link in place of its image.
    objects: Vec<Option<&'a [u8]>>,
    /// The members of the device runtime that nvlink may add.
    pub(super) device_runtime: Vec<RuntimeMember<'a>>,
    /// The kernels and variables that nvlink drops unless nvcc's objects record a reference to them.
    pub(super) droppable: HashSet<&'a [u8]>,
}

/// A member of `libcudadevrt` that nvlink may take. What LTO-IR calls is unknown, so only the image tells whether it did.
pub(super) struct RuntimeMember<'a> {
    pub(super) archive: PathBuf,
    pub(super) modules: Vec<&'a [u8]>,
    /// What its device code defines.
    pub(super) names: Vec<&'a [u8]>,
}

impl<'a> Nvlink<'a> {
    /// Under LTO the device runtime leaves `members`, since nvlink is given all of it.
    pub(in crate::link) fn plan(
        command: &Command,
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
        let is_asked = options().any(|word| nvcc::asks_for_lto(&word));
        let is_told_to_keep = options().any(|word| keeps_everything(&word));
        let is_lto = is_asked || members.iter().any(|member| needs_lto(member, command));
        if is_lto {
            members.retain(|member| !member.unit.is_cuda_device_runtime());
        }
        let droppable = if is_told_to_keep { None } else { droppable(members, sources, arena) };
        let prunes = droppable.is_some();
        nvlink.droppable = droppable.unwrap_or_default();
        if is_lto {
            if !is_asked {
                nvlink.options.push(Arg::word("--dlto"));
            }
            if !prunes && !is_told_to_keep {
                nvlink.options.push(Arg::word(KEEP_EVERYTHING));
            }
            if let Some(archive) = &command.runtime {
                nvlink.options.push(Arg::path("", archive));
                nvlink.device_runtime = runtime_members(archive, arena)?;
            }
        }
        for member in members.iter().filter(|_| is_lto || prunes) {
            if member.unit.is_bare_library() {
                let is_alone = members.iter().filter(|other| other.unit.id == member.unit.id).count() == 1;
                if !is_alone && member.code.is_lto_ir {
                    return Err(Error::unsupported("nvlink reads only one of its LTO-IR images for a GPU")
                        .within(&member.unit.origin)
                        .help("name the files that it was made from instead"));
                }
                nvlink.objects.push(is_alone.then_some(member.unit.bytes));
                continue;
            }
            let is_one_module = member.unit.nvcc_modules().count() == 1;
            let part = if is_one_module { nvcc::device_part(member.unit.bytes)? } else { None };
            if part.is_none() && member.code.is_lto_ir {
                return Err(Error::unsupported("fatlink links nvcc's LTO-IR only from ELF objects")
                    .within(&member.unit.origin)
                    .help("compile without -dlto, or run nvcc -dlink -dlto first and add its object to the line"));
            }
            nvlink.objects.push(part.map(|part| arena.keep(part)));
        }
        Ok(nvlink)
    }

    /// Puts nvcc's objects in the place of their images. There is an input for each member.
    pub(in crate::link) fn replace_inputs(&self, inputs: &mut [Input<'_, 'a>]) {
        for (input, object) in inputs.iter_mut().zip(&self.objects) {
            input.bytes = object.unwrap_or(input.bytes);
        }
    }
}

/// nvlink reads only the first module of an object that `ld -r` merged. The images of the others can be given to it one
/// by one, but their LTO-IR cannot.
fn refuse_merged_lto_ir(members: &[DeviceMember<'_, '_>]) -> Result<()> {
    for own in members.chunk_by(|one, next| one.unit.id == next.unit.id) {
        let (unit, images) = (own[0].unit, own.iter().filter(|member| !member.code.is_lto_ir).count());
        let modules = unit.nvcc_modules().count();
        if modules > images.max(1) && unit.code.iter().any(|code| code.is_lto_ir) {
            return Err(Error::unsupported("nvlink cannot read the LTO-IR of objects that ld -r has merged")
                .within(&unit.origin)
                .help("link the objects themselves, or put them in a static library"));
        }
    }
    Ok(())
}

/// An object with both LTO-IR and a cubin leaves the choice to the link, as libraries do.
fn needs_lto(member: &DeviceMember<'_, '_>, command: &Command) -> bool {
    member.code.image.format() != ImageFormat::Cubin
        && member.unit.code.iter().any(|code| code.is_lto_ir && code.serves(&command.variant.target))
}

/// The kernels and variables that nvlink may drop, as it does for nvcc, or `None` if it must keep them all.
///
/// Only nvcc's relocatable objects record what they refer to, and a bare library has no host code. So everything stays if
/// any other input of the host names something or cannot be read, or if the output has users that this link does not know.
fn droppable<'a>(
    members: &[DeviceMember<'_, 'a>],
    sources: &DeviceCodeSources<'_, 'a>,
    arena: &'a Arena,
) -> Option<HashSet<&'a [u8]>> {
    let recorded: HashSet<UnitId> = members.iter().map(|member| member.unit.id).collect();
    // An object that `ld -r` merged is several members, but must reach nvlink once.
    let is_all_recorded = recorded.len() == members.len()
        && members.iter().all(|member| member.unit.is_from_nvcc() || member.unit.is_bare_library());
    if !is_all_recorded || has_unknown_users(sources.line) {
        return None;
    }

    let mut owners: HashMap<&[u8], &DeviceMember<'_, 'a>> = HashMap::default();
    for member in members {
        let symbols = if member.code.is_lto_ir { &member.unit.host_symbols } else { &member.symbols };
        // Other host code can reach a kernel or variable only through its symbol on the host.
        let is_on_host: HashSet<&[u8]> = member.unit.host_symbols.iter().map(|symbol| symbol.name).collect();
        let defined = symbols.iter().filter(|symbol| symbol.is_defined() && is_on_host.contains(symbol.name));
        owners.extend(defined.map(|symbol| (symbol.name, member)));
    }
    // `fatlink dlink` sees no more of the host than nvlink does, and has asked to keep everything where that would.
    let Some(HostInputs { selection, .. }) = sources.host else { return Some(owners.into_keys().collect()) };
    if !selection.inputs.unknown().is_empty() {
        return None;
    }
    // The symbols of LTO-IR are unknown, so most of those that were taken for them are ordinary host functions.
    let is_registered = |name: &[u8]| {
        owners.get(name).is_some_and(|member| !member.code.is_lto_ir || nvcc::may_register(member.unit.bytes, name))
    };

    let loaded = selection.loaded.iter().enumerate();
    let mut others = loaded.filter(|&(index, _)| !recorded.contains(&UnitId { source: UnitSource::Host, index }));
    let shared_libraries = selection.inputs.shared_libraries();
    let is_named = others.any(|(_, object)| names_one_of(object.bytes, is_registered))
        || shared_libraries.iter().any(|path| arena.map(path).map_or(true, |bytes| names_one_of(bytes, is_registered)))
        || selection.inputs.symbols_named_by_options().any(is_registered);
    (!is_named).then(|| owners.into_keys().collect())
}

fn has_unknown_users(line: &LinkLine) -> bool {
    let exports =
        EXPORTING_OPTIONS.iter().any(|option| line.has_flag(option)) || line.words().iter().any(|word| word == "-E");
    line.shared() || line.relocatable() || exports
}

/// Whether a host object or shared library refers to a symbol that `is_wanted`. One that cannot be read may.
pub(super) fn names_one_of(file: &[u8], is_wanted: impl Fn(&[u8]) -> bool) -> bool {
    let arena = Arena::default();
    let symbols = match read::identify(file) {
        read::FileKind::Object | read::FileKind::Bitcode => read::linker_symbols(file, &arena),
        _ => read::symbols(file),
    };
    symbols.map_or(true, |symbols| symbols.iter().any(|symbol| !symbol.is_defined() && is_wanted(symbol.name)))
}

fn runtime_members<'a>(path: &Path, arena: &'a Arena) -> Result<Vec<RuntimeMember<'a>>> {
    let read = |bytes: &'a [u8]| -> Result<RuntimeMember<'a>> {
        let is_module = |symbol: &Symbol<'_>| !symbol.is_defined() && symbol.name.starts_with(nvcc::REGISTER_MODULE);
        let modules = read::symbols(bytes)?.into_iter().filter(is_module).map(|symbol| symbol.name).collect();
        // One GPU's cubin has the names that matter, and the others need not be decompressed.
        let images = images::in_object(bytes, arena)?;
        let cubin = images.iter().find(|image| image.stored.format() == ImageFormat::Cubin);
        let symbols = cubin.map(|image| read::symbols(image.stored.bytes(arena)?)).transpose()?.unwrap_or_default();
        let names = symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak).map(|symbol| symbol.name);
        Ok(RuntimeMember { archive: path.to_owned(), modules, names: names.collect() })
    };
    let files = archive::files_in(&Origin::file(path), arena.map(path)?, arena)?;
    files.into_iter().map(|(origin, bytes)| read(bytes).map_err(|error| error.within(&origin))).collect()
}
