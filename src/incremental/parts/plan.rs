//! Cuts one optimised module into parts.
//!
//! A definition either exists once, and is then a *root* of one part, or is copied into each part that needs it.
//! Planning has three steps. Each root and its copies make a *piece*. Pieces that must be compiled together are joined
//! into *clusters*. Clusters are batched into the parts that become jobs. A [`Part`] holds any of the three.
//!
//! A *stand-in* is a body that uses the same registers and stack as an AMD function in another part.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::{
    super::{
        CutSettings, Refusal,
        batch::{self, BatchItem, Batcher},
        conventions, order,
        program::{Id, Program},
        sets::Sets,
    },
    OptimisedModule,
    calls::{self, CallRoute, CallRules},
    folding,
};
use crate::{
    base::{Result, Vendor},
    format::bitcode::Kind,
};

/// The functions that some indirect calls may reach.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    /// LLVM has listed the possible callees of every call. If there is no call, the list is empty.
    Listed(BTreeSet<Id>),
    /// The calls may reach every function of the image that is exported or has its address taken.
    Any,
}

impl Default for Reach {
    fn default() -> Self {
        Self::Listed(BTreeSet::new())
    }
}

impl Reach {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn add(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Listed(callees), Self::Listed(further)) => callees.extend(further),
            _ => *self = Self::Any,
        }
    }
}

/// Some roots, with all that a job for them needs.
#[derive(Clone, Default)]
pub(super) struct Part {
    pub(super) roots: BTreeSet<Id>,
    /// The roots, and what is copied for them.
    pub(super) definitions: BTreeSet<Id>,
    /// The roots to which the part refers by their symbols, some of which may be its own.
    pub(super) imports: BTreeSet<Id>,
    /// The functions for which the part has stand-ins.
    pub(super) stand_ins: BTreeSet<Id>,
    /// What the part's AMD code may call through pointers.
    pub(super) reach: Reach,
    /// The copied functions that save no registers in this part, although their copies in other parts do.
    pub(super) unsaved: BTreeSet<Id>,
    /// The roots that must be in the same part as this piece. Only pieces have ties.
    ties: Vec<Id>,
}

impl Part {
    fn add(&mut self, other: &Self) {
        self.roots.extend(&other.roots);
        self.definitions.extend(&other.definitions);
        self.imports.extend(&other.imports);
        self.stand_ins.extend(&other.stand_ins);
        self.unsaved.extend(&other.unsaved);
        self.reach.add(&other.reach);
    }

    pub(super) fn functions<'p>(&'p self, program: &'p Program<'_, '_>) -> impl Iterator<Item = Id> + 'p {
        self.definitions.iter().copied().filter(|&id| program.global(id).kind == Kind::Function)
    }

    /// Whether the part has a kernel that must declare the registers of what it may call through pointers.
    pub(super) fn declares_reach(&self, program: &Program<'_, '_>) -> bool {
        let is_entry = |&id: &Id| program.is_kernel(id) || conventions::is_constructor_list(program.global(id));
        !self.reach.is_empty() && self.roots.iter().any(is_entry)
    }
}

/// What AMD clusters must have in common to share a part.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct ClusterClass {
    /// The length of the longest chain of stand-ins below the cluster. Each step takes one more round of jobs.
    depth: usize,
    has_device_function: bool,
    /// What the cluster may call through pointers.
    reach: Reach,
    /// The functions whose registers the cluster's indirect calls count. LLVM counts every function in the module, so a
    /// cluster with other functions would change the count.
    counted_functions: BTreeSet<Id>,
    unsaved: BTreeSet<Id>,
}

/// The parts of one module.
pub(super) struct ModulePlan {
    pub(super) parts: Vec<Part>,
    pub(super) rules: CallRules,
    /// The roots to which a part other than their own refers.
    pub(super) wanted_elsewhere: HashSet<Id>,
    /// The functions that have a stand-in in some part.
    pub(super) with_stand_in: HashSet<Id>,
}

struct Planner<'p, 'u, 'a> {
    module: &'p OptimisedModule<'u, 'a>,
    program: &'p Program<'u, 'a>,
    settings: &'p CutSettings,
    rules: &'p CallRules,
}

