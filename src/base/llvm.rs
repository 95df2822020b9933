//! The releases of LLVM that fatlink has been tested with, and where they differ in what they write and read.
//!
//! fatlink links no LLVM library and works with several releases, so other code asks a `Release` wherever they differ.
//! Each release below lists only what has changed since the one before.
//!
//! An *offload binary* is LLVM's container of device code, and a *bundle* is HIP's, which `clang-offload-bundler`
//! writes. An "entry" of a bundle is one of its files, and any other entry here is an offload entry.

/// The layout of an offload entry (`__tgt_offload_entry`), the record by which host code names a kernel or variable.
/// `format/host/read/entries.rs` describes each layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum EntryLayout {
    Llvm19,
    Llvm20,
    /// The layout of LLVM 21 and later.
    Llvm21,
}

/// What one major release of LLVM writes, reads and can do.
#[derive(Debug)]
pub(crate) struct Release {
    pub(crate) major: u32,
    /// The layout of the entries that this release's clang writes and its libomptarget reads.
    pub(crate) entry_layout: EntryLayout,
    /// Whether libomptarget also reads the entries of LLVM 19.
    pub(crate) upgrades_entries: bool,
    /// Whether clang passes the `xnack` and `sramecc` settings to an AMD link, by an option or by flags in the bitcode.
    pub(crate) passes_amd_features: bool,
    /// Whether the code generator ignores `nvvm.annotations`, in which earlier releases mark kernels and launch bounds.
    pub(crate) ignores_nvvm_annotations: bool,
    /// Whether clang passes `-cuid=`, the ID of a compilation unit, on with the new offload driver too.
    pub(crate) passes_cuid: bool,
    /// Whether offload kinds are numbered as bits, so that HIP is 4 and not 3, and SYCL has a number.
    pub(crate) kinds_are_bits: bool,
    /// The newest version of an offload binary that this release reads.
    pub(crate) reads_offload_binary: u16,
    /// The version of a compressed bundle that this release's tools write.
    pub(crate) writes_compressed_bundle: u16,
    /// The newest version of a compressed bundle that this release's tools read.
    pub(crate) reads_compressed_bundle: u16,
    /// The ID of the empty host entry in a finished bundle, which is the same for every host.
    pub(crate) placeholder_host_id: &'static str,
    /// Whether the bundler completes the triple in an ID. Earlier releases only pad it to four fields.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the stand-in for LLVM's bundler reads it"))]
    pub(crate) normalises_bundle_ids: bool,
    /// Whether a COFF string table has the sections' names first, where their offsets are short.
    pub(crate) coff_section_names_first: bool,
    /// Whether ThinLTO can give an AMD kernel the shared memory (LDS) of the functions that it imports.
    pub(crate) thin_lto_imports_shared_memory: bool,
    /// Whether an AMD kernel gets the shared memory of all that lies behind an indirect call, however deep.
    pub(crate) follows_pointers_to_shared_memory: bool,
    /// Whether the registers and stack of each AMD function are kept in symbols that assembly can refer to.
    pub(crate) reports_resources: bool,
    /// Whether LTO can be told to write the use-list order of each value into the bitcode that it emits.
    pub(crate) writes_use_lists: bool,
    /// The NAME in `NAME-MAJOR-dev`, which is Debian's package with libomptarget.
    pub(crate) omptarget_package: &'static str,
}

const LLVM_19: Release = Release {
    major: 19,
    entry_layout: EntryLayout::Llvm19,
    upgrades_entries: false,
    passes_amd_features: false,
    ignores_nvvm_annotations: false,
    passes_cuid: false,
    kinds_are_bits: false,
    reads_offload_binary: 1,
    writes_compressed_bundle: 2,
    reads_compressed_bundle: 2,
    placeholder_host_id: "host-x86_64-unknown-linux--",
    normalises_bundle_ids: false,
    coff_section_names_first: false,
    thin_lto_imports_shared_memory: false,
    follows_pointers_to_shared_memory: false,
    reports_resources: false,
    writes_use_lists: false,
    omptarget_package: "libomp",
};
const LLVM_20: Release = Release {
    major: 20,
    entry_layout: EntryLayout::Llvm20,
    passes_amd_features: true,
    passes_cuid: true,
    reads_compressed_bundle: 3,
    placeholder_host_id: "host-x86_64-unknown-linux-gnu-",
    follows_pointers_to_shared_memory: true,
    reports_resources: true,
    omptarget_package: "liboffload",
    ..LLVM_19
};
const LLVM_21: Release = Release {
    major: 21,
    entry_layout: EntryLayout::Llvm21,
    upgrades_entries: true,
    ignores_nvvm_annotations: true,
    kinds_are_bits: true,
    normalises_bundle_ids: true,
    coff_section_names_first: true,
    ..LLVM_20
};
const LLVM_22: Release = Release {
    major: 22,
    writes_compressed_bundle: 3,
    thin_lto_imports_shared_memory: true,
    writes_use_lists: true,
    ..LLVM_21
};
const LLVM_23: Release = Release { major: 23, reads_offload_binary: 2, ..LLVM_22 };

/// The known releases, oldest first.
pub(crate) static RELEASES: [Release; 5] = [LLVM_19, LLVM_20, LLVM_21, LLVM_22, LLVM_23];
/// The release that messages tell users to install, when nothing speaks for another.
pub(crate) const RECOMMENDED: u32 = LLVM_22.major;

/// Whether the release is newer than all that fatlink has been tested with.
pub(crate) fn is_untested(major: u32) -> bool {
    RELEASES.iter().all(|release| release.major < major)
}

impl Release {
    /// Returns the known release that is closest to `major`, or the latest if no version is given.
    pub(crate) fn of(major: Option<u32>) -> &'static Self {
        RELEASES.iter().rfind(|release| major.is_none_or(|major| release.major <= major)).unwrap_or(&RELEASES[0])
    }
}

impl EntryLayout {
    pub(crate) fn of(major: u32) -> Self {
        Release::of(Some(major)).entry_layout
    }

    /// Returns the major version of the first release with this layout.
    pub(crate) fn first_major(self) -> u32 {
        RELEASES.iter().find(|release| release.entry_layout == self).unwrap_or(&RELEASES[0]).major
    }
}
