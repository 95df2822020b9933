//! The state that the stages of one link share.

use std::{cell::OnceCell, ffi::OsString};

use super::{Log, Options, log::HeldMessages};
use crate::{
    backend::toolchain::Hints,
    base::{Arena, Result, sys::process::Scratch},
    linkers::line::LinkLine,
};

/// What all attempts at one link share.
pub(super) struct LinkContext<'l, 'a> {
    pub(super) options: &'l Options,
    pub(super) line: &'l LinkLine,
    pub(super) hints: &'l Hints,
    pub(super) arena: &'a Arena,
    pub(super) log: Log<'l>,
    pub(super) messages: &'l HeldMessages<'l>,
    /// The line as it was given, if it still means the same.
    pub(super) given: Option<Vec<OsString>>,
    pub(super) scratch: OnceCell<Scratch>,
}

impl LinkContext<'_, '_> {
    /// The folder for intermediate files. A link without device code usually makes none.
    pub(super) fn scratch(&self) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let scratch = self.options.scratch(&self.line.output())?;
        Ok(self.scratch.get_or_init(|| scratch))
    }
}
