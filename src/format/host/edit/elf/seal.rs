//! Seals the output of a relocatable (`-r`) link in which fatlink has linked the device code. To seal is to finish the
//! object, so that any linker can use it and no later run of fatlink links its device code again.
//!
//! The unlinked device code is removed. An entry array is a section in which the compiler lists kernels and device
//! variables for registration. The entry arrays and the symbols at their bounds get a suffix from the object's hash, so
//! that this object's constructor walks only its own entries, and no other constructor walks them.
//!
//! No section or symbol changes its index, so nothing that refers to one has to be understood: a removed section
//! becomes an empty one, and new names are added at the end of the string tables.

use object::{FileKind, elf};

use super::{ElfObject, fields::NAME};
use crate::{
    base::{Error, Pieces, Result},
    format::host::read::{OLD_DRIVER_PREFIX, is_entry_array, sections_named},
};

/// In the file, a section of a relocatable object needs no more alignment than its widest field.
const ALIGNMENT: usize = 16;

/// These two are the new names of the sections that held clang's and nvcc's unlinked device code.
const EMPTIED_SECTION: &str = ".fatlink.linked";
const NVCC_SECTION: &str = ".fatlink.relfatbin";

/// Whether the object is the output of a `-r` link that had device code, or holds such an output.
pub(crate) fn is_sealed(object: &[u8]) -> bool {
    let sections = sections_named(object, |name| name == EMPTIED_SECTION || name == NVCC_SECTION);
    sections.is_ok_and(|sections| !sections.is_empty())
}

/// Returns the sealed object, which borrows the sections that do not change.
pub(crate) fn seal_relocatable(object: &[u8]) -> Result<Pieces<'_>> {
    if !matches!(FileKind::parse(object)?, FileKind::Elf32 | FileKind::Elf64) {
        return Err(Error::unsupported("the linker's relocatable output is not an ELF object"));
    }
    let mut file = ElfObject::parse(object)?;
    let encoding = file.encoding;
    let symbol_size = file.symbol_size();
    let suffix = format!("_{}", &blake3::hash(object).to_hex()[..16]);
    let with_suffix = |name: &[u8], prefixes: &[&[u8]]| {
        let matches = prefixes.iter().filter_map(|prefix| name.strip_prefix(*prefix)).any(is_entry_array);
        matches.then(|| [name, suffix.as_bytes()].concat())
    };

    for index in 1..file.sections.len() {
        let section = &mut file.sections[index];
        let new_name = if section.name == b".llvm.offloading" && section.has_flag(encoding, elf::SHF_ALLOC) {
            // A loaded section holds images from `fatlink wrap`. lld joins those with the unlinked code, whose
            // `SHF_EXCLUDE` would get them dropped.
            section.retype(encoding, elf::SHF_ALLOC);
            Some(b".llvm.offloading.relocatable".to_vec())
        } else if is_unlinked(section.name) {
            section.retype(encoding, elf::SHF_EXCLUDE);
            section.replaced = Some(Pieces::default());
            Some(EMPTIED_SECTION.into())
        } else if section.name == b"__nv_relfatbin" {
            // nvcc's unlinked code has to stay, since the runtime is given pointers to it.
            Some(NVCC_SECTION.into())
        } else {
            with_suffix(section.name, &[b"", b".rela", b".rel"])
        };
        if let Some(new_name) = new_name {
            let offset = file.add_string(file.names, &new_name);
            encoding.set(&mut file.sections[index].header, NAME, offset);
        }
    }

    if let (Some(table), (Some(strings), names)) = (file.find(elf::SHT_SYMTAB), file.symbol_names()?) {
        for (symbol, name) in names.into_iter().enumerate() {
            if let Some(new_name) = with_suffix(name, &[b"__start_", b"__stop_"]) {
                let offset = file.add_string(strings, &new_name);
                encoding.set(&mut file.sections[table].table_mut()[symbol * symbol_size..], NAME, offset);
            }
        }
    }
    file.write(Some(ALIGNMENT))
}

/// Whether the section with this name holds unlinked device code. `OLD_DRIVER_PREFIX` starts the names that HIP uses
/// without `--offload-new-driver`. Fat LTO bitcode (`.llvm.lto`) counts too: it holds the device code again, and a link
/// that used it would lack the registration.
fn is_unlinked(section: &[u8]) -> bool {
    section == b".llvm.offloading" || section == b".llvm.lto" || section.starts_with(OLD_DRIVER_PREFIX.as_ref())
}

impl ElfObject<'_> {
    /// Adds a string at the end of a string table and gives its offset.
    pub(super) fn add_string(&mut self, table: usize, string: &[u8]) -> usize {
        let table = &mut self.sections[table];
        let content = table.replaced.get_or_insert_with(|| table.bytes.into());
        let offset = content.len();
        content.push([string, b"\0"].concat());
        offset
    }
}
