//! Looks the results of device jobs up under their keys, and stores them, in the local cache and the remote one.
//!
//! A *job* is a list of tool runs, such as the link for one GPU. An *entry* is one stored result, in the local cache
//! (the `Store`) or on the remote cache's server.

use std::time::Duration;

use bstr::ByteSlice;

use super::{BypassReason, CacheKey, JobOutput, RemoteCache, Store, key::argument_paths};
use crate::{base::Arena, jobs::job::Job};

/// The result of a job and the time that it took. An entry holds the time as its last output, in microseconds.
pub(crate) struct FinishedJob<'a> {
    pub(crate) output: JobOutput<'a>,
    pub(crate) duration: Duration,
}

impl CacheKey {
    /// Looks for the job's result in the local cache. A result that is found is also uploaded if the remote cache may
    /// lack it.
    pub(crate) fn look_up<'a>(
        &self,
        job: &Job<'_>,
        store: &Store,
        remote: Option<&RemoteCache>,
        arena: &'a Arena,
    ) -> Option<FinishedJob<'a>> {
        let entry = store.get(&self.name, self.kind, arena)?;
        if let Some(remote) = remote {
            remote.upload(self, &entry, store);
        }
        Self::unpack(job, entry)
    }

    /// Reads an entry that came from the remote cache, and keeps it in the local one.
    pub(crate) fn adopt<'a>(
        &self,
        job: &Job<'_>,
        store: &Store,
        remote: &RemoteCache,
        file: &'a [u8],
    ) -> Option<FinishedJob<'a>> {
        let entry = JobOutput::parse(&self.name, file)?;
        remote.set_known_to_server(self, store, true);
        let _ = store.put(&self.name, self.kind, &entry);
        Self::unpack(job, entry)
    }

    /// Turns a stored entry back into a result: it takes off the duration, and puts this job's paths in the log.
    fn unpack<'a>(job: &Job<'_>, JobOutput { mut outputs, log }: JobOutput<'a>) -> Option<FinishedJob<'a>> {
        let duration = Duration::from_micros(u64::from_le_bytes(outputs.pop()?.try_into().ok()?));
        let log = placeholders(job).iter().fold(log, |log, (path, placeholder)| log.replace(placeholder, path));
        (outputs.len() == job.output_count()).then_some(FinishedJob { output: JobOutput { outputs, log }, duration })
    }

    /// Stores the result of the job, unless something that the key was made from has changed since.
    pub(crate) fn insert(
        &self,
        job: &Job<'_>,
        FinishedJob { output, duration }: &FinishedJob<'_>,
        store: &Store,
        remote: Option<&RemoteCache>,
    ) -> Result<(), BypassReason> {
        self.check_storable(job, store)?;
        let log = placeholders(job)
            .iter()
            .fold(output.log.clone(), |log, (path, placeholder)| log.replace(path, placeholder));
        let microseconds = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX).to_le_bytes();
        let entry = JobOutput { outputs: [&output.outputs[..], &[&microseconds]].concat(), log };
        if let Some(remote) = remote {
            // The job would not have run if the server had a sound entry, whatever an earlier link has recorded about
            // it.
            remote.set_known_to_server(self, store, false);
            remote.upload(self, &entry, store);
        }
        store.put(&self.name, self.kind, &entry)
    }
}

/// Pairs each path among the job's arguments, longest first, with the text that stands for it in a stored log. A
/// warning that is replayed in another checkout then names that checkout's file.
fn placeholders<'j>(job: &'j Job<'_>) -> Vec<(&'j [u8], String)> {
    let paths = argument_paths(job).enumerate().filter(|(_, path)| path.parent().is_some());
    let mut pairs: Vec<_> =
        paths.map(|(index, path)| (path.as_os_str().as_encoded_bytes(), format!("\0{index}\0"))).collect();
    pairs.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    pairs
}
