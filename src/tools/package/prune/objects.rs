//! Prunes the files that are not linked: the device sections of a host object, and files of nothing but containers.
//!
//! ELF and COFF objects shrink. Mach-O objects and bitcode are overwritten in place, and keep their size.
//!
//! To *prune* is to drop the device images for unwanted GPUs. The *plan* says which stay, and the `Editor` applies it
//! to a section's *containers*: fatbins, HIP bundles or offload binaries. Each new container is one *part* of its
//! section. HIP's *old driver* is clang without `--offload-new-driver`. A *finished* image is for the runtime, and an
//! *unlinked* one for a later device link.

use std::collections::HashMap;

use super::{editor::Editor, plan::PrunePlan};
use crate::{
    base::{Error, ImageFormat, Origin, Pieces, Result, Vendor},
    format::{
        container::{self, Container, bundle, offload_binary},
        host::{
            edit::{self, EditSettings, EditedSection, SectionChange, SectionPart},
            read::{self, DeviceSection, FileKind, OLD_DRIVER_PREFIX, SectionRole},
        },
        images,
    },
    tools::loading::Inventory,
};

/// A fat LTO object keeps bitcode in this section, and that bitcode repeats its device code.
const FAT_LTO_SECTION: &[u8] = b".llvm.lto";

/// Prunes a host object, or a file of containers that lie end to end. Returns `None` for any other kind of file.
pub(super) fn prune_unlinked_file<'a>(editor: Editor<'_, 'a>, bytes: &'a [u8]) -> Result<Option<Pieces<'a>>> {
    if container::recognise(bytes).is_some() {
        let parts = editor.containers(bytes, 0)?;
        return Ok(Some(parts.map_or(bytes.into(), joined_without_gaps)));
    }
    let is_object = matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode);
    let is_image = images::bare_target(bytes)?.is_some_and(|target| target.vendor() != Vendor::Cpu);
    if is_object && !is_image { prune(editor, bytes).map(Some) } else { Ok(None) }
}

/// Returns the object without the images that the editor's plan drops.
fn prune<'a>(editor: Editor<'_, 'a>, bytes: &'a [u8]) -> Result<Pieces<'a>> {
    let sections = read::device_sections(bytes, editor.arena)?;
    if !edit::can_edit(bytes) {
        return overwritten(editor, bytes, &sections);
    }
    let mut changes = HashMap::new();
    for section in &sections {
        if is_dropped_image(editor.plan, section) {
            changes.insert(section.offset, SectionChange::Remove);
        } else if let Some(parts) = pruned_section(editor, section)? {
            // A section with nothing left is removed, so that an object which has lost its unlinked code is a plain
            // one.
            let is_empty = parts.iter().all(|part| part.bytes.len() == 0);
            let change = if is_empty { SectionChange::Remove } else { SectionChange::Replace(parts) };
            changes.insert(section.offset, change);
        }
    }
    if changes.is_empty() {
        return Ok(bytes.into());
    }
    let mut change = |section: EditedSection<'a>| {
        if section.name == FAT_LTO_SECTION && read::identify(section.bytes) == FileKind::Bitcode {
            let bytes = prune_embedded_bitcode(editor, section.bytes).map_err(|error| error.at(section.offset))?;
            return Ok(SectionChange::Replace(vec![SectionPart { offset: 0, alignment: 1, bytes }]));
        }
        // An empty section may have the offset of the one after it.
        let change = if section.bytes.is_empty() { None } else { changes.remove(&section.offset) };
        Ok(change.unwrap_or(SectionChange::Keep))
    };
    edit::edit(bytes, &mut change, &EditSettings::default())
}

/// Prunes the bitcode of a fat LTO object. The images lie at other offsets in the bitcode than in the object, so the
/// bitcode needs a plan of its own.
fn prune_embedded_bitcode<'a>(editor: Editor<'_, 'a>, bitcode: &'a [u8]) -> Result<Pieces<'a>> {
    let Some(leaf) = images::leaves(&Origin::file(""), bitcode, editor.arena).pop() else { return Ok(bitcode.into()) };
    let plan = PrunePlan::new(editor.request, &Inventory::of(&leaf?)?)?;
    prune(Editor { plan: &plan, ..editor }, bitcode)
}

