//! Handles nvcc's modules whose host code is in a shared library. A *module* is one compilation by `nvcc -rdc=true`.
//!
//! Device code cannot call across shared libraries. A shared library that has had no device link is therefore *waiting*
//! for the program's, and comes with a *twin*: a static library of the same objects. The program's device link takes
//! the device code from the twin. The host code runs in the shared library, and calls the program's
//! `__cudaRegisterLinkedBinary_ID`.
//!
//! A *unit* is one object with its device code. It holds one module, or several if `ld -r` has merged objects.
//!
//! A *device link* links the device code for one GPU into an *image*. `selection` tells which objects the host linker
//! loads, and its `unextracted` archives hold the members that it leaves. `stages.rs` calls [`Modules::twins`], and
//! adds the result to the units to link. A *fault* is an error message for the user.

use std::path::{Path, PathBuf};

use foldhash::HashSet;
use indexmap::IndexMap;

use super::{ModuleId, Modules, is_linked, modules_in, modules_linked_by};
use crate::{
    base::{Arena, Diagnostic, Error, ErrorKind, Origin, Result},
    format::host::{nvcc::DESCRIPTOR, read},
    link::units::{
        self,
        unit::{Unit, UnitSource},
    },
    linkers::inputs::HostSelection,
};

/// The modules in the shared libraries on the host's line.
#[derive(Default)]
pub(super) struct SharedModules<'a> {
    /// The modules whose library has had its own device link.
    finished: HashSet<ModuleId<'a>>,
    /// The modules whose library waits for the program's device link, each with that library's path.
    waiting: IndexMap<ModuleId<'a>, PathBuf>,
    /// Each shared library, with the modules whose `__cudaRegisterLinkedBinary_ID` it exports, as it does after nvcc's
    /// device link. If the program defines the same functions, the modules call the program's instead.
    linked_by_nvcc: Vec<(PathBuf, Vec<ModuleId<'a>>)>,
}

impl<'a> SharedModules<'a> {
    /// Reads the symbols of each shared library. A library that cannot be read is left for the host linker to report.
    pub(super) fn read(selection: &HostSelection<'_>, arena: &'a Arena) -> Self {
        let mut modules = Self::default();
        for path in selection.inputs.shared_libraries() {
            let symbols = arena.map(&path).and_then(read::symbols).unwrap_or_default();
            modules.waiting.extend(modules_in(&symbols).map(|id| (id, path.clone())));
            let defined = symbols.iter().filter(|symbol| symbol.is_defined());
            modules.finished.extend(defined.filter_map(|symbol| symbol.name.strip_prefix(DESCRIPTOR)));
            modules.linked_by_nvcc.push((path, modules_linked_by(&symbols).collect()));
        }
        modules.finished.retain(|id| !modules.waiting.contains_key(id));
        modules.waiting.retain(|id, _| !is_linked(id, selection));
        modules
    }

    /// Treats a device-linked library as waiting if all its modules are among the `archived` ones, so that each device
    /// variable exists once, as under nvcc. A library with further modules is left alone: its own registration would
    /// wait for ever for the modules that call the program instead.
    pub(super) fn adopt_twins(&mut self, archived: &[ModuleId<'a>]) {
        for (path, ids) in self.linked_by_nvcc.iter().filter(|(_, ids)| ids.iter().all(|id| archived.contains(id))) {
            self.finished.retain(|id| !ids.contains(id));
            self.waiting.extend(ids.iter().map(|&id| (id, path.clone())));
        }
    }

    pub(super) fn is_finished(&self, id: ModuleId<'_>) -> bool {
        self.finished.contains(id)
    }

    pub(super) fn has_waiting_library(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl<'a> Modules<'a> {
    /// The archive members that hold the device code of the waiting libraries. `loaded` are the units that the host
    /// linker loads.
    pub(in crate::link) fn twins(
        &self,
        selection: &HostSelection<'a>,
        loaded: &[Unit<'a>],
        arena: &'a Arena,
    ) -> Result<Vec<Unit<'a>>> {
        let mut waiting: HashSet<ModuleId<'a>> = self.shared.waiting.keys().copied().collect();
        let mut twins = Vec::new();
        for (index, library) in selection.unextracted.iter().enumerate() {
            if waiting.is_empty() {
                break;
            }
            for unit in units::read::all(&library.members()?, UnitSource::Unextracted(index), arena)? {
                let mut is_twin = false;
                for id in modules_in(&unit.host_symbols) {
                    is_twin |= waiting.remove(id);
                }
                if is_twin {
                    twins.push(unit);
                }
            }
        }
        // If there are twins, the program exports its functions for all modules. A module that is both in the program
        // and in a library would then call twice, and spoil the count of modules.
        match self.loaded_twin(loaded) {
            Some(fault) if !twins.is_empty() => Err(Error::from_diagnostic(ErrorKind::Check, fault)),
            _ => Ok(twins),
        }
    }

    /// Whether the device code of a shared library is in the program's images, whatever images it has itself.
    pub(in crate::link) fn has_taken_over(&self, library: &Path) -> bool {
        self.shared.waiting.values().any(|waiting| waiting == library)
    }

    /// The fault of a waiting library that has no twin among `units`, or whose twin the host linker loads too. It is
    /// the likely cause if the host link fails, but it does no harm if the program does not need that library.
    pub(in crate::link) fn twin_fault(&self, units: &[Unit<'a>]) -> Option<Diagnostic> {
        let served: HashSet<ModuleId<'a>> = units.iter().flat_map(|unit| modules_in(&unit.host_symbols)).collect();
        self.loaded_twin(units).or_else(|| {
            let (_, library) = self.shared.waiting.iter().find(|(id, _)| !served.contains(*id))?;
            let fault = Diagnostic::new("it has relocatable device code from nvcc, and has had no device link");
            Some(
                fault
                    .within(&Origin::file(library))
                    .help("add a static library of the same objects after it, or link it with fatlink as well"),
            )
        })
    }

    /// Whether one of the units is the twin of a module in a shared library.
    pub(super) fn has_twins_among(&self, units: &[Unit<'a>]) -> bool {
        let not_loaded = units.iter().filter(|unit| unit.id.source != UnitSource::Host);
        not_loaded.flat_map(|unit| modules_in(&unit.host_symbols)).any(|id| self.shared.waiting.contains_key(id))
    }

    /// The fault of a waiting library whose twin the host linker loads as well.
    fn loaded_twin(&self, units: &[Unit<'a>]) -> Option<Diagnostic> {
        units.iter().filter(|unit| unit.id.source == UnitSource::Host).find_map(|unit| {
            let library = modules_in(&unit.host_symbols).find_map(|id| self.shared.waiting.get(id))?;
            let fault = Diagnostic::new(format!(
                "its device code cannot be registered, since {} is linked as well",
                unit.origin
            ));
            Some(
                fault
                    .within(&Origin::file(library))
                    .help("name the shared library before its static twin, or leave it out"),
            )
        })
    }
}
