//! Rewrites a device linker's command line to work in a job's own folder, and lists every file that it reads.
//!
//! A *job* is a run of tools that fatlink caches as a whole. It does not run in the user's folder, so each path in an
//! option becomes absolute. The job's cache key must cover each file that the linker reads. If an option may read or
//! write files that fatlink cannot list, the job is not cached.
//!
//! [`DeviceLine::parse`] gets the arguments that clang and the user have chosen. The job is later built from its
//! result.

use std::{
    ffi::{OsStr, OsString},
    path::{self, Path, PathBuf},
};

use bstr::ByteSlice;

use super::LinkerOption;
use crate::{
    base::{Arena, sys::files},
    format::host::read,
    jobs::job::{Arg, Footprint},
    linkers::{
        inputs::find_library,
        line::options::{self, Dialect, OptionValueKind, ParsedOption},
    },
};

/// The argument that stands for all the device code in the linker's command.
pub(crate) const PLACEHOLDER: &str = "device-code.o";

/// A device linker's arguments, without the device code and the output.
#[derive(Debug, Default)]
pub(crate) struct DeviceLine {
    /// The options that come before the device code.
    pub(crate) before: Vec<LinkerOption>,
    /// The options that come after the device code.
    pub(crate) after: Vec<LinkerOption>,
    /// The objects and archives that were taken off the command line, each with whether `--whole-archive` applied to
    /// it.
    pub(crate) removed_inputs: Vec<(PathBuf, bool)>,
    /// The input files that stay on the command line.
    pub(crate) left: Vec<PathBuf>,
    /// The `-l` names that no folder has.
    pub(crate) missing: Vec<OsString>,
    /// The symbols of `-u`.
    pub(crate) roots: Vec<OsString>,
    pub(crate) files: Files,
}

/// The files that options name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Files {
    /// The files and folders that the job reads.
    pub(crate) read: Vec<PathBuf>,
    /// The reason why the job cannot be cached, if it may read other files or writes some of its own.
    pub(crate) uncacheable: Option<String>,
}

impl DeviceLine {
    /// Parses a linker's arguments, in which [`PLACEHOLDER`] stands for the device code.
    ///
    /// `-l` looks in the folders of `-L` and then in `last_folders`, and finds shared libraries only if
    /// `allows_shared`. `should_remove` chooses the files that leave the command line because fatlink picks members
    /// from them itself.
    pub(crate) fn parse(
        args: &[OsString],
        last_folders: &[PathBuf],
        allows_shared: bool,
        should_remove: impl Fn(&Path) -> bool,
    ) -> Self {
        let options: Vec<ParsedOption<'_>> = options::split(args, Dialect::Device).collect();
        let search_folders: Vec<PathBuf> = options
            .iter()
            .filter_map(|option| option.value_if("library-path"))
            .chain(last_folders.iter().map(OsString::from))
            .map(absolute)
            .collect();
        let mut line = Self::default();
        let mut is_past_device_code = false;
        let mut is_whole_archive = false;
        for option in options {
            let arg = &option.args[0];
            let library = option.value_if("library");
            let file = match &library {
                Some(name) => find_library(name, &search_folders, !allows_shared).next(),
                None => Some(absolute(arg)).filter(|path| option.name.is_none() && path.is_file()),
            };
            line.roots.extend(option.value_if("undefined"));
            match option.name {
                Some("whole-archive") => is_whole_archive = true,
                Some("no-whole-archive") => is_whole_archive = false,
                _ => {}
            }
            let kept: LinkerOption = match (&file, library) {
                _ if arg == PLACEHOLDER => {
                    is_past_device_code = true;
                    continue;
                }
                _ if arg == "-o" => continue,
                (Some(file), _) if should_remove(file) => {
                    line.removed_inputs.push((file.clone(), is_whole_archive));
                    continue;
                }
                (None, Some(name)) if !allows_shared => {
                    line.missing.push(name);
                    continue;
                }
                (_, Some(name)) => vec![Arg::literal([OsStr::new("-l"), &name].into_iter().collect::<OsString>())],
                (Some(file), None) => vec![input_file_arg(file)],
                (None, None) => match option.value_if("library-path") {
                    Some(folder) => vec![Arg::path("-L", &absolute(folder))],
                    None => line.files.account_for(option.args),
                },
            };
            if let Some(file) = file {
                line.files.read.push(file.clone());
                line.left.push(file);
            }
            if is_past_device_code {
                line.after.push(kept);
            } else {
                line.before.push(kept);
            }
        }
        line
    }
}

