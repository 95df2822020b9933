//! Opens the inputs of a host link.
//!
//! A `Directive` is one thing that the command line or a linker script asks for. This file follows the directives in
//! order, finds and maps each file, and records it as a `ResolutionStep` for the model of the linker.
//!
//! The *host link* is the ordinary link of the CPU code, and the *model* simulates its linker to predict which archive
//! members load. `inputs::open` calls `read_line` with the command line. An *embedded* directive is one that an object
//! carries, such as `/defaultlib:` in COFF. `self.mode` holds the positional options in force, `self.settings` the
//! directives that hold for the whole link, and `self.known` the step of each file that was seen before.

use std::{
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;
use indexmap::IndexSet;
use wildmatch::WildMatch;

use super::{InputLibrary, Inputs, Object, SharedFile, search::with_default_extension};
use crate::{
    base::{
        Origin, Result,
        machine::{CPUS, ElfCpu},
        sys::files::os_string,
    },
    format::{
        container,
        host::{
            archive::Archive,
            nested, nvcc,
            read::{self, FileKind, LinkerOptions},
        },
    },
    linkers::{
        line::{Directive, Flavor, LinkLine, Quoting, decode_text, msvc, script},
        model::{LinkerKind, ResolutionStep},
    },
};

/// The options that apply to the files after them.
#[derive(Clone, Copy, Default)]
pub(super) struct PositionalOptions {
    /// `-Bstatic` is in force, so `-l` finds only archives.
    only_static: bool,
    /// `--whole-archive` is in force.
    whole: bool,
    as_needed: bool,
    /// `-b binary` is in force, so files are embedded as data.
    binary: bool,
    /// The objects stand between `--start-lib` and `--end-lib`, and are loaded only if needed.
    lazy: bool,
    /// The directives come from a script that stands where an input file would. The `EXTERN` of such a script does not
    /// reach back to earlier libraries.
    implicit_script: bool,
}

/// What a linker does with an archive that the command line has named before.
enum RepeatedArchive {
    /// The archive is searched again at its new place.
    SearchAgain,
    /// The new mention has no effect.
    Ignore,
    /// The archive stays at its first place, where the new mention's `/wholearchive` applies too.
    MergeWithFirst,
}

impl<'a> Inputs<'a> {
    /// Follows all directives of the command line, and then those that the objects on it carry.
    pub(super) fn read_line(&mut self, line: &LinkLine) -> Result<()> {
        // These directives also apply to the files before them, so they are followed first.
        let is_early = |directive: &&Directive| {
            matches!(
                directive,
                Directive::AllLoad | Directive::Remap(..) | Directive::RemapList(_) | Directive::NoDefaultLibrary(_)
            )
        };
        let is_late = |directive: &&Directive| matches!(directive, Directive::DefaultLibrary(_));
        line.directives().filter(is_early).try_for_each(|directive| self.follow(directive))?;
        self.mode.whole = line.has(&Directive::AllLoad);
        for directive in line.directives().filter(|directive| !is_early(directive) && !is_late(directive)) {
            self.follow(directive)?;
        }
        self.mode.lazy = false;
        self.steps.push(ResolutionStep::EndOfLine);
        line.directives().filter(is_late).try_for_each(|directive| self.follow(directive))?;
        let named = self.named_objects().filter_map(|id| self.objects[id].bytes(self.arena).ok());
        self.follow_embedded(self.new_embedded_directives(named.flat_map(embedded_directives)))
    }

    /// Returns the directives in `carried`, which come from objects, that are still to be followed. Most objects repeat
    /// the same few. None is returned if the linker ignores the directives in objects.
    pub(super) fn new_embedded_directives(&self, carried: impl IntoIterator<Item = Directive>) -> Vec<Directive> {
        let directives: IndexSet<Directive> =
            carried.into_iter().filter(|directive| !self.embedded.contains(directive)).collect();
        if directives.is_empty() || self.ignores_embedded_directives() {
            return Vec::new();
        }
        directives.into_iter().collect()
    }

    fn ignores_embedded_directives(&self) -> bool {
        let setting = self.settings.iter().rev().find(|setting| matches!(setting, Directive::DependentLibraries(_)));
        setting == Some(&Directive::DependentLibraries(false))
            || self.search.is_relocatable
            || matches!(
                self.search.linker.kind(),
                LinkerKind::Bfd | LinkerKind::MinGwBfd | LinkerKind::Gold | LinkerKind::Mold(..)
            )
    }

    /// Follows directives that objects carry. Of the command line's positional options, only `-Bstatic` applies to
    /// them.
    pub(super) fn follow_embedded(&mut self, directives: Vec<Directive>) -> Result<()> {
        self.mode = PositionalOptions { only_static: self.mode.only_static, ..PositionalOptions::default() };
        directives.iter().try_for_each(|directive| self.follow(directive))?;
        self.embedded.extend(directives);
        Ok(())
    }

    /// Carries out one directive: it adds a file or a step, changes the positional options, or is kept as a setting.
    fn follow(&mut self, directive: &Directive) -> Result<()> {
        match directive {
            Directive::File(path) => self.add_named(path)?,
            Directive::Startup(path) => {
                let earlier_steps = self.steps.len();
                self.add_named(path)?;
                self.steps.rotate_left(earlier_steps);
            }
            Directive::WholeFile(path) => {
                let outer = std::mem::replace(&mut self.mode.whole, true);
                self.add_named(path)?;
                self.mode.whole = outer;
            }
            Directive::Library(name) => self.add_library(name)?,
            Directive::DefaultLibrary(name) => self.add_default_library(name)?,
            Directive::Framework(name) => self.add_found(self.search.framework(name), name)?,
            Directive::Script(path) | Directive::Include(path) => {
                if let Some((path, bytes)) = self.read_found(self.search.here_or_in_dirs(path), path.as_os_str()) {
                    self.read_script(&path, bytes)?;
                }
            }
            Directive::JustSymbols(path) => {
                if let Some((path, bytes)) = self.read_found(path.is_file().then(|| path.clone()), "".as_ref()) {
                    self.add_shared(SharedFile { origin: Origin::file(path), bytes, symbols_only: true });
                }
            }
            Directive::FileList(list, dir) => {
                let bytes = self.read_found(Some(list.clone()), list.as_os_str()).unwrap_or_default().1;
                listed_files(bytes, dir).iter().try_for_each(|path| self.add_named(path))?;
            }
            Directive::RemapList(list) => {
                let text = decode_text(self.read_found(Some(list.clone()), list.as_os_str()).unwrap_or_default().1);
                let lines = text.lines().map(<[u8]>::trim_ascii).filter(|line| !line.starts_with(b"#"));
                let rules = lines.filter_map(|line| line.split_once_str("="));
                let remap = |(from, to): (&[u8], _)| Directive::Remap(from.to_str_lossy().into(), os_string(to).into());
                self.settings.extend(rules.map(remap));
            }
            Directive::ModuleDefinition(path) => {
                let text = self.read_found(Some(path.clone()), path.as_os_str()).map(|(_, bytes)| decode_text(bytes));
                text.iter().flat_map(|text| msvc::exports(text)).try_for_each(|export| self.follow(&export))?;
            }
            Directive::SearchDir(dir) if !self.scripts.open.is_empty() => self.search.add_dir(dir),
            Directive::Static(on) => self.mode.only_static = *on,
            Directive::WholeArchive(on) => self.mode.whole = *on,
            Directive::AsNeeded(on) => self.mode.as_needed = *on,
            Directive::Binary(on) => self.mode.binary = *on,
            Directive::PushState => self.saved_modes.push(self.mode),
            Directive::PopState => {
                let PositionalOptions { only_static, whole, as_needed, .. } =
                    self.saved_modes.pop().unwrap_or(self.mode);
                self.mode = PositionalOptions { only_static, whole, as_needed, ..self.mode };
            }
            Directive::StartGroup => self.steps.push(ResolutionStep::StartGroup),
            Directive::EndGroup => self.steps.push(ResolutionStep::EndGroup),
            Directive::StartLib | Directive::EndLib => {
                self.mode.lazy = *directive == Directive::StartLib;
                self.open_lib = None;
            }
            Directive::Undefined(name) if self.mode.implicit_script => {
                self.steps.push(ResolutionStep::Extern(self.arena.keep(name.clone())));
            }
            Directive::Assign(assignment) => self.steps.push(ResolutionStep::Assign {
                name: self.arena.keep(assignment.name.clone()),
                uses: assignment.uses.iter().map(|name| self.arena.keep(name.clone())).collect(),
                provide: assignment.provide,
            }),
            // `-e` beats a script's `ENTRY`, so the latter goes to the front, where it loses.
            Directive::Entry(_) if !self.scripts.open.is_empty() => self.settings.insert(0, directive.clone()),
            _ => self.settings.push(directive.clone()),
        }
        Ok(())
    }

    /// Adds a file that the command line or the current script names by its path.
    fn add_named(&mut self, path: &Path) -> Result<()> {
        let found = match self.scripts.open.last() {
            Some(script) => self.search.file_in_script(path, script),
            None => self.search.file(path),
        };
        self.add_found(found.or_else(|| self.remapped(path)), path.as_os_str())
    }

    fn add_library(&mut self, name: &OsStr) -> Result<()> {
        let found =
            self.search.library(name, self.mode.only_static || self.search.is_relocatable).find(|path| self.fits(path));
        self.add_found(found, &[OsStr::new("-l"), name].into_iter().collect::<OsString>())
    }

    fn add_default_library(&mut self, name: &OsStr) -> Result<()> {
        // ELF's dependent libraries name a library or a file, and are looked for in that order.
        if self.search.flavor == Flavor::Gnu {
            let library = self.search.library(name, self.mode.only_static).next();
            return self.add_found(library.or_else(|| self.search.here_or_in_dirs(name.as_ref())), name);
        }
        let file = with_default_extension(name.as_ref(), "lib");
        let is_excluded = |setting: &Directive| match setting {
            Directive::NoDefaultLibrary(Some(other)) => {
                with_default_extension(other.as_ref(), "lib").as_os_str().eq_ignore_ascii_case(&file)
            }
            other => *other == Directive::NoDefaultLibrary(None),
        };
        if self.settings.iter().any(is_excluded) { Ok(()) } else { self.add_named(&file) }
    }

    /// Whether a library search stops at this file. Every linker but lld skips a library for another CPU or word size.
    fn fits(&self, path: &Path) -> bool {
        let wanted = self.named_objects().next().and_then(|id| ElfCpu::of(self.objects[id].bytes(self.arena).ok()?));
        let emulation = self.search.linker.emulation.as_deref().unwrap_or_default();
        let emulated = || CPUS.iter().find(|cpu| cpu.emulations.contains(&emulation)).map(|cpu| cpu.elf);
        wanted.or_else(emulated).is_none_or(|cpu| {
            self.map(path).is_ok_and(|bytes| may_be_for(cpu, bytes) || self.search.linker.kind() == LinkerKind::Lld)
        })
    }

    /// Maps a file into memory, or returns the mapping that an earlier call has made.
    pub(super) fn map(&self, path: &Path) -> Result<&'a [u8]> {
        let mut mapped = self.mapped.borrow_mut();
        if let Some(bytes) = mapped.get(path) {
            return Ok(bytes);
        }
        let bytes = self.arena.map(path)?;
        mapped.insert(path.to_owned(), bytes);
        Ok(bytes)
    }

    /// Returns the file that lld's `--remap-inputs` puts in the place of `path`.
    fn remapped(&self, path: &Path) -> Option<PathBuf> {
        self.settings.iter().find_map(|setting| match setting {
            Directive::Remap(from, to) if WildMatch::new(from).matches(&path.to_string_lossy()) => Some(to.clone()),
            _ => None,
        })
    }

    /// Maps the file that a search has found, and records that the link reads it. If there is no readable file,
    /// `asked_for` is recorded as missing, unless it is empty.
    fn read_found(&mut self, found: Option<PathBuf>, asked_for: &OsStr) -> Option<(PathBuf, &'a [u8])> {
        let read = found.and_then(|path| self.map(&path).ok().map(|bytes| (path, bytes)));
        match &read {
            Some((path, _)) => self.files.push(path.clone()),
            None if asked_for.is_empty() => {}
            None => self.missing.push(asked_for.to_owned()),
        }
        read
    }

    /// Adds the file that a search for `asked_for` has found.
    fn add_found(&mut self, found: Option<PathBuf>, asked_for: &OsStr) -> Result<()> {
        let found = found.map(|path| self.remapped(&path).unwrap_or(path));
        match self.read_found(found, asked_for) {
            Some((path, _)) if self.mode.binary => self.data_files.push(path),
            Some((path, bytes)) => self.add_content(path, bytes)?,
            None => {}
        }
        Ok(())
    }

    /// Adds a file as the kind of input that its content shows. GNU-style linkers take an unknown file for a script.
    fn add_content(&mut self, path: PathBuf, bytes: &'a [u8]) -> Result<()> {
        match read::identify(bytes) {
            FileKind::Object | FileKind::Bitcode => self.add_object(path, bytes),
            FileKind::Archive => {
                let flattened = nested::flatten(&Origin::file(&path), bytes, self.arena)?;
                self.add_archive(path, flattened.as_ref().map_or(bytes, |flat| flat.bytes));
                self.files.extend(flattened.into_iter().flat_map(|flat| flat.files));
            }
            FileKind::Universal => {
                let slice = read::slice_for(bytes, self.search.linker.emulation.as_deref());
                let slice = slice.filter(|slice| read::identify(slice) != FileKind::Universal);
                return slice.map_or(Ok(()), |slice| self.add_content(path, slice));
            }
            FileKind::Other if container::recognise(bytes) == Some(container::Container::Bundle) => {
                self.add_object(path, bytes)
            }
            FileKind::Other if nvcc::is_bare_input(bytes) => self.add_object(path, bytes),
            FileKind::Other
                if self.search.flavor == Flavor::Gnu
                    && path.extension().is_some_and(|extension| extension == "def")
                    && self.search.linker.is_mingw =>
            {
                return self.follow(&Directive::ModuleDefinition(path));
            }
            FileKind::Other if self.search.flavor == Flavor::Gnu => {
                let outer = std::mem::replace(&mut self.mode.implicit_script, true);
                self.read_script(&path, bytes)?;
                self.mode.implicit_script = outer;
            }
            FileKind::Other if !read::is_text_stub(bytes) => {}
            FileKind::SharedLibrary | FileKind::Executable | FileKind::Other => {
                self.add_shared(SharedFile { origin: Origin::file(path), bytes, symbols_only: false });
            }
        }
        Ok(())
    }

    fn add_object(&mut self, path: PathBuf, bytes: &'a [u8]) {
        // Windows linkers read a repeated object once.
        let id = self.objects.len();
        if self.search.flavor == Flavor::Msvc
            && self.known.insert(identity(&path), ResolutionStep::Object(id)).is_some()
        {
            return;
        }
        self.objects.push(Object::file(Origin::file(path), bytes));
        if !self.mode.lazy || (self.search.flavor == Flavor::Darwin && self.mode.whole) {
            return self.steps.push(ResolutionStep::Object(id));
        }
        // The object stands after `--start-lib`, so it joins the open library or starts one.
        match (self.steps.last(), self.libraries.last_mut()) {
            (Some(&ResolutionStep::Library { library, .. }), Some(last)) if Some(library) == self.open_lib => {
                last.members.end = id + 1
            }
            _ => {
                self.open_lib = Some(self.libraries.len());
                self.steps.push(ResolutionStep::Library { library: self.libraries.len(), whole: false });
                self.libraries.push(InputLibrary::loose(&self.objects, id));
            }
        }
    }

    fn add_archive(&mut self, path: PathBuf, bytes: &'a [u8]) {
        let new = ResolutionStep::Library { library: self.libraries.len(), whole: false };
        let ResolutionStep::Library { library, .. } = *self.known.entry(identity(&path)).or_insert(new) else { return };
        if library == self.libraries.len() {
            let opened = InputLibrary::archive(Origin::file(&path), bytes);
            self.files.extend(opened.outside_paths());
            self.libraries.push(opened);
        } else {
            match self.rule_for_repeated_archive(library, &path) {
                RepeatedArchive::SearchAgain => {}
                RepeatedArchive::Ignore => return,
                RepeatedArchive::MergeWithFirst => return self.apply_whole_archive_to_earlier_steps(library),
            }
        }
        self.steps.push(ResolutionStep::Library { library, whole: self.mode.whole });
    }

    /// Decides what the linker does when the command line names `library` again, this time as `path`.
    fn rule_for_repeated_archive(&self, library: usize, path: &Path) -> RepeatedArchive {
        let linker = &self.search.linker;
        let is_spelled_as_before = self.libraries[library].origin.path().as_os_str() == path.as_os_str();
        match self.search.flavor {
            // link.exe and lld-link read a library once, where it first stands. lld for MinGW is lld-link too.
            Flavor::Msvc => RepeatedArchive::MergeWithFirst,
            _ if linker.is_mingw && linker.kind() == LinkerKind::LldLink => RepeatedArchive::MergeWithFirst,
            // Not even `-force_load` makes a Mach-O linker look at a library again.
            Flavor::Darwin => RepeatedArchive::Ignore,
            // Under `--whole-archive`, mold 1 skips a path that it has seen with the same spelling.
            Flavor::Gnu
                if self.mode.whole && is_spelled_as_before && matches!(linker.kind(), LinkerKind::Mold(1, _)) =>
            {
                RepeatedArchive::Ignore
            }
            Flavor::Gnu => RepeatedArchive::SearchAgain,
        }
    }

    fn apply_whole_archive_to_earlier_steps(&mut self, repeated: usize) {
        for step in &mut self.steps {
            if let ResolutionStep::Library { library, whole } = step
                && *library == repeated
            {
                *whole |= self.mode.whole;
            }
        }
    }

    fn add_shared(&mut self, file: SharedFile<'a>) {
        let new = ResolutionStep::Shared { library: self.shared.len(), as_needed: false };
        let ResolutionStep::Shared { library, .. } = *self.known.entry(file.origin.path().to_owned()).or_insert(new)
        else {
            return;
        };
        self.steps.push(ResolutionStep::Shared { library, as_needed: self.mode.as_needed && !file.symbols_only });
        if library == self.shared.len() {
            self.shared.push(file);
        }
    }

    /// Follows the directives of a linker script. A file that is no script, or a broken one, is recorded as unknown and
    /// left for the linker to report.
    fn read_script(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let text = decode_text(bytes);
        if text.contains(&0) {
            self.unknown.push(path.to_owned());
            return Ok(());
        }
        self.scripts.spend(text.len() as u64).map_err(|error| error.within(&Origin::file(path)))?;
        // Every comment, and every command but `INCLUDE`, holds one of these characters.
        let may_be_script = text.trim_ascii().is_empty() || text.find_byteset("({=*#").is_some();
        let Some(directives) = script::parse(&text).ok().filter(|directives| may_be_script || !directives.is_empty())
        else {
            self.unknown.push(path.to_owned());
            return Ok(());
        };
        self.scripts.enter(path.to_owned()).map_err(|error| error.within(&Origin::file(path)))?;
        directives.iter().try_for_each(|directive| self.follow(directive))?;
        self.scripts.open.pop();
        Ok(())
    }
}

