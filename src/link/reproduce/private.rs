//! What stays out of a captured link, since the archive is meant to be sent to others.

use std::ffi::{OsStr, OsString};

use bstr::ByteSlice;

use crate::{
    base::{sys::files::os_string, text},
    link::{
        driver::linker_list,
        settings::{OptionContext, SETTINGS, SettingAction},
    },
};

/// The options of a compiler driver that pass the next word on to a linker.
const FORWARDING_OPTIONS: [&str; 2] = ["-Xlinker", "-Xoffload-linker"];
const PREFIX: &str = "--fatlink-";

/// The words without the options that concern only this machine, and without the credentials in URLs.
///
/// With [`OptionContext::Alone`], the words up to `--` are fatlink's own.
pub(super) fn public_words(words: &[OsString], mut place: OptionContext) -> Vec<OsString> {
    let is_forwarding = |word: &OsString| FORWARDING_OPTIONS.iter().any(|option| word == option);
    let mut kept = Vec::new();
    let mut words = words.iter().flat_map(|word| with_lists_split(word)).peekable();
    while let Some(word) = words.next() {
        if word == "--" {
            place = OptionContext::LinkerLine;
        }
        let Some(is_complete) = local_option(&word, place) else {
            kept.push(without_credentials(&word));
            continue;
        };
        kept.pop_if(|previous| is_forwarding(previous));
        if !is_complete {
            words.next_if(is_forwarding);
            words.next();
        } else if place == OptionContext::Alone {
            words.next_if(|next| next == "on" || next == "off");
        }
    }
    kept
}

/// A `-Wl,` list that holds an option of fatlink becomes one `-Xlinker` for each item.
fn with_lists_split(word: &OsStr) -> Vec<OsString> {
    match linker_list(word).filter(|_| word.as_encoded_bytes().contains_str(PREFIX)) {
        Some(items) => passed_to_linker(items),
        None => vec![word.to_owned()],
    }
}

/// The words with which a driver passes these on to its linker.
pub(super) fn passed_to_linker(items: Vec<OsString>) -> Vec<OsString> {
    items.into_iter().flat_map(|item| ["-Xlinker".into(), item]).collect()
}

/// If the word is a local option, whether that word is all of it.
fn local_option(word: &OsStr, place: OptionContext) -> Option<bool> {
    let word = word.to_string_lossy();
    let prefixed = word.split_once(PREFIX).map(|(_, option)| option);
    let bare = word.strip_prefix("--").filter(|_| place == OptionContext::Alone);
    [bare, prefixed].into_iter().flatten().find_map(|option| {
        let name = option.split('=').next()?;
        let setting = SETTINGS.iter().find(|setting| setting.name == name && setting.is_local())?;
        Some(name != option || matches!(setting.action, SettingAction::Switch(_)))
    })
}

pub(super) fn without_credentials(word: &OsStr) -> OsString {
    os_string(&text::without_credentials(word.as_encoded_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn public(line: &str, place: OptionContext) -> String {
        let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        public_words(&words, place).join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn local_options_go_in_every_spelling() {
        let by_hand =
            "link --launcher s --cache-upload on --cache-upload --jobs 2 --trace=t -- --trace --fatlink-launcher s a.o";
        assert_eq!(public(by_hand, OptionContext::Alone), "link --jobs 2 -- --trace a.o");
        let driver =
            "-Wl,-z,--fatlink-launcher,s -Xoffload-linker --fatlink-launcher=s --linker-arg=--fatlink-launcher=s a.o";
        assert_eq!(public(driver, OptionContext::LinkerLine), "-Xlinker -z a.o");
    }

    #[test]
    fn urls_lose_their_credentials() {
        let line = "--a=https://me:p/a@s?s@host/path?token=1,ftp://me:pass@other me@example.org";
        assert_eq!(public(line, OptionContext::LinkerLine), "--a=https://host/path,ftp://other me@example.org");
    }
}
