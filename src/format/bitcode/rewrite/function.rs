//! Copies a function's body into a slice, a new module with some of another's definitions.
//!
//! The instructions keep their order, and the arguments, results and basic blocks lose their names. In the module, a
//! function's values are numbered after the module's own: first its arguments, then its constants, then its results.
//! The slice has all constants at its top level, so there the results follow the arguments directly. An *old* number is
//! one of the original module.
//!
//! [`Slice::add_body`] is called for each function that the slice defines. It fills a [`Body`] with records whose
//! [`Field`]s get their final numbers only when the slice is written. A *local* is an argument or an instruction's
//! result.

use std::{mem, ops::Range};

use super::{
    super::{
        CONSTANTS_BLOCK_ID, Global, METADATA_ATTACHMENT_ID, METADATA_BLOCK_ID, USELIST_BLOCK_ID, VALUE_SYMTAB_BLOCK_ID,
        constants::Constants,
        instructions::{self, FUNC_CODE_BLOCKADDR_USERS, FUNC_CODE_DEBUG_LOC},
        layout::{Form, Operand},
        metadata::{METADATA_ATTACHMENT, Metadata},
        missing,
        stream::{Block, BlockItem, Record},
        unknown,
    },
    DraftRecord, Field, Numbering, Slice, debug,
};
use crate::base::Result;

/// This record of a use-list block holds the order of a value's uses, and then the value.
const USELIST_CODE_DEFAULT: u64 = 1;
/// This record of a use-list block holds the order of a basic block's uses, and then the basic block.
const USELIST_CODE_BB: u64 = 2;

/// Where functions are counted from 1, this number stands for the module's top level.
const NO_FUNCTION: usize = 0;

/// The old number of a constant or of metadata, made unique. All functions use the same numbers for their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ScopedNumber {
    /// The function that the number belongs to, counted from 1, or [`NO_FUNCTION`].
    function: usize,
    old: u64,
}

impl ScopedNumber {
    pub(super) fn in_module(old: u64) -> Self {
        Self { function: NO_FUNCTION, old }
    }

    pub(super) fn is_in_function(self) -> bool {
        self.function != NO_FUNCTION
    }
}

/// The body of one of the slice's functions.
#[derive(Default)]
pub(super) struct Body {
    /// The metadata that mentions the function's arguments and results.
    pub(super) metadata: Vec<DraftRecord>,
    pub(super) instructions: Vec<Instruction>,
    /// The fields of all instructions, end to end, to spare an allocation for each.
    pub(super) fields: Vec<Field>,
    pub(super) attachments: Vec<DraftRecord>,
    pub(super) use_lists: Vec<DraftRecord>,
}

/// One record of a body.
pub(super) struct Instruction {
    pub(super) code: u64,
    /// The instruction's range in [`Body::fields`].
    pub(super) fields: Range<usize>,
    /// The count of the arguments and results before the instruction.
    pub(super) locals: u64,
}

/// The function that is being copied, which gives the old numbers above the module's own their meaning.
#[derive(Default)]
pub(super) struct Scope<'s> {
    /// The function's position among the slice's bodies, counted from 1, or [`NO_FUNCTION`] between functions.
    function: usize,
    /// The old number of the first argument.
    first_argument: u64,
    argument_count: u64,
    /// The function's own constants in the module.
    pub(super) constants: Constants<'s>,
    /// The function's own metadata in the module.
    pub(super) metadata: Metadata,
    /// The old numbers of the atom groups in the function's debug locations. An atom group is the instructions of one
    /// step in a debugger.
    pub(super) atom_groups: Numbering<u64>,
    /// The copy so far.
    pub(super) body: Body,
}

impl Scope<'_> {
    /// An old number with the scope that it belongs to. `module_end` is where the module's own numbers end.
    pub(super) fn key(&self, old: u64, module_end: u64) -> ScopedNumber {
        if old < module_end { ScopedNumber::in_module(old) } else { ScopedNumber { function: self.function, old } }
    }

    /// The index of a value among the function's arguments and results, not counting the constants that lie between the
    /// two in the module.
    pub(super) fn local(&self, old: u64) -> Result<u64> {
        if self.function == NO_FUNCTION {
            return Err(missing("a value"));
        }
        let argument = old.checked_sub(self.first_argument).filter(|&local_index| local_index < self.argument_count);
        let result = || old.checked_sub(self.constants.end())?.checked_add(self.argument_count);
        argument.or_else(result).ok_or_else(|| missing("a value"))
    }
}

