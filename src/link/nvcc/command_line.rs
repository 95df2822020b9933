//! nvcc's command line: its syntax, and that of the nvcc that has started this link, where the system shows it.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use bstr::ByteSlice;

use crate::{
    base::sys::{files, process::Process},
    link::driver::{name_of, with_response_files},
};

const OPTIONS: &str = include_str!("options.txt");
/// How deep option files may name each other, so that a file that names itself ends.
const MOST_NESTED_FILES: usize = 15;

#[derive(Debug, Default)]
pub(in crate::link) struct NvccLine {
    /// Each option under its long name, with its value. That of a switch is empty.
    pub(super) options: Vec<(&'static str, OsString)>,
    pub(super) files: Vec<PathBuf>,
    /// The options that nvcc does not have, or that lack their value.
    pub(super) unknown: Vec<OsString>,
}

impl NvccLine {
    /// Reads the words, and the option files that they name.
    pub(in crate::link) fn parse(words: &[OsString]) -> Self {
        let mut line = Self::default();
        line.add(words, MOST_NESTED_FILES);
        line
    }

    /// As [`Self::parse`], with the words that nvcc takes from its environment.
    pub(in crate::link) fn with_variables(words: &[OsString]) -> Self {
        let variable = |name| Vec::from_iter(env::var(name).unwrap_or_default().split_whitespace().map(OsString::from));
        Self::parse(&[&variable("NVCC_PREPEND_FLAGS"), words, &variable("NVCC_APPEND_FLAGS")].concat())
    }

    /// The line of the nvcc whose link this is. It is empty if there is none.
    ///
    /// nvcc starts the host compiler through a shell, and gcc starts the linker through `collect2`.
    pub(in crate::link) fn of_driver() -> Self {
        const MOST_STEPS_FROM_NVCC: usize = 6;
        let ancestors = std::iter::successors(Process::parent_of_this(), |process| process.parent());
        let is_nvcc = |process: &Process| process.program().is_some_and(|program| name_of(&program) == "nvcc");
        let nvcc = ancestors.take(MOST_STEPS_FROM_NVCC).find(is_nvcc);
        nvcc.map(|nvcc| Self::with_variables(&nvcc.arguments())).unwrap_or_default()
    }

    /// Reads option files to this `depth`.
    pub(super) fn add(&mut self, words: &[OsString], depth: usize) {
        let mut words = words.iter();
        while let Some(word) = words.next() {
            if !word.as_encoded_bytes().starts_with(b"-") {
                self.files.push(word.into());
                continue;
            }
            match option(word, &mut words) {
                Some(("options-file", list)) if depth > 0 => {
                    for file in items(&list) {
                        self.add_file(&file, depth - 1);
                    }
                }
                Some(("options-file", _)) | None => self.unknown.push(word.clone()),
                Some(option) => self.options.push(option),
            }
        }
    }

    fn add_file(&mut self, file: &OsStr, depth: usize) {
        // After one file has failed no other is read, or a file that names itself many times would not end.
        if self.unread_file().is_none() && std::path::Path::new(file).is_file() {
            self.add(&with_response_files(vec![[OsStr::new("@"), file].into_iter().collect()]), depth);
        } else {
            self.unknown.push([OsStr::new("--options-file="), file].into_iter().collect());
        }
    }

    /// The first word that names an option file which could not be read.
    pub(super) fn unread_file(&self) -> Option<&OsString> {
        let names_file = |word: &&OsString| {
            ["--options-file", "-optf"].iter().any(|own| word.as_encoded_bytes().starts_with_str(own))
        };
        self.unknown.iter().find(names_file)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.options.iter().any(|(own, _)| *own == name)
    }

    pub(super) fn values(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        self.options.iter().filter(move |(own, _)| *own == name).map(|(_, value)| &**value)
    }

    /// The items of all the comma-separated lists that an option is given.
    pub(super) fn items(&self, name: &str) -> impl Iterator<Item = OsString> {
        self.values(name).flat_map(items)
    }

    /// The words that an option such as `-Xnvlink` hands to its tool. nvcc starts the tool through a shell.
    pub(super) fn passed_on(&self, name: &str) -> Vec<OsString> {
        let split = |item: OsString| match shlex::bytes::split(item.as_encoded_bytes()) {
            Some(words) => words.iter().map(|word| files::os_string(word)).collect(),
            None => vec![item],
        };
        self.items(name).flat_map(split).collect()
    }

