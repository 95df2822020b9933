//! A variable in the images of two languages.

use std::cell::LazyCell;

use foldhash::HashSet;

use super::share_a_gpu;
use crate::{
    base::Diagnostic,
    format::payload::names,
    link::{
        check::{Findings, reach::Reachability},
        members::DeviceMember,
        plan::DeviceLinkPlan,
        units::unit::Unit,
    },
};

/// Each language has its own image for a GPU, and takes the code of the other language's functions that it calls.
pub(in crate::link::check) fn across_languages(plans: &[DeviceLinkPlan<'_, '_>], findings: &mut Findings) {
    for (index, one) in plans.iter().enumerate() {
        for other in &plans[..index] {
            let (first, second) = (&one.command.variant, &other.command.variant);
            if first.kind == second.kind || !share_a_gpu(&first.target, &second.target) {
                continue;
            }
            let Some((unit, variable)) = variable_in_both(one, other) else { continue };
            let message = format!(
                "`{}` would exist twice on {}, once for the {} kernels and once for the {} kernels",
                names::readable(variable),
                first.target,
                second.kind,
                first.kind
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

fn variable_in_both<'p, 'a>(
    one: &DeviceLinkPlan<'p, 'a>,
    other: &DeviceLinkPlan<'p, 'a>,
) -> Option<(&'p Unit<'a>, &'a [u8])> {
    let reach = |plan: &'_ DeviceLinkPlan<'p, 'a>| (plan.members.linked.clone(), plan.command.variant.kind);
    let [(first, first_kind), (second, second_kind)] = [one, other].map(reach);
    let reaches = LazyCell::new(|| (Reachability::of(&first, first_kind), Reachability::of(&second, second_kind)));
    // Code that is in both images has been pulled into at least one of them.
    for (index, member) in first.iter().enumerate() {
        let is_same =
            |twin: &DeviceMember<'p, 'a>| twin.unit.id == member.unit.id && twin.code.kind == member.code.kind;
        for twin in (0..second.len()).filter(|&twin| is_same(&second[twin])) {
            let in_second: HashSet<&[u8]> = reaches.1.writable_variables(twin).collect();
            if let Some(variable) = reaches.0.writable_variables(index).find(|name| in_second.contains(name)) {
                return Some((one.members.linked[index].unit, variable));
            }
        }
    }
    None
}
