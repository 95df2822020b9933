//! Sorts global definitions topologically. An incremental link uses this to visit callees before their callers, and to
//! find the definitions that lead to no cycle. An [`Id`] names one global of one bitcode module.

use foldhash::HashMap;

use super::program::Id;

/// Sorts the candidates topologically, so that each comes after all that it depends on.
///
/// A candidate is left out if it depends, at any depth, on a cycle or on something that is not a candidate.
pub(super) fn bottom_up<D: Iterator<Item = Id>>(candidates: &[Id], dependencies: impl Fn(Id) -> D) -> Vec<Id> {
    let mut dependents: HashMap<Id, Vec<usize>> = HashMap::default();
    let mut waiting_for = vec![0; candidates.len()];
    for (index, &candidate) in candidates.iter().enumerate() {
        for dependency in dependencies(candidate) {
            dependents.entry(dependency).or_default().push(index);
            waiting_for[index] += 1;
        }
    }
    let independent = candidates.iter().zip(&waiting_for).filter(|&(_, &count)| count == 0);
    let mut order: Vec<Id> = independent.map(|(&candidate, _)| candidate).collect();
    let mut done = 0;
    while let Some(next) = order.get(done) {
        for index in dependents.remove(next).unwrap_or_default() {
            waiting_for[index] -= 1;
            if waiting_for[index] == 0 {
                order.push(candidates[index]);
            }
        }
        done += 1;
    }
    order
}
