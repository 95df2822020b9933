//! This file holds the options of a link, and the values that follow from them.
//!
//! Most fields of [`Options`] are set by the option of the same name, which the table in `settings.rs` describes. Two
//! of clang's tools come up here: `clang-linker-wrapper` (the *wrapper*), which fatlink can replace, and *HIP's old
//! driver*, which is clang without `--offload-new-driver`.
//!
//! A *device link* links the device code for one GPU into an *image*, and a *fat binary* is a container of images. A
//! *job* is a run of device tools whose result is cached. A linker's *line* is its command line.

pub(super) mod file;
pub(super) mod nvcc;
pub(crate) mod settings;
pub(crate) mod targets;

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
};

use self::{nvcc::NvccFlags, targets::TargetChoice};
use super::driver::Clang;
use crate::{
    backend::{driver::DriverOptions, toolchain::Hints},
    base::{Observer, OffloadKind, Result, sys::process::Scratch},
    jobs::{
        cache::{self, RemoteCache, RemoteSettings},
        exec::{self, Runner},
    },
    linkers::line::{Flavor, LinkLine},
};

/// The settings of a link. The default links every target in the inputs, with the cache on.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) linker: Option<PathBuf>,
    pub(crate) llvm_dir: Option<PathBuf>,
    pub(crate) cuda_path: Option<PathBuf>,
    pub(crate) jobs: Option<usize>,
    pub(crate) no_cache: bool,
    pub(crate) cache: cache::CacheSettings,
    /// The `--cache-*` options that concern the remote cache.
    pub(crate) remote: RemoteSettings,
    /// The client of the remote cache. It is set only while a link that has a remote cache runs.
    pub(crate) remote_cache: Option<Arc<RemoteCache>>,
    /// The command, such as `srun`, through which each job is run.
    pub(crate) launcher: Option<Vec<OsString>>,
    pub(crate) work_dir: Option<PathBuf>,
    /// Whether device LTO is cut into *parts*, which are compiled and cached separately.
    pub(crate) incremental: bool,
    /// The number of bitcode instructions that are worth a part of their own.
    pub(crate) part_size: Option<usize>,
    pub(crate) no_check: bool,
    pub(crate) if_prelinked: IfPrelinked,
    pub(crate) compress: bool,
    pub(crate) compression_level: Option<i32>,
    /// The options that choose the targets and give them options of their own.
    pub(crate) choice: TargetChoice,
    /// What nvcc's options add to the device links.
    pub(crate) nvcc: NvccFlags,
    pub(crate) emit_images: Option<PathBuf>,
    pub(crate) dry_run: bool,
    pub(crate) explain: bool,
    pub(crate) save_temps: bool,
    /// The tar file in which the link is captured for a bug report.
    pub(crate) reproduce: Option<PathBuf>,
    pub(crate) verbose: bool,
    pub(crate) trace: Option<PathBuf>,
    /// The syntax of the host linker's line, if the name that fatlink was started under tells it.
    pub(crate) flavor: Option<Flavor>,
    /// The name that fatlink was started under and its arguments, which `--reproduce` captures.
    pub(crate) invocation: Option<Vec<OsString>>,
    /// The files that options were read from, which `--reproduce` captures.
    pub(crate) option_files: Vec<PathBuf>,
    /// The clang that started this link, if the operating system shows it.
    pub(crate) clang: Option<Clang>,
    /// The wrapper's options, if fatlink stands in for `clang-linker-wrapper`.
    pub(crate) wrapper: Option<WrapperOptions>,
}

/// What a link does when another tool has linked its relocatable device code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum IfPrelinked {
    /// The link goes on, and a note tells how to let fatlink make the device link.
    #[default]
    Note,
    /// The link goes on in silence.
    Ignore,
    /// The link fails.
    Error,
}

/// The options that clang gives `clang-linker-wrapper`, other than those that have a field in [`Options`].
#[derive(Clone, Debug, Default)]
pub(crate) struct WrapperOptions {
    pub(crate) host_triple: Option<String>,
    /// The options for the device links.
    pub(crate) device: DriverOptions,
    /// The values of `-mllvm`, which the host's LTO gets as well.
    pub(crate) llvm_options: Vec<OsString>,
    /// The GPUs of `--offload-arch`, which clang 21 and later pass on.
    pub(crate) gpus: Vec<String>,
    /// Finished images that take the place of a device link.
    pub(crate) override_images: Vec<(OffloadKind, PathBuf)>,
    /// Whether the output is the fat binary, with no host link (`--emit-fatbin-only`). clang compiles HIP code that is
    /// not relocatable in this way.
    pub(crate) fatbin_only: bool,
    /// The options as they were given, for handing the link over to LLVM's wrapper.
    pub(crate) args: Vec<OsString>,
    /// The options that stood among the wrapper's and that fatlink does not know. They are also on the host linker's
    /// line.
    pub(crate) unknown: Vec<OsString>,
}

