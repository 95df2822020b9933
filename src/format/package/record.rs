//! Updates the `RECORD` of a wheel, or of an installed Python package, after files have been replaced, removed or
//! renamed.
//!
//! It is a CSV file with a row for each file: its name, the hash of its content in URL-safe base 64, and its size.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

use super::Revision;

/// Returns the new `RECORD`. `revision_of` tells by a file's old name whether it was replaced or removed, and `rename`
/// gives its new name. The other rows keep their quotes and line ends.
pub(crate) fn revised<'r>(
    old: &[u8],
    mut revision_of: impl FnMut(&str) -> Option<Revision<'r>>,
    rename: impl Fn(&str) -> Cow<'_, str>,
) -> Vec<u8> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).buffer_capacity(1 << 9);
    let mut new = Vec::new();
    for line in old.split_inclusive(|&byte| byte == b'\n') {
        let Some(Ok(row)) = reader.from_reader(line).into_records().next() else {
            new.extend(line);
            continue;
        };
        let mut fields: Vec<String> = row.iter().map(str::to_owned).collect();
        let name = rename(&row[0]).into_owned();
        match revision_of(&row[0]) {
            Some(Revision::Removed) => continue,
            Some(Revision::Replaced(content)) => {
                let hash = URL_SAFE_NO_PAD.encode(Sha256::digest(content));
                fields = vec![name, format!("sha256={hash}"), content.len().to_string()];
            }
            None if name == row[0] => {
                new.extend(line);
                continue;
            }
            None => fields[0] = name,
        }
        new.extend(as_row(&fields).trim_ascii_end());
        new.extend(&line[line.trim_ascii_end().len()..]);
    }
    new
}

fn as_row(fields: &[String]) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // Writing to memory cannot fail.
    let _ = writer.write_record(fields);
    writer.into_inner().unwrap_or_default()
}
