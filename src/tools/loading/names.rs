//! A cache of the symbol names that each image defines and needs, so that no image is decompressed twice for them.
//!
//! An *image* is the device code for one target. An `Inventory`, the model of what a GPU loads from a file, fills the
//! cache when it must compare the contents of images. The cache has one slot for each image, in the order of the file.

use std::sync::{Arc, OnceLock};

use crate::{base::Result, format::images::LeafFile};

/// An image's [`Interface`](crate::format::payload::Interface), with a hash in the place of each name. The names of a
/// large library would fill gigabytes.
pub(super) struct HashedInterface {
    /// The image's kernels and variables, and the functions that it alone defines for other files.
    pub(super) offered: Vec<u64>,
    /// The image's weak definitions.
    pub(super) weak: Vec<u64>,
    /// The names that a link must find in another image.
    pub(super) needed: Vec<u64>,
    pub(super) has_kernels: bool,
}

/// The names that have been read from each image of one leaf, which is a file or archive member. The inventories of
/// that leaf can share the cache. An image whose format records no names has `None`.
#[derive(Clone)]
pub(crate) struct NameCache(pub(super) Arc<[OnceLock<Result<Option<HashedInterface>>>]>);

impl NameCache {
    pub(crate) fn new(leaf: &LeafFile<'_>) -> Self {
        Self(leaf.images.iter().map(|_| OnceLock::new()).collect())
    }
}
