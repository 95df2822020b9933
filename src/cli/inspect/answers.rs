//! Prints what `inspect` works out beyond its listing: the largest kernels, sizes, duplicates and the table of GPUs.
//!
//! The command builds a [`FileAnswers`] for each input, and prints it after the list of the input's device images. A
//! *stored* size is what something takes in the file, and a *plain* size is its size uncompressed. *Leftovers* are the
//! inputs of a device link that nvcc has left in a program. A `>` before a heading aligns its column to the right.

use std::{cmp::Reverse, fmt};

use indexmap::IndexMap;
use serde::Serialize;

use super::listing::{NO_KERNEL_FOUND, kernel_table};
use crate::{
    base::text,
    cli::table::{Table, counted, percent, size},
    tools::inspect::{Duplicate, FileReport, ImageReport, RankedKernel, SizeRow, Support, SupportLevel},
};

/// The fewest bytes of host symbol names and debug data that are worth a remark. Every host file has some.
const NOTABLE_OVERHEAD: u64 = 1 << 20;

/// The report on one file, with each answer that was asked for. It is printed as text or as JSON.
#[derive(Serialize)]
pub(super) struct FileAnswers<'r> {
    #[serde(flatten)]
    pub(super) report: &'r FileReport,
    /// The kernels in the order that `--sort` or `--top` asks for.
    pub(super) ranking: Option<Vec<RankedKernel<'r>>>,
    /// The rows of `--by`, which say what the file's bytes are spent on.
    pub(super) breakdown: Option<Vec<SizeRow>>,
    pub(super) duplicates: Option<Vec<Duplicate<'r>>>,
    /// The rows of `--runs-on`, which say how well each GPU is supported.
    pub(super) runs_on: Option<Vec<Support>>,
    /// The number of duplicates that the text shows.
    #[serde(skip)]
    pub(super) top: usize,
}

impl fmt::Display for FileAnswers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.runs_on.iter().try_for_each(|rows| gpus(f, rows))?;
        self.breakdown.iter().try_for_each(|rows| self.sizes(f, rows))?;
        self.duplicates.iter().try_for_each(|kernels| duplicates(f, kernels, self.top, &self.report.images))?;
        self.ranking.iter().try_for_each(|kernels| ranking(f, kernels, &self.report.images))
    }
}

impl FileAnswers<'_> {
    /// Writes the breakdown of the file's size, and then remarks on the largest savings.
    fn sizes(&self, f: &mut fmt::Formatter<'_>, rows: &[SizeRow]) -> fmt::Result {
        let mut table = Table::new([">Stored", ">Share", ">Plain", ">Kernels", "Name"]);
        self.add_rows(&mut table, rows, 0);
        writeln!(f)?;
        table.write(f, 2)?;
        let mut remarks = Vec::new();
        let leftovers = self.report.size_of_leftovers();
        if leftovers > 0 {
            remarks.push((leftovers, format!("`prune --drop-unlinked` would save {}.", size(leftovers))));
        }
        let overhead = self.report.host_overhead();
        if overhead >= NOTABLE_OVERHEAD {
            let cure = "`strip --strip-unneeded` removes all but the exported names";
            remarks.push((overhead, format!("Host debug data and symbol names take {}; {cure}.", size(overhead))));
        }
        let among_data = self.report.size_among_data();
        if among_data > 0 {
            let remark =
                format!("Images among the host's own data take {}, which `prune` cannot cut out.", size(among_data));
            remarks.push((among_data, remark));
        }
        remarks.sort_by_key(|&(bytes, _)| Reverse(bytes));
        remarks.iter().try_for_each(|(_, remark)| writeln!(f, "  {remark}"))
    }

    fn add_rows(&self, table: &mut Table, rows: &[SizeRow], indent: usize) {
        for row in rows {
            let share = format!("{:.1}%", percent(row.stored_size, self.report.size));
            let kernels = if row.kernels == 0 { String::new() } else { row.kernels.to_string() };
            table.row([size(row.stored_size), share, size(row.size), kernels, format!("{:indent$}{}", "", row.name)]);
            self.add_rows(table, &row.rows, indent + 2);
        }
    }
}

