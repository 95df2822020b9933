//! Sorts the kernels of all of a file's images into one list, by size or by the use of a resource.
//!
//! This is the table of `inspect --sort` and `--top`. An *image* is the device code for one target. The report's
//! *loaded* images are all but the inputs of a device link that have stayed in a program, which repeat its kernels.

use std::cmp::Reverse;

use serde::Serialize;

use super::{FileReport, Kernel};
use crate::base::ImageFormat;

/// The order of a [`ranking`]. Kernels that tie are ordered by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelOrder {
    /// The kernel with the largest code comes first.
    Size,
    /// The kernel with the most registers comes first.
    Registers,
    /// The kernel with the most spills comes first.
    Spills,
    /// The kernel with the most shared memory comes first.
    Shared,
    /// The kernel with the largest stack comes first.
    Stack,
    /// Only the name counts.
    Name,
}

impl KernelOrder {
    /// Every order.
    pub const ALL: &[Self] = &[Self::Size, Self::Registers, Self::Spills, Self::Shared, Self::Stack, Self::Name];

    /// Returns the order's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Size => "size",
            Self::Registers => "registers",
            Self::Spills => "spills",
            Self::Shared => "shared",
            Self::Stack => "stack",
            Self::Name => "name",
        }
    }
}

/// A kernel, and the image that it is in.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RankedKernel<'r> {
    /// The index of the kernel's image in [`FileReport::images`].
    pub image: usize,
    /// The target of the kernel's image.
    pub target: &'r str,
    /// The format of the kernel's image.
    pub format: ImageFormat,
    /// The kernel.
    #[serde(flatten)]
    pub kernel: &'r Kernel,
}

/// Gives the first `top` of a file's kernels in this order. The report's kernels must have been read.
pub fn ranking(report: &FileReport, order: KernelOrder, top: usize) -> Vec<RankedKernel<'_>> {
    let mut ranking = Vec::new();
    for (index, image) in report.loaded_images() {
        let ranked = |kernel| RankedKernel { image: index, target: image.target(), format: image.format, kernel };
        ranking.extend(image.kernels.iter().flatten().map(ranked));
    }
    ranking.sort_by_key(|&RankedKernel { kernel, .. }| {
        let figure = match order {
            KernelOrder::Size => kernel.size,
            KernelOrder::Registers => kernel.registers,
            KernelOrder::Spills => kernel.spills.map(|spills| spills.saturating_add(kernel.scalar_spills.unwrap_or(0))),
            KernelOrder::Shared => kernel.shared_memory,
            KernelOrder::Stack => kernel.stack,
            KernelOrder::Name => None,
        };
        (Reverse(figure), &kernel.name)
    });
    ranking.truncate(top);
    ranking
}
