//! The checks behind fatlink's promise that if a program links, its kernels are there.
//!
//! `link/device_pipeline.rs` calls the functions of this file in the order in which they stand: two before the device
//! links, and three after. Each passes its findings to the log, which fails on an error unless the user has turned
//! checks off. Some submodules are also called directly by other stages.
//!
//! A *unit* is an object with its device code and its *entries*, the records of the kernels and variables that it
//! registers with a runtime. A *variant* is a language and a target that get one device link, and so one image. A
//! *plan* holds the command of that link and its *members*, the pieces of device code that it takes.
//!
//! An *image* is the linked device code for one GPU. *Findings* are errors and warnings for the user.

pub(crate) mod entries;
pub(crate) mod identity;
pub(super) mod loadable;
pub(crate) mod members;
pub(super) mod old_driver;
pub(crate) mod output;
mod reach;
pub(super) mod registers;
pub(crate) mod shared_memory;
pub(super) mod variables;
pub(crate) mod versions;

use rayon::prelude::*;

use super::{Findings, Log, plan::DeviceLinkPlan, units::unit::Unit};
use crate::{
    backend::{Variant, toolchain::Llvm},
    base::{OffloadKind, Result, Target, Vendor, llvm::Release},
    format::payload,
};

/// Refuses two objects that have the same compilation-unit ID or module ID.
pub(super) fn units(units: &[Unit<'_>], log: Log<'_>) -> Result<()> {
    let mut findings = Findings::default();
    identity::check(units, &mut findings);
    log.report(findings)
}

/// Checks the members of each device link before it runs. `llvm` is the LLVM toolchain, if one was found.
pub(super) fn plans(
    plans: &[DeviceLinkPlan<'_, '_>],
    units: &[Unit<'_>],
    llvm: Option<&Llvm>,
    log: Log<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    variables::across_languages(plans, &mut findings);
    members::lost_overrides(plans, units, &mut findings);
    for DeviceLinkPlan { command, members, .. } in plans {
        members::refuse_linked_images(&members.linked)?;
        members::unregistered_pointers(&command.variant, &members.linked, &mut findings);
        members::undefined_weak_variables(&command.variant, &members.linked, &mut findings);
        registers::calls_across_machine_code(&command.variant, &members.linked, &mut findings);
        if let Some(llvm) = llvm {
            versions::check_bitcode(&members.linked, llvm.major)?;
        }
    }
    log.report(findings)
}

/// Refuses the images that their runtime could not load, whether they are new, from the cache, or the user's own.
pub(super) fn loadable(images: &[(Variant, &[u8])], log: Log<'_>) -> Result<()> {
    let faults = images.par_iter().filter_map(|(variant, image)| loadable::fault(image, &variant.target));
    log.report(Findings { errors: faults.collect(), warnings: Vec::new() })
}

/// Looks for faults that show only when a link's members are compared with its image. `images` has one image for each
/// plan, in the same order.
pub(super) fn results(
    plans: &[DeviceLinkPlan<'_, '_>],
    images: &[&[u8]],
    llvm: Option<&Llvm>,
    log: Log<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    if let Some(llvm) = llvm.filter(|llvm| !Release::of(Some(llvm.major)).follows_pointers_to_shared_memory) {
        for (plan, image) in plans.iter().zip(images) {
            let variant = &plan.command.variant;
            if variant.target.vendor() == Vendor::Amd {
                let error = shared_memory::behind_pointers(variant, &plan.members.linked, image, llvm.major);
                findings.errors.extend(error);
            }
        }
    }
    log.report(findings)
}

/// Checks that the images define every kernel and variable that the units register.
///
/// `targets_of_other_runs` are the GPUs that other runs of fatlink link the same program for.
pub(super) fn images(
    images: &[(Variant, &[u8])],
    units: &[Unit<'_>],
    targets_of_other_runs: &[Target],
    log: Log<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    for kind in OffloadKind::LINKED {
        let mut image_symbols = Vec::new();
        for (variant, image) in images.iter().filter(|(variant, _)| variant.kind == kind) {
            let names =
                payload::defined_names(image).map_err(|error| error.note(format!("in the image for {variant}")))?;
            image_symbols.push(entries::ImageSymbols {
                label: variant.to_string(),
                target: variant.target.clone(),
                names,
            });
        }
        entries::check(units, kind, &image_symbols, targets_of_other_runs, None, &mut findings);
    }
    log.report(findings)
}
