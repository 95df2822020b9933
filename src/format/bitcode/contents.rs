//! What a module's variables hold, in a form that can be compared across modules and builds.
//!
//! Types and constants name each other by numbers that any edit may shift, so each is reduced to a hash of its
//! structure.

use blake3::{Hash, Hasher};
use foldhash::HashMap;

use super::{
    Graph, Kind,
    constants::{AGGREGATE, C_STRING, DATA},
    global::PLACEMENT,
    layout::Operand,
    types::ARRAY,
};
use crate::base::Result;

/// Deeper types and aggregates count as not plain, which also ends a cycle in a damaged file.
const MAX_DEPTH: u32 = 32;

/// What one variable holds. A function has the default.
#[derive(Clone, Default)]
pub(crate) struct VariableContent {
    /// The most bytes that it takes, or `None` for a type that only its target can measure.
    pub(crate) size: Option<u64>,
    pub(crate) is_array: bool,
    /// A local constant has a hash of its type, placement and value, in which all addresses count as the same.
    pub(crate) hash: Option<Hash>,
    /// Whether an equal hash means an equal constant, because it holds no address.
    pub(crate) is_plain: bool,
    /// The text of a local constant that is a C string.
    pub(crate) text: Vec<u8>,
}

/// A hash, and whether it covers everything.
type Digest = (Hash, bool);

const OPAQUE: Digest = (Hash::from_bytes([0; 32]), false);

struct Digests<'d> {
    graph: &'d Graph<'d>,
    of_types: HashMap<u64, Digest>,
    of_values: HashMap<u64, Digest>,
}

impl Graph<'_> {
    /// One for each of the module's globals.
    pub(crate) fn contents(&self) -> Result<Vec<VariableContent>> {
        let (extents, mut allowance) = (self.types.extents(), self.module.allowance());
        let mut digests = Digests { graph: self, of_types: HashMap::default(), of_values: HashMap::default() };
        let mut contents = Vec::new();
        for (global, record) in self.module.globals.iter().zip(&self.tables()?.globals) {
            let mut content = VariableContent::default();
            if global.kind == Kind::Variable {
                content.size = super::entry(&extents, global.value_type, "a type")?.map(|extent| extent.size);
                content.is_array = self.types.get(global.value_type)?.code == ARRAY;
            }
            if let Some(value) = global.initializer.filter(|_| global.is_constant && global.linkage.is_local()) {
                let (hash, is_plain) = digests.of_value(value, 0)?;
                let mut hasher = Hasher::new_keyed(hash.as_bytes());
                PLACEMENT.iter().for_each(|&field| _ = hasher.update(&record.field(field).to_le_bytes()));
                (content.hash, content.is_plain) = (Some(hasher.finalize()), is_plain && global.section == 0);
                if self.constants.get(value).is_some_and(|constant| constant.code == C_STRING) {
                    content.text = self.constants.bytes(value).unwrap_or_default().1;
                    allowance.spend(content.text.len())?;
                }
            }
            contents.push(content);
        }
        Ok(contents)
    }
}

impl Digests<'_> {
    fn of_type(&mut self, id: u64, depth: u32) -> Result<Digest> {
        if let Some(&digest) = self.of_types.get(&id).or((depth == MAX_DEPTH).then_some(&OPAQUE)) {
            return Ok(digest);
        }
        let (own, mut operands) = (self.graph.types.get(id)?, Vec::new());
        own.decode(&mut operands)?;
        let digest = self.of_record(Hasher::new(), own.code, &operands, depth)?;
        self.of_types.insert(id, digest);
        Ok(digest)
    }

    fn of_value(&mut self, value: u64, depth: u32) -> Result<Digest> {
        let constants = &self.graph.constants;
        let own = constants.get(value).filter(|own| depth < MAX_DEPTH && (own.is_plain() || own.code == AGGREGATE));
        let Some(own) = own else { return Ok(OPAQUE) };
        if let Some(&digest) = self.of_values.get(&value) {
            return Ok(digest);
        }
        let (mut hasher, mut operands) = (Hasher::new(), Vec::new());
        match constants.array(value) {
            Some(table) if own.code == DATA => {
                table
                    .elements()
                    .try_for_each(|element| element.map(|element| _ = hasher.update(&element.to_le_bytes())))?;
            }
            Some(string) => _ = hasher.update(&string.bytes()?),
            None => own.decode(&mut operands)?,
        }
        operands.push(Operand::Type(own.of_type));
        let digest = self.of_record(hasher, own.code, &operands, depth)?;
        self.of_values.insert(value, digest);
        Ok(digest)
    }

    fn of_record(&mut self, mut hasher: Hasher, code: u64, operands: &[Operand], depth: u32) -> Result<Digest> {
        let mut is_plain = true;
        for &operand in operands.iter().chain([&Operand::Plain(code)]) {
            let (hash, is_covered) = match operand {
                Operand::Plain(number) => {
                    hasher.update(&number.to_le_bytes());
                    continue;
                }
                Operand::Type(id) => self.of_type(id, depth + 1)?,
                Operand::Value(_, value) => self.of_value(value, depth + 1)?,
                _ => OPAQUE,
            };
            hasher.update(hash.as_bytes());
            is_plain &= is_covered;
        }
        Ok((hasher.finalize(), is_plain))
    }
}
