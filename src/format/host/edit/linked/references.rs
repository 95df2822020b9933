//! Finds what points into some ranges of a linked ELF file: relocations, symbols, stored addresses and instructions.
//!
//! Bytes may move only if all that points at them can be changed too. Every place is an offset in the file.
//!
//! The ranges hold containers of device code, such as fatbins, which `prune` wants to shrink and move. The spans are
//! the addresses at which those ranges are loaded. A `ReadAllowance` caps the bytes that a file's tables may refer to,
//! since they can name the same bytes many times.

use std::{collections::BTreeMap, mem::offset_of, ops::Range};

use object::{
    LittleEndian as Le, SectionIndex, SymbolIndex, elf,
    read::elf::{FileHeader, SectionHeader, Sym},
};
use rayon::prelude::*;

use super::{LinkedElf, LinkedSection, code::Scanner, spans::AddressSpans};
use crate::{
    base::{ReadAllowance, Result},
    format::host::read,
};

/// Without `--offload-new-driver`, HIP exports this name, with a suffix, only so that the records which register each
/// object with the runtime find their bundle of device code. Nothing else asks for the name.
const HIP_FATBIN_SYMBOL: &[u8] = b"__hip_fatbin";

/// An address among the file's data.
pub(crate) struct StoredPointer {
    /// The offset of the byte that it points at.
    pub(crate) target: usize,
    /// The offsets at which the address is stored: in place, in a relocation's addend, or both.
    pub(super) fields: Vec<usize>,
}

impl StoredPointer {
    /// Whether the pointer can be given another target. A pointer that is relocated against a symbol cannot, and only
    /// moves along with that symbol.
    pub(crate) fn can_be_redirected(&self) -> bool {
        !self.fields.is_empty()
    }
}

/// All that points into the ranges that were asked about.
#[derive(Default)]
pub(crate) struct References {
    /// The pointers among the data, by the offset at which each lies.
    pub(crate) pointers: BTreeMap<usize, StoredPointer>,
    /// The bytes that must not move, since something that cannot be changed refers to them.
    pub(crate) fixed: Vec<Range<usize>>,
}

pub(super) struct SymbolInRange {
    /// The offset of the symbol's record in the file.
    pub(super) entry: usize,
    /// The offset of the byte that the symbol names.
    pub(super) target: usize,
    pub(super) size: u64,
    /// Whether a program or a linker can ask for the symbol by name.
    is_visible: bool,
}

