//! Asks a linker which files it loads, and tells its answer from the rest of what it prints.
//!
//! | Linker | Asked with | An object, and a member |
//! |---|---|---|
//! | GNU ld | `--trace --trace` | `a.o`, `(lib.a)m.o` |
//! | gold, ld.lld | `--trace` | `a.o`, `lib.a(m.o)` |
//! | mold | `--trace` | `trace: a.o`, `trace: lib.a(m.o)` |
//! | ld64.lld | `-t` | `a.o`, `lib.a(m.o)` |
//! | lld-link | `/verbose` | `lld-link: Reading a.o`, `lld-link: Reading lib.a(m.o)` with no folders, on standard error |
//!
//! A name does not always show whether a member is loaded. An archive may have several members of one name, and mold
//! lists every member that it reads, loaded or not. In these cases the linker is asked to trace a symbol that only this
//! member defines, its *traced symbol*. It then prints `lib.a(m.o): definition of SYMBOL` if it loads the member.
//!
//! fatlink takes device code from the objects that it predicts the linker will load, and checks the prediction against
//! this answer, the *report*. The caller adds `TraceRequest::args` to the linker's command line, and gives the output
//! to `TraceRequest::read`. A *mention* is a file or member that the report names.

mod syntax;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use foldhash::HashMap;

use self::syntax::{TraceLine, TraceSyntax};
use super::{
    LinkerProgram,
    line::{Flavor, LinkLine},
    model::{LinkerKind, ObjectId},
};
use crate::base::sys::{files::os_string, process::CapturedStreams};

/// A file or a member, as the linker has spelled it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TracedFile {
    pub(crate) path: PathBuf,
    pub(crate) member: Option<Vec<u8>>,
}

/// What a linker has said about its inputs.
#[derive(Default)]
pub(crate) struct LoadReport<'a> {
    /// The files and members that the linker has named, in the order in which it took them.
    pub(super) mentions: Vec<TracedFile>,
    /// The definitions of traced symbols, whose names may be demangled.
    pub(super) definitions: Vec<(TracedFile, Vec<u8>)>,
    /// The symbol that was traced for each object that has one.
    pub(super) traced_symbols: HashMap<ObjectId, &'a [u8]>,
}

impl LoadReport<'_> {
    /// Whether the linker has named no file, as when it stopped early or a wrapper script swallowed its output.
    pub(crate) fn is_empty(&self) -> bool {
        self.mentions.is_empty()
    }

    /// Returns the paths in the report, of which some are repeated.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.mentions.iter().map(|mention| mention.path.as_path())
    }

    /// Replaces each mention of an edited copy, which the linker was given, with a mention of its original.
    pub(crate) fn restore_originals<'p>(&mut self, original_of: impl Fn(&Path) -> Option<&'p Path>) {
        for mention in self.mentions.iter_mut().chain(self.definitions.iter_mut().map(|(mention, _)| mention)) {
            if let Some(original) = original_of(&mention.path) {
                mention.path = original.to_owned();
            }
        }
    }
}

/// A request to one run of a linker to trace the files that it loads.
pub(crate) struct TraceRequest<'a> {
    linker: LinkerKind,
    flavor: Flavor,
    traced_symbols: Vec<(ObjectId, &'a [u8])>,
    /// Whether the user's own options ask for the lines about files.
    user_traces_files: bool,
    /// Whether the user's own options ask for the lines about members.
    user_traces_members: bool,
    /// Whether the user's own options ask for lines about symbols.
    user_traces_symbols: bool,
    /// Whether the linker can be asked to trace symbols. GNU ld cannot under `--fatal-warnings`, because it counts each
    /// line about a traced symbol as a warning.
    can_trace_symbols: bool,
}

impl<'a> TraceRequest<'a> {
    /// Makes the request for a link. Returns `None` if the linker cannot report what it loads.
    pub(crate) fn new(program: &LinkerProgram, line: &LinkLine) -> Option<Self> {
        if !program.can_report() {
            return None;
        }
        let linker = program.kind();
        let requests = requests_for_a_trace(linker, line);
        let can_trace_symbols = match linker {
            LinkerKind::Bfd | LinkerKind::MinGwBfd => !line.fatal_warnings(),
            other => matches!(other, LinkerKind::Gold | LinkerKind::Lld | LinkerKind::Mold(..)),
        };
        Some(Self {
            linker,
            flavor: line.flavor(),
            traced_symbols: Vec::new(),
            user_traces_files: requests >= 1,
            user_traces_members: requests >= if linker.is_gnu_ld() { 2 } else { 1 },
            user_traces_symbols: line.has_flag("trace-symbol"),
            can_trace_symbols,
        })
    }

