//! Finds the images in a host file, and in any other file that holds device code.
//!
//! An image is device code for one target. Images mostly lie in a container (an offload binary, a bundle or a fatbin),
//! and containers lie in a host file's sections.
//!
//! A host file is an object, bitcode or a program for the CPU. HIP's old driver is clang without
//! `--offload-new-driver`, and puts images in sections with no container. Its IDs, as in a bundle, name the language
//! and the target. An `Arena` keeps buffers alive, so that results can borrow from them.

pub(crate) mod collection;
mod search;
mod walk;

use std::borrow::Cow;

pub(crate) use self::{
    collection::open,
    walk::{LeafFile, bare_target, leaves, leaves_of_member},
};
use super::{
    bitcode,
    compress::{self, Codec, ZSTD_MAGIC},
    container::{self, Container, StoredImage, bundle},
    host::read::{self, DeviceSection, OLD_DRIVER_PREFIX, SectionRole},
};
use crate::base::{Arena, Error, Result};

/// How an image was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ImagePlace {
    /// The image is in a section that is meant for device code, or in a file that is a container.
    Declared,
    /// The image's container was found by its magic number, among the program's other data.
    Searched,
    /// The file is the image, in no container.
    Bare,
}

/// An image, and where it lies in its file.
#[derive(Clone, Debug)]
pub(crate) struct FoundImage<'a> {
    /// The name of its section, which is empty if the file is itself a container or an image.
    pub(crate) section: Cow<'a, str>,
    /// What the image is for, such as awaiting a device link or being loaded by a runtime.
    pub(crate) role: SectionRole,
    pub(crate) place: ImagePlace,
    /// Where its container starts. A runtime loads one image of each container.
    pub(crate) container_offset: usize,
    /// The image, with offsets that count from the start of the file or member.
    pub(crate) stored: StoredImage<'a>,
}

impl<'a> FoundImage<'a> {
    /// Places an image of the container that starts `start` bytes into `section`.
    fn new(section: &DeviceSection<'a>, place: ImagePlace, start: usize, stored: StoredImage<'a>) -> Self {
        let container_offset = section.offset + start;
        let stored = stored.moved_by(container_offset);
        Self { section: section.name.clone(), role: section.role, place, container_offset, stored }
    }

    /// Turns an error from inside the image into one about the file. The inner error's offset counts in the image's
    /// uncompressed bytes, which the file may not hold, so that error becomes a note.
    pub(crate) fn unreadable(&self, error: Error) -> Error {
        let message = format!("the {} image for {} cannot be read", self.stored.format().name(), self.stored.target);
        Error::new(error.kind(), message).at(self.stored.offset).note(error.to_string())
    }
}

/// The images in the device sections of an object, bitcode or a linked file. With `-flto` an object of HIP's old
/// driver is a bundle, and is read too.
pub(crate) fn in_object<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    if container::recognise(bytes) == Some(Container::Bundle) {
        return in_containers(&whole_file(bytes, SectionRole::OldDriver), arena);
    }
    in_sections(&read::device_sections(bytes, arena)?, arena)
}

pub(crate) fn in_sections<'a>(sections: &[DeviceSection<'a>], arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    let mut found_images = Vec::new();
    for section in sections {
        let images = match section.role {
            SectionRole::Foreign => continue,
            _ if section.has_containers() => in_containers(section, arena),
            _ => in_old_driver_section(section, arena),
        };
        found_images
            .extend(images.map_err(|error| error.at(section.offset).note(format!("in section {}", section.name)))?);
    }
    Ok(found_images)
}

/// Treats a file as one section without a name.
fn whole_file(bytes: &[u8], role: SectionRole) -> DeviceSection<'_> {
    DeviceSection { name: "".into(), role, offset: 0, bytes }
}

fn in_containers<'a>(section: &DeviceSection<'a>, arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    let mut found_images = Vec::new();
    container::for_each(section.bytes, |start| {
        let (images, length) = container::parse_one(&section.bytes[start..], arena)?;
        found_images
            .extend(images.into_iter().map(|stored| FoundImage::new(section, ImagePlace::Declared, start, stored)));
        Ok(length)
    })?;
    Ok(found_images)
}

/// Returns the images in a section of HIP's old driver, which are in no container. The section's name ends in their ID.
fn in_old_driver_section<'a>(section: &DeviceSection<'a>, arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    let id = section.name.strip_prefix(OLD_DRIVER_PREFIX).unwrap_or_default();
    let id = str::from_utf8(arena.keep(id.into())).unwrap_or_default();
    let modules = match section.bytes {
        bytes if bitcode::is_bitcode(bytes) => bitcode::split(bytes)?,
        bytes if bytes.starts_with(&ZSTD_MAGIC) => return in_zstd_frames(section, id),
        bytes => vec![(0, bytes)],
    };
    let image = |(start, module)| {
        Some(FoundImage::new(section, ImagePlace::Declared, start, bundle::plain_image(id, module, 0)?))
    };
    Ok(modules.into_iter().filter_map(image).collect())
}

/// Returns the images in a section from Intel's compilers, which compress each image by itself, except the small ones.
fn in_zstd_frames<'a>(section: &DeviceSection<'a>, id: &'a str) -> Result<Vec<FoundImage<'a>>> {
    let mut found_images = Vec::new();
    container::for_each(section.bytes, |start| {
        let rest = &section.bytes[start..];
        let length = match rest.starts_with(&ZSTD_MAGIC) {
            true => compress::stream_length(Codec::Zstd, rest)?,
            false => memchr::memmem::find(rest, &ZSTD_MAGIC).unwrap_or(rest.len()),
        };
        let stored = bundle::plain_image(id, &rest[..length], 0).map(StoredImage::unpacking_zstd).transpose()?;
        found_images.extend(stored.map(|stored| FoundImage::new(section, ImagePlace::Declared, start, stored)));
        Ok(length)
    })?;
    Ok(found_images)
}
