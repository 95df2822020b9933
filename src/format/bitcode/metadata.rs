//! Metadata, which has a numbering of its own: first the strings, which share one record, then one number for each
//! record that describes a value or a node. What only one function uses lies in its body, and is numbered on from the
//! module's. A node is either *distinct* or the same as any other with its content.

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

/// A type and a value.
pub(super) const VALUE: u64 = 2;
pub(super) const TUPLE: u64 = 3;
pub(super) const NAME: u64 = 4;
pub(super) const DISTINCT_TUPLE: u64 = 5;
/// The number and name of a kind of attachment.
pub(super) const KIND: u64 = 6;
pub(super) const LOCATION: u64 = 7;
/// The nodes of the list whose name came last.
pub(super) const NAMED_LIST: u64 = 10;
/// An instruction's index, unless it is about the function itself, and then pairs of a kind and a node.
pub(super) const ATTACHMENT: u64 = 11;
pub(super) const FILE: u64 = 16;
pub(super) const COMPILE_UNIT: u64 = 20;
pub(super) const SUBPROGRAM: u64 = 21;
pub(super) const STRINGS: u64 = 35;
/// A variable or declared function, and then pairs of a kind and a node.
pub(super) const GLOBAL_ATTACHMENT: u64 = 36;
const INDEX_OFFSET: u64 = 38;
const INDEX: u64 = 39;
/// The values of one function that a variable's location is worked out from.
pub(super) const ARGUMENT_LIST: u64 = 46;

// The other nodes of debug data, named after LLVM's `METADATA_*`.
const GENERIC_DEBUG: u64 = 12;
const SUBRANGE: u64 = 13;
const ENUMERATOR: u64 = 14;
const BASIC_TYPE: u64 = 15;
const DERIVED_TYPE: u64 = 17;
const COMPOSITE_TYPE: u64 = 18;
const SUBROUTINE_TYPE: u64 = 19;
const LEXICAL_BLOCK: u64 = 22;
const LEXICAL_BLOCK_FILE: u64 = 23;
const NAMESPACE: u64 = 24;
const TEMPLATE_TYPE: u64 = 25;
const TEMPLATE_VALUE: u64 = 26;
const GLOBAL_VARIABLE: u64 = 27;
const LOCAL_VARIABLE: u64 = 28;
const EXPRESSION: u64 = 29;
const IMPORTED_ENTITY: u64 = 31;
const MODULE: u64 = 32;
const MACRO: u64 = 33;
const MACRO_FILE: u64 = 34;
const GLOBAL_VARIABLE_EXPRESSION: u64 = 37;
const LABEL: u64 = 40;
const STRING_TYPE: u64 = 41;
const COMMON_BLOCK: u64 = 44;
const GENERIC_SUBRANGE: u64 = 45;
const ASSIGN_ID: u64 = 47;
const SUBRANGE_TYPE: u64 = 48;

/// Since LLVM 21, this flag says that a type's size and offset are metadata. A composite type has the next bit for it.
const SIZE_IS_METADATA: u64 = 2;
/// The version of an expression that is a list of DWARF's operations.
const DWARF_EXPRESSION: u64 = 3;
/// The version of an expression in AMD's fork of LLVM that is a list of typed operations.
const AMD_EXPRESSION: u64 = 16;

/// The first field of a debug node holds flags: bit 0 for a distinct node, and above it those for the record's version.
///
/// AMD's fork adds a memory space to derived types and to variables. It is a plain number, at or near the end.
fn layout(code: u64, flags: u64) -> Option<&'static str> {
    let has_plain_size = flags & SIZE_IS_METADATA == 0;
    Some(match code {
        VALUE => "ta",
        TUPLE | DISTINCT_TUPLE => "*m",
        LOCATION => "...Mm...",
        FILE => ".mm.mm",
        COMPILE_UNIT => "..mm.m.m.mmmmm.m....mm..",
        SUBPROGRAM => ".mmmm.m.m...mmmm.mmm.",
        ARGUMENT_LIST => "*M",
        GENERIC_DEBUG => "...*m",
        SUBRANGE | GENERIC_SUBRANGE => ".mmmm",
        ENUMERATOR => "..m*.",
        BASIC_TYPE if has_plain_size => "..m......m.m",
        BASIC_TYPE => "..mm.....m.m",
        DERIVED_TYPE if has_plain_size => "..mm.mm....m.m..",
        DERIVED_TYPE => "..mm.mmm.m.m.m..",
        COMPOSITE_TYPE if flags & SIZE_IS_METADATA << 1 == 0 => "..mm.mm....m.mmmmmmmmm.m.m",
        COMPOSITE_TYPE => "..mm.mmm.m.m.mmmmmmmmm.m.m",
        SUBROUTINE_TYPE => "..m.",
        LEXICAL_BLOCK => ".mm..",
        LEXICAL_BLOCK_FILE | TEMPLATE_TYPE => ".mm.",
        NAMESPACE | GLOBAL_VARIABLE_EXPRESSION => ".mm",
        TEMPLATE_VALUE => "..mm.m",
        GLOBAL_VARIABLE => ".mmmm.m..mm.m.",
        LOCAL_VARIABLE => ".mmm.m...m.",
        EXPRESSION if flags >> 1 == DWARF_EXPRESSION => "*.",
        // Its operations follow, each with a layout of its own.
        EXPRESSION if flags >> 1 == AMD_EXPRESSION => ".",
        IMPORTED_ENTITY => "..mm.mmm",
        MODULE => ".mmmmmm..",
        MACRO | MACRO_FILE => "...mm",
        LABEL => ".mmm...",
        STRING_TYPE if has_plain_size => "..mmmm...m",
        STRING_TYPE => "..mmmmm..m",
        COMMON_BLOCK => ".mmmm.",
        ASSIGN_ID => ".",
        SUBRANGE_TYPE if !has_plain_size => ".mm.mm..mmmmm",
        _ => return None,
    })
}

