//! Makes folders private to the user, and works out the permissions for a folder that a team shares. fatlink's cache
//! and its temporary folders use this, since they hold the user's code.
//!
//! On Windows, files inherit their folder's access list, and nothing here applies.

#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::{fs, io, path::Path};

/// Masks of the bits in a Unix file mode.
#[cfg(unix)]
mod mode {
    pub(super) const PRIVATE: u32 = 0o700;
    pub(super) const FOR_OTHERS: u32 = 0o077;
    pub(super) const WRITABLE_BY_OTHERS: u32 = 0o022;
    pub(super) const READ_AND_WRITE: u32 = 0o666;
    pub(super) const ALL_ACCESS: u32 = 0o777;
    pub(super) const STICKY: u32 = 0o1000;
    pub(super) const SET_GROUP: u32 = 0o2000;
}

/// The permissions that let everyone who can write to a folder use what is made in it.
pub(crate) struct TeamPermissions {
    pub(crate) for_folders: fs::Permissions,
    pub(crate) for_files: fs::Permissions,
}

/// Returns a builder of folders that only this user can enter.
pub(super) fn private_folder() -> fs::DirBuilder {
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    builder.mode(mode::PRIVATE);
    builder
}

/// Makes the folder and those above it, as far as they are missing, so that only this user can enter them.
pub(crate) fn create_private_folders(folder: &Path) -> io::Result<()> {
    private_folder().recursive(true).create(folder)
}

/// Shuts everybody else out of a folder. It fails for a symbolic link, and for a folder of another user.
#[cfg(unix)]
pub(crate) fn make_private(folder: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(folder)?;
    if !metadata.is_dir() || metadata.uid() != user() {
        return Err(io::Error::other(format!("{} is not this user's own folder", folder.display())));
    }
    if metadata.mode() & mode::FOR_OTHERS == 0 {
        return Ok(());
    }
    fs::set_permissions(folder, fs::Permissions::from_mode(mode::PRIVATE))
}

/// Whether someone has set the folder's set-group-ID bit, so that it passes its group on to new files. No umask brings
/// that about, so the folder is meant to be shared.
#[cfg(unix)]
pub(crate) fn is_meant_for_a_group(folder: &Path) -> bool {
    let bits = |folder: &Path| fs::metadata(folder).map_or(0, |metadata| metadata.mode());
    // The bit does not count if the parent has it too, since folders inherit it and some sites set it on every home
    // folder.
    bits(folder) & mode::SET_GROUP != 0 && bits(&folder.join("..")) & mode::SET_GROUP == 0
}

/// Returns this user's ID if the folder is sticky, which means that users may remove only their own files from it.
#[cfg(unix)]
pub(crate) fn user_in_sticky_folder(folder: &Path) -> Option<u32> {
    fs::metadata(folder).is_ok_and(|metadata| metadata.mode() & mode::STICKY != 0).then(user)
}

/// Returns the permissions for what is made in a shared folder, or `None` if only its owner can write to the folder.
#[cfg(unix)]
pub(crate) fn for_team(folder: &Path) -> Option<TeamPermissions> {
    let bits = fs::metadata(folder).ok()?.mode();
    (bits & mode::WRITABLE_BY_OTHERS != 0).then(|| TeamPermissions {
        for_folders: fs::Permissions::from_mode(bits & (mode::SET_GROUP | mode::ALL_ACCESS)),
        for_files: fs::Permissions::from_mode(bits & mode::READ_AND_WRITE),
    })
}

#[cfg(unix)]
fn user() -> u32 {
    // SAFETY: the call takes no argument and cannot fail.
    unsafe { libc::geteuid() }
}

#[cfg(not(unix))]
pub(crate) fn make_private(_folder: &Path) -> io::Result<()> {
    Ok(())
}

#[cfg(not(unix))]
pub(crate) fn is_meant_for_a_group(_folder: &Path) -> bool {
    false
}

#[cfg(not(unix))]
pub(crate) fn user_in_sticky_folder(_folder: &Path) -> Option<u32> {
    None
}

#[cfg(not(unix))]
pub(crate) fn for_team(_folder: &Path) -> Option<TeamPermissions> {
    None
}
