//! Turns the options of each variant into its linker's command: the tools, their arguments, and the files that these
//! name.
//!
//! A *variant* is one device link, usually the only one for its target. Its *members* are the objects with device code
//! that fatlink picks for it later. A link calls [`commands`] with all its variants, and gets a [`DeviceCommand`] for
//! each. The *query* is a run of `clang -###`, and clang's *answer* is the linker's command that it prints. A *line* is
//! a command line.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{
    BackendRequest, BackendSetup, Linker, Variant,
    device_line::{DeviceLine, PLACEHOLDER},
    driver::{self, ClangAnswer, SortedOptions},
};
use crate::{
    base::{Error, ErrorKind, OffloadKind, Result},
    format::{
        container,
        host::{
            nvcc,
            read::{self, FileKind},
        },
    },
    jobs::{exec::Runner, job::Arg},
    linkers::{
        inputs,
        line::{
            Flavor,
            options::{self, Dialect, ParsedOption},
        },
    },
};

/// A device link before its members are known.
pub(crate) struct DeviceCommand {
    pub(crate) variant: Variant,
    /// The linker's arguments, and the files that they name.
    pub(crate) line: DeviceLine,
    /// The library with the device runtime, which a driver with no offload flags does not name.
    pub(crate) runtime: Option<PathBuf>,
    /// Whether the device runs in the host's process, as OpenMP's CPU device does, and so may call the host's
    /// libraries.
    pub(crate) is_in_process: bool,
    pub(super) linker: Box<dyn Linker>,
    /// The first object or static library that the options give to the linker itself, besides those of clang's own
    /// command.
    pub(super) machine_code: Option<PathBuf>,
}

impl DeviceCommand {
    /// Makes a command of the arguments that a driver has given to lld, with a placeholder for the device code. If the
    /// variant has options for clang, the command gains the LTO options that clang makes of them.
    pub(crate) fn given(
        setup: &BackendSetup<'_>,
        variant: &Variant,
        mut args: Vec<OsString>,
        runner: &Runner<'_>,
    ) -> Result<Self> {
        let request = request(setup, variant)?;
        if !request.options.compiler.is_empty() {
            let query = [driver::query(&request)?];
            let log = &runner.run(&query, setup.arena)?[0].log;
            let answer = driver::answer(log, &query[0].steps[0].program, variant)?;
            let is_for_lto = |option: &ParsedOption<'_>| {
                option.name.is_some_and(|name| name == "plugin-opt" || name.starts_with("lto-"))
            };
            let for_lto = options::split(&answer.args, Dialect::Device).filter(is_for_lto);
            args.extend(for_lto.flat_map(|option| option.args).cloned());
        }
        complete_command(&request, ClangAnswer { program: PathBuf::new(), args })
    }

    /// Whether the members alone decide which symbols are used: no option names one, and no other code is linked.
    pub(crate) fn resolves_plainly(&self) -> bool {
        let args: Vec<OsString> = self.line.before.iter().chain(&self.line.after).flatten().map(Arg::spelled).collect();
        self.machine_code.is_none() && !options::split(&args, Dialect::Device).any(|option| option.changes_resolution())
    }
}

/// Gathers what the back end for the variant's target needs to make its command.
fn request<'r>(setup: &'r BackendSetup<'r>, variant: &'r Variant) -> Result<BackendRequest<'r>> {
    Ok(BackendRequest {
        backend: super::backend_for(&variant.target)?,
        setup,
        variant,
        options: SortedOptions::of(variant, setup.driver),
    })
}

/// The command of each variant. All the queries to clang are run together.
pub(crate) fn commands(
    setup: &BackendSetup<'_>,
    variants: &[Variant],
    runner: &Runner<'_>,
) -> Result<Vec<DeviceCommand>> {
    let requests: Vec<BackendRequest<'_>> =
        variants.iter().map(|variant| request(setup, variant)).collect::<Result<_>>()?;
    let needs_clang = |request: &&BackendRequest<'_>| request.backend.needs_clang(request);
    let queries: Vec<_> = requests.iter().filter(needs_clang).map(driver::query).collect::<Result<_>>()?;
    let mut replies = runner.run(&queries, setup.arena)?.into_iter().zip(&queries);

    let mut commands = Vec::new();
    for request in &requests {
        let reply = if needs_clang(&request) { replies.next() } else { None };
        let answer = match reply {
            Some((result, query)) => driver::answer(&result.log, &query.steps[0].program, request.variant)?,
            None => ClangAnswer { program: PathBuf::new(), args: vec![PLACEHOLDER.into()] },
        };
        commands.push(complete_command(request, answer)?);
    }
    Ok(commands)
}

