//! The ways into a link: the commands `fatlink link` and `fatlink dlink`, and being started as the linker, as clang's
//! linker wrapper, or as the `lld` of HIP's old driver.
//!
//! Each way collects fatlink's options from the environment and from the arguments, and then calls the library. The
//! *line* is the linker's command line.
//!
//! HIP's *old driver* is clang without `--offload-new-driver`, which runs `lld` itself to link device code. A `Flavor`
//! is a linker's syntax: GNU's, Microsoft's or Apple's. A *rule for targets* is an option, such as `--offload`, that
//! changes which GPUs are linked for. A `Monitor` prints a link's messages and progress.

use std::{env, ffi::OsString, path::Path, process::Command};

use super::{monitor::Monitor, wrapper};
use crate::{
    backend::toolchain::real_linker,
    base::{
        Arena, Error, Result,
        sys::{files, process},
    },
    link::{
        self, LinkOutcome, LinkerArgs, NESTED, Options,
        driver::Clang,
        old_hip_driver::{self, LldInvocation},
        options::targets::TargetRule,
        settings::{self, OptionContext, SETTINGS, SettingAction},
    },
    linkers::line::Flavor,
};

/// Describes `fatlink link` for the help and the completions. The arguments themselves are parsed with the table of
/// settings and not by clap, because their order matters and the same table serves linker lines.
pub(super) fn description() -> clap::Command {
    let option = |setting: &settings::Setting| {
        let arg = clap::Arg::new(setting.name).long(setting.name).help(setting.help);
        match setting.action {
            SettingAction::Value(name, _) => arg.value_name(name),
            SettingAction::Switch(_) => arg.value_name("on|off").num_args(0..=1).require_equals(true),
        }
    };
    clap::Command::new("link")
        .about("Link device code, then run the host linker")
        .args(SETTINGS.iter().map(option))
        .arg(
            clap::Arg::new("LINKER-ARGS")
                .help("The host linker's command line")
                .num_args(1..)
                .last(true)
                .required(true),
        )
        .after_help(
            "-Xoffload=PATTERN,OPTION,... and -Xarch_PATTERN OPTION pass options to the links that PATTERN matches.\n\
             An option --NAME is --fatlink-NAME on a linker line, and FATLINK_NAME in the environment.",
        )
}

/// Runs `fatlink link [OPTIONS] -- LINKER-ARGS`.
pub(super) fn link_subcommand(args: &[OsString]) -> Result<()> {
    let Some(split) = args.iter().position(|arg| arg == "--") else {
        return Err(
            Error::usage("the linker's arguments are missing").help("write fatlink link [OPTIONS] -- LINKER-ARGS")
        );
    };
    let mut reader = OptionReader::new()?;
    let mut own_args = &args[..split];
    while let Some(arg) = own_args.first() {
        match settings::take(&mut reader.options, own_args, OptionContext::Alone)? {
            0 => {
                return Err(Error::usage(format!("`{}` is not an option of fatlink link", arg.display()))
                    .help("the linker's arguments go after `--`"));
            }
            consumed => own_args = &own_args[consumed..],
        }
    }
    reader.link(&args[split + 1..])
}

/// Describes `fatlink dlink`, whose arguments are nvcc's, for the help and the completions.
pub(super) fn dlink_description() -> clap::Command {
    let nvcc_args = clap::Arg::new("NVCC-ARGS").help("The options, objects and libraries of nvcc -dlink");
    clap::Command::new("dlink")
        .about("Write the object that `nvcc -dlink` writes")
        .arg(nvcc_args.num_args(1..).allow_hyphen_values(true).required(true))
        .after_help("An option --NAME of `fatlink link` is --fatlink-NAME here, and FATLINK_NAME in the environment.")
}

/// Runs `fatlink dlink NVCC-ARGS`.
pub(super) fn dlink(args: &[OsString]) -> Result<()> {
    let mut reader = OptionReader::new()?;
    let passes_next_arg_on = |arg: &OsString| arg == "-Xlinker" || arg == "-Xcompiler";
    let nvcc_args = reader.without_own_options(&LinkerArgs::expand(args, Flavor::Gnu)?.expanded, passes_next_arg_on)?;
    reader.prefer_command_line_targets();
    let options = &reader.options;
    let shows_commands =
        options.verbose || options.dry_run || nvcc_args.iter().any(|arg| arg == "--dryrun" || arg == "-dryrun");
    let monitor = Monitor::new(options.verbose, shows_commands);
    link::dlink(options, &nvcc_args, &|event| monitor.event(event))
}

/// Runs a link when fatlink is started under a linker's name, such as `ld`. Only a name that starts with `ld64` shows
/// the syntax of the command line, since `ld` also stands for Apple's linker.
pub(super) fn as_linker(name: &str, args: &[OsString]) -> Result<()> {
    let mut reader = OptionReader::new()?;
    reader.options.flavor = name.starts_with("ld64").then_some(Flavor::Darwin);
    reader.options.linker = super::linker_behind(name).or(reader.options.linker);
    reader.link(args)
}

