//! Moves the offload entries of a Mach-O file into a segment that linkers keep.
//!
//! An offload entry is the record that clang leaves in a host object for a kernel or a device variable.

use crate::base::Pieces;

/// A copy of a Mach-O object, archive or universal file to link in its place, if it has entries in the `__LLVM`
/// segment. Linkers discard that segment, so the copy has them in `__DATA`.
pub(crate) fn with_entries_in_data(file: &[u8]) -> Option<Pieces<'_>> {
    // A section's header starts with its name and its segment's name, in 16 bytes each, wherever its object lies.
    const NAME: usize = 16;
    const SECTIONS: [&[u8; NAME]; 2] = [b"offload_entries\0", b"offload_names\0\0\0"];
    const OLD: &[u8; NAME] = b"__LLVM\0\0\0\0\0\0\0\0\0\0";
    const NEW: &[u8; NAME] = b"__DATA\0\0\0\0\0\0\0\0\0\0";
    let mut copy = Pieces::default();
    let mut done = 0;
    for segment in memchr::memmem::find_iter(file, OLD) {
        if SECTIONS.iter().any(|section| file[done..segment].ends_with(*section)) {
            copy.push(&file[done..segment]);
            copy.push(&NEW[..]);
            done = segment + NAME;
        }
    }
    copy.push(&file[done..]);
    (done > 0).then_some(copy)
}
