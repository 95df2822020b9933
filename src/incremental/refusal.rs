//! The reasons for which a target gets an ordinary device link although `--incremental` was asked for.
//!
//! An incremental link compiles the program in *parts*, each in a job that is cached by itself. Any of its steps may
//! return a [`Refusal`]. The caller then falls back to a *whole link*, which does LTO on the whole program at once.

use std::fmt;

use crate::base::{Error, ErrorKind};

/// The reason for giving up on parts. A refusal is no error: the target then gets an ordinary link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The program is too small for parts to save any work.
    Small,
    /// All inputs are machine code, so a whole link compiles nothing.
    Compiled,
    /// The program, its options or its tools have something with which parts could differ from a whole link.
    Expected(String),
    /// fatlink has a bug: one of its own checks has failed, or a tool has rejected what fatlink wrote and yet links the
    /// whole program.
    Fault(String),
}

impl Refusal {
    /// Whether the whole link does work that parts might have saved.
    pub(crate) fn costs_time(&self) -> bool {
        matches!(self, Self::Expected(_) | Self::Fault(_))
    }

    /// The refusal for an input that cannot be read. If the input is damaged, the whole link will say so.
    pub(super) fn of_input(error: &Error) -> Self {
        Self::Expected(error.to_string())
    }
}

/// Converts an error from reading or editing what fatlink or LLVM has written during the link.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported | ErrorKind::Limit => Self::Expected(error.to_string()),
            _ => Self::Fault(error.to_string()),
        }
    }
}

/// Writes the reason on one line.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = match self {
            Self::Small => "it is too small to gain from parts",
            Self::Compiled => "its inputs are machine code already",
            Self::Expected(reason) | Self::Fault(reason) => reason,
        };
        let mut lines = reason.lines().map(|line| line.trim().trim_start_matches("note: "));
        f.write_str(lines.next().unwrap_or_default())?;
        if let Some(detail) = lines.next() {
            write!(f, ": {detail}")?;
        }
        if matches!(self, Self::Fault(_)) {
            f.write_str(" (this is a fault of fatlink's; please report it)")?;
        }
        Ok(())
    }
}
