//! Reads the target, the kernels and the symbols of a cubin, which is NVIDIA machine code in an ELF file. The format is
//! not published; this follows CUDA 12 and 13.
//!
//! A kernel is a function symbol with a flag in `st_other`. `.nv.info`, `.nv.info.NAME` and `.nv.compat` hold
//! attributes: a format byte, an attribute byte and a 16-bit value, which in format 4 is the length of data that
//! follows. A kernel's shared memory is the size of `.nv.shared.NAME`.
//!
//! A `head` is the first bytes of a cubin, with which `inspect` avoids decompressing all of it. `Suffix::Specific` is
//! the `a` of `sm_90a`. A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the
//! same bytes many times.

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use object::{
    LittleEndian as Le, SectionIndex, elf,
    read::elf::{FileHeader, SectionHeader, SectionTable, Sym},
};

use super::{Kernel, damaged};
use crate::base::{
    Cursor, ReadAllowance, Result, Symbol, SymbolState,
    target::{Sm, Suffix},
};

type CubinHeader = elf::FileHeader64<Le>;

/// The flag in `st_other` that marks a kernel.
pub(super) const STO_CUDA_ENTRY: u8 = 0x10;
/// The flag in `st_other` that marks a managed variable.
pub(super) const STO_CUDA_MANAGED: u8 = 0x04;
/// The flag in `st_other` that marks a variable in shared memory.
const STO_CUDA_SHARED: u8 = 0x40;
/// The section that names the tools that made a cubin, with their versions and command lines.
pub(super) const TOOLKIT_NOTE: &[u8] = b".note.nv.tkinfo";
/// The section that names the virtual architecture, as CUDA 13 and CUDA 12 call it.
const TARGET_NOTES: [&[u8]; 2] = [b".note.nv.cuinfo", b".note.nv.cuver"];
/// The sections that hold `__device__` and `__constant__` variables.
const VARIABLE_SECTIONS: [&[u8]; 3] = [b".nv.global", b".nv.global.init", b".nv.constant3"];
/// The first ABI version that keeps the SM number in the second byte of `e_flags`.
const WIDE_FLAGS_ABI: u8 = 8;

/// The flags in `e_flags` for a target such as `sm_90a`, before [`WIDE_FLAGS_ABI`] and from then on.
const EF_CUDA_ACCELERATORS_V1: u32 = 0x800;
const EF_CUDA_ACCELERATORS: u32 = 0x8;

// The formats and attributes of `.nv.info` have the names that `cuobjdump -elf` prints.
/// The format of an attribute whose value is the length of the data that follows.
const EIFMT_SVAL: u8 = 4;
/// The stack that a kernel needs with all that it calls. Only a linked cubin has it, and it is all ones with recursion.
const EIATTR_MIN_STACK_SIZE: u8 = 0x12;
/// The size of a kernel's parameters.
const EIATTR_CBANK_PARAM_SIZE: u8 = 0x19;
const EIATTR_REGCOUNT: u8 = 0x2f;
/// The attribute of `.nv.compat` that is 1 if the code runs on its own GPU alone.
const IS_SPECIFIC: u8 = 9;

struct Cubin<'a> {
    bytes: &'a [u8],
    header: &'a CubinHeader,
    sections: SectionTable<'a, CubinHeader>,
    by_name: HashMap<&'a [u8], &'a elf::SectionHeader64<Le>>,
}

/// One record of `.nv.info` or `.nv.compat`.
struct Attribute<'a> {
    id: u8,
    value: u16,
    data: &'a [u8],
}

impl<'a> Cubin<'a> {
    fn parse(bytes: &'a [u8]) -> object::Result<Self> {
        let header = CubinHeader::parse(bytes)?;
        let sections = header.sections(Le, bytes)?;
        let by_name = sections.iter().map(|section| Ok((sections.section_name(Le, section)?, section)));
        let by_name = by_name.collect::<object::Result<_>>()?;
        Ok(Self { bytes, header, sections, by_name })
    }

