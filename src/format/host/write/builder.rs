//! Turns an [`ObjectPlan`] into an object file. This is the part that is the same for ELF, COFF and Mach-O, and each of
//! those supplies its [`FormatRules`].
//!
//! The plan lists the sections, symbols and constructor of a host object, such as the one that registers device code,
//! in terms of no object format. Its `code` is a precompiled object whose functions are copied in. A `LinkerArray` is a
//! section that the linker joins from all objects, and its bounds are the symbols at its two ends. An image is device
//! code for one target. `Pieces` is output kept as a list of byte slices, to avoid copies.

use foldhash::HashMap;
use object::{
    Architecture, BinaryFormat, Endianness, Object as _, ObjectSection, ObjectSymbol, RelocationEncoding,
    RelocationFlags, RelocationKind, RelocationTarget, SectionFlags, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
    elf,
    write::{self, Mangling, Relocation, SectionId, SymbolId, SymbolSection, WritableBuffer},
};

use super::plan::{LinkerArray, ObjectPlan, PointerTarget, Section, SectionItem, SectionPurpose, SymbolAlias};
use crate::base::{
    Error, Pieces, Result,
    machine::{Cpu, Machine},
};

/// The size of a pointer. Every CPU that objects are written for is 64-bit and little-endian.
pub(super) const POINTER_SIZE: usize = 8;

/// What differs between object formats.
pub(super) trait FormatRules {
    fn binary_format(&self) -> BinaryFormat;

    /// The most bytes of device code that one object may hold, if the format has a limit.
    fn size_limit(&self) -> Option<usize>;

    /// Returns the name and the flags that this format gives to a section with this role.
    fn section(&self, purpose: SectionPurpose) -> SectionSpec;

    /// The symbols at the start and the end of the array.
    fn bounds(&self, out: &mut ObjectBuilder<'_>, array: LinkerArray) -> Result<[SymbolId; 2]>;

    /// Adds the constructor, what keeps the plan's symbols alive, and the file's own marks.
    fn finish(&self, out: &mut ObjectBuilder<'_>, plan: &ObjectPlan<'_>) -> Result<()>;
}

/// The name and the type of a section in one object format.
pub(super) struct SectionSpec {
    /// The name, which on Mach-O reads `SEGMENT,section`.
    pub(super) name: String,
    pub(super) kind: SectionKind,
    /// The flags, or [`SectionFlags::None`] for the usual ones of `kind`.
    pub(super) flags: SectionFlags,
}

impl SectionSpec {
    pub(super) fn new(name: impl Into<String>, kind: SectionKind) -> Self {
        Self { name: name.into(), kind, flags: SectionFlags::None }
    }

    pub(super) fn with_flags(self, flags: SectionFlags) -> Self {
        Self { flags, ..self }
    }
}

/// An object that is being written.
pub(super) struct ObjectBuilder<'m> {
    pub(super) object: write::Object<'static>,
    pub(super) machine: &'m Machine,
    format: &'m dyn FormatRules,
    symbols: HashMap<Vec<u8>, SymbolId>,
    /// The section of [`SectionPurpose::Constants`], which the code refers to.
    constants: Option<SectionId>,
}

impl<'m> ObjectBuilder<'m> {
    pub(super) fn new(format: &'m dyn FormatRules, machine: &'m Machine) -> Result<Self> {
        let architecture = match (machine.cpu, format.binary_format()) {
            (Cpu::X86_64, _) => Architecture::X86_64,
            (Cpu::Aarch64, _) => Architecture::Aarch64,
            (Cpu::Ppc64Le, BinaryFormat::Elf) => Architecture::PowerPc64,
            (Cpu::Riscv64, BinaryFormat::Elf) => Architecture::Riscv64,
            _ => return Err(Error::unsupported(format!("fatlink cannot write objects for {}", machine.triple))),
        };
        let mut object = write::Object::new(format.binary_format(), architecture, Endianness::Little);
        object.set_mangling(Mangling::None);
        // Without a file symbol, GNU ld puts the name of the temporary file in its output.
        object.add_file_symbol(b"fatlink".to_vec());
        Ok(Self { object, machine, format, symbols: HashMap::default(), constants: None })
    }

