//! `fatlink dlink`, which takes nvcc's command line and stands in for `nvcc -dlink`.
//!
//! It links the device code of objects from `nvcc -rdc=true`. The output is a host object that holds the linked fat
//! binary and registers it. There is no host link: the user adds that object to a later one.
//!
//! A *module* is one compilation by `nvcc -rdc=true`. A *unit* is one object with its device code. It holds one module,
//! or several if `ld -r` has merged objects.
//!
//! A *fat binary* is a container with the linked device code (the *image*) for each GPU. [`dlink`] checks nvcc's
//! options, and [`link`] then runs the `DevicePipeline`, which makes the images, and writes the object.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use foldhash::HashSet;

use super::{Modules, NvccLine, flags, inputs, modules_in, modules_linked_by};
use crate::{
    base::{Arena, Error, ErrorKind, Observer, OffloadKind, Origin, Result, Target, machine::ObjectFormat, sys::files},
    format::host::{
        archive::File,
        nvcc,
        read::{self, FileKind},
    },
    link::{
        Log, Options,
        device_pipeline::{CommandSource, DevicePipeline},
        register,
        units::{
            self, ProgramUnits,
            unit::{Unit, UnitSource},
        },
    },
    linkers::{
        inputs::is_ordinary,
        line::{Flavor, LinkLine},
    },
    registration::{self, Registration, RegistrationPurpose, RegistrationRequest},
};

/// The options that make nvcc write something other than the object of a device link.
const OTHER_OUTPUTS: [&str; 21] = [
    "cuda",
    "cubin",
    "fatbin",
    "ptx",
    "optix-ir",
    "ltoir",
    "tilebc",
    "tilecubin",
    "tilefatbin",
    "preprocess",
    "generate-dependencies",
    "generate-nonsystem-dependencies",
    "compile",
    "device-c",
    "device-w",
    "lib",
    "run",
    "clean-targets",
    "list-gpu-code",
    "list-gpu-arch",
    "version",
];
/// The options that change the code which nvcc makes of a PTX file on its line.
const FOR_PTXAS: [&str; 9] = [
    "maxrregcount",
    "ptxas-options",
    "device-debug",
    "generate-line-info",
    "fmad",
    "Ofast-compile",
    "entries",
    "extensible-whole-program",
    "device-stack-protector",
];
/// The options with which nvcc accepts options that it does not know.
const FORWARDING: [&str; 3] =
    ["forward-unknown-to-host-compiler", "forward-unknown-to-host-linker", "forward-unknown-opts"];

/// Makes the device link that `nvcc -dlink` makes for these arguments.
pub(crate) fn dlink(options: &Options, args: &[OsString], observer: Observer<'_>) -> Result<()> {
    let nvcc_line = NvccLine::with_variables(args);
    refuse_other_work(&nvcc_line, options)?;
    let line = as_link_line(&nvcc_line);
    let inputs = inputs::files(&nvcc_line, &options.hints(&line));
    let hides_symbols = nvcc_line.passed_on("compiler-options").iter().any(|arg| arg == "-fvisibility=hidden");
    let options = &options_of(options, nvcc_line, &inputs)?;
    crate::link::in_session(options, observer, |options, observer| {
        link(options, &line, &inputs, hides_symbols, Log::new(options, &line, observer))
    })
}

/// Fails if the command line asks for anything but a device link that fatlink can make exactly as nvcc would.
fn refuse_other_work(line: &NvccLine, options: &Options) -> Result<()> {
    if let Some(name) = OTHER_OUTPUTS.into_iter().find(|name| line.has(name)) {
        return Err(flags::refusal(&format!("--{name}")));
    }
    let forwards_unknown = FORWARDING.iter().any(|name| line.has(name));
    flags::refuse_unread_file(line)?;
    if !forwards_unknown && let Some(arg) = line.unknown.first() {
        return Err(Error::usage(format!("`{}` is not an option of nvcc, or lacks its value", arg.display()))
            .help("correct it, or take it off the line"));
    }
    let ptx = line.files.iter().find(|path| path.extension() == Some(OsStr::new("ptx")));
    if let Some((ptx, name)) = ptx.zip(FOR_PTXAS.into_iter().find(|name| line.has(name))) {
        return Err(Error::unsupported(format!("fatlink dlink cannot compile PTX with nvcc's --{name}"))
            .within(&Origin::file(ptx))
            .help("compile it with nvcc -rdc=true -fatbin first, and name that file"));
    }
    if options.emit_images.is_some() || options.reproduce.is_some() {
        return Err(Error::usage("fatlink dlink has no --emit-images and no --reproduce")
            .help("use them on a link of the same objects that has no dlink step"));
    }
    if line.files.is_empty() && !line.has("library") {
        return Err(Error::usage("no input files").help("write fatlink dlink -arch=sm_80 a.o b.o -o dlink.o"));
    }
    Ok(())
}

