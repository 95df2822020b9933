//! Copies types, attributes and constants into a slice, a new module with some of another's definitions.
//!
//! Each is copied when it is first used, and is numbered after those that it is built from. An *old* number is one of
//! the original module.
//!
//! The code that copies globals, instructions and metadata calls these methods for each operand, and gets its new
//! number or a [`Field`] that will hold it. A [`Form`] says how a field stores its number: as it is, plus 1, or as a
//! distance. A function names a *list* of attributes, and a list names *groups* of them.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;

use super::{
    super::{
        attributes,
        constants::{CST_CODE_INTEGER, CST_CODE_POISON, Constants},
        entry,
        layout::{Form, Operand},
        missing,
        stream::Array,
        types::TYPE_CODE_OPAQUE_POINTER,
    },
    Field, Numbering, Slice,
    function::ScopedNumber,
    names,
};
use crate::base::Result;

/// A type of the slice, whose fields hold new numbers. Types that are equal share one number.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct SliceType<'s> {
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) name: &'s [u8],
    /// The old number of a structure that must not be merged with another of the same content.
    identity: Option<u64>,
}

/// A constant of the slice, whose fields hold new numbers. Constants are compared by their content, because several
/// functions may each have a record for the same one.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct SliceConstant<'s> {
    pub(super) type_id: u64,
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) content: Option<PackedArray<'s>>,
}

/// A string or table, which is copied straight from the module to the output.
pub(super) struct PackedArray<'s>(pub(super) Array<'s>);

impl PartialEq for PackedArray<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0.elements().map(Result::ok).eq(other.0.elements().map(Result::ok))
    }
}

impl Eq for PackedArray<'_> {}

impl Hash for PackedArray<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.elements().flatten().for_each(|element| state.write_u64(element));
    }
}

/// The types, constants and attributes that have been copied into the slice so far.
#[derive(Default)]
pub(super) struct SliceValues<'s> {
    pub(super) types: Numbering<SliceType<'s>>,
    pub(super) constants: Numbering<SliceConstant<'s>>,
    pub(super) attribute_lists: Vec<Vec<u64>>,
    pub(super) attribute_groups: Vec<Vec<u64>>,
    // Each of these four maps gives the new number for an old one.
    type_numbers: HashMap<u64, u64>,
    constant_numbers: HashMap<ScopedNumber, u64>,
    list_numbers: HashMap<u64, u64>,
    group_numbers: HashMap<u64, u64>,
    /// The answers of [`Slice::has_all_globals_of`].
    is_complete: HashMap<ScopedNumber, bool>,
}

impl<'s> Slice<'s> {
    /// The new number of one of the module's types, which is copied if the slice lacks it.
    pub(super) fn type_number(&mut self, old: u64) -> Result<u64> {
        if let Some(&number) = self.values.type_numbers.get(&old) {
            return Ok(number);
        }
        let definition = self.graph.types.get(old)?;
        let mut operands = Vec::new();
        definition.decode(&mut operands)?;
        let fields = self.nested(|slice| slice.numbers(&operands))?;
        // LLVM tells structures of one name apart again when it reads them.
        let name = if definition.has_identity() { names::without_counter(&definition.name) } else { &definition.name };
        let identity = definition.has_identity().then_some(old);
        let number = self.values.types.number(SliceType { code: definition.code, fields, name, identity });
        self.values.type_numbers.insert(old, number);
        Ok(number)
    }

    /// The number of the unnamed type with this record, which is added if the slice lacks it.
    pub(super) fn new_type(&mut self, code: u64, fields: Vec<u64>) -> u64 {
        self.values.types.number(SliceType { code, fields, ..SliceType::default() })
    }

    /// The number of the copy of one of the module's lists of attributes, counted from 1.
    pub(super) fn attribute_list(&mut self, old: u64) -> Result<u64> {
        if let Some(&number) = self.values.list_numbers.get(&old) {
            return Ok(number);
        }
        let groups = entry(&self.tables.attribute_lists, old, "attributes")?;
        let groups = groups.iter().map(|&group| self.attribute_group(group)).collect::<Result<_>>()?;
        let number = self.new_attribute_list(groups);
        self.values.list_numbers.insert(old, number);
        Ok(number)
    }

    /// Adds a list of the groups with these IDs, and returns its number, counted from 1.
    pub(super) fn new_attribute_list(&mut self, groups: Vec<u64>) -> u64 {
        self.values.attribute_lists.push(groups);
        self.values.attribute_lists.len() as u64
    }

