//! Reads what `fatlink inspect` needs of a linked program: the slices of Apple's universal binary, and the names of
//! symbols and sections, which show how the program uses a GPU runtime.
//!
//! A native file is one of machine code, and not bitcode. A `ReadAllowance` caps the bytes that a file's tables may
//! refer to, since they can name the same bytes many times.

use object::{
    Object, ObjectSection, ObjectSymbol,
    read::macho::{FatArch, MachOFatFile},
};

use super::{HostFile, damaged};
use crate::base::{ReadAllowance, Result};

/// Returns the slices of Apple's universal binary, each of which is a file for one CPU, with the names of their CPUs.
pub(crate) fn slices(bytes: &[u8]) -> Result<Vec<(String, &[u8])>> {
    fn read<Arch: FatArch>(bytes: &[u8]) -> object::Result<Vec<(String, &[u8])>> {
        let slice = |arch: &Arch| Ok((format!("{:?}", arch.architecture()).to_lowercase(), arch.data(bytes)?));
        MachOFatFile::<Arch>::parse(bytes)?.arches().iter().map(slice).collect()
    }
    let has_64_bit_header = object::FileKind::parse(bytes) == Ok(object::FileKind::MachOFat64);
    let slices = if has_64_bit_header {
        read::<object::macho::FatArch64>(bytes)
    } else {
        read::<object::macho::FatArch32>(bytes)
    };
    let slices = slices.map_err(|cause| damaged(cause).at(0))?;
    let mut allowance = ReadAllowance::new(bytes.len(), "universal file");
    slices.iter().try_for_each(|(_, slice)| allowance.spend(slice.len()))?;
    Ok(slices)
}

/// All names in a file, local ones too, without Mach-O's leading underscore.
#[derive(Default)]
pub(crate) struct LinkedNames<'a> {
    pub(crate) defined: Vec<&'a [u8]>,
    /// The undefined symbols that are not weak.
    pub(crate) imported: Vec<&'a [u8]>,
    /// The sections' names, which in Mach-O read `SEGMENT,section`.
    pub(crate) sections: Vec<Vec<u8>>,
    /// Whether the local symbols are gone, so that a missing name proves nothing.
    pub(crate) is_stripped: bool,
}

/// Reads the names in a native file. The lists are empty for bitcode.
pub(crate) fn names(bytes: &[u8]) -> Result<LinkedNames<'_>> {
    let HostFile::Native(file) = HostFile::parse(bytes)? else { return Ok(LinkedNames::default()) };
    let is_local_function =
        |symbol: object::Symbol<'_, '_>| symbol.is_local() && symbol.kind() == object::SymbolKind::Text;
    let mut names = LinkedNames { is_stripped: !file.symbols().any(is_local_function), ..LinkedNames::default() };
    let mut allowance = ReadAllowance::new(bytes.len(), "object file");
    for symbol in file.symbols().chain(file.dynamic_symbols()) {
        let name = allowance.count(symbol.name_bytes().map_err(damaged)?)?;
        // GNU ld writes an import's version into the name in the full table.
        let name = c_name(&file, name).split(|&byte| byte == b'@').next().unwrap_or_default();
        if !symbol.is_undefined() {
            names.defined.push(name);
        } else if !symbol.is_weak() {
            names.imported.push(name);
        }
    }
    // PE and Mach-O list their imports apart from the symbols, and keep that list when they are stripped.
    if matches!(file.format(), object::BinaryFormat::Pe | object::BinaryFormat::MachO) {
        for import in file.imports().map_err(damaged)? {
            let name = import.map_err(damaged)?.name().into_name();
            names.imported.extend(name.map(|name| c_name(&file, name)));
        }
    }
    let full_name = |section: object::Section<'_, '_>| {
        let name = section.name_bytes().ok()?;
        Some(section.segment_name_bytes().ok()?.map_or(name.to_vec(), |segment| [segment, b",", name].concat()))
    };
    for name in file.sections().filter_map(full_name) {
        allowance.spend(name.len())?;
        names.sections.push(name);
    }
    Ok(names)
}

/// Visits every symbol, local ones too, with its name in C and whether it is undefined. Bitcode has none.
pub(crate) fn each_c_symbol(bytes: &[u8], mut visit: impl FnMut(&[u8], bool)) -> Result<()> {
    if object::FileKind::parse(bytes).is_ok() {
        let file = object::File::parse(bytes)?;
        for symbol in file.symbols() {
            visit(c_name(&file, symbol.name_bytes()?), symbol.is_undefined());
        }
    }
    Ok(())
}

/// Returns the name as C spells it, which is without the underscore that Mach-O puts in front.
fn c_name<'n>(file: &object::File<'_>, stored: &'n [u8]) -> &'n [u8] {
    if file.format() == object::BinaryFormat::MachO { stored.strip_prefix(b"_").unwrap_or(stored) } else { stored }
}
