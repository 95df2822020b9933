//! One job on its way from the queue to its result: its look-up in the cache, and what the user is told of it.
//!
//! A *job* is a list of tool runs, its *steps*, such as the link for one GPU. A *query* is a job that only asks a tool
//! a question. `wave.rs` schedules the tasks and calls these methods. The local cache is a folder, the `Store`; the
//! remote cache is an HTTP server; and an *entry* is one stored result.

use std::{ffi::OsString, time::Duration};

use super::{JobResult, ResultSource, Runner, folder, messages};
use crate::{
    base::{Arena, Event, sys::process::Children, text},
    jobs::{
        cache::{CacheKey, FinishedJob, JobOutput, RemoteCache, Store},
        job::{Job, Step},
    },
};

/// A job, with all that is needed to run and cache it.
pub(super) struct Task<'w, 'a> {
    pub(super) runner: &'w Runner<'w>,
    pub(super) job: &'w Job<'a>,
    /// The job's number, which is unique within the link.
    pub(super) id: usize,
    /// The local cache and the job's key in it, or `None` if the job is not cached.
    pub(super) cache: Option<(&'w Store, CacheKey)>,
    /// The processes that the job's steps have started.
    pub(super) children: Children,
    pub(super) arena: &'a Arena,
}

impl<'w, 'a> Task<'w, 'a> {
    /// The job's result, if the cache has it.
    pub(super) fn look_up(&self) -> Option<FinishedJob<'a>> {
        let (store, key) = self.cache.as_ref()?;
        key.look_up(self.job, store, self.remote_cache(), self.arena)
    }

    /// Reads the entry that the remote cache has sent, and copies it to the local cache.
    pub(super) fn adopt(&self, file: Vec<u8>) -> Option<FinishedJob<'a>> {
        let (store, key) = self.cache.as_ref()?;
        key.adopt(self.job, store, self.remote_cache()?, self.arena.keep(file))
    }

    pub(super) fn remote_cache(&self) -> Option<&'w RemoteCache> {
        self.runner.settings.remote_cache.as_deref()
    }

    /// The command that starts the job elsewhere, as on a cluster. A query always runs on this machine.
    pub(super) fn launcher(&self) -> Option<&[OsString]> {
        self.runner.settings.launcher.as_deref().filter(|_| !self.job.query)
    }

    /// Shows the job's commands, and gives the empty outputs of a dry run.
    pub(super) fn dry_run(&self) -> FinishedJob<'a> {
        self.job.steps.iter().for_each(|step| self.show(step, None));
        let output = JobOutput { outputs: vec![&[]; self.job.output_count()], log: Vec::new() };
        FinishedJob { output, duration: Duration::ZERO }
    }

    /// Shows the user what the tools printed, and makes the job's result.
    pub(super) fn into_result(
        self,
        FinishedJob { output, duration }: FinishedJob<'a>,
        source: ResultSource,
    ) -> JobResult<'a> {
        let JobOutput { outputs, log } = output;
        let log = if self.job.query {
            String::from_utf8_lossy(&log).into_owned()
        } else {
            messages::for_user(self.job, &log)
        };
        if !log.is_empty() {
            self.report(Event::ToolOutput(&log));
        }
        JobResult { outputs, log, key: self.cache.map(|(_, key)| key), source, duration }
    }

    /// Reports a step's command line.
    pub(super) fn show(&self, step: &Step, threads: Option<usize>) {
        let args = [OsString::from(&step.program)].into_iter().chain(folder::arguments(step, threads));
        (self.runner.observer)(Event::Command(&text::shell_line(args)));
    }

    /// Adds a line about the job to the verbose log.
    pub(super) fn detail(&self, text: &str) {
        let suffix = if self.job.query { " (query)" } else { "" };
        (self.runner.observer)(Event::Detail(&format!("{}{suffix}: {text}", self.job.label)));
    }

    /// Reports why the job's result is not stored.
    pub(super) fn not_cached(&self, reason: &str) {
        self.detail(&format!("not cached: {reason}"));
        if self.runner.settings.explain {
            self.report(Event::Explanation(&text::printable(&format!("{} is not cached: {reason}", self.job.label))));
        }
    }

    /// Passes an event to the observer, unless the job is a query. Queries are no part of the progress that the user
    /// sees.
    pub(super) fn report(&self, event: Event<'_>) {
        if !self.job.query {
            (self.runner.observer)(event);
        }
    }
}
