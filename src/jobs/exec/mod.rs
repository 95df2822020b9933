//! Runs device jobs: from the cache where it can, else in parallel on this machine or through a launcher.

mod downloads;
mod folder;
mod launcher;
mod local;
mod messages;
mod slots;
mod task;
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

#[derive(Clone, Debug, Default)]
pub(crate) struct RunnerSettings {
    /// The most jobs that run at once.
    pub(crate) jobs: Option<usize>,
    /// `None` turns the cache off.
    pub(crate) cache: Option<cache::CacheSettings>,
    pub(crate) remote_cache: Option<Arc<RemoteCache>>,
    /// A command prefix that runs a job elsewhere. The scratch folder must then be on storage that the nodes share.
    pub(crate) launcher: Option<Vec<OsString>>,
    pub(crate) dry_run: bool,
    /// Say why a job is not cached, even without the verbose log.
    pub(crate) explain: bool,
}

pub(crate) struct JobResult<'a> {
    /// In the order of [`Job::outputs`]. They are empty slices in a dry run.
    pub(crate) outputs: Vec<&'a [u8]>,
    /// What the tools printed: unchanged for a query, else as the user was shown it.
    pub(crate) log: String,
    /// `None` for a job that the cache does not take.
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
    /// Whether a tool turned the job down or crashed on it, as it might on any machine. Not if it was killed, say.
    pub(crate) may_be_the_input: bool,
}

/// Why one job failed.
struct Fault {
    error: Error,
    may_be_the_input: bool,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, may_be_the_input: false }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

pub(crate) struct Runner<'r> {
    settings: RunnerSettings,
    scratch: &'r Scratch,
    observer: Observer<'r>,
    jobserver: &'static Jobserver,
    /// Opened on first use, so that a link with no device work leaves the cache alone.
    store: OnceLock<Option<Store>>,
    keys: Mutex<KeyBuilder>,
    next_id: AtomicUsize,
}

impl<'r> Runner<'r> {
    pub(crate) fn new(mut settings: RunnerSettings, scratch: &'r Scratch, observer: Observer<'r>) -> Result<Self> {
        settings.launcher = settings.launcher.filter(|words| !words.is_empty()).map(launcher::locate).transpose()?;
        let jobserver = Jobserver::inherited();
        let keys = Mutex::new(KeyBuilder::new(settings.cache.as_ref().and_then(|cache| cache.script_id.clone())));
        Ok(Self { settings, scratch, observer, jobserver, store: OnceLock::new(), keys, next_id: AtomicUsize::new(0) })
    }

    /// Runs jobs that do not depend on each other, and gives their results in order. The first failure stops them all.
    pub(crate) fn run<'a>(&self, jobs: &[Job<'a>], arena: &'a Arena) -> Result<Vec<JobResult<'a>>, Failure> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let numbered = jobs.iter().zip(self.next_id.fetch_add(jobs.len(), Ordering::Relaxed)..);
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
        Ok(tasks.into_iter().zip(results?).map(|(task, (finished, source))| task.present(finished, source)).collect())
    }

    /// See [`Store::replace_record`].
    pub(crate) fn replace_record<'a>(&self, names: &[PathBuf], record: &[u8], arena: &'a Arena) -> Option<&'a [u8]> {
        let store = self.store.get()?.as_ref()?;
        let old = store.replace_record(names, record, arena);
        store.settle(Counts::default());
        old
    }

    pub(crate) fn memo(&self) -> Memo<'_> {
        self.store().filter(|_| !self.settings.dry_run).map(Memo::new).unwrap_or_default()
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

    fn add_keys<'w>(&self, tasks: &mut [Task<'w, '_>], store: &'w Store) {
        let real: Vec<_> = tasks.iter_mut().filter(|task| task.job.query || !self.settings.dry_run).collect();
        let jobs: Vec<_> = real.iter().map(|task| task.job).collect();
        let keys = self.keys.lock().unwrap_or_else(PoisonError::into_inner).of(&jobs, store);
        for (task, key) in real.into_iter().zip(keys) {
            match key {
                Ok(key) => task.cache = Some((store, key)),
                Err(reason) => task.not_cached(&reason),
            }
        }
    }
}
