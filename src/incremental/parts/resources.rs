//! What an AMD function uses of the GPU, and how a caller in another part is told.
//!
//! LLVM keeps the registers and the stack of each function, with all that it calls, in symbols of the assembler. Some
//! assembly in the function's part writes their values into the object. The registers that a function overwrites are
//! printed by LLVM. A caller's part then gets a stand-in that uses just as much, and LLVM adds the figures up as it does in
//! a whole link.

use std::fmt::Write;

use bstr::ByteSlice;

use crate::{
    base::{Cursor, Error, Result},
    format::{bitcode::StandIn, host::read},
};

/// The section with the figures. Its flag makes the join drop it.
const SECTION: &str = ".fatlink.figures";
/// The ends of the symbols' names, in the order of the fields of [`Figures`].
const SYMBOLS: [&str; 8] = [
    "num_vgpr",
    "num_agpr",
    "numbered_sgpr",
    "private_seg_size",
    "uses_vcc",
    "uses_flat_scratch",
    "has_dyn_sized_stack",
    "has_recursion",
];
/// LLVM has this symbol since release 22.
const NAMED_BARRIERS: &str = "num_named_barrier";
/// LLVM adds a word to a frame, in case it has to free a register.
const SPARE_WORD: u64 = 4;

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
    stack: u64,
    uses_vcc: bool,
    uses_flat_scratch: bool,
    has_dynamic_stack: bool,
    pub(super) named_barriers: u64,
}

/// The assembly that writes the figures of these functions into the object. It must follow their code.
pub(super) fn question(symbols: &[String]) -> String {
    let mut assembly = format!(".pushsection {SECTION},\"e\"\n");
    for symbol in symbols {
        // LLVM 23 makes these names private, as earlier releases do for some functions.
        let names = |figure: &str| [format!("\".L{symbol}.{figure}\""), format!("\"{symbol}.{figure}\"")];
        let lacking = SYMBOLS.map(|figure| (figure, ".error \"LLVM does not report a function's registers\""));
        for (figure, otherwise) in lacking.into_iter().chain([(NAMED_BARRIERS, ".long 0")]) {
            let [private, public] = names(figure);
            let _ = writeln!(assembly, ".ifdef {private}\n.long {private}\n.else");
            let _ = writeln!(assembly, ".ifdef {public}\n.long {public}\n.else\n{otherwise}\n.endif\n.endif");
        }
    }
    assembly + ".popsection\n"
}

/// Reads the answers to a [`question`] about `count` functions.
pub(super) fn answers(object: &[u8], count: usize) -> Result<Vec<Figures>> {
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
            has_dynamic_stack: next()? | next()? != 0,
            named_barriers: next()?,
        });
    }
    Ok(figures)
}

/// The registers that a function overwrites, from a listing with a line for each function.
pub(super) fn overwritten_registers<'l>(listing: &'l [u8], symbol: &str) -> Option<Vec<&'l str>> {
    let mut lines = listing.lines().filter_map(|line| line.to_str().ok()?.split_once('\t'));
    Some(lines.find(|&(function, _)| function == symbol)?.1.split_whitespace().collect())
}

/// A stand-in for a function, or `None` if the function uses something that a stand-in cannot.
pub(super) fn stand_in(figures: &Figures, overwritten: &[&str]) -> Option<StandIn> {
    if figures.has_dynamic_stack || figures.named_barriers > 0 {
        return None;
    }
    let mut stand_in = StandIn { read: figures.registers.highest(), ..StandIn::default() };
    for &register in overwritten {
        let numbered = [("vgpr", 'v'), ("agpr", 'a'), ("sgpr", 's')].into_iter().find_map(|(prefix, letter)| {
            Some(format!("{letter}{}", register.strip_prefix(prefix)?.parse::<u32>().ok()?))
        });
        match (register, numbered) {
            (_, Some(name)) => stand_in.written.push(name),
            ("vcc_lo" | "vcc_hi" | "exec_lo" | "exec_hi" | "m0", _) => stand_in.written.push(register.to_owned()),
            // Their halves are listed too.
            ("vcc" | "exec", _) => {}
            // This register discards what is written to it.
            ("sgpr_null" | "sgpr_null_hi" | "sgpr_null64", _) => {}
            ("scc", _) => stand_in.clobbered.push(register.to_owned()),
            _ => return None,
        }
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
        stand_in.array = Some((figures.stack.checked_sub(SPARE_WORD)?, address_register.clone()));
    }
    Some(stand_in)
}
