//! What the checks need to know of a file that has had a device link of its own.

use std::cell::OnceCell;

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::{share_a_gpu, without_folders};
use crate::{
    base::{Arena, OffloadKind, Origin, Symbol, Target},
    format::{
        container::{self, StoredImage},
        host::{
            archive::File,
            read::{self, DeviceSection, FileKind, SectionRole},
        },
        images,
        payload::LinkedImage,
    },
    link::units::unit::is_identifying,
};

/// The host function that launches a CUDA or HIP kernel has this in its name.
pub(super) const KERNEL_STUB: &str = "__device_stub__";
/// The size of the record by which HIP's runtime is given a bundle.
const HIP_RECORD_SIZE: usize = 24;

/// A shared library or the output of a `-r` link that has images of its own. Most links have no cause to look further
/// than its sections, so all else is read when it is first needed.
pub(super) struct LibraryWithImages<'a> {
    pub(super) origin: Origin,
    pub(super) bytes: &'a [u8],
    sections: Vec<DeviceSection<'a>>,
    exports: OnceCell<HashSet<&'a [u8]>>,
    images: OnceCell<Vec<StoredImage<'a>>>,
    host_symbols: OnceCell<HashSet<&'a [u8]>>,
    arena: &'a Arena,
}

impl<'a> LibraryWithImages<'a> {
    /// Those of the files that have images.
    pub(super) fn among(files: &[File<'a>], arena: &'a Arena) -> Vec<Self> {
        let with_images = |(origin, bytes): &File<'a>| {
            let sections = read::device_sections(bytes, arena).ok()?;
            sections.iter().find(|section| section.role == SectionRole::Finished)?;
            let (exports, images, host_symbols) = Default::default();
            Some(Self { origin: origin.clone(), bytes, sections, exports, images, host_symbols, arena })
        };
        files.iter().filter_map(with_images).collect()
    }