    /// Writes the object. The result borrows the plan's images.
    pub(super) fn build<'p>(mut self, plan: &'p ObjectPlan<'_>) -> Result<Pieces<'p>> {
        let contents: Vec<SectionContent<'p>> = plan.sections.iter().map(SectionContent::of).collect();
        self.check_size(contents.iter().map(|content| content.bytes.len()).sum())?;
        if let Some(code) = plan.code {
            self.copy_code(code)?;
        }
        let mut bounds = Vec::new();
        for array in plan.arrays() {
            bounds.push((array, self.format.bounds(&mut self, array)?));
        }
        let mut output = PieceWriter::default();
        for (section, content) in plan.sections.iter().zip(contents) {
            let id = self.add_section(self.format.section(section.purpose));
            if section.purpose == SectionPurpose::Constants {
                self.constants = Some(id);
            }
            if section.purpose == SectionPurpose::Zeroed {
                self.object.append_section_bss(id, content.size as u64, section.alignment);
            } else if matches!(section.purpose, SectionPurpose::Images(..) | SectionPurpose::Unlinked) {
                self.object.set_section_data(id, output.placeholder_for(content.bytes), section.alignment);
            } else {
                self.object.set_section_data(id, content.bytes.joined().into_owned(), section.alignment);
            }
            for (offset, name) in content.labels {
                self.define(name, id, offset);
            }
            for (offset, pointer) in content.pointers {
                let bound = |wanted, side: usize| {
                    bounds.iter().find(|(array, _)| array == wanted).map(|(_, symbols)| symbols[side])
                };
                let (symbol, addend) = match pointer {
                    PointerTarget::Symbol(name, addend) => (Some(self.symbol(name)), *addend),
                    PointerTarget::Start(array) => (bound(array, 0), 0),
                    PointerTarget::End(array) => (bound(array, 1), 0),
                };
                let symbol = symbol.expect("a plan that has an array's end has its start");
                self.relocate_pointer(id, offset, symbol, addend)?;
            }
        }
        plan.aliases.iter().for_each(|alias| self.add_alias(alias));
        self.format.finish(&mut self, plan)?;
        self.object.emit(&mut output).map_err(failed)?;
        Ok(output.pieces)
    }

    /// Defines a hidden global symbol at the place of the alias's target.
    fn add_alias(&mut self, alias: &SymbolAlias) {
        let target = self.symbol(&alias.target);
        let write::Symbol { value, size, kind, section, flags, .. } = *self.object.symbol(target);
        let name = alias.name.clone();
        let scope = SymbolScope::Linkage;
        let flags = made_hidden(flags);
        self.object.add_symbol(write::Symbol { name, value, size, kind, scope, weak: false, section, flags });
    }

    fn check_size(&self, size: usize) -> Result<()> {
        match self.format.size_limit() {
            Some(limit) if size > limit => Err(Error::limit(format!(
                "{size} bytes of device code do not fit in an object for {}; the limit is {limit}",
                self.machine.triple
            ))
            .help("compress the images, build for fewer GPUs, or split the program into several shared libraries")),
            _ => Ok(()),
        }
    }

