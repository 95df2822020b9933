//! Replaces a string in an object file by another of the same length, without parsing the file.
//!
//! A native object holds its strings as bytes. Bitcode holds its symbols as bytes too, but packs each constant string
//! into a stream of bits, at any position and with six, seven or eight bits to a character.
//!
//! `regions.rs` calls [`replace_text`] to rename OpenMP kernels in an object's host code and embedded device code at
//! once.

use memchr::memmem;

/// The characters of LLVM's `Char6` encoding, in the order of their codes.
const CHAR6_ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._";
const BITS_PER_BYTE: usize = 8;

/// Replaces each occurrence of `old` in `file` by `new`, which has the same length. `old` must be long enough never to
/// occur by chance. With `has_bitcode`, strings that are packed into bits are replaced too.
pub(super) fn replace_text(file: &mut [u8], old: &[u8], new: &[u8], has_bitcode: bool) {
    let widths: &[usize] = if has_bitcode { &[6, 7, 8] } else { &[8] };
    let shifts = if has_bitcode { 0..BITS_PER_BYTE } else { 0..1 };
    for &width in widths {
        let Some((old, new)) = bits_of(old, width).zip(bits_of(new, width)) else { continue };
        for shift in shifts.clone() {
            replace_bits(file, &old, &new, shift);
        }
    }
}

/// The bits of `text` as bitcode stores them, with `width` bits to a character and the lowest bit first. The result is
/// `None` if a character cannot be stored in that width.
fn bits_of(text: &[u8], width: usize) -> Option<Vec<bool>> {
    let mut bits = Vec::new();
    for &character in text {
        let code = match width {
            6 => CHAR6_ALPHABET.iter().position(|&known| known == character)?,
            _ => Some(usize::from(character)).filter(|code| code >> width == 0)?,
        };
        bits.extend((0..width).map(|bit| code >> bit & 1 == 1));
    }
    Some(bits)
}

/// Replaces each occurrence of the bits `old` that starts `lead` bits before a byte boundary. A fast search for the
/// whole bytes of `old` finds the candidates, which are then compared bit by bit.
fn replace_bits(file: &mut [u8], old: &[bool], new: &[bool], lead: usize) {
    let as_byte = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
    let whole_bytes: Vec<u8> = old[lead..].chunks_exact(BITS_PER_BYTE).map(as_byte).collect();
    let starts: Vec<usize> =
        memmem::find_iter(file, &whole_bytes).filter_map(|at| (at * BITS_PER_BYTE).checked_sub(lead)).collect();
    for start in starts {
        let bit_at = |at: usize| file.get(at / BITS_PER_BYTE).map(|byte| byte >> (at % BITS_PER_BYTE) & 1 == 1);
        if (start..).zip(old).all(|(at, &bit)| bit_at(at) == Some(bit)) {
            for (at, &bit) in (start..).zip(new) {
                let byte = &mut file[at / BITS_PER_BYTE];
                let position = at % BITS_PER_BYTE;
                *byte = (*byte & !(1 << position)) | (u8::from(bit) << position);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bits of `text`, with `shift` set bits before them and some more after them.
    fn packed(text: &str, width: usize, shift: usize) -> Vec<u8> {
        let bits = [vec![true; shift], bits_of(text.as_bytes(), width).unwrap(), vec![true; 9]].concat();
        bits.chunks(BITS_PER_BYTE)
            .map(|bits| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit)))
            .collect()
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
