//! Works out which objects a linker's report names.
//!
//! The report is the linker's trace of the files that it loads. It names a member by its archive and its own name,
//! which is ambiguous if the archive has several members of one name. These members are called namesakes here. To tell
//! them apart, the linker is asked to trace one symbol of each, which `traced_symbols.rs` chooses.
//!
//! Before the link, fatlink predicts the loaded objects, to take device code from them. That prediction is the
//! *forecast*, a `HostSelection`, and an object in it is *foreseen*. `correcting.rs` compares it with the list that
//! this file makes. A *mention* is one file or member that the report names, and a *device link* links the GPU code for
//! one target.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::{HostSelection, InputLibrary, Inputs, Object, SharedFile, opening::identity, traced_symbols::printed_stem};
use crate::{
    base::{Error, ErrorKind, Origin, Result, sys::files::os_string},
    format::host::read::{self, FileKind},
    linkers::{
        model::{LinkerKind, ObjectId},
        report::{LoadReport, TracedFile},
    },
};

/// What a file on disk is to the link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InputRole {
    /// An object by itself, or a member of a thin archive.
    Object(ObjectId),
    /// An archive, with its position in `Inputs::libraries`.
    Archive(usize),
    /// A shared library, a script, embedded data, or a file that fatlink itself has added.
    Other,
}

/// Turns the names in a report into objects, and adds the files that were not foreseen to the inputs.
pub(super) struct ReportResolver<'r, 'a> {
    pub(super) inputs: Inputs<'a>,
    /// The place of each foreseen object in the foreseen order.
    forecast: HashMap<ObjectId, usize>,
    /// How many objects, loaded or not, were known before the report.
    foreseen_objects: usize,
    /// Tells whether fatlink itself has put a file on the command line.
    is_added: &'r dyn Fn(&Path) -> bool,
    /// The known files by the last component of their paths, which linkers keep however they tidy the rest.
    by_file_name: HashMap<OsString, Vec<(PathBuf, InputRole)>>,
    /// The roles of each path that has been looked up.
    resolved: HashMap<PathBuf, Vec<InputRole>>,
    /// For each library that the report has named, the members that have each name.
    members: HashMap<usize, HashMap<Vec<u8>, Vec<ObjectId>>>,
}

impl<'r, 'a> ReportResolver<'r, 'a> {
    /// Makes a resolver that knows every input of the forecast `selection`.
    pub(super) fn new(selection: &HostSelection<'a>, is_added: &'r dyn Fn(&Path) -> bool) -> Self {
        let inputs = &selection.inputs;
        let mut resolver = Self {
            inputs: inputs.clone(),
            forecast: selection.loaded.iter().enumerate().map(|(place, object)| (object.id, place)).collect(),
            foreseen_objects: inputs.objects.len(),
            is_added,
            by_file_name: HashMap::default(),
            resolved: HashMap::default(),
            members: HashMap::default(),
        };
        resolver.learn_objects(0);
        for (index, library) in inputs.libraries.iter().enumerate().filter(|(_, library)| library.archive.is_some()) {
            resolver.learn(library.origin.path().to_owned(), InputRole::Archive(index));
        }
        for library in &inputs.shared {
            resolver.learn(library.origin.path().to_owned(), InputRole::Other);
        }
        for path in &inputs.data_files {
            resolver.learn(path.clone(), InputRole::Other);
        }
        resolver
    }

    /// Returns the objects that the linker has loaded, in its order.
    pub(super) fn loaded(&mut self, report: &LoadReport<'a>) -> Result<IndexSet<ObjectId>> {
        let mut mentioned: Vec<Vec<ObjectId>> =
            report.mentions.iter().map(|mention| self.candidates(mention)).collect::<Result<_>>()?;
        let traced_objects = self.traced_objects(report)?;
        match self.inputs.search.linker.kind() {
            LinkerKind::Mold(..) => return Ok(self.loaded_by_mold(report, &mentioned, &traced_objects)),
            LinkerKind::LldLink => self.drop_first_readings(&mut mentioned),
            _ => {}
        }

        // A name that the report mentions N times stands for N of the members that have it.
        let mut counts: HashMap<&[ObjectId], usize> = HashMap::default();
        for namesakes in mentioned.iter().filter(|namesakes| namesakes.len() > 1) {
            *counts.entry(namesakes).or_default() += 1;
        }
        let mut queues = HashMap::default();
        for (namesakes, count) in counts {
            let chosen = self.choose_among_namesakes(namesakes, count, report, &traced_objects)?;
            queues.insert(namesakes, chosen.into_iter());
        }
        let next = |namesakes: &Vec<ObjectId>| match queues.get_mut(&namesakes[..]) {
            Some(queue) => queue.next(),
            None => namesakes.first().copied(),
        };
        Ok(mentioned.iter().filter_map(next).collect())
    }

