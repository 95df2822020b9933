//! Shows the events that the library sends during a link: messages, and progress on a terminal.
//!
//! The library never prints. `cli::link` makes a [`Monitor`] for each link, and passes it every event. A *job* is one
//! piece of device work, which is run and cached as a whole.

mod progress;

use self::progress::Progress;
use super::output;
use crate::base::{Event, text};

/// The receiver of a link's events.
pub(super) struct Monitor {
    /// Whether details and commands are printed.
    verbose: bool,
    /// Whether commands are printed even without `verbose`, as in a dry run.
    show_commands: bool,
    progress: Progress,
}

impl Monitor {
    pub(super) fn new(verbose: bool, show_commands: bool) -> Self {
        Self { verbose, show_commands, progress: Progress::new() }
    }

    pub(super) fn event(&self, event: Event<'_>) {
        match event {
            Event::Warning(warning) => self.progress.above(|| output::warning(warning)),
            Event::Note(note) => self.progress.above(|| output::note(note)),
            Event::Detail(line) if self.verbose => self.log(&format!("fatlink: {}", text::printable(line))),
            Event::Command(line) if self.verbose || self.show_commands => self.log(line),
            Event::Explanation(lines) | Event::ToolOutput(lines) => self.log(lines),
            Event::Detail(_) | Event::Command(_) => {}
            Event::Stage(_) | Event::JobQueued { .. } | Event::JobStarted { .. } | Event::JobFinished { .. } => {
                self.progress.record(event);
            }
        }
    }

    fn log(&self, lines: &str) {
        self.progress.above(|| output::log(lines));
    }
}
