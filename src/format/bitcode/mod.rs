//! LLVM bitcode, read and written without LLVM.
//!
//! A file is the magic `BC C0 DE` and a run of top-level blocks: for each module an identification and the module
//! itself, then usually a symbol table made for linkers, and a string table that holds all global names. For Darwin a
//! 20-byte wrapper comes first. The format is described at <https://llvm.org/docs/BitCodeFormat.html>, and the
//! constants for blocks and records have the names that LLVM's `LLVMBitCodes.h` gives them.
//!
//! [`stream`] reads blocks and records, and [`layout`] tells what each field of a record refers to. [`module`] reads a
//! module's target and globals, which is quick. [`graph`] reads the function bodies too, and [`flow`] follows the
//! values through one function. [`rewrite`] writes a *slice*: a new module that holds only some of the definitions.
//!
//! A *record* is a code and a list of numbers, its *fields*. [`Bitcode::parse`] is the way in, and finds a file's
//! top-level blocks.

mod address_flows;
mod attributes;
mod bits;
mod body;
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
    address_flows::address_flows,
    attributes::FunctionAttribute,
    contents::VariableContent,
    flags::Flag,
    flow::{AddressUse, Flow, Provenance},
    global::{Global, Kind, Linkage, Visibility},
    graph::{Graph, Node},
    lto::Optimisation,
    rewrite::{KeepList, Presence, Scaffold, Selection, SliceMember, StandIn},
};
use self::{
    bits::Bits,
    module::Module,
    stream::{Block, BlockInfo, ENTER_SUBBLOCK, Record, TOP_LEVEL_ID_WIDTH},
};
use crate::base::{Cursor, Error, Result};

const MAGIC: &[u8] = b"BC\xc0\xde";
const WRAPPER_MAGIC: &[u8] = b"\xde\xc0\x17\x0b";
/// Where Darwin's wrapper has the offset of the bitstream, which is followed by its size.
const WRAPPER_OFFSET_FIELD: u64 = 8;

const MODULE_BLOCK_ID: u64 = 8;
/// This block holds the lists of attributes that functions and calls name.
const PARAMATTR_BLOCK_ID: u64 = 9;
const PARAMATTR_GROUP_BLOCK_ID: u64 = 10;
const CONSTANTS_BLOCK_ID: u64 = 11;
const FUNCTION_BLOCK_ID: u64 = 12;
const IDENTIFICATION_BLOCK_ID: u64 = 13;
/// Inside a function, this block names its values. At the level of the module, it holds the offsets of the bodies.
const VALUE_SYMTAB_BLOCK_ID: u64 = 14;
const METADATA_BLOCK_ID: u64 = 15;
const METADATA_ATTACHMENT_ID: u64 = 16;
const TYPE_BLOCK_ID_NEW: u64 = 17;
const USELIST_BLOCK_ID: u64 = 18;
/// This block holds a module's summary for ThinLTO.
const GLOBALVAL_SUMMARY_BLOCK_ID: u64 = 20;
const OPERAND_BUNDLE_TAGS_BLOCK_ID: u64 = 21;
const METADATA_KIND_BLOCK_ID: u64 = 22;
const STRTAB_BLOCK_ID: u64 = 23;
const FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID: u64 = 24;
const SYMTAB_BLOCK_ID: u64 = 25;
const SYNC_SCOPE_NAMES_BLOCK_ID: u64 = 26;

/// The record of the identification block that names the producer.
const IDENTIFICATION_CODE_STRING: u64 = 1;
/// The record that holds the whole string table.
const STRTAB_BLOB: u64 = 1;

pub(crate) fn is_bitcode(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) || bytes.starts_with(WRAPPER_MAGIC)
}

/// The top level of a bitcode file. Parsing it reads only the headers of a few blocks.
pub(crate) struct Bitcode<'a> {
    identification: Option<Block<'a>>,
    /// The module blocks. A file has one, or two where ThinLTO has split a module.
    modules: Vec<Block<'a>>,
    /// The string table, in which the modules and the symbol table keep their names.
    strings: &'a [u8],
    symbol_table: Option<&'a [u8]>,
    /// Where the file ends. A relocatable link may have appended another.
    len: usize,
}

