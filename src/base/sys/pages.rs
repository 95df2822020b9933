//! Hints to Linux (`madvise`) that make large buffers quicker to fill and to write. Other systems get no hints.

use std::{
    fs::File,
    io::{self, Write},
};

/// Asks for huge pages under the buffer's spare capacity, which saves a page fault for every 4 KiB that is filled.
pub(crate) fn prefer_huge_pages(buffer: &mut Vec<u8>) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let room = buffer.spare_capacity_mut();
        let skipped = room.as_ptr().align_offset(HUGE_PAGE).min(room.len());
        let pages = &mut room[skipped..];
        // SAFETY: the range is inside the buffer, and this advice changes no content. A refusal does no harm.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = buffer;
}

/// A file that maps in the pages of each large buffer before writing it. Linux copies at half the speed if it has to
/// stop for every page of a mapping that has not been read yet.
pub(super) struct Prefaulting(pub(super) File);

impl Write for Prefaulting {
    /// Writes at most 32 MiB, and first has the pages mapped in if there are 64 KiB or more.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(32 << 20)];
        #[cfg(target_os = "linux")]
        if bytes.len() >= 64 << 10 {
            // `madvise` needs an address on a page boundary, and 64 KiB is a multiple of every page size. The few bytes
            // that this skips do not matter.
            let pages = &bytes[bytes.as_ptr().align_offset(64 << 10).min(bytes.len())..];
            // SAFETY: the range is inside the buffer, and this advice changes no content. A refusal does no harm.
            unsafe { libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len(), libc::MADV_POPULATE_READ) };
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