impl<'s> Slice<'s> {
    /// Copies the body in `block`, with all that it refers to.
    pub(super) fn add_body(&mut self, block: &Block<'s>, function: &Global<'_>) -> Result<()> {
        let graph = self.graph;
        let first_argument = graph.constants.end();
        let argument_count = graph.types.signature(function.value_type)?.parameters.len() as u64;
        self.scope = Scope {
            function: self.bodies.len() + 1,
            first_argument,
            argument_count,
            constants: Constants::starting_at(first_argument + argument_count),
            metadata: Metadata::starting_at(self.tables.metadata.end()),
            ..Scope::default()
        };
        let mut reader = block.reader(&graph.module.block_info);
        let mut record = Record::default();
        let mut operands = Vec::new();
        let mut result_count = 0;
        while let Some(item) = reader.next(&mut record)? {
            if let BlockItem::Block(inner) = item {
                self.add_inner_block(&inner)?;
                continue;
            }
            let next_value = self.scope.constants.end() + result_count;
            let gives_value = instructions::decode(&record, next_value, &graph.types, &mut operands)?;
            match record.code {
                FUNC_CODE_BLOCKADDR_USERS => return Err(unknown("label")),
                FUNC_CODE_DEBUG_LOC => self.renumber_atom_group(operands.get_mut(debug::DEBUG_LOC_ATOM_GROUP)),
                _ => {}
            }
            self.add_instruction(record.code, &operands, argument_count + result_count)?;
            result_count += u64::from(gives_value);
        }
        self.copy_pending_nodes()?;

        let body = mem::take(&mut self.scope).body;
        // Only now is it known how many results there are, and so whether a damaged record refers beyond them.
        let drafts = body.metadata.iter().chain(&body.use_lists);
        let is_beyond =
            |field: &Field| matches!(field, Field::Local(_, index) if *index >= argument_count + result_count);
        if drafts.flat_map(|draft| &draft.fields).chain(&body.fields).any(is_beyond) {
            return Err(missing("a value"));
        }
        self.bodies.push(body);
        Ok(())
    }

    fn add_instruction(&mut self, code: u64, operands: &[Operand], locals: u64) -> Result<()> {
        let start = self.scope.body.fields.len();
        for &operand in operands {
            let field = self.field(operand)?;
            self.scope.body.fields.push(field);
        }
        self.scope.body.instructions.push(Instruction { code, fields: start..start + operands.len(), locals });
        Ok(())
    }

    /// Takes in a block that is nested in the body.
    fn add_inner_block(&mut self, block: &Block<'s>) -> Result<()> {
        let info = &self.graph.module.block_info;
        // The constants and metadata must come before every record but the first, which counts the basic blocks.
        let is_at_start = self.scope.body.instructions.len() <= 1;
        match block.id {
            CONSTANTS_BLOCK_ID if is_at_start => self.scope.constants.read(block, info),
            METADATA_BLOCK_ID if is_at_start => self.scope.metadata.read(block, info),
            VALUE_SYMTAB_BLOCK_ID => Ok(()),
            METADATA_ATTACHMENT_ID => block.reader(info).for_each_record(|record| self.add_attachment(record)),
            USELIST_BLOCK_ID => block.reader(info).for_each_record(|record| self.add_use_list(record)),
            _ => Err(unknown("block")),
        }
    }

    fn add_attachment(&mut self, record: &Record<'_>) -> Result<()> {
        if record.code != METADATA_ATTACHMENT {
            return Err(unknown("attachment"));
        }
        // A record of odd length starts with an instruction's index. One of even length is about the function.
        let (instruction, pairs) = record.fields.split_at(record.fields.len() % 2);
        let pairs = self.instruction_attachments(pairs)?;
        if !pairs.is_empty() {
            let fields = instruction.iter().map(|&index| Field::Plain(index)).chain(pairs).collect();
            self.scope.body.attachments.push(DraftRecord { code: METADATA_ATTACHMENT, fields });
        }
        Ok(())
    }

    /// Copies the order of the uses of an argument, a result or a basic block, because that order sways the optimiser.
    /// The order for a global or constant is dropped, since other functions have a say in it.
    fn add_use_list(&mut self, record: &Record<'_>) -> Result<()> {
        let (used, order) = match (record.code, &*record.fields) {
            (USELIST_CODE_BB, [order @ .., label]) => (Field::Plain(*label), order),
            (USELIST_CODE_DEFAULT, [order @ .., value]) => match self.scope.local(*value) {
                Ok(local_index) => (Field::Local(Form::Absolute, local_index), order),
                Err(_) => return Ok(()),
            },
            _ => return Err(unknown("use list")),
        };
        let fields = order.iter().map(|&use_index| Field::Plain(use_index)).chain([used]).collect();
        self.scope.body.use_lists.push(DraftRecord { code: record.code, fields });
        Ok(())
    }
}
