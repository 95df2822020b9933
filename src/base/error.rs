//! Errors and warnings. Each says what went wrong, in which of the user's files, and how to cure it.
//!
//! A `Diagnostic` is the text: a message, then *notes* with details, then *cures*, which are the lines of advice after
//! `help:`. An `Error` is a diagnostic with an `ErrorKind`. A `Phrase` is a sentence that names an option, and so has
//! one wording for callers of the library and another for users of the command line.

use std::{fmt, io, panic::AssertUnwindSafe, path::Path, sync::Arc};

use super::{origin::Origin, phrase::Phrase, text};

/// The result of every fallible operation in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The classes of failure that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call itself is wrong: an unknown option or a bad value.
    Usage,
    /// A file could not be read or written.
    Io,
    /// An input breaks the rules of its format.
    Damaged,
    /// An input is past a documented limit.
    Limit,
    /// The input is valid, but fatlink cannot handle it.
    Unsupported,
    /// A program or library of the toolchain was not found.
    MissingTool,
    /// A device tool reported a failure.
    ToolFailed,
    /// The host linker failed with this exit status, and has printed its own message.
    HostLinker(i32),
    /// The result would lack device code, or hold the wrong code.
    Check,
    /// This signal ended the work.
    Interrupted(i32),
}

/// A message for the user. Its `Display` form escapes control characters, since names come from inputs, and
/// leaves out the credentials in URLs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnostic {
    message: String,
    origin: Option<Box<Origin>>,
    offset: Option<u64>,
    notes: Vec<String>,
    /// The lines of advice, which are shown after `help:`.
    cures: Vec<String>,
    /// The phrases that the message and the cures were made from, so that the program can word them with its own flags.
    phrases: Vec<Phrase>,
}

impl Diagnostic {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// Adds a detail. Only notes may span several lines.
    pub(crate) fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// Adds a cure, unless it is there already.
    pub(crate) fn help(mut self, cure: impl Into<String>) -> Self {
        let cure = cure.into();
        if !self.cures.contains(&cure) {
            self.cures.push(cure);
        }
        self
    }

    /// Adds a cure that refers to an option or an operation.
    pub(crate) fn advise(mut self, cure: Phrase) -> Self {
        let text = cure.to_string();
        self.phrases.push(cure);
        self.help(text)
    }

    /// Replaces the library's words for each phrase with those that `wording` gives.
    #[cfg(feature = "cli")]
    pub(crate) fn reworded(mut self, wording: impl Fn(&Phrase) -> String) -> Self {
        for phrase in std::mem::take(&mut self.phrases) {
            let old = phrase.to_string();
            let sentences = self.cures.iter_mut().chain([&mut self.message]);
            sentences.filter(|sentence| **sentence == old).for_each(|sentence| *sentence = wording(&phrase));
        }
        self
    }

    /// Names the file, unless a layer closer to the fault already did.
    pub(crate) fn within(mut self, origin: &Origin) -> Self {
        self.origin.get_or_insert_with(|| Box::new(origin.clone()));
        self
    }

    /// Returns a copy with only the first line, which has the file and the message.
    pub(crate) fn headline(&self) -> Self {
        Self { notes: Vec::new(), cures: Vec::new(), ..self.clone() }
    }

    /// What went wrong. Unlike the `Display` form, this and the other parts may hold control characters.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The details, such as what a tool printed.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// What the user can do about the problem.
    pub fn cures(&self) -> &[String] {
        &self.cures
    }

    /// The file, and archive member, that the message is about.
    pub fn origin(&self) -> Option<&Origin> {
        self.origin.as_deref()
    }

    /// Where the fault lies, in bytes from the start of the file or member.
    pub fn offset(&self) -> Option<u64> {
        self.offset
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(origin) = &self.origin {
            write!(f, "{origin}: ")?;
        }
        if let Some(offset) = self.offset {
            write!(f, "at offset {offset:#x}: ")?;
        }
        f.write_str(&text::for_message(&self.message))?;
        for note in &self.notes {
            for (index, line) in note.lines().enumerate() {
                let label = if index == 0 { "note:" } else { "     " };
                write!(f, "\n  {label} {}", text::for_message(line))?;
            }
        }
        self.cures.iter().try_for_each(|cure| write!(f, "\n  help: {}", text::for_message(cure)))
    }
}

/// A failure: its class and its message. Where the system refused something, `source()` is its [`io::Error`].
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    diagnostic: Box<Diagnostic>,
    /// The system's error. It is never changed, so `AssertUnwindSafe` may let an `Error` cross `catch_unwind`.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.diagnostic.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.source.as_ref()?.0)
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_diagnostic(kind, Diagnostic::new(message))
    }

    pub(crate) fn from_diagnostic(kind: ErrorKind, diagnostic: Diagnostic) -> Self {
        Self { kind, diagnostic: Box::new(diagnostic), source: None }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// Makes an error for a wrong call, whose message refers to an option.
    pub(crate) fn usage_of_option(message: Phrase) -> Self {
        let mut error = Self::usage(message.to_string());
        error.diagnostic.phrases.push(message);
        error
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn limit(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Limit, message)
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Makes an error that reads "cannot `action` `path`: `cause`".
    pub(crate) fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display())).caused_by(cause)
    }

    /// Records a copy of the system's error as this error's `source()`.
    pub(crate) fn caused_by(self, cause: &io::Error) -> Self {
        let described = || io::Error::new(cause.kind(), cause.to_string());
        let copy = cause.raw_os_error().map_or_else(described, io::Error::from_raw_os_error);
        Self { source: Some(Arc::new(AssertUnwindSafe(copy))), ..self }
    }

    /// Places the fault `offset` bytes further in. Each enclosing parser adds the start of the slice that it passed
    /// down, so the offset that the user sees counts from the start of the file.
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.diagnostic.offset = Some(self.diagnostic.offset.unwrap_or(0).saturating_add(offset as u64));
        self
    }

    /// Places the fault in a text file. Lines and columns count from 1.
    pub(crate) fn on_line(mut self, path: &Path, line: usize, column: usize) -> Self {
        self.diagnostic.message = format!("{}:{line}:{column}: {}", path.display(), self.diagnostic.message);
        self
    }

    pub(crate) fn within(self, origin: &Origin) -> Self {
        Self { diagnostic: Box::new(self.diagnostic.within(origin)), ..self }
    }

    pub(crate) fn note(self, note: impl Into<String>) -> Self {
        Self { diagnostic: Box::new(self.diagnostic.note(note)), ..self }
    }

    pub(crate) fn help(self, cure: impl Into<String>) -> Self {
        Self { diagnostic: Box::new(self.diagnostic.help(cure)), ..self }
    }

    pub(crate) fn advise(self, cure: Phrase) -> Self {
        Self { diagnostic: Box::new(self.diagnostic.advise(cure)), ..self }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The message and the place that it is about.
    pub fn diagnostic(&self) -> &Diagnostic {
        &self.diagnostic
    }
}