/// Whether this is a section of HIP's old driver whose image is dropped. That driver makes a section for each target.
fn is_dropped_image(plan: &PrunePlan, section: &DeviceSection<'_>) -> bool {
    if section.role != SectionRole::OldDriver {
        return false;
    }
    let id = section.name.strip_prefix(OLD_DRIVER_PREFIX);
    let target = id.and_then(bundle::target_of_id).map(|(_, target)| target);
    target.is_some_and(|target| !plan.keeps(section.offset, &(target, ImageFormat::of(section.bytes))))
}

/// Returns the new content of a section of containers, or `None` if the section stays as it is.
fn pruned_section<'a>(editor: Editor<'_, 'a>, section: &DeviceSection<'a>) -> Result<Option<Vec<SectionPart<'a>>>> {
    // OpenMP's registration lists every finished image and points inside its container, so that section cannot change.
    let is_registered_with_openmp =
        section.role == SectionRole::Finished && container::recognise(section.bytes) == Some(Container::OffloadBinary);
    if section.role == SectionRole::Foreign || !section.has_containers() || is_registered_with_openmp {
        return Ok(None);
    }
    let parts = editor.containers(section.bytes, section.offset);
    parts.map_err(|error| error.at(section.offset).note(format!("in section {}", section.name)))
}

/// Prunes a file whose sections cannot be resized, by writing each section's new content over the old and padding it.
fn overwritten<'a>(editor: Editor<'_, 'a>, bytes: &'a [u8], sections: &[DeviceSection<'a>]) -> Result<Pieces<'a>> {
    let mut out: Option<Vec<u8>> = None;
    for section in sections {
        let Some(parts) = pruned_section(editor, section)? else { continue };
        let mut content: Vec<u8> = edit::in_place(parts)?.joined().into_owned();
        if section.role == SectionRole::Unlinked {
            // LLVM's reader fails on a section with no container, and the section cannot be removed, so it stays.
            if content.is_empty() {
                continue;
            }
            content = offload_binary::padded_to(&content, section.bytes.len())?;
        }
        if content.len() > section.bytes.len() {
            return Err(edit::grown());
        }
        content.resize(section.bytes.len(), 0);
        overwrite(out.get_or_insert_with(|| bytes.to_vec()), section, &content)?;
    }
    Ok(out.map_or(bytes.into(), Pieces::from))
}

/// Writes `content` over a section of the file.
///
/// In bitcode, a section's bytes may start at any of the eight bits of the byte at its offset. That shift is found by
/// looking for the section's old bytes.
fn overwrite(file: &mut [u8], section: &DeviceSection<'_>, content: &[u8]) -> Result<()> {
    let from_section = file.get_mut(section.offset..).unwrap_or_default();
    let two_bytes_at = |from_section: &[u8], at: usize| {
        u16::from_le_bytes([at, at + 1].map(|at| from_section.get(at).copied().unwrap_or_default()))
    };
    let holds_section = |shift: &usize| {
        let stored = (0..).map(|at| (two_bytes_at(from_section, at) >> shift).to_le_bytes()[0]);
        content.len() + shift.div_ceil(8) <= from_section.len()
            && stored.zip(section.bytes).all(|(stored_byte, old_byte)| stored_byte == *old_byte)
    };
    let shift = (0..8).find(holds_section).ok_or_else(|| {
        Error::unsupported(format!("section {} is stored in a way that cannot be changed", section.name))
    })?;
    for (at, &byte) in content.iter().enumerate() {
        let [low, high] = (two_bytes_at(from_section, at) & !(0xff << shift) | u16::from(byte) << shift).to_le_bytes();
        from_section[at] = low;
        if shift > 0 {
            from_section[at + 1] = high;
        }
    }
    Ok(())
}

/// Joins the parts, with no more room between them than their alignment needs.
fn joined_without_gaps(parts: Vec<SectionPart<'_>>) -> Pieces<'_> {
    let mut out = Pieces::default();
    for part in parts {
        out.align(part.alignment);
        out.append(part.bytes);
    }
    out
}
