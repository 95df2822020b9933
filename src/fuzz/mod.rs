//! Harness points for the fuzzers, which `scripts/fuzz` runs. Each takes any bytes, and must neither panic nor hang.
//!
//! None opens a file that its input names.

mod binary;
mod text;

use std::{fs, hint::black_box, path::Path};

use tempfile::TempDir;

use crate::base::Result;

/// Reads one input.
pub type Harness = fn(&[u8]);

/// Each target's name, which is also that of its folder of seeds.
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

/// Words an error as the commands would, since that is part of handling bad input.
fn attempt<T>(result: Result<T>) -> Option<T> {
    black_box(result).map_err(|error| black_box(error.to_string())).ok()
}

/// For the operations that take only a path. They may write beside it.
fn as_file(input: &[u8], run: impl FnOnce(&Path)) {
    let folder = TempDir::new().expect("cannot make a temporary folder");
    let path = folder.path().join("input");
    fs::write(&path, input).expect("cannot write a temporary file");
    run(&path);
}
