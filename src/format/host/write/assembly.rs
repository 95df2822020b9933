//! Writes an [`ObjectPlan`] as assembly directives for ELF.
//!
//! The directives hold no instruction, and leave the byte order and the size of a pointer to the assembler, so they
//! suit any CPU.
//!
//! The plan lists the sections, symbols and constructor of a host object, such as the one that registers device code,
//! in terms of no object format. This file serves a CPU for which fatlink cannot write the object itself. The plan's
//! arrays are sections that the linker joins from all objects, and their bounds are `__start_NAME` and `__stop_NAME`.

use object::{SectionFlags, SectionKind, elf};

use super::{
    builder::{FormatRules, SectionSpec},
    elf::{CONSTRUCTOR_SECTION, Elf},
    plan::{ObjectPlan, PointerTarget, SectionItem},
};
use crate::base::{Error, Result};

/// The assembler symbol for the size of a pointer. The caller must set it before the first directive.
pub(crate) const POINTER_SIZE: &str = ".Lpointer_size";

#[derive(Default)]
pub(crate) struct Assembly<'p> {
    /// The directives, which hold no backslash and no control character.
    pub(crate) lines: Vec<String>,
    /// The name and the content of each file that the directives include from the current folder.
    pub(crate) files: Vec<(String, &'p [u8])>,
}

/// Writes the plan without its code, which the caller must define in the same assembly file.
pub(crate) fn assembly<'p>(plan: &'p ObjectPlan<'_>) -> Result<Assembly<'p>> {
    let mut out = Assembly::default();
    for section in &plan.sections {
        out.push_section(&Elf.section(section.purpose), section.alignment);
        section.items.iter().try_for_each(|item| out.item(item))?;
        out.line(".popsection");
    }
    for alias in &plan.aliases {
        let name = quoted(&alias.name)?;
        let target = quoted(&alias.target)?;
        out.lines.extend([format!(".globl {name}"), format!(".hidden {name}"), format!(".set {name}, {target}")]);
    }
    let mut kept = Vec::new();
    // An empty part of each array makes the linker define the array's bounds even if no input has a record.
    for array in plan.arrays() {
        let label = format!("fatlink_empty_{}", array.name);
        out.push_section(&SectionSpec::new(array.name, SectionKind::ReadOnlyData), 4);
        out.lines.extend([format!("{label}:"), ".popsection".into()]);
        out.lines.extend(array.bounds().map(|bound| format!(".hidden {bound}")));
        kept.push(label);
    }
    for symbol in &plan.keep {
        let name = quoted(symbol)?;
        out.lines.extend([format!(".weak {name}"), format!(".hidden {name}")]);
        kept.push(name);
    }
    // Not every assembler has a relocation that changes nothing, so real pointers behind the tables keep these symbols
    // alive.
    out.push_section(&Elf.section(super::SectionPurpose::Constants), 8);
    out.lines.extend(kept.iter().map(|name| format!(".dc.a {name}")));
    out.line(".popsection");
    if let Some(constructor) = &plan.constructor {
        out.line(format!(".pushsection {CONSTRUCTOR_SECTION},\"aw\",%init_array"));
        out.pointer_sized(&quoted(constructor)?);
        out.line(".popsection");
    }
    Ok(out)
}

impl<'p> Assembly<'p> {
    fn line(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    /// Starts a section, which the caller ends with `.popsection`.
    fn push_section(&mut self, spec: &SectionSpec, alignment: u64) {
        let (flags, section_type) = match (spec.kind, spec.flags) {
            (_, SectionFlags::Elf { sh_type, .. }) if sh_type != elf::SHT_PROGBITS => {
                ("a", format!("{:#x}", sh_type.0))
            }
            (SectionKind::UninitializedData, _) => ("aw", "nobits".into()),
            (SectionKind::ReadOnlyData, _) => ("a", "progbits".into()),
            _ => ("aw", "progbits".into()),
        };
        self.line(format!(".pushsection {},\"{flags}\",%{section_type}", spec.name));
        self.line(format!(".balign {alignment}"));
    }

    /// Adds an aligned value of a pointer's size.
    fn pointer_sized(&mut self, value: &str) {
        self.lines.extend([format!(".balign {POINTER_SIZE}"), format!(".dc.a {value}")]);
    }

    fn item(&mut self, item: &'p SectionItem<'_>) -> Result<()> {
        match item {
            SectionItem::Label(name) => self.line(format!("{}:", quoted(name)?)),
            SectionItem::Bytes(pieces) => {
                for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
                    let name = format!("piece{}.bin", self.files.len());
                    self.line(format!(".incbin \"{name}\""));
                    self.files.push((name, piece));
                }
            }
            SectionItem::U32(value) => self.line(format!(".4byte {value}")),
            SectionItem::Word(value) => self.pointer_sized(&value.to_string()),
            SectionItem::ZeroWords(count) => self.line(format!(".zero {count} * {POINTER_SIZE}")),
            SectionItem::Pointer(PointerTarget::Symbol(name, offset)) => {
                self.pointer_sized(&format!("{} + {offset}", quoted(name)?))
            }
            SectionItem::Pointer(PointerTarget::Start(array)) => self.pointer_sized(&array.bounds()[0]),
            SectionItem::Pointer(PointerTarget::End(array)) => self.pointer_sized(&array.bounds()[1]),
        }
        Ok(())
    }
}

/// Returns the symbol in quotes. Some names come from inputs, so a name that could end its quotes is refused.
fn quoted(symbol: &[u8]) -> Result<String> {
    match str::from_utf8(symbol) {
        Ok(name) if !name.contains(|c: char| c.is_control() || c == '"' || c == '\\') => Ok(format!("\"{name}\"")),
        _ => Err(Error::unsupported(format!("the symbol `{}` cannot be written in assembly", symbol.escape_ascii()))),
    }
}
