//! Which device code takes part in each link.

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
    backend::{Command, HostLibraries, Variant},
    base::{Arena, Result},
    format::host::read::{FileKind, identify},
    linkers::line::LinkLine,
};

/// The members of a device link of the `loaded` units, which takes from `unextracted` what these need.
pub(super) fn needed_by<'u, 'a>(
    variant: &Variant,
    loaded: &[&'u Unit<'a>],
    unextracted: &'u LazyLibrary<'_, 'a>,
) -> Result<Vec<DeviceMember<'u, 'a>>> {
    Ok(resolve::select(variant, loaded, iter::empty(), &[unextracted], |_| false)?.linked)
}

/// Everywhere that device code can come from. Each library is read at most once, however many targets look into it.
pub(super) struct DeviceCodeSources<'s, 'a> {
    pub(super) units: &'s [Unit<'a>],
    pub(super) host: Option<&'s HostInputs<'a>>,
    pub(super) line: &'s LinkLine,
    /// What the host left in its libraries.
    unextracted: Vec<LazyLibrary<'s, 'a>>,
    /// The files on the device linkers' lines, and the device runtimes.
    named: FrozenVec<Box<(PathBuf, LazyLibrary<'s, 'a>)>>,
    /// The shared libraries that fatlink adds to the host's line.
    runtimes: &'s [PathBuf],
    host_libraries: OnceCell<HostLibraries<'s, 'a>>,
    arena: &'a Arena,
}

impl<'s, 'a> DeviceCodeSources<'s, 'a> {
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
        let (named, host_libraries) = Default::default();
        Self { units, host, line, unextracted: unextracted.collect(), named, runtimes, host_libraries, arena }
    }

    fn named(&self, path: &Path) -> &LazyLibrary<'s, 'a> {
        let known = self.named.iter().find(|(known, _)| known == path);
        let (_, library) = known.unwrap_or_else(|| {
            let (source, own, arena) = (UnitSource::Named(self.named.len()), path.to_owned(), self.arena);
            let library: LazyLibrary<'s, 'a> = LazyCell::new(Box::new(move || read::file(&own, source, arena)));
            self.named.push_get(Box::new((path.to_owned(), library)))
        });
        library
    }

    /// The host's libraries, if this link may call them.
    pub(super) fn host_libraries(&self, command: &Command) -> Option<&HostLibraries<'s, 'a>> {
        let inputs = &self.host.filter(|_| command.is_in_process)?.selection.inputs;
        let shared = || [&inputs.shared_libraries(), self.runtimes].concat();
        Some(self.host_libraries.get_or_init(|| HostLibraries::read(shared(), inputs.files(), self.line, self.arena)))
    }

    pub(super) fn select(&self, commands: &[Command]) -> Result<Vec<DeviceMembers<'_, 'a>>> {
        commands.iter().map(|command| self.select_for(command)).collect()
    }

    fn select_for(&self, command: &Command) -> Result<DeviceMembers<'_, 'a>> {
        let mut loaded: Vec<&Unit<'a>> = self.units.iter().collect();
        let mut libraries: Vec<&LazyLibrary<'s, 'a>> = self.unextracted.iter().collect();
        for (path, whole) in &command.line.taken {
            if *whole || identify(self.arena.map(path)?) != FileKind::Archive {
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

    /// Adds the members that have a missing symbol only for a narrower target, and says whether there were new ones.
    /// They come without their host side, so that they add no processor.
    pub(super) fn add_narrowing(
        &self,
        commands: &[Command],
        members: &[DeviceMembers<'_, 'a>],
        known: &mut Vec<Unit<'a>>,
    ) -> bool {
        let before = known.len();
        for (command, DeviceMembers { unresolved, .. }) in commands.iter().zip(members) {
            let target = &command.variant.target;
            if target.amd().is_none() || unresolved.is_empty() {
                continue;
            }
            let missing: HashSet<&[u8]> = unresolved.iter().map(|need| need.symbol).collect();
            let helps = |code: &DeviceCode<'a>| {
                target.with_features_of(&code.image.target).is_some_and(|both| both != *target)
                    && code
                        .symbols()
                        .is_ok_and(|all| all.iter().any(|symbol| symbol.is_defined() && missing.contains(symbol.name)))
            };
            for unit in self.all_units() {
                if unit.code.iter().any(helps) && known.iter().all(|other| other.id != unit.id) {
                    known.push(Unit {
                        code: unit.code.clone(),
                        ..Unit::empty(unit.id, unit.origin.clone(), unit.bytes)
                    });
                }
            }
        }
        known.len() > before
    }

    /// Every unit that can be read.
    pub(super) fn all_units(&self) -> Vec<&Unit<'a>> {
        let libraries = self.unextracted.iter().chain(self.named.iter().map(|(_, library)| library));
        self.units.iter().chain(libraries.filter_map(|library| units_of(library).ok()).flatten()).collect()
    }
}
