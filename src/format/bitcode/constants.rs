//! Constants. Each record but the one that sets the current type defines the next value number, and names its operands
//! by their numbers.

use foldhash::HashSet;

use super::{
    CONSTANTS_BLOCK,
    flow::POINTER_CASTS,
    layout::{Decoder, Operand},
    module::Module,
    stream::{Array, Block, BlockInfo},
    unknown,
};
use crate::base::Result;

pub(super) const SET_TYPE: u64 = 1;
const NULL: u64 = 2;
const UNDEFINED: u64 = 3;
pub(super) const INTEGER: u64 = 4;
const WIDE_INTEGER: u64 = 5;
const FLOAT: u64 = 6;
pub(super) const AGGREGATE: u64 = 7;
const STRING: u64 = 8;
/// A string whose final NUL is not stored.
pub(super) const C_STRING: u64 = 9;
const BINARY: u64 = 10;
pub(super) const CAST: u64 = 11;
const OLD_GEP: u64 = 12;
const OLD_GEP_IN_BOUNDS: u64 = 20;
const BLOCK_ADDRESS: u64 = 21;
/// An array or vector of numbers.
pub(super) const DATA: u64 = 22;
const OLD_GEP_IN_RANGE: u64 = 24;
pub(super) const POISON: u64 = 26;
const DSO_LOCAL_EQUIVALENT: u64 = 27;
pub(super) const INLINE_ASSEMBLY: u64 = 30;
const GEP_IN_RANGE: u64 = 31;
const GEP: u64 = 32;
const BYTE: u64 = 35;
const WIDE_BYTE: u64 = 36;

/// No table has an entry with this number.
const NO_TYPE: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Constant<'c> {
    pub(super) code: u64,
    pub(super) of_type: u64,
    fields: &'c [u64],
}

impl Constant<'_> {
    /// Whether all its fields are plain numbers.
    pub(super) fn is_plain(&self) -> bool {
        let is_number = matches!(self.code, INTEGER | WIDE_INTEGER | FLOAT | BYTE | WIDE_BYTE);
        is_number || matches!(self.code, NULL | UNDEFINED | POISON | STRING | C_STRING | DATA)
    }

    /// Whether it is a pointer into the same object as its first operand.
    pub(super) fn moves_pointer(&self) -> bool {
        match self.code {
            CAST => self.fields.first().is_some_and(|opcode| POINTER_CASTS.contains(opcode)),
            code => matches!(code, GEP | GEP_IN_RANGE | OLD_GEP | OLD_GEP_IN_BOUNDS | OLD_GEP_IN_RANGE),
        }
    }

    pub(super) fn decode(&self, operands: &mut Vec<Operand>) -> Result<()> {
        let mut decoder = Decoder::new(self.fields, 0, operands);
        let layout = match self.code {
            _ if self.is_plain() => "*.",
            AGGREGATE => "*a",
            BINARY => ".aa.",
            CAST => ".ta",
            BLOCK_ADDRESS => "ta.",
            DSO_LOCAL_EQUIVALENT => "ta",
            INLINE_ASSEMBLY => "t*.",
            OLD_GEP | OLD_GEP_IN_BOUNDS if self.fields.len() % 2 == 1 => "t*ta",
            GEP | OLD_GEP_IN_RANGE => "t.*ta",
            GEP_IN_RANGE => {
                decoder.follow("t.");
                decoder.ranges(1);
                "*ta"
            }
            _ => return Err(unknown("constant")),
        };
        decoder.finish(layout, "constant")
    }
}

#[derive(Clone, Copy)]
struct Entry {
    code: u64,
    of_type: u64,
    /// Its fields reach from the end of the previous entry's to here.
    end: usize,
}

/// A run of values: the module's constants, which follow the globals, and for a while those of one function.
#[derive(Default)]
pub(crate) struct Constants<'a> {
    first: u64,
    entries: Vec<Entry>,
    fields: Vec<u64>,
    /// The content of strings and tables, by their sorted value numbers.
    arrays: Vec<(u64, Array<'a>)>,
    /// The text of all inline assembly that has been read.
    pub(super) assembly: Vec<Vec<u8>>,
    /// Some constant is of a kind whose operands cannot be told.
    pub(super) has_unknown: bool,
    pub(super) has_block_address: bool,
}

impl<'a> Module<'a> {
    pub(crate) fn constants(&self) -> Result<Constants<'a>> {
        let mut constants = Constants::starting_at(self.globals.len() as u64);
        self.blocks(CONSTANTS_BLOCK).try_for_each(|block| constants.read(block, &self.block_info))?;
        Ok(constants)
    }
}

impl<'a> Constants<'a> {
    pub(super) fn starting_at(first: u64) -> Self {
        Self { first, ..Self::default() }
    }

