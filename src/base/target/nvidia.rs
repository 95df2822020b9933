//! NVIDIA target IDs, such as `sm_90a`, and the rules for which GPUs run which code.
//!
//! The number is the compute capability: its last digit is the minor version, and the others are the major version.
//! Machine code runs on GPUs of the same major version and the same or a later minor one. PTX also compiles for later
//! major versions. A suffix narrows both, and the embedded GPUs of the Jetson boards have rules of their own.
//!
//! A *family* is the GPUs of one major version, less any embedded GPUs that `JetsonRules` sets apart.

use std::fmt;

/// The letter after a target's number, which says how far beyond its own GPU the code runs. The widest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Suffix {
    None,
    /// `f` marks code that also runs on later GPUs of the same family.
    Family,
    /// `a` marks code that runs on no other GPU.
    Specific,
}

/// A parsed target ID: `sm_90a` has the number 90 and the suffix `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Sm {
    pub(crate) number: u32,
    pub(crate) suffix: Suffix,
}

impl Sm {
    /// Reads `sm_90a` or the name of its virtual architecture, `compute_90a`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("sm_").or_else(|| text.strip_prefix("compute_"))?;
        let (digits, suffix) = match (text.strip_suffix('a'), text.strip_suffix('f')) {
            (Some(digits), _) => (digits, Suffix::Specific),
            (_, Some(digits)) => (digits, Suffix::Family),
            _ => (text, Suffix::None),
        };
        if !digits.bytes().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let number = digits.parse().ok()?;
        Some(Self { number, suffix })
    }

    /// Whether this is the GPU of an embedded system, such as a Jetson board.
    pub(crate) fn is_embedded(self) -> bool {
        [32, 53, 62, 72, 87, 88, 101, 110].contains(&self.number)
    }

    /// Whether machine code for this target runs on `gpu` under every release of CUDA.
    pub(crate) fn fits(self, gpu: Self) -> bool {
        self.fits_under(JetsonRules::BeforeCuda13_2, gpu)
    }

    /// Whether PTX for this target compiles for `gpu` under every release of CUDA.
    pub(crate) fn compiles_for(self, gpu: Self) -> bool {
        self.compiles_under(JetsonRules::BeforeCuda13_2, gpu)
    }

    /// Whether machine code for this target runs on `gpu` under these rules. It runs where its PTX would compile, but
    /// only within its own family.
    pub(crate) fn fits_under(self, rules: JetsonRules, gpu: Self) -> bool {
        rules.are_one_family(self, gpu) && self.compiles_under(rules, gpu)
    }

    /// Whether PTX for this target compiles for `gpu` under these rules. PTX without a suffix compiles for every later
    /// GPU.
    pub(crate) fn compiles_under(self, rules: JetsonRules, gpu: Self) -> bool {
        let is_same_gpu = rules.number(self) == rules.number(gpu);
        match self.suffix {
            Suffix::None => self.number <= rules.number(gpu),
            Suffix::Family => is_same_gpu || (self.number < gpu.number && rules.are_one_family(self, gpu)),
            Suffix::Specific => is_same_gpu && gpu.suffix == Suffix::Specific,
        }
    }
}

/// How NVIDIA's embedded GPUs share code with the others, which CUDA 13.2 changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JetsonRules {
    /// Each embedded GPU is a family of its own.
    BeforeCuda13_2,
    /// Jetson Orin (`sm_87`) is in the family of the other `sm_8x` GPUs, and `sm_101` and `sm_110` are two names for
    /// Thor.
    SinceCuda13_2,
}

impl JetsonRules {
    /// The GPU of Jetson Thor is `sm_101` in CUDA 12, and `sm_110` in later releases.
    const THOR_IN_CUDA_12: u32 = 101;
    const THOR: u32 = 110;
    /// The oldest GPU that CUDA 13 supports. The rules for older ones never changed.
    const OLDEST_IN_CUDA_13: u32 = 75;

    /// Returns the number by which these rules know the GPU.
    pub(crate) fn number(self, sm: Sm) -> u32 {
        if self == Self::SinceCuda13_2 && sm.number == Self::THOR_IN_CUDA_12 { Self::THOR } else { sm.number }
    }

    fn are_one_family(self, code: Sm, gpu: Sm) -> bool {
        let stands_apart =
            |sm: Sm| sm.is_embedded() && (self == Self::BeforeCuda13_2 || sm.number < Self::OLDEST_IN_CUDA_13);
        let have_same_major = self.number(code) / 10 == self.number(gpu) / 10;
        code.number == gpu.number || (have_same_major && !stands_apart(code) && !stands_apart(gpu))
    }
}

impl fmt::Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.suffix {
            Suffix::None => "",
            Suffix::Family => "f",
            Suffix::Specific => "a",
        };
        write!(f, "sm_{}{suffix}", self.number)
    }
}
