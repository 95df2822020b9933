//! Where the values in one function come from, and what the function does with the addresses of globals.
//!
//! The answers tell what an optimiser could learn about the function if it saw more of the program. Finding them takes
//! a second reading of the body, so it is done only for the functions that a caller asks about.
//!
//! This file walks the body, and hands each record to three readers. [`addresses`] finds the uses of globals'
//! addresses. [`arguments`] finds what the function's parameters, its result and the arguments of its calls may be.
//! [`cost`] estimates its size.

mod addresses;
mod arguments;
mod branches;
mod cost;
mod provenance;
mod values;

use foldhash::HashMap;

use self::{
    addresses::AddressReader,
    arguments::{ArgumentFlow, ArgumentReader},
    cost::CostReader,
    values::{BodyRecord, FunctionValues},
};
pub(crate) use self::{addresses::AddressUse, provenance::Provenance};
use super::{
    CONSTANTS_BLOCK_ID, Graph, METADATA_ATTACHMENT_ID, METADATA_BLOCK_ID,
    constants::Constants,
    instructions,
    metadata::Metadata,
    missing,
    stream::{BlockItem, Record},
};
use crate::base::Result;

/// What [`Graph::flow`] finds out about one function.
pub(crate) struct Flow {
    /// The uses of each global's address, by the global's index. A direct call of the global does not count as a use.
    pub(crate) addresses: HashMap<usize, AddressUse>,
    /// The globals that the function loads from at a constant offset, and not as volatile memory.
    pub(crate) fixed_loads: Vec<usize>,
    /// The functions that the indirect calls can reach, if LLVM has listed them for every indirect call.
    pub(crate) indirect_callees: Option<Vec<usize>>,
    pub(crate) arguments: ArgumentFlow,
    /// A bound on the size that LLVM's cost model gives the function.
    pub(crate) highest_cost: u64,
}

impl Graph<'_> {
    /// The flow in the function with this index, which must have a body.
    pub(crate) fn flow(&self, function: usize) -> Result<Flow> {
        let body = self.bodies[function].ok_or_else(|| missing("a function's body"))?;
        let signature = self.module.globals[function].value_type;
        let parameter_count = self.types.signature(signature)?.parameters.len();
        let constants = Constants::starting_at(self.constants.end() + parameter_count as u64);
        let mut values = FunctionValues { graph: self, parameter_count, constants };
        let mut addresses = AddressReader::default();
        let mut arguments = ArgumentReader::new(self, function)?;
        let mut cost = CostReader::new(self.types.most_lanes(signature));
        let info = &self.module.block_info;
        let mut metadata = Metadata::starting_at(self.tables()?.metadata.end());
        let mut records = body.reader(info);
        let mut record = Record::default();
        let mut operands = Vec::new();
        let mut instruction_count = 0;
        let mut result_count = 0;
        while let Some(item) = records.next(&mut record)? {
            match item {
                BlockItem::Block(block) if block.id == CONSTANTS_BLOCK_ID => values.constants.read(&block, info)?,
                BlockItem::Block(block) if block.id == METADATA_BLOCK_ID => metadata.read(&block, info)?,
                BlockItem::Block(block) if block.id == METADATA_ATTACHMENT_ID => {
                    block.reader(info).for_each_record(|attachments| {
                        // A record of nothing but pairs of a kind and a node is about the function itself.
                        if let Some((&instruction, pairs)) = attachments.fields.split_first()
                            && pairs.len() % 2 == 0
                        {
                            for pair in pairs.chunks_exact(2) {
                                let kind = self.tables()?.attachment_kinds.get(&pair[0]).map(|name| &name[..]);
                                addresses.add_attachment(instruction, kind, pair[1]);
                                arguments.add_attachment(instruction, kind);
                            }
                        }
                        Ok(())
                    })?;
                }
                BlockItem::Block(_) => {}
                BlockItem::Record => {
                    let next_value = values.constants.end() + result_count;
                    let gives_value = instructions::decode(&record, next_value, &self.types, &mut operands)?;
                    let decoded = BodyRecord {
                        record: &record,
                        operands: &operands,
                        index: instruction_count,
                        next_value,
                        gives_value,
                    };
                    let loaded_global = addresses.add_record(&values, &decoded);
                    arguments.add_record(&values, &decoded, loaded_global);
                    cost.add_record(&values, &decoded);
                    instruction_count += u64::from(instructions::is_instruction(record.code));
                    result_count += u64::from(gives_value);
                }
            }
        }
        addresses.let_early_uses_escape(&values);
        Ok(Flow {
            indirect_callees: addresses.indirect_callees(self, &metadata),
            addresses: addresses.uses,
            fixed_loads: addresses.fixed_loads,
            arguments: arguments.finish(self, function)?,
            highest_cost: cost.finish(),
        })
    }
}
