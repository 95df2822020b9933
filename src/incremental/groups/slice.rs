//! What becomes of each global of each module in one group's job.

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

pub(in super::super) struct GroupSlicer<'s, 'u, 'a> {
    program: &'s Program<'u, 'a>,
    groups: &'s Groups,
    settings: &'s CutSettings,
    names: &'s Names,
    /// The definitions that some group other than their own needs at the join.
    wanted_elsewhere: HashSet<Id>,
    /// For each unit, the first that has the same module flags.
    flag_leaders: Vec<usize>,
}

impl<'s, 'u, 'a> GroupSlicer<'s, 'u, 'a> {
    pub(in super::super) fn new(
        program: &'s Program<'u, 'a>,
        groups: &'s Groups,
        settings: &'s CutSettings,
        names: &'s Names,
    ) -> Self {
        let mut wanted_elsewhere: HashSet<Id> = groups.stored_constants.keys().copied().collect();
        for group in &groups.list {
            let variables = group
                .borrowed
                .iter()
                .filter(|id| matches!(groups.sharing[id], Sharing::OpaqueVariable | Sharing::ExportedConstant));
            wanted_elsewhere.extend(group.imports.iter().chain(variables));
        }
        let mut leaders = foldhash::HashMap::default();
        let leader = |(index, unit)| *leaders.entry(flags_that_change_code(unit)).or_insert(index);
        let flag_leaders = program.units.iter().enumerate().map(leader).collect();
        Self { program, groups, settings, names, wanted_elsewhere, flag_leaders }
    }

    /// The group's modules, in the order in which a whole link would merge them.
    pub(in super::super) fn slices(&self, group: &Group) -> Vec<SliceRequest<'s, 'u, 'a>> {
        let program = self.program;
        let mut selections: BTreeMap<usize, Selection> = BTreeMap::new();
        let mut mentioned = BTreeSet::new();
        for id in group.definitions() {
            let selection = selections.entry(id.unit).or_default();
            let member = if group.owns(id) { self.owned(id) } else { self.borrowed(id) };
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
            let present: HashSet<usize> = selections.keys().map(|&unit| self.flag_leaders[unit]).collect();
            for &leader in self.flag_leaders.iter().filter(|leader| !present.contains(leader)) {
                selections.entry(leader).or_default();
            }
        }
        let mut requests = self.requests(selections);
        requests.sort_by_key(|request| program.units[request.unit].graph.has_summary());
        requests
    }

    /// The modules for the join, which hold the strings with the real names of regions.
    pub(in super::super) fn late_slices(&self) -> Vec<SliceRequest<'s, 'u, 'a>> {
        let program = self.program;
        let mut selections: BTreeMap<usize, Selection> = BTreeMap::new();
        for id in program.live().filter(|id| self.groups.sharing.get(id) == Some(&Sharing::RegionName)) {
            // The objects beside it have their real names back.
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

    fn owned(&self, id: Id) -> SliceMember {
        let program = self.program;
        let is_wanted_elsewhere = self.wanted_elsewhere.contains(&id);
        if !is_wanted_elsewhere && !program.is_preserved(id) {
            return SliceMember { kept_by: program.kept_by(id), ..self.private(id) };
        }
        let mut member = slices::offered(program, id, || self.symbol(id));
        if is_wanted_elsewhere && self.settings.lto.internalises && !program.is_kernel(id) {
            member.kept_by = Some(KeepList::Used);
        }
        member
    }

    fn borrowed(&self, id: Id) -> SliceMember {
        let program = self.program;
        let for_optimiser = SliceMember {
            linkage: Linkage::AvailableExternally,
            visibility: program.visibility(id),
            ..SliceMember::unchanged(id.index, program.global(id))
        };
        match self.groups.sharing[&id] {
            Sharing::OpaqueVariable => SliceMember { presence: Presence::Opaque, ..for_optimiser },
            Sharing::ExportedConstant => for_optimiser,
            Sharing::PlainConstant if self.groups.stored_constants.contains_key(&id) => {
                SliceMember { name: program.global(id).linkage.is_local().then(|| self.symbol(id)), ..for_optimiser }
            }
            _ => self.private(id),
        }
    }

    /// A definition that LTO is to make private to the job, as it does with all that is hidden.
    fn private(&self, id: Id) -> SliceMember {
        let global = self.program.global(id);
        let visibility = if global.linkage.is_local() { global.visibility } else { Visibility::Hidden };
        SliceMember { visibility, ..SliceMember::unchanged(id.index, global) }
    }

    fn declared(&self, id: Id) -> SliceMember {
        match self.program.definition(id) {
            Some(definition) => slices::declaration(self.program, id, definition, || self.symbol(id)),
            None => SliceMember::unchanged(id.index, self.program.global(id)),
        }
    }

    fn symbol(&self, id: Id) -> Vec<u8> {
        self.groups.stored_constants.get(&id).cloned().unwrap_or_else(|| self.names.symbol(self.program, id))
    }

    /// What stands for the definition's users in other groups.
    fn scaffold(&self, group: &Group, id: Id) -> Option<Scaffold> {
        let program = self.program;
        match self.groups.sharing[&id] {
            Sharing::Helper => {
                let is_here = |user: Id| group.owns(user) || group.borrowed.contains(&user);
                let has_other_callers = program.uses(id).iter().any(|it| !is_here(it.user));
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

fn flags_that_change_code<'f>(unit: &'f BitcodeUnit<'_, '_>) -> Vec<&'f Flag> {
    unit.flags.iter().filter(|flag| !conventions::is_debug_flag(&flag.key)).collect()
}
