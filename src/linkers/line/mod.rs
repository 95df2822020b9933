//! The host linker's command line. A `LinkLine` keeps the original words, so that they can be passed on, and lists what
//! they ask for as `Directive`s, which are the same for every linker's syntax.

mod darwin;
mod dependencies;
mod gnu;
pub(crate) mod msvc;
pub(crate) mod options;
mod quoting;
pub(crate) mod script;

use std::{
    ffi::{OsStr, OsString},
    ops::Range,
    path::{Path, PathBuf},
};

use self::options::{Dialect, Opt, OptionValueKind};
pub(crate) use self::{
    dependencies::edit_dependency_file,
    quoting::{Quoting, decode_text, response_file},
};
use crate::base::sys::files::os_string;

/// The syntax of a linker's command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavor {
    /// GNU ld, gold, ld.lld and mold, for ELF and for MinGW.
    Gnu,
    /// link.exe and lld-link.
    Msvc,
    /// Apple's ld and ld64.lld.
    Darwin,
}

impl Flavor {
    /// Tells the syntax from the linker's name, or else from options that only one kind of linker has.
    pub(crate) fn guess(linker: &Path, words: &[OsString]) -> Self {
        let name = linker.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let name = name.trim_end_matches(".exe");
        let driver = match words {
            [first, name, ..] if first == "-flavor" => name.to_str(),
            _ => None,
        };
        let has = |is_telltale: fn(&[u8]) -> bool| words.iter().any(|word| is_telltale(word.as_encoded_bytes()));
        if name == "link" || name.contains("lld-link") || driver == Some("link") {
            Self::Msvc
        } else if name.contains("ld64")
            || name.contains("-darwin")
            || driver == Some("darwin")
            || has(darwin::is_telltale)
        {
            Self::Darwin
        } else if has(msvc::is_telltale) {
            Self::Msvc
        } else {
            Self::Gnu
        }
    }

    /// Whether the word after this one is its value.
    pub(crate) fn takes_value(self, word: &OsString) -> bool {
        match self {
            Self::Gnu => {
                Opt::first(std::slice::from_ref(word), Dialect::Host).is_some_and(|option| option.lacks_value())
            }
            Self::Msvc => word == "-flavor",
            Self::Darwin => darwin::value_count(word.as_encoded_bytes()) > 0,
        }
    }
}

