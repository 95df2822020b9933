//! Decides what becomes of each global of each module in one group's job.
//!
//! The job gets a *slice* of each module: a copy that holds only what the job needs. A group *owns* some definitions,
//! which it puts into the image. It *borrows* others, which LLVM sees only in order to optimise as it would in a whole
//! link. Every other global that the group mentions is declared. [`GroupLinkage`] gives the rules for the owned and the
//! borrowed definitions.
//!
//! A *group* is the code that one job of an incremental link optimises. The link asks [`GroupSlicer::slices`] what to
//! write for each group. A *unit* is one bitcode module. The *join* is the last link, which makes the image of all
//! jobs' objects. A *whole link* is the ordinary device link, which does LTO on the whole program at once. A *helper*
//! is a small function that each job copies and inlines, and a *plain* constant holds no address and is not exported.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::{
    super::{
        CutSettings, conventions,
        names::Names,
        program::{BitcodeUnit, Id, Program},
        slices::{self, SliceRequest},
    },
    Group, Groups,
    sharing::Sharing,
};
use crate::format::bitcode::{Flag, KeepList, Linkage, Presence, Scaffold, Selection, SliceMember, Visibility};

/// How a group's slice holds a definition that the group owns or borrows.
#[derive(Clone, Copy)]
enum GroupLinkage {
    /// The group owns the definition, and nothing outside the group needs it.
    Private,
    /// The group owns the definition, and the image exports it or another group refers to it.
    Offered,
    /// Another group refers to the owned definition, and the link has `-amdgpu-internalize-symbols`.
    OfferedDespiteInternalising,
    /// The group borrows a variable that the host may change.
    TypeOnly,
    /// The group borrows an exported constant.
    ExportedValue,
    /// The group borrows a plain constant that one group stores for all.
    StoredValue,
    /// The group borrows a definition of which each job may have its own copy.
    PrivateCopy,
}

/// Chooses the contents of the slices for each group's job.
pub(in super::super) struct GroupSlicer<'s, 'u, 'a> {
    program: &'s Program<'u, 'a>,
    groups: &'s Groups,
    settings: &'s CutSettings,
    names: &'s Names,
    /// The definitions that some group other than their own needs at the join.
    wanted_elsewhere: HashSet<Id>,
    /// For each unit, the index of the first unit that has the same module flags.
    first_with_same_flags: Vec<usize>,
}

impl<'s, 'u, 'a> GroupSlicer<'s, 'u, 'a> {
    pub(in super::super) fn new(
        program: &'s Program<'u, 'a>,
        groups: &'s Groups,
        settings: &'s CutSettings,
        names: &'s Names,
    ) -> Self {
        let wanted_elsewhere = wanted_by_other_groups(groups);
        Self {
            program,
            groups,
            settings,
            names,
            wanted_elsewhere,
            first_with_same_flags: first_with_same_flags(program),
        }
    }

    /// The group's modules, in the order in which a whole link would merge them.
    pub(in super::super) fn slices(&self, group: &Group) -> Vec<SliceRequest<'s, 'u, 'a>> {
        let program = self.program;
        let mut selections: BTreeMap<usize, Selection> = BTreeMap::new();
        let mut mentioned = BTreeSet::new();
        for id in group.definitions() {
            let selection = selections.entry(id.unit).or_default();
            let member = self.defined(group, id);
            if member.presence == Presence::Defined {
                mentioned.extend(program.mentions(id).map(|(mentioned, _)| mentioned));
            }
            selection.members.push(member);
            selection.scaffolds.extend(self.scaffold(group, id));
        }
        for id in mentioned.into_iter().filter(|&id| !group.owns(id) && !group.borrowed.contains(&id)) {
            selections.entry(id.unit).or_default().members.push(self.declared(id));
        }

