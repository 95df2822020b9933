//! What the objects that the host links amount to.

pub(super) mod finished;
pub(super) mod foreign;
pub(super) mod prelinked;
pub(crate) mod read;
pub(super) mod regions;
mod substitution;
pub(crate) mod unit;

use std::iter;

use rayon::prelude::*;

use self::unit::{Unit, UnitId, UnitSource};
use super::{Log, Options};
use crate::{
    base::{
        Arena, OffloadKind, Origin, Result,
        machine::{Machine, ObjectFormat},
    },
    format::host::{
        archive::File,
        read::{self as file, FileKind, SectionRole},
    },
    linkers::{
        inputs::{self, HostSelection, LoadedObject},
        line::{Flavor, LinkLine},
    },
};

pub(super) struct ProgramUnits<'a> {
    /// In the host linker's order.
    pub(super) units: Vec<Unit<'a>>,
    /// The objects that hold finished device code, as indexes into the selection.
    pub(super) finished: Vec<usize>,
    /// Objects with device code of other compilers, and the section that holds it.
    pub(super) foreign: Vec<(Origin, String)>,
    pub(super) machine: Machine,
    /// The memory that the host's code and data take.
    pub(super) host_size: u64,
}

/// What one of the host's objects adds to the program.
#[derive(Default)]
struct Contribution<'a> {
    unit: Option<Unit<'a>>,
    has_finished_code: bool,
    foreign_section: Option<String>,
    size: u64,
}

impl<'a> ProgramUnits<'a> {
    pub(super) fn read(
        options: &Options,
        line: &LinkLine,
        selection: &HostSelection<'a>,
        arena: &'a Arena,
        log: Log<'_>,
    ) -> Result<Self> {
        let loaded = &selection.loaded;
        let read = |(index, object): (usize, &LoadedObject<'a>)| {
            Contribution::of(object, index, arena).map_err(|error| error.within(&object.origin))
        };
        // Collected before the errors are looked at, so that the first on the line is the one reported.
        let contributions: Vec<Result<Contribution<'a>>> = loaded.par_iter().enumerate().map(read).collect();

        let mut program = Self::of_units(Vec::new(), machine(options, line, loaded.iter().map(|object| object.bytes))?);
        for (index, (object, contribution)) in loaded.iter().zip(contributions).enumerate() {
            let Contribution { unit, has_finished_code, foreign_section, size } = contribution?;
            if let Some(unit) = unit {
                log.explain(|| format!("host links {}: {}", object.origin, object.reason));
                program.units.push(unit);
            }
            if has_finished_code {
                program.finished.push(index);
            }
            if let Some(section) = foreign_section {
                program.foreign.push((object.origin.clone(), section));
            }
            program.host_size = program.host_size.saturating_add(size);
        }
        Ok(program)
    }

    /// For a link of device code alone, which takes every file on the line.
    pub(super) fn of_device_code(options: &Options, line: &LinkLine, arena: &'a Arena) -> Result<Self> {
        let words = line.words();
        let is_input = |index: &usize| {
            !words[*index].as_encoded_bytes().starts_with(b"-")
                && (*index == 0 || !line.flavor().takes_value(&words[index - 1]))
        };
        let mut files = Vec::new();
        for index in (0..words.len()).filter(is_input) {
            files.extend(read::files_in(words[index].as_ref(), arena)?);
        }
        Ok(Self::of_units(read::all(&files, UnitSource::Host, arena)?, machine(options, line, iter::empty())?))
    }

