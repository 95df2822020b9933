//! The host linker's arguments, both as they were given and with each response file (`@FILE`) replaced by its content.
//!
//! Every link starts here. The *host linker* is the ordinary linker, such as `ld`, whose command line fatlink is given.
//! A `Flavor` is the syntax of that command line: GNU's, Apple's or Microsoft's.

use std::ffi::OsString;

use super::Options;
use crate::{
    base::Result,
    linkers::{
        inputs::{can_reread, expand_response_files},
        line::{Flavor, LinkLine},
    },
};

/// The two forms of one command line.
pub(crate) struct LinkerArgs {
    /// The arguments with each response file replaced by its content.
    pub(crate) expanded: Vec<OsString>,
    /// The arguments with their response files unread. A link without device code passes these on, since the linker
    /// knows its own quoting best. This is `None` if they no longer mean the same, as when a response file was a pipe.
    pub(crate) given: Option<Vec<OsString>>,
}

impl LinkerArgs {
    pub(crate) fn expand(args: &[OsString], flavor: Flavor) -> Result<Self> {
        let expanded = expand_response_files(args, flavor)?;
        Ok(Self { expanded, given: args.iter().all(can_reread).then(|| args.to_vec()) })
    }

    /// Returns the parsed command line and [`Self::given`]. Both get the options that `-Xoffload` adds for the host.
    /// `-Xoffload` is fatlink's option that passes arguments to the linkers that match a pattern.
    pub(super) fn into_line(self, options: &Options) -> (LinkLine, Option<Vec<OsString>>) {
        let flavor = options.flavor_of(&self.expanded);
        let with_host_options = |mut args: Vec<OsString>| {
            args.extend(options.choice.host_options());
            args
        };
        (LinkLine::new(with_host_options(self.expanded), flavor), self.given.map(with_host_options))
    }
}