/// Writes the table of `--runs-on`.
fn gpus(f: &mut fmt::Formatter<'_>, rows: &[Support]) -> fmt::Result {
    if rows.is_empty() {
        return writeln!(f, "\n  It has no code for the vendors of the GPUs in question.");
    }
    let mut table = Table::new(["Generation", "Runs", "Needs", ">Prune saves", "GPUs"]);
    let mut reasons = Vec::new();
    for Support { generation, gpus, outcome, .. } in rows {
        let runs = match outcome.runs {
            SupportLevel::Native => "native".to_owned(),
            SupportLevel::CompiledAtLoad => "compiled at load".to_owned(),
            SupportLevel::OnceLinked => "once linked".to_owned(),
            SupportLevel::Partly if outcome.missing_kernels == 0 => "partly".to_owned(),
            SupportLevel::Partly => format!("partly, {} missing", counted(outcome.missing_kernels, "kernel")),
            SupportLevel::Perhaps if outcome.needs.is_none() => "perhaps, with other settings".to_owned(),
            SupportLevel::Perhaps => "perhaps".to_owned(),
            SupportLevel::No => "no".to_owned(),
        };
        let saving = if outcome.runs == SupportLevel::No { String::new() } else { size(outcome.prune_saves) };
        table.row([(*generation).to_owned(), runs, outcome.needs.clone().unwrap_or_default(), saving, gpus.join(" ")]);
        if let Some(reason) = outcome.needs.as_ref().zip(outcome.needed_for.as_ref())
            && !reasons.contains(&reason)
        {
            reasons.push(reason);
        }
    }
    writeln!(f)?;
    table.write(f, 2)?;
    reasons.iter().try_for_each(|(needs, cause)| writeln!(f, "  It needs {needs} for {cause}."))?;
    write_libraries_lacking_code(f, rows)
}

/// Names the libraries of a wheel or folder that lack code. GPUs for which the same libraries lack code share a line.
fn write_libraries_lacking_code(f: &mut fmt::Formatter<'_>, rows: &[Support]) -> fmt::Result {
    let mut findings: IndexMap<String, Vec<&str>> = IndexMap::new();
    for Support { gpus, outcome, .. } in rows {
        let without_code = &outcome.libraries_without_code;
        if !without_code.is_empty() && without_code.len() < outcome.libraries {
            let count = format!("{} of {} libraries", without_code.len(), outcome.libraries);
            let names = if outcome.runs == SupportLevel::Partly {
                without_code.join(", ")
            } else {
                text::some_of(without_code)
            };
            findings
                .entry(format!("{count} have nothing: {names}"))
                .or_default()
                .extend(gpus.iter().map(String::as_str));
        }
        if !outcome.libraries_with_gaps.is_empty() {
            let names = outcome.libraries_with_gaps.join(", ");
            findings
                .entry(format!("some kernels are only for other GPUs in {names}"))
                .or_default()
                .extend(gpus.iter().map(String::as_str));
        }
    }
    findings
        .iter()
        .try_for_each(|(finding, gpus)| writeln!(f, "  For {}, {}.", gpus.join(" "), text::printable(finding)))
}

fn duplicates(
    f: &mut fmt::Formatter<'_>,
    kernels: &[Duplicate<'_>],
    top: usize,
    images: &[ImageReport],
) -> fmt::Result {
    if kernels.is_empty() {
        return writeln!(f, "\n  No kernel is stored more than once for a target.");
    }
    let count = counted(kernels.len(), "kernel");
    let excess = size(kernels.iter().map(Duplicate::excess).sum());
    writeln!(f, "\n  {count} stored more than once; the further copies have {excess} of plain code")?;
    let mut table = Table::new([">Excess", ">Copies", "Target", "Images", "Kernel"]);
    for kernel in kernels.iter().take(top) {
        let copies = kernel.images.len().to_string();
        let target = format!("{} {}", kernel.target, kernel.format.name());
        let numbers = text::some_of(kernel.images.iter().map(|&index| images[index].number));
        table.row([size(kernel.excess()), copies, target, numbers, kernel.name.to_owned()]);
    }
    table.write(f, 2)
}

fn ranking(f: &mut fmt::Formatter<'_>, kernels: &[RankedKernel<'_>], images: &[ImageReport]) -> fmt::Result {
    if kernels.is_empty() {
        return writeln!(f, "\n  {NO_KERNEL_FOUND}");
    }
    let cells = |ranked: &RankedKernel<'_>| {
        vec![images[ranked.image].number.to_string(), format!("{} {}", ranked.target, ranked.format.name())]
    };
    let rows: Vec<_> = kernels.iter().map(|ranked| (cells(ranked), ranked.kernel)).collect();
    writeln!(f)?;
    kernel_table(&[">Image", "Target"], &rows).write(f, 2)
}