    /// Returns the section whose name is `prefix` followed by `name`.
    fn section(&self, prefix: &[u8], name: &[u8]) -> Option<&'a elf::SectionHeader64<Le>> {
        self.by_name.get(&*[prefix, name].concat()).copied()
    }

    /// The symbols that are wanted, each with its name.
    fn named_symbols(
        &self,
        is_wanted: impl Fn(&elf::Sym64<Le>) -> bool,
    ) -> Result<Vec<(&'a [u8], &'a elf::Sym64<Le>)>> {
        let table = self.sections.symbols(Le, self.bytes, elf::SHT_SYMTAB).map_err(damaged)?;
        let mut allowance = ReadAllowance::new(self.bytes.len(), "cubin");
        let with_name = |symbol| Ok((allowance.count(table.symbol_name(Le, symbol).map_err(damaged)?)?, symbol));
        table.iter().filter(|symbol| is_wanted(symbol)).map(with_name).collect()
    }

    /// Returns the attributes in the section whose name is `prefix` followed by `name`.
    fn attributes(&self, prefix: &[u8], name: &[u8]) -> Result<Vec<Attribute<'a>>> {
        let Some(section) = self.section(prefix, name) else { return Ok(Vec::new()) };
        attributes_in(section.data(Le, self.bytes).map_err(damaged)?)
    }
}

fn attributes_in(section: &[u8]) -> Result<Vec<Attribute<'_>>> {
    let mut cursor = Cursor::new(section, "cubin attributes");
    let mut attributes = Vec::new();
    while !cursor.rest().is_empty() {
        let format = cursor.u8()?;
        let id = cursor.u8()?;
        let value = cursor.u16()?;
        let data = cursor.take(if format == EIFMT_SVAL { value.into() } else { 0 })?;
        attributes.push(Attribute { id, value, data });
    }
    Ok(attributes)
}

/// The content of the section `.nv.compat`.
pub(crate) fn compat_section(bytes: &[u8]) -> Option<&[u8]> {
    Cubin::parse(bytes).ok()?.section(b".nv.compat", b"")?.data(Le, bytes).ok()
}

/// Whether this `.nv.compat` section says that the code runs on its own GPU alone.
pub(crate) fn is_marked_specific(compat: &[u8]) -> bool {
    attributes_in(compat)
        .is_ok_and(|all| all.iter().any(|attribute| attribute.id == IS_SPECIFIC && attribute.value == 1))
}

/// Returns the GPU that the cubin is for. A cubin does not record the suffix `f`; only the fatbin around it does.
pub(super) fn sm(bytes: &[u8]) -> Result<Sm> {
    let cubin = Cubin::parse(bytes).map_err(damaged)?;
    let flags = cubin.header.e_flags(Le).0;
    let (number, is_specific) = if cubin.header.e_ident.abi_version < WIDE_FLAGS_ABI {
        (flags & 0xff, flags & EF_CUDA_ACCELERATORS_V1 != 0)
    } else {
        (flags >> 8 & 0xff, flags & EF_CUDA_ACCELERATORS != 0 || compat_section(bytes).is_some_and(is_marked_specific))
    };
    Ok(Sm { number, suffix: if is_specific { Suffix::Specific } else { Suffix::None } })
}

/// Returns the number of the virtual architecture that the cubin was compiled from, such as 80 for `compute_80`. Older
/// cubins have it in the third byte of `e_flags`, and newer ones in a note.
pub(crate) fn virtual_sm_number(bytes: &[u8]) -> Option<u32> {
    /// The number follows the note's header, the name `NVIDIA Corp` and a 16-bit version.
    const OFFSET_IN_NOTE: usize = 26;
    let header = CubinHeader::parse(bytes).ok()?;
    if header.e_ident.abi_version < WIDE_FLAGS_ABI {
        return Some(header.e_flags(Le).0 >> 16 & 0xff);
    }
    let cubin = Cubin::parse(bytes).ok()?;
    let note = TARGET_NOTES.iter().find_map(|name| cubin.section(name, b""))?.data(Le, bytes).ok()?;
    Some(u16::from_le_bytes(*note.get(OFFSET_IN_NOTE..)?.first_chunk()?).into())
}

