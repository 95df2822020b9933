//! Keeps the lists of installed files true: the `RECORD` of each Python package, and the files of `conda-meta`.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::output::Output;
use crate::{
    base::{Arena, Origin, Result},
    format::package::{Revision, conda, record},
};

const CONDA_META: &str = "conda-meta";

/// The files that are about to change.
pub(super) struct Changed<'a> {
    /// The paths are canonical.
    by_path: HashMap<PathBuf, Revision<'a>>,
}

impl<'a> Changed<'a> {
    pub(super) fn of(outputs: &[Output], arena: &'a Arena) -> Result<Self> {
        let mut by_path = HashMap::default();
        for output in outputs {
            let Some(revision) = output.revision(arena)? else { continue };
            let paths = output.names().iter().filter_map(|name| fs::canonicalize(name).ok());
            by_path.extend(paths.map(|path| (path, revision)));
        }
        Ok(Self { by_path })
    }

    /// Writes each list that names one of the files aside. The lists are those in the folders above the files, and the
    /// `found` ones: a script lies outside the folder that holds its package's `RECORD`.
    pub(super) fn revised_lists(&self, found: &[PathBuf]) -> Vec<Result<Output>> {
        if self.by_path.is_empty() {
            return Vec::new();
        }
        let folders: HashSet<&Path> = self.by_path.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let mut lists: BTreeSet<PathBuf> = found.iter().filter_map(|list| fs::canonicalize(list).ok()).collect();
        for folder in folders {
            lists.extend(files_in(folder).map(|inner| inner.join("RECORD")).filter(|list| is_list(list)));
            lists.extend(files_in(&folder.join(CONDA_META)).filter(|list| is_list(list)));
        }
        lists.into_par_iter().filter_map(|list| self.revise(list).transpose()).collect()
    }

    fn revise(&self, list: PathBuf) -> Result<Option<Output>> {
        let arena = Arena::default();
        let old = arena.map(&list)?;
        // Both kinds of list name their files from the folder above their own.
        let base = list.ancestors().nth(2).unwrap_or(&list);
        let revision_of = |name: &str| self.by_path.get(&fs::canonicalize(base.join(name)).ok()?).copied();
        let new = if is_record(&list) {
            Some(record::revised(old, revision_of, |name| Cow::Borrowed(name))).filter(|new| new != old)
        } else {
            conda::revised_installation(old, revision_of).map_err(|error| error.within(&Origin::file(&list)))?
        };
        let Some(new) = new else { return Ok(None) };
        let mut output = Output::in_place(vec![list], false);
        output.write(|out| out.write_all(&new), &arena)?;
        output.prepare()?;
        Ok(Some(output))
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_record(path: &Path) -> bool {
    path.ends_with("RECORD") && path.parent().and_then(Path::extension) == Some(OsStr::new("dist-info"))
}

/// Whether it is a regular file that lists a package's installed files.
pub(super) fn is_list(path: &Path) -> bool {
    let is_of_conda = path.extension() == Some(OsStr::new("json"))
        && path.parent().is_some_and(|folder| folder.ends_with(CONDA_META));
    (is_record(path) || is_of_conda) && fs::symlink_metadata(path).is_ok_and(|file| file.is_file())
}
