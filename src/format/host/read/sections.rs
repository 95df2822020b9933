//! Finds the sections that hold device code in a host file, which is an object, bitcode or a program for the CPU, and
//! tells what each is for.
//!
//! `.llvm.offloading` serves twice. A compiler puts unlinked code there and marks it for removal from the program
//! (`SHF_EXCLUDE`, `IMAGE_SCN_LNK_REMOVE`, or the `__LLVM` segment); a registration object puts finished OpenMP images
//! there and has it loaded. Windows linkers cut section names to eight bytes.
//!
//! An image is the code for one target, and is finished once the device link has made it. A container (offload binary,
//! bundle or fatbin) holds images. The registration object is the one that a link adds to hand them to the runtime.
//! HIP's old driver is clang without `--offload-new-driver`. An `Arena` keeps buffers alive, so that results can borrow
//! from them.

use std::borrow::Cow;

use bstr::ByteSlice;
use object::{Object, ObjectSection, ObjectSegment, SectionFlags, SectionKind, elf, pe};

use super::{HostFile, damaged};
use crate::{
    base::{Arena, Cursor, Error, Result},
    format::{bitcode::module::Module, host::SHT_LLVM_OFFLOADING},
};

/// HIP's old driver names a section by this prefix and the ID of a bundle's entry.
pub(crate) const OLD_DRIVER_PREFIX: &str = "__CLANG_OFFLOAD_BUNDLE__";

/// What the device code in a section is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum SectionRole {
    /// Offload binaries that await a device link.
    Unlinked,
    /// One image from HIP's old driver, not in a container.
    OldDriver,
    /// Fatbins from `nvcc -rdc`, which await a device link and stay in the program after it.
    NvccRelocatable,
    /// What a runtime loads.
    Finished,
    /// Another compiler's device code, which fatlink cannot read.
    Foreign,
}

#[derive(Clone, Debug)]
pub(crate) struct DeviceSection<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) role: SectionRole,
    /// Where `bytes` lie in the file. In bitcode they are not byte-aligned, so `bytes` is a copy.
    pub(crate) offset: usize,
    pub(crate) bytes: &'a [u8],
}

impl DeviceSection<'_> {
    /// Whether the section holds containers. A section of HIP's old driver holds bare images instead, and its name ends
    /// in their ID.
    pub(crate) fn has_containers(&self) -> bool {
        !self.name.starts_with(OLD_DRIVER_PREFIX)
    }
}

/// The device sections that are not empty. The bitcode inside a fat LTO object repeats them, and is not read.
pub(crate) fn device_sections<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<DeviceSection<'a>>> {
    let mut sections = Vec::new();
    match HostFile::parse(bytes)? {
        HostFile::Native(file) => {
            for section in file.sections() {
                if let Some(role) = native_role(&section)? {
                    sections.push(read_section(&section, role)?);
                }
            }
        }
        HostFile::Bitcode(file) => {
            for module in file.modules() {
                bitcode_sections(&module?, arena, &mut sections)?;
            }
        }
        HostFile::Import(_) => {}
    }
    sections.retain(|section| !section.bytes.is_empty());
    without_overlap(sections, bytes)
}

/// Returns the loaded sections that hold neither code nor known device code. For a file without a section table it
/// returns the segments.
pub(crate) fn data_sections(bytes: &[u8]) -> Result<Vec<DeviceSection<'_>>> {
    let HostFile::Native(file) = HostFile::parse(bytes)? else { return Ok(Vec::new()) };
    let role = SectionRole::Finished;
    if file.sections().next().is_none() {
        let segment = |segment: object::Segment<'_, '_>| segment.file_range();
        let range = |(offset, size)| {
            let mut data = Cursor::new(bytes, "program").at(offset)?;
            Ok(DeviceSection { name: "".into(), role, offset: data.position(), bytes: data.take(size)? })
        };
        return without_overlap(file.segments().map(segment).map(range).collect::<Result<_>>()?, bytes);
    }
    let mut sections = Vec::new();
    for section in file.sections() {
        // lld flags `.rodata` as strings when it has merged some into it.
        let is_data = matches!(
            section.kind(),
            SectionKind::Data
                | SectionKind::ReadOnlyData
                | SectionKind::ReadOnlyDataWithRel
                | SectionKind::ReadOnlyString
                | SectionKind::Unknown
        );
        let is_loaded =
            !matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.0 & elf::SHF_ALLOC.0 == 0);
        if is_data && is_loaded && native_role(&section)?.is_none() {
            sections.push(read_section(&section, role)?);
        }
    }
    without_overlap(sections, bytes)
}

