//! Follows the pointers in a section's data, as the linker or the loader would.
//!
//! In an object, a pointer is a relocation against a symbol or a section. In a linked file it is an address, which is
//! stored in place, or in a dynamic relocation (ELF), or in the low bits of a link in a fix-up chain (Mach-O).
//!
//! The readers of the records that register kernels and device code use this to get from a record to the name or the
//! code that it points at. A `Fixup` is a relocation's target and addend. A `ReadAllowance` caps the bytes that a
//! file's tables may refer to, since they can name the same bytes many times.

use object::{
    BinaryFormat, Endian, File, Object, ObjectKind, ObjectSection, ObjectSegment, ObjectSymbol, RelocationTarget,
    Section, SectionKind,
};

use super::{fixup::Fixup, packed_relocations};
use crate::base::{ReadAllowance, Result};

/// The bits of a Mach-O chained fix-up that hold its target.
const CHAINED_TARGET: u64 = (1 << 36) - 1;
/// The bit of a chained fix-up that makes it an import.
const CHAINED_IMPORT: u64 = 1 << 63;

/// What a pointer leads to.
pub(super) enum Pointee<'a> {
    /// The bytes from the target to the end of its section or segment. There is at least one.
    Bytes(&'a [u8]),
    /// A symbol that another file defines.
    Elsewhere,
    /// The pointer is null, or leads to no bytes of the file.
    Nowhere,
}

/// The bytes of a section or a whole file, with all that is needed to follow the pointers among them.
pub(super) struct Pointers<'a, 'file> {
    file: &'file File<'a>,
    data: &'a [u8],
    /// The relocations, sorted by their offsets in `data`. They mostly come in that order, so sorting is much faster
    /// than hashing.
    relocations: Vec<(u64, Fixup)>,
    /// The address and the content of each segment, in the order of the addresses.
    segments: Vec<(u64, &'a [u8])>,
}

impl<'a, 'file> Pointers<'a, 'file> {
    /// Reads the pointers of one section. Offsets count from the start of that section.
    pub(super) fn new(file: &'file File<'a>, section: &Section<'a, 'file>) -> object::Result<Self> {
        let mut pointers = Self::without_relocations(file, section.data()?);
        if file.kind() == ObjectKind::Relocatable {
            pointers.relocations.extend(section.relocations().map(|(offset, relocation)| (offset, relocation.into())));
        } else {
            pointers.relocations = dynamic_relocations(file, |address| {
                address.checked_sub(section.address()).filter(|&offset| offset < section.size())
            });
        }
        Ok(pointers.sorted())
    }

    /// Reads the pointers of a whole file, whose content is `bytes`. Offsets count from the start of the file.
    pub(super) fn of_file(file: &'file File<'a>, bytes: &'a [u8], allowance: &mut ReadAllowance) -> Result<Self> {
        let mut pointers = Self::without_relocations(file, bytes);
        if file.kind() != ObjectKind::Relocatable {
            let offset = |address| Some(bytes.element_offset(pointers.in_segment(address)?.first()?)? as u64);
            pointers.relocations = dynamic_relocations(file, offset);
            return Ok(pointers.sorted());
        }
        let is_irrelevant = |kind| matches!(kind, SectionKind::Text | SectionKind::Debug | SectionKind::Other);
        for section in file.sections().filter(|section| !is_irrelevant(section.kind())) {
            let Some((start, size)) = section.file_range() else { continue };
            for (offset, relocation) in section.relocations() {
                allowance.spend(pointers.pointer_size())?;
                if offset < size {
                    pointers.relocations.push((start.wrapping_add(offset), relocation.into()));
                }
            }
        }
        Ok(pointers.sorted())
    }

    fn sorted(mut self) -> Self {
        self.relocations.sort_by_key(|&(offset, _)| offset);
        self
    }

    fn without_relocations(file: &'file File<'a>, data: &'a [u8]) -> Self {
        let segments = file.segments().filter_map(|segment| Some((segment.address(), segment.data().ok()?)));
        let mut segments: Vec<_> = segments.filter(|(_, data)| !data.is_empty()).collect();
        segments.sort_by_key(|&(address, _)| address);
        Self { file, data, relocations: Vec::new(), segments }
    }

    pub(super) fn len(&self) -> usize {
        self.data.len()
    }

    pub(super) fn pointer_size(&self) -> usize {
        if self.file.architecture().address_size().is_none_or(|size| size.bytes() == 8) { 8 } else { 4 }
    }

    /// The unsigned integer of `size` bytes at `offset`.
    pub(super) fn integer(&self, offset: usize, size: usize) -> Option<u64> {
        let bytes = self.data.get(offset..offset + size)?.iter();
        let shift_in = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        Some(if self.file.endianness().is_little_endian() {
            bytes.rev().fold(0, shift_in)
        } else {
            bytes.fold(0, shift_in)
        })
    }

