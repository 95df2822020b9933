//! Finds the functions whose optimisation depends on LLVM's one budget for specialising a module's functions.
//!
//! LLVM *specialises* a function by making a copy of it for certain constant arguments. Each function that is worth
//! specialising adds three copies to the module's budget, which LLVM spends on the most profitable copies of all. So a
//! function can get more than three only at the expense of others, and those must then be optimised in the same job.

use std::collections::{BTreeMap, BTreeSet};

use super::super::program::{Id, Program};
use crate::{base::Result, format::bitcode::FunctionAttribute};

/// The share of the budget that each function brings (`-funcspec-max-clones`).
const COPIES_FOR_EACH_FUNCTION: usize = 3;
/// LLVM specialises no function that costs less than this (`-funcspec-min-function-size`), unless it is `noinline`.
const SMALLEST_SPECIALISED_COST: u64 = 500;
/// A function with more instructions than this is taken to reach that cost, which saves reading its body again.
const MOST_COUNTED_INSTRUCTIONS: usize = 250;

/// Whether LLVM might specialise the function, if its calls have constant arguments.
pub(super) fn is_possible(program: &Program<'_, '_>, function: Id) -> Result<bool> {
    if program.has_attribute(function, FunctionAttribute::AlwaysInline)? {
        return Ok(false);
    }
    Ok(program.node(function).instructions > MOST_COUNTED_INSTRUCTIONS
        || program.has_attribute(function, FunctionAttribute::NoInline)?
        || program.flow(function)?.highest_cost >= SMALLEST_SPECIALISED_COST)
}

/// The functions that compete for the budget. The list is empty if no function could use more than its own share.
///
/// Every call with an argument counts, because only LLVM knows which arguments turn out to be constant.
pub(super) fn competing_functions(program: &Program<'_, '_>) -> Result<Vec<Id>> {
    // For each function, the caller of each of its calls.
    let mut calls: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
    for caller in program.live() {
        for call in program.node(caller).calls.iter().filter(|call| call.has_arguments) {
            let callee = program.definition(Id { index: call.callee, ..caller });
            if let Some(callee) = callee.filter(|&callee| program.is_device_function(callee)) {
                calls.entry(callee).or_default().push(caller);
            }
        }
    }
    let mut candidates = BTreeSet::new();
    for &callee in calls.keys() {
        if is_possible(program, callee)? {
            candidates.insert(callee);
        }
    }
    let may_exceed_share = |candidate: &Id| {
        let callers = &calls[candidate];
        // Each copy of a specialised caller has calls of its own.
        callers.len() > COPIES_FOR_EACH_FUNCTION || callers.iter().any(|caller| candidates.contains(caller))
    };
    Ok(if candidates.iter().any(may_exceed_share) { Vec::from_iter(candidates.iter().copied()) } else { Vec::new() })
}
