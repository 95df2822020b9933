//! Checks that every kernel and variable that the host registers is defined in every image.
//!
//! The compiler leaves an *entry* in the host object for each kernel and device variable, and the runtime looks up the
//! entry's name in the image that it loads. A name that no image has is an error. A name that only some images lack is
//! a warning, since the program still works on the other GPUs. A *unit* is an object with its entries and its device
//! code.
//!
//! An *image* is the linked device code of one language (a `kind`: OpenMP, CUDA or HIP) for one target. A unit *serves*
//! a target if it has code that can be linked for that target. `check/mod.rs` calls [`check`] after the device links,
//! and the errors and warnings come out in `findings`.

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

/// The advice for a unit whose language has no image at all.
const NO_TARGET_HELP: &str = "add one of its targets to --offload; --fatlink-check=off links the program regardless";

/// The names that a runtime can look up in one linked image.
pub(crate) struct ImageSymbols<'a> {
    /// The image's name in messages, such as `sm_90`.
    pub(crate) label: String,
    pub(crate) target: Target,
    /// The names are `None` if the image's format does not list them. The image then counts as having every name.
    pub(crate) names: Option<HashSet<&'a [u8]>>,
}

impl ImageSymbols<'_> {
    fn lacks(&self, name: &[u8]) -> bool {
        self.names.as_ref().is_some_and(|names| !names.contains(name))
    }
}

