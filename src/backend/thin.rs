//! Finds the inputs that were compiled for ThinLTO, and makes them take part in full LTO instead.
//!
//! A linker tells the two apart by the kind of summary that a module has, so removing the ThinLTO summary is enough.
//!
//! The back ends for AMD and NVIDIA call this on the inputs of a device link, where ThinLTO would not work for them.

use super::DeviceInput;
use crate::{
    base::{Arena, ImageFormat, Result},
    format::bitcode::Bitcode,
};

/// The inputs of a link that were compiled for ThinLTO.
pub(super) struct ThinInputs<'t, 'i, 'a> {
    pub(super) files: Vec<(&'t mut DeviceInput<'i, 'a>, Bitcode<'a>)>,
    /// Whether the link also has bitcode for full LTO.
    pub(super) has_full: bool,
}

impl<'t, 'i, 'a> ThinInputs<'t, 'i, 'a> {
    pub(super) fn among(inputs: &'t mut [DeviceInput<'i, 'a>]) -> Result<Self> {
        let mut thin = Self { files: Vec::new(), has_full: false };
        for input in inputs.iter_mut().filter(|input| ImageFormat::of(input.bytes) == ImageFormat::Bitcode) {
            let parsed = Bitcode::parse(input.bytes).and_then(|file| Ok((file.is_thin()?, file)));
            match parsed.map_err(|error| error.within(input.origin))? {
                (true, file) => thin.files.push((input, file)),
                (false, _) => thin.has_full = true,
            }
        }
        Ok(thin)
    }

    /// Replaces each input with a copy that full LTO merges with the others.
    pub(super) fn merge(self, arena: &'a Arena) -> Result<()> {
        for (input, file) in self.files {
            input.bytes = arena.keep(file.without_thin_summary(input.bytes)?);
        }
        Ok(())
    }
}
