//! This file is the register stage of a link. It packs the linked *images* (the device code for each GPU) into fat
//! binaries, the containers that the GPU runtimes load. It then has [`crate::registration`] make the *registration
//! object*: a host object that holds the fat binaries and hands them to the runtimes when the program starts.
//!
//! `stages.rs` calls [`request`] and then [`write()`], and adds the object to the host link. `program` holds the
//! objects with device code (its *units*), and a `kind` is a language: OpenMP, CUDA or HIP. An `ObjectPlan` lists an
//! object's sections and symbols in no particular file format, and a `Machine` is the host's CPU and object format.

use std::{ffi::OsString, path::PathBuf};

use super::{
    HostInputs, LinkContext, Options,
    device::LinkedImages,
    units::{ProgramUnits, regions},
};
use crate::{
    backend::toolchain::{Hints, Llvm},
    base::{
        Arena, Image, OffloadKind, Pieces, Result,
        machine::{Machine, ObjectFormat},
        sys::files,
    },
    format::{
        container::{self, FatBinary, RuntimeFormat},
        host::write::{self, ObjectPlan},
    },
    jobs::exec::Runner,
    linkers::line::LinkLine,
    registration::{self, Registration, RegistrationPurpose, RegistrationRequest},
};

/// Writes the registration object into the scratch folder, and returns its path. A dry run writes nothing.
pub(super) fn write<'a>(
    request: &RegistrationRequest<'a>,
    host: &HostInputs<'a>,
    program: &ProgramUnits<'a>,
    link: &LinkContext<'_, 'a>,
    runner: &Runner<'_>,
) -> Result<PathBuf> {
    let path = link.scratch()?.path().join("fatlink-registration.o");
    if link.options.dry_run {
        return Ok(path);
    }
    let mut plan = registration::plan(request)?;
    if request.machine.format == ObjectFormat::Elf {
        // Listing a symbol in `keep` also gives it hidden visibility, which is the purpose here.
        plan.keep.extend(regions::symbols_to_hide(&program.units).into_iter().map(<[u8]>::to_vec));
    }
    let object = object(&plan, &request.machine, link.hints, runner, link.arena)?;
    let object =
        if link.line.relocatable() { object } else { host.nvcc.finish_registration(object, &program.units)? };
    files::write_atomically(&path, |out| object.write_to(out)).map(|()| path)
}

/// The bytes of a registration object. fatlink has the object's machine code stored for the common CPUs. For any other
/// CPU, clang compiles that code.
pub(super) fn object<'p>(
    plan: &'p ObjectPlan<'_>,
    machine: &Machine,
    hints: &Hints,
    runner: &Runner<'_>,
    arena: &'p Arena,
) -> Result<Pieces<'p>> {
    if plan.code.is_some() {
        return write::object(plan, machine);
    }
    let clang = Llvm::for_version(hints, None)?.tool("clang")?;
    let job = registration::compile_job(plan, machine, clang, arena)?;
    Ok(runner.run(&[job], arena)?[0].outputs[0].into())
}

/// Packs the linked images of one language into the containers that its runtime loads.
pub(super) fn fat_binaries<'a>(
    options: &Options,
    program: &ProgramUnits<'_>,
    linked: &LinkedImages<'a>,
    kind: OffloadKind,
) -> Result<Vec<FatBinary<'a>>> {
    let of_kind = linked.images.iter().filter(|(variant, _)| variant.kind == kind);
    let images: Vec<_> = of_kind.map(|&(ref variant, bytes)| Image { target: variant.target.clone(), bytes }).collect();
    let format = RuntimeFormat {
        host_triple: &program.machine.triple,
        llvm_major: program.llvm_major(Some(kind)),
        compress: options.compress,
        level: options.compression_level,
        fatbin_codec: options.nvcc.codec(&images),
    };
    container::for_runtime(kind, &images, &format)
}

/// Describes the registration object of this link, with one registration for each language that has images.
pub(super) fn request<'a>(
    options: &Options,
    line: &LinkLine,
    host: &HostInputs<'a>,
    program: &ProgramUnits<'a>,
    linked: &LinkedImages<'a>,
) -> Result<RegistrationRequest<'a>> {
    let has_images = |kind: &OffloadKind| linked.images.iter().any(|(variant, _)| variant.kind == *kind);
    let mut registrations = Vec::new();
    for kind in OffloadKind::LINKED.into_iter().filter(has_images) {
        let entries = program.units.iter().flat_map(|unit| &unit.entries);
        let units = program.units.iter().filter(|unit| unit.has_code_of(kind));
        registrations.push(Registration {
            kind,
            binaries: if options.dry_run { Vec::new() } else { fat_binaries(options, program, linked, kind)? },
            entries: entries.filter(|entry| entry.kind == Some(kind)).copied().collect(),
            old_driver_symbols: units.flat_map(|unit| unit.old_driver_symbols()).collect(),
            nvcc_modules: match kind {
                OffloadKind::Cuda => linked.nvcc.to_register(&program.units, &host.nvcc),
                _ => Vec::new(),
            },
        });
    }
    let purpose = if line.relocatable() {
        RegistrationPurpose::Relocatable
    } else {
        RegistrationPurpose::Link { host_size: program.host_size }
    };
    let variable_records = linked.variable_records.clone();
    Ok(RegistrationRequest { machine: program.machine.clone(), purpose, registrations, variable_records })
}

/// The arguments to append to the host linker's command line so that it keeps every offload entry, which is the
/// record that the compiler leaves for a kernel or device variable.
pub(super) fn linker_arguments(request: &RegistrationRequest<'_>, linker_is_lld: bool) -> Vec<OsString> {
    let has_entries = request.registrations.iter().any(|registration| !registration.entries.is_empty());
    // A template kernel that two objects use has a weak entry in each, which lld-link would reject as a duplicate.
    let is_needed = has_entries && linker_is_lld && request.machine.format == ObjectFormat::Msvc;
    if is_needed { vec!["/lld-allow-duplicate-weak".into()] } else { Vec::new() }
}
