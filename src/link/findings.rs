//! The errors and warnings that a check collects, so that the user sees them all at once.
//!
//! A *check* is one of fatlink's own tests of a link's inputs or results. A `Diagnostic` is one message, with a
//! *headline*, notes, and *cures*, which are its lines of advice. The `observer` is the caller's callback that shows
//! messages.

use crate::base::{Diagnostic, Error, ErrorKind, Event, Observer, Result};

/// The most messages of one severity that are shown. The limit exists because one wrong flag can spoil every object.
const MOST_SHOWN: usize = 10;

/// What one check has found, in the order in which it will be shown.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) errors: Vec<Diagnostic>,
    pub(crate) warnings: Vec<Diagnostic>,
}

impl Findings {
    /// Sends the warnings to `observer`, and fails if there is an error. The first error is returned whole, with the
    /// headlines and cures of the others attached. With `fatal_warnings`, every warning counts as an error.
    pub(crate) fn report(mut self, fatal_warnings: bool, observer: Observer<'_>) -> Result<()> {
        if fatal_warnings {
            let promoted = self.warnings.drain(..).map(|warning| warning.note("--fatal-warnings makes this an error"));
            self.errors.extend(promoted);
        }
        self.warnings.iter().take(MOST_SHOWN).for_each(|warning| observer(Event::Warning(warning)));
        if self.warnings.len() > MOST_SHOWN {
            observer(Event::Warning(&Diagnostic::new(format!(
                "{} more warnings are not shown",
                self.warnings.len() - MOST_SHOWN
            ))));
        }
        let Some((first, others)) = self.errors.split_first() else { return Ok(()) };
        let mut error = first.clone();
        for other in others.iter().take(MOST_SHOWN - 1) {
            error = error.note(format!("also {}", other.headline()));
            error = other.cures().iter().fold(error, Diagnostic::help);
        }
        if self.errors.len() > MOST_SHOWN {
            error = error.note(format!("{} more errors are not shown", self.errors.len() - MOST_SHOWN));
        }
        Err(Error::from_diagnostic(ErrorKind::Check, error))
    }
}
