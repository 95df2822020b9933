//! Removes what is private from the arguments that `--reproduce` captures, since the archive is meant to be sent to
//! others.
//!
//! Two things are private: the credentials in URLs, and the *local* options of fatlink, which concern only this machine
//! (such as `--launcher` and `--cache-token-file`).
//!
//! `--reproduce` captures a link in a tar file for a bug report. Its other files pass their arguments through
//! [`public_args`].

use std::ffi::{OsStr, OsString};

use bstr::ByteSlice;

use crate::{
    base::{sys::files::os_string, text},
    link::{
        driver::linker_list,
        settings::{OptionContext, SETTINGS, SettingAction},
    },
};

/// The options of a compiler driver that pass the next argument on to a linker.
const FORWARDING_OPTIONS: [&str; 2] = ["-Xlinker", "-Xoffload-linker"];
/// The prefix that marks an option of fatlink among a linker's arguments.
const OPTION_PREFIX: &str = "--fatlink-";

/// The arguments without the local options and without the credentials in URLs.
///
/// With [`OptionContext::Alone`], the arguments up to `--` are fatlink's own, so their options need no prefix.
pub(super) fn public_args(args: &[OsString], mut context: OptionContext) -> Vec<OsString> {
    let is_forwarding = |arg: &OsString| FORWARDING_OPTIONS.iter().any(|option| arg == option);
    let mut kept = Vec::new();
    let mut args = args.iter().flat_map(|arg| with_lists_split(arg)).peekable();
    while let Some(arg) = args.next() {
        if arg == "--" {
            context = OptionContext::LinkerLine;
        }
        let Some(is_complete) = local_option(&arg, context) else {
            kept.push(without_credentials(&arg));
            continue;
        };
        // A local option takes its `-Xlinker` and its value with it.
        kept.pop_if(|previous| is_forwarding(previous));
        if !is_complete {
            args.next_if(is_forwarding);
            args.next();
        } else if context == OptionContext::Alone {
            args.next_if(|next| next == "on" || next == "off");
        }
    }
    kept
}

/// Splits a `-Wl,` list that holds an option of fatlink into one `-Xlinker` for each item, so that an item can be
/// removed alone. Any other argument stays as it is.
fn with_lists_split(arg: &OsStr) -> Vec<OsString> {
    match linker_list(arg) {
        Some(items) if arg.as_encoded_bytes().contains_str(OPTION_PREFIX) => passed_to_linker(items),
        _ => vec![arg.to_owned()],
    }
}

/// The arguments that make a compiler driver pass these items on to its linker.
pub(super) fn passed_to_linker(items: Vec<OsString>) -> Vec<OsString> {
    items.into_iter().flat_map(|item| ["-Xlinker".into(), item]).collect()
}

/// Recognises a local option. The result is `Some(true)` if the argument is the whole option, `Some(false)` if the
/// option's value is the next argument, and `None` if it is no local option.
fn local_option(arg: &OsStr, context: OptionContext) -> Option<bool> {
    let arg = arg.to_string_lossy();
    let prefixed = arg.split_once(OPTION_PREFIX).map(|(_, option)| option);
    let bare = if context == OptionContext::Alone { arg.strip_prefix("--") } else { None };
    [bare, prefixed].into_iter().flatten().find_map(|option| {
        let name = option.split('=').next()?;
        let setting = SETTINGS.iter().find(|setting| setting.name == name && setting.is_local())?;
        Some(name != option || matches!(setting.action, SettingAction::Switch(_)))
    })
}

/// Removes the user name, password and query from each URL in the argument.
pub(super) fn without_credentials(arg: &OsStr) -> OsString {
    os_string(&text::without_credentials(arg.as_encoded_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn public(line: &str, context: OptionContext) -> String {
        let args: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        public_args(&args, context).join(" ".as_ref()).into_string().unwrap()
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
