//! Whether a GPU can run a whole package.
//!
//! A package may hold some libraries that are only for other GPUs, and that it loads only there. But if most of a vendor's
//! libraries have nothing for a GPU, the package is not for that GPU.

use crate::base::{Diagnostic, Origin, text};

/// How one library bears on the question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Serves,
    HasNothing,
    /// It has nothing for the GPU, but it is meant for certain GPUs alone, and so says nothing about the package.
    Special,
}

/// The libraries and programs of a package that have code for one GPU's vendor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    libraries: Vec<(Origin, Standing)>,
}

impl Census {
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

    pub(crate) fn is_wholly_lacking(&self) -> bool {
        !self.libraries.is_empty() && self.count(Standing::Serves) == 0
    }

    pub(crate) fn is_mostly_lacking(&self) -> bool {
        self.is_wholly_lacking() || self.count(Standing::HasNothing) > self.count(Standing::Serves)
    }

    /// The libraries that have nothing for the GPU, special or not.
    pub(crate) fn lacking(&self) -> impl Iterator<Item = &Origin> {
        self.libraries.iter().filter(|(_, standing)| *standing != Standing::Serves).map(|(library, _)| library)
    }

    /// The census as it would be if these libraries served the GPU too.
    pub(crate) fn if_served_by(&self, others: &[Origin]) -> Self {
        let mut census = self.clone();
        for (_, standing) in census.libraries.iter_mut().filter(|(library, _)| others.contains(library)) {
            *standing = Standing::Serves;
        }
        census
    }

    /// Says that most libraries have nothing for these GPUs.
    pub(crate) fn describe(&self, gpus: &str) -> Diagnostic {
        let libraries = match (self.lacking().count(), self.library_count()) {
            (_, 1) => "the one library that has".to_owned(),
            (lacking, all) => format!("{lacking} of the {all} libraries that have"),
        };
        Diagnostic::new(format!("there is nothing for {gpus} in {libraries} code for its vendor"))
            .note(text::some_of(self.lacking().map(Origin::file_name)))
    }
}
