//! Decodes Android's packed dynamic relocations, which lld writes for `--pack-dyn-relocs=android`. They are needed to
//! follow the pointers to device code in a linked file. A `Fixup` is a relocation's symbol and addend.
//!
//! After `APS2` come signed LEB128 numbers: the count, a first address, and then groups. A group has a size, flags,
//! the fields that its relocations share, and for each relocation the other fields. Addresses and addends are stored
//! as the step from the one before. The other packed form, `DT_RELR`, leaves each pointer in place and needs no reader.

use object::{Bytes, File, Object, ObjectSection, RelocationTarget, SectionFlags, SymbolIndex};

use super::fixup::Fixup;
use crate::base::Result;

const SHT_ANDROID_REL: u32 = 0x6000_0001;
const SHT_ANDROID_RELA: u32 = 0x6000_0002;

// These are the flags of a group, with the names that Android's loader gives them.
const RELOCATION_GROUPED_BY_INFO_FLAG: i64 = 1;
const RELOCATION_GROUPED_BY_OFFSET_DELTA_FLAG: i64 = 2;
const RELOCATION_GROUPED_BY_ADDEND_FLAG: i64 = 4;
const RELOCATION_GROUP_HAS_ADDEND_FLAG: i64 = 8;

/// Returns the addends of the packed relocations that name no symbol. Each is the address that a pointer leads to.
pub(crate) fn packed_addends(bytes: &[u8]) -> Result<Vec<u64>> {
    let mut addends = Vec::new();
    for_each_relocation(&File::parse(bytes)?, |_, fixup| {
        if let Fixup { target: RelocationTarget::Absolute, addend: Some(addend) } = fixup {
            addends.push(addend.cast_unsigned());
        }
    });
    Ok(addends)
}

/// Visits each relocation with its address, up to any damage.
pub(super) fn for_each_relocation(file: &File<'_>, mut visit: impl FnMut(u64, Fixup)) {
    let packed = file.sections().find_map(|section| match section.flags() {
        SectionFlags::Elf { sh_type, .. } if matches!(sh_type.0, SHT_ANDROID_REL | SHT_ANDROID_RELA) => {
            Some((section.data().ok()?.strip_prefix(b"APS2")?, sh_type.0 == SHT_ANDROID_RELA))
        }
        _ => None,
    });
    if let Some((bytes, has_addends)) = packed {
        decode(file, Bytes(bytes), has_addends, &mut visit);
    }
}

/// Decodes the numbers that follow `APS2`. Returns `None` at the first damage.
fn decode(file: &File<'_>, mut bytes: Bytes<'_>, has_addends: bool, visit: &mut impl FnMut(u64, Fixup)) -> Option<()> {
    let mut next = || bytes.read_sleb128().ok();
    // A group that shares every field takes no room, so a damaged count could be huge. The pointers do take room, so
    // the largest segment bounds their number.
    let largest_segment_size =
        file.segments().filter_map(|segment| Some(object::ObjectSegment::data(&segment).ok()?.len())).max()?;
    let mut relocations_left = usize::try_from(next()?).ok()?.min(largest_segment_size / 4);
    let mut address = next()?;
    let mut addend = 0_i64;
    while relocations_left > 0 {
        let size = usize::try_from(next()?).ok()?;
        let flags = next()?;
        relocations_left = relocations_left.checked_sub(size)?;
        let mut read_if_grouped = |wanted| if flags & wanted == wanted { next().map(Some) } else { Some(None) };
        let step = read_if_grouped(RELOCATION_GROUPED_BY_OFFSET_DELTA_FLAG)?;
        let info = read_if_grouped(RELOCATION_GROUPED_BY_INFO_FLAG)?;
        let addend_step = read_if_grouped(RELOCATION_GROUPED_BY_ADDEND_FLAG | RELOCATION_GROUP_HAS_ADDEND_FLAG)?;
        addend = addend.wrapping_add(addend_step.unwrap_or(0));
        for _ in 0..size {
            address = address.wrapping_add(step.or_else(&mut next)?);
            // `r_info` has the symbol's index above its low 32 bits in ELF64, and above its low 8 bits in ELF32.
            let symbol = info.or_else(&mut next)?.cast_unsigned() >> if file.is_64() { 32 } else { 8 };
            if flags & RELOCATION_GROUP_HAS_ADDEND_FLAG == 0 {
                addend = 0;
            } else if flags & RELOCATION_GROUPED_BY_ADDEND_FLAG == 0 {
                addend = addend.wrapping_add(next()?);
            }
            let target = match usize::try_from(symbol).ok()? {
                0 => RelocationTarget::Absolute,
                index => RelocationTarget::Symbol(SymbolIndex(index)),
            };
            visit(address.cast_unsigned(), Fixup { target, addend: has_addends.then_some(addend) });
        }
    }
    Some(())
}
