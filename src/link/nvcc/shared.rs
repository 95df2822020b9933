//! The modules whose host side is in a shared library.
//!
//! Device code cannot call across shared libraries. So a library that has had no device link comes with a static twin of
//! the same objects: the program's device link takes their device code from the twin, while their host code runs in the
//! shared library, and calls the program's `__cudaRegisterLinkedBinary_ID`.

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

#[derive(Default)]
pub(super) struct SharedModules<'a> {
    /// The modules whose library has had its own device link.
    finished: HashSet<ModuleId<'a>>,
    /// The modules whose library waits for the program's device link.
    waiting: IndexMap<ModuleId<'a>, PathBuf>,
    /// The libraries that nvcc has device-linked. Their modules report to the program instead, if it asks for them.
    linked_by_nvcc: Vec<(PathBuf, Vec<ModuleId<'a>>)>,
}

impl<'a> SharedModules<'a> {
    /// A library that cannot be read is left for the host linker to report.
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

    /// Takes over the libraries whose modules are all in archives too, so that each device variable exists once, as under
    /// nvcc. A library with other modules besides would wait for the missing ones, and never register any.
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
    /// The members of archives that hold the device code of the waiting libraries. `loaded` are the host's own units.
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
                if modules_in(&unit.host_symbols).filter(|id| waiting.remove(id)).count() > 0 {
                    twins.push(unit);
                }
            }
        }
        // The library would reach the registration that is exported for the others, and spoil its count.
        match self.loaded_twin(loaded) {
            Some(fault) if !twins.is_empty() => Err(Error::from_diagnostic(ErrorKind::Check, fault)),
            _ => Ok(twins),
        }
    }

    /// Whether the device code of a shared library is in the program's images, whatever images it has itself.
    pub(in crate::link) fn has_taken_over(&self, library: &Path) -> bool {
        self.shared.waiting.values().any(|waiting| waiting == library)
    }

    /// What is wrong with a waiting library. It is the likely cause if the host link fails, which it does only if it needs
    /// that library.
    pub(in crate::link) fn unserved_library(&self, units: &[Unit<'a>]) -> Option<Diagnostic> {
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
        let lent = units.iter().filter(|unit| unit.id.source != UnitSource::Host);
        lent.flat_map(|unit| modules_in(&unit.host_symbols)).any(|id| self.shared.waiting.contains_key(id))
    }

    /// The fault of a waiting library whose twin the host loads as well.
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
