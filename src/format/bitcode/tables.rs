//! Reads the records, attributes and metadata of a bitcode module that its [`Graph`] does not need. A graph holds the
//! references between the module's globals. A *record* is a code and a list of numbers, its *fields*.
//!
//! These tables are read on first use, mainly to write a *slice*: a new module that holds some of the definitions. A
//! record or block that is not understood is an error, since a slice that lacked it might be wrong.

use foldhash::HashMap;

use super::{
    CONSTANTS_BLOCK_ID, FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID, FUNCTION_BLOCK_ID, GLOBALVAL_SUMMARY_BLOCK_ID, Graph,
    Kind, METADATA_BLOCK_ID, METADATA_KIND_BLOCK_ID, OPERAND_BUNDLE_TAGS_BLOCK_ID, PARAMATTR_BLOCK_ID,
    PARAMATTR_GROUP_BLOCK_ID, SYNC_SCOPE_NAMES_BLOCK_ID, TYPE_BLOCK_ID_NEW, USELIST_BLOCK_ID, VALUE_SYMTAB_BLOCK_ID,
    attributes,
    lto::HIDDEN_SUMMARY_BLOCK_ID,
    metadata::{self, Metadata},
    module::{DISPENSABLE_RECORDS, HEADER_RECORDS, MODULE_CODE_SECTIONNAME},
    stream::Record,
    unknown,
};
use crate::base::{Error, Result};

/// The record that names one tag of operand bundles.
pub(super) const OPERAND_BUNDLE_TAG: u64 = 1;
/// The record that names one synchronisation scope.
pub(super) const SYNC_SCOPE_NAME: u64 = 1;
/// This field of a function's record names its garbage collector, in a table that slices do not copy.
const FUNCTION_GC: usize = 10;

/// The module's tables, with the numbers that the file gives their entries.
#[derive(Default)]
pub(super) struct Tables {
    /// The records that describe the whole module, such as its triple.
    pub(super) header: Vec<Record<'static>>,
    /// The record of each global, indexed by value number.
    pub(super) globals: Vec<Record<'static>>,
    /// The IDs of the groups in each list of attributes.
    pub(super) attribute_lists: Vec<Vec<u64>>,
    /// The fields of each group of attributes, by the group's ID.
    pub(super) attribute_groups: HashMap<u64, Vec<u64>>,
    pub(super) metadata: Metadata,
    /// The name of each kind of metadata attachment, such as `dbg`, by its number.
    pub(super) attachment_kinds: HashMap<u64, Vec<u8>>,
    /// The name of each synchronisation scope, by its number.
    pub(super) sync_scopes: Vec<Vec<u8>>,
    /// The name of each tag of operand bundles, by its number.
    pub(super) bundle_tags: Vec<Vec<u8>>,
}

impl Graph<'_> {
    /// The module's tables, which the first call reads.
    pub(super) fn tables(&self) -> Result<&Tables> {
        self.tables.get_or_init(|| Tables::read(self)).as_ref().map_err(Clone::clone)
    }
}

impl Tables {
    fn read(graph: &Graph<'_>) -> Result<Self> {
        // Since LLVM 17, records have only grown at their ends, or say in their flags what has changed.
        if graph.types.has_typed_pointers() {
            return Err(Error::unsupported("it has the typed pointers of LLVM 16 and older"));
        }
        let module = &graph.module;
        let mut tables = Self::default();
        module.block.reader(&module.block_info).for_each_record(|record| tables.add_module_record(record))?;
        if tables.globals.len() != module.globals.len() {
            return Err(unknown("record"));
        }
        for block in &module.blocks {
            match block.id {
                // The graph has read these blocks already.
                TYPE_BLOCK_ID_NEW | CONSTANTS_BLOCK_ID | FUNCTION_BLOCK_ID => {}
                // These blocks describe the whole module, and LLVM can do without them.
                VALUE_SYMTAB_BLOCK_ID
                | USELIST_BLOCK_ID
                | GLOBALVAL_SUMMARY_BLOCK_ID
                | FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID
                | HIDDEN_SUMMARY_BLOCK_ID => {}
                METADATA_BLOCK_ID => tables.metadata.read(block, &module.block_info)?,
                id => {
                    block.reader(&module.block_info).for_each_record(|record| tables.add_nested_record(id, record))?
                }
            }
        }
        tables.metadata.named.sort();
        Ok(tables)
    }

    fn add_module_record(&mut self, record: &Record<'_>) -> Result<()> {
        let list = match (record.code, Kind::of(record.code)) {
            (_, Some(Kind::Function)) if record.field(FUNCTION_GC) != 0 => return Err(unknown("function")),
            (_, Some(_)) => &mut self.globals,
            (code, _) if HEADER_RECORDS.contains(&code) => &mut self.header,
            (code, _) if code == MODULE_CODE_SECTIONNAME || DISPENSABLE_RECORDS.contains(&code) => return Ok(()),
            _ => return Err(unknown("record")),
        };
        list.push(Record { code: record.code, fields: record.fields.clone(), ..Record::default() });
        Ok(())
    }

    fn add_nested_record(&mut self, block_id: u64, record: &Record<'_>) -> Result<()> {
        match (block_id, record.code) {
            (PARAMATTR_BLOCK_ID, attributes::PARAMATTR_CODE_ENTRY) => self.attribute_lists.push(record.fields.clone()),
            (PARAMATTR_GROUP_BLOCK_ID, attributes::PARAMATTR_GRP_CODE_ENTRY) => {
                self.attribute_groups.insert(record.field(0), record.fields.clone());
            }
            (METADATA_KIND_BLOCK_ID, metadata::METADATA_KIND) => {
                self.attachment_kinds.insert(record.field(0), record.bytes().skip(1).collect());
            }
            (SYNC_SCOPE_NAMES_BLOCK_ID, SYNC_SCOPE_NAME) => self.sync_scopes.push(record.bytes().collect()),
            (OPERAND_BUNDLE_TAGS_BLOCK_ID, OPERAND_BUNDLE_TAG) => self.bundle_tags.push(record.bytes().collect()),
            _ => return Err(unknown("record")),
        }
        Ok(())
    }
}
