//! A variable that can be written must exist once on each GPU. Each image that holds it has a copy of its own, and what is
//! written to one copy never reaches the other.

mod copies;
mod languages;
mod library;
mod pairs;
mod program;

use std::{cell::LazyCell, path::Path};

pub(super) use self::languages::across_languages;
pub(in crate::link) use self::{
    pairs::between_libraries,
    program::{FinishedDeviceLink, in_libraries},
};
use super::Findings;
use crate::{
    base::{Arena, Diagnostic, Target},
    format::host::read,
};

/// A variable that exists twice if the program loads certain shared libraries.
pub(in crate::link) struct SecondCopy {
    /// The name by which a program asks for each of those libraries. Only shared ELF libraries have one.
    library_names: Vec<Vec<u8>>,
    finding: Diagnostic,
}

/// All the second copies, where it is not known which libraries the program will load.
pub(in crate::link) fn in_any_library(copies: &[SecondCopy]) -> Findings {
    Findings { errors: copies.iter().map(|copy| copy.finding.clone()).collect(), warnings: Vec::new() }
}

/// The second copies in those libraries that the linked file loads. A linker may drop a library that is not needed.
pub(in crate::link) fn in_loaded_libraries<'c>(
    copies: impl Iterator<Item = &'c SecondCopy>,
    output: &Path,
) -> Findings {
    let arena = Arena::default();
    let needed = LazyCell::new(|| Some(read::shared_library(arena.map(output).ok()?, false, &arena).ok()?.needs));
    let is_loaded = |library: &Vec<u8>| {
        needed.as_ref().is_none_or(|needed| needed.iter().any(|name| without_folders(name) == library))
    };
    let loaded = copies.filter(|copy| copy.library_names.iter().all(is_loaded));
    Findings { errors: loaded.map(|copy| copy.finding.clone()).collect(), warnings: Vec::new() }
}

fn without_folders(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

fn share_a_gpu(one: &Target, other: &Target) -> bool {
    one.fits(other) || other.fits(one)
}
