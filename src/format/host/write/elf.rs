//! Gives the rules for writing an [`ObjectPlan`] as an ELF object. The plan lists the sections, symbols and constructor
//! of a host object, such as the one that registers device code, in terms of no object format.
//!
//! The linker joins the sections of one name, and defines `__start_NAME` and `__stop_NAME` if the name is a C
//! identifier and such a section exists. A reference to those two does not reliably protect the section from
//! `--gc-sections`, so the constructor's slot, which is always kept, refers to every record with a relocation that
//! changes no byte.
//!
//! The records are clang's offload entries, one for each kernel and device variable. An array is the section of them
//! that the linker joins, and its bounds are the two symbols above. The constructor's slot is its pointer in
//! `.init_array`.

use object::{
    BinaryFormat, FileFlags, RelocationFlags, SectionFlags, SectionKind, SymbolScope, elf,
    write::{Relocation, SectionId, SymbolId},
};

use super::{
    builder::{FormatRules, ObjectBuilder, POINTER_SIZE, SectionSpec, failed},
    plan::{LinkerArray, ObjectPlan, Placement, SectionPurpose},
};
use crate::{
    base::{OffloadKind, Result, machine::Cpu},
    format::host::{SHF_X86_64_LARGE, SHT_LLVM_OFFLOADING, variable_record},
};

/// The section of constructors with priority 101, which is the earliest that is not reserved for the system.
pub(super) const CONSTRUCTOR_SECTION: &str = ".init_array.101";

pub(super) struct Elf;

impl FormatRules for Elf {
    fn binary_format(&self) -> BinaryFormat {
        BinaryFormat::Elf
    }

    fn size_limit(&self) -> Option<usize> {
        None
    }

    fn section(&self, purpose: SectionPurpose) -> SectionSpec {
        let flagged = |name: &str, sh_type, sh_flags| {
            SectionSpec::new(name, SectionKind::ReadOnlyData).with_flags(SectionFlags::Elf { sh_type, sh_flags })
        };
        match purpose {
            SectionPurpose::Constants => SectionSpec::new(".data.rel.ro", SectionKind::ReadOnlyDataWithRel),
            SectionPurpose::Data => SectionSpec::new(".data", SectionKind::Data),
            SectionPurpose::Zeroed => SectionSpec::new(".bss", SectionKind::UninitializedData),
            SectionPurpose::Unlinked => flagged(".llvm.offloading", SHT_LLVM_OFFLOADING, elf::SHF_EXCLUDE),
            // GNU ld goes by the name and lld by the flags. lld would put read-only large data first, where it
            // pushes the code of a position-dependent program past 2 GiB.
            SectionPurpose::Images(_, Placement::Far) => {
                flagged(".ldata", elf::SHT_PROGBITS, elf::SHF_ALLOC | elf::SHF_WRITE | SHF_X86_64_LARGE)
            }
            SectionPurpose::Images(OffloadKind::Cuda, _) => SectionSpec::new(".nv_fatbin", SectionKind::ReadOnlyData),
            SectionPurpose::Images(OffloadKind::Hip, _) => SectionSpec::new(".hip_fatbin", SectionKind::ReadOnlyData),
            SectionPurpose::Images(_, Placement::Usual) => {
                flagged(".llvm.offloading", SHT_LLVM_OFFLOADING, elf::SHF_ALLOC)
            }
            SectionPurpose::Images(_, Placement::Relocatable) => {
                SectionSpec::new(".llvm.offloading.relocatable", SectionKind::ReadOnlyData)
            }
            SectionPurpose::Descriptor(OffloadKind::Cuda) => SectionSpec::new(".nvFatBinSegment", SectionKind::Data),
            SectionPurpose::Descriptor(_) => SectionSpec::new(".hipFatBinSegment", SectionKind::Data),
            SectionPurpose::ModuleIds => SectionSpec::new("__nv_module_id", SectionKind::ReadOnlyData),
            SectionPurpose::VariableNotes => flagged(variable_record::SECTION, elf::SHT_NOTE, elf::SHF_ALLOC),
        }
    }

