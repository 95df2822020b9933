//! Makes a copy of a bitcode file that does not tell in which folder its source lay.
//!
//! The source's path stands in a record of the module and in the symbol table for linkers. Full LTO makes no use of the
//! path, since it merges all modules into one with a name of its own. A shorter path moves all that follows it, so the
//! copy leaves out the records and tables that hold offsets in the file. LLVM works those out again when they are
//! missing.
//!
//! A device link calls [`Bitcode::without_source_folder`] on each bitcode input, so that its cache key is the same in
//! every checkout.

use bstr::ByteSlice;

use super::{
    Bitcode, GLOBALVAL_SUMMARY_BLOCK_ID, MODULE_BLOCK_ID, STRTAB_BLOB, STRTAB_BLOCK_ID, VALUE_SYMTAB_BLOCK_ID,
    module::{MODULE_CODE_HASH, MODULE_CODE_SOURCE_FILENAME, MODULE_CODE_VSTOFFSET},
    stream::{Block, BlockInfo, BlockItem, Record},
    writer::Writer,
};
use crate::base::Result;

impl Bitcode<'_> {
    /// A copy of `file`, which `self` was parsed from, in which the source's path is cut down to its file name.
    ///
    /// The result is `None` if the file must stay as it is. That is so if the path is relative, if the file holds
    /// several modules, or if it is for ThinLTO, which tells private symbols apart by the path.
    pub(crate) fn without_source_folder(&self, file: &[u8]) -> Result<Option<Vec<u8>>> {
        let is_followed_by_another = file.iter().skip(self.len).any(|&byte| byte != 0);
        if is_followed_by_another {
            return Ok(None);
        }
        let [module] = self.modules[..] else { return Ok(None) };

        let mut out = Writer::file();
        if let Some(identification) = &self.identification {
            out.copy(identification);
        }
        let Some(path) = out.block(MODULE_BLOCK_ID, |out| copy_module(&module, out))? else { return Ok(None) };
        // The table for linkers adds its own strings after all those of the module, and the path is among them.
        let path_start = if self.symbol_table.is_some() { self.strings.rfind(&path) } else { None };
        let end = path_start.unwrap_or(self.strings.len());
        out.block(STRTAB_BLOCK_ID, |out| out.blob(STRTAB_BLOB, &[], &self.strings[..end]));
        Ok(Some(out.into_bytes()))
    }
}

/// Copies the module's content with a shortened source path. It returns the original path, or `None` if the module must
/// stay as it is, and `out` is then of no use.
fn copy_module(module: &Block<'_>, out: &mut Writer) -> Result<Option<Vec<u8>>> {
    let mut reader = module.reader(&BlockInfo::default());
    let mut record = Record::default();
    let mut original_path = None;
    while let Some(item) = reader.next(&mut record)? {
        match item {
            BlockItem::Block(Block { id: GLOBALVAL_SUMMARY_BLOCK_ID, .. }) => return Ok(None),
            // At this level, the block holds only the places of the functions' bodies.
            BlockItem::Block(Block { id: VALUE_SYMTAB_BLOCK_ID, .. }) => {}
            BlockItem::Block(block) => out.copy(&block),
            BlockItem::Record if record.blob.is_some() => return Ok(None),
            BlockItem::Record if matches!(record.code, MODULE_CODE_VSTOFFSET | MODULE_CODE_HASH) => {}
            BlockItem::Record if record.code == MODULE_CODE_SOURCE_FILENAME => {
                let path: Vec<u8> = record.bytes().collect();
                let Some(name) = file_name_if_absolute(&path) else { return Ok(None) };
                out.text(MODULE_CODE_SOURCE_FILENAME, name);
                original_path = Some(path);
            }
            BlockItem::Record => out.record(record.code, &record.fields),
        }
    }
    Ok(original_path)
}

/// The file name of an absolute path. Both Unix and Windows paths count, since the source may have been compiled on
/// another system.
fn file_name_if_absolute(path: &[u8]) -> Option<&[u8]> {
    let is_absolute = matches!(path, [b'/' | b'\\', ..] | [_, b':', b'/' | b'\\', ..]);
    if !is_absolute {
        return None;
    }
    path.rsplit(|byte| b"/\\".contains(byte)).next()
}
