//! The stages of a link send their messages to the user through this file. The library never prints, so every message
//! is an [`Event`] that is sent to the caller's [`Observer`].
//!
//! The observer is a callback. A *check* is one of fatlink's own tests of a link, and its *findings* are errors and
//! warnings. `--explain` asks fatlink to say what it links and why.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Findings, Options};
use crate::{
    base::{Diagnostic, Event, Observer, Result, text},
    linkers::line::LinkLine,
};

/// The observer of a link, with the options that decide which messages it gets.
#[derive(Clone, Copy)]
pub(super) struct Log<'l> {
    pub(super) observer: Observer<'l>,
    /// Whether `--explain` is on.
    pub(super) explains: bool,
    /// Whether `--dry-run` is on. A dry run shows its targets even without `--explain`, since it has no other result.
    pub(super) dry_run: bool,
    /// Whether the findings of the optional checks are reported. `--check=off` clears this.
    checks: bool,
    /// Whether the host linker's line has `--fatal-warnings`, which applies to fatlink's warnings too.
    fatal_warnings: bool,
}

impl<'l> Log<'l> {
    pub(super) fn new(options: &Options, line: &LinkLine, observer: Observer<'l>) -> Self {
        let &Options { explain, dry_run, no_check, .. } = options;
        Self { observer, explains: explain, dry_run, checks: !no_check, fatal_warnings: line.fatal_warnings() }
    }

    /// Announces the start of a stage.
    pub(super) fn stage(self, name: &'static str) {
        (self.observer)(Event::Stage(name));
    }

    /// Sends a line of `--explain`. The line is only built if that option is on.
    pub(super) fn explain(self, line: impl FnOnce() -> String) {
        if self.explains {
            (self.observer)(Event::Explanation(&line()));
        }
    }

    /// Sends a line that belongs to the explanation if `--explain` is on, and to the verbose log if it is not.
    pub(super) fn decision(self, line: &str) {
        let line = text::printable(line);
        (self.observer)(if self.explains { Event::Explanation(&line) } else { Event::Detail(&line) });
    }

    pub(super) fn note(self, note: &Diagnostic) {
        (self.observer)(Event::Note(note));
    }

    /// Sends a line of the verbose log.
    pub(super) fn detail(self, line: &str) {
        (self.observer)(Event::Detail(line));
    }

    /// Reports what a check has found, unless the user has turned the checks off. It fails if there is an error.
    pub(super) fn report(self, findings: Findings) -> Result<()> {
        if self.checks { self.report_always(findings) } else { Ok(()) }
    }

    /// Reports findings that `--check=off` does not silence. It fails if there is an error.
    pub(super) fn report_always(self, findings: Findings) -> Result<()> {
        findings.report(self.fatal_warnings, self.observer)
    }
}

/// Holds back the messages of one attempt at a link. An attempt rests on a forecast: fatlink's prediction of the
/// objects that the host linker will load. If the forecast is wrong, the messages may be about objects that are not in
/// the program.
pub(super) struct HeldMessages<'o> {
    observer: Observer<'o>,
    held: Mutex<Vec<HeldMessage>>,
}

/// An owned copy of an [`Event`] that is held back.
enum HeldMessage {
    Warning(Diagnostic),
    Note(Diagnostic),
    ToolOutput(String),
}

impl<'o> HeldMessages<'o> {
    pub(super) fn new(observer: Observer<'o>) -> Self {
        Self { observer, held: Mutex::default() }
    }

    /// Keeps a warning, a note or a tool's output for later, and passes any other event on at once.
    pub(super) fn hold(&self, event: Event<'_>) {
        let message = match event {
            Event::Warning(warning) => HeldMessage::Warning(warning.clone()),
            Event::Note(note) => HeldMessage::Note(note.clone()),
            Event::ToolOutput(text) => HeldMessage::ToolOutput(text.to_owned()),
            other => return (self.observer)(other),
        };
        self.held().push(message);
    }

    /// Passes the held messages on, in the order in which they came.
    pub(super) fn release(&self) {
        let held = std::mem::take(&mut *self.held());
        for message in &held {
            (self.observer)(match message {
                HeldMessage::Warning(warning) => Event::Warning(warning),
                HeldMessage::Note(note) => Event::Note(note),
                HeldMessage::ToolOutput(text) => Event::ToolOutput(text),
            });
        }
    }

    /// Drops the held messages, because their attempt was mistaken.
    pub(super) fn discard(&self) {
        self.held().clear();
    }

    fn held(&self) -> MutexGuard<'_, Vec<HeldMessage>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
