//! The command that is captured, and the variables that go with it.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{self, Path, PathBuf},
};

use super::private;
use crate::{
    backend::variables,
    base::{Arena, Result, text},
    link::{
        Options,
        driver::{self, Clang},
        nvcc,
        settings::{OptionContext, SETTINGS},
        targets,
    },
    linkers::{
        inputs::expand_response_files,
        line::{Flavor, LinkLine},
    },
};

/// What the replay starts.
pub(super) enum ReplayEntryPoint {
    /// `fatlink link`.
    Subcommand,
    /// fatlink under the name of a tool.
    Personality(OsString),
    /// The compiler driver, which finds fatlink under the names of its tools.
    Driver(PathBuf),
}

/// A link as it was asked for, without anything private.
pub(super) struct CapturedCommand {
    pub(super) entry: ReplayEntryPoint,
    /// With their response files read.
    pub(super) words: Vec<OsString>,
    pub(super) flavor: Flavor,
    pub(super) variables: Vec<(String, OsString)>,
    /// The files that the link has found by searching.
    pub(super) files: Vec<PathBuf>,
}

impl CapturedCommand {
    pub(super) fn new(options: &Options, line: &LinkLine, files: Vec<PathBuf>) -> Result<Self> {
        if let Some(clang) = options.old_hip_driver().filter(|clang| clang.links_relocatable_hip()) {
            return Ok(Self::of_old_hip_driver(clang));
        }

        let by_hand = || [&["fatlink", "link", "--"].map(OsString::from), line.words()].concat();
        let invocation = options.invocation.clone().unwrap_or_else(by_hand);
        let mut words = expand_response_files(&invocation, line.flavor())?;
        let name = Path::new(&words.remove(0)).file_name().unwrap_or_default().to_owned();
        // With -B, clang names this machine's folder from `setup`.
        for word in words.iter_mut().filter(|word| word.as_encoded_bytes().starts_with(b"--linker-path=")) {
            *word = "--linker-path=".into();
            word.push(options.linker.as_deref().unwrap_or("fatlink".as_ref()));
        }
        let is_subcommand = words.first().is_some_and(|word| word == "link");
        let (entry, place) = if is_subcommand {
            (ReplayEntryPoint::Subcommand, OptionContext::Alone)
        } else {
            (ReplayEntryPoint::Personality(name), OptionContext::LinkerLine)
        };

        // The replay has no compiler driver to take the GPUs and nvcc's options from.
        let mut variables = known_variables();
        let gpus: Vec<String> = targets::named_gpus(options).iter().map(ToString::to_string).collect();
        if options.choice.named_gpus.is_empty() && !gpus.is_empty() {
            variables.push(("FATLINK_OFFLOAD_ARCH".to_owned(), gpus.join(",").into()));
        }
        let nvcc_flags = nvcc::flags::of_driver(&options.hints(line));
        if !nvcc_flags.is_empty() {
            const NAME: &str = "FATLINK_NVCC_FLAGS";
            let own = variables.iter().position(|(name, _)| name == NAME).map(|index| variables.remove(index).1);
            let flags = format!("{} {}", text::shell_line(nvcc_flags), own.unwrap_or_default().display());
            variables.push((NAME.to_owned(), flags.into()));
        }
        Ok(Self { entry, words: private::public_words(&words, place), flavor: line.flavor(), variables, files })
    }

    /// That driver starts fatlink once for each GPU and once for the host. Each of these runs captures the driver's whole
    /// command, so that it does not matter which of them is the last.
    fn of_old_hip_driver(clang: &Clang) -> Self {
        let mut words = clang.words.clone();
        let ours: Vec<_> = clang.prefixes().filter(|(folder, _)| driver::has_our_lld(folder)).collect();
        for (_, place) in ours.into_iter().rev() {
            words.drain(place);
        }
        // The name decides whether it links as C or as C++.
        let name = PathBuf::from(clang.process.name());
        let is_path = name.components().count() > 1;
        let program = path::absolute(&name).ok().filter(|_| is_path).unwrap_or(name);
        let words = private::public_words(&with_linkers_files_read(words), OptionContext::LinkerLine);
        // The value of a private option, such as the token's file, must not be taken for an input.
        let files = Clang { words: words.clone(), ..clang.clone() }.input_files(&Arena::default());
        Self {
            entry: ReplayEntryPoint::Driver(program),
            words,
            flavor: Flavor::Gnu,
            variables: known_variables(),
            files,
        }
    }

    pub(super) fn program(&self) -> &OsStr {
        match &self.entry {
            ReplayEntryPoint::Subcommand => "fatlink".as_ref(),
            ReplayEntryPoint::Personality(name) => name,
            ReplayEntryPoint::Driver(program) => program.as_ref(),
        }
    }
}

/// The driver's words with the content of each response file that it passes on unread. Captured as a file, that would keep
/// its private options.
fn with_linkers_files_read(words: Vec<OsString>) -> Vec<OsString> {
    let read = |word: OsString| match driver::linker_list(&word) {
        Some(items) if items.iter().any(|item| item.as_encoded_bytes().starts_with(b"@")) => {
            private::passed_to_linker(driver::with_response_files(items))
        }
        _ => vec![word],
    };
    words.into_iter().flat_map(read).collect()
}

/// Those that are set of fatlink's options and of the variables that the tools are known to read.
fn known_variables() -> Vec<(String, OsString)> {
    let options = SETTINGS.iter().filter(|setting| !setting.is_local()).map(|setting| setting.variable());
    let names = options.chain(variables::KNOWN.iter().map(ToString::to_string));
    names.filter_map(|name| env::var_os(&name).map(|value| (name, private::without_credentials(&value)))).collect()
}
