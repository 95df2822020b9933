//! Reduces the debug data of a slice to what describes the slice's own code and variables. A *slice* is a new module
//! with some of another's definitions, and its bytes must not depend on the definitions that it lacks.
//!
//! A compile unit (`DICompileUnit`) lists all enumerations, retained types, variables, `using` declarations and macros
//! of its file. A slice keeps only the list of its own variables: LLVM describes a type wherever something that it
//! describes has that type. A file's checksum is dropped too, since any edit changes it.
//!
//! [`Slice::reduced_fields`] is called for each metadata node as it is copied, and [`Slice::add_compile_units`] once at
//! the end. An *old* number is one of the original module. An [`Operand`] is a decoded field of the module's record,
//! and a [`Field`] is one of the copy's.

use super::{
    super::{
        layout::{Form, Operand},
        metadata::{
            METADATA_COMPILE_UNIT, METADATA_FILE, METADATA_LOCATION, METADATA_NODE, METADATA_SUBPROGRAM, MetadataEntry,
        },
        unknown,
    },
    DraftRecord, Field, Slice,
    function::ScopedNumber,
    nodes::{NodePlace, SliceNode},
};
use crate::base::Result;

/// The kind of attachment that holds debug data.
pub(super) const DBG_ATTACHMENT: &[u8] = b"dbg";
/// The named list of a module's compile units.
pub(super) const COMPILE_UNIT_LIST: &[u8] = b"llvm.dbg.cu";

// The indexes of fields in the records of `DIFile`, `DICompileUnit`, `DISubprogram` and debug locations.
const FILE_CHECKSUM_KIND: usize = 3;
const FILE_CHECKSUM: usize = 4;
const UNIT_ENUMS: usize = 9;
const UNIT_RETAINED_TYPES: usize = 10;
const UNIT_SUBPROGRAMS: usize = 11;
const UNIT_GLOBALS: usize = 12;
const UNIT_IMPORTS: usize = 13;
const UNIT_MACROS: usize = 15;
const SUBPROGRAM_NAME: usize = 2;
const SUBPROGRAM_LINKAGE_NAME: usize = 3;
const SUBPROGRAM_FLAGS: usize = 11;
const LOCATION_ATOM_GROUP: usize = 6;
pub(super) const DEBUG_LOC_ATOM_GROUP: usize = 5;

/// The fields of a compile unit that list what its whole file has.
const UNIT_LISTS: [usize; 6] =
    [UNIT_ENUMS, UNIT_RETAINED_TYPES, UNIT_SUBPROGRAMS, UNIT_GLOBALS, UNIT_IMPORTS, UNIT_MACROS];

/// This flag of a subprogram says that the compiler made the function, and that the source has no name for it.
const FLAG_ARTIFICIAL: u64 = 1 << 6;

impl Slice<'_> {
    /// Copies the fields of a node, and clears those that depend on the rest of the file. Where a subprogram spells its
    /// function's symbol, the copy spells the function's new name.
    pub(super) fn reduced_fields(&mut self, code: u64, operands: &mut [Operand]) -> Result<Vec<Field>> {
        let mut symbols = Vec::new();
        let cleared = match code {
            METADATA_FILE => &[FILE_CHECKSUM_KIND, FILE_CHECKSUM][..],
            METADATA_COMPILE_UNIT => &UNIT_LISTS,
            METADATA_LOCATION => {
                self.renumber_atom_group(operands.get_mut(LOCATION_ATOM_GROUP));
                &[]
            }
            METADATA_SUBPROGRAM => {
                symbols = self.symbols_in(operands);
                &[]
            }
            _ => &[],
        };
        for &index in cleared.iter().chain(symbols.iter().map(|(index, _)| index)) {
            if let Some(operand) = operands.get_mut(index) {
                *operand = Operand::Plain(0);
            }
        }
        let mut fields = self.fields(operands)?;
        for (index, function) in symbols {
            fields[index] = Field::Metadata(Form::FromOne, self.nodes.name_of(function));
        }
        Ok(fields)
    }

    /// The fields in which a subprogram spells the symbol of one of the slice's functions, which may get another name.
    /// Each is given as the field's index and the function's index in the module.
    fn symbols_in(&self, operands: &[Operand]) -> Vec<(usize, usize)> {
        let is_artificial =
            matches!(operands.get(SUBPROGRAM_FLAGS), Some(Operand::Plain(flags)) if flags & FLAG_ARTIFICIAL != 0);
        let function_named_at = |index: usize| {
            let &Operand::Metadata(_, name) = operands.get(index)? else { return None };
            let MetadataEntry::String(name) = self.entry(name).ok()? else { return None };
            Some((index, *self.globals.functions.get(name)?))
        };
        // A function that the compiler made has no name in the source, so its name too may be its symbol.
        let candidates: &[usize] =
            if is_artificial { &[SUBPROGRAM_NAME, SUBPROGRAM_LINKAGE_NAME] } else { &[SUBPROGRAM_LINKAGE_NAME] };
        candidates.iter().copied().filter_map(function_named_at).collect()
    }

    /// Numbers a debug location's atom group anew, counting from 1 within the function.
    ///
    /// An atom group is the instructions of one step in a debugger. Only equality within a function matters, but the
    /// optimiser draws new numbers from a counter that runs through the whole module.
    pub(super) fn renumber_atom_group(&mut self, operand: Option<&mut Operand>) {
        if let Some(Operand::Plain(group @ 1..)) = operand {
            *group = self.scope.atom_groups.number(*group) + 1;
        }
    }

    /// Lists the compile units that describe something in the slice, each with its variables. All other metadata must
    /// have been copied before, since a variable counts only if its node has been.
    pub(super) fn add_compile_units(&mut self) -> Result<()> {
        let metadata = &self.tables.metadata;
        let mut allowance = self.graph.module.allowance();
        let mut units = Vec::new();
        for &old in metadata.named.iter().filter(|(name, _)| name == COMPILE_UNIT_LIST).flat_map(|(_, units)| units) {
            let list =
                metadata.field(old, METADATA_COMPILE_UNIT, UNIT_GLOBALS).ok_or_else(|| unknown("compile unit"))?;
            let list = list.checked_sub(1).and_then(|list| metadata.fields_of(list, METADATA_NODE)).unwrap_or_default();
            allowance.spend(list.len())?;
            let copy_of = |old: u64| match self.nodes.places.get(&ScopedNumber::in_module(old)) {
                Some(&NodePlace::Module(index)) => Some(index),
                _ => None,
            };
            let mut variables: Vec<usize> = list.iter().filter_map(|member| copy_of(member.checked_sub(1)?)).collect();
            if variables.is_empty() && copy_of(old).is_none() {
                continue;
            }
            let unit = self.node(Form::Absolute, old)?;
            self.copy_pending_nodes()?;
            units.push(unit);
            if !variables.is_empty()
                && let Field::Metadata(_, unit) = unit
            {
                variables.sort_unstable();
                let fields = variables.into_iter().map(|index| Field::Metadata(Form::FromOne, index)).collect();
                let list = self.nodes.add(SliceNode::Uniqued(DraftRecord { code: METADATA_NODE, fields }));
                let SliceNode::Distinct(unit) = &mut self.nodes.list[unit] else { return Err(unknown("compile unit")) };
                unit.fields[UNIT_GLOBALS] = Field::Metadata(Form::FromOne, list);
            }
        }
        self.nodes.named.push((COMPILE_UNIT_LIST.to_vec(), units));
        Ok(())
    }
}
