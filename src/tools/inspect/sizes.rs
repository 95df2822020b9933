//! Shows what makes a file large, by breaking its size down by file, target, kernel family and kernel.
//!
//! The file is first cut into *shares*, each of which has one label at every level. Every byte is in exactly one share,
//! so every level adds up to the file's size.
//!
//! [`breakdown`] and [`duplicates`] work on the report from `list`, for `inspect --by` and `--duplicates`. A kernel's
//! *family* is the template that it is an instance of. A *stored* size is what something takes in the file, and a
//! *plain* size is its size uncompressed. *Leftovers* are the inputs of a device link that nvcc has left in a program.
//! `Overhead` is the size of symbol names and debug data.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::{FileReport, ImageReport, Kernel, list::FileWithImages};
use crate::{
    base::ImageFormat,
    format::payload::{Overhead, names},
};

/// A file with no device code gets a row of its own from this size on.
const LARGE_FILE: u64 = 1 << 20;
/// The label of the row that the small files with no device code share.
const SMALL_FILES: &str = "[files with no device code]";
/// The label for the bytes of a large file with no device code, other than its symbol names and debug data.
const NO_DEVICE_CODE: &str = "[large files with no device code]";
/// The label for the bytes that no other share accounts for.
const REST: &str = "[the rest]";

/// What the bytes of a file are grouped by, in one level of a [`breakdown`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SizeLevel {
    /// The bytes are grouped by the file or member that holds them.
    File,
    /// The bytes are grouped by the target and format of their image.
    Target,
    /// The bytes are grouped by the template that their kernel is an instance of.
    Family,
    /// The bytes are grouped by their kernel.
    Kernel,
}

impl SizeLevel {
    /// Every level, the coarsest first.
    pub const ALL: &[Self] = &[Self::File, Self::Target, Self::Family, Self::Kernel];

    /// Returns the level's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Target => "target",
            Self::Family => "family",
            Self::Kernel => "kernel",
        }
    }
}

/// The bytes that have one label in a level of a [`breakdown`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SizeRow {
    /// The label. It is in brackets unless it names a file, target, family or kernel.
    pub name: String,
    /// The bytes that the row takes in the file. A compressed image is shared out in proportion to the uncompressed
    /// sizes of its parts.
    pub stored_size: u64,
    /// The row's uncompressed size in bytes.
    pub size: u64,
    /// The number of kernels in the row.
    pub kernels: u64,
    /// The rows of the next level, the largest first.
    pub rows: Vec<SizeRow>,
}

/// Bytes that have the same label at every level.
struct Share<'r> {
    file: &'r str,
    image: Option<&'r ImageReport>,
    content: ShareKind<'r>,
    stored_size: u64,
    size: u64,
}

