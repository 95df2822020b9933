//! LLVM's bitstream: nested blocks of records, read from the low bit of each byte.
//!
//! A record is a code and a list of numbers, its *fields*. An *abbreviation* describes a compact encoding for records
//! of one shape. Every item of a block starts with an abbreviation ID, whose width the block sets. The first four IDs
//! are built in, and each higher one starts a record in the shape of an abbreviation. A block states its length, so it
//! can be skipped unread. See <https://llvm.org/docs/BitCodeFormat.html>.
//!
//! A VBR (variable bit rate) number is a run of chunks, in each of which the top bit says whether another follows. The
//! bare widths in this file, as in `vbr(6)`, are those that the format prescribes. The rest of the bitcode reader finds
//! a [`Block`], and walks its items with [`Block::reader`].

use std::sync::Arc;

use foldhash::HashMap;

use super::bits::Bits;
use crate::base::Result;

/// The width of an abbreviation ID outside any block.
pub(super) const TOP_LEVEL_ID_WIDTH: u32 = 2;

// The widths of the fields of a block's header. The first two fields are VBR numbers.
pub(super) const BLOCK_ID_WIDTH: u32 = 8;
pub(super) const CODE_LEN_WIDTH: u32 = 4;
pub(super) const BLOCK_SIZE_WIDTH: u32 = 32;

// The abbreviation IDs that are built in, and the first one that a block can define.
pub(super) const END_BLOCK: u64 = 0;
pub(super) const ENTER_SUBBLOCK: u64 = 1;
pub(super) const DEFINE_ABBREV: u64 = 2;
pub(super) const UNABBREV_RECORD: u64 = 3;
pub(super) const FIRST_APPLICATION_ABBREV: u64 = 4;

// The encodings that an abbreviation can give an operand (LLVM's `BitCodeAbbrevOp::Encoding`).
pub(super) const ENCODING_FIXED: u64 = 1;
pub(super) const ENCODING_VBR: u64 = 2;
pub(super) const ENCODING_ARRAY: u64 = 3;
const ENCODING_CHAR6: u64 = 4;
pub(super) const ENCODING_BLOB: u64 = 5;

/// This block defines abbreviations for other blocks.
pub(super) const BLOCKINFO_BLOCK_ID: u64 = 0;
/// This record gives the ID of the blocks that the following abbreviations are for.
const BLOCKINFO_CODE_SETBID: u64 = 1;

/// The most operands that an abbreviation may have. LLVM's own have at most a few dozen. A literal takes no bits in a
/// record, so without a limit a small file could describe a huge amount of work.
const MAX_OPERANDS: u64 = 256;
/// The most abbreviations that the BLOCKINFO block may define for one block ID. LLVM defines about twenty. The limit is
/// needed because the reader of every block starts with a copy of the list.
const MAX_SHARED_ABBREVIATIONS: usize = 256;

/// The characters that the 6-bit encoding can stand for.
const CHAR6: &[u8; 64] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._";

/// One operand of an abbreviation, which says how a field is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AbbrevOp {
    /// A value that the abbreviation itself holds, and that takes no bits in a record.
    Literal(u64),
    Fixed(u32),
    Vbr(u32),
    Char6,
    /// A count and that many elements. The abbreviation's next operand describes the elements.
    Array,
    /// A count and that many bytes, aligned to 32 bits.
    Blob,
}

type Abbreviation = Arc<[AbbrevOp]>;

/// The abbreviations that every block of a given ID starts with.
#[derive(Clone, Default)]
pub(super) struct BlockInfo(HashMap<u64, Vec<Abbreviation>>);

impl BlockInfo {
    pub(super) fn parse(block: &Block<'_>) -> Result<Self> {
        let mut info = Self::default();
        let mut reader = block.reader(&info);
        let mut record = Record::default();
        let mut block_id = 0;
        loop {
            let item = reader.next(&mut record)?;
            let shared = info.0.entry(block_id).or_default();
            shared.append(&mut reader.abbreviations);
            if shared.len() > MAX_SHARED_ABBREVIATIONS {
                return Err(reader.bits.damaged("a kind of block has too many abbreviations"));
            }
            match item {
                None => return Ok(info),
                Some(BlockItem::Record) if record.code == BLOCKINFO_CODE_SETBID => block_id = record.field(0),
                Some(_) => {}
            }
        }
    }
}

/// A block that has been located but not read.
#[derive(Clone, Copy, Default)]
pub(super) struct Block<'a> {
    pub(super) id: u64,
    /// Where the block's ID starts, in bits from the start of the file.
    pub(super) id_position: usize,
    /// The width of the abbreviation IDs inside the block.
    pub(super) id_width: u32,
    bits: Bits<'a>,
}

