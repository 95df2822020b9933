//! Lays out the tables of the reports to fit the terminal, and formats the sizes and counts that the reports share.

use std::{env, fmt, sync::LazyLock};

use bytesize::ByteSize;
use comfy_table::{CellAlignment, presets};

use crate::{base::text, format::payload::names};

/// The fewest characters to which a name is shortened, however narrow the terminal is.
const MIN_NAME_WIDTH: usize = 32;
/// The greatest length of a last cell that never gets a line of its own. A bar from `share` is no longer than this.
const SHORT_NAME_WIDTH: usize = 24;

/// The width of the output in characters, from `COLUMNS` or from the terminal. It is `None` if neither gives one.
static WIDTH: LazyLock<Option<usize>> = LazyLock::new(|| {
    let from_environment = env::var("COLUMNS").ok().and_then(|width| width.parse().ok()).filter(|&width| width > 0);
    from_environment.or_else(|| console::Term::stdout().size_checked().map(|(_, width)| width.into()))
});

/// A table of text. Its last column is not padded, since one kernel's name may run to thousands of characters.
pub(super) struct Table {
    /// All columns but the last.
    columns: comfy_table::Table,
    /// The last cell of each row.
    last: Vec<String>,
    right_aligned: Vec<bool>,
}

impl Table {
    /// Starts a table with these headings. A heading that starts with `>` makes its column right-aligned.
    pub(super) fn new<'h>(headings: impl IntoIterator<Item = &'h str> + Clone) -> Self {
        let right_aligned = headings.clone().into_iter().map(|heading| heading.starts_with('>')).collect();
        let mut table = Self { columns: comfy_table::Table::new(), last: Vec::new(), right_aligned };
        table.columns.load_style(presets::NOTHING);
        table.row(headings.into_iter().map(|heading| heading.trim_start_matches('>').to_owned()));
        table
    }

    pub(super) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut cells: Vec<String> = cells.into_iter().map(|cell| text::printable(&cell).into_owned()).collect();
        self.last.push(cells.pop().unwrap_or_default());
        self.columns.add_row(cells);
    }

    pub(super) fn write(mut self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        for (column, is_right) in self.columns.column_iter_mut().zip(self.right_aligned) {
            let alignment = if is_right { CellAlignment::Right } else { CellAlignment::Left };
            column.set_padding((0, 2)).set_cell_alignment(alignment);
        }
        let mut lines = self.columns.lines().zip(self.last);
        lines.try_for_each(|(line, last)| {
            let used = indent + line.chars().count();
            // A long name gets a line of its own if too little of it would fit beside the other columns.
            if WIDTH.is_some_and(|width| used + last.chars().count().min(MIN_NAME_WIDTH) > width)
                && last.chars().count() > SHORT_NAME_WIDTH
            {
                return writeln!(
                    f,
                    "{:indent$}{}\n{:indent$}    {}",
                    "",
                    line.trim_end(),
                    "",
                    fitted(&last, indent + 4)
                );
            }
            let last = fitted(&last, used);
            writeln!(f, "{:indent$}{}", "", (line + &last).trim_end())
        })
    }
}

/// Shortens a name to fit a line of which `used` characters are taken. The content of its brackets is left out first,
/// from the innermost outward, and then its end is cut.
pub(super) fn fitted(name: &str, used: usize) -> String {
    let room = WIDTH.map_or(usize::MAX, |width| width.saturating_sub(used).max(MIN_NAME_WIDTH));
    let fits = |name: &str| name.chars().count() <= room;
    if fits(name) {
        return name.to_owned();
    }
    let name = names::without_build_namespaces(name);
    // An outline is the name without what is nested deeper than `depth` brackets. The outermost arguments tell the
    // instances of a template apart, so they are cut and not left out.
    let outlines = [usize::MAX, 4, 3, 2, 1].map(|depth| names::outline(&name, depth));
    let [.., shortest] = &outlines;
    match outlines.iter().find(|outline| fits(outline)) {
        Some(outline) => outline.clone(),
        None => shortest.chars().take(room - 1).chain(['…']).collect(),
    }
}

/// Returns two cells that show a part of a whole: a percentage, and a bar that is drawn in eighths of a character.
pub(super) fn share(part: u64, whole: u64) -> [String; 2] {
    /// The width of a full bar, in characters.
    const BAR_WIDTH: u64 = 24;
    /// The last character of a bar, for each number of eighths that it fills.
    const PARTIAL_BLOCKS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = usize::try_from((part.min(whole) * BAR_WIDTH * 8).div_ceil(whole.max(1))).unwrap_or_default();
    [format!("{:.1}%", percent(part, whole)), "█".repeat(eighths / 8) + PARTIAL_BLOCKS[eighths % 8]]
}

pub(super) fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

pub(super) fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// Returns a count with its noun, as in `1 image` and `2 images`.
pub(super) fn counted<N: fmt::Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}
