//! Rewrites a container image with other content in some layers.
//!
//! Each file of an OCI layout is named by its digest. A changed layer therefore changes its configuration and its
//! manifest, and those change the indexes in turn.
//!
//! The layout is the folder or tar file that holds the image. `prune` calls [`OciLayout::revised`] with revisions, each
//! of which replaces or removes one file of a layer. A document is a manifest or an index, and a diff ID is the digest
//! of a layer's uncompressed stream. An `Arena` keeps buffers alive, so that results can borrow from them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use foldhash::HashMap;
use indexmap::IndexMap;
use rayon::prelude::*;
use serde_json::Value;

use super::{ALGORITHM, BLOBS, DOCKER_MANIFEST, LayoutEntry, OciLayout, blob_of, parse};
use crate::{
    base::{Arena, Result},
    format::package::{
        Revisions,
        packing::{Packing, USUAL_ZSTD_LEVEL},
        sha256, tarball,
    },
};

/// Docker's old list of tags, which may name a layer by its digest.
const DOCKER_REPOSITORIES: &str = "repositories";
/// Annotations with these prefixes describe a layer's old bytes, for runtimes that fetch only parts of it.
const CONTENT_ANNOTATIONS: [&str; 4] = [
    "containerd.io/snapshot/stargz",
    "containerd.io/uncompressed",
    "io.containers.estargz",
    "io.github.containers.zstd",
];

/// A layout that is ready to be written.
pub(crate) struct RevisedLayout<'a> {
    /// The entries, by their new names.
    pub(crate) entries: IndexMap<String, RevisedEntry<'a>>,
    packing: Packing,
}

/// A file, folder or link of the new layout, with the name that it had in the old one.
pub(crate) struct RevisedEntry<'a> {
    pub(crate) old_name: String,
    pub(crate) stored: LayoutEntry<'a>,
}

/// What has changed so far.
#[derive(Default)]
struct LayoutChanges<'a> {
    /// The new content of files, by their old names.
    contents: HashMap<String, &'a [u8]>,
    /// Each old digest, with the new one.
    digests: HashMap<String, String>,
}

impl<'a> OciLayout<'a> {
    /// Returns the layout with these files revised. The keys of `revisions` are the indices of layers, and all other
    /// layers keep their bytes.
    pub(crate) fn revised(
        &self,
        revisions: &BTreeMap<usize, Revisions<'_>>,
        arena: &'a Arena,
    ) -> Result<RevisedLayout<'a>> {
        let revise_layer = |(&layer, revisions): (&usize, &Revisions<'_>)| {
            let revisions = self.layers[layer].with_updated_lists(revisions, arena);
            let (bytes, diff_id) = self.layers[layer].revised(&revisions, USUAL_ZSTD_LEVEL, arena)?;
            Ok((layer, bytes, diff_id, sha256(bytes)))
        };
        let mut changes = LayoutChanges::default();
        for (layer, bytes, diff_id, digest) in revisions.par_iter().map(revise_layer).collect::<Result<Vec<_>>>()? {
            let (name, old_diff_id) = &self.layer_names[layer];
            changes.contents.insert(name.clone(), bytes);
            changes.digests.insert(old_diff_id.clone(), diff_id);
            if let Some(old_digest) = name.strip_prefix(BLOBS) {
                changes.digests.insert(old_digest.to_owned(), digest);
            }
        }
        for image in &self.images {
            let old = self.file(&image.configuration)?;
            changes.replace(&image.configuration, old, changes.with_new_digests(old), arena);
        }

        // Each document comes after all that it names, so their new digests are known by then.
        for name in &self.documents {
            let old = self.file(name)?;
            let mut document = parse(name, old)?;
            if changes.update_descriptors(&mut document) {
                changes.replace(name, old, document.to_string().into_bytes(), arena);
            }
        }
        self.revise_dockers_files(&mut changes, arena)?;

