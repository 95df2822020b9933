//! The remote cache: an HTTP server that holds the results of device jobs, one for each URL.
//!
//! `server` makes the requests, `address` reads the URL and the token, and `packet` is the format of the bodies.
//!
//! Requests run on threads of their own, and a link waits for them only until it has used up its timeout. Whatever goes
//! wrong, the job is run instead, and the link ends with at most one note. `driver` applies the timeout and the single
//! note to a link that takes several runs of fatlink.
//!
//! A *job* is a run of tools, such as the link for one GPU, and its stored result is an *entry*, named by the hash in
//! its `CacheKey`. The `Store` is the local cache. A *note* is a message to the user, and a *query* is a job that only
//! asks a tool a question.

mod address;
mod driver;
mod packet;
mod server;

use std::{
    fmt,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver},
    },
    time::{Duration, Instant},
};

use blake3::Hash;
use rayon::{ThreadPool, ThreadPoolBuilder};

#[cfg(any(test, fuzzing))]
pub(crate) use self::packet::read_for_fuzzer;
use self::{driver::DriverRecord, server::Server};
use super::{BypassReason, CacheKey, FieldHasher, JobOutput, Store, store::CacheFileKind};
use crate::base::Diagnostic;

const DOWNLOAD_CONNECTIONS: usize = 8;
const UPLOAD_CONNECTIONS: usize = 4;
/// After this many failed downloads no more are tried, and likewise for uploads.
const MAX_FAILURES: usize = 8;
/// How long a link waits for the server in all. This leaves a margin below the two seconds that a bad server may cost.
const DEFAULT_TIMEOUT: Duration = Duration::from_millis(1500);

/// What the user has said about the remote cache.
#[derive(Clone, Default)]
pub(crate) struct RemoteSettings {
    /// The server's URL, which may hold a password. Without one there is no remote cache.
    pub(crate) url: Option<String>,
    pub(crate) upload: bool,
    pub(crate) token_file: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
}

/// Leaves out the URL and the token's file, since either may hold a secret.
impl fmt::Debug for RemoteSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteSettings").field("upload", &self.upload).finish_non_exhaustive()
    }
}

/// One link's use of the remote cache. It opens no connection until there is something to download or upload.
pub(crate) struct RemoteCache {
    settings: RemoteSettings,
    /// Identifies the compiler driver, if that makes one link out of several runs of fatlink.
    driver: Option<String>,
    /// The connection to the server, made on first use. It is `None` if the settings cannot be used.
    session: OnceLock<Option<Session>>,
    time_waited: Mutex<Duration>,
    failures: Arc<Failures>,
}

/// The server, and the threads that make requests to it.
struct Session {
    server: Arc<Server>,
    downloads: ThreadPool,
    /// The threads for uploads, which start with the first upload.
    uploads: OnceLock<Result<ThreadPool, String>>,
    pending_uploads: Mutex<Vec<Upload>>,
}

/// An upload that has been started, and that the link will wait for at its end.
struct Upload {
    name: Hash,
    /// Receives whether the server has taken the entry.
    outcome: Receiver<bool>,
    _request: RemoteRequest,
}

/// A download or upload that the link still wants. Dropping this cancels it.
pub(crate) struct RemoteRequest(Arc<()>);

impl RemoteRequest {
    /// Returns a request, and a handle by which its thread can tell that it has been cancelled.
    fn new() -> (Self, Weak<()>) {
        let request = Self(Arc::new(()));
        let handle = Arc::downgrade(&request.0);
        (request, handle)
    }
}

/// What has gone wrong so far. The threads of the requests add to it.
#[derive(Default)]
struct Failures {
    /// The note about the first failure, which is the only one that the user sees.
    first: OnceLock<Diagnostic>,
    downloads: AtomicUsize,
    uploads: AtomicUsize,
}

impl Failures {
    /// Makes a request, unless `count` has reached `MAX_FAILURES`. If the request fails, `count` is raised.
    fn attempt<T>(&self, count: &AtomicUsize, request: impl FnOnce() -> Result<T, Diagnostic>) -> Option<T> {
        if count.load(Ordering::Relaxed) >= MAX_FAILURES {
            return None;
        }
        let record = |note| {
            count.fetch_add(1, Ordering::Relaxed);
            let _ = self.first.set(note);
        };
        request().map_err(record).ok()
    }
}

impl fmt::Debug for RemoteCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl RemoteCache {
    pub(crate) fn new(settings: RemoteSettings, driver: Option<String>) -> Self {
        Self { settings, driver, session: OnceLock::new(), time_waited: Mutex::default(), failures: Arc::default() }
    }

    /// Starts to download a job's entry, and later calls `deliver` with it, or with `None` on a miss. A delivered entry
    /// has been checked against the key. Returns `None` if the server is not asked at all.
    pub(crate) fn download(
        &self,
        key: &CacheKey,
        store: &Store,
        deliver: impl FnOnce(Option<Vec<u8>>) + Send + 'static,
    ) -> Option<RemoteRequest> {
        let session = self.session_for(key, store)?;
        let server = session.server.clone();
        let failures = self.failures.clone();
        let name = key.name;
        let (request, handle) = RemoteRequest::new();
        session.downloads.spawn_fifo(move || {
            let is_wanted = || handle.strong_count() > 0;
            let entry = failures.attempt(&failures.downloads, || server.download(&name, is_wanted));
            deliver(entry.flatten());
        });
        Some(request)
    }

