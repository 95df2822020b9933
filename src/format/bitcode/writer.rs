//! Writes LLVM's bitstream, the nested blocks of records that [`super::stream`] reads.
//!
//! Records are written unabbreviated, with each field as a VBR number in chunks of 6 bits. Only byte arrays and blobs
//! get an abbreviation. A block's content starts and ends on a 32-bit boundary, so an existing block can be copied as
//! bytes.
//!
//! A *record* is a code and a list of numbers, its *fields*. A VBR (variable bit rate) number is a run of chunks, in
//! each of which the top bit says whether another follows. An *abbreviation* describes a compact encoding for records
//! of one shape. The bare widths in this file are those that <https://llvm.org/docs/BitCodeFormat.html> prescribes.

use super::{
    MAGIC,
    stream::{
        BLOCK_ID_WIDTH, BLOCK_SIZE_WIDTH, Block, CODE_LEN_WIDTH, DEFINE_ABBREV, ENCODING_ARRAY, ENCODING_BLOB,
        ENCODING_FIXED, ENCODING_VBR, END_BLOCK, ENTER_SUBBLOCK, FIRST_APPLICATION_ABBREV, TOP_LEVEL_ID_WIDTH,
        UNABBREV_RECORD,
    },
};

/// The width of the abbreviation IDs in the blocks that are written anew. It leaves room for the one abbreviation that
/// such a block may define.
const ID_WIDTH: u32 = 3;

/// A bitcode file as it is being written. A caller starts with [`Writer::file`] and ends with [`Writer::into_bytes`].
pub(super) struct Writer {
    bytes: Vec<u8>,
    /// The bits that do not yet fill a 32-bit word.
    pending: u64,
    pending_width: u32,
    /// The width of the abbreviation IDs in the block that is being written.
    id_width: u32,
}

impl Writer {
    /// Starts a bitcode file with its magic.
    pub(super) fn file() -> Self {
        Self { bytes: MAGIC.to_vec(), pending: 0, pending_width: 0, id_width: TOP_LEVEL_ID_WIDTH }
    }