impl<'a> Block<'a> {
    /// Reads the header that follows `ENTER_SUBBLOCK`, and moves `bits` past the whole block.
    pub(super) fn locate(bits: &mut Bits<'a>) -> Result<Self> {
        let id_position = bits.position;
        let id = bits.vbr(BLOCK_ID_WIDTH)?;
        let id_width = bits.vbr(CODE_LEN_WIDTH)?;
        let id_width = u32::try_from(id_width).ok().filter(|width| (1..=32).contains(width));
        let id_width = id_width.ok_or_else(|| bits.damaged("a block has an impossible ID width"))?;
        bits.align();
        let words = bits.fixed(BLOCK_SIZE_WIDTH)?;
        Ok(Self { id, id_position, id_width, bits: bits.split_off(words * 4)? })
    }

    /// The block's content as it is stored.
    pub(super) fn bytes(&self) -> &'a [u8] {
        self.bits.rest()
    }

    pub(super) fn reader(&self, info: &BlockInfo) -> Reader<'a> {
        let abbreviations = info.0.get(&self.id).cloned().unwrap_or_default();
        let fields_left = self.bits.bits_left();
        Reader { bits: self.bits, id_width: self.id_width, abbreviations, packed_codes: &[], fields_left }
    }
}

/// One record. What its code and fields mean depends on the block that holds it.
#[derive(Clone, Default)]
pub(super) struct Record<'a> {
    pub(super) code: u64,
    pub(super) fields: Vec<u64>,
    pub(super) blob: Option<&'a [u8]>,
    /// The fields, still encoded, if the reader was asked to [leave them packed](Reader::leave_packed).
    pub(super) packed: Option<Array<'a>>,
}

/// Fields that stay in the file until they are asked for.
#[derive(Clone, Copy)]
pub(super) struct Array<'a> {
    bits: Bits<'a>,
    pub(super) len: u64,
    element: AbbrevOp,
}

impl<'a> Array<'a> {
    /// Notes where an array of `len` elements starts, and moves `bits` past it.
    fn locate(bits: &mut Bits<'a>, len: u64, element: AbbrevOp) -> Result<Self> {
        let array = Self { bits: *bits, len, element };
        match element {
            AbbrevOp::Fixed(8) => bits.packed(len).map(drop),
            AbbrevOp::Vbr(6) => bits.skip_vbr6(len),
            _ => (0..len).try_for_each(|_| read_scalar(bits, element).map(drop)),
        }?;
        Ok(array)
    }

    /// The offset in the file of the byte in which the array starts.
    pub(super) fn offset(&self) -> usize {
        self.bits.offset()
    }

    pub(super) fn elements(mut self) -> impl Iterator<Item = Result<u64>> {
        (0..self.len).map(move |_| read_scalar(&mut self.bits, self.element))
    }

    /// The lowest byte of each element.
    pub(super) fn bytes(mut self) -> Result<Vec<u8>> {
        if self.element == AbbrevOp::Fixed(8) {
            return Ok(self.bits.packed(self.len)?.to_vec());
        }
        self.elements().map(|element| Ok(element?.to_le_bytes()[0])).collect()
    }
}

impl Record<'_> {
    /// A field, or 0 if the record is too short: LLVM appends fields over time, and 0 is always their default.
    pub(super) fn field(&self, index: usize) -> u64 {
        self.fields.get(index).copied().unwrap_or(0)
    }

    /// Sets a field. A record that is too short for the field grows, unless the value is the default of 0.
    pub(super) fn set(&mut self, index: usize, value: u64) {
        if value != self.field(index) {
            self.fields.resize(self.fields.len().max(index + 1), 0);
            self.fields[index] = value;
        }
    }

    /// The content of a record whose fields are characters.
    pub(super) fn bytes(&self) -> impl Iterator<Item = u8> {
        self.fields.iter().map(|field| field.to_le_bytes()[0])
    }
}

/// What [`Reader::next`] has come upon.
pub(super) enum BlockItem<'a> {
    /// A nested block, which the reader has stepped over.
    Block(Block<'a>),
    /// A record, which the reader has stored in the caller's [`Record`].
    Record,
}

/// Walks the items of one block.
pub(super) struct Reader<'a> {
    bits: Bits<'a>,
    id_width: u32,
    abbreviations: Vec<Abbreviation>,
    /// The codes of the records whose fields are to stay in the file.
    packed_codes: &'static [u64],
    /// How many more fields the block may yield. An abbreviation can supply fields that take no room, but no real block
    /// has more fields than bits.
    fields_left: u64,
}

impl<'a> Reader<'a> {
    /// Makes the reader step over the fields of records with these codes, which may hold large tables and whole device
    /// images.
    pub(super) fn leave_packed(self, packed_codes: &'static [u64]) -> Self {
        Self { packed_codes, ..self }
    }

