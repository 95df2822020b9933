//! Reads what a dynamic library defines and needs, so that fatlink can predict how the CPU's linker will resolve
//! symbols. The library may be an ELF file with symbol versions, a DLL, a dylib, or the text stub (`.tbd`) that stands
//! for a dylib in Apple's SDKs.

use bstr::ByteSlice;
use object::{
    Endianness, File, Object, ObjectSymbol, elf,
    read::elf::{ElfFile, FileHeader},
};

use super::symbols;
use crate::base::{Arena, Result, Symbol, SymbolState};

#[derive(Default)]
pub(crate) struct SharedLibrary<'a> {
    pub(crate) soname: Option<&'a [u8]>,
    /// The sonames of the libraries that it depends on.
    pub(crate) needs: Vec<&'a [u8]>,
    pub(crate) symbols: Vec<Symbol<'a>>,
    /// Whether it was linked with `-Bsymbolic`, so that its code uses its own definitions whatever else is loaded.
    pub(crate) is_symbolic: bool,
}

/// Whether the file is a `.tbd`, in YAML or JSON.
pub(crate) fn is_text_stub(bytes: &[u8]) -> bool {
    let head = &bytes[..bytes.len().min(4096)];
    head.starts_with(b"---") || (head.trim_ascii_start().starts_with(b"{") && bytes.contains_str("tapi_tbd_version"))
}

/// Reads a dynamic library. If `with_unversioned_references` is set, a reference to `name@VERSION` is listed as one to
/// `name` too.
pub(crate) fn shared_library<'a>(
    bytes: &'a [u8],
    with_unversioned_references: bool,
    arena: &'a Arena,
) -> Result<SharedLibrary<'a>> {
    if is_text_stub(bytes) {
        return Ok(SharedLibrary { symbols: stub_symbols(bytes), ..SharedLibrary::default() });
    }
    let symbols = match File::parse(bytes)? {
        File::Elf32(elf) => return read_elf(&elf, with_unversioned_references, arena),
        File::Elf64(elf) => return read_elf(&elf, with_unversioned_references, arena),
        // Outside ELF, a library's undefined symbols play no part in a link.
        _ => symbols(bytes)?.into_iter().filter(Symbol::is_defined).collect(),
    };
    Ok(SharedLibrary { symbols, ..SharedLibrary::default() })
}

/// Returns the definitions that a file gives to a link which takes its symbols and none of its content, as
/// `--just-symbols` does.
pub(crate) fn lent_symbols(bytes: &[u8]) -> Result<SharedLibrary<'_>> {
    let symbols = if is_text_stub(bytes) {
        stub_symbols(bytes)
    } else {
        let file = File::parse(bytes)?;
        let defined = file.symbols().filter(|symbol| symbol.is_global() && !symbol.is_undefined());
        defined.filter_map(|symbol| Some(definition(symbol.name_bytes().ok()?, false))).collect()
    };
    Ok(SharedLibrary { symbols, ..SharedLibrary::default() })
}

pub(crate) fn has_soname(bytes: &[u8]) -> bool {
    matches!(File::parse(bytes), Ok(File::Elf64(elf)) if dynamic_names(&elf).is_ok_and(|names| names.soname.is_some()))
}

fn definition(name: &[u8], weak: bool) -> Symbol<'_> {
    Symbol { name, state: SymbolState::Defined, weak, function: false, hidden: false }
}

/// Reads the library's dynamic section. The result has no symbols yet.
fn dynamic_names<'a>(file: &ElfFile<'a, impl FileHeader<Endian = Endianness>>) -> Result<SharedLibrary<'a>> {
    let mut library = SharedLibrary::default();
    let dynamic = file.elf_section_table().dynamic_table(file.endian(), file.data())?;
    for entry in dynamic.iter() {
        match entry.tag {
            elf::DT_SONAME => library.soname = Some(dynamic.string(entry)?),
            elf::DT_NEEDED => library.needs.push(dynamic.string(entry)?),
            elf::DT_SYMBOLIC => library.is_symbolic = true,
            elf::DT_FLAGS => library.is_symbolic |= entry.val & elf::DF_SYMBOLIC.0 != 0,
            _ => {}
        }
    }
    Ok(library)
}

/// Reads an ELF library. A symbol with a version goes by `name@VERSION`, and the default version of a definition goes
/// by `name` as well.
fn read_elf<'a>(
    file: &ElfFile<'a, impl FileHeader<Endian = Endianness>>,
    with_unversioned_references: bool,
    arena: &'a Arena,
) -> Result<SharedLibrary<'a>> {
    let mut library = dynamic_names(file)?;
    let endian = file.endian();
    let versions = file.elf_section_table().versions(endian, file.data())?.unwrap_or_default();
    // All versioned names are built in one buffer, and each symbol remembers its range there.
    let mut names = Vec::new();
    let mut versioned = Vec::new();
    let globals = file.dynamic_symbols().filter(ObjectSymbol::is_global);
    for (stored, symbol) in globals.zip(symbols(file.data())?) {
        let index = versions.version_index(endian, stored.index());
        let version = versions.version(index.index())?;
        let is_default =
            if symbol.is_defined() { !index.is_hidden() } else { version.is_none() || with_unversioned_references };
        if is_default {
            library.symbols.push(symbol);
        }
        if let Some(version) = version {
            let start = names.len();
            names.extend([symbol.name, b"@", version.name()].into_iter().flatten());
            versioned.push((symbol, start..names.len()));
        }
    }
    let names = arena.keep(names);
    library.symbols.extend(versioned.into_iter().map(|(symbol, name)| Symbol { name: &names[name], ..symbol }));
    Ok(library)
}

/// The names in a stub's lists of symbols. YAML and JSON both write these as `KEY: [ NAME, NAME ]`. Targets are not
/// told apart, and Objective-C's lists are left out.
fn stub_symbols(text: &[u8]) -> Vec<Symbol<'_>> {
    let mut symbols = Vec::new();
    let is_padding = |byte: &u8| byte.is_ascii_whitespace() || b"'\":".contains(byte);
    for (before, list) in text.split_str("]").filter_map(|part| part.rsplit_once_str("[")) {
        let key = before.rsplit(is_padding).find(|word| !word.is_empty()).unwrap_or_default();
        if key.ends_with(b"symbols") || matches!(key, b"global" | b"weak" | b"thread_local") {
            let names = list.split(|byte| is_padding(byte) || *byte == b',').filter(|name| !name.is_empty());
            symbols.extend(names.map(|name| definition(name, key.starts_with(b"weak"))));
        }
    }
    symbols
}
