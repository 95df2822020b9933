//! Reads the objects that the host linker loads into *units*. A unit is the device code of one object, together with
//! the kernels and variables that the object's host code registers.
//!
//! Device code is *finished* if it needs no further link, because it is not relocatable or a tool has linked it
//! already. It is *foreign* if it comes from a compiler whose format fatlink cannot link, such as GCC.
//!
//! `stages.rs` calls [`ProgramUnits::read`] with the `selection`, which lists the objects that the host linker is
//! expected to load. An *entry* is clang's record of one kernel or device variable, a `kind` is a language (OpenMP,
//! CUDA or HIP), and a `Machine` is the host's CPU, triple and object format.

pub(super) mod foreign;
pub(super) mod overrides;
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

/// The units of one program, and the other facts about its host objects that later stages need.
pub(super) struct ProgramUnits<'a> {
    /// The units, in the order in which the host linker loads their objects.
    pub(super) units: Vec<Unit<'a>>,
    /// The objects that hold finished device code, as indexes into [`HostSelection::loaded`].
    pub(super) finished: Vec<usize>,
    /// The objects that hold foreign device code, each with the name of the section that holds it.
    pub(super) foreign: Vec<(Origin, String)>,
    /// The host that the program runs on.
    pub(super) machine: Machine,
    /// The bytes of memory that the host's code and data take.
    pub(super) host_size: u64,
}

/// What one of the host's objects adds to the program.
#[derive(Default)]
struct Contribution<'a> {
    unit: Option<Unit<'a>>,
    has_finished_code: bool,
    foreign_section: Option<String>,
    /// The bytes of memory that the object's code and data take.
    size: u64,
}

impl<'a> ProgramUnits<'a> {
    /// Reads the objects that the host linker loads, in parallel.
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
        // All results are collected before any error is looked at, so that the error of the first object on the command
        // line is reported.
        let contributions: Vec<Result<Contribution<'a>>> = loaded.par_iter().enumerate().map(read).collect();

        let mut program =
            Self::of_units(Vec::new(), host_machine(options, line, loaded.iter().map(|object| object.bytes))?);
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

    /// Reads the units of a link that has no host side. Every file on the command line counts, and every member of an
    /// archive.
    pub(super) fn of_device_code(options: &Options, line: &LinkLine, arena: &'a Arena) -> Result<Self> {
        let args = line.args();
        let is_input = |index: &usize| {
            !args[*index].as_encoded_bytes().starts_with(b"-")
                && (*index == 0 || !line.flavor().takes_value(&args[index - 1]))
        };
        let mut files = Vec::new();
        for index in (0..args.len()).filter(is_input) {
            files.extend(read::files_in(args[index].as_ref(), arena)?);
        }
        Ok(Self::of_units(read::all(&files, UnitSource::Host, arena)?, host_machine(options, line, iter::empty())?))
    }

    /// Wraps units that the caller has chosen among `objects`, for a link with no host linker. The objects tell the
    /// host machine.
    pub(super) fn of_objects(
        units: Vec<Unit<'a>>,
        objects: &[File<'a>],
        options: &Options,
        line: &LinkLine,
    ) -> Result<Self> {
        Ok(Self::of_units(units, host_machine(options, line, objects.iter().map(|(_, bytes)| *bytes))?))
    }

    fn of_units(units: Vec<Unit<'a>>, machine: Machine) -> Self {
        Self { units, finished: Vec::new(), foreign: Vec::new(), machine, host_size: 0 }
    }

    /// Adds the library members that hold the device code for objects that register kernels or variables but have no
    /// device code. `fatlink pack --host` makes such members. They define no host symbol, so no host linker would load
    /// them.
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

    /// Whether the program has no device code that fatlink is to link.
    pub(super) fn is_plain(&self) -> bool {
        !OffloadKind::LINKED.into_iter().any(|kind| self.uses(kind))
    }

    /// Whether the program has device code in this language, or registers a kernel or variable with its runtime.
    pub(super) fn uses(&self, kind: OffloadKind) -> bool {
        self.units.iter().any(|unit| unit.has_code_of(kind) || unit.entries_of(kind).next().is_some())
    }

    /// The major version of the newest LLVM that compiled code in this language. `None` for `kind` stands for any
    /// language.
    pub(super) fn llvm_major(&self, kind: Option<OffloadKind>) -> Option<u32> {
        let units = self.units.iter().filter(|unit| kind.is_none_or(|kind| unit.has_code_of(kind)));
        units.filter_map(|unit| unit.llvm_major).max()
    }
}

impl<'a> Contribution<'a> {
    /// Reads all that is needed of an object in one pass, while its headers are in the processor's cache.
    fn of(object: &LoadedObject<'a>, index: usize, arena: &'a Arena) -> Result<Self> {
        let size = file::memory_size(object.bytes);
        // Most objects have neither device code nor entries, which a quick test shows.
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

/// The host that the program is for. The first of these that exists decides: the triple that clang gives its linker
/// wrapper, the first native object, the first other object that tells (such as bitcode), and Linux on fatlink's own
/// CPU.
fn host_machine<'a>(
    options: &Options,
    line: &LinkLine,
    mut objects: impl Iterator<Item = &'a [u8]> + Clone,
) -> Result<Machine> {
    let machine_of = |object: &[u8]| file::machine(object).ok();
    let native = objects.clone().filter(|object| file::identify(object) == FileKind::Object).find_map(machine_of);
    let named_triple = options.wrapper.as_ref().and_then(|wrapper| wrapper.host_triple.as_deref());
    let mut machine = match (named_triple, &native) {
        (Some(triple), _) => Machine::from_triple(triple)?,
        (None, Some(native)) => native.clone(),
        (None, None) => match objects.find_map(machine_of) {
            Some(machine) => machine,
            None => Machine::from_triple(&format!("{}-unknown-linux-gnu", std::env::consts::ARCH))?,
        },
    };
    machine.elf_flags = native.and_then(|native| native.elf_flags);
    // A COFF object that is linked with GNU-style options is for MinGW.
    if machine.format == ObjectFormat::Msvc && line.flavor() == Flavor::Gnu {
        machine = Machine::from_triple(&machine.triple.replace("msvc", "gnu"))?;
        machine.format = ObjectFormat::MinGw;
    }
    Ok(machine)
}
