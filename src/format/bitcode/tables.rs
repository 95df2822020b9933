//! The parts of a module that a slice is made from, beyond those that its graph holds.

use foldhash::HashMap;

use super::{
    ATTRIBUTE_GROUP_BLOCK, ATTRIBUTE_LIST_BLOCK, BUNDLE_TAG_BLOCK, CONSTANTS_BLOCK, FULL_SUMMARY_BLOCK, FUNCTION_BLOCK,
    Graph, Kind, METADATA_BLOCK, METADATA_KIND_BLOCK, SYNC_SCOPE_BLOCK, THIN_SUMMARY_BLOCK, TYPE_BLOCK, USE_LIST_BLOCK,
    VALUE_NAME_BLOCK, attributes,
    lto::HIDDEN_SUMMARY_BLOCK,
    metadata::{self, Metadata},
    module::{HEADER_RECORDS, INDEX_RECORDS, SECTION_NAME},
    stream::Record,
    unknown,
};
use crate::base::{Error, Result};

/// The code of the records that hold the name of a synchronisation scope or a bundle's tag.
pub(super) const NAME: u64 = 1;
/// In a function's record: its garbage collector, from a table that slices lack.
const COLLECTOR: usize = 10;

#[derive(Default)]
pub(super) struct Tables {
    pub(super) header: Vec<Record<'static>>,
    pub(super) globals: Vec<Record<'static>>,
    pub(super) attribute_lists: Vec<Vec<u64>>,
    /// By their IDs.
    pub(super) attribute_groups: HashMap<u64, Vec<u64>>,
    pub(super) metadata: Metadata,
    pub(super) attachment_kinds: HashMap<u64, Vec<u8>>,
    pub(super) sync_scopes: Vec<Vec<u8>>,
    pub(super) bundle_tags: Vec<Vec<u8>>,
}

impl Graph<'_> {
    pub(super) fn tables(&self) -> Result<&Tables> {
        self.tables.get_or_init(|| Tables::read(self)).as_ref().map_err(Clone::clone)
    }
}

impl Tables {
    fn read(graph: &Graph<'_>) -> Result<Self> {
        // Since then, records have only grown at their ends, or say in their flags what has changed.
        if graph.types.has_typed_pointers() {
            return Err(Error::unsupported("it has the typed pointers of LLVM 16 and older"));
        }
        let (module, mut tables) = (&graph.module, Self::default());
        module.block.reader(&module.block_info).for_each_record(|record| tables.add_module_record(record))?;
        if tables.globals.len() != module.globals.len() {
            return Err(unknown("record"));
        }
        for block in &module.blocks {
            match block.id {
                TYPE_BLOCK | CONSTANTS_BLOCK | FUNCTION_BLOCK => {}
                // These describe the whole module, and LLVM can do without them.
                VALUE_NAME_BLOCK | USE_LIST_BLOCK | THIN_SUMMARY_BLOCK | FULL_SUMMARY_BLOCK | HIDDEN_SUMMARY_BLOCK => {}
                METADATA_BLOCK => tables.metadata.read(block, &module.block_info)?,
                id => block.reader(&module.block_info).for_each_record(|record| tables.add(id, record))?,
            }
        }
        tables.metadata.named.sort();
        Ok(tables)
    }

    fn add_module_record(&mut self, record: &Record<'_>) -> Result<()> {
        let list = match (record.code, Kind::of(record.code)) {
            (_, Some(Kind::Function)) if record.field(COLLECTOR) != 0 => return Err(unknown("function")),
            (_, Some(_)) => &mut self.globals,
            (code, _) if HEADER_RECORDS.contains(&code) => &mut self.header,
            (code, _) if code == SECTION_NAME || INDEX_RECORDS.contains(&code) => return Ok(()),
            _ => return Err(unknown("record")),
        };
        list.push(Record { code: record.code, fields: record.fields.clone(), ..Record::default() });
        Ok(())
    }

    fn add(&mut self, block: u64, record: &Record<'_>) -> Result<()> {
        match (block, record.code) {
            (ATTRIBUTE_LIST_BLOCK, attributes::LIST) => self.attribute_lists.push(record.fields.clone()),
            (ATTRIBUTE_GROUP_BLOCK, attributes::GROUP) => {
                self.attribute_groups.insert(record.field(0), record.fields.clone());
            }
            (METADATA_KIND_BLOCK, metadata::KIND) => {
                self.attachment_kinds.insert(record.field(0), record.bytes().skip(1).collect());
            }
            (SYNC_SCOPE_BLOCK, NAME) => self.sync_scopes.push(record.bytes().collect()),
            (BUNDLE_TAG_BLOCK, NAME) => self.bundle_tags.push(record.bytes().collect()),
            _ => return Err(unknown("record")),
        }
        Ok(())
    }
}
