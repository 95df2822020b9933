//! Rewrites a COFF object with sections added, removed or replaced. The parent module's `edit` calls this file, with a
//! function that decides what becomes of each section.
//!
//! The file is a header, 40-byte section headers, each section's data and relocations, the symbols, and a table of the
//! names that are longer than 8 bytes. A "big" object has a longer header, and 32-bit section numbers in its symbols.
//! See <https://learn.microsoft.com/windows/win32/debug/pe-format>.
//!
//! `Pieces` is output kept as a list of byte slices, to avoid copies. A `ReadAllowance` caps the bytes that a file's
//! tables may refer to, since they can name the same bytes many times.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use object::{
    FileKind, LittleEndian as LE, Object, ObjectSection,
    pe::{self, ImageSectionHeader},
};

use super::{EditSettings, EditedSection, SectionChange, append_strings, in_place, narrow};
use crate::base::{Cursor, Error, Pieces, ReadAllowance, Result, llvm::Release};

/// The size of a name field. A longer name is stored in the string table.
const NAME_FIELD_SIZE: usize = 8;
const RELOCATION_SIZE: u64 = 10;
/// The most sections in an object that is not big. Larger numbers have special meanings.
const MAX_SECTIONS: u32 = 0xfeff;
// These are offsets in a symbol record. Its last two bytes are its StorageClass and its NumberOfAuxSymbols.
/// The field is zero if the name is in the string table.
const NAME_ZEROES: Range<usize> = 0..4;
const NAME_OFFSET: Range<usize> = 4..8;
const SYMBOL_VALUE: Range<usize> = 8..12;
const SYMBOL_SECTION_AT: usize = 12;

// These are the fields of the auxiliary record that follows a section's own symbol, called a section definition.
const AUX_LENGTH: Range<usize> = 0..4;
const AUX_CHECKSUM: Range<usize> = 8..12;
const AUX_NUMBER: Range<usize> = 12..14;
const AUX_SELECTION_AT: usize = 14;
const AUX_HIGH_NUMBER: Range<usize> = 16..18;

const IMAGE_COMDAT_SELECT_ASSOCIATIVE: u8 = 5;
const IMAGE_SYM_CLASS_STATIC: u8 = 3;
/// The section number -2, which marks a symbol that a linker ignores. [`put`] truncates it to the field's width.
const IMAGE_SYM_DEBUG: usize = usize::MAX - 1;

/// The sizes and offsets that differ between a plain and a big object.
struct CoffLayout {
    header_size: usize,
    section_count_at: usize,
    /// The offset of the header's PointerToSymbolTable, which NumberOfSymbols follows.
    symbols_at: usize,
    /// The number of bytes in a section number.
    width: usize,
}

impl CoffLayout {
    const PLAIN: Self = Self { header_size: 20, section_count_at: 2, symbols_at: 8, width: 2 };
    const BIG: Self = Self { header_size: 56, section_count_at: 44, symbols_at: 48, width: 4 };

    /// Returns the size of a symbol record, which is 16 bytes and the section number.
    fn symbol_size(&self) -> usize {
        16 + self.width
    }
}

/// A section of the new object.
struct CoffSection<'a, 'n> {
    header: ImageSectionHeader,
    name: &'n [u8],
    content: Pieces<'a>,
    relocations: &'a [u8],
    /// Whether the content is new, so that the stored sizes and checksum no longer hold.
    replaced: bool,
}

