//! The inputs of the tests that compare fatlink's models with real linkers. A `World` is a folder of small random
//! objects, archives and shared libraries. They use only a few symbol names, so that many definitions compete.
//!
//! A *model* is fatlink's simulation of which archive members a linker loads. Each object holds its label, such as
//! `<<o07>>`, as data, so the linker's output shows which were loaded. A *loose* object is one that is in no archive.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream};
use fastrand::Rng;
use object::{
    Architecture, BinaryFormat, ComdatKind, Endianness, RelocationEncoding, RelocationFlags, RelocationKind,
    SectionFlags, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
    write::{Comdat, Object, Relocation, StandardSection, Symbol, SymbolSection},
};

use crate::{base::text, linkers::model::LinkerKind};

/// The number of symbol names, which are `s0`, `s1` and so on.
const SYMBOLS: usize = 16;
pub(super) const LOOSE_OBJECTS: usize = 5;
pub(super) const ARCHIVES: usize = 4;
pub(super) const SHARED_LIBRARIES: usize = 2;

/// How an object defines a symbol, or refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SymbolUse {
    Function,
    Data,
    Weak,
    Comdat,
    Common,
    Needs,
    NeedsWeakly,
    NeedsHidden,
}

/// A folder of random inputs for one linker: `start.o`, the loose objects `fN.o`, the archives `libaN.a`, and the
/// shared libraries `libdN`.
pub(super) struct World {
    pub(super) linker: LinkerKind,
    pub(super) is_mingw: bool,
    pub(super) format: BinaryFormat,
    pub(super) folder: PathBuf,
    object_count: usize,
    /// One line for each object, to explain a failure.
    description: String,
}

impl World {
    pub(super) fn new(rng: &mut Rng, linker: LinkerKind, is_mingw: bool, folder: &Path) -> Self {
        let format = match linker {
            LinkerKind::LldLink | LinkerKind::MinGwBfd => BinaryFormat::Coff,
            LinkerKind::Ld64 | LinkerKind::Ld64Lld => BinaryFormat::MachO,
            _ => BinaryFormat::Elf,
        };
        let mut world =
            Self { linker, is_mingw, format, folder: folder.into(), object_count: 0, description: String::new() };
        let start = world.object("start.o", &[("start".into(), SymbolUse::Function)]);
        fs::write(folder.join("start.o"), start).unwrap();
        for name in (0..LOOSE_OBJECTS).map(|number| format!("f{number}.o")) {
            let uses = world.random_uses(rng);
            fs::write(folder.join(&name), world.object(&name, &uses)).unwrap();
        }
        (0..ARCHIVES).for_each(|number| world.archive(rng, &format!("liba{number}.a")));
        for number in 0..SHARED_LIBRARIES {
            match format {
                BinaryFormat::Elf => world.elf_library(rng, number),
                BinaryFormat::MachO => world.text_stub(rng, number),
                _ => world.import_library(rng, number),
            }
        }
        world
    }

    /// Describes the symbols of the files that `line` names.
    pub(super) fn describe(&self, line: &str) -> String {
        let is_named = |row: &&str| line.contains("filelist") || line.contains(&row.trim_start_matches("lib")[..2]);
        text::join(self.description.lines().filter(is_named), "\n")
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().to_owned()
    }

    /// Returns the name of a random symbol, as a link line spells it.
    pub(super) fn symbol(&self, rng: &mut Rng) -> String {
        format!("{}s{}", if self.format == BinaryFormat::MachO { "_" } else { "" }, rng.usize(..SYMBOLS))
    }

