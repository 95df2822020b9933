//! Tracks the downloads from the remote cache for one wave, which is a set of jobs that run side by side.
//!
//! A job waits for the server's answer until the link has used up its timeout. From then on the job is started
//! regardless, and whichever of the job and its download ends first gives the result.
//!
//! A *job* is a run of tools such as the link for one GPU, and a *task* is a job with its cache key. The *remote cache*
//! is an HTTP server that holds the results of jobs, each as one *entry*. `wave.rs` calls this file for the tasks that
//! the local cache lacks. The timeout limits how long the whole link waits for the server.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use super::task::Task;
use crate::jobs::cache::{RemoteCache, RemoteRequest};

/// The index of a task, and its entry unless the remote cache has none.
type DownloadResult = (usize, Option<Vec<u8>>);

/// The downloads of one wave that are under way.
pub(super) struct Downloads<'w> {
    remote: Option<&'w RemoteCache>,
    /// The requests that have no answer yet, by the index of their task.
    requests: BTreeMap<usize, RemoteRequest>,
    /// The indexes of the tasks that are not started until their answer has come.
    waiting: BTreeSet<usize>,
    sender: Sender<DownloadResult>,
    receiver: Receiver<DownloadResult>,
}

impl<'w> Downloads<'w> {
    pub(super) fn new(remote: Option<&'w RemoteCache>) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { remote, requests: BTreeMap::new(), waiting: BTreeSet::new(), sender, receiver }
    }

    /// Asks for a task's entry, and makes the task wait for it. Returns `false` if the remote cache is not asked.
    pub(super) fn start(&mut self, index: usize, task: &Task<'_, '_>) -> bool {
        let (Some(remote), Some((store, key))) = (self.remote, &task.cache) else { return false };
        let sender = self.sender.clone();
        let Some(request) = remote.download(key, store, move |entry| _ = sender.send((index, entry))) else {
            return false;
        };
        self.requests.insert(index, request);
        self.waiting.insert(index);
        true
    }

    /// Returns the number of tasks that wait for an answer.
    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Returns the entries that have come, after waiting up to `longest` for the first answer.
    pub(super) fn take_entries(&mut self, longest: Duration) -> Vec<(usize, Vec<u8>)> {
        let Some(remote) = self.remote else { return Vec::new() };
        if self.requests.is_empty() {
            return Vec::new();
        }
        let first_answer = remote.wait(&self.receiver, longest);
        let mut entries = Vec::new();
        for (index, entry) in first_answer.into_iter().chain(self.receiver.try_iter()) {
            let is_still_wanted = self.requests.remove(&index).is_some();
            if is_still_wanted && let Some(entry) = entry {
                entries.push((index, entry));
            }
        }
        entries
    }

    /// Removes and returns the tasks that need wait no longer, because their answer has come or the timeout is used up.
    pub(super) fn release_tasks(&mut self) -> BTreeSet<usize> {
        if self.remote.is_some_and(RemoteCache::has_timed_out) {
            return mem::take(&mut self.waiting);
        }
        self.waiting.extract_if(.., |index| !self.requests.contains_key(index)).collect()
    }

    /// Ends the download for a task that has its result.
    pub(super) fn cancel(&mut self, index: usize) {
        self.requests.remove(&index);
    }

    pub(super) fn cancel_all(&mut self) {
        self.requests.clear();
        self.waiting.clear();
    }
}
