//! Parses nvcc's command line, which is either given to `fatlink dlink`, or read from the nvcc process that started
//! this link, if the operating system shows it.
//!
//! Each of nvcc's options has a long name, written with two dashes, and a short name, written with one. `options.txt`
//! lists both.
//!
//! The result is an [`NvccLine`], from which other files take the GPUs, the inputs and the options for the device link.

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

/// The table of nvcc's options. A row has the long name, the short name, and a third field if the option takes a value.
/// A row that starts with `#` is a comment.
const OPTIONS: &str = include_str!("options.txt");
/// The limit on how deeply option files may name each other, which ends a file that names itself.
const MOST_NESTED_FILES: usize = 15;

/// A parsed command line of nvcc.
#[derive(Debug, Default)]
pub(in crate::link) struct NvccLine {
    /// Each option under its long name, with its value, in order. The value of a switch is empty.
    pub(super) options: Vec<(&'static str, OsString)>,
    /// The input files.
    pub(super) files: Vec<PathBuf>,
    /// The options that nvcc does not have, or that lack their value.
    pub(super) unknown: Vec<OsString>,
}

impl NvccLine {
    /// Parses nvcc's arguments, and the option files that they name.
    pub(in crate::link) fn parse(args: &[OsString]) -> Self {
        let mut line = Self::default();
        line.add(args, MOST_NESTED_FILES);
        line
    }

    /// Parses nvcc's arguments together with those that nvcc takes from `NVCC_PREPEND_FLAGS` and `NVCC_APPEND_FLAGS`.
    pub(in crate::link) fn with_variables(args: &[OsString]) -> Self {
        let variable = |name| Vec::from_iter(env::var(name).unwrap_or_default().split_whitespace().map(OsString::from));
        Self::parse(&[&variable("NVCC_PREPEND_FLAGS"), args, &variable("NVCC_APPEND_FLAGS")].concat())
    }

    /// The command line of the nvcc that started this link, or an empty line if there is none.
    ///
    /// nvcc is not the parent process: it starts the host compiler through a shell, and gcc starts the linker through
    /// `collect2`.
    pub(in crate::link) fn of_driver() -> Self {
        const MOST_STEPS_FROM_NVCC: usize = 6;
        let ancestors = std::iter::successors(Process::parent_of_this(), |process| process.parent());
        let is_nvcc = |process: &Process| process.program().is_some_and(|program| name_of(&program) == "nvcc");
        let nvcc = ancestors.take(MOST_STEPS_FROM_NVCC).find(is_nvcc);
        nvcc.map(|nvcc| Self::with_variables(&nvcc.arguments())).unwrap_or_default()
    }

    /// Parses arguments and appends them to the command line. `depth` is the number of further levels of option files
    /// that may be read.
    pub(super) fn add(&mut self, args: &[OsString], depth: usize) {
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            if !arg.as_encoded_bytes().starts_with(b"-") {
                self.files.push(arg.into());
                continue;
            }
            match parse_option(arg, &mut args) {
                Some(("options-file", list)) if depth > 0 => {
                    for file in items(&list) {
                        self.add_file(&file, depth - 1);
                    }
                }
                Some(("options-file", _)) | None => self.unknown.push(arg.clone()),
                Some(option) => self.options.push(option),
            }
        }
    }

    /// Appends the arguments in an option file. A file that cannot be read is recorded in [`Self::unknown`].
    fn add_file(&mut self, file: &OsStr, depth: usize) {
        // No file is read after one has failed. A file that names itself several times would otherwise take exponential
        // time.
        if self.unread_file().is_none() && std::path::Path::new(file).is_file() {
            self.add(&with_response_files(vec![[OsStr::new("@"), file].into_iter().collect()]), depth);
        } else {
            self.unknown.push([OsStr::new("--options-file="), file].into_iter().collect());
        }
    }

    /// The first argument that names an option file which could not be read.
    pub(super) fn unread_file(&self) -> Option<&OsString> {
        let names_file = |arg: &&OsString| {
            ["--options-file", "-optf"].iter().any(|option| arg.as_encoded_bytes().starts_with_str(option))
        };
        self.unknown.iter().find(names_file)
    }

