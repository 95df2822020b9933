//! Checks the forecast of which objects the host linker loads against the linker's own report.
//!
//! The forecast is a `HostSelection`, made by a model of the linker before the link. If the report differs in an object
//! that matters to the device links, a new selection is made of what the linker has really loaded.
//!
//! The *host linker* is the ordinary one that links the CPU code, a *model* is a simulation of it, and its *report* is
//! its `--trace` output. A *device link* links the GPU code of the loaded objects for one target, and runs before the
//! host link. An object in the forecast is *foreseen*. The caller repeats the link with the corrected selection.

use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::{HostSelection, InputLibrary, Inputs, Object, reported::ReportResolver};
use crate::{
    base::{Origin, Result},
    format::host::read::{self, FileKind},
    linkers::{
        model::{Cause, LinkerKind, ObjectId},
        report::LoadReport,
    },
};

/// What the caller knows about the run of the linker that gave a report.
pub(crate) trait ReportContext {
    /// Whether the linker finished the link. A linker that failed may have stopped before it read all its inputs.
    fn has_succeeded(&self) -> bool;

    /// Whether the caller has put this file on the command line.
    fn is_added(&self, path: &Path) -> bool;

    /// Whether the linker was not given this input, so that the forecast alone decides about it.
    fn is_withheld(&self, path: &Path) -> bool;

    /// Whether an unforeseen object was produced by the caller or by the linker itself, and so is no input of the
    /// user's.
    fn is_byproduct_of_link(&self, origin: &Origin, bytes: &[u8]) -> bool;

    /// Whether an object without device code would have changed the device links, had it been foreseen.
    fn affects_device_links(&self, bytes: &[u8]) -> bool;
}

/// What the linker has really loaded, where that differs from the forecast in a way that matters to the device.
pub(crate) struct Correction<'a> {
    pub(crate) selection: HostSelection<'a>,
    /// One of the differences from the forecast, worded to complete the sentence "the linker …".
    pub(crate) difference: String,
}

impl<'a> HostSelection<'a> {
    /// Compares this forecast with the linker's report. Returns `None` if the report confirms the forecast, or if the
    /// link stopped too early to tell.
    pub(crate) fn corrected(&self, report: &LoadReport<'a>, run: &dyn ReportContext) -> Result<Option<Correction<'a>>> {
        let is_added = |path: &Path| run.is_added(path);
        let mut resolver = ReportResolver::new(self, &is_added);
        let mut reported = resolver.loaded(report)?;
        let mut inputs = resolver.inputs;

        let foreseen: IndexSet<ObjectId> = self.loaded.iter().map(|object| object.id).collect();
        remove_by_products(&mut reported, &mut inputs, &foreseen, run);
        let mut actual = self.with_unreported(&reported, run);
        // ld64.lld lists an object after the members that it has loaded, which is not the order that counts.
        if inputs.search.linker.kind() == LinkerKind::Ld64Lld {
            actual.sort_by_cached_key(|id| foreseen.get_index_of(id).unwrap_or(usize::MAX));
        }

        if !run.has_succeeded() && self.has_stopped_early(&inputs, &actual) {
            return Ok(None);
        }
        let difference = self.new_library(&inputs).or_else(|| difference(&inputs, &foreseen, &actual, run));
        let Some(difference) = difference else { return Ok(None) };
        Ok(Some(Correction { selection: self.replayed(inputs, actual)?, difference }))
    }

    /// Adds to the selection the first library member that defines each of `symbols`, unless it is loaded already.
    pub(crate) fn with_members_defining(self, symbols: &[Vec<u8>]) -> Result<Self> {
        let mut wanted: HashSet<&[u8]> = symbols.iter().map(Vec::as_slice).collect();
        let mut loaded: IndexSet<ObjectId> = self.loaded.iter().map(|object| object.id).collect();
        for library in &self.inputs.libraries {
            let index = library.index(&self.inputs.objects)?.symbols;
            loaded.extend(index.into_iter().filter(|(name, _)| wanted.remove(name)).map(|(_, id)| id));
        }
        if loaded.len() == self.loaded.len() { Ok(self) } else { self.replayed(self.inputs.clone(), loaded) }
    }

    /// Makes a selection of exactly the objects in `loaded`. An object that `self` has too keeps its cause.
    fn replayed(&self, inputs: Inputs<'a>, loaded: IndexSet<ObjectId>) -> Result<Self> {
        let causes: HashMap<ObjectId, Cause<'a>> = self.causes().collect();
        let with_cause = |id| (id, causes.get(&id).copied().unwrap_or(Cause::Reported));
        inputs.select_exactly(&loaded.into_iter().map(with_cause).collect::<Vec<_>>())
    }

    /// Returns the reported objects together with the foreseen ones that the linker could not have reported. Each of
    /// the latter is placed after the reported object that precedes it in the forecast.
    fn with_unreported(&self, reported: &IndexSet<ObjectId>, run: &dyn ReportContext) -> IndexSet<ObjectId> {
        // gold does not list the files that its LTO plug-in claims.
        let omits_lto = self.inputs.search.linker.kind() == LinkerKind::Gold;
        let mut followers: HashMap<Option<ObjectId>, Vec<ObjectId>> = HashMap::default();
        let mut previous = None;
        for object in &self.loaded {
            if reported.contains(&object.id) {
                previous = Some(object.id);
            } else if run.is_withheld(object.origin.path()) || (omits_lto && read::is_lto(object.bytes)) {
                followers.entry(previous).or_default().push(object.id);
            }
        }
        let mut all: IndexSet<ObjectId> = followers.remove(&None).into_iter().flatten().collect();
        for &id in reported {
            all.insert(id);
            all.extend(followers.remove(&Some(id)).into_iter().flatten());
        }
        all
    }

    /// Whether a failed link lacks an object that the command line names, and has met no other file in its place.
    fn has_stopped_early(&self, inputs: &Inputs<'a>, actual: &IndexSet<ObjectId>) -> bool {
        let has_met_new_files = inputs.files.len() > self.inputs.files.len();
        !has_met_new_files && self.inputs.named_objects().any(|id| !actual.contains(&id))
    }

    /// Describes an unforeseen library with device code, if the linker has read one. The library matters even if the
    /// host takes nothing from it, because a device link may.
    fn new_library(&self, inputs: &Inputs<'a>) -> Option<String> {
        let archives = &inputs.libraries[self.inputs.libraries.len()..];
        let has_device_code = |library: &&InputLibrary<'a>| {
            !library.is_language_runtime() && library.any_member_has_device_code(inputs.arena)
        };
        let archive = archives.iter().find(has_device_code).map(|library| &library.origin);

        let shared = &inputs.shared[self.inputs.shared.len()..];
        let has_images = |bytes| read::device_sections(bytes, inputs.arena).is_ok_and(|sections| !sections.is_empty());
        let shared = shared.iter().find(|library| has_images(library.bytes)).map(|library| &library.origin);
        archive.or(shared).map(|origin| format!("also reads {origin}"))
    }
}

