//! What decides how LTO treats a bitcode file: its summary, what it keeps unasked, and the files that its assembly
//! reads.
//!
//! A file that is compiled for LTO has a *summary* block. The block's ID tells a linker whether to merge the module
//! with the others (full LTO) or to compile it by itself (ThinLTO).
//!
//! A device link asks these questions of each bitcode input before it runs LTO. The *image* is the device code that the
//! link makes.

use bstr::ByteSlice;

use super::{
    Bitcode, CONSTANTS_BLOCK_ID, FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID, FUNCTION_BLOCK_ID, GLOBALVAL_SUMMARY_BLOCK_ID,
    Global, Linkage, METADATA_BLOCK_ID, Visibility, metadata,
    stream::{Block, BlockItem, Record},
};
use crate::base::Result;

/// The index of the bit that turns the ID of a summary block into an ID that no reader knows, so that all readers skip
/// the block.
const UNKNOWN_ID_BIT: usize = 6;
/// The ID that a summary for ThinLTO has after [`Bitcode::without_thin_summary`].
pub(super) const HIDDEN_SUMMARY_BLOCK_ID: u64 = GLOBALVAL_SUMMARY_BLOCK_ID | 1 << UNKNOWN_ID_BIT;
/// The key of a module flag that is on for full LTO and off for ThinLTO. Modules that differ in it cannot be merged.
const SPLIT_FLAG: &str = "EnableSplitLTOUnit";

/// What a file shows of the optimiser's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Optimisation {
    /// The file has a summary, and so was compiled for LTO, which finishes the optimisation.
    LeftToLto,
    /// The file has no summary, and the optimiser has left its mark on one of its kernels.
    Finished,
    /// The file has no summary, and no kernel on which the optimiser has left its mark.
    NoSign,
}

impl<'a> Bitcode<'a> {
    /// How far the optimiser has got with the file.
    pub(crate) fn optimisation(&self) -> Result<Optimisation> {
        const SUMMARIES: [u64; 3] =
            [FULL_LTO_GLOBALVAL_SUMMARY_BLOCK_ID, GLOBALVAL_SUMMARY_BLOCK_ID, HIDDEN_SUMMARY_BLOCK_ID];
        let mut optimisation = Optimisation::NoSign;
        for module in self.modules() {
            let module = module?;
            if module.blocks.iter().any(|block| SUMMARIES.contains(&block.id)) {
                return Ok(Optimisation::LeftToLto);
            }
            // Only the optimiser finds out that nothing depends on a kernel's address.
            if module.globals.iter().any(|global| global.is_kernel && global.address_is_unnamed) {
                optimisation = Optimisation::Finished;
            }
        }
        Ok(optimisation)
    }

    fn thin_summaries(&self) -> Result<Vec<Block<'a>>> {
        let mut summaries = Vec::new();
        for module in self.modules() {
            summaries.extend(module?.blocks(GLOBALVAL_SUMMARY_BLOCK_ID));
        }
        Ok(summaries)
    }

    /// Whether a linker compiles the file by itself, with ThinLTO, rather than merging it with the other modules.
    pub(crate) fn is_thin(&self) -> Result<bool> {
        Ok(!self.thin_summaries()?.is_empty())
    }

    /// A copy of `file`, which `self` was parsed from, that a linker takes for full LTO. The summary is hidden rather
    /// than removed, so nothing in the file moves.
    pub(crate) fn without_thin_summary(&self, file: &[u8]) -> Result<Vec<u8>> {
        let mut copy = file.to_vec();
        for bit in self.thin_summaries()?.iter().map(|block| block.id_position + UNKNOWN_ID_BIT) {
            copy[bit / 8] |= 1 << (bit % 8);
        }
        // With a small first letter, LLVM no longer knows the flag that would keep the module from being merged.
        for module in self.modules() {
            module?.records(METADATA_BLOCK_ID, |record| {
                if record.code == metadata::METADATA_STRINGS
                    && let Some(strings) = record.blob
                    && let Some(offset_in_blob) = strings.find(SPLIT_FLAG)
                    && let Some(offset_in_file) = file.element_offset(&strings[offset_in_blob])
                {
                    copy[offset_in_file].make_ascii_lowercase();
                }
                Ok(())
            })?;
        }
        Ok(copy)
    }

    /// The names of the definitions that reach the image even if nothing refers to them. The result is `None` if there
    /// is assembly outside any function, which could define anything.
    pub(crate) fn roots(&self) -> Result<Option<Vec<&'a [u8]>>> {
        let mut roots = Vec::new();
        for module in self.modules() {
            let module = module?;
            if !module.assembly.trim_ascii().is_empty() {
                return Ok(None);
            }
            let mut keep_lists = Vec::new();
            for global in module.globals.iter().filter(|global| !global.is_declaration) {
                if global.is_keep_list() {
                    keep_lists.extend(global.initializer);
                } else if is_root(global) {
                    roots.push(global.name);
                }
            }
            if !keep_lists.is_empty() {
                let constants = module.constants()?;
                for list in keep_lists {
                    constants.globals_in(list, |index| roots.push(module.globals[index].name));
                }
            }
        }
        Ok(Some(roots))
    }

    /// Whether some of the file's assembly, inside or outside a function, has `.incbin` or `.include`.
    pub(crate) fn includes_files(&self) -> Result<bool> {
        let includes =
            |text: &Vec<u8>| [".incbin", ".include"].iter().any(|name| text.to_ascii_lowercase().contains_str(name));
        for module in self.modules() {
            let module = module?;
            let mut constants = module.constants()?;
            let mut record = Record::default();
            // Reading a function's constants adds its inline assembly to `constants.assembly`.
            for function in module.blocks(FUNCTION_BLOCK_ID) {
                let mut reader = function.reader(&module.block_info);
                while let Some(item) = reader.next(&mut record)? {
                    if let BlockItem::Block(block @ Block { id: CONSTANTS_BLOCK_ID, .. }) = item {
                        constants.in_function(0, |constants| constants.read(&block, &module.block_info))?;
                    }
                }
            }
            if includes(&module.assembly) || constants.assembly.iter().any(includes) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether a definition reaches the image even if neither code nor a list such as `llvm.used` refers to it.
fn is_root(global: &Global<'_>) -> bool {
    match global.linkage {
        // The definition is only a copy for the optimiser, and no code is made from it.
        Linkage::AvailableExternally => false,
        // LLVM acts on its own lists, such as that of the constructors.
        Linkage::Appending => true,
        linkage => {
            let is_exported = !linkage.is_local() && global.visibility != Visibility::Hidden;
            let has_section = global.section != 0;
            is_exported || global.is_kernel || has_section
        }
    }
}