/// Returns the release of CUDA that made the cubin. Older cubins have it in `e_version`, and newer ones in a note with
/// the output of `ptxas --version`.
pub(super) fn toolkit(bytes: &[u8]) -> Option<(u32, u32)> {
    let cubin = Cubin::parse(bytes).ok()?;
    let number = cubin.header.e_version(Le);
    let Some(note) = cubin.section(TOOLKIT_NOTE, b"") else {
        return (number >= 10).then_some((number / 10, number % 10));
    };
    super::leading_version(note.data(Le, bytes).ok()?.split_once_str("release ")?.1)
}

/// Returns the size of the largest kernel from only the first bytes of a cubin, or `None` if those do not tell.
///
/// The section headers are mostly at the end, beyond `head`. NVIDIA's tools begin a cubin with the names, however, and
/// then the symbols, of which the first is all zeros. What follows a run of zeros is therefore tried as the symbol
/// table.
pub(crate) fn largest_kernel(head: &[u8]) -> Option<u64> {
    // The end of a head may be zeros in place of what could not be decompressed.
    let head = &head[..head.iter().rposition(|&byte| byte != 0)?];
    let header = CubinHeader::parse(head).ok()?;
    if let Ok(sections) = header.section_headers(Le, head) {
        let symbols = sections.iter().find(|section| section.sh_type(Le) == elf::SHT_SYMTAB)?;
        return symbols.data_as_array(Le, head).ok()?.iter().map(kernel_size).max();
    }
    let section_count = header.e_shnum(Le);
    // The null symbol is three words of zeros, and the word after it is not zero.
    let words = head.as_chunks::<8>().0;
    let starts =
        words.array_windows().enumerate().filter(|(_, [a, b, c, next])| [a, b, c] == [&[0; 8]; 3] && *next != [0; 8]);
    // As many zeros may lie between the two tables of names, so the first few runs are tried.
    starts.take(3).find_map(|(index, _)| largest_kernel_in_table(head, 8 * index, section_count))
}

/// Returns the size of the largest kernel if the symbol table starts `start` bytes into `head`.
///
/// The bytes count as the symbol table only if they have a function for each section of code that is named before
/// them.
fn largest_kernel_in_table(head: &[u8], start: usize, section_count: u16) -> Option<u64> {
    const SYMBOL_SIZE: usize = size_of::<elf::Sym64<Le>>();
    let (names, table) = head.split_at(start);
    let code_sections =
        memchr::memmem::find_iter(names, b"\0.text.").filter_map(|at| names[at + 1..].split_str("\0").next());
    let code_section_count = code_sections.collect::<HashSet<_>>().len();
    let mut seen = HashSet::default();
    let mut largest = 0;
    for symbol in object::pod::slice_from_bytes::<elf::Sym64<Le>>(table, table.len() / SYMBOL_SIZE).ok()?.0 {
        let section = symbol.st_shndx(Le).0;
        if symbol.st_name(Le) as usize >= start || section >= section_count {
            return None;
        }
        if symbol.st_type() == elf::STT_FUNC && section != 0 && symbol.st_value(Le) == 0 {
            largest = largest.max(kernel_size(symbol));
            if seen.insert(section) && seen.len() == code_section_count {
                return Some(largest);
            }
        }
    }
    None
}

/// Returns the size of a kernel's code, or zero for any other symbol.
fn kernel_size(symbol: &elf::Sym64<Le>) -> u64 {
    if is_kernel(symbol) { symbol.st_size(Le) } else { 0 }
}

/// Estimates how many of a cubin's first bytes [`largest_kernel`] needs, from a `head` that was too short. Each section
/// has a symbol, and its name is stored twice.
pub(crate) fn likely_head(head: &[u8]) -> usize {
    let name_length = head.len() / memchr::memchr_iter(0, head).count().max(1);
    let section_count = CubinHeader::parse(head).map_or(0, |header| header.e_shnum(Le));
    usize::from(section_count) * (name_length * 5 / 2 + size_of::<elf::Sym64<Le>>())
}

