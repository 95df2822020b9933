//! Finds the numbers in a function about which LTO can learn nothing: no constant and no range. The answers hold for a
//! function with callers that LTO cannot see, whose parameters are therefore unknown and are never promoted.
//!
//! LTO looks at arguments in IPSCCP, after argument promotion and SROA and before it inlines. The rules here list the
//! steps that are known to keep a value unknown up to that point. Every other value counts as known.

use foldhash::{HashMap, HashSet};

use super::super::instructions::{
    BINOP_ADD, BINOP_MUL, BINOP_SUB, BINOP_XOR, CAST_ADDRSPACECAST, CAST_BITCAST, CAST_FPEXT, CAST_FPTRUNC,
    CAST_INTTOPTR, CAST_SITOFP, CAST_TRUNC, CAST_UITOFP,
};

/// The operators whose integer result can be anything if an operand can, unless a flag such as `nsw` narrows it.
const RANGE_KEEPING_OPERATORS: [u64; 4] = [BINOP_ADD, BINOP_SUB, BINOP_MUL, BINOP_XOR];
/// The casts whose result is unknown if their operand is.
const RANGE_KEEPING_CASTS: [u64; 8] =
    [CAST_TRUNC, CAST_UITOFP, CAST_SITOFP, CAST_FPTRUNC, CAST_FPEXT, CAST_INTTOPTR, CAST_BITCAST, CAST_ADDRSPACECAST];

/// Where a value comes from. As long as that source is unknown to an optimiser, the optimiser knows nothing about the
/// value, not even a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provenance {
    /// The value is computed from parameters, from what they point to, or from volatile memory.
    Outside,
    /// The value is computed from what this global holds.
    ContentOf(usize),
    /// An optimiser may know something about the value in any case.
    Other,
}

/// How a value comes about. Operands are given by their value numbers.
pub(super) enum ValueStep {
    Parameter {
        is_float: bool,
    },
    /// `global` is the variable that `address` points into, if there is one.
    Load {
        address: u64,
        global: Option<usize>,
        is_volatile: bool,
        is_float: bool,
    },
    /// A `getelementptr`.
    Offset {
        base: u64,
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
}

/// Collects what decides the provenance of a function's values.
#[derive(Default)]
pub(super) struct ProvenanceReader {
    /// The steps by the value numbers of their results, in ascending order. A value without a step counts as known.
    pub(super) steps: Vec<(u64, ValueStep)>,
    /// The values that a branch, a `switch` or an assumption tests.
    pub(super) conditions: Vec<u64>,
    /// The values that the function stores.
    pub(super) stored: Vec<u64>,
    /// The values for which an attribute or metadata may state a range.
    pub(super) bounded: HashSet<u64>,
    /// Whether the function has memory that SROA may turn into values.
    pub(super) has_locals: bool,
}

impl ProvenanceReader {
    /// The provenance of each value for which it is not [`Provenance::Other`].
    pub(super) fn finish(&self) -> HashMap<u64, Provenance> {
        let tested = self.tested_values();
        let mut unknowns = HashMap::default();
        for (value, step) in &self.steps {
            if !tested.contains(value)
                && !self.bounded.contains(value)
                && let Some(unknown) = step.result(&unknowns)
            {
                unknowns.insert(*value, unknown);
            }
        }
        unknowns.into_iter().map(|(value, unknown)| (value, unknown.provenance)).collect()
    }

    /// The values about which LTO may learn something from the outcome of a condition.
    fn tested_values(&self) -> HashSet<u64> {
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
                ValueStep::Compare { operands } | ValueStep::Arithmetic { operands, .. } => {
                    pending.extend(operands);
                }
                ValueStep::Select { condition, choices } => pending.extend(choices.iter().chain([condition])),
                ValueStep::Cast { operand, .. } => pending.push(*operand),
                _ => {}
            }
        }
        tested
    }
}

impl ValueStep {
    /// Describes the step's result if it is sure to be unknown. `unknowns` has the earlier values that are.
    fn result(&self, unknowns: &HashMap<u64, Unknown>) -> Option<Unknown> {
        let fresh = |provenance, is_float| Unknown { provenance, is_float };
        let common = |values: &[u64]| {
            let first = *unknowns.get(values.first()?)?;
            let agrees = |value| unknowns.get(value).is_some_and(|other| other.provenance == first.provenance);
            values.iter().all(agrees).then_some(first)
        };
        match *self {
            Self::Parameter { is_float } | Self::Load { is_volatile: true, is_float, .. } => {
                Some(fresh(Provenance::Outside, is_float))
            }
            Self::Load { global: Some(global), is_float, .. } => Some(fresh(Provenance::ContentOf(global), is_float)),
            Self::Load { address, is_float, .. } => Some(fresh(unknowns.get(&address)?.provenance, is_float)),
            Self::Offset { base } => unknowns.get(&base).copied(),
            Self::Cast { opcode, operand, is_float } if RANGE_KEEPING_CASTS.contains(&opcode) => {
                Some(fresh(unknowns.get(&operand)?.provenance, is_float))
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
