//! Reads the global symbols of a host file, which is an object, bitcode, a library or a program for the CPU, into one
//! form for all formats.
//!
//! A native file is one of machine code, and not bitcode. A `ReadAllowance` caps the bytes that a file's tables may
//! refer to, since they can name the same bytes many times.

use foldhash::HashSet;
use object::{
    BinaryFormat, File, Object, ObjectKind, ObjectSection, ObjectSymbol, SectionKind, SymbolIndex, SymbolKind,
    coff::{CoffFile, CoffHeader, ImportType, Symbol as _},
};

use super::{HostFile, damaged};
use crate::base::{ReadAllowance, Result, Symbol, SymbolState};

/// Returns the global symbols in file order. For a linked file they are the symbols that the dynamic loader sees.
pub(crate) fn symbols(bytes: &[u8]) -> Result<Vec<Symbol<'_>>> {
    let file = match HostFile::parse(bytes)? {
        HostFile::Native(file) => file,
        HostFile::Bitcode(file) => return file.symbols(),
        HostFile::Import(file) => return Ok(vec![definition(file.symbol(), file.import_type() == ImportType::Code)]),
    };
    let allowance = &mut ReadAllowance::new(bytes.len(), "object file");
    match &file {
        File::Elf64(elf) if file.kind() == ObjectKind::Relocatable => collect(elf.symbols(), allowance),
        File::Coff(coff) => coff_symbols(coff, allowance),
        File::CoffBig(coff) => coff_symbols(coff, allowance),
        File::Pe32(pe) => exports(pe.export_table().map_err(damaged)?, allowance),
        File::Pe64(pe) => exports(pe.export_table().map_err(damaged)?, allowance),
        _ if file.format() == BinaryFormat::Elf && file.dynamic_symbol_table().is_some() => {
            collect(file.dynamic_symbols(), allowance)
        }
        _ => collect(file.symbols(), allowance),
    }
}

fn definition(name: &[u8], function: bool) -> Symbol<'_> {
    Symbol { name, state: SymbolState::Defined, weak: false, function, hidden: false }
}

fn to_symbol<'a>(symbol: &impl ObjectSymbol<'a>, allowance: &mut ReadAllowance) -> Result<Symbol<'a>> {
    let is_macho = matches!(symbol.flags(), object::SymbolFlags::MachO { .. });
    // Mach-O writes a common symbol as an undefined one with a size.
    let state = if symbol.is_common() || (is_macho && symbol.is_undefined() && symbol.address() != 0) {
        SymbolState::Common
    } else if symbol.is_undefined() {
        SymbolState::Undefined
    } else {
        SymbolState::Defined
    };
    let name = allowance.count(symbol.name_bytes().map_err(damaged)?)?;
    let hidden = symbol.flags().elf_visibility().is_some_and(|visibility| visibility != object::elf::STV_DEFAULT);
    Ok(Symbol { name, state, weak: symbol.is_weak(), function: symbol.kind() == SymbolKind::Text, hidden })
}

fn collect<'a>(
    symbols: impl Iterator<Item = impl ObjectSymbol<'a>>,
    allowance: &mut ReadAllowance,
) -> Result<Vec<Symbol<'a>>> {
    symbols.filter(ObjectSymbol::is_global).map(|symbol| to_symbol(&symbol, allowance)).collect()
}

/// Returns the global symbols of a COFF object.
///
/// COFF has one form for weak definitions and weak references, the weak external, which is a name that falls back on
/// another symbol. A weak external is a definition if its fallback lies in a section.
fn coff_symbols<'a, Header: CoffHeader>(
    file: &CoffFile<'a, &'a [u8], Header>,
    allowance: &mut ReadAllowance,
) -> Result<Vec<Symbol<'a>>> {
    let table = file.coff_symbol_table();
    let globals = file.symbols().filter(ObjectSymbol::is_global);
    globals
        .map(|stored| {
            let mut symbol = to_symbol(&stored, allowance)?;
            if stored.coff_symbol().has_aux_weak_external() {
                let fallback: SymbolIndex = table.aux_weak_external(stored.index()).map_err(damaged)?.default_symbol();
                let in_section = file.symbol_by_index(fallback).map_err(damaged)?.section_index().is_some();
                symbol.state = if in_section { SymbolState::Defined } else { SymbolState::Undefined };
            }
            Ok(symbol)
        })
        .collect()
}

/// Returns the names that a DLL exports.
fn exports<'a>(
    table: Option<object::read::pe::ExportTable<'a>>,
    allowance: &mut ReadAllowance,
) -> Result<Vec<Symbol<'a>>> {
    let Some(table) = table else { return Ok(Vec::new()) };
    let name =
        |(pointer, _)| Ok(definition(allowance.count(table.name_from_pointer(pointer).map_err(damaged)?)?, false));
    table.name_iter().map(name).collect()
}

/// A variable that a native file defines, be its symbol global or local.
pub(crate) struct HostVariable<'a> {
    pub(crate) name: &'a [u8],
    /// Whether it lies among the data that is read-only once the loader has relocated it.
    pub(crate) is_constant: bool,
}

/// The variables of a native file. There are none for a file that cannot be read, or for bitcode.
pub(crate) fn variables(bytes: &[u8]) -> Vec<HostVariable<'_>> {
    let Ok(file) = File::parse(bytes) else { return Vec::new() };
    let mut allowance = ReadAllowance::new(bytes.len(), "object file");
    let symbols = file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Data);
    let variables = symbols.filter_map(|symbol| {
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let is_relro = section.name().is_ok_and(|name| name.starts_with(".data.rel.ro"));
        let is_read_only = matches!(section.kind(), SectionKind::ReadOnlyData | SectionKind::ReadOnlyString);
        let name = allowance.count(symbol.name_bytes().ok()?).ok()?;
        Some(HostVariable { name, is_constant: is_read_only || is_relro })
    });
    variables.collect()
}

/// Returns the names of the `const` variables of a native file, except those that a writable variable has too.
pub(crate) fn constants(bytes: &[u8]) -> HashSet<&[u8]> {
    let (constant, writable): (Vec<_>, Vec<_>) =
        variables(bytes).into_iter().partition(|variable| variable.is_constant);
    let writable: HashSet<&[u8]> = writable.into_iter().map(|variable| variable.name).collect();
    constant.into_iter().map(|variable| variable.name).filter(|name| !writable.contains(name)).collect()
}
