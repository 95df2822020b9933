//! What fatlink can add when a device tool has failed. After LTO the tool no longer knows whose fault it was.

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

const SHOWN: usize = 5;
/// A library with more device code than this is not searched for a symbol.
const SEARCHED_UP_TO: u64 = 256 << 20;

pub(super) fn explain(error: Error, plan: &DeviceLinkPlan<'_, '_>, sources: &DeviceCodeSources<'_, '_>) -> Error {
    if error.kind() != ErrorKind::ToolFailed {
        return error;
    }
    let message = error.to_string();
    let needs: Vec<_> = plan.members.unresolved.iter().filter(|need| calls_undefined(&message, need.symbol)).collect();
    if !needs.is_empty() {
        let error =
            needs.iter().take(SHOWN).fold(error, |error, need| undefined(error, need, &plan.command.variant, sources));
        let missing = sources.host.map_or(&[][..], |host| host.selection.inputs.missing());
        let names = text::some_of(missing.iter().map(|name| name.display()));
        return if missing.is_empty() {
            error
        } else {
            error.help(format!("first see to {names}, which was not found"))
        };
    }

    let units = plan.members.linked.iter().map(|member| member.unit);
    let is_said =
        |sign| matches!(sign, Symptom::Message(phrases) if phrases.iter().any(|phrase| message.contains(phrase)));
    let error = if is_said(CODE_OBJECT_VERSION) {
        let compilers: BTreeMap<u32, &Origin> =
            units.filter_map(|unit| Some((unit.llvm_major?, &unit.origin))).collect();
        let examples = compilers.iter().map(|(major, origin)| format!("{origin} (clang {major})"));
        error.note(format!("among its inputs were {}", text::join(examples, " and ")))
    } else if units.clone().any(|unit| message.contains(&unit.origin.to_string())) {
        error
    } else {
        error.note(format!("its inputs were {}", text::some_of(units.map(|unit| &unit.origin))))
    };
    cures::find(is_said).into_iter().fold(error, |error, cure| error.note(cure.cause).help(cure.cure))
}

/// Demanglers differ in how they spell parameters, so only the name is looked for.
fn calls_undefined(message: &str, symbol: &[u8]) -> bool {
    let demangled = text::demangle(symbol);
    let name = demangled.split('(').next().unwrap_or_default();
    let is_boundary = |c: Option<char>| c.is_none_or(|c| !c.is_alphanumeric() && c != '_');
    message.lines().filter(|line| line.to_lowercase().contains("undefined") || line.contains("nresolved")).any(|line| {
        let mut places = line.match_indices(name).map(|(at, _)| (&line[..at], &line[at + name.len()..]));
        places.any(|(before, after)| is_boundary(before.chars().next_back()) && is_boundary(after.chars().next()))
    })
}

/// Adds who needs the symbol, and who came closest to providing it.
fn undefined(error: Error, need: &Need<'_, '_>, variant: &Variant, sources: &DeviceCodeSources<'_, '_>) -> Error {
    let name = text::demangle(need.symbol);
    let error = error.note(format!("{} needs `{name}`, which no input defines for {variant}", need.requester()));
    let defines =
        |symbols: &[Symbol<'_>]| symbols.iter().any(|symbol| symbol.is_defined() && symbol.name == need.symbol);
    let units = sources.all_units();
    if let Some(unit) =
        units.iter().find(|unit| unit.code.iter().any(|code| code.symbols().is_ok_and(|all| defines(&all))))
    {
        if unit.is_cuda_device_runtime() {
            let cubins = unit.code.iter().filter(|code| code.image.format() == ImageFormat::Cubin);
            let gpus: BTreeSet<_> = cubins.filter_map(|code| code.image.target.sm()).collect();
            return error
                .note(format!("it is in NVIDIA's {}, which has code only for {}", unit.origin, text::join(gpus, ", ")))
                .help(format!("link with a toolkit that is made for {variant} (-Wl,--fatlink-cuda-path=DIR), or compile for one of those GPUs"));
        }
        let (origin, flag) = (&unit.origin, unit.compile_flag(&variant.target));
        return error.help(format!(
            "{origin} defines it for other targets; compile that with {flag}, or link with --no-offload={variant}"
        ));
    }
    let starts_it = |start: &&str| name.starts_with(start);
    if let Some(cure) = cures::find(|sign| matches!(sign, Symptom::Symbol(starts) if starts.iter().any(starts_it))) {
        return error.note(cure.cause).help(cure.cure);
    }
    let finished = finished_code(need.symbol, variant, sources);
    if let Some((origin, Cure { cause, cure, .. }, _)) = finished.iter().find(|(.., has_it)| *has_it) {
        return error.note(format!("{origin} has it, but {cause}")).help(*cure);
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
    finished.chunk_by(|one, other| one.1.sign == other.1.sign).fold(error, |error, files| {
        let (names, Cure { cause, cure, .. }) = (text::some_of(files.iter().map(|(origin, ..)| origin)), files[0].1);
        error.help(format!("if it is in {names}: {cause}, so {cure}"))
    })
}

/// Each file on the line that has linked code for this kind of device, its cure, and whether the symbol is seen in it.
fn finished_code(
    symbol: &[u8],
    variant: &Variant,
    sources: &DeviceCodeSources<'_, '_>,
) -> Vec<(Origin, &'static Cure, bool)> {
    let (arena, mut found) = (Arena::default(), Vec::new());
    let is_finished = |image: &FoundImage<'_>| {
        image.role == SectionRole::Finished && image.stored.target.same_triple(&variant.target)
    };
    let has_it = |image: &FoundImage<'_>| {
        image.stored.read().is_ok_and(|bytes| read::names(&bytes).is_ok_and(|names| names.defined.contains(&symbol)))
    };
    for path in sources.host.iter().flat_map(|host| host.selection.inputs.files()) {
        for leaf in
            images::open(&path, &arena).leaves.into_iter().flatten().filter(|leaf| leaf.images.iter().any(is_finished))
        {
            let is_shared = leaf.host.map(read::identify) == Some(FileKind::SharedLibrary);
            let wanted = if is_shared { Symptom::InSharedLibrary } else { Symptom::InLinkedObject };
            let is_small =
                leaf.images.iter().map(|image| image.stored.size).fold(0, u64::saturating_add) <= SEARCHED_UP_TO;
            let has_it = is_small && leaf.images.iter().any(has_it);
            found.extend(cures::find(|sign| sign == wanted).map(|cure| (leaf.origin, cure, has_it)));
        }
    }
    found.sort_by_key(|(_, cure, _)| cure.sign != Symptom::InSharedLibrary);
    found
}