    fn random_uses(&self, rng: &mut Rng) -> Vec<(String, SymbolUse)> {
        use SymbolUse::*;
        let (definitions, references): (&[SymbolUse], &[SymbolUse]) = match self.format {
            BinaryFormat::Elf => {
                (&[Function, Data, Weak, Comdat, Common], &[Needs, Needs, Needs, Needs, NeedsWeakly, NeedsHidden])
            }
            // These linkers cannot be told to allow two strong definitions.
            BinaryFormat::MachO => (&[Data, Weak, Weak, Weak, Weak, Common], &[Needs, Needs, NeedsWeakly]),
            _ => (&[Function, Data, Weak, Comdat, Comdat, Common], &[Needs, Needs, Needs, NeedsWeakly]),
        };
        let mut numbers: Vec<usize> = (0..SYMBOLS).collect();
        rng.shuffle(&mut numbers);
        let mut kinds: Vec<SymbolUse> =
            (0..rng.usize(1..4)).map(|_| definitions[rng.usize(..definitions.len())]).collect();
        kinds.extend((0..rng.usize(..4)).map(|_| references[rng.usize(..references.len())]));
        rng.shuffle(&mut kinds);
        let name = |(number, kind): (usize, SymbolUse)| {
            let name = match (self.format, number, rng.u8(..8), kind) {
                (BinaryFormat::Elf, 0, 0..4, Function | Data | Weak) => "__wrap_s1".into(),
                (BinaryFormat::Elf, 0, 0..4, Needs) => "__real_s1".into(),
                (BinaryFormat::Elf, 2, 0..2, Function) => "s2@@V1".into(),
                (BinaryFormat::Coff, 0..4, 0..2, Needs) if !self.is_mingw => format!("__imp_s{number}"),
                _ => format!("s{number}"),
            };
            (name, kind)
        };
        numbers.into_iter().zip(kinds).map(name).collect()
    }

    /// Builds an object with these symbols. `file_name` names the file that will hold it, for the description.
    fn object(&mut self, file_name: &str, uses: &[(String, SymbolUse)]) -> Vec<u8> {
        let label = format!("o{:02}", self.object_count);
        self.object_count += 1;
        self.description += &format!(
            "{file_name} {label} {}\n",
            format!("{uses:?}").replace(['"', ',', '(', '[', ']'], "").replace(')', ";")
        );
        let mut object = Object::new(self.format, Architecture::X86_64, Endianness::Little);
        let mark = format!("<<{label}>>\0").into_bytes();
        let text = object.section_id(StandardSection::Text);
        object.append_section_data(text, &mark, 8);
        // With a section for device code, it matters whether the object is loaded.
        let name = if self.format == BinaryFormat::MachO { "__hip_fatbin" } else { ".hip_fatbin" };
        let section = object.add_section(b"__HIP".to_vec(), name.into(), SectionKind::ReadOnlyData);
        object.append_section_data(section, b"image", 8);
        for (name, kind) in uses {
            let mut symbol = Symbol {
                name: name.as_bytes().to_vec(),
                value: 0,
                size: 8,
                kind: if *kind == SymbolUse::Function { SymbolKind::Text } else { SymbolKind::Data },
                scope: if *kind == SymbolUse::NeedsHidden { SymbolScope::Linkage } else { SymbolScope::Dynamic },
                weak: matches!(kind, SymbolUse::Weak | SymbolUse::NeedsWeakly)
                    || (*kind == SymbolUse::Comdat && self.format == BinaryFormat::Elf),
                section: SymbolSection::Undefined,
                flags: SymbolFlags::None,
            };
            match kind {
                SymbolUse::Needs | SymbolUse::NeedsWeakly | SymbolUse::NeedsHidden => {
                    (symbol.size, symbol.kind) =
                        (0, if self.format == BinaryFormat::Elf { SymbolKind::Unknown } else { SymbolKind::Data });
                    let symbol = object.add_symbol(symbol);
                    // Apple's ld follows relocations, not the symbol table.
                    if self.format == BinaryFormat::MachO {
                        let data = object.section_id(StandardSection::Data);
                        let offset = object.append_section_data(data, &[0; 8], 8);
                        let flags = RelocationFlags::Generic {
                            kind: RelocationKind::Absolute,
                            encoding: RelocationEncoding::Generic,
                            size: 64,
                        };
                        object.add_relocation(data, Relocation { offset, symbol, addend: 0, flags }).unwrap();
                    }
                }
                SymbolUse::Common => drop(object.add_common_symbol(symbol, 8, 8)),
                SymbolUse::Function => {
                    object.add_symbol(Symbol { section: SymbolSection::Section(text), ..symbol });
                }
                SymbolUse::Data | SymbolUse::Weak => {
                    let data = object.section_id(StandardSection::Data);
                    let symbol = object.add_symbol(symbol);
                    object.add_symbol_data(symbol, data, &mark, 8);
                }
                SymbolUse::Comdat => {
                    let section = object.add_section(Vec::new(), b".data$once".to_vec(), SectionKind::Data);
                    object.section_symbol(section);
                    if let SectionFlags::Elf { sh_flags, .. } = object.section_flags_mut(section) {
                        *sh_flags |= object::elf::SHF_GROUP;
                    }
                    let symbol = object.add_symbol(symbol);
                    object.add_symbol_data(symbol, section, &mark, 8);
                    object.add_comdat(Comdat { kind: ComdatKind::Any, symbol, sections: vec![section] });
                }
            }
        }
        object.write().unwrap()
    }

