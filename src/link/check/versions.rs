//! Refuses the mixtures of LLVM versions that cannot work.
//!
//! clang leaves a record, called an *entry*, in the host object for each kernel and device variable. The layout of an
//! entry changed in LLVM 20 and again in LLVM 21. A *unit* is an object with its entries and its device code.
//!
//! A *member* is one piece of device code that a device link takes. [`check_bitcode`] runs before each device link, and
//! the two OpenMP checks run when `link/host/runtime.rs` looks for the runtime libraries.

use super::Findings;
use crate::{
    base::{
        Diagnostic, Error, ImageFormat, OffloadKind, Result,
        llvm::{EntryLayout, Release},
    },
    link::{members::DeviceMember, units::unit::Unit},
};

/// Refuses objects whose OpenMP entries have different layouts.
///
/// OpenMP's runtime, libomptarget, walks the table of entries itself and expects one layout throughout. CUDA's and
/// HIP's tables need no such check, because fatlink's own code walks them and knows every layout.
pub(crate) fn check_openmp_layouts(units: &[Unit<'_>]) -> Result<()> {
    let mut compilers = units.iter().filter_map(|unit| Some((&unit.origin, openmp_compiler(unit)?)));
    let Some((first, first_major)) = compilers.next() else { return Ok(()) };
    let first_layout = EntryLayout::of(first_major);
    let Some((second, second_major)) = compilers.find(|(_, major)| EntryLayout::of(*major) != first_layout) else {
        return Ok(());
    };
    Err(Error::unsupported(format!(
        "{first} is from clang {first_major} and {second} from clang {second_major}, whose OpenMP entries cannot be mixed"
    ))
    .help("compile both with one version of clang"))
}

/// Refuses objects whose OpenMP entries libomptarget cannot read, since the program would abort at its first target
/// region. `runtime` is the major version of libomptarget.
pub(crate) fn check_openmp_runtime(units: &[Unit<'_>], runtime: u32, findings: &mut Findings) {
    let release = Release::of(Some(runtime));
    let is_readable =
        |layout| layout == release.entry_layout || (layout == EntryLayout::Llvm19 && release.upgrades_entries);
    for unit in units {
        if let Some(compiler) = openmp_compiler(unit).filter(|compiler| !is_readable(EntryLayout::of(*compiler))) {
            let message = format!("is from clang {compiler}, whose OpenMP entries libomptarget {runtime} cannot read");
            let cure = format!("compile it with clang {runtime}, or link with clang {compiler} and its libomptarget");
            findings.errors.push(Diagnostic::new(message).within(&unit.origin).help(cure));
        }
    }
}

/// Returns the major version of the clang that wrote the unit's OpenMP entries, or `None` if the unit has none.
///
/// If the unit states no version, or one that does not fit its entries, the first version with their layout stands in.
fn openmp_compiler(unit: &Unit<'_>) -> Option<u32> {
    let entry = unit.entries.iter().find(|entry| entry.kind == Some(OffloadKind::OpenMp))?;
    let stated_major = unit.llvm_major.filter(|&major| EntryLayout::of(major) == entry.layout);
    Some(stated_major.unwrap_or(entry.layout.first_major()))
}

/// Refuses a device link whose inputs have bitcode from a newer LLVM than the linker's. LLVM reads the bitcode of older
/// releases, but not that of newer ones.
pub(crate) fn check_bitcode(members: &[DeviceMember<'_, '_>], linker_major: u32) -> Result<()> {
    let bitcode = members.iter().filter(|member| member.code.image.format() == ImageFormat::Bitcode);
    let with_versions = bitcode.filter_map(|member| Some((member.unit.llvm_major?, member)));
    let newest = with_versions.max_by_key(|(major, _)| *major);
    match newest {
        Some((major, member)) if major > linker_major => Err(Error::unsupported(format!(
            "its device code is LLVM {major} bitcode, which is newer than the device linker, LLVM {linker_major}"
        ))
        .within(&member.unit.origin)
        .help(format!("install clang and lld {major} and name their folder with FATLINK_LLVM_DIR, or compile with clang {linker_major}"))),
        _ => Ok(()),
    }
}