    /// Drops the first mention of each object between `/start-lib` and `/end-lib`. lld-link reads these objects where
    /// they stand, and again if it loads them.
    fn drop_first_readings(&self, mentioned: &mut Vec<Vec<ObjectId>>) {
        let libraries = self.inputs.libraries.iter().filter(|library| library.archive.is_none());
        let mut unread: HashSet<ObjectId> = libraries.flat_map(|library| library.members.clone()).collect();
        mentioned.retain(|namesakes| !namesakes.iter().any(|id| unread.remove(id)));
    }

    /// Returns the objects that mold has loaded. mold lists every object that it reads, loaded or not, in the order of
    /// the command line, so the traced symbols decide. An object without a traced symbol is taken to be as foreseen.
    fn loaded_by_mold(
        &self,
        report: &LoadReport<'a>,
        mentioned: &[Vec<ObjectId>],
        traced_objects: &IndexSet<ObjectId>,
    ) -> IndexSet<ObjectId> {
        let members: HashSet<ObjectId> =
            self.inputs.libraries.iter().flat_map(|library| library.members.clone()).collect();
        let is_loaded = |id: &ObjectId| match report.traced_symbols.get(id) {
            Some(_) => traced_objects.contains(id),
            None => self.forecast.contains_key(id) || !members.contains(id),
        };
        // Each mention of a shared name stands for the next member that has it.
        let mut read = IndexSet::new();
        for namesakes in mentioned {
            read.extend(namesakes.iter().find(|id| !read.contains(*id)).copied());
        }
        read.retain(is_loaded);
        read
    }

    /// Returns the objects whose traced symbols the linker has met, in the order of the report.
    fn traced_objects(&mut self, report: &LoadReport<'a>) -> Result<IndexSet<ObjectId>> {
        let mut traced_objects = IndexSet::new();
        for (mention, symbol) in &report.definitions {
            let candidates = self.candidates(mention)?;
            let is_meant = |id: &&ObjectId| {
                let is_its_traced_symbol = |traced_symbol: &&[u8]| printed_stem(traced_symbol) == printed_stem(symbol);
                candidates.len() == 1
                    || mention.member.is_none()
                    || report.traced_symbols.get(*id).is_some_and(is_its_traced_symbol)
            };
            // A file that is named twice is loaded where it was foreseen, or else where it first stands.
            let meant = candidates.iter().filter(is_meant);
            traced_objects.extend(meant.min_by_key(|id| !self.forecast.contains_key(*id)));
        }
        Ok(traced_objects)
    }

    /// Decides which `count` of the `namesakes` the linker has loaded, in its order. It is an error if the report
    /// leaves the answer open and the answer matters to the device links.
    fn choose_among_namesakes(
        &self,
        namesakes: &[ObjectId],
        count: usize,
        report: &LoadReport<'a>,
        traced_objects: &IndexSet<ObjectId>,
    ) -> Result<Vec<ObjectId>> {
        // The members whose traced symbols the linker has met are certainly loaded.
        let certain: Vec<ObjectId> = traced_objects.iter().copied().filter(|id| namesakes.contains(id)).collect();
        if certain.len() == count {
            return Ok(certain);
        }
        // A member whose traced symbol the linker has not met is ruled out.
        let mut likeliest = namesakes.to_vec();
        likeliest.sort_by_key(|id| self.forecast.get(id).copied().unwrap_or(usize::MAX));
        let is_possible = |id: &ObjectId| certain.contains(id) || !report.traced_symbols.contains_key(id);
        let possible: Vec<ObjectId> = likeliest.iter().copied().filter(is_possible).collect();
        if possible.len() == count {
            return Ok(possible);
        }

        // The report leaves the answer open, so the forecast is followed where that can do no harm.
        let objects = &self.inputs.objects;
        let arena = self.inputs.arena;
        let foreseen: Vec<&ObjectId> = namesakes.iter().filter(|id| self.forecast.contains_key(*id)).collect();
        let fits_forecast = foreseen.len() == count && certain.iter().all(|id| foreseen.contains(&id));
        let content = |id: &ObjectId| objects[*id].bytes(arena).ok();
        let are_alike = || namesakes.iter().all(|id| content(id) == content(&namesakes[0]));
        let matter_to_devices = || namesakes.iter().any(|&id| objects[id].concerns_devices(arena));
        // The members of an archive that was not foreseen get their traced symbols in the next link.
        let is_unforeseen_archive = namesakes[0] >= self.foreseen_objects;
        if fits_forecast || count >= namesakes.len() || is_unforeseen_archive || are_alike() || !matter_to_devices() {
            likeliest.truncate(count);
            return Ok(likeliest);
        }
        let message =
            format!("the linker loads {count} of {} members with this name, and does not say which", namesakes.len());
        Err(Error::new(ErrorKind::Check, message)
            .within(&objects[namesakes[0]].origin())
            .note("the device code must come from the same members")
            .help("give the members different names"))
    }

