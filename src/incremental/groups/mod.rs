//! Divides a program into *groups* of definitions that LTO optimises apart, each in one cached job.
//!
//! This is the *first cut* of an incremental link, which calls [`Groups::of`]. The *second cut* comes after
//! optimisation, and divides a group's code generation into further jobs. Both must give the same code as a *whole
//! link*, which does LTO on the whole program at once.
//!
//! [`obstacles`] lists the reasons why a program must stay one group. [`sharing`] lists the kinds of definition that
//! groups may have in common, with the help of [`arguments`] and [`tables`]. Any other definition connects its users
//! into one of the [`clusters`], which are batched into groups. [`slice`] decides what a job gets of each bitcode
//! module (or *unit*), and that copy is a *slice*. [`review`] checks on the optimised code what [`sharing`] has taken
//! for granted.
//!
//! A *helper* is a small function that each job copies and inlines. A *plain* constant holds no address and is not
//! exported. A *table* is a variable that holds function pointers, and the *tables' variable* is the one variable in
//! shared memory that the functions in tables use. A *root* is a definition that the image needs whatever refers to it.
//! A *live* definition is one that the image needs, and a *preserved* one keeps a visible symbol during LTO.

mod arguments;
mod clusters;
mod obstacles;
mod reasons;
mod review;
mod sharing;
mod slice;
mod specialisation;
mod tables;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use self::{
    clusters::{Clusters, ModuleWideDecision},
    sharing::{ConnectionReason, Sharing, SharingRules},
};
pub(super) use self::{review::GroupResult, sharing::UnshareableDefinitions, slice::GroupSlicer};
use super::{
    CutSettings,
    batch::{self, BatchItem, Batcher},
    names::{self, Names},
    program::{Id, Program},
};
use crate::{
    base::{Result, Vendor},
    format::bitcode::Kind,
};

/// A cluster is cut again if it is this many times as large as the code that is worth a job.
const SECOND_CUT_SIZE_FACTOR: usize = 8;

/// The code and data of one job of the first cut. Before batching, the same type holds a single cluster.
#[derive(Default)]
pub(super) struct Group {
    /// The definitions that the group owns, in link order.
    pub(super) members: Vec<Id>,
    /// The definitions of which the group is shown a copy, the value or the type.
    borrowed: BTreeSet<Id>,
    /// The definitions in other groups to which this group refers by their symbols.
    imports: BTreeSet<Id>,
    /// Whether the group is large enough to gain from a second cut.
    pub(super) is_large: bool,
    /// Whether the group's job stops after optimisation, and leaves code generation to the second cut.
    pub(super) is_cut_again: bool,
}

impl Group {
    /// The functions that the group owns. The helpers that it borrows for inlining are not among them.
    pub(super) fn functions<'g>(&'g self, program: &'g Program<'_, '_>) -> impl Iterator<Item = Id> + 'g {
        self.members.iter().copied().filter(|&id| program.global(id).kind == Kind::Function)
    }

    pub(super) fn has_code(&self, program: &Program<'_, '_>) -> bool {
        self.functions(program).next().is_some()
    }

    /// All that the group owns or borrows.
    fn definitions(&self) -> impl Iterator<Item = Id> {
        self.members.iter().chain(&self.borrowed).copied()
    }

    fn owns(&self, id: Id) -> bool {
        self.members.binary_search(&id).is_ok()
    }
}

/// The result of the first cut.
pub(super) struct Groups {
    pub(super) list: Vec<Group>,
    /// The reason why nothing may be optimised apart, if there is one. The only group then gets the inputs as they are.
    pub(super) unsliced: Option<String>,
    /// How each live definition is shared.
    sharing: HashMap<Id, Sharing>,
    /// The definition that is shared as [`Sharing::TableSharedMemory`].
    table_variable: Option<Id>,
    /// The decisions of LLVM's that have joined clusters, each with a definition that it is about.
    decisions: Vec<(Id, ModuleWideDecision)>,
    /// The plain constants that several groups use and that exist once, each with its symbol. Equal constants may have
    /// the same symbol.
    stored_constants: HashMap<Id, Vec<u8>>,
}

