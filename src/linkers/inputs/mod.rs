//! The files that a link line names, found as the host linker finds them, and the objects that it will load from them.
//!
//! `open` follows the command line and its scripts, and gives the `Inputs`. `Inputs::select` then runs a model of the
//! linker to forecast which objects and archive members it loads.
//!
//! The *host linker* is the ordinary one that links the CPU code, and a *line* is its command line. fatlink needs the
//! *forecast*, also called the *selection*, because it must link the device code of the same objects first. A *model*
//! is a simulation of one linker, and a `Directive` is one thing that a command line or script asks for.

#[cfg(test)]
mod agreement;
mod correcting;
mod library;
mod nesting;
mod opening;
mod replacing;
mod reported;
mod response;
mod search;
mod selection;
mod traced_symbols;

use std::{cell::RefCell, ffi::OsString, path::PathBuf};

use foldhash::{HashMap, HashSet};

pub(crate) use self::{
    correcting::{Correction, ReportContext},
    replacing::Replacement,
    response::{can_reread, expand_response_files},
    search::find_library,
    selection::{HostSelection, LoadedObject},
};
use self::{
    library::{InputLibrary, Object},
    nesting::Nesting,
    opening::PositionalOptions,
    search::Search,
};
use super::{
    LinkerProgram,
    line::{Directive, Flavor, LinkLine},
    model::{LinkerKind, ObjectId, ResolutionStep},
};
use crate::base::{Arena, Origin, Result};
pub(crate) use crate::format::host::read::is_ordinary;

/// A dynamic library, or a file that only lends its symbols.
#[derive(Clone)]
struct SharedFile<'a> {
    origin: Origin,
    bytes: &'a [u8],
    /// Whether the file only lends its symbols, as with `--just-symbols` or `-bundle_loader`.
    symbols_only: bool,
}

/// The input files of a host link, and the state of the walk over the command line that finds them.
#[derive(Clone)]
pub(crate) struct Inputs<'a> {
    arena: &'a Arena,
    search: Search,
    /// What the linker's symbol resolution meets, in the order of the command line.
    steps: Vec<ResolutionStep<'a>>,
    /// The objects in line order, and after them the members of archives, once they are listed.
    objects: Vec<Object<'a>>,
    libraries: Vec<InputLibrary<'a>>,
    shared: Vec<SharedFile<'a>>,
    /// The directives that hold for the whole link.
    settings: Vec<Directive>,
    /// Every file that the link reads, in order. A file may be listed more than once.
    files: Vec<PathBuf>,
    /// The files that the linker embeds as data, whatever they hold.
    data_files: Vec<PathBuf>,
    /// The files and libraries that were not found.
    missing: Vec<OsString>,
    /// The files that are no object, library or script.
    unknown: Vec<PathBuf>,
    /// The step that each library's path has led to, so that a repeated one is read once.
    known: HashMap<PathBuf, ResolutionStep<'a>>,
    /// The contents of the files that have been mapped into memory so far.
    mapped: RefCell<HashMap<PathBuf, &'a [u8]>>,
    /// The directives that objects carry, such as `/defaultlib:`, and that have been followed already.
    embedded: HashSet<Directive>,
    /// The library that takes the next object between `--start-lib` and `--end-lib`.
    open_lib: Option<usize>,
    /// The positional options that are in force at this point of the command line.
    mode: PositionalOptions,
    /// The stack of `--push-state` and `--pop-state`.
    saved_modes: Vec<PositionalOptions>,
    /// The linker scripts that are being read, with the limits on their depth and size.
    scripts: Nesting,
}

/// Finds and maps the inputs of a line, following scripts. Faults such as a missing file are left for the linker to
/// report.
pub(crate) fn open<'a>(line: &LinkLine, linker: &LinkerProgram, arena: &'a Arena) -> Result<Inputs<'a>> {
    let mut inputs = Inputs {
        arena,
        search: Search::new(line, linker),
        steps: Vec::new(),
        objects: Vec::new(),
        libraries: Vec::new(),
        shared: Vec::new(),
        settings: Vec::new(),
        files: Vec::new(),
        data_files: Vec::new(),
        missing: Vec::new(),
        unknown: Vec::new(),
        known: HashMap::default(),
        mapped: RefCell::default(),
        embedded: HashSet::default(),
        open_lib: None,
        mode: PositionalOptions::default(),
        saved_modes: Vec::new(),
        scripts: Nesting::new("linker script", 64),
    };
    inputs.read_line(line)?;
    Ok(inputs)
}

