//! Links a program together with its device code.
//!
//! A link takes the command line of an ordinary (host) linker. fatlink links the device code in the files on that line
//! into one *image* (such as a cubin) for each GPU, which is called a *device link*. It then writes an object that
//! registers the images with their runtimes, and runs the host linker with that object added. `stages.rs` lists these
//! steps in order.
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
mod finished;
mod host;
mod images_only;
mod inputs;
mod log;
pub(crate) mod members;
mod nvcc;
#[cfg(feature = "cli")]
pub(crate) mod old_hip_driver;
pub(crate) mod options;
mod plan;
mod register;
mod remote_cache;
mod reproduce;
mod stages;
mod targets;
mod trace;
pub(crate) mod units;

use std::{ffi::OsString, path::PathBuf, process::Command};

#[cfg(feature = "cli")]
pub(crate) use self::host::NESTED;
#[cfg(any(fuzzing, test))]
pub(crate) use self::nvcc::flags::of_args as nvcc_flags;
pub use self::options::Options;
pub(crate) use self::{
    args::LinkerArgs,
    options::{IfPrelinked, WrapperOptions, settings},
};
use self::{context::LinkContext, findings::Findings, inputs::HostInputs, log::Log};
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

/// Links the device code in the input files of `args`, which is a host linker's command line, and then runs that
/// linker. The linker's messages go to this process's standard streams, and fatlink's own go to `observer`.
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

/// How a link that has not failed ends.
pub(crate) enum LinkOutcome {
    /// fatlink has done all that was asked of it.
    Linked(Report),
    /// fatlink has nothing to add to the link. The caller must still run the command, which writes the file at the
    /// path.
    HandOver(Box<Command>, PathBuf),
}

/// Does the work of [`link`], but returns the command of a link that is handed over instead of running it.
pub(crate) fn run(options: &Options, args: LinkerArgs, observer: Observer<'_>) -> Result<LinkOutcome> {
    in_session(options, observer, |options, observer| stages::run(&options.in_effect(), args, observer))
}

/// Calls `link` with the two services that last from the start of a link to its end: the timeline of `--trace`, and the
/// client of the remote cache, which is a server that holds the results of device links.
fn in_session<T>(
    options: &Options,
    observer: Observer<'_>,
    link: impl FnOnce(&Options, Observer<'_>) -> Result<T>,
) -> Result<T> {
    trace::record(options, observer, |observer| {
        remote_cache::with_client(options, observer, |options| link(options, observer))
    })
}
