//! The host that a program is linked for: its object format and CPU, and the names and numbers of every CPU.

use super::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectFormat {
    Elf,
    /// COFF for link.exe or lld-link.
    Msvc,
    /// COFF for a linker with GNU's command line.
    MinGw,
    MachO,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cpu {
    X86_64,
    Aarch64,
    Ppc64Le,
    Riscv64,
    /// No machine code is stored for it, so its registration goes through C.
    Other,
}

/// What an ELF header says about the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ElfCpu {
    pub(crate) bits: u8,
    pub(crate) is_big_endian: bool,
    /// `e_machine`.
    pub(crate) machine: u16,
}

impl ElfCpu {
    /// `None` if the file is not ELF.
    pub(crate) fn of(file: &[u8]) -> Option<Self> {
        let &[0x7f, b'E', b'L', b'F', class, order, .., first, second] = file.first_chunk::<20>()? else { return None };
        let is_big_endian = order == 2;
        let machine = u16::from_le_bytes(if is_big_endian { [second, first] } else { [first, second] });
        Some(Self { bits: if class == 2 { 64 } else { 32 }, is_big_endian, machine })
    }
}

/// A host CPU, as triples, object files and linkers name it.
#[derive(Debug)]
pub(crate) struct CpuInfo {
    pub(crate) cpu: Cpu,
    /// The first field of its triples. fatlink writes the first of them.
    pub(crate) names: &'static [&'static str],
    /// What other toolchains have there.
    aliases: &'static [&'static str],
    /// What follows `linux-gnu` in its usual triple.
    pub(crate) abi: &'static str,
    /// Whether clang offloads to it, under its `names`.
    is_device: bool,
    pub(crate) elf: ElfCpu,
    /// What selects it in an ELF linker's `-m`.
    pub(crate) emulations: &'static [&'static str],
    /// The `Machine` field in COFF.
    pub(crate) coff: &'static [u16],
    /// The `cputype` in Mach-O.
    pub(crate) macho: Option<u32>,
    /// What selects it in Apple's `-arch`, each with its `cpusubtype`.
    pub(crate) apple_names: &'static [(&'static str, u32)],
}

const fn little(names: &'static [&'static str], bits: u8, machine: u16) -> CpuInfo {
    let (cpu, elf) = (Cpu::Other, ElfCpu { bits, is_big_endian: false, machine });
    let (aliases, emulations, coff, apple_names) = (&[], &[], &[], &[]);
    CpuInfo { cpu, names, aliases, abi: "", is_device: false, elf, emulations, coff, macho: None, apple_names }
}

const fn big(names: &'static [&'static str], bits: u8, machine: u16) -> CpuInfo {
    CpuInfo { elf: ElfCpu { bits, is_big_endian: true, machine }, ..little(names, bits, machine) }
}

#[rustfmt::skip]
pub(crate) static CPUS: &[CpuInfo] = &[
    CpuInfo { cpu: Cpu::X86_64, aliases: &["amd64", "x86_64h"], is_device: true, emulations: &["elf_x86_64"],
        coff: &[0x8664], macho: Some(0x100_0007), apple_names: &[("x86_64", 3), ("x86_64h", 8)],
        ..little(&["x86_64"], 64, 62) },
    CpuInfo { cpu: Cpu::Aarch64, aliases: &["arm64"], is_device: true, emulations: &["aarch64linux", "aarch64elf"],
        coff: &[0xaa64, 0xa641], macho: Some(0x100_000c), apple_names: &[("arm64", 0), ("arm64e", 2)],
        ..little(&["aarch64"], 64, 183) },
    CpuInfo { cpu: Cpu::Ppc64Le, is_device: true, emulations: &["elf64lppc"],
        ..little(&["powerpc64le", "ppc64le"], 64, 21) },
    CpuInfo { cpu: Cpu::Riscv64, aliases: &["riscv64gc"], is_device: true, emulations: &["elf64lriscv"],
        ..little(&["riscv64"], 64, 243) },
    CpuInfo { is_device: true, emulations: &["elf_i386"], coff: &[0x14c], macho: Some(7),
        ..little(&["i686", "i386"], 32, 3) },
    CpuInfo { is_device: true, macho: Some(0x100_0012), ..big(&["powerpc64", "ppc64"], 64, 21) },
    CpuInfo { is_device: true, emulations: &["elf64_s390"], ..big(&["s390x"], 64, 22) },
    CpuInfo { is_device: true, emulations: &["elf64loongarch"], ..little(&["loongarch64"], 64, 258) },
    CpuInfo { abi: "eabihf", emulations: &["armelf_linux_eabi"], coff: &[0x1c4], macho: Some(12),
        ..little(&["armv7"], 32, 40) },
    CpuInfo { abi: "x32", ..little(&["x86_64"], 32, 62) },
    CpuInfo { abi: "abi64", ..little(&["mips64el"], 64, 8) },
    CpuInfo { macho: Some(18), ..big(&["powerpc"], 32, 20) },
    big(&["aarch64_be"], 64, 183),
    little(&["riscv32"], 32, 243),
    big(&["sparcv9"], 64, 43),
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
    /// Its usual triple on the system that has this object format.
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

/// What a written object must share with the objects that it is linked with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Machine {
    pub(crate) triple: String,
    pub(crate) format: ObjectFormat,
    pub(crate) cpu: Cpu,
    /// `e_flags` of an ELF input, which carry the ABI on ppc64le and riscv64. `None` means the usual ABI.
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
        let cpu = known.filter(|_| !is_32_bit_abi).map_or(Cpu::Other, |known| known.cpu);
        Ok(Self { triple: triple.to_owned(), format, cpu, elf_flags: None })
    }
}