/// fatlink's options with nvcc's applied to them.
fn options_of(options: &Options, line: NvccLine, inputs: &[PathBuf]) -> Result<Options> {
    let mut options = options.clone();
    options.dry_run |= line.has("dryrun");
    options.save_temps |= line.has("keep") || line.has("save-temps");
    if options.choice.named_gpus.is_empty() {
        let names = line.gpus();
        // A list with one of these words names no GPU, so the link is for whatever the objects were compiled for.
        let stands_for_gpus = |name: &String| ["native", "all", "all-major"].contains(&name.as_str());
        if !names.iter().any(stands_for_gpus) {
            let gpu =
                |name: &String| Target::from_arch(name).ok_or_else(|| Error::usage(format!("`{name}` is no GPU")));
            options.choice.named_gpus = names.iter().map(gpu).collect::<Result<_>>()?;
        }
    }
    flags::with_line(&options, line, inputs)
}

/// A host linker's line with nvcc's output file and library folders, which are all that the stages need of such a line.
fn as_link_line(line: &NvccLine) -> LinkLine {
    let folder = Path::new(line.values("output-directory").last().unwrap_or_default());
    let output = line.values("output-file").last().map_or_else(|| folder.join("a_dlink.o"), PathBuf::from);
    let mut args = vec!["-o".into(), output.into_os_string()];
    args.extend(line.items("library-path").flat_map(|folder| ["-L".into(), folder]));
    LinkLine::new(args, Flavor::Gnu)
}

/// Runs the stages from reading the inputs to writing the object. If the inputs have no module to link, the object
/// registers nothing. With `hides_symbols`, its `__cudaRegisterLinkedBinary_ID` functions are not exported.
fn link(options: &Options, line: &LinkLine, inputs: &[PathBuf], hides_symbols: bool, log: Log<'_>) -> Result<()> {
    let arena = &Arena::default();
    log.stage("scan");
    let mut objects = Vec::new();
    for path in inputs {
        refuse_other_input(path, arena)?;
        objects.extend(units::read::files_in(path, arena)?);
    }
    let program = ProgramUnits::of_objects(unlinked_units(&objects, arena)?, &objects, options, line)?;

    let scratch = &options.scratch(&line.output())?;
    let runner = &options.runner(scratch, log.observer)?;
    let hints = &options.hints(line);
    let mut registrations = Vec::new();
    let mut variable_records = Vec::new();
    if program.units.iter().any(Unit::is_from_nvcc) {
        let pipeline = DevicePipeline {
            options,
            line,
            hints,
            units: &program.units,
            host: None,
            runtimes: &[],
            separately_linked: &[],
            commands: CommandSource::Chosen(&program.machine),
            record_name: line.output(),
            runner,
            arena,
            log,
        };
        let linked = pipeline.run()?;
        if options.dry_run {
            return Ok(());
        }
        if linked.images.is_empty() {
            return Err(Error::new(ErrorKind::Check, "no GPU is left to link for")
                .help("name one that the objects were compiled for"));
        }
        registrations.push(Registration {
            kind: OffloadKind::Cuda,
            binaries: register::fat_binaries(options, &program, &linked, OffloadKind::Cuda)?,
            entries: Vec::new(),
            old_driver_symbols: Vec::new(),
            nvcc_modules: linked.nvcc.to_register(&program.units, &Modules::default()),
        });
        variable_records = linked.variable_records;
    } else if options.dry_run {
        return Ok(());
    }

    log.stage("register");
    let request = RegistrationRequest {
        machine: program.machine.clone(),
        purpose: RegistrationPurpose::NvccDeviceLink,
        registrations,
        variable_records,
    };
    let plan = registration::plan(&request)?;
    let mut object = register::object(&plan, &request.machine, hints, runner, arena)?;
    if !hides_symbols && program.machine.format == ObjectFormat::Elf {
        object = nvcc::with_modules_exported(object.joined().into_owned())?.into();
    }
    files::write_atomically(&line.output(), |out| object.write_to(out))
}

/// Fails if the file is no object, library or device code, such as a source file that nvcc would compile.
fn refuse_other_input(path: &Path, arena: &Arena) -> Result<()> {
    let bytes = arena.map(path)?;
    // A shared library may be a linker script.
    let is_script = path.extension() == Some(OsStr::new("so"));
    if read::identify(bytes) != FileKind::Other || is_script || units::read::is_device_only(bytes) {
        return Ok(());
    }
    Err(Error::unsupported("this is no object, library or device code")
        .within(&Origin::file(path))
        .help("if it is a source file, compile it with nvcc -dc first"))
}

/// The units to link: nvcc's modules whose device link is not among the inputs, and files of bare device code. Like
/// nvlink, it leaves clang's objects to the final link.
fn unlinked_units<'a>(objects: &[File<'a>], arena: &'a Arena) -> Result<Vec<Unit<'a>>> {
    let mut linked_modules = HashSet::default();
    for (_, bytes) in objects.iter().filter(|(_, bytes)| !is_ordinary(bytes)) {
        linked_modules.extend(modules_linked_by(&read::symbols(bytes).unwrap_or_default()));
    }
    let is_unlinked = |unit: &Unit<'a>| modules_in(&unit.host_symbols).any(|id| !linked_modules.contains(id));
    let mut units = units::read::all(objects, UnitSource::Host, arena)?;
    units.retain(|unit| is_unlinked(unit) || units::read::is_device_only(unit.bytes));
    // The host linker loads no member that is a copy of an object which it has already.
    let mut seen = HashSet::default();
    units.retain(|unit| seen.insert(unit.bytes) || unit.origin.member().is_none());
    Ok(units)
}