/// The operations of AMD's expressions, each with its number, its name after `DIOp` and the layout of its operands.
#[rustfmt::skip]
const AMD_OPERATIONS: &[(u64, &str, &str)] = &[
    (1, "Referrer", "t"), (2, "Arg", "t."), (3, "TypeObject", "t"), (4, "Constant", "ta"), (5, "Convert", "t"),
    (6, "Reinterpret", "t"), (7, "BitOffset", "t"), (8, "ByteOffset", "t"), (9, "Composite", "t."), (10, "Extend", "."),
    (11, "Select", ""), (12, "AddrOf", "."), (13, "Deref", "t"), (14, "Read", ""), (15, "Add", ""), (16, "Sub", ""),
    (17, "Mul", ""), (18, "Div", ""), (19, "LShr", ""), (20, "Shl", ""), (21, "PushLane", "t"), (22, "Fragment", ".."),
    (23, "ZExt", "t"), (24, "SExt", "t"), (25, "AShr", ""), (26, "And", ""), (27, "Or", ""), (28, "Xor", ""),
    (29, "Mod", ""),
];

pub(super) fn decode(code: u64, fields: &[u64], operands: &mut Vec<Operand>) -> Result<()> {
    let flags = fields.first().copied().unwrap_or_default();
    let mut decoder = Decoder::new(fields, 0, operands);
    decoder.follow(layout(code, flags).ok_or_else(|| unknown("metadata"))?);
    while code == EXPRESSION
        && let Some(operation) = decoder.plain()
    {
        let known = AMD_OPERATIONS.iter().find(|(number, ..)| *number == operation);
        decoder.follow(known.ok_or_else(|| unknown("debug expression"))?.2);
    }
    decoder.finish("", "metadata")
}

pub(super) fn is_distinct(code: u64, fields: &[u64]) -> bool {
    code == DISTINCT_TUPLE || (code != TUPLE && fields.first().is_some_and(|flags| flags & 1 == 1))
}

#[derive(Clone, Copy)]
pub(super) enum Entry<'m> {
    String(&'m [u8]),
    Record(u64, &'m [u64]),
}

/// The metadata of a module or of one function.
#[derive(Default)]
pub(super) struct Metadata {
    first: u64,
    /// A record's code and place in `fields`, or [`STRINGS`] and a place in `text`.
    entries: Vec<(u64, Range<usize>)>,
    fields: Vec<u64>,
    text: Vec<u8>,
    /// Lists of nodes, such as `llvm.module.flags`.
    pub(super) named: Vec<(Vec<u8>, Vec<u64>)>,
    /// Pairs of a kind and a node, by the number of a global.
    pub(super) attachments: HashMap<u64, Vec<u64>>,
}

impl Metadata {
    pub(super) fn starting_at(first: u64) -> Self {
        Self { first, ..Self::default() }
    }

    pub(super) fn read(&mut self, block: &Block<'_>, info: &BlockInfo) -> Result<()> {
        let mut name = Vec::new();
        block.reader(info).for_each_record(|record| {
            match (record.code, &*record.fields) {
                (INDEX_OFFSET | INDEX, _) => {}
                (STRINGS, _) => self.add_strings(record)?,
                (NAME, _) => name = record.bytes().collect(),
                (NAMED_LIST, nodes) => self.named.push((mem::take(&mut name), nodes.to_vec())),
                (GLOBAL_ATTACHMENT, [global, pairs @ ..]) => self.attachments.entry(*global).or_default().extend(pairs),
                (code, fields) if layout(code, record.field(0)).is_some() => {
                    self.entries.push((code, self.fields.len()..self.fields.len() + fields.len()));
                    self.fields.extend(fields);
                }
                // It may or may not take a number.
                _ => return Err(unknown("metadata")),
            }
            Ok(())
        })
    }

    /// The fields are a count and where the text starts in the blob. Before it lie the lengths.
    fn add_strings(&mut self, record: &Record<'_>) -> Result<()> {
        let damaged = || Error::damaged("damaged bitcode: a metadata string lies outside its record");
        let start = usize::try_from(record.field(1)).map_err(|_| damaged())?;
        let (lengths, mut text) = record.blob.and_then(|blob| blob.split_at_checked(start)).ok_or_else(damaged)?;
        let mut lengths = Bits::new(lengths, 0);
        for _ in 0..record.field(0) {
            let length = lengths.vbr(6).ok().and_then(|length| usize::try_from(length).ok());
            let string = length.and_then(|length| text.split_off(..length)).ok_or_else(damaged)?;
            self.entries.push((STRINGS, self.text.len()..self.text.len() + string.len()));
            self.text.extend(string);
        }
        Ok(())
    }

    /// The next entry's number.
    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub(super) fn get(&self, number: u64) -> Result<Entry<'_>> {
        let index = number.checked_sub(self.first).ok_or_else(|| missing("metadata"))?;
        Ok(match entry(&self.entries, index, "metadata")?.clone() {
            (STRINGS, place) => Entry::String(&self.text[place]),
            (code, place) => Entry::Record(code, &self.fields[place]),
        })
    }

    /// A field of a node with this code.
    pub(super) fn field(&self, number: u64, code: u64, index: usize) -> Option<u64> {
        self.fields_of(number, code)?.get(index).copied()
    }

    pub(super) fn fields_of(&self, number: u64, code: u64) -> Option<&[u64]> {
        match self.get(number) {
            Ok(Entry::Record(found, fields)) if found == code => Some(fields),
            _ => None,
        }
    }
}
