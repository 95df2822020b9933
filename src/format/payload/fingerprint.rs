//! Hashes a kernel's code so that the hash stays the same when only the other functions of its image change. The image
//! is the cubin, AMD code object (`Hsaco`), PTX or CPU library that holds the kernel. `fatlink diff` compares these
//! hashes. A distance is a PC-relative offset, and a word of AMD's code has 32 bits.
//!
//! Linked code holds the distances to the functions and variables that it uses, and PTX numbers its labels through the
//! whole file. The hash leaves out those distances and numbers.

use std::borrow::Cow;

use bstr::ByteSlice;
use iced_x86::{Decoder, DecoderOptions, OpKind};
use object::elf::EM_X86_64;

use crate::base::{ImageFormat, machine::ElfCpu};

/// The encodings of AMD's `s_getpc_b64` on gfx9, on gfx10 and from gfx11 on, without the register.
const GET_PC: [u32; 3] = [0xbe80_1c00, 0xbe80_1f00, 0xbe80_4700];
/// Code adds the two halves of a distance within this many words after an `s_getpc_b64`.
pub(super) const ADDITIONS_WITHIN: usize = 8;
/// The prefixes of the names in PTX that end in a running number.
const NUMBERED_PREFIXES: [&str; 7] =
    ["$L__BB", "$L__tmp", "$L__func_begin", "$L__func_end", "__local_depot", "callseq ", "prototype_"];

/// Hashes the `code` of the function `symbol` in `image`.
pub(super) fn of(image: &[u8], format: ImageFormat, symbol: &str, code: &[u8]) -> Option<[u8; 16]> {
    let normalized = match format {
        ImageFormat::Hsaco => amd_without_distances(code).into(),
        ImageFormat::Ptx => ptx_without_numbers(symbol, code).into(),
        ImageFormat::Elf if ElfCpu::of(image)?.machine == EM_X86_64.0 => x86_without_distances(code).into(),
        _ => Cow::Borrowed(code),
    };
    blake3::hash(&normalized).as_bytes().first_chunk().copied()
}

pub(super) fn is_get_pc(word: u32) -> bool {
    const WITHOUT_REGISTER: u32 = 0xff80_ffff;
    GET_PC.contains(&(word & WITHOUT_REGISTER))
}

/// Returns AMD's code with zeros for the literals that it adds to the result of `s_getpc_b64`.
fn amd_without_distances(code: &[u8]) -> Vec<u8> {
    // These match a scalar addition, with or without a carry, whose second operand is the next word.
    const ADD_LITERAL_MASK: u32 = 0xfd80_ff00;
    const ADD_LITERAL: u32 = 0x8000_ff00;
    let mut normalized = code.to_vec();
    let mut words_since_get_pc = 0;
    let mut halves_left = 0;
    let mut next_is_distance = false;
    for bytes in normalized.as_chunks_mut().0 {
        let word = u32::from_le_bytes(*bytes);
        if next_is_distance {
            *bytes = [0; 4];
            halves_left -= 1;
            next_is_distance = false;
        } else if is_get_pc(word) {
            words_since_get_pc = 0;
            halves_left = 2;
        } else {
            next_is_distance =
                halves_left > 0 && words_since_get_pc < ADDITIONS_WITHIN && word & ADD_LITERAL_MASK == ADD_LITERAL;
        }
        words_since_get_pc += 1;
    }
    normalized
}

/// Returns x86-64 code with zeros for its distances to data, and for its branches out of the function.
fn x86_without_distances(code: &[u8]) -> Vec<u8> {
    let mut normalized = code.to_vec();
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    while decoder.can_decode() {
        let start = decoder.position();
        let instruction = decoder.decode();
        let operand_offsets = decoder.get_constant_offsets(&instruction);
        let leaves_function =
            instruction.op0_kind() == OpKind::NearBranch64 && instruction.near_branch64() >= code.len() as u64;
        let (offset, size) = match (instruction.is_ip_rel_memory_operand(), leaves_function) {
            (true, _) => (operand_offsets.displacement_offset(), operand_offsets.displacement_size()),
            (_, true) => (operand_offsets.immediate_offset(), operand_offsets.immediate_size()),
            _ => continue,
        };
        normalized.iter_mut().skip(start + offset).take(size).for_each(|byte| *byte = 0);
    }
    normalized
}

/// Returns PTX without its running numbers, and without the kernel's own name. That name may hold an ID of the build,
/// and the parameters are named after it.
fn ptx_without_numbers(symbol: &str, text: &[u8]) -> Vec<u8> {
    NUMBERED_PREFIXES.iter().fold(text.replace(symbol, ""), |text, label| {
        let unnumbered = text.split_str(label).map(|rest| rest.trim_start_with(|c| c.is_ascii_digit()));
        bstr::join(label, unnumbered)
    })
}