impl ModulePlan {
    /// Plans a module's parts. `without_stand_in` are the functions for which a stand-in has turned out to be
    /// impossible.
    pub(super) fn of(
        module: &OptimisedModule<'_, '_>,
        settings: &CutSettings,
        without_stand_in: &HashSet<Id>,
    ) -> Result<Self, Refusal> {
        let program = &module.program;
        if settings.lto.level < 2 {
            folding::check_that_no_load_is_folded(program)?;
        }
        let rules = CallRules::of(module, settings, without_stand_in)?;
        let planner = Planner { module, program, settings, rules: &rules };
        let roots: Vec<Id> = program.live().filter(|&id| planner.exists_once(id)).collect();
        let pieces: Vec<Part> = roots.par_iter().map(|&root| planner.piece(root)).collect::<Result<_>>()?;
        let mut clusters = planner.clusters(&roots, &pieces);
        for cluster in &mut clusters {
            if settings.has_amd_partitions() {
                check_that_kernels_count_only_their_own(program, cluster)?;
            }
            cluster.unsaved = rules.saving.unsaved_for(program, &cluster.roots, &cluster.definitions)?;
        }
        let (code, data): (Vec<Part>, _) =
            clusters.into_iter().partition(|cluster| cluster.functions(program).next().is_some());
        let mut parts = planner.batch(code);
        planner.place_data(&mut parts, data)?;
        for part in parts.iter_mut().filter(|part| part.declares_reach(program)) {
            part.reach = complete_reach(&part.reach, &roots, &pieces);
        }

        let foreign = |part: &Part| Vec::from_iter(part.imports.difference(&part.roots).copied());
        let wanted_elsewhere = parts.iter().flat_map(foreign).collect();
        let with_stand_in = parts.iter().flat_map(|part| part.stand_ins.iter().copied()).collect();
        Ok(Self { parts, rules, wanted_elsewhere, with_stand_in })
    }
}

