//! Module flags: the metadata `llvm.module.flags` lists nodes of a behaviour, a key and a value. The behaviour tells the
//! linker what to do when two modules have the same key.

use super::{
    Graph,
    metadata::{Entry, TUPLE, VALUE},
};
use crate::base::Result;

/// "Error" and "Override", under which the linker rejects two values.
const STRICT_BEHAVIOURS: [u64; 2] = [1, 4];

#[derive(PartialEq, Eq, Hash)]
enum Value {
    Number(u64),
    Text(Vec<u8>),
    Other,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Flag {
    pub(crate) key: Vec<u8>,
    behaviour: u64,
    value: Value,
}

impl Flag {
    /// Whether two flags of one key can be merged.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.behaviour == other.behaviour && (self.value == other.value || !STRICT_BEHAVIOURS.contains(&self.behaviour))
    }
}

impl Graph<'_> {
    pub(crate) fn flags(&self) -> Result<Vec<Flag>> {
        let (metadata, mut allowance, mut flags) = (&self.tables()?.metadata, self.module.allowance(), Vec::new());
        for &node in metadata.named.iter().filter(|(name, _)| name == b"llvm.module.flags").flat_map(|(_, nodes)| nodes)
        {
            let mut operand = |place| -> Result<Value> {
                let number = metadata.field(node, TUPLE, place).and_then(|number| number.checked_sub(1));
                Ok(match number.map(|number| metadata.get(number)).transpose()? {
                    Some(Entry::String(text)) => Value::Text(allowance.count(text)?.to_vec()),
                    Some(Entry::Record(VALUE, &[_, value])) => {
                        self.constants.integer(value).map_or(Value::Other, Value::Number)
                    }
                    _ => Value::Other,
                })
            };
            if let (Value::Number(behaviour), Value::Text(key), value) = (operand(0)?, operand(1)?, operand(2)?) {
                flags.push(Flag { key, behaviour, value });
            }
        }
        Ok(flags)
    }
}