/// Runs a link when fatlink is started as `clang-linker-wrapper`.
pub(super) fn as_wrapper(args: &[OsString]) -> Result<()> {
    let mut reader = OptionReader::new()?;
    match wrapper::read(args, &mut reader.options)? {
        Some(line) => reader.link(&line),
        None => Ok(()),
    }
}

/// Runs when fatlink is started as `lld`. fatlink does only the device link of HIP's old driver, and hands every other
/// call to the real lld.
pub(super) fn as_hip_linker(args: &[OsString]) -> Result<()> {
    let arena = Arena::default();
    let mut args = args.to_vec();
    if let Some(name) = args.first().and_then(|arg| arg.as_encoded_bytes().strip_prefix(b"@"))
        && Path::new(&files::os_string(name)).is_file()
    {
        // clang moves a long line into a response file.
        let expanded = LinkerArgs::expand(&args, Flavor::Gnu)?.expanded;
        if LldInvocation::of(&expanded, &arena).is_some() {
            args = expanded;
        }
    }
    if LldInvocation::of(&args, &arena).is_some() {
        let mut reader = OptionReader::new()?;
        // The user gives fatlink's options to clang for the host linker, so they are read from clang's own line too.
        let for_host_linker = reader.options.clang.as_ref().map(Clang::linker_args).unwrap_or_default();
        reader.take_own_options(&for_host_linker)?;
        args = reader.take_own_options(&args)?.expanded;
        reader.note_invocation();
        let monitor = Monitor::new(reader.options.verbose, reader.options.verbose || reader.options.dry_run);
        if let Some(call) = LldInvocation::of(&args, &arena)
            && old_hip_driver::link(&reader.options, call, &arena, &|event| monitor.event(event))?
        {
            return Ok(());
        }
    }
    let mut command = Command::new(real_linker::real_lld(Clang::parent().map(|clang| clang.program))?);
    command.args(args);
    Err(process::become_program(command))
}

/// Collects fatlink's options from the weakest source to the strongest: the environment, and then the arguments.
struct OptionReader {
    options: Options,
    /// The number of rules for targets that came from the environment. They are the first in the list.
    inherited_rules: usize,
}

impl OptionReader {
    fn new() -> Result<Self> {
        // If another fatlink started this one, that fatlink has applied the environment, and its choice of linker led
        // here.
        let mut options =
            if env::var_os(NESTED).is_some() { Options::default() } else { settings::from_environment()? };
        options.clang = Clang::parent();
        Ok(Self { inherited_rules: options.choice.rules.len(), options })
    }

    fn link(mut self, args: &[OsString]) -> Result<()> {
        let line = self.take_own_options(args)?;
        self.prefer_command_line_targets();
        self.note_invocation();
        let options = &self.options;
        let monitor = Monitor::new(options.verbose, options.verbose || options.dry_run);
        let outcome = link::run(options, line, &|event| monitor.event(event));
        // Dropping the monitor clears the progress lines, before an error is printed or the host linker takes over.
        drop(monitor);
        match outcome? {
            LinkOutcome::Linked(_) => Ok(()),
            LinkOutcome::HandOver(command, _) => Err(process::become_program(*command)),
        }
    }

    /// Drops the environment's rules for targets if the command line has `--offload`, which replaces them.
    fn prefer_command_line_targets(&mut self) {
        let rules = &mut self.options.choice.rules;
        if rules[self.inherited_rules..].iter().any(|rule| matches!(rule, TargetRule::Add(_))) {
            rules.drain(..self.inherited_rules);
        }
    }

    /// Records this process's arguments if a reproducer is to be written.
    fn note_invocation(&mut self) {
        self.options.invocation = self.options.reproduce.is_some().then(|| env::args_os().collect());
    }

    /// Applies fatlink's own options from a linker line, and returns the command line without them. If the command line
    /// has none, its response files stay as they are.
    fn take_own_options(&mut self, args: &[OsString]) -> Result<LinkerArgs> {
        let flavor = self.options.flavor_of(args);
        let LinkerArgs { expanded, given } = LinkerArgs::expand(args, flavor)?;
        let line = self.without_own_options(&expanded, |arg| flavor.takes_value(arg))?;
        let is_unchanged = line.len() == expanded.len();
        Ok(LinkerArgs { given: if is_unchanged { given } else { None }, expanded: line })
    }

    /// Applies fatlink's own options from the arguments, and returns the other arguments. The argument after one that
    /// `takes_value` is never taken for fatlink's.
    fn without_own_options(
        &mut self,
        args: &[OsString],
        takes_value: impl Fn(&OsString) -> bool,
    ) -> Result<Vec<OsString>> {
        let mut line: Vec<OsString> = Vec::with_capacity(args.len());
        let mut rest = args;
        while let Some(arg) = rest.first() {
            let mut consumed = settings::take(&mut self.options, rest, OptionContext::LinkerLine)?;
            if consumed == 0 {
                consumed = if takes_value(arg) { rest.len().min(2) } else { 1 };
                line.extend_from_slice(&rest[..consumed]);
            }
            rest = &rest[consumed..];
        }
        Ok(line)
    }
}