impl Planner<'_, '_, '_> {
    /// Whether the definition is a root of some part, rather than only copied.
    fn exists_once(&self, id: Id) -> bool {
        let program = self.program;
        match program.global(id).kind {
            Kind::Function => program.is_entry(id) || self.rules.route(id) != CallRoute::Copy,
            // On AMD GPUs, shared memory is only an address in each kernel.
            _ => !(program.vendor == Vendor::Amd && program.is_shared_memory(id)),
        }
    }

    /// The smallest part that has this root.
    fn piece(&self, root: Id) -> Result<Part> {
        let program = self.program;
        let mut piece = Part { roots: [root].into(), definitions: [root].into(), ..Part::default() };
        let mut pending = vec![root];
        while let Some(user) = pending.pop() {
            if program.vendor == Vendor::Amd && program.makes_indirect_call(user) {
                piece.reach.add(&self.reach_of(user)?);
            }
            for (target, is_call) in program.targets(user) {
                match self.route(user, target, is_call)? {
                    CallRoute::Copy if piece.definitions.insert(target) => pending.push(target),
                    CallRoute::Copy => {}
                    CallRoute::Symbol => _ = piece.imports.insert(target),
                    CallRoute::StandIn => _ = piece.stand_ins.insert(target),
                    CallRoute::Tie => piece.ties.push(target),
                }
            }
        }
        Ok(piece)
    }

    /// How the part that has `user` gets at `target`, whether by a call or by any other reference.
    fn route(&self, user: Id, target: Id, is_call: bool) -> Result<CallRoute> {
        let program = self.program;
        let has_labels = program.units[target.unit].graph.has_block_address();
        Ok(match program.global(target).kind {
            _ if !self.exists_once(target) => CallRoute::Copy,
            // An alias or a list of constructors needs its targets in its own module.
            _ if stays_with_its_targets(program, user) => CallRoute::Tie,
            Kind::Alias | Kind::IFunc => CallRoute::Tie,
            Kind::Variable if self.must_be_beside_constant(user, target)? => CallRoute::Tie,
            Kind::Variable => CallRoute::Symbol,
            Kind::Function if is_call => match self.rules.route(target) {
                // With a copy, the caller would work out two addresses where a whole link works out one.
                CallRoute::Copy if calls::calls_and_takes_address(program, user, target) => CallRoute::Tie,
                route => route,
            },
            // LLVM places a function's shared memory only if it sees the function beside its users.
            Kind::Function if self.rules.with_unplaced_shared_memory.contains(&target) => CallRoute::Tie,
            // What looks like the address of a function may be that of a label in it.
            Kind::Function if has_labels && program.is_device_function(target) => CallRoute::Tie,
            // ptxas fits a private function to the launch bounds of the kernels beside it.
            Kind::Function if program.vendor == Vendor::Nvidia && !program.is_preserved(target) => CallRoute::Tie,
            Kind::Function => CallRoute::Symbol,
        })
    }

    /// Whether `user` needs the value of a constant, and cannot just be shown it. PTX has no value without storage, so
    /// each part would take further room in the small bank of constants.
    fn must_be_beside_constant(&self, user: Id, constant: Id) -> Result<bool> {
        let program = self.program;
        Ok(program.vendor == Vendor::Nvidia
            && folding::may_fold_constant(program, &self.settings.lto, user, constant)?
            && !program.is_copyable_constant(constant)?)
    }

    /// What the indirect calls of one definition may reach.
    fn reach_of(&self, user: Id) -> Result<Reach> {
        let program = self.program;
        if program.global(user).kind != Kind::Function {
            return Ok(Reach::Any);
        }
        let Some(listed) = &program.flow(user)?.indirect_callees else { return Ok(Reach::Any) };
        let listed = listed.iter().map(|&index| Id { index, ..user });
        let is_counted = |id: Id| program.is_live(id) && is_callable(program, id);
        Ok(if listed.clone().all(is_counted) && listed.len() > 0 {
            Reach::Listed(listed.collect())
        } else {
            Reach::Any
        })
    }

    /// Joins the pieces that must share a part. There is one piece for each root.
    fn clusters(&self, roots: &[Id], pieces: &[Part]) -> Vec<Part> {
        let mut sets = Sets::default();
        for (&root, piece) in roots.iter().zip(pieces) {
            piece.ties.iter().for_each(|&tied| sets.join(root, tied));
        }
        self.join_indirect_callers_with_callees(&mut sets, roots, pieces);
        sets.join_all(roots.iter().copied().filter(|root| self.rules.with_unplaced_shared_memory.contains(root)));

        let clusters = merge(&mut sets, roots, pieces);
        let waiting = clusters.iter().filter(|cluster| self.waits_and_is_awaited(cluster));
        sets.join_all(waiting.filter_map(|cluster| cluster.roots.first().copied()));
        merge(&mut sets, roots, pieces)
    }

    /// Joins all indirect callers with the functions that the compiler must see beside whatever may call them.
    fn join_indirect_callers_with_callees(&self, sets: &mut Sets, roots: &[Id], pieces: &[Part]) {
        let program = self.program;
        let needs_its_callers = |&root: &Id| match program.vendor {
            _ if !program.is_device_function(root) || !program.has_address_taken(root) => false,
            Vendor::Nvidia => self.rules.route(root) == CallRoute::Tie,
            _ => self.rules.with_unplaced_shared_memory.contains(&root),
        };
        let callees: Vec<Id> = roots.iter().copied().filter(needs_its_callers).collect();

        let calls_indirectly = |piece: &Part| piece.definitions.iter().any(|&id| program.makes_indirect_call(id));
        let callers: Vec<Id> =
            roots.iter().zip(pieces).filter(|(_, piece)| calls_indirectly(piece)).map(|(&root, _)| root).collect();
        if !callees.is_empty() && !callers.is_empty() {
            sets.join_all(callees.into_iter().chain(callers));
        }
    }

    /// Whether a cluster has both a kernel that waits for the figures of the functions that pointers may lead to, and
    /// one of those functions. Two clusters of this kind would wait for each other.
    fn waits_and_is_awaited(&self, cluster: &Part) -> bool {
        cluster.declares_reach(self.program) && cluster.roots.iter().any(|&id| is_callable(self.program, id))
    }

    /// Merges clusters of code into parts that are each worth a job.
    fn batch(&self, clusters: Vec<Part>) -> Vec<Part> {
        let program = self.program;
        let depths = stand_in_depths(&clusters);
        let mut classes: BTreeMap<ClusterClass, Vec<Part>> = BTreeMap::new();
        for (cluster, depth) in clusters.into_iter().zip(depths) {
            let class =
                if program.vendor == Vendor::Amd { self.class(&cluster, depth) } else { ClusterClass::default() };
            classes.entry(class).or_default().push(cluster);
        }

        let mut parts = Vec::new();
        for clusters in classes.into_values() {
            let item = |cluster: &Part| {
                let functions: Vec<Id> = cluster.functions(program).collect();
                let leader = functions.iter().copied().find(|id| cluster.roots.contains(id)).unwrap_or(functions[0]);
                BatchItem { file: self.module.source_of(leader).identity, leader, functions }
            };
            let items: Vec<BatchItem> = clusters.iter().map(item).collect();
            for batch in (Batcher { program, items: &items, job_cost: self.settings.part_size }).batches() {
                let mut part = Part::default();
                batch.into_iter().for_each(|item| part.add(&clusters[item]));
                parts.push(part);
            }
        }
        parts.sort_by_key(|part| part.roots.first().copied());
        parts
    }

    fn class(&self, cluster: &Part, depth: usize) -> ClusterClass {
        let program = self.program;
        let has_device_function = cluster.roots.iter().any(|&id| program.is_device_function(id));
        let reach = cluster.reach.clone();
        let unsaved = cluster.unsaved.clone();
        let mut class = ClusterClass { depth, has_device_function, reach, unsaved, ..ClusterClass::default() };
        if !cluster.reach.is_empty() {
            // A function that can reach any other counts those of its batch anyway.
            let is_harmless = |id: &Id| {
                let is_reached_anyway = cluster.reach == Reach::Any && !cluster.declares_reach(program);
                cluster.roots.contains(id) && (program.is_kernel(*id) || is_reached_anyway)
            };
            class.counted_functions = cluster.functions(program).filter(|id| !is_harmless(id)).collect();
            class.counted_functions.extend(&cluster.stand_ins);
        }
        class
    }

    /// Adds the clusters without code to the parts. A private variable goes with the one part that uses it, and a small
    /// constant is copied into each. The other data shares a few parts of its own.
    fn place_data(&self, parts: &mut Vec<Part>, clusters: Vec<Part>) -> Result<()> {
        let program = self.program;
        let mut apart = Vec::new();
        for (cluster, place) in clusters.iter().zip(data_places(program, parts, &clusters)) {
            match (place, cluster.roots.first()) {
                (DataPlace::With(part), _) => parts[part].add(cluster),
                (_, Some(&constant)) if cluster.roots.len() == 1 && program.is_copyable_constant(constant)? => {
                    for part in parts.iter_mut().filter(|part| part.imports.contains(&constant)) {
                        part.imports.remove(&constant);
                        part.definitions.insert(constant);
                    }
                }
                _ => apart.push(cluster),
            }
        }
        let by_root: HashMap<Id, &Part> =
            apart.iter().flat_map(|&cluster| cluster.roots.iter().map(move |&root| (root, cluster))).collect();
        let sets = apart.iter().map(|cluster| cluster.roots.iter().copied().collect()).collect();
        for batch in batch::data_batches(program, sets) {
            let mut part = Part::default();
            batch.iter().for_each(|root| part.add(by_root[root]));
            parts.push(part);
        }
        Ok(())
    }
}

