//! Estimates from above the size that LLVM's cost model gives a function (`CodeMetrics::NumInsts`).
//!
//! That model charges more for some instructions than for others, and charges for each lane of a vector. The weights
//! here are generous estimates of those of LLVM's AMD, NVIDIA and x86 targets.

use super::{
    super::{
        instructions::{BINOP_MUL, BINOP_SREM, BINOP_UDIV, FUNC_CODE_INST_BINOP, is_instruction},
        layout::Operand,
    },
    values::{BodyRecord, FunctionValues},
};

const ORDINARY_COST: u64 = 2;
/// The cost of multiplying 64-bit integers on an AMD GPU.
const MULTIPLICATION_COST: u64 = 12;
/// The cost of a division, or of a call. An intrinsic may stand for a long sequence of instructions.
const HIGHEST_COST: u64 = 30;

/// Adds up the cost of a function's records.
pub(super) struct CostReader {
    /// The cost so far, if no value is a vector.
    scalar_cost: u64,
    /// The most lanes of any vector so far. Records do not state the types of most operands, so every instruction is
    /// taken to work on this many.
    lanes: u64,
}

impl CostReader {
    /// Starts on a function whose signature has vectors of at most this many lanes.
    pub(super) fn new(lanes: u64) -> Self {
        Self { scalar_cost: 0, lanes }
    }

    pub(super) fn add_record(&mut self, values: &FunctionValues<'_, '_>, record: &BodyRecord<'_>) {
        if !is_instruction(record.code()) {
            return;
        }
        for operand in record.operands {
            let type_id = match *operand {
                Operand::Type(type_id) => Some(type_id),
                Operand::Value(_, value) => values.constants_holding(value).get(value).map(|constant| constant.type_id),
                _ => None,
            };
            if let Some(type_id) = type_id {
                self.lanes = self.lanes.max(values.graph.types.most_lanes(type_id));
            }
        }
        let opcode = record.operands.iter().find_map(Operand::plain);
        self.scalar_cost += match (record.code(), opcode) {
            _ if record.call().is_some() => HIGHEST_COST,
            (FUNC_CODE_INST_BINOP, Some(BINOP_UDIV..=BINOP_SREM)) => HIGHEST_COST,
            (FUNC_CODE_INST_BINOP, Some(BINOP_MUL)) => MULTIPLICATION_COST,
            _ => ORDINARY_COST,
        };
    }

    pub(super) fn finish(self) -> u64 {
        self.scalar_cost.saturating_mul(self.lanes)
    }
}
