//! The records of a module block: its target and its global values.
//!
//! Values are numbered in one sequence: first the variables, functions and aliases in the order of their records, then
//! the module's constants, and inside a function its arguments, constants and instructions. Function bodies are nested
//! blocks, in the order of the records of the functions that have one.

use std::borrow::Cow;

use super::{
    Global, Kind,
    stream::{BLOCK_INFO, Block, BlockInfo, Item, Record},
};
use crate::base::{Allowance, Error, Result};

const VERSION: u64 = 1;
const TRIPLE: u64 = 2;
const DATA_LAYOUT: u64 = 3;
pub(super) const ASSEMBLY: u64 = 4;
pub(super) const SECTION_NAME: u64 = 5;
pub(super) const SOURCE_NAME: u64 = 16;
/// The records that say something about the whole module, and refer to nothing.
pub(super) const HEADER_RECORDS: [u64; 5] = [VERSION, TRIPLE, DATA_LAYOUT, ASSEMBLY, SOURCE_NAME];
const COMDAT: u64 = 12;
pub(super) const SYMBOL_TABLE_OFFSET: u64 = 13;
pub(super) const HASH: u64 = 17;
/// Since LLVM 23, it lists the hashes by which ThinLTO knows the globals.
const GUID_LIST: u64 = 20;
/// The records that a slice can do without.
pub(super) const INDEX_RECORDS: [u64; 4] = [COMDAT, SYMBOL_TABLE_OFFSET, HASH, GUID_LIST];

/// Since LLVM 5, records name their value by a place in the string table.
const STRING_TABLE_VERSION: u64 = 2;

#[derive(Default)]
pub(crate) struct Module<'a> {
    pub(crate) triple: String,
    pub(crate) source_name: Vec<u8>,
    data_layout: Vec<u8>,
    /// What lies outside any function.
    pub(crate) assembly: Vec<u8>,
    pub(crate) sections: Vec<Vec<u8>>,
    /// Indexed by value number.
    pub(crate) globals: Vec<Global<'a>>,
    pub(super) block: Block<'a>,
    pub(super) block_info: BlockInfo,
    /// The nested blocks, unread and in file order.
    pub(super) blocks: Vec<Block<'a>>,
    /// With the string table.
    size: usize,
}

impl<'a> Module<'a> {
    pub(super) fn parse(block: Block<'a>, strings: &'a [u8]) -> Result<Self> {
        let mut module = Self { block, size: block.bytes().len() + strings.len(), ..Self::default() };
        let mut reader = block.reader(&module.block_info);
        let mut record = Record::default();
        while let Some(item) = reader.next(&mut record)? {
            match item {
                Item::Block(inner) if inner.id == BLOCK_INFO => module.block_info = BlockInfo::parse(&inner)?,
                Item::Block(inner) => module.blocks.push(inner),
                Item::Record => module.add(&record, strings)?,
            }
        }
        let mut allowance = module.allowance();
        module.globals.iter().try_for_each(|global| allowance.spend(global.name.len()))?;
        Ok(module)
    }

    /// For the names and constants that are copied out of it.
    pub(crate) fn allowance(&self) -> Allowance {
        Allowance::new(self.size, "bitcode")
    }

    fn add(&mut self, record: &Record<'_>, strings: &'a [u8]) -> Result<()> {
        match record.code {
            VERSION if record.field(0) < STRING_TABLE_VERSION => {
                return Err(Error::unsupported("bitcode from before LLVM 5 cannot be read").help("compile it again"));
            }
            TRIPLE => self.triple = String::from_utf8_lossy(&Vec::from_iter(record.bytes())).into_owned(),
            SOURCE_NAME => self.source_name = record.bytes().collect(),
            DATA_LAYOUT => self.data_layout = record.bytes().collect(),
            ASSEMBLY => self.assembly.extend(record.bytes()),
            SECTION_NAME => self.sections.push(record.bytes().collect()),
            code => self.globals.extend(Kind::of(code).map(|kind| Global::parse(kind, record, strings)).transpose()?),
        }
        Ok(())
    }

    pub(super) fn is_for_nvidia(&self) -> bool {
        self.triple.starts_with("nvptx")
    }

    pub(super) fn blocks(&self, id: u64) -> impl Iterator<Item = &Block<'a>> {
        self.blocks.iter().filter(move |block| block.id == id)
    }

    /// Calls `visit` for each record of the nested blocks with this ID.
    pub(super) fn records(&self, id: u64, mut visit: impl FnMut(&Record<'a>) -> Result<()>) -> Result<()> {
        self.blocks(id).try_for_each(|block| block.reader(&self.block_info).for_each_record(&mut visit))
    }

    pub(crate) fn global(&self, value: u64) -> Option<&Global<'a>> {
        self.globals.get(usize::try_from(value).ok()?)
    }

    /// The section that the source assigned the value to.
    pub(crate) fn section(&self, global: &Global<'_>) -> Option<&[u8]> {
        self.sections.get(usize::try_from(global.section.checked_sub(1)?).ok()?).map(Vec::as_slice)
    }

    /// The name that a linker knows the value by.
    pub(crate) fn symbol_name(&self, global: &Global<'a>) -> Cow<'a, [u8]> {
        let underscore = self.data_layout.split(|&byte| byte == b'-').any(|part| part == b"m:o" || part == b"m:x");
        match global.name {
            [1, verbatim @ ..] => Cow::Borrowed(verbatim),
            name if underscore => Cow::Owned([b"_", name].concat()),
            name => Cow::Borrowed(name),
        }
    }
}
