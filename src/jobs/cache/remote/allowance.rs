//! How much longer a link may wait for the remote cache.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// Waiting uses the allowance up, and downloads earn it back by the time that they save. So a server that is worth its
/// time is never given up, and one that is not costs at most the limit. An allowance that is used up stays so.
pub(super) struct Allowance {
    limit: Duration,
    remaining: Mutex<Duration>,
}

impl Allowance {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, remaining: Mutex::new(limit) }
    }

    pub(super) fn limit(&self) -> Duration {
        self.limit
    }

    pub(super) fn remaining(&self) -> Duration {
        *self.lock()
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.remaining().is_zero()
    }

    pub(super) fn spend(&self, time: Duration) {
        let mut remaining = self.lock();
        *remaining = remaining.saturating_sub(time);
    }

    pub(super) fn earn(&self, time: Duration) {
        let mut remaining = self.lock();
        if !remaining.is_zero() {
            *remaining = remaining.saturating_add(time).min(self.limit);
        }
    }

    /// Uses the allowance up, and gives the time that had been lost until now.
    pub(super) fn close(&self) -> Duration {
        self.limit - std::mem::take(&mut *self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, Duration> {
        self.remaining.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn savings_restore_it_up_to_the_limit_until_it_is_used_up() {
        let seconds = Duration::from_secs;
        let allowance = Allowance::new(seconds(3));
        allowance.spend(seconds(2));
        allowance.earn(seconds(1));
        assert_eq!(allowance.remaining(), seconds(2));
        allowance.earn(seconds(100));
        assert_eq!(allowance.remaining(), seconds(3));
        allowance.spend(seconds(4));
        allowance.earn(seconds(100));
        assert!(allowance.is_used_up());
        assert_eq!(allowance.close(), seconds(3));
    }
}
