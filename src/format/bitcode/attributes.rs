//! The attributes of functions, results and parameters, such as `noinline` or `"target-cpu"="gfx90a"`.
//!
//! A function or a call names a *list* of attributes, and a list names *groups*. A group's record holds its ID, what it
//! applies to, and then its attributes. Each attribute starts with a field that gives its form. Its key is either one
//! of LLVM's `ATTR_KIND_*` numbers or a string.
//!
//! A *record* is a code and a list of numbers, its *fields*. A [`Graph`] is a parsed module, with the references
//! between its globals. The methods here look its functions' attributes up, and build the fields of new attributes for
//! the bitcode writer.

use std::collections::BTreeSet;

use super::{
    Graph, PARAMATTR_GROUP_BLOCK_ID, entry,
    layout::{Decoder, Operand},
    missing,
    module::Module,
    unknown,
};
use crate::base::Result;

/// The code of the records in the block of lists.
pub(super) const PARAMATTR_CODE_ENTRY: u64 = 2;
/// The code of the records in the block of groups.
pub(super) const PARAMATTR_GRP_CODE_ENTRY: u64 = 3;

/// In a group's second field, this index says that the group is about the function as a whole, and not about its result
/// or a parameter.
pub(super) const FUNCTION_INDEX: u64 = u32::MAX as u64;
/// The number of fields before a group's first attribute.
const GROUP_HEADER: usize = 2;

// The forms of attributes. Strings end in 0.
const ENUM_ATTRIBUTE: u64 = 0;
const INT_ATTRIBUTE: u64 = 1;
const STRING_ATTRIBUTE: u64 = 3;
const STRING_ATTRIBUTE_WITH_VALUE: u64 = 4;
const TYPE_ATTRIBUTE_WITHOUT_TYPE: u64 = 5;
const TYPE_ATTRIBUTE: u64 = 6;
const CONSTANT_RANGE_ATTRIBUTE: u64 = 7;
const CONSTANT_RANGE_LIST_ATTRIBUTE: u64 = 8;

/// The key of `byval`, which makes a call copy the memory that its argument points at.
const ATTR_KIND_BY_VAL: u64 = 3;

/// The keys of the parameter attributes that state no range, and do not imply that a pointer is not null.
const UNBOUNDING_ATTRIBUTES: [u64; 13] = [
    1,   // align
    5,   // inreg
    9,   // noalias
    11,  // nocapture
    20,  // readnone
    21,  // readonly
    22,  // returned
    24,  // signext
    34,  // zeroext
    52,  // writeonly
    62,  // nofree
    68,  // noundef
    102, // captures
];

/// The attributes of a function that fatlink reads or sets. Each discriminant is the attribute's key.
#[derive(Clone, Copy)]
pub(crate) enum FunctionAttribute {
    /// `alwaysinline` (`ATTR_KIND_ALWAYS_INLINE`).
    AlwaysInline = 2,
    /// `naked` (`ATTR_KIND_NAKED`).
    Naked = 7,
    /// `noinline` (`ATTR_KIND_NO_INLINE`).
    NoInline = 14,
    /// `optnone` (`ATTR_KIND_OPTIMIZE_NONE`).
    OptimizeNone = 37,
    /// `norecurse` (`ATTR_KIND_NO_RECURSE`).
    NoRecurse = 48,
}

impl FunctionAttribute {
    /// The fields that store the attribute in a group.
    pub(super) fn fields(self) -> [u64; 2] {
        [ENUM_ATTRIBUTE, self as u64]
    }
}

/// Splits a group's record into the fields of each attribute, and fills `operands` with one operand for each field. In
/// the [layouts](super::layout) below, `.` stands for a field that is a plain number, and `t` for one that is a type.
pub(super) fn decode_group<'f>(fields: &'f [u64], operands: &mut Vec<Operand>) -> Result<Vec<&'f [u64]>> {
    let decode_string = |decoder: &mut Decoder<'_>| while decoder.plain().is_some_and(|character| character != 0) {};
    let mut attributes = Vec::new();
    let mut decoder = Decoder::new(fields, 0, operands);
    decoder.repeat(".", GROUP_HEADER as u64);
    loop {
        let start = fields.len() - decoder.rest().len();
        match decoder.plain() {
            None => return Ok(attributes),
            Some(ENUM_ATTRIBUTE | TYPE_ATTRIBUTE_WITHOUT_TYPE) => decoder.follow("."),
            Some(INT_ATTRIBUTE) => decoder.follow(".."),
            Some(STRING_ATTRIBUTE) => decode_string(&mut decoder),
            Some(STRING_ATTRIBUTE_WITH_VALUE) => {
                decode_string(&mut decoder);
                decode_string(&mut decoder);
            }
            Some(TYPE_ATTRIBUTE) => decoder.follow(".t"),
            Some(CONSTANT_RANGE_ATTRIBUTE) => {
                decoder.follow(".");
                decoder.ranges(1);
            }
            Some(CONSTANT_RANGE_LIST_ATTRIBUTE) => {
                decoder.follow(".");
                let count = decoder.plain().unwrap_or_default();
                decoder.ranges(count);
            }
            Some(_) => return Err(unknown("attribute")),
        }
        attributes.push(&fields[start..fields.len() - decoder.rest().len()]);
    }
}

