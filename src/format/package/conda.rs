//! Reads and rewrites a `.conda` package, which is a zip file that holds `pkg-NAME.tar.zst` with the files, and
//! `info-NAME.tar.zst` with their description.
//!
//! `info/paths.json` gives each file's SHA-256 and size. Installing copies that list into `conda-meta/NAME.json`, and
//! adds the hash that the file has in the environment.
//! See <https://docs.conda.io/projects/conda-build/en/stable/resources/package-spec.html>.
//!
//! A `Revision` replaces or removes one file of the package, as `prune` does after it has dropped device code. An
//! `Arena` keeps buffers alive, so that results can borrow from them.

use std::fmt::Display;

use bstr::ByteSlice;
use foldhash::HashMap;
use serde_json::Value;

use super::{
    ContentFilter, Revision, Revisions, sha256,
    tarball::Tarball,
    zipfile::{self, ZipChanges, ZipFile},
};
use crate::base::{Arena, Error, Result};

/// What messages call this kind of file.
const NOUN: &str = "conda package";
pub(crate) const PATHS: &str = "info/paths.json";
pub(crate) const META_FOLDER: &str = "conda-meta";
/// Older tools read this list, which has only a name on each line.
const FILES: &str = "info/files";
/// The level for new tar files. conda-forge uses 19 and up, which takes many times as long and gains little on device
/// code that is compressed already.
const ZSTD_LEVEL: i32 = 12;

pub(super) fn is_conda(bytes: &[u8]) -> bool {
    ZipFile::parse(bytes, NOUN).is_ok_and(|zip| tar_member_index(&zip, "pkg-").is_ok())
}

/// Returns the index of the zip's member `PREFIX*.tar.zst`.
fn tar_member_index(zip: &ZipFile<'_>, prefix: &str) -> Result<usize> {
    let is_tar_member = |name: &str| name.starts_with(prefix) && name.ends_with(".tar.zst") && !name.contains('/');
    let index = zip.members.iter().position(|member| is_tar_member(&member.name));
    index.ok_or_else(|| damaged(format_args!("it has no {prefix}*.tar.zst")))
}

pub(crate) struct CondaPackage<'a> {
    zip: ZipFile<'a>,
    /// The files that are installed.
    pub(crate) files: Tarball<'a>,
}

impl<'a> CondaPackage<'a> {
    pub(crate) fn read(bytes: &'a [u8], is_wanted: &ContentFilter, arena: &'a Arena) -> Result<Self> {
        let zip = ZipFile::parse(bytes, NOUN)?;
        let files = Tarball::read(zip.content(tar_member_index(&zip, "pkg-")?, arena)?, is_wanted, false, arena)?;
        Ok(Self { zip, files })
    }

    /// Returns the package with these files replaced or removed, and with its lists of files updated to match.
    pub(crate) fn revised(&self, revisions: &Revisions<'a>, arena: &'a Arena) -> Result<&'a [u8]> {
        let revisions = self.files.with_updated_lists(revisions, arena);
        let by_name = self.files.revisions_by_name(&revisions);
        let old_hash = |index: usize| self.files.entries[index].content.map(sha256);
        let by_old_hash: HashMap<String, Revision<'_>> =
            revisions.iter().filter_map(|(&index, &revision)| Some((old_hash(index)?, revision))).collect();
        // A symbolic link is listed with the hash of the file that it leads to.
        let revision_of = |name: &str, item: &Value| {
            let linked_hash = if item["path_type"] == "softlink" { item["sha256"].as_str() } else { None };
            by_name.get(name).or_else(|| by_old_hash.get(linked_hash?)).copied()
        };

        let info_index = tar_member_index(&self.zip, "info-")?;
        let info = self.zip.content(info_index, arena)?;
        let info = Tarball::read(info, &|name, _| name == PATHS || name == FILES, false, arena)?;
        let mut lists = Revisions::new();
        for (index, entry) in info.entries.iter().enumerate() {
            let Some(old) = entry.content else { continue };
            let new = if entry.name == PATHS {
                revised_list(old, revision_of)
                    .ok_or_else(|| damaged(format_args!("its {PATHS} does not list its files")))?
            } else {
                let stays = |line: &&[u8]| {
                    !matches!(by_name.get(&*line.trim_ascii_end().to_str_lossy()), Some(Revision::Removed))
                };
                old.lines_with_terminator().filter(stays).flatten().copied().collect()
            };
            lists.insert(index, Revision::Replaced(arena.keep(new)));
        }

        let (info, _) = info.revised(&lists, ZSTD_LEVEL, arena)?;
        let (files, _) = self.files.revised(&revisions, ZSTD_LEVEL, arena)?;
        let new_members =
            [(info_index, Revision::Replaced(info)), (tar_member_index(&self.zip, "pkg-")?, Revision::Replaced(files))];
        self.zip.revised(ZipChanges { revisions: new_members.into(), ..ZipChanges::default() }, arena)
    }
}

/// Returns a `paths.json`, or a file of `conda-meta`, after some files have been revised. Returns `None` if it lists
/// none of them.
///
/// `revision_of` is given each file's name, and what the list says of it.
pub(super) fn revised_list<'r>(
    old: &[u8],
    revision_of: impl Fn(&str, &Value) -> Option<Revision<'r>>,
) -> Option<Vec<u8>> {
    let old: Value = serde_json::from_slice(old).ok()?;
    let mut new = old.clone();
    revise_paths(&mut new, &revision_of);
    if let Some(paths) = new.get_mut("paths_data") {
        revise_paths(paths, &revision_of);
    }
    if let Some(files) = new.get_mut("files").and_then(Value::as_array_mut) {
        let is_removed = |name: &str| matches!(revision_of(name, &Value::Null), Some(Revision::Removed));
        files.retain(|name| !name.as_str().is_some_and(is_removed));
    }
    (new != old).then(|| format!("{new:#}\n").into_bytes())
}

/// Updates the hashes and sizes in the array `paths`, and drops the items of removed files.
fn revise_paths<'r>(list: &mut Value, revision_of: impl Fn(&str, &Value) -> Option<Revision<'r>>) {
    let Some(items) = list.get_mut("paths").and_then(Value::as_array_mut) else { return };
    items.retain_mut(|item| match item["_path"].as_str().and_then(|name| revision_of(name, item)) {
        Some(Revision::Replaced(content)) => {
            let hash = Value::from(sha256(content));
            let size = Value::from(content.len());
            for (field, value) in [("sha256", hash.clone()), ("sha256_in_prefix", hash), ("size_in_bytes", size)] {
                if let Some(old) = item.get_mut(field) {
                    *old = value;
                }
            }
            true
        }
        Some(Revision::Removed) => false,
        None => true,
    });
}

fn damaged(cause: impl Display) -> Error {
    zipfile::damaged(NOUN, cause)
}
