//! The records of a module block: its target and its global values.
//!
//! Values are numbered in one sequence: first the variables, functions and aliases in the order of their records, then
//! the module's constants, and inside a function its arguments, constants and instructions. Function bodies are nested
//! blocks, in the order of the records of the functions that have one.
//!
//! A *record* is a code and a list of numbers, its *fields*. [`Module::parse`] gets a module block and the file's
//! string table. It reads no function body, and so is quick enough to run on every input.

use std::borrow::Cow;

use super::{
    Global, Kind,
    stream::{BLOCKINFO_BLOCK_ID, Block, BlockInfo, BlockItem, Record},
};
use crate::base::{Error, ReadAllowance, Result};

const MODULE_CODE_VERSION: u64 = 1;
const MODULE_CODE_TRIPLE: u64 = 2;
const MODULE_CODE_DATALAYOUT: u64 = 3;
pub(super) const MODULE_CODE_ASM: u64 = 4;
pub(super) const MODULE_CODE_SECTIONNAME: u64 = 5;
pub(super) const MODULE_CODE_SOURCE_FILENAME: u64 = 16;
/// The records that say something about the whole module, and refer to nothing.
pub(super) const HEADER_RECORDS: [u64; 5] =
    [MODULE_CODE_VERSION, MODULE_CODE_TRIPLE, MODULE_CODE_DATALAYOUT, MODULE_CODE_ASM, MODULE_CODE_SOURCE_FILENAME];
const MODULE_CODE_COMDAT: u64 = 12;
/// This record holds the place in the file of the module's value symbol table.
pub(super) const MODULE_CODE_VSTOFFSET: u64 = 13;
pub(super) const MODULE_CODE_HASH: u64 = 17;
/// Since LLVM 23, this record lists the hashes by which ThinLTO knows the globals.
const MODULE_CODE_GUIDLIST: u64 = 20;
/// The records that [`super::rewrite`] leaves out when it writes a module with some of the definitions.
pub(super) const DISPENSABLE_RECORDS: [u64; 4] =
    [MODULE_CODE_COMDAT, MODULE_CODE_VSTOFFSET, MODULE_CODE_HASH, MODULE_CODE_GUIDLIST];

/// The version of the module format since LLVM 5, in which records name their value by a place in the string table.
const STRING_TABLE_VERSION: u64 = 2;

/// A module whose own records have been read, but whose nested blocks have only been located.
#[derive(Default)]
pub(crate) struct Module<'a> {
    pub(crate) triple: String,
    pub(crate) source_name: Vec<u8>,
    data_layout: Vec<u8>,
    /// The module-level assembly, which lies outside any function.
    pub(crate) assembly: Vec<u8>,
    /// The names of the sections that the globals are assigned to.
    pub(crate) sections: Vec<Vec<u8>>,
    /// The variables, functions and aliases, indexed by value number.
    pub(crate) globals: Vec<Global<'a>>,
    pub(super) block: Block<'a>,
    pub(super) block_info: BlockInfo,
    /// The nested blocks, unread and in file order.
    pub(super) blocks: Vec<Block<'a>>,
    /// The size in bytes of the module and its string table.
    size: usize,
}

impl<'a> Module<'a> {
    pub(super) fn parse(block: Block<'a>, strings: &'a [u8]) -> Result<Self> {
        let mut module = Self { block, size: block.bytes().len() + strings.len(), ..Self::default() };
        let mut reader = block.reader(&module.block_info);
        let mut record = Record::default();
        while let Some(item) = reader.next(&mut record)? {
            match item {
                BlockItem::Block(inner) if inner.id == BLOCKINFO_BLOCK_ID => {
                    module.block_info = BlockInfo::parse(&inner)?
                }
                BlockItem::Block(inner) => module.blocks.push(inner),
                BlockItem::Record => module.add_record(&record, strings)?,
            }
        }
        let mut allowance = module.allowance();
        module.globals.iter().try_for_each(|global| allowance.spend(global.name.len()))?;
        Ok(module)
    }

    /// A limit, in proportion to the module's size, on the names and constants that are copied out of it.
    pub(crate) fn allowance(&self) -> ReadAllowance {
        ReadAllowance::new(self.size, "bitcode")
    }

    fn add_record(&mut self, record: &Record<'_>, strings: &'a [u8]) -> Result<()> {
        match record.code {
            MODULE_CODE_VERSION if record.field(0) < STRING_TABLE_VERSION => {
                return Err(Error::unsupported("bitcode from before LLVM 5 cannot be read").help("compile it again"));
            }
            MODULE_CODE_TRIPLE => self.triple = String::from_utf8_lossy(&Vec::from_iter(record.bytes())).into_owned(),
            MODULE_CODE_SOURCE_FILENAME => self.source_name = record.bytes().collect(),
            MODULE_CODE_DATALAYOUT => self.data_layout = record.bytes().collect(),
            MODULE_CODE_ASM => self.assembly.extend(record.bytes()),
            MODULE_CODE_SECTIONNAME => self.sections.push(record.bytes().collect()),
            code => {
                if let Some(kind) = Kind::of(code) {
                    self.globals.push(Global::parse(kind, record, strings)?);
                }
            }
        }
        Ok(())
    }

    pub(super) fn is_for_nvidia(&self) -> bool {
        self.triple.starts_with("nvptx")
    }

    /// The nested blocks with this ID.
    pub(super) fn blocks(&self, id: u64) -> impl Iterator<Item = &Block<'a>> {
        self.blocks.iter().filter(move |block| block.id == id)
    }

    /// Calls `visit` for each record of the nested blocks with this ID.
    pub(super) fn records(&self, id: u64, mut visit: impl FnMut(&Record<'a>) -> Result<()>) -> Result<()> {
        self.blocks(id).try_for_each(|block| block.reader(&self.block_info).for_each_record(&mut visit))
    }

    /// The global with this value number, or `None` if the number is that of another kind of value.
    pub(crate) fn global(&self, value: u64) -> Option<&Global<'a>> {
        self.globals.get(usize::try_from(value).ok()?)
    }

    /// The name of the section that the source assigned the global to.
    pub(crate) fn section(&self, global: &Global<'_>) -> Option<&[u8]> {
        self.sections.get(usize::try_from(global.section.checked_sub(1)?).ok()?).map(Vec::as_slice)
    }

    /// The name that a linker knows the global by.
    pub(crate) fn symbol_name(&self, global: &Global<'a>) -> Cow<'a, [u8]> {
        // The manglings of Mach-O (`m:o`) and of COFF for 32-bit x86 (`m:x`) put an underscore before each name.
        let adds_underscore = self.data_layout.split(|&byte| byte == b'-').any(|part| part == b"m:o" || part == b"m:x");
        match global.name {
            // A leading byte of 1 tells LLVM not to mangle the name.
            [1, verbatim @ ..] => Cow::Borrowed(verbatim),
            name if adds_underscore => Cow::Owned([b"_", name].concat()),
            name => Cow::Borrowed(name),
        }
    }
}