/// One thing that a command line or a linker script asks for. Whatever has no bearing on the inputs is left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Directive {
    File(PathBuf),
    /// `-lNAME` names a library to search for.
    Library(OsString),
    /// `-T` names a script that replaces the linker's built-in one.
    Script(PathBuf),
    /// A script's `INCLUDE` names another script.
    Include(PathBuf),
    /// A script's `STARTUP`: the file that is linked before all others.
    Startup(PathBuf),
    /// A file that lends its symbols and nothing else.
    JustSymbols(PathBuf),
    /// `-force_load` and `/wholearchive:` name an archive whose members are all loaded.
    WholeFile(PathBuf),
    /// `-filelist`: a file of input paths, and the folder that they are relative to.
    FileList(PathBuf, PathBuf),
    Framework(OsString),
    /// `/defaultlib:` names a library that is searched after the files on the line.
    DefaultLibrary(OsString),
    /// `/nodefaultlib`, for one library or for all.
    NoDefaultLibrary(Option<OsString>),
    /// `/def:` names a module-definition file, which lists exports.
    ModuleDefinition(PathBuf),
    /// lld's `--remap-inputs=GLOB=FILE`.
    Remap(String, PathBuf),
    /// A file with one `GLOB=FILE` on each line.
    RemapList(PathBuf),
    SearchDir(PathBuf),
    FrameworkDir(PathBuf),
    Sysroot(PathBuf),
    /// `-nostdlib`, `-Z` and `/lldignoreenv`: only folders named on the line are searched.
    NoDefaultDirs,
    /// Mach-O: every folder is searched for a dynamic library before any for a static one.
    DylibsFirst,
    /// `-Bstatic` and `-Bdynamic` say whether the following `-l` options find only archives.
    Static(bool),
    WholeArchive(bool),
    AsNeeded(bool),
    /// `-b binary`: the files that follow are data.
    Binary(bool),
    PushState,
    PopState,
    StartGroup,
    EndGroup,
    StartLib,
    EndLib,
    /// `-all_load` and a bare `/wholearchive`, which hold for the whole line.
    AllLoad,
    /// `-ObjC` loads every member that has Objective-C code.
    LoadObjectiveC,
    /// lld's `--fortran-common`: a member's definition replaces a common symbol.
    FortranCommon(bool),
    /// lld's `--dependent-libraries`: objects may name libraries.
    DependentLibraries(bool),
    /// A symbol that the linker must look for, as with `--require-defined`, `/include:` or a script's `EXTERN`.
    Undefined(Vec<u8>),
    /// GNU's `-u` and lld-link's `/includeoptional:`, for which it is no error to find nothing.
    Wanted(Vec<u8>),
    UndefinedGlob(String),
    /// `/export:` names a symbol that the output exports.
    Export(Vec<u8>),
    Entry(Vec<u8>),
    NoEntry,
    Wrap(Vec<u8>),
    /// `/alternatename:NAME=FALLBACK`.
    Alternate(Vec<u8>, Vec<u8>),
    Assign(Assignment),
    /// `-m` of a GNU linker, `-arch` of ld64.
    Emulation(String),
    /// A script's `OUTPUT_FORMAT`.
    OutputFormat(String),
    Output(PathBuf),
    Relocatable,
    Shared,
    FatalWarnings(bool),
    /// `--version`, `--help`: the linker answers and links nothing.
    Question,
}

/// `--defsym`, or `NAME = EXPRESSION;` in a script.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Assignment {
    pub(crate) name: Vec<u8>,
    /// The symbols in the expression.
    pub(crate) uses: Vec<Vec<u8>>,
    /// `PROVIDE`: it counts only if something needs the name and nothing else defines it.
    pub(crate) provide: bool,
}

/// A directive and the words that it was read from.
#[derive(Clone, Debug)]
struct Argument {
    words: Range<usize>,
    directive: Directive,
}

/// A linker's command line, without the linker's own name.
#[derive(Clone, Debug)]
pub(crate) struct LinkLine {
    flavor: Flavor,
    words: Vec<OsString>,
    arguments: Vec<Argument>,
}

impl LinkLine {
    /// Reads a line whose response files are expanded. Mistakes in it are left for the linker to report.
    pub(crate) fn new(words: Vec<OsString>, flavor: Flavor) -> Self {
        let mut arguments = Vec::new();
        let mut start = flavor_word_count(&words);
        while start < words.len() {
            let (count, directives) = match flavor {
                Flavor::Gnu => gnu::read(&words[start..]),
                Flavor::Msvc => (1, msvc::read(words[start].as_encoded_bytes())),
                Flavor::Darwin => darwin::read(&words[start..]),
            };
            let end = words.len().min(start + count);
            arguments.extend(directives.into_iter().map(|directive| Argument { words: start..end, directive }));
            start = end;
        }
        Self { flavor, words, arguments }
    }

    pub(crate) fn flavor(&self) -> Flavor {
        self.flavor
    }

    pub(crate) fn words(&self) -> &[OsString] {
        &self.words
    }

    /// Returns the value of each use of the option that has this name in `options.rs`. Only GNU-style lines have any.
    pub(crate) fn values(&self, name: &str) -> Vec<OsString> {
        let words = if self.flavor == Flavor::Gnu { &self.words[..] } else { &[] };
        options::split(words, Dialect::Host).filter_map(|option| option.value_if(name)).collect()
    }

    pub(crate) fn directives(&self) -> impl DoubleEndedIterator<Item = &Directive> {
        self.arguments.iter().map(|argument| &argument.directive)
    }