/// Returns the object with the change that `change` asks for in each section, and with the added sections at its end.
pub(super) fn edit<'a>(
    object: &'a [u8],
    change: &mut dyn FnMut(EditedSection<'a>) -> Result<SectionChange<'a>>,
    settings: &EditSettings<'a>,
) -> Result<Pieces<'a>> {
    let layout = if FileKind::parse(object) == Ok(FileKind::CoffBig) { &CoffLayout::BIG } else { &CoffLayout::PLAIN };
    let file = Cursor::new(object, "COFF object");
    let mut table = file;
    let header = table.take(layout.header_size as u64)?.to_vec();

    let mut sections = Vec::new();
    // This list gives the new number of each old section, or `None` for a removed one.
    let mut new_section_numbers = Vec::new();
    let mut allowance = ReadAllowance::new(object.len(), "COFF object");
    for section in object::File::parse(object)?.sections() {
        let raw = object::from_bytes::<ImageSectionHeader>(table.take(size_of::<ImageSectionHeader>() as u64)?);
        let header = *raw.map_err(|()| table.damaged("a section header is cut short"))?.0;
        let name = section.name_bytes()?;
        let bytes = section.data()?;
        let relocations = relocations(&header, file)?;
        allowance.spend(name.len() + bytes.len() + relocations.len())?;
        let entry = |content, replaced| CoffSection { header, name, content, relocations, replaced };
        let kept = match change(EditedSection { name, offset: header.pointer_to_raw_data.get(LE) as usize, bytes })? {
            SectionChange::Keep => Some(entry(bytes.into(), false)),
            SectionChange::Replace(parts) => Some(entry(in_place(parts)?, true)),
            SectionChange::Remove => None,
        };
        new_section_numbers.push(kept.as_ref().map(|_| sections.len() + 1));
        sections.extend(kept);
    }
    for (name, bytes) in &settings.added {
        let previous = sections.last().map(|section| section.header).unwrap_or_default();
        let mut header = ImageSectionHeader::default();
        header.virtual_size.set(LE, narrow(bytes.len())?);
        header.virtual_address.set(LE, previous.virtual_address.get(LE).wrapping_add(previous.virtual_size.get(LE)));
        header.characteristics.set(LE, pe::IMAGE_SCN_LNK_REMOVE | pe::IMAGE_SCN_MEM_READ);
        sections.push(CoffSection {
            header,
            name: name.as_bytes(),
            content: (*bytes).into(),
            relocations: &[],
            replaced: true,
        });
    }
    if layout.width == 2 && sections.len() > MAX_SECTIONS as usize {
        return Err(Error::limit(format!("a COFF object holds at most {MAX_SECTIONS} sections")));
    }

    let mut fields = file.at(layout.symbols_at as u64)?;
    let mut stored = file.at(fields.u32()?.into())?;
    let count = fields.u32()?;
    let mut symbols = stored.take(u64::from(count) * layout.symbol_size() as u64)?.to_vec();
    let long_names = update_symbols(
        &mut symbols,
        layout,
        Cursor::new(stored.rest(), "COFF object"),
        &new_section_numbers,
        &sections,
    )?;
    let (strings, offsets) = string_table(&sections, &long_names, settings.llvm_major)?;
    for (at, name) in long_names {
        symbols[at..at + NAME_FIELD_SIZE].copy_from_slice(&match name.len() {
            ..=NAME_FIELD_SIZE => short_name(name),
            // A long name is four zero bytes and then its offset in the string table.
            _ => (u64::from(offsets[name]) << 32).to_le_bytes(),
        });
    }
    write(header, layout, sections, SymbolTables { symbols, strings, offsets }, settings)
}

/// The finished tables at the end of the object.
struct SymbolTables<'n> {
    symbols: Vec<u8>,
    strings: Vec<u8>,
    offsets: Offsets<'n>,
}

/// Lays out the file header, the section headers, each section's data and relocations, and then the `tables`.
fn write<'a>(
    mut header: Vec<u8>,
    layout: &CoffLayout,
    sections: Vec<CoffSection<'a, '_>>,
    tables: SymbolTables<'_>,
    settings: &EditSettings<'_>,
) -> Result<Pieces<'a>> {
    let SymbolTables { symbols, strings, offsets } = tables;
    let mut body = Pieces::default();
    let start = layout.header_size + sections.len() * size_of::<ImageSectionHeader>();
    put(&mut header[layout.section_count_at..][..layout.width], sections.len());
    for CoffSection { header: mut section, name, content, relocations, replaced } in sections {
        section.name = if name.len() <= NAME_FIELD_SIZE { short_name(name) } else { name_reference(offsets[name]) };
        if replaced {
            section.size_of_raw_data.set(LE, narrow(content.len())?);
        }
        let size = if settings.store_zeros { section.size_of_raw_data.get(LE) as usize } else { content.len() };
        section.pointer_to_raw_data.set(LE, if size == 0 { 0 } else { narrow(start + body.len())? });
        let zeros = size.saturating_sub(content.len());
        body.append(content);
        body.push_zeros(zeros);
        section.pointer_to_relocations.set(LE, if relocations.is_empty() { 0 } else { narrow(start + body.len())? });
        body.push(relocations);
        header.extend(object::bytes_of(&section));
    }
    put(&mut header[layout.symbols_at..][..4], narrow::<u32>(start + body.len())? as usize);
    let mut out = Pieces::from(header);
    out.append(body);
    out.push(symbols);
    out.push(strings);
    Ok(out)
}

/// Returns a section's relocation records. If a section has more than 65,534, the first record holds their count.
fn relocations<'a>(header: &ImageSectionHeader, file: Cursor<'a>) -> Result<&'a [u8]> {
    let mut records = file.at(header.pointer_to_relocations.get(LE).into())?;
    let count = match header.number_of_relocations.get(LE) {
        u16::MAX if header.characteristics.get(LE).0 & pe::IMAGE_SCN_LNK_NRELOC_OVFL.0 != 0 => { records }.u32()?,
        count => count.into(),
    };
    records.take(u64::from(count) * RELOCATION_SIZE)
}

