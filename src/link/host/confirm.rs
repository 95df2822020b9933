//! Helps to compare the host linker's *report*, which is its trace of the files that it loaded, with fatlink's
//! *forecast*: the objects that fatlink expected it to load, and whose device code it has linked. `linker.rs` makes a
//! [`ReportedRun`] after the host link, and `HostSelection::corrected` queries it through [`ReportContext`].
//!
//! A report lists some files that the forecast rightly lacks: those that fatlink added to the command line, the archive
//! members that the registration object pulled in, and the objects that the linker's LTO wrote. [`ReportedRun`] tells
//! the comparison which files those are. A *unit* is the device code of one object.
//!
//! The *registration object* is the object that fatlink adds to hand the linked device code (the *images*) to the GPU
//! runtimes. An *entry* is clang's record of one kernel or device variable.

use std::{
    cell::OnceCell,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    base::{Arena, Origin, sys::process::LinkerRun},
    format::host::read::is_lto,
    link::{
        nvcc::LinkedModules,
        units::{
            read,
            unit::{Unit, UnitId, UnitSource},
        },
    },
    linkers::inputs::{HostSelection, ReportContext},
};

/// A run of the host linker, and what fatlink has changed in it.
pub(super) struct ReportedRun<'r, 'a> {
    pub(super) run: &'r LinkerRun,
    /// The forecast of what the linker loads.
    pub(super) selection: &'r HostSelection<'a>,
    /// The arguments that fatlink has added to the command line. Some of them are files.
    pub(super) added: &'r [OsString],
    /// The inputs that hold only device code, and that the linker therefore got as empty archives.
    pub(super) withheld: &'r [PathBuf],
    /// The nvcc objects that are in the linked images, or `None` if no device code has been linked.
    pub(super) nvcc: Option<&'r LinkedModules<'a>>,
    /// The units of the objects that the linker's LTO has compiled, which are read on first use. The value is `None` if
    /// no object needed LTO.
    pub(super) given_to_lto: OnceCell<Option<Vec<Unit<'a>>>>,
    /// The units as the linker got them. They differ from the forecast's objects if fatlink has renamed kernels in
    /// them.
    pub(super) units: &'r [Unit<'a>],
    pub(super) arena: &'a Arena,
}

impl ReportContext for ReportedRun<'_, '_> {
    fn has_succeeded(&self) -> bool {
        self.run.has_succeeded()
    }

    fn is_added(&self, path: &Path) -> bool {
        let real = fs::canonicalize(path).ok();
        self.added
            .iter()
            .any(|arg| Path::new(arg).file_name() == path.file_name() && fs::canonicalize(arg).ok() == real)
    }

    fn is_withheld(&self, path: &Path) -> bool {
        self.withheld.iter().any(|withheld| withheld == path)
    }

    fn is_byproduct_of_link(&self, origin: &Origin, bytes: &[u8]) -> bool {
        match origin.member() {
            Some(_) => self.nvcc.is_some_and(|modules| modules.has_pulled(bytes)),
            None => self.is_made_by_lto(origin, bytes),
        }
    }

    fn affects_device_links(&self, bytes: &[u8]) -> bool {
        self.nvcc.is_some_and(|modules| modules.may_have_dropped_symbol_of(bytes))
    }
}

impl<'a> ReportedRun<'_, 'a> {
    /// Whether this object is an output of the linker's LTO. LTO plug-ins hand the linker objects that repeat the
    /// device code and the entries of their inputs. Such an object is still there after the link if it is in a cache,
    /// or if temporary files are kept.
    fn is_made_by_lto(&self, origin: &Origin, bytes: &[u8]) -> bool {
        let Some(sources) = self.given_to_lto.get_or_init(|| self.read_lto_inputs()) else { return false };
        let arena = Arena::default();
        let Ok(unit) = read::one(UnitId { source: UnitSource::Host, index: 0 }, origin, bytes, &mut Vec::new(), &arena)
        else {
            return false;
        };
        // An object with no device code and no entries is LTO's if it was written during the run.
        let Some(unit) = unit else {
            let written = fs::metadata(origin.path()).and_then(|metadata| metadata.modified());
            return written.is_ok_and(|written| written >= self.run.start());
        };
        let lto_inputs = || sources.iter().chain(self.units.iter().filter(|unit| is_lto(unit.bytes)));
        let has_image =
            |image: &[u8]| lto_inputs().flat_map(|source| &source.code).any(|code| code.image.bytes == image);
        let has_entry = |name: &[u8]| lto_inputs().flat_map(|source| &source.entries).any(|entry| entry.name == name);
        unit.code.iter().all(|code| has_image(code.image.bytes))
            && unit.entries.iter().all(|entry| has_entry(entry.name))
    }

    /// The value of [`Self::given_to_lto`].
    fn read_lto_inputs(&self) -> Option<Vec<Unit<'a>>> {
        let objects = self.selection.loaded.iter().filter(|object| is_lto(object.bytes));
        let files: Vec<_> = objects.map(|object| (object.origin.clone(), object.bytes)).collect();
        (!files.is_empty()).then(|| read::all(&files, UnitSource::Host, self.arena).unwrap_or_default())
    }
}
