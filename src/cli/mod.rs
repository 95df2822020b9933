//! The program's command line. It chooses what to do from the name that the program was started under, parses the
//! options, and does all printing.
//!
//! Under its own name, fatlink has subcommands. Under the name of a linker or of one of LLVM's tools, it acts as that
//! program.

mod cache;
mod clang;
mod doctor;
mod dropin;
mod inspect;
mod link;
mod monitor;
mod output;
mod package;
mod setup;
mod table;
mod targets;
mod wording;
mod wrap;
mod wrapper;

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::{
    base::{Error, ErrorKind, Result, sys::process},
    link::driver::HIP_LINKER,
};

/// The names under which fatlink acts as the linker. The names of real linkers are among them, since `-fuse-ld=` would
/// otherwise make clang or gcc bypass fatlink.
const LINKERS: [&str; 10] =
    ["ld", "ld.fatlink", "ld64.fatlink", "real-ld", "ld.bfd", "ld.gold", "ld.lld", "ld.mold", "lld-link", "ld64.lld"];
/// The name under which fatlink acts as clang's linker wrapper.
const WRAPPER: &str = "clang-linker-wrapper";

/// Offload linker wrapper and device-image packager for CUDA, HIP and OpenMP
#[derive(Parser)]
#[command(name = "fatlink", version)]
enum ProgramCommand {
    Setup(setup::SetupArguments),
    #[command(flatten)]
    Package(package::PackageCommand),
    #[command(flatten)]
    Wrap(wrap::WrapCommand),
    #[command(flatten)]
    Inspect(inspect::InspectCommand),
    Targets(targets::TargetsArguments),
    #[command(flatten)]
    Cache(cache::CacheCommand),
    Doctor(doctor::DoctorArguments),
    /// Print a shell's completion script
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Man {
        dir: PathBuf,
    },
}

/// Returns the real linker that one of the `LINKERS` stands for, such as `lld` for `ld.lld`.
fn linker_behind(name: &str) -> Option<PathBuf> {
    match name.trim_end_matches(".exe") {
        name @ ("lld-link" | "ld64.lld") => Some(name.into()),
        name => name.strip_prefix("ld.").filter(|real| *real != "fatlink").map(PathBuf::from),
    }
}

/// Describes all subcommands. `link` and `dlink` parse their own arguments, and are added only for their help.
fn description() -> clap::Command {
    ProgramCommand::command()
        .subcommand(link::description().display_order(0))
        .subcommand(link::dlink_description().display_order(0))
}

/// Runs the program and gives its exit status.
pub fn main() -> ExitCode {
    process::handle_signals();
    let Err(error) = dispatch(&env::args_os().collect::<Vec<OsString>>()) else { return ExitCode::SUCCESS };
    if !is_already_reported(&error) {
        output::error(&error);
    }
    ExitCode::from(match error.kind() {
        ErrorKind::Usage => 2,
        ErrorKind::HostLinker(status) => u8::try_from(status).unwrap_or(1),
        _ => 1,
    })
}

/// Whether the error needs no message. A failed host linker has printed its own, and fatlink adds to that only when it
/// has a note or advice.
fn is_already_reported(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::HostLinker(_)) && error.diagnostic().headline() == *error.diagnostic()
}

/// Runs the part of fatlink that the program's name, or else the first argument, asks for.
fn dispatch(args: &[OsString]) -> Result<()> {
    let Some((program, rest)) = args.split_first() else { return Err(Error::usage("the program's name is missing")) };
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".exe").unwrap_or(&name);
    if let Some(tool) = dropin::TOOLS.iter().find(|(known, _)| *known == name) {
        return dropin::run(tool, rest);
    }
    let asks_for_help = || rest.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--help" || arg == "-h");
    match rest.first() {
        _ if name == WRAPPER => link::as_wrapper(rest),
        _ if name == HIP_LINKER => link::as_hip_linker(rest),
        _ if LINKERS.contains(&name) || name.ends_with("-ld") => link::as_linker(name, rest),
        Some(first) if first == "link" && !asks_for_help() => link::link_subcommand(&rest[1..]),
        Some(first) if first == "dlink" && !asks_for_help() => link::dlink(&rest[1..]),
        _ => subcommand(args),
    }
}

fn subcommand(args: &[OsString]) -> Result<()> {
    match ProgramCommand::from_arg_matches(&description().get_matches_from(args)).unwrap_or_else(|error| error.exit()) {
        ProgramCommand::Setup(args) => setup::run(&args),
        ProgramCommand::Package(command) => command.run(),
        ProgramCommand::Wrap(command) => command.run(),
        ProgramCommand::Inspect(command) => command.run(),
        ProgramCommand::Targets(args) => targets::run(&args),
        ProgramCommand::Cache(command) => command.run(),
        ProgramCommand::Doctor(args) => doctor::run(args),
        ProgramCommand::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(description(), &dir))
            .map_err(|cause| Error::io("write to", &dir, &cause)),
        ProgramCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut description(), "fatlink", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
    }
}
