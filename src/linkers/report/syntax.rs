//! Parses the lines that a linker prints when it traces the files and symbols that it loads.
//!
//! A member is printed as `lib.a(m.o)` or `(lib.a)m.o`. Linkers do not quote names, and names may hold brackets, so a
//! line is cut at the bracket that gives the path of an existing file.
//!
//! `TraceRequest::read` passes in all that the linker printed under `--trace` and `--trace-symbol`, and gets the
//! meaning of each line. A *mention* is a file or archive member that a line names. `LinkerKind::Bfd` is GNU ld.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use super::TracedFile;
use crate::{base::sys::files::os_string, linkers::model::LinkerKind};

/// What a linker prints between a file and a traced symbol that the file defines.
const DEFINITION: &str = ": definition of ";
/// The other things that linkers say about a traced symbol.
const OTHER_USES: [&str; 5] = [
    ": reference to ",
    ": weak reference to ",
    ": lazy definition of ",
    ": shared definition of ",
    ": common definition of ",
];
/// The link map of GNU ld and of gold gives the reason for loading a member in this column. The reason is on the next
/// line if the member's name is too long.
const REASON_COLUMN: usize = 30;
/// The most places at which cutting one line is tried. No real path needs more, and the limit keeps the work linear.
const MAX_SPLITS: usize = 16;

/// What one line of a linker's output means.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum TraceLine {
    /// A line of the trace of files. It names no file if it is about no input, such as a temporary file of LTO.
    File(Option<TracedFile>),
    /// A line about a traced symbol, with the file and the symbol if it tells of a definition.
    Symbol(Option<(TracedFile, Vec<u8>)>),
    /// A line that is no part of the trace, such as a warning.
    Other,
}

/// The parser of one linker's trace.
pub(super) struct TraceSyntax<F> {
    linker: LinkerKind,
    traces_symbols: bool,
    /// Tells whether a path is an existing file.
    is_file: F,
}

impl<F: FnMut(&Path) -> bool> TraceSyntax<F> {
    pub(super) fn new(linker: LinkerKind, traces_symbols: bool, is_file: F) -> Self {
        Self { linker, traces_symbols, is_file }
    }

    /// Returns each line of `text`, with its line end, and what the line means.
    pub(super) fn lines<'t>(&mut self, text: &'t [u8], is_standard_error: bool) -> Vec<(&'t [u8], TraceLine)> {
        let mut lines = text.lines_with_terminator().peekable();
        let mut parsed = Vec::new();
        while let Some(line) = lines.next() {
            let content = line.lines().next().unwrap_or_default();
            let meaning = match self.parse_line(content, is_standard_error) {
                TraceLine::File(Some(mention)) if self.heads_a_map_entry(&mention, lines.peek().copied()) => {
                    TraceLine::Other
                }
                meaning => meaning,
            };
            parsed.push((line, meaning));
        }
        parsed
    }

    /// Whether a line that looks like a traced member really belongs to a link map on standard output. The map starts
    /// with each member and the reason for loading it. If both are on one line, they look like a member with an odd
    /// name.
    fn heads_a_map_entry(&self, mention: &TracedFile, next_line: Option<&[u8]>) -> bool {
        let has_reason = mention.member.as_ref().is_some_and(|name| name.contains_str(")  ") && !is_object_name(name));
        let is_followed_by_reason = next_line.is_some_and(|next| next.starts_with(&[b' '; REASON_COLUMN]));
        matches!(self.linker, LinkerKind::Bfd | LinkerKind::MinGwBfd | LinkerKind::Gold)
            && (has_reason || is_followed_by_reason)
    }

    fn parse_line(&mut self, line: &[u8], is_standard_error: bool) -> TraceLine {
        let as_file = self.line_about_file(line, is_standard_error);
        if !self.traces_symbols || !is_about_a_symbol(line) {
            return as_file;
        }
        // A phrase such as ": definition of " may be part of the path of a file that exists. It is not believed to be
        // part of a member's name, because nothing has shown that the member exists.
        if let TraceLine::File(Some(mention)) = &as_file
            && !mention.member.as_deref().is_some_and(is_about_a_symbol)
        {
            return as_file;
        }
        let definition = line.rsplit_once_str(DEFINITION);
        TraceLine::Symbol(definition.and_then(|(file, symbol)| Some((self.after_prefix(file)?, symbol.to_vec()))))
    }

    fn line_about_file(&mut self, line: &[u8], is_standard_error: bool) -> TraceLine {
        match self.linker {
            LinkerKind::LldLink if is_standard_error => self.verbose_log(line),
            LinkerKind::LldLink => TraceLine::Other,
            _ if is_standard_error => TraceLine::Other,
            LinkerKind::Mold(..) => {
                line.strip_prefix(b"trace: ").map_or(TraceLine::Other, |file| TraceLine::File(self.mention(file)))
            }
            _ => match self.mention(line) {
                Some(mention) => TraceLine::File(Some(mention)),
                None if is_removed_object(line) => TraceLine::File(None),
                None => TraceLine::Other,
            },
        }
    }

    /// Parses a line of lld-link's standard error. Each line of its log starts with its own name, but so do its
    /// warnings and errors, which must reach the user.
    fn verbose_log(&mut self, line: &[u8]) -> TraceLine {
        let is_message = ["warning: ", "error: ", "note: "].iter().any(|label| line.contains_str(label));
        match line.split_once_str(": ") {
            Some((program, entry)) if !is_message && !program.starts_with(b">>>") && !program.starts_with(b" ") => {
                let file = entry.strip_prefix(b"Reading ");
                TraceLine::File(file.and_then(|file| self.mention(file).or_else(|| member_without_folders(file))))
            }
            _ => TraceLine::Other,
        }
    }

    /// Parses the file or member at the end of a text that may start with the linker's name.
    fn after_prefix(&mut self, text: &[u8]) -> Option<TracedFile> {
        let starts = text.find_iter(": ").take(MAX_SPLITS).map(|at| at + ": ".len());
        [0].into_iter().chain(starts).find_map(|start| self.mention(&text[start..]))
    }

    /// Parses `PATH`, `ARCHIVE(MEMBER)` or `(ARCHIVE)MEMBER`, if the path or the archive exists.
    fn mention(&mut self, text: &[u8]) -> Option<TracedFile> {
        let mut existing = |path: &[u8], member: Option<&[u8]>| {
            let path = PathBuf::from(os_string(path));
            (self.is_file)(&path).then(|| TracedFile { path, member: member.map(<[u8]>::to_vec) })
        };
        let archive_first = text.strip_suffix(b")").into_iter().flat_map(|text| splits_at(text, "("));
        let archive_in_brackets = text.strip_prefix(b"(").into_iter().flat_map(|text| splits_at(text, ")"));
        let as_member = archive_first.chain(archive_in_brackets).find_map(|(path, name)| existing(path, Some(name)));
        as_member.or_else(|| existing(text, None))
    }
}

