//! Describes a device image as it lies in its container (an offload binary, a bundle or a fatbin), and reads its bytes
//! on demand. The containers' parsers return these descriptions without decompressing the images.
//!
//! "Plain" bytes are the uncompressed ones. A compressed bundle, and an entry that `nvcc --concat` wrote, hold several
//! images in one stream, so reading one of those images decompresses them all.

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::{Container, bundle::CompressedBundle};
use crate::{
    base::{Arena, ImageFormat, OffloadKind, Result, Target},
    format::compress::{Codec, Compressed, SharedStream},
};

/// The target and the format of an image, by which `prune` decides whether the image stays in its container.
pub(crate) type ImageLabel = (Target, ImageFormat);

/// The number of an image's first bytes that is enough to tell its format.
const FORMAT_PROBE_SIZE: usize = 16 << 10;

/// The description of one image, and the way to its bytes.
#[derive(Clone, Debug)]
pub(crate) struct StoredImage<'a> {
    pub(crate) container: Container,
    /// The language that the image is for, if its container says so.
    pub(crate) kind: Option<OffloadKind>,
    pub(crate) target: Target,
    /// Where the stored bytes start. For an image in a compressed bundle, where the bundle starts.
    pub(crate) offset: usize,
    /// The number of bytes that it takes in the file. An image that shares a compressed stream has its share of that.
    pub(crate) stored_size: u64,
    /// The number of its plain bytes.
    pub(crate) size: u64,
    /// The keys and values of an offload binary, the `id` of a bundle's entry, or the `ident` of a fatbin's entry.
    pub(crate) properties: Vec<(&'a [u8], &'a [u8])>,
    /// The options that a fatbin's entry gives to whatever compiles its PTX or LTO-IR.
    pub(crate) compiler_options: &'a [u8],
    pub(super) format: ImageFormat,
    pub(super) data: Data<'a>,
}

