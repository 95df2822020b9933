//! Writes a slice's tables and bodies, in the order in which LLVM reads them.

use std::{borrow::Cow, mem};

use super::{
    super::{
        ATTACHMENT_BLOCK, ATTRIBUTE_GROUP_BLOCK, ATTRIBUTE_LIST_BLOCK, BUNDLE_TAG_BLOCK, CONSTANTS_BLOCK,
        CONTENT_RECORD, FUNCTION_BLOCK, METADATA_BLOCK, METADATA_KIND_BLOCK, MODULE_BLOCK, STRING_TABLE_BLOCK,
        SYNC_SCOPE_BLOCK, TYPE_BLOCK, USE_LIST_BLOCK, attributes, constants, entry, metadata, module::SECTION_NAME,
        tables, types, writer::Writer,
    },
    Draft, Field, Numbering, Slice,
    function::{Body, Instruction},
    names,
    nodes::Node,
    values::PackedArray,
};
use crate::base::Result;

/// What it takes to work out a [`Field`].
struct Numbers {
    first_local: u64,
    /// By the indexes of the nodes.
    nodes: Vec<u64>,
}

impl Numbers {
    /// `locals` counts the arguments and results before an instruction.
    fn write(&self, out: &mut Writer, code: u64, fields: &[Field], locals: u64) {
        let own = self.first_local + locals;
        out.start_record(code, fields.len() as u64);
        for &field in fields {
            out.field(match field {
                Field::Plain(number) => number,
                Field::Value(form, number) => form.encode(number, own),
                Field::Local(form, place) => form.encode(self.first_local + place, own),
                Field::Node(form, index) => form.encode(self.nodes[index], own),
                Field::LocalNode(form, index) => form.encode((self.nodes.len() + index) as u64, own),
            });
        }
    }

    fn write_block(&self, out: &mut Writer, id: u64, drafts: &[Draft]) {
        block(out, id, drafts, |out, draft| self.write(out, draft.code, &draft.fields, 0));
    }

    fn write_body(&self, out: &mut Writer, body: &Body) {
        out.block(FUNCTION_BLOCK, |out| {
            self.write_block(out, METADATA_BLOCK, &body.metadata);
            for Instruction { code, fields, locals } in &body.instructions {
                self.write(out, *code, &body.fields[fields.clone()], *locals);
            }
            self.write_block(out, ATTACHMENT_BLOCK, &body.attachments);
            self.write_block(out, USE_LIST_BLOCK, &body.use_lists);
        });
    }
}

/// Writes a block, unless it would be empty.
fn block<T>(out: &mut Writer, id: u64, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Writer, T)) {
    let mut items = items.into_iter().peekable();
    if items.peek().is_some() {
        out.block(id, |out| items.for_each(|item| write(out, item)));
    }
}

/// The entries of a table of names that the slice uses.
fn used<'t>(table: &'t [Vec<u8>], numbering: &Numbering<u64>) -> Result<Vec<&'t Vec<u8>>> {
    numbering.0.iter().map(|&old| entry(table, old, "a name")).collect()
}

