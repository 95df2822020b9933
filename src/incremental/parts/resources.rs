//! Finds out an AMD function's *figures* (the registers and the stack that it uses), and tells a caller in another
//! part.
//!
//! LLVM keeps the figures of each function, with all that it calls, in symbols of the assembler such as
//! `NAME.num_vgpr`. Some assembly in the function's part writes their values into the object. LLVM also prints the
//! registers that the function preserves. A caller's part then gets a *stand-in*, a body that uses just as much, and
//! LLVM adds the figures up as it does in a whole link.
//!
//! A *part* is the code that one cached job of an incremental link compiles to an object. The *join* is the last link,
//! which makes the device image of all those objects. A *whole link* is the ordinary device link, which does LTO on the
//! whole program at once.

use std::fmt::Write;

use bstr::ByteSlice;
use foldhash::HashSet;

use crate::{
    base::{Cursor, Error, Result},
    format::{bitcode::StandIn, host::read},
};

/// The section with the figures. It has the flag `SHF_EXCLUDE`, so the join drops it.
const SECTION: &str = ".fatlink.figures";
/// The ends of the symbols' names, in the order of the fields of [`Figures`].
const FIGURE_SUFFIXES: [&str; 8] = [
    "num_vgpr",
    "num_agpr",
    "numbered_sgpr",
    "private_seg_size",
    "uses_vcc",
    "uses_flat_scratch",
    "has_dyn_sized_stack",
    "has_recursion",
];
/// The end of the name of one more symbol, which LLVM has had since release 22.
const NAMED_BARRIERS: &str = "num_named_barrier";
/// The bytes that LLVM adds to a stack frame, in case it has to spill a register to free it.
const SCAVENGING_SLOT_BYTES: u64 = 4;

/// The numbered registers that a stand-in can write: LLVM's name, the letter in assembly, and how many there are.
const REGISTER_FILES: [(&str, char, u64); 3] =
    [("vgpr", 'v', MOST_VECTOR_REGISTERS), ("agpr", 'a', 256), ("sgpr", 's', 106)];
/// The number of vector registers that a stand-in can name, from `v0` to `v255`.
const MOST_VECTOR_REGISTERS: u64 = 256;
/// The other registers that a stand-in can write.
const NAMED_REGISTERS: [&str; 5] = ["vcc_lo", "vcc_hi", "exec_lo", "exec_hi", "m0"];
/// The registers that code can change, and a stand-in cannot.
const SPECIAL_REGISTERS: [&str; 5] = ["mode", "flat_scr_lo", "flat_scr_hi", "xnack_mask_lo", "xnack_mask_hi"];
/// The number of the trap handler's registers, from `ttmp0` on. A stand-in cannot change those either.
const TRAP_REGISTERS: u32 = 16;

/// The numbers of registers that some code uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in super::super) struct RegisterCounts {
    pub(super) vector: u64,
    pub(super) accumulation: u64,
    pub(super) scalar: u64,
}

impl RegisterCounts {
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            vector: self.vector.max(other.vector),
            accumulation: self.accumulation.max(other.accumulation),
            scalar: self.scalar.max(other.scalar),
        }
    }

    /// The names of the highest registers. Code that uses these counts as using all below them.
    pub(super) fn highest(self) -> Vec<String> {
        let counts = [('v', self.vector), ('a', self.accumulation), ('s', self.scalar)];
        counts.into_iter().filter_map(|(letter, count)| Some(format!("{letter}{}", count.checked_sub(1)?))).collect()
    }
}

/// What a function uses, together with all that it calls directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Figures {
    pub(super) registers: RegisterCounts,
    /// The size of the stack in bytes, for one work-item.
    stack: u64,
    uses_vcc: bool,
    uses_flat_scratch: bool,
    has_dynamic_stack: bool,
    pub(super) named_barriers: u64,
}

