//! The host selection: the objects that the host linker loads, each with its reason, and the archive members that it
//! leaves. This file prepares the inputs for the model of the linker in `linkers::model`, and describes its result.
//!
//! The *host linker* is the ordinary one that links the CPU code, and fatlink takes device code from the objects that
//! it loads. The *model* simulates that linker's symbol resolution, and its result is a *forecast*, which is later
//! checked against the linker's own trace.

use std::fmt;

use bstr::ByteSlice;
use foldhash::HashMap;
use rayon::prelude::*;

use super::{InputLibrary, Inputs, Object, SharedFile, opening::embedded_directives};
use crate::{
    base::{Arena, Origin, Result, Symbol, text},
    format::host::{
        archive::MemberId,
        nvcc::DESCRIPTOR,
        read::{self, SharedLibrary},
    },
    linkers::{
        line::Directive,
        model::{self, Cause, LinkerKind, ObjectId, Referrer, Resolution, ResolutionStep, WrappedSymbol},
    },
};

/// The objects of a host link, as forecast by the model or as reported by the linker.
pub(crate) struct HostSelection<'a> {
    /// The command line's inputs, with the libraries that loaded members name.
    pub(crate) inputs: Inputs<'a>,
    /// The loaded objects in the linker's order, which decides between weak definitions.
    pub(crate) loaded: Vec<LoadedObject<'a>>,
    /// The members that are not loaded, grouped by library in the order of the command line.
    pub(crate) unextracted: Vec<UnextractedMembers<'a>>,
    resolution: Resolution<'a>,
}

impl<'a> HostSelection<'a> {
    /// Whether an object, a member (loaded or not) or a shared library on the command line defines the symbol.
    pub(crate) fn provides(&self, symbol: &[u8]) -> bool {
        self.resolution.provides(symbol)
    }

    /// Each loaded object with the model's cause for loading it.
    pub(super) fn causes(&self) -> impl Iterator<Item = (ObjectId, Cause<'a>)> {
        self.resolution.loaded.iter().copied()
    }
}

/// An object or archive member that the linker loads.
pub(crate) struct LoadedObject<'a> {
    pub(super) id: ObjectId,
    pub(crate) origin: Origin,
    pub(crate) bytes: &'a [u8],
    pub(crate) reason: LoadReason<'a>,
    /// Where the header of a member lies in its archive.
    pub(crate) member: Option<MemberId>,
}

/// Why the linker loads an object, in the form that is shown to the user.
#[derive(Clone, Debug)]
pub(crate) enum LoadReason<'a> {
    /// The command line or a linker script names the object itself.
    Named,
    WholeArchive,
    /// The member defines this symbol, which the given file needs. There is no file if the command line itself needs
    /// it.
    Defines(&'a [u8], Option<Origin>),
    /// The linker reports that it loads the object, although the model did not foresee that.
    Reported,
}

impl fmt::Display for LoadReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named => f.write_str("named on the line"),
            Self::WholeArchive => f.write_str("its whole archive is linked"),
            Self::Reported => f.write_str("the linker reports that it loads it"),
            Self::Defines(symbol, None) if symbol.starts_with(DESCRIPTOR) => {
                f.write_str("it was compiled with -rdc, and nvcc links every such member")
            }
            Self::Defines(symbol, needer) => {
                write!(f, "defines {} for ", text::printable(&text::demangle(symbol)))?;
                match needer {
                    Some(needer) => write!(f, "{needer}"),
                    None => f.write_str("a linker option or script"),
                }
            }
        }
    }
}

/// The members of a library that the host linker does not load.
pub(crate) struct UnextractedMembers<'a> {
    members: Vec<Object<'a>>,
    arena: &'a Arena,
}

impl<'a> UnextractedMembers<'a> {
    pub(crate) fn members(&self) -> Result<Vec<(Origin, &'a [u8])>> {
        self.members.iter().map(|member| Ok((member.origin(), member.bytes(self.arena)?))).collect()
    }
}

