//! The types that describe a device image: its programming model (`OffloadKind`) and its format (`ImageFormat`).
//!
//! An *image* is device code for one target, such as a cubin, PTX or bitcode. A *container* holds images: LLVM's
//! offload binary, HIP's offload bundle or CUDA's fatbin.

use std::fmt;

use super::target::{Target, Vendor};

/// The programming model, which decides the container and the runtime that an image is registered with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OffloadKind {
    /// OpenMP target regions, run by libomptarget.
    OpenMp,
    /// CUDA, run by libcudart.
    Cuda,
    /// HIP, run by libamdhip64.
    Hip,
    /// SYCL, which fatlink reads but does not link.
    Sycl,
}

impl OffloadKind {
    /// The kinds that fatlink links. A link adds a host object that registers the images with their runtimes at
    /// start-up, and that object has its fields for the runtimes in this order.
    pub(crate) const LINKED: [Self; 3] = [Self::OpenMp, Self::Cuda, Self::Hip];

    /// The name on command lines, in bundle IDs and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMp => "openmp",
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Sycl => "sycl",
        }
    }

    /// The vendor whose GPUs this kind runs on, if it is tied to one.
    pub(crate) fn vendor(self) -> Option<Vendor> {
        match self {
            Self::Cuda => Some(Vendor::Nvidia),
            Self::Hip => Some(Vendor::Amd),
            Self::OpenMp | Self::Sycl => None,
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        [Self::OpenMp, Self::Cuda, Self::Hip, Self::Sycl].into_iter().find(|kind| kind.name() == name)
    }

    /// Reads the kind field of a container or an offload entry, which holds a value of LLVM's `OffloadKind`.
    pub(crate) fn from_number(number: u16) -> Option<Self> {
        const OFK_OPENMP: u16 = 1;
        const OFK_CUDA: u16 = 2;
        const OFK_HIP_UNTIL_LLVM_20: u16 = 3;
        const OFK_HIP: u16 = 4;
        const OFK_SYCL: u16 = 8;
        match number {
            OFK_OPENMP => Some(Self::OpenMp),
            OFK_CUDA => Some(Self::Cuda),
            OFK_HIP_UNTIL_LLVM_20 | OFK_HIP => Some(Self::Hip),
            OFK_SYCL => Some(Self::Sycl),
            _ => None,
        }
    }
}

/// Writes the kind's name as it is spelled in prose.
impl fmt::Display for OffloadKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OpenMp => "OpenMP",
            Self::Cuda => "CUDA",
            Self::Hip => "HIP",
            Self::Sycl => "SYCL",
        })
    }
}

/// What an image's bytes are. fatlink tells this from the bytes, since containers label images unreliably: clang calls
/// a cubin an object, for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ImageFormat {
    /// NVIDIA machine code.
    Cubin,
    /// NVIDIA's virtual assembly language.
    Ptx,
    /// nvcc's link-time optimisation format.
    LtoIr,
    /// An AMD code object.
    Hsaco,
    /// LLVM bitcode.
    Bitcode,
    /// A SPIR-V module.
    Spirv,
    /// Any other ELF file, such as code for the CPU device.
    Elf,
    /// Opaque bytes.
    Unknown,
    /// The bytecode of CUDA's Tile kernels, which the driver compiles as it does PTX.
    TileIr,
}

impl ImageFormat {
    /// Tells the format from the magic number at the start of an image.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        /// The place of `e_machine` in an ELF header. Both vendors' files are little-endian.
        const E_MACHINE: std::ops::Range<usize> = 18..20;
        const EM_CUDA: u8 = 190;
        const EM_AMDGPU: u8 = 224;
        match bytes {
            [0x7f, b'E', b'L', b'F', ..] => match bytes.get(E_MACHINE) {
                Some([EM_CUDA, 0]) => Self::Cubin,
                Some([EM_AMDGPU, 0]) => Self::Hsaco,
                _ => Self::Elf,
            },
            // Bitcode is either bare, or inside LLVM's bitcode wrapper.
            [b'B', b'C', 0xc0, 0xde, ..] | [0xde, 0xc0, 0x17, 0x0b, ..] => Self::Bitcode,
            [0xed, 0x43, 0x4e, 0x7f, ..] => Self::LtoIr,
            [0x7f, b'T', b'i', b'l', b'e', b'I', b'R', 0, ..] => Self::TileIr,
            [0x03, 0x02, 0x23, 0x07, ..] => Self::Spirv,
            _ if is_ptx(bytes) => Self::Ptx,
            _ => Self::Unknown,
        }
    }

    /// The name in tables and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cubin => "cubin",
            Self::Ptx => "ptx",
            Self::LtoIr => "ltoir",
            Self::TileIr => "tileir",
            Self::Hsaco => "hsaco",
            Self::Bitcode => "bitcode",
            Self::Spirv => "spirv",
            Self::Elf => "elf",
            Self::Unknown => "unknown",
        }
    }
}

/// Whether the bytes are PTX. It has no magic number, but its first directives are `.version` and `.target`.
fn is_ptx(bytes: &[u8]) -> bool {
    let head = &bytes[..bytes.len().min(16 << 10)];
    let Some(version) = memchr::memmem::find(head, b".version") else { return false };
    !head[..version].contains(&0) && memchr::memmem::find(&head[version..], b".target").is_some()
}

/// Device code for one target, out of its container and not compressed.
#[derive(Clone, Debug)]
pub(crate) struct Image<'a> {
    pub(crate) target: Target,
    pub(crate) bytes: &'a [u8],
}

impl Image<'_> {
    pub(crate) fn format(&self) -> ImageFormat {
        ImageFormat::of(self.bytes)
    }
}
