//! The text of `diff`: `+` for what is new, `-` for what is gone, `~` for what changed.

use std::{cmp::Reverse, collections::HashSet, fmt};

use indexmap::{IndexMap, IndexSet};

use crate::{
    base::text,
    cli::table::{counted, fitted, size},
    tools::inspect::{Breach, Difference, KernelChange, TargetChange, Totals},
};

/// With the number of kernels to show.
pub(super) struct DifferenceText<'d>(pub(super) &'d Difference, pub(super) usize);

impl fmt::Display for DifferenceText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Difference { changed, unchanged, sizes: [before, after], .. }, top) = self;
        let mut all: Vec<_> = changed.iter().flat_map(|change| &change.kernels).enumerate().collect();
        all.sort_by_key(|(_, change)| Reverse(change.growth().abs()));
        let shown: HashSet<usize> = all.iter().take(*top).map(|&(index, _)| index).collect();
        let mut indices = 0..;
        for change in changed {
            target(f, change)?;
            if all.len() > *top && !change.kernels.is_empty() {
                let count = |had, has| {
                    change.kernels.iter().filter(|it| (it.before.is_some(), it.after.is_some()) == (had, has)).count()
                };
                let (changed, added, removed) = (count(true, true), count(false, true), count(true, false));
                writeln!(f, "    kernels: {changed} changed, {added} added, {removed} removed")?;
            }
            let mut own = change.kernels.iter().zip(&mut indices).filter(|(_, index)| shown.contains(index));
            own.try_for_each(|(change, _)| kernel(f, change))?;
            other_parts(f, change, *top)?;
        }
        if all.len() > *top {
            writeln!(f, "These are the {top} largest of {} changes to kernels; --all shows each.", all.len())?;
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
fn other_parts(f: &mut fmt::Formatter<'_>, change: &TargetChange, top: usize) -> fmt::Result {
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

fn totals(before: Totals, after: Totals, same_code: bool) -> String {
    let growth = |label: &str, before: u64, after: u64| {
        let bytes = i128::from(after) - i128::from(before);
        (bytes != 0).then(|| format!("{label} {} -> {} ({bytes:+} B)", size(before), size(after)))
    };
    let is_compressed = |totals: Totals| totals.stored_size < totals.size;
    let parts = [
        same_code.then(|| "same code".to_owned()),
        (before.images != after.images).then(|| format!("images {} -> {}", before.images, after.images)),
        growth("size", before.size, after.size)
            .or_else(|| (!same_code).then(|| "other code of the same size".to_owned())),
        growth("stored", before.stored_size, after.stored_size)
            .filter(|_| same_code || is_compressed(before) || is_compressed(after)),
    ];
    text::join(parts.into_iter().flatten(), ", ")
}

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

pub(super) struct Breaches<'b> {
    pub(super) all: &'b [Breach],
    /// Whether each breach gets a line. Otherwise those of one rule and one family of kernels share one.
    pub(super) shows_each: bool,
}

impl fmt::Display for Breaches<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut families: IndexMap<_, Vec<&Breach>> = IndexMap::new();
        for (index, breach) in self.all.iter().enumerate() {
            let family = breach.family.as_deref().filter(|_| !self.shows_each).ok_or(index);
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
    let start = format!("{rule}: {}", place_of(breach).map(|place| place + ": ").unwrap_or_default());
    let kernel = kernel.as_ref().map(|name| fitted(&text::printable(name), start.len() + detail.len() + 2) + ": ");
    writeln!(f, "{start}{}{detail}", kernel.unwrap_or_default())
}

fn family_of_breaches(f: &mut fmt::Formatter<'_>, breaches: &[&Breach]) -> fmt::Result {
    let Breach { rule, family, .. } = breaches[0];
    let kernels: HashSet<_> = breaches.iter().map(|breach| &breach.kernel).collect();
    let places: IndexSet<String> = breaches.iter().filter_map(|breach| place_of(breach)).collect();
    let details: IndexSet<&str> = breaches.iter().map(|breach| &*breach.detail).collect();
    let places = if places.is_empty() { String::new() } else { format!(" in {}", text::some_of(places)) };
    let family = text::printable(family.as_deref().unwrap_or_default());
    let others = if details.len() > 1 { ", for example" } else { "" };
    writeln!(f, "{rule}: {family}: {}{places}{others}: {}", counted(kernels.len(), "kernel"), details[0])
}

/// The target and format of the images that a breach is in.
fn place_of(breach: &Breach) -> Option<String> {
    Some(format!("{} {}", breach.target.as_ref()?, breach.format?.name()))
}
