//! Gives the rules for writing an [`ObjectPlan`] as a Mach-O object. The plan lists the sections, symbols and
//! constructor of a host object, such as the one that registers device code, in terms of no object format. An offload
//! entry is the record that clang leaves in a host object for a kernel or a device variable.
//!
//! The linker resolves `section$start$SEGMENT$section` and `section$end$SEGMENT$section`, to an empty range if there
//! is no such section. `-dead_strip` works symbol by symbol and does not count those two as references, so the object
//! points to every record. The `__LLVM` segment never reaches a program.

use object::{
    BinaryFormat, SectionFlags, SectionKind, SymbolScope, macho,
    write::{MachOBuildVersion, SymbolId, SymbolSection},
};

use super::{
    builder::{FormatRules, ObjectBuilder, SectionSpec},
    plan::{LinkerArray, ObjectPlan, SectionPurpose},
};
use crate::base::{OffloadKind, Result, machine::Cpu};

/// The symbol at the start of the offload entries. All languages share one array, since no clang that has an array for
/// each can write Mach-O.
pub(crate) const ENTRIES_START: &str = "section$start$__DATA$offload_entries";
const ENTRIES_END: &str = "section$end$__DATA$offload_entries";

pub(super) struct MachO;

impl FormatRules for MachO {
    fn binary_format(&self) -> BinaryFormat {
        BinaryFormat::MachO
    }

    /// File offsets have 32 bits, and 64 MiB are left for the tables that follow the sections.
    fn size_limit(&self) -> Option<usize> {
        Some(u32::MAX as usize - (64 << 20))
    }

    fn section(&self, purpose: SectionPurpose) -> SectionSpec {
        let name = match purpose {
            SectionPurpose::Zeroed => return SectionSpec::new("__DATA,__bss", SectionKind::UninitializedData),
            SectionPurpose::Constants | SectionPurpose::VariableNotes => "__DATA,__const",
            SectionPurpose::Data => "__DATA,__data",
            SectionPurpose::Unlinked => "__LLVM,__offloading",
            SectionPurpose::Images(OffloadKind::Cuda, _) => "__NV_CUDA,__nv_fatbin",
            SectionPurpose::Images(OffloadKind::Hip, _) => "__HIP,__hip_fatbin",
            SectionPurpose::Images(..) => "__DATA,__offloading",
            SectionPurpose::Descriptor(OffloadKind::Cuda) => "__NV_CUDA,__fatbin",
            SectionPurpose::Descriptor(_) => "__HIP,__fatbin",
            SectionPurpose::ModuleIds => "__NV_CUDA,__nv_module_id",
        };
        SectionSpec::new(name, SectionKind::Data)
    }

    fn bounds(&self, out: &mut ObjectBuilder<'_>, _array: LinkerArray) -> Result<[SymbolId; 2]> {
        Ok([ENTRIES_START, ENTRIES_END].map(|name| out.symbol(name.as_bytes())))
    }

    fn finish(&self, out: &mut ObjectBuilder<'_>, plan: &ObjectPlan<'_>) -> Result<()> {
        // Mach-O's constructors have no priorities: the order of the objects decides.
        if let Some(constructor) = &plan.constructor {
            let flags = SectionFlags::MachO { flags: macho::S_MOD_INIT_FUNC_POINTERS.into(), reserved2: 0 };
            let function = out.symbol(constructor);
            out.add_pointer(SectionSpec::new("__DATA,__mod_init_func", SectionKind::Data).with_flags(flags), function)?;
        }
        for name in &plan.keep {
            let symbol = tentative(out, name);
            out.refer_to(symbol)?;
        }
        // The object names the oldest macOS for its CPU, so that no link is for an older system than this object.
        let (major, minor) = if out.machine.cpu == Cpu::X86_64 { (10, 9) } else { (11, 0) };
        let mut version = MachOBuildVersion::default();
        version.platform = macho::PLATFORM_MACOS;
        version.minos = macho::Version::new(major, minor, 0);
        out.object.set_macho_build_version(version);
        out.object.set_subsections_via_symbols();
        Ok(())
    }
}

/// Returns the symbol of this name as a tentative (common) definition, which yields to a real one. It stands in for a
/// reference that may stay unresolved, which Mach-O does not have.
fn tentative(out: &mut ObjectBuilder<'_>, name: &[u8]) -> SymbolId {
    let id = out.symbol(name);
    let symbol = out.object.symbol_mut(id);
    symbol.section = SymbolSection::Common;
    symbol.scope = SymbolScope::Linkage;
    symbol.size = 1;
    id
}
