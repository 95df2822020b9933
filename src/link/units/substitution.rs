//! Replacing a text in an object by another of the same length.
//!
//! A native object holds its texts as bytes. Bitcode holds its symbols as bytes too, but packs each constant string into a
//! stream of bits, at any position and with six, seven or eight bits to a character.

use memchr::memmem;

/// The characters that bitcode can store in six bits, in the order of their codes.
const SIX_BIT_CHARACTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._";
const BYTE: usize = 8;

/// Replaces each occurrence of `old`, which must be long enough never to occur by chance.
pub(super) fn replace_text(file: &mut [u8], old: &[u8], new: &[u8], has_bitcode: bool) {
    let (widths, shifts): (&[usize], _) = if has_bitcode { (&[6, 7, 8], 0..BYTE) } else { (&[8], 0..1) };
    for &width in widths {
        let Some((old, new)) = bits_of(old, width).zip(bits_of(new, width)) else { continue };
        for shift in shifts.clone() {
            replace_bits(file, &old, &new, shift);
        }
    }
}

/// The text as bitcode stores it, lowest bit first. `None` if a character does not fit the width.
fn bits_of(text: &[u8], width: usize) -> Option<Vec<bool>> {
    let mut bits = Vec::new();
    for &character in text {
        let code = match width {
            6 => SIX_BIT_CHARACTERS.iter().position(|&known| known == character)?,
            _ => Some(usize::from(character)).filter(|code| code >> width == 0)?,
        };
        bits.extend((0..width).map(|bit| code >> bit & 1 == 1));
    }
    Some(bits)
}

/// Replaces the occurrences that have `lead` bits before their first whole byte.
fn replace_bits(file: &mut [u8], old: &[bool], new: &[bool], lead: usize) {
    let as_byte = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
    let whole_bytes: Vec<u8> = old[lead..].chunks_exact(BYTE).map(as_byte).collect();
    let starts: Vec<usize> =
        memmem::find_iter(file, &whole_bytes).filter_map(|at| (at * BYTE).checked_sub(lead)).collect();
    for start in starts {
        let bit_at = |at: usize| file.get(at / BYTE).map(|byte| byte >> (at % BYTE) & 1 == 1);
        if (start..).zip(old).all(|(at, &bit)| bit_at(at) == Some(bit)) {
            for (at, &bit) in (start..).zip(new) {
                file[at / BYTE] = file[at / BYTE] & !(1 << (at % BYTE)) | u8::from(bit) << (at % BYTE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text between some set bits.
    fn packed(text: &str, width: usize, shift: usize) -> Vec<u8> {
        let bits = [vec![true; shift], bits_of(text.as_bytes(), width).unwrap(), vec![true; 9]].concat();
        bits.chunks(BYTE).map(|bits| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit))).collect()
    }

    #[test]
    fn a_text_is_replaced_at_every_width_and_position() {
        for width in 6..=8 {
            for shift in 0..17 {
                let mut file = packed("region_12ab_f_l7", width, shift);
                replace_text(&mut file, b"region_12ab_f_l", b"region_wxyz_f_l", true);
                assert_eq!(file, packed("region_wxyz_f_l7", width, shift), "{width} {shift}");
            }
        }
    }
}
