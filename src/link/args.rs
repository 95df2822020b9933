//! The host linker's arguments, as given and with their response files read.

use std::{ffi::OsString, path::Path};

use super::Options;
use crate::{
    base::{Result, sys::files},
    linkers::{
        inputs::expand_response_files,
        line::{Flavor, LinkLine},
    },
};

pub(crate) struct LinkerArgs {
    pub(crate) expanded: Vec<OsString>,
    /// What a link without device code passes on, since the linker knows its own quoting best. `None` if it would no
    /// longer mean the same.
    pub(crate) given: Option<Vec<OsString>>,
}

impl LinkerArgs {
    pub(crate) fn expand(args: &[OsString], flavor: Flavor) -> Result<Self> {
        let expanded = expand_response_files(args, flavor)?;
        Ok(Self { expanded, given: args.iter().all(can_reread).then(|| args.to_vec()) })
    }

    /// The line and the given words, each with the options that `-Xoffload` adds for the host.
    pub(super) fn into_line(self, options: &Options) -> (LinkLine, Option<Vec<OsString>>) {
        let flavor = options.flavor_of(&self.expanded);
        let complete = |mut words: Vec<OsString>| {
            words.extend(options.choice.host_options());
            words
        };
        (LinkLine::new(complete(self.expanded), flavor), self.given.map(complete))
    }
}

/// False for a response file that is a pipe, as in `@<(...)`, which is empty by now.
pub(super) fn can_reread(word: &OsString) -> bool {
    word.as_encoded_bytes().strip_prefix(b"@").is_none_or(|name| Path::new(&files::os_string(name)).is_file())
}