/// The indexes of the nodes in the order that LLVM reads fastest: strings, values, distinct nodes, which may cheaply
/// refer ahead, and then each other node after those that it refers to.
fn reading_order(nodes: &[Node]) -> Vec<usize> {
    let those = |is_meant: fn(&Node) -> bool| (0..nodes.len()).filter(move |&index| is_meant(&nodes[index]));
    let mut order: Vec<usize> = those(|node| matches!(node, Node::String(_) | Node::NameOf(_))).collect();
    order.extend(those(|node| matches!(node, Node::Value(_))).chain(those(|node| matches!(node, Node::Distinct(_)))));
    let (mut is_seen, mut path) = (vec![false; nodes.len()], Vec::new());
    let mut enter = |index: usize| match &nodes[index] {
        Node::Uniqued(draft) if !mem::replace(&mut is_seen[index], true) => Some((index, draft.fields.iter())),
        _ => None,
    };
    for root in 0..nodes.len() {
        path.extend(enter(root));
        while let Some((index, fields)) = path.last_mut() {
            match fields.next() {
                Some(&Field::Node(_, operand)) => path.extend(enter(operand)),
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
    pub(super) fn write(&self) -> Result<Vec<u8>> {
        let chosen = names::choose(&self.graph.module, &self.globals.order);
        let renamed = chosen.iter().zip(&self.globals.order).map(|(name, member)| match member.name {
            Some(_) => Cow::Borrowed(&**name),
            None => (self.rename)(name),
        });
        let names: Vec<Cow<'_, [u8]>> = renamed.chain(self.globals.added_names.iter().map(Cow::from)).collect();
        let order = reading_order(&self.nodes.list);
        let first_local = self.globals.count() + self.values.constants.0.len() as u64;
        let mut numbers = Numbers { first_local, nodes: vec![0; order.len()] };
        order.iter().zip(0..).for_each(|(&index, number)| numbers.nodes[index] = number);

        let mut out = Writer::file();
        self.graph.identification.iter().for_each(|block| out.copy(block));
        out.block(MODULE_BLOCK, |out| -> Result<()> {
            self.tables.header.iter().for_each(|record| out.record(record.code, &record.fields));
            out.block(TYPE_BLOCK, |out| self.write_types(out));
            let (groups, lists) = (&self.values.attribute_groups, &self.values.attribute_lists);
            block(out, ATTRIBUTE_GROUP_BLOCK, groups, |out, group| out.record(attributes::GROUP, group));
            block(out, ATTRIBUTE_LIST_BLOCK, lists, |out, list| out.record(attributes::LIST, list));
            self.write_globals(out, &names);
            out.block(CONSTANTS_BLOCK, |out| self.write_constants(out))?;
            block(out, METADATA_KIND_BLOCK, self.nodes.kinds.0.iter().zip(0..), |out, (old, new)| {
                let name = self.tables.attachment_kinds[old].iter().map(|&byte| byte.into());
                out.record(metadata::KIND, &Vec::from_iter([new].into_iter().chain(name)));
            });
            out.block(METADATA_BLOCK, |out| self.write_metadata(out, &order, &numbers, &names))?;
            let write_name = |out: &mut Writer, name: &Vec<u8>| out.text(tables::NAME, name);
            block(out, BUNDLE_TAG_BLOCK, used(&self.tables.bundle_tags, &self.bundle_tags)?, write_name);
            block(out, SYNC_SCOPE_BLOCK, used(&self.tables.sync_scopes, &self.sync_scopes)?, write_name);
            self.bodies.iter().for_each(|body| numbers.write_body(out, body));
            Ok(())
        })?;
        out.block(STRING_TABLE_BLOCK, |out| out.blob(CONTENT_RECORD, &[], &names.concat()));
        Ok(out.into_bytes())
    }

    fn write_types(&self, out: &mut Writer) {
        out.record(types::ENTRY_COUNT, &[self.values.types.0.len() as u64]);
        for own in &self.values.types.0 {
            if !own.name.is_empty() {
                out.text(types::NAME, &(self.rename)(own.name));
            }
            out.record(own.code, &own.fields);
        }
    }

    fn write_globals(&self, out: &mut Writer, names: &[Cow<'_, [u8]>]) {
        self.sections.0.iter().for_each(|name| out.text(SECTION_NAME, name));
        let mut offset = 0;
        for (record, name) in self.globals.records.iter().zip(names) {
            let (mut record, size) = (record.clone(), name.len() as u64);
            record.set(0, offset);
            record.set(1, size);
            out.record(record.code, &record.fields);
            offset += size;
        }
    }

    fn write_constants(&self, out: &mut Writer) -> Result<()> {
        out.define_byte_array();
        let mut of_type = None;
        for constant in &self.values.constants.0 {
            if of_type.replace(constant.of_type) != Some(constant.of_type) {
                out.record(constants::SET_TYPE, &[constant.of_type]);
            }
            match constant.content {
                None => out.record(constant.code, &constant.fields),
                Some(PackedArray(table)) if constant.code == constants::DATA => {
                    out.start_record(constant.code, table.len);
                    table.elements().try_for_each(|element| element.map(|element| out.field(element)))?;
                }
                Some(PackedArray(string)) => out.byte_array(constant.code, &string.bytes()?),
            }
        }
        Ok(())
    }

    fn write_metadata(
        &self,
        out: &mut Writer,
        order: &[usize],
        numbers: &Numbers,
        names: &[Cow<'_, [u8]>],
    ) -> Result<()> {
        let (mut strings, mut drafts) = (Vec::<&[u8]>::new(), Vec::new());
        for &index in order {
            match &self.nodes.list[index] {
                Node::String(text) => strings.push(text),
                Node::NameOf(old) => {
                    let number = self.globals.get(*old).and_then(|(_, number)| number);
                    strings.push(entry(names, number.unwrap_or(u64::MAX), "a name")?);
                }
                Node::Value(draft) | Node::Distinct(draft) | Node::Uniqued(draft) => drafts.push(draft),
            }
        }
        if !strings.is_empty() {
            let lengths = Writer::numbers(strings.iter().map(|text| text.len() as u64));
            let fields = [strings.len() as u64, lengths.len() as u64];
            out.blob(metadata::STRINGS, &fields, &[lengths, strings.concat()].concat());
        }
        drafts.into_iter().for_each(|draft| numbers.write(out, draft.code, &draft.fields, 0));
        for (name, nodes) in self.nodes.named.iter().filter(|(_, nodes)| !nodes.is_empty()) {
            out.text(metadata::NAME, name);
            numbers.write(out, metadata::NAMED_LIST, nodes, 0);
        }
        self.nodes.global_attachments.iter().for_each(|draft| numbers.write(out, draft.code, &draft.fields, 0));
        Ok(())
    }
}
