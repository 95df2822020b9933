//! HIP's old driver makes one link out of a run of fatlink for each GPU. A record in the local cache tells each run what the
//! remote cache has cost the earlier ones.

use std::time::Duration;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use crate::{
    base::{Arena, sys::metadata},
    jobs::cache::{FieldHasher, JobOutput, Store, store::CacheFileKind},
};

/// A shorter wait is not worth a file.
const NEGLIGIBLE_WAIT: Duration = Duration::from_millis(25);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct DriverRecord {
    pub(super) time_waited: Duration,
    pub(super) has_noted: bool,
}

impl DriverRecord {
    /// `driver` identifies the driver's process on this machine.
    pub(super) fn read(driver: &str, store: &Store) -> Self {
        let arena = Arena::default();
        let entry = store.get(&name(driver), CacheFileKind::Record, &arena);
        entry.and_then(|entry| serde_json::from_slice(entry.outputs.first()?).ok()).unwrap_or_default()
    }

    pub(super) fn write(&self, driver: &str, store: &Store) {
        if self.has_noted || self.time_waited > NEGLIGIBLE_WAIT {
            let text = serde_json::to_vec(self).unwrap_or_default();
            let _ =
                store.put(&name(driver), CacheFileKind::Record, &JobOutput { outputs: vec![&text], log: Vec::new() });
        }
    }
}

fn name(driver: &str) -> Hash {
    let machine = metadata::stamp_domain().unwrap_or_default();
    FieldHasher::default().field("machine", machine).field("remote cache of driver", driver).finish()
}
