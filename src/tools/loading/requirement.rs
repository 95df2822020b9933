//! Works out the oldest NVIDIA driver or ROCm release that can load an image.
//!
//! The answer depends on the GPU, on the version of the image's format, and on how the image is compressed. An NVIDIA
//! driver is named by the CUDA release that it came with. docs/reference/inspection.md gives the sources of the tables.
//!
//! `verify --driver` compares a [`Requirement`] with the user's [`Driver`], and `inspect --runs-on` prints it. A
//! *bundle* is HIP's container, and a *code object* is AMD's machine code.

use std::{fmt, str::FromStr};

use crate::{
    base::{Error, ImageFormat, Result, Target, Vendor},
    format::{
        compress::Codec,
        container::{Container, StoredImage},
        payload,
    },
};

/// A major and a minor version number.
type ReleaseNumber = (u32, u32);

/// The first CUDA release whose driver follows `JetsonRules::SinceCuda13_2`.
pub(super) const CUDA_WITH_NEW_JETSON_RULES: ReleaseNumber = (13, 2);

/// Each release of CUDA, with the branch of its Linux driver and the newest PTX version that this driver compiles.
#[rustfmt::skip]
const CUDA_RELEASES: &[(ReleaseNumber, u32, ReleaseNumber)] = &[
    ((10, 0), 410, (6, 3)), ((10, 1), 418, (6, 4)), ((10, 2), 440, (6, 5)), ((11, 0), 450, (7, 0)),
    ((11, 1), 455, (7, 1)), ((11, 2), 460, (7, 2)), ((11, 3), 465, (7, 3)), ((11, 4), 470, (7, 4)),
    ((11, 5), 495, (7, 5)), ((11, 6), 510, (7, 6)), ((11, 7), 515, (7, 7)), ((11, 8), 520, (7, 8)),
    ((12, 0), 525, (8, 0)), ((12, 1), 530, (8, 1)), ((12, 2), 535, (8, 2)), ((12, 3), 545, (8, 3)),
    ((12, 4), 550, (8, 4)), ((12, 5), 555, (8, 5)), ((12, 6), 560, (8, 5)),
    ((12, 7), 565, (8, 6)), ((12, 8), 570, (8, 7)),
    ((12, 9), 575, (8, 8)), ((13, 0), 580, (9, 0)), ((13, 1), 590, (9, 1)), ((13, 2), 595, (9, 2)),
    ((13, 3), 610, (9, 3)), ((13, 4), 615, (9, 4)),
];
/// From this major release of CUDA on, a cubin runs on any driver of the same major release.
const MINOR_COMPATIBILITY: u32 = 11;
/// For a PTX version outside the table, CUDA's major number is taken to be this much higher, as it is inside the table.
const CUDA_MAJOR_AHEAD_OF_PTX: u32 = 4;
/// The first CUDA that loads fatbin entries which are compressed with zstd.
const ZSTD_FATBINS: ReleaseNumber = (12, 4);
/// The first CUDA that loads the fatbin entries of `nvcc --concat`, which compress several images as one stream.
const CONCATENATED_ENTRIES: ReleaseNumber = (13, 4);
/// A version whose first number is at least this names a branch of NVIDIA's driver, and not a release of CUDA or ROCm.
const FIRST_DRIVER_BRANCH: u32 = 100;

/// The first ROCm for code objects of versions 4, 5 and 6.
const FIRST_ROCM_BY_CODE_OBJECT_VERSION: [ReleaseNumber; 3] = [(4, 1), (5, 0), (6, 3)];
/// The first ROCm for compressed bundles of versions 2 and 3.
const FIRST_ROCM_BY_BUNDLE_VERSION: [ReleaseNumber; 2] = [(6, 2), (7, 0)];
/// The first ROCm that loads code for a generic processor, such as `gfx11-generic`.
const GENERIC_PROCESSORS: ReleaseNumber = (6, 4);
/// The first ROCm that compiles SPIR-V.
const AMD_SPIRV: ReleaseNumber = (6, 4);

/// The first CUDA or ROCm that knows each of the recent GPUs.
#[rustfmt::skip]
const FIRST_RELEASE_BY_GPU: [(&str, ReleaseNumber); 18] = [
    ("sm_75", (10, 0)), ("sm_80", (11, 0)), ("sm_86", (11, 1)), ("sm_87", (11, 4)), ("sm_89", (11, 8)),
    ("sm_90", (11, 8)), ("sm_100", (12, 8)), ("sm_101", (12, 8)), ("sm_120", (12, 8)), ("sm_103", (12, 9)),
    ("sm_121", (12, 9)), ("sm_88", (13, 0)), ("sm_110", (13, 0)), ("sm_107", (13, 4)),
    ("gfx942", (6, 0)), ("gfx1200", (6, 4)), ("gfx1201", (6, 4)), ("gfx950", (7, 0)),
];

