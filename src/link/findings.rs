//! The errors and warnings that a check collects, so that the user sees them all at once.

use crate::base::{Diagnostic, Error, ErrorKind, Event, Observer, Result};

/// The most messages of one severity that are shown. One wrong flag can spoil every object.
const SHOWN: usize = 10;

#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) errors: Vec<Diagnostic>,
    pub(crate) warnings: Vec<Diagnostic>,
}

impl Findings {
    /// Passes the warnings on, and fails if there is an error.
    pub(crate) fn report(mut self, fatal_warnings: bool, observer: Observer<'_>) -> Result<()> {
        if fatal_warnings {
            let promoted = self.warnings.drain(..).map(|warning| warning.note("--fatal-warnings makes this an error"));
            self.errors.extend(promoted);
        }
        self.warnings.iter().take(SHOWN).for_each(|warning| observer(Event::Warning(warning)));
        if self.warnings.len() > SHOWN {
            observer(Event::Warning(&Diagnostic::new(format!(
                "{} more warnings are not shown",
                self.warnings.len() - SHOWN
            ))));
        }
        let Some((first, others)) = self.errors.split_first() else { return Ok(()) };
        let mut error = first.clone();
        for other in others.iter().take(SHOWN - 1) {
            error = other.cures().iter().fold(error.note(format!("also {}", other.headline())), Diagnostic::help);
        }
        if self.errors.len() > SHOWN {
            error = error.note(format!("{} more errors are not shown", self.errors.len() - SHOWN));
        }
        Err(Error::from_diagnostic(ErrorKind::Check, error))
    }
}
