//! The remote cache: an HTTP server that holds the results of device jobs, one for each URL.
//!
//! `server` makes the requests, and `packet` is the format of their bodies. Requests run on threads of their own, for
//! which a link waits only as long as its `allowance` lasts. Whatever goes wrong, the job is run instead, and the link ends
//! with one note.

mod allowance;
mod packet;
mod server;

use std::{
    fmt,
    num::NonZero,
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use blake3::Hash;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

#[cfg(any(test, fuzzing))]
pub(crate) use self::packet::read_for_fuzzer;
use self::{allowance::Allowance, server::Server};
use super::{FieldHasher, JobOutput, Key, Reason, Store, store::Kind};
use crate::base::{Arena, Diagnostic};

const DOWNLOAD_CONNECTIONS: usize = 8;
const UPLOAD_CONNECTIONS: usize = 4;
/// After this many failed downloads no more are tried, and likewise for uploads.
const MOST_FAILURES: usize = 8;
/// This leaves a margin below the two seconds that a bad server may cost a link.
const DEFAULT_TIMEOUT: Duration = Duration::from_millis(1500);

/// What the user has said about the remote cache.
#[derive(Clone, Default)]
pub(crate) struct RemoteSettings {
    /// There is no remote cache without it. It may hold a password.
    pub(crate) url: Option<String>,
    pub(crate) upload: bool,
    pub(crate) token_file: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
}

impl fmt::Debug for RemoteSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteSettings").field("upload", &self.upload).finish_non_exhaustive()
    }
}

/// One link's use of the remote cache. It does nothing until a job misses the local cache.
pub(crate) struct RemoteCache {
    settings: RemoteSettings,
    /// Identifies the compiler driver, if that makes one link out of several runs of fatlink.
    driver: Option<String>,
    /// `None` if the settings cannot be used.
    session: OnceLock<Option<Session>>,
    status: Arc<Status>,
}

/// What the link shares with the threads that make its requests.
struct Status {
    allowance: Allowance,
    first_trouble: OnceLock<Diagnostic>,
    failed_downloads: AtomicUsize,
    failed_uploads: AtomicUsize,
}

struct Session {
    server: Arc<Server>,
    downloads: ThreadPool,
    /// `None` if the cache is only read.
    uploads: Option<ThreadPool>,
    /// Each of these is disconnected when its upload has ended.
    pending_uploads: Mutex<Vec<Receiver<()>>>,
    earlier_runs: DriverRecord,
}

/// What the runs of fatlink for one compiler driver have cost so far. The local cache carries it from one to the next.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct DriverRecord {
    time_lost: Duration,
    has_noted: bool,
}

impl fmt::Debug for RemoteCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl RemoteCache {
    pub(crate) fn new(settings: RemoteSettings, driver: Option<String>) -> Self {
        let status = Status {
            allowance: Allowance::new(settings.timeout.unwrap_or(DEFAULT_TIMEOUT)),
            first_trouble: OnceLock::new(),
            failed_downloads: AtomicUsize::new(0),
            failed_uploads: AtomicUsize::new(0),
        };
        Self { settings, driver, session: OnceLock::new(), status: Arc::new(status) }
    }

    /// Starts to download a job's entry, and later calls `deliver` with it, or with `None` on a miss. The entry has been
    /// checked against the key. If the server is not asked at all, this gives `false` and `deliver` is not called.
    pub(crate) fn download(
        &self,
        key: &Key,
        store: &Store,
        deliver: impl FnOnce(Option<Vec<u8>>) + Send + 'static,
    ) -> bool {
        let Some(session) = self.session_for(key, store) else { return false };
        if !self.status.goes_on(&self.status.failed_downloads) {
            return false;
        }
        let (server, status, name) = (session.server.clone(), self.status.clone(), key.name);
        session.downloads.spawn_fifo(move || {
            let entry = status.attempt(&status.failed_downloads, || download(&server, &name, &status.allowance));
            deliver(entry.flatten());
        });
        true
    }

    /// Starts to upload the entry of a job that has run for `duration`, if uploading is on.
    pub(super) fn upload(&self, key: &Key, entry: &JobOutput<'_>, duration: Duration, store: &Store) {
        let Some(session) = self.session_for(key, store) else { return };
        let Some(uploads) = &session.uploads else { return };
        let (server, status, name) = (session.server.clone(), self.status.clone(), key.name);
        let write = || packet::write(&name, entry, duration).map_err(|cause| server.trouble("was not given", &cause));
        let Some(body) = status.attempt(&status.failed_uploads, write) else { return };

        let (in_progress, ended) = mpsc::channel();
        session.pending_uploads.lock().unwrap_or_else(PoisonError::into_inner).push(ended);
        uploads.spawn_fifo(move || {
            status.attempt(&status.failed_uploads, || server.put(&name, &body));
            drop(in_progress);
        });
    }

