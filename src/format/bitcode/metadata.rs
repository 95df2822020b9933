//! The records of a metadata block: debug data, hints for the optimiser, and named lists such as `llvm.module.flags`.
//!
//! Metadata has a numbering of its own: first the strings, which share one record, then one number for each record that
//! describes a value or a node. Metadata that only one function uses lies in that function's body, and its numbers
//! continue the module's. A node is either *distinct*, or *uniqued*: the same as any other node with its content.
//!
//! A *record* is a code and a list of numbers, its *fields*. [`Metadata::read`] indexes a block's records by their
//! numbers, and [`decode`] tells which fields refer to other things, so that a module can be copied with new numbers.

use std::{mem, ops::Range};

use foldhash::HashMap;

use super::{
    bits::Bits,
    entry,
    layout::{Decoder, Operand},
    missing,
    stream::{Block, BlockInfo, Record},
    unknown,
};
use crate::base::{Error, Result};

/// This record wraps a value as metadata. Its fields are the type and the value.
pub(super) const METADATA_VALUE: u64 = 2;
/// This record is a uniqued tuple. Each field is a member's number plus 1, or 0 for null.
pub(super) const METADATA_NODE: u64 = 3;
/// This record holds the name of the named list that follows it.
pub(super) const METADATA_NAME: u64 = 4;
pub(super) const METADATA_DISTINCT_NODE: u64 = 5;
/// This record holds the number and the name of a kind of attachment.
pub(super) const METADATA_KIND: u64 = 6;
pub(super) const METADATA_LOCATION: u64 = 7;
/// This record holds the nodes of a named list.
pub(super) const METADATA_NAMED_NODE: u64 = 10;
/// This record attaches nodes to an instruction or to a function with a body. It holds the instruction's index, if it
/// is about an instruction, and then pairs of a kind and a node.
pub(super) const METADATA_ATTACHMENT: u64 = 11;
pub(super) const METADATA_FILE: u64 = 16;
pub(super) const METADATA_COMPILE_UNIT: u64 = 20;
pub(super) const METADATA_SUBPROGRAM: u64 = 21;
pub(super) const METADATA_STRINGS: u64 = 35;
/// This record attaches nodes to a variable or a declared function. It holds the global's number, and then pairs of a
/// kind and a node.
pub(super) const METADATA_GLOBAL_DECL_ATTACHMENT: u64 = 36;
const METADATA_INDEX_OFFSET: u64 = 38;
const METADATA_INDEX: u64 = 39;
/// This record lists the values of one function that a variable's location is worked out from.
pub(super) const METADATA_ARG_LIST: u64 = 46;

// The other nodes of debug data.
const METADATA_GENERIC_DEBUG: u64 = 12;
const METADATA_SUBRANGE: u64 = 13;
const METADATA_ENUMERATOR: u64 = 14;
const METADATA_BASIC_TYPE: u64 = 15;
const METADATA_DERIVED_TYPE: u64 = 17;
const METADATA_COMPOSITE_TYPE: u64 = 18;
const METADATA_SUBROUTINE_TYPE: u64 = 19;
const METADATA_LEXICAL_BLOCK: u64 = 22;
const METADATA_LEXICAL_BLOCK_FILE: u64 = 23;
const METADATA_NAMESPACE: u64 = 24;
const METADATA_TEMPLATE_TYPE: u64 = 25;
const METADATA_TEMPLATE_VALUE: u64 = 26;
const METADATA_GLOBAL_VAR: u64 = 27;
const METADATA_LOCAL_VAR: u64 = 28;
const METADATA_EXPRESSION: u64 = 29;
const METADATA_IMPORTED_ENTITY: u64 = 31;
const METADATA_MODULE: u64 = 32;
const METADATA_MACRO: u64 = 33;
const METADATA_MACRO_FILE: u64 = 34;
const METADATA_GLOBAL_VAR_EXPR: u64 = 37;
const METADATA_LABEL: u64 = 40;
const METADATA_STRING_TYPE: u64 = 41;
const METADATA_COMMON_BLOCK: u64 = 44;
const METADATA_GENERIC_SUBRANGE: u64 = 45;
const METADATA_ASSIGN_ID: u64 = 47;
const METADATA_SUBRANGE_TYPE: u64 = 48;

/// The index of the value in a [`METADATA_VALUE`] record.
pub(super) const VALUE_FIELD: usize = 1;

/// In the first field of a debug node, this flag says that the node is distinct.
const IS_DISTINCT: u64 = 1;
/// Since LLVM 21, this flag says that a type's size and offset are metadata.
const SIZE_IS_METADATA: u64 = 2;
/// A composite type has this flag in place of [`SIZE_IS_METADATA`].
const COMPOSITE_SIZE_IS_METADATA: u64 = 4;
/// The version of an expression that is a list of DWARF's operations.
const DWARF_EXPRESSION: u64 = 3;
/// The version of an expression in AMD's fork of LLVM that is a list of typed operations.
const AMD_EXPRESSION: u64 = 16;

