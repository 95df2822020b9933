//! Names for the local globals that another job of an incremental link refers to. An unrelated edit must not change
//! them, or that job would miss the cache.
//!
//! LLVM numbers namesakes through the whole module, as in `.str.1` and `.str.2`. The names made here leave the number
//! out, and have a hash in its place.
//!
//! A *unit* is one bitcode module, and its *identity* is a hash that tells it from the others and survives edits. A
//! *part* is the code that one job compiles to an object. A *build ID* is a piece of a symbol's name that clang derives
//! from where the source file lies. `build_ids.stable` replaces it with one that is the same in every checkout.

use std::sync::OnceLock;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::program::{Id, Program};
use crate::{
    base::Vendor,
    format::bitcode::{Kind, Linkage},
};

/// The names for each unit's local globals, which are worked out when the first of them is needed.
///
/// Every local global gets a name, so that no name depends on whether another part refers to a namesake.
pub(super) struct Names(Vec<OnceLock<HashMap<usize, Vec<u8>>>>);

impl Names {
    pub(super) fn new(program: &Program<'_, '_>) -> Self {
        Self(program.units.iter().map(|_| OnceLock::new()).collect())
    }

    /// The name by which other parts know a definition.
    pub(super) fn symbol(&self, program: &Program<'_, '_>, id: Id) -> Vec<u8> {
        if program.global(id).linkage.is_local() {
            self.0[id.unit].get_or_init(|| promoted_names(program, id.unit))[&id.index].clone()
        } else {
            program.build_ids.stable(program.global(id).name).into_owned()
        }
    }
}

/// The one symbol for all constants with this content.
pub(super) fn of_constant(content: &blake3::Hash) -> Vec<u8> {
    format!("__fatlink_{}_constant", &content.to_hex()[..32]).into_bytes()
}

/// What [`with_suffix`] puts between a name and the hash.
const SUFFIX_START: &str = ".llvm.";

/// A name made unique by a hash. Debuggers and profilers know this ending from ThinLTO, and still demangle the name.
pub(super) fn with_suffix(name: &[u8], hash: &blake3::Hash) -> Vec<u8> {
    [name, format!("{SUFFIX_START}{}", short_hash(hash)).as_bytes()].concat()
}

/// A name made unique by a hash, in a way that PTX allows.
pub(super) fn with_prefix(name: &[u8], hash: &blake3::Hash) -> Vec<u8> {
    [format!("__fatlink_{}_", &hash.to_hex()[..16]).as_bytes(), name].concat()
}

/// Undoes [`with_suffix`].
pub(super) fn without_suffix(name: &[u8]) -> &[u8] {
    name.split_once_str(SUFFIX_START).map_or(name, |(start, _)| start)
}

/// The first 64 bits of a hash.
pub(super) fn short_hash(hash: &blake3::Hash) -> u64 {
    hash.as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
}

/// The name without LLVM's numbers.
pub(super) fn stem(mut name: &[u8]) -> &[u8] {
    // LLVM names an unnamed global `anon.HASH.NUMBER`, with a hash of the file's exports.
    if name.starts_with(b"anon.") {
        return b"anon";
    }
    while let Some((start @ [_, ..], number @ [_, ..])) = name.rsplit_once_str(".")
        && number.iter().all(u8::is_ascii_digit)
    {
        name = start;
    }
    name
}

/// Gives each local global of a unit a name that no other module has. The keys are the globals' indexes.
fn promoted_names(program: &Program<'_, '_>, unit: usize) -> HashMap<usize, Vec<u8>> {
    let mut counts: HashMap<blake3::Hash, u64> = HashMap::default();
    let mut names = HashMap::default();
    for id in program.ids(unit).filter(|&id| program.global(id).linkage.is_local()) {
        let global = program.global(id);
        let stable_name = program.build_ids.stable(global.name);
        let mut hasher = blake3::Hasher::new_keyed(program.units[unit].identity.as_bytes());
        hasher.update(stem(&stable_name));
        // Globals that the compiler has named are told apart by what they hold, and by what that points at.
        if global.linkage == Linkage::Private || program.holds_build_id(id) {
            let mut targets: Vec<_> =
                program.mentions(id).map(|(target, _)| *content_hash(program, target).as_bytes()).collect();
            targets.sort_unstable();
            hasher.update(content_hash(program, id).as_bytes()).update(targets.as_flattened());
        }
        let count = counts.entry(hasher.finalize()).or_default();
        *count += 1;
        let hash = hasher.update(&count.to_le_bytes()).finalize();

        // PTX allows only letters, digits and a few signs in a name, and assembly needs no escapes for them.
        let plain = |&byte: &u8| if byte.is_ascii_alphanumeric() { byte } else { b'_' };
        let plain: Vec<u8> = stem(&stable_name).iter().map(plain).collect();
        let name = if global.kind == Kind::Function && program.vendor != Vendor::Nvidia {
            with_suffix(&plain, &hash)
        } else {
            with_prefix(&plain, &hash)
        };
        names.insert(id.index, name);
    }
    names
}

/// A hash of what a global holds, or of its name if its content is not known. Build IDs do not affect it.
fn content_hash(program: &Program<'_, '_>, id: Id) -> blake3::Hash {
    let content = program.content(id);
    match content.hash {
        _ if program.holds_build_id(id) => blake3::hash(&program.build_ids.stable(&content.text)),
        Some(hash) => hash,
        None => blake3::hash(stem(&program.build_ids.stable(program.global(id).name))),
    }
}