/// Where an image's bytes are.
#[derive(Clone, Debug)]
pub(super) enum Data<'a> {
    Plain(&'a [u8]),
    Compressed(Compressed<'a>),
    /// A part of a bundle that is compressed as a whole.
    Part(Arc<CompressedBundle<'a>>, Range<usize>),
    /// A part of a fatbin's entry that holds several images.
    Concatenated(Arc<SharedStream<'a>>, Range<usize>),
}

impl<'a> StoredImage<'a> {
    /// Describes a file that is one image and no container. The result's `container` field means nothing.
    pub(crate) fn bare(target: Target, bytes: &'a [u8]) -> Self {
        Self::plain(Container::OffloadBinary, None, target, bytes)
    }

    /// Describes an uncompressed image, at offset 0 and with no properties.
    pub(super) fn plain(container: Container, kind: Option<OffloadKind>, target: Target, bytes: &'a [u8]) -> Self {
        let size = bytes.len() as u64;
        let format = ImageFormat::of(bytes);
        let data = Data::Plain(bytes);
        Self {
            container,
            kind,
            target,
            offset: 0,
            stored_size: size,
            size,
            properties: Vec::new(),
            compiler_options: &[],
            format,
            data,
        }
    }

    /// Returns the image inside this one if this one is a zstd frame that states its plain size, and else this one
    /// itself.
    pub(crate) fn unpacking_zstd(self) -> Result<Self> {
        let Data::Plain(bytes) = self.data else { return Ok(self) };
        let Ok(Some(size)) = zstd::zstd_safe::get_frame_content_size(bytes) else { return Ok(self) };
        let stream = Compressed::new(Codec::Zstd, bytes, size)?;
        Ok(Self {
            size,
            format: ImageFormat::of(&stream.head(FORMAT_PROBE_SIZE)?),
            data: Data::Compressed(stream),
            ..self
        })
    }

    pub(crate) fn format(&self) -> ImageFormat {
        self.format
    }

    pub(crate) fn compression(&self) -> Option<Codec> {
        match &self.data {
            Data::Plain(_) => None,
            Data::Compressed(stream) => Some(stream.codec),
            Data::Part(bundle, _) => Some(bundle.codec()),
            Data::Concatenated(stream, _) => Some(stream.compressed.codec),
        }
    }

    /// Returns the stream that the image shares with others, and the image's range in the plain bytes of that stream.
    fn shared_stream(&self) -> Option<(&SharedStream<'a>, Range<usize>)> {
        match &self.data {
            Data::Part(bundle, range) => Some((&bundle.stream, range.clone())),
            Data::Concatenated(stream, range) => Some((stream, range.clone())),
            Data::Plain(_) | Data::Compressed(_) => None,
        }
    }

    /// Returns the number of plain bytes that reading the image yields, which includes any images in the same stream.
    pub(crate) fn size_to_read(&self) -> u64 {
        self.shared_stream().map_or(self.size, |(stream, _)| stream.compressed.plain_size() as u64)
    }

    /// Returns the image's bytes as they lie in the file, or `None` if it is compressed together with other images.
    pub(crate) fn stored_bytes(&self) -> Option<&'a [u8]> {
        match self.data {
            Data::Plain(bytes) => Some(bytes),
            Data::Compressed(stream) => Some(stream.stored()),
            Data::Part(..) | Data::Concatenated(..) => None,
        }
    }

    /// Whether it is part of an entry that `nvcc --concat` wrote.
    pub(crate) fn is_concatenated(&self) -> bool {
        matches!(self.data, Data::Concatenated(..))
    }

    /// Returns the version of the compressed bundle that holds the image, if one does.
    pub(crate) fn bundle_version(&self) -> Option<u16> {
        if let Data::Part(bundle, _) = &self.data { Some(bundle.packing().version) } else { None }
    }

    pub(crate) fn label(&self) -> ImageLabel {
        (self.target.clone(), self.format)
    }

    pub(crate) fn property(&self, key: &str) -> Option<&'a str> {
        let (_, value) = self.properties.iter().find(|(name, _)| *name == key.as_bytes())?;
        str::from_utf8(value).ok()
    }

    /// The plain bytes, for as long as the arena lives.
    pub(crate) fn bytes(&self, arena: &'a Arena) -> Result<&'a [u8]> {
        match self.data {
            Data::Plain(bytes) => Ok(bytes),
            _ => Ok(arena.keep(self.read()?.into_owned())),
        }
    }

    /// The plain bytes, for a caller that goes through many images and keeps none. A stream that several images share
    /// is decompressed once, and freed with the last of them.
    pub(crate) fn read(&self) -> Result<Cow<'_, [u8]>> {
        let plain = match &self.data {
            Data::Plain(bytes) => Ok(Cow::Borrowed(*bytes)),
            Data::Part(bundle, range) => bundle.stream.plain().map(|plain| self.image_in(plain, range.clone()).into()),
            Data::Concatenated(stream, range) => stream.plain().map(|plain| self.image_in(plain, range.clone()).into()),
            Data::Compressed(stream) => stream.decompress().map(|mut plain| {
                plain.truncate(self.image_in(&plain, 0..plain.len()).len());
                Cow::Owned(plain)
            }),
        };
        plain.map_err(|error| error.at(self.offset))
    }

    /// The image that lies in this range of a plain stream, without the NULs that end PTX in a fatbin.
    fn image_in<'p>(&self, plain: &'p [u8], range: Range<usize>) -> &'p [u8] {
        let is_terminated = self.format == ImageFormat::Ptx && self.container == Container::Fatbin;
        if is_terminated { ptx_text(&plain[range]) } else { &plain[range] }
    }

    /// The first plain bytes of an image that is compressed by itself.
    pub(crate) fn head(&self, length: usize) -> Option<Vec<u8>> {
        if let Data::Compressed(stream) = &self.data { stream.head(length).ok() } else { None }
    }

    /// The same image, with its offset counted from `distance` bytes earlier.
    pub(crate) fn moved_by(mut self, distance: usize) -> Self {
        self.offset += distance;
        self
    }
}

/// Reads one image after another for a caller that holds many. Of the streams that images share, it keeps only the
/// last one in memory.
#[derive(Default)]
pub(crate) struct ImageReader {
    /// The address of the last stream's stored bytes, by which that stream is recognised.
    stream: usize,
    /// The plain bytes of the last stream.
    plain: Vec<u8>,
}

impl ImageReader {
    pub(crate) fn read<'r>(&'r mut self, image: &'r StoredImage<'_>) -> Result<Cow<'r, [u8]>> {
        let Some((stream, range)) = image.shared_stream() else { return image.read() };
        let plain = self.decompress(stream).map_err(|error| error.at(image.offset))?;
        Ok(image.image_in(plain, range).into())
    }

    /// Checks the hash of the compressed bundle that holds the image. Other containers have none.
    pub(crate) fn check_hash(&mut self, image: &StoredImage<'_>) -> Result<()> {
        let Data::Part(bundle, _) = &image.data else { return Ok(()) };
        self.decompress(&bundle.stream)
            .and_then(|plain| bundle.check_hash(plain))
            .map_err(|error| error.at(image.offset))
    }

    fn decompress(&mut self, stream: &SharedStream<'_>) -> Result<&[u8]> {
        let address = stream.compressed.stored().as_ptr().addr();
        if self.stream != address {
            // The last stream's bytes are freed first.
            *self = Self::default();
            *self = Self { stream: address, plain: stream.decompress()? };
        }
        Ok(&self.plain)
    }
}

/// Returns PTX as a fatbin stores it, without the NULs that end it.
pub(super) fn ptx_text(stored: &[u8]) -> &[u8] {
    &stored[..stored.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}
