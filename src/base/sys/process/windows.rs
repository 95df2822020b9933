//! Starts and stops child processes on Windows, and handles Ctrl-C. The parent module imports this file as `os`, and
//! `unix.rs` has the same functions for other systems. An exception that ends a child is reported as Unix's signals
//! are.

use std::process::{Command, ExitStatus, Stdio};

use super::Ending;

/// How many bytes of arguments surely fit on a command line.
pub(crate) const LONGEST_COMMAND: usize = 30_000;

#[link(name = "kernel32")]
unsafe extern "system" {
    fn SetConsoleCtrlHandler(handler: extern "system" fn(u32) -> i32, add: i32) -> i32;
}

/// Makes Ctrl-C, Ctrl-Break and closing the console stop the children and remove temporary files and unfinished
/// outputs.
#[cfg(feature = "cli")]
pub(crate) fn handle_signals() {
    // The handler runs on a thread of its own. It declines the event, so that the default handler ends the process.
    extern "system" fn react(_event: u32) -> i32 {
        super::pending::abandon();
        0
    }
    // SAFETY: the handler is a function, and so lives as long as the process.
    unsafe { SetConsoleCtrlHandler(react, 1) };
}

/// Does nothing. A child needs no process group on Windows, since `taskkill` follows parentage.
pub(super) fn isolate(_command: &mut Command) {}

/// Kills the processes with these IDs, and all their descendants.
pub(super) fn stop(children: &[u32]) {
    for child in children {
        let mut taskkill = Command::new("taskkill");
        let _ = taskkill
            .args(["/F", "/T", "/PID", &child.to_string()])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status();
    }
}

pub(super) fn ending(status: ExitStatus) -> Ending {
    // Exception codes have the top bit set.
    let code = status.code().unwrap_or(1);
    if code < 0 { Ending::Signal(code) } else { Ending::Status(code) }
}

pub(super) fn signal_name(code: i32) -> String {
    format!("exception {code:#x}")
}

/// Imitates `exec`: runs the command, and exits with its status. It returns only if the command cannot be run.
#[cfg(feature = "cli")]
pub(super) fn replace_process(command: &mut Command) -> std::io::Error {
    match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(cause) => cause,
    }
}
