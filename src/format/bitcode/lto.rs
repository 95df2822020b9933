//! What decides how LTO treats a file: its summary, what it keeps unasked, and the files that its assembly reads.

use bstr::ByteSlice;

use super::{
    Bitcode, CONSTANTS_BLOCK, FULL_SUMMARY_BLOCK, FUNCTION_BLOCK, Linkage, METADATA_BLOCK, THIN_SUMMARY_BLOCK,
    Visibility, metadata,
    stream::{Block, Item, Record},
};
use crate::base::Result;

/// The bit that turns the summary's block ID into one that no reader knows, and that all therefore skip.
const UNKNOWN_ID_BIT: usize = 6;
/// The ID that a summary for ThinLTO has after [`Bitcode::without_thin_summary`].
pub(super) const HIDDEN_SUMMARY_BLOCK: u64 = THIN_SUMMARY_BLOCK | 1 << UNKNOWN_ID_BIT;
const SPLIT_FLAG: &str = "EnableSplitLTOUnit";

/// What a file shows of the optimiser's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Optimisation {
    /// It has a summary, and so was compiled for LTO, which does the rest.
    LeftToLto,
    Finished,
    /// It has no kernel on which the optimiser has left its mark.
    NoSign,
}

impl<'a> Bitcode<'a> {
    pub(crate) fn optimisation(&self) -> Result<Optimisation> {
        const SUMMARIES: [u64; 3] = [FULL_SUMMARY_BLOCK, THIN_SUMMARY_BLOCK, HIDDEN_SUMMARY_BLOCK];
        let mut found = Optimisation::NoSign;
        for module in self.modules() {
            let module = module?;
            if module.blocks.iter().any(|block| SUMMARIES.contains(&block.id)) {
                return Ok(Optimisation::LeftToLto);
            }
            // Only the optimiser finds out that nothing depends on a kernel's address.
            if module.globals.iter().any(|global| global.is_kernel && global.address_is_unnamed) {
                found = Optimisation::Finished;
            }
        }
        Ok(found)
    }

    fn thin_summaries(&self) -> Result<Vec<Block<'a>>> {
        let mut summaries = Vec::new();
        for module in self.modules() {
            summaries.extend(module?.blocks(THIN_SUMMARY_BLOCK));
        }
        Ok(summaries)
    }

    /// Whether a linker compiles it by itself, with ThinLTO, rather than merging it with the other modules.
    pub(crate) fn is_thin(&self) -> Result<bool> {
        Ok(!self.thin_summaries()?.is_empty())
    }

    /// A copy of `file`, which this was parsed from, for full LTO.
    pub(crate) fn without_thin_summary(&self, file: &[u8]) -> Result<Vec<u8>> {
        let mut copy = file.to_vec();
        for bit in self.thin_summaries()?.iter().map(|block| block.id_position + UNKNOWN_ID_BIT) {
            copy[bit / 8] |= 1 << (bit % 8);
        }
        // Full LTO's modules have this flag on and ThinLTO's off, and the two may not be merged. A small letter hides it.
        for module in self.modules() {
            module?.records(METADATA_BLOCK, |record| {
                let strings = record.blob.filter(|_| record.code == metadata::STRINGS).unwrap_or_default();
                if let Some(at) = strings.find(SPLIT_FLAG).and_then(|at| file.element_offset(&strings[at])) {
                    copy[at].make_ascii_lowercase();
                }
                Ok(())
            })?;
        }
        Ok(copy)
    }

    /// The definitions that reach the image even if nothing refers to them, or `None` if there is assembly outside any
    /// function, which could define anything.
    pub(crate) fn roots(&self) -> Result<Option<Vec<&'a [u8]>>> {
        let mut roots = Vec::new();
        for module in self.modules() {
            let module = module?;
            if !module.assembly.trim_ascii().is_empty() {
                return Ok(None);
            }
            let mut lists = Vec::new();
            for global in module.globals.iter().filter(|global| !global.is_declaration) {
                let is_exported = !global.linkage.is_local() && global.visibility != Visibility::Hidden;
                match global.name {
                    _ if global.is_keep_list() => lists.extend(global.initializer),
                    _ if global.linkage == Linkage::AvailableExternally => {}
                    name if is_exported
                        || global.is_kernel
                        || global.section != 0
                        || global.linkage == Linkage::Appending =>
                    {
                        roots.push(name)
                    }
                    _ => {}
                }
            }
            if !lists.is_empty() {
                let constants = module.constants()?;
                lists
                    .into_iter()
                    .for_each(|list| constants.globals_in(list, |index| roots.push(module.globals[index].name)));
            }
        }
        Ok(Some(roots))
    }

    /// Whether some of its assembly has `.incbin` or `.include`.
    pub(crate) fn includes_files(&self) -> Result<bool> {
        let includes =
            |text: &Vec<u8>| [".incbin", ".include"].iter().any(|name| text.to_ascii_lowercase().contains_str(name));
        for module in self.modules() {
            let module = module?;
            let (mut constants, mut record) = (module.constants()?, Record::default());
            for function in module.blocks(FUNCTION_BLOCK) {
                let mut reader = function.reader(&module.block_info);
                while let Some(item) = reader.next(&mut record)? {
                    if let Item::Block(block @ Block { id: CONSTANTS_BLOCK, .. }) = item {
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
