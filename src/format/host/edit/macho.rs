//! Moves the offload entries of a Mach-O file into a segment that linkers keep, before the file goes to Apple's linker.
//!
//! An offload entry is the record that clang leaves in a host object for a kernel or a device variable. The entries
//! must reach the program, which hands them to the GPU's runtime.

use crate::base::Pieces;

/// A copy of a Mach-O object, archive or universal file to link in its place, if it has entries in the `__LLVM`
/// segment. Linkers discard that segment, so the copy has them in `__DATA`.
pub(crate) fn with_entries_in_data(file: &[u8]) -> Option<Pieces<'_>> {
    // A section's header starts with its name and its segment's name, in 16 bytes each, wherever its object lies.
    const NAME_SIZE: usize = 16;
    const SECTIONS: [&[u8; NAME_SIZE]; 2] = [b"offload_entries\0", b"offload_names\0\0\0"];
    const LLVM_SEGMENT: &[u8; NAME_SIZE] = b"__LLVM\0\0\0\0\0\0\0\0\0\0";
    const DATA_SEGMENT: &[u8; NAME_SIZE] = b"__DATA\0\0\0\0\0\0\0\0\0\0";
    let mut copy = Pieces::default();
    let mut copied_up_to = 0;
    for segment in memchr::memmem::find_iter(file, LLVM_SEGMENT) {
        if SECTIONS.iter().any(|section| file[copied_up_to..segment].ends_with(*section)) {
            copy.push(&file[copied_up_to..segment]);
            copy.push(&DATA_SEGMENT[..]);
            copied_up_to = segment + NAME_SIZE;
        }
    }
    copy.push(&file[copied_up_to..]);
    (copied_up_to > 0).then_some(copy)
}
