//! Works out the command that `--reproduce` captures, and the environment variables that go with it. The *replay* is
//! the later run of that command from the captured files, perhaps on another machine.
//!
//! `reproduce/mod.rs` calls [`CapturedCommand::new`], and writes the result into the tar file of a bug report.
//! *Private* arguments, which `private.rs` removes, are credentials and the options that concern only this machine. The
//! rest are *public*.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{self, Path, PathBuf},
};

use super::private;
use crate::{
    backend::variables,
    base::{Arena, Result, text},
    link::{
        Options,
        driver::{self, Clang},
        nvcc,
        settings::{OptionContext, SETTINGS},
        targets,
    },
    linkers::{
        inputs::expand_response_files,
        line::{Flavor, LinkLine},
    },
};

/// The program that the replay starts.
pub(super) enum ReplayEntryPoint {
    /// The replay runs `fatlink link`.
    Subcommand,
    /// The replay runs fatlink under the name of this tool, such as `ld`.
    ToolName(OsString),
    /// The replay runs this compiler driver, which finds fatlink under the names of its tools.
    Driver(PathBuf),
}

/// A link as it was asked for, without anything private.
pub(super) struct CapturedCommand {
    pub(super) entry: ReplayEntryPoint,
    /// The program's arguments, with each response file replaced by its content.
    pub(super) args: Vec<OsString>,
    /// The syntax of the linker's arguments: GNU's, Apple's or Microsoft's.
    pub(super) flavor: Flavor,
    /// The environment variables that the replay sets, each with its value.
    pub(super) variables: Vec<(String, OsString)>,
    /// The files that the link has found by searching.
    pub(super) files: Vec<PathBuf>,
}

impl CapturedCommand {
    /// Captures the command of the current link. `files` are the files that the link has found by searching.
    pub(super) fn new(options: &Options, line: &LinkLine, files: Vec<PathBuf>) -> Result<Self> {
        if let Some(clang) = options.old_hip_driver().filter(|clang| clang.links_relocatable_hip()) {
            return Ok(Self::of_old_hip_driver(clang));
        }

        // A link that was started through fatlink's Rust API has no command line of its own (`invocation`), and is
        // replayed as `fatlink link`.
        let as_subcommand = || [&["fatlink", "link", "--"].map(OsString::from), line.args()].concat();
        let invocation = options.invocation.clone().unwrap_or_else(as_subcommand);
        let mut args = expand_response_files(&invocation, line.flavor())?;
        let name = Path::new(&args.remove(0)).file_name().unwrap_or_default().to_owned();
        // With `-B`, clang names the linker inside the folder from `fatlink setup`, which exists only on this machine.
        for arg in args.iter_mut().filter(|arg| arg.as_encoded_bytes().starts_with(b"--linker-path=")) {
            *arg = "--linker-path=".into();
            arg.push(options.linker.as_deref().unwrap_or("fatlink".as_ref()));
        }
        let is_subcommand = args.first().is_some_and(|arg| arg == "link");
        let (entry, context) = if is_subcommand {
            (ReplayEntryPoint::Subcommand, OptionContext::Alone)
        } else {
            (ReplayEntryPoint::ToolName(name), OptionContext::LinkerLine)
        };

        let variables = replay_variables(options, line);
        Ok(Self { entry, args: private::public_args(&args, context), flavor: line.flavor(), variables, files })
    }

    /// Captures the whole command of HIP's old driver (clang without `--offload-new-driver`). That driver starts
    /// fatlink once for each GPU and once for the host. Each of those runs captures the same command, so it does not
    /// matter which is the last.
    fn of_old_hip_driver(clang: &Clang) -> Self {
        let mut args = clang.args.clone();
        // The `-B` options that lead to fatlink are removed, since the replay adds its own.
        let fatlink_prefixes: Vec<_> = clang.prefixes().filter(|(folder, _)| driver::has_our_lld(folder)).collect();
        for (_, range) in fatlink_prefixes.into_iter().rev() {
            args.drain(range);
        }
        // The driver keeps the name that it was started under, which decides whether it links as C or as C++.
        let name = PathBuf::from(clang.process.name());
        let is_path = name.components().count() > 1;
        let program = if is_path { path::absolute(&name).unwrap_or(name) } else { name };
        let args = private::public_args(&with_linkers_files_read(args), OptionContext::LinkerLine);
        // The inputs are looked for among the public arguments only, so that the value of a private option, such as the
        // file with the cache's token, is not captured as an input.
        let files = Clang { args: args.clone(), ..clang.clone() }.input_files(&Arena::default());
        Self {
            entry: ReplayEntryPoint::Driver(program),
            args,
            flavor: Flavor::Gnu,
            variables: known_variables(),
            files,
        }
    }

    /// The name of the program that was run, as the capture shows it.
    pub(super) fn program(&self) -> &OsStr {
        match &self.entry {
            ReplayEntryPoint::Subcommand => "fatlink".as_ref(),
            ReplayEntryPoint::ToolName(name) => name,
            ReplayEntryPoint::Driver(program) => program.as_ref(),
        }
    }
}

/// The variables for a replay that runs fatlink directly. Such a replay has no compiler driver to take the GPUs and
/// nvcc's options from, so variables carry those too.
fn replay_variables(options: &Options, line: &LinkLine) -> Vec<(String, OsString)> {
    let mut variables = known_variables();
    let gpus: Vec<String> = targets::named_gpus(options).iter().map(ToString::to_string).collect();
    if options.choice.named_gpus.is_empty() && !gpus.is_empty() {
        variables.push(("FATLINK_OFFLOAD_ARCH".to_owned(), gpus.join(",").into()));
    }
    let nvcc_flags = nvcc::flags::of_driver(&options.hints(line));
    if !nvcc_flags.is_empty() {
        const NAME: &str = "FATLINK_NVCC_FLAGS";
        let index = variables.iter().position(|(name, _)| name == NAME);
        let users_flags = index.map(|index| variables.remove(index).1).unwrap_or_default();
        let flags = format!("{} {}", text::shell_line(nvcc_flags), users_flags.display());
        variables.push((NAME.to_owned(), flags.into()));
    }
    variables
}

/// Replaces each response file that the driver passes on unread (`-Wl,@FILE`) by its content. If the file were captured
/// as it is, it would keep any private options in it.
fn with_linkers_files_read(args: Vec<OsString>) -> Vec<OsString> {
    let read = |arg: OsString| match driver::linker_list(&arg) {
        Some(items) if items.iter().any(|item| item.as_encoded_bytes().starts_with(b"@")) => {
            private::passed_to_linker(driver::with_response_files(items))
        }
        _ => vec![arg],
    };
    args.into_iter().flat_map(read).collect()
}

/// The environment variables that are set and that affect a link: fatlink's own, except those that concern only this
/// machine, and those that the device tools are known to read. URLs in them lose their credentials.
fn known_variables() -> Vec<(String, OsString)> {
    let options = SETTINGS.iter().filter(|setting| !setting.is_local()).map(|setting| setting.variable());
    let names = options.chain(variables::KNOWN.iter().map(ToString::to_string));
    names.filter_map(|name| env::var_os(&name).map(|value| (name, private::without_credentials(&value)))).collect()
}
