//! Decides how a part calls each function, so that caller and callee get the machine code that a whole link gives them.
//!
//! An incremental link divides an optimised module into *parts*, each of which one job compiles to an object. A *whole
//! link* is the ordinary device link, which does LTO on the whole program at once. The code that chooses the parts
//! calls [`CallRules::of`] once for a module, and then asks for each callee's [`CallRoute`]. A *preserved* function
//! keeps a visible symbol during LTO, and an *entry* is one that the image needs by itself or that has its address
//! taken.

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        CutSettings, order,
        program::{Id, Program},
    },
    OptimisedModule,
    saving::RegisterSaving,
};
use crate::{
    base::{Result, Vendor},
    format::bitcode::{FunctionAttribute, Kind},
};

/// How a part calls a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallRoute {
    /// The part compiles a copy of the function, which no other part uses.
    Copy,
    /// The part calls the function's symbol. Neither the caller's code nor the callee's depends on the other's.
    Symbol,
    /// The part calls the symbol of an AMD function that was compiled in an earlier round. LLVM is shown a stand-in: a
    /// body that uses the same registers and stack.
    StandIn,
    /// The function must be in the same part.
    Tie,
}

/// A function gets a stand-in if it has at least this fraction of the instructions that are worth a job. A smaller one
/// is compiled again as fast as its stand-in is.
const STAND_IN_DIVISOR: usize = 4;

/// The callers of a stand-in are [compiled twice](super::hints). So a function is copied instead if all that
/// calls it, at any depth, is over this many times its size.
const LARGEST_CALLERS_FACTOR: usize = 4;

/// How the parts of one module call each of its functions.
pub(super) struct CallRules {
    routes: HashMap<Id, CallRoute>,
    /// Which private AMD functions save the registers that they overwrite.
    pub(super) saving: RegisterSaving,
    /// The AMD functions that use shared memory which has no address yet, directly or through their calls.
    pub(super) with_unplaced_shared_memory: HashSet<Id>,
}

impl CallRules {
    /// Finds the routes. `without_stand_in` are the functions for which a stand-in has turned out to be impossible.
    pub(super) fn of(
        module: &OptimisedModule<'_, '_>,
        settings: &CutSettings,
        without_stand_in: &HashSet<Id>,
    ) -> Result<Self> {
        let program = &module.program;
        let functions: Vec<Id> = program.live().filter(|&id| program.global(id).kind == Kind::Function).collect();
        let mut rules = Self {
            routes: HashMap::default(),
            saving: RegisterSaving::default(),
            with_unplaced_shared_memory: HashSet::default(),
        };
        match program.vendor {
            Vendor::Amd => {
                rules.saving = RegisterSaving::of(program, module.partitions);
                rules.route_for_amd(program, settings, &functions, without_stand_in)?;
            }
            Vendor::Nvidia => rules.route_for_nvidia(program, &functions),
            _ => rules.route_for_cpu(program, settings, &functions),
        }
        Ok(rules)
    }

    /// How a part calls `callee`. An alias, or a function for which no other route was found, stays with its users.
    pub(super) fn route(&self, callee: Id) -> CallRoute {
        self.routes.get(&callee).copied().unwrap_or(CallRoute::Tie)
    }

    /// Copies the small private functions, and calls all others by their symbols.
    fn route_for_cpu(&mut self, program: &Program<'_, '_>, settings: &CutSettings, functions: &[Id]) {
        for &function in functions {
            let is_large = program.node(function).instructions >= settings.part_size;
            let exists_once = is_large || program.is_entry(function);
            self.routes.insert(function, if exists_once { CallRoute::Symbol } else { CallRoute::Copy });
        }
    }

    /// Copies each exported function that calls only exported functions, and leaves all others tied to their callers.
    ///
    /// ptxas compiles an exported function for any caller, but a caller for the callees that it sees. It fits a private
    /// function to the launch bounds of the kernels that lead to it.
    fn route_for_nvidia(&mut self, program: &Program<'_, '_>, functions: &[Id]) {
        let exported: Vec<Id> = functions.iter().copied().filter(|&id| program.is_preserved(id)).collect();
        let independent = order::bottom_up(&exported, |function| other_callees(program, function));
        self.routes.extend(independent.into_iter().map(|function| (function, CallRoute::Copy)));
    }

    /// Copies AMD functions, or gives them stand-ins. A plain call by symbol will not do: LLVM compiles a function
    /// after its callees, and lets it keep values in the registers that they leave alone.
    fn route_for_amd(
        &mut self,
        program: &Program<'_, '_>,
        settings: &CutSettings,
        functions: &[Id],
        without_stand_in: &HashSet<Id>,
    ) -> Result<()> {
        self.find_unplaced_shared_memory(program, functions)?;

        // In a cycle of calls, the order of compilation depends on the caller that LLVM meets first, so a cycle stays
        // with its callers. With `--lto-partitions`, a whole link copies cycles too.
        if settings.lto.has_partitions {
            self.routes.extend(functions.iter().map(|&function| (function, CallRoute::Copy)));
        } else {
            let acyclic = order::bottom_up(functions, |function| other_callees(program, function));
            self.routes.extend(acyclic.into_iter().map(|function| (function, CallRoute::Copy)));
        }
        if settings.lto.level == 0 || settings.lto.unknown_option.is_some() {
            return Ok(());
        }

        self.choose_stand_ins(program, settings, functions, without_stand_in)
    }

