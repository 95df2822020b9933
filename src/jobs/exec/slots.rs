//! Decides when one more device job may start, and with how many threads.
//!
//! The limits are the machine's cores and free memory, the user's `--fatlink-jobs`, and the jobserver through which
//! make shares out tokens among the processes of a build.
//!
//! A *job* is a run of tools, such as the link for one GPU. `wave.rs` takes a *slot* for each job before starting it,
//! and gives it back afterwards. A *launcher* is a command such as `srun` that runs a job on another computer.

use std::{iter, num::NonZero, thread};

use super::Runner;
use crate::{
    base::sys::{
        memory,
        process::{Jobserver, Token},
    },
    jobs::job::Job,
};

/// How many jobs are in flight through a launcher, unless the user names a number.
const REMOTE_JOBS: usize = 32;

/// Guesses a job's peak memory in bytes: the tool itself, and the bitcode as it is once loaded and optimised.
pub(super) fn memory_need(job: &Job<'_>) -> u64 {
    const TOOL_MEMORY: u64 = 128 << 20;
    const MEMORY_PER_INPUT_BYTE: u64 = 40;
    TOOL_MEMORY + MEMORY_PER_INPUT_BYTE * job.inputs.iter().map(|input| input.bytes.len() as u64).sum::<u64>()
}

/// The right to run one job.
pub(super) struct JobSlot {
    pub(super) threads: usize,
    memory: u64,
}

/// Why a job must wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shortage {
    Cores,
    Memory,
}

/// What limits the number of jobs that run at once.
#[derive(Clone, Copy)]
enum Limit {
    /// Nothing else is known to share the machine, so its cores are the limit.
    Cores,
    /// The user has named the number.
    Jobs(usize),
    /// Every thread but the first needs a token from the jobserver, and at most `most` jobs run.
    Tokens { jobserver: &'static Jobserver, most: usize },
    /// The jobs run through a launcher, this many at once.
    Remote(usize),
}

/// The cores, tokens and memory that the running jobs use.
pub(super) struct JobSlots {
    limit: Limit,
    cores: usize,
    /// The memory that was free when the first job started, if that is known and the jobs run on this machine.
    memory: Option<u64>,
    tokens: Vec<Token>,
    running: usize,
    threads_in_use: usize,
    memory_in_use: u64,
}

impl JobSlots {
    pub(super) fn new(runner: &Runner<'_>, remote: bool) -> Self {
        let jobs = runner.settings.jobs.filter(|&jobs| jobs > 0);
        let limit = match (runner.jobserver, jobs) {
            _ if remote => Limit::Remote(jobs.unwrap_or(REMOTE_JOBS)),
            (jobserver @ Jobserver::Present(_), _) | (jobserver @ Jobserver::Withheld, None) => {
                Limit::Tokens { jobserver, most: jobs.unwrap_or(usize::MAX) }
            }
            (_, Some(jobs)) => Limit::Jobs(jobs),
            (Jobserver::Absent, None) => Limit::Cores,
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let memory = if remote { None } else { memory::available() };
        Self { limit, cores, memory, tokens: Vec::new(), running: 0, threads_in_use: 0, memory_in_use: 0 }
    }

    /// Describes the limit for the verbose log.
    pub(super) fn describe(&self) -> String {
        match self.limit {
            Limit::Cores => format!("sharing {} cores", self.cores),
            Limit::Jobs(jobs) => format!("at most {jobs} at once"),
            Limit::Remote(jobs) => format!("at most {jobs} at once through the launcher"),
            Limit::Tokens { jobserver: Jobserver::Present(_), .. } => "as the jobserver allows".to_owned(),
            Limit::Tokens { .. } => {
                "one at a time, since make withheld its jobserver (start the recipe with `+`, or set --fatlink-jobs)"
                    .into()
            }
        }
    }

    /// Takes a slot for the next of `waiting` jobs, which needs `memory` bytes. If no job is running, this succeeds.
    pub(super) fn take(&mut self, memory: u64, waiting: usize) -> Result<JobSlot, Shortage> {
        let unfinished = self.running + waiting;
        let at_once = match self.limit {
            // Three jobs on two cores end sooner side by side than with the third alone at the end.
            Limit::Cores if unfinished < 2 * self.cores => unfinished,
            Limit::Cores => self.cores,
            Limit::Jobs(most) | Limit::Remote(most) | Limit::Tokens { most, .. } => most,
        };
        if self.running >= at_once {
            return Err(Shortage::Cores);
        }
        if self.running > 0 && !self.has_room_for(memory) {
            return Err(Shortage::Memory);
        }
        let mut threads = (self.cores / at_once.min(unfinished)).max(1);
        if let Limit::Tokens { jobserver, .. } = self.limit {
            // The process itself counts as one token, as in every client of a jobserver.
            let wanted = self.threads_in_use + threads * waiting.min(at_once - self.running);
            let missing = wanted.saturating_sub(1 + self.tokens.len());
            self.tokens.extend(iter::from_fn(|| jobserver.try_take()).take(missing));
            let unused = 1 + self.tokens.len() - self.threads_in_use;
            if unused == 0 {
                return Err(Shortage::Cores);
            }
            // A short supply goes to more jobs before more threads, since much of a link runs on one thread.
            threads = (unused / waiting).clamp(1, threads);
        }
        self.running += 1;
        self.threads_in_use += threads;
        self.memory_in_use += memory;
        Ok(JobSlot { threads, memory })
    }

    /// Whether there is memory for one more job that needs `need` bytes.
    fn has_room_for(&self, need: u64) -> bool {
        // The running jobs may not have reached their peak, and other programs may have grown meanwhile.
        self.memory.is_none_or(|at_start| {
            self.memory_in_use + need <= at_start && memory::available().is_none_or(|now| need <= now)
        })
    }

    pub(super) fn give_back(&mut self, slot: JobSlot) {
        self.running -= 1;
        self.threads_in_use -= slot.threads;
        self.memory_in_use -= slot.memory;
    }

    /// Hands the tokens that no job uses back to the rest of the build.
    pub(super) fn release_spare_tokens(&mut self) {
        self.tokens.truncate(self.threads_in_use.saturating_sub(1));
    }
}
