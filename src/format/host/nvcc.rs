//! Recognises and edits the host objects of `nvcc -rdc=true`, whose device code NVIDIA's nvlink has yet to link. nvcc
//! calls each such object a module.
//!
//! The fatbin is in `__nv_relfatbin` and the module's ID in `__nv_module_id`. The `.nvHR*` sections list the kernels
//! and variables that the host code refers to. nvlink drops all other kernels and variables, but only if every one of
//! its inputs has these lists. nvlink silently passes over an object without `.nvFatBinSegment`.

use std::{ffi::OsStr, path::Path};

use object::{
    Architecture, BinaryFormat, Endianness, Object, ObjectSection, ObjectSymbol, SectionKind, elf,
    read::elf::ElfFile64, write,
};

use crate::{
    base::{Error, ImageFormat, Result},
    format::{
        container::{self, Container},
        payload,
    },
};

/// The prefix of the symbol of the record that points CUDA's runtime at a module's fatbin. The module's ID follows it.
pub(crate) const DESCRIPTOR: &[u8] = b"__fatbinwrap";
/// A module's constructor calls the function that is named by this prefix and the module's ID. The device link defines
/// that function.
pub(crate) const REGISTER_MODULE: &[u8] = b"__cudaRegisterLinkedBinary";

/// Whether the archive is `libcudadevrt`, which nvlink knows by its name.
pub(crate) fn is_device_runtime(archive: &Path) -> bool {
    archive.file_stem().is_some_and(|stem| stem == "libcudadevrt" || stem == "cudadevrt")
}

/// Whether a file is device code with no host object around it, of a kind that nvcc takes on a link's command line: a
/// fatbin, LTO-IR or PTX.
pub(crate) fn is_bare_input(bytes: &[u8]) -> bool {
    // A linker script may hold the words by which PTX is known, but names no GPU.
    let is_image = || {
        matches!(ImageFormat::of(bytes), ImageFormat::LtoIr | ImageFormat::Ptx)
            && payload::target(bytes).is_ok_and(|target| target.is_some())
    };
    container::recognise(bytes) == Some(Container::Fatbin) || is_image()
}

/// Whether nvcc has made the CUDA code in a host file. The only other compiler is clang, which names itself in the
/// `.comment` of its ELF files.
pub(crate) fn has_made(host: &[u8]) -> bool {
    let Ok(file) = object::File::parse(host) else { return false };
    let has = |start: &str| file.sections().any(|section| section.name().is_ok_and(|name| name.starts_with(start)));
    // These are `__nv_module_id` and `llvm_offload_entries`, cut to eight bytes as Windows linkers do.
    has("__nv_mod") || (!has("llvm_off") && super::read::producer(host).is_none())
}

/// Whether this option makes nvlink compile the objects' LTO-IR, and pass over their other images.
pub(crate) fn asks_for_lto(argument: &OsStr) -> bool {
    ["-dlto", "--dlto", "--link-time-opt"].iter().any(|option| argument == *option)
}

/// Returns an object with only the sections that nvlink reads, which an edit to the host code leaves as it was. Returns
/// `None` if the object is not ELF.
pub(crate) fn device_part(object: &[u8]) -> Result<Option<Vec<u8>>> {
    let file = object::File::parse(object)?;
    if file.format() != BinaryFormat::Elf {
        return Ok(None);
    }
    let cpu = if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };
    let mut part = write::Object::new(BinaryFormat::Elf, cpu, Endianness::Little);
    for section in file.sections() {
        let name = section.name_bytes()?;
        if matches!(name, b"__nv_relfatbin" | b"__nv_module_id" | b".nvFatBinSegment") || name.starts_with(b".nvHR") {
            let id = part.add_section(Vec::new(), name.to_vec(), SectionKind::ReadOnlyData);
            part.set_section_data(id, section.data()?, 8);
        }
    }
    part.write().map(Some).map_err(|cause| Error::damaged(cause.to_string()))
}

/// Returns the object that registers the linked device code, with its [`REGISTER_MODULE`] functions no longer hidden,
/// so that shared libraries can call them.
pub(crate) fn with_modules_exported(mut object: Vec<u8>) -> Result<Vec<u8>> {
    type ElfSymbol64 = elf::Sym64<Endianness>;
    let file = ElfFile64::<Endianness>::parse(&*object)?;
    let table = file.elf_symbol_table().symbols().as_ptr().addr().saturating_sub(object.as_ptr().addr());
    let functions =
        file.symbols().filter(|symbol| symbol.name_bytes().is_ok_and(|name| name.starts_with(REGISTER_MODULE)));
    let symbol_offsets = functions.map(|symbol| table + symbol.index().0 * size_of::<ElfSymbol64>());
    for at in symbol_offsets.collect::<Vec<_>>() {
        // The other bits of `st_other` depend on the CPU, and must stay.
        const VISIBILITY: u8 = 3;
        object[at + std::mem::offset_of!(ElfSymbol64, st_other)] &= !VISIBILITY;
    }
    Ok(object)
}

/// The kernels with external linkage that the object's host code refers to.
pub(crate) fn launched_kernels(object: &[u8]) -> Vec<&[u8]> {
    let list = || object::File::parse(object).ok()?.section_by_name(".nvHRKE")?.data().ok();
    list().unwrap_or_default().split(|&byte| byte == 0).filter(|name| !name.is_empty()).collect()
}

/// Whether this host symbol may stand for a kernel or a device variable. The constructor hands the runtime each of
/// their names as text, so the object's constants are searched for the name.
pub(crate) fn may_register(object: &[u8], symbol: &[u8]) -> bool {
    let text = [symbol, b"\0"].concat();
    let contains_name = |data: &[u8]| {
        let starts_a_name =
            |at: usize| data[..at].last().is_none_or(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
        memchr::memmem::find_iter(data, &text).any(starts_a_name)
    };
    let Ok(file) = object::File::parse(object) else { return true };
    let mut constants = file.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".rodata")));
    constants.any(|section| section.data().is_ok_and(contains_name))
}
