//! Finds containers of device images (offload binaries, bundles and fatbins) among a program's ordinary data, by their
//! magic numbers. These are the containers that the program loads by hand, those in a section that a Windows linker has
//! renamed, and those that are too large for their usual section.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{FoundImage, ImagePlace};
use crate::{
    base::{Arena, Error, Result},
    format::{
        container::{self, MAGICS},
        host::read::DeviceSection,
    },
};

/// The number of bytes that are searched for all magic numbers at a time, so that they stay in the processor's cache.
const BLOCK_SIZE: usize = 16 << 10;
/// The most magic numbers in one section that may start no container. Each costs a parse, and real data seldom spells
/// one by chance.
const MAX_FALSE_STARTS: usize = 1 << 16;

static FINDERS: LazyLock<[Finder<'static>; MAGICS.len()]> =
    LazyLock::new(|| MAGICS.map(|(magic, _)| Finder::new(magic)));

/// Returns the images of the containers in a data section. A container may start at any byte. Only what parses counts
/// as one, so damage goes unreported.
pub(super) fn in_data<'a>(section: &DeviceSection<'a>, arena: &'a Arena) -> Result<Vec<FoundImage<'a>>> {
    let mut found_images = Vec::new();
    let mut false_starts = 0;
    let mut searched_up_to = 0;
    while searched_up_to < section.bytes.len() {
        let block_start = searched_up_to;
        let block_end = section.bytes.len().min(block_start + BLOCK_SIZE);
        for start in magics_in(section.bytes, block_start..block_end) {
            if start < searched_up_to {
                continue;
            }
            match container::parse_one(&section.bytes[start..], arena) {
                Ok((images, length)) => {
                    found_images.extend(
                        images.into_iter().map(|image| FoundImage::new(section, ImagePlace::Searched, start, image)),
                    );
                    searched_up_to = start + length;
                }
                Err(_) => false_starts += 1,
            }
        }
        if false_starts > MAX_FALSE_STARTS {
            let message =
                format!("section {} has over {MAX_FALSE_STARTS} magic numbers that start no container", section.name);
            return Err(Error::limit(message).at(section.offset));
        }
        searched_up_to = searched_up_to.max(block_end);
    }
    Ok(found_images)
}

/// The offsets of the magic numbers that start in this block, in order.
fn magics_in(bytes: &[u8], block: std::ops::Range<usize>) -> Vec<usize> {
    let mut starts = Vec::new();
    for finder in FINDERS.iter() {
        let end = bytes.len().min(block.end + finder.needle().len() - 1);
        starts.extend(finder.find_iter(&bytes[block.start..end]).map(|at| block.start + at));
    }
    starts.sort_unstable();
    starts
}