/// The layout of a record in the letters of [`super::layout`], or `None` if the record is not known. In short, `m` is a
/// reference to other metadata that is counted from 1 so that 0 is null, `M` is one that is counted from 0, `t` is a
/// type, `a` is a value, `.` is a plain number, and what follows `*` repeats. Each letter describes one field.
///
/// `flags` is the record's first field. In a debug node, its bits above [`IS_DISTINCT`] give the record's version.
///
/// AMD's fork of LLVM adds a memory space to derived types and to variables. It is a plain number, at or near the end.
fn layout(code: u64, flags: u64) -> Option<&'static str> {
    let has_plain_size = flags & SIZE_IS_METADATA == 0;
    Some(match code {
        METADATA_VALUE => "ta",
        METADATA_NODE | METADATA_DISTINCT_NODE => "*m",
        METADATA_LOCATION => "...Mm...",
        METADATA_FILE => ".mm.mm",
        METADATA_COMPILE_UNIT => "..mm.m.m.mmmmm.m....mm..",
        METADATA_SUBPROGRAM => ".mmmm.m.m...mmmm.mmm.",
        METADATA_ARG_LIST => "*M",
        METADATA_GENERIC_DEBUG => "...*m",
        METADATA_SUBRANGE | METADATA_GENERIC_SUBRANGE => ".mmmm",
        METADATA_ENUMERATOR => "..m*.",
        METADATA_BASIC_TYPE if has_plain_size => "..m......m.m",
        METADATA_BASIC_TYPE => "..mm.....m.m",
        METADATA_DERIVED_TYPE if has_plain_size => "..mm.mm....m.m..",
        METADATA_DERIVED_TYPE => "..mm.mmm.m.m.m..",
        METADATA_COMPOSITE_TYPE if flags & COMPOSITE_SIZE_IS_METADATA == 0 => "..mm.mm....m.mmmmmmmmm.m.m",
        METADATA_COMPOSITE_TYPE => "..mm.mmm.m.m.mmmmmmmmm.m.m",
        METADATA_SUBROUTINE_TYPE => "..m.",
        METADATA_LEXICAL_BLOCK => ".mm..",
        METADATA_LEXICAL_BLOCK_FILE | METADATA_TEMPLATE_TYPE => ".mm.",
        METADATA_NAMESPACE | METADATA_GLOBAL_VAR_EXPR => ".mm",
        METADATA_TEMPLATE_VALUE => "..mm.m",
        METADATA_GLOBAL_VAR => ".mmmm.m..mm.m.",
        METADATA_LOCAL_VAR => ".mmm.m...m.",
        METADATA_EXPRESSION if flags >> 1 == DWARF_EXPRESSION => "*.",
        // The expression's operations follow, each with a layout of its own.
        METADATA_EXPRESSION if flags >> 1 == AMD_EXPRESSION => ".",
        METADATA_IMPORTED_ENTITY => "..mm.mmm",
        METADATA_MODULE => ".mmmmmm..",
        METADATA_MACRO | METADATA_MACRO_FILE => "...mm",
        METADATA_LABEL => ".mmm...",
        METADATA_STRING_TYPE if has_plain_size => "..mmmm...m",
        METADATA_STRING_TYPE => "..mmmmm..m",
        METADATA_COMMON_BLOCK => ".mmmm.",
        METADATA_ASSIGN_ID => ".",
        METADATA_SUBRANGE_TYPE if !has_plain_size => ".mm.mm..mmmmm",
        _ => return None,
    })
}

/// The operations of AMD's expressions, each with its number, its name without the prefix `DIOp`, and the layout of its
/// operands.
#[rustfmt::skip]
const AMD_OPERATIONS: &[(u64, &str, &str)] = &[
    (1, "Referrer", "t"), (2, "Arg", "t."), (3, "TypeObject", "t"), (4, "Constant", "ta"), (5, "Convert", "t"),
    (6, "Reinterpret", "t"), (7, "BitOffset", "t"), (8, "ByteOffset", "t"), (9, "Composite", "t."), (10, "Extend", "."),
    (11, "Select", ""), (12, "AddrOf", "."), (13, "Deref", "t"), (14, "Read", ""), (15, "Add", ""), (16, "Sub", ""),
    (17, "Mul", ""), (18, "Div", ""), (19, "LShr", ""), (20, "Shl", ""), (21, "PushLane", "t"), (22, "Fragment", ".."),
    (23, "ZExt", "t"), (24, "SExt", "t"), (25, "AShr", ""), (26, "And", ""), (27, "Or", ""), (28, "Xor", ""),
    (29, "Mod", ""),
];

