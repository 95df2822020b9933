//! Reads and writes response files (`@FILE`), which hold a linker's arguments. The arguments are separated by white
//! space, and quoted in one of two ways.
//!
//! In GNU's way, `'` and `"` group, and a backslash protects the next character, also inside quotes. In Windows' way,
//! only `"` groups, `""` inside quotes is a quote, and backslashes are ordinary unless a run of them ends in a quote:
//! then each pair is one backslash, and an odd one protects the quote.
//!
//! A `Flavor` is the syntax of the linker's command line: GNU's, Microsoft's (`Msvc`) or Apple's (`Darwin`).

use std::{borrow::Cow, ffi::OsString, iter};

use encoding_rs::{Encoding, UTF_8};

use super::{
    Flavor,
    options::{Dialect, ParsedOption},
};
use crate::base::sys::files::os_string;

/// The way in which a response file quotes its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quoting {
    Gnu,
    Windows,
}

impl Quoting {
    /// Returns the quoting of a command line's response files: the usual one for its flavour, unless lld's
    /// `--rsp-quoting` names the other.
    pub(crate) fn of_line(args: &[OsString], flavor: Flavor) -> Self {
        let named = (0..args.len())
            .rev()
            .find_map(|at| ParsedOption::first(&args[at..], Dialect::Host)?.value_if("rsp-quoting"));
        if named.map_or(flavor == Flavor::Msvc, |style| style == "windows") { Self::Windows } else { Self::Gnu }
    }

    /// Splits the text of a response file into its arguments.
    pub(crate) fn split(self, text: &[u8]) -> Vec<OsString> {
        self.args(text).collect()
    }

    pub(crate) fn args(self, mut rest: &[u8]) -> impl Iterator<Item = OsString> {
        iter::from_fn(move || {
            rest = &rest[rest.iter().position(|&byte| !is_space(byte))?..];
            Some(os_string(&match self {
                Self::Gnu => gnu_arg(&mut rest),
                Self::Windows => windows_arg(&mut rest),
            }))
        })
    }
}

fn is_space(byte: u8) -> bool {
    const VERTICAL_TAB: u8 = 0x0b;
    byte.is_ascii_whitespace() || matches!(byte, 0 | VERTICAL_TAB)
}

/// Takes one argument in GNU's quoting from the front of `rest`.
fn gnu_arg(rest: &mut &[u8]) -> Vec<u8> {
    let mut arg = Vec::new();
    let mut quote = None;
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'\\' => arg.extend(rest.split_off_first()),
            _ if quote == Some(byte) => quote = None,
            _ if quote.is_some() => arg.push(byte),
            b'"' | b'\'' => quote = Some(byte),
            _ if is_space(byte) => break,
            _ => arg.push(byte),
        }
    }
    arg
}

/// Takes one argument in Windows' quoting from the front of `rest`.
fn windows_arg(rest: &mut &[u8]) -> Vec<u8> {
    let mut arg = Vec::new();
    let mut quoted = false;
    let mut backslashes = 0;
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' => {
                // The backslashes before the quote are already in `arg`, and only one of each pair stays.
                arg.truncate(arg.len() - usize::div_ceil(backslashes, 2));
                if backslashes % 2 == 1 {
                    arg.push(b'"');
                } else if quoted && rest.starts_with(b"\"") {
                    arg.extend(rest.split_off_first());
                } else {
                    quoted = !quoted;
                }
            }
            _ if is_space(byte) && !quoted => break,
            _ => arg.push(byte),
        }
        backslashes = if byte == b'\\' { backslashes + 1 } else { 0 };
    }
    arg
}

/// Returns the text without its byte-order mark, converted to UTF-8 if the mark says UTF-16. Text with no mark is left
/// as it is, since a path may hold any bytes.
pub(crate) fn decode_text(bytes: &[u8]) -> Cow<'_, [u8]> {
    match Encoding::for_bom(bytes) {
        Some((encoding, _)) if encoding != UTF_8 => encoding.decode(bytes).0.into_owned().into_bytes().into(),
        mark => bytes[mark.map_or(0, |(_, length)| length)..].into(),
    }
}

/// Returns the content of a response file from which the linker reads exactly these arguments.
pub(crate) fn response_file(args: &[OsString], flavor: Flavor) -> Vec<u8> {
    let mut text = Vec::new();
    for arg in args {
        // mold knows quotes only around a whole argument.
        text.push(b'"');
        let mut backslashes = 0;
        for &byte in arg.as_encoded_bytes() {
            let escapes = match (flavor, byte) {
                (Flavor::Msvc, b'"') => backslashes + 1,
                (Flavor::Gnu | Flavor::Darwin, b'"' | b'\\') => 1,
                _ => 0,
            };
            text.extend(iter::repeat_n(b'\\', escapes).chain([byte]));
            backslashes = if byte == b'\\' { backslashes + 1 } else { 0 };
        }
        text.extend(iter::repeat_n(b'\\', if flavor == Flavor::Msvc { backslashes } else { 0 }));
        text.extend(b"\"\n");
    }
    match str::from_utf8(&text) {
        // link.exe reads anything but UTF-16 in the local code page.
        Ok(unicode) if flavor == Flavor::Msvc && !unicode.is_ascii() => {
            const BYTE_ORDER_MARK: u16 = 0xfeff;
            iter::once(BYTE_ORDER_MARK).chain(unicode.encode_utf16()).flat_map(u16::to_le_bytes).collect()
        }
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn gnu_args_are_split_as_libiberty_does() {
        let args = Quoting::Gnu.split(b" \"a 1\"\r\n'b \"2' c\\ 3\td'e'\"f\" '\\'' \"\"\r\n");
        assert_eq!(args, ["a 1", "b \"2", "c 3", "def", "'", ""]);
    }

    #[test]
    fn windows_args_keep_their_backslashes() {
        let args = Quoting::Windows.split(br#"C:\a\b.obj /out:"x y\\" a\\\"b "c""d" it's"#);
        assert_eq!(args, [r"C:\a\b.obj", r"/out:x y\", r#"a\"b"#, r#"c"d"#, "it's"]);
    }

    proptest! {
        #[test]
        fn a_written_file_reads_back(args in prop::collection::vec("[a é\\\\\"'\t]{0,6}", 0..4)) {
            let args: Vec<OsString> = args.into_iter().map(OsString::from).collect();
            for flavor in [Flavor::Gnu, Flavor::Msvc] {
                let file = response_file(&args, flavor);
                prop_assert_eq!(&Quoting::of_line(&[], flavor).split(&decode_text(&file)), &args);
            }
        }
    }
}
