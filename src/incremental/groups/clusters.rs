//! Finds the *clusters* of a program: the smallest sets of definitions that LTO must optimise together. The caller, an
//! incremental link, then batches the clusters into *groups*, each of which is one job.
//!
//! A definition that groups cannot [share](Sharing) puts its users into one cluster. Each [`ModuleWideDecision`] then
//! joins further clusters.
//!
//! A *table* is a variable that holds function pointers. The *tables' variable* is the one variable in shared memory
//! that the functions in tables may use and yet be optimised apart. A *root* is a definition that the image needs
//! whatever refers to it. A *live* definition is one that the image needs, and a *preserved* one keeps a visible symbol
//! during LTO. The *second cut* makes a group's code generation a job of its own.

use std::{collections::BTreeMap, iter};

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        conventions,
        program::{Id, Program},
        sets::Sets,
    },
    sharing::Sharing,
    specialisation,
};
use crate::{
    backend::LtoTraits,
    base::{Result, Vendor},
    format::bitcode::{FunctionAttribute, Kind},
};

/// Something that LLVM decides for a module as a whole, so that all definitions which it concerns share a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ModuleWideDecision {
    Constructors,
    FunctionPointers,
    InliningOrder,
    SharedMemoryLayout,
    Specialisation,
}

impl ModuleWideDecision {
    /// Completes a sentence that starts with a definition's name.
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Constructors => "runs constructors or destructors, whose order is that of the link",
            Self::FunctionPointers => "makes an indirect call, or may be reached by one",
            Self::InliningOrder => "leads to a function that LLVM may inline only for the last caller that it visits",
            Self::SharedMemoryLayout => "may use shared memory outside a kernel, which LLVM lays out for all kernels",
            Self::Specialisation => "competes with other functions for LLVM's copies for constant arguments",
        }
    }
}

pub(super) struct Clusters {
    /// The definitions that each cluster owns, in link order. A definition that jobs only ever copy is in no cluster.
    pub(super) members: Vec<Vec<Id>>,
    /// The decisions that have joined clusters, each with a definition that it is about.
    pub(super) decisions: Vec<(Id, ModuleWideDecision)>,
    /// The AMD functions that may use shared memory other than the tables' one variable.
    pub(super) with_shared_memory: Vec<Id>,
}

struct ClusterBuilder<'b, 'u, 'a> {
    program: &'b Program<'u, 'a>,
    sharing: &'b HashMap<Id, Sharing>,
    /// The definitions that belong to some cluster.
    owned: Vec<Id>,
    sets: Sets,
    decisions: Vec<(Id, ModuleWideDecision)>,
}

impl Clusters {
    pub(super) fn of(program: &Program<'_, '_>, sharing: &HashMap<Id, Sharing>, lto: &LtoTraits) -> Result<Self> {
        let is_owned = |&id: &Id| match sharing[&id] {
            Sharing::PlainConstant | Sharing::TableSharedMemory | Sharing::RegionName | Sharing::Terminator => false,
            Sharing::Helper => program.is_root(id),
            _ => true,
        };
        let owned = program.live().filter(is_owned).collect();
        let mut builder = ClusterBuilder { program, sharing, owned, sets: Sets::default(), decisions: Vec::new() };
        for &user in &builder.owned {
            for (target, _) in
                program.targets(user).filter(|(target, _)| matches!(sharing[target], Sharing::Connects(_)))
            {
                builder.sets.join(user, target);
            }
        }

        builder.join_for_inlining_order()?;
        let with_shared_memory = builder.functions_beside_shared_memory();
        builder.join(ModuleWideDecision::FunctionPointers, builder.pointer_users(lto));
        builder.join(ModuleWideDecision::SharedMemoryLayout, with_shared_memory.clone());
        builder.join(
            ModuleWideDecision::Constructors,
            builder.owned_where(|id| conventions::is_constructor_list(program.global(id))),
        );
        builder.join(ModuleWideDecision::Specialisation, specialisation::competing_functions(program)?);

        let mut members: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
        for &id in &builder.owned {
            members.entry(builder.sets.leader(id)).or_default().push(id);
        }
        Ok(Self { members: members.into_values().collect(), decisions: builder.decisions, with_shared_memory })
    }
}

