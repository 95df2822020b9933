//! Reads and patches the fields of ELF's headers, symbols and relocations, in either class (32 or 64 bits) and either
//! byte order. A record is the bytes of one such structure.
//!
//! The constants have the names of the System V ABI: `E_` is the file header, `SH_` a section header, `ST_` a symbol
//! and `R_` a relocation.

/// A field of a record, written as `[(offset, size) in ELF32, (offset, size) in ELF64]`, in bytes.
#[derive(Clone, Copy)]
pub(super) struct ElfField([(usize, usize); 2]);

pub(super) const E_SHOFF: ElfField = ElfField([(32, 4), (40, 8)]);
pub(super) const E_SHNUM: ElfField = ElfField([(48, 2), (60, 2)]);
pub(super) const E_SHSTRNDX: ElfField = ElfField([(50, 2), (62, 2)]);
/// An `Elf_Word` (32 bits in both classes) at the start of the record.
pub(super) const WORD: ElfField = ElfField([(0, 4), (0, 4)]);
/// `sh_name` and `st_name` are both the first field of their record.
pub(super) const NAME: ElfField = WORD;
pub(super) const SH_TYPE: ElfField = ElfField([(4, 4), (4, 4)]);
pub(super) const SH_FLAGS: ElfField = ElfField([(8, 4), (8, 8)]);
pub(super) const SH_OFFSET: ElfField = ElfField([(16, 4), (24, 8)]);
pub(super) const SH_SIZE: ElfField = ElfField([(20, 4), (32, 8)]);
pub(super) const SH_LINK: ElfField = ElfField([(24, 4), (40, 4)]);
pub(super) const SH_INFO: ElfField = ElfField([(28, 4), (44, 4)]);
pub(super) const SH_ADDRALIGN: ElfField = ElfField([(32, 4), (48, 8)]);
pub(super) const ST_VALUE: ElfField = ElfField([(4, 4), (8, 8)]);
pub(super) const ST_SIZE: ElfField = ElfField([(8, 4), (16, 8)]);
pub(super) const ST_INFO: ElfField = ElfField([(12, 1), (4, 1)]);
pub(super) const ST_SHNDX: ElfField = ElfField([(14, 2), (6, 2)]);
pub(super) const R_INFO: ElfField = ElfField([(4, 4), (8, 8)]);
pub(super) const R_ADDEND: ElfField = ElfField([(8, 4), (16, 8)]);

/// The class and byte order of the file.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    /// Whether the class is `ELFCLASS64`.
    pub(super) is_64_bit: bool,
    /// Whether the byte order is little-endian.
    pub(super) is_little_endian: bool,
}

impl Encoding {
    /// Returns `for_32_bit` for a 32-bit file, and `for_64_bit` for a 64-bit one.
    pub(super) fn pick(self, for_32_bit: usize, for_64_bit: usize) -> usize {
        if self.is_64_bit { for_64_bit } else { for_32_bit }
    }

    pub(super) fn get(self, record: &[u8], field: ElfField) -> usize {
        let (at, width) = field.0[usize::from(self.is_64_bit)];
        let bytes = record[at..at + width].iter();
        let push = |value: usize, byte: &u8| value << 8 | usize::from(*byte);
        if self.is_little_endian { bytes.rfold(0, push) } else { bytes.fold(0, push) }
    }

    pub(super) fn set(self, record: &mut [u8], field: ElfField, value: usize) {
        let (at, width) = field.0[usize::from(self.is_64_bit)];
        let bytes = &mut record[at..at + width];
        bytes.copy_from_slice(&(value as u64).to_le_bytes()[..width]);
        if !self.is_little_endian {
            bytes.reverse();
        }
    }
}
