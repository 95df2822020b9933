//! The state that the stages of one link share.
//!
//! A link has *stages*, such as linking the device code and running the host linker, which is the ordinary linker that
//! writes the program. `stages.rs` makes one [`LinkContext`] and passes it to them.

use std::{cell::OnceCell, ffi::OsString};

use super::{Log, Options, log::HeldMessages};
use crate::{
    backend::toolchain::Hints,
    base::{Arena, Result, sys::process::Scratch},
    linkers::line::LinkLine,
};

/// The state of one link. It lasts through all attempts, of which there are several if the host linker loads other
/// objects than fatlink expected.
pub(super) struct LinkContext<'l, 'a> {
    pub(super) options: &'l Options,
    /// The host linker's command line, with its response files read.
    pub(super) line: &'l LinkLine,
    /// What is known about where the toolchain is.
    pub(super) hints: &'l Hints,
    /// The owner of the mapped input files and of the bytes that the stages make.
    pub(super) arena: &'a Arena,
    /// The channel for messages to the user.
    pub(super) log: Log<'l>,
    /// The warnings and notes that wait until the current attempt is known to be the last.
    pub(super) messages: &'l HeldMessages<'l>,
    /// The host linker's arguments with their response files unread, if those files can be read again.
    pub(super) given_args: Option<Vec<OsString>>,
    /// The folder for intermediate files, once [`Self::scratch`] has created it.
    pub(super) scratch: OnceCell<Scratch>,
}

impl LinkContext<'_, '_> {
    /// The folder for intermediate files. It is created on first use, since a link without device code usually needs
    /// none.
    pub(super) fn scratch(&self) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let scratch = self.options.scratch(&self.line.output())?;
        Ok(self.scratch.get_or_init(|| scratch))
    }
}
