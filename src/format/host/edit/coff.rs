//! Changing the sections of a COFF object.
//!
//! The file is a header, 40-byte section headers, each section's data and relocations, the symbols, and a table of the
//! names that are longer than 8 bytes. A "big" object has a longer header, and 32-bit section numbers in its symbols.
//! See <https://learn.microsoft.com/windows/win32/debug/pe-format>.

use std::collections::{HashMap, HashSet};

use object::{
    FileKind, LittleEndian as LE, Object, ObjectSection,
    pe::{self, ImageSectionHeader},
};

use super::{EditSettings, EditedSection, SectionChange, append_strings, in_place, narrow};
use crate::base::{Allowance, Cursor, Error, Pieces, Result, llvm::Release};

const SHORT_NAME: usize = 8;
const RELOCATION_SIZE: u64 = 10;
/// The most sections in an object that is not big. Larger numbers have special meanings.
const MAX_SECTIONS: u32 = 0xfeff;
const SYMBOL_SECTION_AT: usize = 12;
const SELECT_ASSOCIATIVE: u8 = 5;
const CLASS_STATIC: u8 = 3;

/// What differs between a plain and a big object.
struct Shape {
    header_size: usize,
    section_count_at: usize,
    symbols_at: usize,
    /// The width of a section number.
    width: usize,
}

impl Shape {
    const PLAIN: Self = Self { header_size: 20, section_count_at: 2, symbols_at: 8, width: 2 };
    const BIG: Self = Self { header_size: 56, section_count_at: 44, symbols_at: 48, width: 4 };

    fn symbol_size(&self) -> usize {
        16 + self.width
    }
}

struct CoffSection<'a, 'n> {
    header: ImageSectionHeader,
    name: &'n [u8],
    content: Pieces<'a>,
    relocations: &'a [u8],
    replaced: bool,
}

pub(super) fn edit<'a>(
    object: &'a [u8],
    change: &mut dyn FnMut(EditedSection<'a>) -> Result<SectionChange<'a>>,
    settings: &EditSettings<'a>,
) -> Result<Pieces<'a>> {
    let shape = if FileKind::parse(object) == Ok(FileKind::CoffBig) { &Shape::BIG } else { &Shape::PLAIN };
    let file = Cursor::new(object, "COFF object");
    let mut table = file;
    let mut header = table.take(shape.header_size as u64)?.to_vec();

    let mut sections = Vec::new();
    // For each old section, its new number.
    let mut numbers = Vec::new();
    let mut allowance = Allowance::new(object.len(), "COFF object");
    for section in object::File::parse(object)?.sections() {
        let raw = object::from_bytes::<ImageSectionHeader>(table.take(size_of::<ImageSectionHeader>() as u64)?);
        let header = *raw.map_err(|()| table.damaged("a section header is cut short"))?.0;
        let (name, bytes) = (section.name_bytes()?, section.data()?);
        let relocations = relocations(&header, file)?;
        allowance.spend(name.len() + bytes.len() + relocations.len())?;
        let entry = |content, replaced| CoffSection { header, name, content, relocations, replaced };
        let kept = match change(EditedSection { name, offset: header.pointer_to_raw_data.get(LE) as usize, bytes })? {
            SectionChange::Keep => Some(entry(bytes.into(), false)),
            SectionChange::Replace(parts) => Some(entry(in_place(parts)?, true)),
            SectionChange::Remove => None,
        };
        numbers.push(kept.as_ref().map(|_| sections.len() + 1));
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
    if shape.width == 2 && sections.len() > MAX_SECTIONS as usize {
        return Err(Error::limit(format!("a COFF object holds at most {MAX_SECTIONS} sections")));
    }

    let mut fields = file.at(shape.symbols_at as u64)?;
    let (mut stored, count) = (file.at(fields.u32()?.into())?, fields.u32()?);
    let mut symbols = stored.take(u64::from(count) * shape.symbol_size() as u64)?.to_vec();
    let long_names =
        update_symbols(&mut symbols, shape, Cursor::new(stored.rest(), "COFF object"), &numbers, &sections)?;
    let (strings, offsets) = string_table(&sections, &long_names, settings.llvm_major)?;
    for (at, name) in long_names {
        symbols[at..at + SHORT_NAME].copy_from_slice(&match name.len() {
            ..=SHORT_NAME => short_name(name),
            _ => (u64::from(offsets[name]) << 32).to_le_bytes(),
        });
    }

    let mut body = Pieces::default();
    let start = shape.header_size + sections.len() * size_of::<ImageSectionHeader>();
    put(&mut header[shape.section_count_at..][..shape.width], sections.len());
    for CoffSection { header: mut section, name, content, relocations, replaced } in sections {
        section.name = if name.len() <= SHORT_NAME { short_name(name) } else { name_reference(offsets[name]) };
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
    put(&mut header[shape.symbols_at..][..4], narrow::<u32>(start + body.len())? as usize);
    let mut out = Pieces::from(header);
    out.append(body);
    out.push(symbols);
    out.push(strings);
    Ok(out)
}

/// Where a section has more than 65,534, the first record holds their count.
fn relocations<'a>(header: &ImageSectionHeader, file: Cursor<'a>) -> Result<&'a [u8]> {
    let mut first = file.at(header.pointer_to_relocations.get(LE).into())?;
    let count = match header.number_of_relocations.get(LE) {
        u16::MAX if header.characteristics.get(LE).0 & pe::IMAGE_SCN_LNK_NRELOC_OVFL.0 != 0 => { first }.u32()?,
        count => count.into(),
    };
    first.take(u64::from(count) * RELOCATION_SIZE)
}

