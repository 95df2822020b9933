//! Device code that fatlink cannot link, and wrapper options that it does not know. They go to the tool that owns them or
//! are refused; they are never dropped.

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
    link::{Findings, Log, Options, WrapperOptions, targets::choice::TargetRule},
    linkers::line::LinkLine,
};

const WRAPPER: &str = "clang-linker-wrapper";
/// The long options of the host linker that LLVM's wrapper reads, and so lists among its own.
const LINKERS_OPTIONS: [&str; 8] =
    ["library", "library-path", "no-whole-archive", "output", "relocatable", "sysroot", "version", "whole-archive"];

/// The command of the tool that should make this link instead, if there is one.
pub(in crate::link) fn owner(
    program: &ProgramUnits<'_>,
    options: &Options,
    line: &LinkLine,
    linker: &Path,
    hints: &Hints,
    log: Log<'_>,
) -> Result<Option<(PathBuf, Vec<OsString>)>> {
    log.report(unclaimed_code(program, line))?;
    // Whoever lists the targets has left SPIR-V out knowingly, or hears later that it cannot be linked.
    let names_spirv = |rule: &TargetRule| matches!(rule, TargetRule::Remove(pattern) if pattern.contains("spir"));
    let rules = &options.choice.rules;
    let spirv_wanted = !matches!(rules.first(), Some(TargetRule::Add(_))) && !rules.iter().any(names_spirv);
    let name_of = |code: &DeviceCode<'_>| match (code.kind, code.image.target.vendor()) {
        (Some(OffloadKind::Sycl), _) => Some("SYCL"),
        (_, Vendor::Spirv) if spirv_wanted => Some("SPIR-V"),
        _ => None,
    };
    let found = program.units.iter().find_map(|unit| Some((unit, unit.code.iter().find_map(name_of)?)));
    let Some((unit, what)) = found else { return Ok(None) };

    let refusal = Error::unsupported(format!("fatlink cannot link {what} device code")).within(&unit.origin);
    let Some(wrapper) = &options.wrapper else {
        return Err(
            refusal.help("link with clang and its offload flags, so that LLVM's wrapper can take the link over")
        );
    };
    let owner = real_wrapper(hints, program.llvm_major(None)).map_err(|cause| refusal.note(cause.to_string()))?;
    log.detail(&format!("{} has {what} device code, so {} makes this link", unit.origin, owner.display()));
    Ok(Some((owner, wrapper_line(wrapper, linker, line))))
}

/// The same if the wrapper that fatlink has displaced lists one of the options that fatlink does not know.
pub(in crate::link) fn owner_of_options(
    options: &Options,
    line: &LinkLine,
    linker: &Path,
    hints: &Hints,
    log: Log<'_>,
) -> Result<Option<(PathBuf, Vec<OsString>)>> {
    let Some(wrapper) = &options.wrapper else { return Ok(None) };
    // fatlink's own options have left the line by now.
    let is_unknown = |word: &&OsString| line.words().contains(word);
    let unknown: Vec<_> = wrapper.unknown.iter().filter(is_unknown).map(|word| word.to_string_lossy()).collect();
    let Some(owner) = unknown.first().and_then(|_| real_wrapper(hints, None).ok()) else { return Ok(None) };
    let help = own_help(&owner).map_err(|error| error.note(format!("it was asked whether it knows {}", unknown[0])))?;
    let name = |word: &str| word.trim_start_matches([' ', '-']).split(['=', ' ']).next().map(str::to_owned);
    let own = help.lines().filter(|line| line.starts_with("  -")).filter_map(name);
    let own: Vec<String> = own.filter(|name| name.len() > 1 && !LINKERS_OPTIONS.contains(&&**name)).collect();
    let is_its_own = |word: &&Cow<'_, str>| name(word).is_some_and(|name| own.contains(&name));
    let Some(word) = unknown.iter().find(is_its_own) else { return Ok(None) };
    log.detail(&format!("fatlink does not know {word}, so {} makes this link", owner.display()));
    Ok(Some((owner, wrapper_line(wrapper, linker, line))))
}

/// The wrapper's list of its options.
fn own_help(wrapper: &Path) -> Result<String> {
    let answer =
        Command::new(wrapper).arg("--help-hidden").output().map_err(|cause| Error::io("run", wrapper, &cause))?;
    if !answer.status.success() {
        let failure = Error::new(ErrorKind::ToolFailed, format!("{} --help-hidden failed", wrapper.display()));
        return Err(failure.note(String::from_utf8_lossy(&answer.stderr)));
    }
    Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
}

/// The driver's own, since the options on the line are meant for that one.
fn real_wrapper(hints: &Hints, llvm_major: Option<u32>) -> Result<PathBuf> {
    let displaced = toolchain::displaced(WRAPPER, hints.driver.as_deref()).filter(|_| hints.llvm_dir.is_none());
    displaced.map_or_else(|| Llvm::for_version(hints, llvm_major)?.tool(WRAPPER), Ok)
}

fn wrapper_line(wrapper: &WrapperOptions, linker: &Path, line: &LinkLine) -> Vec<OsString> {
    let linker = [OsStr::new("--linker-path="), linker.as_os_str()].into_iter().collect();
    let own = wrapper.words.iter().filter(|word| !word.as_encoded_bytes().starts_with(b"--linker-path="));
    own.cloned().chain([linker]).chain(line.words().iter().cloned()).collect()
}

/// GCC's linker plug-in finds and links its offload sections. Without the plug-in nothing would.
fn unclaimed_code(program: &ProgramUnits<'_>, line: &LinkLine) -> Findings {
    let has_plugin = line.values("plugin").iter().any(|path| path.to_string_lossy().contains("liblto_plugin"));
    let unclaimed =
        program.foreign.iter().filter(|(_, section)| !(section.contains("gnu") && (has_plugin || line.relocatable())));
    let refuse = |(origin, section): &(_, String)| {
        let owner = if section.contains("gnu") { "GCC's offload" } else { "another compiler's device" };
        Diagnostic::new(format!("fatlink cannot link {owner} code, in section {section}"))
            .within(origin)
            .help("link with the compiler that made it; --fatlink-check=off links the program without that code")
    };
    Findings { errors: unclaimed.map(refuse).collect(), warnings: Vec::new() }
}
