//! Carries the remote cache's limits from one run of fatlink to the next within a single link.
//!
//! A link waits for the remote cache only so long, and prints at most one note about it. But clang's old HIP driver
//! runs fatlink once for each GPU. A record in the local cache tells each run what the earlier ones have used up.
//!
//! The *remote cache* is an HTTP server that holds the results of device links, and the local cache is a folder, the
//! `Store`. "Driver" means the `clang` process that starts fatlink, and a *note* is a message to the user.

use std::time::Duration;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use crate::{
    base::{Arena, sys::metadata},
    jobs::cache::{FieldHasher, JobOutput, Store, store::CacheFileKind},
};

/// A wait shorter than this is not worth a record.
const NEGLIGIBLE_WAIT: Duration = Duration::from_millis(25);

/// What the remote cache has cost the earlier runs of fatlink under one compiler driver.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct DriverRecord {
    pub(super) time_waited: Duration,
    /// Whether a run has already printed the link's one note about the remote cache.
    pub(super) has_noted: bool,
}

impl DriverRecord {
    /// Reads the record of the compiler driver whose process `driver` identifies on this machine.
    pub(super) fn read(driver: &str, store: &Store) -> Self {
        let arena = Arena::default();
        let entry = store.get(&record_name(driver), CacheFileKind::Record, &arena);
        entry.and_then(|entry| serde_json::from_slice(entry.outputs.first()?).ok()).unwrap_or_default()
    }

    pub(super) fn write(&self, driver: &str, store: &Store) {
        if self.has_noted || self.time_waited > NEGLIGIBLE_WAIT {
            let text = serde_json::to_vec(self).unwrap_or_default();
            let _ = store.put(
                &record_name(driver),
                CacheFileKind::Record,
                &JobOutput { outputs: vec![&text], log: Vec::new() },
            );
        }
    }
}

fn record_name(driver: &str) -> Hash {
    let machine = metadata::stamp_domain().unwrap_or_default();
    FieldHasher::default().field("machine", machine).field("remote cache of driver", driver).finish()
}
