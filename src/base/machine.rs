//! The host that a program is linked for: its object format and CPU, and the names and numbers of every CPU.
//!
//! The *host* is the CPU side of an offloading program. fatlink writes a host object whose code registers the device
//! images with their runtime at start-up, and `Machine` describes the platform that this object must be for. The table
//! `CPUS` translates between triples, linker options and the CPU numbers in ELF, COFF and Mach-O headers.

use super::error::{Error, Result};

/// The format of the host's objects. COFF counts twice, since its two kinds of linker differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectFormat {
    Elf,
    /// COFF for link.exe or lld-link.
    Msvc,
    /// COFF for a linker with GNU's command line.
    MinGw,
    MachO,
}

/// The host CPUs for which fatlink has ready-made machine code that registers device images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cpu {
    X86_64,
    Aarch64,
    Ppc64Le,
    Riscv64,
    /// Any other CPU. No machine code is stored for it, so its registration code is compiled from C.
    Other,
}

/// What an ELF header says about the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ElfCpu {
    /// The ELF class: 32 or 64.
    pub(crate) bits: u8,
    pub(crate) is_big_endian: bool,
    /// The header's `e_machine` field.
    pub(crate) machine: u16,
}

impl ElfCpu {
    /// Reads the start of an ELF header. Returns `None` if the file is not ELF.
    pub(crate) fn of(file: &[u8]) -> Option<Self> {
        const ELFCLASS64: u8 = 2;
        const ELFDATA2MSB: u8 = 2;
        // The first 20 bytes are `e_ident`, `e_type` and `e_machine`.
        let &[0x7f, b'E', b'L', b'F', class, order, .., first, second] = file.first_chunk::<20>()? else { return None };
        let is_big_endian = order == ELFDATA2MSB;
        let machine = u16::from_le_bytes(if is_big_endian { [second, first] } else { [first, second] });
        Some(Self { bits: if class == ELFCLASS64 { 64 } else { 32 }, is_big_endian, machine })
    }
}

/// A host CPU, as triples, object files and linkers name it.
#[derive(Debug)]
pub(crate) struct CpuInfo {
    pub(crate) cpu: Cpu,
    /// The names that LLVM has for the CPU in the first field of a triple. fatlink writes the first of them.
    pub(crate) names: &'static [&'static str],
    /// The names that other toolchains have in that field.
    aliases: &'static [&'static str],
    /// What follows `linux-gnu` in the CPU's usual triple.
    pub(crate) abi: &'static str,
    /// Whether clang can offload to the CPU, under one of its `names`.
    is_device: bool,
    pub(crate) elf: ElfCpu,
    /// The values of an ELF linker's `-m` that select the CPU.
    pub(crate) emulations: &'static [&'static str],
    /// The values of the `Machine` field in a COFF header.
    pub(crate) coff: &'static [u16],
    /// The `cputype` field in a Mach-O header.
    pub(crate) macho: Option<u32>,
    /// The values of Apple's `-arch` that select the CPU, each with its `cpusubtype`.
    pub(crate) apple_names: &'static [(&'static str, u32)],
}

// These are the values of ELF's `e_machine`.
const EM_386: u16 = 3;
const EM_MIPS: u16 = 8;
const EM_PPC: u16 = 20;
const EM_PPC64: u16 = 21;
const EM_S390: u16 = 22;
const EM_ARM: u16 = 40;
const EM_SPARCV9: u16 = 43;
const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;
const EM_RISCV: u16 = 243;
const EM_LOONGARCH: u16 = 258;

// These are the values of COFF's `Machine`.
const IMAGE_FILE_MACHINE_I386: u16 = 0x14c;
const IMAGE_FILE_MACHINE_ARMNT: u16 = 0x1c4;
const IMAGE_FILE_MACHINE_AMD64: u16 = 0x8664;
const IMAGE_FILE_MACHINE_ARM64EC: u16 = 0xa641;
const IMAGE_FILE_MACHINE_ARM64: u16 = 0xaa64;

