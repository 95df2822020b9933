//! The page of `inspect --html`. Its script gets the names as JSON, and puts them on the page only as text.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::{
    base::{Arena, Error, Origin, Result, sys::files, text},
    tools::inspect::{
        FileReport, Kernel,
        sizes::{self, Level, Row},
        support::Support,
    },
};

const TEMPLATE: &str = include_str!("page.html");
/// More rectangles inside one cannot be told apart, and would only make the page slow.
const ROWS: usize = 1000;

pub(super) fn data(report: &FileReport, gpus: &[Support], is_wanted: impl Fn(&Kernel) -> bool) -> Value {
    let levels = [Level::File, Level::Target, Level::Family, Level::Kernel];
    let rows = sizes::breakdown(
        report,
        &levels[usize::from(report.holders.len() == 1 && report.files.is_none())..],
        ROWS,
        is_wanted,
    );
    let root = Row { name: Origin::file(&report.path).to_string(), rows, ..Row::default() };
    let files =
        report.files.iter().flatten().map(|file| (text::printable(&file.name).to_string(), json!(file.packed_size)));
    let downloads: Map<String, Value> = files.collect();
    json!({ "gpus": gpus, "tree": node(&root), "download": report.packed_size, "downloads": downloads })
}

/// A leaf has its figures, and the script adds them up.
fn node(row: &Row) -> Value {
    match &row.rows[..] {
        [] => json!([text::printable(&row.name), [], row.stored_size, row.size, row.kernels]),
        rows => json!([text::printable(&row.name), rows.iter().map(node).collect::<Value>()]),
    }
}

/// In `--html *.so`, the first library would be taken for the page's name.
pub(super) fn check_may_replace(path: &Path) -> Result<()> {
    let arena = Arena::default();
    let old = if path.is_file() { arena.map(path)? } else { &[] };
    if old.trim_ascii_start().first().is_some_and(|&byte| byte != b'<') {
        let error = Error::usage("--html would overwrite this file, which is no web page").within(&Origin::file(path));
        return Err(error.help("give --html the name of the page to write"));
    }
    Ok(())
}

pub(super) fn write(path: &Path, inputs: &[Value]) -> Result<()> {
    // No name can then end the element that holds the data.
    let data = json!(inputs).to_string().replace('<', "\\u003c");
    files::write_atomically(path, |out| out.write_all(TEMPLATE.replace("DATA", &data).as_bytes()))
}
