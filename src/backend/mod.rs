//! Device links as jobs, for each kind of device.
//!
//! clang knows what its options mean for each linker, so it is asked for the [`Command`]. That command is then run
//! directly, which makes the tool and every file that it reads known to the cache. A [`Recipe`] adds what depends on the
//! link's members, and turns [`Input`]s into jobs.
//!
//! A kind of device is a [`Backend`], which finds the command, and the [`Linker`] that it names, which spells the steps.

mod amd;
mod command;
mod cpu;
pub(crate) mod device_line;
pub(crate) mod driver;
mod elf;
mod level;
mod nvidia;
mod optimised;
mod part;
mod recipe;
mod thin;
pub(crate) mod toolchain;
pub(crate) mod variables;
mod variant;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

pub(crate) use self::{
    command::{Command, commands},
    cpu::{HostLibraries, Needs},
    level::Level,
    part::{LtoTraits, PartWork},
    recipe::{Input, Recipe},
    variant::Variant,
};
use self::{
    device_line::{DeviceLine, Files},
    driver::{Answer, DriverOptions, SortedOptions},
    recipe::Named,
    toolchain::{Hints, Llvm},
};
use crate::{
    base::{Arena, Error, ImageFormat, Result, Target, Vendor},
    jobs::job::{Arg, Footprint, Step},
    linkers::line::LinkLine,
};

/// The name of a link's result in its job's folder.
const OUTPUT: &str = "linked.img";

/// An option, with its value where that is a word of its own.
pub(crate) type LinkerOption = Vec<Arg>;

/// What the device commands of one link are made from.
pub(crate) struct Setup<'s> {
    pub(crate) hints: &'s Hints,
    /// An error only for a back end that turns out to need it.
    pub(crate) llvm: Result<Llvm>,
    pub(crate) driver: &'s DriverOptions,
    pub(crate) host_line: &'s LinkLine,
    /// For the links whose own options name none.
    pub(crate) level: Option<Level>,
    /// Whether bitcode that clang has finished optimising gets code generation alone, as in an incremental compile.
    pub(crate) trusts_optimised_code: bool,
    pub(crate) save_temps: bool,
    /// Whether a host object or library carries device code.
    pub(crate) has_device_code: &'s dyn Fn(&Path) -> bool,
    pub(crate) arena: &'s Arena,
}

impl Setup<'_> {
    pub(crate) fn llvm(&self) -> Result<&Llvm> {
        self.llvm.as_ref().map_err(Clone::clone)
    }
}

/// One device link, and its options.
struct Request<'r> {
    backend: &'static dyn Backend,
    setup: &'r Setup<'r>,
    variant: &'r Variant,
    words: SortedOptions,
}

trait Backend {
    /// Whether the processor is one of this kind. Its name comes from an input, and becomes part of a command.
    fn knows(&self, target: &Target) -> bool;

    /// Whether the device runs in the host's process, and so links shared libraries as the host does.
    fn is_in_process(&self) -> bool {
        false
    }

    fn needs_clang(&self, _request: &Request<'_>) -> bool {
        true
    }

    /// What clang is told about the target. `files` gets those that its answer depends on.
    fn clang_options(&self, request: &Request<'_>, llvm: &Llvm, files: &mut Files) -> Vec<Arg>;

    /// Linker options that clang may leave out.
    fn linker_options(&self, _request: &Request<'_>) -> Vec<OsString> {
        Vec::new()
    }

    /// The linker options that set this level for LTO and code generation.
    fn level_options(&self, level: u8) -> Vec<String> {
        vec![format!("-plugin-opt=O{level}")]
    }

    /// The linker options that these inputs need. It may also replace an input.
    fn adapt<'a>(
        &self,
        _inputs: &mut [Input<'_, 'a>],
        _setup: &Setup<'_>,
        _arena: &'a Arena,
    ) -> Result<Vec<&'static str>> {
        Ok(Vec::new())
    }

    /// Where the vendor keeps device libraries.
    fn library_dirs(&self, _request: &Request<'_>) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The tools for clang's answer, which has been read into `line`.
    fn linker(&self, request: &Request<'_>, answer: &Answer, line: &mut DeviceLine) -> Result<Box<dyn Linker>>;
}

trait Linker: Sync {
    /// From the inputs to the finished image. This also joins the parts of an incremental link.
    fn link(&self, recipe: &Recipe<'_>, inputs: &[Named<'_>]) -> Result<Vec<Step>>;

    /// From some bitcode to the outputs of one job of an incremental link. The recipe has the work's options for LTO.
    fn part(&self, recipe: &Recipe<'_>, inputs: &[Named<'_>], work: PartWork) -> Result<Vec<Step>>;

    /// The format of the parts' objects, or why there can be none.
    fn part_format(&self) -> Result<ImageFormat, String>;

    /// The files that the tools find by themselves, besides those that options name.
    fn searches(&self, _recipe: &Recipe<'_>, _arena: &Arena) -> Footprint {
        Footprint::Known(Vec::new())
    }

    /// The options for other tools than the linker.
    fn other_options(&self) -> &[LinkerOption] {
        &[]
    }
}

/// The back end that can link for `target`.
fn of(target: &Target) -> Result<&'static dyn Backend> {
    let unknown = || Error::unsupported(format!("fatlink cannot link for `{target}`"));
    let backend: &dyn Backend = match target.vendor() {
        Vendor::Amd => &amd::Amd,
        Vendor::Nvidia => &nvidia::Nvidia,
        Vendor::Cpu => &cpu::Cpu,
        Vendor::Spirv => return Err(unknown()),
    };
    (is_plain_word(target.triple()) && backend.knows(target)).then_some(backend).ok_or_else(unknown)
}

pub(crate) fn can_link(target: &Target) -> bool {
    of(target).is_ok()
}

fn is_plain_word(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
}
