//! Describes device work as data. A [`Job`] is a list of tool runs with their input and output files, such as the link
//! of the code for one GPU. The same value is used to run the work, here or on another computer, to print it in a dry
//! run, to write files that reproduce it, and to compute its *key*, the hash that its result is cached under.
//!
//! A job runs in a fresh folder of its own and names its inputs and outputs relative to that folder. No folder name
//! then reaches a tool, so neither the output nor the key depends on where the link takes place.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::base::Origin;

/// A piece of device work that is run and cached as a whole.
#[derive(Clone, Debug)]
pub(crate) struct Job<'a> {
    /// The job's name in progress reports and messages, for example `gfx90a`. It is not part of the cache key.
    pub(crate) label: String,
    /// The files that are written to the job's folder before the first step.
    pub(crate) inputs: Vec<JobInput<'a>>,
    /// The tools to run, one after the other. The first failure ends the job.
    pub(crate) steps: Vec<Step>,
    /// The files in the job's folder that are its result.
    pub(crate) outputs: Vec<String>,
    /// The other files that the tools read, such as libraries.
    pub(crate) footprint: Footprint,
    /// Whether the job only asks a tool a question. A query runs on this machine, even in a dry run. What it prints is
    /// the answer, which the user is not shown.
    pub(crate) query: bool,
}

impl Job<'_> {
    /// A job that asks one tool a question.
    pub(crate) fn query(label: String, step: Step, footprint: Footprint) -> Self {
        Self { label, inputs: Vec::new(), steps: vec![step], outputs: Vec::new(), footprint, query: true }
    }

    /// The filter of the first step that prints a [listing](Step::listing).
    pub(crate) fn listing(&self) -> Option<ListingFilter> {
        self.steps.iter().find_map(|step| step.listing)
    }

    /// The number of outputs in the job's result: its files, and its listing if it has one.
    pub(crate) fn output_count(&self) -> usize {
        self.outputs.len() + usize::from(self.listing().is_some())
    }

    /// The environment variables that the job's tools read.
    pub(crate) fn environment(&self) -> Vec<(String, OsString)> {
        environment(self.steps.iter().map(|step| step.variables))
    }
}

/// The environment variables whose names start with one of `prefixes`, sorted by name.
pub(crate) fn environment<'p>(prefixes: impl Iterator<Item = &'p [&'p str]> + Clone) -> Vec<(String, OsString)> {
    let is_read = |name: &String| prefixes.clone().flatten().any(|prefix| name.starts_with(prefix));
    let matching = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok().filter(is_read)?, value)));
    let mut variables: Vec<_> = matching.collect();
    variables.sort();
    variables
}

/// A file that a job is given.
#[derive(Clone, Debug)]
pub(crate) struct JobInput<'a> {
    /// The file's name in the job's folder. fatlink makes it up and never takes it from an input. It must be no
    /// substring of another input's name.
    pub(crate) name: String,
    pub(crate) bytes: &'a [u8],
    /// The user's file, which replaces `name` in what the tools print. It is not part of the cache key.
    pub(crate) origin: Option<Origin>,
}

/// One run of a tool.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// The tool's absolute path.
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<Arg>,
    /// The option that makes the tool use a given number of threads, such as `--threads=`. It is added when the step
    /// starts, and is not part of the key since it does not change the output.
    pub(crate) threads_option: Option<&'static str>,
    /// The option that names a response file, for a tool that does not know `@FILE`.
    pub(crate) response_option: Option<&'static str>,
    /// The prefixes of the names of the environment variables that the tool reads.
    pub(crate) variables: &'static [&'static str],
    /// Whether the program is one such as `mkdir`, whose effect is the same whichever version runs.
    pub(crate) is_system_utility: bool,
    /// The filter for a tool that prints a listing for fatlink, and not for the user. The listing becomes one more
    /// output of the job, after its files.
    pub(crate) listing: Option<ListingFilter>,
}

/// A function that removes a listing from a tool's log, and returns the listing.
pub(crate) type ListingFilter = fn(&mut Vec<u8>) -> Vec<u8>;

impl Step {
    pub(crate) fn new(program: impl Into<PathBuf>, args: Vec<Arg>) -> Self {
        Self {
            program: program.into(),
            args,
            threads_option: None,
            response_option: None,
            variables: &[],
            is_system_utility: false,
            listing: None,
        }
    }

    /// The first of the user's plug-ins that the tool loads into LLVM.
    pub(crate) fn plug_in(&self) -> Option<&Path> {
        let loads = |option: &OsString| {
            let option = option.to_string_lossy();
            ["-load-pass-plugin", "-load"].iter().any(|name| option.trim_end_matches('=').ends_with(name))
        };
        self.args.iter().enumerate().find_map(|(index, arg)| match (arg, self.args[..index].last()) {
            (Arg::Path { prefix, path }, _) if loads(prefix) => Some(path.as_path()),
            (Arg::Path { path, .. }, Some(Arg::Literal(option))) if loads(option) => Some(path),
            _ => None,
        })
    }
}

/// An argument of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Arg {
    /// An argument that enters the cache key as it is.
    Literal(OsString),
    /// An argument made of `prefix` and the absolute path of a file or folder outside the job's folder. Only the prefix
    /// enters the key, so that two checkouts share an entry. What the tool reads at the path is listed in the job's
    /// [`Footprint`].
    Path { prefix: OsString, path: PathBuf },
}

impl Arg {
    pub(crate) fn literal(text: impl Into<OsString>) -> Self {
        Self::Literal(text.into())
    }

    pub(crate) fn path(prefix: impl Into<OsString>, path: &Path) -> Self {
        Self::Path { prefix: prefix.into(), path: path.to_owned() }
    }

    /// The argument as the tool gets it.
    pub(crate) fn spelled(&self) -> OsString {
        match self {
            Self::Literal(text) => text.clone(),
            Self::Path { prefix, path } => [prefix.as_os_str(), path.as_os_str()].into_iter().collect(),
        }
    }
}

/// What a job reads besides its inputs and its tools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Footprint {
    /// The job reads these absolute paths, in order. The key holds a file's content, the names in a folder, or the fact
    /// that nothing is at the path.
    Known(Vec<PathBuf>),
    /// The job is never cached, for the given reason: its reads cannot be listed, or it has effects besides its
    /// outputs.
    Unknown(String),
}
