//! Option files: the words of a command line, on any number of lines, with shell quotes and `#` comments.

use std::{ffi::OsString, fs, path::Path};

use super::{
    Options,
    settings::{self, OptionContext},
};
use crate::{
    base::{Error, Result},
    link::targets::choice::{TargetRule, TargetSpec},
};

const MAX_SIZE: u64 = 1 << 20;

pub(in crate::link) struct OptionFile {
    pub(in crate::link) words: Vec<OsString>,
    /// The line and the column of each word.
    places: Vec<(usize, usize)>,
}

pub(in crate::link) fn read(path: &Path) -> Result<OptionFile> {
    let read = |cause| Error::io("read", path, &cause);
    let bytes = fs::File::open(path).and_then(|file| {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(file, MAX_SIZE + 1), &mut bytes).map(|_| bytes)
    });
    let bytes = bytes.map_err(read)?;
    if bytes.len() as u64 > MAX_SIZE {
        return Err(Error::limit(format!("{} is over 1 MiB, the limit for an option file", path.display())));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);

    let mut words: Vec<OsString> = Vec::new();
    let mut places: Vec<(usize, usize)> = Vec::new();
    for (line, number) in text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r')).zip(1..) {
        for (column, word) in split(line) {
            let word = word.ok_or_else(|| Error::usage("this quote is never closed").on_line(path, number, column))?;
            words.push(word.into());
            places.push((number, column));
        }
    }
    Ok(OptionFile { words, places })
}

pub(super) fn apply(options: &mut Options, path: &Path) -> Result<()> {
    let OptionFile { words, places } = read(path)?;
    options.option_files.push(path.to_owned());
    let mut next = 0;
    let mut rules: Vec<(usize, usize)> = Vec::new();
    let first_rule = options.choice.rules.len();
    while next < words.len() {
        let (line, column) = places[next];
        next += take(options, &words[next..]).map_err(|error| error.on_line(path, line, column))?;
        rules.resize(options.choice.rules.len() - first_rule, (line, column));
    }
    // Only now, since an alias may be defined below its use.
    for (TargetRule::Add(text) | TargetRule::Remove(text), (line, column)) in
        options.choice.rules[first_rule..].iter().zip(rules)
    {
        TargetSpec::parse(text, &options.choice.aliases).map_err(|error| error.on_line(path, line, column))?;
    }
    Ok(())
}

fn take(options: &mut Options, words: &[OsString]) -> Result<usize> {
    let word = words[0].to_string_lossy();
    if word.trim_start_matches("--").trim_start_matches("fatlink-").starts_with("offload-options") {
        return Err(Error::usage("an option file cannot include another"));
    }
    match settings::take(options, words, OptionContext::Alone)? {
        0 => Err(Error::usage(format!("`{word}` is not an option of fatlink"))
            .help("write options as on the command line, and quote a value that has blanks: \"--offload=RTX 4090\"")),
        taken => Ok(taken),
    }
}

/// Each word with its column; `None` for one that runs into the end of the line.
fn split(line: &str) -> Vec<(usize, Option<String>)> {
    let (mut words, mut rest, mut column) = (Vec::new(), line, 1);
    loop {
        let (blanks, text) = rest.split_at(rest.len() - rest.trim_start().len());
        if text.is_empty() || text.starts_with('#') {
            return words;
        }
        let word;
        (word, rest) = text.split_at(word_length(text));
        column += blanks.chars().count();
        words.push((column, shlex::split(word).map(|parts| parts.concat())));
        column += word.chars().count();
    }
}

/// A blank after a comma stays inside the word, as people write lists that way.
fn word_length(text: &str) -> usize {
    let (mut quote, mut is_escaped, mut after_comma, mut after_blank) = (None, false, false, false);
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
