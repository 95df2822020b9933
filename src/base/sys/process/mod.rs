//! Child processes, temporary files, and the promise that neither outlives the link.
//!
//! Each child leads a process group, so that stopping it also stops what it started. Whatever must not be left behind
//! is listed in one table (`pending`), which the signal thread works off before the process ends.

mod ancestors;
mod child;
mod host_linker;
mod pending;
mod scratch;
mod tokens;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

pub(super) use self::pending::Temporary;
#[cfg(unix)]
use self::unix as os;
#[cfg(windows)]
use self::windows as os;
pub(crate) use self::{
    ancestors::Process,
    child::{Children, Ending},
    host_linker::{Capture, LinkerRun, Printed, become_program, run_host_linker},
    os::{LONGEST_COMMAND, handle_signals},
    scratch::Scratch,
    tokens::{Jobserver, Token},
};