/// Gives the symbols their new section numbers. Returns the offset and the name of each symbol whose name is in the
/// string table.
fn update_symbols<'a>(
    symbols: &mut [u8],
    layout: &CoffLayout,
    strings: Cursor<'a>,
    new_section_numbers: &[Option<usize>],
    sections: &[CoffSection<'_, '_>],
) -> Result<Vec<(usize, &'a [u8])>> {
    let size = layout.symbol_size();
    let new_number = |old: usize| new_section_numbers.get(old.wrapping_sub(1)).copied();
    let mut long_names = Vec::new();
    let mut at = 0;
    while at < symbols.len() {
        let (symbol, rest) = symbols[at..].split_at_mut(size);
        if get(&symbol[NAME_ZEROES]) == 0 && get(&symbol[NAME_OFFSET]) != 0 {
            long_names.push((at, strings.at(get(&symbol[NAME_OFFSET]) as u64)?.c_string()?));
        }
        let storage_class = symbol[size - 2];
        let aux_count = usize::from(symbol[size - 1]);
        let is_section_symbol =
            storage_class == IMAGE_SYM_CLASS_STATIC && aux_count == 1 && get(&symbol[SYMBOL_VALUE]) == 0;
        let field = &mut symbol[SYMBOL_SECTION_AT..][..layout.width];
        match new_number(get(field)) {
            // The symbol lies in no section: it is undefined, absolute or for debugging.
            None => {}
            // The symbol's section has been removed.
            Some(None) => put(field, IMAGE_SYM_DEBUG),
            Some(Some(new)) => {
                put(field, new);
                if is_section_symbol && let Some(definition) = rest.get_mut(..size) {
                    let high_half = if layout.width == 4 { get(&definition[AUX_HIGH_NUMBER]) << 16 } else { 0 };
                    let old_leader = get(&definition[AUX_NUMBER]) | high_half;
                    // An associative COMDAT section names its leader, with which a linker keeps or drops it.
                    let is_associative = definition[AUX_SELECTION_AT] == IMAGE_COMDAT_SELECT_ASSOCIATIVE;
                    let leader = if is_associative { new_number(old_leader).flatten().unwrap_or(new) } else { new };
                    put(&mut definition[AUX_NUMBER], leader);
                    put(&mut definition[AUX_HIGH_NUMBER], leader >> 16);
                    if sections[new - 1].replaced {
                        put(&mut definition[AUX_LENGTH], sections[new - 1].content.len());
                        put(&mut definition[AUX_CHECKSUM], 0);
                    }
                }
            }
        }
        at += size * (1 + aux_count);
    }
    Ok(long_names)
}

/// The offset of each long name in the string table.
type Offsets<'n> = HashMap<&'n [u8], u32>;

/// Builds the table of long names in the order of this release of LLVM, which may put the sections' names first. The
/// table starts with its own size.
fn string_table<'n>(
    sections: &[CoffSection<'_, 'n>],
    symbols: &[(usize, &'n [u8])],
    llvm_major: Option<u32>,
) -> Result<(Vec<u8>, Offsets<'n>)> {
    let long = |name: &&[u8]| name.len() > NAME_FIELD_SIZE;
    let mut leading: HashSet<&[u8]> = sections.iter().map(|section| section.name).filter(long).collect();
    let mut trailing: Vec<&[u8]> = symbols.iter().map(|&(_, name)| name).filter(long).collect();
    if !Release::of(llvm_major).coff_section_names_first {
        leading.extend(trailing.drain(..));
    }
    trailing.retain(|name| !leading.contains(name));
    let mut table = vec![0; 4];
    let mut offsets = append_strings(&mut table, leading.into_iter())?;
    offsets.extend(append_strings(&mut table, trailing.into_iter())?);
    let size = table.len();
    put(&mut table[..4], size);
    Ok((table, offsets))
}

fn short_name(name: &[u8]) -> [u8; NAME_FIELD_SIZE] {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

/// Returns the name field of a section whose name is in the string table. The field is a slash and a decimal offset, or
/// two slashes and six digits in base 64.
fn name_reference(offset: u32) -> [u8; NAME_FIELD_SIZE] {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    match format!("/{offset}") {
        decimal if decimal.len() <= NAME_FIELD_SIZE => short_name(decimal.as_bytes()),
        _ => std::array::from_fn(|at| if at < 2 { b'/' } else { DIGITS[(offset as usize >> (6 * (7 - at))) & 63] }),
    }
}

/// Reads a little-endian field of any width.
fn get(field: &[u8]) -> usize {
    field.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
}

/// Writes the low bytes of `value` to a little-endian field.
fn put(field: &mut [u8], value: usize) {
    field.copy_from_slice(&(value as u64).to_le_bytes()[..field.len()]);
}
