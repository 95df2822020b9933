//! Reads offload entries from an object, bitcode or a program. An offload entry is the record that clang leaves in a
//! host object for a kernel or a device variable. The runtime looks up each entry's name in the device code. The table
//! gives the fields of a record in order.
//!
//! | clang | Section | Record |
//! |---|---|---|
//! | 19 | `omp_`, `cuda_` or `hip_offloading_entries` | address, name, size (pointer-sized), flags, data |
//! | 20 | the same | zero (u64), version, kind (u16 each), flags (u32), address, name, size, data (u64 each), aux |
//! | 21 on | `llvm_offload_entries` | the same as 20, all kinds mixed |
//!
//! COFF appends `$OE` to the section's name, and Mach-O calls it `offload_entries`. Each record has a weak symbol. A
//! finished relocatable link appends `_` and a hash to the section's name, so that later links leave it alone.
//!
//! A relocatable (`-r`) link is finished, or sealed, if fatlink has linked its device code. An entry array is a section
//! of these records, and an entry's kind is its language. An `Arena` keeps buffers alive, so that results can borrow
//! from them. A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the same bytes
//! many times.

use foldhash::HashMap;
use object::{BinaryFormat, File, Object, ObjectSection, ObjectSymbol, Section};

use super::{HostFile, damaged, pointers::Pointers, sections::without_segment};
use crate::{
    base::{Arena, Error, OffloadKind, ReadAllowance, Result, llvm::EntryLayout},
    format::bitcode::module::Module,
};

const SYMBOL_PREFIX: &[u8] = b".offloading.entry.";

/// The names of the sections of entries, each with its language if it serves only one.
const ENTRY_ARRAYS: [(&str, Option<OffloadKind>); 4] = [
    ("llvm_offload_entries", None),
    ("omp_offloading_entries", Some(OffloadKind::OpenMp)),
    ("cuda_offloading_entries", Some(OffloadKind::Cuda)),
    ("hip_offloading_entries", Some(OffloadKind::Hip)),
];
const MACHO_ARRAY: &str = "offload_entries";

// These are values of an entry's flags. The first is OpenMP's, and the others are CUDA's and HIP's.
const OMP_REGISTER_REQUIRES: u32 = 0x10;
/// The bits that say what a CUDA or HIP entry stands for. They are zero for a kernel or a plain variable.
const OFFLOAD_GLOBAL_KIND_MASK: u32 = 0x7;
const OFFLOAD_GLOBAL_MANAGED_ENTRY: u32 = 1;
const OFFLOAD_GLOBAL_SURFACE_ENTRY: u32 = 2;
const OFFLOAD_GLOBAL_TEXTURE_ENTRY: u32 = 3;
const OFFLOAD_GLOBAL_EXTERN: u32 = 0x8;

// These are offsets in the record of LLVM 20 and later, which starts with eight zero bytes.
const VERSION_AT: usize = 8;
const KIND_AT: usize = 10;
const FLAGS_AT: usize = 12;
const ADDRESS_AT: usize = 16;

/// One record, which LLVM calls `__tgt_offload_entry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffloadEntry<'a> {
    /// The symbol at the record, as stored. In COFF that is the weak symbol's stand-in, `.weak.NAME.default…`.
    pub(crate) symbol: &'a [u8],
    /// The kernel or variable in the device code.
    pub(crate) name: &'a [u8],
    pub(crate) kind: Option<OffloadKind>,
    /// Which row of the table above the record follows.
    pub(crate) layout: EntryLayout,
    pub(crate) flags: u32,
    /// The size of the variable, or zero for a kernel.
    pub(crate) size: u64,
}

impl OffloadEntry<'_> {
    /// Whether the device code must define the entry's name. It need not for a record of OpenMP's `requires`, for a
    /// variable that is only declared, and for CUDA's surfaces and textures, which its runtime no longer registers.
    pub(crate) fn needs_device_symbol(&self) -> bool {
        let is_surface_or_texture = matches!(
            self.flags & OFFLOAD_GLOBAL_KIND_MASK,
            OFFLOAD_GLOBAL_SURFACE_ENTRY | OFFLOAD_GLOBAL_TEXTURE_ENTRY
        );
        let is_exempt = match self.kind {
            Some(OffloadKind::OpenMp) => self.flags & OMP_REGISTER_REQUIRES != 0,
            Some(OffloadKind::Cuda) if is_surface_or_texture => true,
            _ => self.flags & OFFLOAD_GLOBAL_EXTERN != 0,
        };
        !is_exempt && !self.name.is_empty()
    }

    /// Whether the entry is for a `__managed__` variable. The answer means nothing for OpenMP, whose flags differ.
    pub(crate) fn is_managed(&self) -> bool {
        self.flags & OFFLOAD_GLOBAL_KIND_MASK == OFFLOAD_GLOBAL_MANAGED_ENTRY
    }

    pub(crate) fn is_kernel(&self) -> bool {
        self.size == 0 && self.flags & OFFLOAD_GLOBAL_KIND_MASK == 0 && self.needs_device_symbol()
    }
}

/// The section that clang puts this language's entries in.
pub(crate) fn entry_array_name(kind: OffloadKind, layout: EntryLayout) -> &'static str {
    let for_language =
        ENTRY_ARRAYS.into_iter().find(|&(_, known)| known == Some(kind) && layout != EntryLayout::Llvm21);
    for_language.unwrap_or(ENTRY_ARRAYS[0]).0
}

