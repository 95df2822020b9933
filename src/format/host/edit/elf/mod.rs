//! Rewrites an ELF file with sections added, removed or replaced. The parent module's `edit` calls this file, with a
//! function that decides what becomes of each section.
//!
//! Sections keep their order in the file and close up. Removing one renumbers those after it, in section links, groups
//! and symbols. Symbols are never renumbered, so relocations and address-significance tables stay as they are.
//!
//! A replaced section is given as parts. Each part is new content for the stretch that began at some old offset, such
//! as one fatbin. `encoding.pick(a, b)` is `a` for ELF32 and `b` for ELF64. `Pieces` is output kept as a list of byte
//! slices, to avoid copies. A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the
//! same bytes many times.

mod fields;
pub(super) mod rename;
pub(super) mod seal;

use std::collections::HashMap;

use object::{
    Endianness,
    elf::{self, FileHeader32, FileHeader64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader},
};

use self::fields::*;
use super::{EditSettings, EditedSection, SectionChange, SectionPart, append_strings, in_place, narrow};
use crate::base::{Cursor, Error, Pieces, ReadAllowance, Result};

const SHN_LORESERVE: usize = 0xff00;
const SHN_ABS: usize = 0xfff1;
const SHN_XINDEX: usize = 0xffff;
const STT_SECTION: usize = 3;
/// The bits of `st_info` that hold the symbol's type.
const ST_TYPE_MASK: usize = 0xf;
/// The largest alignment that is accepted. No section that holds data needs more.
const MAX_ALIGNMENT: usize = 1 << 24;
/// The limit on the padding between all sections together. Each section may ask for the largest alignment, even in a
/// small input that does not keep to it.
const MAX_PADDING: usize = 1 << 30;

/// A section of the file that is being edited, with the changes so far.
#[derive(Default)]
struct ElfSection<'a> {
    header: Vec<u8>,
    name: &'a [u8],
    kind: elf::SectionType,
    /// The section's offset in the input, or `usize::MAX` for a new section.
    offset: usize,
    bytes: &'a [u8],
    /// A changed copy of `bytes`, for a table whose records are patched.
    patched: Option<Vec<u8>>,
    /// New content, which takes the place of both `bytes` and `patched`.
    replaced: Option<Pieces<'a>>,
    removed: bool,
}

impl ElfSection<'_> {
    /// The section's records, with the patches so far.
    fn table(&self) -> &[u8] {
        self.patched.as_deref().unwrap_or(self.bytes)
    }

    /// The section's records for patching. They are copied on the first call.
    fn table_mut(&mut self) -> &mut [u8] {
        self.patched.get_or_insert_with(|| self.bytes.to_vec())
    }

    /// Makes this section one of plain data (`SHT_PROGBITS`) with these flags.
    fn retype(&mut self, encoding: Encoding, flags: elf::SectionFlags) {
        self.kind = elf::SHT_PROGBITS;
        encoding.set(&mut self.header, SH_TYPE, self.kind.0 as usize);
        encoding.set(&mut self.header, SH_FLAGS, usize::try_from(flags.0).unwrap_or_default());
    }

    fn has_flag(&self, encoding: Encoding, flag: elf::SectionFlags) -> bool {
        encoding.get(&self.header, SH_FLAGS) as u64 & flag.0 != 0
    }
}

/// An ELF file that has been taken apart into its sections.
struct ElfObject<'a> {
    encoding: Encoding,
    sections: Vec<ElfSection<'a>>,
    /// The index of the section that holds the sections' names (`e_shstrndx`).
    names: usize,
    /// The start of the file, which keeps its place: the header, and in a linked file all segments.
    fixed_prefix: &'a [u8],
}

