//! Reads a file that has had a device link of its own, for the checks that look for two copies of a device variable.
//!
//! Such a file holds linked device images beside its host code. Its host symbols show whether a variable is meant to be
//! shared: the dynamic loader gives the whole process one copy of an exported variable, while a hidden variable is
//! private to its library. An *identifying* symbol is one that only a single object defines, such as HIP's
//! `__hip_cuid_HASH`.
//!
//! An *image* is the linked device code for one GPU, and a section whose role is `Finished` holds such images.
//! `program.rs` and `pairs.rs` make a [`LibraryWithImages`] of each such file among the link's inputs, and query it.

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

/// A part of the name of every kernel stub, which is the host function that launches a CUDA or HIP kernel.
pub(super) const KERNEL_STUB: &str = "__device_stub__";
/// The size of a record in `.hipFatBinSegment`. Each record points HIP's runtime at a bundle, HIP's container of
/// images.
const HIP_RECORD_SIZE: usize = 24;
const ELF_MAGIC: &[u8] = b"\x7fELF";

/// A shared library or the output of a `-r` link that has images of its own. Most links have no cause to look further
/// than its sections, so all else is read when it is first needed.
pub(super) struct LibraryWithImages<'a> {
    /// The file's name, as messages show it.
    pub(super) origin: Origin,
    pub(super) bytes: &'a [u8],
    /// The sections that hold device code.
    sections: Vec<DeviceSection<'a>>,
    exports: OnceCell<HashSet<&'a [u8]>>,
    images: OnceCell<Vec<StoredImage<'a>>>,
    /// The names that its host code defines, be they exported or not.
    host_symbols: OnceCell<HashSet<&'a [u8]>>,
    arena: &'a Arena,
}

impl<'a> LibraryWithImages<'a> {
    /// Picks the files that have linked images. A file that cannot be read is passed over.
    pub(super) fn among(files: &[File<'a>], arena: &'a Arena) -> Vec<Self> {
        let with_images = |(origin, bytes): &File<'a>| {
            let sections = read::device_sections(bytes, arena).ok()?;
            if !sections.iter().any(|section| section.role == SectionRole::Finished) {
                return None;
            }
            Some(Self {
                origin: origin.clone(),
                bytes,
                sections,
                exports: OnceCell::new(),
                images: OnceCell::new(),
                host_symbols: OnceCell::new(),
                arena,
            })
        };
        files.iter().filter_map(with_images).collect()
    }