impl<'a> Inputs<'a> {
    /// Whether there is device code among the loaded objects, once the libraries that archive members name (as with
    /// `/defaultlib:`) are followed. This runs the linker's model, unless no member can name a library: then the answer
    /// is `false`.
    pub(crate) fn members_lead_to_device_code(&self) -> bool {
        self.members_name_libraries()
            && self.resolve().map_or(true, |(inputs, resolution)| {
                resolution.loaded.iter().any(|&(id, _)| inputs.objects[id].has_device_code(self.arena))
            })
    }

    /// Whether a member may name further libraries, which only a full selection brings to light. COFF and Mach-O
    /// members usually do. ELF members seldom do, and only lld follows them.
    fn members_name_libraries(&self) -> bool {
        let names_one = |library: &InputLibrary<'a>| library.has_member_with_options(&self.objects, self.arena);
        !self.libraries.is_empty()
            && (self.search.flavor != Flavor::Gnu
                || (self.search.linker.kind() == LinkerKind::Lld && self.libraries.iter().any(names_one)))
    }

    /// Returns these inputs together with the libraries that loaded members name.
    pub(crate) fn with_members_libraries(&self) -> Self {
        if self.members_name_libraries()
            && let Ok((inputs, _)) = self.resolve()
        {
            return inputs;
        }
        self.clone()
    }

    /// Whether any file on the command line may hold device code. For most archives, only the index is read.
    pub(crate) fn may_hold_device_code(&self) -> bool {
        let reads_all_members = || self.search.linker.kind().ignores_index();
        let in_whole_archive = |step: &ResolutionStep<'_>| match *step {
            ResolutionStep::Library { library, whole: true } => {
                self.libraries[library].any_member_has_device_code(self.arena)
            }
            _ => false,
        };
        self.named_objects().any(|id| self.objects[id].has_device_code(self.arena))
            || self
                .libraries
                .iter()
                .any(|library| library.may_hold_device_code(&self.objects, self.arena, reads_all_members))
            || self.steps.iter().any(in_whole_archive)
    }

    /// The objects that are named on the command line or in a script, and so are loaded unconditionally.
    fn named_objects(&self) -> impl Iterator<Item = ObjectId> {
        self.steps.iter().filter_map(|step| if let ResolutionStep::Object(id) = step { Some(*id) } else { None })
    }

    /// Every file that the link reads, in order, with scripts and the members of thin archives.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.files.iter().cloned().collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// The files and libraries (as `-lNAME`) that were not found.
    pub(crate) fn missing(&self) -> &[OsString] {
        &self.missing
    }

    /// The files that are no object, library or script.
    pub(crate) fn unknown(&self) -> &[PathBuf] {
        &self.unknown
    }

    /// The symbols that the command line and its scripts refer to, as with `-u` and `--defsym`.
    pub(crate) fn symbols_named_by_options(&self) -> impl Iterator<Item = &[u8]> {
        let in_settings = self.settings.iter().filter_map(|setting| match setting {
            Directive::Undefined(name) | Directive::Wanted(name) | Directive::Export(name) | Directive::Wrap(name) => {
                Some(&name[..])
            }
            _ => None,
        });
        let in_steps = self.steps.iter().flat_map(|step| match step {
            ResolutionStep::Extern(name) => std::slice::from_ref(name),
            ResolutionStep::Assign { uses, .. } => uses,
            _ => &[],
        });
        in_settings.chain(in_steps.map(|name| &**name))
    }

    pub(crate) fn shared_libraries(&self) -> Vec<PathBuf> {
        self.shared_files().into_iter().map(|(origin, _)| origin.path().to_owned()).collect()
    }

    /// The shared libraries, each with its content.
    pub(crate) fn shared_files(&self) -> Vec<(Origin, &'a [u8])> {
        self.shared.iter().filter(|file| !file.symbols_only).map(|file| (file.origin.clone(), file.bytes)).collect()
    }
}
