//! The names that each image offers and needs, which are read once and then kept.

use std::sync::{Arc, OnceLock};

use crate::{base::Result, format::images::Leaf};

/// An image's [`Interface`](crate::format::payload::Interface), with a hash in the place of each name. A large library's names would fill gigabytes.
pub(super) struct HashedInterface {
    pub(super) offered: Vec<u64>,
    pub(super) weak: Vec<u64>,
    pub(super) needed: Vec<u64>,
    pub(super) has_kernels: bool,
}

/// What has been read of the names in each image of one leaf. The inventories of that leaf can share it.
#[derive(Clone)]
pub(crate) struct NameCache(pub(super) Arc<[OnceLock<Result<Option<HashedInterface>>>]>);

impl NameCache {
    pub(crate) fn new(leaf: &Leaf<'_>) -> Self {
        Self(leaf.images.iter().map(|_| OnceLock::new()).collect())
    }
}
