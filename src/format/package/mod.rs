//! Reads and rewrites the archives that software is shipped in: Python wheels, conda packages and OCI (Docker)
//! container images. `inspect` looks for device code in their files, and `prune` replaces those files with smaller
//! ones.

pub(crate) mod conda;
mod deflate;
mod inflation;
pub(crate) mod lists;
pub(crate) mod oci;
mod packing;
mod record;
pub(crate) mod tarball;
pub(crate) mod view;
pub(crate) mod wheel;
mod zipfile;

use std::{collections::BTreeMap, path::Path};

use sha2::{Digest, Sha256};

/// What becomes of one file of a package.
#[derive(Clone, Copy)]
pub(crate) enum Revision<'a> {
    Replaced(&'a [u8]),
    Removed,
}

/// The revisions of a package's files, by their indices. The other files stay as they are.
pub(crate) type Revisions<'a> = BTreeMap<usize, Revision<'a>>;

/// A function that tells by a file's name and first bytes whether its content is wanted.
pub(crate) type ContentFilter = dyn Fn(&str, &[u8]) -> bool + Sync;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PackageKind {
    Wheel,
    Conda,
    /// A tar file, which is of use only if it holds a container image.
    Tar,
}

impl PackageKind {
    /// Tells which kind of package a file is, if any. A zip file that is no conda package is taken for a wheel.
    pub(crate) fn of(path: &Path, bytes: &[u8]) -> Option<Self> {
        if wheel::has_extension(path) {
            Some(Self::Wheel)
        } else if bytes.starts_with(zipfile::MAGIC) {
            Some(if conda::is_conda(bytes) { Self::Conda } else { Self::Wheel })
        } else {
            tarball::is_tarball(bytes).then_some(Self::Tar)
        }
    }
}

/// Returns the SHA-256 in hexadecimal.
pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
