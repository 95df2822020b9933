//! The header of nvcc's LTO-IR, as `nvcc -ltoir` writes it. The code after the header is scrambled.
//!
//! The header gives the offset of a list of fields. Each is a tag and a value of 16 bits, and the tag 0 ends the list.

use crate::base::target::{Sm, Suffix};

/// Where the header stores the offset of the list of fields.
const FIELDS_OFFSET_AT: usize = 12;
/// A field with this value has its real value in the 32 bits that follow.
const LONG_VALUE: u16 = 0xffff;
const END: u16 = 0;
/// The tag of the field that holds ten times the GPU's number.
const ARCHITECTURE: u16 = 1;
/// The tag of the field that is 1 for a target such as `sm_90a`.
const IS_SPECIFIC: u16 = 0x20;

/// Returns the GPU that the LTO-IR is for.
pub(super) fn sm(image: &[u8]) -> Option<Sm> {
    let words_from = |offset: usize| {
        let words = image.get(offset..).unwrap_or_default().as_chunks().0;
        words.iter().map(|word| u16::from_le_bytes(*word))
    };
    let mut words = words_from(words_from(FIELDS_OFFSET_AT).next()?.into());
    let mut number = None;
    let mut suffix = Suffix::None;
    loop {
        match (words.next()?, words.next()?) {
            (END, _) => return Some(Sm { number: number?, suffix }),
            // A long value is skipped, since no field that is read here has one.
            (_, LONG_VALUE) => _ = words.nth(1)?,
            (ARCHITECTURE, value) => number = Some((value / 10).into()),
            (IS_SPECIFIC, 1) => suffix = Suffix::Specific,
            _ => {}
        }
    }
}
