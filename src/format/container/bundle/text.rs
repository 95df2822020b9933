//! Reads and writes the text form of clang's offload bundle, which holds preprocessed source, assembly and the like for
//! several targets. An entry is the text for one target, and its ID names that target.
//!
//! Each entry lies between a `__CLANG_OFFLOAD_BUNDLE____START__ ID` line and an `__END__` line, which are comments in
//! the file's language. The newline before each of the two lines belongs to the marker.

use memchr::memmem;

use super::BundleEntry;
#[cfg(any(feature = "cli", test))]
use crate::base::Pieces;
use crate::base::{Cursor, Error, Result};

/// Returns the text before the ID in a marker line. `which` is `START` or `END`.
fn marker(comment: &str, which: &str) -> String {
    format!("\n{comment} __CLANG_OFFLOAD_BUNDLE____{which}__ ")
}

/// Reads the entries. `comment` is what starts a comment in the file's language. Text with no marker has no entries.
pub(crate) fn read<'a>(bytes: &'a [u8], comment: &str) -> Result<Vec<BundleEntry<'a>>> {
    let start = marker(comment, "START");
    let end = marker(comment, "END");
    let mut entries = Vec::new();
    let mut cursor = Cursor::new(bytes, "text bundle");
    // An editor may have dropped the blank first line, or put a byte-order mark in its place.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut first_id_at = text.strip_prefix(&start.as_bytes()[1..]).map(|rest| bytes.len() - rest.len());
    let find_start = |rest| memmem::find(rest, start.as_bytes()).map(|at| at + start.len());
    while let Some(skipped) = first_id_at.take().or_else(|| find_start(cursor.rest())) {
        cursor.take(skipped as u64)?;
        let entry = cursor;
        let line = memchr::memchr(b'\n', cursor.rest()).ok_or_else(|| entry.damaged("cut short in a marker"))?;
        let line = cursor.take(line as u64 + 1)?;
        let id = str::from_utf8(line.trim_ascii_end()).map_err(|_| entry.damaged("an ID is not text"))?;
        let size = memmem::find(cursor.rest(), end.as_bytes()).ok_or_else(|| {
            Error::damaged(format!("damaged text bundle: {id} has no end marker")).at(entry.position())
        })?;
        let content = cursor.take(size as u64)?;
        // In a file that was saved with CRLF, the marker's own line break has two bytes.
        let content = if line.ends_with(b"\r\n") { content.strip_suffix(b"\r").unwrap_or(content) } else { content };
        entries.push(BundleEntry { id, bytes: content });
    }
    Ok(entries)
}

/// Writes each entry between its markers. `comment` is what starts a comment in the file's language.
#[cfg(any(feature = "cli", test))]
pub(crate) fn write<'a>(entries: &[(impl AsRef<str>, &'a [u8])], comment: &str) -> Pieces<'a> {
    let mut out = Pieces::default();
    for (id, bytes) in entries {
        let line = |which| format!("{}{}\n", marker(comment, which), id.as_ref()).into_bytes();
        out.push(line("START"));
        out.push(*bytes);
        out.push(line("END"));
    }
    out
}