/// Returns the kernels with their use of resources.
pub(super) fn kernels(bytes: &[u8]) -> Result<Vec<Kernel>> {
    let cubin = Cubin::parse(bytes).map_err(damaged)?;
    // The data of these attributes is the index of a kernel's symbol, and then the figure.
    let mut values_by_kernel = HashMap::default();
    for attribute in cubin.attributes(b".nv.info", b"")? {
        if matches!(attribute.id, EIATTR_REGCOUNT | EIATTR_MIN_STACK_SIZE) {
            let mut data = Cursor::new(attribute.data, "cubin attributes");
            values_by_kernel.insert((data.u32()? as usize, attribute.id), u64::from(data.u32()?));
        }
    }
    let symbols = cubin.sections.symbols(Le, bytes, elf::SHT_SYMTAB).map_err(damaged)?;
    let mut kernels = Vec::new();
    let mut allowance = ReadAllowance::new(bytes.len(), "cubin");
    for (index, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| is_kernel(symbol)) {
        let name = allowance.count(symbols.symbol_name(Le, symbol).map_err(damaged)?)?;
        let value_of = |id| values_by_kernel.get(&(index, id)).copied();
        let kernel_attributes = cubin.attributes(b".nv.info.", name)?;
        allowance.spend(kernel_attributes.len())?;
        // Older tools put the register count only in the top byte of the code section's `sh_info`.
        let in_header = || cubin.section(b".text.", name).map(|code| u64::from(code.sh_info(Le) >> 24));
        let parameter_size = kernel_attributes.iter().find(|attribute| attribute.id == EIATTR_CBANK_PARAM_SIZE);
        kernels.push(Kernel {
            registers: value_of(EIATTR_REGCOUNT).or_else(in_header),
            stack: value_of(EIATTR_MIN_STACK_SIZE).or(Some(0)).filter(|&size| size != u64::from(u32::MAX)),
            shared_memory: Some(cubin.section(b".nv.shared.", name).map_or(0, |section| section.sh_size(Le))),
            parameters: Some(parameter_size.map_or(0, |attribute| attribute.value.into())),
            ..Kernel::with_symbol(name)
        });
    }
    Ok(kernels)
}

/// The names of the kernels and variables, local ones included, since the runtime finds those too.
pub(super) fn kernels_and_variables(bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let cubin = Cubin::parse(bytes).map_err(damaged)?;
    let is_variable = |symbol: &elf::Sym64<Le>| {
        let section = cubin.sections.section(SectionIndex(symbol.st_shndx(Le).0.into()));
        let name = section.and_then(|section| cubin.sections.section_name(Le, section));
        symbol.st_type() != elf::STT_SECTION && name.is_ok_and(|name| VARIABLE_SECTIONS.contains(&name))
    };
    let symbols = cubin.named_symbols(|symbol| is_kernel(symbol) || is_variable(symbol))?;
    Ok(symbols.into_iter().map(|(name, _)| name).collect())
}

/// Returns the symbols that a linker sees. External shared memory is left out, since it is sized at the launch and
/// defined nowhere.
pub(super) fn linker_symbols(bytes: &[u8]) -> Result<Vec<Symbol<'_>>> {
    let cubin = Cubin::parse(bytes).map_err(damaged)?;
    let is_shared_memory = |symbol: &elf::Sym64<Le>| symbol.st_other().0 & STO_CUDA_SHARED != 0;
    let symbols = cubin.named_symbols(|symbol| !symbol.is_local() && !is_shared_memory(symbol))?;
    let described = |(name, symbol): (_, &elf::Sym64<Le>)| Symbol {
        name,
        state: if symbol.is_undefined(Le) { SymbolState::Undefined } else { SymbolState::Defined },
        weak: symbol.is_weak(),
        function: symbol.st_type() == elf::STT_FUNC,
        hidden: false,
    };
    Ok(symbols.into_iter().map(described).collect())
}

fn is_kernel(symbol: &elf::Sym64<Le>) -> bool {
    symbol.st_type() == elf::STT_FUNC && symbol.st_other().0 & STO_CUDA_ENTRY != 0 && !symbol.is_undefined(Le)
}
