//! Builds the table that registers OpenMP's device code, which is `struct openmp` in `stubs/register.c`.
//!
//! libomptarget is given one descriptor (`__tgt_bin_desc`). The descriptor has the bounds of each image
//! (`__tgt_device_image`), and the bounds of the array of *entries*: clang's records of the kernels and device
//! variables. libomptarget walks that array itself, and copes neither with padding nor with the entries of other
//! languages. The table therefore has spare room, into which the constructor can copy OpenMP's entries alone.
//!
//! `registration/mod.rs` calls [`runtime`] while it plans the object that fatlink adds to the host link. An *image* is
//! the device code for one GPU. A `SectionItem` is one field of data, and an entry's *layout* is its structure, which
//! depends on clang's version. `fatlink wrap` makes the object without seeing the program's other objects.

use super::{NULL, Registration, RegistrationPurpose, TableBuilder, bounds_of, entry_array};
use crate::{
    base::{
        Error, OffloadKind, Result,
        llvm::{EntryLayout, Release},
        text,
    },
    format::host::write::{SectionItem, SectionPurpose},
};

/// libomptarget's functions, in the order of the fields of `struct openmp`.
pub(super) const FUNCTIONS: [Option<&str>; 2] = [Some("__tgt_register_lib"), Some("__tgt_unregister_lib")];

/// The least number of entries that `fatlink wrap` leaves room for, since it cannot count the program's entries.
const GUESSED_ENTRIES: usize = 4096;
/// The most pointer-sized words that an entry takes on any host. On a 64-bit host it takes 7.
const MOST_WORDS_IN_AN_ENTRY: usize = 12;

/// Adds the images and their descriptor to the object, and returns the fields of `struct openmp`.
pub(super) fn runtime<'a>(
    tables: &mut TableBuilder<'_, 'a>,
    registration: &Registration<'a>,
    purpose: RegistrationPurpose,
) -> Result<Vec<SectionItem<'a>>> {
    let layout = common_layout(registration)?;
    let array = entry_array(OffloadKind::OpenMp, layout);
    let mut images = Vec::new();
    for (index, binary) in registration.binaries.iter().enumerate() {
        let name = format!("fatlink_openmp_image{index}");
        tables.add_image(OffloadKind::OpenMp, &name, &binary.bytes);
        images.extend([binary.payload.start, binary.payload.end].map(|offset| tables.pointer_into(&name, offset)));
        images.extend(bounds_of(array));
    }
    let count = u32::try_from(registration.binaries.len()).map_err(|_| Error::limit("too many OpenMP images"))?;

    // The descriptor must be writable if the constructor may point it to a copy of the entries. clang 19's entries are
    // never copied. They have an array of their own, and they cannot be told from padding, since they may start with a
    // null address.
    let may_copy = layout != EntryLayout::Llvm19;
    let section_purpose = if may_copy { SectionPurpose::Data } else { SectionPurpose::Constants };
    let images = tables.add(section_purpose, "fatlink_openmp_images", images);
    let descriptor = [SectionItem::U32(count), images].into_iter().chain(bounds_of(array));

    let mut fields = tables.functions(OffloadKind::OpenMp);
    fields.push(tables.add(section_purpose, "fatlink_openmp_descriptor", descriptor));
    if may_copy {
        let least_room = if purpose == RegistrationPurpose::Wrap { GUESSED_ENTRIES } else { 1 };
        let room = registration.entries.len().max(least_room);
        let spare = [SectionItem::ZeroWords(room * MOST_WORDS_IN_AN_ENTRY)];
        fields.push(tables.add(SectionPurpose::Zeroed, "fatlink_openmp_spare", spare));
        fields.push(SectionItem::Word(room as u64));
    } else {
        fields.extend([NULL, NULL]);
    }
    Ok(fields)
}

/// The layout of the program's entries. It fails if they have two layouts, since libomptarget reads one array in one
/// layout.
fn common_layout(registration: &Registration<'_>) -> Result<EntryLayout> {
    let Some(first) = registration.entries.first() else { return Ok(Release::of(None).entry_layout) };
    let Some(other) = registration.entries.iter().find(|entry| entry.layout != first.layout) else {
        return Ok(first.layout);
    };
    let [first, other] = [first, other].map(|entry| {
        let later = if entry.layout == Release::of(None).entry_layout { " or later" } else { "" };
        format!("`{}` is from clang {}{later}", text::demangle(entry.name), entry.layout.first_major())
    });
    Err(Error::unsupported("libomptarget cannot take OpenMP entries in two layouts")
        .note(format!("{first}, but {other}"))
        .help("compile all OpenMP offload code with one version of clang"))
}
