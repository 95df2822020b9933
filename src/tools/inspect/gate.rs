//! The rules of `diff --fail-on`, by which a build fails when its device code has become worse.

use std::str::FromStr;

use serde::Serialize;

use super::{Difference, Kernel, KernelChange, reach::Narrowed};
use crate::{base::ImageFormat, format::payload::names};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    LostTarget,
    LostKernel,
    /// A kernel that is still built no longer reaches some GPU.
    LostGpu,
    /// By more than this many percent.
    Growth(f64),
    Registers,
    Spills,
    Stack,
}

const NAMES: [(&str, Rule); 6] = [
    ("lost-target", Rule::LostTarget),
    ("lost-kernel", Rule::LostKernel),
    ("lost-gpu", Rule::LostGpu),
    ("registers", Rule::Registers),
    ("spills", Rule::Spills),
    ("stack", Rule::Stack),
];

impl FromStr for Rule {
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

#[derive(Serialize)]
pub(crate) struct Breach<'d> {
    pub(crate) rule: &'static str,
    pub(crate) target: Option<&'d str>,
    pub(crate) format: Option<ImageFormat>,
    pub(crate) kernel: Option<&'d str>,
    /// The template that the kernel is an instance of, or else its own name.
    pub(crate) family: Option<String>,
    pub(crate) detail: String,
}

impl<'d> From<&'d Narrowed> for Breach<'d> {
    fn from(Narrowed { name, family, gpus }: &'d Narrowed) -> Self {
        let detail = format!("no longer for {}", gpus.join(" "));
        Self {
            rule: Rule::LostGpu.name(),
            target: None,
            format: None,
            kernel: Some(name),
            family: Some(family.clone()),
            detail,
        }
    }
}

impl Rule {
    fn name(self) -> &'static str {
        NAMES.iter().find(|(_, rule)| *rule == self).map_or("growth", |(name, _)| name)
    }

    /// The size of the whole file counts only if all its targets are compared.
    pub(crate) fn breaches<'d>(self, difference: &'d Difference, is_whole: bool) -> Vec<Breach<'d>> {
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
            let breach = |kernel: Option<&'d Kernel>, detail| Breach {
                rule,
                target: Some(&change.target),
                format: Some(change.format),
                kernel: kernel.map(|kernel| &*kernel.name),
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
