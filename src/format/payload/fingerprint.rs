//! A hash of a kernel's code that stays the same when only its neighbours change.
//!
//! Linked code holds the distances to the functions and variables that it uses, and PTX numbers its labels through the
//! whole file. Those are left out.

use std::borrow::Cow;

use bstr::ByteSlice;
use iced_x86::{Decoder, DecoderOptions, OpKind};
use object::elf::EM_X86_64;

use crate::base::{ImageFormat, machine::ElfCpu};

/// `s_getpc_b64` of gfx9, of gfx10, and from gfx11 on, without its register.
const GET_PC: [u32; 3] = [0xbe80_1c00, 0xbe80_1f00, 0xbe80_4700];
/// The two halves of a distance are added within this many words after it.
pub(super) const ADDITIONS_WITHIN: usize = 8;
const NUMBERED: [&str; 7] =
    ["$L__BB", "$L__tmp", "$L__func_begin", "$L__func_end", "__local_depot", "callseq ", "prototype_"];

pub(super) fn of(image: &[u8], format: ImageFormat, symbol: &str, code: &[u8]) -> Option<[u8; 16]> {
    let stable = match format {
        ImageFormat::Hsaco => amd(code).into(),
        ImageFormat::Ptx => ptx(symbol, code).into(),
        ImageFormat::Elf if ElfCpu::of(image)?.machine == EM_X86_64.0 => x86(code).into(),
        _ => Cow::Borrowed(code),
    };
    blake3::hash(&stable).as_bytes().first_chunk().copied()
}

pub(super) fn is_get_pc(word: u32) -> bool {
    const WITHOUT_REGISTER: u32 = 0xff80_ffff;
    GET_PC.contains(&(word & WITHOUT_REGISTER))
}

fn amd(code: &[u8]) -> Vec<u8> {
    let (mut stable, mut since_pc, mut halves, mut is_distance) = (code.to_vec(), 0, 0, false);
    for bytes in stable.as_chunks_mut().0 {
        let word = u32::from_le_bytes(*bytes);
        if std::mem::take(&mut is_distance) {
            (*bytes, halves) = ([0; 4], halves - 1);
        } else if is_get_pc(word) {
            (since_pc, halves) = (0, 2);
        } else {
            // A scalar addition, with or without a carry, whose second operand is the next word.
            is_distance = halves > 0 && since_pc < ADDITIONS_WITHIN && word & 0xfd80_ff00 == 0x8000_ff00;
        }
        since_pc += 1;
    }
    stable
}

fn x86(code: &[u8]) -> Vec<u8> {
    let (mut stable, mut decoder) = (code.to_vec(), Decoder::new(64, code, DecoderOptions::NONE));
    while decoder.can_decode() {
        let (start, instruction) = (decoder.position(), decoder.decode());
        let places = decoder.get_constant_offsets(&instruction);
        let leaves = instruction.op0_kind() == OpKind::NearBranch64 && instruction.near_branch64() >= code.len() as u64;
        let (offset, size) = match (instruction.is_ip_rel_memory_operand(), leaves) {
            (true, _) => (places.displacement_offset(), places.displacement_size()),
            (_, true) => (places.immediate_offset(), places.immediate_size()),
            _ => continue,
        };
        stable.iter_mut().skip(start + offset).take(size).for_each(|byte| *byte = 0);
    }
    stable
}

/// The kernel's own name may hold an ID of the build, and its parameters are named after it.
fn ptx(symbol: &str, text: &[u8]) -> Vec<u8> {
    NUMBERED.iter().fold(text.replace(symbol, ""), |text, label| {
        let unnumbered = text.split_str(label).map(|rest| rest.trim_start_with(|c| c.is_ascii_digit()));
        bstr::join(label, unnumbered)
    })
}
