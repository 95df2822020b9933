//! Writes a new host object, which is one for the CPU, as ELF, COFF or Mach-O. Its main use is the object that embeds
//! device code in a program and registers it with the runtime.
//!
//! An [`ObjectPlan`] lists the object's sections and symbols in terms of no format, and the `Machine` gives the CPU and
//! the format. An image is device code for one target. `Pieces` is output kept as a list of byte slices, to avoid
//! copies.

mod assembly;
mod builder;
mod coff;
mod elf;
mod macho;
mod plan;

use self::builder::{FormatRules, ObjectBuilder};
pub(crate) use self::{
    assembly::{POINTER_SIZE, assembly},
    macho::ENTRIES_START as MACHO_ENTRIES_START,
    plan::{
        LinkerArray, ObjectPlan, Placement, PointerTarget, Section, SectionItem, SectionPurpose, SymbolAlias, c_name,
    },
};
use crate::base::{
    Pieces, Result,
    machine::{Machine, ObjectFormat},
};

/// Writes the object. Images are borrowed from the plan, not copied.
pub(crate) fn object<'p>(plan: &'p ObjectPlan<'_>, machine: &Machine) -> Result<Pieces<'p>> {
    let format: &dyn FormatRules = match machine.format {
        ObjectFormat::Elf => &elf::Elf,
        ObjectFormat::Msvc | ObjectFormat::MinGw => &coff::Coff,
        ObjectFormat::MachO => &macho::MachO,
    };
    ObjectBuilder::new(format, machine)?.build(plan)
}
