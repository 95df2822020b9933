//! The command `fatlink inspect`: its arguments, and which views of each file they ask for.
//!
//! The library lists the device images of each input in a `FileReport`. The *listing* prints that report, and its
//! *views* are the optional tables of images, kernels and offload entries. The *answers* are worked out from the file:
//! a ranking of kernels, a breakdown of the size, duplicate kernels, and the GPUs that run it.

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use super::{
    JsonFiles,
    answers::FileAnswers,
    listing::{Listing, Views},
};
use crate::{
    base::{Arena, Error, Origin, Result, sys::files},
    cli::{output, package::one_of},
    tools::{
        inspect::{self, FileReport, HtmlPage, Kernel, KernelOrder, Kernels, Options, SizeLevel},
        loading::GpuSelection,
    },
};

/// The most bytes of device code for which `--json` reads the kernels unasked, since that takes no noticeable time.
const JSON_KERNELS_UP_TO: u64 = 32 << 20;
/// The number of rows that `--by` and `--duplicates` show without `--top`.
const DEFAULT_ROWS: usize = 20;

#[derive(clap::Args)]
pub(in crate::cli) struct InspectArguments {
    /// The files, wheels or folders to list
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Show each image
    #[arg(short, long)]
    images: bool,
    /// Show each kernel with its size, registers, spills, shared memory and stack
    #[arg(short, long)]
    kernels: bool,
    /// Show the kernels and variables that the host registers
    #[arg(short, long)]
    entries: bool,
    /// Show images, kernels and entries
    #[arg(short, long)]
    all: bool,
    /// Show only the images for this target: an ID, a product, a family or a glob
    #[arg(short, long = "target", visible_aliases = ["arch", "gpu"], value_name = "TARGET")]
    targets: Vec<String>,
    /// Show which GPUs run it, the oldest driver or ROCm for each, and what pruning for it would save
    #[arg(long)]
    runs_on: bool,
    /// Break the size down by these levels, each inside the one before; a family is a template's instances
    #[arg(long, value_name = "LEVEL", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = one_of(SizeLevel::ALL, SizeLevel::name))]
    by: Vec<SizeLevel>,
    /// Show the kernels that are stored more than once for a target
    #[arg(long)]
    duplicates: bool,
    /// Show the kernels of all images in one table, in this order
    #[arg(long, value_name = "KEY", ignore_case = true, value_parser = one_of(KernelOrder::ALL, KernelOrder::name))]
    sort: Option<KernelOrder>,
    /// Show only the N largest kernels, or N rows of --by and --duplicates [their default: 20]; 0 shows all
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Show only the kernels whose name or symbol holds this text, in any case; * and ? are wildcards
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Write a page with a treemap of the sizes and the table of GPUs
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print everything as JSON; past 32 MiB of device code, kernels only with --kernels
    #[arg(long)]
    json: bool,
}

impl InspectArguments {
    pub(super) fn run(self) -> Result<()> {
        self.html.iter().try_for_each(|path| check_may_replace(path))?;
        let order = self.kernel_order();
        let views = self.views();
        let options = self.list_options();
        let selection = GpuSelection::parse(&self.targets)?;

        // JSON is one document, so its reports are held back until all files are read.
        let mut json_reports = Vec::new();
        let mut problems = Vec::new();
        let mut page = HtmlPage::default();
        let mut earlier_images = 0;
        for (index, path) in self.files.iter().enumerate() {
            let mut report = inspect::list_any(path, &options)?;
            // The numbers run on from one input to the next, as in the names that `extract` gives.
            report.images.iter_mut().for_each(|image| image.number += earlier_images);
            earlier_images += report.image_count;
            problems.extend(report.errors.iter().cloned());
            let is_readable = report.errors.is_empty() || !report.images.is_empty();
            let runs_on = (is_readable && (self.runs_on || self.html.is_some()))
                .then(|| inspect::support_table(path, selection.as_ref()));
            let is_wanted = self.name_filter();
            if self.html.is_some()
                && let Some(gpus) = &runs_on
            {
                page.add(&report, gpus, &is_wanted);
            }
            let breakdown = (!self.by.is_empty())
                .then(|| inspect::breakdown(&report, &self.by, self.rows(DEFAULT_ROWS), &is_wanted));
            for kernels in report.images.iter_mut().flat_map(|image| &mut image.kernels) {
                kernels.retain(&is_wanted);
            }
            // The table of GPUs may have been made for the web page alone.
            let runs_on = if self.runs_on { runs_on } else { None };
            if self.json {
                json_reports.push((report, breakdown, runs_on));
            } else if is_readable {
                let listing = Listing { report: &report, views, is_filtered: !self.targets.is_empty() };
                let answers = FileAnswers { breakdown, runs_on, ..self.answers(&report, order) };
                output::print(format_args!("{}{listing}{answers}", if index == 0 { "" } else { "\n" }))?;
            }
        }
        if self.json {
            let answers = json_reports.iter_mut().map(|(report, breakdown, runs_on)| FileAnswers {
                breakdown: breakdown.take(),
                runs_on: runs_on.take(),
                ..self.answers(report, order)
            });
            output::json(JsonFiles { files: answers.collect() })?;
        }
        if let Some(path) = &self.html
            && problems.is_empty()
        {
            files::write_atomically(path, |out| out.write_all(page.html().as_bytes()))?;
        }
        output::fail_with(problems)
    }

