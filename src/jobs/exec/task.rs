//! One job on its way from the queue to its result.

use std::{ffi::OsString, mem};

use bstr::ByteSlice;

use super::{Fault, JobResult, Runner, folder, launcher, local, messages};
use crate::{
    base::{Arena, Event, Result, sys::process::Children, text},
    jobs::{
        cache::{JobOutput, Key, Store},
        job::{Job, LineFilter, Step},
    },
};

pub(super) struct Task<'w, 'a> {
    pub(super) runner: &'w Runner<'w>,
    pub(super) job: &'w Job<'a>,
    pub(super) id: usize,
    /// `None` if the job is not cached.
    pub(super) cache: Option<(&'w Store, Key)>,
    pub(super) children: &'w Children,
    pub(super) arena: &'a Arena,
}

impl<'a> Task<'_, 'a> {
    pub(super) fn look_up(&self) -> Option<JobOutput<'a>> {
        let (store, key) = self.cache.as_ref()?;
        key.look_up(self.job, store, self.arena)
    }

    pub(super) fn launcher(&self) -> Option<&[OsString]> {
        self.runner.settings.launcher.as_deref().filter(|_| !self.job.query)
    }

    /// Runs the tools and stores their result.
    pub(super) fn run(&self, threads: usize) -> Result<JobOutput<'a>, Fault> {
        let (mut result, same_tools) = match self.launcher() {
            Some(prefix) => launcher::run(self, prefix)?,
            None => (local::run(self, threads)?, Ok(())),
        };
        if let Some(filter) = self.job.listing() {
            self.move_listing(filter, &mut result);
        }
        if let Some((store, key)) = &self.cache
            && let Err(reason) = same_tools.and_then(|()| key.insert(self.job, store, &result))
        {
            self.not_cached(&reason);
        }
        Ok(result)
    }

    /// Takes the lines that `filter` picks out of the log, and makes them the last output.
    fn move_listing(&self, filter: LineFilter, result: &mut JobOutput<'a>) {
        let mut listing = Vec::new();
        for line in mem::take(&mut result.log).lines_with_terminator() {
            match filter(line) {
                Some(entry) => listing.extend(entry.into_iter().chain([b'\n'])),
                None => result.log.extend(line),
            }
        }
        result.outputs.push(self.arena.keep(listing));
    }

    /// The result of a dry run.
    pub(super) fn pretend(&self) -> JobOutput<'a> {
        self.job.steps.iter().for_each(|step| self.show(step, None));
        JobOutput { outputs: vec![&[]; self.job.output_count()], log: Vec::new() }
    }

    /// Shows the user what the tools printed.
    pub(super) fn present(self, JobOutput { outputs, log }: JobOutput<'a>, was_cached: bool) -> JobResult<'a> {
        let log = if self.job.query {
            String::from_utf8_lossy(&log).into_owned()
        } else {
            messages::for_user(self.job, &log)
        };
        if !log.is_empty() {
            self.report(Event::ToolOutput(&log));
        }
        JobResult { outputs, log, key: self.cache.map(|(_, key)| key), was_cached }
    }

    pub(super) fn show(&self, step: &Step, threads: Option<usize>) {
        let words = [OsString::from(&step.program)].into_iter().chain(folder::arguments(step, threads));
        (self.runner.observer)(Event::Command(&text::shell_line(words)));
    }

    pub(super) fn detail(&self, text: &str) {
        let part = if self.job.query { " (query)" } else { "" };
        (self.runner.observer)(Event::Detail(&format!("{}{part}: {text}", self.job.label)));
    }

    pub(super) fn not_cached(&self, reason: &str) {
        self.detail(&format!("not cached: {reason}"));
        if self.runner.settings.explain {
            self.report(Event::Explanation(&text::printable(&format!("{} is not cached: {reason}", self.job.label))));
        }
    }

    /// Queries are no part of the progress that the user sees.
    pub(super) fn report(&self, event: Event<'_>) {
        if !self.job.query {
            (self.runner.observer)(event);
        }
    }
}