    fn bounds(&self, out: &mut ObjectBuilder<'_>, array: LinkerArray) -> Result<[SymbolId; 2]> {
        Ok(array.bounds().map(|name| hidden(out, name.as_bytes())))
    }

    fn finish(&self, out: &mut ObjectBuilder<'_>, plan: &ObjectPlan<'_>) -> Result<()> {
        if let Some(constructor) = &plan.constructor {
            let flags = SectionFlags::Elf { sh_type: elf::SHT_INIT_ARRAY, sh_flags: elf::SHF_ALLOC | elf::SHF_WRITE };
            let function = out.symbol(constructor);
            let spec = SectionSpec::new(CONSTRUCTOR_SECTION, SectionKind::Data).with_flags(flags);
            let slot = out.add_pointer(spec, function)?;
            keep_alive(out, plan, slot)?;
        }
        mark_file(out);
        Ok(())
    }
}

/// Returns the symbol of this name, with hidden visibility.
fn hidden(out: &mut ObjectBuilder<'_>, name: &[u8]) -> SymbolId {
    let id = out.symbol(name);
    out.object.symbol_mut(id).scope = SymbolScope::Linkage;
    id
}

/// Makes the section `root` refer to all that garbage collection must spare.
fn keep_alive(out: &mut ObjectBuilder<'_>, plan: &ObjectPlan<'_>, root: SectionId) -> Result<()> {
    let mut kept = Vec::new();
    for array in plan.arrays() {
        // An empty part of our own makes the linker define the bounds when no input has a record. It is
        // read-only, because mold 1.10 keeps read-only and writable parts apart and takes the bounds of the latter.
        let empty = out.add_section(SectionSpec::new(array.name, SectionKind::ReadOnlyData));
        out.object.set_section_data(empty, Vec::new(), POINTER_SIZE as u64);
        kept.push(out.object.section_symbol(empty));
    }
    for name in &plan.keep {
        let id = hidden(out, name);
        out.object.symbol_mut(id).weak = true;
        kept.push(id);
    }
    // Type 0 is R_*_NONE on every CPU.
    let flags = RelocationFlags::Elf { r_type: elf::RelocationType(0) };
    let refer = |symbol| out.object.add_relocation(root, Relocation { offset: 0, symbol, addend: 0, flags });
    kept.into_iter().try_for_each(refer).map_err(failed)
}

/// Sets `e_flags`, and declares a stack that is not executable and the CPU's protections of control flow. A program has
/// a protection only if all its objects declare it, and the plan's code is fit for all of them.
fn mark_file(out: &mut ObjectBuilder<'_>) {
    // The first two are bits of the GNU property for x86-64 and for AArch64. The other two are values of `e_flags`.
    const IBT_AND_SHSTK: u32 = 0b11;
    const BTI_PAC_AND_GCS: u32 = 0b111;
    const PPC64_ELF_V2: u32 = 2;
    const RISCV_COMPRESSED_AND_DOUBLE: u32 = 5;
    let (protection, usual_flags) = match out.machine.cpu {
        Cpu::X86_64 => (Some((elf::GNU_PROPERTY_X86_FEATURE_1_AND, IBT_AND_SHSTK)), 0),
        Cpu::Aarch64 => (Some((elf::GNU_PROPERTY_AARCH64_FEATURE_1_AND, BTI_PAC_AND_GCS)), 0),
        Cpu::Ppc64Le => (None, PPC64_ELF_V2),
        Cpu::Riscv64 | Cpu::Other => (None, RISCV_COMPRESSED_AND_DOUBLE),
    };
    if let Some((property, bits)) = protection {
        out.object.add_elf_gnu_property_u32(property, bits);
    }
    out.add_section(SectionSpec::new(".note.GNU-stack", SectionKind::Other));
    let e_flags = elf::FileFlags(out.machine.elf_flags.unwrap_or(usual_flags));
    out.object.flags = FileFlags::Elf { os_abi: elf::ELFOSABI_NONE, abi_version: 0, e_flags };
}
