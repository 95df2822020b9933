//! Deals with device code that fatlink cannot link, and with options of `clang-linker-wrapper` that fatlink does not
//! know.
//!
//! Neither is ever dropped in silence. If fatlink was started in the place of LLVM's wrapper, it hands the whole link
//! over to the real wrapper. Device code that no tool will link is an error.
//!
//! `stages.rs` calls [`wrapper_for_options`] at the start, and [`wrapper_for_code`] once it has read the objects with
//! device code (the program's *units*). If either returns a command, that command makes the link. `line` is the host
//! linker's command line.

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
};

use super::{ProgramUnits, unit::DeviceCode};
use crate::{
    backend::toolchain::{self, Hints, Llvm},
    base::{Diagnostic, Error, ErrorKind, OffloadKind, Result, Vendor},
    link::{Findings, Log, Options, WrapperOptions, options::targets::TargetRule},
    linkers::line::LinkLine,
};

/// The file name of LLVM's wrapper.
const WRAPPER: &str = "clang-linker-wrapper";
/// The long options of the host linker that LLVM's wrapper reads, and so lists among its own.
const LINKERS_OPTIONS: [&str; 8] =
    ["library", "library-path", "no-whole-archive", "output", "relocatable", "sysroot", "version", "whole-archive"];

/// The path and arguments of LLVM's wrapper, if the program has SYCL or SPIR-V code and the wrapper must therefore make
/// this link. It is an error if the program has such code and the link cannot be handed over.
pub(in crate::link) fn wrapper_for_code(
    program: &ProgramUnits<'_>,
    options: &Options,
    line: &LinkLine,
    linker: &Path,
    hints: &Hints,
    log: Log<'_>,
) -> Result<Option<(PathBuf, Vec<OsString>)>> {
    log.report(unclaimed_code(program, line))?;
    // SPIR-V code needs no handing over if the user removes it, or lists the targets with `--offload`. A list that
    // names SPIR-V is refused later, when the targets are chosen.
    let names_spirv =
        |rule: &TargetRule| matches!(rule, TargetRule::Remove(pattern) if pattern.to_lowercase().contains("spir"));
    let spirv_wanted = !options.choice.starts_empty() && !options.choice.rules.iter().any(names_spirv);
    let unlinkable_name = |code: &DeviceCode<'_>| match (code.kind, code.image.target.vendor()) {
        (Some(OffloadKind::Sycl), _) => Some("SYCL"),
        (_, Vendor::Spirv) if spirv_wanted => Some("SPIR-V"),
        _ => None,
    };
    let first_unlinkable =
        program.units.iter().find_map(|unit| Some((unit, unit.code.iter().find_map(unlinkable_name)?)));
    let Some((unit, language)) = first_unlinkable else { return Ok(None) };

    let refusal = Error::unsupported(format!("fatlink cannot link {language} device code")).within(&unit.origin);
    let Some(wrapper) = &options.wrapper else {
        return Err(
            refusal.help("link with clang and its offload flags, so that LLVM's wrapper can take the link over")
        );
    };
    let owner = real_wrapper(hints, program.llvm_major(None)).map_err(|cause| refusal.note(cause.to_string()))?;
    log.detail(&format!("{} has {language} device code, so {} makes this link", unit.origin, owner.display()));
    Ok(Some((owner, wrapper_line(wrapper, linker, line))))
}

