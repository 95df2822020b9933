//! The records of a constants block, which a module and each of its functions may have.
//!
//! Constants share one numbering with all other values, and follow the globals. [`CST_CODE_SETTYPE`] sets the type of
//! the constants after it. Every other record defines the next value number, and names its operands by their numbers.
//! `CE` in a record's name stands for a constant expression, and `GEP` for `getelementptr`.
//!
//! A *record* is a code and a list of numbers, its *fields*. [`Module::constants`] reads the records into
//! [`Constants`], which looks a constant up by its value number.

use foldhash::HashSet;

use super::{
    CONSTANTS_BLOCK_ID,
    instructions::POINTER_CASTS,
    layout::{Decoder, Operand},
    module::Module,
    stream::{Array, Block, BlockInfo},
    unknown,
};
use crate::base::Result;

pub(super) const CST_CODE_SETTYPE: u64 = 1;
const CST_CODE_NULL: u64 = 2;
const CST_CODE_UNDEF: u64 = 3;
pub(super) const CST_CODE_INTEGER: u64 = 4;
const CST_CODE_WIDE_INTEGER: u64 = 5;
const CST_CODE_FLOAT: u64 = 6;
pub(super) const CST_CODE_AGGREGATE: u64 = 7;
const CST_CODE_STRING: u64 = 8;
/// A string whose final NUL is not stored.
pub(super) const CST_CODE_CSTRING: u64 = 9;
const CST_CODE_CE_BINOP: u64 = 10;
pub(super) const CST_CODE_CE_CAST: u64 = 11;
const CST_CODE_CE_GEP_OLD: u64 = 12;
const CST_CODE_CE_INBOUNDS_GEP: u64 = 20;
const CST_CODE_BLOCKADDRESS: u64 = 21;
/// An array or vector of numbers.
pub(super) const CST_CODE_DATA: u64 = 22;
const CST_CODE_CE_GEP_WITH_INRANGE_INDEX_OLD: u64 = 24;
pub(super) const CST_CODE_POISON: u64 = 26;
const CST_CODE_DSO_LOCAL_EQUIVALENT: u64 = 27;
pub(super) const CST_CODE_INLINEASM: u64 = 30;
const CST_CODE_CE_GEP_WITH_INRANGE: u64 = 31;
const CST_CODE_CE_GEP: u64 = 32;
const CST_CODE_BYTE: u64 = 35;
const CST_CODE_WIDE_BYTE: u64 = 36;

/// The type of a value whose type is not known. No table has an entry with this number.
const NO_TYPE: u64 = u64::MAX;

/// The record of one constant.
#[derive(Clone, Copy)]
pub(super) struct Constant<'c> {
    pub(super) code: u64,
    pub(super) type_id: u64,
    fields: &'c [u64],
}

