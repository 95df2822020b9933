//! Finds the images that may hold one of a file's largest kernels, so that the other images need not be opened.
//!
//! Decompressing every image would take several times as long. No kernel is larger than its image, and the first part
//! of a cubin is enough to show the size of its largest kernel.
//!
//! The listing calls [`candidates`] for `inspect --top`. An *image* is the device code for one target, and its *head*
//! is its first bytes, decompressed.

use std::cmp::Reverse;

use rayon::prelude::*;

use crate::{
    base::ImageFormat,
    format::{container::StoredImage, payload::cubin},
};

/// The number of images that are looked at together. The batches go from the largest images down.
const BATCH_SIZE: usize = 128;
/// The number of bytes at the start of a cubin that are decompressed first. It is less than one block of zstd.
const FIRST_HEAD_SIZE: usize = 60 << 10;

/// What is known of the size of an image's largest kernel.
enum LargestKernelSize {
    Exactly(u64),
    AtMost(u64),
}

/// Returns, for each image, whether it must be opened to find the `count` largest kernels of all.
pub(super) fn candidates(images: &[&StoredImage<'_>], count: usize) -> Vec<bool> {
    let mut order: Vec<usize> = (0..images.len()).collect();
    order.sort_by_key(|&index| Reverse(images[index].size));
    // An image has no bound if it was too small to be looked at.
    let mut upper_bounds = vec![None; images.len()];
    let mut exact_sizes = Vec::new();
    // At least `count` kernels are known to have this size or more.
    let mut threshold = 0;
    for batch in order.chunks(BATCH_SIZE) {
        let large_enough = batch.par_iter().with_max_len(1).filter(|&&index| images[index].size >= threshold);
        for (index, largest) in large_enough.map(|&index| (index, largest(images[index]))).collect::<Vec<_>>() {
            let (LargestKernelSize::Exactly(size) | LargestKernelSize::AtMost(size)) = largest;
            upper_bounds[index] = Some(size);
            if matches!(largest, LargestKernelSize::Exactly(_)) {
                exact_sizes.push(size);
            }
        }
        exact_sizes.sort_unstable_by_key(|&size| Reverse(size));
        threshold = exact_sizes.get(count.saturating_sub(1)).copied().unwrap_or(0);
    }
    upper_bounds.into_iter().map(|bound| bound.is_some_and(|size| size >= threshold)).collect()
}

fn largest(image: &StoredImage<'_>) -> LargestKernelSize {
    let estimate = match image.format() {
        ImageFormat::Cubin => in_cubin(image).map(LargestKernelSize::Exactly),
        // A PTX kernel starts with `.entry`, and is no longer than the distance to the next one.
        ImageFormat::Ptx if image.compression().is_some() => image.read().ok().map(|text| {
            let starts: Vec<usize> = memchr::memmem::find_iter(&text, b".entry").chain([text.len()]).collect();
            LargestKernelSize::AtMost(
                starts.array_windows().map(|[start, end]| (end - start) as u64).max().unwrap_or(0),
            )
        }),
        _ => None,
    };
    estimate.unwrap_or(LargestKernelSize::AtMost(image.size))
}

/// Returns the size of a cubin's largest kernel, decompressing ever more of the cubin until that is known.
fn in_cubin(image: &StoredImage<'_>) -> Option<u64> {
    let mut length = FIRST_HEAD_SIZE;
    loop {
        let head = image.head(length)?;
        let largest = cubin::largest_kernel(&head);
        if largest.is_some() || head.len() < length {
            return largest;
        }
        length = cubin::likely_head(&head).max(length.checked_mul(2)?);
    }
}
