//! `inspect`: its arguments, and which views they ask for.

use std::{cmp::Reverse, path::PathBuf};

use wildmatch::WildMatch;

use super::{
    Files,
    answers::{Answers, Ranked},
    listing::{Listing, Views},
    page,
};
use crate::{
    base::Result,
    cli::output,
    tools::inspect::{
        self, FileReport, Kernel, Kernels, Options,
        sizes::{self, Level},
        support,
    },
    tools::loading::Selection,
};

/// Up to this much device code, `--json` reads the kernels unasked, since that takes no noticeable time.
const JSON_KERNELS_UP_TO: u64 = 32 << 20;
const USUAL_ROWS: usize = 20;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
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
    by: Vec<Level>,
    /// Show the kernels that are stored more than once for a target
    #[arg(long)]
    duplicates: bool,
    /// Show the kernels of all images in one table, in this order
    #[arg(long, value_name = "KEY", ignore_case = true)]
    sort: Option<Key>,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum Key {
    Size,
    Registers,
    Spills,
    Shared,
    Stack,
    Name,
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        self.html.iter().try_for_each(|path| page::check_may_replace(path))?;
        let has_rows = !self.by.is_empty() || self.duplicates;
        let order = self.sort.or(self.top.filter(|_| self.kernels || !has_rows).map(|_| Key::Size));
        let views = Views {
            images: self.images || self.all,
            kernels: order.is_none() && (self.kernels || self.all || (self.name.is_some() && !has_rows)),
            entries: self.entries || self.all,
            is_searched: self.name.is_some(),
        };
        let kernels = match (views.kernels || order.is_some() || has_rows || self.html.is_some(), self.json) {
            (true, _) => Kernels::Always,
            (_, true) => Kernels::UpTo(JSON_KERNELS_UP_TO),
            _ => Kernels::Never,
        };
        let options = Options::default().kernels(kernels).entries(views.entries || self.json);
        let mut options = self.targets.iter().fold(options, Options::target);
        let needs_all = has_rows || self.json || self.html.is_some() || self.name.is_some();
        options.largest = self.top.filter(|&count| count > 0 && !needs_all && matches!(order, Some(Key::Size)));
        let selection = Selection::parse(&self.targets)?;

        let (mut held, mut pages, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        let mut earlier_images = 0;
        for (index, path) in self.files.iter().enumerate() {
            let mut report = inspect::list_any(path, &options)?;
            // The numbers run on from one input to the next, as in the names that `extract` gives.
            report.images.iter_mut().for_each(|image| image.number += earlier_images);
            earlier_images += report.image_count;
            problems.extend(report.errors.iter().cloned());
            let is_readable = report.errors.is_empty() || !report.images.is_empty();
            let runs_on = (is_readable && (self.runs_on || self.html.is_some()))
                .then(|| support::table(path, selection.as_ref()));
            let is_wanted = self.name_filter();
            pages.extend(
                self.html.as_ref().zip(runs_on.as_ref()).map(|(_, gpus)| page::data(&report, gpus, &is_wanted)),
            );
            let breakdown =
                (!self.by.is_empty()).then(|| sizes::breakdown(&report, &self.by, self.rows(USUAL_ROWS), &is_wanted));
            report
                .images
                .iter_mut()
                .flat_map(|image| &mut image.kernels)
                .for_each(|kernels| kernels.retain(&is_wanted));
            let runs_on = runs_on.filter(|_| self.runs_on);
            if self.json {
                held.push((report, breakdown, runs_on));
            } else if is_readable {
                let listing = Listing { report: &report, views, is_filtered: !self.targets.is_empty() };
                let answers = Answers { breakdown, runs_on, ..self.answers(&report, order) };
                output::print(format_args!("{}{listing}{answers}", if index == 0 { "" } else { "\n" }))?;
            }
        }
        if self.json {
            let each = held.iter_mut().map(|(report, breakdown, runs_on)| Answers {
                breakdown: breakdown.take(),
                runs_on: runs_on.take(),
                ..self.answers(report, order)
            });
            output::json(Files { files: each.collect() })?;
        }
        if let Some(path) = self.html.as_ref().filter(|_| problems.is_empty()) {
            page::write(path, &pages)?;
        }
        output::fail_with(problems)
    }

    fn rows(&self, usual: usize) -> usize {
        Some(self.top.unwrap_or(usual)).filter(|&rows| rows > 0).unwrap_or(usize::MAX)
    }

    fn name_filter(&self) -> impl Fn(&Kernel) -> bool {
        let glob = self.name.as_ref().map(|text| WildMatch::new_case_insensitive(&format!("*{text}*")));
        move |kernel| glob.as_ref().is_none_or(|glob| glob.matches(&kernel.name) || glob.matches(&kernel.symbol))
    }

    /// Those that borrow from the report.
    fn answers<'r>(&self, report: &'r FileReport, order: Option<Key>) -> Answers<'r> {
        Answers {
            report,
            ranking: order.map(|key| ranking(report, key, self.rows(usize::MAX))),
            duplicates: self.duplicates.then(|| sizes::duplicates(report)),
            breakdown: None,
            runs_on: None,
            top: self.rows(USUAL_ROWS),
        }
    }
}

fn ranking(report: &FileReport, key: Key, top: usize) -> Vec<Ranked<'_>> {
    let mut all = Vec::new();
    for (index, image) in report.loaded_images() {
        let ranked = |kernel| Ranked { image: index, target: image.target(), format: image.format, kernel };
        all.extend(image.kernels.iter().flatten().map(ranked));
    }
    all.sort_by_key(|&Ranked { kernel, .. }| {
        let figure = match key {
            Key::Size => kernel.size,
            Key::Registers => kernel.registers,
            Key::Spills => kernel.spills.map(|spills| spills.saturating_add(kernel.scalar_spills.unwrap_or(0))),
            Key::Shared => kernel.shared_memory,
            Key::Stack => kernel.stack,
            Key::Name => None,
        };
        (Reverse(figure), &kernel.name)
    });
    all.truncate(top);
    all
}