pub(super) fn is_about_whole_function(group: &[u64]) -> bool {
    group.get(1) == Some(&FUNCTION_INDEX)
}

/// Whether a parameter's attribute may tell LLVM a range.
pub(super) fn may_bound(attribute: &[u64]) -> bool {
    has_string_key(attribute) || !attribute.get(1).is_some_and(|key| UNBOUNDING_ATTRIBUTES.contains(key))
}

/// Whether the attribute's key is a string, as it is for the attributes that describe the target.
pub(super) fn has_string_key(attribute: &[u64]) -> bool {
    matches!(attribute, [STRING_ATTRIBUTE | STRING_ATTRIBUTE_WITH_VALUE, ..])
}

/// The fields of an attribute such as `"target-cpu"="gfx90a"`.
pub(super) fn string_pair(key: &str, value: &str) -> Vec<u64> {
    let characters = [key, value].into_iter().flat_map(|text| text.bytes().chain([0]));
    [STRING_ATTRIBUTE_WITH_VALUE].into_iter().chain(characters.map(u64::from)).collect()
}

impl Graph<'_> {
    /// The IDs of the groups in the list that a function's record names.
    pub(super) fn attribute_groups_of(&self, function: usize) -> Result<&[u64]> {
        match self.module.globals[function].attribute_list {
            Some(list) => Ok(entry(&self.tables()?.attribute_lists, list, "attributes")?),
            None => Ok(&[]),
        }
    }

    /// The fields of the group with this ID.
    pub(super) fn attribute_group(&self, id: u64) -> Result<&[u64]> {
        Ok(self.tables()?.attribute_groups.get(&id).ok_or_else(|| missing("attributes"))?)
    }

    /// The fields of each attribute that is about the function as a whole.
    pub(super) fn function_attributes(&self, function: usize) -> Result<Vec<&[u64]>> {
        self.attributes_at(function, FUNCTION_INDEX)
    }

    /// The fields of each attribute of one parameter.
    pub(super) fn parameter_attributes(&self, function: usize, position: usize) -> Result<Vec<&[u64]>> {
        // The index 0 stands for the result.
        self.attributes_at(function, position as u64 + 1)
    }

    fn attributes_at(&self, function: usize, index: u64) -> Result<Vec<&[u64]>> {
        let attributes = self.all_attributes(function)?.into_iter();
        Ok(attributes.filter(|&(subject, _)| subject == index).map(|(_, attribute)| attribute).collect())
    }

    /// The fields of each attribute in the function's list, with the index that says what the attribute is about.
    fn all_attributes(&self, function: usize) -> Result<Vec<(u64, &[u64])>> {
        let mut attributes = Vec::new();
        for &id in self.attribute_groups_of(function)? {
            let group = self.attribute_group(id)?;
            let Some(&index) = group.get(1) else { continue };
            attributes.extend(decode_group(group, &mut Vec::new())?.into_iter().map(|attribute| (index, attribute)));
        }
        Ok(attributes)
    }

    /// The attributes of a function, its result and its parameters that hold no string or type, and so can be compared
    /// with another module's. Each comes with the index that says what it is about.
    pub(crate) fn plain_attributes(&self, function: usize) -> Result<BTreeSet<(u64, &[u64])>> {
        let mut attributes = self.all_attributes(function)?;
        attributes.retain(|(_, attribute)| matches!(attribute, [ENUM_ATTRIBUTE | INT_ATTRIBUTE, ..]));
        Ok(attributes.into_iter().collect())
    }

    /// Whether some parameter of the function is `byval`.
    pub(crate) fn takes_copy_of_memory(&self, function: usize) -> Result<bool> {
        let attributes = self.all_attributes(function)?;
        Ok(attributes.iter().any(|(_, attribute)| matches!(attribute, [TYPE_ATTRIBUTE, ATTR_KIND_BY_VAL, ..])))
    }

    pub(crate) fn has_attribute(&self, function: usize, wanted: FunctionAttribute) -> Result<bool> {
        Ok(self.function_attributes(function)?.contains(&&wanted.fields()[..]))
    }
}

impl Module<'_> {
    /// The value of a string attribute such as `target-cpu`, if all functions that have it agree.
    pub(crate) fn function_attribute(&self, key: &[u8]) -> Result<Option<String>> {
        let mut values = Vec::new();
        self.records(PARAMATTR_GROUP_BLOCK_ID, |record| {
            let attributes = decode_group(&record.fields, &mut Vec::new()).unwrap_or_default();
            if let Some(value) = attributes.into_iter().find_map(|attribute| value_of(attribute, key)) {
                values.push(value);
            }
            Ok(())
        })?;
        values.dedup();
        Ok(if values.len() == 1 { values.pop() } else { None })
    }
}

/// The value of an attribute that is a pair of strings, if the first of them is `key`.
fn value_of(attribute: &[u64], key: &[u8]) -> Option<String> {
    let fields = attribute.strip_prefix(&[STRING_ATTRIBUTE_WITH_VALUE])?;
    let characters: Vec<u8> = fields.iter().map(|field| field.to_le_bytes()[0]).collect();
    let value = characters.strip_prefix(key)?.strip_prefix(b"\0")?.strip_suffix(b"\0")?;
    String::from_utf8(value.to_vec()).ok()
}
