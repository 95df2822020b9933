//! The scratch folder, which holds a link's intermediate files. It is removed at the end of the link, even after a
//! signal, unless the user has asked to keep those files.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use super::Temporary;
use crate::base::{
    error::{Error, Result},
    sys::{files::STAGED_PREFIX, permissions},
};

/// A link's folder for intermediate files.
pub(crate) struct Scratch {
    path: PathBuf,
    /// The guard that removes the folder. There is none if the folder is to be kept.
    removal: Option<Temporary>,
}

impl Scratch {
    /// Makes a fresh folder in `parent`, or in the system's folder for temporary files. It is removed however the link
    /// ends.
    pub(crate) fn new(parent: Option<&Path>) -> Result<Self> {
        let system = || Some(env::temp_dir()).filter(|dir| !dir.as_os_str().is_empty()).unwrap_or("/tmp".into());
        let prefix = if parent.is_some() { STAGED_PREFIX } else { "fatlink-" };
        let folder = parent.map_or_else(system, |parent| Path::new(".").join(parent));
        let made = Temporary::create(|| {
            let make_private = |path: &Path| permissions::private_folder().create(path);
            let mut builder = tempfile::Builder::new();
            let made = builder.prefix(prefix).disable_cleanup(true).make_in(path::absolute(&folder)?, make_private)?;
            Ok(((), made.path().to_owned()))
        });
        let ((), removal) = made.map_err(|cause| {
            let error = Error::io("make a temporary folder in", &folder, &cause);
            if parent.is_some() { error } else { error.help("set TMPDIR to a folder that you can write to") }
        })?;
        Ok(Self { path: removal.path().to_owned(), removal: Some(removal) })
    }

    /// Uses `folder`, and leaves everything in it for the user to look at.
    pub(crate) fn kept(folder: &Path) -> Result<Self> {
        let made = fs::create_dir_all(folder).and_then(|()| path::absolute(folder));
        Ok(Self { path: made.map_err(|cause| Error::io("make the folder", folder, &cause))?, removal: None })
    }

    /// Returns the folder's absolute path.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.removal.is_none()
    }
}
