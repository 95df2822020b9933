//! Reads and writes the files that LLVM's tools are given, where `-` stands for standard input or output.
//!
//! The callers are fatlink's replacements for `clang-offload-bundler` and `llvm-offload-binary`. A `StagedFile` has a
//! temporary name until it is committed, and `Pieces` is content that is kept as a list of byte ranges.

use std::{
    io::{self, Write},
    path::Path,
};

use rayon::prelude::*;

use crate::{
    base::{Arena, Error, Origin, Pieces, Result, sys::files::StagedFile},
    format::host::archive::File,
};

fn is_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Returns a file's name for messages, and its bytes, which the `arena` keeps alive.
pub(super) fn read<'a>(path: &Path, arena: &'a Arena) -> Result<File<'a>> {
    let bytes = if is_stream(path) { arena.standard_input()? } else { arena.map(path)? };
    Ok((Origin::file(path), bytes))
}

/// Writes the outputs. No file gets its name until all files are written, and standard output comes last.
pub(super) fn write<P: AsRef<Path> + Sync>(outputs: &[(P, Pieces<'_>)]) -> Result<()> {
    let (streams, files): (Vec<_>, Vec<_>) = outputs.iter().partition(|(path, _)| is_stream(path.as_ref()));
    let stage = |(path, content): &&(P, Pieces<'_>)| StagedFile::write(path.as_ref(), |out| content.write_to(out));
    let staged: Result<Vec<_>> =
        if files.len() > 1 { files.par_iter().map(stage).collect() } else { files.iter().map(stage).collect() };
    staged?.into_iter().try_for_each(StagedFile::commit)?;
    let mut out = io::stdout().lock();
    let written = streams.iter().try_for_each(|(_, content)| content.write_to(&mut out)).and_then(|()| out.flush());
    written.map_err(|cause| Error::io("write", Path::new("standard output"), &cause))
}
