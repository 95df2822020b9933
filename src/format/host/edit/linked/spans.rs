//! Turns addresses in memory into offsets in a linked file, for some chosen ranges of that file.
//!
//! A span is the range of addresses at which one chosen range is loaded. The search for references to device code uses
//! the spans to tell whether an address leads into that code, and to which byte.

use std::ops::Range;

/// Ranges of addresses in ascending order, each with the file offset of its first byte.
pub(super) struct AddressSpans(pub(super) Vec<(Range<u64>, usize)>);

impl AddressSpans {
    /// Returns the file offset of an address that lies in a span, or just past the end of one.
    pub(super) fn offset(&self, address: u64) -> Option<usize> {
        let (span, offset) = self.0[..self.0.partition_point(|(span, _)| span.start <= address)].last()?;
        if address > span.end {
            return None;
        }
        usize::try_from(address - span.start).ok().map(|distance| offset + distance)
    }

    /// Returns the file offsets of the parts of `addresses` that lie in a span.
    pub(super) fn offsets(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().filter_map(move |(span, _)| {
            let common = span.start.max(addresses.start)..span.end.min(addresses.end);
            if common.is_empty() {
                return None;
            }
            Some(self.offset(common.start)?..self.offset(common.end - 1)? + 1)
        })
    }

    /// Returns the addresses from the start of the first span to the end of the last.
    pub(super) fn hull(&self) -> Range<u64> {
        self.0.first().zip(self.0.last()).map_or(0..0, |((low, _), (high, _))| low.start..high.end)
    }
}