/// Returns the file with the change that `change` asks for in each section, and with the added sections at its end.
pub(super) fn edit<'a>(
    object: &'a [u8],
    change: &mut dyn FnMut(EditedSection<'a>) -> Result<SectionChange<'a>>,
    settings: &EditSettings<'a>,
) -> Result<Pieces<'a>> {
    let mut file = ElfObject::parse(object)?;
    for index in 1..file.sections.len() {
        let ElfSection { name, offset, bytes, .. } = file.sections[index];
        match change(EditedSection { name, offset, bytes })? {
            SectionChange::Keep => {}
            SectionChange::Remove => file.sections[index].removed = true,
            SectionChange::Replace(parts) => file.sections[index].replaced = Some(file.arrange(index, parts)?),
        }
    }
    file.drop_removed()?;
    let added: Vec<&[u8]> = settings.added.iter().map(|(name, _)| name.as_bytes()).collect();
    settings.added.iter().for_each(|(_, bytes)| file.add(bytes));
    file.rebuild_strings(&added)?;
    file.write(None)
}

impl<'a> ElfObject<'a> {
    fn parse(object: &'a [u8]) -> Result<Self> {
        if object.get(4) == Some(&elf::ELFCLASS64.0) {
            Self::read::<FileHeader64<Endianness>>(object)
        } else {
            Self::read::<FileHeader32<Endianness>>(object)
        }
    }

    fn read<Header: FileHeader<Endian = Endianness>>(object: &'a [u8]) -> Result<Self> {
        let header = Header::parse(object)?;
        let endian = header.endian()?;
        let encoding = Encoding { is_64_bit: header.is_class_64(), is_little_endian: header.is_little_endian() };
        let table = header.sections(endian, object)?;
        if table.is_empty() {
            return Err(damaged("it has no sections"));
        }
        let mut allowance = ReadAllowance::new(object.len(), "ELF file");
        let entry = |section: &'a Header::SectionHeader| -> Result<ElfSection<'a>> {
            let header = object::bytes_of(section).to_vec();
            let kind = section.sh_type(endian);
            let bytes = if kind == elf::SHT_NULL { &[] } else { section.data(endian, object)? };
            let name = table.section_name(endian, section)?;
            let offset = encoding.get(&header, SH_OFFSET);
            allowance.spend(name.len() + bytes.len())?;
            Ok(ElfSection { header, name, kind, offset, bytes, ..ElfSection::default() })
        };
        let segment_ends = header.program_headers(endian, object)?.iter().map(|segment| {
            let (start, size) = segment.file_range(endian);
            start.saturating_add(size)
        });
        Ok(Self {
            encoding,
            sections: table.iter().map(entry).collect::<Result<_>>()?,
            names: header.shstrndx(endian, object)? as usize,
            fixed_prefix: Cursor::new(object, "ELF file")
                .take(segment_ends.fold(size_of::<Header>() as u64, u64::max))?,
        })
    }

    /// Returns the index of the first section of this type.
    fn find(&self, kind: elf::SectionType) -> Option<usize> {
        self.sections.iter().position(|section| section.kind == kind)
    }

    /// Returns the size of `Elf32_Sym` or `Elf64_Sym`.
    fn symbol_size(&self) -> usize {
        self.encoding.pick(16, 24)
    }

    /// Returns the index of each symbol's section, or `None` for a symbol that lies in no section. An index that is too
    /// large for `st_shndx` is in `SHT_SYMTAB_SHNDX`.
    fn symbol_sections(&self) -> Vec<Option<usize>> {
        let table = |kind| self.find(kind).map_or(&[][..], |index| self.sections[index].table());
        let mut extended = table(elf::SHT_SYMTAB_SHNDX).chunks_exact(4);
        let section = |symbol| match (self.encoding.get(symbol, ST_SHNDX), extended.next()) {
            (SHN_XINDEX, Some(word)) => Some(self.encoding.get(word, WORD)),
            (index, _) => (1..SHN_LORESERVE).contains(&index).then_some(index),
        };
        table(elf::SHT_SYMTAB).chunks_exact(self.symbol_size()).map(section).collect()
    }

