//! Repeats each linker's search for a library, a framework, or a file that a linker script names. fatlink must open the
//! same files as the linker will, to take device code from them.
//!
//! `opening.rs` makes a `Search` from the linker's command line (a `LinkLine`), and asks it for each input. A `Flavor`
//! is the syntax of that command line: GNU's, Microsoft's or Apple's.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, iter,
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

/// The folders and rules with which one link line's linker searches for files.
#[derive(Clone)]
pub(super) struct Search {
    pub(super) linker: LinkerProgram,
    pub(super) flavor: Flavor,
    /// Whether the command line has `-r`. A relocatable link takes no dynamic library.
    pub(super) is_relocatable: bool,
    sysroots: Vec<PathBuf>,
    /// The folders of `-L` or `/libpath:`. They hold for the whole line, even for a `-l` that comes before them.
    line_dirs: Vec<PathBuf>,
    /// The folders that scripts have added with `SEARCH_DIR`.
    script_dirs: Vec<PathBuf>,
    framework_dirs: Vec<PathBuf>,
    /// Whether only the folders on the command line are searched, as with `-nostdlib`.
    no_defaults: bool,
    /// Whether the command line has `-T`, which replaces GNU ld's built-in script. Without `-T`, the built-in script's
    /// folders come before those of other scripts.
    has_main_script: bool,
    /// Whether the command line has ld64's `-search_dylibs_first`.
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
                let listed = if search.no_defaults { OsString::new() } else { env::var_os("LIB").unwrap_or_default() };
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

    /// Adds the folder of a script's `SEARCH_DIR`.
    pub(super) fn add_dir(&mut self, dir: &Path) {
        if !self.no_defaults {
            self.script_dirs.push(self.with_sysroot(dir));
        }
    }

    /// Returns the existing files that `-lNAME` could mean, best first.
    pub(super) fn library(&self, name: &OsStr, only_static: bool) -> impl Iterator<Item = PathBuf> {
        let patterns: &[&str] = match (self.flavor, self.linker.is_mingw, only_static) {
            (Flavor::Darwin, ..) if name.as_encoded_bytes().ends_with(b".o") => &["*"],
            (Flavor::Darwin, _, false) => &["lib*.tbd", "lib*.dylib", "lib*.so", "lib*.a"],
            (_, true, false) => &["lib*.dll.a", "*.dll.a", "lib*.a", "*.lib", "lib*.lib", "lib*.dll", "*.dll"],
            (_, true, true) => &["lib*.a", "*.lib", "lib*.lib"],
            (_, false, _) => elf_patterns(only_static),
        };
        let mut names = file_names(name, patterns);
        // With `-search_dylibs_first`, the last name, which is the archive's, is tried only after all folders.
        let second_round = names.split_off(names.len() - usize::from(self.dylibs_first));
        self.in_dirs(names).chain(self.in_dirs(second_round))
    }

    /// Finds the file of `-framework NAME[,SUFFIX]`.
    pub(super) fn framework(&self, name: &OsStr) -> Option<PathBuf> {
        let bytes = name.as_encoded_bytes();
        let (name, suffix) = bytes.split_once_str(",").unwrap_or((bytes, b""));
        let names = [suffix, b".tbd", b""].map(|end| os_string(&[name, b".framework/", name, end].concat()));
        let names = names[usize::from(suffix.is_empty())..].to_vec();
        existing(&self.framework_dirs, names).next()
    }

    /// Finds a file that the command line names.
    pub(super) fn file(&self, path: &Path) -> Option<PathBuf> {
        match self.flavor {
            Flavor::Gnu => Some(self.with_sysroot(path)).filter(|path| path.is_file()),
            Flavor::Msvc => {
                self.here_or_in_dirs(path).or_else(|| self.here_or_in_dirs(&with_default_extension(path, "obj")))
            }
            Flavor::Darwin => {
                let is_rerooted = path.is_absolute() && path.extension().is_none_or(|extension| extension != "o");
                let sysroots = if is_rerooted { &self.sysroots[..] } else { &[] };
                let rerooted = sysroots.iter().map(|root| under(root, path));
                let with_stubs = |path: PathBuf| [path.with_extension("tbd"), path];
                rerooted.flat_map(with_stubs).chain([path.to_owned()]).find(|path| path.is_file())
            }
        }
    }

