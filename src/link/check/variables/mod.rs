//! Checks that a writable device variable exists only once on each GPU.
//!
//! An *image* is the result of a *device link*: the linked device code of one language for one GPU. Each image that
//! holds a variable has a copy of its own, and what is written to one copy never reaches another. A variable can come
//! to exist twice in four ways, and each has its file:
//!
//! - `languages`: the program has images for two languages, such as CUDA and OpenMP.
//! - `program`: the program and one of its libraries have each had a device link.
//! - `cpu_device`: the program's kernels run on the CPU, and use a library's host code.
//! - `pairs`: two shared libraries have each had a device link.
//!
//! `library` reads the libraries, `exported` tells which of their variables other host code may access, and `copies`
//! decides whether two copies can come to differ. `evidence` gathers what a link knows about the use of its own
//! variables, from `writes` for the device code and from `host_access` for the host code.
//!
//! `program` and `pairs` return [`SecondCopy`] values. The functions here turn those into errors, once it is known
//! which libraries the program loads.

mod copies;
mod cpu_device;
mod evidence;
mod exported;
mod host_access;
mod languages;
mod library;
mod pairs;
mod program;
mod writes;

use std::{cell::LazyCell, path::Path};

pub(super) use self::languages::across_languages;
pub(in crate::link) use self::{evidence::records, pairs::between_libraries, program::in_libraries};
use super::Findings;
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, Target},
    format::host::read,
    jobs::{cache::Memo, exec::Runner},
    link::members::DeviceMember,
    linkers::inputs::LoadedObject,
};

/// One of the program's device links, with the image that it has made.
pub(in crate::link) struct FinishedDeviceLink<'p, 'a> {
    /// The language and the target of the link.
    pub(in crate::link) variant: &'p Variant,
    pub(in crate::link) members: &'p [DeviceMember<'p, 'a>],
    pub(in crate::link) image: &'a [u8],
    /// Whether the link is for OpenMP's CPU device, whose code runs in the host's process and can use its libraries.
    pub(in crate::link) is_in_process: bool,
    /// All the objects whose host code ends up in one file with the image, if they are known.
    pub(in crate::link) host_objects: Option<&'p [LoadedObject<'a>]>,
    /// The runner whose cache keeps what is found out about the device code, and the name of the output to keep it
    /// under.
    pub(in crate::link) cache: Option<(&'p Runner<'p>, &'p Path)>,
}

impl FinishedDeviceLink<'_, '_> {
    fn memo(&self) -> Memo<'_> {
        let Some((runner, output)) = self.cache else { return Memo::default() };
        let output = output.as_os_str().as_encoded_bytes();
        runner.memo().about("variables").about(output).about(format!("{} {}", self.variant.kind, self.variant))
    }
}

/// A variable that exists twice if the program loads certain shared libraries.
pub(in crate::link) struct SecondCopy {
    /// The `DT_NEEDED` name of each library that must be loaded for the variable to exist twice. A file that is not a
    /// shared ELF library has no such name, and counts as always loaded.
    library_names: Vec<Vec<u8>>,
    /// The error to report if all of the libraries are loaded.
    finding: Diagnostic,
}

/// Makes an error of every second copy. This is for callers that cannot know which libraries the program will load.
pub(in crate::link) fn in_any_library(copies: &[SecondCopy]) -> Findings {
    Findings { errors: copies.iter().map(|copy| copy.finding.clone()).collect(), warnings: Vec::new() }
}

/// Makes an error of each second copy whose libraries the linked file `output` loads.
///
/// A linker may drop a library that is not needed. If the output cannot be read, every library counts as loaded.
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

/// Returns the last component of a path.
fn without_folders(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Whether one GPU could load images for both targets, because the code for one of them runs wherever the other's does.
fn share_a_gpu(first: &Target, second: &Target) -> bool {
    first.fits(second) || second.fits(first)
}
