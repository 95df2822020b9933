//! A copy of a module that does not tell in which folder its source lay.
//!
//! The source's name stands in a record of the module and in the table for linkers. Full LTO makes no use of it, since it
//! merges all modules into one with a name of its own. A shorter name moves all that follows, so the copy leaves out what
//! holds places in the file. LLVM works those out again when they are missing.

use bstr::ByteSlice;

use super::{
    Bitcode, CONTENT_RECORD, MODULE_BLOCK, STRING_TABLE_BLOCK, THIN_SUMMARY_BLOCK, VALUE_NAME_BLOCK,
    module::{HASH, SOURCE_NAME, SYMBOL_TABLE_OFFSET},
    stream::{Block, BlockInfo, Item, Record},
    writer::Writer,
};
use crate::base::Result;

impl Bitcode<'_> {
    /// A copy of `file`, which this was parsed from, whose source has its file name alone.
    ///
    /// Gives `None` if the source's path is relative, and for ThinLTO, which tells private symbols apart by that path.
    pub(crate) fn without_source_folder(&self, file: &[u8]) -> Result<Option<Vec<u8>>> {
        let is_followed_by_another = file.iter().skip(self.len).any(|&byte| byte != 0);
        let (&[module], false) = (&self.modules[..], is_followed_by_another) else { return Ok(None) };

        let mut out = Writer::file();
        self.identification.iter().for_each(|block| out.copy(block));
        let Some(path) = out.block(MODULE_BLOCK, |out| copy_module(&module, out))? else { return Ok(None) };
        // The table for linkers adds its own strings after all those of the module, and the path is among them.
        let end = self.symbol_table.and_then(|_| self.strings.rfind(&path)).unwrap_or(self.strings.len());
        out.block(STRING_TABLE_BLOCK, |out| out.blob(CONTENT_RECORD, &[], &self.strings[..end]));
        Ok(Some(out.into_bytes()))
    }
}

/// Gives the path that it has shortened, or `None` if the module must stay as it is.
fn copy_module(module: &Block<'_>, out: &mut Writer) -> Result<Option<Vec<u8>>> {
    let mut reader = module.reader(&BlockInfo::default());
    let mut record = Record::default();
    let mut shortened = None;
    while let Some(item) = reader.next(&mut record)? {
        match item {
            Item::Block(Block { id: THIN_SUMMARY_BLOCK, .. }) => return Ok(None),
            // At this level, the block holds only the places of the functions' bodies.
            Item::Block(Block { id: VALUE_NAME_BLOCK, .. }) => {}
            Item::Block(block) => out.copy(&block),
            Item::Record if record.blob.is_some() => return Ok(None),
            Item::Record if matches!(record.code, SYMBOL_TABLE_OFFSET | HASH) => {}
            Item::Record if record.code == SOURCE_NAME => {
                let path: Vec<u8> = record.bytes().collect();
                let Some(name) = file_name_if_absolute(&path) else { return Ok(None) };
                out.text(SOURCE_NAME, name);
                shortened = Some(path);
            }
            Item::Record => out.record(record.code, &record.fields),
        }
    }
    Ok(shortened)
}

/// The path is of the system that compiled the source, which need not be this one.
fn file_name_if_absolute(path: &[u8]) -> Option<&[u8]> {
    let is_absolute = matches!(path, [b'/' | b'\\', ..] | [_, b':', b'/' | b'\\', ..]);
    path.rsplit(|byte| b"/\\".contains(byte)).next().filter(|_| is_absolute)
}