/// The path and arguments of LLVM's wrapper, if the command line has an option that fatlink does not know and the
/// wrapper's help lists it.
pub(in crate::link) fn wrapper_for_options(
    options: &Options,
    line: &LinkLine,
    linker: &Path,
    hints: &Hints,
    log: Log<'_>,
) -> Result<Option<(PathBuf, Vec<OsString>)>> {
    let Some(wrapper) = &options.wrapper else { return Ok(None) };
    // fatlink's own options are also in `wrapper.unknown`, but they have been taken off the command line by now.
    let is_unknown = |arg: &&OsString| line.args().contains(arg);
    let unknown: Vec<_> = wrapper.unknown.iter().filter(is_unknown).map(|arg| arg.to_string_lossy()).collect();
    let Some(first_unknown) = unknown.first() else { return Ok(None) };
    let Ok(owner) = real_wrapper(hints, None) else { return Ok(None) };
    let help =
        hidden_help(&owner).map_err(|error| error.note(format!("it was asked whether it knows {first_unknown}")))?;
    let wrapper_options = options_in_help(&help);
    let is_wrapper_option = |arg: &&Cow<'_, str>| option_name(arg).is_some_and(|name| wrapper_options.contains(&name));
    let Some(arg) = unknown.iter().find(is_wrapper_option) else { return Ok(None) };
    log.detail(&format!("fatlink does not know {arg}, so {} makes this link", owner.display()));
    Ok(Some((owner, wrapper_line(wrapper, linker, line))))
}

/// The names of the wrapper's own long options, from the text of its help.
fn options_in_help(help: &str) -> Vec<&str> {
    let names = help.lines().filter(|line| line.starts_with("  -")).filter_map(option_name);
    names.filter(|name| name.len() > 1 && !LINKERS_OPTIONS.contains(name)).collect()
}

/// The name of the option at the start of `text`, without its dashes and its value.
fn option_name(text: &str) -> Option<&str> {
    text.trim_start_matches([' ', '-']).split(['=', ' ']).next()
}

/// What the wrapper prints for `--help-hidden`, which lists all its options.
fn hidden_help(wrapper: &Path) -> Result<String> {
    let answer =
        Command::new(wrapper).arg("--help-hidden").output().map_err(|cause| Error::io("run", wrapper, &cause))?;
    if !answer.status.success() {
        let failure = Error::new(ErrorKind::ToolFailed, format!("{} --help-hidden failed", wrapper.display()));
        return Err(failure.note(String::from_utf8_lossy(&answer.stderr)));
    }
    Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
}

/// Finds LLVM's wrapper. Unless `--llvm-dir` is given, it prefers the one that the driver would have run without
/// fatlink, since the options on the command line are meant for that version.
fn real_wrapper(hints: &Hints, llvm_major: Option<u32>) -> Result<PathBuf> {
    if hints.llvm_dir.is_none()
        && let Some(displaced) = toolchain::displaced(WRAPPER, hints.driver.as_deref())
    {
        return Ok(displaced);
    }
    Llvm::for_version(hints, llvm_major)?.tool(WRAPPER)
}

/// The arguments for LLVM's wrapper: those that fatlink was given, with `--linker-path` naming the real host linker.
fn wrapper_line(wrapper: &WrapperOptions, linker: &Path, line: &LinkLine) -> Vec<OsString> {
    let linker = [OsStr::new("--linker-path="), linker.as_os_str()].into_iter().collect();
    let wrapper_args = wrapper.args.iter().filter(|arg| !arg.as_encoded_bytes().starts_with(b"--linker-path="));
    wrapper_args.cloned().chain([linker]).chain(line.args().iter().cloned()).collect()
}

/// An error for each object with another compiler's device code that nothing would link. GCC's offload sections are
/// fine if its linker plug-in is on the command line to link them, or if a `-r` link passes them on.
fn unclaimed_code(program: &ProgramUnits<'_>, line: &LinkLine) -> Findings {
    let has_plugin = line.values("plugin").iter().any(|path| path.to_string_lossy().contains("liblto_plugin"));
    let is_claimed = |section: &str| section.contains("gnu") && (has_plugin || line.relocatable());
    let unclaimed = program.foreign.iter().filter(|(_, section)| !is_claimed(section));
    let refuse = |(origin, section): &(_, String)| {
        let owner = if section.contains("gnu") { "GCC's offload" } else { "another compiler's device" };
        Diagnostic::new(format!("fatlink cannot link {owner} code, in section {section}"))
            .within(origin)
            .help("link with the compiler that made it; --fatlink-check=off links the program without that code")
    };
    Findings { errors: unclaimed.map(refuse).collect(), warnings: Vec::new() }
}
