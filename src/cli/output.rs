//! Prints results to standard output, and messages to standard error. Unlike `println!`, nothing here panics when a
//! pipe is closed.
//!
//! In a message, the ANSI escape codes make the label bold red, cyan or magenta, and `anstream` removes them where
//! colour is not wanted. `wording` makes the library's advice name the program's own flags.

use std::{fmt::Display, io::Write};

use serde::Serialize;

use super::wording;
use crate::base::{Diagnostic, Error, ErrorKind, Result, sys::files, text};

/// The version of the JSON output. Fields may be added under the same number, and none removed.
const JSON_SCHEMA_VERSION: u32 = 1;

/// Writes a command's result to standard output.
pub(super) fn print(text: impl Display) -> Result<()> {
    files::write_standard_output(|out| write!(out, "{text}"))
}

/// Writes a command's result as a JSON document.
pub(super) fn json(content: impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Document<T> {
        schema: u32,
        #[serde(flatten)]
        content: T,
    }
    let json = serde_json::to_string_pretty(&Document { schema: JSON_SCHEMA_VERSION, content });
    let json = json.map_err(|cause| Error::new(ErrorKind::Io, cause.to_string()))?;
    print(format_args!("{}\n", text::printable_json(&json)))
}

/// Writes a line to standard error in one call, so that the lines of parallel links do not mix.
pub(super) fn log(line: impl Display) {
    // There is nowhere left to report a failure.
    let _ = anstream::stderr().write_all(format!("{line}\n").as_bytes());
}

pub(super) fn error(error: &Error) {
    log(format_args!("fatlink: \x1b[1;31merror:\x1b[0m {}", wording::diagnostic(error.diagnostic())));
}

pub(super) fn note(note: &Diagnostic) {
    log(format_args!("fatlink: \x1b[1;36mnote:\x1b[0m {}", wording::diagnostic(note)));
}

pub(super) fn warning(warning: &Diagnostic) {
    log(format_args!("fatlink: \x1b[1;35mwarning:\x1b[0m {}", wording::diagnostic(warning)));
}

/// Prints all errors but the last, and returns the last so that it ends the command. With no errors it succeeds.
pub(super) fn fail_with(mut errors: Vec<Error>) -> Result<()> {
    let last = errors.pop();
    errors.iter().for_each(error);
    last.map_or(Ok(()), Err)
}
