//! Reads what decides whether a linker loads an object and further libraries: the symbols as the linker sees them, the
//! marks of LTO and Objective-C, and embedded options. fatlink uses these to predict which objects the CPU's linker
//! will load.
//!
//! An object may carry linker options, as `#pragma comment(lib, …)` and Apple's modules put them there. COFF has a line
//! of them in `.drectve`. ELF has library names in `.deplibs`, which only lld reads. Mach-O has one `LC_LINKER_OPTION`
//! command for each option: a header of twelve bytes, then its words as C strings.

use std::ffi::OsString;

use object::{File, Object, ObjectSection, macho};

use super::{FileKind, identify, is_ordinary, symbols};
use crate::{
    base::{Arena, Cursor, Result, Symbol, SymbolState, sys::files::os_string},
    format::container::{self, Container, bundle},
};

// These are the kinds of symbols in GCC's LTO symbol table. The only other kind is `GCCPK_COMMON`.
const GCCPK_DEF: u8 = 0;
const GCCPK_WEAKDEF: u8 = 1;
const GCCPK_UNDEF: u8 = 2;
const GCCPK_WEAKUNDEF: u8 = 3;

/// Returns the symbols as the linker sees them. A member that is no object, such as a text file, has none.
pub(crate) fn linker_symbols<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<Symbol<'a>>> {
    // With `-flto`, a HIP object may be an offload bundle, which has the CPU's bitcode as one of its entries.
    let is_bundle = container::recognise(bytes) == Some(Container::Bundle);
    let bytes = if is_bundle { bundle::host_entry(bytes, arena)?.unwrap_or_default() } else { bytes };
    if !matches!(identify(bytes), FileKind::Object | FileKind::Bitcode) {
        return Ok(Vec::new());
    }
    let mut symbols = symbols(bytes)?;
    if symbols.iter().any(|symbol| symbol.name == b"__gnu_lto_slim") {
        symbols = gcc_lto_symbols(bytes)?;
    }
    // A member of an import library defines the pointer `__imp_NAME`, and for a function also `NAME` itself.
    if let (Ok(object::FileKind::CoffImport), [symbol]) = (object::FileKind::parse(bytes), &symbols[..]) {
        let pointer = Symbol { name: arena.keep([b"__imp_", symbol.name].concat()), ..*symbol };
        symbols.retain(|symbol| symbol.function);
        symbols.push(pointer);
    }
    Ok(symbols)
}

/// Whether the object holds code for link-time optimisation, be it LLVM's or GCC's.
pub(crate) fn is_lto(bytes: &[u8]) -> bool {
    identify(bytes) == FileKind::Bitcode
        || File::parse(bytes).is_ok_and(|file| file.sections().any(|section| is_gcc_symbol_table(&section)))
}

fn is_gcc_symbol_table(section: &object::Section<'_, '_>) -> bool {
    section.name_bytes().is_ok_and(|name| name.starts_with(b".gnu.lto_.symtab"))
}

/// Reads the symbols of an object from `gcc -flto`, which lists them in sections of their own. Each record is a name
/// and a COMDAT key as C strings, a kind and a visibility of one byte each, a size of eight bytes and a slot number of
/// four.
fn gcc_lto_symbols(bytes: &[u8]) -> Result<Vec<Symbol<'_>>> {
    let file = File::parse(bytes)?;
    let mut symbols = Vec::new();
    for section in file.sections().filter(is_gcc_symbol_table) {
        let mut table = Cursor::new(section.data()?, "GCC LTO symbol table");
        while !table.rest().is_empty() {
            let name = table.c_string()?;
            table.c_string()?;
            let [kind, visibility, ..] = table.array::<14>()?;
            let state = match kind {
                GCCPK_DEF | GCCPK_WEAKDEF => SymbolState::Defined,
                GCCPK_UNDEF | GCCPK_WEAKUNDEF => SymbolState::Undefined,
                _ => SymbolState::Common,
            };
            // The weak kinds are the odd ones, and visibility 0 is the default.
            symbols.push(Symbol { name, state, weak: kind % 2 == 1, function: false, hidden: visibility != 0 });
        }
    }
    Ok(symbols)
}

/// Whether the object defines an Objective-C class or category.
pub(crate) fn has_objective_c(bytes: &[u8]) -> bool {
    let has =
        |file: File<'_>| ["__objc_classlist", "__objc_catlist"].iter().any(|name| file.section_by_name(name).is_some());
    File::parse(bytes).is_ok_and(has)
}

/// The options that an object carries for the linker.
pub(crate) enum LinkerOptions<'a> {
    /// The text of `.drectve`, which is to be split as a response file is.
    Coff(&'a [u8]),
    /// The arguments of all `LC_LINKER_OPTION` commands.
    MachO(Vec<OsString>),
    /// The library names in `.deplibs`.
    ElfLibraries(Vec<OsString>),
}

/// Reads an object's linker options. Returns `None` for most objects, and for a damaged one, which is reported when its
/// symbols are read.
pub(crate) fn linker_options(bytes: &[u8]) -> Option<LinkerOptions<'_>> {
    if is_ordinary(bytes) {
        return None;
    }
    let file = File::parse(bytes).ok()?;
    let section = |name| file.section_by_name(name)?.data().ok();
    match &file {
        File::Coff(_) | File::CoffBig(_) => section(".drectve").map(LinkerOptions::Coff),
        File::MachO64(file) => {
            let mut arguments = Vec::new();
            let mut commands = file.macho_load_commands().ok()?;
            while let Some(command) = commands.next().ok()? {
                if command.cmd() == macho::LC_LINKER_OPTION {
                    arguments.extend(c_strings(command.raw_data().get(12..)?));
                }
            }
            Some(LinkerOptions::MachO(arguments))
        }
        _ => Some(LinkerOptions::ElfLibraries(c_strings(section(".deplibs")?).collect())),
    }
}

fn c_strings(bytes: &[u8]) -> impl Iterator<Item = OsString> {
    bytes.split(|&byte| byte == 0).filter(|word| !word.is_empty()).map(os_string)
}
