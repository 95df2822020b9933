//! A device linker can be told to write an image that the GPU's runtime refuses, or crashes on.

use crate::{
    base::{Diagnostic, ImageFormat, Target},
    format::{
        host::read::{self, FileKind},
        payload,
    },
};

/// What keeps the runtime from loading a linked image, if anything does.
pub(in crate::link) fn fault(image: &[u8], target: &Target) -> Option<Diagnostic> {
    if ImageFormat::of(image) != ImageFormat::Hsaco || read::identify(image) == FileKind::Object {
        return None;
    }
    let refusal = payload::check_loadable(image, target).err()?;
    let cure = "look among the device linker's options, as after -Xoffload-linker, for one that strips the image \
                (-s, --strip-all) or allows undefined symbols";
    Some(refusal.diagnostic().clone().help(cure))
}
