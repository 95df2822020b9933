//! How the stages of a link speak to the user.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Findings, Options};
use crate::{
    base::{Diagnostic, Event, Observer, Result, text},
    linkers::line::LinkLine,
};

#[derive(Clone, Copy)]
pub(super) struct Log<'l> {
    pub(super) observer: Observer<'l>,
    pub(super) explains: bool,
    /// The targets and commands are all that a dry run gives.
    pub(super) dry_run: bool,
    checks: bool,
    fatal_warnings: bool,
}

impl<'l> Log<'l> {
    pub(super) fn new(options: &Options, line: &LinkLine, observer: Observer<'l>) -> Self {
        let &Options { explain, dry_run, no_check, .. } = options;
        Self { observer, explains: explain, dry_run, checks: !no_check, fatal_warnings: line.fatal_warnings() }
    }

    pub(super) fn stage(self, name: &'static str) {
        (self.observer)(Event::Stage(name));
    }

    pub(super) fn explain(self, line: impl FnOnce() -> String) {
        if self.explains {
            (self.observer)(Event::Explanation(&line()));
        }
    }

    /// A line for both the verbose log and the explanation.
    pub(super) fn decision(self, line: &str) {
        let line = text::printable(line);
        (self.observer)(if self.explains { Event::Explanation(&line) } else { Event::Detail(&line) });
    }

    pub(super) fn note(self, note: &Diagnostic) {
        (self.observer)(Event::Note(note));
    }

    pub(super) fn detail(self, line: &str) {
        (self.observer)(Event::Detail(line));
    }

    /// Reports what the checks found, unless the user has turned them off.
    pub(super) fn report(self, findings: Findings) -> Result<()> {
        if self.checks { self.report_always(findings) } else { Ok(()) }
    }

    pub(super) fn report_always(self, findings: Findings) -> Result<()> {
        findings.report(self.fatal_warnings, self.observer)
    }
}

/// Holds back the messages of an attempt at a link, since they may be about objects that the linker does not load.
pub(super) struct HeldMessages<'o> {
    observer: Observer<'o>,
    held: Mutex<Vec<Message>>,
}

enum Message {
    Warning(Diagnostic),
    Note(Diagnostic),
    ToolOutput(String),
}

impl<'o> HeldMessages<'o> {
    pub(super) fn new(observer: Observer<'o>) -> Self {
        Self { observer, held: Mutex::default() }
    }

    /// Keeps a message, and passes any other event on.
    pub(super) fn hold(&self, event: Event<'_>) {
        let message = match event {
            Event::Warning(warning) => Message::Warning(warning.clone()),
            Event::Note(note) => Message::Note(note.clone()),
            Event::ToolOutput(text) => Message::ToolOutput(text.to_owned()),
            other => return (self.observer)(other),
        };
        self.held().push(message);
    }

    pub(super) fn release(&self) {
        let held = std::mem::take(&mut *self.held());
        for message in &held {
            (self.observer)(match message {
                Message::Warning(warning) => Event::Warning(warning),
                Message::Note(note) => Event::Note(note),
                Message::ToolOutput(text) => Event::ToolOutput(text),
            });
        }
    }

    pub(super) fn discard(&self) {
        self.held().clear();
    }

    fn held(&self) -> MutexGuard<'_, Vec<Message>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
