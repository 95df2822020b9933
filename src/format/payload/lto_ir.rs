//! Reads the target GPU from the header of LTO-IR, nvcc's intermediate code for link-time optimisation, as
//! `nvcc -ltoir` writes it. The code after the header is scrambled.
//!
//! The header gives the offset of a list of fields. Each is a tag and a value of 16 bits, and the tag 0 ends the list.

use crate::base::target::{Sm, Suffix};

/// Where the header stores the offset of the list of fields.
const FIELDS_OFFSET_AT: usize = 12;
/// A field with this value has its real value in the 32 bits that follow.
const LONG_VALUE: u16 = 0xffff;
const TAG_END: u16 = 0;
/// The tag of the field that holds ten times the GPU's number.
const TAG_ARCHITECTURE: u16 = 1;
/// The tag of the field that is 1 for a target such as `sm_90a`.
const TAG_IS_SPECIFIC: u16 = 0x20;

/// Returns the GPU that the LTO-IR is for.
pub(super) fn sm(image: &[u8]) -> Option<Sm> {
    let u16s_from = |offset: usize| {
        let u16s = image.get(offset..).unwrap_or_default().as_chunks().0;
        u16s.iter().map(|bytes| u16::from_le_bytes(*bytes))
    };
    let mut u16s = u16s_from(u16s_from(FIELDS_OFFSET_AT).next()?.into());
    let mut number = None;
    let mut suffix = Suffix::None;
    loop {
        match (u16s.next()?, u16s.next()?) {
            (TAG_END, _) => return Some(Sm { number: number?, suffix }),
            // A long value is skipped, since no field that is read here has one.
            (_, LONG_VALUE) => _ = u16s.nth(1)?,
            (TAG_ARCHITECTURE, value) => number = Some((value / 10).into()),
            (TAG_IS_SPECIFIC, 1) => suffix = Suffix::Specific,
            _ => {}
        }
    }
}
