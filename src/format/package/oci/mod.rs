//! Reads container images, in Docker's sense: an OCI layout, as a folder or a tar file, and the archive of
//! `docker save`.
//!
//! In a layout, each blob is the file `blobs/sha256/DIGEST`. `index.json` leads, through further indexes, to a manifest
//! for each platform, and a manifest names a configuration and the layers. The configuration lists each layer's diff
//! ID, which is the digest of its uncompressed stream. Docker's archive has a `manifest.json` instead or as well, which
//! names the same files by their paths.
//! See <https://github.com/opencontainers/image-spec>.
//!
//! The result is an [`OciLayout`], in whose files `inspect` and `prune` look for device code. `is_wanted` picks the
//! files of the layers whose content is kept. A document is a manifest or an index. An `Arena` keeps buffers alive, so
//! that results can borrow from them.

mod revise;

use std::{fmt::Display, path::Path};

use foldhash::HashSet;
use indexmap::{IndexMap, IndexSet};
use rayon::prelude::*;
use serde_json::Value;

pub(crate) use self::revise::RevisedLayout;
use super::{
    ContentFilter,
    packing::Packing,
    sha256,
    tarball::{self, TarEntry, TarEntryKind, Tarball},
    view::{EntryId, RootFilesystem},
};
use crate::base::{Arena, Error, Result};

/// The file that marks a folder or a tar file as an OCI layout.
const LAYOUT_MARKER: &str = "oci-layout";
const INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
const BLOBS: &str = "blobs/sha256/";
const ALGORITHM: &str = "sha256:";
/// The limit on the size of a JSON file. Registries take no larger manifest than 4 MiB, and configurations are smaller
/// still.
const MAX_JSON_SIZE: usize = 16 << 20;
/// The limit on both indexes within indexes, and links to links.
const MAX_DEPTH: usize = 8;

pub(crate) fn is_layout(folder: &Path) -> bool {
    folder.join(LAYOUT_MARKER).is_file()
}

/// An entry of the folder or the outer tar file.
#[derive(Clone)]
pub(crate) enum LayoutEntry<'a> {
    File(&'a [u8]),
    Folder,
    /// Docker stores a repeated layer as a symbolic link.
    Link(String),
}

/// The file system of one container.
pub(crate) struct ContainerImage {
    /// The image's platform, with a number if another image has the same.
    pub(crate) name: String,
    /// The name of its configuration's file.
    configuration: String,
    /// The indices of its layers in [`OciLayout::layers`], from the bottom up.
    layers: Vec<usize>,
}

/// A layout or Docker's archive, with the images in it.
pub(crate) struct OciLayout<'a> {
    /// The entries of the folder or the outer tar file, by name.
    stored: IndexMap<String, LayoutEntry<'a>>,
    /// How the outer tar file is compressed.
    packing: Packing,
    pub(crate) images: Vec<ContainerImage>,
    /// Each layer's file and diff ID.
    layer_names: IndexSet<(String, String)>,
    /// The layers of all images, in the order of `layer_names`.
    pub(crate) layers: Vec<Tarball<'a>>,
    /// The files of the manifests and indexes, each after all that it names.
    documents: IndexSet<String>,
    /// Whether it has manifests of other things than images, such as signatures and attestations.
    pub(crate) has_artifacts: bool,
}

