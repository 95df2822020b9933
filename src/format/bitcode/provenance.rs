//! Finds the values of a function about which LTO can learn nothing: no constant, no range, and not that they are not
//! null.
//!
//! LTO looks at arguments in IPSCCP, after argument promotion and SROA and before it inlines. The rules here list the
//! steps that are known to keep a value unknown up to that point. Every other value counts as known.

use foldhash::{HashMap, HashSet};

use super::instructions::{
    BINOP_ADD, BINOP_MUL, BINOP_SUB, BINOP_XOR, CAST_ADDRSPACECAST, CAST_BITCAST, CAST_FPEXT, CAST_FPTRUNC,
    CAST_INTTOPTR, CAST_PTRTOINT, CAST_SITOFP, CAST_TRUNC, CAST_UITOFP,
};

/// The operators whose integer result can be anything if an operand can, unless a flag such as `nsw` narrows it.
const RANGE_KEEPING_OPERATORS: [u64; 4] = [BINOP_ADD, BINOP_SUB, BINOP_MUL, BINOP_XOR];
/// The casts whose result is unknown if their operand is.
const RANGE_KEEPING_CASTS: [u64; 9] = [
    CAST_TRUNC,
    CAST_UITOFP,
    CAST_SITOFP,
    CAST_FPTRUNC,
    CAST_FPEXT,
    CAST_PTRTOINT,
    CAST_INTTOPTR,
    CAST_BITCAST,
    CAST_ADDRSPACECAST,
];

/// Where a value comes from. As long as that source is unknown to an optimiser, the optimiser knows nothing about the
/// value, not even a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// The value was read from volatile memory, so it is never known.
    Volatile,
    /// The value is computed from this parameter of the function, or read through it.
    Parameter(usize),
    /// The value is computed from what this global holds.
    ContentOf(usize),
    /// An optimiser may know something about the value in any case.
    Other,
}

/// How a value comes about. Operands are given by their value numbers.
pub(super) enum Step {
    Parameter {
        position: usize,
        is_float: bool,
    },
    /// `global` is the variable that `address` points into, if there is one.
    Load {
        address: u64,
        global: Option<usize>,
        is_volatile: bool,
        is_float: bool,
    },
    /// A `getelementptr`, which is indexed if its offset is not a constant.
    Offset {
        base: u64,
        is_indexed: bool,
    },
    Cast {
        opcode: u64,
        operand: u64,
        is_float: bool,
    },
    /// A unary or binary operator. `operands` leaves out the literals.
    Arithmetic {
        opcode: u64,
        operands: Vec<u64>,
        has_flags: bool,
    },
    Compare {
        operands: Vec<u64>,
    },
    Select {
        condition: u64,
        choices: [u64; 2],
    },
}

/// A value that is as unknown as its provenance.
#[derive(Clone, Copy)]
struct Unknown {
    provenance: Provenance,
    /// Whether the value is a floating-point number, for which LTO knows no ranges.
    is_float: bool,
    /// Whether LTO may know a range, or that the value is not null. What the value points to is unknown all the same.
    is_bounded: bool,
}

/// Collects what decides the provenance of a function's values.
#[derive(Default)]
pub(super) struct ProvenanceReader {
    /// The steps by the value numbers of their results, in ascending order. A value without a step counts as known.
    pub(super) steps: Vec<(u64, Step)>,
    /// The values that a branch, a `switch` or an assumption tests.
    pub(super) conditions: Vec<u64>,
    /// The values that the function stores.
    pub(super) stored: Vec<u64>,
    /// The values for which an attribute or metadata may state a range, or that they are not null.
    pub(super) bounded: HashSet<u64>,
    /// Whether the function has memory that SROA may turn into values.
    pub(super) has_locals: bool,
}

impl ProvenanceReader {
    /// The provenance of each value for which it is not [`Provenance::Other`].
    pub(super) fn finish(&self, is_kernel: bool) -> HashMap<u64, Provenance> {
        let tested = self.tested_values(is_kernel);
        let mut unknowns = HashMap::default();
        for (value, step) in self.steps.iter().filter(|(value, _)| !tested.contains(value)) {
            if let Some(mut unknown) = step.result(&unknowns) {
                unknown.is_bounded |= self.bounded.contains(value);
                unknowns.insert(*value, unknown);
            }
        }
        let unbounded = unknowns.into_iter().filter(|(_, unknown)| !unknown.is_bounded);
        unbounded.map(|(value, unknown)| (value, unknown.provenance)).collect()
    }

    /// The values about which LTO may learn something from the outcome of a condition.
    fn tested_values(&self, is_kernel: bool) -> HashSet<u64> {
        let mut pending = self.conditions.clone();
        // After SROA, a test of what a local holds is a test of the value that was stored there.
        if self.has_locals {
            pending.extend(&self.stored);
        }
        let mut tested = HashSet::default();
        while let Some(value) = pending.pop() {
            let Ok(place) = self.steps.binary_search_by_key(&value, |&(result, _)| result) else { continue };
            match &self.steps[place].1 {
                _ if !tested.insert(value) => {}
                Step::Compare { operands } | Step::Arithmetic { operands, .. } => {
                    pending.extend(operands);
                }
                Step::Select { condition, choices } => pending.extend(choices.iter().chain([condition])),
                Step::Cast { operand, .. } => pending.push(*operand),
                // Argument promotion makes one value of all loads at the same fixed offset from a parameter.
                Step::Load { address, .. } if !is_kernel => pending.push(*address),
                Step::Offset { base, is_indexed: false } if !is_kernel => pending.push(*base),
                _ => {}
            }
        }
        tested
    }
}

impl Step {
    /// Describes the step's result if it is sure to be unknown. `unknowns` has the earlier values that are.
    fn result(&self, unknowns: &HashMap<u64, Unknown>) -> Option<Unknown> {
        let fresh = |provenance, is_float| Unknown { provenance, is_float, is_bounded: false };
        let unbounded = |value: &u64| unknowns.get(value).copied().filter(|unknown| !unknown.is_bounded);
        let common = |values: &[u64]| {
            let first = unbounded(values.first()?)?;
            let agrees = |value| unbounded(value).is_some_and(|other| other.provenance == first.provenance);
            values.iter().all(agrees).then_some(first)
        };
        match *self {
            Self::Parameter { position, is_float } => Some(fresh(Provenance::Parameter(position), is_float)),
            Self::Load { is_volatile: true, is_float, .. } => Some(fresh(Provenance::Volatile, is_float)),
            Self::Load { global: Some(global), is_float, .. } => Some(fresh(Provenance::ContentOf(global), is_float)),
            Self::Load { address, is_float, .. } => Some(fresh(unknowns.get(&address)?.provenance, is_float)),
            Self::Offset { base, .. } => unknowns.get(&base).copied(),
            // That a pointer is not null says nothing about it in another address space.
            Self::Cast { opcode: CAST_ADDRSPACECAST, operand, .. } => {
                Some(fresh(unknowns.get(&operand)?.provenance, false))
            }
            Self::Cast { opcode, operand, is_float } if RANGE_KEEPING_CASTS.contains(&opcode) => {
                Some(fresh(unbounded(&operand)?.provenance, is_float))
            }
            Self::Arithmetic { opcode, ref operands, has_flags } => {
                let keeps_range = !has_flags && RANGE_KEEPING_OPERATORS.contains(&opcode);
                common(operands).filter(|unknown| unknown.is_float || keeps_range)
            }
            Self::Select { ref choices, .. } => common(choices),
            Self::Cast { .. } | Self::Compare { .. } => None,
        }
    }
}
