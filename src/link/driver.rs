//! The compiler driver that started this link. It tells its tools less than its user told it, so its own command line is
//! read where the system shows that.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use super::args;
use crate::{
    base::{
        Arena,
        sys::{files, identity, process::Process},
    },
    linkers::{
        LinkerProgram,
        inputs::{self, expand_response_files},
        line::{Flavor, LinkLine},
    },
};

/// The name under which HIP's old driver looks for its device linker.
pub(crate) const HIP_LINKER: &str = "lld";

/// The clang or flang that is this process's parent.
#[derive(Clone, Debug)]
pub(crate) struct Clang {
    pub(crate) program: PathBuf,
    /// Its arguments, with their response files read.
    pub(crate) words: Vec<OsString>,
    pub(super) process: Process,
}

impl Clang {
    /// `None` if the parent is another program, or the system does not tell.
    #[cfg(feature = "cli")]
    pub(crate) fn parent() -> Option<Self> {
        let process = Process::parent_of_this()?;
        let is_driver = |name: &str| name.contains("clang") || name.contains("flang");
        let program = process.program().filter(|program| is_driver(&name_of(program)))?;
        Some(Self { program, words: with_response_files(process.arguments()), process })
    }

    /// Whether it links HIP code that was compiled with `-fgpu-rdc`.
    pub(crate) fn links_relocatable_hip(&self) -> bool {
        let last_choice = self.words.iter().rfind(|word| *word == "-fgpu-rdc" || *word == "-fno-gpu-rdc");
        let only_compiles = self.words.iter().any(|word| word == "-c" || word == "-S");
        last_choice.is_some_and(|word| word == "-fgpu-rdc") && !only_compiles
    }

    /// The folders that its `-B` options name, each with the places of the option's words.
    pub(super) fn prefixes(&self) -> impl Iterator<Item = (PathBuf, std::ops::Range<usize>)> {
        self.words.iter().enumerate().filter_map(|(index, word)| match word.as_encoded_bytes() {
            b"-B" | b"--prefix" => Some((self.words.get(index + 1)?.into(), index..index + 2)),
            word => {
                let folder = word.strip_prefix(b"-B").or(word.strip_prefix(b"--prefix="))?;
                Some((files::os_string(folder).into(), index..index + 1))
            }
        })
    }

    /// Whether it finds fatlink when it looks for `lld`, so that the device links of HIP's old driver are fatlink's.
    pub(super) fn finds_our_lld(&self) -> bool {
        let searched = env::var_os("COMPILER_PATH").unwrap_or_default();
        // No `PATH` has fatlink as `ld`, so that name too was found in one of the driver's folders.
        let own = env::args_os().next().map(PathBuf::from).filter(|own| own.ends_with("ld"));
        let own_folder = own.as_deref().and_then(Path::parent).map(Path::to_owned);
        let mut folders =
            self.prefixes().map(|(folder, _)| folder).chain(env::split_paths(&searched)).chain(own_folder);
        folders.any(|folder| has_our_lld(&folder))
    }

    /// Its arguments, which are close enough to a linker's to find its output and its inputs.
    pub(super) fn as_link_line(&self) -> LinkLine {
        LinkLine::new(self.words.clone(), Flavor::Gnu)
    }

    /// The options that it passes on to the host linker, as a line of their own.
    pub(super) fn as_host_linkers_line(&self) -> LinkLine {
        LinkLine::new(self.linker_words(), Flavor::Gnu)
    }

    /// The objects and libraries that the user has given it.
    pub(super) fn input_files(&self, arena: &Arena) -> Vec<PathBuf> {
        let line = self.as_link_line();
        let lld = LinkerProgram::new(Path::new("ld.lld"), &line);
        inputs::open(&line, &lld, arena).map(|inputs| inputs.files()).unwrap_or_default()
    }

    /// What it passes on to the host linker.
    pub(crate) fn linker_words(&self) -> Vec<OsString> {
        let mut passed = Vec::new();
        let mut words = self.words.iter();
        while let Some(word) = words.next() {
            match linker_list(word) {
                Some(items) => passed.extend(items),
                None if word == "-Xlinker" => passed.extend(words.next().cloned()),
                None => {}
            }
        }
        passed
    }
}

/// The items of a `-Wl,` list, if the word is one.
pub(super) fn linker_list(word: &OsStr) -> Option<Vec<OsString>> {
    let list = word.as_encoded_bytes().strip_prefix(b"-Wl,")?;
    Some(list.split(|&byte| byte == b',').map(files::os_string).collect())
}

pub(super) fn has_our_lld(folder: &Path) -> bool {
    identity::is_fatlink(&folder.join(HIP_LINKER))
}

/// A response file that was a pipe is empty by now, and is left out.
pub(super) fn with_response_files(mut words: Vec<OsString>) -> Vec<OsString> {
    words.retain(args::can_reread);
    expand_response_files(&words, Flavor::Gnu).unwrap_or(words)
}

pub(super) fn name_of(program: &Path) -> String {
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
