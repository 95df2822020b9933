//! What nvcc's options mean for the device links, which link the device code for one GPU each.
//!
//! nvlink is NVIDIA's device linker, and `fatbinary` packs its cubins into a fatbin. `link/nvcc/flags.rs` reads nvcc's
//! command line into an [`NvccFlags`].

use std::ffi::OsString;

use crate::{
    base::{Image, ImageFormat},
    format::{compress::Codec, payload},
};

/// What nvcc's options add to the device links for NVIDIA's GPUs.
#[derive(Clone, Debug, Default)]
pub(crate) struct NvccFlags {
    /// The arguments that the user gives with `--nvcc-flags`, before they are translated.
    pub(in crate::link) given: Vec<OsString>,
    /// The options that every run of nvlink gets.
    pub(in crate::link) for_nvlink: Vec<OsString>,
    /// How the fatbin is compressed.
    pub(in crate::link) compression: NvccCompression,
}

/// How `fatbinary` would compress the cubins of a link.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::link) enum NvccCompression {
    #[default]
    None,
    With(Codec),
    /// The codec is the toolkit's default, which depends on its version.
    ToolkitDefault,
}

impl NvccFlags {
    /// The codec with which `fatbinary` would compress these images, or `None` if it would not compress them.
    pub(in crate::link) fn codec(&self, images: &[Image<'_>]) -> Option<Codec> {
        const FIRST_CUDA_WITH_ZSTD_BY_DEFAULT: u32 = 13;
        let prefers_zstd = |image: &Image<'_>| {
            image.format() == ImageFormat::Cubin
                && payload::version(image.bytes).is_some_and(|(major, _)| major >= FIRST_CUDA_WITH_ZSTD_BY_DEFAULT)
        };
        match self.compression {
            NvccCompression::None => None,
            NvccCompression::With(codec) => Some(codec),
            NvccCompression::ToolkitDefault if images.iter().any(prefers_zstd) => Some(Codec::Zstd),
            NvccCompression::ToolkitDefault => Some(Codec::Lz4),
        }
    }
}