    /// Starts to upload a job's entry if uploading is on, unless the server is known to have it.
    pub(super) fn upload(&self, key: &CacheKey, entry: &JobOutput<'_>, store: &Store) {
        if !self.settings.upload {
            return;
        }
        let Some(session) = self.session_for(key, store) else { return };
        let name = key.name;
        if session.receipt(&name, store).exists() {
            return;
        }
        let failures = self.failures.clone();
        let prepare = || {
            let threads =
                session.uploads.get_or_init(|| thread_pool(UPLOAD_CONNECTIONS)).as_ref().map_err(not_uploaded)?;
            Ok((threads, packet::write(&name, entry).map_err(not_uploaded)?))
        };
        let Some((threads, body)) = failures.attempt(&failures.uploads, prepare) else { return };

        let server = session.server.clone();
        let (sender, outcome) = mpsc::channel();
        let (request, handle) = RemoteRequest::new();
        lock(&session.pending_uploads).push(Upload { name, outcome, _request: request });
        threads.spawn_fifo(move || {
            if handle.strong_count() > 0 {
                let sent = failures.attempt(&failures.uploads, || server.upload(&name, &body));
                let _ = sender.send(sent.is_some());
            }
        });
    }

    /// Records whether the server has a sound entry for a job, so that a later link knows whether to upload its own.
    pub(super) fn set_known_to_server(&self, key: &CacheKey, store: &Store, is_known: bool) {
        if self.settings.upload
            && let Some(Some(session)) = self.session.get()
        {
            session.set_receipt(&key.name, store, is_known);
        }
    }

    /// Whether the link has used up its timeout, and so must not wait for the server any more.
    pub(crate) fn has_timed_out(&self) -> bool {
        self.time_left().is_zero()
    }

    /// Waits for a message from a request, for no longer than `longest` or the rest of the timeout.
    pub(crate) fn wait<T>(&self, messages: &Receiver<T>, longest: Duration) -> Option<T> {
        let start = Instant::now();
        let message = messages.recv_timeout(longest.min(self.time_left()));
        *lock(&self.time_waited) += start.elapsed();
        if let Some(Some(session)) = self.session.get()
            && self.has_timed_out()
        {
            self.failures.first.get_or_init(|| session.server.too_slow(self.timeout()));
        }
        message.ok()
    }

    /// Notes why the server is not used at all.
    pub(crate) fn leave_unused(&self, reason: &str) {
        let _ = self.failures.first.set(Diagnostic::new(format!("the remote cache is not used: {reason}")));
    }

    /// Waits for the uploads, and returns the link's one note if anything has gone wrong.
    pub(crate) fn finish(&self, open_store: impl FnOnce() -> Option<Store>) -> Option<Diagnostic> {
        if self.session.get().is_none() && self.failures.first.get().is_none() {
            return None;
        }
        let store = open_store();
        if let (Some(Some(session)), Some(store)) = (self.session.get(), &store) {
            for upload in lock(&session.pending_uploads).drain(..) {
                let is_sent = self.wait(&upload.outcome, Duration::MAX) == Some(true);
                session.set_receipt(&upload.name, store, is_sent);
            }
        }

        let note = self.failures.first.get().cloned();
        let (Some(driver), Some(store)) = (&self.driver, &store) else { return note };
        let was_noted = DriverRecord::read(driver, store).has_noted;
        let time_waited = *lock(&self.time_waited);
        DriverRecord { time_waited, has_noted: was_noted || note.is_some() }.write(driver, store);
        if was_noted { None } else { note }
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    fn time_left(&self) -> Duration {
        self.timeout().saturating_sub(*lock(&self.time_waited))
    }

    /// Returns the session, which it starts if need be, for a key that may be shared. Only device jobs are shared,
    /// because the answer to a query describes this machine.
    fn session_for(&self, key: &CacheKey, store: &Store) -> Option<&Session> {
        if key.kind != CacheFileKind::Job {
            return None;
        }
        let start = || self.start_session(store).map_err(|reason| self.leave_unused(&reason)).ok();
        self.session.get_or_init(start).as_ref()
    }

    fn start_session(&self, store: &Store) -> Result<Session, BypassReason> {
        if let Some(driver) = &self.driver {
            *lock(&self.time_waited) += DriverRecord::read(driver, store).time_waited;
        }
        let server = Server::new(&self.settings, DOWNLOAD_CONNECTIONS + UPLOAD_CONNECTIONS)?;
        Ok(Session {
            server: Arc::new(server),
            downloads: thread_pool(DOWNLOAD_CONNECTIONS)?,
            uploads: OnceLock::new(),
            pending_uploads: Mutex::default(),
        })
    }
}

impl Session {
    /// Returns the path of an entry's receipt: an empty file in the local cache, which says that this server has the
    /// entry.
    fn receipt(&self, name: &Hash, store: &Store) -> PathBuf {
        let mut hasher = FieldHasher::default();
        hasher.field("server", self.server.folder()).field("entry", name.as_bytes());
        store.path(&hasher.finish(), CacheFileKind::Receipt)
    }

    fn set_receipt(&self, name: &Hash, store: &Store, exists: bool) {
        let path = self.receipt(name, store);
        // Without a receipt the entry is merely uploaded once more.
        let _ = if exists { store.open_for_update(&path).map(drop) } else { std::fs::remove_file(path) };
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn thread_pool(size: usize) -> Result<ThreadPool, String> {
    ThreadPoolBuilder::new().num_threads(size).build().map_err(|cause| cause.to_string())
}

/// The note for an upload that could not be started.
fn not_uploaded(reason: impl fmt::Display) -> Diagnostic {
    Diagnostic::new(format!("the remote cache was not given a result: {reason}"))
}
