//! Works out which basic blocks of a function LTO cannot find to be dead.
//!
//! The compiler has removed the branches that it could decide. LTO decides more, since it learns what other files'
//! functions return, what their constants hold and what their calls pass. This file notes for each branch what its
//! condition depends on, and then asks whether a block stays reachable however LTO decides the branches that it can.

use super::{
    instructions::{
        FUNC_CODE_INST_BR, FUNC_CODE_INST_INDIRECTBR, FUNC_CODE_INST_INVOKE, FUNC_CODE_INST_RESUME, FUNC_CODE_INST_RET,
        FUNC_CODE_INST_SWITCH, FUNC_CODE_INST_UNREACHABLE,
    },
    stream::Record,
};

const ENTRY_BLOCK: usize = 0;

/// What LTO has to know in order to learn more about a value than the compiler did. Each variant includes the ones
/// before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependence {
    /// The value depends on nothing outside the function.
    #[default]
    None,
    /// The value depends on the function's arguments.
    Arguments,
    /// The value depends on another function or on a variable.
    Program,
}

/// Where an operand's [`Dependence`] comes from.
#[derive(Clone, Copy)]
pub(super) enum DependenceSource {
    /// The dependence is known at once, as it is for a constant or an argument.
    Fixed(Dependence),
    /// The operand is the result of an instruction, which may come later. Results are counted from the function's
    /// start.
    Result(usize),
}

#[derive(Default)]
struct BasicBlock {
    successor_count: usize,
    predecessors: Vec<usize>,
    /// What the choice between the block's successors depends on.
    choice: Dependence,
}

/// A function's control-flow graph. The first block is the entry.
#[derive(Default)]
pub(crate) struct Branches(Vec<BasicBlock>);

impl Branches {
    /// Whether `block` is sure to stay reachable from the entry.
    ///
    /// LTO is taken to be unable to decide a branch whose dependence is at most `unknown`, and to decide every other
    /// branch in the worst way.
    pub(crate) fn surely_reach(&self, block: usize, unknown: Dependence) -> bool {
        // A branch that stays needs one successor that leads to `block`. A branch that LTO may decide needs them all.
        let successors_needed = |from: &BasicBlock| if from.choice <= unknown { 1 } else { from.successor_count };
        let mut lacking: Vec<usize> = self.0.iter().map(successors_needed).collect();
        let Some(lacking_at_target) = lacking.get_mut(block) else { return false };
        *lacking_at_target = 0;
        let mut pending = vec![block];
        while let Some(next) = pending.pop() {
            if next == ENTRY_BLOCK {
                return true;
            }
            for &predecessor in &self.0[next].predecessors {
                if lacking[predecessor] == 1 {
                    pending.push(predecessor);
                }
                lacking[predecessor] = lacking[predecessor].saturating_sub(1);
            }
        }
        false
    }
}

/// Builds [`Branches`] from a function's instructions, which it must be given in their order.
#[derive(Default)]
pub(super) struct BranchReader {
    /// For each result, what it is computed from.
    inputs: Vec<Vec<DependenceSource>>,
    /// The indexes of the results of `phi` instructions, whose value depends on the branch that was taken.
    phis: Vec<usize>,
    /// For each finished block, its successors and what chooses between them.
    terminators: Vec<(Vec<u64>, DependenceSource)>,
}

impl BranchReader {
    /// The index of the block that the next instruction is in.
    pub(super) fn block(&self) -> usize {
        self.terminators.len()
    }

    /// Notes the next result, which is computed from `inputs`.
    pub(super) fn add_result(&mut self, inputs: Vec<DependenceSource>, is_phi: bool) {
        if is_phi {
            self.phis.push(self.inputs.len());
        }
        self.inputs.push(inputs);
    }

    /// Ends the current block if the record is a terminator. `first_input` is the record's first value, which for a
    /// branch is its condition.
    pub(super) fn follow(&mut self, record: &Record<'_>, first_input: Option<DependenceSource>) {
        let undecidable = DependenceSource::Fixed(Dependence::None);
        let choice = match first_input {
            // Only code that was never optimised branches on a constant.
            Some(DependenceSource::Fixed(Dependence::None)) | None => DependenceSource::Fixed(Dependence::Program),
            Some(condition) => condition,
        };
        let fields = record.fields.iter().copied();
        // The successors stand among other fields: a `switch`, for one, alternates them with its cases' values.
        self.terminators.push(match record.code {
            FUNC_CODE_INST_BR => (fields.take(2).collect(), choice),
            FUNC_CODE_INST_SWITCH => (fields.skip(2).step_by(2).collect(), choice),
            FUNC_CODE_INST_INDIRECTBR => (fields.skip(2).collect(), choice),
            FUNC_CODE_INST_INVOKE => (fields.skip(2).take(2).collect(), undecidable),
            FUNC_CODE_INST_RET | FUNC_CODE_INST_RESUME | FUNC_CODE_INST_UNREACHABLE => (Vec::new(), undecidable),
            _ => return,
        });
    }

    pub(super) fn finish(self) -> Branches {
        let results = self.dependence_of_results();
        let mut blocks: Vec<BasicBlock> = self.terminators.iter().map(|_| BasicBlock::default()).collect();
        for (index, (successors, choice)) in self.terminators.iter().enumerate() {
            blocks[index].successor_count = successors.len();
            blocks[index].choice = match *choice {
                DependenceSource::Fixed(dependence) => dependence,
                DependenceSource::Result(result) => results.get(result).copied().unwrap_or(Dependence::Program),
            };
            for successor in successors.iter().filter_map(|&successor| usize::try_from(successor).ok()) {
                if let Some(block) = blocks.get_mut(successor) {
                    block.predecessors.push(index);
                }
            }
        }
        Branches(blocks)
    }

    /// The dependence of each result: the greatest among all that the result is computed from. Every `phi` counts as
    /// computed from the condition of every branch.
    fn dependence_of_results(&self) -> Vec<Dependence> {
        // One made-up result after the real ones stands for all conditions, and the `phi`s are its users.
        let any_choice = self.inputs.len();
        let mut users = vec![Vec::new(); any_choice];
        let mut pending = Vec::new();
        let results = self.inputs.iter().enumerate();
        let inputs = results.flat_map(|(user, inputs)| inputs.iter().map(move |input| (user, input)));
        let forks = self.terminators.iter().filter(|(successors, _)| successors.len() > 1);
        let conditions = forks.map(|(_, choice)| (any_choice, choice));
        for (user, input) in inputs.chain(conditions) {
            match *input {
                DependenceSource::Fixed(dependence) => pending.push((user, dependence)),
                DependenceSource::Result(result) if result < any_choice => users[result].push(user),
                DependenceSource::Result(_) => {}
            }
        }
        users.push(self.phis.clone());

        let mut dependences = vec![Dependence::None; users.len()];
        while let Some((result, dependence)) = pending.pop() {
            if dependences[result] < dependence {
                dependences[result] = dependence;
                pending.extend(users[result].iter().map(|&user| (user, dependence)));
            }
        }
        dependences
    }
}