/// The plain constants that LTO would merge because their contents are equal.
#[derive(Default)]
struct EqualConstants {
    /// The first constant with each content, by the content's hash.
    first_with_content: HashMap<blake3::Hash, Id>,
    /// For each plain constant, the one that stands for it in the image, which may be the constant itself.
    representatives: HashMap<Id, Id>,
}

impl Groups {
    /// Cuts the program into groups. If a definition turns out not to be shareable, it is added to `unshareable` and
    /// the cut starts again.
    pub(super) fn of(
        program: &Program<'_, '_>,
        names: &Names,
        settings: &CutSettings,
        unshareable: &mut UnshareableDefinitions,
    ) -> Result<Self> {
        if let Some(reason) = obstacles::find(program, settings)? {
            return Ok(Self::unsliced(program, settings, reason));
        }
        let sharing = SharingRules { program, lto: &settings.lto, unshareable }.classify()?;
        let clusters = Clusters::of(program, &sharing, &settings.lto)?;
        let table_variable = program.live().find(|id| sharing[id] == Sharing::TableSharedMemory);
        // The tables' variable has one known address only while functions use no other shared memory.
        if let Some(variable) = table_variable
            && !clusters.with_shared_memory.is_empty()
        {
            unshareable.insert(variable, ConnectionReason::SharedMemory);
            return Self::of(program, names, settings, unshareable);
        }
        // LLVM gives a function in a table its shared memory only if it sees the table too.
        let in_tables = clusters.with_shared_memory.iter().filter(|id| sharing[id] == Sharing::TableFunction);
        if in_tables.clone().next().is_some() {
            unshareable.extend(in_tables.map(|&function| (function, ConnectionReason::Address)));
            return Self::of(program, names, settings, unshareable);
        }

        let mut groups = Self {
            list: Vec::new(),
            unsliced: None,
            sharing,
            table_variable,
            decisions: clusters.decisions,
            stored_constants: HashMap::default(),
        };
        let clusters = clusters.members.into_iter().map(|members| groups.group_of(program, members));
        let (code, data): (Vec<Group>, Vec<Group>) = clusters.partition(|cluster| cluster.has_code(program));
        groups.list = groups.batch_code(program, settings, code);
        let data = batch::data_batches(program, data.into_iter().map(|cluster| cluster.members).collect());
        let data: Vec<Group> = data.into_iter().map(|members| groups.group_of(program, members)).collect();
        groups.list.extend(data);
        groups.store_shared_constants(program, names)?;

        for index in 0..groups.list.len() {
            let is_wanted = groups.list[index].is_large || groups.needs_second_cut(program, settings, index);
            groups.list[index].is_cut_again = is_wanted && settings.lto.obstacle_to_second_cut.is_none();
        }
        Ok(groups)
    }

    /// Makes one group of the whole program.
    pub(super) fn unsliced(program: &Program<'_, '_>, settings: &CutSettings, reason: String) -> Self {
        let mut group = Group { members: program.live().collect(), ..Group::default() };
        group.is_large = is_large(program, settings, &group);
        group.is_cut_again = settings.lto.obstacle_to_second_cut.is_none();
        Self {
            list: vec![group],
            unsliced: Some(reason),
            sharing: HashMap::default(),
            table_variable: None,
            decisions: Vec::new(),
            stored_constants: HashMap::default(),
        }
    }

    /// Makes the group that owns `members`, which must be sorted, and finds what it must borrow and import.
    fn group_of(&self, program: &Program<'_, '_>, members: Vec<Id>) -> Group {
        let mut pending = members.clone();
        let mut group = Group { members, ..Group::default() };
        while let Some(user) = pending.pop() {
            // A kernel must set the tables' shared memory aside for the functions that it may call, even if it never
            // names that memory.
            if program.makes_indirect_call(user) {
                group.borrowed.extend(self.table_variable);
            }
            for (target, _) in program.targets(user) {
                match self.sharing[&target] {
                    _ if group.owns(target) => {}
                    Sharing::Helper | Sharing::Terminator | Sharing::ExportedConstant => {
                        if group.borrowed.insert(target) {
                            pending.push(target);
                        }
                    }
                    Sharing::OpaqueVariable | Sharing::PlainConstant | Sharing::TableSharedMemory => {
                        group.borrowed.insert(target);
                    }
                    Sharing::Kernel | Sharing::TableFunction | Sharing::RegionName | Sharing::Connects(_) => {
                        group.imports.insert(target);
                    }
                }
            }
        }
        group
    }

