//! Recognises, by its section headers alone, an object that has nothing but the CPU's code and data. Such "ordinary"
//! objects make up most of any link, and callers skip them without reading further.
//!
//! An offload entry is the record that clang leaves in a host object for a kernel or a device variable.

use object::{
    LittleEndian,
    elf::{self, FileHeader64},
    read::elf::{FileHeader, SectionHeader},
};

use crate::{base::ImageFormat, format::host::SHT_LLVM_OFFLOADING};

/// How the names of the usual sections start, the most frequent first.
const USUAL_SECTION_PREFIXES: [&[u8]; 17] = [
    b".text",
    b".rela",
    b".group",
    b".data",
    b".rodata",
    b".bss",
    b".debug",
    b".note",
    b".comment",
    b".eh_frame",
    b".gcc_except_table",
    b".symtab",
    b".strtab",
    b".shstrtab",
    b".llvm_addrsig",
    b".init_array",
    b".tbss",
];

/// Whether the file is surely an ELF object with no device code, no offload entries and no linker directives. The
/// answer `false` proves nothing, and the caller must then read the file.
pub(crate) fn is_ordinary(bytes: &[u8]) -> bool {
    let check = || {
        let header = FileHeader64::<LittleEndian>::parse(bytes).ok()?;
        let endian = header.endian().ok()?;
        let sections = header.section_headers(endian, bytes).ok()?;
        let names = sections.get(header.shstrndx(endian, bytes).ok()? as usize)?.data(endian, bytes).ok()?;
        let is_usual = |section: &elf::SectionHeader64<LittleEndian>| {
            let name = names.get(section.sh_name(endian) as usize..).unwrap_or_default();
            // Most names differ in their second byte, which is quicker to look at than to call `memcmp`.
            // LLVM knows its device section by type, whatever its name.
            section.sh_type(endian) != SHT_LLVM_OFFLOADING
                && USUAL_SECTION_PREFIXES.iter().any(|start| name.get(1) == start.get(1) && name.starts_with(start))
        };
        Some(sections.iter().skip(1).all(is_usual))
    };
    check() == Some(true) && ImageFormat::of(bytes) == ImageFormat::Elf
}
