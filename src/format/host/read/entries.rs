//! Offload entries: the host's records of the kernels and variables that it expects in the device code.
//!
//! | clang | Section | Record |
//! |---|---|---|
//! | 19 | `omp_`, `cuda_` or `hip_offloading_entries` | address, name, size (pointer-sized), flags, data |
//! | 20 | the same | zero (u64), version, kind (u16 each), flags (u32), address, name, size, data (u64 each), aux |
//! | 21 on | `llvm_offload_entries` | the same as 20, all kinds mixed |
//!
//! COFF appends `$OE` to the section's name, and Mach-O calls it `offload_entries`. Each record has a weak symbol. A
//! finished relocatable link appends `_` and a hash to the section's name, so that later links leave it alone.

use foldhash::HashMap;
use object::{BinaryFormat, File, Object, ObjectSection, ObjectSymbol, Section};

use super::{HostFile, damaged, pointers::Pointers, sections::without_segment};
use crate::{
    base::{Allowance, Arena, Error, OffloadKind, Result, llvm::EntryLayout},
    format::bitcode::module::Module,
};

const SYMBOL_PREFIX: &[u8] = b".offloading.entry.";

/// The sections of entries, each with its kind if it has only one.
const ENTRY_ARRAYS: [(&str, Option<OffloadKind>); 4] = [
    ("llvm_offload_entries", None),
    ("omp_offloading_entries", Some(OffloadKind::OpenMp)),
    ("cuda_offloading_entries", Some(OffloadKind::Cuda)),
    ("hip_offloading_entries", Some(OffloadKind::Hip)),
];
const MACHO_ARRAY: &str = "offload_entries";

const OPENMP_REQUIRES: u32 = 0x10;
const GPU_TYPE: u32 = 0x7;
const GPU_SURFACE: u32 = 2;
const GPU_TEXTURE: u32 = 3;
const GPU_EXTERN: u32 = 0x8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffloadEntry<'a> {
    /// The symbol at the record, as stored. In COFF that is the weak symbol's stand-in, `.weak.NAME.default…`.
    pub(crate) symbol: &'a [u8],
    /// The kernel or variable in the device code.
    pub(crate) name: &'a [u8],
    pub(crate) kind: Option<OffloadKind>,
    pub(crate) layout: EntryLayout,
    pub(crate) flags: u32,
    pub(crate) size: u64,
}

impl OffloadEntry<'_> {
    /// False for a record of OpenMP's `requires`, for a variable that is only declared, and for CUDA's surfaces and
    /// textures, which its runtime no longer registers.
    pub(crate) fn needs_device_symbol(&self) -> bool {
        let is_exempt = match self.kind {
            Some(OffloadKind::OpenMp) => self.flags & OPENMP_REQUIRES != 0,
            Some(OffloadKind::Cuda) if matches!(self.flags & GPU_TYPE, GPU_SURFACE | GPU_TEXTURE) => true,
            _ => self.flags & GPU_EXTERN != 0,
        };
        !is_exempt && !self.name.is_empty()
    }

    pub(crate) fn is_kernel(&self) -> bool {
        self.size == 0 && self.flags & GPU_TYPE == 0 && self.needs_device_symbol()
    }
}

/// The section that clang puts this language's entries in.
pub(crate) fn entry_array_name(kind: OffloadKind, layout: EntryLayout) -> &'static str {
    let own = ENTRY_ARRAYS.into_iter().find(|&(_, known)| known == Some(kind) && layout != EntryLayout::Llvm21);
    own.unwrap_or(ENTRY_ARRAYS[0]).0
}

pub(crate) fn is_entry_array(name: &[u8]) -> bool {
    ENTRY_ARRAYS.iter().any(|(known, _)| known.as_bytes() == name)
}

/// A section of entries.
#[derive(Clone, Copy)]
struct EntryTable {
    /// Up to LLVM 20 each kind has its own section.
    kind: Option<OffloadKind>,
    /// Whether a finished relocatable link has renamed it.
    is_sealed: bool,
}

impl EntryTable {
    fn named(name: &[u8], format: BinaryFormat) -> Option<Self> {
        let arrays = ENTRY_ARRAYS.into_iter().chain([(MACHO_ARRAY, None)]);
        arrays.map(|(known, kind)| (known.as_bytes(), kind)).find_map(|(known, kind)| match name.strip_prefix(known) {
            Some(b"" | b"$OE") => Some(Self { kind, is_sealed: false }),
            Some([b'_', ..]) => Some(Self { kind, is_sealed: true }),
            None if format == BinaryFormat::Pe && name == &known[..8] => Some(Self { kind, is_sealed: false }),
            _ => None,
        })
    }

    /// The kind and layout of a record that has a kind field.
    fn versioned(self, kind: u64) -> (Option<OffloadKind>, EntryLayout) {
        let kind = u16::try_from(kind).ok().and_then(OffloadKind::from_number).or(self.kind);
        (kind, if self.kind.is_some() { EntryLayout::Llvm20 } else { EntryLayout::Llvm21 })
    }
}

/// The entries that a link of this file must register. Those of a finished relocatable link are left out.
pub(crate) fn entries<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<OffloadEntry<'a>>> {
    read(bytes, arena, false)
}

/// All entries of an object or a linked file.
pub(crate) fn all_entries<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<OffloadEntry<'a>>> {
    read(bytes, arena, true)
}

