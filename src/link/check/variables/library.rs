//! Reads a file that has had a device link of its own, for the checks that look for two copies of a device variable.
//!
//! Such a file holds linked device images beside its host code. Its host symbols show whether a variable is meant to be
//! shared: the dynamic loader gives the whole process one copy of an exported variable, while a hidden variable is
//! private to its library. An *identifying* symbol is one that only a single object defines, such as HIP's
//! `__hip_cuid_HASH`.
//!
//! An *image* is the linked device code for one GPU, and a section whose role is `Finished` holds such images.
//! `program.rs` and `pairs.rs` make a [`LibraryWithImages`] of each such file among the link's inputs, and query it.

use std::cell::{LazyCell, OnceCell};

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::{
    copies::{self, CopyUse},
    host_access, share_a_gpu, without_folders,
};
use crate::{
    backend::Variant,
    base::{Arena, OffloadKind, Origin, Symbol, Target},
    format::{
        container::{self, StoredImage},
        host::{
            archive::File,
            nvcc::DESCRIPTOR,
            read::{self, DeviceSection, FileKind, SectionRole},
            variable_record::{HostCalls, VariableRecord},
        },
        images,
        payload::{ImageVariable, LinkedImage},
    },
    link::units::unit::{is_identifying, is_named},
    registration,
};

/// A part of the name of every kernel stub, which is the host function that launches a CUDA or HIP kernel.
pub(super) const KERNEL_STUB: &str = "__device_stub__";
/// The size of a record in `.hipFatBinSegment`. Each record points HIP's runtime at a bundle, HIP's container of
/// images.
const HIP_RECORD_SIZE: usize = 24;
/// A part of the identifying symbol of CUDA's device runtime, which is named after its source file.
const DEVICE_RUNTIME_SOURCE: &str = "_cuda_device_runtime_cu_";
const ELF_MAGIC: &[u8] = b"\x7fELF";

/// One image of a library, with what the library tells about it.
pub(super) struct LibraryImage<'a> {
    pub(super) code: LinkedImage<'a>,
    /// What the device link that made the image has found out, if that was fatlink's.
    pub(super) record: Option<VariableRecord<'a>>,
    /// Whether the library's own host code may read or write the image's variables through a runtime.
    host_calls_runtime: bool,
    /// Whether nvcc has hidden the host symbols of the image's kernels and variables without being asked, as it does
    /// from CUDA 13 on.
    pub(super) is_hidden_by_nvcc: bool,
    /// Whether the library shows no sign of hiding the image's host symbols on purpose.
    hides_nothing: bool,
}

/// An image as the library stores it, and what it holds once it has been read.
struct LazyImage<'a> {
    stored: StoredImage<'a>,
    read: OnceCell<Option<LibraryImage<'a>>>,
}

