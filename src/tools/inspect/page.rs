//! Makes a web page about the device code in some files.
//!
//! The page is `page.html`, with JSON in the place of the word `DATA`. Names come from the inputs, so the page's script
//! shows them only as text.
//!
//! `inspect --html` adds the report on each input to an [`HtmlPage`], and writes its text to a file.

use serde_json::{Map, Value, json};

use super::{
    FileReport, Kernel, Support,
    sizes::{self, SizeLevel, SizeRow},
};
use crate::base::{Origin, text};

const TEMPLATE: &str = include_str!("page.html");
/// The most rectangles that are drawn inside another. More cannot be told apart, and would only make the page slow.
const MAX_RECTANGLES: usize = 1000;

/// A web page with a treemap of each file's sizes and its table of GPUs. It needs no other file to be shown.
#[derive(Clone, Debug, Default)]
pub struct HtmlPage {
    files: Vec<Value>,
}

impl HtmlPage {
    /// Adds a file, given its report with the kernels read and what [`runs_on`](super::runs_on) says of it. The kernels
    /// that are not wanted share one rectangle.
    pub fn add(&mut self, report: &FileReport, gpus: &[Support], is_wanted: impl Fn(&Kernel) -> bool) {
        self.files.push(data(report, gpus, is_wanted));
    }

    /// Returns the text of the page.
    pub fn html(&self) -> String {
        // With `<` escaped, no name from an input can end the element that holds the data.
        let data = json!(self.files).to_string().replace('<', "\\u003c");
        TEMPLATE.replace("DATA", &data)
    }
}

/// Returns the JSON that describes one file.
fn data(report: &FileReport, gpus: &[Support], is_wanted: impl Fn(&Kernel) -> bool) -> Value {
    let levels = [SizeLevel::File, SizeLevel::Target, SizeLevel::Family, SizeLevel::Kernel];
    // An input that is a single file needs no level for files.
    let is_single_file = report.files_with_images.len() == 1 && report.files.is_none();
    let levels = if is_single_file { &levels[1..] } else { &levels[..] };
    let rows = sizes::breakdown(report, levels, MAX_RECTANGLES, is_wanted);
    let root = SizeRow { name: Origin::file(&report.path).to_string(), rows, ..SizeRow::default() };
    let files =
        report.files.iter().flatten().map(|file| (text::printable(&file.name).to_string(), json!(file.packed_size)));
    let downloads: Map<String, Value> = files.collect();
    json!({ "gpus": gpus, "tree": node(&root), "download": report.packed_size, "downloads": downloads })
}

/// Returns a row as a node of the treemap. A node is `[name, children]`, or `[name, [], stored size, uncompressed size,
/// kernel count]` if it has no children. The script adds those up.
fn node(row: &SizeRow) -> Value {
    match &row.rows[..] {
        [] => json!([text::printable(&row.name), [], row.stored_size, row.size, row.kernels]),
        rows => json!([text::printable(&row.name), rows.iter().map(node).collect::<Value>()]),
    }
}