fn read<'a>(bytes: &'a [u8], arena: &'a Arena, with_sealed: bool) -> Result<Vec<OffloadEntry<'a>>> {
    let mut found = Vec::new();
    match HostFile::parse(bytes)? {
        HostFile::Native(file) => {
            let mut allowance = Allowance::new(bytes.len(), "object file");
            for section in file.sections() {
                let table = EntryTable::named(section.name_bytes().map_err(damaged)?, file.format());
                if let Some(table) = table.filter(|table| with_sealed || !table.is_sealed) {
                    section_entries(&file, &section, table, arena, &mut allowance, &mut found)?;
                }
            }
        }
        HostFile::Bitcode(file) => {
            for module in file.modules() {
                module_entries(&module?, arena, &mut found)?;
            }
        }
        HostFile::Import(_) => {}
    }
    Ok(found)
}

fn section_entries<'a>(
    file: &File<'a>,
    section: &Section<'a, '_>,
    table: EntryTable,
    arena: &'a Arena,
    allowance: &mut Allowance,
    found: &mut Vec<OffloadEntry<'a>>,
) -> Result<()> {
    let start = section.file_range().map_or(0, |(offset, _)| usize::try_from(offset).unwrap_or(usize::MAX));
    let data = Pointers::new(file, section).map_err(|cause| damaged(cause).at(start))?;
    allowance.spend(data.len())?;
    // A program may have millions, and only a later link needs to know the records' symbols.
    let symbols: HashMap<u64, &[u8]> = file
        .symbols()
        .take_while(|_| file.kind() == object::ObjectKind::Relocatable)
        .filter(|symbol| symbol.section_index() == Some(section.index()) && symbol.is_global())
        .filter_map(|symbol| Some((symbol.address().wrapping_sub(section.address()), symbol.name_bytes().ok()?)))
        .collect();
    let underscore: &[u8] = if file.format() == BinaryFormat::MachO { b"_" } else { b"" };
    let mut offset = 0;
    while offset < data.len() {
        if let Some((mut entry, size)) = record_at(&data, offset, table) {
            allowance.spend(entry.name.len())?;
            let usual_symbol = || arena.keep([underscore, SYMBOL_PREFIX, entry.name].concat());
            entry.symbol = symbols.get(&(offset as u64)).copied().unwrap_or_else(usual_symbol);
            found.push(entry);
            offset += size;
        } else if data.integer(offset, 1) == Some(0) {
            // Linkers pad between contributions, and registration objects add zeroed records as bounds.
            offset += 1;
        } else {
            return Err(Error::damaged("damaged table of offload entries").at(start).at(offset));
        }
    }
    Ok(())
}

/// The record at `offset`, if one starts there, and its size.
fn record_at<'a>(data: &Pointers<'a, '_>, offset: usize, table: EntryTable) -> Option<(OffloadEntry<'a>, usize)> {
    let pointer = data.pointer_size();
    let field = |at: usize, size: usize| data.integer(offset + at, size);
    let is_versioned = field(0, 8)? == 0 && field(8, 2)? == 1 && !data.is_relocated(offset + pointer);
    let ((kind, layout), name, size, flags, length) = if is_versioned {
        (table.versioned(field(10, 2)?), 16 + pointer, field(16 + 2 * pointer, 8)?, field(12, 4)?, 32 + 3 * pointer)
    } else if table.kind.is_some() && offset.is_multiple_of(pointer) {
        let layout = (table.kind, EntryLayout::Llvm19);
        (layout, pointer, field(2 * pointer, pointer)?, field(3 * pointer, 4)?, 3 * pointer + 8)
    } else {
        return None;
    };
    let name = data.follow(offset + name)?;
    let name = &name[..memchr::memchr(0, name)?];
    Some((OffloadEntry { symbol: &[], name, kind, layout, flags: u32::try_from(flags).ok()?, size }, length))
}

fn module_entries<'a>(module: &Module<'a>, arena: &'a Arena, found: &mut Vec<OffloadEntry<'a>>) -> Result<()> {
    let records = module.globals.iter().filter_map(|global| {
        let table = EntryTable::named(without_segment(module.section(global)?), BinaryFormat::Elf)?;
        Some((global, table, global.initializer?)).filter(|_| !table.is_sealed)
    });
    let records: Vec<_> = records.collect();
    if records.is_empty() {
        return Ok(());
    }
    let (constants, mut allowance) = (module.constants()?, module.allowance());
    for (global, table, value) in records {
        // A registration module's placeholder is an empty array.
        let Some(fields) = constants.elements(value) else { continue };
        let entry = || {
            let ((kind, layout), name, size, flags) = match *fields {
                [_, name, size, flags, _] => ((table.kind, EntryLayout::Llvm19), name, size, flags),
                [_, _, kind, flags, _, name, size, ..] => {
                    (table.versioned(constants.integer(kind)?), name, size, flags)
                }
                _ => return None,
            };
            let text = module.global(constants.without_cast(name))?.initializer?;
            // The empty name is stored as a zero value, not as a string.
            let mut name = constants.bytes(text).map(|(_, name)| name).unwrap_or_default();
            name.pop();
            let flags = u32::try_from(constants.integer(flags)? & u64::from(u32::MAX)).ok()?;
            let symbol = arena.keep(module.symbol_name(global).into_owned());
            Some(OffloadEntry { symbol, name: arena.keep(name), kind, layout, flags, size: constants.integer(size)? })
        };
        let entry = entry().ok_or_else(|| {
            Error::damaged(format!("the offload entry {} has an unknown layout", String::from_utf8_lossy(global.name)))
        })?;
        allowance.spend(entry.name.len())?;
        found.push(entry);
    }
    Ok(())
}
