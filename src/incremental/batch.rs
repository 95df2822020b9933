//! Sorts what could be compiled apart into batches that are worth a job each.
//!
//! The code of one file starts out together. Tiny files are merged, and so are files that consist mostly of helpers
//! which other files need too. Large files are cut. Both merging and cutting go by the bits of a hash of the name, so a
//! new or edited item disturbs only its own batch.
//!
//! An incremental link calls [`Batcher::batches`] for code and [`data_batches`] for variables, and compiles each batch
//! in one cached job. To *cut* a file is to spread its code over several batches. A file's *identity* is a hash that
//! tells it from the others and survives edits. Sizes of code are counted in LLVM instructions.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::{
    names,
    program::{Id, Program},
};
use crate::format::payload;

/// Tiny files are first sorted into 2 to this power buckets.
const BUCKET_BITS: u32 = 4;
/// In a bucket with no more tiny files than this, each has a job of its own.
const FEW_FILES: usize = 4;

// The next three sizes are multiples of `Batcher::job_cost`.
/// A batch of tiny files is cut if it is larger than this.
const FULL_BATCH_FACTOR: usize = 6;
/// A file is cut if it is this many times as large as the part of it that all its batches would need.
const LARGE_FILE_FACTOR: usize = 8;
/// From this size on, compiling helpers again for each batch can cost more than the batches save.
const LARGE_HELPERS_FACTOR: usize = 12;

/// A variable of this many bytes gets a job of its own, so that it is not compiled again for the sake of another.
const HUGE_VARIABLE: u64 = 1 << 20;
/// From this many files on, their data is spread over more jobs.
const MOST_FILES: usize = 128;

/// Some code that must stay together.
pub(super) struct BatchItem {
    /// The identity of the file that the item comes from.
    pub(super) file: blake3::Hash,
    /// The function whose name decides the item's batch when its file is cut.
    pub(super) leader: Id,
    /// All functions that a job for the item would compile.
    pub(super) functions: Vec<Id>,
}

/// Some items that stay together at this stage: all those of a file, or a single one while its file is cut.
struct Candidate {
    items: Vec<usize>,
    /// The hash whose bits choose the candidate's batch: that of its file, or of its leader's name.
    hash: u64,
    /// The size of the code that no other candidate needs.
    unshared_size: usize,
    /// The functions that other candidates need too, with their sizes in instructions.
    shared: Vec<(Id, usize)>,
}

/// Candidates divided by one bit of their hashes: first those in which the bit is clear, then those in which it is set.
type HashSplit = [Vec<Candidate>; 2];

/// Sorts items into batches.
pub(super) struct Batcher<'b, 'u, 'a> {
    pub(super) program: &'b Program<'u, 'a>,
    pub(super) items: &'b [BatchItem],
    /// The number of instructions that take as long to compile as a job takes to start.
    pub(super) job_cost: usize,
}

impl Batcher<'_, '_, '_> {
    /// Gives each batch as the sorted indexes of its items.
    pub(super) fn batches(&self) -> Vec<Vec<usize>> {
        let mut files: IndexMap<blake3::Hash, Vec<usize>> = IndexMap::new();
        for (index, item) in self.items.iter().enumerate() {
            files.entry(item.file).or_default().push(index);
        }

        let mut batches = Vec::new();
        let mut mostly_shared = Vec::new();
        let mut buckets: Vec<Vec<Candidate>> = (0..1 << BUCKET_BITS).map(|_| Vec::new()).collect();
        for file in self.measured_candidates(files.into_iter().collect()) {
            let shared: usize = file.shared.iter().map(|(_, size)| size).sum();
            if shared > file.unshared_size && shared >= LARGE_HELPERS_FACTOR * self.job_cost && self.job_cost > 0 {
                mostly_shared.push(file);
            } else if file.unshared_size < self.job_cost {
                buckets[usize::from(file.hash.to_le_bytes()[0]) % (1 << BUCKET_BITS)].push(file);
            } else {
                batches.extend(self.cut_file(file.items));
            }
        }
        for bucket in buckets {
            if bucket.len() <= FEW_FILES {
                batches.extend(bucket.into_iter().flat_map(|file| self.cut_file(file.items)));
            } else {
                let is_full = |halves: &HashSplit| {
                    total_unshared_size(halves.iter().flatten()) > FULL_BATCH_FACTOR * self.job_cost
                };
                batches.extend(bisect(bucket, BUCKET_BITS, &is_full));
            }
        }
        batches.extend(bisect(mostly_shared, 0, &|halves| self.is_cheap_cut(halves)));

        batches.iter_mut().for_each(|batch| batch.sort_unstable());
        batches.sort_unstable();
        batches
    }

    /// Cuts one file's items into as many batches as are worth a job.
    fn cut_file(&self, items: Vec<usize>) -> Vec<Vec<usize>> {
        if self.job_cost == 0 {
            return items.into_iter().map(|item| vec![item]).collect();
        }
        let alone = |item: usize| (name_hash(self.program, self.items[item].leader), vec![item]);
        let candidates = self.measured_candidates(items.into_iter().map(alone).collect());

        // An edit often changes all of a file's few kernels, so the first cut has to promise more than the later ones.
        let total = total_size(candidates.iter());
        let common = total - total_unshared_size(candidates.iter());
        let is_large = LARGE_FILE_FACTOR * (self.job_cost + common) <= self.job_cost + total;
        bisect(candidates, 0, &|halves| is_large && self.is_cheap_cut(halves))
    }

    /// Whether a second job, and compiling the common functions in both, adds at most a quarter to the work.
    fn is_cheap_cut(&self, [left, right]: &HashSplit) -> bool {
        let apart = 2 * self.job_cost + total_size(left.iter()) + total_size(right.iter());
        let together = self.job_cost + total_size(left.iter().chain(right));
        4 * apart <= 5 * together
    }

    /// Makes a candidate of each set of items, and finds out which functions the sets have in common.
    fn measured_candidates(&self, sets: Vec<(blake3::Hash, Vec<usize>)>) -> Vec<Candidate> {
        let functions_of = |(_, items): &(_, Vec<usize>)| -> HashMap<Id, usize> {
            let functions = items.iter().flat_map(|&item| &self.items[item].functions);
            functions.map(|&id| (id, self.program.node(id).instructions)).collect()
        };
        let functions: Vec<HashMap<Id, usize>> = sets.iter().map(functions_of).collect();
        let mut users: HashMap<Id, usize> = HashMap::default();
        for (&id, _) in functions.iter().flatten() {
            *users.entry(id).or_default() += 1;
        }

        let candidate = |((hash, items), functions): ((blake3::Hash, Vec<usize>), HashMap<Id, usize>)| {
            let (shared, unshared): (Vec<_>, Vec<_>) = functions.into_iter().partition(|(id, _)| users[id] > 1);
            Candidate {
                items,
                hash: names::short_hash(&hash),
                unshared_size: unshared.iter().map(|(_, size)| size).sum(),
                shared,
            }
        };
        sets.into_iter().zip(functions).map(candidate).collect()
    }
}

