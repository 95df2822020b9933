//! Adds the user's files, the cause and the cure to the error of a device tool.
//!
//! After LTO the tool no longer knows which file needed a missing symbol, but fatlink knows from choosing the members.
//!
//! `device/mod.rs` calls [`explain`] when the link of the device code for one GPU fails. A *cure* is advice for the
//! user. The *plan* describes the failed link: its *variant* (language and target), and its *members*, the pieces of
//! device code that it took. A *unit* is one object with its device code, and `sources` holds the units of the program
//! and its libraries. A `Need` is an undefined symbol with the unit that refers to it. Device code is *finished* if it
//! has been linked already.

use std::collections::{BTreeMap, BTreeSet};

use super::cures::{self, CODE_OBJECT_VERSION, Cure, Symptom};
use crate::{
    backend::Variant,
    base::{Arena, Error, ErrorKind, ImageFormat, Origin, Symbol, text},
    format::{
        host::read::{self, FileKind, SectionRole},
        images::{self, FoundImage},
    },
    link::{
        members::{DeviceCodeSources, Need},
        plan::DeviceLinkPlan,
    },
};

/// The most missing symbols that one error explains.
const MOST_SYMBOLS_EXPLAINED: usize = 5;
/// A library with more bytes of device code than this is not searched for a symbol.
const MOST_BYTES_SEARCHED: u64 = 256 << 20;

/// Adds what fatlink knows to the error of a failed link. An error that is not a tool's stays as it is.
pub(super) fn explain(error: Error, plan: &DeviceLinkPlan<'_, '_>, sources: &DeviceCodeSources<'_, '_>) -> Error {
    if error.kind() != ErrorKind::ToolFailed {
        return error;
    }
    let message = error.to_string();
    let needs: Vec<_> =
        plan.members.unresolved.iter().filter(|need| reports_as_undefined(&message, need.symbol)).collect();
    if needs.is_empty() {
        explain_message(error, &message, plan)
    } else {
        explain_missing_symbols(error, &needs, &plan.command.variant, sources)
    }
}

/// Explains the first few of `needs`, and names any input file that was not found.
fn explain_missing_symbols(
    mut error: Error,
    needs: &[&Need<'_, '_>],
    variant: &Variant,
    sources: &DeviceCodeSources<'_, '_>,
) -> Error {
    for need in needs.iter().take(MOST_SYMBOLS_EXPLAINED) {
        error = explain_missing_symbol(error, need, variant, sources);
    }
    let missing_files = sources.host.map_or(&[][..], |host| host.selection.inputs.missing());
    if missing_files.is_empty() {
        return error;
    }
    let names = text::some_of(missing_files.iter().map(|name| name.display()));
    error.help(format!("first see to {names}, which was not found"))
}

/// Names the link's inputs, unless the tool's `message` names one, and adds the cure if the message is a known one.
fn explain_message(error: Error, message: &str, plan: &DeviceLinkPlan<'_, '_>) -> Error {
    let units = plan.members.linked.iter().map(|member| member.unit);
    let is_in_message = |symptom| match symptom {
        Symptom::Message(phrases) => phrases.iter().any(|phrase| message.contains(phrase)),
        _ => false,
    };
    let error = if is_in_message(CODE_OBJECT_VERSION) {
        let compilers: BTreeMap<u32, &Origin> =
            units.filter_map(|unit| Some((unit.llvm_major?, &unit.origin))).collect();
        let examples = compilers.iter().map(|(major, origin)| format!("{origin} (clang {major})"));
        error.note(format!("among its inputs were {}", text::join(examples, " and ")))
    } else if units.clone().any(|unit| message.contains(&unit.origin.to_string())) {
        error
    } else {
        error.note(format!("its inputs were {}", text::some_of(units.map(|unit| &unit.origin))))
    };
    match cures::find(is_in_message) {
        Some(cure) => error.note(cure.cause).help(cure.cure),
        None => error,
    }
}

/// Whether a tool's message says that the symbol is undefined or unresolved. Demanglers differ in how they spell
/// parameters, so only the function's name is looked for.
fn reports_as_undefined(message: &str, symbol: &[u8]) -> bool {
    let demangled = text::demangle(symbol);
    let name = demangled.split('(').next().unwrap_or_default();
    let is_boundary = |c: Option<char>| c.is_none_or(|c| !c.is_alphanumeric() && c != '_');
    message.lines().filter(|line| line.to_lowercase().contains("undefined") || line.contains("nresolved")).any(|line| {
        let mut surroundings = line.match_indices(name).map(|(at, _)| (&line[..at], &line[at + name.len()..]));
        surroundings.any(|(before, after)| is_boundary(before.chars().next_back()) && is_boundary(after.chars().next()))
    })
}

