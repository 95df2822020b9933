//! Finds the real linker that fatlink runs when it stands in for `ld`.
//!
//! Compiler drivers find fatlink under a linker's name, so each search here must skip fatlink itself.
//!
//! [`find`] gets the linker's arguments and returns the program to run for the host link. A [`Flavor`] is the style of
//! those arguments: GNU's, MSVC's or Darwin's. [`Hints`] holds the user's choices and the path of the driver.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use super::{Hints, Llvm};
use crate::{
    base::{
        Error, ErrorKind, Result,
        machine::CPUS,
        sys::{files, identity},
    },
    linkers::line::{
        Flavor,
        options::{self, Dialect},
    },
};

/// The linker that was asked for: by its path, as a program on `PATH`, or by a `-fuse-ld=` name such as `lld`.
pub(crate) fn find(flavor: Flavor, args: &[OsString], hints: &Hints) -> Result<PathBuf> {
    let Some(choice) = hints.linker.as_deref().filter(|choice| !is_own_name(choice)) else {
        return behind_fatlink(flavor, args, hints);
    };
    if choice.components().count() > 1 {
        return if choice.is_file() { Ok(choice.to_owned()) } else { Err(missing(&choice.to_string_lossy())) };
    }
    let name = choice.to_string_lossy().into_owned();
    let names = match (name.as_str(), flavor) {
        ("lld", Flavor::Msvc) => vec!["lld-link".to_owned()],
        ("lld", Flavor::Darwin) => vec!["ld64.lld".to_owned()],
        ("lld" | "bfd" | "gold" | "mold" | "wild", Flavor::Gnu) => vec![format!("ld.{name}")],
        _ => vec![name],
    };
    search(&names, hints).ok_or_else(|| missing(&names[0]))
}

/// Whether the choice of linker is fatlink itself, by one of its names or by its path.
fn is_own_name(choice: &Path) -> bool {
    ["fatlink", "ld.fatlink", "ld64.fatlink"].iter().any(|name| choice == Path::new(name))
        || (choice.components().count() > 1 && identity::is_fatlink(choice))
}

/// The linker that the driver would have run had it not found fatlink first.
pub(crate) fn behind_fatlink(flavor: Flavor, args: &[OsString], hints: &Hints) -> Result<PathBuf> {
    let prefix = cross_triple(args).map(|triple| format!("{triple}-")).unwrap_or_default();
    let names = match (flavor, gcc_choice()) {
        (Flavor::Msvc, _) => vec!["link.exe".to_owned(), "lld-link".to_owned()],
        (Flavor::Darwin, _) if cfg!(target_os = "macos") => vec!["ld".to_owned()],
        (Flavor::Darwin, _) => vec!["ld64.lld".to_owned(), "ld64".to_owned()],
        (Flavor::Gnu, Some(name)) => vec![format!("{prefix}ld.{name}"), format!("ld.{name}")],
        (Flavor::Gnu, None) => vec![format!("{prefix}ld"), "ld.lld".to_owned(), "ld".to_owned()],
    };
    search(&names, hints).ok_or_else(|| missing(&names[0]))
}

/// The triple of a link for another CPU or system than this machine's, as the linker's emulation (`-m`) shows it.
fn cross_triple(args: &[OsString]) -> Option<String> {
    let emulation = options::split(args, Dialect::Host).find_map(|option| option.value_if("m"))?.into_string().ok()?;
    let triple = match emulation.as_str() {
        "i386pep" => "x86_64-w64-mingw32".to_owned(),
        "arm64pe" => "aarch64-w64-mingw32".to_owned(),
        // The 64-bit linker serves `gcc -m32` too.
        "elf_i386" => return None,
        name => {
            let cpu = CPUS.iter().find(|cpu| cpu.emulations.contains(&name))?;
            format!("{}-linux-gnu{}", cpu.names[0].trim_end_matches("v7"), cpu.abi)
        }
    };
    let native = triple.starts_with(env::consts::ARCH) && triple.contains("mingw") == cfg!(windows);
    (!native).then_some(triple)
}

/// The options of the gcc that started the link. gcc keeps them off the linker's line, but lists them in the
/// environment.
pub(crate) fn gcc_options() -> Vec<OsString> {
    let options =
        env::var_os("COLLECT_GCC_OPTIONS").and_then(|options| shlex::bytes::split(options.as_encoded_bytes()));
    options.into_iter().flatten().map(|arg| files::os_string(&arg)).collect()
}

/// The linker that gcc was asked for with `-fuse-ld=`.
fn gcc_choice() -> Option<String> {
    gcc_options().iter().rev().find_map(|option| Some(option.to_str()?.strip_prefix("-fuse-ld=")?.to_owned()))
}

/// The `lld` that this clang would have run had it not found fatlink first.
#[cfg(feature = "cli")]
pub(crate) fn real_lld(driver: Option<PathBuf>) -> Result<PathBuf> {
    search(&["lld".to_owned()], &Hints { driver, ..Hints::default() }).ok_or_else(|| {
        Error::new(ErrorKind::MissingTool, "lld was not found beside clang or on PATH")
            .help("install it (Debian: apt install lld)")
    })
}

/// Finds the first of the names that is a program. It looks where drivers do: in their `-B` folders (`COMPILER_PATH`),
/// on `PATH`, and beside clang. For lld, the driver's own LLVM comes first.
fn search(names: &[String], hints: &Hints) -> Option<PathBuf> {
    let on_search_path = |variable: &str, name: &String| {
        let programs = which::which_in_global(OsStr::new(name), Some(env::var_os(variable)?));
        programs.ok()?.find(|program| !identity::is_fatlink(program))
    };
    names.iter().find_map(|name| {
        let chosen = || Llvm::chosen(hints.llvm_dir.as_ref()?).ok()?.find(name);
        let of_driver = || Llvm::of_program(hints.driver.as_ref()?)?.find(name);
        let anywhere = || Llvm::all(hints).find_map(|llvm| llvm.find(name));
        let from_llvm = if name.contains("lld") { of_driver().or_else(chosen) } else { None };
        from_llvm
            .or_else(|| on_search_path("COMPILER_PATH", name))
            .or_else(|| on_search_path("PATH", name))
            .or_else(anywhere)
    })
}

fn missing(name: &str) -> Error {
    Error::new(ErrorKind::MissingTool, format!("the host linker {name} was not found"))
        .help("install it, or name another with FATLINK_LINKER or --fatlink-linker=")
}
