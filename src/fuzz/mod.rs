//! The entry points of the fuzzers, which `scripts/fuzz` runs. Each takes any bytes, and must neither panic nor hang.
//!
//! No entry point opens a file that its input names.

mod binary;
mod text;

use std::{fs, hint::black_box, path::Path};

use tempfile::TempDir;

use crate::base::Result;

/// A fuzz target, which reads one input.
pub type Harness = fn(&[u8]);

/// Each fuzz target with its name, which is also the name of its folder of seeds.
pub const TARGETS: &[(&str, Harness)] = &[
    ("containers", binary::containers),
    ("bitcode", binary::bitcode),
    ("payloads", binary::payloads),
    ("objects", binary::objects),
    ("linked", binary::linked),
    ("wheels", binary::wheels),
    ("layers", binary::layers),
    ("downloads", crate::jobs::cache::read_for_fuzzer),
    ("scripts", text::scripts),
    ("lines", text::lines),
    ("options", text::options),
];

/// Returns the value of a result. An error is formatted as the commands would, since that is part of handling bad
/// input.
fn attempt<T>(result: Result<T>) -> Option<T> {
    black_box(result).map_err(|error| black_box(error.to_string())).ok()
}

/// Writes the input to a temporary file, for an operation that takes only a path. `run` may write beside the file.
fn as_file(input: &[u8], run: impl FnOnce(&Path)) {
    let folder = TempDir::new().expect("cannot make a temporary folder");
    let path = folder.path().join("input");
    fs::write(&path, input).expect("cannot write a temporary file");
    run(&path);
}
