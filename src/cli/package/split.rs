//! The command `fatlink split`, which makes one wheel into a wheel for each group of GPUs.
//!
//! Each new Python wheel is a *variant*: a copy of the original with only the device code that its GPUs need.
//! `tools::package::split` does the work. A `>` before a heading aligns its column to the right.

use std::{fmt, path::PathBuf};

use super::CompressArguments;
use crate::{
    base::Result,
    cli::{
        output,
        table::{Table, percent, size},
        wording,
    },
    tools::package::{self, PruneOptions, Split, SplitOptions},
};

#[derive(clap::Args)]
pub(in crate::cli) struct SplitArguments {
    /// The wheel
    wheel: PathBuf,
    /// Make a wheel of this name for these GPUs, such as ampere=a100,8.6 [default: one for each family with machine code]
    #[arg(long = "variant", value_name = "NAME=GPUS", value_parser = parse_variant)]
    variants: Vec<(String, String)>,
    /// Write the wheels into this folder
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    directory: PathBuf,
    #[command(flatten)]
    compress: CompressArguments,
    /// Drop the images in __nv_relfatbin, as `prune` does
    #[arg(long)]
    drop_unlinked: bool,
    /// Drop whole files of device code that are for other GPUs, as `prune` does
    #[arg(long)]
    drop_files: bool,
    /// Make a variant even if most libraries have nothing for one of its GPUs
    #[arg(long)]
    force: bool,
    /// Report what would be made, and write no file
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// Parses the `NAME=GPUS` of `--variant`.
fn parse_variant(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (name, gpus) = text.split_once('=').ok_or("write it like hopper=h100")?;
    Ok((name.to_owned(), gpus.to_owned()))
}

impl SplitArguments {
    pub(super) fn run(self) -> Result<()> {
        let prune = PruneOptions {
            storage: self.compress.storage(),
            drop_unlinked: self.drop_unlinked,
            drop_files: self.drop_files,
            force: self.force,
            dry_run: self.dry_run,
            ..PruneOptions::default()
        };
        let mut report =
            package::split(&self.wheel, &self.directory, &SplitOptions { variants: self.variants, prune })?;
        wording::reword_diagnostics(&mut report.warnings);
        report.warnings.iter().for_each(output::warning);
        if self.json { output::json(&report) } else { output::print(SplitSummary(&report)) }
    }
}

/// The text of the report.
struct SplitSummary<'r>(&'r Split);

impl fmt::Display for SplitSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Split { size: original, variants, unserved, .. } = self.0;
        let mut table = Table::new(["Variant", ">Size", ">Share", "GPUs", "File"]);
        for variant in variants {
            let share = format!("{:.0}%", percent(variant.size, *original));
            let file = variant.path.to_string_lossy().into_owned();
            table.row([variant.name.clone(), size(variant.size), share, variant.gpus.join(" "), file]);
        }
        table.write(f, 2)?;
        write!(f, "The original has {}. ", size(*original))?;
        if unserved.is_empty() {
            writeln!(f, "Every GPU that it serves has a variant.")
        } else {
            writeln!(f, "It also serves these GPUs, which no variant does: {}", unserved.join(" "))
        }
    }
}
