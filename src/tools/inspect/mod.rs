//! Examines the device code in objects, archives, containers, programs, wheels and folders. Nothing here writes a file.
//!
//! | Question | Function |
//! |---|---|
//! | What does it hold? | [`list`] |
//! | What makes it large? | [`breakdown`], [`ranking`], [`duplicates`], [`HtmlPage`] |
//! | Which GPUs run it? | [`runs_on`] |
//! | Is it sound and complete? | [`verify`] |
//! | What has changed, and is that allowed? | [`diff`], [`compare`] |
//!
//! An *image* is the device code for one target, and a *container* is an offload binary, a HIP bundle or a fatbin.
//!
//! ```
//! use fatlink::{ImageFormat, inspect};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("scale.ptx");
//! std::fs::write(&path, ".version 8.0\n.target sm_80\n.visible .entry _Z5scalePf(.param .u64 p) { ret; }\n")?;
//!
//! let report = inspect::list(&path, &inspect::Options::default().kernels(inspect::Kernels::Always))?;
//! let image = &report.images[0];
//! assert_eq!((image.arch.as_str(), image.format), ("sm_80", ImageFormat::Ptx));
//! assert_eq!(image.kernels.as_ref().unwrap()[0].name, "scale(float*)");
//!
//! // The driver compiles PTX for a newer GPU, but not for an older one.
//! assert!(inspect::verify(&path, &inspect::Checks::default().gpu("h100"))?.passed());
//! assert!(!inspect::verify(&path, &inspect::Checks::default().gpu("sm_70"))?.passed());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod diff;
mod gate;
mod largest;
mod list;
mod page;
mod ranking;
mod sizes;
mod verify;

use std::{fs, io, path::Path};

use rayon::prelude::*;

pub use self::{
    diff::{Difference, KernelChange, TargetChange, Totals, diff},
    gate::{Breach, CompareOptions, Comparison, GateRule, compare},
    list::{EntryReport, EntryType, FileReport, ImageReport, InnerFile, Kernels, Options, list},
    page::HtmlPage,
    ranking::{KernelOrder, RankedKernel, ranking},
    sizes::{Duplicate, SizeLevel, SizeRow, breakdown, duplicates},
    verify::{
        Checks, Choice, Verdict,
        support::{GpuOutcome, Support, SupportLevel, runs_on},
        verify,
    },
};
#[cfg(feature = "cli")]
pub(crate) use self::{
    list::list_any,
    verify::{support::support_table, verify_any},
};
use super::{each_as_text, path_as_text};
pub use crate::format::payload::Kernel;
use crate::{
    base::{Error, Result},
    format::images::FoundImage,
};

/// Fails if the file or folder is missing, or if this process may not read it.
fn check_opens(path: &Path) -> Result<()> {
    let open = || -> io::Result<()> {
        let metadata = fs::metadata(path)?;
        // A pipe is not tried, because closing it would end its writer.
        if metadata.is_file() {
            fs::File::open(path)?;
        } else if metadata.is_dir() {
            fs::read_dir(path)?;
        }
        Ok(())
    };
    open().map_err(|cause| Error::io("read", path, &cause))
}

/// Calls `read` for each image on all cores, and returns the results in order.
///
/// The images of one compressed stream share its offset. They are read and dropped together, so that few decompressed
/// streams are held at a time.
fn map_images<'a, T: Send>(images: Vec<FoundImage<'a>>, read: impl Fn(&FoundImage<'a>) -> T + Sync) -> Vec<T> {
    let mut streams: Vec<Vec<FoundImage<'a>>> = Vec::new();
    for image in images {
        match streams.last_mut() {
            Some(last) if last[0].stored.offset == image.stored.offset => last.push(image),
            _ => streams.push(vec![image]),
        }
    }
    streams
        .into_par_iter()
        .with_max_len(16)
        .flat_map_iter(|images| images.iter().map(&read).collect::<Vec<T>>())
        .collect()
}
