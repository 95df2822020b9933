//! Parses a command line in the syntax of LLVM's tools (`llvm::cl`).
//!
//! An option has one or two dashes. Its value follows `=`, or is the next argument. A flag can be turned off with
//! `-flag=false`, and `@FILE` stands for the arguments in a file.
//!
//! fatlink's replacements for LLVM's bundler and packager each describe their options in a [`ToolSyntax`], and query
//! the [`ParsedOptions`] that it returns.

use std::{
    ffi::{OsStr, OsString},
    fmt::Write,
    str::FromStr,
};

use bstr::ByteSlice;

use crate::{
    base::{Error, Result, sys::files::os_string},
    cli::output,
    linkers::{inputs::expand_response_files, line::Flavor},
};

/// An option's name, the name of its value, and its help text. The value's name is empty for a flag.
pub(super) type OptionDefinition = (&'static str, &'static str, &'static str);

/// The options that ask for help.
const HELP: [&str; 5] = ["h", "help", "help-hidden", "help-list", "help-list-hidden"];
/// Options that every LLVM tool takes, and that change no output.
const IGNORED: [&str; 3] = ["color", "print-options", "print-all-options"];

/// The options that one tool accepts.
pub(super) struct ToolSyntax {
    pub(super) name: &'static str,
    pub(super) usage: &'static str,
    pub(super) options: &'static [OptionDefinition],
}

/// A parsed command line.
#[derive(Default)]
pub(super) struct ParsedOptions {
    /// The name and value of each option, in the order of the command line.
    occurrences: Vec<(&'static str, OsString)>,
    pub(super) positional: Vec<OsString>,
}

impl ToolSyntax {
    /// Parses the arguments. Returns `None` if they asked for help or for the version, which has then been printed.
    pub(super) fn parse(&self, args: &[OsString]) -> Result<Option<ParsedOptions>> {
        let mut options = ParsedOptions::default();
        let mut args = expand_response_files(args, Flavor::Gnu)?.into_iter();
        while let Some(arg) = args.next() {
            let bytes = arg.as_encoded_bytes();
            // A dash alone names a standard stream, and is no option.
            let without_dashes = if arg == "-" { None } else { bytes.strip_prefix(b"--").or(bytes.strip_prefix(b"-")) };
            let Some(option) = without_dashes else {
                options.positional.push(arg);
                continue;
            };
            let (name, value) = option.split_once_str("=").map_or((option, None), |(name, value)| (name, Some(value)));
            match &*String::from_utf8_lossy(name) {
                // Everything after `--` is positional.
                "" => options.positional.extend(args.by_ref()),
                "version" => {
                    let version = env!("CARGO_PKG_VERSION");
                    return output::print(format_args!("{} of fatlink {version}\n", self.name)).map(|()| None);
                }
                name if HELP.contains(&name) => return self.print_help().map(|()| None),
                name if IGNORED.contains(&name) => {}
                name => {
                    let &(name, value_name, _) = self.find(name)?;
                    let value = match value {
                        Some(value) => os_string(value),
                        None if value_name.is_empty() => "true".into(),
                        None => args.next().ok_or_else(|| Error::usage(format!("--{name} needs a value")))?,
                    };
                    options.occurrences.push((name, value));
                }
            }
        }
        Ok(Some(options))
    }

    fn find(&self, name: &str) -> Result<&OptionDefinition> {
        self.options.iter().find(|(known, ..)| *known == name).ok_or_else(|| {
            Error::unsupported(format!("unknown option --{name}"))
                .help(format!("`{} --help` lists the options", self.name))
        })
    }

    pub(super) fn print_help(&self) -> Result<()> {
        let mut text = format!("USAGE: {} {}\n\nOPTIONS:\n", self.name, self.usage);
        let common = [("help", "", "Print this text"), ("version", "", "Print the version")];
        for (name, value, help) in self.options.iter().chain(&common) {
            let dashes = if name.len() == 1 { "-" } else { "--" };
            let option = if value.is_empty() { format!("{dashes}{name}") } else { format!("{dashes}{name}={value}") };
            let _ = writeln!(text, "  {option:<28} {help}");
        }
        output::print(text)
    }
}

impl ParsedOptions {
    /// Returns every value that was given for an option.
    pub(super) fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a OsStr> {
        self.occurrences.iter().filter(move |(option, _)| *option == name).map(|(_, value)| value.as_os_str())
    }

    /// Returns the items of an option that takes a list with commas.
    pub(super) fn list(&self, name: &str) -> Vec<OsString> {
        self.all(name).flat_map(|value| value.as_encoded_bytes().split_str(",").map(os_string)).collect()
    }

    pub(super) fn last(&self, name: &str) -> Option<&OsStr> {
        self.all(name).last()
    }

    /// Returns whether a flag is on, or `None` if it was not given.
    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.value(name, "true or false", |text| match text.to_lowercase().as_str() {
            "" | "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        })
    }

    pub(super) fn is_set(&self, name: &str) -> Result<bool> {
        Ok(self.flag(name)?.unwrap_or(false))
    }

    pub(super) fn number<T: FromStr + TryFrom<u32>>(&self, name: &str) -> Result<Option<T>> {
        self.value(name, "a number", |text| match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok()?.try_into().ok(),
            None => text.parse().ok(),
        })
    }

    /// Parses the last value of an option. `expected` describes a valid value for the error message.
    fn value<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let read = |value: &OsStr| {
            let text = value.to_string_lossy();
            parse(&text).ok_or_else(|| Error::usage(format!("--{name} takes {expected}, not `{text}`")))
        };
        self.last(name).map(read).transpose()
    }
}
