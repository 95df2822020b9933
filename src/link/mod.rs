//! Linking a program with its device code.
//!
//! ```no_run
//! let mut options = fatlink::link::Options::default();
//! options.set("linker", "lld")?.set("offload", "mi300x")?;
//! let args = ["-shared", "-o", "libsolver.so", "solver.o"].map(Into::into);
//! let report = fatlink::link::link(&options, &args, &|_event| {})?;
//! println!("linked for {:?}", report.targets);
//! # Ok::<(), fatlink::Error>(())
//! ```

mod args;
pub(crate) mod check;
mod context;
mod device;
mod device_pipeline;
pub(crate) mod driver;
mod findings;
mod host;
mod images_only;
mod log;
pub(crate) mod members;
mod nvcc;
#[cfg(feature = "cli")]
pub(crate) mod old_hip_driver;
mod options;
mod plan;
mod register;
mod remote_cache;
mod reproduce;
mod stages;
pub(crate) mod targets;
mod trace;
pub(crate) mod units;

use std::{ffi::OsString, path::PathBuf, process::Command};

#[cfg(feature = "cli")]
pub(crate) use self::host::NESTED;
#[cfg(any(fuzzing, test))]
pub(crate) use self::nvcc::flags::of_words as nvcc_flags;
pub use self::options::Options;
pub(crate) use self::{
    args::LinkerArgs,
    options::{IfPrelinked, WrapperOptions, settings},
};
use self::{context::LinkContext, findings::Findings, host::HostInputs, log::Log};
use crate::{
    base::{
        Observer, Result,
        sys::process::{self, Capture},
    },
    linkers::line::Flavor,
};

/// What a link did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The device links that were made, such as `gfx90a:xnack+` or `compute_80`.
    pub targets: Vec<String>,
}

/// Links the device code in the files that `args`, a host linker's command line, names, and then runs that linker.
/// Its messages go to this process's standard streams; fatlink's own go to `observer`.
pub fn link(options: &Options, args: &[OsString], observer: Observer<'_>) -> Result<Report> {
    match run(options, LinkerArgs::expand(args, options.flavor_of(args))?, observer)? {
        LinkOutcome::Linked(report) => Ok(report),
        LinkOutcome::HandOver(command, output) => {
            let mut run = process::run_host_linker(*command, &output, Capture::Nothing)?;
            run.show()?;
            run.accept();
            Ok(Report::default())
        }
    }
}

/// Writes the object that `nvcc -dlink` writes for `args`, which are nvcc's options, objects and libraries.
pub fn dlink(options: &Options, args: &[OsString], observer: Observer<'_>) -> Result<()> {
    nvcc::dlink(options, &LinkerArgs::expand(args, Flavor::Gnu)?.expanded, observer)
}

pub(crate) enum LinkOutcome {
    Linked(Report),
    /// There is nothing for fatlink to do. This command makes that output.
    HandOver(Box<Command>, PathBuf),
}

pub(crate) fn run(options: &Options, words: LinkerArgs, observer: Observer<'_>) -> Result<LinkOutcome> {
    in_session(options, observer, |options, observer| stages::run(&options.in_effect(), words, observer))
}

/// Runs any kind of link with what lasts from its start to its end: the trace and the remote cache.
fn in_session<T>(
    options: &Options,
    observer: Observer<'_>,
    link: impl FnOnce(&Options, Observer<'_>) -> Result<T>,
) -> Result<T> {
    trace::record(options, observer, |observer| {
        remote_cache::around(options, observer, |options| link(options, observer))
    })
}