    /// The real GPUs that it names. nvcc makes no device link for `compute_80`.
    pub(in crate::link) fn gpus(&self) -> Vec<String> {
        let pairs = self.values("generate-code").filter_map(OsStr::to_str);
        let of_pairs = pairs.filter_map(|pair| Some(pair.split_once("code=")?.1));
        let architecture = self.values("gpu-architecture").last().filter(|_| !self.has("gpu-code"));
        let lists = of_pairs.chain(self.values("gpu-code").chain(architecture).filter_map(OsStr::to_str));
        let names = lists.flat_map(|list| list.split([',', '[', ']', '"', '\\']));
        let real = names.filter(|name| !name.is_empty() && !name.starts_with("compute_") && !name.starts_with("arch="));
        real.map(|name| name.replace("lto_", "sm_")).collect()
    }
}

/// One row of the table of options.
struct Spelling {
    long: &'static str,
    short: &'static str,
    takes_value: bool,
}

fn spellings() -> impl Iterator<Item = Spelling> {
    OPTIONS.lines().filter(|row| !row.starts_with('#')).filter_map(|row| {
        let mut fields = row.split(' ');
        Some(Spelling { long: fields.next()?, short: fields.next()?, takes_value: fields.next().is_some() })
    })
}

/// The option that a word starts. A value follows `=`, is the next word, or follows a name of one letter directly.
fn option<'w>(word: &OsStr, rest: &mut impl Iterator<Item = &'w OsString>) -> Option<(&'static str, OsString)> {
    let word = word.as_encoded_bytes();
    let (name, value) = word.split_once_str("=").map_or((word, None), |(name, value)| (name, Some(value)));
    let is_named = |known: &Spelling| match name.strip_prefix(b"--") {
        Some(long) => long == known.long.as_bytes(),
        None => &name[1..] == known.short.as_bytes(),
    };
    if let Some(known) = spellings().find(is_named) {
        let value = match value {
            Some(value) => files::os_string(value),
            None if known.takes_value => rest.next()?.clone(),
            None => OsString::new(),
        };
        return Some((known.long, value));
    }
    let (letter, value) = word[1..].split_at_checked(1)?;
    let known = spellings().find(|known| known.takes_value && known.short.as_bytes() == letter)?;
    Some((known.long, files::os_string(value)))
}

/// A comma that follows a backslash, or stands in double quotes, ends no item.
fn items(list: &OsStr) -> Vec<OsString> {
    let mut items = Vec::new();
    let mut item = Vec::new();
    let mut is_quoted = false;
    let mut bytes = list.as_encoded_bytes().iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' if !cfg!(windows) => item.extend(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            b',' if !is_quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(byte),
        }
    }
    items.push(item);
    items.iter().filter(|item| !item.is_empty()).map(|item| files::os_string(item)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> NvccLine {
        NvccLine::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn nvcc_names_the_gpus_that_it_makes_machine_code_for() {
        let read = |line| parse(line).gpus().join(" ");
        assert_eq!(read("-arch sm_70 -arch=sm_80"), "sm_80");
        assert_eq!(read("-arch=compute_80 -code=sm_86,compute_80"), "sm_86");
        assert_eq!(
            read("--generate-code=arch=compute_90,code=[compute_90,sm_90a] -gencode code=lto_80,arch=compute_80"),
            "sm_90a sm_80"
        );
        assert_eq!(read("-arch=compute_80"), "");
    }

    #[test]
    fn a_value_is_told_from_an_option_and_from_a_file() {
        let line = parse(r"-Xcompiler -G -lineinfo -lm,dl -DA=1 -I dir a.o -Xnvlink=-w,-kernels-used=f\,g -fPIC - -o");
        assert!(!line.has("device-debug") && line.has("generate-line-info"));
        assert_eq!(Vec::from_iter(line.items("library")), ["m", "dl"]);
        assert_eq!(line.passed_on("nvlink-options"), ["-w", "-kernels-used=f,g"]);
        assert_eq!(line.files, [PathBuf::from("a.o")]);
        assert_eq!(line.unknown, ["-fPIC", "-", "-o"]);
    }
}
