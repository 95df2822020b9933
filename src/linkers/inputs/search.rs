//! Where each linker looks for a library, a framework, or a file that a script names.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use crate::{
    base::sys::files::os_string,
    linkers::{
        LinkerProgram,
        line::{Directive, Flavor, LinkLine},
        model::LinkerKind,
    },
};

#[derive(Clone)]
pub(super) struct Search {
    pub(super) linker: LinkerProgram,
    pub(super) flavor: Flavor,
    /// `-r`, which takes no dynamic library.
    pub(super) is_relocatable: bool,
    sysroots: Vec<PathBuf>,
    /// They hold for the whole line, also for a `-l` that comes before them.
    line_dirs: Vec<PathBuf>,
    script_dirs: Vec<PathBuf>,
    framework_dirs: Vec<PathBuf>,
    no_defaults: bool,
    /// `-T` replaces GNU ld's own script, whose folders otherwise come before those of other scripts.
    has_main_script: bool,
    dylibs_first: bool,
}

impl Search {
    pub(super) fn new(line: &LinkLine, linker: &LinkerProgram) -> Self {
        let mut search = Self {
            linker: linker.clone(),
            flavor: line.flavor(),
            is_relocatable: line.relocatable(),
            sysroots: Vec::new(),
            line_dirs: line.search_dirs(),
            script_dirs: Vec::new(),
            framework_dirs: Vec::new(),
            no_defaults: line.has(&Directive::NoDefaultDirs),
            has_main_script: false,
            dylibs_first: line.has(&Directive::DylibsFirst),
        };
        for directive in line.directives() {
            match directive {
                Directive::Sysroot(dir) => search.sysroots.push(dir.clone()),
                Directive::FrameworkDir(dir) => search.framework_dirs.push(dir.clone()),
                Directive::Script(_) => search.has_main_script = true,
                _ => {}
            }
        }
        match search.flavor {
            Flavor::Gnu => search.line_dirs = search.line_dirs.iter().map(|dir| search.with_sysroot(dir)).collect(),
            Flavor::Msvc => {
                let listed = env::var_os("LIB").filter(|_| !search.no_defaults).unwrap_or_default();
                search.line_dirs.extend(listed.as_encoded_bytes().split_str(";").map(|dir| os_string(dir).into()));
            }
            Flavor::Darwin => {
                search.line_dirs = search.darwin_dirs(&search.line_dirs, ["/usr/lib", "/usr/local/lib"]);
                search.framework_dirs =
                    search.darwin_dirs(&search.framework_dirs, ["/Library/Frameworks", "/System/Library/Frameworks"]);
            }
        }
        search
    }

    /// A script's `SEARCH_DIR`.
    pub(super) fn add_dir(&mut self, dir: &Path) {
        if !self.no_defaults {
            self.script_dirs.push(self.with_sysroot(dir));
        }
    }

    /// The files that `-lNAME` could mean, best first.
    pub(super) fn library(&self, name: &OsStr, only_static: bool) -> impl Iterator<Item = PathBuf> {
        let patterns: &[&str] = match (self.flavor, self.linker.is_mingw, only_static) {
            (Flavor::Darwin, ..) if name.as_encoded_bytes().ends_with(b".o") => &["*"],
            (Flavor::Darwin, _, false) => &["lib*.tbd", "lib*.dylib", "lib*.so", "lib*.a"],
            (_, true, false) => &["lib*.dll.a", "*.dll.a", "lib*.a", "*.lib", "lib*.lib", "lib*.dll", "*.dll"],
            (_, true, true) => &["lib*.a", "*.lib", "lib*.lib"],
            (_, false, _) => elf_patterns(only_static),
        };
        let mut names = file_names(name, patterns);
        let second_round = names.split_off(names.len() - usize::from(self.dylibs_first));
        self.in_dirs(names).chain(self.in_dirs(second_round))
    }

    pub(super) fn framework(&self, name: &OsStr) -> Option<PathBuf> {
        let bytes = name.as_encoded_bytes();
        let (name, suffix) = bytes.split_once_str(",").unwrap_or((bytes, b""));
        let names = [suffix, b".tbd", b""].map(|end| os_string(&[name, b".framework/", name, end].concat()));
        let names = names[usize::from(suffix.is_empty())..].to_vec();
        existing(&self.framework_dirs, names).next()
    }

    /// A file that the line names.
    pub(super) fn file(&self, path: &Path) -> Option<PathBuf> {
        match self.flavor {
            Flavor::Gnu => Some(self.with_sysroot(path)).filter(|path| path.is_file()),
            Flavor::Msvc => {
                self.here_or_in_dirs(path).or_else(|| self.here_or_in_dirs(&with_default_extension(path, "obj")))
            }
            Flavor::Darwin => {
                let is_rerooted = path.is_absolute() && path.extension().is_none_or(|extension| extension != "o");
                let rerooted = self.sysroots.iter().filter(|_| is_rerooted).map(|root| under(root, path));
                let with_stubs = |path: PathBuf| [path.with_extension("tbd"), path];
                rerooted.flat_map(with_stubs).chain([path.to_owned()]).find(|path| path.is_file())
            }
        }
    }

