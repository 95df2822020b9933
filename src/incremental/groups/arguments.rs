//! Finds out whether a whole link learns nothing from the callers of a helper: a small function that jobs copy.
//!
//! Before it inlines a function, LLVM optimises it for what all its calls have in common. A job has only some of the
//! calls, and is told that the others may pass anything. The rules here list the cases in which that makes no
//! difference. `docs/contributing/incremental-design.md` gives the argument for each of LLVM's passes.

use super::super::program::{Id, Program};
use crate::{
    base::Result,
    format::bitcode::{Kind, Linkage, Provenance},
};

/// Whether each job that copies the helper would optimise it, and its callers, as a whole link does.
pub(super) fn are_the_same_in_every_job(program: &Program<'_, '_>, helper: Id) -> Result<bool> {
    let mut users: Vec<Id> = program.uses(helper).iter().map(|usage| usage.user).collect();
    users.dedup();
    // If the helper has only one caller, every job that has the helper has that caller too.
    if users.len() == 1 && !program.is_root(helper) {
        return Ok(true);
    }
    let flow = &program.flow(helper)?.arguments;
    if !flow.has_scalar_signature || flow.unused_result_matters {
        return Ok(false);
    }
    if has_unseen_callers(program, helper) {
        // A job's copy is private. LLVM could drop its unused parameters, and trust its body whatever the linkage.
        let uses_all_parameters = !flow.uses_parameter.contains(&false);
        let keeps_parameters =
            flow.uses_parameter.is_empty() || (uses_all_parameters && has_nothing_to_learn(program, helper)?);
        return Ok(keeps_parameters && program.global(helper).linkage == Linkage::External);
    }
    // These are the used parameters for which no call has yet been found that passes an unknown value.
    let mut in_doubt: Vec<usize> = (0..flow.uses_parameter.len()).filter(|&index| flow.uses_parameter[index]).collect();
    users.retain(|&user| program.global(user).kind == Kind::Function && has_unseen_callers(program, user));
    for caller in users {
        if in_doubt.is_empty() {
            break;
        }
        let flow = &program.flow(caller)?.arguments;
        for call in &flow.calls {
            let calls_helper = program.definition(Id { index: call.callee, ..caller }) == Some(helper);
            if calls_helper && flow.branches.surely_reach(call.block) {
                in_doubt.retain(|&index| !is_unknown(program, caller, call.arguments.get(index)));
            }
        }
    }
    Ok(in_doubt.is_empty())
}

/// Whether LTO can learn nothing about the function's body that the compiler did not know, so that no use of a
/// parameter can vanish. The function calls only intrinsics, and its only variables are ones that the host can read and
/// write.
fn has_nothing_to_learn(program: &Program<'_, '_>, function: Id) -> Result<bool> {
    let flow = program.flow(function)?;
    let is_intrinsic = |index: usize| program.global(Id { index, ..function }).name.starts_with(b"llvm.");
    let is_shared_with_host = |index: usize| {
        program.definition(Id { index, ..function }).is_some_and(|definition| is_writable_by_host(program, definition))
    };
    let calls_only_intrinsics = flow.arguments.calls.iter().all(|call| is_intrinsic(call.callee));
    Ok(calls_only_intrinsics && flow.addresses.keys().all(|&index| is_shared_with_host(index)))
}

/// Whether LLVM must reckon with calls that it cannot see, at the point where it looks at arguments.
fn has_unseen_callers(program: &Program<'_, '_>, function: Id) -> bool {
    // OpenMP's optimiser sends the direct calls of any function but a kernel to a private copy.
    let keeps_its_callers = program.is_kernel(function) || !program.is_openmp;
    let is_in_table = program.uses(function).iter().any(|usage| program.global(usage.user).kind == Kind::Variable);
    (program.is_preserved(function) || is_in_table) && keeps_its_callers
}

/// Whether LLVM can know nothing about an argument that `caller` passes. The caller must have unseen callers itself.
fn is_unknown(program: &Program<'_, '_>, caller: Id, argument: Option<&Provenance>) -> bool {
    match argument {
        Some(Provenance::Outside) => true,
        Some(&Provenance::ContentOf(index)) => has_unknown_content(program, Id { index, ..caller }),
        Some(Provenance::Other) | None => false,
    }
}

/// Whether LLVM can know nothing about what a load from the variable gives.
fn has_unknown_content(program: &Program<'_, '_>, variable: Id) -> bool {
    program.definition(variable).is_none_or(|definition| {
        let is_shared_array = program.is_shared_memory(definition) && program.content(definition).is_array;
        is_shared_array || is_writable_by_host(program, definition)
    })
}

/// Whether the host can write the variable with this definition, so that LLVM cannot tell what it holds.
fn is_writable_by_host(program: &Program<'_, '_>, definition: Id) -> bool {
    let global = program.global(definition);
    global.kind == Kind::Variable && !global.is_constant && program.is_preserved(definition)
}
