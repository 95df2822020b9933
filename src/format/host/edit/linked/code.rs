//! Finds the addresses that machine code computes, of which a linked file keeps no list.
//!
//! x86-64 code holds an address as a distance from the instruction, as a distance from the global offset table, or, in
//! a program with a fixed address, as it is. AArch64 code takes the address of a page and then adds the low 12 bits.
//! The encodings are those of Intel's Software Developer's Manual, volume 2, and of Arm's A64 instruction set.
//!
//! Before device code is moved within a linked file, [`Scanner::scan`] finds the bytes of it that the CPU's code refers
//! to, since those must stay. The spans are the address ranges of that device code, and their hull reaches from the
//! first to the last. A distance is a signed displacement.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};
use rayon::prelude::*;

use super::{InstructionSet, spans::AddressSpans};

/// The number of bytes that one core scans at a time.
const CHUNK_SIZE: usize = 1 << 20;
/// The number of bytes of x86 code that one quick test can rule out.
const BLOCK_SIZE: usize = 64;
/// x86 decoding that starts inside an instruction falls into step long before it has covered this many bytes.
const RESYNC_BYTES: usize = 128;
/// How many instructions after the address of a page its uses are looked for.
const LOOK_AHEAD: usize = 64;
/// The size of the page whose address AArch64's ADRP computes.
const PAGE: u64 = 4096;

// An x86 ModRM byte with mod 00 and r/m 101 is followed by a distance from the instruction's end.
const MODRM_MOD_RM_MASK: u8 = 0xc7;
const MODRM_RIP_RELATIVE: u8 = 0x05;
// The x86 opcode B8+r moves an immediate into a register, as code does with a distance from the global offset table.
const OPCODE_WITHOUT_REGISTER: u8 = 0xf8;
const MOV_IMMEDIATE: u8 = 0xb8;

// These AArch64 opcodes and masks apply to an instruction's highest nine bits.
const PC_RELATIVE_MASK: u32 = 0x13e;
const ADRP: u32 = 0x120;
const ADR: u32 = 0x020;
const LDR_LITERAL_MASK: u32 = 0x076;
const LDR_LITERAL: u32 = 0x030;
const MOVZ: u32 = 0x1a5;
const MOVK: u32 = 0x1e5;

// These AArch64 opcodes and masks apply to an instruction's highest ten bits.
const ADD_IMMEDIATE: u32 = 0x244;
const STR_VECTOR: u32 = 0x0f6;
const LDR_VECTOR: u32 = 0x0f7;
const LOAD_STORE_OFFSET_MASK: u32 = 0x0ec;
const LOAD_STORE_OFFSET: u32 = 0x0e4;

/// Searches code for references to some ranges of addresses.
pub(super) struct Scanner<'s> {
    /// The ranges that are looked for.
    pub(super) spans: &'s AddressSpans,
    /// Whether the file is a program that is not position-independent, whose code may hold absolute addresses.
    pub(super) has_fixed_address: bool,
    /// The address of the global offset table.
    pub(super) got: Option<u64>,
}