impl<'a> Inputs<'a> {
    /// Forecasts what the linker loads.
    pub(crate) fn select(&self) -> Result<HostSelection<'a>> {
        let (all, resolution) = self.resolve()?;
        all.into_selection(resolution)
    }

    /// Makes a selection of exactly the objects in `loaded`, in that order.
    pub(super) fn select_exactly(self, loaded: &[(ObjectId, Cause<'a>)]) -> Result<HostSelection<'a>> {
        let resolution = self.run_model(|link| model::replay(link, loaded))?;
        self.into_selection(resolution)
    }

    fn into_selection(self, resolution: Resolution<'a>) -> Result<HostSelection<'a>> {
        let origins: HashMap<ObjectId, Origin> =
            resolution.loaded.iter().map(|&(id, _)| (id, self.objects[id].origin())).collect();
        let describe = |&(id, cause): &(ObjectId, Cause<'a>)| {
            let reason = match cause {
                Cause::Named => LoadReason::Named,
                Cause::WholeArchive => LoadReason::WholeArchive,
                Cause::Reported => LoadReason::Reported,
                Cause::Defines(symbol, Referrer::Line) => LoadReason::Defines(symbol, None),
                Cause::Defines(symbol, Referrer::Object(id)) => LoadReason::Defines(symbol, origins.get(&id).cloned()),
                Cause::Defines(symbol, Referrer::Shared(id)) => {
                    LoadReason::Defines(symbol, Some(self.shared[id].origin.clone()))
                }
            };
            let object = &self.objects[id];
            let bytes = object.bytes(self.arena)?;
            Ok(LoadedObject { id, origin: origins[&id].clone(), bytes, reason, member: object.member_id() })
        };
        let loaded = resolution.loaded.iter().map(describe).collect::<Result<_>>()?;

        let unextracted_members = |library: &InputLibrary<'a>| {
            let unextracted = library.members.clone().filter(|&id| !resolution.is_loaded[id]);
            UnextractedMembers { members: unextracted.map(|id| self.objects[id].clone()).collect(), arena: self.arena }
        };
        let unextracted =
            self.libraries.iter().map(unextracted_members).filter(|library| !library.members.is_empty()).collect();
        Ok(HostSelection { inputs: self, loaded, unextracted, resolution })
    }

    /// Runs the model of the linker, and runs it again whenever a loaded member has named further libraries or symbols.
    /// Returns the inputs with those additions, and the last result.
    pub(super) fn resolve(&self) -> Result<(Self, Resolution<'a>)> {
        let mut inputs = self.clone();
        let arena = self.arena;
        loop {
            inputs.libraries.iter_mut().try_for_each(|library| library.list_members(&mut inputs.objects))?;
            let resolution = inputs.run_model(model::select)?;
            let objects = &inputs.objects;
            let loaded = resolution.loaded.par_iter().filter_map(|&(id, _)| objects[id].bytes(arena).ok());
            let directives =
                inputs.new_embedded_directives(loaded.flat_map_iter(embedded_directives).collect::<Vec<_>>());
            if directives.is_empty() {
                return Ok((inputs, resolution));
            }
            inputs.follow_embedded(directives)?;
        }
    }

    /// Describes the link in the model's terms, and passes the description to `run`.
    fn run_model(
        &self,
        run: impl FnOnce(&model::ResolutionInput<'a, '_>) -> Result<Resolution<'a>>,
    ) -> Result<Resolution<'a>> {
        let linker = self.search.linker.kind();
        let keep = |name: &[u8]| self.arena.keep(name.to_vec());
        let read = |id| self.symbols_of(id, linker);
        let is_lto = |id: ObjectId| self.objects[id].bytes(self.arena).is_ok_and(read::is_lto);
        let mut link = model::ResolutionInput {
            linker,
            steps: Vec::new(),
            libraries: self.libraries.iter().map(|library| self.indexed(library, linker)).collect::<Result<_>>()?,
            shared: self.shared.iter().map(|file| self.read_shared(file, linker)).collect::<Result<_>>()?,
            object_count: self.objects.len(),
            read: &read,
            is_lto: &is_lto,
            entry: self.default_entry(linker)?,
            exports: Vec::new(),
            wraps: Vec::new(),
            alternates: Vec::new(),
            globs: Vec::new(),
            fortran_common: false,
        };
        for setting in &self.settings {
            match setting {
                Directive::Wanted(name) if linker == LinkerKind::LldLink => link.exports.push(keep(name)),
                Directive::Undefined(name) | Directive::Wanted(name) => {
                    link.steps.push(ResolutionStep::Undefined(keep(name)))
                }
                Directive::Export(name) => link.exports.push(keep(name)),
                Directive::Entry(name) => link.entry = Some(keep(name)),
                Directive::NoEntry => link.entry = None,
                Directive::Wrap(name) => {
                    let [name, wrapper, real] =
                        [&b""[..], b"__wrap_", b"__real_"].map(|start| keep(&[start, name].concat()));
                    link.wraps.push(WrappedSymbol { name, wrapper, real });
                }
                Directive::Alternate(name, fallback) => link.alternates.push((keep(name), keep(fallback))),
                Directive::UndefinedGlob(glob) => link.globs.push(glob.clone()),
                Directive::FortranCommon(on) => link.fortran_common = *on,
                Directive::LoadObjectiveC => {
                    for id in self.libraries.iter().flat_map(|library| library.members.clone()) {
                        if read::has_objective_c(self.objects[id].bytes(self.arena)?) {
                            link.steps.push(ResolutionStep::Object(id));
                        }
                    }
                }
                _ => {}
            }
        }
        link.steps.extend(self.steps.iter().cloned());
        run(&link)
    }

    fn symbols_of(&self, id: ObjectId, linker: LinkerKind) -> Result<Vec<Symbol<'a>>> {
        let object = &self.objects[id];
        let read = read::linker_symbols(object.bytes(self.arena)?, self.arena);
        let mut symbols = read.map_err(|error| error.within(&object.origin()))?;
        add_version_aliases(&mut symbols, linker, self.arena, |symbol| &mut symbol.name);
        Ok(symbols)
    }

    /// Reads the symbols of a shared library. If the library has no soname, its path serves as one.
    fn read_shared(&self, file: &SharedFile<'a>, linker: LinkerKind) -> Result<SharedLibrary<'a>> {
        let read = if file.symbols_only {
            read::lent_symbols(file.bytes)
        } else {
            read::shared_library(file.bytes, matches!(linker, LinkerKind::Mold(..)), self.arena)
        };
        let mut library = read.map_err(|error| error.within(&file.origin))?;
        library
            .soname
            .get_or_insert_with(|| self.arena.keep(file.origin.path().as_os_str().as_encoded_bytes().to_vec()));
        Ok(library)
    }

    /// Returns a library with the symbols that this linker sees its members offer.
    fn indexed(&self, library: &InputLibrary<'a>, linker: LinkerKind) -> Result<model::ResolutionLibrary<'a>> {
        let mut index = library.index(&self.objects)?;
        add_version_aliases(&mut index.symbols, linker, self.arena, |(name, _)| name);
        // lld and mold ignore the index and read every member. That can differ for the members that the index leaves
        // out, and for those of a thin archive, which may have been rebuilt since.
        let ignores_index = linker.ignores_index();
        if ignores_index && library.is_thin() {
            (index.symbols, index.left_out) = (Vec::new(), library.members.clone().collect());
        }
        if ignores_index || index.symbols.is_empty() {
            for &member in &index.left_out {
                let is_offered =
                    |symbol: &Symbol<'_>| symbol.is_defined() && !(symbol.weak && linker == LinkerKind::LldLink);
                let defined = self.symbols_of(member, linker)?.into_iter().filter(is_offered);
                index.symbols.extend(defined.map(|symbol| (symbol.name, member)));
            }
            index.symbols.sort_by_key(|&(_, member)| member);
        }
        Ok(model::ResolutionLibrary {
            members: library.members.clone(),
            index: index.symbols,
            is_archive: library.archive.is_some(),
        })
    }

    /// Returns the entry symbol that the linker looks for if the command line names none.
    fn default_entry(&self, linker: LinkerKind) -> Result<Option<&'a [u8]>> {
        let is_shared = self.settings.contains(&Directive::Shared);
        Ok(Some(match linker {
            _ if self.search.is_relocatable => return Ok(None),
            LinkerKind::Bfd | LinkerKind::Ld64 | LinkerKind::Ld64Lld if is_shared => return Ok(None),
            LinkerKind::Bfd | LinkerKind::Gold | LinkerKind::Lld | LinkerKind::Mold(..) => b"_start",
            LinkerKind::Ld64 | LinkerKind::Ld64Lld => b"_main",
            _ if is_shared && self.search.linker.is_mingw => b"DllMainCRTStartup",
            _ if is_shared => b"_DllMainCRTStartup",
            _ if self.search.linker.is_mingw => b"mainCRTStartup",
            _ => self.windows_entry(linker)?,
        }))
    }

    /// Returns the start-up function of Microsoft's C runtime that matches the program's kind of main function.
    fn windows_entry(&self, linker: LinkerKind) -> Result<&'a [u8]> {
        const STARTS: [&str; 4] = ["mainCRTStartup", "wmainCRTStartup", "WinMainCRTStartup", "wWinMainCRTStartup"];
        for id in self.named_objects() {
            for symbol in self.symbols_of(id, linker)?.into_iter().filter(Symbol::is_defined) {
                if let Some(start) =
                    STARTS.into_iter().find(|start| start.as_bytes().strip_suffix(b"CRTStartup") == Some(symbol.name))
                {
                    return Ok(start.as_bytes());
                }
            }
        }
        Ok(STARTS[0].as_bytes())
    }
}

/// Gives each ELF symbol `name@@VERSION`, which defines a default version, the names that it answers to. These are
/// `name`, and in every linker but lld also `name@VERSION`.
fn add_version_aliases<'a, T: Copy>(
    items: &mut Vec<T>,
    linker: LinkerKind,
    arena: &'a Arena,
    name_of: impl Fn(&mut T) -> &mut &'a [u8],
) {
    let is_elf = matches!(linker, LinkerKind::Bfd | LinkerKind::Gold | LinkerKind::Lld | LinkerKind::Mold(..));
    if !is_elf || items.iter_mut().all(|item| memchr::memchr(b'@', name_of(item)).is_none()) {
        return;
    }
    for mut item in std::mem::take(items) {
        if let Some((name, version)) = name_of(&mut item).split_once_str("@@") {
            if linker != LinkerKind::Lld {
                *name_of(&mut item) = arena.keep([name, b"@", version].concat());
                items.push(item);
            }
            *name_of(&mut item) = name;
        }
        items.push(item);
    }
}
