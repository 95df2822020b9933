//! Reads what cubins, AMD code objects and the CPU's files have in common: the code that each kernel's symbol covers,
//! and the bytes that names and debug data take. `inspect` reports both.
//!
//! An image is device code for one target. A `ReadAllowance` caps the bytes that a file's tables may refer to, since
//! they can name the same bytes many times.

use foldhash::HashMap;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::{Kernel, KernelWithCode, damaged};
use crate::base::{ReadAllowance, Result};

/// Gives each kernel the bytes that its symbol covers.
pub(super) fn with_code(image: &[u8], kernels: Vec<Kernel>) -> Result<Vec<KernelWithCode<'_>>> {
    let file = object::File::parse(image).map_err(damaged)?;
    let mut allowance = ReadAllowance::new(image.len(), "image");
    let mut functions = HashMap::default();
    // `.symtab` comes after `.dynsym`, so that its entries win.
    for symbol in file.dynamic_symbols().chain(file.symbols()).filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
        let code = section.and_then(|section| section.data_range(symbol.address(), symbol.size()).ok()?);
        let name = allowance.count(symbol.name_bytes().map_err(damaged)?)?;
        if let Some(code) = code {
            functions.insert(name, code);
        }
    }
    let attach_code = |kernel: Kernel| {
        let code = functions.get(kernel.symbol.as_bytes()).map(|code| allowance.count(code)).transpose()?;
        Ok((kernel, code))
    };
    kernels.into_iter().map(attach_code).collect()
}

/// The bytes of a file or image that say what its code is called and where it came from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Overhead {
    /// The size of the string tables.
    pub(crate) names: u64,
    /// The size of the debug sections.
    pub(crate) debug: u64,
}

impl Overhead {
    /// Measures a file. One that has no sections has no overhead.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let mut overhead = Self::default();
        let file = object::File::parse(bytes);
        for section in file.iter().flat_map(|file| file.sections()) {
            let sum = match section.name().unwrap_or_default() {
                ".strtab" | ".shstrtab" | ".dynstr" => &mut overhead.names,
                name if is_debug_section(name) => &mut overhead.debug,
                _ => continue,
            };
            *sum = sum.saturating_add(section.file_range().map_or(0, |(_, size)| size));
        }
        overhead
    }
}

/// Whether the section holds debug data or the relocations for that data. The second copy that cubins have from sm_100
/// on, under `.nv.merc`, counts too.
pub(super) fn is_debug_section(name: &str) -> bool {
    let name = [".nv.merc", ".rela", ".rel"].iter().fold(name, |name, start| name.strip_prefix(start).unwrap_or(name));
    [".debug", ".zdebug", ".nv_debug", "__debug_"].iter().any(|start| name.starts_with(start))
}
