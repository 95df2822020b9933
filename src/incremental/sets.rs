//! Disjoint sets of globals.

use foldhash::HashMap;

use super::program::Id;

/// Every global starts out in a set of its own. The first member of a set is its leader.
#[derive(Default)]
pub(super) struct Sets {
    /// For each global that is not a leader, an earlier member of its set.
    earlier: HashMap<Id, Id>,
}

impl Sets {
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

    pub(super) fn join(&mut self, one: Id, other: Id) {
        let (one, other) = (self.leader(one), self.leader(other));
        if one != other {
            self.earlier.insert(one.max(other), one.min(other));
        }
    }

    pub(super) fn join_all(&mut self, members: impl IntoIterator<Item = Id>) {
        let mut members = members.into_iter();
        if let Some(first) = members.next() {
            members.for_each(|member| self.join(first, member));
        }
    }
}