/// Adds which file needs the symbol, and which came closest to providing it.
fn explain_missing_symbol(
    error: Error,
    need: &Need<'_, '_>,
    variant: &Variant,
    sources: &DeviceCodeSources<'_, '_>,
) -> Error {
    let name = text::demangle(need.symbol);
    let error = error.note(format!("{} needs `{name}`, which no input defines for {variant}", need.requester()));
    let defines =
        |symbols: &[Symbol<'_>]| symbols.iter().any(|symbol| symbol.is_defined() && symbol.name == need.symbol);
    let units = sources.all_units();
    if let Some(unit) =
        units.iter().find(|unit| unit.code.iter().any(|code| code.symbols().is_ok_and(|symbols| defines(&symbols))))
    {
        if unit.is_cuda_device_runtime() {
            let cubins = unit.code.iter().filter(|code| code.image.format() == ImageFormat::Cubin);
            let gpus: BTreeSet<_> = cubins.filter_map(|code| code.image.target.sm()).collect();
            return error
                .note(format!("it is in NVIDIA's {}, which has code only for {}", unit.origin, text::join(gpus, ", ")))
                .help(format!("link with a toolkit that is made for {variant} (-Wl,--fatlink-cuda-path=DIR), or compile for one of those GPUs"));
        }
        let origin = &unit.origin;
        let flag = unit.compile_flag(&variant.target);
        return error.help(format!(
            "{origin} defines it for other targets; compile that with {flag}, or link with --no-offload={variant}"
        ));
    }
    let is_prefix = |start: &&str| name.starts_with(start);
    if let Some(cure) =
        cures::find(|symptom| matches!(symptom, Symptom::Symbol(prefixes) if prefixes.iter().any(is_prefix)))
    {
        return error.note(cure.cause).help(cure.cure);
    }
    let finished = finished_code(need.symbol, variant, sources);
    if let Some(file) = finished.iter().find(|file| file.has_symbol) {
        return error.note(format!("{} has it, but {}", file.origin, file.cure.cause)).help(file.cure.cure);
    }
    if let Some(unit) = units.iter().find(|unit| defines(&unit.host_symbols)) {
        return error.help(format!(
            "{} defines it for the host only; mark it __device__ or `declare target` there",
            unit.origin
        ));
    }
    let error = error.help(
        "add the object or library that defines it, compiled as relocatable device code (-fgpu-rdc, -rdc=true or `declare target`)",
    );
    // A function that was inlined everywhere leaves no symbol in a finished image.
    finished.chunk_by(|left, right| left.cure.symptom == right.cure.symptom).fold(error, |error, files| {
        let names = text::some_of(files.iter().map(|file| &file.origin));
        let Cure { cause, cure, .. } = files[0].cure;
        error.help(format!("if it is in {names}: {cause}, so {cure}"))
    })
}

/// A file on the host's line whose device code has been linked already, and so cannot be called.
struct FinishedCode {
    origin: Origin,
    cure: &'static Cure,
    /// Whether the missing symbol has been seen in the file's images.
    has_symbol: bool,
}

/// The files that have linked code for the variant's kind of device. Shared libraries come first.
fn finished_code(symbol: &[u8], variant: &Variant, sources: &DeviceCodeSources<'_, '_>) -> Vec<FinishedCode> {
    let arena = Arena::default();
    let is_finished = |image: &FoundImage<'_>| {
        image.role == SectionRole::Finished && image.stored.target.same_triple(&variant.target)
    };
    let defines_symbol = |image: &FoundImage<'_>| {
        image.stored.read().is_ok_and(|bytes| read::names(&bytes).is_ok_and(|names| names.defined.contains(&symbol)))
    };
    let mut files = Vec::new();
    for path in sources.host.iter().flat_map(|host| host.selection.inputs.files()) {
        // A *leaf* is the file itself, or one of its members if it is an archive.
        let leaves = images::open(&path, &arena).leaves.into_iter().flatten();
        for leaf in leaves.filter(|leaf| leaf.images.iter().any(is_finished)) {
            let is_shared = leaf.host.map(read::identify) == Some(FileKind::SharedLibrary);
            let wanted = if is_shared { Symptom::InSharedLibrary } else { Symptom::InLinkedObject };
            let size = leaf.images.iter().map(|image| image.stored.size).fold(0, u64::saturating_add);
            let has_symbol = size <= MOST_BYTES_SEARCHED && leaf.images.iter().any(defines_symbol);
            if let Some(cure) = cures::find(|symptom| symptom == wanted) {
                files.push(FinishedCode { origin: leaf.origin, cure, has_symbol });
            }
        }
    }
    files.sort_by_key(|file| file.cure.symptom != Symptom::InSharedLibrary);
    files
}
