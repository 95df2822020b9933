//! Declares what each kind of container must provide, and the settings for writing one.
//!
//! A container (LLVM's offload binary, clang's bundle or NVIDIA's fatbin) holds images, each of which is device code
//! for one target. The module of each kind fills in a [`ContainerFormat`], and fatlink's commands go by that alone. To
//! pack is to write a new container, and to prune is to rewrite one without the images for unwanted GPUs.

use super::{ImageLabel, StoredImage};
use crate::{
    base::{Arena, Error, Image, ImageFormat, OffloadKind, Origin, Phrase, Pieces, Result, llvm::Release},
    format::compress::{Codec, Compression},
};

/// The outcome of reading or pruning one container, with the number of input bytes that the container took.
pub(crate) type Read<T> = Result<(T, usize)>;

/// The facts about one kind of container, and the functions that read and write it.
pub(crate) struct ContainerFormat {
    pub(super) name: &'static str,
    /// The file extensions that choose this container for an output.
    pub(crate) extensions: &'static [&'static str],
    /// The runtime that loads this container whole, and the formats of the images that it usually finds there.
    pub(crate) runtime: Option<(OffloadKind, &'static [ImageFormat])>,
    /// Whether each image can carry arbitrary keys and values.
    pub(crate) has_properties: bool,
    pub(crate) codecs: &'static [Codec],
    /// The container's alignment in a section.
    pub(crate) alignment: usize,
    /// Lists the images of the container that the bytes start with.
    pub(super) parse: for<'a> fn(&'a [u8], &'a Arena) -> Read<Vec<StoredImage<'a>>>,
    /// Writes a new container.
    pub(crate) pack: for<'a> fn(&'a [NewImage<'a>], &PackSettings) -> Result<Pieces<'a>>,
    /// Writes the container that the bytes start with anew, without the images that do not stay.
    pub(crate) prune: for<'a> fn(&'a [u8], &Pruning<'_>) -> Read<Pieces<'a>>,
}

/// How the images in a bundle or fatbin are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// The images are not compressed.
    #[default]
    Plain,
    /// The images are compressed, on all cores.
    Compressed {
        /// The codec. The default is zstd, but for a fatbin with no level it is LZ4, which old drivers read too.
        codec: Option<Codec>,
        /// The level, which by default is the codec's own.
        level: Option<i32>,
    },
}

impl Storage {
    /// Returns the checked compression, or `None` for plain storage. `default_codec` is the codec if none is named.
    pub(super) fn compression(self, default_codec: Codec) -> Result<Option<Compression>> {
        let Self::Compressed { codec, level } = self else { return Ok(None) };
        Compression::checked(codec.unwrap_or(default_codec), level).map(Some)
    }
}

/// An image to pack.
pub(crate) struct NewImage<'a> {
    /// The file that the image came from, for messages.
    pub(crate) origin: Origin,
    pub(crate) image: Image<'a>,
    pub(crate) kind: OffloadKind,
    /// Further keys and values, which only an offload binary stores.
    pub(crate) pairs: Vec<(&'a [u8], &'a [u8])>,
}

/// What the user asked of a new container.
pub(crate) struct PackSettings {
    pub(crate) storage: Storage,
    /// The version of the container's format, or `None` for the default.
    pub(crate) version: Option<u16>,
    /// The release of LLVM that will read it; by default the latest.
    pub(crate) llvm_major: Option<u32>,
}

impl PackSettings {
    /// Refuses a version of the format that the chosen release of LLVM is too old to read. `newest` gives the latest
    /// version that a release reads, and `what` names the container in the message.
    pub(super) fn check_readable(&self, what: &str, newest: fn(&Release) -> u16) -> Result<()> {
        match self.llvm_major.zip(self.version) {
            Some((major, version))
                if version > newest(Release::of(Some(major))) && version <= newest(Release::of(None)) =>
            {
                Err(Error::usage(format!("LLVM {major} cannot read {what} of version {version}"))
                    .advise(Phrase::LeaveOutTheVersion))
            }
            _ => Ok(()),
        }
    }
}

/// What pruning is to keep of a container, and how it is to store that.
pub(crate) struct Pruning<'p> {
    /// Tells whether the images of a target and format stay.
    pub(crate) stays: &'p (dyn Fn(&ImageLabel) -> bool + Sync),
    /// How to store the images that stay. With `None` they keep their compression.
    pub(crate) storage: Option<Storage>,
}
