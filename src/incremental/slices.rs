//! Writes the bitcode for the jobs of an incremental link, which compiles a program in pieces that are cached apart.
//!
//! A *unit* is one bitcode module, and a *slice* is a copy of a unit that holds only what one job needs. [`write`]
//! takes each slice from the *memo*, a cache entry with the slices of the program's last link, or else writes it anew.
//!
//! Where one job's code refers to another's, [`declaration`] describes the global in the user's slice, and [`offered`]
//! describes it in the slice that defines it. The *join* is the last link, which resolves these references. A *whole
//! link* is the ordinary device link, which does LTO on the whole program at once.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;
use indexmap::IndexSet;

use super::program::{BitcodeUnit, Id, Program};
use crate::{
    base::{Arena, Result},
    format::bitcode::{KeepList, Linkage, Selection, SliceMember, Visibility},
    jobs::cache::Memo,
};

/// A slice that is yet to be written: one unit of a program, and what to keep of that unit.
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

/// Gives the bitcode of each requested slice, in the order of the requests.
pub(super) fn write<'a>(
    requests: &[SliceRequest<'_, '_, '_>],
    memo: &Memo<'_>,
    arena: &'a Arena,
) -> Result<Vec<&'a [u8]>> {
    let keys: Vec<blake3::Hash> = requests.iter().map(SliceRequest::key).collect();
    // Most jobs need the same slice of a helper, which is written only once.
    let mut seen = IndexSet::new();
    let distinct: Vec<_> = keys.iter().zip(requests).filter(|&(&key, _)| seen.insert(key)).collect();
    let written = memo.values(&distinct, |&(&key, _)| key, |(_, request)| request.write(), arena)?;
    let written: HashMap<blake3::Hash, &'a [u8]> = seen.into_iter().zip(written).collect();
    Ok(keys.iter().map(|key| written[key]).collect())
}

/// Turns the global `id` into a reference to `definition`, which another job compiles.
///
/// If the global is local, `symbol` gives the name that the other job exports it under.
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

/// A definition that LTO must leave in the object and visible to the join, whatever its own job does with it.
///
/// If the definition is local, `symbol` gives the name that other jobs know it by.
pub(super) fn offered(program: &Program<'_, '_>, id: Id, symbol: impl FnOnce() -> Vec<u8>) -> SliceMember {
    let global = program.global(id);
    let unchanged = SliceMember::unchanged(id.index, global);
    if program.is_preserved(id) {
        // A whole link keeps this symbol too, so the job gives it the visibility that it has in the image. `linkonce`
        // becomes `weak`, since the job may have no use of it.
        SliceMember {
            linkage: global.linkage.kept(),
            visibility: program.visibility(id),
            kept_by: program.kept_by(id),
            ..unchanged
        }
    } else {
        // A whole link makes this symbol private. Hidden visibility keeps it out of the image's exports, and a list
        // keeps LTO from making it private to the job.
        SliceMember {
            name: global.linkage.is_local().then(symbol),
            linkage: Linkage::External,
            visibility: Visibility::Hidden,
            kept_by: Some(program.kept_by(id).unwrap_or(KeepList::CompilerUsed)),
            ..unchanged
        }
    }
}
