//! Reads, edits and writes host files, which are those of the CPU that runs the program and not of the GPU: ELF, COFF,
//! Mach-O, bitcode, and archives of them.

pub(crate) mod archive;
pub(crate) mod edit;
pub(crate) mod libraries;
pub(crate) mod nested;
pub(crate) mod nvcc;
pub(crate) mod read;
pub(crate) mod variable_record;
pub(crate) mod write;

use object::elf;

/// The section type of `.llvm.offloading`, in which clang embeds device code.
const SHT_LLVM_OFFLOADING: elf::SectionType = elf::SectionType(0x6fff_4c0b);
/// The flag of a section that x86-64 code does not reach with 32-bit offsets.
const SHF_X86_64_LARGE: elf::SectionFlags = elf::SectionFlags(0x1000_0000);