impl Scanner<'_> {
    /// Returns the file offsets, within the spans, that the code at `address` refers to.
    pub(super) fn scan(&self, cpu: InstructionSet, code: &[u8], address: u64) -> Vec<Range<usize>> {
        let chunks =
            (0..code.len()).into_par_iter().step_by(CHUNK_SIZE).map(|start| start..code.len().min(start + CHUNK_SIZE));
        let addresses = chunks.flat_map_iter(|chunk| match cpu {
            InstructionSet::X86_64 => self.x86(code, address, chunk),
            InstructionSet::Aarch64 => self.aarch64(code, address, chunk),
        });
        addresses.flat_map_iter(|addresses| self.spans.offsets(addresses)).collect()
    }

    /// Returns the addresses that a chunk of x86-64 code refers to, of which some may lie outside the spans.
    ///
    /// Decoding everything would take seconds, so an instruction is decoded only if four of its bytes could lead into
    /// the spans.
    fn x86(&self, code: &[u8], address: u64, chunk: Range<usize>) -> Vec<Range<u64>> {
        // An immediate of up to four bytes may lie between a distance and the end of its instruction.
        let hull = self.spans.hull().start.saturating_sub(4)..self.spans.hull().end;
        let mut addresses = Vec::new();
        let mut decoded_up_to = 0;
        let mut decoder = Decoder::new(64, code, DecoderOptions::NO_INVALID_CHECK);
        // In most blocks not even the highest byte of any distance fits, which can be tested without a branch. This
        // closure makes that test for distances from a base between `first` and `last`.
        let highest_byte_test = |first: u64, last: u64| {
            let distances = [hull.start.wrapping_sub(last), hull.end.wrapping_sub(first)];
            let [low, high] = distances.map(|distance| distance.to_le_bytes()[3]);
            let span = if hull.end - hull.start >= 1 << 31 { u8::MAX } else { high.wrapping_sub(low) };
            move |byte: u8| byte.wrapping_sub(low) <= span
        };
        let from_here = highest_byte_test(address + chunk.start as u64, address + chunk.end as u64 + 4);
        let from_zero = highest_byte_test(0, 0);
        let from_got = highest_byte_test(self.got.unwrap_or(0), self.got.unwrap_or(0));
        let may_fit = |(&before, &highest): (&u8, &u8)| {
            ((before & MODRM_MOD_RM_MASK == MODRM_RIP_RELATIVE) & from_here(highest))
                | ((before & OPCODE_WITHOUT_REGISTER == MOV_IMMEDIATE) & from_got(highest))
                | (self.has_fixed_address & from_zero(highest))
        };
        let blocks =
            chunk.clone().step_by(BLOCK_SIZE).map(|start| start..chunk.end.min(start + BLOCK_SIZE)).filter(|block| {
                let pairs = code[block.clone()].iter().zip(code.get(block.start + 4..).unwrap_or_default());
                pairs.fold(false, |any, pair| any | may_fit(pair))
            });
        let candidates =
            blocks.flat_map(|block| (block.start + 1..=block.end).zip(code[block.start..].array_windows()));
        for (at, &[before, a, b, c, d]) in candidates {
            let value = i64::from(i32::from_le_bytes([a, b, c, d]));
            let leads_in = |base: u64| hull.contains(&base.wrapping_add_signed(value));
            let may_lead_in = (before & MODRM_MOD_RM_MASK == MODRM_RIP_RELATIVE && leads_in(address + at as u64 + 4))
                || (before & OPCODE_WITHOUT_REGISTER == MOV_IMMEDIATE && self.got.is_some_and(leads_in))
                || (self.has_fixed_address && leads_in(0));
            if !may_lead_in || decoder.set_position(decoded_up_to.max(at.saturating_sub(RESYNC_BYTES))).is_err() {
                continue;
            }
            decoder.set_ip(address + decoder.position() as u64);
            while decoder.position() < at {
                let instruction = decoder.decode();
                if decoder.position() > at {
                    addresses.extend(self.operands(&instruction).map(one_byte_at));
                }
            }
            decoded_up_to = decoder.position();
        }
        addresses
    }

    /// Returns the addresses that the instruction's operands may stand for.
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

    /// Returns the addresses that a chunk of AArch64 code refers to, of which some may lie outside the spans.
    fn aarch64(&self, code: &[u8], address: u64, chunk: Range<usize>) -> Vec<Range<u64>> {
        let words = code.as_chunks().0;
        let mut addresses = Vec::new();
        // These are the values that MOVZ and MOVK have built so far in each register.
        let mut register_values = [0; 32];
        for index in (chunk.start / 4).saturating_sub(LOOK_AHEAD)..chunk.end / 4 {
            let word = u32::from_le_bytes(words[index]);
            let here = address + 4 * index as u64;
            // The signed distance has its two lowest bits in bits 29 and 30, and the others in bits 5 to 23.
            let high_distance = i64::from((word << 8).cast_signed() >> 13) << 2;
            let distance = high_distance | i64::from(word >> 29 & 3);
            // The destination register, Rd, is in bits 0 to 4.
            let register = word & 31;
            match word >> 23 {
                opcode if opcode & PC_RELATIVE_MASK == ADRP => {
                    let page = (here / PAGE * PAGE).wrapping_add_signed(distance << 12);
                    addresses.extend(self.uses_of_page(page, register, &words[index + 1..]));
                }
                opcode if opcode & PC_RELATIVE_MASK == ADR => {
                    addresses.push(one_byte_at(here.wrapping_add_signed(distance)))
                }
                opcode if opcode & LDR_LITERAL_MASK == LDR_LITERAL => {
                    addresses.push(one_byte_at(here.wrapping_add_signed(high_distance)))
                }
                // MOVZ and MOVK build an address 16 bits at a time.
                opcode @ (MOVZ | MOVK) if self.has_fixed_address => {
                    let value = &mut register_values[register as usize];
                    let shift = 16 * (word >> 21 & 3);
                    let kept = if opcode == MOVK { *value & !(0xffff << shift) } else { 0 };
                    *value = kept | u64::from(word >> 5 & 0xffff) << shift;
                    addresses.push(one_byte_at(*value));
                }
                _ => {}
            }
        }
        addresses
    }

    /// Returns the addresses that the code may use in the `page` that an ADRP has put into `register`.
    ///
    /// The answer is the whole page, unless other data shares the page and the instructions that add the low bits
    /// follow closely.
    fn uses_of_page(&self, page: u64, register: u32, following: &[[u8; 4]]) -> Vec<Range<u64>> {
        let whole = page..page.saturating_add(PAGE);
        let inside: usize = self.spans.offsets(whole.clone()).map(|range| range.len()).sum();
        if inside == 0 {
            return Vec::new();
        }
        // The base register, Rn, is in bits 5 to 9, the immediate in bits 10 to 21, and the log2 of an access's width
        // in bits 30 and 31.
        let low_bits = |word: u32| match word >> 22 {
            _ if word >> 5 & 31 != register => None,
            ADD_IMMEDIATE => Some(word >> 10 & 0xfff),
            // LDR and STR count in units of their width, which for a whole vector is 16 bytes.
            STR_VECTOR | LDR_VECTOR => Some((word >> 10 & 0xfff) << 4),
            opcode if opcode & LOAD_STORE_OFFSET_MASK == LOAD_STORE_OFFSET => {
                Some((word >> 10 & 0xfff) << (word >> 30))
            }
            _ => None,
        };
        let near = following.iter().take(LOOK_AHEAD).filter_map(|&word| low_bits(u32::from_le_bytes(word)));
        let uses: Vec<_> = near.map(|low| one_byte_at(page.wrapping_add(low.into()))).collect();
        if inside as u64 == PAGE || uses.is_empty() { vec![whole] } else { uses }
    }
}

fn one_byte_at(address: u64) -> Range<u64> {
    address..address.saturating_add(1)
}
