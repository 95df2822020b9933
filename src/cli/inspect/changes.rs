//! Prints the result of `diff` as text, with `+` for what is new, `-` for what is gone, and `~` for what changed.
//!
//! `fatlink diff` compares the device code of two files. A *breach* is a change that breaks a rule of `--fail-on`. A
//! kernel's *family* is the template that it is an instance of, and its *figures* are its use of registers, stack and
//! the like. The second argument of `fitted`, which shortens a name, is the width of the rest of the line.

use std::{cmp::Reverse, collections::HashSet, fmt};

use indexmap::{IndexMap, IndexSet};

use crate::{
    base::text,
    cli::table::{counted, fitted, size},
    tools::inspect::{Breach, Difference, KernelChange, TargetChange, Totals},
};

/// The text of a difference. The number limits how many changed kernels are shown.
pub(super) struct DifferenceText<'d>(pub(super) &'d Difference, pub(super) usize);

impl fmt::Display for DifferenceText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Difference { changed, unchanged, sizes: [before, after], .. }, top) = self;
        // The changes to kernels are numbered across all targets, and the `top` with the largest change in size are
        // shown.
        let mut kernel_changes: Vec<_> = changed.iter().flat_map(|change| &change.kernels).enumerate().collect();
        kernel_changes.sort_by_key(|(_, change)| Reverse(change.growth().abs()));
        let shown: HashSet<usize> = kernel_changes.iter().take(*top).map(|&(index, _)| index).collect();
        let mut indices = 0..;
        for change in changed {
            target(f, change)?;
            if kernel_changes.len() > *top && !change.kernels.is_empty() {
                kernel_counts(f, &change.kernels)?;
            }
            let mut shown_here = change.kernels.iter().zip(&mut indices).filter(|(_, index)| shown.contains(index));
            shown_here.try_for_each(|(change, _)| kernel(f, change))?;
            write_non_kernel_changes(f, change, *top)?;
        }
        if kernel_changes.len() > *top {
            writeln!(
                f,
                "These are the {top} largest of {} changes to kernels; --all shows each.",
                kernel_changes.len()
            )?;
        }
        if before != after && !changed.is_empty() {
            writeln!(
                f,
                "in all, {} -> {} ({:+} B)",
                size(*before),
                size(*after),
                i128::from(*after) - i128::from(*before)
            )?;
        }
        match (changed.len(), *unchanged) {
            (0, 0) => writeln!(f, "neither file holds device code"),
            (0, same) => writeln!(f, "no differences in {}", counted(same, "target")),
            (different, same) => writeln!(f, "{} changed, {same} unchanged", counted(different, "target")),
        }
    }
}

/// Writes how many of a target's kernels changed, were added and were removed.
fn kernel_counts(f: &mut fmt::Formatter<'_>, changes: &[KernelChange]) -> fmt::Result {
    let changed = changes.iter().filter(|change| change.before.is_some() && change.after.is_some()).count();
    let added = changes.iter().filter(|change| change.before.is_none() && change.after.is_some()).count();
    let removed = changes.iter().filter(|change| change.before.is_some() && change.after.is_none()).count();
    writeln!(f, "    kernels: {changed} changed, {added} added, {removed} removed")
}

/// Writes the line that heads the changes to one target.
fn target(f: &mut fmt::Formatter<'_>, change: &TargetChange) -> fmt::Result {
    let whole = |totals: Totals| format!("{}, {}", counted(totals.images, "image"), size(totals.size));
    let (mark, details) = match (change.before, change.after) {
        (Some(before), Some(after)) => ('~', totals(before, after, change.same_code)),
        (Some(before), None) => ('-', format!("removed, {}", whole(before))),
        (None, after) => ('+', format!("added, {}", whole(after.unwrap_or_default()))),
    };
    writeln!(f, "{mark} {} {}: {details}", change.target, change.format.name())
}

/// Names what differs beside the kernels, with at most `top` functions and as many variables.
fn write_non_kernel_changes(f: &mut fmt::Formatter<'_>, change: &TargetChange, top: usize) -> fmt::Result {
    for (kind, names) in [("function", &change.functions), ("variable", &change.variables)] {
        for name in names.iter().take(top) {
            writeln!(f, "    ~ {kind} {}", fitted(&text::printable(name), 7 + kind.len()))?;
        }
        if names.len() > top {
            writeln!(f, "    ~ {} in all", counted(names.len(), kind))?;
        }
    }
    if change.compiler_options {
        writeln!(f, "    ~ compiler options")?;
    }
    if change.debug_data {
        writeln!(f, "    ~ debug data")?;
    }
    Ok(())
}

