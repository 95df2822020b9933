//! From options to the linker's command for each variant: the tools, their arguments, and the files that these name.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{
    Linker, Request, Setup, Variant,
    device_line::DeviceLine,
    driver::{self, Answer, PLACEHOLDER, SortedOptions},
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
            options::{self, Dialect, Opt},
        },
    },
};

/// A device link before its members are known.
pub(crate) struct Command {
    pub(crate) variant: Variant,
    pub(crate) line: DeviceLine,
    /// The device runtime, which a driver with no offload flags does not name.
    pub(crate) runtime: Option<PathBuf>,
    /// Whether the device may call the host's libraries.
    pub(crate) is_in_process: bool,
    pub(super) linker: Box<dyn Linker>,
    pub(super) machine_code: Option<PathBuf>,
}

impl Command {
    /// lld's command as a driver has given it, with a placeholder for the device code. It gains the options for LTO that
    /// clang makes of the variant's own.
    pub(crate) fn given(
        setup: &Setup<'_>,
        variant: &Variant,
        mut args: Vec<OsString>,
        runner: &Runner<'_>,
    ) -> Result<Self> {
        let request = request(setup, variant)?;
        if !request.words.compiler.is_empty() {
            let query = [driver::query(&request)?];
            let log = &runner.run(&query, setup.arena)?[0].log;
            let answer = driver::answer(log, &query[0].steps[0].program, variant)?;
            let is_for_lto =
                |option: &Opt<'_>| option.name.is_some_and(|name| name == "plugin-opt" || name.starts_with("lto-"));
            let for_lto = options::split(&answer.args, Dialect::Device).filter(is_for_lto);
            args.extend(for_lto.flat_map(|option| option.words).cloned());
        }
        read_command(&request, Answer { program: PathBuf::new(), args })
    }

    /// Whether the members alone decide which symbols are used: no option names one, and no other code is linked.
    pub(crate) fn resolves_plainly(&self) -> bool {
        let words: Vec<OsString> =
            self.line.before.iter().chain(&self.line.after).flatten().map(Arg::spelled).collect();
        self.machine_code.is_none()
            && !options::split(&words, Dialect::Device).any(|option| option.changes_resolution())
    }
}

fn request<'r>(setup: &'r Setup<'r>, variant: &'r Variant) -> Result<Request<'r>> {
    Ok(Request {
        backend: super::of(&variant.target)?,
        setup,
        variant,
        words: SortedOptions::of(variant, setup.driver),
    })
}

pub(crate) fn commands(setup: &Setup<'_>, variants: &[Variant], runner: &Runner<'_>) -> Result<Vec<Command>> {
    let requests: Vec<Request<'_>> = variants.iter().map(|variant| request(setup, variant)).collect::<Result<_>>()?;
    let asks = |request: &&Request<'_>| request.backend.needs_clang(request);
    let queries: Vec<_> = requests.iter().filter(asks).map(driver::query).collect::<Result<_>>()?;
    let mut answers = runner.run(&queries, setup.arena)?.into_iter().zip(&queries);
    let command = |request| match asks(&request).then(|| answers.next()).flatten() {
        Some((result, query)) => {
            read_command(request, driver::answer(&result.log, &query.steps[0].program, request.variant)?)
        }
        None => read_command(request, Answer { program: PathBuf::new(), args: vec![PLACEHOLDER.into()] }),
    };
    requests.iter().map(command).collect()
}

fn read_command(request: &Request<'_>, mut answer: Answer) -> Result<Command> {
    let args = &mut answer.args;
    let &Request { backend, setup, variant, ref words } = request;
    let is_in_process = backend.is_in_process();
    let standard = DeviceLine::parse(args, &[], is_in_process, |_| false).left;
    let mut own = inputs::expand_response_files(&words.linker, Flavor::Gnu)?;
    own.extend(backend.linker_options(request).into_iter().filter(|option| !args.contains(option)));
    let after_inputs = args.iter().position(|word| word == PLACEHOLDER).map_or(0, |index| index + 1);
    args.splice(after_inputs..after_inputs, own);

    let mut folders: Vec<PathBuf> = Vec::new();
    if !is_in_process {
        let lib = setup.llvm.iter().map(|llvm| llvm.prefix.join("lib"));
        folders.extend(lib.flat_map(|lib| [lib.join(variant.target.triple()), lib]));
        folders.extend(backend.library_dirs(request).into_iter().chain(setup.hints.library_dirs.clone()));
    }
    let holds = |path: &Path, test: fn(&[u8]) -> bool| setup.arena.map(path).is_ok_and(test);
    let is_ours = |path: &Path| match is_in_process {
        true => !words.linker.is_empty() && (setup.has_device_code)(path),
        false => holds(path, |bytes| {
            read::identify(bytes) != FileKind::Other
                || container::recognise(bytes).is_some()
                || nvcc::is_bare_input(bytes)
        }),
    };
    let mut line = DeviceLine::parse(args, &folders, is_in_process, is_ours);
    if let Some(name) = line.missing.first() {
        let message = format!("the device library -l{} was not found for {variant}", name.display());
        return Err(Error::new(ErrorKind::MissingTool, message).help(match name.to_str() {
            Some("ompdevice") => "this LLVM has no OpenMP runtime for GPUs; use one that has, or link with -nogpulib",
            _ => "name its folder with -Xoffload-linker -LDIR",
        }));
    }

    let linker = backend.linker(request, &answer, &mut line)?;
    let is_static = |path: &&PathBuf| !holds(path, |bytes| read::identify(bytes) == FileKind::SharedLibrary);
    let machine_code = line.left.iter().filter(|path| !standard.contains(path)).find(is_static).cloned();
    let runtime_names: &[&str] = match variant.kind {
        OffloadKind::OpenMp => &["libompdevice.a", "libomptarget.devicertl.a"],
        OffloadKind::Cuda => &["libcudadevrt.a"],
        _ => &[],
    };
    let mut runtimes = folders.iter().flat_map(|folder| runtime_names.iter().map(|name| folder.join(name)));
    let runtime = runtimes.find(|path| path.is_file());
    Ok(Command { variant: variant.clone(), line, runtime, is_in_process, linker, machine_code })
}

pub(super) fn absolute_program(program: &Path) -> Result<PathBuf> {
    which::which(program).map_err(|_| {
        let message = format!("{} was not found, and it is needed to link device code", program.display());
        Error::new(ErrorKind::MissingTool, message).help("`fatlink doctor` shows what is missing and how to install it")
    })
}