    pub(super) fn read(&mut self, block: &Block<'a>, info: &BlockInfo) -> Result<()> {
        let (mut of_type, mut operands) = (NO_TYPE, Vec::new());
        block.reader(info).leave_packed(&[STRING, C_STRING, DATA]).for_each_record(|record| {
            let constant = Constant { code: record.code, of_type, fields: &record.fields };
            if record.code == SET_TYPE {
                of_type = record.field(0);
                return Ok(());
            }
            if record.code == INLINE_ASSEMBLY {
                // A type, flags, the length of the text, the text and the constraints.
                let length = usize::try_from(record.field(2)).unwrap_or(usize::MAX);
                self.assembly.push(record.bytes().skip(3).take(length).collect());
            }
            self.has_unknown |= !constant.is_plain() && constant.decode(&mut operands).is_err();
            self.has_block_address |= record.code == BLOCK_ADDRESS;
            let value = self.end();
            self.arrays.extend(record.packed.map(|array| (value, array)));
            self.fields.extend(&record.fields);
            self.entries.push(Entry { code: record.code, of_type, end: self.fields.len() });
            Ok(())
        })
    }

    /// The next value's number.
    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// Runs `work` with a function's arguments numbered next, and then forgets them and the values that it has read.
    pub(super) fn in_function<T>(&mut self, arguments: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let (entries, fields, arrays) = (self.entries.len(), self.fields.len(), self.arrays.len());
        self.entries.resize(entries + arguments, Entry { code: UNDEFINED, of_type: NO_TYPE, end: fields });
        let result = work(self);
        self.entries.truncate(entries);
        self.fields.truncate(fields);
        self.arrays.truncate(arrays);
        result
    }

    pub(super) fn global(&self, value: u64) -> Option<usize> {
        usize::try_from(value).ok().filter(|_| value < self.first)
    }

    pub(super) fn get(&self, value: u64) -> Option<Constant<'_>> {
        let index = usize::try_from(value.checked_sub(self.first)?).ok()?;
        let Entry { code, of_type, end } = *self.entries.get(index)?;
        let start = index.checked_sub(1).map_or(0, |previous| self.entries[previous].end);
        Some(Constant { code, of_type, fields: &self.fields[start..end] })
    }

    /// The content of a string or table, which then has no fields.
    pub(super) fn array(&self, value: u64) -> Option<Array<'a>> {
        self.arrays.binary_search_by_key(&value, |&(value, _)| value).ok().map(|index| self.arrays[index].1)
    }

    fn fields(&self, value: u64, code: u64) -> Option<&[u64]> {
        self.get(value).filter(|constant| constant.code == code).map(|constant| constant.fields)
    }

    /// An integer, extended with its sign to 64 bits.
    pub(crate) fn integer(&self, value: u64) -> Option<u64> {
        let Some(&stored) = self.fields(value, INTEGER).and_then(<[u64]>::first) else {
            return self.fields(value, NULL).map(|_| 0);
        };
        // The lowest bit is the sign, and "minus zero" is the lowest number.
        Some(match stored {
            1 => 1 << 63,
            _ if stored & 1 == 1 => (stored >> 1).wrapping_neg(),
            _ => stored >> 1,
        })
    }

    /// The value numbers of a structure's or array's elements.
    pub(crate) fn elements(&self, value: u64) -> Option<&[u64]> {
        self.fields(value, AGGREGATE)
    }

    /// The value that a pointer was cast from, or the value itself.
    pub(crate) fn without_cast(&self, value: u64) -> u64 {
        self.fields(value, CAST).and_then(|fields| fields.get(2).copied()).unwrap_or(value)
    }

    /// A byte array, and about where it lies in the file.
    pub(crate) fn bytes(&self, value: u64) -> Option<(usize, Vec<u8>)> {
        let array = self.array(value)?;
        match self.get(value)?.code {
            STRING => Some((array.offset(), array.bytes().ok()?)),
            C_STRING => Some((0, [array.bytes().ok()?, vec![0]].concat())),
            _ => None,
        }
    }

    pub(super) fn is_assembly(&self, value: u64) -> bool {
        self.fields(value, INLINE_ASSEMBLY).is_some()
    }

    /// Calls `found` for each global that the value is, or is built from.
    #[inline]
    pub(super) fn globals_in(&self, value: u64, mut found: impl FnMut(usize)) {
        let compound = |value| self.get(value).filter(|constant| !constant.is_plain());
        if let Some(global) = self.global(value) {
            found(global);
        } else if compound(value).is_some() {
            let (mut pending, mut seen, mut operands) = (vec![value], HashSet::default(), Vec::new());
            while let Some(value) = pending.pop() {
                match (self.global(value), compound(value)) {
                    (Some(global), _) => found(global),
                    (_, Some(constant)) if seen.insert(value) && constant.decode(&mut operands).is_ok() => {
                        pending.extend(operands.iter().filter_map(Operand::value));
                    }
                    _ => {}
                }
            }
        }
    }
}
