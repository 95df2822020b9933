//! Runs device jobs. A job's result comes from the cache where possible. The other jobs run in parallel, on this
//! machine or through a launcher such as `srun`.
//!
//! `Runner` is the entry point. Each call of `Runner::run` makes a `Task` of each job and runs them as one `Wave`.
//!
//! A *job* is a list of tool runs with their input and output files, such as the link for one GPU. A *query* is a job
//! that only asks a tool a question. The local cache is a folder, the `Store`, and the remote cache is an HTTP server.

mod downloads;
mod folder;
mod launcher;
mod local;
mod messages;
mod slots;
mod task;
mod tools;
mod wave;

use std::{
    ffi::OsString,
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use self::{task::Task, wave::Wave};
use super::{
    cache::{self, CacheKey, Counts, KeyBuilder, Memo, RemoteCache, Store},
    job::Job,
};
use crate::base::{
    Arena, Error, Event, Observer, Result,
    sys::process::{Children, Jobserver, Scratch},
};

/// The user's options for running jobs.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunnerSettings {
    /// The most jobs that run at once.
    pub(crate) jobs: Option<usize>,
    /// The local cache's settings. `None` turns the cache off.
    pub(crate) cache: Option<cache::CacheSettings>,
    pub(crate) remote_cache: Option<Arc<RemoteCache>>,
    /// A command prefix that runs a job elsewhere. The scratch folder must then be on storage that the nodes share.
    pub(crate) launcher: Option<Vec<OsString>>,
    pub(crate) dry_run: bool,
    /// Whether to say why a job is not cached even without the verbose log.
    pub(crate) explain: bool,
}

/// What the caller gets for one job that has succeeded.
pub(crate) struct JobResult<'a> {
    /// The job's outputs, in the order of [`Job::outputs`]. They are empty slices in a dry run.
    pub(crate) outputs: Vec<&'a [u8]>,
    /// What the tools printed. For a query it is unchanged, and for other jobs it is as the user was shown it.
    pub(crate) log: String,
    /// The job's cache key, unless the job cannot be cached.
    pub(crate) key: Option<CacheKey>,
    pub(crate) source: ResultSource,
    /// How long the job took when it ran, in this link or an earlier one.
    pub(crate) duration: Duration,
}

/// Where the result of a job came from, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ResultSource {
    LocalCache,
    RemoteCache,
    Run,
}

/// Why a set of jobs was stopped.
#[derive(Debug)]
pub(crate) struct Failure {
    /// The job's index in its set.
    pub(crate) job: usize,
    pub(crate) error: Error,
    /// Whether a tool turned the job down or crashed on it, as it might on any machine. This is false if the tool was
    /// killed or ran out of something, for example.
    pub(crate) may_be_the_input: bool,
}

/// Why one job failed. The wave adds the job's index, which makes it a [`Failure`].
struct JobError {
    error: Error,
    /// This has the meaning of [`Failure::may_be_the_input`].
    may_be_the_input: bool,
}

impl From<Error> for JobError {
    fn from(error: Error) -> Self {
        Self { error, may_be_the_input: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// Runs the jobs of one link.
pub(crate) struct Runner<'r> {
    settings: RunnerSettings,
    scratch: &'r Scratch,
    observer: Observer<'r>,
    jobserver: &'static Jobserver,
    /// The local cache. It is opened on first use, so that a link with no device work leaves it alone.
    store: OnceLock<Option<Store>>,
    keys: Mutex<KeyBuilder>,
    /// The number of the next job, which makes its folder's name unique.
    next_id: AtomicUsize,
}

impl<'r> Runner<'r> {
    pub(crate) fn new(mut settings: RunnerSettings, scratch: &'r Scratch, observer: Observer<'r>) -> Result<Self> {
        settings.launcher = settings.launcher.filter(|args| !args.is_empty()).map(launcher::locate).transpose()?;
        let jobserver = Jobserver::inherited();
        let keys = Mutex::new(KeyBuilder::new(settings.cache.as_ref().and_then(|cache| cache.script_id.clone())));
        Ok(Self { settings, scratch, observer, jobserver, store: OnceLock::new(), keys, next_id: AtomicUsize::new(0) })
    }

    /// Runs jobs that do not depend on each other, and returns their results in order. The first failure stops them
    /// all.
    pub(crate) fn run<'a>(&self, jobs: &[Job<'a>], arena: &'a Arena) -> Result<Vec<JobResult<'a>>, Failure> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let first_id = self.next_id.fetch_add(jobs.len(), Ordering::Relaxed);
        let numbered = jobs.iter().zip(first_id..);
        let mut tasks: Vec<_> = numbered
            .map(|(job, id)| Task { runner: self, job, id, cache: None, children: Children::default(), arena })
            .collect();
        let store = self.store();
        if let Some(store) = store {
            self.add_keys(&mut tasks, store);
        }
        let mut wave = Wave::new(&tasks);
        let results = wave.run();
        if let Some(store) = store {
            store.settle(wave.counts);
        }
        drop(wave);
        Ok(tasks
            .into_iter()
            .zip(results?)
            .map(|(task, (finished, source))| task.into_result(finished, source))
            .collect())
    }

    /// Saves `record`, a description of this link for the next one to compare with, in the cache under each of `names`.
    /// Returns the earlier record, as [`Store::replace_record`] does. It does nothing unless the cache is open.
    pub(crate) fn replace_record<'a>(&self, names: &[PathBuf], record: &[u8], arena: &'a Arena) -> Option<&'a [u8]> {
        let store = self.store.get()?.as_ref()?;
        let old = store.replace_record(names, record, arena);
        store.settle(Counts::default());
        old
    }

    /// Returns a handle on the cache's memos, which are values that fatlink itself has computed. It remembers nothing
    /// in a dry run, or if there is no cache.
    pub(crate) fn memo(&self) -> Memo<'_> {
        match self.store() {
            Some(store) if !self.settings.dry_run => Memo::new(store),
            _ => Memo::default(),
        }
    }

    fn store(&self) -> Option<&Store> {
        self.store.get_or_init(|| self.open_cache()).as_ref()
    }

    fn open_cache(&self) -> Option<Store> {
        let settings = self.settings.cache.as_ref()?;
        let store = if self.scratch.is_kept() {
            Err("the temporary files are to be kept".into())
        } else {
            Store::create(settings)
        };
        if let Err(reason) = &store {
            (self.observer)(Event::Detail(&format!("the cache is not used: {reason}")));
            if let Some(remote) = &self.settings.remote_cache {
                remote.leave_unused(&format!("it needs the local cache, and {reason}"));
            }
        }
        store.ok()
    }

    /// Gives each task its cache key. In a dry run only queries really run, so only they get keys.
    fn add_keys<'w>(&self, tasks: &mut [Task<'w, '_>], store: &'w Store) {
        let runnable: Vec<_> = tasks.iter_mut().filter(|task| task.job.query || !self.settings.dry_run).collect();
        let jobs: Vec<_> = runnable.iter().map(|task| task.job).collect();
        let keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner).of(&jobs, store);
        for (task, key) in runnable.into_iter().zip(keys) {
            match key {
                Ok(key) => task.cache = Some((store, key)),
                Err(reason) => task.not_cached(&reason),
            }
        }
    }
}
