//! Finds signs that a file has device code which fatlink cannot list, so that fatlink never reports that there is none.
//! A sign is mostly a section's name, and [`describe_unread`] puts it into words. An image is device code for one
//! target.
//!
//! GCC and Intel's compilers keep their images among a program's other data. ROCm's packaging tool kpack moves a library's
//! images into archives beside it, and leaves a section that says where those are. An object that is compiled with host
//! LTO may hold its data only in the compiler's own form.

use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use super::{FileKind, SectionRole, device_sections, identify, symbols};
use crate::base::{Arena, Result};

/// The names of the section that kpack leaves in the place of a library's images.
const KPACK_SECTIONS: [&str; 2] = [".rocm_kpack_ref", ".kpackrf"];
/// The section that shows device code from Intel's compilers.
const INTEL_SECTION: &str = ".tgtimg";
/// The host's table of target regions, which is there even if no device compiler was installed.
const GCC_FUNCTION_TABLE: &str = ".gnu.offload_funcs";
/// The functions of libgomp that register GCC's images have names that start with this.
const GCC_REGISTER_PREFIX: &str = "GOMP_offload_register";
/// GCC puts this symbol in an LTO object that has no machine code or data beside the compiler's own form.
const GCC_SLIM_SYMBOL: &str = "__gnu_lto_slim";
/// The sections that hold GCC's own form have names that start with this.
const GCC_LTO_PREFIX: &str = ".gnu.lto_";
/// nvcc embeds a fatbin as inline assembly, which in bitcode is text that belongs to no section.
const MODULE_ASSEMBLY: &str = "module asm";
/// The prefixes of the functions that nvcc's host code calls to register its fatbin.
const CUDA_REGISTER_PREFIXES: [&[u8]; 2] = [b"__cudaRegisterFatBinary", b"__cudaRegisterLinkedBinary"];

/// Returns the names of the sections that show device code which fatlink cannot list.
pub(crate) fn unread_sections<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<String>> {
    let foreign = device_sections(bytes, arena)?.into_iter().filter(|section| section.role == SectionRole::Foreign);
    let mut signs: Vec<String> = foreign.map(|section| section.name.into_owned()).collect();
    if identify(bytes) == FileKind::Bitcode {
        let registers = |name: &[u8]| CUDA_REGISTER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if symbols(bytes)?.iter().any(|symbol| !symbol.is_defined() && registers(symbol.name)) {
            signs.push(MODULE_ASSEMBLY.to_owned());
        }
    }
    let Ok(file) = object::File::parse(bytes) else { return Ok(signs) };
    if signs.is_empty() && identify(bytes) == FileKind::Object && file.symbol_by_name(GCC_SLIM_SYMBOL).is_some() {
        signs.push(GCC_LTO_PREFIX.to_owned());
    }
    let mut symbols = file.dynamic_symbols().chain(file.symbols());
    for name in file.sections().filter_map(|section| section.name().ok()) {
        let is_register =
            |symbol: object::Symbol<'_, '_>| symbol.name().is_ok_and(|name| name.starts_with(GCC_REGISTER_PREFIX));
        let is_from_gcc = name == GCC_FUNCTION_TABLE && symbols.any(is_register);
        if is_from_gcc || name == INTEL_SECTION || is_kpack(name) {
            signs.push(name.to_owned());
        }
    }
    Ok(signs)
}

pub(crate) fn is_kpack(section: &str) -> bool {
    KPACK_SECTIONS.contains(&section)
}

/// Describes, for a message, the code that one of the [`unread_sections`] shows.
pub(crate) fn describe_unread(section: &str) -> String {
    match section {
        _ if is_kpack(section) => "device code that ROCm's kpack has moved to .kpack files".to_owned(),
        GCC_FUNCTION_TABLE => "GCC's device code".to_owned(),
        GCC_LTO_PREFIX => "GCC's slim LTO code, in which any device code is hidden".to_owned(),
        MODULE_ASSEMBLY => "CUDA code that host LTO has left as inline assembly".to_owned(),
        INTEL_SECTION => "device code from Intel's compiler".to_owned(),
        _ => format!("another compiler's device code in {section}"),
    }
}

/// Whether the file holds only debug data, as `objcopy --only-keep-debug` leaves it. Such a file has a program's
/// sections, but no bytes in them.
pub(crate) fn is_debug_file(bytes: &[u8]) -> bool {
    let Ok(file) = object::File::parse(bytes) else { return false };
    let code = file.section_by_name(".text");
    code.is_some_and(|code| code.kind() == SectionKind::UninitializedData && code.size() > 0)
}
