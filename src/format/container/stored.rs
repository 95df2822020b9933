//! An image as it lies in its container, perhaps still compressed.

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::{Container, bundle::CompressedBundle};
use crate::{
    base::{Arena, ImageFormat, OffloadKind, Result, Target},
    format::compress::{Codec, Compressed, SharedStream},
};

/// What an image is chosen by.
pub(crate) type Label = (Target, ImageFormat);

/// Enough of an image to tell its format.
const HEAD: usize = 16 << 10;

#[derive(Clone, Debug)]
pub(crate) struct StoredImage<'a> {
    pub(crate) container: Container,
    pub(crate) kind: Option<OffloadKind>,
    pub(crate) target: Target,
    /// Where the stored bytes start. For an image in a compressed bundle, where the bundle starts.
    pub(crate) offset: usize,
    /// For an image in a compressed bundle, its share of the bundle.
    pub(crate) stored_size: u64,
    pub(crate) size: u64,
    /// The key and value pairs of an offload binary; a bundle entry's `id`; a fatbin entry's `ident`.
    pub(crate) properties: Vec<(&'a [u8], &'a [u8])>,
    /// The options that a fatbin's entry gives to whatever compiles its PTX or LTO-IR.
    pub(crate) compiler_options: &'a [u8],
    pub(super) format: ImageFormat,
    pub(super) data: Data<'a>,
}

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
    /// A file that is one image and no container. Its `container` field means nothing.
    pub(crate) fn bare(target: Target, bytes: &'a [u8]) -> Self {
        Self::plain(Container::OffloadBinary, None, target, bytes)
    }

    pub(super) fn plain(container: Container, kind: Option<OffloadKind>, target: Target, bytes: &'a [u8]) -> Self {
        let (size, format) = (bytes.len() as u64, ImageFormat::of(bytes));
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

    /// The image inside this one, if that is a zstd frame which states its plain size.
    pub(crate) fn unpacking_zstd(self) -> Result<Self> {
        let Data::Plain(bytes) = self.data else { return Ok(self) };
        let Ok(Some(size)) = zstd::zstd_safe::get_frame_content_size(bytes) else { return Ok(self) };
        let stream = Compressed::new(Codec::Zstd, bytes, size)?;
        Ok(Self { size, format: ImageFormat::of(&stream.head(HEAD)?), data: Data::Compressed(stream), ..self })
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

    /// The stream that it shares with other images, and its range in the plain bytes of that stream.
    fn shared_stream(&self) -> Option<(&SharedStream<'a>, Range<usize>)> {
        match &self.data {
            Data::Part(bundle, range) => Some((&bundle.stream, range.clone())),
            Data::Concatenated(stream, range) => Some((stream, range.clone())),
            Data::Plain(_) | Data::Compressed(_) => None,
        }
    }

    /// The number of plain bytes that reading it yields, with those of the images that it is compressed together with.
    pub(crate) fn size_to_read(&self) -> u64 {
        self.shared_stream().map_or(self.size, |(stream, _)| stream.compressed.plain_size() as u64)
    }

    /// Its bytes as they lie in the file. `None` if it is compressed together with other images.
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

    /// That of the compressed bundle that holds it.
    pub(crate) fn bundle_version(&self) -> Option<u16> {
        if let Data::Part(bundle, _) = &self.data { Some(bundle.packing().version) } else { None }
    }

    pub(crate) fn label(&self) -> Label {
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
            Data::Part(bundle, range) => bundle.stream.plain().map(|plain| self.part_of(plain, range.clone()).into()),
            Data::Concatenated(stream, range) => stream.plain().map(|plain| self.part_of(plain, range.clone()).into()),
            Data::Compressed(stream) => stream.decompress().map(|mut plain| {
                plain.truncate(self.part_of(&plain, 0..plain.len()).len());
                Cow::Owned(plain)
            }),
        };
        plain.map_err(|error| error.at(self.offset))
    }

    /// The image that lies in this range of a plain stream, without the NULs that end PTX in a fatbin.
    fn part_of<'p>(&self, plain: &'p [u8], range: Range<usize>) -> &'p [u8] {
        let is_terminated = self.format == ImageFormat::Ptx && self.container == Container::Fatbin;
        if is_terminated { super::fatbin::ptx_text(&plain[range]) } else { &plain[range] }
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
    /// The address of the stream's stored bytes.
    stream: usize,
    plain: Vec<u8>,
}

impl ImageReader {
    pub(crate) fn read<'r>(&'r mut self, image: &'r StoredImage<'_>) -> Result<Cow<'r, [u8]>> {
        let Some((stream, range)) = image.shared_stream() else { return image.read() };
        let plain = self.decompress(stream).map_err(|error| error.at(image.offset))?;
        Ok(image.part_of(plain, range).into())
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