impl LinkedElf<'_> {
    /// Finds all that points into the `ranges`.
    pub(crate) fn references(&self, ranges: &[Range<usize>]) -> Result<References> {
        let spans = self.spans(ranges);
        let mut references = References::default();
        let mut allowance = ReadAllowance::new(self.bytes.len(), "ELF file");
        self.sections.iter().try_for_each(|section| allowance.spend(section.range.len()))?;
        for symbol in self.symbols_in(ranges)?.into_iter().filter(|symbol| symbol.is_visible) {
            // A symbol at the end of a section is there for walking through all of that section.
            let whole = ranges.iter().find(|range| range.end == symbol.target).cloned();
            let size = usize::try_from(symbol.size).unwrap_or(usize::MAX).max(1);
            references.fixed.push(whole.unwrap_or(symbol.target..symbol.target.saturating_add(size)));
        }
        let has_fixed_address = self.header.e_type(Le) == elf::ET_EXEC;
        let got = [&b".got.plt"[..], b".got"].into_iter().find_map(|name| self.table.section_by_name(Le, name));
        let scanner = Scanner { spans: &spans, has_fixed_address, got: got.map(|(_, got)| got.sh_addr(Le)) };
        for section in &self.sections {
            self.relocations(section, &spans, &mut references)?;
            if !section.has(elf::SHF_ALLOC) || !section.is(elf::SHT_PROGBITS) || ranges.contains(&section.range) {
                continue;
            }
            if section.has(elf::SHF_EXECINSTR) {
                references.fixed.extend(scanner.scan(
                    self.cpu,
                    section.header.data(Le, self.bytes)?,
                    section.address as u64,
                ));
            }
            // A program with a fixed address needs no relocations, so any aligned word may be a pointer.
            if has_fixed_address {
                let first = section.range.start + (section.address.next_multiple_of(8) - section.address);
                let words = (first..section.range.end.saturating_sub(7)).into_par_iter().step_by(8);
                references.pointers.par_extend(words.filter_map(|at| self.stored_pointer(at, &spans)));
            }
        }
        // Android's packed relocations store each addend as a step from the one before, so none can be changed in
        // place.
        let packed = read::packed_addends(self.bytes)?.into_iter().filter_map(|address| spans.offset(address));
        references.fixed.extend(packed.map(|target| target..target + 1));
        Ok(references)
    }

    fn spans(&self, ranges: &[Range<usize>]) -> AddressSpans {
        let span = |range: &Range<usize>| {
            let start = self.address_of(range.start)? as u64;
            Some((start..start + range.len() as u64, range.start))
        };
        let mut spans: Vec<_> = ranges.iter().filter_map(span).collect();
        spans.sort_by_key(|(span, _)| span.start);
        AddressSpans(spans)
    }

    /// Reads the 64 bits at the offset `at`.
    fn u64_at(&self, at: usize) -> Option<u64> {
        self.bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// Returns the word at the offset `at` as a pointer, if it leads into the spans.
    fn stored_pointer(&self, at: usize, spans: &AddressSpans) -> Option<(usize, StoredPointer)> {
        Some((at, StoredPointer { target: spans.offset(self.u64_at(at)?)?, fields: vec![at] }))
    }

    /// Returns the file offset of an address.
    fn offset_of_address(&self, address: u64) -> Option<usize> {
        self.offset_of(usize::try_from(address).ok()?)
    }

    /// Adds the pointers into the spans that this section relocates, if its type is `SHT_RELR` or `SHT_RELA`.
    fn relocations(
        &self,
        section: &LinkedSection<'_>,
        spans: &AddressSpans,
        references: &mut References,
    ) -> Result<()> {
        let relative = section.header.relr(Le, self.bytes)?.into_iter().flatten();
        references
            .pointers
            .extend(relative.filter_map(|address| self.stored_pointer(self.offset_of_address(address)?, spans)));

        let Some((relocations, link)) = section.header.rela(Le, self.bytes)? else { return Ok(()) };
        let symbols = self.table.symbol_table_by_index(Le, self.bytes, link).unwrap_or_default();
        for (index, relocation) in relocations.iter().enumerate() {
            let relocation_symbol = symbols.symbol(SymbolIndex(relocation.r_sym(Le, false) as usize)).ok();
            let symbol_section =
                relocation_symbol.and_then(|symbol| self.sections.get(usize::from(symbol.st_shndx(Le).0)));
            if relocation_symbol.is_some()
                && !symbol_section.is_some_and(|symbol_section| symbol_section.has(elf::SHF_ALLOC))
            {
                continue;
            }
            let address = relocation_symbol
                .map_or(0, |symbol| symbol.st_value(Le))
                .wrapping_add_signed(relocation.r_addend.get(Le));
            let Some(target) = spans.offset(address) else { continue };
            // The relocations that `--emit-relocs` leaves for other tools are not loaded, and their targets must stay.
            let loaded_at =
                if section.has(elf::SHF_ALLOC) { self.offset_of_address(relocation.r_offset.get(Le)) } else { None };
            let Some(at) = loaded_at else {
                references.fixed.push(target..target + 1);
                continue;
            };
            let addend = section.range.start + index * size_of_val(relocation) + offset_of!(elf::Rela64<Le>, r_addend);
            let fields = match relocation_symbol {
                // The pointer follows its symbol.
                Some(_) => Vec::new(),
                // Some linkers store the address in place as well as in the addend.
                None if self.u64_at(at) == Some(address) => vec![addend, at],
                None => vec![addend],
            };
            references.pointers.insert(at, StoredPointer { target, fields });
        }
        Ok(())
    }

    /// Returns the symbols of `.symtab` and `.dynsym` that lie in the `ranges`, without the symbols of the sections
    /// themselves.
    pub(super) fn symbols_in(&self, ranges: &[Range<usize>]) -> Result<Vec<SymbolInRange>> {
        let spans = self.spans(ranges);
        let mut symbols = Vec::new();
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            let table = self.table.symbols(Le, self.bytes, kind)?;
            let SectionIndex(table_index) = table.section();
            for (index, symbol) in table.iter().enumerate().filter(|(_, symbol)| symbol.st_type() != elf::STT_SECTION) {
                let symbol_section = self
                    .sections
                    .get(usize::from(symbol.st_shndx(Le).0))
                    .filter(|symbol_section| symbol_section.has(elf::SHF_ALLOC));
                let Some((symbol_section, target)) = symbol_section.zip(spans.offset(symbol.st_value(Le))) else {
                    continue;
                };
                // The next section's first symbol has the address of a range's end, so the symbol's section must agree
                // too.
                let holds_symbol =
                    |range: &Range<usize>| symbol_section.range.contains(&range.start) && target <= range.end;
                if symbol.st_type() != elf::STT_TLS
                    && target >= symbol_section.range.start
                    && ranges.iter().any(holds_symbol)
                {
                    let is_visible =
                        !symbol.is_local() && !table.symbol_name(Le, symbol)?.starts_with(HIP_FATBIN_SYMBOL);
                    let entry = self.sections[table_index].range.start + index * size_of_val(symbol);
                    symbols.push(SymbolInRange { entry, target, size: symbol.st_size(Le), is_visible });
                }
            }
        }
        Ok(symbols)
    }
}
