//! Turns addresses in memory into offsets in the file, for some ranges of it.

use std::ops::Range;

/// The ranges in memory, each with its offset. An address just past a range counts as one of its own.
pub(super) struct AddressSpans(pub(super) Vec<(Range<u64>, usize)>);

impl AddressSpans {
    pub(super) fn offset(&self, address: u64) -> Option<usize> {
        let (span, offset) = self.0[..self.0.partition_point(|(span, _)| span.start <= address)].last()?;
        usize::try_from(address - span.start).ok().filter(|_| address <= span.end).map(|distance| offset + distance)
    }

    /// The offsets of those of the addresses that lie in a span.
    pub(super) fn offsets(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().filter_map(move |(span, _)| {
            let common = span.start.max(addresses.start)..span.end.min(addresses.end);
            Some(self.offset(common.start)?..self.offset(common.end - 1)? + 1).filter(|_| !common.is_empty())
        })
    }

    pub(super) fn hull(&self) -> Range<u64> {
        self.0.first().zip(self.0.last()).map_or(0..0, |((low, _), (high, _))| low.start..high.end)
    }
}
