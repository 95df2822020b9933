//! A kernel of its own for each OpenMP target region.
//!
//! clang names a region after its file's inode, its function and its line, and makes the name weak, so that of two regions
//! with one name the first serves both. That is right for an inline function or a template, which must be the same
//! everywhere. But a header's `static` function is another function in each object, with other macros and other static
//! variables, and so is a function in a source that is compiled twice. The pointer to a static `link` variable is named
//! in the same way.
//!
//! Such an object gets another file ID in those names. The new ID is as long as the old one, so one substitution renames
//! everything in the host code and in the device code of all targets, and nothing moves.

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::{
    read,
    unit::{Unit, UnitSource},
};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, text},
    format::{
        host::read::{FileKind, identify},
        payload::names::{self, REGION_PREFIX},
    },
    link::Findings,
};

const POINTER_SUFFIX: &[u8] = b"_decl_tgt_ref_ptr";
const HOST_HANDLE_SUFFIX: &[u8] = b".region_id";
/// clang writes its IDs in hexadecimal, so one that is made of these letters is never another file's.
const ID_LETTERS: &[u8] = b"ghijklmnopqrstuvwxyz";
/// The tries to find an ID that no other object of the link has been given.
const MOST_TRIES: u32 = 1000;

/// A part of some names that holds a file's ID.
#[derive(Clone, PartialEq, Eq)]
struct Stem<'a> {
    text: &'a [u8],
    id: std::ops::RangeInclusive<usize>,
}

/// The names that one unit must change.
struct RegionRenaming<'a> {
    /// The unit's place in the list.
    index: usize,
    stems: Vec<Stem<'a>>,
    /// The place of an earlier unit that has one of the names, and that name.
    clash: Option<(usize, &'a [u8])>,
}

/// Renames the regions that must not share their kernel with an earlier unit's. With `all`, it renames every such region,
/// because the output will meet other objects in a link that fatlink may not see.
pub(in crate::link) fn separate<'a>(units: &mut [Unit<'a>], all: bool, arena: &'a Arena) -> Findings {
    let mut findings = Findings::default();
    let mut new_stems: HashSet<Vec<u8>> = HashSet::default();
    for RegionRenaming { index, stems, clash } in renamings(units, all, &mut findings) {
        match (renamed(&units[index], &stems, &mut new_stems, arena), clash) {
            (Some(renamed), _) => units[index] = renamed,
            (None, Some((owner, name))) => findings.errors.push(
                same_name(&units[owner], &units[index], name)
                    .note(format!("the names in {} could not be changed", units[index].origin))
                    .help("give the function another name in each, or compile a copy of its file"),
            ),
            (None, None) => {}
        }
    }
    findings
}

/// Refuses the regions that another tool's device link has given one kernel, when it is too late to rename them.
pub(super) fn refuse_namesakes(units: &[Unit<'_>], cure: &str, findings: &mut Findings) {
    for RegionRenaming { index, clash, .. } in renamings(units, false, findings) {
        if let Some((owner, name)) = clash {
            findings.errors.push(same_name(&units[owner], &units[index], name).help(cure));
        }
    }
}

/// The units that need new IDs. One that has the same private name twice is beyond that help, and goes to `findings`.
fn renamings<'a>(units: &[Unit<'a>], all: bool, findings: &mut Findings) -> Vec<RegionRenaming<'a>> {
    let mut uses: HashMap<&[u8], usize> = HashMap::default();
    for entry in units.iter().flat_map(|unit| unit.entries_of(OffloadKind::OpenMp)) {
        *uses.entry(entry.name).or_default() += 1;
    }
    let mut owners: HashMap<&[u8], usize> = HashMap::default();
    let mut renamings = Vec::new();
    for (index, unit) in units.iter().enumerate().filter(|(_, unit)| unit.id.source == UnitSource::Host) {
        let mut stems: Vec<Stem<'a>> = Vec::new();
        let mut clash = None;
        let mut own_names: HashSet<&[u8]> = HashSet::default();
        for entry in unit.entries_of(OffloadKind::OpenMp).filter(|entry| all || uses[entry.name] > 1) {
            // The first entry of a name serves all later ones, even if only those are private.
            let earlier = owners.get(entry.name).copied();
            owners.entry(entry.name).or_insert(index);
            let Some(stem) = private_stem(entry.name, unit) else { continue };
            match earlier {
                _ if !own_names.insert(entry.name) => findings.errors.push(merged(unit, entry.name)),
                // The same object twice is the host linker's to report.
                Some(owner) if units[owner].bytes == unit.bytes => continue,
                Some(owner) => clash = clash.or(Some((owner, entry.name))),
                None if all => {}
                None => continue,
            }
            if !stems.contains(&stem) {
                stems.push(stem);
            }
        }
        if !stems.is_empty() && !unit.code.is_empty() {
            renamings.push(RegionRenaming { index, stems, clash });
        }
    }
    renamings
}

/// The weak host symbols that must not be shared with another library or program, whose images have other kernels.
pub(in crate::link) fn symbols_to_hide<'a>(units: &[Unit<'a>]) -> Vec<&'a [u8]> {
    let mut hidden = Vec::new();
    for unit in units.iter().filter(|unit| unit.has_code_of(OffloadKind::OpenMp)) {
        let is_own = |name: &&'a [u8]| {
            name.ends_with(HOST_HANDLE_SUFFIX)
                || (name.ends_with(POINTER_SUFFIX) && !name.starts_with(b".") && private_stem(name, unit).is_some())
        };
        hidden.extend(
            unit.host_symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).filter(is_own),
        );
    }
    hidden
}

