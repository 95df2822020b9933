//! What `prune` tells of its work.

use std::path::PathBuf;

use serde::Serialize;

use crate::{
    base::{Diagnostic, Error},
    tools::{each_as_text, path_as_text},
};

/// What [`prune`](super::prune) did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The number of images in the output.
    pub kept: usize,
    /// The number of images that were dropped.
    pub removed: usize,
    /// The bytes of the files that have device code. A wheel counts as one file, and so do the hard links to a file.
    pub size_before: u64,
    /// The same afterwards.
    pub size_after: u64,
    /// The old size of the replaced files that have further hard links elsewhere. Those keep the old content, so the disk
    /// gets these bytes back only when they go.
    pub size_still_linked: u64,
    /// The stored bytes of the images for other GPUs that had to stay, in the `files` and in bare images and containers.
    pub size_stayed: u64,
    /// Each library, program or other input that has device code, in a wheel too.
    pub files: Vec<PrunedFile>,
    /// The files that [`drop_files`](super::PruneOptions::drop_files) has removed.
    pub dropped_files: Vec<String>,
    /// Their bytes.
    pub size_dropped: u64,
    /// What each chosen GPU gets from the result.
    pub gpus: Vec<PrunedGpu>,
    /// Files that were left as they are, and what a codec asks of the driver.
    #[serde(serialize_with = "each_as_text")]
    pub warnings: Vec<Diagnostic>,
    /// Why [`prune_in_place`](super::prune_in_place) could not read or replace some files.
    #[serde(serialize_with = "each_as_text")]
    pub errors: Vec<Error>,
}

/// What became of one file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PrunedFile {
    /// The input.
    #[serde(serialize_with = "path_as_text")]
    pub path: PathBuf,
    /// Its name in the wheel at `path`.
    pub member: Option<String>,
    /// The number of images in the output.
    pub kept: usize,
    /// The number of images that were dropped.
    pub removed: usize,
    /// Its size in bytes. That of a wheel's member is the unpacked size.
    pub size_before: u64,
    /// The same afterwards.
    pub size_after: u64,
    /// The stored bytes of its images for other GPUs that had to stay.
    pub size_stayed: u64,
    /// The bytes that were freed, but stay in the file as zeros.
    pub size_zeroed: u64,
    /// The chosen GPUs that it has nothing for, though it has code for their vendor. It had nothing for them before.
    pub nothing_for: Vec<String>,
    /// The members of an archive that had code for other GPUs alone, and have none now.
    pub emptied_members: Vec<String>,
}

/// What one GPU gets from the files that have code for its vendor. Each such file is in one of the counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PrunedGpu {
    /// Its target ID.
    pub gpu: String,
    /// The number of files in which it has machine code.
    pub native: usize,
    /// The number of files whose code must be compiled or linked for it first.
    pub compiled: usize,
    /// The number of files that serve it only with some drivers or settings.
    pub perhaps: usize,
    /// The number of files that have nothing for it.
    pub nothing: usize,
}
