//! Finds out which linker a path really is, and which folders it searches by default. Either may mean running the
//! linker, so each is found out only when it is needed.
//!
//! The linker is the *host linker*, the ordinary one that links the program's CPU code. fatlink must predict which
//! archive members it will load, and has a *model*, a simulation, of each known linker for that. A *line* is the
//! linker's command line, and its `Flavor` is its syntax: GNU's, Microsoft's or Apple's.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, OnceLock},
};

use bstr::ByteSlice;

use super::{
    line::{Directive, Flavor, LinkLine, script},
    model::LinkerKind,
};
use crate::base::sys::files::os_string;

/// The output file for a run that only asks the linker a question. A script in front of the linker may add inputs, and
/// the linker would then write or remove `a.out`.
const NO_OUTPUT: &str = if cfg!(windows) { "NUL" } else { "/dev/null" };

/// The host linker's program, as one line runs it. Clones share the facts that have been found out about it.
#[derive(Clone)]
pub(crate) struct LinkerProgram {
    path: PathBuf,
    flavor: Flavor,
    /// The value of `-m`, or of the `-arch` that picks a slice of a universal file.
    pub(super) emulation: Option<String>,
    /// Whether the linker has GNU's syntax but links for Windows.
    pub(super) is_mingw: bool,
    probed: Arc<ProbedFacts>,
}

/// The facts about a linker that are found out on first use.
#[derive(Default)]
struct ProbedFacts {
    /// The ELF linker that the program is or is built from, if it is a known one.
    family: OnceLock<Option<LinkerFamily>>,
    default_dirs: OnceLock<Vec<PathBuf>>,
    sysroot: OnceLock<PathBuf>,
}

/// The project that a linker comes from, whatever system it links for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkerFamily {
    Bfd,
    Gold,
    Lld,
    /// mold, with its major and minor version.
    Mold(u32, u32),
    Wild,
}

