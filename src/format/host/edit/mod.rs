//! Changes host files (the CPU's objects and programs) that are already written: it adds, removes and replaces
//! sections, and writes archives.
//!
//! An object is laid out as `llvm-objcopy` would lay it out, because that is how LLVM's bundler makes its objects.
//!
//! A caller gives [`edit`] a function that decides what becomes of each section. The sections that change mostly hold
//! containers of device code, such as fatbins. `Pieces` is output kept as a list of byte slices, to avoid copies.

pub(crate) mod archive;
mod coff;
mod elf;
pub(crate) mod linked;
pub(crate) mod macho;

use std::collections::HashMap;

use object::{FileKind, write::StringTable};

pub(crate) use self::elf::{
    rename::rename_symbols,
    seal::{is_sealed, seal_relocatable},
};
use crate::base::{Error, ErrorKind, Pieces, Result};

/// A section of the object that is being changed.
#[derive(Clone, Copy)]
pub(crate) struct EditedSection<'a> {
    pub(crate) name: &'a [u8],
    /// Where `bytes` start in the file.
    pub(crate) offset: usize,
    pub(crate) bytes: &'a [u8],
}

/// What becomes of one section.
pub(crate) enum SectionChange<'a> {
    Keep,
    Remove,
    Replace(Vec<SectionPart<'a>>),
}

/// New content for one stretch of a section, such as one container, which began `offset` bytes into the section. Code
/// may point at that start, but at nothing inside.
pub(crate) struct SectionPart<'a> {
    pub(crate) offset: usize,
    pub(crate) alignment: usize,
    pub(crate) bytes: Pieces<'a>,
}

#[derive(Default)]
pub(crate) struct EditSettings<'a> {
    /// The names and contents of the sections to add. They are marked so that a linker leaves them out of its output.
    pub(crate) added: Vec<(String, &'a [u8])>,
    /// Whether to store the zeros of a COFF object's uninitialised sections, as `llvm-objcopy` does.
    pub(crate) store_zeros: bool,
    /// The release of LLVM whose layout to match; by default the latest.
    pub(crate) llvm_major: Option<u32>,
}

pub(crate) fn can_edit(object: &[u8]) -> bool {
    matches!(FileKind::parse(object), Ok(FileKind::Elf32 | FileKind::Elf64 | FileKind::Coff | FileKind::CoffBig))
}

/// Returns the ELF file or COFF object with the change that `change` asks for in each section.
pub(crate) fn edit<'a>(
    object: &'a [u8],
    change: &mut dyn FnMut(EditedSection<'a>) -> Result<SectionChange<'a>>,
    settings: &EditSettings<'a>,
) -> Result<Pieces<'a>> {
    match FileKind::parse(object) {
        Ok(FileKind::Elf32 | FileKind::Elf64) => elf::edit(object, change, settings),
        Ok(FileKind::Coff | FileKind::CoffBig) => coff::edit(object, change, settings),
        _ => Err(Error::unsupported("only ELF and COFF objects can be given other sections")),
    }
}

/// Joins the parts at their old offsets, with zeros between them. It fails if a part has grown into the next.
pub(crate) fn in_place(parts: Vec<SectionPart<'_>>) -> Result<Pieces<'_>> {
    let mut out = Pieces::default();
    for part in parts {
        let gap = part.offset.checked_sub(out.len()).ok_or_else(grown)?;
        out.push(vec![0; gap]);
        out.append(part.bytes);
    }
    Ok(out)
}

/// Returns the error for new content that is larger than the room that it has.
pub(crate) fn grown() -> Error {
    Error::new(ErrorKind::Check, "a container would grow, and this file has no room for that")
        .help("leave its compression as it is, or choose zstd, which compresses best")
}

/// Appends the names to a string table in LLVM's order, sharing tails, and gives the offset of each.
fn append_strings<'a>(table: &mut Vec<u8>, names: impl Iterator<Item = &'a [u8]>) -> Result<HashMap<&'a [u8], u32>> {
    let mut builder = StringTable::new();
    let ids: Vec<_> = names.filter(|name| !name.is_empty()).map(|name| (name, builder.add(name))).collect();
    let base = narrow(table.len())?;
    builder.write(table, base).map_err(|cause| Error::limit(cause.to_string()))?;
    Ok(ids.into_iter().map(|(name, id)| (name, builder.get_offset(id))).chain([(&b""[..], 0)]).collect())
}

/// Converts a size or an offset to the narrower type of its field.
fn narrow<T: TryFrom<usize>>(value: usize) -> Result<T> {
    T::try_from(value).map_err(|_| Error::limit("the object would be too large for its format"))
}
