//! What becomes of each global of an optimised module in one part.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{
    super::{
        Refusal,
        names::{self, Names},
        program::{Id, Program},
        shown, slices,
    },
    plan::{ModulePlan, Part},
    resources::{self, RegisterCounts},
    saving::TailCalls,
};
use crate::{
    base::Vendor,
    format::bitcode::{KeepList, Kind, Linkage, Presence, Scaffold, Selection, SliceMember, StandIn, Visibility},
};

pub(super) struct PartSlicer<'s, 'u, 'a> {
    pub(super) program: &'s Program<'u, 'a>,
    pub(super) names: &'s Names,
    pub(super) plan: &'s ModulePlan,
    pub(super) part: &'s Part,
    /// The roots whose figures other parts need.
    pub(super) reported: &'s [Id],
}

impl PartSlicer<'_, '_, '_> {
    /// `reached` are the registers of the functions that its kernels may call through pointers.
    pub(super) fn selection(
        &self,
        stand_ins: &HashMap<Id, StandIn>,
        reached: Option<RegisterCounts>,
    ) -> Result<Selection, Refusal> {
        let (program, part) = (self.program, self.part);
        let mut selection = Selection::default();
        let mut declared = BTreeSet::new();
        for &id in &part.definitions {
            selection.members.push(if part.roots.contains(&id) { self.root(id) } else { self.copy(id) });
            for (mentioned, is_call) in program.mentions(id) {
                // A copy is called, but its address is that of the original.
                let is_original = !is_call && part.imports.contains(&mentioned) && !part.roots.contains(&mentioned);
                if is_original || !part.definitions.contains(&mentioned) {
                    declared.insert(mentioned);
                }
            }
        }
        for id in declared {
            selection.members.push(match stand_ins.get(&id) {
                Some(stand_in) => self.stand_in(id, stand_in),
                None if program.global(id).is_declaration => SliceMember::unchanged(id.index, program.global(id)),
                None => SliceMember {
                    is_address: part.definitions.contains(&id),
                    ..slices::declaration(program, id, id, || self.symbol(id))
                },
            });
        }
        if !self.reported.is_empty() || !stand_ins.is_empty() {
            selection.scaffolds.push(self.reporter()?);
        }
        selection.scaffolds.extend(reached.map(|registers| Scaffold::RegisterUser(registers.highest())));
        Ok(selection)
    }

    fn symbol(&self, id: Id) -> Vec<u8> {
        self.names.symbol(self.program, id)
    }

    fn root(&self, id: Id) -> SliceMember {
        let program = self.program;
        let unchanged =
            SliceMember { kept_by: program.kept_by(id), ..SliceMember::unchanged(id.index, program.global(id)) };
        let member = if self.is_exported_by_assembly(id) {
            let (linkage, visibility) = (Linkage::Internal, Visibility::Default);
            SliceMember { name: Some(self.symbol(id)), linkage, visibility, ..unchanged }
        } else if program.is_preserved(id) || self.plan.wanted_elsewhere.contains(&id) || self.reported.contains(&id) {
            slices::offered(program, id, || self.symbol(id))
        } else {
            unchanged
        };
        let is_listed_variable = program.global(id).kind == Kind::Variable && member.kept_by.is_some();
        if program.vendor == Vendor::Nvidia && is_listed_variable {
            // LLVM would write the listed variables to the PTX in an order that differs from run to run.
            let offered = slices::offered(program, id, || self.symbol(id));
            return SliceMember { visibility: Visibility::Default, kept_by: None, ..offered };
        }
        member
    }

    /// LLVM must go on taking such a function for private, since that decides which registers it saves.
    fn is_exported_by_assembly(&self, id: Id) -> bool {
        self.plan.with_stand_in.contains(&id) && !self.program.is_preserved(id)
    }

    fn copy(&self, id: Id) -> SliceMember {
        let program = self.program;
        let global = program.global(id);
        let mut member = SliceMember::unchanged(id.index, global);
        if !global.linkage.is_local() {
            (member.linkage, member.visibility) = (Linkage::Internal, Visibility::Default);
        }
        if global.kind != Kind::Function {
            return member;
        }
        let part_identity = || self.part.roots.first().map(|&root| blake3::hash(&self.symbol(root)));
        if program.vendor == Vendor::Nvidia {
            // ptxas must go on taking the function for an exported one. Its name must be the part's own.
            let name = part_identity().map(|hash| names::with_prefix(&program.build_ids.stable(global.name), &hash));
            return SliceMember { name, linkage: global.linkage.kept(), ..member };
        }
        if program.vendor != Vendor::Amd {
            return member;
        }
        let is_preemptible = program.visibility(id) == Visibility::Default;
        if program.is_preserved(id) && (global.linkage != Linkage::External || is_preemptible) {
            // A caller must not count on the registers that a weak function leaves alone, and needs others for a call
            // through the global offset table. So the copy is exported as the original is, under a name of the part's own.
            member.name = part_identity().map(|hash| names::with_suffix(global.name, &hash));
            (member.linkage, member.visibility) = (global.linkage.kept(), program.visibility(id));
        } else if !global.linkage.is_local() {
            member.name = Some([global.name, b".copy"].concat());
        }
        // To LLVM, a function in a list has its address taken, and so saves registers as the original does.
        let saves_for_others = match self.plan.rules.saving.tail_calls(id) {
            TailCalls::FromSomeCallers => !self.part.unsaved.contains(&id),
            _ => program.is_entry(id),
        };
        if saves_for_others {
            member.kept_by = Some(KeepList::CompilerUsed);
        }
        member
    }

    fn stand_in(&self, id: Id, stand_in: &StandIn) -> SliceMember {
        let offered = slices::offered(self.program, id, || self.symbol(id));
        SliceMember { presence: Presence::StandIn(stand_in.clone()), kept_by: Some(KeepList::CompilerUsed), ..offered }
    }

    /// It asks for the figures of the reported roots, and then for those of the stand-ins.
    fn reporter(&self) -> Result<Scaffold, Refusal> {
        let mut calls = Vec::new();
        let mut symbols = Vec::new();
        let mut exports = String::new();
        for &id in self.reported.iter().chain(&self.part.stand_ins) {
            let symbol = symbol_in_assembly(self.symbol(id))?;
            if self.part.roots.contains(&id) && self.is_exported_by_assembly(id) {
                exports += &format!(".globl \"{symbol}\"\n.hidden \"{symbol}\"\n");
            }
            calls.push((id.index, self.plan.rules.saving.tail_calls(id) != TailCalls::None));
            symbols.push(symbol);
        }
        Ok(Scaffold::Reporter { calls, assembly: exports + &resources::question(&symbols) })
    }
}

pub(super) fn symbol_in_assembly(symbol: Vec<u8>) -> Result<String, Refusal> {
    let is_plain = |text: &String| !text.contains(|c: char| c.is_control() || c == '"' || c == '\\');
    let refusal = Refusal::Expected(format!("{} cannot be named in assembly", shown(&symbol)));
    String::from_utf8(symbol).ok().filter(is_plain).ok_or(refusal)
}