/// The name and content of each section, empty ones too, whose name is wanted.
pub(crate) fn sections_named(bytes: &[u8], is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(&str, &[u8])>> {
    let file = object::File::parse(bytes)?;
    let named = file.sections().filter_map(|section| Some((section.name().ok()?, section)));
    named.filter(|(name, _)| is_wanted(name)).map(|(name, section)| Ok((name, section.data()?))).collect()
}

/// Refuses sections that overlap heavily, since a small file that names the same bytes thousands of times would take
/// hours to read.
///
/// The limit is twice the file's size, because strings in bitcode may take less room than their bytes, and segments may
/// share a page.
fn without_overlap<'a>(sections: Vec<DeviceSection<'a>>, file: &[u8]) -> Result<Vec<DeviceSection<'a>>> {
    if sections.iter().map(|section| section.bytes.len()).fold(0, usize::saturating_add) / 2 > file.len() {
        return Err(Error::damaged("damaged object file: its sections overlap").at(0));
    }
    Ok(sections)
}

fn read_section<'a>(section: &object::Section<'a, '_>, role: SectionRole) -> Result<DeviceSection<'a>> {
    let name = String::from_utf8_lossy(section.name_bytes().map_err(damaged)?);
    let offset = section.file_range().map_or(0, |(offset, _)| usize::try_from(offset).unwrap_or(usize::MAX));
    match section.data() {
        Ok(bytes) => Ok(DeviceSection { name, role, offset, bytes }),
        Err(_) => Err(Error::damaged(format!("section {name} runs past the end of the file")).at(offset)),
    }
}

/// Returns the role of a section in an ELF, COFF or Mach-O file, or `None` if it holds no device code.
fn native_role(section: &object::Section<'_, '_>) -> Result<Option<SectionRole>> {
    let name = section.name_bytes().map_err(damaged)?;
    let (name, is_dropped) = match section.flags() {
        SectionFlags::Elf { sh_type, sh_flags } => {
            let name = if sh_type == SHT_LLVM_OFFLOADING { b".llvm.offloading" } else { name };
            (name, sh_flags.0 & elf::SHF_EXCLUDE.0 != 0 || sh_flags.0 & elf::SHF_ALLOC.0 == 0)
        }
        SectionFlags::Coff { characteristics } => (name, characteristics.0 & pe::IMAGE_SCN_LNK_REMOVE.0 != 0),
        _ => (name, section.segment_name_bytes() == Ok(Some(b"__LLVM"))),
    };
    Ok(role(name, is_dropped))
}

/// Returns the role of the section with this name. `is_dropped` says that a linker leaves the section out of its
/// output.
fn role(name: &[u8], is_dropped: bool) -> Option<SectionRole> {
    let is_offloading = name.starts_with(b".llvm.offloading") || name == b"__offloading" || name == b"__offload_rel";
    Some(match name {
        _ if is_offloading && is_dropped => SectionRole::Unlinked,
        _ if is_offloading => SectionRole::Finished,
        b".nv_fatbin" | b".nv_fatb" | b"__nv_fatbin" | b".hip_fatbin" | b".hip_fat" | b"__hip_fatbin"
        | b".sycl_fatbin" => SectionRole::Finished,
        b"__nv_relfatbin" | b"__nv_rel" => SectionRole::NvccRelocatable,
        _ if name.starts_with(OLD_DRIVER_PREFIX.as_bytes()) => {
            // Intel's compilers give such a name to the section of their finished images too.
            let is_from_intel = name.contains_str("__sycl-") || name.contains_str("-spir64");
            if is_from_intel && !is_dropped { SectionRole::Finished } else { SectionRole::OldDriver }
        }
        _ if name.starts_with(b".gnu.offload_lto_") => SectionRole::Foreign,
        _ => return None,
    })
}

/// Returns the section's own name. Bitcode for Darwin spells a section as `SEGMENT,section,attributes`.
pub(super) fn without_segment(name: &[u8]) -> &[u8] {
    name.split(|&byte| byte == b',').nth(1).unwrap_or(name)
}

/// Adds the device sections of a bitcode module, in which each is a global variable. A linker drops the globals that
/// clang names `llvm.embedded.object`.
fn bitcode_sections<'a>(module: &Module<'a>, arena: &'a Arena, sections: &mut Vec<DeviceSection<'a>>) -> Result<()> {
    let candidates = module.globals.iter().filter_map(|global| {
        let name = without_segment(module.section(global)?);
        Some((name, role(name, global.name.starts_with(b"llvm.embedded.object"))?, global.initializer?))
    });
    let candidates: Vec<_> = candidates.collect();
    if candidates.is_empty() {
        return Ok(());
    }
    let constants = module.constants()?;
    let mut allowance = module.allowance();
    for (name, role, value) in candidates {
        if let Some((offset, bytes)) = constants.bytes(value) {
            allowance.spend(name.len() + bytes.len())?;
            let name = String::from_utf8_lossy(name).into_owned().into();
            sections.push(DeviceSection { name, role, offset, bytes: arena.keep(bytes) });
        }
    }
    Ok(())
}
