//! Finds the files that make up a tool, for the cache key, and decides whether they tell all that the tool does.
//!
//! A script, a launcher in a tool's place and a plug-in may run or read anything. Their jobs are cached only if the
//! user gives them an identity with `--fatlink-cache-script-id`, which then stands for whatever they run and read.
//!
//! A *job* is a run of tools, such as the link for one GPU, and its *key* is the hash that its result is cached under.
//! A *launcher* is here a binary that starts the real tool, as ccache does. A `BypassReason` is the text that says why
//! a job is not cached.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use super::BypassReason;
use crate::{
    base::{Arena, sys::metadata},
    format::host::libraries,
};

/// Texts by which the real tools are recognised. Each tool that a job may run holds one, and a launcher has no use for
/// any.
const SIGNATURES: [&str; 8] = [
    "target emulation unknown: -m or at least one", // lld
    "clang LLVM compiler",
    "A utility that wraps around the NVIDIA", // clang-nvlink-wrapper
    "Cuda linker",                            // nvlink
    "Ptx optimizing assembler",               // ptxas
    "GNU ld %s",
    "GNU gold (",
    "mold: supported targets",
];

/// The files that decide the effect of one path that a job uses. For a file that cannot be run, that is the file alone.
#[derive(Debug)]
pub(super) struct ToolFiles {
    /// The path itself, and then the shared libraries that it loads.
    pub(super) files: Vec<PathBuf>,
}

impl ToolFiles {
    pub(super) fn of(path: &Path, has_identity: bool) -> Result<Self, BypassReason> {
        let mut tool = Self { files: vec![path.to_owned()] };
        if !metadata::is_executable(path) {
            return Ok(tool);
        }
        let cannot_tell = |cause: io::Error| format!("cannot tell what {} uses: {cause}", path.display());
        if is_script(path).map_err(cannot_tell)? {
            return if has_identity { Ok(tool) } else { Err(needs_identity(path, "is a script")) };
        }
        match libraries::loaded_by(path) {
            Err(cause) if !is_library(path) => return Err(cannot_tell(cause)),
            loaded => tool.files.extend(loaded.unwrap_or_default()),
        }
        Ok(tool)
    }
}

/// Words the reason why a job is not cached without an identity. `fact` says what the file at `path` is.
pub(super) fn needs_identity(path: &Path, fact: &str) -> BypassReason {
    format!("{} {fact}; --fatlink-cache-script-id=TEXT gives it an identity", path.display())
}

/// Whether a program, given with its libraries, is one of the tools itself and not a launcher that starts one.
pub(super) fn is_known_tool<'p>(mut files: impl Iterator<Item = &'p Path>) -> bool {
    let program = files.next();
    // Some distributions build lld as a small program and several libraries.
    let is_part_of_lld =
        |file: &&Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().contains_str("lld"));
    program.into_iter().chain(files.filter(is_part_of_lld)).any(|file| {
        let holds_signature =
            |bytes| SIGNATURES.iter().any(|text| memchr::memmem::find(bytes, text.as_bytes()).is_some());
        Arena::default().map(file).is_ok_and(holds_signature)
    })
}

fn is_script(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(2).read_to_end(&mut start)?;
    Ok(start == b"#!"
        || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("bat") || end.eq_ignore_ascii_case("cmd")))
}

/// Whether the file is named like a shared library. One that cannot be loaded on this machine is only linked against,
/// and then its own content is all that counts.
fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".so") || name.contains(".so.")
}