    /// Adds the traced symbols that `choose` gives, if the linker can trace them.
    pub(crate) fn with_traced_symbols(mut self, choose: impl FnOnce() -> Vec<(ObjectId, &'a [u8])>) -> Self {
        if self.can_trace_symbols {
            self.traced_symbols = choose();
        }
        self
    }

    /// Returns the options that make the linker report.
    pub(crate) fn args(&self) -> Vec<OsString> {
        let options: &[&str] = match (self.linker, self.flavor) {
            (LinkerKind::LldLink, Flavor::Msvc) => &["/verbose"],
            (LinkerKind::LldLink, _) => &["-Xlink=-verbose"],
            (LinkerKind::Ld64Lld, _) => &["-t"],
            // GNU ld lists members only when it is asked twice.
            (LinkerKind::Bfd | LinkerKind::MinGwBfd, _) => &["--trace", "--trace"],
            _ => &["--trace"],
        };
        let traced_symbols = self.traced_symbols.iter().flat_map(|(_, symbol)| ["-y".into(), os_string(symbol)]);
        options.iter().map(OsString::from).chain(traced_symbols).collect()
    }

    /// Returns the environment variable, with its value, that keeps GNU's linkers from translating the lines about
    /// traced symbols. None is needed if no symbol is traced.
    pub(crate) fn language(&self) -> Option<(&'static str, &'static str)> {
        let translates = self.linker.is_gnu_ld() || self.linker == LinkerKind::Gold;
        (translates && !self.traced_symbols.is_empty()).then_some(("LANGUAGE", "C"))
    }

    /// Whether some of the answer comes on standard error.
    pub(crate) fn needs_standard_error(&self) -> bool {
        self.linker == LinkerKind::LldLink || !self.traced_symbols.is_empty()
    }

    /// Takes the report out of what the linker has printed. What stays in `printed` is what the user would have seen
    /// without this request.
    pub(crate) fn read(&self, printed: &mut CapturedStreams, is_file: impl FnMut(&Path) -> bool) -> LoadReport<'a> {
        let mut report =
            LoadReport { traced_symbols: self.traced_symbols.iter().copied().collect(), ..LoadReport::default() };
        let mut syntax = TraceSyntax::new(self.linker, !self.traced_symbols.is_empty(), is_file);
        for (text, is_standard_error) in [(&mut printed.output, false), (&mut printed.errors, true)] {
            let mut users_text = Vec::new();
            for (line, meaning) in syntax.lines(text, is_standard_error) {
                let is_for_user = match meaning {
                    TraceLine::Other => true,
                    TraceLine::File(mention) => {
                        let is_member = mention.as_ref().is_some_and(|mention| mention.member.is_some());
                        report.mentions.extend(mention);
                        if is_member { self.user_traces_members } else { self.user_traces_files }
                    }
                    TraceLine::Symbol(definition) => {
                        report.definitions.extend(definition);
                        self.user_traces_symbols
                    }
                };
                if is_for_user {
                    users_text.extend_from_slice(line);
                }
            }
            *text = users_text;
        }
        report
    }
}

impl LinkerKind {
    fn is_gnu_ld(self) -> bool {
        matches!(self, Self::Bfd | Self::MinGwBfd)
    }
}

/// Counts how often the user's own line asks for the trace of files. GNU ld's `--verbose` counts as asking twice.
fn requests_for_a_trace(linker: LinkerKind, line: &LinkLine) -> usize {
    let count = |spellings: &[&str]| {
        let is_request = |arg: &&OsString| spellings.iter().any(|spelling| arg.eq_ignore_ascii_case(spelling));
        line.args().iter().filter(is_request).count()
    };
    let short_requests = line.args().iter().filter(|arg| *arg == "-t").count();
    match (linker, line.flavor()) {
        (LinkerKind::LldLink, Flavor::Msvc) => count(&["/verbose", "-verbose"]),
        (LinkerKind::LldLink, _) => count(&["--verbose", "-verbose", "-Xlink=-verbose"]),
        _ if linker.is_gnu_ld() && line.has_flag("verbose") => 2,
        _ => short_requests + count(&["--trace", "-trace"]),
    }
}

/// Reads any text as each linker's report, for the fuzzer.
#[cfg(any(fuzzing, test))]
pub(crate) fn read_as_every_linker(text: &[u8]) -> usize {
    let linkers = [
        LinkerKind::Bfd,
        LinkerKind::Gold,
        LinkerKind::Lld,
        LinkerKind::Mold(2, 0),
        LinkerKind::LldLink,
        LinkerKind::Ld64Lld,
    ];
    let count = |linker| {
        let mut syntax = TraceSyntax::new(linker, true, |path: &Path| path.extension().is_some());
        syntax.lines(text, false).len() + syntax.lines(text, true).len()
    };
    linkers.into_iter().map(count).sum()
}
