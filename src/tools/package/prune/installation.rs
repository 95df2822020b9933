//! Keeps the lists of installed files true when the files are pruned in place.
//!
//! Python's installers list each file of a package with its hash and size in `RECORD`. conda does the same in the JSON
//! files of `conda-meta`, and in `info/paths.json`.
//!
//! Pruning drops device code, and so changes both. `prune_in_place` stages an [`InstallationUpdate`] before it
//! replaces any file. A `PruneOutput` is a file's new content under a temporary name, and a *revision* says that a file
//! is replaced by certain bytes, or removed. The *survey* is the search of the user's folders.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::output::PruneOutput;
use crate::{
    base::{Arena, Error, Result},
    format::package::{Revision, conda, lists::ListKind},
};

/// The revision of each file that is about to change, by its canonical path.
type RevisionsByPath<'a> = HashMap<PathBuf, Revision<'a>>;

/// The pruned files and the new versions of the lists that name them, all still under temporary names.
pub(super) struct InstallationUpdate {
    files: Vec<PruneOutput>,
    /// The new lists of each kind, in the order in which they are committed.
    new_lists: Vec<StagedLists>,
    /// The canonical paths of the lists that may name one of the files.
    lists: BTreeSet<PathBuf>,
}

/// The new versions of the lists of one kind.
struct StagedLists {
    kind: ListKind,
    outputs: Vec<PruneOutput>,
    /// The canonical paths of the files and earlier lists whose changes these lists take for granted.
    depends_on: Vec<PathBuf>,
}

impl InstallationUpdate {
    /// Writes, under a temporary name, a new version of each list that names one of the `files`. `found` holds the
    /// lists that the survey has met.
    pub(super) fn stage(files: Vec<PruneOutput>, found: &[PathBuf]) -> Result<Self> {
        let arena = Arena::default();
        let mut revised = revisions_of(&files, &arena)?;
        let lists = if revised.is_empty() { BTreeSet::new() } else { find_lists(&revised, found) };
        let mut new_lists = Vec::new();
        // conda's lists hold the hash of each `RECORD`, so a revised list counts as a changed file for the later kinds.
        for kind in ListKind::IN_ORDER {
            let outputs = revise_all(&lists, kind, &revised)?;
            let depends_on = revised.keys().cloned().collect();
            revised.extend(revisions_of(&outputs, &arena)?);
            new_lists.push(StagedLists { kind, outputs, depends_on });
        }
        Ok(Self { files, new_lists, lists })
    }

    /// Gives the files and then the lists their final names. Returns an error for each one that could not be changed.
    pub(super) fn commit(self) -> Vec<Error> {
        let commit_all = |outputs: Vec<PruneOutput>| outputs.into_iter().filter_map(|output| output.commit().err());
        let mut errors: Vec<Error> = commit_all(self.files).collect();
        for StagedLists { kind, outputs, depends_on } in self.new_lists {
            // The staged lists are true only if all earlier changes were made. After a failure they are written anew,
            // from the files as they now are.
            let outputs = if errors.is_empty() {
                Ok(outputs)
            } else {
                let arena = Arena::default();
                revise_all(&self.lists, kind, &revisions_on_disk(&depends_on, &arena))
            };
            match outputs {
                Ok(outputs) => errors.extend(commit_all(outputs)),
                Err(error) => errors.push(error),
            }
        }
        errors
    }
}

/// Returns the canonical paths of the lists in the folders above the `revised` files. The lists that the survey has
/// `found` are added, since a script lies outside the folder that holds its package's `RECORD`.
fn find_lists(revised: &RevisionsByPath<'_>, found: &[PathBuf]) -> BTreeSet<PathBuf> {
    let mut lists: BTreeSet<PathBuf> = found.iter().cloned().collect();
    let folders: HashSet<&Path> = revised.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders {
        lists.extend(entries_of(folder).map(|inner| inner.join("RECORD")));
        lists.extend(entries_of(&folder.join(conda::META_FOLDER)));
        lists.insert(folder.join(conda::PATHS));
    }
    let is_regular_file = |list: &&PathBuf| fs::symlink_metadata(list).is_ok_and(|file| file.is_file());
    let lists = lists.iter().filter(|list| ListKind::of(list).is_some()).filter(is_regular_file);
    lists.filter_map(|list| fs::canonicalize(list).ok()).collect()
}

/// Returns what each of these paths holds now, as a revision. A file that is there but cannot be read gets none.
fn revisions_on_disk<'a>(paths: &[PathBuf], arena: &'a Arena) -> RevisionsByPath<'a> {
    let revision = |path: &Path| match path.try_exists() {
        Ok(false) => Some(Revision::Removed),
        _ => arena.map(path).ok().map(Revision::Replaced),
    };
    paths.iter().filter_map(|path| Some((path.clone(), revision(path)?))).collect()
}

/// Returns what is to become of each file once the `outputs` are committed.
fn revisions_of<'a>(outputs: &[PruneOutput], arena: &'a Arena) -> Result<RevisionsByPath<'a>> {
    let mut revised = RevisionsByPath::default();
    for output in outputs {
        let Some(revision) = output.revision(arena)? else { continue };
        let paths = output.names().iter().filter_map(|name| fs::canonicalize(name).ok());
        revised.extend(paths.map(|path| (path, revision)));
    }
    Ok(revised)
}

/// Writes, under a temporary name, the new version of each list of this kind that changes.
fn revise_all(lists: &BTreeSet<PathBuf>, kind: ListKind, revised: &RevisionsByPath<'_>) -> Result<Vec<PruneOutput>> {
    let of_kind = lists.par_iter().filter(|list| ListKind::of(list) == Some(kind));
    of_kind.filter_map(|list| revise(list, kind, revised).transpose()).collect()
}

/// Writes the new version of one list under a temporary name. Returns `None` if the list does not change.
fn revise(list: &Path, kind: ListKind, revised: &RevisionsByPath<'_>) -> Result<Option<PruneOutput>> {
    let arena = Arena::default();
    // A list lies in a folder of metadata, and its names are relative to the folder above that one.
    let base = list.ancestors().nth(2).unwrap_or(list);
    let revision_of = |name: &str| revised.get(&canonical_path(&base.join(name))?).copied();
    let Some(new) = kind.revised(arena.map(list)?, revision_of) else { return Ok(None) };
    let mut output = PruneOutput::in_place(vec![list.to_owned()], false);
    output.write(|out| out.write_all(&new), &arena)?;
    output.prepare()?;
    Ok(Some(output))
}

/// Returns the canonical path of a file, which may have been removed from its folder.
fn canonical_path(file: &Path) -> Option<PathBuf> {
    fs::canonicalize(file).ok().or_else(|| Some(fs::canonicalize(file.parent()?).ok()?.join(file.file_name()?)))
}

/// Returns the paths in a folder, or none if it cannot be read.
fn entries_of(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