    /// Copies the code and unwind tables of a compiled object. They must be the first sections: a Mach-O unwind
    /// table holds addresses within its object, which stay right only if the code stays at address 0.
    fn copy_code(&mut self, code: &[u8]) -> Result<()> {
        const CODE_SECTIONS: [&str; 6] = [".text", ".eh_frame", ".xdata", ".pdata", "__text", "__compact_unwind"];
        let file = object::File::parse(code)?;
        let wanted =
            || file.sections().filter(|section| section.name().is_ok_and(|name| CODE_SECTIONS.contains(&name)));
        let mut sections = HashMap::default();
        for section in wanted() {
            let segment = section.segment_name_bytes()?.unwrap_or_default().to_vec();
            let id = self.object.add_section(segment, section.name_bytes()?.to_vec(), section.kind());
            self.object.section_mut(id).flags = section.flags();
            self.object.set_section_data(id, section.data()?.to_vec(), section.align());
            sections.insert(section.index(), id);
        }
        let mut symbols = HashMap::default();
        for symbol in file.symbols() {
            let name = symbol.name_bytes()?;
            let id = match symbol.section_index().and_then(|index| sections.get(&index)) {
                Some(section) if symbol.kind() == SymbolKind::Section => self.object.section_symbol(*section),
                Some(section) => self.copy_symbol(&symbol, *section)?,
                None if symbol.is_undefined() => self.symbol(name),
                None => continue,
            };
            symbols.insert(symbol.index(), id);
        }
        for section in wanted() {
            for (offset, relocation) in section.relocations() {
                let symbol = match relocation.target() {
                    RelocationTarget::Symbol(index) => symbols.get(&index).copied(),
                    RelocationTarget::Section(index) => sections.get(&index).map(|id| self.object.section_symbol(*id)),
                    _ => None,
                };
                let symbol = symbol.ok_or_else(|| Error::damaged("the stored code refers to more than code"))?;
                let copy = Relocation { offset, symbol, addend: relocation.addend(), flags: relocation.flags() };
                self.object.add_relocation(sections[&section.index()], copy).map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Copies a symbol of the compiled code as a local one.
    fn copy_symbol(&mut self, symbol: &object::Symbol<'_, '_>, section: SectionId) -> Result<SymbolId> {
        let name = symbol.name_bytes()?.to_vec();
        let id = self.object.add_symbol(write::Symbol {
            name: name.clone(),
            value: symbol.address(),
            size: symbol.size(),
            kind: SymbolKind::Text,
            scope: SymbolScope::Compilation,
            weak: false,
            section: SymbolSection::Section(section),
            // On ppc64le, `st_other` says where a function's second entry point is.
            flags: match symbol.flags() {
                SymbolFlags::Elf { st_info, st_other } => SymbolFlags::Elf { st_info, st_other },
                _ => SymbolFlags::None,
            },
        });
        self.symbols.insert(name, id);
        Ok(id)
    }

    pub(super) fn add_section(&mut self, spec: SectionSpec) -> SectionId {
        let (segment, name) = spec.name.split_once(',').unwrap_or(("", &spec.name));
        let id = self.object.add_section(segment.into(), name.into(), spec.kind);
        self.object.section_mut(id).flags = spec.flags;
        id
    }

    /// Adds a section that holds just a pointer to the symbol.
    pub(super) fn add_pointer(&mut self, spec: SectionSpec, symbol: SymbolId) -> Result<SectionId> {
        let id = self.add_section(spec);
        self.object.set_section_data(id, vec![0; POINTER_SIZE], POINTER_SIZE as u64);
        self.relocate_pointer(id, 0, symbol, 0).map(|()| id)
    }

    /// Keeps a symbol alive for as long as the constants are, by a pointer behind them that is never read.
    pub(super) fn refer_to(&mut self, symbol: SymbolId) -> Result<()> {
        let Some(constants) = self.constants else { return Ok(()) };
        let offset = self.object.section(constants).data().len();
        self.object.append_section_data(constants, &[0; POINTER_SIZE], 1);
        self.relocate_pointer(constants, offset, symbol, 0)
    }

    /// The symbol of this name. It is undefined until [`Self::define`] is called for it.
    pub(super) fn symbol(&mut self, name: &[u8]) -> SymbolId {
        *self.symbols.entry(name.to_vec()).or_insert_with(|| {
            self.object.add_symbol(write::Symbol {
                name: name.to_vec(),
                value: 0,
                size: 0,
                kind: SymbolKind::Data,
                scope: SymbolScope::Dynamic,
                weak: false,
                section: SymbolSection::Undefined,
                flags: SymbolFlags::None,
            })
        })
    }

    /// Defines a local symbol.
    pub(super) fn define(&mut self, name: &[u8], section: SectionId, offset: usize) -> SymbolId {
        let id = self.symbol(name);
        let symbol = self.object.symbol_mut(id);
        symbol.scope = SymbolScope::Compilation;
        symbol.section = SymbolSection::Section(section);
        symbol.value = offset as u64;
        id
    }

    /// Makes the word at `offset` a pointer to the symbol, by a relocation.
    fn relocate_pointer(&mut self, section: SectionId, offset: usize, symbol: SymbolId, addend: usize) -> Result<()> {
        let flags = RelocationFlags::Generic {
            kind: RelocationKind::Absolute,
            encoding: RelocationEncoding::Generic,
            size: 64,
        };
        let relocation = Relocation { offset: offset as u64, symbol, addend: addend as i64, flags };
        self.object.add_relocation(section, relocation).map_err(failed)
    }
}

pub(super) fn failed(cause: write::Error) -> Error {
    Error::unsupported(format!("cannot write the host object: {cause}"))
}

/// A section's items, laid out.
#[derive(Default)]
struct SectionContent<'p> {
    /// The content, which is empty for a zeroed section.
    bytes: Pieces<'p>,
    size: usize,
    /// The offset and the name of each label.
    labels: Vec<(usize, &'p [u8])>,
    /// The offset and the target of each pointer.
    pointers: Vec<(usize, &'p PointerTarget)>,
}

impl<'p> SectionContent<'p> {
    fn of(section: &'p Section<'_>) -> Self {
        let mut content = Self::default();
        for item in &section.items {
            match item {
                SectionItem::Label(name) => content.labels.push((content.size, name)),
                SectionItem::ZeroWords(count) if section.purpose == SectionPurpose::Zeroed => {
                    content.size += count * POINTER_SIZE
                }
                SectionItem::ZeroWords(count) => content.bytes.push(vec![0; count * POINTER_SIZE]),
                SectionItem::Bytes(pieces) => pieces.iter().for_each(|piece| content.bytes.push(piece)),
                SectionItem::U32(value) => content.bytes.push(value.to_le_bytes().to_vec()),
                SectionItem::Word(value) => {
                    content.bytes.align(POINTER_SIZE);
                    content.bytes.push(value.to_le_bytes().to_vec());
                }
                SectionItem::Pointer(pointer) => {
                    content.bytes.align(POINTER_SIZE);
                    content.pointers.push((content.bytes.len(), pointer));
                    content.bytes.push(vec![0; POINTER_SIZE]);
                }
            }
            content.size = content.size.max(content.bytes.len());
        }
        content
    }
}

/// The buffer that receives the file without copying its images. The `object` crate wants each section as one slice, so
/// for images it is given a placeholder: zeros that nobody reads or writes, and that therefore take no memory. When a
/// placeholder arrives here, the real pieces go out in its place.
#[derive(Default)]
struct PieceWriter<'p> {
    pieces: Pieces<'p>,
    /// The real content of each placeholder, by the placeholder's address.
    placeholders: HashMap<*const u8, Pieces<'p>>,
}

impl<'p> PieceWriter<'p> {
    fn placeholder_for(&mut self, content: Pieces<'p>) -> Vec<u8> {
        let zeros = vec![0; content.len()];
        if !zeros.is_empty() {
            self.placeholders.insert(zeros.as_ptr(), content);
        }
        zeros
    }
}

impl WritableBuffer for PieceWriter<'_> {
    fn reserve(&mut self, _size: u64) -> Result<(), ()> {
        Ok(())
    }

    fn write_bytes(&mut self, bytes: &[u8]) {
        match self.placeholders.remove(&bytes.as_ptr()) {
            Some(content) => self.pieces.append(content),
            None => self.pieces.push(bytes.to_vec()),
        }
    }
}

/// Returns the flags for a hidden global alias of a local symbol that has these flags.
fn made_hidden(flags: SymbolFlags<SectionId, SymbolId>) -> SymbolFlags<SectionId, SymbolId> {
    let SymbolFlags::Elf { st_info, st_other } = flags else { return flags };
    let st_other = elf::SymbolOther(st_other.0 | elf::SymbolOther::from(elf::STV_HIDDEN).0);
    SymbolFlags::Elf { st_info: elf::STB_GLOBAL | st_info.st_type(), st_other }
}