/// A hash of the global's name, without what differs between two builds.
pub(super) fn name_hash(program: &Program<'_, '_>, id: Id) -> blake3::Hash {
    let name = program.build_ids.stable(program.global(id).name);
    blake3::hash(payload::names::without_unit_id(&String::from_utf8_lossy(names::stem(&name))).as_bytes())
}

fn total_unshared_size<'c>(candidates: impl Iterator<Item = &'c Candidate>) -> usize {
    candidates.map(|candidate| candidate.unshared_size).sum()
}

/// The number of instructions in one batch with all these candidates.
fn total_size<'c>(candidates: impl Iterator<Item = &'c Candidate> + Clone) -> usize {
    let shared: HashMap<Id, usize> = candidates.clone().flat_map(|candidate| &candidate.shared).copied().collect();
    total_unshared_size(candidates) + shared.values().sum::<usize>()
}

/// Halves the candidates by one bit of their hashes after the other, for as long as `should_cut` agrees.
fn bisect(candidates: Vec<Candidate>, bit: u32, should_cut: &impl Fn(&HashSplit) -> bool) -> Vec<Vec<usize>> {
    let items_of =
        |candidates: Vec<Candidate>| candidates.into_iter().flat_map(|candidate| candidate.items).collect::<Vec<_>>();
    if candidates.is_empty() {
        return Vec::new();
    }
    if candidates.len() == 1 || bit == u64::BITS {
        return vec![items_of(candidates)];
    }
    let halves: HashSplit = candidates.into_iter().partition(|candidate| candidate.hash >> bit & 1 == 0).into();
    if should_cut(&halves) {
        halves.into_iter().flat_map(|half| bisect(half, bit + 1, should_cut)).collect()
    } else {
        vec![items_of(halves.into_iter().flatten().collect())]
    }
}

/// Sorts sets of variables into a few batches, so that a file without code costs no job. No set may be empty.
pub(super) fn data_batches(program: &Program<'_, '_>, sets: Vec<Vec<Id>>) -> Vec<Vec<Id>> {
    let is_huge = |set: &Vec<Id>| set.iter().any(|&id| program.content(id).size >= Some(HUGE_VARIABLE));
    let (mut batches, others): (Vec<_>, Vec<_>) = sets.into_iter().partition(is_huge);
    let mut files: IndexMap<blake3::Hash, Vec<Id>> = IndexMap::new();
    for set in others {
        files.entry(program.units[set[0].unit].identity).or_default().extend(set);
    }
    batch_data_files(files.into_iter().collect(), 0, &mut batches);
    batches.iter_mut().for_each(|batch| batch.sort_unstable());
    batches
}

/// Halves the files by one bit of their identities after the other.
fn batch_data_files(files: Vec<(blake3::Hash, Vec<Id>)>, bit: u32, batches: &mut Vec<Vec<Id>>) {
    if files.len() >= MOST_FILES && bit < u64::BITS {
        let (left, right) = files.into_iter().partition(|(identity, _)| names::short_hash(identity) >> bit & 1 == 0);
        batch_data_files(left, bit + 1, batches);
        batch_data_files(right, bit + 1, batches);
    } else if !files.is_empty() {
        batches.push(files.into_iter().flat_map(|(_, variables)| variables).collect());
    }
}