/// Whether a library, or the script that stands for one, could be for this CPU. An archive's first member decides.
fn may_be_for(cpu: ElfCpu, bytes: &[u8]) -> bool {
    let other_size = if cpu.bits == 64 { "elf32" } else { "elf64" };
    let is_other_format =
        |directive: &Directive| matches!(directive, Directive::OutputFormat(format) if format.starts_with(other_size));
    let sample = match read::identify(bytes) {
        FileKind::Other => return !script::parse(bytes).unwrap_or_default().iter().any(is_other_format),
        FileKind::Archive => Archive::parse(bytes).ok().and_then(|archive| archive.each_member().next()?.ok()?.data),
        _ => Some(bytes),
    };
    sample.and_then(ElfCpu::of).is_none_or(|sample_cpu| sample_cpu == cpu)
}

/// Returns the directives that an object carries, without those that linkers do not allow in objects.
pub(super) fn embedded_directives(object: &[u8]) -> Vec<Directive> {
    use Directive::*;
    let line = match read::linker_options(object) {
        None => return Vec::new(),
        Some(LinkerOptions::ElfLibraries(names)) => return names.into_iter().map(DefaultLibrary).collect(),
        Some(LinkerOptions::Coff(text)) => LinkLine::new(Quoting::Windows.split(&decode_text(text)), Flavor::Msvc),
        Some(LinkerOptions::MachO(args)) => LinkLine::new(args, Flavor::Darwin),
    };
    let is_allowed = |directive: &&Directive| {
        matches!(directive, DefaultLibrary(_) | NoDefaultLibrary(_) | Library(_) | Framework(_))
            || matches!(directive, Undefined(_) | Export(_) | Alternate(..) | Entry(_))
    };
    line.directives().filter(is_allowed).cloned().collect()
}

/// Returns the paths in the file of a `-filelist`, which has one on each line, relative to `dir`.
pub(super) fn listed_files(list: &[u8], dir: &Path) -> Vec<PathBuf> {
    decode_text(list)
        .lines()
        .filter(|line| !line.trim_ascii().is_empty())
        .map(|name| dir.join(os_string(name)))
        .collect()
}

/// Returns a path by which two names of one file compare equal: the canonical path, if the file exists.
pub(super) fn identity(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}
