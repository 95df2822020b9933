//! The rules of `diff --fail-on`, by which a build fails when its device code has become worse.
//!
//! [`compare`] finds the differences between two files, and holds each against the rules. Such a rule is a *gate* for
//! the build, and a change that breaks it is a *breach*. A kernel's *figures* are its use of registers, stack and the
//! like, each under its heading in `inspect`'s tables.

use std::{path::Path, str::FromStr};

use serde::Serialize;

use super::{
    Difference, Kernel, KernelChange,
    diff::diff_of_targets,
    verify::reach::{self, KernelLostByGpus},
};
use crate::{
    base::{ImageFormat, Result},
    format::payload::names,
    tools::loading::GpuSelection,
};

/// A way in which device code must not change. It can be parsed from a name such as `lost-gpu` or `growth=5%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum GateRule {
    /// The images of some target and format are gone.
    LostTarget,
    /// A kernel is no longer built.
    LostKernel,
    /// A kernel that is still built no longer reaches some GPU.
    LostGpu,
    /// The device code or the file has grown by more than this many percent.
    Growth(f64),
    /// A kernel uses more registers.
    Registers,
    /// A kernel spills more registers.
    Spills,
    /// A kernel uses more stack.
    Stack,
}

/// The name of each rule but `Growth`, which is written with its limit.
const NAMES: [(&str, GateRule); 6] = [
    ("lost-target", GateRule::LostTarget),
    ("lost-kernel", GateRule::LostKernel),
    ("lost-gpu", GateRule::LostGpu),
    ("registers", GateRule::Registers),
    ("spills", GateRule::Spills),
    ("stack", GateRule::Stack),
];

impl FromStr for GateRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase().replace(' ', "");
        let percent = text.strip_prefix("growth=").and_then(|limit| limit.trim_end_matches('%').parse::<f64>().ok());
        // A final `s` may be added or left out.
        let named = NAMES.iter().find(|(name, _)| name.trim_end_matches('s') == text.trim_end_matches('s'));
        let growth = percent.filter(|percent| percent.is_finite() && *percent >= 0.0).map(Self::Growth);
        let rule = growth.or(named.map(|&(_, rule)| rule));
        rule.ok_or_else(|| format!("the rules are {}, growth=PERCENT", NAMES.map(|(name, _)| name).join(", ")))
    }
}

/// A change that breaks a [`GateRule`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Breach {
    /// The rule's name.
    pub rule: &'static str,
    /// The target of the images that changed, if the rule is about one.
    pub target: Option<String>,
    /// The format of the images that changed, if the rule is about a target.
    pub format: Option<ImageFormat>,
    /// The name of the kernel that changed, if the rule is about one.
    pub kernel: Option<String>,
    /// The template that the kernel is an instance of, or else its own name.
    pub family: Option<String>,
    /// The change, in words.
    pub detail: String,
}

impl From<KernelLostByGpus> for Breach {
    fn from(KernelLostByGpus { name, family, gpus }: KernelLostByGpus) -> Self {
        let detail = format!("no longer for {}", gpus.join(" "));
        Self {
            rule: GateRule::LostGpu.name(),
            target: None,
            format: None,
            kernel: Some(name),
            family: Some(family),
            detail,
        }
    }
}

/// The code that [`compare`] looks at, and the changes that it objects to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompareOptions {
    /// The GPUs whose code is compared, as IDs, products, families or globs. An empty list compares all the code.
    pub targets: Vec<String>,
    /// The rules that the later file is held to.
    pub rules: Vec<GateRule>,
}

/// The result of [`compare`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// All changes in the compared code.
    pub difference: Difference,
    /// The changes that break a rule.
    pub breaches: Vec<Breach>,
}

/// Compares two files as [`diff`](super::diff) does, but only for some targets, and holds the later one to rules.
pub fn compare(before: impl AsRef<Path>, after: impl AsRef<Path>, options: &CompareOptions) -> Result<Comparison> {
    let paths = [before.as_ref(), after.as_ref()];
    let selection = GpuSelection::parse(&options.targets)?;
    let difference = diff_of_targets(paths, selection.as_ref())?;
    let mut breaches: Vec<Breach> =
        options.rules.iter().flat_map(|rule| rule.breaches(&difference, selection.is_none())).collect();
    if options.rules.contains(&GateRule::LostGpu) {
        breaches.extend(reach::kernels_lost_by_gpus(paths, selection.as_ref()).into_iter().map(Breach::from));
    }
    Ok(Comparison { difference, breaches })
}

impl GateRule {
    fn name(self) -> &'static str {
        NAMES.iter().find(|(_, rule)| *rule == self).map_or("growth", |(name, _)| name)
    }

    /// Returns the changes that break this rule. The size of the whole file counts only if `has_all_targets` says that
    /// all its targets were compared.
    fn breaches(self, difference: &Difference, has_all_targets: bool) -> Vec<Breach> {
        let rule = self.name();
        let mut breaches = Vec::new();
        if let Self::Growth(limit) = self {
            let mut sizes = vec![("device code", difference.stored_sizes)];
            if has_all_targets {
                sizes.push(("file", difference.sizes));
            }
            for (what, [before, after]) in sizes {
                let percent = 100.0 * (after as f64 - before as f64) / before.max(1) as f64;
                let detail = format!("the {what} grew by {percent:.1}%, from {before} to {after} bytes");
                if percent > limit {
                    breaches.push(Breach { rule, target: None, format: None, kernel: None, family: None, detail });
                }
            }
        }
        for change in &difference.changed {
            let breach = |kernel: Option<&Kernel>, detail| Breach {
                rule,
                target: Some(change.target.clone()),
                format: Some(change.format),
                kernel: kernel.map(|kernel| kernel.name.clone()),
                family: kernel.map(names::family),
                detail,
            };
            if self == Self::LostTarget && change.after.is_none() {
                breaches.push(breach(None, "gone".to_owned()));
            }
            for kernel in &change.kernels {
                let latest = kernel.after.as_ref().or(kernel.before.as_ref());
                if let Some(detail) = self.broken_by(kernel) {
                    breaches.push(breach(latest, detail));
                }
            }
        }
        breaches
    }

    /// Returns, in words, how the change of one kernel breaks this rule, or `None` if it does not.
    fn broken_by(self, change: &KernelChange) -> Option<String> {
        // Both files have this kernel, and only the number of its copies has changed.
        if change.is_copy {
            return None;
        }
        let Some(after) = &change.after else { return (self == Self::LostKernel).then(|| "gone".to_owned()) };
        let watched: &[&str] = match self {
            Self::Registers => &["Registers", "SGPRs", "AGPRs"],
            Self::Spills => &["Spills", "SGPR spills"],
            Self::Stack => &["Stack"],
            _ => &[],
        };
        // A new kernel is compared with one that spills nothing, so any spill in it counts as a rise.
        let unspilled = Kernel { spills: Some(0), scalar_spills: Some(0), ..Kernel::default() };
        let before = change.before.as_ref().unwrap_or(&unspilled);
        let mut rises = Vec::new();
        for ((label, old), (_, new)) in before.figures().into_iter().zip(after.figures()) {
            if !watched.contains(&label) {
                continue;
            }
            match (old, new) {
                (Some(old), Some(new)) if new > old => rises.push(format!("{} {old} -> {new}", label.to_lowercase())),
                // Recursion leaves a cubin's stack without a bound.
                (Some(old), None) if self == Self::Stack => rises.push(format!("stack {old} -> ?")),
                _ => {}
            }
        }
        (!rises.is_empty()).then(|| rises.join(", "))
    }
}
