//! The addresses that machine code works out, of which a linked file keeps no list.
//!
//! x86-64 code has them as a distance from the instruction, as a distance from the global offset table, or, in a
//! program with a fixed address, as they are. AArch64 code takes the address of a page and then adds the low 12 bits.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};
use rayon::prelude::*;

use super::{InstructionSet, spans::AddressSpans};

/// What one core scans at a time.
const CHUNK: usize = 1 << 20;
const BLOCK: usize = 64;
/// x86 decoding that starts inside an instruction falls into step long before it has covered this many bytes.
const RUN_UP: usize = 128;
/// How many instructions after the address of a page its uses are looked for.
const LOOK_AHEAD: usize = 64;
const PAGE: u64 = 4096;

pub(super) struct Scanner<'s> {
    pub(super) spans: &'s AddressSpans,
    pub(super) has_fixed_address: bool,
    pub(super) got: Option<u64>,
}

impl Scanner<'_> {
    /// The offsets in the spans that the code at `address` refers to.
    pub(super) fn scan(&self, cpu: InstructionSet, code: &[u8], address: u64) -> Vec<Range<usize>> {
        let chunks = (0..code.len()).into_par_iter().step_by(CHUNK).map(|start| start..code.len().min(start + CHUNK));
        let addresses = chunks.flat_map_iter(|chunk| match cpu {
            InstructionSet::X86_64 => self.x86(code, address, chunk),
            InstructionSet::Aarch64 => self.arm(code, address, chunk),
        });
        addresses.flat_map_iter(|addresses| self.spans.offsets(addresses)).collect()
    }

    /// Decoding everything would take seconds, so only the instructions around four suspicious bytes are decoded.
    fn x86(&self, code: &[u8], address: u64, chunk: Range<usize>) -> Vec<Range<u64>> {
        // An immediate of up to four bytes may lie between a distance and the end of its instruction.
        let hull = self.spans.hull().start.saturating_sub(4)..self.spans.hull().end;
        let (mut found, mut decoded) = (Vec::new(), 0);
        let mut decoder = Decoder::new(64, code, DecoderOptions::NO_INVALID_CHECK);
        // Most blocks have no place at which even the highest byte fits, and that is tested without a branch.
        let top = |first: u64, last: u64| {
            let [low, high] =
                [hull.start.wrapping_sub(last), hull.end.wrapping_sub(first)].map(|it| it.to_le_bytes()[3]);
            let span = if hull.end - hull.start >= 1 << 31 { u8::MAX } else { high.wrapping_sub(low) };
            move |byte: u8| byte.wrapping_sub(low) <= span
        };
        let (from_here, from_zero) = (top(address + chunk.start as u64, address + chunk.end as u64 + 4), top(0, 0));
        let from_got = top(self.got.unwrap_or(0), self.got.unwrap_or(0));
        let may_fit = |(&before, &highest): (&u8, &u8)| {
            ((before & 0xc7 == 0x05) & from_here(highest))
                | ((before & 0xf8 == 0xb8) & from_got(highest))
                | (self.has_fixed_address & from_zero(highest))
        };
        let blocks = chunk.clone().step_by(BLOCK).map(|start| start..chunk.end.min(start + BLOCK)).filter(|block| {
            let pairs = code[block.clone()].iter().zip(code.get(block.start + 4..).unwrap_or_default());
            pairs.fold(false, |any, pair| any | may_fit(pair))
        });
        let places = blocks.flat_map(|block| (block.start + 1..=block.end).zip(code[block.start..].array_windows()));
        for (at, &[before, a, b, c, d]) in places {
            let value = i64::from(i32::from_le_bytes([a, b, c, d]));
            let leads_in = |base: u64| hull.contains(&base.wrapping_add_signed(value));
            let is_suspicious = (before & 0xc7 == 0x05 && leads_in(address + at as u64 + 4))
                || (before & 0xf8 == 0xb8 && self.got.is_some_and(leads_in))
                || (self.has_fixed_address && leads_in(0));
            if !is_suspicious || decoder.set_position(decoded.max(at.saturating_sub(RUN_UP))).is_err() {
                continue;
            }
            decoder.set_ip(address + decoder.position() as u64);
            while decoder.position() < at {
                let instruction = decoder.decode();
                if decoder.position() > at {
                    found.extend(self.operands(&instruction).map(byte));
                }
            }
            decoded = decoder.position();
        }
        found
    }

    fn operands(&self, instruction: &Instruction) -> impl Iterator<Item = u64> {
        (0..instruction.op_count()).filter_map(|index| match instruction.op_kind(index) {
            OpKind::Memory if instruction.is_ip_rel_memory_operand() => Some(instruction.ip_rel_memory_address()),
            OpKind::Memory if self.has_fixed_address => Some(instruction.memory_displacement64()),
            OpKind::Immediate64 if !self.has_fixed_address => Some(self.got?.wrapping_add(instruction.immediate64())),
            OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64 if self.has_fixed_address => {
                Some(instruction.immediate(index))
            }
            _ => None,
        })
    }

    fn arm(&self, code: &[u8], address: u64, chunk: Range<usize>) -> Vec<Range<u64>> {
        let (words, mut found, mut built) = (code.as_chunks().0, Vec::new(), [0; 32]);
        for index in (chunk.start / 4).saturating_sub(LOOK_AHEAD)..chunk.end / 4 {
            let (word, here) = (u32::from_le_bytes(words[index]), address + 4 * index as u64);
            let high_distance = i64::from((word << 8).cast_signed() >> 13) << 2;
            let (distance, register) = (high_distance | i64::from(word >> 29 & 3), word & 31);
            match word >> 23 {
                // ADRP
                top if top & 0x13e == 0x120 => {
                    let page = (here / PAGE * PAGE).wrapping_add_signed(distance << 12);
                    found.extend(self.uses_of_page(page, register, &words[index + 1..]));
                }
                // ADR, and LDR of a literal
                top if top & 0x13e == 0x020 => found.push(byte(here.wrapping_add_signed(distance))),
                top if top & 0x076 == 0x030 => found.push(byte(here.wrapping_add_signed(high_distance))),
                // MOVZ and MOVK, which build an address 16 bits at a time
                top @ (0x1a5 | 0x1e5) if self.has_fixed_address => {
                    let (value, shift) = (&mut built[register as usize], 16 * (word >> 21 & 3));
                    let kept = if top == 0x1e5 { *value & !(0xffff << shift) } else { 0 };
                    *value = kept | u64::from(word >> 5 & 0xffff) << shift;
                    found.push(byte(*value));
                }
                _ => {}
            }
        }
        found
    }

    /// All of the page, unless other data shares it and the instructions that add the low bits are near.
    fn uses_of_page(&self, page: u64, register: u32, following: &[[u8; 4]]) -> Vec<Range<u64>> {
        let whole = page..page.saturating_add(PAGE);
        let inside: usize = self.spans.offsets(whole.clone()).map(|range| range.len()).sum();
        if inside == 0 {
            return Vec::new();
        }
        let low_bits = |word: u32| match word >> 22 {
            _ if word >> 5 & 31 != register => None,
            // ADD
            0x244 => Some(word >> 10 & 0xfff),
            // LDR and STR count in units of their width, which for a whole vector is 16 bytes.
            0x0f6 | 0x0f7 => Some((word >> 10 & 0xfff) << 4),
            top if top & 0x0ec == 0x0e4 => Some((word >> 10 & 0xfff) << (word >> 30)),
            _ => None,
        };
        let near = following.iter().take(LOOK_AHEAD).filter_map(|&word| low_bits(u32::from_le_bytes(word)));
        let uses: Vec<_> = near.map(|low| byte(page.wrapping_add(low.into()))).collect();
        if inside as u64 == PAGE || uses.is_empty() { vec![whole] } else { uses }
    }
}

fn byte(address: u64) -> Range<u64> {
    address..address.saturating_add(1)
}