// These are the values of Mach-O's `cputype` and `cpusubtype`.
const CPU_TYPE_X86: u32 = 7;
const CPU_TYPE_ARM: u32 = 12;
const CPU_TYPE_POWERPC: u32 = 18;
const CPU_TYPE_X86_64: u32 = 0x100_0007;
const CPU_TYPE_ARM64: u32 = 0x100_000c;
const CPU_TYPE_POWERPC64: u32 = 0x100_0012;
const CPU_SUBTYPE_X86_64_ALL: u32 = 3;
const CPU_SUBTYPE_X86_64_H: u32 = 8;
const CPU_SUBTYPE_ARM64_ALL: u32 = 0;
const CPU_SUBTYPE_ARM64E: u32 = 2;

/// Makes the row of a little-endian CPU that has only its names and an ELF number. Rows override the other fields.
const fn little_endian_cpu(names: &'static [&'static str], bits: u8, machine: u16) -> CpuInfo {
    CpuInfo {
        cpu: Cpu::Other,
        names,
        aliases: &[],
        abi: "",
        is_device: false,
        elf: ElfCpu { bits, is_big_endian: false, machine },
        emulations: &[],
        coff: &[],
        macho: None,
        apple_names: &[],
    }
}

/// Makes the row of a big-endian CPU that has only its names and an ELF number.
const fn big_endian_cpu(names: &'static [&'static str], bits: u8, machine: u16) -> CpuInfo {
    CpuInfo { elf: ElfCpu { bits, is_big_endian: true, machine }, ..little_endian_cpu(names, bits, machine) }
}

/// Every host CPU that fatlink knows.
#[rustfmt::skip]
pub(crate) static CPUS: &[CpuInfo] = &[
    CpuInfo { cpu: Cpu::X86_64, aliases: &["amd64", "x86_64h"], is_device: true, emulations: &["elf_x86_64"],
        coff: &[IMAGE_FILE_MACHINE_AMD64], macho: Some(CPU_TYPE_X86_64),
        apple_names: &[("x86_64", CPU_SUBTYPE_X86_64_ALL), ("x86_64h", CPU_SUBTYPE_X86_64_H)],
        ..little_endian_cpu(&["x86_64"], 64, EM_X86_64) },
    CpuInfo { cpu: Cpu::Aarch64, aliases: &["arm64"], is_device: true, emulations: &["aarch64linux", "aarch64elf"],
        coff: &[IMAGE_FILE_MACHINE_ARM64, IMAGE_FILE_MACHINE_ARM64EC], macho: Some(CPU_TYPE_ARM64),
        apple_names: &[("arm64", CPU_SUBTYPE_ARM64_ALL), ("arm64e", CPU_SUBTYPE_ARM64E)],
        ..little_endian_cpu(&["aarch64"], 64, EM_AARCH64) },
    CpuInfo { cpu: Cpu::Ppc64Le, is_device: true, emulations: &["elf64lppc"],
        ..little_endian_cpu(&["powerpc64le", "ppc64le"], 64, EM_PPC64) },
    CpuInfo { cpu: Cpu::Riscv64, aliases: &["riscv64gc"], is_device: true, emulations: &["elf64lriscv"],
        ..little_endian_cpu(&["riscv64"], 64, EM_RISCV) },
    CpuInfo { is_device: true, emulations: &["elf_i386"], coff: &[IMAGE_FILE_MACHINE_I386], macho: Some(CPU_TYPE_X86),
        ..little_endian_cpu(&["i686", "i386"], 32, EM_386) },
    CpuInfo { is_device: true, macho: Some(CPU_TYPE_POWERPC64),
        ..big_endian_cpu(&["powerpc64", "ppc64"], 64, EM_PPC64) },
    CpuInfo { is_device: true, emulations: &["elf64_s390"], ..big_endian_cpu(&["s390x"], 64, EM_S390) },
    CpuInfo { is_device: true, emulations: &["elf64loongarch"],
        ..little_endian_cpu(&["loongarch64"], 64, EM_LOONGARCH) },
    CpuInfo { abi: "eabihf", emulations: &["armelf_linux_eabi"], coff: &[IMAGE_FILE_MACHINE_ARMNT],
        macho: Some(CPU_TYPE_ARM), ..little_endian_cpu(&["armv7"], 32, EM_ARM) },
    CpuInfo { abi: "x32", ..little_endian_cpu(&["x86_64"], 32, EM_X86_64) },
    CpuInfo { abi: "abi64", ..little_endian_cpu(&["mips64el"], 64, EM_MIPS) },
    CpuInfo { macho: Some(CPU_TYPE_POWERPC), ..big_endian_cpu(&["powerpc"], 32, EM_PPC) },
    big_endian_cpu(&["aarch64_be"], 64, EM_AARCH64),
    little_endian_cpu(&["riscv32"], 32, EM_RISCV),
    big_endian_cpu(&["sparcv9"], 64, EM_SPARCV9),
];

