//! Decides what becomes of each global of an optimised module in one part's slice.
//!
//! A *slice* is a copy of the module that holds only what one job needs. A definition in it is either a *root* of the
//! part, which exists once in the image, or a *copy*, which other parts may have too. The linkage of either changes the
//! machine code that LLVM and ptxas generate, so [`RootLinkage`] and [`CopyLinkage`] give the rules that keep that code
//! the same as in a whole link.
//!
//! A *part* is the code that one cached job of an incremental link compiles to an object. A *whole link* is the
//! ordinary device link, which does LTO on the whole program at once. The caller makes a [`PartSlicer`] for each part,
//! and passes its [`Selection`] to the bitcode writer.
//!
//! On AMD GPUs a caller's code depends on its callees' *figures*: their use of registers and stack. A *reporter* is a
//! generated function that makes LLVM write figures into the object. A *stand-in* is an empty body with the figures of
//! a function in another part. A definition is *listed* if `llvm.used` or `llvm.compiler.used` names it.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        Refusal,
        names::{self, Names},
        program::{Id, Program},
        shown, slices,
    },
    folding,
    plan::{ModulePlan, Part},
    resources::{self, RegisterCounts},
    saving::TailCalls,
};
use crate::{
    backend::LtoTraits,
    base::Vendor,
    format::bitcode::{KeepList, Kind, Linkage, Presence, Scaffold, Selection, SliceMember, StandIn, Visibility},
};

/// How a part defines one of its roots.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RootLinkage {
    /// Nothing outside the part refers to the root.
    Unchanged,
    /// The image exports the root, another part refers to it, or the part reports its figures.
    Offered,
    /// The root is a private AMD function that other parts call, after seeing a stand-in for it.
    ExportedByAssembly,
    /// The root is an NVIDIA variable that would have to be in `llvm.used` or `llvm.compiler.used`.
    ExportedInsteadOfListed,
}

/// How a part defines its copy of a definition.
#[derive(Clone, Copy)]
enum CopyLinkage {
    /// The copy is a variable, or a function of the CPU device.
    Internal,
    /// The copy is an NVIDIA function.
    NvidiaFunction,
    /// The copy is of an exported AMD function that is weak or preemptible.
    ReplaceableAmdFunction,
    /// The copy is of any other AMD function.
    InternalAmdFunction,
}

/// Chooses the contents of one part's slice.
pub(super) struct PartSlicer<'s, 'u, 'a> {
    pub(super) program: &'s Program<'u, 'a>,
    pub(super) names: &'s Names,
    pub(super) lto: &'s LtoTraits,
    pub(super) plan: &'s ModulePlan,
    pub(super) part: &'s Part,
    /// The roots whose figures (their use of registers and stack) other parts need.
    pub(super) reported: &'s [Id],
    /// The names of the variables that the module only declares, and that have the type of their definition.
    pub(super) borrowed_variables: &'s HashSet<Vec<u8>>,
}

