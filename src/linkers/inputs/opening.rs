//! Walks the directives of a line and its scripts, and turns each file into a step of the link.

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
    only_static: bool,
    whole: bool,
    as_needed: bool,
    binary: bool,
    /// Between `--start-lib` and `--end-lib`.
    lazy: bool,
    /// In a script that stands where a file would. Its `EXTERN` does not reach back to earlier libraries.
    implicit_script: bool,
}

impl<'a> Inputs<'a> {
    pub(super) fn read_line(&mut self, line: &LinkLine) -> Result<()> {
        // These reach back to the files before them.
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

    /// Those of the directives that objects carry that are still to be followed. Most objects repeat the same few.
    pub(super) fn new_embedded_directives(&self, carried: impl IntoIterator<Item = Directive>) -> Vec<Directive> {
        let directives: IndexSet<Directive> =
            carried.into_iter().filter(|directive| !self.embedded.contains(directive)).collect();
        let setting = self.settings.iter().rev().find(|setting| matches!(setting, Directive::DependentLibraries(_)));
        let are_ignored = !directives.is_empty()
            && (setting == Some(&Directive::DependentLibraries(false))
                || self.search.is_relocatable
                || matches!(
                    self.search.linker.kind(),
                    LinkerKind::Bfd | LinkerKind::MinGwBfd | LinkerKind::Gold | LinkerKind::Mold(..)
                ));
        if are_ignored { Vec::new() } else { directives.into_iter().collect() }
    }

    pub(super) fn follow_embedded(&mut self, directives: Vec<Directive>) -> Result<()> {
        self.mode = PositionalOptions { only_static: self.mode.only_static, ..PositionalOptions::default() };
        directives.iter().try_for_each(|directive| self.follow(directive))?;
        self.embedded.extend(directives);
        Ok(())
    }

    fn follow(&mut self, directive: &Directive) -> Result<()> {
        match directive {
            Directive::File(path) => self.add_named(path)?,
            Directive::Startup(path) => {
                let count = self.steps.len();
                self.add_named(path)?;
                self.steps.rotate_left(count);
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

    /// Whether a search stops at this file. All but lld pass over a library for another CPU or word size.
    fn fits(&self, path: &Path) -> bool {
        let wanted = self.named_objects().next().and_then(|id| ElfCpu::of(self.objects[id].bytes(self.arena).ok()?));
        let emulation = self.search.linker.emulation.as_deref().unwrap_or_default();
        let emulated = || CPUS.iter().find(|cpu| cpu.emulations.contains(&emulation)).map(|cpu| cpu.elf);
        wanted.or_else(emulated).is_none_or(|cpu| {
            self.map(path).is_ok_and(|bytes| may_be_for(cpu, bytes) || self.search.linker.kind() == LinkerKind::Lld)
        })
    }

    /// The search has often mapped the file already.
    pub(super) fn map(&self, path: &Path) -> Result<&'a [u8]> {
        let mut mapped = self.mapped.borrow_mut();
        if let Some(bytes) = mapped.get(path) {
            return Ok(bytes);
        }
        let bytes = self.arena.map(path)?;
        mapped.insert(path.to_owned(), bytes);
        Ok(bytes)
    }

    fn remapped(&self, path: &Path) -> Option<PathBuf> {
        self.settings.iter().find_map(|setting| match setting {
            Directive::Remap(from, to) if WildMatch::new(from).matches(&path.to_string_lossy()) => Some(to.clone()),
            _ => None,
        })
    }

    fn read_found(&mut self, found: Option<PathBuf>, asked_for: &OsStr) -> Option<(PathBuf, &'a [u8])> {
        let read = found.and_then(|path| self.map(&path).ok().map(|bytes| (path, bytes)));
        match &read {
            Some((path, _)) => self.files.push(path.clone()),
            None => self.missing.extend((!asked_for.is_empty()).then(|| asked_for.to_owned())),
        }
        read
    }

    fn add_found(&mut self, found: Option<PathBuf>, asked_for: &OsStr) -> Result<()> {
        let found = found.map(|path| self.remapped(&path).unwrap_or(path));
        match self.read_found(found, asked_for) {
            Some((path, _)) if self.mode.binary => self.data_files.push(path),
            Some((path, bytes)) => self.add_content(path, bytes)?,
            None => {}
        }
        Ok(())
    }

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
        if self.search.flavor == Flavor::Msvc
            && self.known.insert(identity(&path), ResolutionStep::Object(self.objects.len())).is_some()
        {
            return;
        }
        let id = self.objects.len();
        self.objects.push(Object::file(Origin::file(path), bytes));
        if !self.mode.lazy || (self.search.flavor == Flavor::Darwin && self.mode.whole) {
            return self.steps.push(ResolutionStep::Object(id));
        }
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
        } else if self.search.flavor == Flavor::Msvc
            || (self.search.linker.is_mingw && self.search.linker.kind() == LinkerKind::LldLink)
        {
            // The library is read once, where it first stands, and `/wholearchive` applies there.
            for step in &mut self.steps {
                if let ResolutionStep::Library { library: other, whole } = step
                    && *other == library
                {
                    *whole |= self.mode.whole;
                }
            }
            return;
        } else if self.search.flavor == Flavor::Darwin {
            // Not even `-force_load` makes it look at a library again.
            return;
        } else if self.mode.whole
            && self.libraries[library].origin.path().as_os_str() == path.as_os_str()
            && matches!(self.search.linker.kind(), LinkerKind::Mold(1, _))
        {
            // Nor does `--whole-archive`, if the path is spelled as before.
            return;
        }
        self.steps.push(ResolutionStep::Library { library, whole: self.mode.whole });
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

    /// A file that is no script, or a broken one, is left for the linker to report.
    fn read_script(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let text = decode_text(bytes);
        if text.contains(&0) {
            self.unknown.push(path.to_owned());
            return Ok(());
        }
        self.scripts.spend(text.len() as u64).map_err(|error| error.within(&Origin::file(path)))?;
        // Every command but `INCLUDE` has one of these, and so has a comment.
        let may_be_script = text.trim_ascii().is_empty() || text.find_byteset("({=*#").is_some();
        let Some(directives) = script::parse(&text).ok().filter(|found| may_be_script || !found.is_empty()) else {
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
    sample.and_then(ElfCpu::of).is_none_or(|found| found == cpu)
}

/// The directives that an object carries, as far as linkers allow them there.
pub(super) fn embedded_directives(object: &[u8]) -> Vec<Directive> {
    use Directive::*;
    let line = match read::linker_options(object) {
        None => return Vec::new(),
        Some(LinkerOptions::ElfLibraries(names)) => return names.into_iter().map(DefaultLibrary).collect(),
        Some(LinkerOptions::Coff(text)) => LinkLine::new(Quoting::Windows.split(&decode_text(text)), Flavor::Msvc),
        Some(LinkerOptions::MachO(words)) => LinkLine::new(words, Flavor::Darwin),
    };
    let is_allowed = |directive: &&Directive| {
        matches!(directive, DefaultLibrary(_) | NoDefaultLibrary(_) | Library(_) | Framework(_))
            || matches!(directive, Undefined(_) | Export(_) | Alternate(..) | Entry(_))
    };
    line.directives().filter(is_allowed).cloned().collect()
}

/// The paths in a `-filelist`, one on each line.
pub(super) fn listed_files(list: &[u8], dir: &Path) -> Vec<PathBuf> {
    decode_text(list)
        .lines()
        .filter(|line| !line.trim_ascii().is_empty())
        .map(|name| dir.join(os_string(name)))
        .collect()
}

pub(super) fn identity(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}
