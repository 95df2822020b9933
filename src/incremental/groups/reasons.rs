//! Says what keeps the code of a group together, for `--explain`.
//!
//! An incremental link divides the program into *groups* of definitions, each of which one job optimises with LTO. A
//! definition that groups cannot share *connects* all its users into one group. So does a decision that LLVM makes for
//! a module as a whole. A *root* is a definition that the image needs whatever refers to it.

use std::mem;

use foldhash::{HashMap, HashSet};

use super::{
    super::program::{Id, Program},
    Group, Groups,
    sharing::Sharing,
};

impl Groups {
    /// Says why the group's code is optimised together, with one example for each kind of reason.
    pub(in super::super) fn reasons(&self, program: &Program<'_, '_>, group: &Group) -> Vec<String> {
        if let Some(reason) = &self.unsliced {
            return vec![reason.clone()];
        }
        let name_and_file = |id: Id| format!("{} in {}", program.name(id), program.origin(id));
        let mut reasons = Vec::new();
        let mut kinds = HashSet::default();
        for id in self.meeting_points(program, group) {
            if let Sharing::Connects(connection) = self.sharing[&id]
                && kinds.insert(mem::discriminant(&connection))
            {
                reasons.push(format!("{} {}", name_and_file(id), connection.describe(program)));
            }
        }
        for &(id, decision) in self.decisions.iter().filter(|&&(id, _)| group.owns(id)) {
            reasons.push(format!("{} {}", name_and_file(id), decision.describe()));
        }
        reasons
    }

    /// The definitions at which the code of one kernel or exported function first meets that of another, or goes on in
    /// another file.
    fn meeting_points(&self, program: &Program<'_, '_>, group: &Group) -> Vec<Id> {
        let roots: Vec<Id> = group.members.iter().copied().filter(|&id| program.is_root(id)).collect();
        let mut reached_by: HashMap<Id, Id> = roots.iter().map(|&root| (root, root)).collect();
        let mut points = Vec::new();
        for root in roots {
            let mut pending = vec![root];
            while let Some(user) = pending.pop() {
                let targets = program.targets(user).map(|(target, _)| target);
                for target in targets.filter(|target| matches!(self.sharing[target], Sharing::Connects(_))) {
                    match reached_by.get(&target) {
                        Some(&earlier_root) if earlier_root != root => points.push(target),
                        Some(_) => {}
                        None => {
                            reached_by.insert(target, root);
                            pending.push(target);
                            if target.unit != user.unit {
                                points.push(target);
                            }
                        }
                    }
                }
            }
        }
        points
    }
}
