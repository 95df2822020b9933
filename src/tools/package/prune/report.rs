//! The report that `prune` returns. It is also what `--json` prints, so the fields' names must not change.
//!
//! `prune` drops the device images that the user's chosen GPUs do not need. An *image* is the device code for one
//! target, and a *bare* one is a file of its own. Its *stored* bytes are those in the file, perhaps compressed. An
//! unwanted image *had to stay* if it could not be removed safely.

use std::path::PathBuf;

use serde::Serialize;

use crate::{
    base::{Diagnostic, Error},
    tools::{each_as_text, path_as_text},
};

/// The result of [`prune`](super::prune).
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The number of images in the output.
    pub kept: usize,
    /// The number of images that were dropped.
    pub removed: usize,
    /// The size in bytes of the files with device code, before pruning. A wheel counts as one file, and so do the hard
    /// links to a file.
    pub size_before: u64,
    /// The size in bytes of the same files after pruning.
    pub size_after: u64,
    /// The old size of the replaced files that have further hard links elsewhere. These links keep the old content, so
    /// the disk gets the bytes back only when they are removed.
    pub size_still_linked: u64,
    /// The stored bytes of the images for other GPUs that had to stay, in the `files` and in bare images and containers.
    pub size_stayed: u64,
    /// Each library, program or other input that has device code, including the members of a wheel.
    pub files: Vec<PrunedFile>,
    /// The files that [`drop_files`](super::PruneOptions::drop_files) has removed.
    pub dropped_files: Vec<String>,
    /// The size in bytes of the `dropped_files`.
    pub size_dropped: u64,
    /// What each chosen GPU gets from the result.
    pub gpus: Vec<PrunedGpu>,
    /// Warnings about files that were left as they are, and about codecs that need a newer driver.
    #[serde(serialize_with = "each_as_text")]
    pub warnings: Vec<Diagnostic>,
    /// The reasons why [`prune_in_place`](super::prune_in_place) could not read or replace some files.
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
    /// The file's name inside the package at `path`, if it is a member of one.
    pub member: Option<String>,
    /// The number of images in the output.
    pub kept: usize,
    /// The number of images that were dropped.
    pub removed: usize,
    /// The file's size in bytes before pruning. For a wheel's member, this is the unpacked size.
    pub size_before: u64,
    /// The file's size in bytes after pruning.
    pub size_after: u64,
    /// The stored bytes of the images for other GPUs that had to stay.
    pub size_stayed: u64,
    /// The bytes that were freed, but stay in the file as zeros.
    pub size_zeroed: u64,
    /// The chosen GPUs that the file has nothing for, though it has code for their vendor. It had nothing for them
    /// before it was pruned either.
    pub nothing_for: Vec<String>,
    /// The members of an archive that had code for other GPUs alone, and have none now.
    pub emptied_members: Vec<String>,
}

/// What one GPU gets from the files that have code for its vendor. Each of these files is in exactly one count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PrunedGpu {
    /// The GPU's target ID.
    pub gpu: String,
    /// The number of files that have machine code for the GPU.
    pub native: usize,
    /// The number of files whose code must first be compiled or linked for the GPU.
    pub compiled: usize,
    /// The number of files that serve the GPU only with some drivers or settings.
    pub perhaps: usize,
    /// The number of files that have nothing for the GPU.
    pub nothing: usize,
}