/// The first fields of GPUs' triples.
const GPU_NAMES: [&str; 6] = ["amdgcn", "nvptx64", "nvptx", "spirv64", "spirv32", "spir64"];

/// Whether this is the first field of a triple that clang offloads to.
pub(crate) fn is_device_name(name: &str) -> bool {
    let is_version = |version: &str| version.chars().all(|c| c.is_ascii_hexdigit() || c == '.');
    GPU_NAMES.contains(&name)
        || name.strip_prefix("amdgpu").is_some_and(is_version)
        || CPUS.iter().any(|known| known.is_device && known.names.contains(&name))
}

impl CpuInfo {
    /// Returns the CPU's usual triple on the system that has this object format.
    pub(crate) fn triple(&self, format: ObjectFormat) -> String {
        let name = self.names[0];
        match format {
            ObjectFormat::Elf => format!("{name}-unknown-linux-gnu{}", self.abi),
            ObjectFormat::Msvc => format!("{name}-pc-windows-msvc"),
            ObjectFormat::MinGw => format!("{name}-w64-windows-gnu"),
            ObjectFormat::MachO => format!("{}-apple-darwin", self.apple_names.first().map_or(name, |first| first.0)),
        }
    }
}

/// The host of a link: what an object that fatlink writes must share with the objects that it is linked with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Machine {
    pub(crate) triple: String,
    pub(crate) format: ObjectFormat,
    pub(crate) cpu: Cpu,
    /// The `e_flags` of an ELF input, which carry the ABI on ppc64le and riscv64. `None` means the usual ABI.
    pub(crate) elf_flags: Option<u32>,
}

impl Machine {
    pub(crate) fn from_triple(triple: &str) -> Result<Self> {
        let Some((cpu, system)) = triple.split_once('-') else {
            return Err(Error::usage(format!("`{triple}` is not a target triple"))
                .help("write it like x86_64-unknown-linux-gnu"));
        };
        let has = |word: &str| system.split('-').any(|field| field.starts_with(word));
        let format = if has("apple") || has("darwin") || has("macos") {
            ObjectFormat::MachO
        } else if has("mingw") || has("cygwin") || (has("windows") && (has("gnu") || has("cygnus"))) {
            ObjectFormat::MinGw
        } else if has("windows") || has("win32") {
            ObjectFormat::Msvc
        } else {
            ObjectFormat::Elf
        };
        let is_32_bit_abi = has("gnux32") || has("gnu_ilp32");
        let known = CPUS.iter().find(|known| known.names.contains(&cpu) || known.aliases.contains(&cpu));
        let cpu = match known {
            Some(known) if !is_32_bit_abi => known.cpu,
            _ => Cpu::Other,
        };
        Ok(Self { triple: triple.to_owned(), format, cpu, elf_flags: None })
    }
}