/// The stem of an entry's name, unless the language promises that the entry is the same in every object that has it.
fn private_stem<'a>(name: &'a [u8], unit: &Unit<'_>) -> Option<Stem<'a>> {
    let global = |wanted: &[u8]| {
        let is_it = |stored: &[u8]| stored == wanted || stored.strip_prefix(b"_") == Some(wanted);
        unit.host_symbols.iter().find(|symbol| is_it(symbol.name))
    };
    // A static variable's pointer is called VARIABLE_FILE_decl_tgt_ref_ptr, and a global one's has no file.
    if let Some(variable_and_id) = name.strip_suffix(POINTER_SUFFIX) {
        let (variable, id) = variable_and_id.rsplit_once_str("_")?;
        let is_static = !id.is_empty() && id.iter().all(u8::is_ascii_alphanumeric) && global(variable_and_id).is_none();
        return is_static.then(|| Stem { text: name, id: variable.len() + 1..=variable_and_id.len() - 1 });
    }
    let text = name.to_str().ok()?;
    let (function, _) = names::target_region(text)?;
    let is_shared = match global(function.as_bytes()) {
        // A weak C function is a default that another may replace.
        Some(symbol) => symbol.weak && function.starts_with("_Z"),
        // The function has been inlined, or is local, so only its name can tell.
        None => function.starts_with("_Z") && !may_have_internal_linkage(function),
    };
    let id_end = names::build_id(text)?.len();
    let stem_end = id_end + "_".len() + function.len() + "_l".len();
    (!is_shared).then(|| Stem { text: &name[..stem_end], id: REGION_PREFIX.len()..=id_end - 1 })
}

/// Whether a mangled name mentions something that is private to its file: a static function, which has `L` before its
/// length, an anonymous namespace, or an unnamed type such as a lambda's. A wrong yes costs only a copy of the kernel.
fn may_have_internal_linkage(mangled: &str) -> bool {
    let has_static = mangled.as_bytes().windows(2).any(|pair| pair[0] == b'L' && pair[1].is_ascii_digit());
    has_static || mangled.contains("_GLOBAL__N_") || mangled.contains("$_") || may_be_free_operator(mangled)
}

/// A static operator has no `L`, so every operator that need not be a member may be one.
fn may_be_free_operator(mangled: &str) -> bool {
    const ONLY_MEMBERS: [&str; 3] = ["()", "[]", "=("];
    let name = text::demangle(mangled.as_bytes());
    name.split("operator").skip(1).any(|symbol| {
        let is_part_of_a_word = symbol.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        !is_part_of_a_word && !ONLY_MEMBERS.iter().any(|member| symbol.starts_with(member))
    })
}

/// The unit with new IDs in these stems, if reading it again shows that every entry still has its kernel.
fn renamed<'a>(
    unit: &Unit<'a>,
    stems: &[Stem<'a>],
    taken: &mut HashSet<Vec<u8>>,
    arena: &'a Arena,
) -> Option<Unit<'a>> {
    // The ID follows from the device code alone, so that an edit to host code leaves the device link in the cache.
    let mut seed = blake3::Hasher::new();
    for code in &unit.code {
        seed.update(code.image.bytes);
    }
    let has_bitcode = identify(unit.bytes) != FileKind::Object || unit.bytes.contains_str(".llvm.lto");
    let mut bytes = unit.bytes.to_vec();
    for stem in stems {
        let mut candidates =
            (0..MOST_TRIES).map(|attempt| with_new_id(stem, seed.clone().update(&attempt.to_le_bytes())));
        let new = candidates.find(|candidate| taken.insert(candidate.clone()))?;
        super::substitution::replace_text(&mut bytes, stem.text, &new, has_bitcode);
    }

    let renamed = read::one(unit.id, &unit.origin, arena.keep(bytes), &mut Vec::new(), arena).ok()??;
    let is_old = |name: &[u8]| stems.iter().any(|stem| name.contains_str(stem.text));
    let device_symbols: Vec<_> = renamed.code.iter().flat_map(|code| code.symbols().unwrap_or_default()).collect();
    let symbols = renamed.host_symbols.iter().chain(&device_symbols).map(|symbol| symbol.name);
    let has_old_name = symbols.chain(renamed.entries.iter().map(|entry| entry.name)).any(is_old);
    let is_whole = renamed.entries.len() == unit.entries.len() && renamed.code.len() == unit.code.len();
    (is_whole && !has_old_name).then_some(renamed)
}

fn with_new_id(stem: &Stem<'_>, seed: &blake3::Hasher) -> Vec<u8> {
    let mut random = seed.finalize_xof();
    let mut text = stem.text.to_vec();
    for character in text[stem.id.clone()].iter_mut().filter(|character| **character != b'_') {
        let mut byte = [0];
        random.fill(&mut byte);
        *character = ID_LETTERS[usize::from(byte[0]) % ID_LETTERS.len()];
    }
    text
}

fn same_name(first: &Unit<'_>, second: &Unit<'_>, name: &[u8]) -> Diagnostic {
    let (first, second) = (&first.origin, &second.origin);
    Diagnostic::new(format!("{first} and {second} each have their own {}, under one name", names::readable(name)))
        .note(format!("both would run the kernel of {first}"))
}

fn merged(unit: &Unit<'_>, name: &[u8]) -> Diagnostic {
    Diagnostic::new(format!(
        "it was merged from objects that each have their own {}, under one name",
        names::readable(name)
    ))
    .within(&unit.origin)
    .note("`ld -r` has made them all run the first one's kernel")
    .help("link the objects themselves, or put them in a static library, or merge them with fatlink's -r")
}
