//! Edits the makefile that a linker's `--dependency-file` writes: one rule with every input, then an empty rule for
//! each input. fatlink runs the linker with temporary files of its own, so the list must be corrected for the build
//! system.
//!
//! GNU ld, gold and lld give each input a continued line, and mold puts all on one. Only lld escapes names.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

/// Returns the makefile `text` without the inputs in `remove`, and with those in `add`.
pub(crate) fn edit_dependency_file(text: &[u8], remove: &[PathBuf], add: &[PathBuf]) -> Vec<u8> {
    let mut text = text.to_vec();
    for name in remove.iter().flat_map(|path| spellings(path)) {
        text = text.replace([b"\n\n", &name[..], b":"].concat(), "");
        while let Some(start) = find_input(&text, &name) {
            let before = text[..start].trim_ascii_end();
            let before = before.strip_suffix(b" \\").unwrap_or(before).len();
            text.drain(before..start + name.len());
        }
    }
    for path in add {
        let names = spellings(path);
        if names.iter().all(|name| find_input(&text, name).is_none()) {
            let end = text.find_iter("\n").find(|&at| !text[..at].ends_with(b"\\")).unwrap_or(text.len());
            text.splice(end..end, [b" \\\n ", &names[0][..]].concat());
            text.extend([b"\n", &names[0][..], b":\n"].concat());
        }
    }
    text
}

/// Returns the ways in which a linker may have written the path: escaped for make or not, and with or without `.` and
/// doubled separators, which lld drops. The first is the path as given, escaped.
fn spellings(path: &Path) -> Vec<Vec<u8>> {
    let tidy: PathBuf = path.strip_prefix(".").unwrap_or(path).components().collect();
    let both = |path: &Path| {
        let raw = path.as_os_str().as_encoded_bytes();
        [raw.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$"), raw.to_vec()]
    };
    [both(path), both(&tidy)].concat()
}

/// Returns the offset at which `name` stands as a whole input of the rule.
fn find_input(text: &[u8], name: &[u8]) -> Option<usize> {
    text.find_iter(name).find(|&start| {
        let starts_a_word = text[..start].ends_with(b" ") && !text[..start].ends_with(b"\\ ");
        starts_a_word && !name.is_empty() && text.get(start + name.len()).is_none_or(u8::is_ascii_whitespace)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str) -> String {
        String::from_utf8(edit_dependency_file(text.as_bytes(), &["/t x/r.o".into()], &["a.o".into(), "d #.a".into()]))
            .unwrap()
    }

    #[test]
    fn every_linkers_layout_is_edited() {
        let tail = " \\\n d\\ \\#.a\n\na.o:\n\nd\\ \\#.a:\n";
        assert_eq!(edited("p: \\\n  /t x/r.o \\\n  a.o\n\n/t x/r.o:\n\na.o:\n"), format!("p: \\\n  a.o{tail}"));
        assert_eq!(edited("p: \\\n a.o \\\n /t\\ x/r.o\n\na.o:\n\n/t\\ x/r.o:\n"), format!("p: \\\n a.o{tail}"));
        assert_eq!(edited("p: /t x/r.o a.o\n\n/t x/r.o:\n\na.o:\n"), format!("p: a.o{tail}"));
    }
}