/// What the bytes of a share are.
#[derive(Clone, Copy)]
enum ShareKind<'r> {
    Kernel(&'r Kernel),
    /// Anything but a kernel, with a label in brackets.
    Other(&'static str),
    /// A small file with no device code, by its name.
    File(&'r str),
}

impl Share<'_> {
    fn label(&self, level: SizeLevel) -> String {
        match (level, self.content) {
            (SizeLevel::File, _) => self.file.to_owned(),
            (SizeLevel::Target, _) if let Some(image) = self.image => {
                format!("{} {}", image.target(), image.format.name())
            }
            (_, ShareKind::Other(label)) => label.to_owned(),
            (_, ShareKind::File(name)) => name.to_owned(),
            (SizeLevel::Family, ShareKind::Kernel(kernel)) => names::family(kernel),
            (_, ShareKind::Kernel(kernel)) => kernel.name.clone(),
        }
    }
}

/// Breaks a file's size down by these levels, each inside the one before, and gives the rows of the first level.
///
/// Each level keeps its `top` largest rows, and has one more for the rest. The kernels that are not wanted share a row.
/// The report must have been made with [`Kernels::Always`](super::Kernels::Always) for any kernel to show.
pub fn breakdown(
    report: &FileReport,
    levels: &[SizeLevel],
    top: usize,
    is_wanted: impl Fn(&Kernel) -> bool,
) -> Vec<SizeRow> {
    let mut shares: Vec<Share<'_>> =
        report.files_with_images.iter().flat_map(|file_with_images| shares_of(file_with_images, report)).collect();
    for (name, &(size, overhead)) in &report.other_files {
        if size >= LARGE_FILE {
            shares.extend(host_shares(name, size, 0, overhead, NO_DEVICE_CODE));
        } else {
            // The small files share one row, and are named only in the level below it.
            let content = if levels.len() > 1 && levels[0] == SizeLevel::File {
                ShareKind::File(name)
            } else {
                ShareKind::Other(SMALL_FILES)
            };
            shares.push(Share { file: SMALL_FILES, image: None, content, stored_size: size, size });
        }
    }
    let rest = report.size.saturating_sub(shares.iter().map(|share| share.stored_size).sum());
    shares.push(Share { file: REST, image: None, content: ShareKind::Other(REST), stored_size: rest, size: rest });
    shares.retain(|share| share.stored_size > 0 || share.size > 0 || matches!(share.content, ShareKind::Kernel(_)));
    for share in &mut shares {
        if matches!(share.content, ShareKind::Kernel(kernel) if !is_wanted(kernel)) {
            share.content = ShareKind::Other("[other kernels]");
        }
    }
    rows(shares.iter().collect(), levels, top)
}

/// Groups the shares into the rows of the first level, each with the rows of the levels below.
fn rows(shares: Vec<&Share<'_>>, levels: &[SizeLevel], top: usize) -> Vec<SizeRow> {
    let Some((&level, below)) = levels.split_first() else { return Vec::new() };
    let mut groups: HashMap<String, Vec<&Share<'_>>> = HashMap::default();
    shares.into_iter().for_each(|share| groups.entry(share.label(level)).or_default().push(share));
    let mut groups: Vec<_> = groups.into_iter().map(|(name, shares)| (sum(name, &shares), shares)).collect();
    groups.sort_by(|(left, _), (right, _)| right.stored_size.cmp(&left.stored_size).then(left.name.cmp(&right.name)));
    let mut named_rows = 0;
    let is_hidden = |(row, _): &mut (SizeRow, _)| {
        // The rows in brackets are few, and always shown.
        if row.name.starts_with('[') {
            return false;
        }
        named_rows += 1;
        named_rows > top
    };
    let hidden: Vec<_> = groups.extract_if(.., is_hidden).map(|(_, shares)| shares).collect();
    let with_parts = |(row, shares): (SizeRow, _)| {
        let mut parts = rows(shares, below, top);
        // A part that only repeats its row is left out.
        parts.pop_if(|only| only.name == row.name && only.stored_size == row.stored_size && only.rows.is_empty());
        SizeRow { rows: parts, ..row }
    };
    let others = (!hidden.is_empty()).then(|| sum(format!("[{} more]", hidden.len()), &hidden.concat()));
    groups.into_iter().map(with_parts).chain(others).collect()
}

fn sum(name: String, shares: &[&Share<'_>]) -> SizeRow {
    shares.iter().fold(SizeRow { name, ..SizeRow::default() }, |row, share| SizeRow {
        stored_size: row.stored_size + share.stored_size,
        size: row.size.saturating_add(share.size),
        kernels: row.kernels + u64::from(matches!(share.content, ShareKind::Kernel(_))),
        ..row
    })
}

/// Takes up to `wanted` bytes from the bytes that are `left`, and returns how many it took. The tables in a damaged
/// file may claim more bytes than there are.
fn take_bytes(left: &mut u64, wanted: u64) -> u64 {
    let taken = wanted.min(*left);
    *left -= taken;
    taken
}

/// Cuts an object, program or container into shares: the parts of each image, and then the host's own bytes.
fn shares_of<'r>(file_with_images: &'r FileWithImages, report: &'r FileReport) -> Vec<Share<'r>> {
    let file = &*file_with_images.name;
    let mut left = file_with_images.size;
    let mut shares = Vec::new();
    for image in &report.images[file_with_images.images.clone()] {
        let stored = take_bytes(&mut left, image.stored_size);
        if file_with_images.is_linked && !image.linked {
            shares.push(Share {
                file,
                image: None,
                content: ShareKind::Other("[unlinked leftovers]"),
                stored_size: stored,
                size: image.size,
            });
            continue;
        }
        push_image_shares(&mut shares, file, image, stored);
    }
    shares.extend(host_shares(
        file,
        left,
        file_with_images.left_out,
        file_with_images.overhead,
        "[host code, data and padding]",
    ));
    shares
}

/// Adds a share for each kernel of an image and for its other parts. The image takes `stored` bytes in the file.
fn push_image_shares<'r>(shares: &mut Vec<Share<'r>>, file: &'r str, image: &'r ImageReport, stored: u64) {
    let kernels = image.kernels.iter().flatten().map(|kernel| (ShareKind::Kernel(kernel), kernel.size.unwrap_or(0)));
    let others = [
        ("[symbol names]", image.overhead.names),
        ("[debug data]", image.overhead.debug),
        ("[device functions, data and tables]", u64::MAX),
    ];
    let mut plain_left = image.size;
    let mut stored_left = stored;
    for (content, size) in kernels.chain(others.map(|(label, size)| (ShareKind::Other(label), size))) {
        let size = take_bytes(&mut plain_left, size);
        // The part gets what the later parts are not due, so that rounding loses no byte.
        let due_to_later_parts = u128::from(stored) * u128::from(plain_left) / u128::from(image.size.max(1));
        let stored_size = stored_left - u64::try_from(due_to_later_parts).unwrap_or(stored_left);
        stored_left -= stored_size;
        shares.push(Share { file, image: Some(image), content, stored_size, size });
    }
}

/// Shares out the bytes of a file that are `left` beside its listed images. `left_out` of them belong to images that
/// the filter has left out. The bytes that get no other label get the label `last`.
fn host_shares<'r>(
    file: &'r str,
    mut left: u64,
    left_out: u64,
    overhead: Overhead,
    last: &'static str,
) -> [Share<'r>; 4] {
    let parts = [
        ("[other targets]", left_out),
        ("[host symbol names]", overhead.names),
        ("[host debug data]", overhead.debug),
        (last, u64::MAX),
    ];
    parts.map(|(label, size)| {
        let size = take_bytes(&mut left, size);
        Share { file, image: None, content: ShareKind::Other(label), stored_size: size, size }
    })
}

