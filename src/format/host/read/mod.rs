//! Reads host files, which are the objects, libraries and programs of the CPU and not of the GPU. One set of functions
//! serves ELF, COFF and PE, Mach-O, and bitcode. This file tells the kinds of file apart, and each submodule answers
//! one kind of question.

mod entries;
mod fixup;
mod linked;
mod objects;
mod ordinary;
mod packed_relocations;
mod pointers;
mod properties;
mod records;
mod sections;
mod shared;
mod symbols;
mod universal;
mod unread;

pub(crate) use self::{
    entries::{OffloadEntry, all_entries, entries, entry_array_name, is_entry_array},
    linked::{LinkedNames, each_c_symbol, names, slices},
    objects::{LinkerOptions, has_objective_c, is_lto, linker_options, linker_symbols},
    ordinary::is_ordinary,
    packed_relocations::packed_addends,
    properties::{has_code_or_data, machine, memory_size, producer, source_name},
    records::{FatBinaryRecord, OpenMpRecord, PointerDestination, Records, records},
    sections::{DeviceSection, OLD_DRIVER_PREFIX, SectionRole, data_sections, device_sections, sections_named},
    shared::{SharedLibrary, has_soname, is_text_stub, lent_symbols, shared_library},
    symbols::{constants, symbols, variables},
    universal::slice_for,
    unread::{describe_unread, is_debug_file, is_kpack, unread_sections},
};
use crate::{
    base::{Error, Result},
    format::bitcode::{self, Bitcode},
};

// These are the values of ELF's `e_type`.
const ET_REL: u8 = 1;
const ET_EXEC: u8 = 2;
const ET_DYN: u8 = 3;
// These are the values of Mach-O's `filetype`.
const MH_OBJECT: u8 = 1;
const MH_EXECUTE: u8 = 2;
const MH_DYLIB: u8 = 6;
const MH_BUNDLE: u8 = 8;
const MH_DYLIB_STUB: u8 = 9;

/// What a file is to a linker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    /// A relocatable object, or a member of a Windows import library.
    Object,
    Bitcode,
    /// A shared library, or in ELF a position-independent executable, which has the same type.
    SharedLibrary,
    Executable,
    Archive,
    /// Apple's file of one slice for each CPU.
    Universal,
    Other,
}

/// Tells the kind of a file by its header alone. The rest of the file may still be damaged.
pub(crate) fn identify(bytes: &[u8]) -> FileKind {
    use object::FileKind as Format;

    if bitcode::is_bitcode(bytes) {
        return FileKind::Bitcode;
    }
    if bytes.starts_with(b"!<arch>\n") || bytes.starts_with(b"!<thin>\n") {
        return FileKind::Archive;
    }
    // The closure reads ELF's `e_type` (bytes 16 and 17) or Mach-O's `filetype` (bytes 12 to 15). Both are small
    // numbers, so the field's bytes can be merged whatever their order.
    let file_type = |field: std::ops::Range<usize>| bytes.get(field).map(|field| field.iter().fold(0, |a, b| a | b));
    match Format::parse(bytes) {
        Ok(Format::Elf32 | Format::Elf64) => match file_type(16..18) {
            Some(ET_REL) | None => FileKind::Object,
            Some(ET_EXEC) => FileKind::Executable,
            Some(ET_DYN) => FileKind::SharedLibrary,
            _ => FileKind::Other,
        },
        Ok(Format::MachO32 | Format::MachO64) => match file_type(12..16) {
            Some(MH_OBJECT) => FileKind::Object,
            Some(MH_EXECUTE) => FileKind::Executable,
            Some(MH_DYLIB | MH_BUNDLE | MH_DYLIB_STUB) => FileKind::SharedLibrary,
            _ => FileKind::Other,
        },
        Ok(Format::Pe32 | Format::Pe64) => match object::File::parse(bytes).map(|file| object::Object::kind(&file)) {
            Ok(object::ObjectKind::Dynamic) => FileKind::SharedLibrary,
            _ => FileKind::Executable,
        },
        Ok(Format::Coff | Format::CoffBig | Format::CoffImport) => FileKind::Object,
        Ok(Format::MachOFat32 | Format::MachOFat64) => FileKind::Universal,
        _ => FileKind::Other,
    }
}

/// A parsed file, in one of the three forms that need different readers.
enum HostFile<'a> {
    /// A file of machine code: ELF, COFF, PE or Mach-O.
    Native(object::File<'a>),
    Bitcode(Bitcode<'a>),
    /// The short form that a member of a Windows import library takes.
    Import(object::coff::ImportFile<'a>),
}

impl<'a> HostFile<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        if bitcode::is_bitcode(bytes) {
            Bitcode::parse(bytes).map(Self::Bitcode)
        } else if object::FileKind::parse(bytes) == Ok(object::FileKind::CoffImport) {
            object::coff::ImportFile::parse(bytes).map(Self::Import).map_err(damaged)
        } else {
            object::File::parse(bytes).map(Self::Native).map_err(|cause| {
                damaged(cause).at(0).note(format!("the file has {} bytes; it may have been cut short", bytes.len()))
            })
        }
    }
}

fn damaged(cause: object::read::Error) -> Error {
    Error::damaged(format!("damaged object file: {cause}"))
}
