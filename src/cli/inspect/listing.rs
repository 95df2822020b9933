//! Prints the listing of `inspect`: a summary of each file, and the tables of its images, kernels and entries.
//!
//! An *image* is the device code for one target. An *entry* is an offload entry, which the compiler leaves in host code
//! for each kernel and device variable. A *stored* size is what an image takes in the file, and a *plain* size is its
//! size uncompressed. *Foreign* sections point to device code that fatlink cannot read. A `>` before a heading aligns
//! its column to the right.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
};

use indexmap::IndexMap;

use crate::cli::table::{Table, counted, fitted, percent, share, size};
use crate::{
    base::{Origin, Target, text},
    format::host::read::{self, OLD_DRIVER_PREFIX},
    tools::inspect::{EntryType, FileReport, ImageReport, Kernel, Totals},
};

/// The line that stands in the place of a table of kernels that would have no rows.
pub(super) const NO_KERNEL_FOUND: &str = "No kernel was found.";

/// The tables that are shown after the summary.
#[derive(Clone, Copy)]
pub(super) struct Views {
    pub(super) images: bool,
    pub(super) kernels: bool,
    pub(super) entries: bool,
    /// Whether only some kernels are wanted, so that an image without any is of no interest.
    pub(super) is_searched: bool,
}

/// The listing of one file.
pub(super) struct Listing<'r> {
    pub(super) report: &'r FileReport,
    pub(super) views: Views,
    /// Whether the user has asked for only some targets.
    pub(super) is_filtered: bool,
}

impl fmt::Display for Listing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        write!(f, "{}: {}, ", Origin::file(&report.path), size(report.size))?;
        if let Some(packed) = report.packed_size {
            write!(f, "{} packed, ", size(packed))?;
        }
        match report.foreign_sections.first() {
            _ if !report.images.is_empty() => self.summary(f)?,
            Some(section) => writeln!(f, "{}", text::printable(&read::describe_unread(section)))?,
            None if self.is_filtered => writeln!(f, "no device code for these targets by name")?,
            None if !report.errors.is_empty() || !report.unopened.is_empty() => {
                writeln!(f, "no device code in what was read")?
            }
            None => writeln!(f, "no device code")?,
        }
        if !report.unopened.is_empty() {
            let names = text::some_of(&report.unopened);
            writeln!(f, "  These files cannot be opened, and may hold device code: {}", text::printable(&names))?;
        }
        if let Some(section) = report.foreign_sections.first()
            && !report.images.is_empty()
        {
            writeln!(f, "  It also has {}.", text::printable(&read::describe_unread(section)))?;
        }
        if report.files.is_some() && !report.images.is_empty() {
            self.files(f)?;
        }
        if self.views.images && !report.images.is_empty() {
            self.images(f)?;
        }
        if self.views.kernels {
            let is_shown = |image: &ImageReport| !self.views.is_searched || image.kernels.iter().flatten().count() > 0;
            let loaded: HashSet<usize> = report.loaded_images().map(|(index, _)| index).collect();
            for (index, image) in report.images.iter().enumerate().filter(|(_, image)| is_shown(image)) {
                kernels(f, image, !loaded.contains(&index))?;
            }
            if !report.images.is_empty() && !report.images.iter().any(is_shown) {
                writeln!(f, "\n  {NO_KERNEL_FOUND}")?;
            }
        }
        if self.views.entries { self.entries(f) } else { Ok(()) }
    }
}

