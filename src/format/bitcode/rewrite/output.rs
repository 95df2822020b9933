//! Writes a finished slice as a bitcode file, with its blocks in the order in which LLVM reads them.
//!
//! A *slice* is a new module with some of another's definitions. Until now its records have referred to metadata,
//! arguments and results by indexes, which become numbers here.
//!
//! [`Slice::write`] is the last step of making a slice. A [`DraftRecord`] is a bitcode record whose [`Field`]s still
//! hold such indexes, and a field's `form` says how its number is stored: as it is, plus 1, or as a distance. An *old*
//! number is one of the original module.

use std::{borrow::Cow, mem};

use super::{
    super::{
        CONSTANTS_BLOCK_ID, FUNCTION_BLOCK_ID, METADATA_ATTACHMENT_ID, METADATA_BLOCK_ID, METADATA_KIND_BLOCK_ID,
        MODULE_BLOCK_ID, OPERAND_BUNDLE_TAGS_BLOCK_ID, PARAMATTR_BLOCK_ID, PARAMATTR_GROUP_BLOCK_ID, STRTAB_BLOB,
        STRTAB_BLOCK_ID, SYNC_SCOPE_NAMES_BLOCK_ID, TYPE_BLOCK_ID_NEW, USELIST_BLOCK_ID, attributes, constants, entry,
        global::{STRTAB_OFFSET, STRTAB_SIZE},
        metadata,
        module::MODULE_CODE_SECTIONNAME,
        tables::{OPERAND_BUNDLE_TAG, SYNC_SCOPE_NAME},
        types,
        writer::Writer,
    },
    DraftRecord, Field, Numbering, Slice,
    function::{Body, Instruction},
    names,
    nodes::SliceNode,
    values::PackedArray,
};
use crate::base::Result;

/// The numbering that turns a [`Field`] into the number that is written.
struct FinalNumbers {
    /// The value number of a function's first argument, which follows all globals and constants.
    first_local: u64,
    /// The number of each metadata node, by the node's index.
    nodes: Vec<u64>,
}

impl FinalNumbers {
    /// Writes one record. For an instruction, `locals` counts the arguments and results before it.
    fn write(&self, out: &mut Writer, code: u64, fields: &[Field], locals: u64) {
        let next_value = self.first_local + locals;
        out.start_record(code, fields.len() as u64);
        for &field in fields {
            out.field(match field {
                Field::Plain(number) => number,
                Field::Value(form, number) => form.encode(number, next_value),
                Field::Local(form, local_index) => form.encode(self.first_local + local_index, next_value),
                Field::Metadata(form, index) => form.encode(self.nodes[index], next_value),
                Field::LocalMetadata(form, index) => form.encode((self.nodes.len() + index) as u64, next_value),
            });
        }
    }

    fn write_block(&self, out: &mut Writer, id: u64, drafts: &[DraftRecord]) {
        write_block_unless_empty(out, id, drafts, |out, draft| self.write(out, draft.code, &draft.fields, 0));
    }

    fn write_body(&self, out: &mut Writer, body: &Body) {
        out.block(FUNCTION_BLOCK_ID, |out| {
            self.write_block(out, METADATA_BLOCK_ID, &body.metadata);
            for Instruction { code, fields, locals } in &body.instructions {
                self.write(out, *code, &body.fields[fields.clone()], *locals);
            }
            self.write_block(out, METADATA_ATTACHMENT_ID, &body.attachments);
            self.write_block(out, USELIST_BLOCK_ID, &body.use_lists);
        });
    }
}

/// Writes a block with what `write` makes of each item, unless there are no items.
fn write_block_unless_empty<T>(
    out: &mut Writer,
    id: u64,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Writer, T),
) {
    let mut items = items.into_iter().peekable();
    if items.peek().is_some() {
        out.block(id, |out| items.for_each(|item| write(out, item)));
    }
}

/// The entries of one of the module's tables of names that the slice uses, in their new order.
fn used_names<'t>(table: &'t [Vec<u8>], numbering: &Numbering<u64>) -> Result<Vec<&'t Vec<u8>>> {
    numbering.0.iter().map(|&old| entry(table, old, "a name")).collect()
}