    /// Returns the names of the host symbols that it defines for other files.
    pub(super) fn exports(&self) -> &HashSet<&'a [u8]> {
        self.exports.get_or_init(|| {
            let symbols = read::symbols(self.bytes).unwrap_or_default();
            symbols.into_iter().filter(Symbol::is_defined).map(|symbol| symbol.name).collect()
        })
    }

    /// Whether it is a shared library, and not the output of a `-r` link.
    pub(super) fn is_shared(&self) -> bool {
        read::identify(self.bytes) != FileKind::Object
    }

    /// Returns the name by which a program's `DT_NEEDED` asks for a shared ELF library: its soname or else its path,
    /// without folders. Any other file has no such name.
    pub(super) fn needed_name(&self) -> Option<Vec<u8>> {
        if !self.bytes.starts_with(ELF_MAGIC) || !self.is_shared() {
            return None;
        }
        let soname = read::shared_library(self.bytes, false, self.arena).ok().and_then(|library| library.soname);
        let path = self.origin.path().as_os_str().as_encoded_bytes();
        Some(without_folders(soname.unwrap_or(path)).to_vec())
    }

    /// Whether its device variables may be meant to be shared with other files, which takes a shared ELF library that
    /// was built from relocatable device code.
    ///
    /// Without relocatable device code, each source file has its own variables. In formats other than ELF, each library
    /// has its own variables on the host as well.
    pub(super) fn may_share_variables(&self) -> bool {
        self.bytes.starts_with(ELF_MAGIC) && self.is_shared() && self.is_from_relocatable_device_code()
    }

    /// Whether its sections show that it was built with `-fgpu-rdc`, `-rdc=true` or the like.
    fn is_from_relocatable_device_code(&self) -> bool {
        let shows_device_link = |name: &str| read::is_entry_array(name.as_bytes()) || name == ".hip_gpubin_handle";
        self.sections.iter().any(|section| section.role == SectionRole::NvccRelocatable)
            || read::sections_named(self.bytes, shows_device_link).is_ok_and(|sections| !sections.is_empty())
            || self.has_one_bundle_for_several_records()
    }

    /// Whether several objects register one and the same HIP bundle. fatlink's output looks like this when it has
    /// linked objects from HIP's old driver (clang without `--offload-new-driver`). Those lack the section that
    /// otherwise shows a device link: the table of clang's offload entries, one for each kernel and variable.
    fn has_one_bundle_for_several_records(&self) -> bool {
        let records = read::sections_named(self.bytes, |name| name == ".hipFatBinSegment").unwrap_or_default();
        let is_one_bundle = |section: &DeviceSection<'a>| {
            let parsed = container::parse_one(section.bytes, self.arena);
            parsed.is_ok_and(|(_, length)| section.bytes.iter().skip(length).all(|&byte| byte == 0))
        };
        records.iter().any(|(_, records)| records.len() > HIP_RECORD_SIZE)
            && self.sections.iter().any(|section| section.name == ".hip_fatbin" && is_one_bundle(section))
    }

    /// Returns the writable host variables that the dynamic loader may replace with another file's definition, which
    /// ELF calls interposition. Each plain name maps to the symbol that the other file must define, with any
    /// `@VERSION`.
    pub(super) fn interposable_variables(&self) -> HashMap<&'a [u8], &'a [u8]> {
        let Ok(library) = read::shared_library(self.bytes, false, self.arena) else { return HashMap::default() };
        if library.is_symbolic {
            return HashMap::default();
        }
        let writable = read::variables(self.bytes).into_iter().filter(|variable| !variable.is_constant);
        let writable: HashSet<&[u8]> = writable.map(|variable| variable.name).collect();
        let symbols = library.symbols.into_iter().filter(|symbol| symbol.is_defined() && !symbol.hidden);
        // The symbols with versions come last in the list, so they replace the plain ones in the map.
        let with_plain_name = |symbol: Symbol<'a>| (symbol.name.split_str("@").next().unwrap_or_default(), symbol.name);
        symbols.map(with_plain_name).filter(|(name, _)| writable.contains(name)).collect()
    }

    /// Whether the library shows no sign of hiding its symbols: it exports a kernel stub and all its identifying
    /// symbols, and was not linked with `-Bsymbolic`. It would then export a device variable too, if the host had a
    /// symbol for one.
    pub(super) fn hides_nothing(&self) -> bool {
        let exports = self.exports();
        exports.iter().any(|name| name.contains_str(KERNEL_STUB))
            && read::shared_library(self.bytes, false, self.arena).is_ok_and(|library| !library.is_symbolic)
            && self.host_symbols().iter().all(|name| !is_identifying(name) || exports.contains(name))
    }

    /// Whether a CUDA library has the static runtime linked in, and so does not import `__cudaRegisterFatBinary`. Its
    /// imports then do not show which of the runtime's functions it calls.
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

    /// Lists the language and the target of each of its images.
    pub(super) fn targets(&self) -> impl Iterator<Item = (OffloadKind, &Target)> {
        self.stored_images().iter().map(|image| (kind_of(image), &image.target))
    }

    /// Reads its images of machine code in one language that could be loaded on the same GPU as code for `target`.
    pub(super) fn images_for(&self, kind: OffloadKind, target: &Target) -> Vec<LinkedImage<'a>> {
        let is_wanted = |image: &&StoredImage<'a>| kind_of(image) == kind && share_a_gpu(&image.target, target);
        let wanted = self.stored_images().iter().filter(is_wanted);
        wanted.filter_map(|image| LinkedImage::read(image.bytes(self.arena).ok()?)).collect()
    }

    fn stored_images(&self) -> &[StoredImage<'a>] {
        self.images.get_or_init(|| {
            let finished = self.sections.iter().filter(|section| section.role == SectionRole::Finished);
            let finished: Vec<DeviceSection<'a>> = finished.cloned().collect();
            let images = images::in_sections(&finished, self.arena).unwrap_or_default();
            images.into_iter().map(|image| image.stored).collect()
        })
    }
}

/// Returns the image's language. The only container that does not name a language is CUDA's fatbin.
fn kind_of(image: &StoredImage<'_>) -> OffloadKind {
    image.kind.unwrap_or(OffloadKind::Cuda)
}
