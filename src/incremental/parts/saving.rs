//! Works out which private AMD functions save the registers that they overwrite.
//!
//! LLVM lets a private function skip the saving unless some call of it is marked `tail`, and looks only at the calls in
//! the same module. With `--lto-partitions`, each partition is a module with its own copy of the function, so the
//! copies may differ. LLVM is then asked for its partitions, and each part gets the copy that its roots would have had.
//!
//! A *part* is the code that one job of an incremental link compiles, and it must get the same machine code as in an
//! ordinary link. Its *roots* are the definitions that no other part has, and it has *copies* of the callees that they
//! need. An *entry* is a function that the image needs by itself, or that has its address taken.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::super::{
    Refusal,
    program::{Id, Program},
};

// The starts of the lines in LLVM's list of partitions.
const PARTITION_HEADING: &str = "*** Partition ";
const FUNCTION_ENTRY: &[u8] = b" - [function] ";

/// Which of a function's callers have a call of it that is marked `tail`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TailCalls {
    None,
    FromSomeCallers,
    FromAllCallers,
}

/// What decides, for each function of a module, whether it saves registers.
#[derive(Default)]
pub(super) struct RegisterSaving {
    /// The marks on the calls of each function that is private and never has its address taken. Any other function
    /// always saves registers.
    tail_calls: HashMap<Id, TailCalls>,
    /// For each function in LLVM's partitions, the index of the first partition that has it.
    partition_of: HashMap<Id, usize>,
    /// For each partition, the functions that save registers elsewhere and not there.
    unsaved: Vec<BTreeSet<Id>>,
}

impl RegisterSaving {
    /// Looks at the calls of a module. `partitions` is LLVM's list of its partitions, if LLVM was asked for one.
    pub(super) fn of(program: &Program<'_, '_>, partitions: Option<&[u8]>) -> Self {
        let mut saving = Self { tail_calls: count_tail_calls(program), ..Self::default() };
        for (number, members) in read_partitions(program, partitions.unwrap_or_default()).into_iter().enumerate() {
            for &function in &members {
                saving.partition_of.entry(function).or_insert(number);
            }
            let is_mixed = |&id: &Id| saving.tail_calls(id) == TailCalls::FromSomeCallers;
            let is_unsaved = |&id: &Id| !tail_callers(program, id).any(|caller| members.contains(&caller));
            saving.unsaved.push(members.iter().copied().filter(is_mixed).filter(is_unsaved).collect());
        }
        saving
    }

    /// Which callers mark their calls of the function. A function that always saves registers counts as marked by all.
    pub(super) fn tail_calls(&self, function: Id) -> TailCalls {
        self.tail_calls.get(&function).copied().unwrap_or(TailCalls::FromAllCallers)
    }

    /// The functions that save registers in some of LLVM's partitions, and not in others.
    pub(super) fn differing_functions(&self) -> impl Iterator<Item = Id> {
        self.unsaved.iter().flatten().copied()
    }

    /// The members of `functions` that differ between the partitions, and save nothing in the partition of `roots`. The
    /// link is refused if the roots' partitions disagree.
    pub(super) fn unsaved_for(
        &self,
        program: &Program<'_, '_>,
        roots: &BTreeSet<Id>,
        functions: &BTreeSet<Id>,
    ) -> Result<BTreeSet<Id>, Refusal> {
        let Some(example) = self.differing_functions().find(|id| functions.contains(id)) else {
            return Ok(BTreeSet::new());
        };
        let partitions = roots.iter().filter_map(|root| self.partition_of.get(root));
        let mut sets = partitions.map(|&number| &self.unsaved[number] & functions);
        let first = sets.next().filter(|first| sets.all(|other| other == *first));
        let reason =
            || format!("LLVM's partitions have different copies of {}, which one part calls", program.name(example));
        first.ok_or_else(|| Refusal::Expected(reason()))
    }
}

/// Finds a function that may save registers in one of LLVM's partitions and not in another.
///
/// A partition has all that its entries call. There is thus no doubt if each entry that leads to the function also
/// leads to a `tail` call of it.
pub(in super::super) fn function_in_doubt(program: &Program<'_, '_>) -> Option<Id> {
    let tail_calls = count_tail_calls(program);
    let mut mixed = program.live().filter(|id| tail_calls.get(id) == Some(&TailCalls::FromSomeCallers));
    mixed.find(|&function| {
        let with_mark = program.with_all_callers(tail_callers(program, function).collect());
        program.with_all_callers(vec![function]).difference(&with_mark).any(|&caller| program.is_entry(caller))
    })
}

fn tail_callers<'p>(program: &'p Program<'_, '_>, function: Id) -> impl Iterator<Item = Id> + 'p {
    let has_mark =
        move |caller: &Id| program.node(*caller).calls.iter().any(|call| call.is_tail && call.callee == function.index);
    program.uses(function).iter().map(|usage| usage.user).filter(has_mark)
}

fn count_tail_calls(program: &Program<'_, '_>) -> HashMap<Id, TailCalls> {
    let mut counted = HashMap::default();
    for caller in program.live() {
        let mut has_tail_call: HashMap<Id, bool> = HashMap::default();
        for call in &program.node(caller).calls {
            *has_tail_call.entry(Id { index: call.callee, ..caller }).or_default() |= call.is_tail;
        }
        for (callee, is_tail) in has_tail_call {
            let from_this_caller = if is_tail { TailCalls::FromAllCallers } else { TailCalls::None };
            let known = counted.entry(callee).or_insert(from_this_caller);
            if *known != from_this_caller {
                *known = TailCalls::FromSomeCallers;
            }
        }
    }
    counted.retain(|&callee, _| !program.is_entry(callee));
    counted
}

/// Reads the functions of each partition from LLVM's listing.
fn read_partitions(program: &Program<'_, '_>, listing: &[u8]) -> Vec<HashSet<Id>> {
    let by_name: HashMap<&[u8], Id> = program.live().map(|id| (program.global(id).name, id)).collect();
    let function = |line: &[u8]| by_name.get(line.strip_prefix(FUNCTION_ENTRY)?).copied();
    listing.split_str(PARTITION_HEADING).map(|partition| partition.lines().filter_map(function).collect()).collect()
}
