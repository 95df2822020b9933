//! Makes text from inputs safe and readable to show to a person. It escapes hidden characters, demangles symbols,
//! removes credentials from URLs, and quotes command lines.

use std::{
    borrow::Cow,
    ffi::OsStr,
    fmt::{self, Display},
};

use bstr::ByteSlice;

/// How many times longer than its symbol a demangled name may be. A mangled name can refer to its own parts, and so
/// double in length with every few bytes.
const MAX_DEMANGLED_GROWTH: usize = 256;

/// Whether a character can drive the terminal, reorder the text around it, or hide in a name. Beside the controls,
/// these are Unicode's separators of lines, its default-ignorable code points, and its other invisible format marks.
fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(
            u32::from(c),
            0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x17b4 | 0x17b5 | 0x180b..=0x180f | 0x200b..=0x200f
                | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f | 0xfeff | 0xffa0 | 0xfff0..=0xfffb
                | 0x1_3430..=0x1_343f | 0x1_bca0..=0x1_bca3 | 0x1_d173..=0x1_d17a | 0xe_0000..=0xe_0fff
        )
}

/// Escapes hidden characters, so that a name from an input cannot drive the terminal or pass for another.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, is_hidden, |c| c.escape_default().to_string())
}

/// Escapes the hidden characters in a JSON document, without changing its values. JSON itself escapes only the controls
/// below the space.
#[cfg(feature = "cli")]
pub(crate) fn printable_json(json: &str) -> Cow<'_, str> {
    let escape = |c: char| join(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")), "");
    escaped(json, |c| c > ' ' && is_hidden(c), escape)
}

/// Returns the text with each character that `is_escaped` accepts replaced by what `escape` makes of it.
fn escaped(text: &str, is_escaped: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(&is_escaped) {
        return Cow::Borrowed(text);
    }
    text.chars().map(|c| if is_escaped(c) { escape(c) } else { c.to_string() }).collect()
}

/// Returns the symbol as it was spelled in the source, or unchanged if it is not a mangled C++ name.
pub(crate) fn demangle(symbol: &[u8]) -> String {
    // Only names with the prefix `_Z` are demangled, since a bare `f` would be read as the type `float`.
    let parsed = if symbol.starts_with(b"_Z") { cpp_demangle::Symbol::new(symbol).ok() } else { None };
    let mut out = LimitedString { text: String::new(), limit: symbol.len().saturating_mul(MAX_DEMANGLED_GROWTH) };
    match parsed.map(|name| name.structured_demangle(&mut out, &Default::default())) {
        Some(Ok(())) => out.text,
        _ => String::from_utf8_lossy(symbol).into_owned(),
    }
}

/// A text buffer that fails once it has grown beyond `limit` bytes.
struct LimitedString {
    text: String,
    limit: usize,
}

impl fmt::Write for LimitedString {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        self.text.push_str(part);
        if self.text.len() > self.limit { Err(fmt::Error) } else { Ok(()) }
    }
}

/// Returns the text with each URL cut down to its scheme, host and path.
pub(crate) fn without_credentials(text: &[u8]) -> Vec<u8> {
    let mut public = Vec::new();
    let mut rest = text;
    while let Some(at) = rest.find("://") {
        let (through_scheme, after) = rest.split_at(at + "://".len());
        let next_url = after.find("://").and_then(|next| after[..next].rfind_byteset(",;="));
        let end = after.find_byteset(" \t\n").into_iter().chain(next_url).min().unwrap_or(after.len());
        // People do not escape the special characters in a password, so everything up to the last `@` may belong to it.
        let address = after[..end].rsplit_str("@").next().unwrap_or_default();
        public.extend_from_slice(through_scheme);
        public.extend_from_slice(address.split_str("?").next().unwrap_or_default());
        rest = &after[end..];
    }
    [&public, rest].concat()
}

/// Returns the text as it may appear in a message or a log, with no hidden characters and no credentials in its URLs.
pub(crate) fn for_message(text: &str) -> String {
    printable(&String::from_utf8_lossy(&without_credentials(text.as_bytes()))).into_owned()
}

/// Joins the arguments into one line that a shell would split the same way. The line is only for display, since it
/// leaves out credentials.
pub(crate) fn shell_line<W: AsRef<OsStr>>(args: impl IntoIterator<Item = W>) -> String {
    let quoted = args.into_iter().map(|arg| {
        let arg = arg.as_ref().to_string_lossy();
        let arg = for_message(&arg);
        let plain = !arg.is_empty() && arg.chars().all(|c| c.is_ascii_alphanumeric() || "-_=+/.,:@".contains(c));
        if plain { arg } else { shlex::try_quote(&arg).unwrap_or_default().into_owned() }
    });
    join(quoted, " ")
}

pub(crate) fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<String>>().join(separator)
}

/// Lists the first few items for a message, and counts the rest: "a, b, c, d and 3 more".
pub(crate) fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 4;
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(SHOWN), ", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// Whether the name starts with one of the prefixes.
pub(crate) fn starts_with_any(name: &[u8], prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("a\x1b[2J\nb"), "a\\u{1b}[2J\\nb");
    }

    #[test]
    fn invisible_characters_are_escaped_and_letters_are_not() {
        assert_eq!(printable("a\u{202e}b\u{200b}\u{3164}\u{e0041}"), r"a\u{202e}b\u{200b}\u{3164}\u{e0041}");
        assert_eq!(printable("größe e\u{301} 核 שלום"), "größe e\u{301} 核 שלום");
    }

    #[test]
    fn only_mangled_names_are_demangled() {
        assert_eq!(demangle(b"_Z1kPi"), "k(int*)");
        assert_eq!(demangle(b"f"), "f");
    }
}
