//! Disjoint sets of globals (union-find), with which an incremental link gathers the definitions that must be compiled
//! in one job.
//!
//! An [`Id`] names one global of one bitcode module. IDs sort in link order, and the first member of a set is its
//! *leader*.

use foldhash::HashMap;

use super::program::Id;

/// A partition of the globals. Every global starts out in a set of its own.
#[derive(Default)]
pub(super) struct Sets {
    /// For each global that is not a leader, an earlier member of its set.
    earlier: HashMap<Id, Id>,
}

impl Sets {
    /// The member of the global's set that comes first in link order.
    pub(super) fn leader(&mut self, member: Id) -> Id {
        let mut leader = member;
        while let Some(&earlier) = self.earlier.get(&leader) {
            leader = earlier;
        }
        // The next search for any global on this path then takes one step.
        let mut current = member;
        while current != leader {
            current = self.earlier.insert(current, leader).unwrap_or(leader);
        }
        leader
    }

    pub(super) fn join(&mut self, left: Id, right: Id) {
        let left = self.leader(left);
        let right = self.leader(right);
        if left != right {
            self.earlier.insert(left.max(right), left.min(right));
        }
    }

    pub(super) fn join_all(&mut self, members: impl IntoIterator<Item = Id>) {
        let mut members = members.into_iter();
        if let Some(first) = members.next() {
            members.for_each(|member| self.join(first, member));
        }
    }
}
