//! What a module's variables hold, in a form that can be compared across modules and builds.
//!
//! Types and constants name each other by numbers that any edit may shift, so each is reduced to a hash of its
//! structure.
//!
//! A [`Graph`] is a parsed module, with the references between its globals. An incremental link calls
//! [`Graph::contents`] to find equal constants, and to name local ones by what they hold. A variable's *placement* is
//! its address space, constness, alignment and thread-local mode. The *allowance* limits how many bytes a damaged file
//! can make fatlink copy.

use blake3::{Hash, Hasher};
use foldhash::HashMap;

use super::{
    Graph, Kind,
    constants::{CST_CODE_AGGREGATE, CST_CODE_CSTRING, CST_CODE_DATA},
    global::PLACEMENT,
    layout::Operand,
    types::TYPE_CODE_ARRAY,
};
use crate::base::Result;

/// How deeply types and aggregates are followed. What lies deeper is not hashed, which also ends a cycle in a damaged
/// file.
const MAX_DEPTH: u32 = 32;

/// What one variable holds. For a function, every field has its default.
#[derive(Clone, Default)]
pub(crate) struct VariableContent {
    /// The most bytes that the variable takes, or `None` for a type that only its target can measure.
    pub(crate) size: Option<u64>,
    pub(crate) is_array: bool,
    /// The hash of a local constant's type, placement and value, in which all addresses count as the same. Other
    /// globals have no hash.
    pub(crate) hash: Option<Hash>,
    /// Whether an equal hash means an equal constant, because the hash covers all of it and it has no section.
    pub(crate) is_plain: bool,
    /// The text of a local constant that is a C string.
    pub(crate) text: Vec<u8>,
}

/// The hash of a type or constant, and whether the hash covers all of it.
type Digest = (Hash, bool);

/// The digest of whatever is not hashed, such as an address.
const UNHASHED: Digest = (Hash::from_bytes([0; 32]), false);

/// Hashes the types and constants of one module, and remembers each result by its number.
struct Digests<'d> {
    graph: &'d Graph<'d>,
    type_digests: HashMap<u64, Digest>,
    value_digests: HashMap<u64, Digest>,
}

impl Graph<'_> {
    /// The content of each of the module's globals, in their order.
    pub(crate) fn contents(&self) -> Result<Vec<VariableContent>> {
        let extents = self.types.extents();
        let mut allowance = self.module.allowance();
        let mut digests = Digests { graph: self, type_digests: HashMap::default(), value_digests: HashMap::default() };
        let mut contents = Vec::new();
        for (global, record) in self.module.globals.iter().zip(&self.tables()?.globals) {
            let mut content = VariableContent::default();
            if global.kind == Kind::Variable {
                content.size = super::entry(&extents, global.value_type, "a type")?.map(|extent| extent.size);
                content.is_array = self.types.get(global.value_type)?.code == TYPE_CODE_ARRAY;
            }
            if global.is_constant
                && global.linkage.is_local()
                && let Some(value) = global.initializer
            {
                let (hash, is_plain) = digests.value_digest(value, 0)?;
                let mut hasher = Hasher::new_keyed(hash.as_bytes());
                for field in PLACEMENT {
                    hasher.update(&record.field(field).to_le_bytes());
                }
                content.hash = Some(hasher.finalize());
                content.is_plain = is_plain && global.section == 0;
                if self.constants.get(value).is_some_and(|constant| constant.code == CST_CODE_CSTRING) {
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
    fn type_digest(&mut self, id: u64, depth: u32) -> Result<Digest> {
        if let Some(&digest) = self.type_digests.get(&id) {
            return Ok(digest);
        }
        if depth == MAX_DEPTH {
            return Ok(UNHASHED);
        }
        let definition = self.graph.types.get(id)?;
        let mut operands = Vec::new();
        definition.decode(&mut operands)?;
        let digest = self.record_digest(Hasher::new(), definition.code, &operands, depth)?;
        self.type_digests.insert(id, digest);
        Ok(digest)
    }

    fn value_digest(&mut self, value: u64, depth: u32) -> Result<Digest> {
        let constants = &self.graph.constants;
        let Some(constant) = constants.get(value) else { return Ok(UNHASHED) };
        let is_hashable = constant.is_plain() || constant.code == CST_CODE_AGGREGATE;
        if !is_hashable || depth >= MAX_DEPTH {
            return Ok(UNHASHED);
        }
        if let Some(&digest) = self.value_digests.get(&value) {
            return Ok(digest);
        }
        let mut hasher = Hasher::new();
        let mut operands = Vec::new();
        match constants.array(value) {
            Some(table) if constant.code == CST_CODE_DATA => {
                for element in table.elements() {
                    hasher.update(&element?.to_le_bytes());
                }
            }
            Some(string) => _ = hasher.update(&string.bytes()?),
            None => constant.decode(&mut operands)?,
        }
        operands.push(Operand::Type(constant.type_id));
        let digest = self.record_digest(hasher, constant.code, &operands, depth)?;
        self.value_digests.insert(value, digest);
        Ok(digest)
    }

    /// Adds a record's operands and its code to `hasher`. A type or value counts by its digest, not by its number.
    fn record_digest(&mut self, mut hasher: Hasher, code: u64, operands: &[Operand], depth: u32) -> Result<Digest> {
        let mut is_plain = true;
        for &operand in operands.iter().chain([&Operand::Plain(code)]) {
            let (hash, is_covered) = match operand {
                Operand::Plain(number) => {
                    hasher.update(&number.to_le_bytes());
                    continue;
                }
                Operand::Type(id) => self.type_digest(id, depth + 1)?,
                Operand::Value(_, value) => self.value_digest(value, depth + 1)?,
                _ => UNHASHED,
            };
            hasher.update(hash.as_bytes());
            is_plain &= is_covered;
        }
        Ok((hasher.finalize(), is_plain))
    }
}
