//! Objects from different compilers, where mixing them cannot be right.

use super::Findings;
use crate::{
    base::{
        Diagnostic, Error, ImageFormat, OffloadKind, Result,
        llvm::{EntryLayout, Release},
    },
    link::{members::DeviceMember, units::unit::Unit},
};

/// libomptarget walks the table itself, and takes it to have one layout. CUDA's and HIP's tables are walked by fatlink's code,
/// which knows them all.
pub(crate) fn check_openmp_layouts(units: &[Unit<'_>]) -> Result<()> {
    let mut compilers = units.iter().filter_map(|unit| Some((&unit.origin, openmp_compiler(unit)?)));
    let Some((first, one)) = compilers.next() else { return Ok(()) };
    let Some((second, other)) = compilers.find(|(_, other)| EntryLayout::of(*other) != EntryLayout::of(one)) else {
        return Ok(());
    };
    Err(Error::unsupported(format!(
        "{first} is from clang {one} and {second} from clang {other}, whose OpenMP entries cannot be mixed"
    ))
    .help("compile both with one version of clang"))
}

/// With another generation's entries, the first target region would abort.
pub(crate) fn check_openmp_runtime(units: &[Unit<'_>], runtime: u32, findings: &mut Findings) {
    let release = Release::of(Some(runtime));
    let is_read =
        |layout| layout == release.entry_layout || (layout == EntryLayout::Llvm19 && release.upgrades_entries);
    for unit in units {
        if let Some(compiler) = openmp_compiler(unit).filter(|compiler| !is_read(EntryLayout::of(*compiler))) {
            let message = format!("is from clang {compiler}, whose OpenMP entries libomptarget {runtime} cannot read");
            let cure = format!("compile it with clang {runtime}, or link with clang {compiler} and its libomptarget");
            findings.errors.push(Diagnostic::new(message).within(&unit.origin).help(cure));
        }
    }
}

/// The version of clang, as far as the unit's OpenMP entries tell it.
fn openmp_compiler(unit: &Unit<'_>) -> Option<u32> {
    let entry = unit.entries.iter().find(|entry| entry.kind == Some(OffloadKind::OpenMp))?;
    Some(unit.llvm_major.filter(|&major| EntryLayout::of(major) == entry.layout).unwrap_or(entry.layout.first_major()))
}

/// LLVM reads older bitcode but no newer.
pub(crate) fn check_bitcode(members: &[DeviceMember<'_, '_>], linker_major: u32) -> Result<()> {
    let bitcode = members.iter().filter(|member| member.code.image.format() == ImageFormat::Bitcode);
    match bitcode.filter_map(|member| Some((member.unit.llvm_major?, member))).max_by_key(|(major, _)| *major) {
        Some((major, member)) if major > linker_major => Err(Error::unsupported(format!(
            "its device code is LLVM {major} bitcode, which is newer than the device linker, LLVM {linker_major}"
        ))
        .within(&member.unit.origin)
        .help(format!("install clang and lld {major} and name their folder with FATLINK_LLVM_DIR, or compile with clang {linker_major}"))),
        _ => Ok(()),
    }
}