    /// Gives a stand-in to each function that can have one, and is too large to be compiled again for each caller.
    fn choose_stand_ins(
        &mut self,
        program: &Program<'_, '_>,
        settings: &CutSettings,
        functions: &[Id],
        without_stand_in: &HashSet<Id>,
    ) -> Result<()> {
        let mut separable = Vec::new();
        for &function in functions {
            if self.can_be_compiled_apart(program, function)? {
                separable.push(function);
            }
        }
        let differing = program.with_all_callers(self.saving.differing_functions().collect());
        // The size of each function together with the copies that it needs.
        let mut sizes: HashMap<Id, usize> = HashMap::default();
        for function in order::bottom_up(&separable, |function| program.callees(function)) {
            let copied = program.callees(function).filter(|&callee| self.route(callee) == CallRoute::Copy);
            let size =
                copied.fold(program.node(function).instructions, |size, callee| size.saturating_add(sizes[&callee]));
            sizes.insert(function, size);
            let is_eligible = !differing.contains(&function)
                && !without_stand_in.contains(&function)
                && can_have_stand_in(program, function)?;
            if is_eligible && stand_in_saves_work(program, settings, function, size) {
                self.routes.insert(function, CallRoute::StandIn);
            }
        }
        Ok(())
    }

    /// Finds the functions that use shared memory without an address, and their callers. Before LTO, no shared memory
    /// has an address. After LTO, only that of a function which no kernel reaches lacks one.
    fn find_unplaced_shared_memory(&mut self, program: &Program<'_, '_>, functions: &[Id]) -> Result<()> {
        let mut direct_users = Vec::new();
        for &function in functions.iter().filter(|&&id| program.is_device_function(id)) {
            for (variable, _) in program.mentions(function).filter(|&(id, _)| program.is_shared_memory(id)) {
                if !program.units[variable.unit].graph.has_absolute_address(variable.index)? {
                    direct_users.push(function);
                }
            }
        }
        self.with_unplaced_shared_memory = program.with_all_callers(direct_users);
        Ok(())
    }

    /// Whether the function's own code leaves its stack a fixed size, and ties it to nothing else.
    fn can_be_compiled_apart(&self, program: &Program<'_, '_>, function: Id) -> Result<bool> {
        for call in &program.node(function).calls {
            let callee = Id { index: call.callee, ..function };
            if program.global(callee).is_declaration || !program.has_attribute(callee, FunctionAttribute::NoRecurse)? {
                return Ok(false);
            }
        }
        let uses_alias = program.targets(function).any(|(target, _)| program.global(target).kind == Kind::Alias);
        let needs_original = program.callees(function).any(|callee| calls_and_takes_address(program, function, callee));
        let is_tied = uses_alias || needs_original || self.with_unplaced_shared_memory.contains(&function);
        Ok(!is_tied && !program.node(function).calls_indirectly && program.is_device_function(function))
    }
}

/// Whether `user` both calls the function and takes its address. The user then works the address out once, and would
/// have to do so twice if it called a copy.
pub(super) fn calls_and_takes_address(program: &Program<'_, '_>, user: Id, function: Id) -> bool {
    [true, false].into_iter().all(|is_call| program.has_use(function, user, is_call))
}

/// The function's callees, without the function itself.
fn other_callees<'p>(program: &'p Program<'_, '_>, function: Id) -> impl Iterator<Item = Id> + 'p {
    program.callees(function).filter(move |&callee| callee != function)
}

/// Whether a stand-in costs less than copies of the function, which has `size` instructions with the copies that it
/// needs.
fn stand_in_saves_work(program: &Program<'_, '_>, settings: &CutSettings, function: Id, size: usize) -> bool {
    if settings.part_size == 0 {
        return true;
    }
    let callers_size = || -> usize {
        let callers = program.with_all_callers(vec![function]).into_iter().filter(|&caller| caller != function);
        callers.map(|caller| program.node(caller).instructions).sum()
    };
    size >= settings.part_size / STAND_IN_DIVISOR && callers_size() / LARGEST_CALLERS_FACTOR <= size
}

/// Whether the function's attributes and its users allow a stand-in to take its place.
fn can_have_stand_in(program: &Program<'_, '_>, function: Id) -> Result<bool> {
    for attribute in [FunctionAttribute::AlwaysInline, FunctionAttribute::OptimizeNone, FunctionAttribute::Naked] {
        if program.has_attribute(function, attribute)? {
            return Ok(false);
        }
    }
    Ok(!program.uses(function).iter().any(|usage| super::plan::stays_with_its_targets(program, usage.user)))
}
