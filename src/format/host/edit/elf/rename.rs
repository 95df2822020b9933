//! Gives other names to the symbols of a relocatable ELF object.
//!
//! Relocations refer to symbols by index, so only the string table changes. An AMD code object names its kernels once
//! more in a note, as MessagePack.
//!
//! An incremental link uses this on the device objects that it has compiled separately. `Pieces` is output kept as a
//! list of byte slices, to avoid copies.

use std::borrow::Cow;

use object::{FileKind, elf};
use rmpv::Value;

use super::{
    ElfObject, damaged,
    fields::{Encoding, NAME, WORD},
};
use crate::base::{Cursor, Error, Pieces, Result};

/// The owner's name and the type (`NT_AMDGPU_METADATA`) of the note that describes AMD's kernels.
const AMD_METADATA: (&[u8], usize) = (b"AMDGPU\0", 32);
/// Metadata nests five deep. The decoder counts each level more than once.
const MAX_NESTING: usize = 64;

/// A function that returns a symbol's new name as an owned value, and borrows a name that stays.
type SymbolRenamer<'r> = &'r dyn Fn(&[u8]) -> Cow<'_, [u8]>;

/// Returns the object with each symbol's name replaced by what `rename` makes of it.
pub(crate) fn rename_symbols<'a>(object: &'a [u8], rename: SymbolRenamer<'_>) -> Result<Pieces<'a>> {
    if !matches!(FileKind::parse(object)?, FileKind::Elf32 | FileKind::Elf64) {
        return Err(Error::unsupported("only the symbols of an ELF object can be renamed"));
    }
    let mut file = ElfObject::parse(object)?;
    let encoding = file.encoding;
    let symbol_size = file.symbol_size();
    if let (Some(table), (Some(strings), names)) = (file.find(elf::SHT_SYMTAB), file.symbol_names()?) {
        for (symbol, name) in names.into_iter().enumerate() {
            if let Cow::Owned(new_name) = rename(name) {
                let offset = file.add_string(strings, &new_name);
                encoding.set(&mut file.sections[table].table_mut()[symbol * symbol_size..], NAME, offset);
            }
        }
    }
    for section in file.sections.iter_mut().filter(|section| section.kind == elf::SHT_NOTE && section.name == b".note")
    {
        section.patched = Some(renamed_notes(section.bytes, encoding, rename)?);
    }
    file.write(None)
}

/// Returns a section of notes with the new names in AMD's metadata.
///
/// A note is `n_namesz`, `n_descsz` and `n_type`, and then its owner's name and its content, each padded to
/// four bytes.
fn renamed_notes(section: &[u8], encoding: Encoding, rename: SymbolRenamer<'_>) -> Result<Vec<u8>> {
    let mut notes = Cursor::new(section, "ELF note");
    let mut renamed = Vec::new();
    while notes.position() < section.len() {
        // The header is three numbers of four bytes each.
        let mut header = notes.take(12)?.to_vec();
        let [name_size, size, kind] = [0, 4, 8].map(|at| encoding.get(&header[at..], WORD));
        let name = notes.take((name_size as u64).next_multiple_of(4))?;
        let mut content = notes.take((size as u64).next_multiple_of(4))?[..size].to_vec();
        if (&name[..name_size], kind) == AMD_METADATA {
            content = renamed_metadata(&content, rename)?;
            encoding.set(&mut header[4..], WORD, content.len());
        }
        content.resize(content.len().next_multiple_of(4), 0);
        renamed.extend([&header, name, &content].concat());
    }
    Ok(renamed)
}

/// Returns the MessagePack document with `rename` applied to every string but the keys.
fn renamed_metadata(mut content: &[u8], rename: SymbolRenamer<'_>) -> Result<Vec<u8>> {
    fn visit(value: &mut Value, rename: SymbolRenamer<'_>) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, rename)),
            Value::Map(pairs) => pairs.iter_mut().for_each(|(_, item)| visit(item, rename)),
            Value::String(text) => {
                if let Cow::Owned(new) = rename(text.as_bytes()) {
                    *value = String::from_utf8_lossy(&new).into();
                }
            }
            _ => {}
        }
    }
    let mut metadata = rmpv::decode::read_value_with_max_depth(&mut content, MAX_NESTING)
        .map_err(|cause| damaged(&cause.to_string()))?;
    visit(&mut metadata, rename);
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &metadata).map_err(|cause| damaged(&cause.to_string()))?;
    Ok(bytes)
}
