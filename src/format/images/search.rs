//! Finds containers among a program's ordinary data: those that it loads by hand, those in a section that a Windows
//! linker has renamed, and those that are too large for their usual section.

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

/// Each magic number is looked for in one block after another, so that the block stays in the processor's cache.
const BLOCK: usize = 16 << 10;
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
    let mut searched = 0;
    while searched < section.bytes.len() {
        let block_start = searched;
        let block_end = section.bytes.len().min(block_start + BLOCK);
        for start in magics_in(section.bytes, block_start..block_end) {
            if start < searched {
                continue;
            }
            match container::parse_one(&section.bytes[start..], arena) {
                Ok((images, length)) => {
                    found_images.extend(
                        images.into_iter().map(|image| FoundImage::new(section, ImagePlace::Searched, start, image)),
                    );
                    searched = start + length;
                }
                Err(_) => false_starts += 1,
            }
        }
        if false_starts > MAX_FALSE_STARTS {
            let message =
                format!("section {} has over {MAX_FALSE_STARTS} magic numbers that start no container", section.name);
            return Err(Error::limit(message).at(section.offset));
        }
        searched = searched.max(block_end);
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