    /// Whether `--by` or `--duplicates` is given. `--top` and `--name` then apply to their rows.
    fn has_size_tables(&self) -> bool {
        !self.by.is_empty() || self.duplicates
    }

    /// Returns the order of the table that ranks all kernels, if that table is asked for. `--top` asks for the largest
    /// kernels, unless it only limits the rows of another table.
    fn kernel_order(&self) -> Option<KernelOrder> {
        let asks_for_largest = self.top.is_some() && (self.kernels || !self.has_size_tables());
        self.sort.or(asks_for_largest.then_some(KernelOrder::Size))
    }

    fn views(&self) -> Views {
        let asks_for_kernels = self.kernels || self.all || (self.name.is_some() && !self.has_size_tables());
        Views {
            images: self.images || self.all,
            // The table that ranks all kernels takes the place of the tables for each image.
            kernels: asks_for_kernels && self.kernel_order().is_none(),
            entries: self.entries || self.all,
            is_searched: self.name.is_some(),
        }
    }

    /// Returns the options that read no more of each file than the output needs.
    fn list_options(&self) -> Options {
        let views = self.views();
        let order = self.kernel_order();
        let kernels = if views.kernels || order.is_some() || self.has_size_tables() || self.html.is_some() {
            Kernels::Always
        } else if self.json {
            Kernels::UpTo(JSON_KERNELS_UP_TO)
        } else {
            Kernels::Never
        };
        let options = Options::default().kernels(kernels).entries(views.entries || self.json);
        let options = self.targets.iter().fold(options, Options::target);
        let needs_every_kernel = self.has_size_tables() || self.json || self.html.is_some() || self.name.is_some();
        match self.top {
            Some(count) if count > 0 && !needs_every_kernel && order == Some(KernelOrder::Size) => {
                options.largest(count)
            }
            _ => options,
        }
    }

    /// Returns the most rows to show in a table that has `usual` rows without `--top`.
    fn rows(&self, usual: usize) -> usize {
        match self.top.unwrap_or(usual) {
            0 => usize::MAX,
            rows => rows,
        }
    }

    fn name_filter(&self) -> impl Fn(&Kernel) -> bool {
        let glob = self.name.as_ref().map(|text| WildMatch::new_case_insensitive(&format!("*{text}*")));
        move |kernel| glob.as_ref().is_none_or(|glob| glob.matches(&kernel.name) || glob.matches(&kernel.symbol))
    }

    /// Returns the answers that borrow from the report. The caller fills in the breakdown and the table of GPUs.
    fn answers<'r>(&self, report: &'r FileReport, order: Option<KernelOrder>) -> FileAnswers<'r> {
        FileAnswers {
            report,
            ranking: order.map(|key| inspect::ranking(report, key, self.rows(usize::MAX))),
            duplicates: self.duplicates.then(|| inspect::duplicates(report)),
            breakdown: None,
            runs_on: None,
            top: self.rows(DEFAULT_ROWS),
        }
    }
}

/// Refuses to let `--html` overwrite a file that is no web page. In `--html *.so`, the first library would be taken for
/// the page's name.
fn check_may_replace(path: &Path) -> Result<()> {
    let arena = Arena::default();
    let old = if path.is_file() { arena.map(path)? } else { &[] };
    if old.trim_ascii_start().first().is_some_and(|&byte| byte != b'<') {
        let error = Error::usage("--html would overwrite this file, which is no web page").within(&Origin::file(path));
        return Err(error.help("give --html the name of the page to write"));
    }
    Ok(())
}