/// The assembly that writes the figures of these functions into the object. It must follow their code.
pub(super) fn reporting_assembly(symbols: &[String]) -> String {
    let mut assembly = format!(".pushsection {SECTION},\"e\"\n");
    for symbol in symbols {
        // LLVM 23 makes these names private, as earlier releases do for some functions.
        let names = |figure: &str| [format!("\".L{symbol}.{figure}\""), format!("\"{symbol}.{figure}\"")];
        let required = FIGURE_SUFFIXES.map(|figure| (figure, ".error \"LLVM does not report a function's registers\""));
        for (figure, if_undefined) in required.into_iter().chain([(NAMED_BARRIERS, ".long 0")]) {
            let [private, public] = names(figure);
            let _ = writeln!(assembly, ".ifdef {private}\n.long {private}\n.else");
            let _ = writeln!(assembly, ".ifdef {public}\n.long {public}\n.else\n{if_undefined}\n.endif\n.endif");
        }
    }
    assembly + ".popsection\n"
}

/// Reads the figures of `count` functions that [`reporting_assembly`] has written into the object.
pub(super) fn read_reported_figures(object: &[u8], count: usize) -> Result<Vec<Figures>> {
    let section = read::sections_named(object, |name| name == SECTION)?.pop().map(|(_, bytes)| bytes);
    let mut answers = Cursor::new(section.ok_or_else(|| Error::damaged("LLVM has reported no registers"))?, SECTION);
    let mut figures = Vec::new();
    for _ in 0..count {
        let mut next = || answers.u32().map(u64::from);
        figures.push(Figures {
            registers: RegisterCounts { vector: next()?, accumulation: next()?, scalar: next()? },
            stack: next()?,
            uses_vcc: next()? != 0,
            uses_flat_scratch: next()? != 0,
            // Both `has_dyn_sized_stack` and `has_recursion` leave the stack without a fixed size.
            has_dynamic_stack: next()? | next()? != 0,
            named_barriers: next()?,
        });
    }
    Ok(figures)
}

/// The registers that a function preserves, from a listing with a line for each function.
pub(super) fn preserved_registers<'l>(listing: &'l [u8], symbol: &str) -> Option<HashSet<&'l str>> {
    let mut lines = listing.lines().filter_map(|line| line.to_str().ok()?.split_once('\t'));
    Some(lines.find(|&(function, _)| function == symbol)?.1.split_whitespace().collect())
}

/// A stand-in for a function, or `None` if the function uses something that a stand-in cannot.
pub(super) fn stand_in(figures: &Figures, preserved: &HashSet<&str>) -> Option<StandIn> {
    let keeps_special_registers = SPECIAL_REGISTERS.iter().all(|register| preserved.contains(register))
        && (0..TRAP_REGISTERS).all(|number| preserved.contains(&*format!("ttmp{number}")));
    // LLVM's listing of the preserved registers is cut off after `vgpr255`.
    let is_listed = figures.registers.vector <= MOST_VECTOR_REGISTERS;
    if figures.has_dynamic_stack || figures.named_barriers > 0 || !keeps_special_registers || !is_listed {
        return None;
    }
    let mut stand_in = StandIn { read: figures.registers.highest(), ..StandIn::default() };
    for (prefix, letter, count) in REGISTER_FILES {
        let written = (0..count).filter(|number| !preserved.contains(&*format!("{prefix}{number}")));
        stand_in.written.extend(written.map(|number| format!("{letter}{number}")));
    }
    let written = NAMED_REGISTERS.into_iter().filter(|register| !preserved.contains(register));
    stand_in.written.extend(written.map(str::to_owned));
    if !preserved.contains("scc") {
        stand_in.clobbered.push("scc".to_owned());
    }
    if figures.uses_vcc {
        stand_in.read.push("vcc_lo".to_owned());
    }
    if figures.uses_flat_scratch {
        stand_in.read.push("flat_scratch_lo".to_owned());
    }
    if figures.stack > 0 {
        let address_register =
            stand_in.written.iter().find(|name| name.starts_with('v') && !name.starts_with("vcc"))?;
        stand_in.array = Some((figures.stack.checked_sub(SCAVENGING_SLOT_BYTES)?, address_register.clone()));
    }
    Some(stand_in)
}
