//! What the system can tell about a file without reading it.

use std::{
    fs::{self, File, Metadata},
    path::Path,
    time::{Duration, SystemTime},
};

/// Some file systems count time in steps as large as this.
pub(crate) const COARSEST_TICK: Duration = Duration::from_secs(2);

/// Differs whenever a file has been written or replaced, because no program can set the change time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) size: u64,
    /// In nanoseconds since 1970.
    pub(crate) modified: i128,
    pub(crate) changed: i128,
}

impl Stamp {
    #[cfg(unix)]
    pub(crate) fn of(file: &Metadata) -> Option<Self> {
        use std::os::unix::fs::MetadataExt;
        let time = |seconds, nanoseconds| i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
        Some(Self {
            device: file.dev(),
            inode: file.ino(),
            size: file.size(),
            modified: time(file.mtime(), file.mtime_nsec()),
            changed: time(file.ctime(), file.ctime_nsec()),
        })
    }

    /// Windows lets programs set every time of a file.
    #[cfg(not(unix))]
    pub(crate) fn of(_file: &Metadata) -> Option<Self> {
        None
    }

    /// Whether a write from now on is sure to change the stamp, provided that this machine's clock has set its times.
    pub(crate) fn is_settled(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(COARSEST_TICK);
        self.changed < now.as_nanos().cast_signed()
    }
}

/// Stamps can be compared only among processes for which this is the same.
pub(crate) fn stamp_domain() -> Option<Vec<u8>> {
    if cfg!(target_os = "linux") { fs::read("/proc/sys/kernel/random/boot_id").ok() } else { host_name() }
}

#[cfg(unix)]
fn host_name() -> Option<Vec<u8>> {
    let mut name = vec![0u8; 256];
    // SAFETY: the buffer is as long as we say.
    (unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) } == 0).then_some(name)
}

#[cfg(not(unix))]
fn host_name() -> Option<Vec<u8>> {
    None
}

/// Marks an open file as used now. On Unix this needs only the right to write it, where setting a time needs ownership.
pub(crate) fn touch(file: &File) {
    #[cfg(unix)]
    // SAFETY: the descriptor is open, and a null pointer means the present time.
    let _ = unsafe { libc::futimens(std::os::fd::AsRawFd::as_raw_fd(file), std::ptr::null()) };
    #[cfg(not(unix))]
    let _ = file.set_modified(SystemTime::now());
}

/// Whether the file is on a file system that is known to be this machine's alone, with this machine's clock.
#[cfg(target_os = "linux")]
pub(crate) fn is_on_local_disk(file: &File) -> bool {
    /// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, tmpfs, overlayfs, SquashFS and EROFS.
    const LOCAL: [i128; 9] = [
        0xEF53,
        0x5846_5342,
        0x9123_683E,
        0x2FC1_2FC1,
        0xF2F5_2010,
        0x0102_1994,
        0x794C_7630,
        0x7371_7368,
        0xE0F5_E1E2,
    ];
    let mut found = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, and the structure is read only after the call has filled it.
    unsafe {
        libc::fstatfs(std::os::fd::AsRawFd::as_raw_fd(file), found.as_mut_ptr()) == 0
            && LOCAL.contains(&found.assume_init().f_type.into())
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_on_local_disk(_file: &File) -> bool {
    false
}

pub(crate) fn is_executable(path: &Path) -> bool {
    #[cfg(unix)]
    let runs = |file: &Metadata| std::os::unix::fs::MetadataExt::mode(file) & 0o111 != 0;
    #[cfg(not(unix))]
    let runs = |_: &Metadata| {
        path.extension().is_some_and(|end| ["exe", "bat", "cmd"].iter().any(|known| end.eq_ignore_ascii_case(known)))
    };
    fs::metadata(path).is_ok_and(|file| file.is_file() && runs(&file))
}
