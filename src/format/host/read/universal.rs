//! Picks the slice that a linker takes from Apple's universal file, which holds one file for each CPU.
//!
//! A slice is one of those files. fatlink reads the same slice as the linker will, to predict what the link loads.

use object::{
    macho::{FatArch32, FatArch64},
    read::macho::{FatArch, MachOFatFile},
};

use crate::base::machine::CPUS;

/// Returns the slice for the `architecture` that `-arch` names, or failing that a slice for the same CPU. Without a
/// known architecture it returns the first slice.
pub(crate) fn slice_for<'a>(bytes: &'a [u8], architecture: Option<&str>) -> Option<&'a [u8]> {
    fn pick<Slice: FatArch>(bytes: &[u8], wanted: Option<(u32, u32)>) -> Option<&[u8]> {
        let slices = MachOFatFile::<Slice>::parse(bytes).ok()?.arches();
        let Some((cpu, subtype)) = wanted else { return slices.first()?.data(bytes).ok() };
        let same_cpu = slices.iter().filter(|slice| slice.cputype().0 == cpu);
        // The key is false, and so least, for the slice whose subtype is the wanted one. Only the subtype's low byte is
        // compared, since its high bits are capability flags.
        same_cpu.min_by_key(|slice| slice.cpusubtype().0 & 0xff != subtype)?.data(bytes).ok()
    }
    let wanted = CPUS.iter().find_map(|cpu| {
        let cpu_type = cpu.macho?;
        let &(_, subtype) = cpu.apple_names.iter().find(|(name, _)| Some(*name) == architecture)?;
        Some((cpu_type, subtype))
    });
    pick::<FatArch32>(bytes, wanted).or_else(|| pick::<FatArch64>(bytes, wanted))
}
