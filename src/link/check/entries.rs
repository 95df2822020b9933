//! Every kernel and variable that the host registers must be in every image.

use foldhash::HashSet;

use super::{Findings, identity};
use crate::{
    base::{Diagnostic, OffloadKind, Target, text},
    format::{
        host::read::OffloadEntry,
        payload::{self, names},
    },
    link::{
        nvcc,
        units::unit::{DeviceCode, Unit},
    },
};

/// What a finished image offers.
pub(crate) struct ImageSymbols<'a> {
    pub(crate) label: String,
    pub(crate) target: Target,
    /// `None` where the format cannot tell, which counts as having everything.
    pub(crate) names: Option<HashSet<&'a [u8]>>,
}

impl ImageSymbols<'_> {
    fn lacks(&self, name: &[u8]) -> bool {
        self.names.as_ref().is_some_and(|names| !names.contains(name))
    }
}

/// `elsewhere` are the GPUs whose images are made by other runs of fatlink. `cure` replaces the usual advice where the
/// images were not linked by fatlink.
pub(crate) fn check(
    units: &[Unit<'_>],
    kind: OffloadKind,
    offers: &[ImageSymbols<'_>],
    elsewhere: &[Target],
    cure: Option<&str>,
    findings: &mut Findings,
) {
    for unit in units {
        let (nowhere, somewhere): (Vec<&OffloadEntry<'_>>, Vec<&OffloadEntry<'_>>) = unit
            .entries_of(kind)
            .filter(|entry| offers.is_empty() || offers.iter().any(|offer| offer.lacks(entry.name)))
            .filter(|entry| !is_folded_constant(entry, unit, units) && !is_private_to_device(entry, unit))
            .partition(|entry| offers.iter().all(|offer| offer.lacks(entry.name)));
        if !nowhere.is_empty() {
            let error = Diagnostic::new(format!("{} in no {kind} image", subject(&nowhere))).within(&unit.origin);
            findings.errors.push(match cure {
                Some(cure) => error.help(cure),
                None => explain(error, unit, units, kind, nowhere[0], &offers.iter().collect::<Vec<_>>()),
            });
        }
        let short: Vec<&ImageSymbols<'_>> =
            offers.iter().filter(|offer| somewhere.iter().any(|entry| offer.lacks(entry.name))).collect();
        let partial: Vec<&OffloadEntry<'_>> =
            somewhere.into_iter().filter(|entry| short.iter().any(|offer| offer.lacks(entry.name))).collect();
        if let Some(first) = partial.first() {
            let labels = text::join(short.iter().map(|offer| &offer.label), ", ");
            let warning = Diagnostic::new(format!("{} missing for {labels}", subject(&partial))).within(&unit.origin);
            findings.warnings.push(match cure {
                Some(cure) => warning.help(cure),
                None => explain(warning, unit, units, kind, first, &short),
            });
        }
        // A device link that needs a helper's functions fails without them.
        if unit.registers_itself() && unit.registers(kind) && cure.is_none() {
            check_without_entries(unit, kind, offers, elsewhere, findings);
        }
    }
}

/// clang registers a `const` variable that host code refers to even where the device side has only used its value.
fn is_folded_constant(entry: &OffloadEntry<'_>, unit: &Unit<'_>, units: &[Unit<'_>]) -> bool {
    let defined =
        || unit.code.iter().filter_map(|code| code.symbols().ok()).flatten().any(|symbol| symbol.name == entry.name);
    !entry.is_kernel()
        && !unit.code.is_empty()
        && identity::has_cuid(entry.name)
        && !defined()
        && identity::under_other_id(entry.name, unit, units).is_none()
}

/// clang registers a `used` variable with internal linkage, such as a version string, even if no host code refers to it.
/// The device code then keeps the variable to itself, and nothing ever looks it up.
fn is_private_to_device(entry: &OffloadEntry<'_>, unit: &Unit<'_>) -> bool {
    let keeps_it_local = |code: &DeviceCode<'_>| {
        let names = payload::defined_names(code.image.bytes).ok().flatten().unwrap_or_default();
        let globals = code.symbols().unwrap_or_default();
        names.contains(entry.name) && globals.iter().all(|symbol| symbol.name != entry.name)
    };
    !entry.is_kernel() && entry.kind != Some(OffloadKind::OpenMp) && unit.code.iter().any(keeps_it_local)
}

/// What an object from nvcc or HIP's old driver registers is hidden in its constructor. So its targets are checked, and
/// the kernels that nvcc lists as launched.
fn check_without_entries(
    unit: &Unit<'_>,
    kind: OffloadKind,
    offers: &[ImageSymbols<'_>],
    elsewhere: &[Target],
    findings: &mut Findings,
) {
    let finding = |message: String| Diagnostic::new(message).within(&unit.origin);
    let (served, unserved): (Vec<&ImageSymbols<'_>>, Vec<&ImageSymbols<'_>>) =
        offers.iter().partition(|offer| unit.serves(&offer.target));
    if offers.is_empty() {
        findings.errors.push(finding(format!("its kernels are in no {kind} image")).help(NO_TARGET));
    } else if !unserved.is_empty() {
        let labels = text::join(unserved.iter().map(|offer| &offer.label), ", ");
        let is_in_no_image = served.is_empty() && !elsewhere.iter().any(|target| unit.serves(target));
        let list = if is_in_no_image && unit.has_kernels(kind) { &mut findings.errors } else { &mut findings.warnings };
        list.push(
            finding(format!("has no device code for {labels}"))
                .help(format!("compile it with {}", flags(&unserved, unit))),
        );
    }

    for offer in served {
        if let Some(kernel) = nvcc::dropped_kernel(unit, &offer.target, |name| offer.lacks(name)) {
            let message = format!("nvlink dropped kernel `{}` for {}", names::readable(kernel), offer.label);
            findings.errors.push(finding(message).help("link with the CUDA toolkit whose nvcc compiled it"));
        }
    }
}

const NO_TARGET: &str = "add one of its targets to --offload; --fatlink-check=off links the program regardless";

fn subject(entries: &[&OffloadEntry<'_>]) -> String {
    let list = text::some_of(entries.iter().map(|entry| format!("`{}`", names::readable(entry.name))));
    match entries {
        [entry] => format!("{} {list} is", if entry.is_kernel() { "kernel" } else { "variable" }),
        _ => format!("{list} are"),
    }
}

fn explain(
    finding: Diagnostic,
    unit: &Unit<'_>,
    units: &[Unit<'_>],
    kind: OffloadKind,
    entry: &OffloadEntry<'_>,
    lacking: &[&ImageSymbols<'_>],
) -> Diagnostic {
    let unserved: Vec<&ImageSymbols<'_>> =
        lacking.iter().copied().filter(|offer| !unit.serves(&offer.target)).collect();
    if let Some(twin) = identity::under_other_id(entry.name, unit, units) {
        finding.note(twin).help(identity::cure_for_mismatch(kind))
    } else if !unit.has_code_of(kind) {
        finding
            .note("the object registers them, but carries no device code")
            .help("compile it again, and keep its .llvm.offloading section when stripping or merging objects")
    } else if lacking.is_empty() {
        finding.note(format!("no {kind} target is left to link")).help(NO_TARGET)
    } else if unserved.is_empty() {
        finding
            .note("the host compilation saw this definition and the device compilation did not, or the device linker dropped it")
            .help("look for #if on __CUDA_ARCH__, __HIP_DEVICE_COMPILE__ or the like around it, and for -fvisibility=hidden with CUDA's -foffload-lto")
    } else {
        let has = text::join(unit.code.iter().map(|code| &code.image.target), ", ");
        let leave_out = text::join(unserved.iter().map(|offer| &offer.label), ",");
        finding
            .note(format!("it has device code for {has} only"))
            .help(format!("compile it with {}, or link with --no-offload={leave_out}", flags(&unserved, unit)))
    }
}

fn flags(offers: &[&ImageSymbols<'_>], unit: &Unit<'_>) -> String {
    text::join(offers.iter().map(|offer| unit.compile_flag(&offer.target)), " ")
}
