//! The symbols of a bitcode file, as a linker sees them.
//!
//! LLVM stores a table for linkers (`llvm::irsymtab`, in `IRSymtab.h`), made of 32-bit words. Word 0 is its version,
//! and words 7 and 8 give the offset and count of the symbols. A symbol has six words: its name and its IR name as
//! (offset, length) in the string table, its COMDAT, and flags. A module with no target has no table. The symbols are
//! then worked out from the module's own records, as they are if the table's version is unknown.
//!
//! [`Bitcode::symbols`] returns them in the form that fatlink uses for every kind of object. The *allowance* limits how
//! many bytes of names a damaged file can make fatlink read.

use super::{Bitcode, Kind, Linkage, Visibility, string_at};
use crate::base::{Cursor, ReadAllowance, Result, Symbol, SymbolState};

const KNOWN_VERSIONS: std::ops::RangeInclusive<u32> = 2..=4;
/// The byte offset in the table of the symbols' offset and count.
const SYMBOL_RANGE_OFFSET: u64 = 28;

/// The bytes between a symbol's name and its flags, which hold its IR name and its COMDAT.
const IR_NAME_AND_COMDAT_SIZE: u64 = 12;

// The masks of a symbol's flags (`storage::Symbol::FlagBits`).
const FB_VISIBILITY: u32 = 0x3;
const FB_UNDEFINED: u32 = 0x8;
const FB_WEAK: u32 = 0x10;
const FB_COMMON: u32 = 0x20;
const FB_GLOBAL: u32 = 0x400;
/// This flag marks a symbol that only LLVM itself uses, such as an intrinsic.
const FB_FORMAT_SPECIFIC: u32 = 0x800;
const FB_EXECUTABLE: u32 = 0x2000;

impl<'a> Bitcode<'a> {
    /// The symbols that the file defines for other files, or needs from them.
    pub(crate) fn symbols(&self) -> Result<Vec<Symbol<'a>>> {
        let table = self.symbol_table.map(|table| Cursor::new(table, "bitcode symbol table"));
        match table {
            Some(mut table) if table.clone().u32().is_ok_and(|version| KNOWN_VERSIONS.contains(&version)) => {
                table = table.at(SYMBOL_RANGE_OFFSET)?;
                let (offset, count) = (table.u32()?, table.u32()?);
                self.table_symbols(table.at(offset.into())?, count)
            }
            _ => self.module_symbols(),
        }
    }

    /// Reads `count` symbols from the table for linkers. `table` must stand at the first one.
    fn table_symbols(&self, mut table: Cursor<'_>, count: u32) -> Result<Vec<Symbol<'a>>> {
        let mut symbols = Vec::new();
        let mut allowance = ReadAllowance::new(self.len, "bitcode");
        for _ in 0..count {
            let (offset, size) = (table.u32()?, table.u32()?);
            table.take(IR_NAME_AND_COMDAT_SIZE)?;
            let flags = table.u32()?;
            let has = |flag: u32| flags & flag != 0;
            if has(FB_GLOBAL) && !has(FB_FORMAT_SPECIFIC) {
                let name = allowance.count(string_at(self.strings, offset.into(), size.into())?)?;
                let state = match (has(FB_UNDEFINED), has(FB_COMMON)) {
                    (true, _) => SymbolState::Undefined,
                    (_, true) => SymbolState::Common,
                    _ => SymbolState::Defined,
                };
                symbols.push(Symbol {
                    name,
                    state,
                    weak: has(FB_WEAK),
                    function: has(FB_EXECUTABLE),
                    hidden: has(FB_VISIBILITY),
                });
            }
        }
        Ok(symbols)
    }

    /// Works the symbols out from the records of the modules' globals.
    fn module_symbols(&self) -> Result<Vec<Symbol<'a>>> {
        let mut symbols = Vec::new();
        for module in self.modules() {
            for global in module?.globals {
                let state = match global.linkage {
                    linkage if linkage.is_local() || global.name.starts_with(b"llvm.") => continue,
                    Linkage::AvailableExternally => SymbolState::Undefined,
                    _ if global.is_declaration => SymbolState::Undefined,
                    Linkage::Common => SymbolState::Common,
                    _ => SymbolState::Defined,
                };
                symbols.push(Symbol {
                    name: global.symbol_name(),
                    state,
                    weak: global.linkage.is_weak(),
                    function: global.kind == Kind::Function,
                    hidden: global.visibility != Visibility::Default,
                });
            }
        }
        Ok(symbols)
    }
}