impl LinkerProgram {
    pub(crate) fn new(path: &Path, line: &LinkLine) -> Self {
        Self {
            path: path.to_owned(),
            flavor: line.flavor(),
            emulation: line.emulation().map(str::to_owned),
            is_mingw: line.is_mingw() || (line.flavor() == Flavor::Gnu && name_of(path).contains("-mingw")),
            probed: Arc::default(),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the program is lld, for any system and under any name, or a script that starts lld.
    pub(crate) fn is_lld(&self) -> bool {
        self.family() == Some(LinkerFamily::Lld)
    }

    /// Returns the model that forecasts this linker's choices. An unknown linker is taken to follow GNU ld. wild is
    /// modelled as mold, since both ignore the order of archives.
    pub(super) fn kind(&self) -> LinkerKind {
        match (self.flavor, self.family()) {
            (Flavor::Msvc, Some(LinkerFamily::Lld)) => LinkerKind::LldLink,
            (Flavor::Msvc, _) => LinkerKind::LinkExe,
            (Flavor::Darwin, Some(LinkerFamily::Lld)) => LinkerKind::Ld64Lld,
            (Flavor::Darwin, _) => LinkerKind::Ld64,
            (Flavor::Gnu, Some(LinkerFamily::Lld)) if self.is_mingw => LinkerKind::LldLink,
            (Flavor::Gnu, _) if self.is_mingw => LinkerKind::MinGwBfd,
            (Flavor::Gnu, Some(LinkerFamily::Lld)) => LinkerKind::Lld,
            (Flavor::Gnu, Some(LinkerFamily::Gold)) => LinkerKind::Gold,
            (Flavor::Gnu, Some(LinkerFamily::Mold(major, minor))) => LinkerKind::Mold(major, minor),
            (Flavor::Gnu, Some(LinkerFamily::Wild)) => LinkerKind::Mold(2, 0),
            (Flavor::Gnu, Some(LinkerFamily::Bfd) | None) => LinkerKind::Bfd,
        }
    }

    /// Whether the linker is known to list exactly the files that it loads when it is asked to. Apple's ld does not
    /// qualify, because it also lists members that it has only looked at.
    pub(crate) fn can_report(&self) -> bool {
        match self.family() {
            Some(LinkerFamily::Lld) => true,
            Some(LinkerFamily::Bfd | LinkerFamily::Gold | LinkerFamily::Mold(..)) => self.flavor == Flavor::Gnu,
            Some(LinkerFamily::Wild) | None => false,
        }
    }

    /// Identifies the linker. `ld` is often a symbolic link to another linker, or a script, so the name of the real
    /// file is tried first, and then the answer to `--version`. mold is always asked, because its versions differ.
    fn family(&self) -> Option<LinkerFamily> {
        *self.probed.family.get_or_init(|| {
            let real_path = which::which(&self.path).ok().and_then(|path| fs::canonicalize(path).ok());
            let name = name_of(real_path.as_ref().unwrap_or(&self.path));
            let parts: Vec<&str> = name.split(['.', '-']).collect();
            let by_name = [("lld", LinkerFamily::Lld), ("gold", LinkerFamily::Gold), ("bfd", LinkerFamily::Bfd)];
            let named = by_name.into_iter().find(|(part, _)| parts.contains(part));
            named.map(|(_, family)| family).or_else(|| self.family_by_version())
        })
    }

    /// Identifies the linker by its answer to `--version`. Every line is tried, because a script may print lines of its
    /// own first.
    fn family_by_version(&self) -> Option<LinkerFamily> {
        String::from_utf8_lossy(&self.ask(&["--version"])).lines().find_map(|line| {
            let words: Vec<&str> = line.split([' ', '.']).collect();
            match words[..] {
                ["mold", major, minor, ..] => Some(LinkerFamily::Mold(major.parse().ok()?, minor.parse().unwrap_or(0))),
                ["Wild", ..] => Some(LinkerFamily::Wild),
                ["GNU", "gold", ..] => Some(LinkerFamily::Gold),
                ["GNU", "ld", ..] => Some(LinkerFamily::Bfd),
                _ => words.contains(&"LLD").then_some(LinkerFamily::Lld),
            }
        })
    }

    /// Returns the folders that are searched after those on the command line. A leading `=` stands for the sysroot.
    pub(super) fn default_dirs(&self) -> &[PathBuf] {
        self.probed.default_dirs.get_or_init(|| match self.kind() {
            // With `--verbose`, GNU ld prints its built-in script, which has a `SEARCH_DIR` for each folder.
            LinkerKind::Bfd | LinkerKind::MinGwBfd => {
                let emulation = self.emulation.iter().flat_map(|name| ["-m", name]);
                let answer = self.ask(&emulation.chain(["--verbose", "-o", NO_OUTPUT]).collect::<Vec<_>>());
                let commands: Vec<u8> =
                    answer.lines().filter(|line| line.starts_with(b"SEARCH_DIR")).flatten().copied().collect();
                let dir = |directive| if let Directive::SearchDir(dir) = directive { Some(dir) } else { None };
                script::parse(&commands).unwrap_or_default().into_iter().filter_map(dir).collect()
            }
            // gold lists the paths that it tries for a library.
            LinkerKind::Gold => {
                let answer = self.ask(&["--debug=files", "-l:no-such-library", "-o", NO_OUTPUT]);
                let tried = answer
                    .lines()
                    .filter_map(|line| line.split_once_str("Attempt to open ")?.1.rsplit_once_str("/no-such-library "));
                tried.map(|(dir, _)| os_string(&[b"=", dir].concat()).into()).collect()
            }
            _ => Vec::new(),
        })
    }

    /// Returns the sysroot that a cross linker was built with. It is empty for other linkers.
    pub(super) fn sysroot(&self) -> &Path {
        self.probed.sysroot.get_or_init(|| match self.kind() {
            LinkerKind::Bfd | LinkerKind::MinGwBfd => os_string(self.ask(&["--print-sysroot"]).trim_ascii_end()).into(),
            _ => PathBuf::new(),
        })
    }

    /// Runs the linker with these arguments and no input, and returns all that it prints. A failure is no error here: a
    /// linker that refuses counts as unknown, and one that cannot be run is reported by the link itself.
    fn ask(&self, args: &[&str]) -> Vec<u8> {
        let output = Command::new(&self.path).args(args).env("LC_ALL", "C").stdin(Stdio::null()).output();
        output.map(|output| [output.stdout, output.stderr].concat()).unwrap_or_default()
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}