    /// Whether the command line has the option with this long name.
    pub(super) fn has(&self, name: &str) -> bool {
        self.options.iter().any(|(option, _)| *option == name)
    }

    /// The value of each occurrence of the option with this long name.
    pub(super) fn values(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        self.options.iter().filter(move |(option, _)| *option == name).map(|(_, value)| &**value)
    }

    /// The items of all the comma-separated lists that an option is given.
    pub(super) fn items(&self, name: &str) -> impl Iterator<Item = OsString> {
        self.values(name).flat_map(items)
    }

    /// The arguments that an option such as `-Xnvlink` hands to its tool. Each item is split as by a shell, since nvcc
    /// starts the tool through one.
    pub(super) fn passed_on(&self, name: &str) -> Vec<OsString> {
        let split = |item: OsString| match shlex::bytes::split(item.as_encoded_bytes()) {
            Some(args) => args.iter().map(|arg| files::os_string(arg)).collect(),
            None => vec![item],
        };
        self.items(name).flat_map(split).collect()
    }

    /// The real architectures (`sm_80`) that `-gencode`, `-code` and `-arch` name. Virtual ones (`compute_80`) are left
    /// out, since nvcc makes no device link for them.
    pub(in crate::link) fn gpus(&self) -> Vec<String> {
        let gencodes = self.values("generate-code").filter_map(OsStr::to_str);
        let gencode_lists = gencodes.filter_map(|gencode| Some(gencode.split_once("code=")?.1));
        // `-arch` stands for the code to make only if there is no `-code`.
        let architecture = if self.has("gpu-code") { None } else { self.values("gpu-architecture").last() };
        let lists = gencode_lists.chain(self.values("gpu-code").chain(architecture).filter_map(OsStr::to_str));
        let names = lists.flat_map(|list| list.split([',', '[', ']', '"', '\\']));
        let real = names.filter(|name| !name.is_empty() && !name.starts_with("compute_") && !name.starts_with("arch="));
        real.map(|name| name.replace("lto_", "sm_")).collect()
    }
}

/// One row of the table of options.
struct OptionRow {
    long: &'static str,
    short: &'static str,
    takes_value: bool,
}

fn option_rows() -> impl Iterator<Item = OptionRow> {
    OPTIONS.lines().filter(|row| !row.starts_with('#')).filter_map(|row| {
        let mut fields = row.split(' ');
        Some(OptionRow { long: fields.next()?, short: fields.next()?, takes_value: fields.next().is_some() })
    })
}

/// Parses the option in `arg`, which starts with a dash, into its long name and its value. The value follows `=`, is
/// the next argument in `rest`, or follows a name of one letter directly, as in `-lm`. The result is `None` if the
/// option is unknown or lacks its value.
fn parse_option<'w>(arg: &OsStr, rest: &mut impl Iterator<Item = &'w OsString>) -> Option<(&'static str, OsString)> {
    let arg = arg.as_encoded_bytes();
    let (name, value) = arg.split_once_str("=").map_or((arg, None), |(name, value)| (name, Some(value)));
    let is_named = |known: &OptionRow| match name.strip_prefix(b"--") {
        Some(long) => long == known.long.as_bytes(),
        None => &name[1..] == known.short.as_bytes(),
    };
    if let Some(known) = option_rows().find(is_named) {
        let value = match value {
            Some(value) => files::os_string(value),
            None if known.takes_value => rest.next()?.clone(),
            None => OsString::new(),
        };
        return Some((known.long, value));
    }
    let (letter, value) = arg[1..].split_at_checked(1)?;
    let known = option_rows().find(|known| known.takes_value && known.short.as_bytes() == letter)?;
    Some((known.long, files::os_string(value)))
}

/// The items of a comma-separated list, without the empty ones. A comma that follows a backslash, or that stands in
/// double quotes, is part of its item.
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
