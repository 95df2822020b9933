//! Describes one job of an incremental link to the user, by the files and functions that the job compiles.
//!
//! The code that plans the jobs gives [`Title::of_each`] the definitions of every job. A resulting [`Title`] reads like
//! `a.o, b.o`, or `the data of a.o`, and names functions only if the job has less than whole files.

use std::fmt;

use foldhash::HashMap;

use super::names;
use crate::{
    base::{Origin, text},
    format::payload,
};

/// The files and functions of one job. The `Display` form names only the first few of each.
#[derive(Clone)]
pub(crate) struct Title<'u> {
    /// The files whose functions the job is there for. For a job without code, these are the files of its variables.
    pub(crate) files: Vec<&'u Origin>,
    has_code: bool,
    /// The names of the job's functions. The list is empty if the job has all the functions of its files.
    functions: Vec<String>,
}

/// A function or variable that gives a job its title.
pub(super) struct TitleEntry<'u> {
    /// The index of its file among the link's inputs.
    pub(super) input: usize,
    pub(super) origin: &'u Origin,
    /// The symbol of a function, or `None` for a variable.
    pub(super) function: Option<Vec<u8>>,
}

impl<'u> Title<'u> {
    /// Makes the titles of all jobs from their entries. Whether a job has a whole file depends on the other jobs.
    pub(super) fn of_each(mut jobs: Vec<Vec<TitleEntry<'u>>>) -> Vec<Self> {
        let mut functions_in_file: HashMap<usize, usize> = HashMap::default();
        for entries in &mut jobs {
            if entries.iter().any(|entry| entry.function.is_some()) {
                entries.retain(|entry| entry.function.is_some());
                entries.iter().for_each(|entry| *functions_in_file.entry(entry.input).or_default() += 1);
            }
            entries.sort_by_key(|entry| entry.input);
        }
        let title = |entries: &Vec<TitleEntry<'u>>| {
            let by_file = || entries.chunk_by(|left, right| left.input == right.input);
            let has_whole_files =
                by_file().all(|of_file| functions_in_file.get(&of_file[0].input) == Some(&of_file.len()));
            let functions = entries.iter().filter_map(|entry| entry.function.as_deref()).map(names::without_suffix);
            let readable = |symbol| format!("`{}`", text::printable(&payload::names::readable(symbol)));
            Self {
                files: by_file().map(|of_file| of_file[0].origin).collect(),
                has_code: functions.clone().next().is_some(),
                functions: if has_whole_files { Vec::new() } else { functions.map(readable).collect() },
            }
        };
        jobs.iter().map(title).collect()
    }

    /// The title with every file and function named.
    pub(crate) fn in_full(&self) -> String {
        self.describe(|names| names.join(", "))
    }

    fn describe(&self, list: impl Fn(&[String]) -> String) -> String {
        let files = list(&Vec::from_iter(self.files.iter().map(ToString::to_string)));
        match (self.has_code, self.functions.is_empty()) {
            (false, _) => format!("the data of {files}"),
            (true, true) => files,
            (true, false) => format!("{files} for {}", list(&self.functions)),
        }
    }
}

impl fmt::Display for Title<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(|names| text::some_of(names)))
    }
}