/// Describes how the number and the size of a target's images changed.
fn totals(before: Totals, after: Totals, same_code: bool) -> String {
    let growth = |label: &str, before: u64, after: u64| {
        let bytes = i128::from(after) - i128::from(before);
        (bytes != 0).then(|| format!("{label} {} -> {} ({bytes:+} B)", size(before), size(after)))
    };
    let is_compressed = |totals: Totals| totals.stored_size < totals.size;
    let mut parts = Vec::new();
    if same_code {
        parts.push("same code".to_owned());
    }
    if before.images != after.images {
        parts.push(format!("images {} -> {}", before.images, after.images));
    }
    match growth("size", before.size, after.size) {
        Some(growth) => parts.push(growth),
        None if same_code => {}
        None => parts.push("other code of the same size".to_owned()),
    }
    // Without compression, the stored size of changed code would only repeat its size.
    if same_code || is_compressed(before) || is_compressed(after) {
        parts.extend(growth("stored", before.stored_size, after.stored_size));
    }
    text::join(parts, ", ")
}

/// Writes the line for one kernel, with the figures that changed.
fn kernel(f: &mut fmt::Formatter<'_>, change: &KernelChange) -> fmt::Result {
    let copy = if change.is_copy { ": a further copy" } else { "" };
    let (mark, kernel, details) = match (&change.before, &change.after) {
        (Some(before), Some(after)) => {
            let shown = |figure: Option<u64>| figure.map_or("?".to_owned(), |value| value.to_string());
            let size = (("Size", before.size), ("Size", after.size));
            let figures =
                before.figures().into_iter().zip(after.figures()).chain([size]).filter(|(old, new)| old != new);
            let figures = figures
                .map(|((label, old), (_, new))| format!("{} {} -> {}", label.to_lowercase(), shown(old), shown(new)));
            let details = Some(text::join(figures, ", ")).filter(|details| !details.is_empty());
            ('~', after, format!(": {}", details.as_deref().unwrap_or("other code of the same size")))
        }
        (Some(kernel), None) => ('-', kernel, copy.to_owned()),
        (None, Some(kernel)) => ('+', kernel, copy.to_owned()),
        (None, None) => return Ok(()),
    };
    writeln!(f, "    {mark} {}{details}", fitted(&text::printable(&kernel.name), 6 + details.len()))
}

/// The text of the changes that break a rule of `--fail-on`.
pub(super) struct Breaches<'b> {
    pub(super) all: &'b [Breach],
    /// Whether each breach gets its own line. If not, the breaches of one rule by one family of kernels share a line.
    pub(super) shows_each: bool,
}

impl fmt::Display for Breaches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut families: IndexMap<_, Vec<&Breach>> = IndexMap::new();
        for (index, breach) in self.all.iter().enumerate() {
            // A breach that needs its own line is keyed by its index, which no other breach shares.
            let family = if self.shows_each { Err(index) } else { breach.family.as_deref().ok_or(index) };
            families.entry((breach.rule, family)).or_default().push(breach);
        }
        for breaches in families.values() {
            if let [only] = breaches[..] { one_breach(f, only)? } else { family_of_breaches(f, breaches)? }
        }
        if families.len() < self.all.len() {
            writeln!(f, "The kernels of one family are summed up; --all shows each.")?;
        }
        Ok(())
    }
}

fn one_breach(f: &mut fmt::Formatter<'_>, breach: &Breach) -> fmt::Result {
    let Breach { rule, kernel, detail, .. } = breach;
    let start = format!("{rule}: {}", target_and_format(breach).map(|place| place + ": ").unwrap_or_default());
    let kernel = kernel.as_ref().map(|name| fitted(&text::printable(name), start.len() + detail.len() + 2) + ": ");
    writeln!(f, "{start}{}{detail}", kernel.unwrap_or_default())
}

fn family_of_breaches(f: &mut fmt::Formatter<'_>, breaches: &[&Breach]) -> fmt::Result {
    let Breach { rule, family, .. } = breaches[0];
    let kernels: HashSet<_> = breaches.iter().map(|breach| &breach.kernel).collect();
    let places: IndexSet<String> = breaches.iter().filter_map(|breach| target_and_format(breach)).collect();
    let details: IndexSet<&str> = breaches.iter().map(|breach| &*breach.detail).collect();
    let places = if places.is_empty() { String::new() } else { format!(" in {}", text::some_of(places)) };
    let family = text::printable(family.as_deref().unwrap_or_default());
    let others = if details.len() > 1 { ", for example" } else { "" };
    writeln!(f, "{rule}: {family}: {}{places}{others}: {}", counted(kernels.len(), "kernel"), details[0])
}

/// Returns the target and format of the images that a breach is in.
fn target_and_format(breach: &Breach) -> Option<String> {
    Some(format!("{} {}", breach.target.as_ref()?, breach.format?.name()))
}
