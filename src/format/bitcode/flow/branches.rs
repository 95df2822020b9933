//! Works out which basic blocks of a function LTO cannot find to be dead.
//!
//! The compiler has removed the branches that it could decide. LTO decides more, since it learns what other files'
//! functions return and what their variables hold. A value that depends on either, or on a local in memory, is
//! *learnable*. One condition on a learnable value can bound other values, and so decide other branches. A function
//! with such a condition is therefore taken to have no branch that LTO cannot decide.

use super::super::{
    instructions::{
        FUNC_CODE_INST_BR, FUNC_CODE_INST_INDIRECTBR, FUNC_CODE_INST_INVOKE, FUNC_CODE_INST_RESUME, FUNC_CODE_INST_RET,
        FUNC_CODE_INST_SWITCH, FUNC_CODE_INST_UNREACHABLE,
    },
    stream::Record,
};

const ENTRY_BLOCK: usize = 0;

/// Whether an operand is learnable.
#[derive(Clone, Copy)]
pub(super) enum Learnability {
    /// The operand is a literal or a parameter, which is not learnable in a function with callers that LTO cannot see.
    Opaque,
    Learnable,
    /// The operand is the result of an instruction, which may come later. Results are counted from the function's
    /// start.
    Result(usize),
}

#[derive(Default)]
struct BasicBlock {
    successor_count: usize,
    predecessors: Vec<usize>,
}

/// A function's control-flow graph. The first block is the entry.
#[derive(Default)]
pub(crate) struct Branches {
    blocks: Vec<BasicBlock>,
    /// Whether some branch or assumption tests a learnable value.
    has_learnable_condition: bool,
}

impl Branches {
    /// Whether the function has no loop, and LTO leaves its branches as they are.
    pub(super) fn are_fixed_and_forward(&self) -> bool {
        let is_entered_from_above =
            |(index, block): (usize, &BasicBlock)| block.predecessors.iter().all(|&from| from < index);
        !self.has_learnable_condition && self.blocks.iter().enumerate().all(is_entered_from_above)
    }

    /// Whether `block` is sure to stay reachable from the entry, in a function with callers that LTO cannot see.
    pub(crate) fn surely_reach(&self, block: usize) -> bool {
        // A branch that stays needs one successor that leads to `block`. A branch that LTO may decide needs them all.
        let successors_needed = |from: &BasicBlock| if self.has_learnable_condition { from.successor_count } else { 1 };
        let mut lacking: Vec<usize> = self.blocks.iter().map(successors_needed).collect();
        let Some(lacking_at_target) = lacking.get_mut(block) else { return false };
        *lacking_at_target = 0;
        let mut pending = vec![block];
        while let Some(next) = pending.pop() {
            if next == ENTRY_BLOCK {
                return true;
            }
            for &predecessor in &self.blocks[next].predecessors {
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
    inputs: Vec<Vec<Learnability>>,
    /// The values that a branch or an assumption tests.
    conditions: Vec<Learnability>,
    /// For each finished block, its successors.
    terminators: Vec<Vec<u64>>,
}

impl BranchReader {
    /// The index of the block that the next instruction is in.
    pub(super) fn block(&self) -> usize {
        self.terminators.len()
    }

    /// Notes the next result, which is computed from `inputs`.
    pub(super) fn add_result(&mut self, inputs: Vec<Learnability>) {
        self.inputs.push(inputs);
    }

    /// Notes a value that a branch or an assumption tests.
    pub(super) fn add_condition(&mut self, condition: Learnability) {
        self.conditions.push(condition);
    }

    /// Ends the current block if the record is a terminator.
    pub(super) fn follow(&mut self, record: &Record<'_>) {
        let fields = record.fields.iter().copied();
        // The successors stand among other fields: a `switch`, for one, alternates them with its cases' values.
        self.terminators.push(match record.code {
            FUNC_CODE_INST_BR => fields.take(2).collect(),
            FUNC_CODE_INST_SWITCH => fields.skip(2).step_by(2).collect(),
            FUNC_CODE_INST_INDIRECTBR => fields.skip(2).collect(),
            FUNC_CODE_INST_INVOKE => fields.skip(2).take(2).collect(),
            FUNC_CODE_INST_RET | FUNC_CODE_INST_RESUME | FUNC_CODE_INST_UNREACHABLE => Vec::new(),
            _ => return,
        });
    }

    pub(super) fn finish(self) -> Branches {
        let mut blocks: Vec<BasicBlock> = self.terminators.iter().map(|_| BasicBlock::default()).collect();
        for (index, successors) in self.terminators.iter().enumerate() {
            blocks[index].successor_count = successors.len();
            for successor in successors.iter().filter_map(|&successor| usize::try_from(successor).ok()) {
                if let Some(block) = blocks.get_mut(successor) {
                    block.predecessors.push(index);
                }
            }
        }
        Branches { blocks, has_learnable_condition: self.has_learnable_condition() }
    }

    /// Searches all that the conditions are computed from for a learnable value.
    fn has_learnable_condition(mut self) -> bool {
        while let Some(input) = self.conditions.pop() {
            match input {
                Learnability::Opaque => {}
                // The inputs are moved, so that each result is searched once.
                Learnability::Result(result) if let Some(inputs) = self.inputs.get_mut(result) => {
                    self.conditions.append(inputs)
                }
                Learnability::Result(_) | Learnability::Learnable => return true,
            }
        }
        false
    }
}
