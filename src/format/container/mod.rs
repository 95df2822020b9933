//! Recognises and reads containers, the file formats that hold device images: LLVM's offload binary, clang's offload
//! bundle and NVIDIA's fatbin.
//!
//! An image is device code for one target, such as a cubin. A section of a host file may hold several containers end to
//! end, and [`parse`] lists the images of them all. To prune a container is to rewrite it without the images for
//! unwanted GPUs. `Read<T>` is a result together with the number of bytes that the container took.

pub(crate) mod bundle;
mod fatbin;
mod interface;
pub(crate) mod offload_binary;
mod runtime;
mod stored;
#[cfg(test)]
mod tests;

use std::fmt;

pub use self::interface::Storage;
use self::interface::{ContainerFormat, Read};
pub(crate) use self::{
    interface::{NewImage, PackSettings, Pruning},
    runtime::{FatBinary, RuntimeFormat, for_runtime},
    stored::{ImageLabel, ImageReader, StoredImage},
};
use crate::base::{Arena, Error, Result};

/// The most images in one container. Real ones hold a few dozen.
const MAX_IMAGES: u64 = 1 << 16;

/// A file format that holds device images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Container {
    /// LLVM's offload binary, which OpenMP and clang's new offload driver use.
    OffloadBinary,
    /// Clang's offload bundle, which HIP uses.
    Bundle,
    /// NVIDIA's fatbin.
    Fatbin,
}

/// The bytes with which each container starts.
pub(super) const MAGICS: [(&[u8], Container); 4] = [
    (offload_binary::MAGIC, Container::OffloadBinary),
    (bundle::MAGIC, Container::Bundle),
    (bundle::COMPRESSED_MAGIC, Container::Bundle),
    (fatbin::MAGIC, Container::Fatbin),
];

impl Container {
    pub(crate) const ALL: [Self; 3] = [Self::OffloadBinary, Self::Bundle, Self::Fatbin];

    pub(crate) fn format(self) -> &'static ContainerFormat {
        match self {
            Self::OffloadBinary => &offload_binary::FORMAT,
            Self::Bundle => &bundle::FORMAT,
            Self::Fatbin => &fatbin::FORMAT,
        }
    }

    /// The name on command lines and in JSON.
    pub fn name(self) -> &'static str {
        self.format().name
    }
}

/// The name in prose.
impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().replace('-', " "))
    }
}

/// Tells by its magic number which container `bytes` start with.
pub(crate) fn recognise(bytes: &[u8]) -> Option<Container> {
    MAGICS.iter().find(|(magic, _)| bytes.starts_with(magic)).map(|&(_, container)| container)
}

/// The images of all the containers that lie end to end in `bytes`. Compressed images stay compressed.
pub(crate) fn parse<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<StoredImage<'a>>> {
    let mut images = Vec::new();
    for_each(bytes, |start| {
        let (contained, length) = parse_one(&bytes[start..], arena)?;
        images.extend(contained.into_iter().map(|image| image.moved_by(start)));
        Ok(length)
    })?;
    Ok(images)
}

/// The images of the container at the start of `bytes`, and its length.
pub(crate) fn parse_one<'a>(bytes: &'a [u8], arena: &'a Arena) -> Read<Vec<StoredImage<'a>>> {
    match recognise(bytes) {
        Some(container) => (container.format().parse)(bytes, arena),
        None => Err(Error::damaged("damaged device code: no offload binary, bundle or fatbin starts here").at(0)),
    }
}

/// Whether the container at the start of `bytes` once had images, and has lost them all to `prune`.
pub(crate) fn is_emptied(bytes: &[u8]) -> bool {
    match recognise(bytes) {
        Some(Container::Fatbin) => fatbin::is_emptied(bytes),
        // No compiler writes a bundle with no image.
        Some(_) => parse_one(bytes, &Arena::default()).is_ok_and(|(images, _)| images.is_empty()),
        None => false,
    }
}

/// Calls `read` with the offset of each container, and skips the zeros between them. `read` returns the container's
/// length.
pub(crate) fn for_each(bytes: &[u8], mut read: impl FnMut(usize) -> Result<usize>) -> Result<()> {
    let mut start = 0;
    while let Some(padding) = bytes[start..].iter().position(|&byte| byte != 0) {
        start += padding;
        start += read(start).map_err(|error| error.at(start))?;
    }
    Ok(())
}

/// Refuses a container that has more than [`MAX_IMAGES`] images.
fn check_count(count: u64, container: Container) -> Result<()> {
    if count > MAX_IMAGES {
        return Err(Error::limit(format!("{count} images in one {container}; the limit is {MAX_IMAGES}")));
    }
    Ok(())
}