    /// Merges the clusters that have code into groups that are each worth a job.
    fn batch_code(&self, program: &Program<'_, '_>, settings: &CutSettings, clusters: Vec<Group>) -> Vec<Group> {
        // A cluster that has to do with function pointers is cut again, which would slow the others of its batch down.
        let has_pointers = |cluster: &Group| {
            cluster
                .members
                .iter()
                .any(|&id| program.makes_indirect_call(id) || self.sharing[&id] == Sharing::TableFunction)
        };
        let (with_pointers, others): (Vec<Group>, Vec<Group>) = clusters.into_iter().partition(has_pointers);
        let mut groups = Vec::new();
        for clusters in [with_pointers, others] {
            let items: Vec<BatchItem> = clusters.iter().map(|cluster| batch_item(program, cluster)).collect();
            for batch in (Batcher { program, items: &items, job_cost: settings.part_size }).batches() {
                let mut members: Vec<Id> = batch.iter().flat_map(|&item| &clusters[item].members).copied().collect();
                members.sort_unstable();
                let is_large = batch.iter().any(|&item| is_large(program, settings, &clusters[item]));
                groups.push(Group { is_large, ..self.group_of(program, members) });
            }
        }
        groups.sort_by_key(|group| group.functions(program).next());
        groups
    }

    /// Gives one place to each plain constant that several groups use, unless nothing could tell their copies apart.
    fn store_shared_constants(&mut self, program: &Program<'_, '_>, names: &Names) -> Result<()> {
        let EqualConstants { first_with_content, representatives } = self.equal_constants(program);
        // For each representative, the groups that borrow it or one of its equals, and the constant that they borrow.
        let mut users: BTreeMap<Id, Vec<(usize, Id)>> = BTreeMap::new();
        for (index, group) in self.list.iter().enumerate() {
            for id in group.borrowed.iter().filter(|id| representatives.contains_key(id)) {
                users.entry(representatives[id]).or_default().push((index, *id));
            }
        }

        let mut to_store = Vec::new();
        for (representative, users) in users {
            let (first_group, _) = users[0];
            if users.iter().all(|&(group, _)| group == first_group) {
                continue;
            }
            let constants: BTreeSet<Id> = users.into_iter().map(|(_, id)| id).collect();
            let copyable = constants.iter().map(|&id| program.is_copyable_constant(id)).collect::<Result<Vec<_>>>()?;
            if !copyable.contains(&false) {
                continue;
            }
            let symbol = match merged_content(program, representative) {
                Some(content) if first_with_content[&content] == representative => names::of_constant(&content),
                _ => names.symbol(program, representative),
            };
            self.stored_constants.extend(constants.into_iter().chain([representative]).map(|id| (id, symbol.clone())));
            to_store.push(representative);
        }
        self.add_to_last_data_group(program, to_store);
        Ok(())
    }

    fn equal_constants(&self, program: &Program<'_, '_>) -> EqualConstants {
        let mut equal = EqualConstants::default();
        let mut seen_in_unit = HashSet::default();
        for id in program.live().filter(|id| self.sharing[id] == Sharing::PlainConstant) {
            let representative = match merged_content(program, id) {
                // A slice can have one name only once, so a unit's second constant with some content stays by itself.
                Some(content) if seen_in_unit.insert((id.unit, content)) => {
                    *equal.first_with_content.entry(content).or_insert(id)
                }
                _ => id,
            };
            equal.representatives.insert(id, representative);
        }
        equal
    }

    /// Makes the last group the owner of `constants`. If that group has code, a new one is added for them.
    fn add_to_last_data_group(&mut self, program: &Program<'_, '_>, constants: Vec<Id>) {
        if constants.is_empty() {
            return;
        }
        if self.list.last().is_none_or(|last| last.has_code(program)) {
            self.list.push(Group::default());
        }
        if let Some(data) = self.list.last_mut() {
            for id in &constants {
                data.borrowed.remove(id);
            }
            data.members.extend(constants);
            data.members.sort_unstable();
        }
    }

