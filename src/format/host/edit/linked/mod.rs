//! Shrinks the sections with device code in a linked ELF file, so that no address of other code or data changes.
//!
//! A loader maps a file by its program headers: each `PT_LOAD` puts one range of the file at one address. Bytes can
//! thus leave the file while all that follows them keeps its address, if their segment is split in two around them.
//! [`layout`] does that, and [`references`] finds what points into the sections.
//! See <https://refspecs.linuxfoundation.org/elf/gabi4+/ch5.pheader.html>.
//!
//! Every place is given as an offset in the old file, even a place that something is moved to.
//!
//! The caller is `prune`, which removes the code for unwanted GPUs from containers such as fatbins, and passes the
//! smaller containers to [`LinkedElf::edit`]. A splice replaces one range of the old file. A lead is a run of bytes
//! that is left free at the start of a section, for the program headers to grow into. The loader's tables are
//! `.dynsym`, `.dynstr`, and the hash and version tables. `Pieces` is output kept as a list of byte slices, to avoid
//! copies.

mod code;
mod header_room;
mod layout;
mod references;
mod spans;

use std::{mem::offset_of, ops::Range};

use object::{
    LittleEndian as Le, elf, pod,
    read::elf::{FileHeader, SectionHeader, SectionTable},
};

use self::layout::ShrunkLayout;
pub(crate) use self::{
    layout::SMALLEST_PAGE,
    references::{References, StoredPointer},
};
use crate::base::{Error, Pieces, Result};

type ElfHeader = elf::FileHeader64<Le>;

/// The limit on addresses and sizes. No process has addresses as high, and a sum of two numbers below it cannot
/// overflow.
const MAX_ADDRESS: u64 = 1 << 56;

#[derive(Clone, Copy, PartialEq, Eq)]
enum InstructionSet {
    X86_64,
    Aarch64,
}

/// A segment, with the checked values of its program header.
#[derive(Clone)]
struct Segment {
    header: elf::ProgramHeader64<Le>,
    /// Where the segment lies in the file.
    range: Range<usize>,
    address: usize,
    /// The number of zero bytes that follow the file's bytes in memory, which is `p_memsz` less `p_filesz`.
    zeros: usize,
    alignment: usize,
}

impl Segment {
    fn is(&self, kind: elf::ProgramType) -> bool {
        self.header.p_type.get(Le) == kind
    }

    /// Returns the amount that turns a file offset in this segment into an address.
    fn bias(&self) -> usize {
        self.address.wrapping_sub(self.range.start)
    }
}

#[derive(Clone)]
struct LinkedSection<'a> {
    header: &'a elf::SectionHeader64<Le>,
    /// Where the section lies in the file. The range is empty for a section that takes no room there.
    range: Range<usize>,
    address: usize,
}

impl LinkedSection<'_> {
    fn is(&self, kind: elf::SectionType) -> bool {
        self.header.sh_type.get(Le) == kind
    }

    fn has(&self, flag: elf::SectionFlags) -> bool {
        self.header.sh_flags.get(Le).0 & flag.0 != 0
    }
}

/// A program or shared library for x86-64 or AArch64.
#[derive(Clone)]
pub(crate) struct LinkedElf<'a> {
    bytes: &'a [u8],
    header: &'a ElfHeader,
    cpu: InstructionSet,
    table: SectionTable<'a, ElfHeader>,
    sections: Vec<LinkedSection<'a>>,
    segments: Vec<Segment>,
    program_headers: Range<usize>,
    section_headers: Range<usize>,
}