/// Completes clang's answer with the linker's own options, and finds the tools and the files that it names.
fn complete_command(request: &BackendRequest<'_>, mut answer: ClangAnswer) -> Result<DeviceCommand> {
    let &BackendRequest { backend, setup, variant, .. } = request;
    let is_in_process = backend.is_in_process();
    let files_from_clang = DeviceLine::parse(&answer.args, &[], is_in_process, |_| false).left;
    insert_linker_options(request, &mut answer.args)?;

    let folders = if is_in_process { Vec::new() } else { device_library_folders(request) };
    let mut line = DeviceLine::parse(&answer.args, &folders, is_in_process, |path| has_members(request, path));
    if let Some(name) = line.missing.first() {
        let message = format!("the device library -l{} was not found for {variant}", name.display());
        return Err(Error::new(ErrorKind::MissingTool, message).help(match name.to_str() {
            Some("ompdevice") => "this LLVM has no OpenMP runtime for GPUs; use one that has, or link with -nogpulib",
            _ => "name its folder with -Xoffload-linker -LDIR",
        }));
    }

    let linker = backend.linker(request, &answer, &mut line)?;
    let is_shared_library =
        |path: &Path| setup.arena.map(path).is_ok_and(|bytes| read::identify(bytes) == FileKind::SharedLibrary);
    let mut added_files = line.left.iter().filter(|path| !files_from_clang.contains(path));
    let machine_code = added_files.find(|path| !is_shared_library(path)).cloned();
    let runtime = find_runtime(variant.kind, &folders);
    Ok(DeviceCommand { variant: variant.clone(), line, runtime, is_in_process, linker, machine_code })
}

/// Puts the options that clang was not shown right after the device code, where libraries belong.
fn insert_linker_options(request: &BackendRequest<'_>, args: &mut Vec<OsString>) -> Result<()> {
    let mut added = inputs::expand_response_files(&request.options.linker, Flavor::Gnu)?;
    added.extend(request.backend.linker_options(request).into_iter().filter(|option| !args.contains(option)));
    let after_inputs = args.iter().position(|arg| arg == PLACEHOLDER).map_or(0, |index| index + 1);
    args.splice(after_inputs..after_inputs, added);
    Ok(())
}

/// The folders in which a GPU's libraries are looked for after those of `-L`: LLVM's, the vendor's and the host link's.
fn device_library_folders(request: &BackendRequest<'_>) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Ok(llvm) = &request.setup.llvm {
        let lib = llvm.prefix.join("lib");
        folders.extend([lib.join(request.variant.target.triple()), lib]);
    }
    folders.extend(request.backend.library_dirs(request));
    folders.extend_from_slice(&request.setup.hints.library_dirs);
    folders
}

/// Whether fatlink picks members from a file on the linker's line itself, rather than leaving the file to the linker.
fn has_members(request: &BackendRequest<'_>, path: &Path) -> bool {
    if request.backend.is_in_process() {
        // The files that clang names are plain host code, so only a line with further options needs a look.
        return !request.options.linker.is_empty() && (request.setup.has_device_code)(path);
    }
    request.setup.arena.map(path).is_ok_and(|bytes| {
        read::identify(bytes) != FileKind::Other || container::recognise(bytes).is_some() || nvcc::is_bare_input(bytes)
    })
}

/// The library with a language's device runtime, in the first of the folders that has one.
fn find_runtime(kind: OffloadKind, folders: &[PathBuf]) -> Option<PathBuf> {
    let names: &[&str] = match kind {
        OffloadKind::OpenMp => &["libompdevice.a", "libomptarget.devicertl.a"],
        OffloadKind::Cuda => &["libcudadevrt.a"],
        _ => &[],
    };
    folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))).find(|path| path.is_file())
}

/// Finds a program by its path or on `PATH`.
pub(super) fn absolute_program(program: &Path) -> Result<PathBuf> {
    which::which(program).map_err(|_| {
        let message = format!("{} was not found, and it is needed to link device code", program.display());
        Error::new(ErrorKind::MissingTool, message).help("`fatlink doctor` shows what is missing and how to install it")
    })
}
