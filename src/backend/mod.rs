//! Turns device links into *jobs*: runs of tools that fatlink caches as a whole. Each run is one *step* of its job.
//!
//! A [`Variant`] is one device link. clang knows what its options mean for each linker, so it is asked with `-###` for
//! the variant's [`DeviceCommand`], and what it prints is its *answer*. That command is then run directly, which makes
//! the tool and every file that it reads known to the cache. A [`Recipe`] adds the options that depend on the link's
//! inputs, and turns those [`DeviceInput`]s into jobs. An incremental link has one job for each *part* of the program,
//! and one that *joins* their objects.
//!
//! Each kind of device (AMD, NVIDIA, the CPU) implements [`Backend`], which finds the command. The command's tools
//! implement [`Linker`], which spells the steps.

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
    command::{DeviceCommand, commands},
    cpu::{HostLibraries, ReferencedSymbols},
    level::Level,
    part::{LtoTraits, PartWork},
    recipe::Recipe,
    variant::Variant,
};
use self::{
    device_line::{DeviceLine, Files},
    driver::{ClangAnswer, DriverOptions, SortedOptions},
    recipe::NamedInput,
    toolchain::{Hints, Llvm},
};
use crate::{
    base::{Arena, Error, ImageFormat, Origin, Result, Target, Vendor},
    jobs::job::{Arg, Footprint, Step},
    linkers::line::LinkLine,
};

/// The name of a link's result in its job's folder.
const OUTPUT: &str = "linked.img";

/// One option of a linker: a single argument, or two if the value is an argument of its own.
pub(crate) type LinkerOption = Vec<Arg>;

/// One file of device code.
#[derive(Clone, Copy)]
pub(crate) struct DeviceInput<'i, 'a> {
    pub(crate) origin: &'i Origin,
    pub(crate) bytes: &'a [u8],
    /// The target features that bitcode was compiled for, such as its PTX version: `+ptx88`.
    pub(crate) features: Option<&'i str>,
}

/// The arguments that give a device link for the CPU the host's libraries.
#[derive(Default)]
pub(crate) struct HostLibraryArgs {
    /// The `-L` options. They go ahead of the system's folders, which may have a library of the same name.
    pub(crate) folders: Vec<Arg>,
    pub(crate) libraries: Vec<Arg>,
    /// The first static library in `libraries`, if there is one.
    pub(crate) archive: Option<PathBuf>,
    /// Arguments for the host's line. They name the shared libraries that only the device calls, and that the loader
    /// would not find for the device.
    pub(crate) for_host: Vec<OsString>,
}

/// What the device commands of one link are made from.
pub(crate) struct BackendSetup<'s> {
    /// What is known about where LLVM and CUDA are installed.
    pub(crate) hints: &'s Hints,
    /// The LLVM installation. A failure to find one is reported only by a back end that turns out to need it.
    pub(crate) llvm: Result<Llvm>,
    pub(crate) driver: &'s DriverOptions,
    /// The host linker's command line.
    pub(crate) host_line: &'s LinkLine,
    /// The optimisation level for the device links whose own options name none.
    pub(crate) level: Option<Level>,
    /// Whether bitcode that clang has finished optimising gets code generation alone, as in an incremental compile.
    pub(crate) trusts_optimised_code: bool,
    pub(crate) save_temps: bool,
    /// Tells whether a host object or library carries device code.
    pub(crate) has_device_code: &'s dyn Fn(&Path) -> bool,
    pub(crate) arena: &'s Arena,
}

impl BackendSetup<'_> {
    pub(crate) fn llvm(&self) -> Result<&Llvm> {
        self.llvm.as_ref().map_err(Clone::clone)
    }
}

/// What a [`Backend`] is asked to link: one variant, with its options sorted by the program that reads them.
struct BackendRequest<'r> {
    backend: &'static dyn Backend,
    setup: &'r BackendSetup<'r>,
    variant: &'r Variant,
    options: SortedOptions,
}

/// A kind of device. It knows what clang and the linker must be told to link for that kind.
trait Backend {
    /// Whether the target's processor is one of this kind. The name comes from an input and becomes part of a command,
    /// so an unknown one must be refused.
    fn knows(&self, target: &Target) -> bool;

    /// Whether the device runs in the host's process, and so links shared libraries as the host does.
    fn is_in_process(&self) -> bool {
        false
    }

    /// Whether clang must be asked for the linker's command.
    fn needs_clang(&self, _request: &BackendRequest<'_>) -> bool {
        true
    }

    /// The options that tell clang about the target. The files that clang's answer depends on are added to `files`.
    fn clang_options(&self, request: &BackendRequest<'_>, llvm: &Llvm, files: &mut Files) -> Vec<Arg>;

    /// The linker options that the link needs, and that clang's answer may lack.
    fn linker_options(&self, _request: &BackendRequest<'_>) -> Vec<OsString> {
        Vec::new()
    }

    /// The linker options that set this level for LTO and code generation.
    fn level_options(&self, level: u8) -> Vec<String> {
        vec![format!("-plugin-opt=O{level}")]
    }

    /// Gives the linker options that these inputs need. An input may be replaced with an edited copy.
    fn adapt<'a>(
        &self,
        _inputs: &mut [DeviceInput<'_, 'a>],
        _setup: &BackendSetup<'_>,
        _arena: &'a Arena,
    ) -> Result<Vec<&'static str>> {
        Ok(Vec::new())
    }

    /// The folders in which the vendor keeps device libraries.
    fn library_dirs(&self, _request: &BackendRequest<'_>) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Finds the tools that carry out clang's answer, whose arguments have been parsed into `line`.
    fn linker(
        &self,
        request: &BackendRequest<'_>,
        answer: &ClangAnswer,
        line: &mut DeviceLine,
    ) -> Result<Box<dyn Linker>>;
}

/// The tools of one device link. They turn a recipe and its inputs into the steps of a job.
trait Linker: Sync {
    /// The steps from the inputs to the finished image. The same steps join the parts of an incremental link.
    fn link(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>]) -> Result<Vec<Step>>;

    /// The steps of one job of an incremental link. The recipe already has the LTO options for `work`.
    fn part(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>], work: PartWork) -> Result<Vec<Step>>;

    /// The format of the parts' objects, or the reason why these tools cannot link in parts.
    fn part_format(&self) -> Result<ImageFormat, String>;

    /// The files that the tools find by themselves, besides those that options name.
    fn searches(&self, _recipe: &Recipe<'_>, _arena: &Arena) -> Footprint {
        Footprint::Known(Vec::new())
    }

    /// The options for tools other than the linker, such as ptxas.
    fn other_options(&self) -> &[LinkerOption] {
        &[]
    }
}

/// The back end that can link for `target`.
fn backend_for(target: &Target) -> Result<&'static dyn Backend> {
    let unknown = || Error::unsupported(format!("fatlink cannot link for `{target}`"));
    let backend: &dyn Backend = match target.vendor() {
        Vendor::Amd => &amd::AmdBackend,
        Vendor::Nvidia => &nvidia::NvidiaBackend,
        Vendor::Cpu => &cpu::CpuBackend,
        Vendor::Spirv => return Err(unknown()),
    };
    (is_plain_word(target.triple()) && backend.knows(target)).then_some(backend).ok_or_else(unknown)
}

pub(crate) fn can_link(target: &Target) -> bool {
    backend_for(target).is_ok()
}

/// Whether the text has only characters that are usual in a triple or a processor's name.
fn is_plain_word(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
}