/// Gives the symbols their new section numbers, and lists the records whose names are in the string table.
fn update_symbols<'a>(
    symbols: &mut [u8],
    shape: &Shape,
    strings: Cursor<'a>,
    numbers: &[Option<usize>],
    sections: &[CoffSection<'_, '_>],
) -> Result<Vec<(usize, &'a [u8])>> {
    let size = shape.symbol_size();
    let number = |old: usize| numbers.get(old.wrapping_sub(1)).copied();
    let mut long_names = Vec::new();
    let mut at = 0;
    while at < symbols.len() {
        let (symbol, rest) = symbols[at..].split_at_mut(size);
        if get(&symbol[..4]) == 0 && get(&symbol[4..8]) != 0 {
            long_names.push((at, strings.at(get(&symbol[4..8]) as u64)?.c_string()?));
        }
        let (class, extras) = (symbol[size - 2], usize::from(symbol[size - 1]));
        let is_section = class == CLASS_STATIC && extras == 1 && get(&symbol[8..12]) == 0;
        let field = &mut symbol[SYMBOL_SECTION_AT..][..shape.width];
        match number(get(field)) {
            // Undefined, absolute or for debugging.
            None => {}
            // The section is gone; -2 marks a symbol that a linker ignores.
            Some(None) => put(field, usize::MAX - 1),
            Some(Some(new)) => {
                put(field, new);
                if let Some(definition) = rest.get_mut(..size).filter(|_| is_section) {
                    let old =
                        get(&definition[12..14]) | if shape.width == 4 { get(&definition[16..18]) << 16 } else { 0 };
                    let leader = number(old).flatten().filter(|_| definition[14] == SELECT_ASSOCIATIVE).unwrap_or(new);
                    put(&mut definition[12..14], leader);
                    put(&mut definition[16..18], leader >> 16);
                    if sections[new - 1].replaced {
                        put(&mut definition[..4], sections[new - 1].content.len());
                        // The checksum.
                        put(&mut definition[8..12], 0);
                    }
                }
            }
        }
        at += size * (1 + extras);
    }
    Ok(long_names)
}

type Offsets<'n> = HashMap<&'n [u8], u32>;

fn string_table<'n>(
    sections: &[CoffSection<'_, 'n>],
    symbols: &[(usize, &'n [u8])],
    llvm_major: Option<u32>,
) -> Result<(Vec<u8>, Offsets<'n>)> {
    let long = |name: &&[u8]| name.len() > SHORT_NAME;
    let mut first: HashSet<&[u8]> = sections.iter().map(|section| section.name).filter(long).collect();
    let mut second: Vec<&[u8]> = symbols.iter().map(|&(_, name)| name).filter(long).collect();
    if !Release::of(llvm_major).coff_section_names_first {
        first.extend(second.drain(..));
    }
    second.retain(|name| !first.contains(name));
    let mut table = vec![0; 4];
    let mut offsets = append_strings(&mut table, first.into_iter())?;
    offsets.extend(append_strings(&mut table, second.into_iter())?);
    let size = table.len();
    put(&mut table[..4], size);
    Ok((table, offsets))
}

fn short_name(name: &[u8]) -> [u8; SHORT_NAME] {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

/// A section's name in the string table: a slash and a decimal offset, or two slashes and six digits in base 64.
fn name_reference(offset: u32) -> [u8; SHORT_NAME] {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    match format!("/{offset}") {
        decimal if decimal.len() <= SHORT_NAME => short_name(decimal.as_bytes()),
        _ => std::array::from_fn(|at| if at < 2 { b'/' } else { DIGITS[(offset as usize >> (6 * (7 - at))) & 63] }),
    }
}

fn get(field: &[u8]) -> usize {
    field.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
}

fn put(field: &mut [u8], value: usize) {
    field.copy_from_slice(&(value as u64).to_le_bytes()[..field.len()]);
}
