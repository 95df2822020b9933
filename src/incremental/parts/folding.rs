//! Finds the constants that code generation may *fold*, that is, whose values it may put into instructions.
//!
//! LLVM can do that only if the value is in the same module. An incremental link divides a module into *parts*, each of
//! which one job compiles, so a part must have each value that an ordinary link would fold into its code.

use super::super::{
    Refusal,
    program::{Id, Program},
};
use crate::{
    backend::LtoTraits,
    base::Result,
    format::bitcode::{FunctionAttribute, Kind},
};

/// Whether code generation may turn the value of a constant without addresses into operands of `user`. It does so for a
/// short copy, as with `memcpy`, and for a load whose index it finds out.
pub(super) fn may_fold_constant(program: &Program<'_, '_>, lto: &LtoTraits, user: Id, constant: Id) -> Result<bool> {
    let global = program.global(constant);
    let has_known_value = global.is_constant && !global.is_declaration && !global.linkage.is_interposable();
    let is_plain = has_known_value && program.node(constant).references.is_empty();
    if !is_plain || program.global(user).kind != Kind::Function || !program.has_use(constant, user, false) {
        return Ok(false);
    }
    let used = program.flow(user)?.addresses.get(&constant.index).copied().unwrap_or_default();
    Ok(used.is_copied || (used.is_loaded && lto.folds_loads_late(program.vendor)))
}

/// Refuses a module in which a load from a constant is left for code generation to fold, as happens below -O2. The load
/// is folded only if the value is in the same module, so the code would depend on which part has the constant.
pub(super) fn check_that_no_load_is_folded(program: &Program<'_, '_>) -> Result<(), Refusal> {
    let is_constant = |id: Id| program.is_live(id) && program.global(id).is_constant;
    for function in program.live().filter(|&id| program.global(id).kind == Kind::Function) {
        let mentions_constant = program.mentions(function).any(|(id, _)| is_constant(id));
        if !mentions_constant || program.has_attribute(function, FunctionAttribute::OptimizeNone)? {
            continue;
        }
        let mut loaded = program.flow(function)?.fixed_loads.iter().map(|&index| Id { index, ..function });
        if let Some(constant) = loaded.find(|&id| is_constant(id)) {
            let function = program.name(function);
            let constant = program.name(constant);
            return Err(Refusal::Expected(format!(
                "LTO below -O2 has not folded the constant {constant} into {function}"
            )));
        }
    }
    Ok(())
}