    /// Waits up to `longest` for a message from a request, and counts that time as lost. This fails with `Disconnected`
    /// once the link has lost too much, since no message is then waited for any more.
    pub(crate) fn wait<T>(&self, messages: &Receiver<T>, longest: Duration) -> Result<T, RecvTimeoutError> {
        let allowance = &self.status.allowance;
        let start = Instant::now();
        let message = messages.recv_timeout(longest.min(allowance.remaining()));
        allowance.spend(start.elapsed());
        if !allowance.is_used_up() {
            return message;
        }
        if let Some(Some(session)) = self.session.get() {
            let seconds = allowance.limit().as_secs_f64();
            let note = session.server.trouble("is too slow,", &format_args!("and was given up after {seconds} s"));
            let _ = self.status.first_trouble.set(note.help("FATLINK_CACHE_TIMEOUT=SECONDS lets a link wait longer"));
        }
        message.map_err(|_| RecvTimeoutError::Disconnected)
    }

    /// Notes why the server is not used at all.
    pub(crate) fn leave_unused(&self, reason: &str) {
        let _ = self.status.first_trouble.set(Diagnostic::new(format!("the remote cache is not used: {reason}")));
    }

    /// Waits for the uploads, ends all other requests, and gives the link's one note if anything has gone wrong.
    pub(crate) fn finish(&self, store: impl FnOnce() -> Option<Store>) -> Option<Diagnostic> {
        let session = self.session.get().and_then(Option::as_ref);
        if let Some(session) = session {
            for ended in session.pending_uploads.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
                while self.wait(&ended, Duration::MAX) == Err(RecvTimeoutError::Timeout) {}
            }
        }
        let time_lost = self.status.allowance.close();
        let trouble = self.status.first_trouble.get();
        let was_noted = session.is_some_and(|session| session.earlier_runs.has_noted);
        if let Some(driver) = self.driver.as_ref().filter(|_| session.is_some())
            && let Some(store) = store()
        {
            DriverRecord { time_lost, has_noted: was_noted || trouble.is_some() }.write(driver, &store);
        }
        trouble.filter(|_| !was_noted).cloned()
    }

    /// Only device jobs are shared. The answer to a query describes this machine.
    fn session_for(&self, key: &Key, store: &Store) -> Option<&Session> {
        if key.kind != Kind::Job {
            return None;
        }
        self.session
            .get_or_init(|| self.start_session(store).map_err(|reason| self.leave_unused(&reason)).ok())
            .as_ref()
    }

    fn start_session(&self, store: &Store) -> Result<Session, Reason> {
        let server = Server::new(&self.settings, DOWNLOAD_CONNECTIONS + UPLOAD_CONNECTIONS)?;
        let earlier_runs =
            self.driver.as_ref().and_then(|driver| DriverRecord::read(driver, store)).unwrap_or_default();
        self.status.allowance.spend(earlier_runs.time_lost);
        let threads = |count| ThreadPoolBuilder::new().num_threads(count).build().map_err(|cause| cause.to_string());
        Ok(Session {
            server: Arc::new(server),
            downloads: threads(DOWNLOAD_CONNECTIONS)?,
            uploads: self.settings.upload.then(|| threads(UPLOAD_CONNECTIONS)).transpose()?,
            pending_uploads: Mutex::default(),
            earlier_runs,
        })
    }
}

impl Status {
    fn goes_on(&self, failures: &AtomicUsize) -> bool {
        !self.allowance.is_used_up() && failures.load(Ordering::Relaxed) < MOST_FAILURES
    }

    /// Makes a request unless such requests have been given up, and counts its failure.
    fn attempt<T>(&self, failures: &AtomicUsize, request: impl FnOnce() -> Result<T, Diagnostic>) -> Option<T> {
        if !self.goes_on(failures) {
            return None;
        }
        let count = |trouble| {
            failures.fetch_add(1, Ordering::Relaxed);
            // A request that ends after the link has given up on it is only late.
            if !self.allowance.is_used_up() {
                let _ = self.first_trouble.set(trouble);
            }
        };
        request().map_err(count).ok()
    }
}

/// Gives `None` if the server has no entry of that name.
fn download(server: &Server, name: &Hash, allowance: &Allowance) -> Result<Option<Vec<u8>>, Diagnostic> {
    let Some(body) = server.get(name)? else { return Ok(None) };
    // The jobs would have run side by side, so each saves the link only its share of their time.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let progress = |job_time: Duration| {
        allowance.earn(job_time.div_f64(cores as f64));
        !allowance.is_used_up()
    };
    packet::read(name, body, progress).map(Some).map_err(|cause| server.trouble("has sent", &cause))
}

impl DriverRecord {
    fn name(driver: &str) -> Hash {
        let machine = crate::base::sys::metadata::stamp_domain().unwrap_or_default();
        FieldHasher::default().field("machine", machine).field("remote cache of driver", driver).finish()
    }

    fn read(driver: &str, store: &Store) -> Option<Self> {
        let arena = Arena::default();
        let entry = store.get(&Self::name(driver), Kind::Record, &arena)?;
        serde_json::from_slice(entry.outputs.first()?).ok()
    }

    fn write(self, driver: &str, store: &Store) {
        let Ok(text) = serde_json::to_vec(&self) else { return };
        let _ = store.put(&Self::name(driver), Kind::Record, &JobOutput { outputs: vec![&text], log: Vec::new() });
    }
}