/// A shared library or the output of a `-r` link that has images of its own. Most links have no cause to look further
/// than its sections, so all else is read when it is first needed.
pub(super) struct LibraryWithImages<'a> {
    /// The file's name, as messages show it.
    pub(super) origin: Origin,
    pub(super) bytes: &'a [u8],
    /// The sections that hold device code.
    sections: Vec<DeviceSection<'a>>,
    exports: OnceCell<HashSet<&'a [u8]>>,
    images: OnceCell<Vec<LazyImage<'a>>>,
    hides_nothing: OnceCell<bool>,
    /// The names of its `const` host variables.
    constants: OnceCell<HashSet<&'a [u8]>>,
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
                hides_nothing: OnceCell::new(),
                constants: OnceCell::new(),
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

    /// Whether the library shows no sign of hiding its symbols: it exports all its identifying symbols, and was not
    /// linked with `-Bsymbolic`. HIP's identifying symbols stay exported under `-fvisibility=hidden`, so the library
    /// must also export a kernel stub or one of nvcc's identifying symbols.
    pub(super) fn hides_nothing(&self) -> bool {
        *self.hides_nothing.get_or_init(|| {
            let exports = self.exports();
            (exports.iter().any(|name| name.contains_str(KERNEL_STUB)) || self.nvcc_objects().next().is_some())
                && read::shared_library(self.bytes, false, self.arena).is_ok_and(|library| !library.is_symbolic)
                && self.host_symbols().iter().all(|name| !is_identifying(name) || exports.contains(name))
        })
    }

    /// Lists the identifying symbols that it exports for the user's objects from nvcc.
    pub(super) fn nvcc_objects(&self) -> impl Iterator<Item = &'a [u8]> {
        let is_users_object = |name: &&[u8]| is_named(name, DESCRIPTOR) && !name.contains_str(DEVICE_RUNTIME_SOURCE);
        self.exports().iter().copied().filter(is_users_object)
    }

    /// Whether the library hides nothing on purpose, and yet does not export the variable. Either the host has no
    /// symbol for the variable, or nvcc has hidden it.
    pub(super) fn omits_from_exports(&self, image: &LibraryImage<'a>, name: &[u8]) -> bool {
        image.hides_nothing
            && !self.exports().contains(name)
            && (!self.has_host_symbol(image, name) || image.is_hidden_by_nvcc)
    }

    /// Tells what may be done to the library's copy of a variable. `others_call_runtime` tells whether the host code of
    /// other files may access the variable through a runtime, which takes an exported symbol.
    pub(super) fn use_of(
        &self,
        image: &LibraryImage<'a>,
        variable: &ImageVariable<'a>,
        others_call_runtime: bool,
    ) -> CopyUse {
        let has_host_symbol = self.has_host_symbol(image, variable.name);
        if has_host_symbol && self.constants.get_or_init(|| read::constants(self.bytes)).contains(variable.name) {
            return CopyUse { kernels_may_write: false, host_may_access: false };
        }
        let host_calls_runtime = if self.exports().contains(variable.name) {
            image.host_calls_runtime || others_call_runtime
        } else {
            let may_have_host_symbol = !copies::is_from_header(variable)
                || has_host_symbol
                || (image.is_hidden_by_nvcc && !copies::is_in_function(variable.name));
            image.host_calls_runtime && may_have_host_symbol
        };
        CopyUse::of(variable, image.record.as_ref(), host_calls_runtime)
    }

    /// Returns the library's name if it has no record for the image.
    pub(super) fn name_if_unrecorded(&self, image: &LibraryImage<'a>) -> Option<&Origin> {
        image.record.is_none().then_some(&self.origin)
    }

    /// Returns the library's name if it has no record for one of its images that a GPU may load with the variant's.
    pub(super) fn name_if_unrecorded_for(&self, variant: &Variant) -> Option<&Origin> {
        self.images_for(variant.kind, &variant.target).into_iter().find_map(|image| self.name_if_unrecorded(image))
    }

    /// Whether the library's symbol tables show a host symbol for a variable of the image.
    fn has_host_symbol(&self, image: &LibraryImage<'a>, variable: &[u8]) -> bool {
        self.host_symbols().contains(variable) && !copies::is_device_only(variable, image.record.as_ref())
    }

    fn host_symbols(&self) -> &HashSet<&'a [u8]> {
        self.host_symbols.get_or_init(|| read::names(self.bytes).unwrap_or_default().defined.into_iter().collect())
    }

    /// Lists the language and the target of each of its images.
    pub(super) fn targets(&self) -> impl Iterator<Item = (OffloadKind, &Target)> {
        self.lazy_images().iter().map(|image| (kind_of(&image.stored), &image.stored.target))
    }

    /// Reads its images of machine code in one language that could be loaded on the same GPU as code for `target`.
    pub(super) fn images_for(&self, kind: OffloadKind, target: &Target) -> Vec<&LibraryImage<'a>> {
        let is_wanted =
            |image: &&LazyImage<'a>| kind_of(&image.stored) == kind && share_a_gpu(&image.stored.target, target);
        let wanted = self.lazy_images().iter().filter(is_wanted);
        wanted.filter_map(|image| image.read.get_or_init(|| self.read_image(&image.stored)).as_ref()).collect()
    }

    fn read_image(&self, stored: &StoredImage<'a>) -> Option<LibraryImage<'a>> {
        let code = LinkedImage::read(stored.bytes(self.arena).ok()?)?;
        let id = LazyCell::new(|| code.id());
        let record = VariableRecord::all_in(self.bytes).into_iter().find(|record| record.images.contains(&id));
        let symbols = read::symbols(self.bytes).unwrap_or_default();
        // A library that has its runtime linked in does not import the function that registers the images. Its imports
        // then do not show which of the runtime's functions it calls.
        let imports_runtime = symbols
            .iter()
            .any(|symbol| !symbol.is_defined() && is_named(symbol.name, register_function(kind_of(stored))));
        let host_calls_runtime = host_access::is_implicit_in(kind_of(stored))
            || host_access::accesses_device_variables(&symbols)
            || match record.as_ref().map_or(HostCalls::Unknown, |record| record.host_calls) {
                HostCalls::Present => true,
                HostCalls::Absent => false,
                HostCalls::Unknown => !imports_runtime,
            };
        // The image has the identifying symbols of HIP's objects, even if the library's symbol table has been stripped.
        let is_hidden_object =
            |variable: &ImageVariable<'a>| is_identifying(variable.name) && !self.exports().contains(variable.name);
        let hides_nothing = self.hides_nothing() && !code.variables.iter().any(is_hidden_object);
        let is_hidden_by_nvcc = hides_nothing && code.is_from_cuda_13_on() && self.nvcc_objects().next().is_some();
        Some(LibraryImage { code, record, host_calls_runtime, is_hidden_by_nvcc, hides_nothing })
    }

    fn lazy_images(&self) -> &[LazyImage<'a>] {
        self.images.get_or_init(|| {
            let finished = self.sections.iter().filter(|section| section.role == SectionRole::Finished);
            let finished: Vec<DeviceSection<'a>> = finished.cloned().collect();
            let images = images::in_sections(&finished, self.arena).unwrap_or_default();
            images.into_iter().map(|image| LazyImage { stored: image.stored, read: OnceCell::new() }).collect()
        })
    }
}

/// Returns the runtime's function that registers the images of this language.
fn register_function(kind: OffloadKind) -> &'static [u8] {
    registration::runtime_functions(kind).first().copied().flatten().unwrap_or_default().as_bytes()
}

/// Returns the image's language. The only container that does not name a language is CUDA's fatbin.
fn kind_of(image: &StoredImage<'_>) -> OffloadKind {
    image.kind.unwrap_or(OffloadKind::Cuda)
}