    /// Encodes VBR numbers outside any record, which is how the lengths of metadata strings are stored.
    pub(super) fn numbers(numbers: impl Iterator<Item = u64>) -> Vec<u8> {
        let mut out = Self { bytes: Vec::new(), ..Self::file() };
        numbers.for_each(|number| out.vbr(number, 6));
        out.align();
        out.bytes
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Writes a block, whose items `fill` writes.
    pub(super) fn block<T>(&mut self, id: u64, fill: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.enter(id, ID_WIDTH);
        let outer_width = std::mem::replace(&mut self.id_width, ID_WIDTH);
        let result = fill(self);
        self.fixed(END_BLOCK, ID_WIDTH);
        self.align();
        self.id_width = outer_width;
        self.set_length(start);
        result
    }

    /// Copies a block of another file unchanged.
    pub(super) fn copy(&mut self, block: &Block<'_>) {
        let start = self.enter(block.id, block.id_width);
        self.bytes.extend_from_slice(block.bytes());
        self.set_length(start);
    }

    pub(super) fn record(&mut self, code: u64, fields: &[u64]) {
        self.start_record(code, fields.len() as u64);
        fields.iter().for_each(|&field| self.field(field));
    }

    /// Writes a record with one field for each byte of `text`.
    pub(super) fn text(&mut self, code: u64, text: &[u8]) {
        self.start_record(code, text.len() as u64);
        text.iter().for_each(|&byte| self.field(byte.into()));
    }

    /// Starts an unabbreviated record. Exactly `len` calls of [`Self::field`] must follow.
    #[inline]
    pub(super) fn start_record(&mut self, code: u64, len: u64) {
        self.fixed(UNABBREV_RECORD, self.id_width);
        self.vbr(code, 6);
        self.vbr(len, 6);
    }

    #[inline]
    pub(super) fn field(&mut self, field: u64) {
        self.vbr(field, 6);
    }

    /// Defines the block's only abbreviation, for [`Self::byte_array`].
    pub(super) fn define_byte_array(&mut self) {
        self.start_abbreviation(3);
        // The first operand is the record's code, and the other two describe an array of bytes.
        self.sized_operand(ENCODING_VBR, 6);
        self.encoded_operand(ENCODING_ARRAY);
        self.sized_operand(ENCODING_FIXED, 8);
    }

    /// Writes a record with one field for each byte, in 8 bits each. [`Self::define_byte_array`] must have been called
    /// in the same block.
    pub(super) fn byte_array(&mut self, code: u64, bytes: &[u8]) {
        self.fixed(FIRST_APPLICATION_ABBREV, self.id_width);
        self.vbr(code, 6);
        self.vbr(bytes.len() as u64, 6);
        bytes.iter().for_each(|&byte| self.fixed(byte.into(), 8));
    }

    /// Writes a record that ends in a blob, and defines the abbreviation that a blob needs. The block must have no
    /// other abbreviation.
    pub(super) fn blob(&mut self, code: u64, fields: &[u64], blob: &[u8]) {
        self.start_abbreviation(fields.len() as u64 + 2);
        self.literal_operand(code);
        for _ in fields {
            self.sized_operand(ENCODING_VBR, 6);
        }
        self.encoded_operand(ENCODING_BLOB);

        self.fixed(FIRST_APPLICATION_ABBREV, self.id_width);
        fields.iter().for_each(|&field| self.field(field));
        self.vbr(blob.len() as u64, 6);
        self.align();
        self.bytes.extend_from_slice(blob);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }

    fn start_abbreviation(&mut self, operand_count: u64) {
        self.fixed(DEFINE_ABBREV, self.id_width);
        self.vbr(operand_count, 5);
    }

    /// Adds an operand with a constant value to an abbreviation. Its first bit marks it as a literal.
    fn literal_operand(&mut self, value: u64) {
        self.fixed(1, 1);
        self.vbr(value, 8);
    }

    /// Adds an operand that is no literal to an abbreviation.
    fn encoded_operand(&mut self, encoding: u64) {
        self.fixed(0, 1);
        self.fixed(encoding, 3);
    }

    /// Adds a fixed or VBR operand to an abbreviation.
    fn sized_operand(&mut self, encoding: u64, width: u64) {
        self.encoded_operand(encoding);
        self.vbr(width, 5);
    }

    /// Writes a block's header with a length of 0, and returns the offset of the block's content.
    fn enter(&mut self, id: u64, id_width: u32) -> usize {
        self.fixed(ENTER_SUBBLOCK, self.id_width);
        self.vbr(id, BLOCK_ID_WIDTH);
        self.vbr(id_width.into(), CODE_LEN_WIDTH);
        self.align();
        self.fixed(0, BLOCK_SIZE_WIDTH);
        self.bytes.len()
    }

    /// Fills in the length, in 32-bit words, of the finished block whose content begins at `start`.
    fn set_length(&mut self, start: usize) {
        let words = (self.bytes.len() - start) as u64 / 4;
        self.bytes[start - 4..start].copy_from_slice(&words.to_le_bytes()[..4]);
    }

    #[inline]
    fn fixed(&mut self, value: u64, width: u32) {
        self.pending |= value << self.pending_width;
        self.pending_width += width;
        if self.pending_width >= 32 {
            self.bytes.extend_from_slice(&self.pending.to_le_bytes()[..4]);
            self.pending >>= 32;
            self.pending_width -= 32;
        }
    }

    #[inline(always)]
    fn vbr(&mut self, mut value: u64, width: u32) {
        let continuation_bit = 1 << (width - 1);
        while value >= continuation_bit {
            self.fixed(value & (continuation_bit - 1) | continuation_bit, width);
            value >>= width - 1;
        }
        self.fixed(value, width);
    }

    fn align(&mut self) {
        self.fixed(0, (32 - self.pending_width) % 32);
    }
}
