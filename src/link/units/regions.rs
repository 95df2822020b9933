//! Gives each OpenMP target region a kernel of its own, by renaming regions that share a name but not their code.
//!
//! clang names a region `__omp_offloading_DEVICE_INODE_FUNCTION_lLINE`, where the file system's device number and the
//! inode are the *ID* of the source file. The name is weak, so of two regions with one name the first serves both. That
//! is right for an inline function or a template, which must be the same everywhere. But a header's `static` function
//! is another function in each object, with other macros and other static variables, and so is a function in a source
//! that is compiled twice. This file calls such a region *private*. The pointer to a static `declare target link`
//! variable has the same problem.
//!
//! An object whose private names clash gets another file ID in those names. The new ID is as long as the old one, so
//! one substitution renames everything in the host code and in the device code of all targets, and nothing moves. A
//! *unit* is one object with its device code, and an *entry* is its record of one region or variable.
//!
//! `stages.rs` calls [`separate`] before the device code is linked. The renamed units replace the originals, and the
//! host linker gets copies of their objects.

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

/// The end of the name of the pointer through which device code reaches a `declare target link` variable.
const POINTER_SUFFIX: &[u8] = b"_decl_tgt_ref_ptr";
/// The end of the host symbol by whose address the runtime knows a region.
const HOST_HANDLE_SUFFIX: &[u8] = b".region_id";
/// The letters of a new ID. clang writes its IDs in hexadecimal, so a new ID is never the ID of a real file.
const ID_LETTERS: &[u8] = b"ghijklmnopqrstuvwxyz";
/// The limit on tries to find an ID that no other object of the link has been given.
const MOST_TRIES: u32 = 1000;

/// The part of a name that is replaced. A region's stem ends before the line number, so that it covers all regions of
/// one function. A pointer's stem is its whole name.
#[derive(Clone, PartialEq, Eq)]
struct Stem<'a> {
    text: &'a [u8],
    /// The byte range of the file ID in `text`.
    id: std::ops::RangeInclusive<usize>,
}

/// The names that one unit must change.
struct RegionRenaming<'a> {
    /// The unit's index among the program's units.
    index: usize,
    stems: Vec<Stem<'a>>,
    /// The index of an earlier unit that has one of the names too, and that name.
    clash: Option<(usize, &'a [u8])>,
}

/// Renames each private region whose name an earlier unit has too. With `rename_all`, it renames every private region,
/// because the output will meet other objects in a link that fatlink may not see.
pub(in crate::link) fn separate<'a>(units: &mut [Unit<'a>], rename_all: bool, arena: &'a Arena) -> Findings {
    let mut findings = Findings::default();
    let mut new_stems: HashSet<Vec<u8>> = HashSet::default();
    for RegionRenaming { index, stems, clash } in renamings(units, rename_all, &mut findings) {
        match (renamed(&units[index], &stems, &mut new_stems, arena), clash) {
            (Some(renamed), _) => units[index] = renamed,
            (None, Some((owner, name))) => findings.errors.push(
                same_name_error(&units[owner], &units[index], name)
                    .note(format!("the names in {} could not be changed", units[index].origin))
                    .help("give the function another name in each, or compile a copy of its file"),
            ),
            (None, None) => {}
        }
    }
    findings
}

/// Reports an error for each private region that shares its name with an earlier unit's. This is for code that another
/// tool has linked, where it is too late to rename anything.
pub(in crate::link) fn refuse_name_clashes(units: &[Unit<'_>], cure: &str, findings: &mut Findings) {
    for RegionRenaming { index, clash, .. } in renamings(units, false, findings) {
        if let Some((owner, name)) = clash {
            findings.errors.push(same_name_error(&units[owner], &units[index], name).help(cure));
        }
    }
}

/// Finds the units that need new IDs. A unit that has one private name twice was merged by `ld -r` and cannot be
/// mended, so an error for it goes to `findings`.
fn renamings<'a>(units: &[Unit<'a>], rename_all: bool, findings: &mut Findings) -> Vec<RegionRenaming<'a>> {
    let mut uses: HashMap<&[u8], usize> = HashMap::default();
    for entry in units.iter().flat_map(|unit| unit.entries_of(OffloadKind::OpenMp)) {
        *uses.entry(entry.name).or_default() += 1;
    }
    let mut first_users: HashMap<&[u8], usize> = HashMap::default();
    let mut renamings = Vec::new();
    for (index, unit) in units.iter().enumerate().filter(|(_, unit)| unit.id.source == UnitSource::Host) {
        let mut stems: Vec<Stem<'a>> = Vec::new();
        let mut clash = None;
        let mut private_names: HashSet<&[u8]> = HashSet::default();
        for entry in unit.entries_of(OffloadKind::OpenMp).filter(|entry| rename_all || uses[entry.name] > 1) {
            // The first entry of a name serves all later ones, even if only those are private.
            let earlier = first_users.get(entry.name).copied();
            first_users.entry(entry.name).or_insert(index);
            let Some(stem) = private_stem(entry.name, unit) else { continue };
            match earlier {
                _ if !private_names.insert(entry.name) => findings.errors.push(merged_object_error(unit, entry.name)),
                // If the command line has the same object twice, the host linker will report that.
                Some(owner) if units[owner].bytes == unit.bytes => continue,
                Some(owner) => clash = clash.or(Some((owner, entry.name))),
                None if rename_all => {}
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

/// The weak host symbols that must be hidden, so that the dynamic loader does not merge them with those of another
/// library or program, whose images have other kernels.
pub(in crate::link) fn symbols_to_hide<'a>(units: &[Unit<'a>]) -> Vec<&'a [u8]> {
    let mut hidden = Vec::new();
    for unit in units.iter().filter(|unit| unit.has_code_of(OffloadKind::OpenMp)) {
        let must_be_hidden = |name: &&'a [u8]| {
            name.ends_with(HOST_HANDLE_SUFFIX)
                || (name.ends_with(POINTER_SUFFIX) && !name.starts_with(b".") && private_stem(name, unit).is_some())
        };
        let defined = unit.host_symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name);
        hidden.extend(defined.filter(must_be_hidden));
    }
    hidden
}

