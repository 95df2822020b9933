//! Puts the finished images of a link into the container that their runtime loads.
//!
//! An image is device code for one target. A link and `fatlink wrap` call [`for_runtime`], and embed the result in the
//! host object that registers it with libomptarget, libcudart or libamdhip64 when the program starts. `Pieces` is
//! output kept as a list of byte slices, to avoid copies.

use std::ops::Range;

use super::{
    bundle, fatbin,
    offload_binary::{self, OffloadBinaryVersion, OffloadImage},
};
use crate::{
    base::{Image, OffloadKind, Pieces, Result, machine::Machine},
    format::compress::{Codec, Compression},
};

/// A container that is ready to be registered with a runtime.
#[derive(Clone, Debug)]
pub(crate) struct FatBinary<'a> {
    pub(crate) bytes: Pieces<'a>,
    /// The range of `bytes` that the runtime is pointed at.
    pub(crate) payload: Range<usize>,
}

impl<'a> From<Pieces<'a>> for FatBinary<'a> {
    fn from(bytes: Pieces<'a>) -> Self {
        Self { payload: 0..bytes.len(), bytes }
    }
}

/// What decides the form of a runtime's containers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RuntimeFormat<'a> {
    pub(crate) host_triple: &'a str,
    /// The release of LLVM that made the inputs, which decides the container's version.
    pub(crate) llvm_major: Option<u32>,
    /// Whether to compress. It has no effect on offload binaries, which have no compressed form.
    pub(crate) compress: bool,
    /// The level of compression, or `None` for the default.
    pub(crate) level: Option<i32>,
    /// A codec with which a fatbin is compressed, whatever `compress` says.
    pub(crate) fatbin_codec: Option<Codec>,
}

/// Writes one offload binary for each OpenMP or SYCL image, one fatbin for CUDA, or one bundle for HIP.
pub(crate) fn for_runtime<'a>(
    kind: OffloadKind,
    images: &[Image<'a>],
    format: &RuntimeFormat<'_>,
) -> Result<Vec<FatBinary<'a>>> {
    let only_container = match kind {
        OffloadKind::OpenMp | OffloadKind::Sycl => {
            return Ok(images.iter().map(|image| in_offload_binary(kind, image, format.llvm_major)).collect());
        }
        // Every driver reads LZ4, but only recent ones read zstd.
        OffloadKind::Cuda => {
            let codec = format.fatbin_codec.or(format.compress.then_some(Codec::Lz4));
            let compression = codec.map(|codec| Compression { codec, level: format.level });
            fatbin::write(images, Machine::from_triple(format.host_triple)?.format, compression)?
        }
        OffloadKind::Hip => {
            let entries = images.iter().map(|image| (bundle::device_id("hip", &image.target), image.bytes));
            let bundle::Variables { compress, level, version, .. } = bundle::Variables::read();
            let compression = Compression { codec: Codec::Zstd, level: format.level.or(level) };
            let compression = (format.compress || compress == Some(true)).then_some(compression);
            bundle::finished(entries, compression, version, format.llvm_major)?
        }
    };
    Ok(vec![only_container.into()])
}

/// Wraps one image in an offload binary. The runtime is pointed at the image itself, past the header.
fn in_offload_binary<'a>(kind: OffloadKind, image: &Image<'a>, llvm_major: Option<u32>) -> FatBinary<'a> {
    // LLVM calls every linked image an object.
    let entry = OffloadImage::new(image, offload_binary::IMG_OBJECT, kind, llvm_major);
    let head = offload_binary::head(&[entry], OffloadBinaryVersion::One);
    let payload = head.len()..head.len() + image.bytes.len();
    let mut bytes = Pieces::from(head);
    bytes.push(image.bytes);
    bytes.align(offload_binary::ALIGNMENT);
    FatBinary { bytes, payload }
}
