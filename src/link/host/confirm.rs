//! Which of the files in a linker's report are fatlink's own doing, and which of the others matter.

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
    pub(super) selection: &'r HostSelection<'a>,
    /// The words that fatlink has added to the line. Some of them are files.
    pub(super) added: &'r [OsString],
    pub(super) withheld: &'r [PathBuf],
    /// `None` if no device code has been linked.
    pub(super) nvcc: Option<&'r LinkedModules<'a>>,
    /// The device code and the entries of the objects that the linker's LTO has compiled. `None` if there was no LTO.
    pub(super) given_to_lto: OnceCell<Option<Vec<Unit<'a>>>>,
    /// The units as they were given to the linker, where they differ from those of the selection.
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
            .any(|word| Path::new(word).file_name() == path.file_name() && fs::canonicalize(word).ok() == real)
    }

    fn is_withheld(&self, path: &Path) -> bool {
        self.withheld.iter().any(|withheld| withheld == path)
    }

    fn is_by_product(&self, origin: &Origin, bytes: &[u8]) -> bool {
        match origin.member() {
            Some(_) => self.nvcc.is_some_and(|modules| modules.has_pulled(bytes)),
            None => self.is_made_by_lto(origin, bytes),
        }
    }

    fn affects_device_links(&self, bytes: &[u8]) -> bool {
        self.nvcc.is_some_and(|modules| modules.may_lack_what_is_named_by(bytes))
    }
}

impl<'a> ReportedRun<'_, 'a> {
    /// LTO plug-ins hand the linker objects that repeat the device code and the entries of what they have compiled. Such
    /// an object outlasts the link in a cache, or when temporary files are kept.
    fn is_made_by_lto(&self, origin: &Origin, bytes: &[u8]) -> bool {
        let Some(sources) = self.given_to_lto.get_or_init(|| self.read_lto_inputs()) else { return false };
        let arena = Arena::default();
        let Ok(unit) = read::one(UnitId { source: UnitSource::Host, index: 0 }, origin, bytes, &mut Vec::new(), &arena)
        else {
            return false;
        };
        let Some(unit) = unit else {
            let written = fs::metadata(origin.path()).and_then(|found| found.modified());
            return written.is_ok_and(|written| written >= self.run.start());
        };
        let all = || sources.iter().chain(self.units.iter().filter(|unit| is_lto(unit.bytes)));
        let has_image = |image: &[u8]| all().flat_map(|source| &source.code).any(|code| code.image.bytes == image);
        let has_entry = |name: &[u8]| all().flat_map(|source| &source.entries).any(|entry| entry.name == name);
        unit.code.iter().all(|code| has_image(code.image.bytes))
            && unit.entries.iter().all(|entry| has_entry(entry.name))
    }

    fn read_lto_inputs(&self) -> Option<Vec<Unit<'a>>> {
        let objects = self.selection.loaded.iter().filter(|object| is_lto(object.bytes));
        let files: Vec<_> = objects.map(|object| (object.origin.clone(), object.bytes)).collect();
        (!files.is_empty()).then(|| read::all(&files, UnitSource::Host, self.arena).unwrap_or_default())
    }
}
