//! The rules of `diff --fail-on`, by which a build fails when its device code has become worse.

use std::{path::Path, str::FromStr};

use serde::Serialize;

use super::{
    Difference, Kernel, KernelChange,
    diff::diff_of_targets,
    verify::reach::{self, Narrowed},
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
    /// A kernel is gone.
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
    /// The format of those images.
    pub format: Option<ImageFormat>,
    /// The name of the kernel that changed, if the rule is about one.
    pub kernel: Option<String>,
    /// The template that the kernel is an instance of, or else its own name.
    pub family: Option<String>,
    /// What changed, in words.
    pub detail: String,
}

impl From<Narrowed> for Breach {
    fn from(Narrowed { name, family, gpus }: Narrowed) -> Self {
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

/// What [`compare`] looks at, and which changes it objects to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompareOptions {
    /// Only the code that serves these IDs, products, families or globs is compared. With none, all of it is.
    pub targets: Vec<String>,
    /// The rules that the later file is held to.
    pub rules: Vec<GateRule>,
}

/// What [`compare`] found.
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
        breaches.extend(reach::narrowed(paths, selection.as_ref()).into_iter().map(Breach::from));
    }
    Ok(Comparison { difference, breaches })
}

impl GateRule {
    fn name(self) -> &'static str {
        NAMES.iter().find(|(_, rule)| *rule == self).map_or("growth", |(name, _)| name)
    }

    /// The size of the whole file counts only if all its targets are compared.
    fn breaches(self, difference: &Difference, is_whole: bool) -> Vec<Breach> {
        let rule = self.name();
        let mut found = Vec::new();
        if let Self::Growth(limit) = self {
            let sizes = [("device code", difference.stored_sizes), ("file", difference.sizes)];
            for (what, [before, after]) in sizes.into_iter().take(1 + usize::from(is_whole)) {
                let percent = 100.0 * (after as f64 - before as f64) / before.max(1) as f64;
                let detail = format!("the {what} grew by {percent:.1}%, from {before} to {after} bytes");
                if percent > limit {
                    found.push(Breach { rule, target: None, format: None, kernel: None, family: None, detail });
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
                found.push(breach(None, "gone".to_owned()));
            }
            for kernel in &change.kernels {
                let latest = kernel.after.as_ref().or(kernel.before.as_ref());
                found.extend(self.broken_by(kernel).map(|detail| breach(latest, detail)));
            }
        }
        found
    }

    fn broken_by(self, change: &KernelChange) -> Option<String> {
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
        // Any spill of a new kernel is a new one.
        let unspilled = Kernel { spills: Some(0), scalar_spills: Some(0), ..Kernel::default() };
        let figures = change.before.as_ref().unwrap_or(&unspilled).figures().into_iter().zip(after.figures());
        let rises = figures.filter(|((label, _), _)| watched.contains(label)).filter_map(|((label, old), (_, new))| {
            match (old?, new) {
                (old, Some(new)) => (new > old).then(|| format!("{} {old} -> {new}", label.to_lowercase())),
                // Recursion leaves a cubin's stack without a bound.
                (old, None) => (self == Self::Stack).then(|| format!("stack {old} -> ?")),
            }
        });
        Some(rises.collect::<Vec<String>>().join(", ")).filter(|detail| !detail.is_empty())
    }
}
