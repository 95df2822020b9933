//! Runs one wave: a set of device jobs that do not depend on each other. A `Task` is a job with its cache key.
//!
//! A task's result comes from the local cache, from the remote cache, from another link that is running the same job,
//! or from running it here. The calling thread hands out slots, which limit how many jobs run at once. Each running job
//! has a thread that waits for its tools.
//!
//! A *job* is a run of tools, such as the link for one GPU. `Runner::run` makes the wave. A *claim* is a lock in the
//! cache folder, which tells other fatlink processes ("other links") that this one is running the job. A *token* is
//! make's permission to run one more thread. A *query* is a job that only asks a tool a question.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    mem,
    panic::{self, AssertUnwindSafe},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use rayon::prelude::*;

use super::{
    Failure, JobError, ResultSource,
    downloads::Downloads,
    slots::{self, JobSlot, JobSlots, Shortage},
    task::Task,
    tools,
};
use crate::{
    base::{Error, ErrorKind, Event, Result, sys::process::Children},
    jobs::cache::{Claim, Claimant, Counts, FinishedJob},
};

/// How often a waiting job looks for a token, for memory, or for another link's result.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the first job waits for the remote cache's answers about the others. Its share of the cores depends on
/// them.
const WAIT_FOR_FIRST_ANSWERS: Duration = Duration::from_millis(100);

/// A task's place in the queue: its memory need, reversed so that the largest job starts first, and its index.
type QueueEntry = (Reverse<u64>, usize);

/// The state of a wave. Tasks are referred to by their index in `tasks`.
pub(super) struct Wave<'w, 'a> {
    tasks: &'w [Task<'w, 'a>],
    results: Vec<Option<(FinishedJob<'a>, ResultSource)>>,
    /// For each task that has a cache key, the handle with which it claims its job against other links.
    claimants: Vec<Option<Claimant<'w>>>,
    downloads: Downloads<'w>,
    /// The tasks that are ready to start.
    queue: BTreeSet<QueueEntry>,
    /// The tasks whose jobs another link is running.
    claimed_elsewhere: Vec<QueueEntry>,
    /// The slot and the claim of each running task, by its index.
    running: HashMap<usize, (JobSlot, Option<Claim>)>,
    /// The last task that was logged as held back for lack of memory, so that it is not logged again and again.
    held_back: Option<usize>,
    /// The first failure, which ends the wave.
    failure: Option<Failure>,
    /// The cache's hits and misses in this wave.
    pub(super) counts: Counts,
}

impl<'w, 'a> Wave<'w, 'a> {
    /// Takes the results that the local cache has, and asks the remote cache for the rest. A task that the remote cache
    /// is not asked about is queued at once.
    pub(super) fn new(tasks: &'w [Task<'w, 'a>]) -> Self {
        let mut wave = Self {
            tasks,
            results: tasks.iter().map(|_| None).collect(),
            claimants: tasks
                .iter()
                .map(|task| task.cache.as_ref().map(|(store, key)| Claimant::new(store, key)))
                .collect(),
            downloads: Downloads::new(tasks.first().and_then(Task::remote_cache)),
            queue: BTreeSet::new(),
            claimed_elsewhere: Vec::new(),
            running: HashMap::new(),
            held_back: None,
            failure: None,
            counts: Counts::default(),
        };
        let cached: Vec<_> = tasks.par_iter().map(Task::look_up).collect();
        for (index, (task, cached)) in tasks.iter().zip(cached).enumerate() {
            if task.runner.settings.dry_run && !task.job.query {
                wave.results[index] = Some((task.dry_run(), ResultSource::Run));
                continue;
            }
            task.report(Event::JobQueued { id: task.id, label: &task.job.label });
            if !wave.accept_hit(index, cached, ResultSource::LocalCache) && !wave.downloads.start(index, task) {
                wave.queue.insert(wave.queue_entry(index));
            }
        }
        wave
    }