impl PartSlicer<'_, '_, '_> {
    /// The globals and scaffolds of the slice. A scaffold is made-up code that only sways or questions the compiler.
    ///
    /// `indirect_registers` counts the registers of the functions that the part's kernels may call through pointers.
    pub(super) fn selection(
        &self,
        stand_ins: &HashMap<Id, StandIn>,
        indirect_registers: Option<RegisterCounts>,
    ) -> Result<Selection, Refusal> {
        let mut selection = Selection::default();
        for &id in &self.part.definitions {
            selection.members.push(if self.part.roots.contains(&id) { self.root(id) } else { self.copy(id) });
        }
        for id in self.external_references() {
            selection.members.push(match stand_ins.get(&id) {
                Some(stand_in) => self.stand_in(id, stand_in),
                None if self.needs_value_of(id)? => self.value_of_constant(id),
                None if self.size_matters(id) => self.variable_with_size(id),
                None => self.declaration(id),
            });
        }
        if !self.reported.is_empty() || !stand_ins.is_empty() {
            selection.scaffolds.push(self.reporter()?);
        }
        if let Some(registers) = indirect_registers {
            selection.scaffolds.push(Scaffold::RegisterUser(registers.highest()));
        }
        Ok(selection)
    }

    /// The globals that the part's definitions mention, and that must come from outside the part.
    fn external_references(&self) -> BTreeSet<Id> {
        let part = self.part;
        let mut external = BTreeSet::new();
        for &id in &part.definitions {
            for (mentioned, is_call) in self.program.mentions(id) {
                // A call goes to the part's copy of a function, but the function's address is that of the original.
                let means_original = !is_call && part.imports.contains(&mentioned) && !part.roots.contains(&mentioned);
                if means_original || !part.definitions.contains(&mentioned) {
                    external.insert(mentioned);
                }
            }
        }
        external
    }

    fn declaration(&self, id: Id) -> SliceMember {
        let global = self.program.global(id);
        if global.is_declaration {
            return SliceMember::unchanged(id.index, global);
        }
        let has_copy = self.part.definitions.contains(&id);
        SliceMember { is_address: has_copy, ..slices::declaration(self.program, id, id, || self.symbol(id)) }
    }

    /// Whether code generation may use the value of this global for one of the part's functions.
    fn needs_value_of(&self, id: Id) -> Result<bool, Refusal> {
        for function in self.part.functions(self.program) {
            if folding::may_fold_constant(self.program, self.lto, function, id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Another part's constant, with its value, which code generation can turn into immediate operands.
    fn value_of_constant(&self, id: Id) -> SliceMember {
        SliceMember { presence: Presence::Defined, linkage: Linkage::AvailableExternally, ..self.declaration(id) }
    }

    /// Whether the global is a variable whose size AMD's code generation would know in a whole link. It concludes that
    /// a wider store cannot change the variable, and so loads the variable into a scalar register.
    fn size_matters(&self, id: Id) -> bool {
        let global = self.program.global(id);
        let has_known_size = match global.is_declaration {
            true => self.borrowed_variables.contains(global.name),
            false => !global.linkage.is_interposable(),
        };
        self.program.vendor == Vendor::Amd && global.kind == Kind::Variable && has_known_size
    }

    /// Another job's variable, as a definition without a value. LLVM trusts the size of no declaration.
    fn variable_with_size(&self, id: Id) -> SliceMember {
        SliceMember { presence: Presence::Opaque, linkage: Linkage::AvailableExternally, ..self.declaration(id) }
    }

    fn symbol(&self, id: Id) -> Vec<u8> {
        self.names.symbol(self.program, id)
    }

    fn root_linkage(&self, id: Id) -> RootLinkage {
        let program = self.program;
        let is_preserved = program.is_preserved(id);
        let is_needed_outside = self.plan.wanted_elsewhere.contains(&id) || self.reported.contains(&id);
        // `slices::offered` keeps a definition alive by listing it, unless LTO preserves the definition anyway.
        let would_be_listed = program.kept_by(id).is_some() || (is_needed_outside && !is_preserved);

        match (program.vendor, program.global(id).kind) {
            (Vendor::Nvidia, Kind::Variable) if would_be_listed => RootLinkage::ExportedInsteadOfListed,
            _ if self.plan.with_stand_in.contains(&id) && !is_preserved => RootLinkage::ExportedByAssembly,
            _ if is_preserved || is_needed_outside => RootLinkage::Offered,
            _ => RootLinkage::Unchanged,
        }
    }

    fn root(&self, id: Id) -> SliceMember {
        let program = self.program;
        let unchanged =
            SliceMember { kept_by: program.kept_by(id), ..SliceMember::unchanged(id.index, program.global(id)) };
        let offered = || slices::offered(program, id, || self.symbol(id));
        match self.root_linkage(id) {
            // All users of the root are in this part, as they were in the whole module.
            RootLinkage::Unchanged => unchanged,
            // The root's symbol must be in the object, even if nothing in the part uses it.
            RootLinkage::Offered => offered(),
            // LLVM must go on taking the function for private, since that decides which registers the function saves.
            // The reporter's assembly exports the symbol behind LLVM's back.
            RootLinkage::ExportedByAssembly => SliceMember {
                name: Some(self.symbol(id)),
                linkage: Linkage::Internal,
                visibility: Visibility::Default,
                ..unchanged
            },
            // LLVM would write the listed variables to the PTX in an order that differs from run to run. Default
            // visibility keeps the variable without a list.
            RootLinkage::ExportedInsteadOfListed => {
                SliceMember { visibility: Visibility::Default, kept_by: None, ..offered() }
            }
        }
    }

    fn copy_linkage(&self, id: Id) -> CopyLinkage {
        let program = self.program;
        let global = program.global(id);
        let is_replaceable = global.linkage != Linkage::External || program.visibility(id) == Visibility::Default;
        match (program.vendor, global.kind) {
            (Vendor::Nvidia, Kind::Function) => CopyLinkage::NvidiaFunction,
            (Vendor::Amd, Kind::Function) if program.is_preserved(id) && is_replaceable => {
                CopyLinkage::ReplaceableAmdFunction
            }
            (Vendor::Amd, Kind::Function) => CopyLinkage::InternalAmdFunction,
            _ => CopyLinkage::Internal,
        }
    }

    fn copy(&self, id: Id) -> SliceMember {
        let program = self.program;
        let global = program.global(id);
        let mut internal = SliceMember::unchanged(id.index, global);
        if !global.linkage.is_local() {
            internal.linkage = Linkage::Internal;
            internal.visibility = Visibility::Default;
        }
        match self.copy_linkage(id) {
            // The copy must not clash with the copies in other parts.
            CopyLinkage::Internal => internal,
            // ptxas must go on taking the function for an exported one, so only a name of the part's own keeps the
            // copies apart.
            CopyLinkage::NvidiaFunction => SliceMember {
                name: self
                    .part_identity()
                    .map(|hash| names::with_prefix(&program.build_ids.stable(global.name), &hash)),
                linkage: global.linkage.kept(),
                ..internal
            },
            // A caller must not count on the registers that a weak function leaves alone, and needs further registers
            // for a call through the global offset table. The copy is therefore exported as the original is, under a
            // name of the part's own.
            CopyLinkage::ReplaceableAmdFunction => SliceMember {
                name: self.part_identity().map(|hash| names::with_suffix(global.name, &hash)),
                linkage: global.linkage.kept(),
                visibility: program.visibility(id),
                kept_by: self.list_for_saving_registers(id),
                ..internal
            },
            // The name of an exported function stays free for the original, whose address the part may need.
            CopyLinkage::InternalAmdFunction => SliceMember {
                name: (!global.linkage.is_local()).then(|| [global.name, b".copy"].concat()),
                kept_by: self.list_for_saving_registers(id),
                ..internal
            },
        }
    }

    /// A hash that tells this part from the others.
    fn part_identity(&self) -> Option<blake3::Hash> {
        self.part.roots.first().map(|&root| blake3::hash(&self.symbol(root)))
    }

    /// The list that makes the copy of an AMD function save registers, if the original does so for the sake of users
    /// that the part may lack. To LLVM, a listed function has its address taken, and so must save them.
    fn list_for_saving_registers(&self, function: Id) -> Option<KeepList> {
        let must_save = match self.plan.rules.saving.tail_calls(function) {
            TailCalls::FromSomeCallers => !self.part.unsaved.contains(&function),
            TailCalls::None | TailCalls::FromAllCallers => self.program.is_entry(function),
        };
        must_save.then_some(KeepList::CompilerUsed)
    }

    /// Replaces a function from another part with a body that only uses the same registers and stack.
    fn stand_in(&self, id: Id, stand_in: &StandIn) -> SliceMember {
        let offered = slices::offered(self.program, id, || self.symbol(id));
        SliceMember { presence: Presence::StandIn(stand_in.clone()), kept_by: Some(KeepList::CompilerUsed), ..offered }
    }

    /// The scaffold that makes LLVM write figures into the object: first those of the reported roots, and then those of
    /// the stand-ins.
    fn reporter(&self) -> Result<Scaffold, Refusal> {
        let mut calls = Vec::new();
        let mut symbols = Vec::new();
        let mut exports = String::new();
        for &id in self.reported.iter().chain(&self.part.stand_ins) {
            let symbol = symbol_in_assembly(self.symbol(id))?;
            if self.part.roots.contains(&id) && self.root_linkage(id) == RootLinkage::ExportedByAssembly {
                exports += &format!(".globl \"{symbol}\"\n.hidden \"{symbol}\"\n");
            }
            calls.push((id.index, self.plan.rules.saving.tail_calls(id) != TailCalls::None));
            symbols.push(symbol);
        }
        Ok(Scaffold::Reporter { calls, assembly: exports + &resources::reporting_assembly(&symbols) })
    }
}

/// The symbol as text that can stand between double quotes in assembly. A name that would need escapes is refused.
pub(super) fn symbol_in_assembly(symbol: Vec<u8>) -> Result<String, Refusal> {
    let is_plain = |text: &String| !text.contains(|c: char| c.is_control() || c == '"' || c == '\\');
    let refusal = Refusal::Expected(format!("{} cannot be named in assembly", shown(&symbol)));
    String::from_utf8(symbol).ok().filter(is_plain).ok_or(refusal)
}