impl Listing<'_> {
    /// Writes one row for each section, target and format, and one for the rest, so that the sizes add up to the
    /// file's.
    fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        let mut sections: IndexMap<&str, BTreeMap<_, Vec<&ImageReport>>> = IndexMap::new();
        for image in &report.images {
            let section = image.section.as_deref().unwrap_or("-");
            // Without `--offload-new-driver`, clang makes a HIP section for each target, and these are shown as one.
            let section = if section.starts_with(OLD_DRIVER_PREFIX) { OLD_DRIVER_PREFIX } else { section };
            sections
                .entry(section)
                .or_default()
                .entry((image.format, &image.triple, &image.arch))
                .or_default()
                .push(image);
        }
        let all = Totals::of(&report.images);
        writeln!(f, "{}, {:.0}% device code", counted(all.images, "image"), percent(all.stored_size, report.size))?;
        let mut table = Table::new(["Section", "Target", "Format", ">Images", ">Stored", ">Plain", ">Share", ""]);
        for (mut section, targets) in sections {
            let mut rows: Vec<_> = targets.into_iter().collect();
            rows.sort_by_cached_key(|&((format, triple, arch), _)| (format, Target::new(triple, arch)));
            for ((format, ..), images) in rows {
                let totals = Totals::of(images.iter().copied());
                // Only the first row of a section shows its name.
                let names = [std::mem::take(&mut section), images[0].target(), format.name()].map(str::to_owned);
                let figures = [totals.images.to_string(), size(totals.stored_size), size(totals.size)];
                table.row(names.into_iter().chain(figures).chain(share(totals.stored_size, report.size)));
            }
        }
        let rest = report.size.saturating_sub(all.stored_size);
        if rest > 0 {
            table.row(
                ["the rest", "", "", "", &size(rest), ""]
                    .map(str::to_owned)
                    .into_iter()
                    .chain(share(rest, report.size)),
            );
        }
        table.write(f, 2)
    }

    /// Writes a row for each file with device code in a wheel or folder, with the largest file first.
    fn files(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        let mut images_by_file: HashMap<_, Vec<&ImageReport>> = HashMap::new();
        for image in &report.images {
            images_by_file.entry(image.file.as_deref()).or_default().push(image);
        }
        let mut files: Vec<_> = report.files.iter().flatten().collect();
        files.sort_by_key(|file| Reverse(file.size));
        let mut table = Table::new([">Size", ">Packed", ">Device code", ">Images", "File"]);
        for file in files {
            let Some(totals) = images_by_file.remove(&Some(&file.name)).map(Totals::of) else { continue };
            let packed = file.packed_size.map_or("-".to_owned(), size);
            table.row([
                size(file.size),
                packed,
                size(totals.stored_size),
                totals.images.to_string(),
                file.name.clone(),
            ]);
        }
        writeln!(f)?;
        table.write(f, 2)
    }

    fn images(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table =
            Table::new([">Image", "Target", "Format", "Kind", "Container", ">Stored", ">Plain", ">Offset", "In"]);
        for image in &self.report.images {
            let container = image.container.map_or("-".to_owned(), |container| container.to_string());
            table.row([
                image.number.to_string(),
                image.target().to_owned(),
                image.format.name().to_owned(),
                image.kind.map_or("-", |kind| kind.name()).to_owned(),
                image.compression.map_or(container.clone(), |codec| format!("{container}, {}", codec.name())),
                image.stored_size.to_string(),
                image.size.to_string(),
                format!("{:#x}", image.offset),
                text::join(containing_file(image).into_iter().chain(image.section.as_deref()), " "),
            ]);
        }
        writeln!(f)?;
        table.write(f, 2)
    }

    fn entries(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.report.entries.is_empty() {
            return writeln!(
                f,
                "\n  No table of entries. Kernels from nvcc and HIP's old driver are registered by code."
            );
        }
        let mut table = Table::new(["Entry", "Kind", ">Size", ">Flags", "Name"]);
        for entry in &self.report.entries {
            let label = match entry.r#type {
                EntryType::Kernel => "kernel",
                EntryType::Variable => "variable",
                EntryType::Declaration => "declaration",
            };
            table.row([
                label.to_owned(),
                entry.kind.map_or("-", |kind| kind.name()).to_owned(),
                entry.size.to_string(),
                format!("{:#x}", entry.flags),
                entry.member.as_ref().map_or(entry.name.clone(), |member| format!("{} (in {member})", entry.name)),
            ]);
        }
        writeln!(f)?;
        table.write(f, 2)
    }
}

/// Returns the file or member that an image is in, if the input has several.
fn containing_file(image: &ImageReport) -> Option<&str> {
    image.member.as_deref().or(image.file.as_deref())
}

/// Writes the kernels of one image: a table, or only their names if the format gives no sizes. `is_leftover` says that
/// the image is an input of a device link that has stayed in a linked file.
fn kernels(f: &mut fmt::Formatter<'_>, image: &ImageReport, is_leftover: bool) -> fmt::Result {
    let place = containing_file(image).map(|place| format!(" in {place}")).unwrap_or_default();
    let role = if is_leftover { " (an input of a device link, not what the GPU loads)" } else { "" };
    let title = format!("Image {}, {} {}{place}{role}", image.number, image.target(), image.format.name());
    let count = image.kernels.as_ref().map_or("kernels unknown".to_owned(), |kernels| counted(kernels.len(), "kernel"));
    writeln!(f, "\n  {}: {count}", text::printable(&title))?;
    let rows: Vec<_> = image.kernels.iter().flatten().map(|kernel| (Vec::new(), kernel)).collect();
    if rows.iter().all(|(_, kernel)| kernel.size.is_none()) {
        return rows
            .iter()
            .try_for_each(|(_, kernel)| writeln!(f, "    {}", fitted(&text::printable(&kernel.name), 4)));
    }
    kernel_table(&[], &rows).write(f, 4)
}

/// Makes a table of kernels. Each row starts with the caller's cells, under `headings`. A column for a figure follows
/// only if at least one kernel's format states that figure.
pub(super) fn kernel_table(headings: &[&str], rows: &[(Vec<String>, &Kernel)]) -> Table {
    let figures = |kernel: &Kernel| [&[("Size", kernel.size)][..], &kernel.figures()].concat();
    let all_figures = figures(&Kernel::default());
    let is_stated = |column: &usize| rows.iter().any(|(_, kernel)| figures(kernel)[*column].1.is_some());
    let columns: Vec<usize> = (0..all_figures.len()).filter(is_stated).collect();
    let figure_headings: Vec<_> = columns.iter().map(|&column| format!(">{}", all_figures[column].0)).collect();
    let mut table =
        Table::new(headings.iter().copied().chain(figure_headings.iter().map(String::as_str)).chain(["Kernel"]));
    for (cells, kernel) in rows {
        let figures = figures(kernel);
        let shown = columns.iter().map(|&column| figures[column].1.map_or("?".to_owned(), |value| value.to_string()));
        table.row(cells.iter().cloned().chain(shown).chain([kernel.name.clone()]));
    }
    table
}
