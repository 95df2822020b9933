//! Gives the globals of a slice names that do not depend on the rest of the module. A *slice* is a new module with some
//! of another's definitions, and its *members* are the globals that it takes.
//!
//! LLVM tells namesakes apart with a counter that runs through the whole module: `.str.12`, or `.str12` for NVIDIA. An
//! edit anywhere can change that counter, so each local global is cut down to a *stem* and counted anew within the
//! slice. Private data, which is in no symbol table, loses its name altogether.
//!
//! The writer of a slice calls [`choose`] with the members in their final order, and gets a name for each.

use std::borrow::Cow;

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::{
    super::{Global, Kind, Linkage, module::Module},
    SliceMember,
};

/// The stem of the globals whose own names are of no use.
const NAMELESS_STEM: &[u8] = b".local";

/// The name without a final dot and digits, such as `.12`.
pub(super) fn without_counter(name: &[u8]) -> &[u8] {
    let prefix = without_digits(name);
    match prefix.strip_suffix(b".") {
        Some(stem) if prefix.len() < name.len() => stem,
        _ => name,
    }
}

/// The name without the digits at its end.
fn without_digits(name: &[u8]) -> &[u8] {
    &name[..name.iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |last| last + 1)]
}

/// Whether the compiler chose the name, so that neither assembly nor a library can know it.
fn is_compiler_generated(name: &[u8]) -> bool {
    name.contains(&b'.') || name.starts_with(b"_omp_") || name.contains_str("_omp_outlined")
}

/// The name that the slice's caller asks for in [`SliceMember::name`], or else the name that the member has in the
/// module.
pub(super) fn requested_name<'n>(module: &Module<'n>, member: &'n SliceMember) -> &'n [u8] {
    member.name.as_deref().unwrap_or(module.globals[member.index].name)
}

/// What a member's new name starts with, or `None` if the member is to have exactly the [`requested_name`] name.
pub(super) fn stem<'n>(module: &Module<'n>, member: &SliceMember) -> Option<&'n [u8]> {
    /// For LTO, a global with no name is called `anon.`, a hash of all the module's symbols, and a counter.
    const ANON_STEM_LEN: usize = "anon.".len() + 32;
    let Global { name, kind, .. } = module.globals[member.index];
    // LLVM acts on names that start with `llvm.`, and a leading byte of 1 asks for exactly this symbol.
    let has_meaning = name.starts_with(b"llvm.") || name.starts_with(b"\x01");
    match member.linkage {
        _ if has_meaning || member.name.is_some() => None,
        Linkage::Private if kind != Kind::Function => Some(NAMELESS_STEM),
        Linkage::Private | Linkage::Internal => match without_counter(name) {
            [] => Some(NAMELESS_STEM),
            stem if stem.starts_with(b"anon.") && stem.len() == ANON_STEM_LEN => Some(NAMELESS_STEM),
            stem if stem != name => Some(stem),
            // NVIDIA's counter has no dot, so only in a compiler-generated name are the digits sure to be a counter.
            _ if module.is_for_nvidia() => is_compiler_generated(name).then(|| without_digits(name)),
            _ => is_compiler_generated(name).then_some(name),
        },
        // Other modules know the global by its name.
        _ => None,
    }
}

/// The name of each member in the slice. Members with the same stem are counted in their order, passing over the names
/// that are taken.
pub(super) fn choose<'n>(module: &Module<'n>, members: &[&'n SliceMember]) -> Vec<Cow<'n, [u8]>> {
    let stems = members.iter().map(|member| (requested_name(module, member), stem(module, member)));
    let fixed = stems.clone().filter(|(_, stem)| stem.is_none());
    let mut used_names: HashSet<Cow<'n, [u8]>> = fixed.map(|(name, _)| name.into()).collect();
    let mut counters: HashMap<&[u8], u64> = HashMap::default();
    let unique_name = |(name, stem): (&'n [u8], Option<&'n [u8]>)| {
        let Some(stem) = stem else { return name.into() };
        // Only a compiler-generated stem may stand without a counter: a function `memcpy.1` must not become `memcpy`.
        let counter = counters.entry(stem).or_insert(u64::from(!is_compiler_generated(stem)));
        loop {
            let name: Cow<'n, [u8]> =
                if *counter == 0 { stem.into() } else { [stem, format!(".{counter}").as_bytes()].concat().into() };
            *counter += 1;
            if used_names.insert(name.clone()) {
                return name;
            }
        }
    };
    stems.map(unique_name).collect()
}
