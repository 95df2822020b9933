//! Who may read and write the cache. Entries hold the user's device code, and whoever can write one can change programs.
//!
//! | The cache's folder | Its entries are |
//! |---|---|
//! | is made by fatlink, or is the default one | private |
//! | was named, and others may write to it | shared with those others, whatever the umask |
//! | is sticky, like `/tmp` | private, in a subfolder for each user |

use std::{
    fs::{self, Permissions},
    io,
    path::{Path, PathBuf},
};

use crate::base::sys::permissions;

/// The subfolder for this layout of the entries.
const LAYOUT: &str = "v1";

/// The folder that holds this user's entries in the cache at `root`.
pub(super) fn entry_folder(root: &Path) -> PathBuf {
    // Even if the entries were not writable, another user could plant one under a name that we will look up.
    match permissions::user_in_sticky_folder(root) {
        Some(user) => root.join(format!("{LAYOUT}-{user}")),
        None => root.join(LAYOUT),
    }
}

/// Makes the entries' folder if it is missing, and gives the permissions for new files if the cache is shared.
pub(super) fn prepare(root: &Path, is_default: bool) -> io::Result<Option<Permissions>> {
    permissions::create_private_folders(root)?;
    let folder = entry_folder(root);
    if !folder.ends_with(LAYOUT) {
        permissions::create_private_folders(&folder)?;
        return permissions::make_private(&folder).map(|()| None);
    }
    if is_default && !permissions::is_meant_for_a_group(root) {
        // An earlier release left the default folder to the umask. One that is another user's stays as it is.
        let _ = permissions::make_private(root);
    }
    let is_new = !folder.is_dir();
    fs::create_dir_all(&folder)?;
    let Some(team) = permissions::for_team(root) else { return Ok(None) };
    // The folder may have been private when its owner first used it.
    if is_new || permissions::for_team(&folder).is_none() {
        let _ = fs::set_permissions(&folder, team.for_folders);
    }
    Ok(Some(team.for_files))
}
