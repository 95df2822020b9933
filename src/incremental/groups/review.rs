//! Checks on the optimised code of an incremental link that an ordinary (*whole*) link would have come to the same
//! code.
//!
//! An incremental link divides the program into *groups* of definitions, each of which one job optimises with LTO. That
//! division takes three things for granted. Each *helper*, a small function that the jobs copy, is inlined. LLVM does
//! not find out which entry of a *table* of function pointers is called. The one variable in shared memory that the
//! tables' functions use stays a *plain array*, which is loaded, stored and indexed, and whose address does not escape.
//!
//! Where one of these is wrong, [`Groups::review`] returns the definition as unshareable, and the caller divides the
//! program again with all its users in one group.

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        conventions,
        names::Names,
        program::{Id, Program},
    },
    Group, Groups,
    sharing::{ConnectionReason, Sharing, UnshareableDefinitions},
    tables,
};
use crate::{
    base::Result,
    format::{
        bitcode::{AddressUse, Kind},
        part_object,
    },
};

/// What a group's job has made.
pub(in super::super) enum GroupResult<'r, 'u, 'a> {
    Objects(&'r [&'a [u8]]),
    Optimised(&'r Program<'u, 'a>),
}

impl GroupResult<'_, '_, '_> {
    /// The symbols of the functions that are left after optimisation.
    fn defined_functions(&self) -> Result<Vec<&[u8]>> {
        let mut functions: Vec<&[u8]> = Vec::new();
        match self {
            Self::Optimised(module) => {
                let defined = module.live().map(|id| module.global(id));
                functions.extend(defined.filter(|global| global.kind == Kind::Function).map(|global| global.name));
            }
            Self::Objects(objects) => {
                for object in objects.iter().filter(|object| !object.is_empty()) {
                    let symbols = part_object::defined_symbols(object)?.into_iter();
                    functions.extend(symbols.filter(|symbol| symbol.is_function).map(|symbol| symbol.name));
                }
            }
        }
        Ok(functions)
    }
}

impl Groups {
    /// Gives the definitions that must connect their users after all. `results` has one entry for each group.
    pub(in super::super) fn review(
        &self,
        program: &Program<'_, '_>,
        names: &Names,
        results: &[GroupResult<'_, '_, '_>],
    ) -> Result<UnshareableDefinitions> {
        let mut unshareable = UnshareableDefinitions::default();
        if self.unsliced.is_some() {
            return Ok(unshareable);
        }
        for (group, result) in self.list.iter().zip(results) {
            let helpers = self.surviving_helpers(program, group, result)?;
            unshareable.extend(helpers.into_iter().map(|helper| (helper, ConnectionReason::NotInlined)));
        }
        let optimised: Vec<&Program<'_, '_>> = results
            .iter()
            .filter_map(|result| if let GroupResult::Optimised(module) = result { Some(*module) } else { None })
            .collect();
        unshareable.extend(
            self.resolved_table_functions(program, names, &optimised).map(|id| (id, ConnectionReason::Address)),
        );
        if let Some(variable) = self.table_variable
            && !is_still_a_plain_array(&optimised)?
        {
            unshareable.insert(variable, ConnectionReason::SharedMemory);
        }
        Ok(unshareable)
    }

    /// The helpers of which some call was not inlined. A whole link might have inlined it, as the last one, and would
    /// have optimised the helper for all its callers.
    fn surviving_helpers(
        &self,
        program: &Program<'_, '_>,
        group: &Group,
        result: &GroupResult<'_, '_, '_>,
    ) -> Result<Vec<Id>> {
        let helpers: Vec<Id> = group.definitions().filter(|id| self.sharing[id] == Sharing::Helper).collect();
        if helpers.is_empty() {
            return Ok(helpers);
        }
        let functions = result.defined_functions()?;
        // An exported helper is there in its own group, whether or not something still calls it.
        let is_exported =
            |name: &[u8]| program.definition_of(name).is_some_and(|id| program.is_preserved(id) && group.owns(id));
        let survivors: HashSet<&[u8]> =
            functions.into_iter().filter(|name| !is_exported(name)).map(conventions::source_name).collect();
        let has_survived = |&helper: &Id| {
            survivors.contains(conventions::source_name(&program.build_ids.stable(program.global(helper).name)))
        };
        Ok(helpers.into_iter().filter(has_survived).collect())
    }

    /// The table functions that some code now names, or that no table holds any more.
    fn resolved_table_functions(
        &self,
        program: &Program<'_, '_>,
        names: &Names,
        optimised: &[&Program<'_, '_>],
    ) -> impl Iterator<Item = Id> {
        let imports = self.list.iter().flat_map(|group| &group.imports);
        let functions = imports.filter(|id| self.sharing[id] == Sharing::TableFunction);
        let functions: HashMap<Vec<u8>, Id> = functions.map(|&id| (names.symbol(program, id), id)).collect();
        let mut in_table = HashSet::default();
        let mut in_code = HashSet::default();
        let modules_to_search = if functions.is_empty() { &[] } else { optimised };
        for module in modules_to_search {
            for user in module.live() {
                let mentioned = if module.global(user).kind == Kind::Function { &mut in_code } else { &mut in_table };
                let undefined = module.mentions(user).filter(|&(id, _)| module.global(id).is_declaration);
                mentioned.extend(undefined.filter_map(|(id, _)| functions.get(module.global(id).name).copied()));
            }
        }
        functions.into_values().filter(move |id| in_code.contains(id) || !in_table.contains(id))
    }
}

/// Whether the optimised code of all groups together uses the tables' shared memory as a plain array. Each job was told
/// that it does, by made-up users of the variable.
fn is_still_a_plain_array(optimised: &[&Program<'_, '_>]) -> Result<bool> {
    let mut all = AddressUse::default();
    let mut is_used_by_function = false;
    for module in optimised {
        for variable in module.live().filter(|&id| module.global(id).name == conventions::MODULE_SHARED_MEMORY) {
            all = all.and(module.address_use(variable)?);
            is_used_by_function |= module.uses(variable).iter().any(|usage| module.is_device_function(usage.user));
        }
    }
    Ok(is_used_by_function && tables::is_plain_array(all))
}