/// The argument for an input file. The path of a shared library without a soname ends up in the image, so that path
/// must be in the cache key.
fn input_file_arg(file: &Path) -> Arg {
    let is_shared_library = file.file_name().unwrap_or_default().to_string_lossy().contains(".so");
    if is_shared_library && !has_soname(file) { Arg::literal(file) } else { Arg::path("", file) }
}

impl Files {
    /// Records the file that an option's value names, if it names one, and gives the option with that path made
    /// absolute.
    pub(crate) fn account_for(&mut self, option: &[OsString]) -> LinkerOption {
        let mut args: LinkerOption = option.iter().map(Arg::literal).collect();
        let last = option[option.len() - 1].as_encoded_bytes();
        let start = match last {
            // `-TFILE` and `-RFILE` have no `=` before their values.
            [b'-', b'T' | b'R', _, ..] if option.len() == 1 && !last.contains(&b'=') => 2,
            _ => value_start(last, option.len() > 1),
        };
        let (prefix, value) = last.split_at(start);
        if value.is_empty() || value.starts_with(b"-") {
            if last.find("save-temps").is_some() || last.find("time-trace").is_some() {
                self.uncacheable = Some(format!("{} writes files of its own", option[0].display()));
            }
            return args;
        }
        // In `-plugin-opt=-stats-file=x` the innermost name counts.
        let name = if start == 0 { option[0].as_encoded_bytes() } else { prefix.trim_end_with(|c| c == '=') };
        let name = name.rsplit_str("=").next().unwrap_or_default().to_str_lossy();
        let name = name.trim_start_matches('-');
        let kind = options::value_of(name);
        // The files that are found in the system root are accounted for one by one.
        let is_text = matches!(kind, OptionValueKind::Text | OptionValueKind::Verbatim) || name == "sysroot";
        let has_no_value = start == 0 && option.len() == 1;
        if is_text || has_no_value || value.iter().all(u8::is_ascii_digit) {
            return args;
        }
        let path = absolute(files::os_string(value));
        if self.record_value(name, kind, value, &path) {
            args.pop();
            args.push(Arg::path(files::os_string(prefix), &path));
        }
        args
    }

    /// Records what the option `name` does with a value that may be a path, and says whether the value is one. `path`
    /// is the value made absolute.
    fn record_value(&mut self, name: &str, kind: OptionValueKind, value: &[u8], path: &Path) -> bool {
        let is_read = kind == OptionValueKind::Read;
        let looks_like_path = value.find_byteset(b"/.").is_some();
        let may_be_path = is_read || looks_like_path;
        match kind {
            OptionValueKind::List => {
                self.uncacheable = Some(format!("{name} may name further files"));
                path.is_file()
            }
            OptionValueKind::Written => {
                self.uncacheable = Some(format!("{name} writes {}", path.display()));
                true
            }
            _ if may_be_path && path.is_file() => {
                self.read.push(path.to_owned());
                true
            }
            // The script is in one of the library folders, where the linker's other inputs are looked for.
            _ if matches!(name, "T" | "script") => false,
            _ if (may_be_path && path.exists()) || is_read || value.contains(&b'/') => {
                self.uncacheable = Some(format!("it is not known what {name} does with {}", path.display()));
                looks_like_path || path.exists()
            }
            _ => false,
        }
    }

    /// What the cache must know of these files: either their paths, or the reason not to cache the job.
    pub(crate) fn footprint(self) -> Footprint {
        self.uncacheable.map_or(Footprint::Known(self.read), Footprint::Unknown)
    }
}

/// Where the value begins in `-name=value` or `-outer=-name=value`. A path may hold `=` itself.
///
/// `is_separate` says that the argument follows its option's name, and so may be nothing but a value.
fn value_start(arg: &[u8], is_separate: bool) -> usize {
    if is_separate && !arg.starts_with(b"-") && !arg.find_byte(b'=').is_some_and(|at| is_name(&arg[..at])) {
        return 0;
    }
    let mut start = 0;
    while let Some(at) = arg[start..].find_byte(b'=').filter(|&at| is_name(&arg[start..start + at])) {
        start += at + 1;
    }
    start
}

fn is_name(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Whether a shared library has a `DT_SONAME`. An output asks for a library by its soname, or else by the path that the
/// linker was given.
pub(crate) fn has_soname(library: &Path) -> bool {
    Arena::default().map(library).is_ok_and(read::has_soname)
}

pub(super) fn absolute(path: impl AsRef<Path>) -> PathBuf {
    path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned())
}
