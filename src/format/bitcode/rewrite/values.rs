//! The slice's types, attributes and constants. Each is numbered after those that it is built from.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;

use super::{
    super::{
        attributes,
        constants::{Constants, INTEGER, POISON},
        entry,
        layout::{Form, Operand},
        missing,
        stream::Array,
        types::POINTER,
    },
    Field, Numbering, Slice,
    function::Key,
    names,
};
use crate::base::Result;

#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Type<'s> {
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) name: &'s [u8],
    /// The old number of a structure that must not be merged with one like it.
    identity: Option<u64>,
}

/// Several functions may each have a record for one constant, so constants are compared by their content.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Constant<'s> {
    pub(super) of_type: u64,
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

#[derive(Default)]
pub(super) struct Values<'s> {
    pub(super) types: Numbering<Type<'s>>,
    pub(super) constants: Numbering<Constant<'s>>,
    pub(super) attribute_lists: Vec<Vec<u64>>,
    pub(super) attribute_groups: Vec<Vec<u64>>,
    // The new numbers, by the old ones.
    type_numbers: HashMap<u64, u64>,
    constant_numbers: HashMap<Key, u64>,
    list_numbers: HashMap<u64, u64>,
    group_numbers: HashMap<u64, u64>,
    /// The answers of [`Slice::has_globals_of`].
    is_complete: HashMap<Key, bool>,
}

impl<'s> Slice<'s> {
    pub(super) fn type_number(&mut self, old: u64) -> Result<u64> {
        if let Some(&number) = self.values.type_numbers.get(&old) {
            return Ok(number);
        }
        let (own, mut operands) = (self.graph.types.get(old)?, Vec::new());
        own.decode(&mut operands)?;
        let fields = self.nested(|slice| slice.numbers(&operands))?;
        // LLVM tells structures of one name apart again when it reads them.
        let name = if own.has_identity() { names::without_counter(&own.name) } else { &own.name };
        let identity = own.has_identity().then_some(old);
        let number = self.values.types.number(Type { code: own.code, fields, name, identity });
        self.values.type_numbers.insert(old, number);
        Ok(number)
    }

    pub(super) fn new_type(&mut self, code: u64, fields: Vec<u64>) -> u64 {
        self.values.types.number(Type { code, fields, ..Type::default() })
    }

    /// The number of the copy of one of the module's lists, counted from 1.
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

    /// Gives the list's number, counted from 1.
    pub(super) fn new_attribute_list(&mut self, groups: Vec<u64>) -> u64 {
        self.values.attribute_lists.push(groups);
        self.values.attribute_lists.len() as u64
    }

    /// The ID of the copy of one of the module's groups.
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

    /// Gives the group's ID, which `fields` lacks.
    pub(super) fn new_attribute_group(&mut self, fields: impl IntoIterator<Item = u64>) -> u64 {
        let id = self.values.attribute_groups.len() as u64 + 1;
        self.values.attribute_groups.push([id].into_iter().chain(fields).collect());
        id
    }

    /// Where a value lies if it is a constant, and what tells it from those of other functions.
    fn constants_with(&self, old: u64) -> (&Constants<'s>, Key) {
        let end = self.graph.constants.end();
        (if old < end { &self.graph.constants } else { &self.scope.constants }, self.scope.key(old, end))
    }

    pub(super) fn callee(&mut self, form: Form, old: u64) -> Result<Field> {
        match self.graph.constants.global(old) {
            Some(index) => Ok(Field::Value(form, self.globals.number(index, false)?)),
            None => self.value(form, old),
        }
    }

    pub(super) fn value(&mut self, form: Form, old: u64) -> Result<Field> {
        if let Some(index) = self.graph.constants.global(old) {
            return Ok(Field::Value(form, self.globals.number(index, true)?));
        }
        let (constants, key) = self.constants_with(old);
        let Some(own) = constants.get(old) else { return Ok(Field::Local(form, self.scope.local(old)?)) };
        if let Some(&number) = self.values.constant_numbers.get(&key) {
            return Ok(Field::Value(form, number));
        }
        let (code, of_type, content, mut operands) = (own.code, own.of_type, constants.array(old), Vec::new());
        own.decode(&mut operands)?;
        let (of_type, fields) = (self.type_number(of_type)?, self.nested(|slice| slice.numbers(&operands))?);
        let number = self.add_constant(Constant { of_type, code, fields, content: content.map(PackedArray) });
        self.values.constant_numbers.insert(key, number);
        Ok(Field::Value(form, number))
    }

    /// Whether the slice has all globals that the value is built from. Metadata may mention others.
    pub(super) fn has_globals_of(&mut self, old: u64) -> Result<bool> {
        if let Some(index) = self.graph.constants.global(old) {
            return Ok(self.globals.get(index).is_some());
        }
        let (constants, key) = self.constants_with(old);
        let Some(own) = constants.get(old) else { return Ok(true) };
        if let Some(&is_complete) = self.values.is_complete.get(&key) {
            return Ok(is_complete);
        }
        let (mut operands, mut is_complete) = (Vec::new(), true);
        own.decode(&mut operands)?;
        for value in operands.iter().filter_map(Operand::value) {
            is_complete &= self.nested(|slice| slice.has_globals_of(value))?;
        }
        self.values.is_complete.insert(key, is_complete);
        Ok(is_complete)
    }

    /// The type and number of the value that tells a debugger that a variable's location is not known.
    pub(super) fn unknown_location(&mut self) -> (u64, u64) {
        let pointer = self.new_type(POINTER, vec![0]);
        (pointer, self.poison(pointer))
    }

    pub(super) fn poison(&mut self, of_type: u64) -> u64 {
        self.new_constant(of_type, POISON, Vec::new())
    }

    pub(super) fn small_integer(&mut self, of_type: u64, value: u32) -> u64 {
        // The lowest bit is the sign.
        self.new_constant(of_type, INTEGER, vec![u64::from(value) << 1])
    }

    pub(super) fn new_constant(&mut self, of_type: u64, code: u64, fields: Vec<u64>) -> u64 {
        self.add_constant(Constant { of_type, code, fields, content: None })
    }

    fn add_constant(&mut self, constant: Constant<'s>) -> u64 {
        self.globals.count() + self.values.constants.number(constant)
    }
}
