//! Decides whether a whole package, such as a wheel or a folder, is meant for a GPU.
//!
//! A package may hold some libraries that are only for other GPUs, and that it loads only there. But if most of the
//! libraries with code for a vendor have nothing for one of its GPUs, the package is not for that GPU.
//!
//! `verify`, `prune` and `split` fill a [`LibraryCensus`] for each GPU, which counts the libraries by their
//! [`Standing`]. A library *serves* a GPU that can load its code.

use crate::base::{Diagnostic, Origin, text};

/// What one library says about whether its package is meant for a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The library has code that the GPU can load.
    Serves,
    /// The library is meant for any of the vendor's GPUs, but has nothing for this one.
    HasNothing,
    /// The library has nothing for the GPU, but is meant for certain GPUs alone, and so says nothing about the package.
    ForOtherGpusOnly,
}

/// The libraries and programs of a package that have code for one GPU's vendor, each with its standing for that GPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct LibraryCensus {
    libraries: Vec<(Origin, Standing)>,
}

impl LibraryCensus {
    pub(crate) fn add(&mut self, library: &Origin, standing: Standing) {
        self.libraries.push((library.clone(), standing));
    }

    pub(crate) fn joined(censuses: Vec<Self>) -> Self {
        Self { libraries: censuses.into_iter().flat_map(|census| census.libraries).collect() }
    }

    pub(crate) fn library_count(&self) -> usize {
        self.libraries.len()
    }

    fn count(&self, wanted: Standing) -> usize {
        self.libraries.iter().filter(|(_, standing)| *standing == wanted).count()
    }

    /// Whether there are libraries, and none of them serves the GPU.
    pub(crate) fn is_wholly_lacking(&self) -> bool {
        !self.libraries.is_empty() && self.count(Standing::Serves) == 0
    }

    /// Whether the package is not meant for the GPU: no library serves it, or more libraries have nothing than serve
    /// it.
    pub(crate) fn is_mostly_lacking(&self) -> bool {
        self.is_wholly_lacking() || self.count(Standing::HasNothing) > self.count(Standing::Serves)
    }

    /// Returns the libraries that have nothing for the GPU, including those that are meant for other GPUs alone.
    pub(crate) fn lacking(&self) -> impl Iterator<Item = &Origin> {
        self.libraries.iter().filter(|(_, standing)| *standing != Standing::Serves).map(|(library, _)| library)
    }

    /// Returns the census as it would be if the `others` served the GPU too.
    pub(crate) fn if_served_by(&self, others: &[Origin]) -> Self {
        let mut census = self.clone();
        for (_, standing) in census.libraries.iter_mut().filter(|(library, _)| others.contains(library)) {
            *standing = Standing::Serves;
        }
        census
    }

    /// Returns a message that says how many libraries have nothing for these GPUs, and names some of them.
    pub(crate) fn describe(&self, gpus: &str) -> Diagnostic {
        let libraries = match (self.lacking().count(), self.library_count()) {
            (_, 1) => "the one library that has".to_owned(),
            (lacking, all) => format!("{lacking} of the {all} libraries that have"),
        };
        Diagnostic::new(format!("there is nothing for {gpus} in {libraries} code for its vendor"))
            .note(text::some_of(self.lacking().map(Origin::file_name)))
    }
}
