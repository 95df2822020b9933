//! The operations besides linking. They return reports and never print.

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

fn path_as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn each_as_text<S: Serializer>(items: &[impl Display], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(items.iter().map(ToString::to_string))
}