    /// The ID of the copy of one of the module's groups of attributes.
    pub(super) fn attribute_group(&mut self, old: u64) -> Result<u64> {
        if let Some(&id) = self.values.group_numbers.get(&old) {
            return Ok(id);
        }
        let mut operands = Vec::new();
        attributes::decode_group(self.graph.attribute_group(old)?, &mut operands)?;
        let fields_after_id = self.numbers(operands.get(1..).ok_or_else(|| missing("attributes"))?)?;
        let id = self.new_attribute_group(fields_after_id);
        self.values.group_numbers.insert(old, id);
        Ok(id)
    }

    /// Adds a group of attributes, and returns its ID. `fields` is the group's record without the ID.
    pub(super) fn new_attribute_group(&mut self, fields: impl IntoIterator<Item = u64>) -> u64 {
        let id = self.values.attribute_groups.len() as u64 + 1;
        self.values.attribute_groups.push([id].into_iter().chain(fields).collect());
        id
    }

    /// The constants that would hold this old number, the module's or the current function's, and the number with its
    /// scope.
    fn constants_with(&self, old: u64) -> (&Constants<'s>, ScopedNumber) {
        let end = self.graph.constants.end();
        let constants = if old < end { &self.graph.constants } else { &self.scope.constants };
        (constants, self.scope.key(old, end))
    }

    /// The field for the value that a call calls. It differs from [`Self::value`] only for a function that the slice
    /// has twice: once to be called, and once to have its address taken.
    pub(super) fn callee(&mut self, form: Form, old: u64) -> Result<Field> {
        match self.graph.constants.global(old) {
            Some(index) => Ok(Field::Value(form, self.globals.number(index, false)?)),
            None => self.value(form, old),
        }
    }

    /// The field for the value with this old number. A constant is copied if the slice lacks it.
    pub(super) fn value(&mut self, form: Form, old: u64) -> Result<Field> {
        if let Some(index) = self.graph.constants.global(old) {
            return Ok(Field::Value(form, self.globals.number(index, true)?));
        }
        let (constants, key) = self.constants_with(old);
        let Some(constant) = constants.get(old) else { return Ok(Field::Local(form, self.scope.local(old)?)) };
        if let Some(&number) = self.values.constant_numbers.get(&key) {
            return Ok(Field::Value(form, number));
        }
        let code = constant.code;
        let old_type = constant.type_id;
        let content = constants.array(old);
        let mut operands = Vec::new();
        constant.decode(&mut operands)?;
        let type_id = self.type_number(old_type)?;
        let fields = self.nested(|slice| slice.numbers(&operands))?;
        let number = self.add_constant(SliceConstant { type_id, code, fields, content: content.map(PackedArray) });
        self.values.constant_numbers.insert(key, number);
        Ok(Field::Value(form, number))
    }

    /// Whether the slice has all globals that the value is built from. Only metadata may mention a global that it
    /// lacks.
    pub(super) fn has_all_globals_of(&mut self, old: u64) -> Result<bool> {
        if let Some(index) = self.graph.constants.global(old) {
            return Ok(self.globals.get(index).is_some());
        }
        let (constants, key) = self.constants_with(old);
        let Some(constant) = constants.get(old) else { return Ok(true) };
        if let Some(&is_complete) = self.values.is_complete.get(&key) {
            return Ok(is_complete);
        }
        let mut operands = Vec::new();
        constant.decode(&mut operands)?;
        let mut is_complete = true;
        for value in operands.iter().filter_map(Operand::value) {
            is_complete &= self.nested(|slice| slice.has_all_globals_of(value))?;
        }
        self.values.is_complete.insert(key, is_complete);
        Ok(is_complete)
    }

    /// The type and number of the value that tells a debugger that a variable's location is not known.
    pub(super) fn unknown_location(&mut self) -> (u64, u64) {
        let pointer = self.new_type(TYPE_CODE_OPAQUE_POINTER, vec![0]);
        (pointer, self.poison(pointer))
    }

    /// The value number of the constant `poison` of this type.
    pub(super) fn poison(&mut self, type_id: u64) -> u64 {
        self.new_constant(type_id, CST_CODE_POISON, Vec::new())
    }

    /// The value number of an integer constant of this type.
    pub(super) fn small_integer(&mut self, type_id: u64, value: u32) -> u64 {
        // The lowest bit is the sign.
        self.new_constant(type_id, CST_CODE_INTEGER, vec![u64::from(value) << 1])
    }

    /// The value number of the constant with this record, which is added if the slice lacks it.
    pub(super) fn new_constant(&mut self, type_id: u64, code: u64, fields: Vec<u64>) -> u64 {
        self.add_constant(SliceConstant { type_id, code, fields, content: None })
    }

    fn add_constant(&mut self, constant: SliceConstant<'s>) -> u64 {
        self.globals.count() + self.values.constants.number(constant)
    }
}
