//! Applies a plan, which says which images stay, to the containers in one object, library or container file.
//!
//! An *image* is the device code for one target, and its *label* is its target and its format. A *container* is a
//! fatbin, a HIP bundle or an offload binary. *Storage* is the compression that the images get. The code that prunes an
//! object or a linked file calls an [`Editor`], and gets a *part* for each container: its new bytes, its old offset and
//! its alignment.

use super::{PruneRequest, plan::PrunePlan};
use crate::{
    base::{Arena, Result},
    format::{
        container::{self, Container, Pruning, Storage},
        host::edit,
    },
};

/// Applies a plan to the containers of one leaf, which is a file or archive member that holds no further files.
#[derive(Clone, Copy)]
pub(super) struct Editor<'e, 'a> {
    pub(super) request: &'e PruneRequest<'e>,
    pub(super) plan: &'e PrunePlan,
    pub(super) arena: &'a Arena,
}

impl<'a> Editor<'_, 'a> {
    /// Prunes the containers that lie end to end in `bytes`, which start at `base` in their file. Returns `None` if
    /// none of them changes. A container stays even if it becomes empty, since host code points at it.
    pub(super) fn containers(self, bytes: &'a [u8], base: usize) -> Result<Option<Vec<edit::SectionPart<'a>>>> {
        let mut parts = Vec::new();
        let mut is_changed = false;
        container::for_each(bytes, |offset| {
            let (part, length) = self.container(bytes, offset, base + offset)?;
            is_changed |= !part.bytes.equals(&bytes[offset..offset + length]);
            parts.push(part);
            Ok(length)
        })?;
        Ok(is_changed.then_some(parts))
    }

    /// Prunes the container at `offset` in `bytes`, which lies at `file_offset` in its file. Returns its new content
    /// and its old length.
    pub(super) fn container(
        self,
        bytes: &'a [u8],
        offset: usize,
        file_offset: usize,
    ) -> Result<(edit::SectionPart<'a>, usize)> {
        let container = container::recognise(&bytes[offset..]).unwrap_or(Container::OffloadBinary);
        let pruning = Pruning {
            stays: &|label| self.plan.keeps(file_offset, label),
            storage: storage_for(container, self.request.options.storage),
        };
        let (bytes, length) = (container.format().prune)(&bytes[offset..], &pruning)?;
        // This is the format's alignment, or the old offset's if that is weaker, so that containers which touched still
        // do.
        let alignment = 1 << (container.format().alignment | offset).trailing_zeros();
        Ok((edit::SectionPart { offset, alignment, bytes }, length))
    }
}

/// Returns the storage that was asked for, if this kind of container can have it. A wheel or folder may hold both
/// vendors' code, and one codec is named for all of it.
pub(super) fn storage_for(container: Container, asked: Option<Storage>) -> Option<Storage> {
    let codecs = container.format().codecs;
    asked.filter(|storage| match storage {
        Storage::Compressed { codec: Some(codec), .. } => codecs.contains(codec),
        _ => !codecs.is_empty(),
    })
}
