//! Selects the device code that takes part in each device link.
//!
//! A *unit* is the device code of one object, and a *member* of a link is one image of a unit. A link takes the units
//! of all objects that the host linker loads. It also takes the units in libraries that define a symbol which it still
//! needs (`resolve.rs`). Members that would add nothing to the image are then dropped (`unused.rs`).
//!
//! A *device link* links the device code of one language for one target, and that pair is its *variant*. An *image* is
//! device code for one target, such as bitcode or a cubin. The *CPU device* is the host's own CPU, used as an OpenMP
//! device. `device_pipeline.rs` passes each device linker's command to [`DeviceCodeSources::select`], and gets the
//! members back.

mod resolve;
mod unused;

use std::{
    cell::{LazyCell, OnceCell},
    iter,
    path::{Path, PathBuf},
};

use elsa::FrozenVec;
use foldhash::HashSet;

pub(crate) use self::resolve::{DeviceMember, DeviceMembers, Need};
pub(super) use self::resolve::{LazyLibrary, units_of};
use super::{
    HostInputs,
    units::{
        read,
        unit::{DeviceCode, Unit, UnitSource},
    },
};
use crate::{
    backend::{DeviceCommand, HostLibraries, Variant},
    base::{Arena, Result, Symbol},
    format::host::read::{FileKind, identify},
    linkers::line::LinkLine,
};

/// The members of a device link that takes all of the `loaded` units, and from the library `unextracted` what those
/// need.
pub(super) fn needed_by<'u, 'a>(
    variant: &Variant,
    loaded: &[&'u Unit<'a>],
    unextracted: &'u LazyLibrary<'_, 'a>,
) -> Result<Vec<DeviceMember<'u, 'a>>> {
    Ok(resolve::select(variant, loaded, iter::empty(), &[unextracted], |_| false)?.linked)
}

/// All the places that device code can come from. Each library is read at most once, however many targets search it.
pub(super) struct DeviceCodeSources<'s, 'a> {
    /// The units that every link takes.
    pub(super) units: &'s [Unit<'a>],
    /// What the host linker loads, or `None` if fatlink makes no host link.
    pub(super) host: Option<&'s HostInputs<'a>>,
    /// The host linker's command line.
    pub(super) line: &'s LinkLine,
    /// For each archive on the host's line, the members that the host linker does not load.
    unextracted: Vec<LazyLibrary<'s, 'a>>,
    /// The files that the device linkers' own lines name, and the device runtimes, each under its path.
    named: FrozenVec<Box<(PathBuf, LazyLibrary<'s, 'a>)>>,
    /// The shared libraries that fatlink adds to the host's line.
    runtimes: &'s [PathBuf],
    /// The host's libraries, which are read when a link for the CPU device first asks for them.
    host_libraries: OnceCell<HostLibraries<'s, 'a>>,
    arena: &'a Arena,
}

