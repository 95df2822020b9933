//! Reads the option files that `--offload-options=FILE` names. Such a file holds fatlink's options as on a command
//! line, on any number of lines, with shell quotes and `#` comments.
//!
//! `settings.rs` calls [`apply`], which changes the link's [`Options`]. A *target rule* is one item of `--offload` or
//! `--no-offload`, which add and remove GPUs. An *alias* is a name that `--offload-alias` gives to a list of GPUs.

use std::{ffi::OsString, fs, io::Read, path::Path};

use super::{
    Options,
    settings::{self, OptionContext},
    targets::{TargetRule, TargetSpec},
};
use crate::base::{Error, Result};

/// The largest option file that is read, which is 1 MiB.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// An option file, split into arguments.
pub(in crate::link) struct OptionFile {
    pub(in crate::link) args: Vec<OsString>,
    /// The line and the column at which each of `args` starts, counted from 1.
    positions: Vec<(usize, usize)>,
}

/// Reads an option file and splits it into arguments, without checking what they mean.
pub(in crate::link) fn read(path: &Path) -> Result<OptionFile> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io("read", path, &cause))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(Error::limit(format!("{} is over 1 MiB, the limit for an option file", path.display())));
    }
    // The decoder honours a byte-order mark, so a file in UTF-16 is read too.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);

    let mut args: Vec<OsString> = Vec::new();
    let mut positions: Vec<(usize, usize)> = Vec::new();
    // A line may end in LF, CR LF or CR.
    let lines = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
    for (line, number) in lines.zip(1..) {
        for (column, arg) in split(line) {
            let arg = arg.ok_or_else(|| Error::usage("this quote is never closed").on_line(path, number, column))?;
            args.push(arg.into());
            positions.push((number, column));
        }
    }
    Ok(OptionFile { args, positions })
}

/// Applies the options in the file at `path`. An error names the line and column of its option.
pub(super) fn apply(options: &mut Options, path: &Path) -> Result<()> {
    let OptionFile { args, positions } = read(path)?;
    options.option_files.push(path.to_owned());
    let mut next = 0;
    let mut rule_positions: Vec<(usize, usize)> = Vec::new();
    let first_rule = options.choice.rules.len();
    while next < args.len() {
        let (line, column) = positions[next];
        next += take_option(options, &args[next..]).map_err(|error| error.on_line(path, line, column))?;
        // Each target rule that this option has added gets the option's position.
        rule_positions.resize(options.choice.rules.len() - first_rule, (line, column));
    }
    // The target rules are checked last, since an alias may be defined below its use.
    for (TargetRule::Add(text) | TargetRule::Remove(text), (line, column)) in
        options.choice.rules[first_rule..].iter().zip(rule_positions)
    {
        TargetSpec::parse(text, &options.choice.aliases).map_err(|error| error.on_line(path, line, column))?;
    }
    Ok(())
}

/// Applies the option at the start of `args`, and returns the number of arguments that it takes.
fn take_option(options: &mut Options, args: &[OsString]) -> Result<usize> {
    let arg = args[0].to_string_lossy();
    if arg.trim_start_matches("--").trim_start_matches("fatlink-").starts_with("offload-options") {
        return Err(Error::usage("an option file cannot include another"));
    }
    match settings::take(options, args, OptionContext::Alone)? {
        0 => Err(Error::usage(format!("`{arg}` is not an option of fatlink"))
            .help("write options as on the command line, and quote a value that has blanks: \"--offload=RTX 4090\"")),
        taken => Ok(taken),
    }
}

/// Splits a line into its arguments, each with its column and without its quotes. An argument is `None` if it has a
/// quote that is never closed.
fn split(line: &str) -> Vec<(usize, Option<String>)> {
    let mut args = Vec::new();
    let mut rest = line;
    let mut column = 1;
    loop {
        let (blanks, text) = rest.split_at(rest.len() - rest.trim_start().len());
        if text.is_empty() || text.starts_with('#') {
            return args;
        }
        let arg;
        (arg, rest) = text.split_at(arg_length(text));
        column += blanks.chars().count();
        args.push((column, shlex::split(arg).map(|parts| parts.concat())));
        column += arg.chars().count();
    }
}

/// The length in bytes of the argument at the start of `text`. A blank after a comma does not end the argument, since
/// people write lists that way.
fn arg_length(text: &str) -> usize {
    let mut quote = None;
    let mut is_escaped = false;
    // Blanks since the comma leave `after_comma` set.
    let mut after_comma = false;
    let mut after_blank = false;
    for (at, c) in text.char_indices() {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            (None, '#') if after_blank && after_comma => return at,
            (None, _) if c.is_whitespace() && !after_comma => return at,
            _ => {}
        }
        after_blank = c.is_whitespace();
        after_comma = c == ',' || (after_comma && after_blank);
    }
    text.len()
}
