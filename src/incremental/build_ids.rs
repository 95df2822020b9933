//! Replaces the build IDs in symbol names, so that cached code can be reused in another checkout, and restores them.
//!
//! A *build ID* is a piece of a symbol's name that clang derives from where the source file lies. An OpenMP target
//! region is named after its file's inode and its line number. The static kernels and variables of HIP and CUDA end in
//! a *unit ID* (clang's CUID), which is a hash of the source's path and options.
//!
//! The host asks for these symbols by the names that clang gave them, their *real* names. An incremental link compiles
//! each *part* (the code of one cached job) under *stable* names, and restores the real names in the objects before it
//! links them. Stable names follow from a module's *identity*: a hash that tells the module from the others and
//! survives edits.
//!
//! A cubin repeats a name in the names of its sections and in tables that are not documented. For NVIDIA, each stable
//! name is therefore as long as the real one, and is replaced wherever it stands.

use std::{borrow::Cow, ops::Range};

use bstr::ByteSlice;
use foldhash::HashMap;

use super::conventions;
use crate::{
    base::{Arena, Result, Vendor},
    format::{
        bitcode::{Global, Kind, module::Module},
        host::edit,
        payload::names::{self, REGION_PREFIX},
    },
};

/// The number of hexadecimal digits in a stable ID, unless it must be as long as the real one.
const STABLE_DIGITS: usize = 16;

/// The pairs of real and stable names of one program.
pub(super) struct BuildIds {
    /// Whether each stable name must be as long as the real one.
    keeps_lengths: bool,
    /// The renaming from real names to stable ones.
    stable: Renaming,
    /// The renaming from stable names to real ones.
    real: Renaming,
    /// A running hash of all pairs.
    all_names: blake3::Hasher,
}

/// A replacement of names in one direction: from real to stable, or back.
#[derive(Default)]
struct Renaming {
    /// The keys are the whole names of regions, and the IDs of units.
    names: HashMap<Vec<u8>, Vec<u8>>,
    /// The length of the longest name of a region, or 0 if there is none.
    longest_region: usize,
}

impl BuildIds {
    pub(super) fn new(vendor: Vendor) -> Self {
        Self {
            keeps_lengths: vendor == Vendor::Nvidia,
            stable: Renaming::default(),
            real: Renaming::default(),
            all_names: blake3::Hasher::new(),
        }
    }

    /// Finds stable names for those regions and unit IDs of a module that no earlier one has.
    pub(super) fn add(&mut self, module: &Module<'_>, identity: &blake3::Hash) {
        self.add_regions(module, identity);
        self.add_unit_ids(module, identity);
    }

    fn add_regions(&mut self, module: &Module<'_>, identity: &blake3::Hash) {
        let mut counts: HashMap<&str, usize> = HashMap::default();
        for (name, function) in module.globals.iter().filter_map(region_of) {
            let count = counts.entry(function).or_default();
            *count += 1;
            let stable = if self.keeps_lengths {
                let real_start = names::build_id(name).unwrap_or(REGION_PREFIX);
                let id = digits_like(&real_start[REGION_PREFIX.len()..], identity);
                format!("{REGION_PREFIX}{id}{}", &name[real_start.len()..])
            } else {
                format!("{REGION_PREFIX}{}_{function}_r{count}", &identity.to_hex()[..STABLE_DIGITS])
            };
            self.pair(name.as_bytes(), stable.as_bytes());
        }
    }

    /// Pairs each unit ID of a module with a stable one. A module has several IDs if it was linked from several units.
    fn add_unit_ids(&mut self, module: &Module<'_>, identity: &blake3::Hash) {
        let mut hash = *identity;
        for global in module.globals.iter().filter(|global| !global.is_declaration && !global.linkage.is_local()) {
            for id in names::unit_ids(global.name).map(|range| &global.name[range]) {
                if !self.stable.names.contains_key(id) {
                    hash = blake3::hash(hash.as_bytes());
                    let stable = if self.keeps_lengths {
                        digits_like(&id.to_str_lossy(), &hash)
                    } else {
                        hash.to_hex()[..STABLE_DIGITS].to_owned()
                    };
                    self.pair(id, stable.as_bytes());
                }
            }
        }
    }