pub(crate) fn is_entry_array(name: &[u8]) -> bool {
    ENTRY_ARRAYS.iter().any(|(known, _)| known.as_bytes() == name)
}

/// A section of entries.
#[derive(Clone, Copy)]
struct EntryTable {
    /// The language of all the entries. It is known up to LLVM 20, where each language has its own section.
    kind: Option<OffloadKind>,
    /// Whether a finished relocatable link has renamed it.
    is_sealed: bool,
}

impl EntryTable {
    /// Describes the section with this name, or returns `None` if it holds no entries.
    fn named(name: &[u8], format: BinaryFormat) -> Option<Self> {
        let arrays = ENTRY_ARRAYS.into_iter().chain([(MACHO_ARRAY, None)]);
        arrays.map(|(known, kind)| (known.as_bytes(), kind)).find_map(|(known, kind)| match name.strip_prefix(known) {
            Some(b"" | b"$OE") => Some(Self { kind, is_sealed: false }),
            Some([b'_', ..]) => Some(Self { kind, is_sealed: true }),
            // Windows linkers cut a section's name to eight bytes.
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
    let mut entries = Vec::new();
    match HostFile::parse(bytes)? {
        HostFile::Native(file) => {
            let mut allowance = ReadAllowance::new(bytes.len(), "object file");
            for section in file.sections() {
                let table = EntryTable::named(section.name_bytes().map_err(damaged)?, file.format());
                if let Some(table) = table.filter(|table| with_sealed || !table.is_sealed) {
                    section_entries(&file, &section, table, arena, &mut allowance, &mut entries)?;
                }
            }
        }
        HostFile::Bitcode(file) => {
            for module in file.modules() {
                module_entries(&module?, arena, &mut entries)?;
            }
        }
        HostFile::Import(_) => {}
    }
    Ok(entries)
}

/// Adds the entries in one section of a native file.
fn section_entries<'a>(
    file: &File<'a>,
    section: &Section<'a, '_>,
    table: EntryTable,
    arena: &'a Arena,
    allowance: &mut ReadAllowance,
    entries: &mut Vec<OffloadEntry<'a>>,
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
            entries.push(entry);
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

/// Returns the record at `offset` and its length, if one starts there.
fn record_at<'a>(data: &Pointers<'a, '_>, offset: usize, table: EntryTable) -> Option<(OffloadEntry<'a>, usize)> {
    let pointer_width = data.pointer_size();
    let field = |at: usize, size: usize| data.integer(offset + at, size);
    // A versioned record is one of LLVM 20 or later. In the older one the second pointer, to the name, has a
    // relocation.
    let is_versioned = field(0, 8)? == 0 && field(VERSION_AT, 2)? == 1 && !data.is_relocated(offset + pointer_width);
    let name_at = |at: usize| {
        let rest = data.follow(offset + at)?;
        Some(&rest[..memchr::memchr(0, rest)?])
    };
    if is_versioned {
        let (kind, layout) = table.versioned(field(KIND_AT, 2)?);
        let size = field(ADDRESS_AT + 2 * pointer_width, 8)?;
        let flags = u32::try_from(field(FLAGS_AT, 4)?).ok()?;
        let name = name_at(ADDRESS_AT + pointer_width)?;
        // The three pointers and the two 64-bit numbers follow the first 16 bytes.
        let length = ADDRESS_AT + 3 * pointer_width + 2 * 8;
        Some((OffloadEntry { symbol: &[], name, kind, layout, flags, size }, length))
    } else if table.kind.is_some() && offset.is_multiple_of(pointer_width) {
        // LLVM 19's record is two pointers, a size as wide as a pointer, and two numbers of 32 bits.
        let size = field(2 * pointer_width, pointer_width)?;
        let flags = u32::try_from(field(3 * pointer_width, 4)?).ok()?;
        let name = name_at(pointer_width)?;
        let length = 3 * pointer_width + 2 * 4;
        Some((OffloadEntry { symbol: &[], name, kind: table.kind, layout: EntryLayout::Llvm19, flags, size }, length))
    } else {
        None
    }
}

/// Adds the entries of a bitcode module, in which each is a global variable with a structure as its value.
fn module_entries<'a>(module: &Module<'a>, arena: &'a Arena, entries: &mut Vec<OffloadEntry<'a>>) -> Result<()> {
    let records = module.globals.iter().filter_map(|global| {
        let table = EntryTable::named(without_segment(module.section(global)?), BinaryFormat::Elf)?;
        if table.is_sealed {
            return None;
        }
        Some((global, table, global.initializer?))
    });
    let records: Vec<_> = records.collect();
    if records.is_empty() {
        return Ok(());
    }
    let constants = module.constants()?;
    let mut allowance = module.allowance();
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
            // The string's last byte is its NUL.
            name.pop();
            let flags = u32::try_from(constants.integer(flags)? & u64::from(u32::MAX)).ok()?;
            let symbol = arena.keep(module.symbol_name(global).into_owned());
            Some(OffloadEntry { symbol, name: arena.keep(name), kind, layout, flags, size: constants.integer(size)? })
        };
        let entry = entry().ok_or_else(|| {
            Error::damaged(format!("the offload entry {} has an unknown layout", String::from_utf8_lossy(global.name)))
        })?;
        allowance.spend(entry.name.len())?;
        entries.push(entry);
    }
    Ok(())
}