    /// The next item, or `None` at the end of the block. One `record` serves a whole walk, to spare allocations.
    pub(super) fn next(&mut self, record: &mut Record<'a>) -> Result<Option<BlockItem<'a>>> {
        loop {
            let id = self.bits.fixed(self.id_width)?;
            match id {
                END_BLOCK => return Ok(None),
                ENTER_SUBBLOCK => return Ok(Some(BlockItem::Block(Block::locate(&mut self.bits)?))),
                DEFINE_ABBREV => {
                    let abbreviation = read_abbreviation(&mut self.bits)?;
                    self.abbreviations.push(abbreviation);
                }
                _ => {
                    record.fields.clear();
                    record.blob = None;
                    record.packed = None;
                    if id == UNABBREV_RECORD {
                        self.unabbreviated_record(record)
                    } else {
                        self.abbreviated_record(id - FIRST_APPLICATION_ABBREV, record)
                    }?;
                    let left = self.fields_left.checked_sub(record.fields.len() as u64);
                    self.fields_left = left.ok_or_else(|| self.bits.damaged("records are larger than their block"))?;
                    return Ok(Some(BlockItem::Record));
                }
            }
        }
    }

    /// Calls `visit` for each record of the block itself, skipping the blocks inside it.
    pub(super) fn for_each_record(mut self, mut visit: impl FnMut(&Record<'a>) -> Result<()>) -> Result<()> {
        let mut record = Record::default();
        while let Some(item) = self.next(&mut record)? {
            if let BlockItem::Record = item {
                visit(&record)?;
            }
        }
        Ok(())
    }

    fn unabbreviated_record(&mut self, record: &mut Record<'a>) -> Result<()> {
        record.code = self.bits.vbr(6)?;
        let count = self.bits.vbr(6)?;
        if self.packed_codes.contains(&record.code) {
            record.packed = Some(Array::locate(&mut self.bits, count, AbbrevOp::Vbr(6))?);
            return Ok(());
        }
        for _ in 0..count {
            record.fields.push(self.bits.vbr(6)?);
        }
        Ok(())
    }

    fn abbreviated_record(&mut self, index: u64, record: &mut Record<'a>) -> Result<()> {
        let bits = &mut self.bits;
        let abbreviation = usize::try_from(index).ok().and_then(|index| self.abbreviations.get(index));
        let Some([code, operands @ ..]) = abbreviation.map(|operands| &**operands) else {
            return Err(bits.damaged("a record uses an unknown abbreviation"));
        };
        record.code = read_scalar(bits, *code)?;
        // A record can stay packed only if it is nothing but one array, which takes two operands to describe.
        let stays_packed = operands.len() == 2 && self.packed_codes.contains(&record.code);
        let mut operands = operands.iter().copied();
        while let Some(operand) = operands.next() {
            match operand {
                AbbrevOp::Array => {
                    let count = bits.vbr(6)?;
                    match operands.next() {
                        None | Some(AbbrevOp::Literal(_)) => {
                            return Err(bits.damaged("an array has elements of no size"));
                        }
                        Some(element) if stays_packed => record.packed = Some(Array::locate(bits, count, element)?),
                        Some(element) => {
                            for _ in 0..count {
                                record.fields.push(read_scalar(bits, element)?);
                            }
                        }
                    }
                }
                AbbrevOp::Blob => {
                    let size = bits.vbr(6)?;
                    bits.align();
                    record.blob = Some(bits.split_off(size)?.rest());
                    bits.align();
                }
                _ => record.fields.push(read_scalar(bits, operand)?),
            }
        }
        Ok(())
    }
}

/// Reads one number that is stored as `operand` describes.
#[inline(always)]
fn read_scalar(bits: &mut Bits<'_>, operand: AbbrevOp) -> Result<u64> {
    match operand {
        AbbrevOp::Literal(value) => Ok(value),
        AbbrevOp::Fixed(width) => bits.fixed(width),
        AbbrevOp::Vbr(width) => bits.vbr(width),
        AbbrevOp::Char6 => bits.fixed(6).map(|index| CHAR6[usize::from(index.to_le_bytes()[0])].into()),
        AbbrevOp::Array | AbbrevOp::Blob => Err(bits.damaged("an abbreviation has an array where a number belongs")),
    }
}

/// Reads the definition that follows `DEFINE_ABBREV`.
fn read_abbreviation(bits: &mut Bits<'_>) -> Result<Abbreviation> {
    let count = bits.vbr(5)?;
    if count > MAX_OPERANDS {
        return Err(bits.damaged("an abbreviation has too many operands"));
    }
    (0..count).map(|_| read_abbrev_op(bits)).collect()
}

fn read_abbrev_op(bits: &mut Bits<'_>) -> Result<AbbrevOp> {
    let is_literal = bits.fixed(1)? == 1;
    if is_literal {
        return bits.vbr(8).map(AbbrevOp::Literal);
    }
    match bits.fixed(3)? {
        encoding @ (ENCODING_FIXED | ENCODING_VBR) => match u32::try_from(bits.vbr(5)?) {
            Ok(0) => Ok(AbbrevOp::Literal(0)),
            Ok(width @ 1..=32) if encoding == ENCODING_FIXED => Ok(AbbrevOp::Fixed(width)),
            Ok(width @ 2..=32) => Ok(AbbrevOp::Vbr(width)),
            _ => Err(bits.damaged("an abbreviation has an impossible width")),
        },
        ENCODING_ARRAY => Ok(AbbrevOp::Array),
        ENCODING_CHAR6 => Ok(AbbrevOp::Char6),
        ENCODING_BLOB => Ok(AbbrevOp::Blob),
        _ => Err(bits.damaged("an abbreviation has an unknown kind of operand")),
    }
}
