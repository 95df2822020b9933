//! Installs fatlink under other names, recognises it under them, and tells which program started it.
//!
//! fatlink is installed under the names of the tools that it replaces, such as a linker's. When it looks for the real
//! tool, it must not find itself.

#[cfg(feature = "cli")]
use std::{env, io, path::PathBuf};
use std::{fs, path::Path};

#[cfg(feature = "cli")]
use super::process::Process;

/// The name of a file that lists the copies of fatlink in its folder, one on each line. Copies are made where symbolic
/// links cannot be, and nothing else would show that they are fatlink.
const COPIES: &str = "fatlink-copies.txt";

/// Returns the program of the parent process, where the system tells it.
#[cfg(feature = "cli")]
pub(crate) fn parent_program() -> Option<PathBuf> {
    Process::parent_of_this()?.program()
}

/// Whether running `program` would start fatlink: this build or another, through a link or as a copy.
pub(crate) fn is_fatlink(program: &Path) -> bool {
    let Ok(real) = fs::canonicalize(program) else { return false };
    let listed = |list: String| real.file_name().is_some_and(|name| list.lines().any(|line| name == line));
    real.file_stem().is_some_and(|stem| stem == "fatlink")
        || real.extension().is_some_and(|extension| extension == "fatlink")
        || fs::read_to_string(real.with_file_name(COPIES)).is_ok_and(listed)
}

/// Makes `folder/name` start this program: as a symbolic link, or as a copy where `copy` is set or the system has no
/// links. What was there is replaced in one step, so a build that is running meanwhile never misses it.
#[cfg(feature = "cli")]
pub(crate) fn install_as(folder: &Path, name: &str, copy: bool) -> io::Result<()> {
    let program = fs::canonicalize(env::current_exe()?)?;
    let name = format!("{name}{}", env::consts::EXE_SUFFIX);
    let temporary = tempfile::Builder::new().prefix(".fatlink-").make_in(folder, |temporary| {
        #[cfg(unix)]
        if !copy && program.file_name().is_some_and(|file_name| file_name == "fatlink") {
            match std::os::unix::fs::symlink(&program, temporary) {
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {}
                linked => return linked,
            }
        }
        #[cfg(not(unix))]
        let _ = copy;
        let listed = fs::read_to_string(folder.join(COPIES)).unwrap_or_default();
        if !listed.lines().any(|line| line == name) {
            fs::write(folder.join(COPIES), format!("{listed}{name}\n"))?;
        }
        fs::copy(&program, temporary).map(drop)
    })?;
    temporary.persist(folder.join(&name)).map_err(|failure| failure.error)
}