    /// Runs the tasks that have no result yet, and returns all results in the order of the tasks.
    pub(super) fn run(&mut self) -> Result<Vec<(FinishedJob<'a>, ResultSource)>, Failure> {
        let start = Instant::now();
        while self.downloads.waiting() > 0 && (self.queue.is_empty() || start.elapsed() < WAIT_FOR_FIRST_ANSWERS) {
            self.take_downloads(POLL_INTERVAL);
        }
        if let Some(&(_, first)) = self.queue.first() {
            let task = &self.tasks[first];
            let mut slots = JobSlots::new(task.runner, task.launcher().is_some());
            task.report(Event::Detail(&format!("device jobs to run: {}, {}", self.queue.len(), slots.describe())));
            thread::scope(|scope| self.run_queue(scope, &mut slots));
        }
        match self.failure.take() {
            Some(failure) => Err(failure),
            None => Ok(self.results.drain(..).flatten().collect()),
        }
    }

    /// Starts tasks as slots become free and collects their results, until no task is left.
    fn run_queue<'scope>(&mut self, scope: &'scope thread::Scope<'scope, '_>, slots: &mut JobSlots)
    where
        'w: 'scope,
    {
        let (sender, finished) = mpsc::channel();
        while self.running.len() + self.queue.len() + self.claimed_elsewhere.len() + self.downloads.waiting() > 0 {
            self.poll_other_links();
            self.take_downloads(Duration::ZERO);
            while let Some((index, threads)) = self.start_next(slots) {
                let task = &self.tasks[index];
                let sender = sender.clone();
                let run =
                    move || sender.send((index, panic::catch_unwind(AssertUnwindSafe(|| tools::run(task, threads)))));
                if let Err(cause) = thread::Builder::new().spawn_scoped(scope, run) {
                    self.finish(
                        index,
                        Err(Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")).into()),
                        slots,
                    );
                }
            }
            slots.release_spare_tokens();
            self.running.values_mut().filter_map(|(_, claim)| claim.as_mut()).for_each(Claim::keep_alive);

            // The remote cache holds the link up only while no other job is ready to start.
            let awaits_downloads = self.queue.is_empty() && self.downloads.waiting() > 0;
            let ended = if awaits_downloads {
                self.take_downloads(POLL_INTERVAL);
                finished.try_recv().ok()
            } else if self.running.is_empty() && self.claimed_elsewhere.is_empty() {
                None
            } else {
                finished.recv_timeout(POLL_INTERVAL).ok()
            };
            if let Some((index, result)) = ended {
                self.finish(index, result.unwrap_or_else(|panic| panic::resume_unwind(panic)), slots);
            }
        }
    }

    /// Marks the next task as running, and returns its index and number of threads. Returns `None` if none can start
    /// now.
    ///
    /// A job is claimed only once it has a slot, so that no other link ever waits for a claim that cannot make
    /// progress.
    fn start_next(&mut self, slots: &mut JobSlots) -> Option<(usize, usize)> {
        loop {
            let queue_entry @ (Reverse(memory), index) = *self.queue.first()?;
            let task = &self.tasks[index];
            let slot = slots.take(memory, self.queue.len() + self.downloads.waiting());
            if matches!(slot, Err(Shortage::Memory)) && self.held_back != Some(index) {
                self.held_back = Some(index);
                task.detail("held back until more memory is free");
            }
            let slot = slot.ok()?;
            self.queue.remove(&queue_entry);

            let claim = self.claimants[index].as_mut().map(Claimant::claim);
            let is_claimed_elsewhere = matches!(claim, Some(None));
            if is_claimed_elsewhere {
                task.detail("waiting for another link that runs the same job");
                self.claimed_elsewhere.push(queue_entry);
                slots.give_back(slot);
            } else if self.accept_hit(index, task.look_up(), ResultSource::LocalCache) {
                // The result has reached the cache since the wave began.
                slots.give_back(slot);
            } else {
                if let Some((_, key)) = &task.cache {
                    task.detail(&format!("cache miss ({key})"));
                    self.counts.misses += u64::from(!task.job.query);
                }
                task.report(Event::JobStarted { id: task.id });
                let threads = slot.threads;
                self.running.insert(index, (slot, claim.flatten()));
                return Some((index, threads));
            }
        }
    }

    /// Checks on the jobs that other links are running. If one has ended and left no result, its task is queued again.
    fn poll_other_links(&mut self) {
        for queue_entry @ (_, index) in mem::take(&mut self.claimed_elsewhere) {
            if self.claimants[index].as_mut().is_some_and(Claimant::must_wait) {
                self.claimed_elsewhere.push(queue_entry);
            } else if !self.accept_hit(index, self.tasks[index].look_up(), ResultSource::LocalCache) {
                self.queue.insert(queue_entry);
            }
        }
    }

    fn queue_entry(&self, index: usize) -> QueueEntry {
        (Reverse(slots::memory_need(self.tasks[index].job)), index)
    }

    /// Takes in the remote cache's answers, after waiting up to `longest` for the first.
    fn take_downloads(&mut self, longest: Duration) {
        for (index, file) in self.downloads.take_entries(longest) {
            let task = &self.tasks[index];
            if !self.accept_hit(index, task.adopt(file), ResultSource::RemoteCache) {
                continue;
            }
            // A download that has come after the timeout replaces the run of its job, which is dropped or stopped.
            let queue_entry = self.queue_entry(index);
            self.queue.remove(&queue_entry);
            self.claimed_elsewhere.retain(|other| *other != queue_entry);
            if self.running.contains_key(&index) {
                self.counts.misses -= 1;
                task.children.stop();
            }
        }
        for index in self.downloads.release_tasks() {
            if self.results[index].is_none() {
                self.queue.insert(self.queue_entry(index));
            }
        }
    }

    /// Makes a result from a cache the task's result, and counts the hit. Returns `false` if there is none.
    fn accept_hit(&mut self, index: usize, cached: Option<FinishedJob<'a>>, source: ResultSource) -> bool {
        let task = &self.tasks[index];
        let (Some(entry), Some((_, key))) = (cached, &task.cache) else { return false };
        self.downloads.cancel(index);
        let is_remote = source == ResultSource::RemoteCache;
        task.detail(&format!("cache hit ({key}){}", if is_remote { " in the remote cache" } else { "" }));
        task.report(Event::JobFinished { id: task.id, cached: true });
        if !task.job.query {
            self.counts.hits += 1;
            self.counts.remote_hits += u64::from(is_remote);
            self.counts.time_saved = self.counts.time_saved.saturating_add(entry.duration);
        }
        self.results[index] = Some((entry, source));
        true
    }

    /// Records the end of a running task. A failure stops all the others.
    fn finish(&mut self, index: usize, result: Result<FinishedJob<'a>, JobError>, slots: &mut JobSlots) {
        let task = &self.tasks[index];
        if let Some((slot, _claim)) = self.running.remove(&index) {
            slots.give_back(slot);
        }
        let was_overtaken = self.results[index].is_some();
        if was_overtaken {
            return;
        }
        self.downloads.cancel(index);
        task.report(Event::JobFinished { id: task.id, cached: false });
        match result {
            Ok(entry) => self.results[index] = Some((entry, ResultSource::Run)),
            // Only the first failure is kept, since stopping the other tasks makes them fail too.
            Err(JobError { error, may_be_the_input }) => {
                self.failure.get_or_insert(Failure { job: index, error, may_be_the_input });
                self.queue.clear();
                self.claimed_elsewhere.clear();
                self.downloads.cancel_all();
                Children::stop_all(self.running.keys().map(|&index| &self.tasks[index].children));
            }
        }
    }
}
