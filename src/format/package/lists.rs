//! Updates the files in which installers list each file of a package, with its hash and size.
//!
//! A revision replaces or removes one file of a package, and the lists must then say so too.
//!
//! Pruning device code changes a package's libraries, so that pip's and conda's lists would otherwise have the wrong
//! hashes. `Revisions` is keyed by the index of the tar file's entry.

use std::{borrow::Cow, ffi::OsStr, path::Path};

use foldhash::HashMap;

use super::{
    Revision, Revisions, conda, record,
    tarball::{self, TarEntryKind, Tarball},
};
use crate::base::Arena;

/// A kind of list. Each kind names its files relative to the folder above the list's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListKind {
    /// This is Python's `NAME.dist-info/RECORD`.
    Record,
    /// This is an environment's `conda-meta/NAME.json`, or an unpacked package's `info/paths.json`.
    Conda,
}

impl ListKind {
    /// The order in which to revise them, since conda's lists have the hash of each `RECORD`.
    pub(crate) const IN_ORDER: [Self; 2] = [Self::Record, Self::Conda];

    /// Tells by its path which kind of list a file is, if any.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let folder = path.parent()?;
        if path.ends_with("RECORD") && folder.extension() == Some(OsStr::new("dist-info")) {
            return Some(Self::Record);
        }
        let is_in_environment = folder.ends_with(conda::META_FOLDER) && path.extension() == Some(OsStr::new("json"));
        (is_in_environment || path.ends_with(conda::PATHS)).then_some(Self::Conda)
    }

    /// Returns the list after some files have been revised, or `None` if it names none of them.
    pub(crate) fn revised<'r>(self, old: &[u8], revision_of: impl Fn(&str) -> Option<Revision<'r>>) -> Option<Vec<u8>> {
        match self {
            Self::Record => {
                Some(record::revised(old, revision_of, |name| Cow::Borrowed(name))).filter(|new| new != old)
            }
            Self::Conda => conda::revised_list(old, |name, _| revision_of(name)),
        }
    }
}

impl Tarball<'_> {
    /// Returns the `revisions`, and one more for each list in this tar file that names a revised file. The lists'
    /// contents must have been read.
    pub(super) fn with_updated_lists<'r>(&self, revisions: &Revisions<'r>, arena: &'r Arena) -> Revisions<'r> {
        let mut revisions = revisions.clone();
        for kind in ListKind::IN_ORDER {
            let by_name = self.revisions_by_name(&revisions);
            for (index, entry) in self.entries.iter().enumerate() {
                let Some(old) = entry.content else { continue };
                if ListKind::of(Path::new(&entry.name)) != Some(kind) {
                    continue;
                }
                let base = tarball::joined(&entry.name, "../..");
                let new = kind.revised(old, |name| by_name.get(&*tarball::joined(&base, name)).copied());
                if let Some(new) = new {
                    revisions.insert(index, Revision::Replaced(arena.keep(new)));
                }
            }
        }
        revisions
    }

    /// Returns each revision by the name of its file, and by the name of every hard link to that file.
    pub(super) fn revisions_by_name<'r>(&self, revisions: &Revisions<'r>) -> HashMap<&str, Revision<'r>> {
        let mut by_name: HashMap<&str, Revision<'r>> = HashMap::default();
        for (index, entry) in self.entries.iter().enumerate() {
            let revision = match &entry.kind {
                TarEntryKind::HardLink(file) => by_name.get(&**file).copied(),
                _ => revisions.get(&index).copied(),
            };
            if let Some(revision) = revision {
                by_name.insert(&entry.name, revision);
            }
        }
        by_name
    }
}
