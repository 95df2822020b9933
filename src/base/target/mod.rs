//! `Target`, which says what device code is compiled for, and the rules for which GPUs can run which code.
//!
//! An AMD target ID is a processor and optional `:sramecc+`, `:xnack-` and the like; a feature that is left out means
//! "either". `gfx9-generic` and its kin stand for several processors. An NVIDIA ID is `sm_NN`, which later GPUs of the
//! same major version also run; `sm_NNf` is limited to that family and `sm_NNa` to that one GPU. From LLVM 23 on, an
//! AMD triple may also start with `amdgpu` and a processor's version, as in `amdgpu9.0a-amd-amdhsa`. See
//! <https://llvm.org/docs/AMDGPUUsage.html#target-id>.
//!
//! A target is an LLVM triple and a target ID. The code calls the ID `arch`, after clang's `--offload-arch`.

pub(crate) mod alias;
mod amd;
mod list;
mod native;
mod nvidia;
mod selector;

use std::{cmp::Ordering, fmt};

pub(crate) use self::{
    amd::AmdId,
    nvidia::{JetsonRules, Sm, Suffix},
    selector::{Selector, gpu},
};
use super::text;

pub(crate) const AMD_TRIPLE: &str = "amdgcn-amd-amdhsa";
pub(crate) const NVIDIA_TRIPLE: &str = "nvptx64-nvidia-cuda";

/// The kind of device that a triple is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Amd,
    Nvidia,
    Spirv,
    /// The host's own CPU, used as an OpenMP offload device.
    Cpu,
}

/// What device code is compiled for: a triple, and a target ID such as `sm_90` or `gfx90a:xnack+`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    triple: String,
    arch: String,
}

impl Target {
    /// Puts both parts in their canonical spelling. An `arch` that is empty or `generic` fits every processor.
    pub(crate) fn new(triple: &str, arch: &str) -> Self {
        let triple = triple.trim_end_matches('-');
        let triple = match triple.strip_suffix("-unknown") {
            Some(short) if short.split('-').count() == 3 => short,
            _ => triple,
        };
        let (cpu, system) = triple.split_at(triple.find('-').unwrap_or(triple.len()));
        if let Some(version) = cpu.strip_prefix("amdgpu") {
            let implied = if arch.is_empty() { amd::processor_of_version(version) } else { None };
            return Self::new(&format!("amdgcn{system}"), implied.as_deref().unwrap_or(arch));
        }
        let arch = match AmdId::parse(arch) {
            Some(id) => id.to_string(),
            None if arch == "generic" => String::new(),
            None => arch.to_owned(),
        };
        Self { triple: triple.to_owned(), arch }
    }

    /// Returns the target of a bare GPU name, such as `gfx90a:xnack+`, `sm_80` or `compute_80`.
    pub(crate) fn from_arch(arch: &str) -> Option<Self> {
        let triple = if AmdId::parse(arch).is_some() {
            AMD_TRIPLE
        } else if Sm::parse(arch).is_some() {
            NVIDIA_TRIPLE
        } else {
            return None;
        };
        Some(Self::new(triple, arch))
    }

    pub(crate) fn triple(&self) -> &str {
        &self.triple
    }

    /// Returns the target ID, which is empty if the code is for any processor of the triple.
    pub(crate) fn arch(&self) -> &str {
        &self.arch
    }

    /// Whether code for this target is for some GPU of this vendor.
    pub(crate) fn is_for_vendor(&self, vendor: Vendor) -> bool {
        self.vendor() == vendor || (vendor == Vendor::Amd && self.is_amd_spirv())
    }

    /// Whether this is SPIR-V whose triple names AMD, which AMD's runtime compiles.
    pub(crate) fn is_amd_spirv(&self) -> bool {
        self.vendor() == Vendor::Spirv && self.triple.contains("-amd-")
    }

    pub(crate) fn vendor(&self) -> Vendor {
        match self.triple.split('-').next().unwrap_or_default() {
            "amdgcn" => Vendor::Amd,
            "nvptx" | "nvptx64" => Vendor::Nvidia,
            cpu if cpu.starts_with("spir") => Vendor::Spirv,
            _ => Vendor::Cpu,
        }
    }

