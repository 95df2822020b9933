//! Decides when the functions in a table of function pointers may be optimised apart from their callers.
//!
//! An incremental link *cuts* a program into jobs that LTO optimises apart, and must get the same code as a *whole
//! link*, which optimises it all at once. [`super::sharing`] asks this file whether it may cut between a table and its
//! functions.
//!
//! LLVM knows nothing about the callers of a function whose address is in a table, and the callers know nothing about
//! the function, unless LLVM finds out which entry some call takes. [`super::review`] checks that it did not. The
//! review needs the optimised bitcode, which exists only if code generation is a job of its own (the *second cut*). A
//! *live* definition is one that the image needs, and a *preserved* one keeps a visible symbol during LTO.

use foldhash::HashMap;

use super::{
    super::program::{Id, Program},
    sharing::{ConnectionReason, Sharing, UnshareableDefinitions},
};
use crate::{
    backend::LtoTraits,
    base::{Result, Vendor},
    format::bitcode::{AddressUse, Kind, Linkage},
};

/// The most bytes of shared memory that one instruction of an AMD GPU reads or writes.
const WIDEST_SHARED_ACCESS: u64 = 16;

/// Whether the program may be cut at its tables. The review of that cut needs the optimised bitcode, which only a link
/// with a second cut has.
pub(super) fn are_allowed(program: &Program<'_, '_>, lto: &LtoTraits) -> bool {
    lto.obstacle_to_second_cut.is_none() && program.calls_indirectly
}

/// Whether nothing refers to the function but the initial values of tables.
pub(super) fn is_table_function(program: &Program<'_, '_>, function: Id) -> bool {
    let uses = program.uses(function);
    let is_table = |id: Id| {
        let global = program.global(id);
        let is_opaque = program.is_preserved(id) && !global.is_constant;
        let is_variable = global.kind == Kind::Variable && global.linkage != Linkage::Appending;
        // LLVM follows the values of a single pointer, and the entries of a vtable, which is a structure.
        is_variable && (is_opaque || program.content(id).is_array)
    };
    // ptxas fits a private function to the launch bounds of the kernels beside it.
    let is_independent = program.vendor != Vendor::Nvidia || program.is_preserved(function);
    let is_stored = program.global(function).linkage != Linkage::AvailableExternally;
    !uses.is_empty()
        && uses.iter().all(|usage| is_table(usage.user))
        && is_independent
        && is_stored
        && !program.is_kernel(function)
        && !program.units[function.unit].graph.has_block_address()
}

/// The variable in shared memory that an AMD GPU's table functions use, if each job can be given its own copy.
///
/// With just one variable there is just one layout. LLVM also learns the same about the variable in every job, provided
/// that the program uses it as a plain array.
pub(super) fn shared_variable(
    program: &Program<'_, '_>,
    sharing: &HashMap<Id, Sharing>,
    unshareable: &UnshareableDefinitions,
) -> Result<Option<Id>> {
    if program.vendor != Vendor::Amd {
        return Ok(None);
    }
    let functions = program.live().filter(|id| sharing[id] == Sharing::TableFunction);
    let variables: Vec<Id> =
        program.reachable_from(functions).into_iter().filter(|&id| program.is_shared_memory(id)).collect();
    let [variable] = variables[..] else { return Ok(None) };
    let has_no_other_connection =
        sharing[&variable] == Sharing::Connects(ConnectionReason::SharedMemory) && !unshareable.contains_key(&variable);
    // LLVM may raise a lesser alignment for one function, and the others would gain from that.
    let is_aligned = program.global(variable).alignment.is_some_and(|alignment| alignment >= WIDEST_SHARED_ACCESS);
    let is_fit = is_aligned && is_alone(program, variable) && has_no_other_connection && !program.is_root(variable);
    Ok((is_fit && is_plain_array(program.address_use(variable)?)).then_some(variable))
}

/// Whether no kernel that needs the variable has other shared memory of a fixed size. A job would put the variable
/// first, where a whole link may choose another order, and with it other padding and other code.
fn is_alone(program: &Program<'_, '_>, variable: Id) -> bool {
    let direct_users = program.live().filter(|&id| id == variable || program.makes_indirect_call(id));
    let users = program.with_all_users(direct_users.collect(), |_| true);
    program.reachable_from(users.into_iter()).into_iter().all(|id| id == variable || !program.is_shared_memory(id))
}

/// Whether a variable with these uses is one that LLVM can neither remove nor split, whose content it cannot foresee,
/// and to which it knows that no pointer leads.
pub(super) fn is_plain_array(used: AddressUse) -> bool {
    used.is_loaded && used.has_indexed_store && !used.escapes
}
