//! A module's flags, which the named metadata `llvm.module.flags` lists.
//!
//! Each flag is a node of a behaviour, a key and a value. The behaviour (LLVM's `Module::ModFlagBehavior`) tells the
//! linker what to do when two modules have the same key.
//!
//! A [`Graph`] is a parsed module, with the references between its globals. An incremental link compares the
//! [`Graph::flags`] of its inputs, because LLVM would miss a conflict between modules that it never merges. The
//! *allowance* limits how many bytes a damaged file can make fatlink copy.

use super::{
    Graph,
    metadata::{METADATA_NODE, METADATA_VALUE, MetadataEntry},
};
use crate::base::Result;

const BEHAVIOUR_ERROR: u64 = 1;
const BEHAVIOUR_OVERRIDE: u64 = 4;
/// The behaviours under which the linker rejects two different values.
const STRICT_BEHAVIOURS: [u64; 2] = [BEHAVIOUR_ERROR, BEHAVIOUR_OVERRIDE];

/// One of the three operands of a flag's node.
#[derive(PartialEq, Eq, Hash)]
enum FlagOperand {
    Number(u64),
    Text(Vec<u8>),
    /// Any other metadata. All such operands count as equal.
    Other,
}

/// One module flag.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Flag {
    pub(crate) key: Vec<u8>,
    behaviour: u64,
    value: FlagOperand,
}

impl Flag {
    /// Whether two flags of one key can be merged.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.behaviour == other.behaviour && (self.value == other.value || !STRICT_BEHAVIOURS.contains(&self.behaviour))
    }
}

impl Graph<'_> {
    /// The module's flags. A node that lacks a number for its behaviour or a string for its key is left out.
    pub(crate) fn flags(&self) -> Result<Vec<Flag>> {
        let metadata = &self.tables()?.metadata;
        let mut allowance = self.module.allowance();
        let mut flags = Vec::new();
        let lists = metadata.named.iter().filter(|(name, _)| name == b"llvm.module.flags");
        for &node in lists.flat_map(|(_, nodes)| nodes) {
            let mut operand = |index| -> Result<FlagOperand> {
                let number = metadata.field(node, METADATA_NODE, index).and_then(|number| number.checked_sub(1));
                Ok(match number.map(|number| metadata.get(number)).transpose()? {
                    Some(MetadataEntry::String(text)) => FlagOperand::Text(allowance.count(text)?.to_vec()),
                    Some(MetadataEntry::Record(METADATA_VALUE, &[_, value])) => {
                        self.constants.integer(value).map_or(FlagOperand::Other, FlagOperand::Number)
                    }
                    _ => FlagOperand::Other,
                })
            };
            if let (FlagOperand::Number(behaviour), FlagOperand::Text(key), value) =
                (operand(0)?, operand(1)?, operand(2)?)
            {
                flags.push(Flag { key, behaviour, value });
            }
        }
        Ok(flags)
    }
}