    /// Returns the new content of the section `index`, which is made of `parts`.
    ///
    /// The parts close up if every pointer into the section is known to lead to the start of a part, and those pointers
    /// are moved along. In any other case the parts stay at their old offsets.
    fn arrange(&mut self, index: usize, parts: Vec<SectionPart<'a>>) -> Result<Pieces<'a>> {
        let encoding = self.encoding;
        let symbol_size = self.symbol_size();
        let mut end: usize = 0;
        let mut place_part = |part: &SectionPart<'_>| {
            let start = end.next_multiple_of(part.alignment);
            end = start + part.bytes.len();
            (part.offset, (start, part.bytes.len()))
        };
        // This map leads from each part's old offset to its new offset and its size.
        let new_ranges: HashMap<usize, (usize, usize)> = parts.iter().map(&mut place_part).collect();

        // This list has each field that holds an offset into the section, as its table, its record's start and the
        // field.
        let mut pointers = Vec::new();
        let mut section_symbols = Vec::new();
        if let Some(table) = self.find(elf::SHT_SYMTAB) {
            for (symbol, _) in
                self.symbol_sections().iter().enumerate().filter(|(_, section_index)| **section_index == Some(index))
            {
                let record = &mut self.sections[table].table_mut()[symbol * symbol_size..];
                if encoding.get(record, ST_INFO) & ST_TYPE_MASK == STT_SECTION {
                    section_symbols.push(symbol);
                    continue;
                }
                pointers.push((table, symbol * symbol_size, ST_VALUE));
                if let Some(&(_, size)) = new_ranges.get(&encoding.get(record, ST_VALUE)) {
                    encoding.set(record, ST_SIZE, if encoding.get(record, ST_SIZE) == 0 { 0 } else { size });
                }
            }
        }
        // These are the sizes of `Elf32_Rela` and `Elf64_Rela`, whose `r_info` has the symbol's index above its low 8
        // or 32 bits.
        let record_size = encoding.pick(12, 24);
        for (table, section) in self.sections.iter().enumerate().filter(|(_, section)| section.kind == elf::SHT_RELA) {
            let records = section.table().chunks_exact(record_size).enumerate();
            let symbol = |record| encoding.get(record, R_INFO) >> encoding.pick(8, 32);
            let into_section = records.filter(|(_, record)| section_symbols.contains(&symbol(record)));
            pointers.extend(into_section.map(|(number, _)| (table, number * record_size, R_ADDEND)));
        }

        let moved = |&(table, at, field): &(usize, usize, ElfField)| {
            new_ranges.get(&encoding.get(&self.sections[table].table()[at..], field)).map(|&(start, _)| start)
        };
        // `SHT_REL` keeps its addends in the data and `SHT_CREL` packs them, so neither has been read above.
        let addends_are_known = self.find(elf::SHT_REL).or(self.find(elf::SHT_CREL)).is_none();
        let new_values: Option<Vec<usize>> = pointers.iter().map(moved).collect();
        let (Some(values), true) = (new_values, addends_are_known) else {
            return in_place(parts);
        };
        for ((table, at, field), value) in pointers.into_iter().zip(values) {
            encoding.set(&mut self.sections[table].table_mut()[at..], field, value);
        }
        in_place(parts.into_iter().map(|part| SectionPart { offset: new_ranges[&part.offset].0, ..part }).collect())
    }

