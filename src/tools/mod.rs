//! The operations of fatlink other than linking. Each one returns a report and prints nothing.
//!
//! `inspect` examines device code, `package` packs, extracts and drops it, and `wrap` puts it into a host object.
//! `loading` is their model of what a GPU loads. `dropin` replaces LLVM's bundler and packager. `cache`, `doctor` and
//! `targets` report on the link cache, the installed tools and the known GPUs.

pub mod cache;
pub mod doctor;
#[cfg(feature = "cli")]
pub(crate) mod dropin;
pub mod inspect;
pub(crate) mod loading;
pub mod package;
pub mod targets;
pub mod wrap;

use std::{fmt::Display, path::Path};

use serde::Serializer;

/// Serialises a path as it is displayed, so that a path which is not UTF-8 is no error.
fn path_as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Serialises each item as the text that it displays.
fn each_as_text<S: Serializer>(items: &[impl Display], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(items.iter().map(ToString::to_string))
}