    pub(crate) fn has(&self, wanted: &Directive) -> bool {
        self.directives().any(|directive| directive == wanted)
    }

    /// Returns what `pick` makes of the last directive that it accepts, since the last of two options wins.
    pub(crate) fn last<'l, T>(&'l self, pick: impl FnMut(&'l Directive) -> Option<T>) -> Option<T> {
        self.directives().rev().find_map(pick)
    }

    pub(crate) fn has_flag(&self, name: &str) -> bool {
        self.flavor == Flavor::Gnu && options::split(&self.words, Dialect::Host).any(|option| option.name == Some(name))
    }

    pub(crate) fn emulation(&self) -> Option<&str> {
        self.last(|directive| if let Directive::Emulation(name) = directive { Some(name.as_str()) } else { None })
    }

    /// Whether a linker with GNU's syntax is asked for a Windows program.
    pub(crate) fn is_mingw(&self) -> bool {
        self.flavor == Flavor::Gnu && self.emulation().is_some_and(|name| name.ends_with("pe") || name.ends_with("pep"))
    }

    /// The file that the linker writes.
    pub(crate) fn output(&self) -> PathBuf {
        let named = self.last(|directive| if let Directive::Output(path) = directive { Some(path) } else { None });
        named.cloned().unwrap_or_else(|| match self.flavor {
            Flavor::Msvc => {
                let first = self.directives().find_map(|directive| match directive {
                    Directive::File(path) => path.file_name(),
                    _ => None,
                });
                Path::new(first.unwrap_or("a".as_ref())).with_extension(if self.shared() { "dll" } else { "exe" })
            }
            _ if self.is_mingw() => "a.exe".into(),
            _ => "a.out".into(),
        })
    }

    pub(crate) fn relocatable(&self) -> bool {
        self.has(&Directive::Relocatable)
    }

    pub(crate) fn shared(&self) -> bool {
        self.has(&Directive::Shared)
    }

    /// Whether `-lNAME` at the end of the line would find archives only.
    pub(crate) fn is_static(&self) -> bool {
        let mut only_static = false;
        let mut saved = Vec::new();
        for directive in self.directives() {
            match directive {
                Directive::Static(on) => only_static = *on,
                Directive::PushState => saved.push(only_static),
                Directive::PopState => only_static = saved.pop().unwrap_or(only_static),
                _ => {}
            }
        }
        only_static
    }

    pub(crate) fn fatal_warnings(&self) -> bool {
        self.last(|directive| if let Directive::FatalWarnings(on) = directive { Some(*on) } else { None }) == Some(true)
    }

    pub(crate) fn dependency_file(&self) -> Option<PathBuf> {
        self.values("dependency-file").pop().map(PathBuf::from)
    }

    /// Whether the linker will print something, such as its version, and link nothing.
    pub(crate) fn only_asks(&self) -> bool {
        use Directive::*;
        let is_input = |directive: &Directive| {
            matches!(
                directive,
                File(_) | Library(_) | Script(_) | WholeFile(_) | FileList(..) | Framework(_) | DefaultLibrary(_)
            )
        };
        self.has(&Question) || !self.directives().any(is_input)
    }

    /// The folders of `-L` or `/libpath:`, as written.
    pub(crate) fn search_dirs(&self) -> Vec<PathBuf> {
        let dir =
            |directive: &Directive| if let Directive::SearchDir(dir) = directive { Some(dir.clone()) } else { None };
        self.directives().filter_map(dir).collect()
    }

