//! Decides who may read and write the cache. Entries hold the user's device code, and whoever can write an entry can
//! change the programs that are linked from it.
//!
//! | The cache's folder | Its entries are |
//! |---|---|
//! | is made by fatlink, or is the default one | private |
//! | was named, and others may write to it | shared with those others, whatever the umask |
//! | is sticky, like `/tmp` | private, in a subfolder for each user |
//!
//! An *entry* is one file of the cache, such as the result of the link for one GPU. `Store::create` calls `prepare`
//! when it opens the cache.

use std::{
    fs::{self, Permissions},
    io,
    path::{Path, PathBuf},
};

use crate::base::sys::permissions;

/// The name of the subfolder that holds the entries. It changes if their layout does.
const VERSION_FOLDER: &str = "v1";

/// Returns the folder that holds this user's entries in the cache at `root`.
pub(super) fn entry_folder(root: &Path) -> PathBuf {
    // Users of a sticky folder get separate subfolders. In a common one, another user could plant an entry under a name
    // that this user will look up.
    match permissions::user_in_sticky_folder(root) {
        Some(user) => root.join(format!("{VERSION_FOLDER}-{user}")),
        None => root.join(VERSION_FOLDER),
    }
}

/// Makes the entries' folder if it is missing. Returns the permissions for new files if the cache is shared.
/// `is_default` says that the user has not named `root`.
pub(super) fn prepare(root: &Path, is_default: bool) -> io::Result<Option<Permissions>> {
    permissions::create_private_folders(root)?;
    let folder = entry_folder(root);
    let is_per_user = !folder.ends_with(VERSION_FOLDER);
    if is_per_user {
        permissions::create_private_folders(&folder)?;
        return permissions::make_private(&folder).map(|()| None);
    }
    if is_default && !permissions::is_meant_for_a_group(root) {
        // An earlier release left the default folder's permissions to the umask. Changing them fails if the folder is
        // another user's, and it then stays as it is.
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
