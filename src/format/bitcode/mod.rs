//! LLVM bitcode, read and written without LLVM.
//!
//! A file is the magic `BC C0 DE` and a run of top-level blocks: for each module an identification and the module
//! itself, then usually a symbol table made for linkers, and a string table that holds all global names. For Darwin a
//! 20-byte wrapper comes first. [`stream`] reads blocks and records, and [`module`] as much of their meaning as is
//! quick to get. [`graph`] reads the function bodies too, [`flow`] follows the values in one of them, and [`rewrite`]
//! writes a module that holds some of the definitions. They tell a record's fields apart by its [`layout`].

mod attributes;
mod bits;
mod body;
mod branches;
mod constants;
mod contents;
mod flags;
mod flow;
mod global;
mod graph;
mod instructions;
mod layout;
mod lto;
mod metadata;
pub(crate) mod module;
mod rewrite;
mod source_folder;
mod stream;
mod symbols;
mod tables;
#[cfg(test)]
pub(crate) mod tests;
mod types;
mod writer;

pub(crate) use self::{
    attributes::FunctionAttribute,
    branches::Dependence,
    contents::VariableContent,
    flags::Flag,
    flow::{AddressUse, Flow, FlowCall, Provenance},
    global::{Global, Kind, Linkage, Visibility},
    graph::{Graph, Node},
    lto::Optimisation,
    rewrite::{KeepList, Presence, Scaffold, Selection, SliceMember, StandIn},
};
use self::{
    bits::Bits,
    module::Module,
    stream::{Block, BlockInfo, Record},
};
use crate::base::{Cursor, Error, Result};

const MAGIC: &[u8] = b"BC\xc0\xde";
const WRAPPER_MAGIC: &[u8] = b"\xde\xc0\x17\x0b";

const MODULE_BLOCK: u64 = 8;
const ATTRIBUTE_LIST_BLOCK: u64 = 9;
const ATTRIBUTE_GROUP_BLOCK: u64 = 10;
const CONSTANTS_BLOCK: u64 = 11;
const FUNCTION_BLOCK: u64 = 12;
const IDENTIFICATION_BLOCK: u64 = 13;
const VALUE_NAME_BLOCK: u64 = 14;
const METADATA_BLOCK: u64 = 15;
const ATTACHMENT_BLOCK: u64 = 16;
const TYPE_BLOCK: u64 = 17;
const USE_LIST_BLOCK: u64 = 18;
const THIN_SUMMARY_BLOCK: u64 = 20;
const BUNDLE_TAG_BLOCK: u64 = 21;
const METADATA_KIND_BLOCK: u64 = 22;
const STRING_TABLE_BLOCK: u64 = 23;
const FULL_SUMMARY_BLOCK: u64 = 24;
const SYMBOL_TABLE_BLOCK: u64 = 25;
const SYNC_SCOPE_BLOCK: u64 = 26;

/// The identification and the two tables each start with a record of this code that holds their content.
const CONTENT_RECORD: u64 = 1;

pub(crate) fn is_bitcode(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) || bytes.starts_with(WRAPPER_MAGIC)
}

/// The top level of a bitcode file. Parsing it reads only the headers of a few blocks.
pub(crate) struct Bitcode<'a> {
    identification: Option<Block<'a>>,
    /// One, or two where ThinLTO has split a unit.
    modules: Vec<Block<'a>>,
    strings: &'a [u8],
    symbol_table: Option<&'a [u8]>,
    /// Where the file ends. A relocatable link may have appended another.
    len: usize,
}

impl<'a> Bitcode<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut bits = stream_of(bytes)?;
        if bits.split_off(MAGIC.len() as u64)?.rest() != MAGIC {
            return Err(Error::damaged("not LLVM bitcode"));
        }
        let mut file = Self { identification: None, modules: Vec::new(), strings: &[], symbol_table: None, len: 0 };
        // Only blocks occur at the top level, so anything else is padding or the next file.
        while bits.rest().first().is_some_and(|byte| byte & 3 == 1) {
            bits.fixed(2)?;
            let block = Block::locate(&mut bits)?;
            match block.id {
                IDENTIFICATION_BLOCK => file.identification = Some(block),
                MODULE_BLOCK => file.modules.push(block),
                STRING_TABLE_BLOCK => file.strings = content(&block)?.blob.unwrap_or_default(),
                SYMBOL_TABLE_BLOCK => file.symbol_table = content(&block)?.blob,
                _ => {}
            }
        }
        if file.modules.is_empty() {
            return Err(bits.damaged("it holds no module"));
        }
        if file.symbol_table.is_some() && file.strings.is_empty() {
            return Err(bits.damaged("cut short before its string table"));
        }
        file.len = bits.offset();
        Ok(file)
    }

    /// The LLVM that wrote the file, such as `LLVM22.1.8`.
    pub(crate) fn producer(&self) -> Option<String> {
        let record = content(&self.identification?).ok().filter(|record| record.code == CONTENT_RECORD)?;
        String::from_utf8(record.bytes().collect()).ok()
    }

    /// Empty for a module with no target.
    pub(crate) fn triple(&self) -> Result<String> {
        Ok(self.modules().next().transpose()?.map(|module| module.triple).unwrap_or_default())
    }

    pub(crate) fn modules(&self) -> impl Iterator<Item = Result<Module<'a>>> {
        self.modules.iter().map(|&block| Module::parse(block, self.strings))
    }
}

/// The files that a relocatable link has laid end to end in one section, each with its offset.
pub(crate) fn split(mut bytes: &[u8]) -> Result<Vec<(usize, &[u8])>> {
    let (mut files, mut offset) = (Vec::new(), 0);
    loop {
        let len = Bitcode::parse(bytes).map_err(|error| error.at(offset))?.len;
        let padding = bytes[len..].iter().take_while(|&&byte| byte == 0).count();
        if !is_bitcode(&bytes[len + padding..]) {
            files.push((offset, bytes));
            return Ok(files);
        }
        files.push((offset, &bytes[..len]));
        offset += len + padding;
        bytes = &bytes[len + padding..];
    }
}

fn stream_of(bytes: &[u8]) -> Result<Bits<'_>> {
    if !bytes.starts_with(WRAPPER_MAGIC) {
        return Ok(Bits::new(bytes, 0));
    }
    let mut header = Cursor::new(bytes, "bitcode wrapper").at(8)?;
    let (offset, size) = (header.u32()?, header.u32()?);
    let mut stream = header.at(offset.into())?;
    let origin = stream.position();
    stream.take(size.into())?;
    Ok(Bits::new(&bytes[..stream.position()], origin))
}

fn content<'a>(block: &Block<'a>) -> Result<Record<'a>> {
    let mut record = Record::default();
    block.reader(&BlockInfo::default()).next(&mut record)?;
    Ok(record)
}

/// A name in the string table.
fn string_at(strings: &[u8], offset: u64, size: u64) -> Result<&[u8]> {
    let name = Cursor::new(strings, "bitcode").at(offset).and_then(|mut name| name.take(size));
    name.map_err(|_| Error::damaged("damaged bitcode: a name lies outside the string table"))
}

fn unknown(what: &str) -> Error {
    Error::unsupported(format!("it has a kind of {what} that fatlink does not know"))
}

/// The entry of a table that a record refers to.
fn entry<'t, T>(table: &'t [T], number: u64, what: &str) -> Result<&'t T> {
    usize::try_from(number).ok().and_then(|index| table.get(index)).ok_or_else(|| missing(what))
}

fn missing(what: &str) -> Error {
    Error::damaged(format!("damaged bitcode: it refers to {what} that it lacks"))
}
