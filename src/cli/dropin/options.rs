//! The command lines of LLVM's tools: one or two dashes, `=VALUE` or a word of its own, `-flag=false`, and `@FILE`.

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

/// An option's name, what its value is called (nothing for a flag), and its help.
pub(super) type OptionDefinition = (&'static str, &'static str, &'static str);

const HELP: [&str; 5] = ["h", "help", "help-hidden", "help-list", "help-list-hidden"];
/// Every LLVM tool takes these, and they change no output.
const IGNORED: [&str; 3] = ["color", "print-options", "print-all-options"];

pub(super) struct ToolSyntax {
    pub(super) name: &'static str,
    pub(super) usage: &'static str,
    pub(super) options: &'static [OptionDefinition],
}

#[derive(Default)]
pub(super) struct GivenOptions {
    given: Vec<(&'static str, OsString)>,
    pub(super) positional: Vec<OsString>,
}

impl ToolSyntax {
    /// `None` if the line asked for help or the version, which has then been printed.
    pub(super) fn parse(&self, args: &[OsString]) -> Result<Option<GivenOptions>> {
        let mut options = GivenOptions::default();
        let mut words = expand_response_files(args, Flavor::Gnu)?.into_iter();
        while let Some(word) = words.next() {
            let bytes = word.as_encoded_bytes();
            let Some(option) = bytes.strip_prefix(b"--").or(bytes.strip_prefix(b"-")).filter(|_| word != "-") else {
                options.positional.push(word);
                continue;
            };
            let (name, value) = option.split_once_str("=").map_or((option, None), |(name, value)| (name, Some(value)));
            match &*String::from_utf8_lossy(name) {
                "" => options.positional.extend(words.by_ref()),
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
                        None => words.next().ok_or_else(|| Error::usage(format!("--{name} needs a value")))?,
                    };
                    options.given.push((name, value));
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

impl GivenOptions {
    pub(super) fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a OsStr> {
        self.given.iter().filter(move |(given, _)| *given == name).map(|(_, value)| value.as_os_str())
    }

    /// The items of an option that takes a list with commas.
    pub(super) fn list(&self, name: &str) -> Vec<OsString> {
        self.all(name).flat_map(|value| value.as_encoded_bytes().split_str(",").map(os_string)).collect()
    }

    pub(super) fn last(&self, name: &str) -> Option<&OsStr> {
        self.all(name).last()
    }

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

    fn value<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let read = |value: &OsStr| {
            let text = value.to_string_lossy();
            parse(&text).ok_or_else(|| Error::usage(format!("--{name} takes {expected}, not `{text}`")))
        };
        self.last(name).map(read).transpose()
    }
}