    /// The line without the options that make the linker write other files than its output. Only GNU-style lines
    /// change.
    pub(crate) fn without_side_outputs(&self) -> Self {
        if self.flavor != Flavor::Gnu {
            return self.clone();
        }
        let (head, tail) = self.words.split_at(flavor_word_count(&self.words));
        let writes_aside = |option: &Opt<'_>| {
            option.row.is_some_and(|row| row.value == OptionValueKind::Written && row.name != "output")
        };
        let kept =
            options::split(tail, Dialect::Host).filter(|option| !writes_aside(option)).flat_map(|option| option.words);
        Self::new(head.iter().chain(kept).cloned().collect(), self.flavor)
    }

    /// Returns the words with `last_words` at the end, and with `first_objects` ahead of every input and of every
    /// option that changes how inputs are read.
    pub(crate) fn with_additions(&self, first_objects: &[PathBuf], last_words: &[OsString]) -> Vec<OsString> {
        let (head, tail) = self.words.split_at(flavor_word_count(&self.words));
        let objects: Vec<OsString> = first_objects.iter().map(|path| as_input(path)).collect();
        // Without `/out:`, a Windows linker names the output after its first input, so the objects go last. No option
        // changes how it reads them there.
        if self.flavor == Flavor::Msvc && !self.directives().any(|directive| matches!(directive, Directive::Output(_)))
        {
            return [head, tail, &objects, last_words].concat();
        }
        [head, &objects, tail, last_words].concat()
    }

    /// The line with options that make the linker look for these symbols.
    pub(crate) fn with_undefined(&self, symbols: &[Vec<u8>]) -> Self {
        let spell = |symbol: &Vec<u8>| match self.flavor {
            Flavor::Msvc => vec![os_string(&[b"/include:", &symbol[..]].concat())],
            Flavor::Gnu | Flavor::Darwin => vec!["-u".into(), os_string(symbol)],
        };
        Self::new(self.with_additions(&[], &symbols.iter().flat_map(spell).collect::<Vec<_>>()), self.flavor)
    }

    pub(crate) fn with_output(&self, path: &Path) -> Self {
        let mut words = self.rewritten(|directive| matches!(directive, Directive::Output(_)).then(Vec::new)).words;
        if self.flavor == Flavor::Msvc {
            words.push([OsStr::new("/out:"), path.as_os_str()].into_iter().collect());
        } else {
            words.extend(["-o".into(), path.into()]);
        }
        Self::new(words, self.flavor)
    }

    /// Returns the line with each argument replaced by the words that `replacement` gives for its directive, if any.
    pub(crate) fn rewritten(&self, replacement: impl Fn(&Directive) -> Option<Vec<OsString>>) -> Self {
        let mut words = Vec::new();
        let mut copied = 0;
        for argument in &self.arguments {
            // One argument can give several directives, and is replaced only once.
            if let Some(new) = replacement(&argument.directive)
                && argument.words.start >= copied
            {
                words.extend(self.words[copied..argument.words.start].iter().cloned().chain(new));
                copied = argument.words.end;
            }
        }
        words.extend_from_slice(&self.words[copied..]);
        Self::new(words, self.flavor)
    }
}

/// Returns a linker's words with `options` ahead of all others, where no option that lacks its value can swallow them.
pub(crate) fn with_options_first(words: &[OsString], options: &[OsString]) -> Vec<OsString> {
    let (head, tail) = words.split_at(flavor_word_count(words));
    [head, options, tail].concat()
}

/// Returns how many words a leading `-flavor NAME` takes. They must stay first, since lld accepts them only there.
fn flavor_word_count(words: &[OsString]) -> usize {
    if words.len() >= 2 && words[0] == "-flavor" { 2 } else { 0 }
}

/// Spells the path so that no linker takes it for an option or a response file.
fn as_input(path: &Path) -> OsString {
    match path.as_os_str().as_encoded_bytes() {
        [b'-' | b'@' | b'=', ..] => Path::new(".").join(path).into(),
        _ => path.into(),
    }
}

fn path(bytes: &[u8]) -> PathBuf {
    os_string(bytes).into()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Whether `name` is one of the space-separated words of `table`.
fn is_listed(table: &str, name: &[u8]) -> bool {
    table.split_ascii_whitespace().any(|entry| entry.as_bytes() == name)
}