impl FileReport {
    /// Returns the bytes of the hosts' debug data and symbol names, in all files. They are known only if the kernels
    /// were read.
    pub fn host_overhead(&self) -> u64 {
        let all = self
            .files_with_images
            .iter()
            .map(|file_with_images| file_with_images.overhead)
            .chain(self.other_files.values().map(|file| file.1));
        all.map(|overhead| overhead.names.saturating_add(overhead.debug)).fold(0, u64::saturating_add)
    }

    /// Returns the stored bytes of the images that lie among the hosts' other data, where pruning cannot cut them out.
    pub fn size_among_data(&self) -> u64 {
        self.images.iter().filter(|image| image.is_among_data).map(|image| image.stored_size).sum()
    }

    /// Returns the stored bytes of the inputs of a device link that have stayed in programs and libraries.
    pub fn size_of_leftovers(&self) -> u64 {
        let images = self
            .files_with_images
            .iter()
            .filter(|file_with_images| file_with_images.is_linked)
            .flat_map(|file_with_images| &self.images[file_with_images.images.clone()]);
        images.filter(|image| !image.linked).map(|image| image.stored_size).sum()
    }
}

/// A kernel that has the same name and code in several images for one target.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Duplicate<'r> {
    /// The kernel's name in the source.
    pub name: &'r str,
    /// The images' target.
    pub target: &'r str,
    /// The images' format.
    pub format: ImageFormat,
    /// The uncompressed size of one copy, in bytes.
    pub size: u64,
    /// For each copy, the index of its image in [`FileReport::images`].
    pub images: Vec<usize>,
}

impl Duplicate<'_> {
    /// Returns the uncompressed bytes of all copies but one.
    pub fn excess(&self) -> u64 {
        self.size * (self.images.len() as u64 - 1)
    }
}

/// Finds the kernels that are stored more than once, the most costly first. The report's kernels must have been read.
pub fn duplicates(report: &FileReport) -> Vec<Duplicate<'_>> {
    let mut by_code: HashMap<_, Duplicate<'_>> = HashMap::default();
    for (index, image) in report.loaded_images() {
        let target = image.target();
        let format = image.format;
        for kernel in image.kernels.iter().flatten() {
            let Some((hash, size)) = kernel.code_hash.zip(kernel.size) else { continue };
            let new = Duplicate { name: &kernel.name, target, format, size, images: Vec::new() };
            by_code.entry((target, hash, &kernel.name)).or_insert(new).images.push(index);
        }
    }
    let mut duplicates: Vec<_> = by_code.into_values().filter(|kernel| kernel.images.len() > 1).collect();
    duplicates.sort_by_key(|kernel| (Reverse(kernel.excess()), kernel.name, kernel.images[0]));
    duplicates
}
