//! Keeps the lists of installed files true when the files are pruned in place.
//!
//! Python's installers list each file of a package with its hash and size in `RECORD`. conda does the same in the JSON
//! files of `conda-meta`, and in `info/paths.json`.
//!
//! Pruning drops device code, and so changes both. `prune_in_place` calls [`revised_lists`] before it replaces any
//! file. A `PruneOutput` is a file's new content under a temporary name, and a *revision* says that a file is replaced
//! by certain bytes, or removed. The *survey* is the search of the user's folders.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::output::PruneOutput;
use crate::{
    base::{Arena, Result},
    format::package::{Revision, conda, lists::ListKind},
};

/// The revision of each file that is about to change, by its canonical path.
type RevisionsByPath<'a> = HashMap<PathBuf, Revision<'a>>;

/// Writes, under a temporary name, a new version of each list that names the file of one of the `outputs`.
///
/// The lists are looked for in the folders above the files. The lists that the survey has `found` are used too, since a
/// script lies outside the folder that holds its package's `RECORD`.
pub(super) fn revised_lists(outputs: &[PruneOutput], found: &[PathBuf]) -> Result<Vec<PruneOutput>> {
    let arena = Arena::default();
    let mut revised = revisions_of(outputs, &arena)?;
    if revised.is_empty() {
        return Ok(Vec::new());
    }
    let mut lists: BTreeSet<PathBuf> = found.iter().cloned().collect();
    let folders: HashSet<&Path> = revised.keys().flat_map(|path| path.ancestors().skip(1)).collect();
    for folder in folders {
        lists.extend(entries_of(folder).map(|inner| inner.join("RECORD")));
        lists.extend(entries_of(&folder.join(conda::META_FOLDER)));
        lists.insert(folder.join(conda::PATHS));
    }
    let is_regular_file = |list: &&PathBuf| fs::symlink_metadata(list).is_ok_and(|file| file.is_file());
    let lists = lists.iter().filter(|list| ListKind::of(list).is_some()).filter(is_regular_file);
    let lists: BTreeSet<PathBuf> = lists.filter_map(|list| fs::canonicalize(list).ok()).collect();

    let mut new_lists = Vec::new();
    // conda's lists hold the hash of each `RECORD`, so a revised list counts as a changed file for the later kinds.
    for kind in ListKind::IN_ORDER {
        let of_kind = lists.par_iter().filter(|list| ListKind::of(list) == Some(kind));
        let outputs: Vec<PruneOutput> =
            of_kind.filter_map(|list| revise(list, kind, &revised).transpose()).collect::<Result<_>>()?;
        revised.extend(revisions_of(&outputs, &arena)?);
        new_lists.extend(outputs);
    }
    Ok(new_lists)
}

fn revisions_of<'a>(outputs: &[PruneOutput], arena: &'a Arena) -> Result<RevisionsByPath<'a>> {
    let mut revised = RevisionsByPath::default();
    for output in outputs {
        let Some(revision) = output.revision(arena)? else { continue };
        let paths = output.names().iter().filter_map(|name| fs::canonicalize(name).ok());
        revised.extend(paths.map(|path| (path, revision)));
    }
    Ok(revised)
}

/// Writes the new version of one list under a temporary name. Returns `None` if the list does not change.
fn revise(list: &Path, kind: ListKind, revised: &RevisionsByPath<'_>) -> Result<Option<PruneOutput>> {
    let arena = Arena::default();
    // A list lies in a folder of metadata, and its names are relative to the folder above that one.
    let base = list.ancestors().nth(2).unwrap_or(list);
    let revision_of = |name: &str| revised.get(&fs::canonicalize(base.join(name)).ok()?).copied();
    let Some(new) = kind.revised(arena.map(list)?, revision_of) else { return Ok(None) };
    let mut output = PruneOutput::in_place(vec![list.to_owned()], false);
    output.write(|out| out.write_all(&new), &arena)?;
    output.prepare()?;
    Ok(Some(output))
}

/// Returns the paths in a folder, or none if it cannot be read.
fn entries_of(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
