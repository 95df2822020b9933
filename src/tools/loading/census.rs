//! Whether a GPU can run a whole package.
//!
//! A package may hold a few libraries that are only for other GPUs, and that it loads only there. But if most of a
//! vendor's libraries have nothing for a GPU, the package is not for that GPU.

use crate::base::{Diagnostic, Origin, text};

/// The libraries and programs of a package that have code for one GPU's vendor.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    pub(crate) libraries: usize,
    /// Those among them that have nothing for the GPU.
    pub(crate) lacking: Vec<Origin>,
}

impl Census {
    pub(crate) fn add(&mut self, library: &Origin, is_served: bool) {
        self.libraries += 1;
        if !is_served {
            self.lacking.push(library.clone());
        }
    }

    pub(crate) fn is_mostly_lacking(&self) -> bool {
        2 * self.lacking.len() > self.libraries
    }

    /// The file names of the libraries that have nothing for the GPU.
    pub(crate) fn lacking_names(&self) -> impl Iterator<Item = String> {
        self.lacking.iter().map(Origin::file_name)
    }

    /// Says that most libraries have nothing for these GPUs.
    pub(crate) fn describe(&self, gpus: &str) -> Diagnostic {
        let message = match (self.lacking.len(), self.libraries) {
            (_, 1) => format!("there is nothing for {gpus} in the one library that has code for its vendor"),
            (lacking, all) => {
                format!("there is nothing for {gpus} in {lacking} of the {all} libraries that have code for its vendor")
            }
        };
        Diagnostic::new(message).note(text::some_of(self.lacking_names()))
    }
}
