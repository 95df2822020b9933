//! Reads the command line of the compiler driver (clang or flang) that started this link.
//!
//! A driver passes only some of the user's options on to its linker. fatlink needs others, such as `-fgpu-rdc` and
//! `-B`, so it asks the operating system for the arguments of its parent process.
//!
//! "HIP's old driver" is clang without `--offload-new-driver`. It runs `lld` once for each GPU, and then the host
//! linker.
//!
//! The user puts fatlink in a linker's place with `-B DIR`, where `DIR` has fatlink under names such as `ld` and `lld`.
//! "Our lld" below is such an `lld`. A *device link* links the device code for one GPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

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
    /// The driver's arguments, with each response file replaced by its content.
    pub(crate) args: Vec<OsString>,
    pub(super) process: Process,
}

impl Clang {
    /// The parent process, if the system shows it and it is clang or flang.
    #[cfg(feature = "cli")]
    pub(crate) fn parent() -> Option<Self> {
        let process = Process::parent_of_this()?;
        let is_driver = |name: &str| name.contains("clang") || name.contains("flang");
        let program = process.program().filter(|program| is_driver(&name_of(program)))?;
        Some(Self { program, args: with_response_files(process.arguments()), process })
    }

    /// Whether the driver links HIP code with `-fgpu-rdc` in effect.
    pub(crate) fn links_relocatable_hip(&self) -> bool {
        let last_choice = self.args.iter().rfind(|arg| *arg == "-fgpu-rdc" || *arg == "-fno-gpu-rdc");
        let only_compiles = self.args.iter().any(|arg| arg == "-c" || arg == "-S");
        last_choice.is_some_and(|arg| arg == "-fgpu-rdc") && !only_compiles
    }

    /// The folders that the driver's `-B` and `--prefix` options name, each with the range of [`Self::args`] that the
    /// option takes.
    pub(super) fn prefixes(&self) -> impl Iterator<Item = (PathBuf, std::ops::Range<usize>)> {
        self.args.iter().enumerate().filter_map(|(index, arg)| match arg.as_encoded_bytes() {
            b"-B" | b"--prefix" => Some((self.args.get(index + 1)?.into(), index..index + 2)),
            arg => {
                let folder = arg.strip_prefix(b"-B").or(arg.strip_prefix(b"--prefix="))?;
                Some((files::os_string(folder).into(), index..index + 1))
            }
        })
    }

    /// Whether the driver finds fatlink when it looks for `lld`. If so, fatlink makes the device links of HIP's old
    /// driver.
    pub(super) fn finds_our_lld(&self) -> bool {
        let compiler_path = env::var_os("COMPILER_PATH").unwrap_or_default();
        // fatlink is never on `PATH` as `ld`. If it was started under that name, its folder is one that the driver
        // searches.
        let started_as_ld = env::args_os().next().map(PathBuf::from).filter(|program| program.ends_with("ld"));
        let folder_of_ld = started_as_ld.as_deref().and_then(Path::parent).map(Path::to_owned);
        let prefixes = self.prefixes().map(|(folder, _)| folder);
        let mut folders = prefixes.chain(env::split_paths(&compiler_path)).chain(folder_of_ld);
        folders.any(|folder| has_our_lld(&folder))
    }

    /// The driver's arguments, read as if they were a linker's. The two syntaxes are close enough to find the output
    /// and the inputs.
    pub(super) fn as_link_line(&self) -> LinkLine {
        LinkLine::new(self.args.clone(), Flavor::Gnu)
    }

    /// The result of [`Self::linker_args`], as a linker's command line.
    pub(super) fn as_host_linkers_line(&self) -> LinkLine {
        LinkLine::new(self.linker_args(), Flavor::Gnu)
    }

    /// The objects and libraries that the user has given to the driver.
    pub(super) fn input_files(&self, arena: &Arena) -> Vec<PathBuf> {
        let line = self.as_link_line();
        let lld = LinkerProgram::new(Path::new("ld.lld"), &line);
        inputs::open(&line, &lld, arena).map(|inputs| inputs.files()).unwrap_or_default()
    }

    /// The arguments that the driver passes on to the host linker for `-Wl,` and `-Xlinker`.
    pub(crate) fn linker_args(&self) -> Vec<OsString> {
        let mut passed = Vec::new();
        let mut args = self.args.iter();
        while let Some(arg) = args.next() {
            match linker_list(arg) {
                Some(items) => passed.extend(items),
                None if arg == "-Xlinker" => passed.extend(args.next().cloned()),
                None => {}
            }
        }
        passed
    }
}

/// The comma-separated items of an argument such as `-Wl,-z,defs`, or `None` if the argument does not start with
/// `-Wl,`.
pub(super) fn linker_list(arg: &OsStr) -> Option<Vec<OsString>> {
    let list = arg.as_encoded_bytes().strip_prefix(b"-Wl,")?;
    Some(list.split(|&byte| byte == b',').map(files::os_string).collect())
}

/// Whether the `lld` in this folder is fatlink under another name.
pub(super) fn has_our_lld(folder: &Path) -> bool {
    identity::is_fatlink(&folder.join(HIP_LINKER))
}

/// Replaces each `@FILE` among the arguments by the file's content. A response file that was a pipe is left out,
/// because the driver has already emptied it.
pub(super) fn with_response_files(mut args: Vec<OsString>) -> Vec<OsString> {
    args.retain(inputs::can_reread);
    expand_response_files(&args, Flavor::Gnu).unwrap_or(args)
}

/// The file name of a program, without its folder.
pub(super) fn name_of(program: &Path) -> String {
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