/// Fills `operands` with one operand for each field of a metadata record.
pub(super) fn decode(code: u64, fields: &[u64], operands: &mut Vec<Operand>) -> Result<()> {
    let flags = fields.first().copied().unwrap_or_default();
    let mut decoder = Decoder::new(fields, 0, operands);
    decoder.follow(layout(code, flags).ok_or_else(|| unknown("metadata"))?);
    while code == METADATA_EXPRESSION
        && let Some(operation) = decoder.plain()
    {
        let known = AMD_OPERATIONS.iter().find(|(number, ..)| *number == operation);
        let (_, _, operand_layout) = known.ok_or_else(|| unknown("debug expression"))?;
        decoder.follow(operand_layout);
    }
    decoder.finish("", "metadata")
}

pub(super) fn is_distinct(code: u64, fields: &[u64]) -> bool {
    code == METADATA_DISTINCT_NODE
        || (code != METADATA_NODE && fields.first().is_some_and(|flags| flags & IS_DISTINCT != 0))
}

/// What a metadata number stands for.
#[derive(Clone, Copy)]
pub(super) enum MetadataEntry<'m> {
    String(&'m [u8]),
    /// The code and fields of a node or of a wrapped value.
    Record(u64, &'m [u64]),
}

/// The metadata of a module or of one function.
#[derive(Default)]
pub(super) struct Metadata {
    /// The number of the first entry.
    first: u64,
    /// Each entry is a record's code and its range in `fields`, or [`METADATA_STRINGS`] and a string's range in `text`.
    entries: Vec<(u64, Range<usize>)>,
    fields: Vec<u64>,
    text: Vec<u8>,
    /// The named lists of nodes, such as `llvm.module.flags`.
    pub(super) named: Vec<(Vec<u8>, Vec<u64>)>,
    /// What is attached to each global, by the global's number: a kind, a node, the next kind, and so on.
    pub(super) attachments: HashMap<u64, Vec<u64>>,
}

impl Metadata {
    pub(super) fn starting_at(first: u64) -> Self {
        Self { first, ..Self::default() }
    }

    /// Adds the content of a metadata block.
    pub(super) fn read(&mut self, block: &Block<'_>, info: &BlockInfo) -> Result<()> {
        let mut name = Vec::new();
        block.reader(info).for_each_record(|record| {
            match (record.code, &*record.fields) {
                (METADATA_INDEX_OFFSET | METADATA_INDEX, _) => {}
                (METADATA_STRINGS, _) => self.add_strings(record)?,
                (METADATA_NAME, _) => name = record.bytes().collect(),
                (METADATA_NAMED_NODE, nodes) => self.named.push((mem::take(&mut name), nodes.to_vec())),
                (METADATA_GLOBAL_DECL_ATTACHMENT, [global, pairs @ ..]) => {
                    self.attachments.entry(*global).or_default().extend(pairs)
                }
                (code, fields) if layout(code, record.field(0)).is_some() => {
                    self.entries.push((code, self.fields.len()..self.fields.len() + fields.len()));
                    self.fields.extend(fields);
                }
                // An unknown record may or may not take a number, so no later number could be trusted.
                _ => return Err(unknown("metadata")),
            }
            Ok(())
        })
    }

    /// Adds the strings of a [`METADATA_STRINGS`] record. Its fields are the count of the strings and the offset of
    /// their text in the blob. The blob starts with the strings' lengths.
    fn add_strings(&mut self, record: &Record<'_>) -> Result<()> {
        let damaged = || Error::damaged("damaged bitcode: a metadata string lies outside its record");
        let start = usize::try_from(record.field(1)).map_err(|_| damaged())?;
        let (lengths, mut text) = record.blob.and_then(|blob| blob.split_at_checked(start)).ok_or_else(damaged)?;
        let mut lengths = Bits::new(lengths, 0);
        for _ in 0..record.field(0) {
            let length = lengths.vbr(6).ok().and_then(|length| usize::try_from(length).ok());
            let string = length.and_then(|length| text.split_off(..length)).ok_or_else(damaged)?;
            self.entries.push((METADATA_STRINGS, self.text.len()..self.text.len() + string.len()));
            self.text.extend(string);
        }
        Ok(())
    }

    /// The next entry's number.
    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub(super) fn get(&self, number: u64) -> Result<MetadataEntry<'_>> {
        let index = number.checked_sub(self.first).ok_or_else(|| missing("metadata"))?;
        Ok(match entry(&self.entries, index, "metadata")?.clone() {
            (METADATA_STRINGS, range) => MetadataEntry::String(&self.text[range]),
            (code, range) => MetadataEntry::Record(code, &self.fields[range]),
        })
    }

    /// One field of the node with this number, if the node has this record code.
    pub(super) fn field(&self, number: u64, code: u64, index: usize) -> Option<u64> {
        self.fields_of(number, code)?.get(index).copied()
    }

    /// The fields of the node with this number, if the node has this record code.
    pub(super) fn fields_of(&self, number: u64, code: u64) -> Option<&[u64]> {
        match self.get(number) {
            Ok(MetadataEntry::Record(actual_code, fields)) if actual_code == code => Some(fields),
            _ => None,
        }
    }
}
