//! The jobs of a wave that the remote cache has been asked for.

use std::{
    collections::BTreeSet,
    mem,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::Duration,
};

use super::task::Task;
use crate::jobs::cache::RemoteCache;

/// The index of a task, and its entry unless the remote cache has none.
type Answer = (usize, Option<Vec<u8>>);

pub(super) struct Downloads<'w> {
    remote: Option<&'w RemoteCache>,
    /// The indexes of the tasks that have no answer yet.
    pending: BTreeSet<usize>,
    sender: Sender<Answer>,
    receiver: Receiver<Answer>,
}

impl<'w> Downloads<'w> {
    pub(super) fn new(remote: Option<&'w RemoteCache>) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { remote, pending: BTreeSet::new(), sender, receiver }
    }

    /// Asks for a task's entry. This gives `false` if the remote cache is not asked.
    pub(super) fn start(&mut self, index: usize, task: &Task<'_, '_>) -> bool {
        let (Some(remote), Some((store, key))) = (self.remote, &task.cache) else { return false };
        let sender = self.sender.clone();
        let is_asked = remote.download(key, store, move |entry| _ = sender.send((index, entry)));
        if is_asked {
            self.pending.insert(index);
        }
        is_asked
    }

    pub(super) fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Gives the answers that have come, after waiting up to `longest` for the first. Once the link has waited too long
    /// for the server, every pending task is answered with a miss.
    pub(super) fn answers(&mut self, longest: Duration) -> Vec<Answer> {
        let Some(remote) = self.remote.filter(|_| !self.pending.is_empty()) else { return Vec::new() };
        match remote.wait(&self.receiver, longest) {
            Ok(first) => {
                let answers = [first].into_iter().chain(self.receiver.try_iter());
                answers.filter(|(index, _)| self.pending.remove(index)).collect()
            }
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => {
                mem::take(&mut self.pending).into_iter().map(|index| (index, None)).collect()
            }
        }
    }

    /// Waits for no more answers.
    pub(super) fn abandon(&mut self) {
        self.pending.clear();
    }
}
