//! What a link reports while it runs. The library never prints; its caller decides what to show.
//!
//! A *device job* is a piece of work that fatlink runs and caches as a whole, such as linking the code for one GPU. A
//! *device tool* is a program that a job runs, such as lld or ptxas.

use super::error::Diagnostic;

/// One thing that happened during a link.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The link goes on, but the user should know this.
    Warning(&'a Diagnostic),
    /// Nothing is wrong, but the user could do better.
    Note(&'a Diagnostic),
    /// A line for the verbose log.
    Detail(&'a str),
    /// A line of the explanation that the user asked for.
    Explanation(&'a str),
    /// A command that is about to run, or would run but for the dry run, quoted for a shell.
    Command(&'a str),
    /// What a device tool printed, with the user's file names put back.
    ToolOutput(&'a str),
    /// A stage of the link, with this name, begins, which ends the one before.
    Stage(&'static str),
    /// A device job is waiting for its turn.
    JobQueued {
        /// Tells the jobs of one link apart.
        id: usize,
        /// The job's name: its GPU target, and which piece of the code it compiles if the link is split up.
        label: &'a str,
    },
    /// A device job's first tool starts.
    JobStarted {
        /// The job's number, as in [`Event::JobQueued`].
        id: usize,
    },
    /// A device job is over, whether it ran, failed or was found in the cache.
    JobFinished {
        /// The job's number, as in [`Event::JobQueued`].
        id: usize,
        /// Whether the result came from the cache.
        cached: bool,
    },
}

/// Receives the events of a link, from any thread.
pub type Observer<'a> = &'a (dyn Fn(Event<'_>) + Sync);