/// Removes the unforeseen objects that are by-products of the link from the report's list and from the inputs' files.
fn remove_by_products(
    reported: &mut IndexSet<ObjectId>,
    inputs: &mut Inputs<'_>,
    foreseen: &IndexSet<ObjectId>,
    run: &dyn ReportContext,
) {
    let is_byproduct_of_link = |id: &ObjectId| {
        let object = &inputs.objects[*id];
        object.bytes(inputs.arena).is_ok_and(|bytes| run.is_byproduct_of_link(&object.origin(), bytes))
    };
    let by_products: HashSet<ObjectId> = reported.difference(foreseen).copied().filter(is_byproduct_of_link).collect();
    reported.retain(|id| !by_products.contains(id));
    let temporary_files: HashSet<PathBuf> = by_products.iter().filter_map(|&id| inputs.objects[id].path()).collect();
    inputs.files.retain(|path| !temporary_files.contains(path));
}

/// Describes the first difference between the foreseen and the actual objects that matters to the device links.
fn difference(
    inputs: &Inputs<'_>,
    foreseen: &IndexSet<ObjectId>,
    actual: &IndexSet<ObjectId>,
    run: &dyn ReportContext,
) -> Option<String> {
    let concerns_devices = |id: &&ObjectId| inputs.objects[**id].concerns_devices(inputs.arena);
    let affects_device_links =
        |id: ObjectId| inputs.objects[id].bytes(inputs.arena).is_ok_and(|bytes| run.affects_device_links(bytes));
    let name = |id: &ObjectId| inputs.objects[*id].origin();
    if let Some(extra) = actual.difference(foreseen).find(|id| concerns_devices(id) || affects_device_links(**id)) {
        return Some(format!("also loads {}", name(extra)));
    }
    if let Some(absent) = foreseen.difference(actual).find(concerns_devices) {
        return Some(format!("does not load {}", name(absent)));
    }
    if foreseen.intersection(actual).eq(actual.intersection(foreseen)) {
        return None;
    }
    // The order of the objects matters too, because it decides between weak definitions.
    let mut pairs = foreseen.iter().filter(concerns_devices).zip(actual.iter().filter(concerns_devices));
    let (expected, loaded) = pairs.find(|(expected, loaded)| expected != loaded)?;
    Some(format!("loads {} before {}", name(loaded), name(expected)))
}

impl Inputs<'_> {
    /// Finds a file in the report that is not among these inputs and may hold device code.
    pub(crate) fn other_file_with_device_code<'r>(&self, report: &'r LoadReport<'_>) -> Option<&'r Path> {
        let mut seen: HashSet<&Path> = self.files.iter().map(PathBuf::as_path).collect();
        report.paths().filter(|path| seen.insert(path)).find(|path| match self.map(path) {
            Ok(bytes) if read::identify(bytes) == FileKind::Archive => {
                InputLibrary::archive(Origin::file(path), bytes).may_hold_device_code(&[], self.arena, || true)
            }
            Ok(bytes) => Object::file(Origin::file(path), bytes).has_device_code(self.arena),
            Err(_) => false,
        })
    }
}
