//! Reads what a host file (an object or a program for the CPU) says about its machine, its compiler, its source and its
//! size in memory.
//!
//! A `Machine` is the CPU, the triple and the object format, which any object that fatlink adds to the link must share.

use std::borrow::Cow;

use object::{
    Endianness, File, FileFlags, LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind,
    elf::{self, FileHeader64},
    pe::ImportObjectHeader,
    read::{
        coff::CoffHeader,
        elf::{FileHeader, SectionHeader, Sym},
    },
};

use super::HostFile;
use crate::{
    base::{
        Error, Result,
        machine::{CPUS, ElfCpu, Machine, ObjectFormat},
    },
    format::host::SHF_X86_64_LARGE,
};

/// Returns the machine that a host file is for. A COFF object does not say which kind of linker it is for, so it counts
/// as MSVC's until the linker's flavour decides.
pub(crate) fn machine(bytes: &[u8]) -> Result<Machine> {
    let coff = |number: u16| (ObjectFormat::Msvc, CPUS.iter().find(|cpu| cpu.coff.contains(&number)));
    let macho = |number: u32| (ObjectFormat::MachO, CPUS.iter().find(|cpu| cpu.macho == Some(number)));
    let mut elf_flags = None;
    let (format, cpu) = match HostFile::parse(bytes)? {
        HostFile::Bitcode(file) => {
            return Machine::from_triple(&file.triple()?)
                .map_err(|_| Error::unsupported("the bitcode names no target"));
        }
        HostFile::Import(_) => coff(ImportObjectHeader::parse(bytes, &mut 0)?.machine.get(LittleEndian).0),
        HostFile::Native(File::Coff(file)) => coff(file.coff_header().machine().0),
        HostFile::Native(File::CoffBig(file)) => coff(file.coff_header().machine().0),
        HostFile::Native(File::Pe32(file)) => coff(file.nt_headers().file_header.machine().0),
        HostFile::Native(File::Pe64(file)) => coff(file.nt_headers().file_header.machine().0),
        HostFile::Native(File::MachO32(file)) => macho(file.macho_header().cputype.get(file.endian()).0),
        HostFile::Native(File::MachO64(file)) => macho(file.macho_header().cputype.get(file.endian()).0),
        HostFile::Native(file) => {
            if let FileFlags::Elf { e_flags, .. } = file.flags() {
                elf_flags = Some(e_flags.0);
            }
            (ObjectFormat::Elf, CPUS.iter().find(|cpu| Some(cpu.elf) == ElfCpu::of(bytes)))
        }
    };
    let cpu = cpu.ok_or_else(|| Error::unsupported("the object is not for a known host CPU"))?;
    Ok(Machine { elf_flags, ..Machine::from_triple(&cpu.triple(format))? })
}

/// The LLVM that compiled a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Producer {
    pub(crate) llvm_major: u32,
    /// The compiler's name as it is stored, such as `Debian clang version 22.1.8` or `LLVM22.1.8`.
    pub(crate) text: String,
}

impl Producer {
    /// Reads the version that follows `marker` in the text.
    fn parse(text: &str, marker: &str) -> Option<Self> {
        let (major, _) = text.split_once(marker)?.1.split_once('.')?;
        Some(Self { llvm_major: major.parse().ok()?, text: text.to_owned() })
    }
}

/// The newest clang named in `.comment`, or the LLVM that wrote the bitcode. COFF and Mach-O objects name none.
pub(crate) fn producer(bytes: &[u8]) -> Option<Producer> {
    match HostFile::parse(bytes).ok()? {
        HostFile::Bitcode(file) => Producer::parse(&file.producer()?, "LLVM"),
        HostFile::Native(file) => {
            let comments = file.section_by_name(".comment")?.data().ok()?.split(|&byte| byte == 0);
            comments.filter_map(|comment| Producer::parse(str::from_utf8(comment).ok()?, "clang version ")).max()
        }
        HostFile::Import(_) => None,
    }
}

/// The source file that an object or bitcode was compiled from.
pub(crate) fn source_name(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    match HostFile::parse(bytes).ok()? {
        HostFile::Bitcode(file) => Some(file.modules().next()?.ok()?.source_name.into()),
        HostFile::Native(file) => {
            file.symbols().find(|symbol| symbol.kind() == SymbolKind::File)?.name_bytes().ok().map(Cow::from)
        }
        HostFile::Import(_) => None,
    }
}

/// Returns the bytes of memory that an ELF object takes in a program, without its large sections (`SHF_X86_64_LARGE`).
/// For any other file it returns the file's length.
pub(crate) fn memory_size(object: &[u8]) -> u64 {
    // The tables are read directly, since this function runs on every object of the link.
    let measure = || {
        let header = FileHeader64::<Endianness>::parse(object).ok()?;
        let endian = header.endian().ok()?;
        let mut total = 0;
        let mut symbols = &[][..];
        for section in header.section_headers(endian, object).ok()? {
            if section.sh_flags(endian).0 & (elf::SHF_ALLOC.0 | SHF_X86_64_LARGE.0) == elf::SHF_ALLOC.0 {
                total = section.sh_size(endian).saturating_add(total);
            } else if section.sh_type(endian) == elf::SHT_SYMTAB {
                symbols = section.data_as_array::<elf::Sym64<Endianness>, _>(endian, object).ok()?;
            }
        }
        let commons = symbols.iter().filter(|symbol| symbol.is_common(endian));
        Some(commons.map(|symbol| symbol.st_size(endian)).fold(total, u64::saturating_add))
    };
    measure().unwrap_or(object.len() as u64)
}

/// Whether an object has anything that would be loaded.
pub(crate) fn has_code_or_data(object: &[u8]) -> Result<bool> {
    let header = FileHeader64::<Endianness>::parse(object)?;
    let endian = header.endian()?;
    let is_loaded = |section: &elf::SectionHeader64<Endianness>| {
        section.sh_flags(endian).0 & elf::SHF_ALLOC.0 != 0 && section.sh_type(endian) != elf::SHT_NOTE
    };
    Ok(header.section_headers(endian, object)?.iter().any(|section| is_loaded(section) && section.sh_size(endian) > 0))
}