    /// The symbols that a group defines for other groups or for the host.
    pub(super) fn offered_symbols(&self, program: &Program<'_, '_>, names: &Names, group: &Group) -> HashSet<Vec<u8>> {
        let is_offered = |id: &&Id| program.is_preserved(**id) || self.sharing.get(id) == Some(&Sharing::TableFunction);
        group.members.iter().filter(is_offered).map(|&id| names.symbol(program, id)).collect()
    }

    /// The variables of other groups that the group is shown without their values.
    pub(super) fn borrowed_variables(&self, group: &Group) -> impl Iterator<Item = Id> {
        group.borrowed.iter().copied().filter(|id| self.sharing[id] == Sharing::OpaqueVariable)
    }

    /// Whether the group's optimised code must be looked at, or its machine code depends on that of other groups.
    fn needs_second_cut(&self, program: &Program<'_, '_>, settings: &CutSettings, index: usize) -> bool {
        let group = &self.list[index];
        let is_reviewed = |id: Id| match self.sharing[&id] {
            Sharing::TableSharedMemory => true,
            Sharing::Helper => sharing::leaves_no_symbol(program, id),
            _ => false,
        };
        let has_table = group.imports.iter().any(|id| self.sharing[id] == Sharing::TableFunction);
        if has_table || group.definitions().any(is_reviewed) {
            return true;
        }
        if program.vendor != Vendor::Amd {
            return false;
        }
        // LTO turns a borrowed variable into a declaration, and only the second cut can give it its size back.
        let needs_size = |variable: Id| sharing::size_affects_code_generation(program, variable);
        if group.has_code(program) && self.borrowed_variables(group).any(needs_size) {
            return true;
        }
        let device_functions: Vec<Id> = group.functions(program).filter(|&id| program.is_device_function(id)).collect();
        // An AMD kernel with an indirect call must declare the registers of functions in other groups.
        let counts_for_indirect_calls = program.calls_indirectly
            && (!device_functions.is_empty() || group.members.iter().any(|&id| program.makes_indirect_call(id)));
        // How a function saves registers depends on its callers in the same module. With `--lto-partitions`, LLVM
        // splits the module for code generation, and each partition has only some of those callers.
        let is_called = device_functions.iter().any(|&id| !program.uses(id).is_empty());
        let entries = group.functions(program).filter(|&id| program.is_entry(id)).count();
        counts_for_indirect_calls || (settings.lto.has_partitions && is_called && entries > 1)
    }
}

/// Whether a cluster has enough code, in more than one function, to gain from a second cut.
fn is_large(program: &Program<'_, '_>, settings: &CutSettings, cluster: &Group) -> bool {
    let size: usize = cluster.functions(program).map(|id| program.node(id).instructions).sum();
    cluster.functions(program).count() > 1 && size >= SECOND_CUT_SIZE_FACTOR * settings.part_size
}

fn batch_item(program: &Program<'_, '_>, cluster: &Group) -> BatchItem {
    let functions: Vec<Id> = cluster.functions(program).collect();
    let leader = functions.iter().copied().find(|&id| program.is_root(id)).unwrap_or(functions[0]);
    let mut roots = functions.iter().filter(|&&id| program.is_root(id));
    // A cluster that spans several files stays by itself.
    let file = match roots.all(|id| id.unit == leader.unit) {
        true => program.units[leader.unit].identity,
        false => batch::name_hash(program, leader),
    };
    let helpers = cluster.borrowed.iter().copied().filter(|&id| program.global(id).kind == Kind::Function);
    BatchItem { file, leader, functions: functions.into_iter().chain(helpers).collect() }
}

/// The hash of a constant that LTO merges with every other that has the same hash. It does so only in address space 0.
fn merged_content(program: &Program<'_, '_>, id: Id) -> Option<blake3::Hash> {
    let global = program.global(id);
    let is_merged = global.address_is_unnamed && global.address_space == 0 && program.content(id).is_plain;
    program.content(id).hash.filter(|_| is_merged)
}
