//! Device work as data. One value feeds the run, the dry run, the cache key, the reproducer and the launcher.
//!
//! A job runs in a fresh folder of its own and names its inputs and outputs relative to it. No folder name then
//! reaches a tool, so neither the output nor the key depends on where the link takes place.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::base::Origin;

#[derive(Clone, Debug)]
pub(crate) struct Job<'a> {
    /// Shown in progress and in messages, for example `gfx90a`. Not part of the key.
    pub(crate) label: String,
    /// Written to the job's folder before the first step.
    pub(crate) inputs: Vec<JobInput<'a>>,
    /// Run one after the other; the first failure ends the job.
    pub(crate) steps: Vec<Step>,
    /// The files in the job's folder that are its result.
    pub(crate) outputs: Vec<String>,
    pub(crate) footprint: Footprint,
    /// A question to a tool, not a link: it runs on this machine even in a dry run, and what it prints is the answer,
    /// which the user is not shown.
    pub(crate) query: bool,
}

impl Job<'_> {
    pub(crate) fn query(label: String, step: Step, footprint: Footprint) -> Self {
        Self { label, inputs: Vec::new(), steps: vec![step], outputs: Vec::new(), footprint, query: true }
    }

    pub(crate) fn listing(&self) -> Option<ListingFilter> {
        self.steps.iter().find_map(|step| step.listing)
    }

    pub(crate) fn output_count(&self) -> usize {
        self.outputs.len() + usize::from(self.listing().is_some())
    }

    /// The part of the environment that its tools read.
    pub(crate) fn environment(&self) -> Vec<(String, OsString)> {
        environment(self.steps.iter().map(|step| step.variables))
    }
}

/// The variables whose names start with one of `prefixes`, sorted.
pub(crate) fn environment<'p>(prefixes: impl Iterator<Item = &'p [&'p str]> + Clone) -> Vec<(String, OsString)> {
    let matters = |name: &String| prefixes.clone().flatten().any(|prefix| name.starts_with(prefix));
    let named = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok().filter(matters)?, value)));
    let mut variables: Vec<_> = named.collect();
    variables.sort();
    variables
}

#[derive(Clone, Debug)]
pub(crate) struct JobInput<'a> {
    /// Made up by fatlink, never taken from an input, and no substring of another input's name.
    pub(crate) name: String,
    pub(crate) bytes: &'a [u8],
    /// Replaces `name` in what the tools print. Not part of the key.
    pub(crate) origin: Option<Origin>,
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// An absolute path.
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<Arg>,
    /// The option that makes the tool use a given number of threads, such as `--threads=`. It is added when the step
    /// starts, and is not part of the key since it does not change the output.
    pub(crate) threads_option: Option<&'static str>,
    /// The option that names a response file, for a tool that does not know `@FILE`.
    pub(crate) response_option: Option<&'static str>,
    /// How the names start of the environment variables that the tool reads.
    pub(crate) variables: &'static [&'static str],
    /// Whether the program is one such as `mkdir`, whose effect is the same whichever version runs.
    pub(crate) is_system_utility: bool,
    /// Takes out of the tool's log what it prints for fatlink, and not for the user. That becomes one more
    /// output of the job, after its files.
    pub(crate) listing: Option<ListingFilter>,
}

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
            (Arg::Path { path, .. }, Some(Arg::Word(option))) if loads(option) => Some(path),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Arg {
    /// Enters the key as it is.
    Word(OsString),
    /// `prefix` and then the absolute path of a file or folder outside the job's folder. Only the prefix enters the
    /// key: what the tool reads there is listed in the job's [`Footprint`], so two checkouts share an entry.
    Path { prefix: OsString, path: PathBuf },
}

impl Arg {
    pub(crate) fn word(word: impl Into<OsString>) -> Self {
        Self::Word(word.into())
    }

    pub(crate) fn path(prefix: impl Into<OsString>, path: &Path) -> Self {
        Self::Path { prefix: prefix.into(), path: path.to_owned() }
    }

    /// The argument as the tool gets it.
    pub(crate) fn spelled(&self) -> OsString {
        match self {
            Self::Word(word) => word.clone(),
            Self::Path { prefix, path } => [prefix.as_os_str(), path.as_os_str()].into_iter().collect(),
        }
    }
}

/// What a job reads besides its inputs and its tools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Footprint {
    /// These absolute paths, in order. A file counts by its content, a folder by the names in it, and a path where
    /// nothing is by that fact.
    Known(Vec<PathBuf>),
    /// It cannot be told, or the job has effects besides its outputs, for this reason. Such a job is never cached.
    Unknown(String),
}