impl<'s, 'a> DeviceCodeSources<'s, 'a> {
    /// Collects the sources. No library is read yet.
    pub(super) fn new(
        units: &'s [Unit<'a>],
        host: Option<&'s HostInputs<'a>>,
        line: &'s LinkLine,
        runtimes: &'s [PathBuf],
        arena: &'a Arena,
    ) -> Self {
        let unextracted = host.into_iter().flat_map(|host| &host.selection.unextracted).enumerate();
        let unextracted = unextracted.map(|(index, library)| -> LazyLibrary<'s, 'a> {
            LazyCell::new(Box::new(move || read::all(&library.members()?, UnitSource::Unextracted(index), arena)))
        });
        Self {
            units,
            host,
            line,
            unextracted: unextracted.collect(),
            named: FrozenVec::new(),
            runtimes,
            host_libraries: OnceCell::new(),
            arena,
        }
    }

    /// The units of a file that a device linker's line names. Every call for one path returns the same library.
    fn named(&self, path: &Path) -> &LazyLibrary<'s, 'a> {
        if let Some((_, library)) = self.named.iter().find(|(known, _)| known == path) {
            return library;
        }
        let source = UnitSource::Named(self.named.len());
        let owned_path = path.to_owned();
        let arena = self.arena;
        let library: LazyLibrary<'s, 'a> = LazyCell::new(Box::new(move || read::file(&owned_path, source, arena)));
        let (_, library) = self.named.push_get(Box::new((path.to_owned(), library)));
        library
    }

    /// The host's libraries, if the code of this link may call them. Only code that runs in the host's own process may.
    pub(super) fn host_libraries(&self, command: &DeviceCommand) -> Option<&HostLibraries<'s, 'a>> {
        if !command.is_in_process {
            return None;
        }
        let inputs = &self.host?.selection.inputs;
        let shared = || [&inputs.shared_libraries(), self.runtimes].concat();
        Some(self.host_libraries.get_or_init(|| HostLibraries::read(shared(), inputs.files(), self.line, self.arena)))
    }

    /// The members of each command's link, in the order of `commands`.
    pub(super) fn select(&self, commands: &[DeviceCommand]) -> Result<Vec<DeviceMembers<'_, 'a>>> {
        commands.iter().map(|command| self.select_for(command)).collect()
    }

    /// Selects the members of one link. `command.line.removed_inputs` are the files that were taken off the device
    /// linker's command line, so that fatlink can choose among their members.
    fn select_for(&self, command: &DeviceCommand) -> Result<DeviceMembers<'_, 'a>> {
        let mut loaded: Vec<&Unit<'a>> = self.units.iter().collect();
        let mut libraries: Vec<&LazyLibrary<'s, 'a>> = self.unextracted.iter().collect();
        for (path, is_whole_archive) in &command.line.removed_inputs {
            if *is_whole_archive || identify(self.arena.map(path)?) != FileKind::Archive {
                loaded.extend(units_of(self.named(path))?);
            } else {
                libraries.push(self.named(path));
            }
        }
        libraries.extend(command.runtime.iter().map(|path| self.named(path)));
        let roots = command.line.roots.iter().map(|name| self.arena.keep(name.clone().into_encoded_bytes()));
        let host_libraries = self.host_libraries(command);
        let is_external = |symbol: &[u8]| host_libraries.is_some_and(|libraries| libraries.provide(symbol));
        let mut members = resolve::select(&command.variant, &loaded, roots, &libraries, is_external)?;
        if command.resolves_plainly() {
            unused::remove(&mut members.linked);
        }
        Ok(members)
    }

    /// Adds to `narrowing` each unit that defines an unresolved symbol only for a narrower AMD target than the link's,
    /// such as `gfx90a:xnack+` for `gfx90a`. It returns whether any unit was added. The units are added without their
    /// host side, so that they bring no further processor into the choice of targets.
    pub(super) fn add_narrowing(
        &self,
        commands: &[DeviceCommand],
        members: &[DeviceMembers<'_, 'a>],
        narrowing: &mut Vec<Unit<'a>>,
    ) -> bool {
        let before = narrowing.len();
        for (command, DeviceMembers { unresolved, .. }) in commands.iter().zip(members) {
            let target = &command.variant.target;
            if target.amd().is_none() || unresolved.is_empty() {
                continue;
            }
            let missing: HashSet<&[u8]> = unresolved.iter().map(|need| need.symbol).collect();
            let is_missing_definition = |symbol: &Symbol<'_>| symbol.is_defined() && missing.contains(symbol.name);
            let resolves_when_narrowed = |code: &DeviceCode<'a>| {
                let narrows = target.with_features_of(&code.image.target).is_some_and(|combined| combined != *target);
                narrows && code.symbols().is_ok_and(|symbols| symbols.iter().any(is_missing_definition))
            };
            for unit in self.all_units() {
                if unit.code.iter().any(resolves_when_narrowed) && narrowing.iter().all(|other| other.id != unit.id) {
                    narrowing.push(Unit {
                        code: unit.code.clone(),
                        ..Unit::empty(unit.id, unit.origin.clone(), unit.bytes)
                    });
                }
            }
        }
        narrowing.len() > before
    }

    /// The units of the program and of all its libraries. A library that cannot be read is skipped.
    pub(super) fn all_units(&self) -> Vec<&Unit<'a>> {
        let libraries = self.unextracted.iter().chain(self.named.iter().map(|(_, library)| library));
        self.units.iter().chain(libraries.filter_map(|library| units_of(library).ok()).flatten()).collect()
    }
}
