//! Attributes. A function or a call names a list, and a list names groups.
//!
//! A group's record is its ID, what it applies to, and then its attributes. Each attribute starts with its form.

use super::{
    ATTRIBUTE_GROUP_BLOCK, Graph, entry,
    layout::{Decoder, Operand},
    missing,
    module::Module,
    unknown,
};
use crate::base::Result;

/// The code of the records in the block of lists.
pub(super) const LIST: u64 = 2;
/// The code of the records in the block of groups.
pub(super) const GROUP: u64 = 3;

/// A group that applies to this is about the function as a whole, and not about its result or a parameter.
pub(super) const WHOLE_FUNCTION: u64 = u32::MAX as u64;
/// The number of fields before a group's first attribute.
const GROUP_HEADER: usize = 2;

// The forms of attributes. Strings end in 0.
const KEY: u64 = 0;
const KEY_AND_NUMBER: u64 = 1;
const STRING: u64 = 3;
const STRING_PAIR: u64 = 4;
const KEY_WITHOUT_TYPE: u64 = 5;
const KEY_AND_TYPE: u64 = 6;
const KEY_AND_RANGE: u64 = 7;
const KEY_AND_RANGES: u64 = 8;

/// The attributes of a function that fatlink reads or sets, with their keys.
#[derive(Clone, Copy)]
pub(crate) enum FunctionAttribute {
    AlwaysInline = 2,
    Naked = 7,
    NoInline = 14,
    OptimizeNone = 37,
    NoRecurse = 48,
}

impl FunctionAttribute {
    pub(super) fn fields(self) -> [u64; 2] {
        [KEY, self as u64]
    }
}

/// Fills `operands` with one for each field of a group, and gives the fields of each of its attributes.
pub(super) fn decode_group<'f>(fields: &'f [u64], operands: &mut Vec<Operand>) -> Result<Vec<&'f [u64]>> {
    let string = |group: &mut Decoder<'_>| while group.plain().is_some_and(|character| character != 0) {};
    let mut attributes = Vec::new();
    let mut group = Decoder::new(fields, 0, operands);
    group.repeat(".", GROUP_HEADER as u64);
    loop {
        let start = fields.len() - group.rest().len();
        match group.plain() {
            None => return Ok(attributes),
            Some(KEY | KEY_WITHOUT_TYPE) => group.follow("."),
            Some(KEY_AND_NUMBER) => group.follow(".."),
            Some(STRING) => string(&mut group),
            Some(STRING_PAIR) => {
                string(&mut group);
                string(&mut group);
            }
            Some(KEY_AND_TYPE) => group.follow(".t"),
            Some(KEY_AND_RANGE) => {
                group.follow(".");
                group.ranges(1);
            }
            Some(KEY_AND_RANGES) => {
                group.follow(".");
                let count = group.plain().unwrap_or_default();
                group.ranges(count);
            }
            Some(_) => return Err(unknown("attribute")),
        }
        attributes.push(&fields[start..fields.len() - group.rest().len()]);
    }
}

pub(super) fn is_about_whole_function(group: &[u64]) -> bool {
    group.get(1) == Some(&WHOLE_FUNCTION)
}

/// Whether the attribute has a string for its key, as those have that describe the target.
pub(super) fn has_string_key(attribute: &[u64]) -> bool {
    matches!(attribute, [STRING | STRING_PAIR, ..])
}

/// The fields of an attribute such as `"target-cpu"="gfx90a"`.
pub(super) fn string_pair(key: &str, value: &str) -> Vec<u64> {
    let characters = [key, value].into_iter().flat_map(|text| text.bytes().chain([0]));
    [STRING_PAIR].into_iter().chain(characters.map(u64::from)).collect()
}

impl Graph<'_> {
    /// The IDs of the groups that a function's record names.
    pub(super) fn attribute_groups_of(&self, function: usize) -> Result<&[u64]> {
        match self.module.globals[function].attribute_list {
            Some(list) => Ok(entry(&self.tables()?.attribute_lists, list, "attributes")?),
            None => Ok(&[]),
        }
    }

    pub(super) fn attribute_group(&self, id: u64) -> Result<&[u64]> {
        Ok(self.tables()?.attribute_groups.get(&id).ok_or_else(|| missing("attributes"))?)
    }

    /// The fields of each attribute that is about the function as a whole.
    pub(super) fn function_attributes(&self, function: usize) -> Result<Vec<&[u64]>> {
        let mut attributes = Vec::new();
        for &id in self.attribute_groups_of(function)? {
            let group = self.attribute_group(id)?;
            if is_about_whole_function(group) {
                attributes.extend(decode_group(group, &mut Vec::new())?);
            }
        }
        Ok(attributes)
    }

    pub(crate) fn has_attribute(&self, function: usize, wanted: FunctionAttribute) -> Result<bool> {
        Ok(self.function_attributes(function)?.contains(&&wanted.fields()[..]))
    }
}

impl Module<'_> {
    /// The value of a string attribute such as `target-cpu`, if all functions that have it agree.
    pub(crate) fn function_attribute(&self, key: &[u8]) -> Result<Option<String>> {
        let mut values = Vec::new();
        self.records(ATTRIBUTE_GROUP_BLOCK, |record| {
            let attributes = decode_group(&record.fields, &mut Vec::new()).unwrap_or_default();
            values.extend(attributes.into_iter().find_map(|attribute| value_of(attribute, key)));
            Ok(())
        })?;
        values.dedup();
        Ok(values.pop().filter(|_| values.is_empty()))
    }
}

/// The value of an attribute that is a pair of strings, if the first of them is `key`.
fn value_of(attribute: &[u64], key: &[u8]) -> Option<String> {
    let characters: Vec<u8> = attribute.strip_prefix(&[STRING_PAIR])?.iter().map(|it| it.to_le_bytes()[0]).collect();
    let value = characters.strip_prefix(key)?.strip_prefix(b"\0")?.strip_suffix(b"\0")?;
    String::from_utf8(value.to_vec()).ok()
}