/// The oldest release of a vendor's software that can load something. One vendor's requirements are ordered by release.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Requirement {
    /// Whether the release is ROCm's. If not, it is CUDA's.
    pub(crate) is_rocm: bool,
    pub(crate) release: ReleaseNumber,
    /// The feature that needs the release, in words.
    pub(crate) cause: String,
}

impl Requirement {
    fn cuda(release: ReleaseNumber, cause: impl Into<String>) -> Self {
        Self { is_rocm: false, release, cause: cause.into() }
    }

    fn rocm(release: ReleaseNumber, cause: impl Into<String>) -> Self {
        Self { is_rocm: true, release, cause: cause.into() }
    }

    /// Returns the release that first knew the GPU, if the table has the GPU. A GPU that comes after all of its
    /// vendor's rows needs at least the latest of their releases.
    pub(crate) fn of_gpu(gpu: &Target) -> Option<Self> {
        let (is_rocm, prefix) = match gpu.vendor() {
            Vendor::Amd => (true, "gfx"),
            Vendor::Nvidia => (false, "sm_"),
            Vendor::Spirv | Vendor::Cpu => return None,
        };
        let rows = || FIRST_RELEASE_BY_GPU.into_iter().filter(|(name, _)| name.starts_with(prefix));
        if let Some((name, release)) = rows().find(|(name, _)| gpu.with_arch(name).is_refined_by(gpu)) {
            return Some(Self { is_rocm, release, cause: format!("{name} itself") });
        }
        let comes_after_all = rows().all(|(name, _)| gpu.with_arch(name) < *gpu);
        let (name, release) = rows().max_by_key(|&(_, release)| release)?;
        comes_after_all.then(|| Self { is_rocm, release, cause: format!("a GPU that is newer than {name}") })
    }

    /// Returns the release that is needed to load the image: for its target, its code and its compression. `plain` is
    /// the image's uncompressed content.
    pub(crate) fn of_image(image: &StoredImage<'_>, plain: &[u8]) -> Option<Self> {
        Self::of_gpu(&image.target).max(Self::of_code(image, plain)).max(Self::of_compression(image))
    }

    /// Returns the release from which NVIDIA's embedded GPUs share machine code with others, or `None` for a GPU of
    /// another vendor.
    pub(crate) fn of_jetson_rules(gpu: &Target) -> Option<Self> {
        gpu.sm().map(|_| Self::cuda(CUDA_WITH_NEW_JETSON_RULES, "machine code that embedded GPUs share with others"))
    }

    /// Returns the release that is needed for the way in which the image is compressed.
    pub(crate) fn of_compression(image: &StoredImage<'_>) -> Option<Self> {
        if let Some(version) = image.bundle_version() {
            let cause = format!("compressed bundles of version {version}");
            return Some(Self::rocm(FIRST_ROCM_BY_BUNDLE_VERSION[usize::from(version > 2)], cause));
        }
        if image.is_concatenated() {
            return Some(Self::cuda(CONCATENATED_ENTRIES, "the entries of `nvcc --concat`"));
        }
        let is_zstd = image.container == Container::Fatbin && image.compression() == Some(Codec::Zstd);
        is_zstd.then(|| Self::cuda(ZSTD_FATBINS, "zstd"))
    }

    /// Returns the release that is needed for the image's code. `plain` is the image's uncompressed content.
    pub(crate) fn of_code(image: &StoredImage<'_>, plain: &[u8]) -> Option<Self> {
        if image.format() == ImageFormat::Spirv && image.target.is_for_vendor(Vendor::Amd) {
            return Some(Self::rocm(AMD_SPIRV, "SPIR-V"));
        }
        if image.target.amd().is_some_and(|id| id.is_generic()) {
            return Some(Self::rocm(GENERIC_PROCESSORS, "generic processors"));
        }
        let version @ (major, minor) = payload::version(plain)?;
        match image.format() {
            ImageFormat::Hsaco => {
                let known = FIRST_ROCM_BY_CODE_OBJECT_VERSION
                    .get(major.checked_sub(4)? as usize)
                    .or(FIRST_ROCM_BY_CODE_OBJECT_VERSION.last());
                Some(Self::rocm(*known?, format!("code objects of version {major}")))
            }
            ImageFormat::Ptx if version < CUDA_RELEASES[0].2 => None,
            ImageFormat::Ptx => {
                let known = CUDA_RELEASES.iter().find(|&&(.., ptx)| ptx == version).map(|&(release, ..)| release);
                let release = known.unwrap_or((major.saturating_add(CUDA_MAJOR_AHEAD_OF_PTX), minor));
                Some(Self::cuda(release, format!("PTX {major}.{minor}")))
            }
            ImageFormat::TileIr => Some(Self::cuda(version, format!("Tile IR {major}.{minor}"))),
            _ => {
                let release = (major, if major < MINOR_COMPATIBILITY { minor } else { 0 });
                Some(Self::cuda(release, format!("cubins of CUDA {major}.{minor}")))
            }
        }
    }

