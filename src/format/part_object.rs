//! Reads and patches the relocatable device objects (ELF) of an incremental link.
//!
//! An incremental link divides the device code into parts, and compiles each part to an object that is cached by
//! itself. The code in `incremental/` calls this file to list what such an object defines, and to drop sections that
//! were needed only while the part was compiled.

use object::{
    File, LittleEndian as Le, Object, ObjectSymbol, SymbolKind, elf,
    read::elf::{FileHeader, SectionHeader},
};

use crate::base::{Error, Result};

/// A symbol that an object defines, whether local or global.
pub(crate) struct DefinedSymbol<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) is_function: bool,
    /// Whether it is global with hidden visibility.
    pub(crate) is_hidden: bool,
}

pub(crate) fn defined_symbols(object: &[u8]) -> Result<Vec<DefinedSymbol<'_>>> {
    let mut symbols = Vec::new();
    for symbol in File::parse(object)?.symbols().filter(|symbol| !symbol.is_undefined()) {
        symbols.push(DefinedSymbol {
            name: symbol.name_bytes()?,
            is_function: symbol.kind() == SymbolKind::Text,
            is_hidden: symbol.is_global() && symbol.flags().elf_visibility() == Some(elf::STV_HIDDEN),
        });
    }
    Ok(symbols)
}

/// Returns a copy of an AMD object in which the linker drops the sections with this name, and looks elsewhere for the
/// global symbols in them. Returns `None` if no section has the name.
pub(crate) fn without_sections(object: &[u8], name: &str) -> Result<Option<Vec<u8>>> {
    let sections = elf::FileHeader64::<Le>::parse(object)?.sections(Le, object)?;
    let symbols = sections.symbols(Le, object, elf::SHT_SYMTAB)?;
    let is_dropped = |header| sections.section_name(Le, header) == Ok(name.as_bytes());
    if !sections.iter().any(is_dropped) {
        return Ok(None);
    }

    let mut copy = object.to_vec();
    // `old` is a record that is borrowed from `object`, so its address tells where it lies in the copy.
    let mut overwrite = |old: &[u8], new: &[u8]| -> Result<()> {
        let offset =
            object.element_offset(&old[0]).ok_or_else(|| Error::damaged("a record lies outside its object"))?;
        copy[offset..offset + new.len()].copy_from_slice(new);
        Ok(())
    };
    for header in sections.iter().filter(|header| is_dropped(header)) {
        let mut excluded = *header;
        excluded.sh_flags.set(Le, header.sh_flags(Le) | elf::SHF_EXCLUDE);
        overwrite(object::bytes_of(header), object::bytes_of(&excluded))?;
    }
    for (index, symbol) in symbols.enumerate().filter(|(_, symbol)| symbol.st_bind() != elf::STB_LOCAL) {
        let symbol_section_index = symbols.symbol_section(Le, symbol, index)?;
        if symbol_section_index
            .map(|symbol_section_index| sections.section(symbol_section_index))
            .transpose()?
            .is_some_and(is_dropped)
        {
            let mut undefined = *symbol;
            undefined.st_shndx.set(Le, elf::SHN_UNDEF);
            undefined.st_value.set(Le, 0);
            undefined.st_size.set(Le, 0);
            overwrite(object::bytes_of(symbol), object::bytes_of(&undefined))?;
        }
    }
    Ok(Some(copy))
}
