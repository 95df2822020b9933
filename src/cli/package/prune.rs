//! The command `fatlink prune`: its arguments, its progress line and its report.
//!
//! To *prune* a file is to drop its device images for the GPUs that the user does not need, which `tools::package`
//! does. An unwanted image *had to stay* if it could not be removed safely. In the report, `size_stayed` counts such
//! images, and `size_still_linked` counts the old files that other hard links keep on the disk. A `>` before a heading
//! aligns its column to the right.

use std::{fmt, path::PathBuf, sync::LazyLock, time::Duration};

use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressStyle};

use super::{CompressArguments, image_format_parser};
use crate::{
    base::{Error, ImageFormat, Origin, Result, text},
    cli::{
        output,
        table::{Table, counted, size},
        wording,
    },
    format::package::oci,
    tools::package::{self, NOTABLE_ZEROS, PruneOptions, Pruned, PrunedFile, PrunedGpu, Storage},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("work").required(true).multiple(true)
    .args(["arch", "format", "drop_unlinked", "drop_cpu", "compress", "level", "decompress"]))]
#[command(group = clap::ArgGroup::new("result").required(true).multiple(true).args(["output", "in_place", "dry_run"]))]
pub(in crate::cli) struct PruneArguments {
    /// A library, program, wheel, conda package, container image, object, archive or fat binary; with --in-place also folders, and any number
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write; it may be the input
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace each file, and each library, program and wheel in a folder
    #[arg(long, conflicts_with = "output")]
    in_place: bool,
    /// Keep the code that these targets need: IDs, products, families, triples or globs; compute_90 asks for PTX, and
    /// 9.0+PTX for all later GPUs too
    #[arg(long, visible_aliases = ["gpu", "target", "keep"], value_name = "TARGET")]
    arch: Vec<String>,
    /// Keep only images in these formats
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = image_format_parser())]
    format: Vec<ImageFormat>,
    /// Drop the images in a linked file's __nv_relfatbin; refused if the driver would link them for a chosen GPU
    #[arg(long, visible_alias = "drop-relfatbin")]
    drop_unlinked: bool,
    /// Drop OpenMP's code for the CPU device, which otherwise stays
    #[arg(long)]
    drop_cpu: bool,
    /// Drop the bare images and fat binaries of a package or folder that are for other GPUs; it may open them by name
    #[arg(long, requires = "arch")]
    drop_files: bool,
    /// Prune a package or folder even if most of its libraries have nothing for a chosen GPU
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    compress: CompressArguments,
    /// Store the images uncompressed
    #[arg(long, conflicts_with_all = ["compress", "level"])]
    decompress: bool,
    /// Report what would be done, and change no file
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl PruneArguments {
    pub(super) fn run(self) -> Result<()> {
        let options = PruneOptions {
            storage: if self.decompress { Some(Storage::Plain) } else { self.compress.storage() },
            keep: self.arch,
            formats: self.format,
            drop_unlinked: self.drop_unlinked,
            drop_cpu: self.drop_cpu,
            drop_files: self.drop_files,
            force: self.force,
            dry_run: self.dry_run,
            progress: Some(show_progress),
        };
        let report = match (&self.files[..], &self.output) {
            ([input], Some(output)) => package::prune(input, output, &options),
            (_, Some(_)) => Err(Error::usage("several files cannot go to one output").help("pass --in-place")),
            // This is a dry run with no output named, so the input stands in for the output and is not written.
            ([input], None) if !self.in_place && (!input.is_dir() || oci::is_layout(input)) => {
                package::prune(input, input, &options)
            }
            (paths, None) => package::prune_in_place(paths, &options),
        };
        PROGRESS.finish_and_clear();
        let mut report = report?;
        wording::reword_diagnostics(&mut report.warnings);
        wording::reword_errors(&mut report.errors);
        report.warnings.iter().for_each(output::warning);
        if self.json {
            output::json(&report)?;
        } else if !report.files.is_empty() || !report.dropped_files.is_empty() {
            // The summary goes to standard error, since standard output may be the pruned file.
            output::log(PruneSummary { report: &report, is_dry_run: self.dry_run });
        }
        output::fail_with(report.errors)
    }
}

/// The line that shows the current step. It is drawn only on a terminal.
static PROGRESS: LazyLock<ProgressBar> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("fatlink: {elapsed} {wide_msg}");
    let line = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    if !line.is_hidden() {
        line.enable_steady_tick(Duration::from_millis(200));
    }
    line
});