    /// Deletes the sections that are marked as removed, and renumbers the others wherever the file refers to one.
    fn drop_removed(&mut self) -> Result<()> {
        if !self.sections.iter().any(|section| section.removed) {
            return Ok(());
        }
        let encoding = self.encoding;
        let mut next = 0..;
        let numbers: Vec<Option<usize>> =
            self.sections.iter().map(|section| if section.removed { None } else { next.next() }).collect();
        let number = |old: usize| numbers.get(old).copied().flatten();
        let renumbered = |old| number(old).ok_or_else(|| damaged("a section refers to one that is gone"));

        let symbols = self.find(elf::SHT_SYMTAB);
        let extended = self.find(elf::SHT_SYMTAB_SHNDX);
        let symbol_size = self.symbol_size();
        for (symbol, section_index) in self.symbol_sections().into_iter().enumerate() {
            let Some((table, section_index)) = symbols.zip(section_index) else { continue };
            let record = &mut self.sections[table].table_mut()[symbol * symbol_size..];
            match (number(section_index), extended) {
                (Some(section_index), Some(extended)) if encoding.get(record, ST_SHNDX) == SHN_XINDEX => {
                    encoding.set(&mut self.sections[extended].table_mut()[symbol * 4..], WORD, section_index);
                }
                (Some(section_index), _) => encoding.set(record, ST_SHNDX, section_index),
                // A symbol of a removed section keeps its index in the table, as an absolute symbol without a type.
                (None, _) => {
                    encoding.set(record, ST_SHNDX, SHN_ABS);
                    encoding.set(record, ST_INFO, encoding.get(record, ST_INFO) & !ST_TYPE_MASK);
                }
            }
        }

        self.names = renumbered(self.names)?;
        self.sections.retain(|section| !section.removed);
        for section in &mut self.sections[1..] {
            let info_is_section = [elf::SHT_REL, elf::SHT_RELA, elf::SHT_CREL].contains(&section.kind)
                || section.has_flag(encoding, elf::SHF_INFO_LINK);
            let index_fields: &[ElfField] = if info_is_section { &[SH_LINK, SH_INFO] } else { &[SH_LINK] };
            for &field in index_fields {
                let new = renumbered(encoding.get(&section.header, field))?;
                encoding.set(&mut section.header, field, new);
            }
            if section.kind == elf::SHT_GROUP {
                // A group's first word holds flags, and the others are the indices of its sections.
                for member in section.table_mut().chunks_exact_mut(4).skip(1) {
                    encoding.set(member, WORD, renumbered(encoding.get(member, WORD))?);
                }
            }
        }
        Ok(())
    }

    /// Appends a section that a link will drop. [`Self::rebuild_strings`] gives it its name.
    fn add(&mut self, bytes: &'a [u8]) {
        // These are the sizes of `Elf32_Shdr` and `Elf64_Shdr`.
        let header = vec![0; self.encoding.pick(40, 64)];
        let section = self.sections.push_mut(ElfSection { header, offset: usize::MAX, bytes, ..ElfSection::default() });
        section.retype(self.encoding, elf::SHF_EXCLUDE);
        self.encoding.set(&mut section.header, SH_ADDRALIGN, 1);
    }

    /// Returns the index of the symbols' string table, and the name of each symbol.
    fn symbol_names(&self) -> Result<(Option<usize>, Vec<&'a [u8]>)> {
        let Some(table) = self.find(elf::SHT_SYMTAB) else { return Ok((None, Vec::new())) };
        let index = self.encoding.get(&self.sections[table].header, SH_LINK);
        let strings = self.sections.get(index).filter(|strings| strings.kind == elf::SHT_STRTAB);
        let strings = Cursor::new(strings.ok_or_else(|| damaged("its symbols have no names"))?.bytes, "ELF file");
        let symbols = self.sections[table].table().chunks_exact(self.symbol_size());
        let names = symbols.map(|symbol| strings.at(self.encoding.get(symbol, NAME) as u64)?.c_string());
        Ok((Some(index), names.collect::<Result<_>>()?))
    }

    /// Writes the string tables anew. `added` has the names of the new sections, which are the last ones.
    ///
    /// Clang keeps the names of sections and symbols in one table, and GCC in two.
    fn rebuild_strings(&mut self, added: &[&[u8]]) -> Result<()> {
        let encoding = self.encoding;
        let symbol_size = self.symbol_size();
        let old = self.sections[..self.sections.len() - added.len()].iter().map(|section| section.name);
        let section_names: Vec<&[u8]> = old.chain(added.iter().copied()).collect();
        let symbols = self.find(elf::SHT_SYMTAB);
        let (symbol_strings, symbol_names) = self.symbol_names()?;
        for strings in [self.names].into_iter().chain(symbol_strings.filter(|&strings| strings != self.names)) {
            let for_sections = if strings == self.names { &section_names[..] } else { &[] };
            let for_symbols = if Some(strings) == symbol_strings { &symbol_names[..] } else { &[] };
            let mut bytes = vec![0];
            let offsets = append_strings(&mut bytes, for_sections.iter().chain(for_symbols).copied())?;
            for (section, name) in self.sections.iter_mut().zip(for_sections) {
                encoding.set(&mut section.header, NAME, offsets[name] as usize);
            }
            if let Some(table) = symbols {
                for (symbol, name) in self.sections[table].table_mut().chunks_exact_mut(symbol_size).zip(for_symbols) {
                    encoding.set(symbol, NAME, offsets[name] as usize);
                }
            }
            self.sections[strings].patched = Some(bytes);
        }
        Ok(())
    }

