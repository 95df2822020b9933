//! Lists what keeps an incremental link from optimising any code apart. With such an *obstacle*, one job optimises the
//! whole program, and only code generation is divided.
//!
//! A *whole link* is an ordinary device link, whose code the incremental link must equal. A *live* definition is one
//! that the image needs.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::super::{
    CutSettings, conventions, order,
    program::{Id, Program},
};
use crate::{
    base::{Result, Vendor},
    format::bitcode::{FunctionAttribute, Kind},
};

/// Says why nothing in the program may be optimised apart, if that is the case.
pub(super) fn find(program: &Program<'_, '_>, settings: &CutSettings) -> Result<Option<String>> {
    if let Some(obstacle) = in_settings_or_names(program, settings) {
        return Ok(Some(obstacle));
    }
    if let Some(obstacle) = differing_declarations(program)? {
        return Ok(Some(obstacle));
    }
    callee_of_recursion(program)
}

/// Looks for an obstacle in the link's options and in the program's names.
fn in_settings_or_names(program: &Program<'_, '_>, settings: &CutSettings) -> Option<String> {
    if settings.lto.only_generates_code {
        return Some("clang has done so already".to_owned());
    }
    if settings.lto.level < 2 {
        return Some(format!("LTO at -O{} inlines nothing, and takes little time", settings.lto.level));
    }
    if let Some(option) = &settings.lto.unknown_option {
        return Some(format!("it is not known how {option} changes LTO"));
    }
    if program.vendor != Vendor::Cpu && program.definition_of(conventions::OPENMP_START).is_some() {
        return Some("LLVM fits OpenMP's device runtime to all kernels at once".to_owned());
    }
    // LLVM then inlines no exported function, but it would inline a job's private copy of one.
    if program.has_flag(conventions::SEMANTIC_INTERPOSITION_FLAG) {
        return Some("-fsemantic-interposition lets another image replace its functions".to_owned());
    }
    let is_builtin = |&id: &Id| conventions::may_replace_opencl_builtin(program.global(id));
    if program.vendor == Vendor::Amd
        && let Some(function) = program.live().find(is_builtin)
    {
        return Some(format!(
            "LLVM may call {} in the place of one of OpenCL's built-in functions",
            program.name(function)
        ));
    }
    // An overridden definition is live only through an alias, which stands for the definition in its own file.
    let is_overridden = |id: Id| program.definition(id) != Some(id);
    let overridden = program.live().find(|&id| is_overridden(id))?;
    Some(format!("{} in {} has an alias, and is overridden", program.name(overridden), program.origin(overridden)))
}

/// What a declaration tells LLVM about a global that the program does not define.
#[derive(PartialEq, Eq)]
enum Declaration<'p> {
    Variable {
        alignment: Option<u64>,
        size: Option<u64>,
        is_constant: bool,
    },
    /// The attributes of a function, its result and its parameters.
    Function(BTreeSet<(u64, &'p [u64])>),
}

/// Finds a name that no file defines, and that two files declare differently, as with dynamic shared memory of two
/// alignments. A whole link applies the first declaration to all files, whereas a job would see only its own.
fn differing_declarations(program: &Program<'_, '_>) -> Result<Option<String>> {
    let mut first_declarations: HashMap<&[u8], (Id, Declaration<'_>)> = HashMap::default();
    for id in program.all_ids() {
        let global = program.global(id);
        if program.definition(id).is_some() || global.is_intrinsic() {
            continue;
        }
        let declaration = if global.kind == Kind::Function {
            Declaration::Function(program.units[id.unit].graph.plain_attributes(id.index)?)
        } else {
            let size = program.content(id).size;
            Declaration::Variable { alignment: global.alignment, size, is_constant: global.is_constant }
        };
        match first_declarations.get(global.name) {
            None => _ = first_declarations.insert(global.name, (id, declaration)),
            Some((_, first_declaration)) if *first_declaration == declaration => {}
            Some(&(first, _)) => {
                let first_file = program.origin(first);
                let file = program.origin(id);
                return Ok(Some(format!("{first_file} and {file} declare {} differently", program.name(id))));
            }
        }
    }
    Ok(None)
}

/// Finds a function that a recursive one calls at some depth, and that is not yet marked `norecurse`.
///
/// Whether LLVM can mark such a function depends on every other function in the module (`norecurse-lto-inference`). On
/// an AMD GPU, the mark decides who saves registers.
fn callee_of_recursion(program: &Program<'_, '_>) -> Result<Option<String>> {
    let functions: Vec<Id> = program.live().filter(|&id| program.global(id).kind == Kind::Function).collect();
    let callers = |function: Id| {
        let calls = program.uses(function).iter().filter(|usage| usage.is_call);
        calls.map(|usage| usage.user)
    };
    // The order leaves out each function that is in a cycle of calls, or is called from one at some depth.
    let outside_recursion: HashSet<Id> = order::bottom_up(&functions, callers).into_iter().collect();
    for &function in functions.iter().filter(|function| !outside_recursion.contains(function)) {
        // A function that calls itself never gets the mark, whatever else is in the module.
        let calls_itself = callers(function).any(|caller| caller == function);
        if !calls_itself && !program.has_attribute(function, FunctionAttribute::NoRecurse)? {
            return Ok(Some(format!("a recursive function calls {}", program.name(function))));
        }
    }
    Ok(None)
}
