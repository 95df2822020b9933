//! Runs the tools of a job that no cache has, on this machine or through a launcher, and stores the result.
//!
//! A *job* is a list of tool runs, such as the link for one GPU. A *launcher* is a command prefix such as `srun`.

use std::time::Instant;

use super::{JobError, launcher, local, task::Task};
use crate::jobs::cache::FinishedJob;

/// Runs the job's tools and stores their result. A tool that takes a number of threads is given `threads`.
pub(super) fn run<'a>(task: &Task<'_, 'a>, threads: usize) -> Result<FinishedJob<'a>, JobError> {
    let start = Instant::now();
    let (mut result, same_tools) = match task.launcher() {
        Some(prefix) => launcher::run(task, prefix)?,
        None => (local::run(task, threads)?, Ok(())),
    };
    if let Some(filter) = task.job.listing() {
        result.outputs.push(task.arena.keep(filter(&mut result.log)));
    }
    let finished = FinishedJob { output: result, duration: start.elapsed() };
    if let Some((store, key)) = &task.cache
        && let Err(reason) = same_tools.and_then(|()| key.insert(task.job, &finished, store, task.remote_cache()))
    {
        task.not_cached(&reason);
    }
    Ok(finished)
}
