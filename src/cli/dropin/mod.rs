//! The command lines of the stand-ins for LLVM's packaging tools.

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

type ToolMain = fn(&'static str, &[OsString]) -> Result<()>;

/// Each program name, and what runs on the arguments after it.
pub(super) const TOOLS: &[(&str, ToolMain)] =
    &[(bundler::NAME, bundler::run), (packager::NAME, packager::run), (packager::OLD_NAME, packager::run)];

/// Vendors add options and kinds to these tools. Nothing has been written when one is met.
pub(super) fn run(&(name, tool): &(&'static str, ToolMain), args: &[OsString]) -> Result<()> {
    tool(name, args).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => hand_over(name, args).unwrap_or(error),
        // LLVM's tools exit with status 1 for a wrong call too.
        ErrorKind::Usage => Error::from_diagnostic(ErrorKind::Unsupported, error.diagnostic().clone()),
        _ => error,
    })
}

/// Becomes the tool that the stand-in has displaced. It returns `None` if there is none, and else only on a failure.
fn hand_over(name: &str, args: &[OsString]) -> Option<Error> {
    let mut command = Command::new(toolchain::displaced(name, clang::program().as_deref())?);
    command.args(args);
    Some(process::become_program(command))
}
