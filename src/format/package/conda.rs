//! A `.conda` package: a zip file that holds `pkg-NAME.tar.zst` with the files, and `info-NAME.tar.zst` with their description.
//!
//! `info/paths.json` gives each file's SHA-256 and size. Installing copies that list into `conda-meta/NAME.json`, and adds
//! the hash that the file has in the environment. See <https://docs.conda.io/projects/conda-build/en/stable/resources/package-spec.html>.

use std::{borrow::Cow, fmt::Display};

use foldhash::HashMap;
use serde_json::Value;

use super::{
    Filter, Revision, Revisions, sha256,
    tarball::{TarEntryKind, Tarball},
    zipfile::{self, ZipFile},
};
use crate::base::{Arena, Error, Result};

const NOUN: &str = "conda package";
const PATHS: &str = "info/paths.json";
/// conda-forge uses level 19 and up. That takes many times as long, and gains little on device code that is compressed already.
const ZSTD_LEVEL: i32 = 12;

pub(super) fn is_conda(bytes: &[u8]) -> bool {
    ZipFile::parse(bytes, NOUN).is_ok_and(|zip| part(&zip, "pkg-").is_ok())
}

fn part(zip: &ZipFile<'_>, prefix: &str) -> Result<usize> {
    let is_it = |name: &str| name.starts_with(prefix) && name.ends_with(".tar.zst") && !name.contains('/');
    let index = zip.members.iter().position(|member| is_it(&member.name));
    index.ok_or_else(|| damaged(format_args!("it has no {prefix}*.tar.zst")))
}

pub(crate) struct CondaPackage<'a> {
    zip: ZipFile<'a>,
    /// The files that are installed.
    pub(crate) files: Tarball<'a>,
}

impl<'a> CondaPackage<'a> {
    pub(crate) fn read(bytes: &'a [u8], is_wanted: &Filter, arena: &'a Arena) -> Result<Self> {
        let zip = ZipFile::parse(bytes, NOUN)?;
        let files = Tarball::read(zip.content(part(&zip, "pkg-")?, arena)?, is_wanted, false, arena)?;
        Ok(Self { zip, files })
    }

    /// The package with these revisions of its files, and its `paths.json` to match.
    pub(crate) fn revised(&self, revisions: &Revisions<'a>, arena: &'a Arena) -> Result<&'a [u8]> {
        let info_index = part(&self.zip, "info-")?;
        let info = Tarball::read(self.zip.content(info_index, arena)?, &|name, _| name == PATHS, false, arena)?;
        let paths = info.entries.iter().enumerate().find_map(|(index, entry)| Some((index, entry.content?)));
        let (paths_index, paths) = paths.ok_or_else(|| damaged(format_args!("it has no {PATHS}")))?;

        let mut by_name: HashMap<&str, Revision<'_>> = HashMap::default();
        let mut by_old_hash = HashMap::default();
        for (index, entry) in self.files.entries.iter().enumerate() {
            let revision = match &entry.kind {
                TarEntryKind::HardLink(file) => by_name.get(&**file),
                _ => revisions.get(&index),
            };
            let Some(&revision) = revision else { continue };
            by_name.insert(&entry.name, revision);
            if let (Some(old), Revision::Replaced(_)) = (entry.content, revision) {
                by_old_hash.insert(sha256(old), revision);
            }
        }
        // A symbolic link is listed with the hash of the file that it leads to.
        let revision_of = |name: &str, item: &Value| {
            let of_linked_file = item["sha256"].as_str().filter(|_| item["path_type"] == "softlink");
            by_name.get(name).or_else(|| by_old_hash.get(of_linked_file?)).copied()
        };
        let mut paths: Value =
            serde_json::from_slice(paths).map_err(|cause| damaged(format_args!("{PATHS}: {cause}")))?;
        revise_paths(&mut paths, revision_of);
        let paths = Revision::Replaced(arena.keep(format!("{paths:#}\n").into_bytes()));

        let (info, _) = info.revised(&[(paths_index, paths)].into(), ZSTD_LEVEL, arena)?;
        let (files, _) = self.files.revised(revisions, ZSTD_LEVEL, arena)?;
        let parts = [(info_index, Revision::Replaced(info)), (part(&self.zip, "pkg-")?, Revision::Replaced(files))];
        self.zip.revised(&parts.into(), |name| Cow::Borrowed(name), arena)
    }
}

/// A file of `conda-meta` after some files of its environment have been revised. `None` if it lists none of them.
pub(crate) fn revised_installation<'r>(
    old: &[u8],
    revision_of: impl Fn(&str) -> Option<Revision<'r>>,
) -> Result<Option<Vec<u8>>> {
    let old: Value = serde_json::from_slice(old).map_err(|cause| Error::damaged(format!("damaged JSON: {cause}")))?;
    let mut new = old.clone();
    if let Some(paths) = new.get_mut("paths_data") {
        revise_paths(paths, |name, _| revision_of(name));
    }
    if let Some(files) = new.get_mut("files").and_then(Value::as_array_mut) {
        files.retain(|name| !matches!(name.as_str().and_then(&revision_of), Some(Revision::Removed)));
    }
    Ok((new != old).then(|| format!("{new:#}\n").into_bytes()))
}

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