    fn archive(&mut self, rng: &mut Rng, name: &str) {
        let is_thin = self.format == BinaryFormat::Elf && rng.u8(..5) == 0;
        let mut members = Vec::new();
        for _ in 0..rng.usize(2..6) {
            let member = format!("m{}.o", self.object_count);
            let uses = self.random_uses(rng);
            let bytes = self.object(name, &uses);
            fs::write(self.folder.join(&member), &bytes).unwrap();
            members.push(NewArchiveMember::new(bytes, &DEFAULT_OBJECT_READER, member));
        }
        let kind = match self.format {
            BinaryFormat::MachO => ArchiveKind::Darwin,
            BinaryFormat::Coff if !self.is_mingw => ArchiveKind::Coff,
            _ => ArchiveKind::Gnu,
        };
        let mut file = fs::File::create(self.folder.join(name)).unwrap();
        write_archive_to_stream(&mut file, &members, kind, is_thin, Some(false)).unwrap();
    }

    /// Builds an ELF shared library. The second library may depend on the first, whose symbols may have versions.
    fn elf_library(&mut self, rng: &mut Rng, number: usize) {
        let name = format!("libd{number}.so");
        let mut uses = self.random_uses(rng);
        uses.retain(|(name, kind)| !matches!(kind, SymbolUse::Common | SymbolUse::NeedsHidden) && !name.contains('@'));
        fs::write(self.folder.join("d.o"), self.object(&name, &uses)).unwrap();
        fs::write(self.folder.join("versions"), "V1 { global: *; };").unwrap();
        let extra = match (number, rng.bool()) {
            (_, false) => None,
            (0, true) => Some("--version-script=versions"),
            (_, true) => Some("libd0.so"),
        };
        self.description += &format!("{name} {extra:?}\n");
        self.run(Command::new("ld.bfd").args(["-shared", "d.o", "-o", &name, "-soname", &name]).args(extra));
    }

    /// Writes a Mach-O library as a text stub (`.tbd`), which lists only its exports.
    fn text_stub(&mut self, rng: &mut Rng, number: usize) {
        let [first, second, weak] = [(); 3].map(|()| self.symbol(rng));
        let weak = if weak == first || weak == second { "_none" } else { &weak };
        self.description += &format!("libd{number}.tbd {first} {second} weak {weak}\n");
        let stub = format!(
            "--- !tapi-tbd\ntbd-version: 4\ntargets: [ x86_64-macos ]\ninstall-name: '/usr/lib/libd{number}.dylib'\n\
             exports:\n  - targets: [ x86_64-macos ]\n    symbols: [ {first},\n      '{second}' ]\n    \
             weak-symbols: [ {weak} ]\n...\n"
        );
        fs::write(self.folder.join(format!("libd{number}.tbd")), stub).unwrap();
    }

    fn import_library(&mut self, rng: &mut Rng, number: usize) {
        let exports = format!("LIBRARY d{number}.dll\nEXPORTS\n{}\n", self.symbol(rng));
        self.description += &format!("libd{number} {exports:?}\n");
        fs::write(self.folder.join("d.def"), exports).unwrap();
        let name = format!("libd{number}.dll.a");
        self.run(Command::new("llvm-dlltool-22").args(["-m", "i386:x86-64", "-d", "d.def", "-l", &name]));
    }

    fn run(&self, command: &mut Command) {
        let output = command.current_dir(&self.folder).output().unwrap();
        assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