/// Refuses a cluster in which a kernel's indirect call would count the registers of a function that only another kernel
/// needs. LLVM counts every function in the module, and a whole link may put the kernels into different partitions.
fn check_that_kernels_count_only_their_own(program: &Program<'_, '_>, cluster: &Part) -> Result<(), Refusal> {
    let kernels: Vec<Id> = cluster.roots.iter().copied().filter(|&id| program.is_kernel(id)).collect();
    if kernels.len() < 2 || cluster.reach.is_empty() {
        return Ok(());
    }
    let callable = || program.live().filter(|&id| cluster.reach == Reach::Any && is_callable(program, id));
    for kernel in kernels {
        if !program.reachable_from(iter::once(kernel)).iter().any(|&id| program.makes_indirect_call(id)) {
            continue;
        }
        let needed = program.reachable_from(iter::once(kernel).chain(callable()));
        let is_stranger = |id: &Id| program.is_device_function(*id) && !needed.contains(id);
        if let Some(stranger) = cluster.functions(program).find(is_stranger) {
            let kernel = program.name(kernel);
            let stranger = program.name(stranger);
            return Err(Refusal::Expected(format!("{kernel} would have to declare the registers of {stranger}")));
        }
    }
    Ok(())
}

/// Whether the definition needs what it refers to in its own module: it is an alias, or one of LLVM's lists.
pub(super) fn stays_with_its_targets(program: &Program<'_, '_>, id: Id) -> bool {
    program.global(id).kind == Kind::Alias || conventions::is_constructor_list(program.global(id))
}

