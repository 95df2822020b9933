//! The bundler's entry IDs: how each release of LLVM spells them, and which stored entry serves which request.
//!
//! An ID has the form `KIND-TRIPLE-ARCH`, as in `hip-amdgcn-amd-amdhsa--gfx90a`. See "Bundle Entry ID" in the
//! documentation of `clang-offload-bundler`.
//!
//! The bundler is `clang-offload-bundler`, which fatlink replaces, and an *entry* is the code for one target in its
//! bundle. A stored entry *serves* a requested ID if unbundling may give it out for that ID.

use std::collections::HashSet;

use crate::{
    base::{Error, Result, Target, llvm::Release, text},
    format::container::bundle,
};

/// The prefixes of the triples that LLVM's bundler accepts. LLVM knows many more processors than fatlink does.
const CPU_PREFIXES: &str = "aarch64 amd arm i386 i486 i586 i686 loongarch mips nvptx powerpc ppc r600 riscv s390x \
                            sparc spir systemz thumb ve wasm x86_64";

/// The offload kinds that an ID may start with.
const KINDS: [&str; 4] = ["host", "openmp", "hip", "hipv4"];

/// The ID of a bundle's entry, split into its parts.
#[derive(Clone, Copy)]
pub(crate) struct BundleId<'a> {
    /// The whole ID, as it was written.
    pub(super) text: &'a str,
    kind: &'a str,
    triple: &'a str,
    pub(super) arch: &'a str,
}

impl<'a> BundleId<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let (kind, triple, arch) = bundle::split_id(text);
        Self { text, kind, triple, arch }
    }

    /// Parses an ID from the command line, and refuses an unknown kind or triple.
    pub(crate) fn checked(text: &'a str) -> Result<Self> {
        let id = Self::new(text);
        let invalid = |problem: String| Error::unsupported(format!("invalid target '{text}', {problem}"));
        if !KINDS.contains(&id.kind) {
            return Err(invalid(format!("unknown offloading kind '{}'", id.kind))
                .help(format!("the kinds are {}", text::join(KINDS, ", "))));
        }
        if !has_known_prefix(id.triple) || text.contains(char::is_control) {
            return Err(invalid(format!("unknown target triple '{}'", id.triple))
                .help("write it like hip-amdgcn-amd-amdhsa--gfx90a or host-x86_64-unknown-linux-gnu"));
        }
        Ok(id)
    }

    pub(super) fn is_host(&self) -> bool {
        self.kind == "host"
    }

    pub(super) fn is_hip(&self) -> bool {
        self.kind.starts_with("hip")
    }

    /// Returns the ID as this release of LLVM stores it.
    pub(super) fn spelled_for(&self, llvm_major: Option<u32>) -> String {
        let fields = if Release::of(llvm_major).normalises_bundle_ids { self.normal_fields() } else { self.fields() };
        format!("{}-{}-{}", self.kind, fields.join("-"), self.arch)
    }

    /// Returns the triple's CPU, vendor, system and environment. A missing field is empty.
    fn fields(&self) -> [&'a str; 4] {
        let mut fields = self.triple.split('-');
        let [cpu, vendor, system, environment] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        // AMD's runtimes look for no other spelling than `amdgcn`.
        [if cpu.starts_with("amdgpu") { "amdgcn" } else { cpu }, vendor, system, environment]
    }

    /// Returns the triple's fields in LLVM's normal form.
    fn normal_fields(&self) -> [&'a str; 4] {
        let is_system = |field: &str| ["linux", "windows", "win32", "mingw32", "cygwin"].contains(&field);
        let [cpu, vendor, system, environment] = match self.fields() {
            [cpu, system, environment, ""] if is_system(system) => [cpu, "", system, environment],
            fields => fields,
        };
        let known = |field: &'a str| if field.is_empty() { "unknown" } else { field };
        let (system, environment) = match (system, environment) {
            // AMD's runtimes look for an empty environment.
            ("amdhsa", _) => (system, ""),
            ("win32" | "windows", "") => ("windows", "msvc"),
            ("win32", _) => ("windows", environment),
            ("mingw32", _) => ("windows", "gnu"),
            ("cygwin", _) => ("windows", "cygnus"),
            _ => (known(system), known(environment)),
        };
        [cpu, known(vendor), system, environment]
    }

    pub(super) fn target(&self) -> Target {
        Target::new(&self.normal_fields().join("-"), self.arch)
    }

    /// Whether this stored entry may be given out for `request`. An AMD feature that the entry leaves out fits a
    /// request with that feature on or off.
    pub(super) fn serves(&self, request: &BundleId<'_>, hip_is_openmp: bool) -> bool {
        let counts_as_hip = |id: &BundleId<'_>| id.is_hip() || (hip_is_openmp && id.kind == "openmp");
        let (stored, wanted) = (self.target(), request.target());
        let same_processor =
            stored.amd().zip(wanted.amd()).is_some_and(|(stored, wanted)| stored.processor == wanted.processor);
        (self.kind == request.kind || (counts_as_hip(self) && counts_as_hip(request)))
            && stored.same_triple(&wanted)
            && (stored.arch() == wanted.arch() || (same_processor && stored.fits(&wanted)))
    }
}

/// Refuses targets that one call cannot name together.
pub(crate) fn check_together(targets: &[BundleId<'_>], unbundling: bool) -> Result<()> {
    let mut seen = HashSet::new();
    if !targets.iter().all(|id| seen.insert(id.spelled_for(None))) {
        return Err(Error::usage("duplicate targets are not allowed"));
    }
    if let Some(pair) = conflict(targets.iter()) {
        return Err(Error::usage(format!("cannot bundle inputs with conflicting targets: {pair}")));
    }
    match targets.iter().filter(|id| id.is_host()).count() {
        1 => Ok(()),
        0 if unbundling || targets.iter().all(BundleId::is_hip) => Ok(()),
        hosts => Err(Error::usage(format!("expecting exactly one host target but got {hosts}"))),
    }
}

/// Returns, in words, two of the IDs' targets that one bundle cannot hold together, if there are any.
pub(super) fn conflict<'a>(ids: impl Iterator<Item = &'a BundleId<'a>>) -> Option<String> {
    let targets: Vec<Target> = ids.map(BundleId::target).collect();
    bundle::conflict(&targets).map(|(first, second)| format!("'{first}' and '{second}'"))
}

fn has_known_prefix(triple: &str) -> bool {
    CPU_PREFIXES.split_whitespace().any(|prefix| triple.starts_with(prefix))
}