    /// Lays out the new file. The sections keep their order in the file and are aligned as they ask, as with
    /// `llvm-objcopy`. With a `uniform_alignment` alignment, they are in the order of their headers instead.
    fn write(mut self, uniform_alignment: Option<usize>) -> Result<Pieces<'a>> {
        let encoding = self.encoding;
        // These are the sizes of `Elf32_Ehdr` and `Elf64_Ehdr`.
        let (header, loaded) = self.fixed_prefix.split_at(encoding.pick(52, 64));
        let mut body = Pieces::from(loaded);
        let mut padding = 0;
        let mut pad = |body: &mut Pieces<'_>, alignment: usize| {
            let end = header.len() + body.len();
            let gap = end.next_multiple_of(alignment) - end;
            padding += gap;
            if padding > MAX_PADDING {
                return Err(Error::limit(format!("the sections ask for over {} GiB of padding", MAX_PADDING >> 30)));
            }
            body.push_zeros(gap);
            Ok(end + gap)
        };
        let mut order: Vec<&mut ElfSection<'a>> = self.sections[1..].iter_mut().collect();
        if uniform_alignment.is_none() {
            order.sort_by_key(|section| section.offset);
        }
        for section in order {
            // In a linked file the loaded sections are part of `fixed_prefix`, and keep their places.
            if section.has_flag(encoding, elf::SHF_ALLOC) && !loaded.is_empty() {
                continue;
            }
            let alignment = uniform_alignment.unwrap_or(encoding.get(&section.header, SH_ADDRALIGN).max(1));
            if alignment > MAX_ALIGNMENT {
                return Err(Error::limit(format!("a section is aligned to {alignment}; the limit is {MAX_ALIGNMENT}")));
            }
            encoding.set(&mut section.header, SH_OFFSET, pad(&mut body, alignment)?);
            if section.kind != elf::SHT_NOBITS {
                let content = section.replaced.take().or(section.patched.take().map(Pieces::from));
                let content = content.unwrap_or_else(|| section.bytes.into());
                encoding.set(&mut section.header, SH_SIZE, content.len());
                body.append(content);
            }
        }

        let mut header = header.to_vec();
        let table_at = pad(&mut body, uniform_alignment.unwrap_or(encoding.pick(4, 8)))?;
        if !encoding.is_64_bit {
            narrow::<u32>(table_at)?;
        }
        encoding.set(&mut header, E_SHOFF, table_at);
        // Numbers that are too large for the file's header go into the first section header.
        let numbers = [(self.sections.len(), E_SHNUM, 0, SH_SIZE), (self.names, E_SHSTRNDX, SHN_XINDEX, SH_LINK)];
        for (value, field, escape, overflow) in numbers {
            let (small, rest) = if value < SHN_LORESERVE { (value, 0) } else { (escape, value) };
            encoding.set(&mut header, field, small);
            encoding.set(&mut self.sections[0].header, overflow, rest);
        }
        let mut out = Pieces::from(header);
        out.append(body);
        out.push(self.sections.into_iter().flat_map(|section| section.header).collect::<Vec<u8>>());
        Ok(out)
    }
}

fn damaged(problem: &str) -> Error {
    Error::damaged(format!("damaged ELF file: {problem}"))
}