    /// The offsets that have a relocation.
    pub(super) fn relocated(&self) -> impl Iterator<Item = usize> {
        self.relocations.chunk_by(|left, right| left.0 == right.0).filter_map(|same| same[0].0.try_into().ok())
    }

    pub(super) fn is_relocated(&self, offset: usize) -> bool {
        self.relocation(offset).is_some()
    }

    /// Returns the relocation at `offset`. If there are several, the last one counts.
    fn relocation(&self, offset: usize) -> Option<&Fixup> {
        let count_up_to = self.relocations.partition_point(|&(at, _)| at <= offset as u64);
        let (at, fixup) = self.relocations[..count_up_to].last()?;
        (*at == offset as u64).then_some(fixup)
    }

    /// The bytes from where the pointer at `offset` points to the end of that section or segment.
    pub(super) fn follow(&self, offset: usize) -> Option<&'a [u8]> {
        if let Pointee::Bytes(bytes) = self.pointee(offset, 0) { Some(bytes) } else { None }
    }

    /// Returns what lies `back` bytes before the target of the pointer at `offset`.
    pub(super) fn pointee(&self, offset: usize, back: u64) -> Pointee<'a> {
        self.resolve(offset, back).unwrap_or(Pointee::Nowhere)
    }

    fn resolve(&self, offset: usize, back: u64) -> Option<Pointee<'a>> {
        let stored = self.integer(offset, self.pointer_size())?;
        let relocation = self.relocation(offset);
        let addend = relocation.and_then(|relocation| relocation.addend).map_or(stored, i64::cast_unsigned);
        let is_linked = self.file.kind() != ObjectKind::Relocatable;
        let is_import = self.file.format() == BinaryFormat::MachO && stored & CHAINED_IMPORT != 0;
        // In an object the target lies in a known section. In a linked file only its address is known.
        let (section, base) = match relocation.map(|relocation| relocation.target) {
            Some(RelocationTarget::Symbol(index)) => {
                let table = if is_linked { self.file.dynamic_symbol_table() } else { self.file.symbol_table() };
                let symbol = object::ObjectSymbolTable::symbol_by_index(&table?, index).ok()?;
                if symbol.is_undefined() {
                    return Some(Pointee::Elsewhere);
                }
                (if is_linked { None } else { Some(symbol.section_index()?) }, symbol.address())
            }
            Some(RelocationTarget::Section(index)) => (Some(index), 0),
            _ if is_linked && is_import => return Some(Pointee::Elsewhere),
            _ if is_linked && addend != 0 => (None, 0),
            _ => return None,
        };
        let address = base.wrapping_add(addend).wrapping_sub(back);
        let Some(section) = section else { return self.at_address(address).map(Pointee::Bytes) };
        let section = self.file.section_by_index(section).ok()?;
        bytes_from(section.data().ok()?, section.address(), address).map(Pointee::Bytes)
    }

    /// Returns the bytes from an address of a linked file to the end of its segment.
    fn at_address(&self, address: u64) -> Option<&'a [u8]> {
        if self.file.format() != BinaryFormat::MachO {
            return self.in_segment(address);
        }
        // The target is an address or an offset from the header, depending on the chain's format. The header starts
        // the first segment that has content.
        let &(header, _) = self.segments.first()?;
        let target = address & CHAINED_TARGET;
        self.in_segment(if target < header { header.checked_add(target)? } else { target })
    }

    fn in_segment(&self, address: u64) -> Option<&'a [u8]> {
        let &(start, data) = self.segments[..self.segments.partition_point(|&(start, _)| start <= address)].last()?;
        bytes_from(data, start, address)
    }
}

/// Returns the dynamic relocations, plain and packed, whose addresses `offset` can convert, each with its offset.
fn dynamic_relocations(file: &File<'_>, offset: impl Fn(u64) -> Option<u64>) -> Vec<(u64, Fixup)> {
    let mut relocations = Vec::new();
    let mut add = |address, fixup| relocations.extend(offset(address).map(|offset| (offset, fixup)));
    file.dynamic_relocations().into_iter().flatten().for_each(|(address, relocation)| add(address, relocation.into()));
    packed_relocations::for_each_relocation(file, add);
    relocations
}

/// Returns the bytes from `address` on, of `data` that is loaded at `start`.
fn bytes_from(data: &[u8], start: u64, address: u64) -> Option<&[u8]> {
    data.get(usize::try_from(address.checked_sub(start)?).ok()?..).filter(|rest| !rest.is_empty())
}