/// The stem of an entry's name if the entry is private. It is `None` if the language promises that the entry is the
/// same in every object that has it.
fn private_stem<'a>(name: &'a [u8], unit: &Unit<'_>) -> Option<Stem<'a>> {
    let global_symbol = |wanted: &[u8]| {
        let is_wanted = |stored: &[u8]| stored == wanted || stored.strip_prefix(b"_") == Some(wanted);
        unit.host_symbols.iter().find(|symbol| is_wanted(symbol.name))
    };
    // The pointer to a static variable is called `VARIABLE_ID_decl_tgt_ref_ptr`. The pointer to a global one has no ID.
    if let Some(variable_and_id) = name.strip_suffix(POINTER_SUFFIX) {
        let (variable, id) = variable_and_id.rsplit_once_str("_")?;
        let is_static =
            !id.is_empty() && id.iter().all(u8::is_ascii_alphanumeric) && global_symbol(variable_and_id).is_none();
        return is_static.then(|| Stem { text: name, id: variable.len() + 1..=variable_and_id.len() - 1 });
    }
    let text = name.to_str().ok()?;
    let (function, _) = names::target_region(text)?;
    let is_shared = match global_symbol(function.as_bytes()) {
        // A weak C++ function is inline or a template, and so is shared. A weak C function is only a default that
        // another definition may replace.
        Some(symbol) => symbol.weak && function.starts_with("_Z"),
        // The function has been inlined, or is local, so only its name can tell.
        None => function.starts_with("_Z") && !may_have_internal_linkage(function),
    };
    let id_end = names::build_id(text)?.len();
    let stem_end = id_end + "_".len() + function.len() + "_l".len();
    (!is_shared).then(|| Stem { text: &name[..stem_end], id: REGION_PREFIX.len()..=id_end - 1 })
}

/// Whether an Itanium-mangled name mentions something that is private to its file: a static function (`L` before the
/// name's length), an anonymous namespace (`_GLOBAL__N_`), or an unnamed type such as a lambda's (`$_`). A wrong `true`
/// costs only a copy of the kernel.
fn may_have_internal_linkage(mangled: &str) -> bool {
    let has_static = mangled.as_bytes().windows(2).any(|pair| pair[0] == b'L' && pair[1].is_ascii_digit());
    has_static || mangled.contains("_GLOBAL__N_") || mangled.contains("$_") || may_be_free_operator(mangled)
}

/// Whether a mangled name mentions an operator that need not be a member function. Such an operator may be static,
/// which its mangled name would not show.
fn may_be_free_operator(mangled: &str) -> bool {
    const ONLY_MEMBERS: [&str; 3] = ["()", "[]", "=("];
    let name = text::demangle(mangled.as_bytes());
    name.split("operator").skip(1).any(|symbol| {
        let is_part_of_a_word = symbol.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        !is_part_of_a_word && !ONLY_MEMBERS.iter().any(|member| symbol.starts_with(member))
    })
}

/// A copy of the unit with a new ID in each of `stems`. `used_stems` collects the new stems of the whole link. The copy
/// is read again to verify it, and the result is `None` if an old name is left or an entry or image is lost.
fn renamed<'a>(
    unit: &Unit<'a>,
    stems: &[Stem<'a>],
    used_stems: &mut HashSet<Vec<u8>>,
    arena: &'a Arena,
) -> Option<Unit<'a>> {
    // The new ID depends on the device code alone, so that an edit to host code leaves the device link in the cache.
    let mut seed = blake3::Hasher::new();
    for code in &unit.code {
        seed.update(code.image.bytes);
    }
    let has_bitcode = identify(unit.bytes) != FileKind::Object || unit.bytes.contains_str(".llvm.lto");
    let mut bytes = unit.bytes.to_vec();
    for stem in stems {
        let mut candidates =
            (0..MOST_TRIES).map(|attempt| with_new_id(stem, seed.clone().update(&attempt.to_le_bytes())));
        let new = candidates.find(|candidate| used_stems.insert(candidate.clone()))?;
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

/// The stem's text with each character of its ID, except underscores, replaced by a letter that `seed` determines.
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

/// The error for two units whose private regions have one name.
fn same_name_error(first: &Unit<'_>, second: &Unit<'_>, name: &[u8]) -> Diagnostic {
    let (first, second) = (&first.origin, &second.origin);
    Diagnostic::new(format!("{first} and {second} each have their own {}, under one name", names::readable(name)))
        .note(format!("both would run the kernel of {first}"))
}

/// The error for a unit that has two private regions of one name.
fn merged_object_error(unit: &Unit<'_>, name: &[u8]) -> Diagnostic {
    Diagnostic::new(format!(
        "it was merged from objects that each have their own {}, under one name",
        names::readable(name)
    ))
    .within(&unit.origin)
    .note("`ld -r` has made them all run the first one's kernel")
    .help("link the objects themselves, or put them in a static library, or merge them with fatlink's -r")
}