/// The indexes of the nodes in the order that LLVM reads fastest: strings, values, distinct nodes, which may cheaply
/// refer ahead, and then each uniqued node after the nodes that it refers to.
fn reading_order(nodes: &[SliceNode]) -> Vec<usize> {
    let indexes_where =
        |is_wanted: fn(&SliceNode) -> bool| (0..nodes.len()).filter(move |&index| is_wanted(&nodes[index]));
    let mut order: Vec<usize> =
        indexes_where(|node| matches!(node, SliceNode::String(_) | SliceNode::NameOf(_))).collect();
    order.extend(indexes_where(|node| matches!(node, SliceNode::Value(_))));
    order.extend(indexes_where(|node| matches!(node, SliceNode::Distinct(_))));

    // The search is depth-first, with a stack of its own because chains of nodes can be very long.
    let mut is_seen = vec![false; nodes.len()];
    let mut path = Vec::new();
    let mut enter = |index: usize| match &nodes[index] {
        SliceNode::Uniqued(draft) if !mem::replace(&mut is_seen[index], true) => Some((index, draft.fields.iter())),
        _ => None,
    };
    for root in 0..nodes.len() {
        path.extend(enter(root));
        while let Some((index, fields)) = path.last_mut() {
            match fields.next() {
                Some(&Field::Metadata(_, operand)) => path.extend(enter(operand)),
                Some(_) => {}
                None => {
                    order.push(*index);
                    path.pop();
                }
            }
        }
    }
    order
}