        let mut entries = IndexMap::new();
        for (name, stored) in &self.stored {
            let stored = match (stored, changes.contents.get(name)) {
                (LayoutEntry::Link(target), _) => LayoutEntry::Link(changes.renamed(target)),
                (_, Some(content)) => LayoutEntry::File(content),
                (same, None) => same.clone(),
            };
            entries.insert(changes.renamed(name), RevisedEntry { old_name: name.clone(), stored });
        }
        Ok(RevisedLayout { entries, packing: self.packing })
    }

    fn revise_dockers_files(&self, changes: &mut LayoutChanges<'a>, arena: &'a Arena) -> Result<()> {
        if let Ok(old) = self.file(DOCKER_MANIFEST) {
            let mut images = parse(DOCKER_MANIFEST, old)?;
            let image_list = images.as_array_mut().into_iter().flatten();
            // A layer's source tells where else its old bytes can be had.
            for sources in image_list.filter_map(|image| image.get_mut("LayerSources")?.as_object_mut()) {
                sources.retain(|diff_id, _| changes.renamed(diff_id) == *diff_id);
            }
            changes.replace(DOCKER_MANIFEST, old, changes.with_new_digests(images.to_string().as_bytes()), arena);
        }
        if let Ok(old) = self.file(DOCKER_REPOSITORIES) {
            changes.replace(DOCKER_REPOSITORIES, old, changes.with_new_digests(old), arena);
        }
        Ok(())
    }
}

impl<'a> LayoutChanges<'a> {
    /// Records the new content and digest of a file, if it has changed.
    fn replace(&mut self, name: &str, old: &[u8], new: Vec<u8>, arena: &'a Arena) {
        if new != old {
            self.digests.insert(sha256(old), sha256(&new));
            self.contents.insert(name.to_owned(), arena.keep(new));
        }
    }

    /// Returns the text with each old digest replaced. All else stays, so that a configuration keeps even its order and
    /// spacing.
    fn with_new_digests(&self, text: &[u8]) -> Vec<u8> {
        let new_digest = |run| str::from_utf8(run).ok().and_then(|run| self.digests.get(run));
        hex_runs(text).flat_map(|run| new_digest(run).map_or(run, String::as_bytes)).copied().collect()
    }

    /// Returns the name with any old digest in it replaced by the new one.
    fn renamed(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.with_new_digests(name.as_bytes())).into_owned()
    }

    /// Updates the descriptors in an index or a manifest, and returns whether any of them has changed.
    fn update_descriptors(&self, document: &mut Value) -> bool {
        let mut is_changed = false;
        for (field, value) in document.as_object_mut().into_iter().flatten() {
            let descriptors = match (&**field, value) {
                ("manifests" | "layers", Value::Array(list)) => list.as_mut_slice(),
                ("config", descriptor) => std::slice::from_mut(descriptor),
                _ => continue,
            };
            for descriptor in descriptors {
                is_changed |= self.update(descriptor);
            }
        }
        is_changed
    }

    /// Points a descriptor at the new blob if its blob has changed, and returns whether it has.
    fn update(&self, descriptor: &mut Value) -> bool {
        let new_blob =
            |blob: String| Some((self.contents.get(&blob)?.len(), self.digests.get(blob.strip_prefix(BLOBS)?)?));
        let Some((size, digest)) = blob_of(descriptor).ok().and_then(new_blob) else { return false };
        let Some(fields) = descriptor.as_object_mut() else { return false };
        fields.insert("digest".to_owned(), format!("{ALGORITHM}{digest}").into());
        fields.insert("size".to_owned(), size.into());
        // These fields hold the old bytes, or say where to fetch them.
        fields.remove("data");
        fields.remove("urls");
        if let Some(annotations) = fields.get_mut("annotations").and_then(Value::as_object_mut) {
            annotations.retain(|key, _| !CONTENT_ANNOTATIONS.iter().any(|prefix| key.starts_with(prefix)));
        }
        true
    }
}

/// Cuts a text into runs of hexadecimal digits, and the runs between them.
fn hex_runs(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|byte, next| byte.is_ascii_hexdigit() == next.is_ascii_hexdigit())
}

impl RevisedLayout<'_> {
    /// Writes the outer tar file.
    pub(crate) fn write_tar(&self, out: &mut dyn Write) -> io::Result<()> {
        self.packing.write(USUAL_ZSTD_LEVEL, out, |plain| {
            let mut archive = tar::Builder::new(plain);
            for (name, entry) in &self.entries {
                let (kind, mode, content) = match entry.stored {
                    LayoutEntry::File(bytes) => (tar::EntryType::Regular, 0o644, bytes),
                    LayoutEntry::Folder => (tar::EntryType::Directory, 0o755, &[][..]),
                    LayoutEntry::Link(_) => (tar::EntryType::Symlink, 0o777, &[][..]),
                };
                let mut header = tarball::header(kind, mode, content.len());
                match &entry.stored {
                    LayoutEntry::Link(target) => archive.append_link(&mut header, name, target)?,
                    _ => archive.append_data(&mut header, name, content)?,
                }
            }
            archive.finish()
        })
    }
}