    /// A file that `INPUT` or `GROUP` names in `script`.
    pub(super) fn file_in_script(&self, path: &Path, script: &Path) -> Option<PathBuf> {
        let rooted = self.with_sysroot(path);
        if rooted != path {
            return rooted.is_file().then_some(rooted);
        }
        if path.is_absolute() {
            // A script that lies in the sysroot counts its paths from there.
            let holds_script = |root: &&Path| {
                let real = fs::canonicalize(root).ok().zip(fs::canonicalize(script).ok());
                real.is_some_and(|(root, script)| script.starts_with(root))
            };
            let named = self.sysroots.last().map(PathBuf::as_path);
            let root = named.or_else(|| (!path.is_file()).then(|| self.linker.sysroot())).filter(holds_script);
            return Some(root.map_or(rooted, |root| under(root, path))).filter(|path| path.is_file());
        }
        let beside = script.parent().map(|dir| dir.join(path)).filter(|path| path.is_file());
        match (beside, self.here_or_in_dirs(path)) {
            // mold 1 does not look beside the script.
            (Some(beside), Some(other)) if beside != other && matches!(self.linker.kind(), LinkerKind::Mold(1, _)) => {
                Some(other)
            }
            (beside, other) => beside.or(other),
        }
    }

    pub(super) fn here_or_in_dirs(&self, path: &Path) -> Option<PathBuf> {
        if path.is_file() { Some(path.to_owned()) } else { self.in_dirs(vec![path.into()]).next() }
    }

    /// The linker is asked for its own folders only once those on the line have been tried.
    fn in_dirs(&self, names: Vec<OsString>) -> impl Iterator<Item = PathBuf> {
        let has_more = self.flavor == Flavor::Gnu && !self.no_defaults && !names.is_empty();
        let (early, late) = self.script_dirs.split_at(if self.has_main_script { self.script_dirs.len() } else { 0 });
        let defaults = has_more.then_some(()).into_iter().flat_map(|()| self.linker.default_dirs());
        let named = self.line_dirs.iter().chain(early).cloned();
        let dirs = named.chain(defaults.map(|dir| self.with_sysroot(dir))).chain(late.iter().cloned());
        existing(dirs, names)
    }

    /// Replaces a leading `=` or `$SYSROOT`.
    fn with_sysroot(&self, path: &Path) -> PathBuf {
        let bytes = path.as_os_str().as_encoded_bytes();
        match bytes.strip_prefix(b"=").or_else(|| bytes.strip_prefix(b"$SYSROOT")) {
            Some(rest) => under(
                self.sysroots.last().map_or_else(|| self.linker.sysroot(), PathBuf::as_path),
                os_string(rest).as_ref(),
            ),
            None => path.to_owned(),
        }
    }

    fn darwin_dirs(&self, named: &[PathBuf], defaults: [&str; 2]) -> Vec<PathBuf> {
        let mut dirs = Vec::new();
        for dir in named {
            let count = dirs.len();
            dirs.extend(
                self.sysroots.iter().map(|root| under(root, dir)).filter(|rooted| dir.is_absolute() && rooted.is_dir()),
            );
            dirs.extend((dirs.len() == count).then(|| dir.clone()));
        }
        for dir in defaults.into_iter().filter(|_| !self.no_defaults).map(Path::new) {
            dirs.extend(self.sysroots.iter().map(|root| under(root, dir)));
            dirs.extend(self.sysroots.is_empty().then(|| dir.to_owned()));
        }
        dirs
    }
}

/// The files that an ELF linker's `-lNAME` could mean in these folders alone, best first.
pub(crate) fn find_library(name: &OsStr, dirs: &[PathBuf], only_static: bool) -> impl Iterator<Item = PathBuf> {
    existing(dirs, file_names(name, elf_patterns(only_static)))
}

fn elf_patterns(only_static: bool) -> &'static [&'static str] {
    if only_static { &["lib*.a"] } else { &["lib*.so", "lib*.a"] }
}

/// `-l:FILE` means exactly that file.
fn file_names(name: &OsStr, patterns: &[&str]) -> Vec<OsString> {
    match name.as_encoded_bytes() {
        [b':', exact @ ..] => vec![os_string(exact)],
        name => patterns.iter().map(|pattern| os_string(&pattern.as_bytes().replace("*", name))).collect(),
    }
}

/// Each folder is asked for every name before the next one is.
fn existing(dirs: impl IntoIterator<Item: AsRef<Path>>, names: Vec<OsString>) -> impl Iterator<Item = PathBuf> {
    let in_dir = move |dir: &Path| names.iter().map(|name| dir.join(name)).collect::<Vec<_>>();
    dirs.into_iter().flat_map(move |dir| in_dir(dir.as_ref())).filter(|path| path.is_file())
}

fn under(root: &Path, path: &Path) -> PathBuf {
    if root.as_os_str().is_empty() { path.to_owned() } else { root.join(path.strip_prefix("/").unwrap_or(path)) }
}

pub(super) fn with_default_extension(path: &Path, extension: &str) -> PathBuf {
    if path.extension().is_some() { path.to_owned() } else { path.with_extension(extension) }
}