/// Compares the units' entries of one language with all the `images` of that language.
///
/// `targets_of_other_runs` are the GPUs whose images are made by other runs of fatlink. `cure` is advice for the user
/// that replaces the usual advice, and is given if another tool has linked the images.
pub(crate) fn check(
    units: &[Unit<'_>],
    kind: OffloadKind,
    images: &[ImageSymbols<'_>],
    targets_of_other_runs: &[Target],
    cure: Option<&str>,
    findings: &mut Findings,
) {
    for unit in units {
        let (in_no_image, in_some_images): (Vec<&OffloadEntry<'_>>, Vec<&OffloadEntry<'_>>) = unit
            .entries_of(kind)
            .filter(|entry| images.is_empty() || images.iter().any(|image| image.lacks(entry.name)))
            .filter(|entry| !is_folded_constant(entry, unit, units) && !is_private_to_device(entry, unit))
            .partition(|entry| images.iter().all(|image| image.lacks(entry.name)));
        if let Some(first) = in_no_image.first() {
            let message = format!("{} in no {kind} image", subject_and_verb(&in_no_image));
            let error = Diagnostic::new(message).within(&unit.origin);
            findings.errors.push(match cure {
                Some(cure) => error.help(cure),
                None => explain(error, unit, units, kind, first, &images.iter().collect::<Vec<_>>()),
            });
        }
        if let Some(first) = in_some_images.first() {
            let lacking: Vec<&ImageSymbols<'_>> =
                images.iter().filter(|image| in_some_images.iter().any(|entry| image.lacks(entry.name))).collect();
            let labels = text::join(lacking.iter().map(|image| &image.label), ", ");
            let message = format!("{} missing for {labels}", subject_and_verb(&in_some_images));
            let warning = Diagnostic::new(message).within(&unit.origin);
            findings.warnings.push(match cure {
                Some(cure) => warning.help(cure),
                None => explain(warning, unit, units, kind, first, &lacking),
            });
        }
        // A unit that registers nothing only holds functions for other units. It needs no check, because a device link
        // that needs those functions fails without them.
        if unit.registers_itself() && unit.registers(kind) && cure.is_none() {
            check_without_entries(unit, kind, images, targets_of_other_runs, findings);
        }
    }
}

/// Whether the entry is for a file-static constant that the device compilation has folded away, which is harmless.
///
/// clang registers a `const` variable that host code refers to, even if the device code has only used its value.
fn is_folded_constant(entry: &OffloadEntry<'_>, unit: &Unit<'_>, units: &[Unit<'_>]) -> bool {
    let is_in_device_code =
        || unit.code.iter().filter_map(|code| code.symbols().ok()).flatten().any(|symbol| symbol.name == entry.name);
    !entry.is_kernel()
        && !unit.code.is_empty()
        && identity::has_cuid(entry.name)
        && !is_in_device_code()
        && identity::under_other_id(entry.name, unit, units).is_none()
}

/// Whether the entry is for a variable that is local to the device code, which is harmless.
///
/// clang registers a `used` variable with internal linkage, such as a version string, even if no host code refers to
/// it. The device code then keeps the variable to itself, and nothing ever looks it up.
fn is_private_to_device(entry: &OffloadEntry<'_>, unit: &Unit<'_>) -> bool {
    let keeps_it_local = |code: &DeviceCode<'_>| {
        let names = payload::defined_names(code.image.bytes).ok().flatten().unwrap_or_default();
        let globals = code.symbols().unwrap_or_default();
        names.contains(entry.name) && globals.iter().all(|symbol| symbol.name != entry.name)
    };
    !entry.is_kernel() && entry.kind != Some(OffloadKind::OpenMp) && unit.code.iter().any(keeps_it_local)
}

/// Checks an object from nvcc or HIP's old driver (clang without `--offload-new-driver`). Such an object has no
/// entries, and registers its kernels in a constructor whose code fatlink does not read.
///
/// The object must have device code for each image's target, and each image must have the kernels that nvcc lists as
/// launched.
fn check_without_entries(
    unit: &Unit<'_>,
    kind: OffloadKind,
    images: &[ImageSymbols<'_>],
    targets_of_other_runs: &[Target],
    findings: &mut Findings,
) {
    let finding = |message: String| Diagnostic::new(message).within(&unit.origin);
    let (served, unserved): (Vec<&ImageSymbols<'_>>, Vec<&ImageSymbols<'_>>) =
        images.iter().partition(|image| unit.serves(&image.target));
    if images.is_empty() {
        findings.errors.push(finding(format!("its kernels are in no {kind} image")).help(NO_TARGET_HELP));
    } else if !unserved.is_empty() {
        let labels = text::join(unserved.iter().map(|image| &image.label), ", ");
        let is_in_no_image = served.is_empty() && !targets_of_other_runs.iter().any(|target| unit.serves(target));
        let missing_code = finding(format!("has no device code for {labels}"))
            .help(format!("compile it with {}", compile_flags(&unserved, unit)));
        if is_in_no_image && unit.has_kernels(kind) {
            findings.errors.push(missing_code);
        } else {
            findings.warnings.push(missing_code);
        }
    }

    for image in served {
        if let Some(kernel) = nvcc::dropped_kernel(unit, &image.target, |name| image.lacks(name)) {
            let message = format!("nvlink dropped kernel `{}` for {}", names::readable(kernel), image.label);
            findings.errors.push(finding(message).help("link with the CUDA toolkit whose nvcc compiled it"));
        }
    }
}

/// Words the start of a message about the entries, such as "kernel `f` is".
fn subject_and_verb(entries: &[&OffloadEntry<'_>]) -> String {
    let list = text::some_of(entries.iter().map(|entry| format!("`{}`", names::readable(entry.name))));
    match entries {
        [entry] => format!("{} {list} is", if entry.is_kernel() { "kernel" } else { "variable" }),
        _ => format!("{list} are"),
    }
}

/// Adds to a finding the likeliest reason why `entry` is missing from the `lacking` images, and the cure.
fn explain(
    finding: Diagnostic,
    unit: &Unit<'_>,
    units: &[Unit<'_>],
    kind: OffloadKind,
    entry: &OffloadEntry<'_>,
    lacking: &[&ImageSymbols<'_>],
) -> Diagnostic {
    let unserved: Vec<&ImageSymbols<'_>> =
        lacking.iter().copied().filter(|image| !unit.serves(&image.target)).collect();
    if let Some(mismatch) = identity::under_other_id(entry.name, unit, units) {
        finding.note(mismatch).help(identity::cure_for_mismatch(kind))
    } else if !unit.has_code_of(kind) {
        finding
            .note("the object registers them, but carries no device code")
            .help("compile it again, and keep its .llvm.offloading section when stripping or merging objects")
    } else if lacking.is_empty() {
        finding.note(format!("no {kind} target is left to link")).help(NO_TARGET_HELP)
    } else if unserved.is_empty() {
        finding
            .note("the host compilation saw this definition and the device compilation did not, or the device linker dropped it")
            .help("look for #if on __CUDA_ARCH__, __HIP_DEVICE_COMPILE__ or the like around it, and for -fvisibility=hidden with CUDA's -foffload-lto")
    } else {
        let compiled_for = text::join(unit.code.iter().map(|code| &code.image.target), ", ");
        let leave_out = text::join(unserved.iter().map(|image| &image.label), ",");
        finding
            .note(format!("it has device code for {compiled_for} only"))
            .help(format!("compile it with {}, or link with --no-offload={leave_out}", compile_flags(&unserved, unit)))
    }
}

/// Returns the options that make the unit's compiler add the targets of these images.
fn compile_flags(images: &[&ImageSymbols<'_>], unit: &Unit<'_>) -> String {
    text::join(images.iter().map(|image| unit.compile_flag(&image.target)), " ")
}
