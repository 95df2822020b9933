//! Runs child processes and makes temporary files, and sees to it that neither outlives the link.
//!
//! Each child leads a process group, so that stopping it also stops what it started. Whatever must not be left behind
//! is listed in one table (`pending`), which the thread that handles signals cleans up before the process ends.

mod ancestors;
mod child;
mod linker_run;
mod pending;
mod scratch;
mod tokens;
#[cfg(unix)]
mod unix;
#[cfg(all(unix, feature = "cli"))]
mod unix_signals;
#[cfg(windows)]
mod windows;

#[cfg(feature = "cli")]
pub(crate) use self::linker_run::become_program;
pub(super) use self::pending::Temporary;
#[cfg(unix)]
use self::unix as os;
#[cfg(all(unix, feature = "cli"))]
pub(crate) use self::unix_signals::handle_signals;
#[cfg(windows)]
use self::windows as os;
#[cfg(all(windows, feature = "cli"))]
pub(crate) use self::windows::handle_signals;
pub(crate) use self::{
    ancestors::Process,
    child::{Children, Ending},
    linker_run::{Capture, CapturedStreams, LinkerRun, run_host_linker},
    os::LONGEST_COMMAND,
    scratch::Scratch,
    tokens::{Jobserver, Token},
};