    /// Records a pair, unless either name has a partner already. Each renaming thus undoes the other.
    fn pair(&mut self, real: &[u8], stable: &[u8]) {
        if !self.stable.names.contains_key(real) && !self.real.names.contains_key(stable) {
            self.stable.add(real, stable);
            self.real.add(stable, real);
            self.all_names.update(real).update(b"\0").update(stable).update(b"\0");
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.real.names.is_empty()
    }

    /// Whether some stable name outlasts not only another checkout, but also an edit that moves a region's line.
    pub(super) fn has_regions(&self) -> bool {
        self.real.longest_region > 0 && !self.keeps_lengths
    }

    /// A hash that changes whenever some pair of names does.
    pub(super) fn digest(&self) -> blake3::Hash {
        self.all_names.finalize()
    }

    /// Rewrites a symbol or string with the stable name of each region and unit that it mentions.
    pub(super) fn stable<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        self.stable.apply(text)
    }

    /// Undoes [`Self::stable`].
    pub(super) fn real<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        self.real.apply(text)
    }

    /// Gives a part's object the real names back.
    pub(super) fn restore<'a>(&self, object: &'a [u8], arena: &'a Arena) -> Result<&'a [u8]> {
        if self.real.matches(object).is_empty() {
            return Ok(object);
        }
        let restored = if self.keeps_lengths {
            self.real(object).into_owned()
        } else {
            edit::rename_symbols(object, &|name| self.real(name))?.joined().into_owned()
        };
        Ok(arena.keep(restored))
    }
}

/// The name of a region and of its function. The address of an `indirect` function is in a variable that is named
/// alike.
fn region_of<'a>(global: &Global<'a>) -> Option<(&'a str, &'a str)> {
    let is_exported_variable = global.kind == Kind::Variable && !global.linkage.is_local();
    let name =
        str::from_utf8(global.name).ok().filter(|_| conventions::is_target_region(global) || is_exported_variable)?;
    names::target_region(name).map(|(function, _)| (name, function))
}

/// Replaces each hexadecimal digit of an ID with a digit of the hash.
fn digits_like(id: &str, hash: &blake3::Hash) -> String {
    let digits = hash.to_hex();
    id.chars().zip(digits.chars().cycle()).map(|(old, new)| if old.is_ascii_hexdigit() { new } else { old }).collect()
}

impl Renaming {
    fn add(&mut self, from: &[u8], to: &[u8]) {
        if from.starts_with(REGION_PREFIX.as_bytes()) {
            self.longest_region = self.longest_region.max(from.len());
        }
        self.names.insert(from.to_vec(), to.to_vec());
    }

    /// The byte ranges of the known names in a text, in order, each with its replacement.
    fn matches(&self, text: &[u8]) -> Vec<(Range<usize>, &[u8])> {
        let known = |range: Range<usize>| Some((range.clone(), self.names.get(&text[range])?.as_slice()));
        let mut matches = Vec::new();
        if !self.names.is_empty() {
            matches.extend(names::unit_ids(text).filter_map(known));
        }
        if self.longest_region > 0 {
            for start in text.find_iter(REGION_PREFIX) {
                let mut candidates = candidate_region_names(&text[start..], self.longest_region);
                matches.extend(candidates.find_map(|name| known(start..start + name.len())));
            }
        }
        matches.sort_by_key(|(range, _)| range.start);
        matches
    }

    fn apply<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        let mut renamed = Vec::new();
        let mut copied_up_to = 0;
        for (range, replacement) in self.matches(text) {
            if range.start >= copied_up_to {
                renamed.extend_from_slice(&text[copied_up_to..range.start]);
                renamed.extend_from_slice(replacement);
                copied_up_to = range.end;
            }
        }
        if copied_up_to == 0 { text.into() } else { [&renamed, &text[copied_up_to..]].concat().into() }
    }
}

/// The prefixes of the text that could be a region's name, from the longest down. A region's name ends in a number.
fn candidate_region_names(text: &[u8], longest: usize) -> impl Iterator<Item = &[u8]> {
    let is_digit = |at: usize| text.get(at).is_some_and(u8::is_ascii_digit);
    (1..=text.len().min(longest)).rev().filter(move |&end| is_digit(end - 1) && !is_digit(end)).map(|end| &text[..end])
}