impl Slice<'_> {
    /// The bytes of the slice's bitcode file.
    pub(super) fn write(&self) -> Result<Vec<u8>> {
        let chosen = names::choose(&self.graph.module, &self.globals.order);
        let renamed = chosen.iter().zip(&self.globals.order).map(|(name, member)| match member.name {
            Some(_) => Cow::Borrowed(&**name),
            None => (self.rename)(name),
        });
        let names: Vec<Cow<'_, [u8]>> = renamed.chain(self.globals.added_names.iter().map(Cow::from)).collect();

        let mut out = Writer::file();
        if let Some(identification) = &self.graph.identification {
            out.copy(identification);
        }
        out.block(MODULE_BLOCK_ID, |out| self.write_module(out, &names))?;
        out.block(STRTAB_BLOCK_ID, |out| out.blob(STRTAB_BLOB, &[], &names.concat()));
        Ok(out.into_bytes())
    }

    /// Writes the content of the module block. `names` has the name of each global.
    fn write_module(&self, out: &mut Writer, names: &[Cow<'_, [u8]>]) -> Result<()> {
        let order = reading_order(&self.nodes.list);
        let first_local = self.globals.count() + self.values.constants.0.len() as u64;
        let mut numbers = FinalNumbers { first_local, nodes: vec![0; order.len()] };
        for (&index, number) in order.iter().zip(0..) {
            numbers.nodes[index] = number;
        }

        self.tables.header.iter().for_each(|record| out.record(record.code, &record.fields));
        out.block(TYPE_BLOCK_ID_NEW, |out| self.write_types(out));
        self.write_attributes(out);
        self.write_globals(out, names);
        out.block(CONSTANTS_BLOCK_ID, |out| self.write_constants(out))?;
        self.write_attachment_kinds(out);
        out.block(METADATA_BLOCK_ID, |out| self.write_metadata(out, &order, &numbers, names))?;
        let tags = used_names(&self.tables.bundle_tags, &self.bundle_tags)?;
        write_block_unless_empty(out, OPERAND_BUNDLE_TAGS_BLOCK_ID, tags, |out, name| {
            out.text(OPERAND_BUNDLE_TAG, name)
        });
        let scopes = used_names(&self.tables.sync_scopes, &self.sync_scopes)?;
        write_block_unless_empty(out, SYNC_SCOPE_NAMES_BLOCK_ID, scopes, |out, name| out.text(SYNC_SCOPE_NAME, name));
        self.bodies.iter().for_each(|body| numbers.write_body(out, body));
        Ok(())
    }

    fn write_attributes(&self, out: &mut Writer) {
        let groups = &self.values.attribute_groups;
        write_block_unless_empty(out, PARAMATTR_GROUP_BLOCK_ID, groups, |out, group| {
            out.record(attributes::PARAMATTR_GRP_CODE_ENTRY, group)
        });
        let lists = &self.values.attribute_lists;
        write_block_unless_empty(out, PARAMATTR_BLOCK_ID, lists, |out, list| {
            out.record(attributes::PARAMATTR_CODE_ENTRY, list)
        });
    }

    fn write_attachment_kinds(&self, out: &mut Writer) {
        write_block_unless_empty(out, METADATA_KIND_BLOCK_ID, self.nodes.kinds.0.iter().zip(0..), |out, (old, new)| {
            let name = self.tables.attachment_kinds[old].iter().map(|&byte| byte.into());
            out.record(metadata::METADATA_KIND, &Vec::from_iter([new].into_iter().chain(name)));
        });
    }

    fn write_types(&self, out: &mut Writer) {
        out.record(types::TYPE_CODE_NUMENTRY, &[self.values.types.0.len() as u64]);
        for definition in &self.values.types.0 {
            if !definition.name.is_empty() {
                out.text(types::TYPE_CODE_STRUCT_NAME, &(self.rename)(definition.name));
            }
            out.record(definition.code, &definition.fields);
        }
    }

    /// Writes the sections' names and the globals' records. The string table will hold `names` end to end.
    fn write_globals(&self, out: &mut Writer, names: &[Cow<'_, [u8]>]) {
        self.sections.0.iter().for_each(|name| out.text(MODULE_CODE_SECTIONNAME, name));
        let mut offset = 0;
        for (record, name) in self.globals.records.iter().zip(names) {
            let mut record = record.clone();
            let size = name.len() as u64;
            record.set(STRTAB_OFFSET, offset);
            record.set(STRTAB_SIZE, size);
            out.record(record.code, &record.fields);
            offset += size;
        }
    }

    fn write_constants(&self, out: &mut Writer) -> Result<()> {
        out.define_byte_array();
        let mut current_type = None;
        for constant in &self.values.constants.0 {
            if current_type != Some(constant.type_id) {
                current_type = Some(constant.type_id);
                out.record(constants::CST_CODE_SETTYPE, &[constant.type_id]);
            }
            match constant.content {
                None => out.record(constant.code, &constant.fields),
                Some(PackedArray(table)) if constant.code == constants::CST_CODE_DATA => {
                    out.start_record(constant.code, table.len);
                    for element in table.elements() {
                        out.field(element?);
                    }
                }
                Some(PackedArray(string)) => out.byte_array(constant.code, &string.bytes()?),
            }
        }
        Ok(())
    }

    /// Writes the content of the metadata block. `order` has the indexes of the nodes in the order of their numbers.
    fn write_metadata(
        &self,
        out: &mut Writer,
        order: &[usize],
        numbers: &FinalNumbers,
        names: &[Cow<'_, [u8]>],
    ) -> Result<()> {
        let mut strings: Vec<&[u8]> = Vec::new();
        let mut drafts = Vec::new();
        for &index in order {
            match &self.nodes.list[index] {
                SliceNode::String(text) => strings.push(text),
                SliceNode::NameOf(old) => {
                    let number = self.globals.get(*old).and_then(|(_, number)| number);
                    strings.push(entry(names, number.unwrap_or(u64::MAX), "a name")?);
                }
                SliceNode::Value(draft) | SliceNode::Distinct(draft) | SliceNode::Uniqued(draft) => drafts.push(draft),
            }
        }
        if !strings.is_empty() {
            let lengths = Writer::numbers(strings.iter().map(|text| text.len() as u64));
            let fields = [strings.len() as u64, lengths.len() as u64];
            out.blob(metadata::METADATA_STRINGS, &fields, &[lengths, strings.concat()].concat());
        }
        drafts.into_iter().for_each(|draft| numbers.write(out, draft.code, &draft.fields, 0));
        for (name, nodes) in self.nodes.named.iter().filter(|(_, nodes)| !nodes.is_empty()) {
            out.text(metadata::METADATA_NAME, name);
            numbers.write(out, metadata::METADATA_NAMED_NODE, nodes, 0);
        }
        self.nodes.global_attachments.iter().for_each(|draft| numbers.write(out, draft.code, &draft.fields, 0));
        Ok(())
    }
}