impl<'a> Bitcode<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut bits = bitstream_of(bytes)?;
        if bits.split_off(MAGIC.len() as u64)?.rest() != MAGIC {
            return Err(Error::damaged("not LLVM bitcode"));
        }
        let mut file = Self { identification: None, modules: Vec::new(), strings: &[], symbol_table: None, len: 0 };
        // Only blocks occur at the top level, so anything else is padding or the next file.
        let opens_block = |&byte: &u8| u64::from(byte) & ((1 << TOP_LEVEL_ID_WIDTH) - 1) == ENTER_SUBBLOCK;
        while bits.rest().first().is_some_and(opens_block) {
            bits.fixed(TOP_LEVEL_ID_WIDTH)?;
            let block = Block::locate(&mut bits)?;
            match block.id {
                IDENTIFICATION_BLOCK_ID => file.identification = Some(block),
                MODULE_BLOCK_ID => file.modules.push(block),
                STRTAB_BLOCK_ID => file.strings = first_record(&block)?.blob.unwrap_or_default(),
                SYMTAB_BLOCK_ID => file.symbol_table = first_record(&block)?.blob,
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
        let record =
            first_record(&self.identification?).ok().filter(|record| record.code == IDENTIFICATION_CODE_STRING)?;
        String::from_utf8(record.bytes().collect()).ok()
    }

    /// The target triple of the first module, which is empty if the module has no target.
    pub(crate) fn triple(&self) -> Result<String> {
        Ok(self.modules().next().transpose()?.map(|module| module.triple).unwrap_or_default())
    }

    pub(crate) fn modules(&self) -> impl Iterator<Item = Result<Module<'a>>> {
        self.modules.iter().map(|&block| Module::parse(block, self.strings))
    }
}

/// The files that a relocatable link has laid end to end in one section, each with its offset.
pub(crate) fn split(mut bytes: &[u8]) -> Result<Vec<(usize, &[u8])>> {
    let mut files = Vec::new();
    let mut offset = 0;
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

/// A cursor at the start of the bitstream, which lies inside Darwin's wrapper if the file has one.
fn bitstream_of(bytes: &[u8]) -> Result<Bits<'_>> {
    if !bytes.starts_with(WRAPPER_MAGIC) {
        return Ok(Bits::new(bytes, 0));
    }
    let mut header = Cursor::new(bytes, "bitcode wrapper").at(WRAPPER_OFFSET_FIELD)?;
    let (offset, size) = (header.u32()?, header.u32()?);
    let mut stream = header.at(offset.into())?;
    let origin = stream.position();
    stream.take(size.into())?;
    Ok(Bits::new(&bytes[..stream.position()], origin))
}

/// The first record of a block. The identification and the two tables have their whole content in it.
fn first_record<'a>(block: &Block<'a>) -> Result<Record<'a>> {
    let mut record = Record::default();
    block.reader(&BlockInfo::default()).next(&mut record)?;
    Ok(record)
}

/// A name in the string table.
fn string_at(strings: &[u8], offset: u64, size: u64) -> Result<&[u8]> {
    let name = Cursor::new(strings, "bitcode").at(offset).and_then(|mut name| name.take(size));
    name.map_err(|_| Error::damaged("damaged bitcode: a name lies outside the string table"))
}

/// The error for a construct that may be valid, but that fatlink cannot interpret.
fn unknown(what: &str) -> Error {
    Error::unsupported(format!("it has a kind of {what} that fatlink does not know"))
}

/// The entry of a table that a record refers to by its number. `what` names the entry in the error if there is none.
fn entry<'t, T>(table: &'t [T], number: u64, what: &str) -> Result<&'t T> {
    usize::try_from(number).ok().and_then(|index| table.get(index)).ok_or_else(|| missing(what))
}

/// The error for a reference to something that the file does not hold.
fn missing(what: &str) -> Error {
    Error::damaged(format!("damaged bitcode: it refers to {what} that it lacks"))
}