impl Options {
    /// The default options, changed by the `FATLINK_` variables of the environment.
    pub fn from_environment() -> Result<Self> {
        settings::from_environment()
    }

    /// Applies the option `--NAME=VALUE` of `fatlink link`. The value of a switch is `on` or `off`.
    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<&mut Self> {
        let (setting, negated) = settings::find(name)?;
        setting.apply(self, Some(value.as_ref()), negated)?;
        Ok(self)
    }

    /// The syntax of a host linker's arguments. It is guessed unless the name that fatlink was started under tells it.
    pub(crate) fn flavor_of(&self, args: &[OsString]) -> Flavor {
        self.flavor.unwrap_or_else(|| Flavor::guess(self.linker.as_deref().unwrap_or("".as_ref()), args))
    }

    /// Whether the link is a step of compiling code that is not relocatable, and ends with the fat binary.
    pub(super) fn is_compilation(&self) -> bool {
        self.wrapper.as_ref().is_some_and(|wrapper| wrapper.fatbin_only)
    }

    /// The options that apply to this run. A compilation ignores the choice of targets and `--emit-images`, which an
    /// environment variable may have set for the build's links.
    pub(super) fn in_effect(&self) -> Cow<'_, Self> {
        if self.is_compilation() {
            return Cow::Owned(Self { choice: TargetChoice::default(), emit_images: None, ..self.clone() });
        }
        Cow::Borrowed(self)
    }

    /// The arguments of the clang that started this link. The list is empty if the operating system does not show them.
    pub(crate) fn clang_args(&self) -> &[OsString] {
        self.clang.as_ref().map_or(&[], |clang| &clang.args)
    }

    /// The clang that started this link, if it is HIP's old driver and runs fatlink once for each GPU as its `lld`.
    pub(super) fn old_hip_driver(&self) -> Option<&Clang> {
        self.clang.as_ref().filter(|clang| self.wrapper.is_none() && clang.finds_our_lld())
    }

    /// The files of finished images that take the place of a device link, each with its language.
    pub(super) fn overrides(&self) -> &[(OffloadKind, PathBuf)] {
        self.wrapper.as_ref().map_or(&[], |wrapper| &wrapper.override_images)
    }

    /// The options for the device links that come from the compiler: the wrapper's and nvcc's.
    pub(super) fn driver_options(&self) -> DriverOptions {
        let of_wrapper = self.wrapper.as_ref().map(|wrapper| wrapper.device.clone()).unwrap_or_default();
        DriverOptions { nvlink: self.nvcc.for_nvlink.clone(), ..of_wrapper }
    }

    /// What the options and the host linker's line tell about where the toolchain is.
    pub(super) fn hints(&self, line: &LinkLine) -> Hints {
        Hints {
            llvm_dir: self.llvm_dir.clone(),
            cuda_path: self.cuda_path.clone(),
            driver: self.clang.as_ref().map(|clang| clang.program.clone()),
            linker: self.linker.clone(),
            library_dirs: line.search_dirs(),
        }
    }

    /// Creates the folder for the intermediate files of the link that writes `output`.
    pub(super) fn scratch(&self, output: &Path) -> Result<Scratch> {
        if self.save_temps && !self.dry_run {
            return Scratch::kept(&output.with_added_extension("fatlink-temps"));
        }
        // A launcher may run jobs on other nodes of a cluster, which share the build folder but not the folder for
        // temporary files.
        let beside_output = self.launcher.as_ref().map(|_| output.with_file_name("."));
        Scratch::new(self.work_dir.clone().or(beside_output).as_deref())
    }

    /// Creates the runner of the link's jobs.
    pub(super) fn runner<'r>(&self, scratch: &'r Scratch, observer: Observer<'r>) -> Result<Runner<'r>> {
        let Self { jobs, launcher, dry_run, explain, cache, remote_cache, no_cache, save_temps, .. } = self.clone();
        // `--save-temps` turns the cache off, since a cache hit would leave no temporary files to look at.
        let cache = (!no_cache && !save_temps).then_some(cache);
        Runner::new(exec::RunnerSettings { jobs, cache, remote_cache, launcher, dry_run, explain }, scratch, observer)
    }
}