    /// Returns the parsed target ID, if it is AMD's.
    pub(crate) fn amd(&self) -> Option<AmdId<'_>> {
        AmdId::parse(&self.arch)
    }

    /// Returns the parsed target ID, if it is NVIDIA's.
    pub(crate) fn sm(&self) -> Option<Sm> {
        Sm::parse(&self.arch)
    }

    /// Whether machine code for this target works wherever code for `other` does. It may then join a link for
    /// `other`, and a runtime may load it on the GPU that `other` names.
    pub(crate) fn fits(&self, other: &Self) -> bool {
        self.same_triple(other)
            && match (self.amd().zip(other.amd()), self.sm().zip(other.sm())) {
                (Some((code, gpu)), _) => code.fits(&gpu),
                (_, Some((code, gpu))) => code.fits(gpu),
                _ => self.arch.is_empty() || self.arch == other.arch,
            }
    }

    /// Whether `other` is this target or a more specific form of it, as `gfx90a:xnack+` is of `gfx90a`, and `sm_90a` of
    /// `sm_90`.
    pub(crate) fn is_refined_by(&self, other: &Self) -> bool {
        self.same_triple(other)
            && match (self.amd().zip(other.amd()), self.sm().zip(other.sm())) {
                (Some((this, other)), _) => this.processor == other.processor && this.fits(&other),
                (_, Some((this, other))) => {
                    this == other || (this.number == other.number && this.suffix == Suffix::None)
                }
                _ => self.arch == other.arch,
            }
    }

    /// Returns this AMD target with the features that `other` needs as well. Returns `None` if the features contradict
    /// each other, or if `other`'s processor does not cover this one.
    pub(crate) fn with_features_of(&self, other: &Self) -> Option<Self> {
        if !self.same_triple(other) {
            return None;
        }
        let this = self.amd()?;
        let that = other.amd()?;
        let both = this.meet(&that).filter(|both| both.processor == this.processor)?;
        Some(self.with_arch(&both.to_string()))
    }

    /// Returns the option with which clang compiles for this target.
    pub(crate) fn compile_flag(&self) -> String {
        match self.arch() {
            arch if arch.is_empty() || self.vendor() == Vendor::Cpu => format!("-fopenmp-targets={}", self.triple),
            arch => format!("--offload-arch={arch}"),
        }
    }

    /// Returns the option with which nvcc compiles for this target, if it is NVIDIA's. `code` is `sm` or `lto`.
    pub(crate) fn nvcc_flag(&self, code: &str) -> Option<String> {
        let number = self.arch.strip_prefix("sm_")?;
        Some(format!("-gencode arch=compute_{number},code={code}_{number}"))
    }

    pub(crate) fn with_arch(&self, arch: &str) -> Self {
        Self::new(&self.triple, arch)
    }

    /// Compares triples without their vendor field: `x86_64-pc-linux-gnu` is `x86_64-unknown-linux-gnu`.
    pub(crate) fn same_triple(&self, other: &Self) -> bool {
        fn fields(triple: &str) -> impl Iterator<Item = &str> {
            triple.split('-').filter(|field| !matches!(*field, "pc" | "unknown" | ""))
        }
        fields(&self.triple).eq(fields(&other.triple))
    }
}

/// Orders GPUs by number (`sm_90` before `sm_100`), and a less specific target before a more specific one.
impl Ord for Target {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |target: &Self| (target.sm(), target.amd().map(|id| id.rank()));
        (&self.triple, rank(self), &self.arch).cmp(&(&other.triple, rank(other), &other.arch))
    }
}

impl PartialOrd for Target {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Writes the target ID, or the triple if there is no ID.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&text::printable(if self.arch.is_empty() { &self.triple } else { &self.arch }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(code: &str, gpu: &str) -> bool {
        Target::from_arch(code).unwrap().fits(&Target::from_arch(gpu).unwrap())
    }

    #[test]
    fn amd_features_and_generic_processors() {
        assert!(fits("gfx90a", "gfx90a:xnack+"));
        assert!(fits("gfx90a:xnack+", "gfx90a:sramecc+:xnack+"));
        assert!(fits("gfx11-generic", "gfx1100"));
        assert!(!fits("gfx90a:xnack+", "gfx90a"));
        assert!(!fits("gfx90a:xnack+", "gfx90a:xnack-"));
        assert!(!fits("gfx9-generic", "gfx90a"));
        assert!(!fits("gfx1100", "gfx11-generic"));
    }

    #[test]
    fn nvidia_versions_and_suffixes() {
        for (code, gpu) in [("80", "86"), ("90", "90a"), ("100", "103"), ("100f", "100"), ("100f", "103")] {
            assert!(fits(&format!("sm_{code}"), &format!("sm_{gpu}")), "{code} on {gpu}");
        }
        for (code, gpu) in
            [("80", "90"), ("80", "87"), ("86", "80"), ("90a", "90"), ("100a", "103"), ("100f", "120"), ("100f", "101")]
        {
            assert!(!fits(&format!("sm_{code}"), &format!("sm_{gpu}")), "{code} on {gpu}");
        }
    }

    #[test]
    fn spellings_are_canonical() {
        let target = Target::new("amdgcn-amd-amdhsa-", "gfx90a:xnack+:sramecc-");
        assert_eq!((target.triple(), target.arch()), (AMD_TRIPLE, "gfx90a:sramecc-:xnack+"));
        for (cpu, given, arch) in [
            ("9.0a", "", "gfx90a"),
            ("10.30", "", "gfx1030"),
            ("9.4", "", "gfx9-4-generic"),
            ("11", "", "gfx11-generic"),
            ("9", "gfx906", "gfx906"),
            ("", "", ""),
        ] {
            assert_eq!(Target::new(&format!("amdgpu{cpu}-amd-amdhsa"), given), Target::new(AMD_TRIPLE, arch));
        }
    }
}
