//! Copies a function's body. Its instructions keep their order, and its arguments, results and labels lose their names.

use std::{mem, ops::Range};

use super::{
    super::{
        ATTACHMENT_BLOCK, CONSTANTS_BLOCK, Global, METADATA_BLOCK, USE_LIST_BLOCK, VALUE_NAME_BLOCK,
        constants::Constants,
        instructions::{self, BLOCK_ADDRESS_USERS, DEBUG_LOCATION},
        layout::{Form, Operand},
        metadata::{ATTACHMENT, Metadata},
        missing,
        stream::{Block, Item, Record},
        unknown,
    },
    Draft, Field, Numbering, Slice, debug,
};
use crate::base::Result;

/// The records of a use-list block: the order of the uses, and then the value or the label that is used.
const USES_OF_VALUE: u64 = 1;
const USES_OF_LABEL: u64 = 2;

/// The old number of a constant or of metadata, with the function whose own it is, counted from 1.
pub(super) type Key = (usize, u64);

#[derive(Default)]
pub(super) struct Body {
    /// The metadata that mentions its arguments and results.
    pub(super) metadata: Vec<Draft>,
    pub(super) instructions: Vec<Instruction>,
    /// Those of all instructions, to spare an allocation for each.
    pub(super) fields: Vec<Field>,
    pub(super) attachments: Vec<Draft>,
    pub(super) use_lists: Vec<Draft>,
}

pub(super) struct Instruction {
    pub(super) code: u64,
    /// Its share of [`Body::fields`].
    pub(super) fields: Range<usize>,
    /// The count of the arguments and results before it.
    pub(super) locals: u64,
}

/// What the numbers above the module's stand for.
#[derive(Default)]
pub(super) struct Scope<'s> {
    /// 0 outside any function.
    function: usize,
    first_argument: u64,
    arguments: u64,
    pub(super) constants: Constants<'s>,
    pub(super) metadata: Metadata,
    pub(super) atom_groups: Numbering<u64>,
    pub(super) body: Body,
}

impl Scope<'_> {
    /// `end` is where the module's own numbers end.
    pub(super) fn key(&self, old: u64, end: u64) -> Key {
        (if old < end { 0 } else { self.function }, old)
    }

    /// The place of a value among the arguments and results. In the module, the function's constants lie between them.
    pub(super) fn local(&self, old: u64) -> Result<u64> {
        let argument = old.checked_sub(self.first_argument).filter(|&place| place < self.arguments);
        let result = || old.checked_sub(self.constants.end())?.checked_add(self.arguments);
        argument.or_else(result).filter(|_| self.function != 0).ok_or_else(|| missing("a value"))
    }
}

impl<'s> Slice<'s> {
    pub(super) fn add_body(&mut self, block: &Block<'s>, function: &Global<'_>) -> Result<()> {
        let (graph, first_argument) = (self.graph, self.graph.constants.end());
        let arguments = graph.types.signature(function.value_type)?.parameters.len() as u64;
        self.scope = Scope {
            function: self.bodies.len() + 1,
            first_argument,
            arguments,
            constants: Constants::starting_at(first_argument + arguments),
            metadata: Metadata::starting_at(self.tables.metadata.end()),
            ..Scope::default()
        };
        let (mut reader, mut record) = (block.reader(&graph.module.block_info), Record::default());
        let (mut results, mut operands) = (0, Vec::new());
        while let Some(item) = reader.next(&mut record)? {
            if let Item::Block(inner) = item {
                self.add_inner_block(&inner)?;
                continue;
            }
            let own = self.scope.constants.end() + results;
            let gives_value = instructions::decode(&record, own, &graph.types, &mut operands)?;
            match record.code {
                BLOCK_ADDRESS_USERS => return Err(unknown("label")),
                DEBUG_LOCATION => self.renumber_atom_group(operands.get_mut(debug::INSTRUCTION_ATOM_GROUP)),
                _ => {}
            }
            self.add_instruction(record.code, &operands, arguments + results)?;
            results += u64::from(gives_value);
        }
        self.copy_pending_nodes()?;

        let body = mem::take(&mut self.scope).body;
        let drafts = body.metadata.iter().chain(&body.use_lists);
        let is_beyond = |field: &Field| matches!(field, Field::Local(_, place) if *place >= arguments + results);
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

    fn add_inner_block(&mut self, block: &Block<'s>) -> Result<()> {
        let info = &self.graph.module.block_info;
        // Only the count of the basic blocks comes before the tables.
        let is_at_start = self.scope.body.instructions.len() <= 1;
        match block.id {
            CONSTANTS_BLOCK if is_at_start => self.scope.constants.read(block, info),
            METADATA_BLOCK if is_at_start => self.scope.metadata.read(block, info),
            VALUE_NAME_BLOCK => Ok(()),
            ATTACHMENT_BLOCK => block.reader(info).for_each_record(|record| self.add_attachment(record)),
            USE_LIST_BLOCK => block.reader(info).for_each_record(|record| self.add_use_list(record)),
            _ => Err(unknown("block")),
        }
    }

    fn add_attachment(&mut self, record: &Record<'_>) -> Result<()> {
        if record.code != ATTACHMENT {
            return Err(unknown("attachment"));
        }
        let (instruction, pairs) = record.fields.split_at(record.fields.len() % 2);
        let pairs = self.instruction_attachments(pairs)?;
        if !pairs.is_empty() {
            let fields = instruction.iter().map(|&index| Field::Plain(index)).chain(pairs).collect();
            self.scope.body.attachments.push(Draft { code: ATTACHMENT, fields });
        }
        Ok(())
    }

    /// The order of a value's uses sways the optimiser, so it is kept where no other function has a say in it.
    fn add_use_list(&mut self, record: &Record<'_>) -> Result<()> {
        let (used, order) = match (record.code, &*record.fields) {
            (USES_OF_LABEL, [order @ .., label]) => (Field::Plain(*label), order),
            (USES_OF_VALUE, [order @ .., value]) => match self.scope.local(*value) {
                Ok(place) => (Field::Local(Form::Absolute, place), order),
                Err(_) => return Ok(()),
            },
            _ => return Err(unknown("use list")),
        };
        let fields = order.iter().map(|&place| Field::Plain(place)).chain([used]).collect();
        self.scope.body.use_lists.push(Draft { code: record.code, fields });
        Ok(())
    }
}