impl ClusterBuilder<'_, '_, '_> {
    fn owned_where(&self, predicate: impl Fn(Id) -> bool) -> Vec<Id> {
        self.owned.iter().copied().filter(|&id| predicate(id)).collect()
    }

    /// Puts the definitions into one cluster, and records the decision the first time that they were in several.
    fn join(&mut self, decision: ModuleWideDecision, definitions: Vec<Id>) {
        let leaders: HashSet<Id> = definitions.iter().map(|&id| self.sets.leader(id)).collect();
        if leaders.len() > 1 && self.decisions.iter().all(|&(_, earlier)| earlier != decision) {
            self.decisions.push((definitions[0], decision));
        }
        self.sets.join_all(definitions);
    }

    /// The AMD functions that may come to use shared memory, if only because LLVM finds out what an argument points at.
    fn functions_beside_shared_memory(&mut self) -> Vec<Id> {
        let program = self.program;
        if program.vendor != Vendor::Amd {
            return Vec::new();
        }
        let is_laid_out = |(id, _): (Id, bool)| {
            let sharing = program.definition(id).map(|definition| self.sharing[&definition]);
            program.is_shared_memory(id) && sharing != Some(Sharing::TableSharedMemory)
        };
        let users = self.owned_where(|id| program.mentions(id).any(is_laid_out));
        let leaders: HashSet<Id> = users.into_iter().map(|id| self.sets.leader(id)).collect();
        let mut functions = self.owned_where(|id| program.is_device_function(id));
        functions.retain(|&id| leaders.contains(&self.sets.leader(id)));
        functions
    }

    /// The definitions that make an indirect call on a GPU, and the functions that those calls may reach.
    ///
    /// A kernel with an indirect call is given the registers and the shared memory of all that it might reach. Only for
    /// the functions in tables can that be done across jobs.
    fn pointer_users(&self, lto: &LtoTraits) -> Vec<Id> {
        let program = self.program;
        if program.vendor == Vendor::Cpu || !program.calls_indirectly {
            return Vec::new();
        }
        let counts_exported_functions = program.vendor == Vendor::Amd && lto.obstacle_to_second_cut.is_some();
        let is_reached = |id: Id| match self.sharing[&id] {
            Sharing::TableFunction => false,
            _ => program.has_address_taken(id) || (counts_exported_functions && program.is_preserved(id)),
        };
        self.owned_where(|id| program.makes_indirect_call(id) || (program.is_device_function(id) && is_reached(id)))
    }

    /// Joins all that leads to a function whose inlining depends on the order in which LLVM visits its callers.
    ///
    /// LLVM inlines even a large function at its last remaining call. It visits functions in the order of a search that
    /// follows every reference, also those to kernels and through tables. A job has the same order as a whole link only
    /// if it has all that leads to the function.
    fn join_for_inlining_order(&mut self) -> Result<()> {
        let program = self.program;
        let mut entries: HashMap<Id, Vec<Id>> = HashMap::default();
        for entry in self.owned_where(|id| program.global(id).kind == Kind::Function && program.is_entry(id)) {
            entries.entry(self.sets.leader(entry)).or_default().push(entry);
        }
        let mut order_dependent = Vec::new();
        for function in self.owned_where(|id| program.is_device_function(id) && self.sharing[&id] != Sharing::Helper) {
            let has_several_callers = program.uses(function).iter().filter(|usage| usage.is_call).count() > 1;
            if !has_several_callers || program.has_attribute(function, FunctionAttribute::NoInline)? {
                continue;
            }
            let has_fixed_order = match entries.get(&self.sets.leader(function)).map(Vec::as_slice) {
                // The search has only one way into the cluster, and no cycle of references brings it back there.
                Some(&[entry]) => !program.reachable_from(program.targets(entry).map(|(id, _)| id)).contains(&entry),
                _ => false,
            };
            if !has_fixed_order {
                order_dependent.push(function);
            }
        }

        let mut leading_there = Vec::from_iter(program.with_all_users(order_dependent, |_| true));
        leading_there.sort_unstable();
        for target in leading_there {
            let users = program.uses(target).iter().map(|usage| usage.user);
            self.join(ModuleWideDecision::InliningOrder, iter::once(target).chain(users).collect());
        }
        Ok(())
    }
}