    /// Whether one of the drivers is for the requirement's vendor, and is too old to meet it.
    pub(crate) fn is_beyond(&self, drivers: &[Driver]) -> bool {
        let vendor = if self.is_rocm { Vendor::Amd } else { Vendor::Nvidia };
        Driver::release_for(drivers, vendor).is_some_and(|installed| installed < self.release)
    }
}

/// This shows the release, without the cause.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.release;
        match CUDA_RELEASES.iter().find(|(release, ..)| *release == self.release) {
            _ if self.is_rocm => write!(f, "ROCm {major}.{minor}"),
            Some((_, branch, _)) => write!(f, "driver {branch} (CUDA {major}.{minor})"),
            None => write!(f, "the driver of CUDA {major}.{minor}"),
        }
    }
}

/// The NVIDIA driver or the ROCm that is installed where a file is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Driver {
    /// The driver's vendor. It is `None` for a bare number such as `12.4`, which may be a release of CUDA or of ROCm.
    vendor: Option<Vendor>,
    /// The release of CUDA that the driver came with, or the release of ROCm.
    release: ReleaseNumber,
}

impl Driver {
    /// Returns the oldest of the releases that are given for this vendor.
    pub(crate) fn release_for(drivers: &[Self], vendor: Vendor) -> Option<ReleaseNumber> {
        let of_vendor = drivers.iter().filter(|driver| driver.vendor.is_none_or(|named| named == vendor));
        of_vendor.map(|driver| driver.release).min()
    }
}

/// Reads `550`, `550.54.15`, `CUDA 12.4`, `rocm-6.3.3` or `6.3`.
impl FromStr for Driver {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || {
            Error::usage(format!("`{text}` is not the version of a driver"))
                .help("give NVIDIA's driver as 550.54 or cuda-12.4, and AMD's as rocm-6.3")
        };
        let lower = text.trim().to_lowercase();
        let (name, version) = lower.split_at(lower.find(|c: char| c.is_ascii_digit()).ok_or_else(refusal)?);
        let vendor = match name.trim_end_matches([' ', '-', '_', '=', ':']) {
            "" => None,
            "cuda" | "nvidia" | "r" => Some(Vendor::Nvidia),
            "rocm" | "amd" => Some(Vendor::Amd),
            _ => return Err(refusal()),
        };
        // ROCm's file `.info/version` has a build number after a dash.
        let numbers = version.split(['.', '-']).map(|number| number.parse::<u32>().map_err(|_| refusal()));
        let numbers: Vec<u32> = numbers.collect::<Result<_>>()?;
        let release = (numbers[0], numbers.get(1).copied().unwrap_or(0));
        if release.0 < FIRST_DRIVER_BRANCH {
            return Ok(Self { vendor, release });
        }
        if vendor == Some(Vendor::Amd) {
            return Err(refusal());
        }
        let came_with = CUDA_RELEASES.iter().rfind(|&&(_, branch, _)| branch <= release.0);
        Ok(Self { vendor: Some(Vendor::Nvidia), release: came_with.map_or((0, 0), |&(release, ..)| release) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_is_named_by_its_branch_or_its_release() {
        let releases = |text: &str| {
            let drivers = [text.parse().unwrap()];
            [Vendor::Nvidia, Vendor::Amd].map(|vendor| Driver::release_for(&drivers, vendor))
        };
        for text in ["550", "550.54.15", "R550", "552.22", "CUDA 12.4", "cuda-12.4.1\r\n"] {
            assert_eq!(releases(text), [Some((12, 4)), None], "{text}");
        }
        assert_eq!(releases("560.35"), [Some((12, 6)), None]);
        assert_eq!(releases("ROCm 6.3.3-74"), [None, Some((6, 3))]);
        assert_eq!(releases("10.0"), [Some((10, 0)); 2]);
        for text in ["", "new", "12.x", "rocm-550", "99999999999"] {
            assert!(text.parse::<Driver>().is_err(), "{text}");
        }
    }
}
