//! The images that a file holds before it is pruned. They are the same for every list of GPUs, so `split` reads them
//! only once.
//!
//! An *image* is the device code for one target. Pruning drops the images that the listed GPUs do not need, and `split`
//! prunes one wheel for several lists. A *leaf* is a file or archive member that holds no further files. Its
//! *inventory* groups its images into fat binaries, and tells which of them a GPU loads.

use crate::{
    base::{Arena, Error, Origin, Result},
    format::images::{self, LeafFile},
    tools::loading::{Inventory, NameCache},
};

/// A file as it is before pruning.
pub(super) struct Original<'a> {
    pub(super) origin: Origin,
    pub(super) bytes: &'a [u8],
    /// The file itself or, in an archive, each member that may hold device code.
    pub(super) leaves: Vec<LeafFile<'a>>,
    /// The reasons why the file, or some of its members, cannot be read.
    pub(super) errors: Vec<Error>,
    /// The symbol names that have been read from the images, in one cache for each leaf.
    names: Vec<NameCache>,
}

impl<'a> Original<'a> {
    /// Reads a file that the user has named.
    pub(super) fn read(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Self {
        Self::new(origin, bytes, images::leaves(origin, bytes, arena))
    }

    /// Reads a file of a package or folder, which need not be of a known kind.
    pub(super) fn read_packaged(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Self {
        Self::new(origin, bytes, images::leaves_of_member(origin, bytes, arena))
    }

    fn new(origin: &Origin, bytes: &'a [u8], leaves: Vec<Result<LeafFile<'a>>>) -> Self {
        let errors = leaves.iter().filter_map(|leaf| leaf.as_ref().err()).cloned().collect();
        let leaves: Vec<LeafFile<'a>> = leaves.into_iter().flatten().collect();
        let names = leaves.iter().map(NameCache::new).collect();
        Self { origin: origin.clone(), bytes, leaves, errors, names }
    }

    /// Returns the fat binaries of the leaf with this index. The inventories of a leaf share a cache, so no image is
    /// opened twice for its names.
    pub(super) fn inventory(&self, leaf: usize) -> Result<Inventory<'_, 'a>> {
        Inventory::with_cache(&self.leaves[leaf], self.names[leaf].clone())
    }
}
