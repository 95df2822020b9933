//! If it links, the kernels are there: what is checked before and after the device links.

pub(crate) mod entries;
pub(crate) mod identity;
pub(super) mod loadable;
pub(crate) mod members;
pub(super) mod old_driver;
pub(crate) mod output;
pub(super) mod overrides;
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

pub(super) fn units(units: &[Unit<'_>], log: Log<'_>) -> Result<()> {
    let mut findings = Findings::default();
    identity::check(units, &mut findings);
    log.report(findings)
}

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
        members::refuse_finished(&members.linked)?;
        members::unregistered_pointers(&command.variant, &members.linked, &mut findings);
        members::undefined_weak_variables(&command.variant, &members.linked, &mut findings);
        registers::calls_across_machine_code(&command.variant, &members.linked, &mut findings);
        llvm.map_or(Ok(()), |llvm| versions::check_bitcode(&members.linked, llvm.major))?;
    }
    log.report(findings)
}

/// Refuses the images that their runtime could not load, whether they are new, from the cache, or the user's own.
pub(super) fn loadable(images: &[(Variant, &[u8])], log: Log<'_>) -> Result<()> {
    let faults = images.par_iter().filter_map(|(variant, image)| loadable::fault(image, &variant.target));
    log.report(Findings { errors: faults.collect(), warnings: Vec::new() })
}

/// What can only be told from each link's inputs and its image together.
pub(super) fn results(
    plans: &[DeviceLinkPlan<'_, '_>],
    images: &[&[u8]],
    llvm: Option<&Llvm>,
    log: Log<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    if let Some(llvm) = llvm.filter(|llvm| !Release::of(Some(llvm.major)).follows_pointers_to_shared_memory) {
        let is_for_amd = |(plan, _): &(&DeviceLinkPlan<'_, '_>, _)| plan.command.variant.target.vendor() == Vendor::Amd;
        for (plan, image) in plans.iter().zip(images).filter(is_for_amd) {
            findings.errors.extend(shared_memory::behind_pointers(
                &plan.command.variant,
                &plan.members.linked,
                image,
                llvm.major,
            ));
        }
    }
    log.report(findings)
}

/// `elsewhere` are the GPUs that other runs of fatlink link the same program for.
pub(super) fn images(
    images: &[(Variant, &[u8])],
    units: &[Unit<'_>],
    elsewhere: &[Target],
    log: Log<'_>,
) -> Result<()> {
    let mut findings = Findings::default();
    for kind in OffloadKind::LINKED {
        let mut offers = Vec::new();
        for (variant, image) in images.iter().filter(|(variant, _)| variant.kind == kind) {
            let names =
                payload::defined_names(image).map_err(|error| error.note(format!("in the image for {variant}")))?;
            offers.push(entries::ImageSymbols { label: variant.to_string(), target: variant.target.clone(), names });
        }
        entries::check(units, kind, &offers, elsewhere, None, &mut findings);
    }
    log.report(findings)
}
