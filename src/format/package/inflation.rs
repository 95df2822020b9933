//! Limits how far a compressed package (a zip or tar file) may inflate, so that a small file cannot fill the disk. Each
//! of those readers has its own [`InflationLimit`].

use std::fmt;

use bytesize::ByteSize;

/// The largest factor by which a file may inflate. Libraries of plain device code shrink to a twentieth at best.
const MAX_RATIO: u64 = 100;

/// The bounds of the limit for one kind of file. Between them, the limit is in proportion to the file's size.
#[derive(Clone, Copy)]
pub(super) struct InflationLimit {
    /// A file that inflates to no more than this may do so by any factor.
    pub(super) floor: u64,
    /// No file may inflate to more than this.
    pub(super) ceiling: u64,
}

impl InflationLimit {
    /// Returns the most bytes that a file of this compressed size may inflate to.
    pub(super) fn for_packed_size(self, packed_size: u64) -> u64 {
        packed_size.saturating_mul(MAX_RATIO).clamp(self.floor, self.ceiling)
    }
}

impl fmt::Display for InflationLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MAX_RATIO} times its size, but from {} to {}", ByteSize(self.floor), ByteSize(self.ceiling))
    }
}