impl<'a> OciLayout<'a> {
    /// Reads a layout from a tar file. Returns `None` if the tar file holds something else.
    pub(crate) fn in_tar(bytes: &'a [u8], is_wanted: &ContentFilter, arena: &'a Arena) -> Result<Option<Self>> {
        let outer = Tarball::read(bytes, &|_, _| true, false, arena)?;
        let packing = outer.packing();
        let mut stored = IndexMap::new();
        for entry in outer.entries {
            let item = match entry.kind {
                TarEntryKind::File => LayoutEntry::File(entry.content.unwrap_or_default()),
                TarEntryKind::Folder if !entry.name.is_empty() => LayoutEntry::Folder,
                TarEntryKind::SymbolicLink(target) => LayoutEntry::Link(target),
                TarEntryKind::HardLink(file) if let Some(same) = stored.get(&file) => LayoutEntry::clone(same),
                _ => continue,
            };
            stored.insert(entry.name, item);
        }
        let lists_layers = |file: &LayoutEntry<'_>| {
            let LayoutEntry::File(json) = file else { return false };
            parse(DOCKER_MANIFEST, json).is_ok_and(|images| images[0]["Layers"].is_array())
        };
        if !stored.contains_key(LAYOUT_MARKER) && !stored.get(DOCKER_MANIFEST).is_some_and(lists_layers) {
            return Ok(None);
        }
        Self::read(stored, packing, is_wanted, arena).map(Some)
    }

    /// Reads a layout from the names and contents of all files in its folder.
    pub(crate) fn of_files(
        files: Vec<(String, &'a [u8])>,
        is_wanted: &ContentFilter,
        arena: &'a Arena,
    ) -> Result<Self> {
        let stored = files.into_iter().map(|(name, bytes)| (name, LayoutEntry::File(bytes))).collect();
        Self::read(stored, Packing::Plain, is_wanted, arena)
    }

    fn read(
        stored: IndexMap<String, LayoutEntry<'a>>,
        packing: Packing,
        is_wanted: &ContentFilter,
        arena: &'a Arena,
    ) -> Result<Self> {
        let mut layout = Self {
            stored,
            packing,
            images: Vec::new(),
            layer_names: IndexSet::new(),
            layers: Vec::new(),
            documents: IndexSet::new(),
            has_artifacts: false,
        };
        if layout.stored.contains_key(LAYOUT_MARKER) {
            layout.add_document(INDEX, 0)?;
        }
        if layout.stored.contains_key(DOCKER_MANIFEST) {
            layout.add_dockers_images()?;
        }
        if layout.images.is_empty() {
            return Err(Error::unsupported("the layout holds no container image"));
        }
        layout.tell_images_apart();
        layout.layers = layout.read_layers(is_wanted, arena)?;
        Ok(layout)
    }

    /// Reads each layer that an image names, and checks it against its diff ID.
    fn read_layers(&self, is_wanted: &ContentFilter, arena: &'a Arena) -> Result<Vec<Tarball<'a>>> {
        // All digests are checked before any layer is inflated, which takes much longer.
        let names: Vec<&(String, String)> = self.layer_names.iter().collect();
        let packed: Vec<Result<&[u8]>> = names.par_iter().map(|(name, _)| self.checked(name)).collect();
        let packed: Vec<&[u8]> = packed.into_iter().collect::<Result<_>>()?;
        let read_layer = |(bytes, (name, diff_id)): (&'a [u8], &(String, String))| {
            let layer = Tarball::read(bytes, is_wanted, true, arena)
                .map_err(|error| error.note(format!("in the layer {name}")))?;
            if layer.digest.as_ref() != Some(diff_id) {
                return Err(damaged(format_args!("the layer {name} is not the one that its configuration lists")));
            }
            Ok(layer)
        };
        let layers: Vec<Result<_>> = packed.into_par_iter().zip(names).with_max_len(1).map(read_layer).collect();
        layers.into_iter().collect()
    }

    /// Returns the files that a container of this image sees.
    pub(crate) fn view(&self, image: &ContainerImage) -> RootFilesystem {
        RootFilesystem::of(image.layers.iter().map(|&layer| (layer, &self.layers[layer])))
    }

    pub(crate) fn entry(&self, id: EntryId) -> &TarEntry<'a> {
        &self.layers[id.layer].entries[id.entry]
    }

    /// Returns what reports call a file. If there are several images, the image's name comes first.
    pub(crate) fn shown_name(&self, image: &ContainerImage, name: &str) -> String {
        if self.images.len() > 1 { format!("{}:/{name}", image.name) } else { name.to_owned() }
    }

    /// Returns the total size of the layout's files.
    pub(crate) fn size(&self) -> u64 {
        self.stored.keys().filter_map(|name| self.file(name).ok()).map(|bytes| bytes.len() as u64).sum()
    }

    /// Adds the images that an index or a manifest leads to.
    fn add_document(&mut self, name: &str, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::limit(format!("the image's indexes are nested more than {MAX_DEPTH} deep")));
        }
        if self.documents.contains(name) {
            return Ok(());
        }
        let document = self.json(name)?;
        for descriptor in items(&document["manifests"]) {
            let blob = blob_of(descriptor)?;
            // An index that was pulled for one platform still lists the others.
            if depth == 0 || self.stored.contains_key(&blob) {
                self.add_document(&blob, depth + 1)?;
            }
        }
        if is_image_manifest(&document) {
            let layers = items(&document["layers"]).iter().map(blob_of).collect::<Result<_>>()?;
            self.add_image(blob_of(&document["config"])?, layers)?;
        } else {
            self.has_artifacts |= document.get("config").is_some();
        }
        self.documents.insert(name.to_owned());
        Ok(())
    }

    /// Adds the images that Docker's `manifest.json` lists.
    fn add_dockers_images(&mut self) -> Result<()> {
        for image in items(&self.json(DOCKER_MANIFEST)?) {
            let file = |name: &Value| self.behind_links(name.as_str().unwrap_or_default());
            let layers = items(&image["Layers"]).iter().map(file).collect();
            self.add_image(file(&image["Config"]), layers)?;
        }
        Ok(())
    }

    /// Adds the image with this configuration and these layers, unless it is known already.
    fn add_image(&mut self, configuration: String, layer_files: Vec<String>) -> Result<()> {
        let configuration_json = self.json(&configuration)?;
        let diff_ids = items(&configuration_json["rootfs"]["diff_ids"]);
        if diff_ids.len() != layer_files.len() {
            return Err(damaged(format_args!(
                "the configuration {configuration} lists other layers than its manifest"
            )));
        }
        let mut layers = Vec::new();
        for (file, diff_id) in layer_files.into_iter().zip(diff_ids) {
            layers.push(self.layer_names.insert_full((file, digest_in(diff_id)?.to_owned())).0);
        }
        if !self.images.iter().any(|image| image.configuration == configuration && image.layers == layers) {
            let platform =
                ["os", "architecture", "variant"].iter().filter_map(|field| configuration_json[field].as_str());
            self.images.push(ContainerImage { name: platform.collect::<Vec<&str>>().join("/"), configuration, layers });
        }
        Ok(())
    }

    /// Appends a number to the name of each image whose platform an earlier image has too.
    fn tell_images_apart(&mut self) {
        let mut seen = HashSet::default();
        for (image, number) in self.images.iter_mut().zip(1..) {
            if !seen.insert(image.name.clone()) {
                image.name = format!("{}#{number}", image.name);
            }
        }
    }

    /// The name of the entry that a chain of links ends at.
    fn behind_links(&self, name: &str) -> String {
        let mut name = name.trim_start_matches("./").to_owned();
        for _ in 0..MAX_DEPTH {
            let Some(LayoutEntry::Link(target)) = self.stored.get(&name) else { break };
            name = tarball::joined(tarball::split(&name).0, target);
        }
        name
    }

    fn file(&self, name: &str) -> Result<&'a [u8]> {
        match self.stored.get(name) {
            Some(LayoutEntry::File(bytes)) => Ok(bytes),
            _ => Err(damaged(format_args!("it lacks the file `{name}`"))),
        }
    }

    /// Returns a file's bytes, after checking that a blob has the digest that is its name.
    fn checked(&self, name: &str) -> Result<&'a [u8]> {
        let bytes = self.file(name)?;
        if name.strip_prefix(BLOBS).is_some_and(|digest| digest != sha256(bytes)) {
            return Err(damaged(format_args!("{name} does not have that digest"))
                .help("it may have been cut off or changed; save or copy the image again"));
        }
        Ok(bytes)
    }

    fn json(&self, name: &str) -> Result<Value> {
        parse(name, self.checked(name)?)
    }
}

