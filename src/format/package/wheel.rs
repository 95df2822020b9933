//! Reads a Python wheel, which is a zip file with a folder `NAME-VERSION.dist-info`, and plans the changes for a copy
//! of it.
//!
//! In that folder, [`RECORD`](super::record) lists each member, and `RECORD.jws` or `RECORD.p7s` signs that list.
//! `METADATA` repeats the version.
//! See <https://packaging.python.org/en/latest/specifications/binary-distribution-format/>.
//!
//! `prune` makes such copies without the device code for unwanted GPUs. A `Revision` replaces or removes one member. A
//! label is the local part of a version, such as `sm90` in `1.0+sm90`.

use std::{borrow::Cow, collections::BTreeMap, fmt::Display, path::Path};

use bstr::ByteSlice;

use super::{
    Revision, Revisions, record,
    zipfile::{self, ZipChanges, ZipFile},
};
use crate::base::{Arena, Error, Result};

/// What messages call this kind of file.
const NOUN: &str = "wheel";
/// The folders whose names hold the version end in these.
const VERSIONED_FOLDERS: [&str; 2] = [".dist-info", ".data"];

pub(crate) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("whl"))
}

/// Returns a wheel's file name with `label` added to its version as a local label (PEP 440). Returns `None` if `name`
/// is not that of a wheel.
pub(crate) fn name_with_label(name: &str, label: &str) -> Option<String> {
    let [project, version, tags] = name.splitn(3, '-').collect::<Vec<&str>>()[..] else { return None };
    let is_wheel = has_extension(Path::new(name)) && matches!(tags.split('-').count(), 3 | 4);
    is_wheel.then(|| format!("{project}-{}-{tags}", with_label(version, label)))
}

/// Appends a local label to a version. A version has at most one `+`, and its local labels follow that, separated by
/// dots.
fn with_label(version: &str, label: &str) -> String {
    format!("{version}{}{label}", if version.contains('+') { '.' } else { '+' })
}

pub(crate) struct Wheel<'a> {
    pub(crate) zip: ZipFile<'a>,
}

impl<'a> Wheel<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let zip = ZipFile::parse(bytes, NOUN)?;
        if let Some(nested) = zip.members.iter().find(|member| has_extension(Path::new(&member.name))) {
            return Err(Error::unsupported(format!("the wheel `{}` is nested in this one", nested.name))
                .help("unpack the outer wheel, and give its folder"));
        }
        Ok(Self { zip })
    }

    /// Plans a copy of the wheel with these files replaced or removed, and its `RECORD` to match. A `label` is added to
    /// the copy's version as a local label.
    pub(crate) fn changes(
        &self,
        mut revisions: Revisions<'a>,
        label: Option<&str>,
        arena: &'a Arena,
    ) -> Result<ZipChanges<'a>> {
        let record_index = self.record()?;
        let (dist_info, _) = self.zip.members[record_index].name.split_once('/').unwrap_or_default();
        if let Some(label) = label {
            let name = format!("{dist_info}/METADATA");
            let index = self.zip.members.iter().position(|member| member.name == name);
            let index = index.ok_or_else(|| damaged("it has no METADATA"))?;
            let metadata = metadata_with_label(self.zip.content(index, arena)?, label)?;
            revisions.insert(index, Revision::Replaced(arena.keep(metadata)));
        }
        let stem = dist_info.trim_end_matches(VERSIONED_FOLDERS[0]);

        let mut unlisted: BTreeMap<&str, Revision<'_>> =
            revisions.iter().map(|(&index, &revision)| (&*self.zip.members[index].name, revision)).collect();
        let old_record = self.zip.content(record_index, arena)?;
        let new_record = record::revised(old_record, |name| unlisted.remove(name), |name| renamed(name, stem, label));
        if let Some(name) = unlisted.keys().next() {
            return Err(damaged(format_args!("its RECORD does not list `{name}`")));
        }
        revisions.insert(record_index, Revision::Replaced(arena.keep(new_record)));
        let mut new_names = BTreeMap::new();
        for (index, member) in self.zip.members.iter().enumerate() {
            if let Cow::Owned(name) = renamed(&member.name, stem, label) {
                new_names.insert(index, name);
            }
        }
        Ok(ZipChanges { revisions, new_names })
    }

    /// Returns the index of `RECORD`. It fails for a signed wheel, which must not be changed.
    pub(crate) fn record(&self) -> Result<usize> {
        let find = |file: &str| -> Vec<usize> {
            let is_file = |name: &str| {
                name.split_once('/').is_some_and(|(folder, rest)| folder.ends_with(".dist-info") && rest == file)
            };
            (0..self.zip.members.len()).filter(|&index| is_file(&self.zip.members[index].name)).collect()
        };
        if let Some(&signature) = [find("RECORD.jws"), find("RECORD.p7s")].concat().first() {
            return Err(Error::unsupported("the wheel is signed, and a change would break its signature")
                .help(format!("remove {}, and sign the result again", self.zip.members[signature].name)));
        }
        match find("RECORD")[..] {
            [index] => Ok(index),
            _ => Err(damaged("it does not have one .dist-info folder with a RECORD")),
        }
    }
}

/// A member's name once the version has the `label`. The `stem` is the project's name and its old version.
fn renamed<'n>(name: &'n str, stem: &str, label: Option<&str>) -> Cow<'n, str> {
    let is_in_versioned_folder = |rest: &&str| VERSIONED_FOLDERS.contains(&rest.split('/').next().unwrap_or_default());
    match label.zip(name.strip_prefix(stem).filter(is_in_versioned_folder)) {
        Some((label, rest)) => format!("{}{rest}", with_label(stem, label)).into(),
        None => name.into(),
    }
}

/// Returns `METADATA` with the label added to its `Version` field.
fn metadata_with_label(metadata: &[u8], label: &str) -> Result<Vec<u8>> {
    const FIELD: &[u8] = b"version:";
    let mut start = 0;
    for line in metadata.lines_with_terminator() {
        if line.get(..FIELD.len()).is_some_and(|field| field.eq_ignore_ascii_case(FIELD)) {
            let old = line.trim_ascii_end();
            let new = with_label(&old.to_str_lossy(), label);
            return Ok([&metadata[..start], new.as_bytes(), &metadata[start + old.len()..]].concat());
        }
        start += line.len();
    }
    Err(damaged("its METADATA has no version"))
}

fn damaged(cause: impl Display) -> Error {
    zipfile::damaged(NOUN, cause)
}