fn is_about_a_symbol(text: &[u8]) -> bool {
    let mut phrases = OTHER_USES.iter().chain([&DEFINITION]);
    text.starts_with(b"trace-symbol: ") || phrases.any(|phrase| text.contains_str(phrase))
}

fn is_object_name(name: &[u8]) -> bool {
    name.ends_with(b".o") || name.ends_with(b".obj")
}

/// Parses a member as lld-link prints it, with only the last components of its archive's path and of its own name.
fn member_without_folders(text: &[u8]) -> Option<TracedFile> {
    let is_archive = |name: &[u8]| [".lib", ".a"].iter().any(|end| name.to_ascii_lowercase().ends_with_str(end));
    let (archive, member) = splits_at(text.strip_suffix(b")")?, "(").min_by_key(|(archive, _)| !is_archive(archive))?;
    Some(TracedFile { path: os_string(archive).into(), member: Some(member.to_vec()) })
}

/// Returns the text before and after each occurrence of a bracket.
fn splits_at<'t>(text: &'t [u8], bracket: &'static str) -> impl Iterator<Item = (&'t [u8], &'t [u8])> {
    text.find_iter(bracket).take(MAX_SPLITS).map(|at| (&text[..at], &text[at + 1..]))
}

/// Whether the line is the path of an object that an LTO plug-in has made, and removed again before the linker ended.
fn is_removed_object(line: &[u8]) -> bool {
    let path = PathBuf::from(os_string(line));
    is_object_name(line) && path.parent().is_some_and(Path::is_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(linker: LinkerKind, text: &str, is_standard_error: bool) -> Vec<String> {
        let is_file = |path: &Path| ["a (1).o", "lib(x).a"].iter().any(|known| path == Path::new(known));
        let shown =
            |TracedFile { path, member }| format!("{} | {}", path.display(), member.unwrap_or_default().as_bstr());
        let describe = |(_, line)| match line {
            TraceLine::File(mention) => mention.map(shown).unwrap_or_default(),
            TraceLine::Symbol(Some((mention, symbol))) => format!("{} defines {}", shown(mention), symbol.as_bstr()),
            TraceLine::Symbol(None) => String::new(),
            TraceLine::Other => "other".to_owned(),
        };
        TraceSyntax::new(linker, true, is_file)
            .lines(text.as_bytes(), is_standard_error)
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn names_with_brackets_are_cut_where_a_file_exists() {
        let text = "a (1).o\r\n(lib(x).a)m(2).o\nlib(x).a(m(2).o)\nMemory region\n";
        assert_eq!(
            read(LinkerKind::Bfd, text, false),
            ["a (1).o | ", "lib(x).a | m(2).o", "lib(x).a | m(2).o", "other"]
        );
    }

    #[test]
    fn messages_and_maps_stay_the_users() {
        let errors = "ld: lib(x).a(m.o): definition of f\nld: a (1).o: multiple definition of `f'\nx: undefined reference to `g'\n";
        assert_eq!(read(LinkerKind::Bfd, errors, true), ["lib(x).a | m.o defines f", "other", "other"]);
        let map = format!("lib(x).a(m.o)\n{:30}a (1).o (f)\n{:30}a (1).o (g)\n", "", "lib(x).a(n.o)");
        assert_eq!(read(LinkerKind::Gold, &map, false), ["other"; 3]);
        let log = "lld-link: Reading a (1).o\nlld-link: ICF needed 2\nlld-link: error: no f\n>>> referenced by x: y\n";
        assert_eq!(read(LinkerKind::LldLink, log, true), ["a (1).o | ", "", "other", "other"]);
    }
}
