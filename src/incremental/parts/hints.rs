//! Makes sure that AMD's scheduling hints do not change the code of a function that calls a stand-in.
//!
//! LLVM's `AMDGPUPerfHintAnalysis` counts the memory accesses of a function and of all that it calls. If they are many,
//! it lets the function use more registers and so run fewer waves. A *stand-in*, the empty body that a part has in the
//! place of another part's function, would falsify that count.
//!
//! A part with stand-ins is therefore compiled twice, with the hints of their callers off and on. If the two objects
//! are equal, they are what a whole link gives, whichever way it would set the hints. If they differ, the part must
//! have the real functions.

use super::{super::program::Program, plan::Part};
use crate::format::bitcode::Selection;

/// Returns the part's `selection` with the hints set to `is_memory_bound` in each function that leads to a stand-in.
pub(super) fn forced(
    program: &Program<'_, '_>,
    part: &Part,
    selection: &Selection,
    is_memory_bound: bool,
) -> Selection {
    let callers = program.with_all_callers(part.stand_ins.iter().copied().collect());
    let in_doubt: Vec<usize> = part.functions(program).filter(|id| callers.contains(id)).map(|id| id.index).collect();
    let mut selection = selection.clone();
    for member in selection.members.iter_mut().filter(|member| in_doubt.contains(&member.index) && !member.is_address) {
        member.is_memory_bound = Some(is_memory_bound);
    }
    selection
}
