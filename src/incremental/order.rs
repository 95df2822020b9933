//! Orders definitions after what they depend on.

use foldhash::HashMap;

use super::program::Id;

/// Sorts the candidates topologically, so that each comes after all that it depends on.
///
/// A candidate is left out if it depends, at any depth, on a cycle or on something that is not a candidate.
pub(super) fn bottom_up<D: Iterator<Item = Id>>(candidates: &[Id], dependencies: impl Fn(Id) -> D) -> Vec<Id> {
    let mut dependents: HashMap<Id, Vec<usize>> = HashMap::default();
    let mut waiting_for = vec![0; candidates.len()];
    for (place, &candidate) in candidates.iter().enumerate() {
        for dependency in dependencies(candidate) {
            dependents.entry(dependency).or_default().push(place);
            waiting_for[place] += 1;
        }
    }
    let independent = candidates.iter().zip(&waiting_for).filter(|&(_, &count)| count == 0);
    let mut order: Vec<Id> = independent.map(|(&candidate, _)| candidate).collect();
    let mut done = 0;
    while let Some(next) = order.get(done) {
        for place in dependents.remove(next).unwrap_or_default() {
            waiting_for[place] -= 1;
            if waiting_for[place] == 0 {
                order.push(candidates[place]);
            }
        }
        done += 1;
    }
    order
}