impl Constant<'_> {
    /// Whether the constant is a literal, whose fields refer to no other value or type.
    pub(super) fn is_plain(&self) -> bool {
        let is_number = matches!(
            self.code,
            CST_CODE_INTEGER | CST_CODE_WIDE_INTEGER | CST_CODE_FLOAT | CST_CODE_BYTE | CST_CODE_WIDE_BYTE
        );
        is_number
            || matches!(
                self.code,
                CST_CODE_NULL | CST_CODE_UNDEF | CST_CODE_POISON | CST_CODE_STRING | CST_CODE_CSTRING | CST_CODE_DATA
            )
    }

    /// Whether the constant is a pointer into the same object as its first operand.
    pub(super) fn moves_pointer(&self) -> bool {
        match self.code {
            CST_CODE_CE_CAST => self.fields.first().is_some_and(|opcode| POINTER_CASTS.contains(opcode)),
            code => matches!(
                code,
                CST_CODE_CE_GEP
                    | CST_CODE_CE_GEP_WITH_INRANGE
                    | CST_CODE_CE_GEP_OLD
                    | CST_CODE_CE_INBOUNDS_GEP
                    | CST_CODE_CE_GEP_WITH_INRANGE_INDEX_OLD
            ),
        }
    }

    /// Fills `operands` with one operand for each field. The [layouts](super::layout) below have a letter for each
    /// field: `a` is a value's number, `t` is a type, `.` is a plain number, and what follows `*` repeats.
    pub(super) fn decode(&self, operands: &mut Vec<Operand>) -> Result<()> {
        let mut decoder = Decoder::new(self.fields, 0, operands);
        let layout = match self.code {
            _ if self.is_plain() => "*.",
            CST_CODE_AGGREGATE => "*a",
            CST_CODE_CE_BINOP => ".aa.",
            CST_CODE_CE_CAST => ".ta",
            CST_CODE_BLOCKADDRESS => "ta.",
            CST_CODE_DSO_LOCAL_EQUIVALENT => "ta",
            CST_CODE_INLINEASM => "t*.",
            CST_CODE_CE_GEP_OLD | CST_CODE_CE_INBOUNDS_GEP if self.fields.len() % 2 == 1 => "t*ta",
            CST_CODE_CE_GEP | CST_CODE_CE_GEP_WITH_INRANGE_INDEX_OLD => "t.*ta",
            CST_CODE_CE_GEP_WITH_INRANGE => {
                decoder.follow("t.");
                decoder.ranges(1);
                "*ta"
            }
            _ => return Err(unknown("constant")),
        };
        decoder.finish(layout, "constant")
    }
}

/// A constant whose fields lie in [`Constants::fields`].
#[derive(Clone, Copy)]
struct StoredConstant {
    code: u64,
    type_id: u64,
    /// Where the constant's fields end. They start where those of the previous constant end.
    end: usize,
}

/// Constants with consecutive value numbers: those of a module, those of a function, or the first followed by the
/// second.
#[derive(Default)]
pub(crate) struct Constants<'a> {
    /// The value number of the first entry.
    first: u64,
    entries: Vec<StoredConstant>,
    /// The fields of all entries, end to end.
    fields: Vec<u64>,
    /// The content of strings and tables, which stays in the file, sorted by value number.
    arrays: Vec<(u64, Array<'a>)>,
    /// The text of all inline assembly that has been read.
    pub(super) assembly: Vec<Vec<u8>>,
    /// Whether some constant is of a kind whose operands are not known.
    pub(super) has_unknown: bool,
    /// Whether some constant is the address of a basic block.
    pub(super) has_block_address: bool,
}

impl<'a> Module<'a> {
    /// Reads the constants that lie outside the module's functions.
    pub(crate) fn constants(&self) -> Result<Constants<'a>> {
        let mut constants = Constants::starting_at(self.globals.len() as u64);
        self.blocks(CONSTANTS_BLOCK_ID).try_for_each(|block| constants.read(block, &self.block_info))?;
        Ok(constants)
    }
}

impl<'a> Constants<'a> {
    pub(super) fn starting_at(first: u64) -> Self {
        Self { first, ..Self::default() }
    }

    /// Adds the content of a constants block.
    pub(super) fn read(&mut self, block: &Block<'a>, info: &BlockInfo) -> Result<()> {
        let mut type_id = NO_TYPE;
        let mut operands = Vec::new();
        block.reader(info).leave_packed(&[CST_CODE_STRING, CST_CODE_CSTRING, CST_CODE_DATA]).for_each_record(|record| {
            let constant = Constant { code: record.code, type_id, fields: &record.fields };
            if record.code == CST_CODE_SETTYPE {
                type_id = record.field(0);
                return Ok(());
            }
            if record.code == CST_CODE_INLINEASM {
                // The fields are a type, flags, the length of the text, the text and the constraints.
                let length = usize::try_from(record.field(2)).unwrap_or(usize::MAX);
                self.assembly.push(record.bytes().skip(3).take(length).collect());
            }
            self.has_unknown |= !constant.is_plain() && constant.decode(&mut operands).is_err();
            self.has_block_address |= record.code == CST_CODE_BLOCKADDRESS;
            if let Some(array) = record.packed {
                self.arrays.push((self.end(), array));
            }
            self.fields.extend(&record.fields);
            self.entries.push(StoredConstant { code: record.code, type_id, end: self.fields.len() });
            Ok(())
        })
    }