    pub(super) fn exports(&self) -> &HashSet<&'a [u8]> {
        self.exports.get_or_init(|| {
            let symbols = read::symbols(self.bytes).unwrap_or_default();
            symbols.into_iter().filter(Symbol::is_defined).map(|symbol| symbol.name).collect()
        })
    }

    pub(super) fn is_shared(&self) -> bool {
        read::identify(self.bytes) != FileKind::Object
    }

    /// The name by which a program asks for it, if it is a shared ELF library.
    pub(super) fn name(&self) -> Option<Vec<u8>> {
        if !self.bytes.starts_with(b"\x7fELF") || !self.is_shared() {
            return None;
        }
        let soname = read::shared_library(self.bytes, false, self.arena).ok().and_then(|library| library.soname);
        Some(without_folders(soname.unwrap_or(self.origin.path().as_os_str().as_encoded_bytes())).to_vec())
    }

    /// Whether it is a shared ELF library of relocatable device code. In any other code each source file has its own
    /// variables, and outside ELF each library has, on the host as well.
    pub(super) fn may_share_variables(&self) -> bool {
        let is_of_a_device_link = |name: &str| read::is_entry_array(name.as_bytes()) || name == ".hip_gpubin_handle";
        self.bytes.starts_with(b"\x7fELF")
            && self.is_shared()
            && (self.sections.iter().any(|section| section.role == SectionRole::NvccRelocatable)
                || read::sections_named(self.bytes, is_of_a_device_link).is_ok_and(|found| !found.is_empty())
                || self.has_one_bundle_for_several_records())
    }

    /// This is what fatlink makes of the objects of HIP's old driver, which have no entries.
    fn has_one_bundle_for_several_records(&self) -> bool {
        let records = read::sections_named(self.bytes, |name| name == ".hipFatBinSegment").unwrap_or_default();
        let is_one_bundle = |section: &DeviceSection<'a>| {
            let parsed = container::parse_one(section.bytes, self.arena);
            parsed.is_ok_and(|(_, length)| section.bytes.iter().skip(length).all(|&byte| byte == 0))
        };
        records.iter().any(|(_, records)| records.len() > HIP_RECORD_SIZE)
            && self.sections.iter().any(|section| section.name == ".hip_fatbin" && is_one_bundle(section))
    }

    /// The writable host variables for which the loader lets another file's definition stand in, each with the symbol
    /// that such a definition must have. That includes its version.
    pub(super) fn replaceable_variables(&self) -> HashMap<&'a [u8], &'a [u8]> {
        let Ok(library) = read::shared_library(self.bytes, false, self.arena) else { return HashMap::default() };
        if library.is_symbolic {
            return HashMap::default();
        }
        let writable = read::variables(self.bytes).into_iter().filter(|variable| !variable.is_constant);
        let writable: HashSet<&[u8]> = writable.map(|variable| variable.name).collect();
        let symbols = library.symbols.into_iter().filter(|symbol| symbol.is_defined() && !symbol.hidden);
        // The names with versions come last, and replace the plain ones.
        let with_plain_name = |symbol: Symbol<'a>| (symbol.name.split_str("@").next().unwrap_or_default(), symbol.name);
        symbols.map(with_plain_name).filter(|(name, _)| writable.contains(name)).collect()
    }

    /// Whether the library would export a variable of its device code if the host had a symbol for that. It exports the
    /// stubs of its kernels, and hides none of its objects.
    pub(super) fn hides_nothing(&self) -> bool {
        let exports = self.exports();
        exports.iter().any(|name| name.contains_str(KERNEL_STUB))
            && read::shared_library(self.bytes, false, self.arena).is_ok_and(|library| !library.is_symbolic)
            && self.host_symbols().iter().all(|name| !is_identifying(name) || exports.contains(name))
    }

    /// Whether it has CUDA's static runtime in it, so that its symbols do not show which of the runtime's functions it calls.
    pub(super) fn has_static_cuda_runtime(&self) -> bool {
        let is_import = |symbol: &Symbol<'a>| !symbol.is_defined() && symbol.name == b"__cudaRegisterFatBinary";
        !read::symbols(self.bytes).unwrap_or_default().iter().any(is_import)
    }

    /// Whether its host code defines the name, be that exported or not.
    pub(super) fn has_host_symbol(&self, name: &[u8]) -> bool {
        self.host_symbols().contains(name)
    }

    fn host_symbols(&self) -> &HashSet<&'a [u8]> {
        self.host_symbols.get_or_init(|| read::names(self.bytes).unwrap_or_default().defined.into_iter().collect())
    }

    /// The language and the target of each of its images.
    pub(super) fn targets(&self) -> impl Iterator<Item = (OffloadKind, &Target)> {
        self.stored_images().iter().map(|image| (kind_of(image), &image.target))
    }

    /// Its machine code of one language for a GPU that also runs code for `target`.
    pub(super) fn images_for(&self, kind: OffloadKind, target: &Target) -> Vec<LinkedImage<'a>> {
        let is_wanted = |image: &&StoredImage<'a>| kind_of(image) == kind && share_a_gpu(&image.target, target);
        let wanted = self.stored_images().iter().filter(is_wanted);
        wanted.filter_map(|image| LinkedImage::read(image.bytes(self.arena).ok()?)).collect()
    }

    fn stored_images(&self) -> &[StoredImage<'a>] {
        self.images.get_or_init(|| {
            let finished = self.sections.iter().filter(|section| section.role == SectionRole::Finished);
            let found = images::in_sections(&finished.cloned().collect::<Vec<_>>(), self.arena).unwrap_or_default();
            found.into_iter().map(|image| image.stored).collect()
        })
    }
}

/// Only a fatbin does not name its language.
fn kind_of(image: &StoredImage<'_>) -> OffloadKind {
    image.kind.unwrap_or(OffloadKind::Cuda)
}