/// Whether a pointer may lead to the function.
pub(super) fn is_callable(program: &Program<'_, '_>, id: Id) -> bool {
    program.is_device_function(id) && (program.is_preserved(id) || program.has_address_taken(id))
}

/// Merges the pieces of each set into one cluster.
fn merge(sets: &mut Sets, roots: &[Id], pieces: &[Part]) -> Vec<Part> {
    let mut clusters: BTreeMap<Id, Part> = BTreeMap::new();
    for (&root, piece) in roots.iter().zip(pieces) {
        clusters.entry(sets.leader(root)).or_default().add(piece);
    }
    clusters.into_values().collect()
}

/// Extends a reach by what its listed functions may reach in turn, at any depth.
///
/// A listed function's figures count all that it calls directly, but not what those callees reach through pointers. A
/// piece has that reach for its copies, so the pieces that it is tied to must be looked at as well.
fn complete_reach(reach: &Reach, roots: &[Id], pieces: &[Part]) -> Reach {
    let Reach::Listed(listed) = reach else { return Reach::Any };
    let mut complete = reach.clone();
    let mut seen = HashSet::default();
    let mut pending = Vec::from_iter(listed.iter().copied());
    while let Some(root) = pending.pop() {
        let Ok(place) = roots.binary_search(&root) else { return Reach::Any };
        let piece = &pieces[place];
        let Reach::Listed(further) = &piece.reach else { return Reach::Any };
        if seen.insert(root) {
            complete.add(&piece.reach);
            pending.extend(further.iter().chain(&piece.ties));
        }
    }
    complete
}

/// For each cluster, the length of the longest chain of stand-ins below it. The chains have no cycle.
fn stand_in_depths(clusters: &[Part]) -> Vec<usize> {
    let leaders: Vec<Id> = clusters.iter().filter_map(|cluster| cluster.roots.first().copied()).collect();
    let by_leader: HashMap<Id, &Part> = leaders.iter().copied().zip(clusters).collect();
    let mut depths: HashMap<Id, usize> = HashMap::default();
    // A function with a stand-in has no ties, so it leads its cluster.
    for leader in order::bottom_up(&leaders, |leader| by_leader[&leader].stand_ins.iter().copied()) {
        let below = by_leader[&leader].stand_ins.iter().map(|callee| depths[callee] + 1).max();
        depths.insert(leader, below.unwrap_or(0));
    }
    leaders.iter().map(|leader| depths.get(leader).copied().unwrap_or(0)).collect()
}

/// Where a cluster of data goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DataPlace {
    /// No user of the data has been seen yet.
    Unknown,
    /// The data goes into the part with this index, which has all its users.
    With(usize),
    /// The data goes into a part without code, since the image needs it anyway or several parts use it.
    Apart,
}

/// Gives each cluster of data the place of its users, if they agree.
fn data_places(program: &Program<'_, '_>, parts: &[Part], data: &[Part]) -> Vec<DataPlace> {
    let cluster_of: HashMap<Id, usize> = data
        .iter()
        .enumerate()
        .flat_map(|(index, cluster)| cluster.roots.iter().map(move |&root| (root, index)))
        .collect();
    let is_required = |cluster: &Part| cluster.roots.iter().any(|&root| program.is_root(root));
    let mut places: Vec<DataPlace> =
        data.iter().map(|cluster| if is_required(cluster) { DataPlace::Apart } else { DataPlace::Unknown }).collect();
    let mut pending: Vec<(&Part, DataPlace)> = parts.iter().zip((0..).map(DataPlace::With)).collect();
    pending.extend(data.iter().filter(|cluster| is_required(cluster)).map(|cluster| (cluster, DataPlace::Apart)));
    while let Some((user, users_place)) = pending.pop() {
        for &used in user.imports.iter().filter_map(|id| cluster_of.get(id)) {
            let agrees = places[used] == DataPlace::Unknown || places[used] == users_place;
            let place = if agrees { users_place } else { DataPlace::Apart };
            if std::mem::replace(&mut places[used], place) != place {
                pending.push((&data[used], place));
            }
        }
    }
    places
}
