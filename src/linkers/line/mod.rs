//! The host linker's command line. A `LinkLine` keeps the original arguments, so that they can be passed on, and lists
//! what they ask for as `Directive`s, which are the same for every linker's syntax.
//!
//! The *host linker* is the ordinary one that links the CPU code, and a *line* is its command line. fatlink is run with
//! that line. It reads the directives to predict which objects the linker loads, and edits the line before passing it
//! on.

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

use self::options::{Dialect, OptionValueKind, ParsedOption};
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
    pub(crate) fn guess(linker: &Path, args: &[OsString]) -> Self {
        let name = linker.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let name = name.trim_end_matches(".exe");
        let driver = match args {
            [first, name, ..] if first == "-flavor" => name.to_str(),
            _ => None,
        };
        let has = |is_distinctive_option: fn(&[u8]) -> bool| {
            args.iter().any(|arg| is_distinctive_option(arg.as_encoded_bytes()))
        };
        if name == "link" || name.contains("lld-link") || driver == Some("link") {
            Self::Msvc
        } else if name.contains("ld64")
            || name.contains("-darwin")
            || driver == Some("darwin")
            || has(darwin::is_distinctive_option)
        {
            Self::Darwin
        } else if has(msvc::is_distinctive_option) {
            Self::Msvc
        } else {
            Self::Gnu
        }
    }

    /// Whether the argument after this one is its value.
    pub(crate) fn takes_value(self, arg: &OsString) -> bool {
        match self {
            Self::Gnu => {
                ParsedOption::first(std::slice::from_ref(arg), Dialect::Host).is_some_and(|option| option.lacks_value())
            }
            Self::Msvc => arg == "-flavor",
            Self::Darwin => darwin::value_count(arg.as_encoded_bytes()) > 0,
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
    /// `/defaultlib:` names a library that is searched after the files on the command line.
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
    /// `-nostdlib`, `-Z` and `/lldignoreenv`: only folders named on the command line are searched.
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
    PrintInfo,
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

/// A directive, with the range of the arguments that it was read from.
#[derive(Clone, Debug)]
struct PlacedDirective {
    span: Range<usize>,
    directive: Directive,
}

/// A linker's command line, without the linker's own name.
#[derive(Clone, Debug)]
pub(crate) struct LinkLine {
    flavor: Flavor,
    args: Vec<OsString>,
    directives: Vec<PlacedDirective>,
}

impl LinkLine {
    /// Reads a line whose response files are expanded. Mistakes in it are left for the linker to report.
    pub(crate) fn new(args: Vec<OsString>, flavor: Flavor) -> Self {
        let mut directives = Vec::new();
        let mut start = flavor_arg_count(&args);
        while start < args.len() {
            let (count, parsed) = match flavor {
                Flavor::Gnu => gnu::read(&args[start..]),
                Flavor::Msvc => (1, msvc::read(args[start].as_encoded_bytes())),
                Flavor::Darwin => darwin::read(&args[start..]),
            };
            let end = args.len().min(start + count);
            directives.extend(parsed.into_iter().map(|directive| PlacedDirective { span: start..end, directive }));
            start = end;
        }
        Self { flavor, args, directives }
    }

    pub(crate) fn flavor(&self) -> Flavor {
        self.flavor
    }

    pub(crate) fn args(&self) -> &[OsString] {
        &self.args
    }

    /// Returns the value of each use of the option that has this name in `options.rs`. Only GNU-style lines have any.
    pub(crate) fn values(&self, name: &str) -> Vec<OsString> {
        let args = if self.flavor == Flavor::Gnu { &self.args[..] } else { &[] };
        options::split(args, Dialect::Host).filter_map(|option| option.value_if(name)).collect()
    }

    pub(crate) fn directives(&self) -> impl DoubleEndedIterator<Item = &Directive> {
        self.directives.iter().map(|placed| &placed.directive)
    }

    pub(crate) fn has(&self, wanted: &Directive) -> bool {
        self.directives().any(|directive| directive == wanted)
    }

    /// Returns what `pick` makes of the last directive that it accepts, since the last of two options wins.
    pub(crate) fn last<'l, T>(&'l self, pick: impl FnMut(&'l Directive) -> Option<T>) -> Option<T> {
        self.directives().rev().find_map(pick)
    }

    /// Whether a GNU-style line has the option with this name in `options.rs`.
    pub(crate) fn has_flag(&self, name: &str) -> bool {
        self.flavor == Flavor::Gnu && options::split(&self.args, Dialect::Host).any(|option| option.name == Some(name))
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

    /// Whether `-lNAME` at the end of the command line would find archives only.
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
    pub(crate) fn only_prints_info(&self) -> bool {
        use Directive::*;
        let is_input = |directive: &Directive| {
            matches!(
                directive,
                File(_) | Library(_) | Script(_) | WholeFile(_) | FileList(..) | Framework(_) | DefaultLibrary(_)
            )
        };
        self.has(&PrintInfo) || !self.directives().any(is_input)
    }

    /// The folders of `-L` or `/libpath:`, as written.
    pub(crate) fn search_dirs(&self) -> Vec<PathBuf> {
        let dir =
            |directive: &Directive| if let Directive::SearchDir(dir) = directive { Some(dir.clone()) } else { None };
        self.directives().filter_map(dir).collect()
    }

    /// The command line without the options that make the linker write other files than its output. Only GNU-style
    /// lines change.
    pub(crate) fn without_side_outputs(&self) -> Self {
        if self.flavor != Flavor::Gnu {
            return self.clone();
        }
        let (head, tail) = self.args.split_at(flavor_arg_count(&self.args));
        let writes_aside = |option: &ParsedOption<'_>| {
            option.row.is_some_and(|row| row.value == OptionValueKind::Written && row.name != "output")
        };
        let kept =
            options::split(tail, Dialect::Host).filter(|option| !writes_aside(option)).flat_map(|option| option.args);
        Self::new(head.iter().chain(kept).cloned().collect(), self.flavor)
    }

    /// Returns the arguments with `last_args` at the end, and with `first_objects` ahead of every input and of every
    /// option that changes how inputs are read.
    pub(crate) fn with_additions(&self, first_objects: &[PathBuf], last_args: &[OsString]) -> Vec<OsString> {
        let (head, tail) = self.args.split_at(flavor_arg_count(&self.args));
        let objects: Vec<OsString> = first_objects.iter().map(|path| as_input(path)).collect();
        // Without `/out:`, a Windows linker names the output after its first input, so the objects go last. No option
        // changes how it reads them there.
        if self.flavor == Flavor::Msvc && !self.directives().any(|directive| matches!(directive, Directive::Output(_)))
        {
            return [head, tail, &objects, last_args].concat();
        }
        [head, &objects, tail, last_args].concat()
    }

    /// The command line with options that make the linker look for these symbols.
    pub(crate) fn with_undefined(&self, symbols: &[Vec<u8>]) -> Self {
        let spell = |symbol: &Vec<u8>| match self.flavor {
            Flavor::Msvc => vec![os_string(&[b"/include:", &symbol[..]].concat())],
            Flavor::Gnu | Flavor::Darwin => vec!["-u".into(), os_string(symbol)],
        };
        Self::new(self.with_additions(&[], &symbols.iter().flat_map(spell).collect::<Vec<_>>()), self.flavor)
    }

    pub(crate) fn with_output(&self, path: &Path) -> Self {
        let mut args = self.rewritten(|directive| matches!(directive, Directive::Output(_)).then(Vec::new)).args;
        if self.flavor == Flavor::Msvc {
            args.push([OsStr::new("/out:"), path.as_os_str()].into_iter().collect());
        } else {
            args.extend(["-o".into(), path.into()]);
        }
        Self::new(args, self.flavor)
    }

    /// Returns the command line with the arguments of each directive replaced by those that `replacement` gives for it,
    /// if any.
    pub(crate) fn rewritten(&self, replacement: impl Fn(&Directive) -> Option<Vec<OsString>>) -> Self {
        let mut args = Vec::new();
        let mut copied = 0;
        for placed in &self.directives {
            // One argument can give several directives, and is replaced only once.
            if let Some(new) = replacement(&placed.directive)
                && placed.span.start >= copied
            {
                args.extend(self.args[copied..placed.span.start].iter().cloned().chain(new));
                copied = placed.span.end;
            }
        }
        args.extend_from_slice(&self.args[copied..]);
        Self::new(args, self.flavor)
    }
}

/// Returns a linker's arguments with `options` ahead of all others, where no option that lacks its value can swallow
/// them.
pub(crate) fn with_options_first(args: &[OsString], options: &[OsString]) -> Vec<OsString> {
    let (head, tail) = args.split_at(flavor_arg_count(args));
    [head, options, tail].concat()
}

/// Returns how many arguments a leading `-flavor NAME` takes. They must stay first, since lld accepts them only there.
fn flavor_arg_count(args: &[OsString]) -> usize {
    if args.len() >= 2 && args[0] == "-flavor" { 2 } else { 0 }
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