    /// The next value's number.
    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// Runs `work` with a function's arguments numbered next. Afterwards it forgets the arguments and the constants
    /// that `work` has added, since the next function uses the same numbers.
    pub(super) fn in_function<T>(&mut self, arguments: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let entry_count = self.entries.len();
        let field_count = self.fields.len();
        let array_count = self.arrays.len();
        self.entries.resize(
            entry_count + arguments,
            StoredConstant { code: CST_CODE_UNDEF, type_id: NO_TYPE, end: field_count },
        );
        let result = work(self);
        self.entries.truncate(entry_count);
        self.fields.truncate(field_count);
        self.arrays.truncate(array_count);
        result
    }

    /// The index of the global that has this value number. Only a module's own constants can tell, since they start
    /// where the globals end.
    pub(super) fn global(&self, value: u64) -> Option<usize> {
        if value < self.first { usize::try_from(value).ok() } else { None }
    }

    pub(super) fn get(&self, value: u64) -> Option<Constant<'_>> {
        let index = usize::try_from(value.checked_sub(self.first)?).ok()?;
        let StoredConstant { code, type_id, end } = *self.entries.get(index)?;
        let start = index.checked_sub(1).map_or(0, |previous| self.entries[previous].end);
        Some(Constant { code, type_id, fields: &self.fields[start..end] })
    }

    /// The content of a string or table. Such a constant has no fields.
    pub(super) fn array(&self, value: u64) -> Option<Array<'a>> {
        self.arrays.binary_search_by_key(&value, |&(value, _)| value).ok().map(|index| self.arrays[index].1)
    }

    /// The fields of the constant with this number, if the constant has this record code.
    fn fields(&self, value: u64, code: u64) -> Option<&[u64]> {
        self.get(value).filter(|constant| constant.code == code).map(|constant| constant.fields)
    }

    /// The value of an integer constant, extended with its sign to 64 bits. Any null constant counts as 0.
    pub(crate) fn integer(&self, value: u64) -> Option<u64> {
        let Some(&stored) = self.fields(value, CST_CODE_INTEGER).and_then(<[u64]>::first) else {
            return self.fields(value, CST_CODE_NULL).map(|_| 0);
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
        self.fields(value, CST_CODE_AGGREGATE)
    }

    /// The value that a pointer was cast from, or the value itself.
    pub(crate) fn without_cast(&self, value: u64) -> u64 {
        self.fields(value, CST_CODE_CE_CAST).and_then(|fields| fields.get(2).copied()).unwrap_or(value)
    }

    /// The content of a byte array, after its approximate offset in the file. The offset is 0 for a C string.
    pub(crate) fn bytes(&self, value: u64) -> Option<(usize, Vec<u8>)> {
        let array = self.array(value)?;
        match self.get(value)?.code {
            CST_CODE_STRING => Some((array.offset(), array.bytes().ok()?)),
            CST_CODE_CSTRING => Some((0, [array.bytes().ok()?, vec![0]].concat())),
            _ => None,
        }
    }

    pub(super) fn is_assembly(&self, value: u64) -> bool {
        self.fields(value, CST_CODE_INLINEASM).is_some()
    }

    /// Calls `visit` with the index of each global that the value is, or is built from.
    #[inline]
    pub(super) fn globals_in(&self, value: u64, mut visit: impl FnMut(usize)) {
        let compound = |value| self.get(value).filter(|constant| !constant.is_plain());
        if let Some(global) = self.global(value) {
            visit(global);
        } else if compound(value).is_some() {
            let (mut pending, mut seen, mut operands) = (vec![value], HashSet::default(), Vec::new());
            while let Some(value) = pending.pop() {
                match (self.global(value), compound(value)) {
                    (Some(global), _) => visit(global),
                    (_, Some(constant)) if seen.insert(value) && constant.decode(&mut operands).is_ok() => {
                        pending.extend(operands.iter().filter_map(Operand::value));
                    }
                    _ => {}
                }
            }
        }
    }
}
