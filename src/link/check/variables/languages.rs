//! Finds a writable variable that is in the images of two languages, such as CUDA and OpenMP.
//!
//! Each language has its own image for a GPU. If a kernel calls a function that was written in the other language, its
//! image takes that function's code, and with it a second copy of the function's variables.
//!
//! A *plan* describes the device link of one image. Its *members* are the pieces of device code that it takes, each of
//! which comes from a *unit*, that is, an object file.
//!
//! An *image* is linked device code, and a plan's `variant` gives its language (`kind`) and target. `check/mod.rs`
//! calls [`across_languages`] before the device links run, and reports the errors in `findings`.

use std::cell::LazyCell;

use foldhash::HashSet;

use super::share_a_gpu;
use crate::{
    base::Diagnostic,
    format::payload::names,
    link::{
        check::{Findings, reach::Reachability},
        plan::DeviceLinkPlan,
        units::unit::Unit,
    },
};

/// Refuses a writable variable that the kernels of two languages use on the same GPU. An object is reported only once.
pub(in crate::link::check) fn across_languages(plans: &[DeviceLinkPlan<'_, '_>], findings: &mut Findings) {
    for (index, plan) in plans.iter().enumerate() {
        for earlier_plan in &plans[..index] {
            let variant = &plan.command.variant;
            let earlier_variant = &earlier_plan.command.variant;
            if variant.kind == earlier_variant.kind || !share_a_gpu(&variant.target, &earlier_variant.target) {
                continue;
            }
            let Some((unit, variable)) = variable_in_both(plan, earlier_plan) else { continue };
            let message = format!(
                "`{}` would exist twice on {}, once for the {} kernels and once for the {} kernels",
                names::readable(variable),
                variant.target,
                earlier_variant.kind,
                variant.kind
            );
            let finding = Diagnostic::new(message)
                .within(&unit.origin)
                .note("each language has an image of its own, so neither would see what the other writes")
                .help("pass its address to the other language's kernels as an argument, or make it const if it is never written");
            if !findings.errors.iter().any(|known| known.origin() == finding.origin()) {
                findings.errors.push(finding);
            }
        }
    }
}

/// Finds a writable variable that both links take from the same unit, and that both use.
fn variable_in_both<'p, 'a>(
    first: &DeviceLinkPlan<'p, 'a>,
    second: &DeviceLinkPlan<'p, 'a>,
) -> Option<(&'p Unit<'a>, &'a [u8])> {
    let first_reach = LazyCell::new(|| Reachability::of(&first.members.linked, first.command.variant.kind));
    let second_reach = LazyCell::new(|| Reachability::of(&second.members.linked, second.command.variant.kind));
    for (first_index, member) in first.members.linked.iter().enumerate() {
        for (second_index, candidate) in second.members.linked.iter().enumerate() {
            let is_same_code = candidate.unit.id == member.unit.id && candidate.code.kind == member.code.kind;
            if !is_same_code {
                continue;
            }
            let in_second: HashSet<&[u8]> = second_reach.writable_variables(second_index).collect();
            if let Some(variable) = first_reach.writable_variables(first_index).find(|name| in_second.contains(name)) {
                return Some((member.unit, variable));
            }
        }
    }
    None
}