    /// Returns the objects that a mention in the report may stand for. An archive itself or a shared library has none.
    fn candidates(&mut self, mention: &TracedFile) -> Result<Vec<ObjectId>> {
        if let (Some(name), LinkerKind::LldLink) = (&mention.member, self.inputs.search.linker.kind()) {
            return Ok(self.members_by_last_components(&mention.path, name));
        }
        let roles = self.roles(&mention.path)?;
        let Some(name) = &mention.member else { return Ok(objects_among(&roles).collect()) };
        let Some(&InputRole::Archive(index)) = roles.iter().find(|role| matches!(role, InputRole::Archive(_))) else {
            return Ok(Vec::new());
        };
        let inputs = &self.inputs;
        let library = &inputs.libraries[index];
        let by_name = self.members.entry(index).or_insert_with(|| {
            inputs.members_by_name(library).into_iter().map(|(name, ids)| (name.to_vec(), ids)).collect()
        });
        if let Some(namesakes) = by_name.get(name) {
            return Ok(namesakes.clone());
        }
        // gold and mold call a member of a thin archive by its path.
        let members = library.members.clone();
        Ok(objects_among(&self.roles(os_string(name).as_ref())?).filter(|id| members.contains(id)).collect())
    }

    /// Returns the members that lld-link may mean, since it prints archives and members without their folders.
    fn members_by_last_components(&mut self, archive: &Path, name: &[u8]) -> Vec<ObjectId> {
        let inputs = &self.inputs;
        let is_meant = |library: &InputLibrary<'a>| {
            let file_name = library.origin.path().file_name().unwrap_or_default();
            library.archive.is_some() && file_name.eq_ignore_ascii_case(archive)
        };
        let mut namesakes = Vec::new();
        for (index, library) in inputs.libraries.iter().enumerate().filter(|(_, library)| is_meant(library)) {
            let by_name = self.members.entry(index).or_insert_with(|| {
                let mut by_name: HashMap<Vec<u8>, Vec<ObjectId>> = HashMap::default();
                for id in library.members.clone() {
                    let last = inputs.objects[id].name().rsplit(|byte| b"/\\".contains(byte)).next();
                    by_name.entry(last.unwrap_or_default().to_vec()).or_default().push(id);
                }
                by_name
            });
            namesakes.extend(by_name.get(name).into_iter().flatten());
        }
        namesakes
    }

    /// Returns what the file at `path` is to the link. A file that the command line names twice can have several roles.
    fn roles(&mut self, path: &Path) -> Result<Vec<InputRole>> {
        if let Some(roles) = self.resolved.get(path) {
            return Ok(roles.clone());
        }
        let known = path.file_name().and_then(|name| self.by_file_name.get(name)).map_or(&[][..], Vec::as_slice);
        let matching = |is_same: &dyn Fn(&Path) -> bool| -> Vec<InputRole> {
            known.iter().filter(|(other, _)| is_same(other)).map(|(_, role)| *role).collect()
        };
        let mut roles = matching(&|other| other == path);
        if roles.is_empty() && !known.is_empty() {
            let real = identity(path);
            roles = matching(&|other| identity(other) == real);
        }
        if roles.is_empty() {
            roles.push(if (self.is_added)(path) { InputRole::Other } else { self.open(path)? });
        }
        self.resolved.insert(path.to_owned(), roles.clone());
        Ok(roles)
    }

    /// Adds a file that was not foreseen to the inputs, and returns its role.
    fn open(&mut self, path: &Path) -> Result<InputRole> {
        let Ok(bytes) = self.inputs.map(path) else { return Ok(InputRole::Other) };
        let first_new = self.inputs.objects.len();
        let origin = Origin::file(path);
        let role = match read::identify(bytes) {
            FileKind::Object | FileKind::Bitcode => {
                self.inputs.objects.push(Object::file(origin, bytes));
                InputRole::Object(first_new)
            }
            FileKind::Archive => {
                let mut library = InputLibrary::archive(origin, bytes);
                library.list_members(&mut self.inputs.objects)?;
                self.inputs.files.extend(library.outside_paths());
                self.inputs.libraries.push(library);
                let role = InputRole::Archive(self.inputs.libraries.len() - 1);
                self.learn(path.to_owned(), role);
                role
            }
            FileKind::SharedLibrary => {
                self.inputs.shared.push(SharedFile { origin, bytes, symbols_only: false });
                self.learn(path.to_owned(), InputRole::Other);
                InputRole::Other
            }
            _ => return Ok(InputRole::Other),
        };
        self.inputs.files.push(path.to_owned());
        self.learn_objects(first_new);
        Ok(role)
    }

    /// Records the paths of the objects from `first` on.
    fn learn_objects(&mut self, first: ObjectId) {
        for id in first..self.inputs.objects.len() {
            if let Some(path) = self.inputs.objects[id].path() {
                self.learn(path, InputRole::Object(id));
            }
        }
    }

    /// Records what the file at `path` is to the link.
    fn learn(&mut self, path: PathBuf, role: InputRole) {
        self.by_file_name.entry(path.file_name().unwrap_or_default().to_owned()).or_default().push((path, role));
    }
}

fn objects_among(roles: &[InputRole]) -> impl Iterator<Item = ObjectId> {
    roles.iter().filter_map(|role| if let InputRole::Object(id) = role { Some(*id) } else { None })
}
