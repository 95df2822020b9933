//! Which blocks of a function LTO cannot find to be dead.
//!
//! The compiler has removed the branches that it could decide. LTO decides more, since it learns what other files'
//! functions return, what their constants hold and what their calls pass.

use super::{
    instructions::{BRANCH, INDIRECT_BRANCH, INVOKE, RESUME, RETURN, SWITCH, UNREACHABLE},
    stream::Record,
};

/// What LTO has to know in order to learn more about a value than the compiler did. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependence {
    #[default]
    None,
    /// The function's arguments.
    Arguments,
    /// Any other function or variable.
    Program,
}

/// An operand, as far as its dependence goes.
#[derive(Clone, Copy)]
pub(super) enum DependenceSource {
    Fixed(Dependence),
    /// The function's result with this index, which may come later.
    Result(usize),
}

#[derive(Default)]
struct BasicBlock {
    successor_count: usize,
    predecessors: Vec<usize>,
    /// The dependence of the choice between its successors.
    choice: Dependence,
}

#[derive(Default)]
pub(crate) struct Branches(Vec<BasicBlock>);

impl Branches {
    /// Whether the block stays within reach of the entry, if LTO can decide no choice that depends only on `unknown`, and
    /// however it decides the others.
    pub(crate) fn surely_reach(&self, block: usize, unknown: Dependence) -> bool {
        // For each block, how many more of its successors must lead to the target before it does so itself.
        let lacking = |it: &BasicBlock| if it.choice <= unknown { 1 } else { it.successor_count };
        let mut lacking: Vec<usize> = self.0.iter().map(lacking).collect();
        let Some(own) = lacking.get_mut(block) else { return false };
        *own = 0;
        let mut pending = vec![block];
        while let Some(next) = pending.pop() {
            if next == 0 {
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

/// Takes in a function's instructions in their order.
#[derive(Default)]
pub(super) struct BranchReader {
    /// For each result, what it is computed from.
    inputs: Vec<Vec<DependenceSource>>,
    /// The results whose value depends on the branch that was taken.
    phis: Vec<usize>,
    /// For each finished block, its successors and what chooses between them.
    ends: Vec<(Vec<u64>, DependenceSource)>,
}

impl BranchReader {
    /// The index of the block that the next instruction is in.
    pub(super) fn block(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn add_result(&mut self, inputs: Vec<DependenceSource>, is_phi: bool) {
        if is_phi {
            self.phis.push(self.inputs.len());
        }
        self.inputs.push(inputs);
    }

    /// Ends the block if the record does. `first_input` is its first operand.
    pub(super) fn follow(&mut self, record: &Record<'_>, first_input: Option<DependenceSource>) {
        let open = DependenceSource::Fixed(Dependence::None);
        let choice = match first_input {
            // Only code that was never optimised branches on a constant.
            Some(DependenceSource::Fixed(Dependence::None)) | None => DependenceSource::Fixed(Dependence::Program),
            Some(condition) => condition,
        };
        let fields = record.fields.iter().copied();
        self.ends.push(match record.code {
            BRANCH => (fields.take(2).collect(), choice),
            SWITCH => (fields.skip(2).step_by(2).collect(), choice),
            INDIRECT_BRANCH => (fields.skip(2).collect(), choice),
            INVOKE => (fields.skip(2).take(2).collect(), open),
            RETURN | RESUME | UNREACHABLE => (Vec::new(), open),
            _ => return,
        });
    }

    pub(super) fn finish(self) -> Branches {
        let results = self.dependence_of_results();
        let mut blocks: Vec<BasicBlock> = self.ends.iter().map(|_| BasicBlock::default()).collect();
        for (index, (successors, choice)) in self.ends.iter().enumerate() {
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

    /// Passes each dependence on to all that is computed from it. Every `phi` counts as computed from every choice.
    fn dependence_of_results(&self) -> Vec<Dependence> {
        let any_choice = self.inputs.len();
        let mut users = vec![Vec::new(); any_choice];
        let mut pending = Vec::new();
        let inputs = self.inputs.iter().enumerate().flat_map(|(user, all)| all.iter().map(move |input| (user, input)));
        let choices = self.ends.iter().filter(|(successors, _)| successors.len() > 1);
        for (user, input) in inputs.chain(choices.map(|(_, choice)| (any_choice, choice))) {
            match *input {
                DependenceSource::Fixed(dependence) => pending.push((user, dependence)),
                DependenceSource::Result(result) if result < any_choice => users[result].push(user),
                DependenceSource::Result(_) => {}
            }
        }
        users.push(self.phis.clone());

        let mut found = vec![Dependence::None; users.len()];
        while let Some((result, dependence)) = pending.pop() {
            if found[result] < dependence {
                found[result] = dependence;
                pending.extend(users[result].iter().map(|&user| (user, dependence)));
            }
        }
        found
    }
}