/// All that [`LinkedElf::edit`] is to change.
#[derive(Default)]
pub(crate) struct LinkedChanges<'a, 'r> {
    pub(crate) contents: Vec<NewContent<'a>>,
    /// The old and the new range of each container, in the order of the old ones. Symbols move with their container.
    pub(crate) moves: Vec<(Range<usize>, Range<usize>)>,
    /// Each pointer to change, with its new target. A pointer without a target becomes null.
    pub(crate) pointers: Vec<(&'r StoredPointer, Option<usize>)>,
    /// The offset and the new value of each 32-bit field to change. The fields are the counts of images in OpenMP's
    /// `__tgt_bin_desc` records.
    pub(crate) counts: Vec<(usize, u32)>,
}

/// What takes the place of a section, or of a container among other data.
pub(crate) struct NewContent<'a> {
    pub(crate) range: Range<usize>,
    /// The number of bytes at the start of a section that are [left free](LinkedElf::lead_wanted).
    pub(crate) lead: usize,
    /// The new bytes, which may be fewer than the range has room for. A section then ends early, and a container is
    /// followed by zeros.
    pub(crate) bytes: Pieces<'a>,
}

/// A range of the old file, and what takes its place.
type Splice<'a> = (Range<usize>, Pieces<'a>);

impl<'a> LinkedElf<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let unsupported = |what: &str| Error::unsupported(format!("{what} cannot be pruned")).help(RELINK);
        match object::FileKind::parse(bytes) {
            Ok(object::FileKind::Pe32 | object::FileKind::Pe64) => return Err(unsupported("a linked PE file")),
            Ok(object::FileKind::MachO32 | object::FileKind::MachO64) => {
                return Err(unsupported("a linked Mach-O file"));
            }
            _ => {}
        }
        let header = ElfHeader::parse(bytes).ok().filter(|header| header.is_little_endian());
        let (header, cpu) = match header.map(|header| (header, header.e_machine(Le))) {
            Some((header, elf::EM_X86_64)) => (header, InstructionSet::X86_64),
            Some((header, elf::EM_AARCH64)) => (header, InstructionSet::Aarch64),
            _ => return Err(unsupported("a linked file for another CPU than x86-64 and AArch64")),
        };
        let table = header.sections(Le, bytes)?;
        let program_headers = header.program_headers(Le, bytes)?;
        if table.is_empty() || program_headers.is_empty() {
            return Err(unsupported("a linked file without section or program headers"));
        }
        let range = |offset: u64, size: u64| match (checked_usize(offset)?, checked_usize(size)?) {
            (offset, size) if size == 0 || offset + size <= bytes.len() => Ok(offset..offset + size),
            _ => Err(damaged("a section or segment runs past its end")),
        };
        let segment = |header: &elf::ProgramHeader64<Le>| {
            let range = range(header.p_offset.get(Le), header.p_filesz.get(Le))?;
            let address = checked_usize(header.p_vaddr.get(Le))?;
            let alignment = checked_usize(header.p_align.get(Le))?;
            let zeros = checked_usize(header.p_memsz.get(Le))?.saturating_sub(range.len());
            Ok(Segment { header: *header, range, address, zeros, alignment })
        };
        let section = |header: &'a elf::SectionHeader64<Le>| {
            let is_stored = !matches!(header.sh_type.get(Le), elf::SHT_NULL | elf::SHT_NOBITS);
            let range = range(header.sh_offset.get(Le), if is_stored { header.sh_size.get(Le) } else { 0 })?;
            Ok(LinkedSection { header, range, address: checked_usize(header.sh_addr.get(Le))? })
        };
        Ok(Self {
            sections: table.iter().map(section).collect::<Result<_>>()?,
            segments: program_headers.iter().map(segment).collect::<Result<_>>()?,
            program_headers: range(header.e_phoff(Le), size_of_val(program_headers) as u64)?,
            section_headers: range(header.e_shoff(Le), (table.len() * size_of::<elf::SectionHeader64<Le>>()) as u64)?,
            bytes,
            header,
            cpu,
            table,
        })
    }

    /// The `PT_LOAD` segments.
    fn loads(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.segments.iter().filter(|segment| segment.is(elf::PT_LOAD))
    }

    /// Returns the address at which the loader puts the byte at `offset`. The offset just past a segment has an address
    /// too.
    pub(crate) fn address_of(&self, offset: usize) -> Option<usize> {
        let inside = self.loads().find(|load| load.range.contains(&offset));
        inside
            .or_else(|| self.loads().find(|load| load.range.end == offset))
            .map(|load| load.bias().wrapping_add(offset))
    }

    /// Returns the offset of the byte that the loader puts at `address`.
    pub(crate) fn offset_of(&self, address: usize) -> Option<usize> {
        self.loads().find_map(|load| Some(address.wrapping_sub(load.bias())).filter(|at| load.range.contains(at)))
    }

    /// Returns the file with these changes, and without the pages that they free.
    pub(crate) fn edit(&self, changes: LinkedChanges<'a, '_>) -> Result<Pieces<'a>> {
        let mut splices = self.moved_symbols(&changes)?;
        for &(pointer, target) in &changes.pointers {
            let address = target.and_then(|target| self.address_of(target)).unwrap_or(0);
            splices.extend(pointer.fields.iter().map(|&field| replace_u64(field, address)));
        }
        splices.extend(changes.counts.iter().map(|&(at, count)| replace(at, &count.to_le_bytes())));

        // Each new content goes after its section's lead, and frees the rest of the section.
        let mut headers: Vec<_> = self.table.iter().copied().collect();
        let mut without_leads = self.clone();
        let mut freed = Vec::new();
        let mut leads = Vec::new();
        for NewContent { range, lead, mut bytes } in changes.contents {
            let start = range.start + lead;
            let end = start + bytes.len();
            let spare = range.end.checked_sub(end).ok_or_else(super::grown)?;
            if let Some(index) = self.sections.iter().position(|section| section.range == range) {
                let section = &mut without_leads.sections[index];
                section.range.start = start;
                section.address += lead;
                headers[index].sh_addr.set(Le, section.address as u64);
                headers[index].sh_size.set(Le, bytes.len() as u64);
                leads.push(range.start..start);
                freed.push(end..range.end);
            } else {
                bytes.push_zeros(spare);
            }
            splices.push((start..start + bytes.len(), bytes));
        }
        let layout = ShrunkLayout::new(&without_leads, freed)?;
        // The part of a lead that the program headers do not take becomes zeros.
        for lead in leads {
            let unused = if layout.head.start < lead.start { lead.start.max(layout.head.end)..lead.end } else { lead };
            if !unused.is_empty() {
                splices.push(replace(unused.start, &vec![0; unused.len()]));
            }
        }
        splices.extend(self.new_headers(headers, &without_leads, &layout)?);

        // The symbol table may both move and have symbols that change.
        let mut relocated_contents = Vec::new();
        for section_move in &layout.moves {
            let inside = splices.extract_if(.., |(range, _)| section_move.old.contains(&range.start)).collect();
            relocated_contents.push(self.spliced(section_move.old.clone(), inside)?.joined().into_owned());
        }
        splices.extend(layout.splices(relocated_contents));
        self.spliced(0..self.bytes.len(), splices)
    }

    /// Returns the splices that point the section `headers`, the dynamic section and the file header at the new places.
    fn new_headers(
        &self,
        mut headers: Vec<elf::SectionHeader64<Le>>,
        without_leads: &Self,
        layout: &ShrunkLayout,
    ) -> Result<Vec<Splice<'a>>> {
        let mut splices = Vec::new();
        let new_address = |old: usize| self.address_of(layout.relocated(old)?).map(|address| address as u64);
        for (header, section) in headers.iter_mut().zip(&without_leads.sections) {
            let mut start = section.range.start;
            if !section.range.is_empty()
                && let Some(address) = new_address(start)
            {
                header.sh_addr.set(Le, address);
                start = layout.relocated(start).unwrap_or(start);
            }
            header.sh_offset.set(Le, layout.offset(start) as u64);
        }
        for (field, address) in self.table_addresses() {
            let old_offset = checked_usize(address).ok().and_then(|address| self.offset_of(address));
            if let Some(address) = old_offset.and_then(new_address) {
                splices.push(replace(field, &address.to_le_bytes()));
            }
        }
        let mut header = *self.header;
        header.e_shoff.set(Le, layout.offset(self.section_headers.start) as u64);
        header.e_phoff.set(Le, layout.head.start as u64);
        header.e_phnum.set(Le, super::narrow(layout.segments.len())?);
        splices.push(replace(0, pod::bytes_of(&header)));
        splices.push(replace(self.section_headers.start, pod::bytes_of_slice(&headers)));
        Ok(splices)
    }

    /// Returns the entries of the dynamic section that point at the loader's tables, each as the offset of its `d_val`
    /// and the address in that field.
    fn table_addresses(&self) -> impl Iterator<Item = (usize, u64)> {
        self.sections.iter().flat_map(|section| {
            let entries = section.header.dynamic(Le, self.bytes).ok().flatten().map_or(&[][..], |(entries, _)| entries);
            let entries = entries.iter().take_while(|entry| entry.d_tag.get(Le) != elf::DT_NULL).enumerate();
            let table_entries = entries.filter(|(_, entry)| header_room::TABLE_TAGS.contains(&entry.d_tag.get(Le)));
            table_entries.map(|(index, entry)| {
                let field = section.range.start + index * size_of_val(entry) + offset_of!(elf::Dyn64<Le>, d_val);
                (field, entry.d_val.get(Le))
            })
        })
    }

    /// Whether something follows all that the headers describe, as a self-extracting program's archive does.
    fn has_appended_data(&self) -> bool {
        let sections = self.sections.iter().map(|section| &section.range);
        let ranges = sections.chain(self.segments.iter().map(|segment| &segment.range));
        let described = ranges.chain([&self.section_headers, &self.program_headers]).filter(|range| !range.is_empty());
        let end = described.map(|range| range.end).fold(0, usize::max);
        self.bytes[end..].iter().any(|&byte| byte != 0)
    }

    /// Returns the new `st_value` and `st_size` of each symbol that lies in a moved container.
    fn moved_symbols(&self, changes: &LinkedChanges<'a, '_>) -> Result<Vec<Splice<'a>>> {
        let mut splices = Vec::new();
        let ranges: Vec<_> = changes.contents.iter().map(|content| content.range.clone()).collect();
        for symbol in self.symbols_in(&ranges)? {
            let before = changes.moves.partition_point(|(old, _)| old.start <= symbol.target);
            let Some((old, new)) = changes.moves[..before].last() else { continue };
            let target = new.end.min(new.start + (symbol.target - old.start));
            let size = symbol.size.min((new.end - target) as u64);
            let fields = [self.address_of(target).unwrap_or(0) as u64, size].map(u64::to_le_bytes);
            splices.push(replace(symbol.entry + offset_of!(elf::Sym64<Le>, st_value), fields.as_flattened()));
        }
        Ok(splices)
    }

    /// Returns the range `whole` of the old file, with the splices applied.
    fn spliced(&self, whole: Range<usize>, mut splices: Vec<Splice<'a>>) -> Result<Pieces<'a>> {
        splices.sort_by_key(|(range, _)| (range.start, range.end));
        let overlap = || damaged("its tables and sections overlap");
        let mut out = Pieces::default();
        let mut copied_up_to = whole.start;
        for (range, content) in splices {
            out.push(self.bytes.get(copied_up_to..range.start).ok_or_else(overlap)?);
            out.append(content);
            copied_up_to = range.end;
        }
        out.push(self.bytes.get(copied_up_to..whole.end).ok_or_else(overlap)?);
        Ok(out)
    }

    /// Whether this file, made by [`edit`](Self::edit), is loaded as `old` was. Every section must have its old address,
    /// but for those that made room for the program headers, and whatever pointed at those must have followed them.
    pub(crate) fn is_loaded_like(&self, old: &Self) -> bool {
        let pairs = || self.sections.iter().zip(&old.sections).filter(|(new, _)| !new.range.is_empty());
        let is_loaded_rightly = |(new, old_section): (&LinkedSection<'_>, &LinkedSection<'_>)| {
            if new.address != old_section.address && header_room::may_move(old, old_section) {
                let has_same_bytes = self.bytes[new.range.clone()] == old.bytes[old_section.range.clone()];
                let is_at_its_address = self.loading_of(new).is_some_and(|(address, _)| address == new.address);
                return is_at_its_address && (has_same_bytes || new.is(elf::SHT_DYNSYM));
            }
            // A device section may start later than it did.
            let lead = new
                .address
                .checked_sub(old_section.address)
                .filter(|lead| lead + new.range.len() <= old_section.range.len());
            let expected =
                |lead| old.loading_of(old_section).map(|(address, flags)| (address.wrapping_add(lead), flags));
            lead.is_some_and(|lead| self.loading_of(new) == expected(lead))
        };
        let address_after_move = |address: usize| {
            let moved = pairs().find(|(new, old_section)| old_section.address == address && new.address != address);
            moved.map_or(address, |(new, _)| new.address)
        };
        let other_segments = |file: &Self, place: &dyn Fn(usize) -> usize| -> Vec<_> {
            let others = file.segments.iter().filter(|segment| !segment.is(elf::PT_LOAD) && !segment.is(elf::PT_PHDR));
            others
                .map(|segment| (segment.header.p_type, place(segment.address), segment.range.len(), segment.zeros))
                .collect()
        };
        let tables =
            |file: &Self| Vec::from_iter(file.table_addresses().filter_map(|(_, address)| checked_usize(address).ok()));
        let sections_agree = || pairs().filter(|(new, _)| new.has(elf::SHF_ALLOC)).all(is_loaded_rightly);
        let other_segments_agree =
            || other_segments(self, &|address| address) == other_segments(old, &address_after_move);
        let tables_agree = || tables(self).into_iter().eq(tables(old).into_iter().map(address_after_move));
        sections_agree() && other_segments_agree() && tables_agree() && self.has_valid_loads()
    }

    /// Whether each `PT_LOAD` segment is aligned as it says, and ends in memory before the next one starts.
    fn has_valid_loads(&self) -> bool {
        let mut neighbours = self.loads().zip(self.loads().skip(1));
        self.loads().all(|load| load.bias() % load.alignment.max(1) == 0)
            && neighbours.all(|(low, high)| low.address + low.range.len() + low.zeros <= high.address)
    }

    /// The address at which the loader puts the section's bytes, and the permissions that it gives them.
    fn loading_of(&self, section: &LinkedSection<'_>) -> Option<(usize, elf::ProgramFlags)> {
        let holds_it = |load: &&Segment| load.range.start <= section.range.start && section.range.end <= load.range.end;
        let load = self.loads().find(holds_it)?;
        Some((load.bias().wrapping_add(section.range.start), load.header.p_flags.get(Le)))
    }
}

/// The advice for a file that cannot be shrunk.
const RELINK: &str = "prune its objects and archives, and link it again";

/// Returns a splice that overwrites the bytes at the offset `at`.
fn replace<'a>(at: usize, bytes: &[u8]) -> Splice<'a> {
    (at..at + bytes.len(), bytes.to_vec().into())
}

/// Returns a splice that overwrites the 64-bit field at the offset `at`.
fn replace_u64<'a>(at: usize, value: usize) -> Splice<'a> {
    replace(at, &(value as u64).to_le_bytes())
}

/// Converts an address or a size from the file, and refuses one of [`MAX_ADDRESS`] or more.
fn checked_usize(value: u64) -> Result<usize> {
    match usize::try_from(value) {
        Ok(number) if value < MAX_ADDRESS => Ok(number),
        _ => Err(damaged("an address or size is too large")),
    }
}

fn damaged(problem: &str) -> Error {
    Error::damaged(format!("damaged ELF file: {problem}"))
}
