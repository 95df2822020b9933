//! The command `fatlink setup`, which fills a folder with fatlink under the names that compiler drivers look for, and
//! with a file for CMake.
//!
//! With `-B` and that folder, clang or gcc then starts fatlink in the place of the linker (`LINKERS`), of
//! `clang-linker-wrapper` (`WRAPPER`), of the `lld` that links HIP's device code (`HIP_LINKER`), and of LLVM's bundler
//! and packager (`dropin::TOOLS`).

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{HIP_LINKER, LINKERS, WRAPPER, dropin, output};
use crate::base::{
    Error, Result,
    sys::{files, identity},
    text,
};

const CMAKE_NAME: &str = "fatlink.cmake";
const CMAKE_TEXT: &str = include_str!("fatlink.cmake");
/// The text with which every release's `CMAKE_TEXT` starts. A file that starts with it may be overwritten.
const CMAKE_MARK: &[u8] = b"# Written by `fatlink setup`";

/// Make a folder that `clang -B` and `gcc -B` find fatlink in
#[derive(clap::Args)]
pub(super) struct SetupArguments {
    /// The folder, which is made if it does not exist
    dir: PathBuf,
    /// Copy the program instead of linking to it
    #[arg(long)]
    copy: bool,
}

pub(super) fn run(SetupArguments { dir, copy }: &SetupArguments) -> Result<()> {
    let names: Vec<&str> =
        LINKERS.into_iter().chain([WRAPPER, HIP_LINKER]).chain(dropin::TOOLS.iter().map(|(name, _)| *name)).collect();
    // Another program's file is never replaced, so that `fatlink setup /usr/bin` cannot cost the system its linker.
    let mut paths = names.iter().map(|name| dir.join(format!("{name}{}", std::env::consts::EXE_SUFFIX)));
    let name_in_use = |path: &Path, what: &str| {
        Error::usage(format!("{} exists and is not {what}", path.display())).help("choose a folder of its own")
    };
    if let Some(other) = paths.find(|path| path.exists() && !identity::is_fatlink(path)) {
        return Err(name_in_use(&other, "fatlink"));
    }
    let cmake = dir.join(CMAKE_NAME);
    if cmake.exists() && !(cmake.is_file() && fs::read(&cmake).is_ok_and(|text| text.starts_with(CMAKE_MARK))) {
        return Err(name_in_use(&cmake, "fatlink's"));
    }
    fs::create_dir_all(dir).map_err(|cause| Error::io("create", dir, &cause))?;
    for name in names {
        identity::install_as(dir, name, *copy).map_err(|cause| Error::io("create", &dir.join(name), &cause))?;
    }
    files::write_atomically(&cmake, |out| out.write_all(CMAKE_TEXT.as_bytes()))?;
    let folder = std::path::absolute(dir).map_err(|cause| Error::io("find", dir, &cause))?;
    output::print(format_args!("To link with fatlink, give clang or gcc: -B {}\n", text::shell_line([folder])))
}
