//! Writes slices, or takes them from the last link of the program.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;
use indexmap::IndexSet;

use super::program::{BitcodeUnit, Id, Program};
use crate::{
    base::{Arena, Result},
    format::bitcode::{KeepList, Linkage, Selection, SliceMember, Visibility},
    jobs::cache::Memo,
};

/// One module of one program, as one job needs it.
pub(super) struct SliceRequest<'r, 'u, 'a> {
    pub(super) program: &'r Program<'u, 'a>,
    pub(super) unit: usize,
    pub(super) selection: Selection,
}

impl<'u, 'a> SliceRequest<'_, 'u, 'a> {
    fn source(&self) -> &BitcodeUnit<'u, 'a> {
        &self.program.units[self.unit]
    }

    /// A hash of all that the slice's bytes depend on.
    fn key(&self) -> blake3::Hash {
        let mut hasher = KeyHasher(blake3::Hasher::new_keyed(self.source().digest.as_bytes()));
        hasher.write(self.program.build_ids.digest().as_bytes());
        self.selection.hash(&mut hasher);
        hasher.0.finalize()
    }

    fn write(&self) -> Result<Vec<u8>> {
        let slice = self.source().graph.rewrite(&self.selection, &|text| self.program.build_ids.stable(text));
        slice.map_err(|error| error.within(self.source().origin))
    }
}

/// Feeds what `Hash` gives into BLAKE3. Only one build of fatlink ever compares the results.
struct KeyHasher(blake3::Hasher);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        super::names::short_hash(&self.0.finalize())
    }
}

/// The bitcode of each slice.
pub(super) fn write<'a>(
    requests: &[SliceRequest<'_, '_, '_>],
    memo: &Memo<'_>,
    arena: &'a Arena,
) -> Result<Vec<&'a [u8]>> {
    let keys: Vec<blake3::Hash> = requests.iter().map(SliceRequest::key).collect();
    // Most jobs need the same slice of a helper.
    let mut seen = IndexSet::new();
    let distinct: Vec<_> = keys.iter().zip(requests).filter(|&(&key, _)| seen.insert(key)).collect();
    let written = memo.values(&distinct, |&(&key, _)| key, |(_, request)| request.write(), arena)?;
    let written: HashMap<blake3::Hash, &'a [u8]> = seen.into_iter().zip(written).collect();
    Ok(keys.iter().map(|key| written[key]).collect())
}

/// A global as a reference to its definition, which lies in another module. `symbol` is the name for a local one.
pub(super) fn declaration(
    program: &Program<'_, '_>,
    id: Id,
    definition: Id,
    symbol: impl FnOnce() -> Vec<u8>,
) -> SliceMember {
    let mut member = SliceMember::unchanged(id.index, program.global(id));
    member.name = program.global(id).linkage.is_local().then(symbol);
    // Another file's kernel is declared like any function, and nvlink wants to be told what it is.
    if program.global(definition).is_kernel {
        member.calling_convention = Some(program.global(definition).calling_convention);
    }
    member.declared(program.visibility(definition))
}

/// A definition that LTO must leave visible, whatever its own job does with it. `symbol` is the name for a local one.
pub(super) fn offered(program: &Program<'_, '_>, id: Id, symbol: impl FnOnce() -> Vec<u8>) -> SliceMember {
    let global = program.global(id);
    let mut member = SliceMember::unchanged(id.index, global);
    member.kept_by = program.kept_by(id);
    if program.is_preserved(id) {
        member.linkage = global.linkage.kept();
        member.visibility = program.visibility(id);
        return member;
    }
    member.name = global.linkage.is_local().then(symbol);
    member.linkage = Linkage::External;
    member.visibility = Visibility::Hidden;
    member.kept_by.get_or_insert(KeepList::CompilerUsed);
    member
}