/// Whether the manifest describes a container image. Other artifacts have a configuration of another type, or layers
/// that are no file systems.
fn is_image_manifest(manifest: &Value) -> bool {
    let has_type = |descriptor: &Value, part| descriptor["mediaType"].as_str().is_some_and(|kind| kind.contains(part));
    let is_for_a_container =
        [".image.config.", ".container.image."].into_iter().any(|part| has_type(&manifest["config"], part));
    is_for_a_container && items(&manifest["layers"]).iter().all(|layer| has_type(layer, ".tar"))
}

fn parse(name: &str, json: &[u8]) -> Result<Value> {
    if json.len() > MAX_JSON_SIZE {
        return Err(Error::limit(format!("the image's {name} is over 16 MiB, the limit for its JSON files")));
    }
    serde_json::from_slice(json).map_err(|cause| damaged(format_args!("{name}: {cause}")))
}

/// Returns the items of a JSON array. Any other value has none.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the hexadecimal digits of `sha256:DIGEST`.
fn digest_in(text: &Value) -> Result<&str> {
    let digest = text.as_str().and_then(|text| text.strip_prefix(ALGORITHM));
    digest.ok_or_else(|| Error::unsupported(format!("the image has the digest {text}, and fatlink knows only SHA-256")))
}

/// The name of the file that a descriptor stands for.
fn blob_of(descriptor: &Value) -> Result<String> {
    Ok(format!("{BLOBS}{}", digest_in(&descriptor["digest"])?))
}

fn damaged(cause: impl Display) -> Error {
    Error::damaged(format!("damaged container image: {cause}"))
}
