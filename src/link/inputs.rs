//! The inputs of the host link, which the host selection returns and the later stages read.
//!
//! The *host selection* forecasts which objects the host linker, the ordinary linker that writes the program, will
//! load. A *device link* links the device code for one GPU into an *image*.

use super::{nvcc, units::ProgramUnits};
use crate::{
    format::host::{archive::File, edit},
    linkers::inputs::HostSelection,
};

/// The inputs of the host link, as the device links see them.
pub(super) struct HostInputs<'a> {
    /// The objects and archive members that the host linker loads, and the members that it leaves.
    pub(super) selection: HostSelection<'a>,
    /// nvcc's objects that belong to the program although the host linker alone would not load them.
    pub(super) nvcc: nvcc::Modules<'a>,
}

impl<'a> HostInputs<'a> {
    /// The shared libraries on the command line, except those whose device code goes into the program's own images.
    pub(super) fn shared_libraries(&self) -> Vec<File<'a>> {
        let mut libraries = self.selection.inputs.shared_files();
        libraries.retain(|(origin, _)| !self.nvcc.has_taken_over(origin.path()));
        libraries
    }

    /// Returns the files that may have had a device link of their own: shared libraries, and the outputs of `-r` links.
    pub(super) fn separately_linked(&self, program: &ProgramUnits<'a>) -> Vec<File<'a>> {
        let shared = self.shared_libraries().into_iter();
        let finished = program.finished.iter().map(|&index| &self.selection.loaded[index]);
        let sealed = finished.filter(|object| edit::is_sealed(object.bytes));
        shared.chain(sealed.map(|object| (object.origin.clone(), object.bytes))).collect()
    }
}
