//! A device linker's command line, made to work in a job's own folder, and every file that it reads.

use std::{
    ffi::{OsStr, OsString},
    path::{self, Path, PathBuf},
};

use bstr::ByteSlice;

use super::{LinkerOption, driver::PLACEHOLDER};
use crate::{
    base::{Arena, sys::files},
    format::host::read,
    jobs::job::{Arg, Footprint},
    linkers::{
        inputs::find_library,
        line::options::{self, Dialect, Opt, OptionValueKind},
    },
};

#[derive(Debug, Default)]
pub(crate) struct DeviceLine {
    pub(crate) before: Vec<LinkerOption>,
    pub(crate) after: Vec<LinkerOption>,
    /// The objects and archives that were taken off the line, and whether each is linked whole.
    pub(crate) taken: Vec<(PathBuf, bool)>,
    /// The files that stay on it.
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
    pub(crate) read: Vec<PathBuf>,
    /// Why they are not the whole story.
    pub(crate) uncacheable: Option<String>,
}

impl DeviceLine {
    /// `-l` looks in `last_folders` after those of `-L`.
    /// `take` says which files fatlink picks members from itself. `shared` lets `-l` find shared libraries.
    pub(crate) fn parse(
        words: &[OsString],
        last_folders: &[PathBuf],
        shared: bool,
        take: impl Fn(&Path) -> bool,
    ) -> Self {
        let options: Vec<Opt<'_>> = options::split(words, Dialect::Device).collect();
        let search: Vec<PathBuf> = options
            .iter()
            .filter_map(|option| option.value_if("library-path"))
            .chain(last_folders.iter().map(OsString::from))
            .map(absolute)
            .collect();
        let mut line = Self::default();
        let (mut past_inputs, mut whole) = (false, false);
        for option in options {
            let word = &option.words[0];
            let library = option.value_if("library");
            let file = match &library {
                Some(name) => find_library(name, &search, !shared).next(),
                None => Some(absolute(word)).filter(|path| option.name.is_none() && path.is_file()),
            };
            line.roots.extend(option.value_if("undefined"));
            match option.name {
                Some("whole-archive") => whole = true,
                Some("no-whole-archive") => whole = false,
                _ => {}
            }
            let file_name =
                file.as_ref().and_then(|file| file.file_name()).unwrap_or_default().to_string_lossy().into_owned();
            let named = file.clone();
            let kept: LinkerOption = match (file, library) {
                _ if word == PLACEHOLDER => {
                    past_inputs = true;
                    continue;
                }
                _ if word == "-o" => continue,
                (Some(file), _) if take(&file) => {
                    line.taken.push((file, whole));
                    continue;
                }
                (None, Some(name)) if !shared => {
                    line.missing.push(name);
                    continue;
                }
                (_, Some(name)) => vec![Arg::word([OsStr::new("-l"), &name].into_iter().collect::<OsString>())],
                // The path of a shared library without a soname ends up in the image.
                (Some(file), None) if file_name.contains(".so") && !has_soname(&file) => vec![Arg::word(file)],
                (Some(file), None) => vec![Arg::path("", &file)],
                (None, None) => match option.value_if("library-path") {
                    Some(folder) => vec![Arg::path("-L", &absolute(folder))],
                    None => line.files.account_for(option.words),
                },
            };
            line.files.read.extend(named.clone());
            line.left.extend(named);
            (if past_inputs { &mut line.after } else { &mut line.before }).push(kept);
        }
        line
    }
}

impl Files {
    /// The option with the path in its value, if there is one, made absolute and recorded.
    pub(crate) fn account_for(&mut self, option: &[OsString]) -> LinkerOption {
        let mut args: LinkerOption = option.iter().map(Arg::word).collect();
        let last = option[option.len() - 1].as_encoded_bytes();
        let start = match last {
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
        if is_text || (start == 0 && option.len() == 1) || value.iter().all(u8::is_ascii_digit) {
            return args;
        }
        let path = absolute(files::os_string(value));
        let names_a_file = kind == OptionValueKind::Read;
        let plausible = names_a_file || value.find_byteset(b"/.").is_some();
        if kind == OptionValueKind::List {
            self.uncacheable = Some(format!("{name} may name further files"));
            if !path.is_file() {
                return args;
            }
        } else if kind == OptionValueKind::Written {
            self.uncacheable = Some(format!("{name} writes {}", path.display()));
        } else if plausible && path.is_file() {
            self.read.push(path.clone());
        } else if matches!(name, "T" | "script") {
            // It is in one of the library folders, where the linker's other inputs are looked for.
            return args;
        } else if (plausible && path.exists()) || names_a_file || value.contains(&b'/') {
            self.uncacheable = Some(format!("it is not known what {name} does with {}", path.display()));
            if !plausible || !(path.exists() || value.find_byteset(b"/.").is_some()) {
                return args;
            }
        } else {
            return args;
        }
        args.pop();
        args.push(Arg::path(files::os_string(prefix), &path));
        args
    }

    pub(crate) fn footprint(self) -> Footprint {
        self.uncacheable.map_or(Footprint::Known(self.read), Footprint::Unknown)
    }
}

/// Where the value begins in `-name=value` or `-outer=-name=value`. A path may hold `=` itself.
fn value_start(word: &[u8], separate: bool) -> usize {
    if separate && !word.starts_with(b"-") && !word.find_byte(b'=').is_some_and(|at| is_name(&word[..at])) {
        return 0;
    }
    let mut start = 0;
    while let Some(at) = word[start..].find_byte(b'=').filter(|&at| is_name(&word[start..start + at])) {
        start += at + 1;
    }
    start
}

fn is_name(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// A library that has one is asked for by it. Otherwise its path, as given, ends up in the output.
pub(crate) fn has_soname(library: &Path) -> bool {
    Arena::default().map(library).is_ok_and(read::has_soname)
}

pub(super) fn absolute(path: impl AsRef<Path>) -> PathBuf {
    path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned())
}
