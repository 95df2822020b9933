//! What the system can tell about a file without reading it.
//!
//! The main item is the `Stamp`, by which fatlink's cache of link results tells that a file is unchanged without
//! hashing it again.

use std::{
    fs::{self, File, Metadata},
    path::Path,
    time::{Duration, SystemTime},
};

/// The largest step in which a file system counts time. Two writes within one step may get the same time.
pub(crate) const COARSEST_TICK: Duration = Duration::from_secs(2);

/// The metadata that identifies one version of a file. It differs whenever the file has been written or replaced,
/// because no program can set the change time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) size: u64,
    /// The modification time (`mtime`), in nanoseconds since 1970.
    pub(crate) modified: i128,
    /// The change time (`ctime`), in nanoseconds since 1970.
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

    /// Returns no stamp, since Windows lets programs set every time of a file.
    #[cfg(not(unix))]
    pub(crate) fn of(_file: &Metadata) -> Option<Self> {
        None
    }

    /// Whether the file's last change is more than `COARSEST_TICK` ago, so that a write from now on is sure to change
    /// the stamp. That holds only if this computer's clock has set the file's times.
    pub(crate) fn is_settled(&self) -> bool {
        let a_tick_ago = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(COARSEST_TICK);
        self.changed < a_tick_ago.as_nanos().cast_signed()
    }
}

/// Returns an ID of this machine: its boot ID on Linux, and its host name elsewhere. Stamps can be compared only among
/// processes for which this ID is the same.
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

/// Sets an open file's modification time to now. On Unix this needs only the right to write the file, whereas setting a
/// chosen time needs ownership.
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
    /// The values of `statfs`'s `f_type` for local file systems.
    const LOCAL: [i128; 9] = [
        0xEF53,      // EXT4_SUPER_MAGIC
        0x5846_5342, // XFS_SUPER_MAGIC
        0x9123_683E, // BTRFS_SUPER_MAGIC
        0x2FC1_2FC1, // ZFS_SUPER_MAGIC
        0xF2F5_2010, // F2FS_SUPER_MAGIC
        0x0102_1994, // TMPFS_MAGIC
        0x794C_7630, // OVERLAYFS_SUPER_MAGIC
        0x7371_7368, // SQUASHFS_MAGIC
        0xE0F5_E1E2, // EROFS_SUPER_MAGIC_V1
    ];
    let mut file_system = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, and the structure is read only after the call has filled it.
    unsafe {
        libc::fstatfs(std::os::fd::AsRawFd::as_raw_fd(file), file_system.as_mut_ptr()) == 0
            && LOCAL.contains(&file_system.assume_init().f_type.into())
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
