//! Checks that AMD's runtime can load a linked code object (an `.hsaco` file).
//!
//! The user's options can make the device linker write an image that the runtime refuses, or crashes on.
//!
//! Each linked *image*, which is the device code for one GPU, is checked before it goes into the program.

use crate::{
    base::{Diagnostic, ImageFormat, Target},
    format::{
        host::read::{self, FileKind},
        payload,
    },
};

/// Returns the reason why the runtime could not load the image, if there is one. Relocatable objects, and images that
/// are not AMD code objects, always pass.
pub(in crate::link) fn fault(image: &[u8], target: &Target) -> Option<Diagnostic> {
    if ImageFormat::of(image) != ImageFormat::Hsaco || read::identify(image) == FileKind::Object {
        return None;
    }
    let refusal = payload::check_loadable(image, target).err()?;
    let cure = "look among the device linker's options, as after -Xoffload-linker, for one that strips the image \
                (-s, --strip-all) or allows undefined symbols";
    Some(refusal.diagnostic().clone().help(cure))
}