    /// For a link with no host linker, of units that were chosen among these objects.
    pub(super) fn of_objects(
        units: Vec<Unit<'a>>,
        objects: &[File<'a>],
        options: &Options,
        line: &LinkLine,
    ) -> Result<Self> {
        Ok(Self::of_units(units, machine(options, line, objects.iter().map(|(_, bytes)| *bytes))?))
    }

    fn of_units(units: Vec<Unit<'a>>, machine: Machine) -> Self {
        Self { units, finished: Vec::new(), foreign: Vec::new(), machine, host_size: 0 }
    }

    /// Adds the library members that hold the device code of objects that have none, as `fatlink pack --host` makes them.
    /// They define no host symbol, so no linker would load them.
    pub(super) fn add_packed_members(&mut self, selection: &HostSelection<'a>, arena: &'a Arena) -> Result<()> {
        let without_code = self.units.iter().filter(|unit| unit.code.is_empty());
        let wanted: foldhash::HashSet<&[u8]> =
            without_code.flat_map(|unit| &unit.entries).map(|entry| entry.name).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let has_wanted_code = |unit: &Unit<'a>| {
            let mut symbols = unit.code.iter().filter_map(|code| code.symbols().ok()).flatten();
            unit.entries.is_empty() && symbols.any(|symbol| symbol.is_defined() && wanted.contains(symbol.name))
        };
        for (index, library) in selection.unextracted.iter().enumerate() {
            let members = read::all(&library.members()?, UnitSource::Unextracted(index), arena)?;
            self.units.extend(members.into_iter().filter(has_wanted_code));
        }
        Ok(())
    }

    /// Whether it has no device code that fatlink is to link.
    pub(super) fn is_plain(&self) -> bool {
        !OffloadKind::LINKED.into_iter().any(|kind| self.uses(kind))
    }

    pub(super) fn uses(&self, kind: OffloadKind) -> bool {
        self.units.iter().any(|unit| unit.has_code_of(kind) || unit.entries_of(kind).next().is_some())
    }

    /// The newest LLVM that compiled code of this kind, or of any.
    pub(super) fn llvm_major(&self, kind: Option<OffloadKind>) -> Option<u32> {
        let units = self.units.iter().filter(|unit| kind.is_none_or(|kind| unit.has_code_of(kind)));
        units.filter_map(|unit| unit.llvm_major).max()
    }
}

impl<'a> Contribution<'a> {
    /// Reads all of it in one pass, while the object's headers are in the processor's cache.
    fn of(object: &LoadedObject<'a>, index: usize, arena: &'a Arena) -> Result<Self> {
        let size = file::memory_size(object.bytes);
        if inputs::is_ordinary(object.bytes) {
            return Ok(Self { size, ..Self::default() });
        }
        let mut sections = Vec::new();
        let unit =
            read::one(UnitId { source: UnitSource::Host, index }, &object.origin, object.bytes, &mut sections, arena)?;
        let with_role = |role: SectionRole| sections.iter().find(|section| section.role == role);
        Ok(Self {
            unit,
            has_finished_code: with_role(SectionRole::Finished).is_some(),
            foreign_section: with_role(SectionRole::Foreign).map(|section| section.name.clone().into_owned()),
            size,
        })
    }
}

fn machine<'a>(
    options: &Options,
    line: &LinkLine,
    mut objects: impl Iterator<Item = &'a [u8]> + Clone,
) -> Result<Machine> {
    let host_part = |object: &[u8]| file::machine(object).ok();
    let native = objects.clone().filter(|object| file::identify(object) == FileKind::Object).find_map(host_part);
    let named = options.wrapper.as_ref().and_then(|wrapper| wrapper.host_triple.as_deref());
    let mut machine = match (named, &native) {
        (Some(triple), _) => Machine::from_triple(triple)?,
        (None, Some(native)) => native.clone(),
        (None, None) => match objects.find_map(host_part) {
            Some(machine) => machine,
            None => Machine::from_triple(&format!("{}-unknown-linux-gnu", std::env::consts::ARCH))?,
        },
    };
    machine.elf_flags = native.and_then(|native| native.elf_flags);
    if machine.format == ObjectFormat::Msvc && line.flavor() == Flavor::Gnu {
        machine = Machine::from_triple(&machine.triple.replace("msvc", "gnu"))?;
        machine.format = ObjectFormat::MinGw;
    }
    Ok(machine)
}