fn show_progress(origin: &Origin, step: &str) {
    PROGRESS.set_message(format!("{step}: {origin}"));
}

/// The text of the report.
struct PruneSummary<'r> {
    report: &'r Pruned,
    is_dry_run: bool,
}

impl fmt::Display for PruneSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pruned { kept, removed, size_before, size_after, size_still_linked, size_stayed, files, gpus, .. } =
            self.report;
        let has_details = |file: &PrunedFile| {
            file.member.is_some()
                || file.size_stayed > 0
                || !file.nothing_for.is_empty()
                || !file.emptied_members.is_empty()
        };
        if files.len() > 1 || files.iter().any(has_details) {
            self.table(f)?;
        }
        write_gpu_outcomes(f, gpus)?;
        let change = 100.0 * (*size_after as f64 / (*size_before).max(1) as f64 - 1.0);
        write!(f, "kept {kept} of {} images; ", kept + removed)?;
        write!(f, "{} -> {} ({change:+.0}%)", size(*size_before), size(*size_after))?;
        if *size_stayed > 0 {
            write!(f, "; {} for other GPUs had to stay", size(*size_stayed))?;
        }
        if !self.report.dropped_files.is_empty() {
            let files = counted(self.report.dropped_files.len(), "whole file");
            write!(f, "; dropped {files} of {}", size(self.report.size_dropped))?;
        }
        let zeroed: u64 = files.iter().map(|file| file.size_zeroed).sum();
        if zeroed >= NOTABLE_ZEROS {
            write!(f, "; {} that were freed stay in the file as zeros, which compress away", size(zeroed))?;
        }
        if *size_still_linked > 0 {
            let linked = size(*size_still_linked);
            write!(
                f,
                "\nother hard links keep {linked} of the old files, which the disk gets back only when those go"
            )?;
        }
        if self.is_dry_run { write!(f, "; a dry run, so no file was changed") } else { Ok(()) }
    }
}

impl PruneSummary<'_> {
    /// Writes a row for each file, and one for the unwanted images in files that are not pruned.
    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size_if_any = |bytes: u64| if bytes == 0 { String::new() } else { size(bytes) };
        let mut table = Table::new([">Before", ">After", ">Images kept", ">Had to stay", "Nothing for", "File"]);
        for file in &self.report.files {
            let name = file.member.clone().unwrap_or_else(|| file.path.to_string_lossy().into_owned());
            let images = format!("{} of {}", file.kept, file.kept + file.removed);
            let nothing_for = if file.kept == 0 { "any".to_owned() } else { text::some_of(&file.nothing_for) };
            table.row([
                size(file.size_before),
                size(file.size_after),
                images,
                size_if_any(file.size_stayed),
                nothing_for,
                name,
            ]);
            if !file.emptied_members.is_empty() {
                let members = format!("  its members {}", text::some_of(&file.emptied_members));
                table.row(["", "", "0", "", "any", &members].map(str::to_owned));
            }
        }
        let in_other_files =
            self.report.size_stayed - self.report.files.iter().map(|file| file.size_stayed).sum::<u64>();
        if in_other_files > 0 {
            let name = "[bare images, containers and other files that are not pruned]";
            table.row(["", "", "", &size(in_other_files), "", name].map(str::to_owned));
        }
        table.write(f, 2)
    }
}

/// Writes what each GPU gets from the result. GPUs that get the same share a line.
fn write_gpu_outcomes(f: &mut fmt::Formatter<'_>, gpus: &[PrunedGpu]) -> fmt::Result {
    let mut verdicts: IndexMap<String, Vec<&str>> = IndexMap::new();
    for gpu in gpus {
        let counts = [
            (gpu.native, "machine code"),
            (gpu.compiled, "code to compile"),
            (gpu.perhaps, "code for some drivers or settings"),
            (gpu.nothing, "nothing"),
        ];
        let parts = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{what} in {}", counted(*count, "file")));
        let verdict = match gpu.native + gpu.compiled + gpu.perhaps {
            0 => "there was nothing to keep".to_owned(),
            _ => format!("keeps all that it could load, with {}", text::join(parts, ", ")),
        };
        verdicts.entry(verdict).or_default().push(&gpu.gpu);
    }
    verdicts.iter().try_for_each(|(verdict, gpus)| writeln!(f, "{}: {verdict}", gpus.join(", ")))
}