        // A whole link has the module flags of every unit, so an empty slice brings those that the job would lack.
        if group.functions(program).next().is_some() {
            let present: HashSet<usize> = selections.keys().map(|&unit| self.first_with_same_flags[unit]).collect();
            for &first_unit in self.first_with_same_flags.iter().filter(|first_unit| !present.contains(first_unit)) {
                selections.entry(first_unit).or_default();
            }
        }
        let mut requests = self.requests(selections);
        // LTO merges the modules that have a summary after all the others.
        requests.sort_by_key(|request| program.units[request.unit].graph.has_summary());
        requests
    }

    /// The modules that the join compiles. They hold the strings with clang's own (*real*) names of OpenMP regions,
    /// which change with each checkout and so must stay out of the groups.
    pub(in super::super) fn late_slices(&self) -> Vec<SliceRequest<'s, 'u, 'a>> {
        let program = self.program;
        let mut selections: BTreeMap<usize, Selection> = BTreeMap::new();
        for id in program.live().filter(|id| self.groups.sharing.get(id) == Some(&Sharing::RegionName)) {
            // The other objects of the join have their real names back by then.
            let name = || program.build_ids.real(&self.names.symbol(program, id)).into_owned();
            selections.entry(id.unit).or_default().members.push(slices::offered(program, id, name));
        }
        self.requests(selections)
    }

    fn requests(&self, selections: BTreeMap<usize, Selection>) -> Vec<SliceRequest<'s, 'u, 'a>> {
        selections
            .into_iter()
            .map(|(unit, selection)| SliceRequest { program: self.program, unit, selection })
            .collect()
    }

    fn linkage(&self, group: &Group, id: Id) -> GroupLinkage {
        let program = self.program;
        if !group.owns(id) {
            return match self.groups.sharing[&id] {
                Sharing::OpaqueVariable => GroupLinkage::TypeOnly,
                Sharing::ExportedConstant => GroupLinkage::ExportedValue,
                Sharing::PlainConstant if self.groups.stored_constants.contains_key(&id) => GroupLinkage::StoredValue,
                _ => GroupLinkage::PrivateCopy,
            };
        }
        let is_wanted_elsewhere = self.wanted_elsewhere.contains(&id);
        if is_wanted_elsewhere && self.settings.lto.internalises && !program.is_kernel(id) {
            GroupLinkage::OfferedDespiteInternalising
        } else if is_wanted_elsewhere || program.is_preserved(id) {
            GroupLinkage::Offered
        } else {
            GroupLinkage::Private
        }
    }

    /// A definition that the group owns or borrows, as its slice holds it.
    fn defined(&self, group: &Group, id: Id) -> SliceMember {
        let program = self.program;
        let offered = || slices::offered(program, id, || self.symbol(id));
        let available_externally = || SliceMember {
            linkage: Linkage::AvailableExternally,
            visibility: program.visibility(id),
            ..SliceMember::unchanged(id.index, program.global(id))
        };
        match self.linkage(group, id) {
            // LLVM sees every use here, as it would in a whole link, and may change or drop the definition.
            GroupLinkage::Private => SliceMember { kept_by: program.kept_by(id), ..self.private(id) },
            // The symbol must be in the object, even if nothing in the group uses it.
            GroupLinkage::Offered => offered(),
            // The internalising pass spares only the kernels and what `llvm.used` lists.
            GroupLinkage::OfferedDespiteInternalising => SliceMember { kept_by: Some(KeepList::Used), ..offered() },
            // A whole link knows the variable's type and alignment, and cannot count on its value.
            GroupLinkage::TypeOnly => SliceMember { presence: Presence::Opaque, ..available_externally() },
            // LLVM may fold loads from the constant, but its address must be that of the owner's definition.
            GroupLinkage::ExportedValue => available_externally(),
            // LLVM may fold loads from the constant. Other uses go to the symbol under which it is stored.
            GroupLinkage::StoredValue => SliceMember {
                name: program.global(id).linkage.is_local().then(|| self.symbol(id)),
                ..available_externally()
            },
            // The copy must not clash with the copies in other groups, and may vanish once it is inlined or folded.
            GroupLinkage::PrivateCopy => self.private(id),
        }
    }

    /// A definition that LTO is to make private to the job, as it does with all that is hidden.
    fn private(&self, id: Id) -> SliceMember {
        let global = self.program.global(id);
        let visibility = if global.linkage.is_local() { global.visibility } else { Visibility::Hidden };
        SliceMember { visibility, ..SliceMember::unchanged(id.index, global) }
    }

    /// A global that the group mentions, but neither owns nor borrows.
    fn declared(&self, id: Id) -> SliceMember {
        match self.program.definition(id) {
            Some(definition) => slices::declaration(self.program, id, definition, || self.symbol(id)),
            None => SliceMember::unchanged(id.index, self.program.global(id)),
        }
    }

    /// The name by which other groups know a definition.
    fn symbol(&self, id: Id) -> Vec<u8> {
        self.groups.stored_constants.get(&id).cloned().unwrap_or_else(|| self.names.symbol(self.program, id))
    }

    /// The made-up code that stands for a definition's users in other groups. Without it, LLVM would optimise the
    /// definition for this group's users alone.
    fn scaffold(&self, group: &Group, id: Id) -> Option<Scaffold> {
        let program = self.program;
        match self.groups.sharing[&id] {
            Sharing::Helper => {
                let is_here = |user: Id| group.owns(user) || group.borrowed.contains(&user);
                let has_other_callers = program.uses(id).iter().any(|usage| !is_here(usage.user));
                let is_exported_copy = program.is_preserved(id) && !group.owns(id);
                // PTX allows few characters in a name.
                let name = || blake3::hash(&self.names.symbol(program, id)).to_hex()[..32].into();
                (has_other_callers || is_exported_copy)
                    .then(|| Scaffold::OutsideCaller { function: id.index, name: name() })
            }
            Sharing::TableSharedMemory => Some(Scaffold::SharedMemoryUsers(id.index)),
            _ => None,
        }
    }
}

/// The definitions that a group other than their owner refers to by symbol.
fn wanted_by_other_groups(groups: &Groups) -> HashSet<Id> {
    let has_one_address = |id: &&Id| matches!(groups.sharing[*id], Sharing::OpaqueVariable | Sharing::ExportedConstant);
    let mut wanted: HashSet<Id> = groups.stored_constants.keys().copied().collect();
    for group in &groups.list {
        wanted.extend(&group.imports);
        wanted.extend(group.borrowed.iter().filter(has_one_address));
    }
    wanted
}

fn first_with_same_flags(program: &Program<'_, '_>) -> Vec<usize> {
    let mut first_with_flags = foldhash::HashMap::default();
    let first_unit = |(index, unit)| *first_with_flags.entry(flags_that_change_code(unit)).or_insert(index);
    program.units.iter().enumerate().map(first_unit).collect()
}

fn flags_that_change_code<'f>(unit: &'f BitcodeUnit<'_, '_>) -> Vec<&'f Flag> {
    unit.flags.iter().filter(|flag| !conventions::is_debug_flag(&flag.key)).collect()
}