    /// Finds a file that `INPUT` or `GROUP` names in `script`.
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
            (Some(beside), Some(searched))
                if beside != searched && matches!(self.linker.kind(), LinkerKind::Mold(1, _)) =>
            {
                Some(searched)
            }
            (beside, searched) => beside.or(searched),
        }
    }

    /// Finds a file in the current folder, or else in the library folders.
    pub(super) fn here_or_in_dirs(&self, path: &Path) -> Option<PathBuf> {
        if path.is_file() { Some(path.to_owned()) } else { self.in_dirs(vec![path.into()]).next() }
    }

    /// Returns the files with one of `names` in the library folders. The search is lazy, because the linker must be run
    /// to learn its default folders, and they are needed only after those on the command line.
    fn in_dirs(&self, names: Vec<OsString>) -> impl Iterator<Item = PathBuf> {
        let uses_default_dirs = self.flavor == Flavor::Gnu && !self.no_defaults && !names.is_empty();
        let (early, late) = self.script_dirs.split_at(if self.has_main_script { self.script_dirs.len() } else { 0 });
        let default_dirs = move || if uses_default_dirs { self.linker.default_dirs() } else { &[] };
        let defaults = iter::once_with(default_dirs).flatten();
        let named = self.line_dirs.iter().chain(early).cloned();
        let dirs = named.chain(defaults.map(|dir| self.with_sysroot(dir))).chain(late.iter().cloned());
        existing(dirs, names)
    }

    /// Replaces a leading `=` or `$SYSROOT` in `path` with the sysroot.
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

    /// Returns the folders that a Mach-O linker searches: the `named` ones, and then the `defaults`. An absolute
    /// folder is looked for under each `-syslibroot`, and is used as it is only if no root has it.
    fn darwin_dirs(&self, named: &[PathBuf], defaults: [&str; 2]) -> Vec<PathBuf> {
        let mut dirs = Vec::new();
        for dir in named {
            let count_before = dirs.len();
            if dir.is_absolute() {
                dirs.extend(self.sysroots.iter().map(|root| under(root, dir)).filter(|rooted| rooted.is_dir()));
            }
            if dirs.len() == count_before {
                dirs.push(dir.clone());
            }
        }
        if self.no_defaults {
            return dirs;
        }
        for dir in defaults.map(Path::new) {
            if self.sysroots.is_empty() {
                dirs.push(dir.to_owned());
            } else {
                dirs.extend(self.sysroots.iter().map(|root| under(root, dir)));
            }
        }
        dirs
    }
}

/// Returns the files that an ELF linker's `-lNAME` could mean in `dirs` alone, best first.
pub(crate) fn find_library(name: &OsStr, dirs: &[PathBuf], only_static: bool) -> impl Iterator<Item = PathBuf> {
    existing(dirs, file_names(name, elf_patterns(only_static)))
}

fn elf_patterns(only_static: bool) -> &'static [&'static str] {
    if only_static { &["lib*.a"] } else { &["lib*.so", "lib*.a"] }
}

/// Returns the file names to try for `-lNAME`, by putting NAME for the `*` of each pattern. `-l:FILE` means exactly
/// FILE.
fn file_names(name: &OsStr, patterns: &[&str]) -> Vec<OsString> {
    match name.as_encoded_bytes() {
        [b':', exact @ ..] => vec![os_string(exact)],
        name => patterns.iter().map(|pattern| os_string(&pattern.as_bytes().replace("*", name))).collect(),
    }
}

/// Returns the files in `dirs` that have one of `names`. Every name is tried in one folder before the next folder.
fn existing(dirs: impl IntoIterator<Item: AsRef<Path>>, names: Vec<OsString>) -> impl Iterator<Item = PathBuf> {
    let in_dir = move |dir: &Path| names.iter().map(|name| dir.join(name)).collect::<Vec<_>>();
    dirs.into_iter().flat_map(move |dir| in_dir(dir.as_ref())).filter(|path| path.is_file())
}

/// Returns `path` as it lies under the sysroot `root`. An empty root changes nothing.
fn under(root: &Path, path: &Path) -> PathBuf {
    if root.as_os_str().is_empty() { path.to_owned() } else { root.join(path.strip_prefix("/").unwrap_or(path)) }
}

pub(super) fn with_default_extension(path: &Path, extension: &str) -> PathBuf {
    if path.extension().is_some() { path.to_owned() } else { path.with_extension(extension) }
}
