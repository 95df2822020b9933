//! Gives the rules for writing an [`ObjectPlan`] as a COFF object, for MSVC and MinGW targets. The plan lists the
//! sections, symbols and constructor of a host object, such as the one that registers device code, in terms of no
//! object format. An offload entry is the record that clang leaves in a host object for a kernel or a device variable.
//!
//! The linker joins the sections whose names agree up to a `$`, sorted by what follows it. Compilers put their offload
//! entries in `NAME$OE`, so labels in `NAME$OA` and `NAME$OZ` enclose them.

use object::{BinaryFormat, SectionFlags, SectionKind, pe, write::SymbolId};

use super::{
    builder::{FormatRules, ObjectBuilder, POINTER_SIZE, SectionSpec},
    elf::Elf,
    plan::{LinkerArray, ObjectPlan, Placement, SectionPurpose},
};
use crate::base::{Result, machine::ObjectFormat};

pub(super) struct Coff;

impl FormatRules for Coff {
    fn binary_format(&self) -> BinaryFormat {
        BinaryFormat::Coff
    }

    /// Sizes and offsets have 32 bits, but Windows loads no program or DLL of 2 GiB or more.
    fn size_limit(&self) -> Option<usize> {
        Some((1 << 31) - 1)
    }

    fn section(&self, purpose: SectionPurpose) -> SectionSpec {
        match purpose {
            SectionPurpose::Constants | SectionPurpose::VariableNotes => {
                SectionSpec::new(".rdata", SectionKind::ReadOnlyData)
            }
            SectionPurpose::Data => SectionSpec::new(".data", SectionKind::Data),
            SectionPurpose::Zeroed => SectionSpec::new(".bss", SectionKind::UninitializedData),
            SectionPurpose::Unlinked => {
                SectionSpec::new(".llvm.offloading", SectionKind::Other).with_flags(SectionFlags::Coff {
                    characteristics: pe::IMAGE_SCN_LNK_REMOVE | pe::IMAGE_SCN_MEM_DISCARDABLE,
                })
            }
            SectionPurpose::Images(kind, _) => SectionSpec::new(
                Elf.section(SectionPurpose::Images(kind, Placement::Usual)).name,
                SectionKind::ReadOnlyData,
            ),
            SectionPurpose::Descriptor(_) | SectionPurpose::ModuleIds => {
                SectionSpec::new(Elf.section(purpose).name, SectionKind::ReadOnlyData)
            }
        }
    }

    /// Defines the labels at the two ends of an array of entries. They are local, so that two objects that fatlink has
    /// written can be linked together. Each lies beside a zeroed record, because `/OPT:REF` drops an empty section and
    /// its label with it.
    fn bounds(&self, out: &mut ObjectBuilder<'_>, array: LinkerArray) -> Result<[SymbolId; 2]> {
        let [start, stop] = array.bounds();
        Ok([(start, "OA", array.record_size), (stop, "OZ", 0)].map(|(label, suffix, offset)| {
            let id = out.add_section(SectionSpec::new(format!("{}${suffix}", array.name), SectionKind::ReadOnlyData));
            out.object.set_section_data(id, vec![0; array.record_size], POINTER_SIZE as u64);
            out.define(label.as_bytes(), id, offset)
        }))
    }

    fn finish(&self, out: &mut ObjectBuilder<'_>, plan: &ObjectPlan<'_>) -> Result<()> {
        // Only GNU ld garbage-collects a section that is no COMDAT. It does not follow a reference to a weak symbol,
        // but only one to the plain symbol `.weak.*` that stands behind it.
        if out.machine.format == ObjectFormat::MinGw {
            for name in plan.keep.iter().filter(|name| name.starts_with(b".weak.")) {
                let symbol = out.symbol(name);
                out.refer_to(symbol)?;
            }
        }
        let Some(constructor) = &plan.constructor else { return Ok(()) };
        // Both names mean priority 101, as MinGW's and MSVC's start-up code spell it.
        let spec = if out.machine.format == ObjectFormat::MinGw {
            SectionSpec::new(".ctors.65434", SectionKind::Data)
        } else {
            SectionSpec::new(".CRT$XCA00101", SectionKind::ReadOnlyData)
        };
        let function = out.symbol(constructor);
        out.add_pointer(spec, function).map(drop)
    }
}
