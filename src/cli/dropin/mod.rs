//! The command lines of fatlink's stand-ins for LLVM's packaging tools.
//!
//! fatlink acts as one of these tools when it is started under the tool's name. A call that it does not support is
//! handed over to the real tool.

mod bundler;
mod files;
mod options;
mod packager;

use std::{ffi::OsString, process::Command};

use super::clang;
use crate::{
    backend::toolchain,
    base::{Error, ErrorKind, Result, sys::process},
};

/// The main function of a stand-in. It is given the tool's name, and the arguments after the name.
type ToolMain = fn(&'static str, &[OsString]) -> Result<()>;

/// The name of each tool that fatlink stands in for, with the function that runs it.
pub(super) const TOOLS: &[(&str, ToolMain)] =
    &[(bundler::NAME, bundler::run), (packager::NAME, packager::run), (packager::OLD_NAME, packager::run)];

/// Runs a stand-in. Vendors add options and offload kinds to these tools, so an unsupported call goes to the real tool.
/// The stand-in has written nothing by the time that it finds a call unsupported.
pub(super) fn run(&(name, tool): &(&'static str, ToolMain), args: &[OsString]) -> Result<()> {
    tool(name, args).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => hand_over(name, args).unwrap_or(error),
        // LLVM's tools exit with status 1 for a wrong call, whereas a usage error would exit with status 2.
        ErrorKind::Usage => Error::from_diagnostic(ErrorKind::Unsupported, error.diagnostic().clone()),
        _ => error,
    })
}

/// Replaces this process with the real tool that the stand-in has displaced. Returns `None` if there is no real tool,
/// and an error if it cannot be started.
fn hand_over(name: &str, args: &[OsString]) -> Option<Error> {
    let mut command = Command::new(toolchain::displaced(name, clang::program().as_deref())?);
    command.args(args);
    Some(process::become_program(command))
}
