//! Drops the device images for GPUs that the user does not need, and changes the compression of the images that stay.
//!
//! For each file, a [`plan`] says which images stay, and is refused if a chosen GPU would lose anything by it. The file
//! is then [rewritten](rewrite) under a temporary name, and read back for a [`check`]. The [`ledger`] judges the choice
//! of GPUs against all files together. Only after that does any new file get its final name.
//!
//! This is called *pruning*. An *image* is the device code for one target. It lies in a *container* (a fatbin, a HIP
//! bundle or an offload binary), or is *bare*, in a file of its own. A *container image*, however, is an OCI image. The
//! *ledger* holds the report on the files so far, and what each has for the chosen GPUs. A *leaf* is a file or archive
//! member that holds no further files.

mod check;
mod container_image;
mod editor;
mod in_place;
mod installation;
mod ledger;
mod linked;
mod members;
mod objects;
mod original;
mod output;
mod plan;
mod report;
mod rewrite;
mod split;
mod whole_files;

use std::path::Path;

pub use self::{
    in_place::prune_in_place,
    report::{Pruned, PrunedFile, PrunedGpu},
    split::{Split, SplitOptions, WheelVariant, split},
};
use self::{ledger::PruneLedger, original::Original, output::PruneOutput, rewrite::Rewrite, whole_files::FileExists};
use super::Storage;
use crate::{
    base::{Arena, Error, ImageFormat, Origin, Phrase, Result},
    format::{
        host::read::{self, FileKind},
        package::{PackageKind, oci},
    },
    tools::loading::GpuSelection,
};

/// The fewest freed bytes that are worth a rewrite or a message when they stay in the file as zeros. Zeros are a gain
/// at all because they compress away in a wheel or a container's layer.
pub(crate) const NOTABLE_ZEROS: u64 = 64 << 10;

/// The options that say what [`prune`] keeps, and how it stores the images that stay.
///
/// Whatever is set, each chosen GPU keeps every kernel and variable that it could load. A call that cannot keep this
/// promise fails.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// The GPUs to keep code for, as lists of target IDs, products, families, triples or globs. `compute_90` asks for
    /// that GPU's PTX, and `9.0+PTX` for all later GPUs too. It is an error if the input has nothing for a GPU that a
    /// list names.
    ///
    /// With no list, the chosen GPUs are those that each file has images for.
    pub keep: Vec<String>,
    /// The formats to keep. An empty list keeps all formats.
    pub formats: Vec<ImageFormat>,
    /// Whether a linked file loses the inputs of nvcc's device link, whose PTX may serve later GPUs.
    pub drop_unlinked: bool,
    /// Whether OpenMP's code for the CPU device is dropped, unless `keep` names it.
    pub drop_cpu: bool,
    /// Whether a package or folder loses the bare images and containers that hold nothing for the GPUs in `keep`.
    pub drop_files: bool,
    /// Whether to prune a package or folder in which most libraries have nothing for a chosen GPU.
    pub force: bool,
    /// The compression that the images get. By default, bundles and fatbins stay as compressed as they are.
    pub storage: Option<Storage>,
    /// Whether to do all the work, and leave no output.
    pub dry_run: bool,
    /// A function that is called, from any thread, with a file and the step that begins for it.
    pub progress: Option<fn(&Origin, &str)>,
}

/// The options of one call, with the list of GPUs parsed.
struct PruneRequest<'o> {
    options: &'o PruneOptions,
    /// The parsed list of GPUs, or `None` if no GPUs are listed.
    selection: Option<GpuSelection>,
}

impl<'o> PruneRequest<'o> {
    fn new(options: &'o PruneOptions) -> Result<Self> {
        Ok(Self { options, selection: GpuSelection::parse(&options.keep)? })
    }

    fn report_progress(&self, origin: &Origin, step: &str) {
        if let Some(report) = self.options.progress {
            report(origin, step);
        }
    }

    /// Prunes the file at `origin`, of whatever kind. The output keeps a temporary name until it is committed.
    fn prune_file(&self, origin: &Origin, output: &mut PruneOutput) -> Result<PruneLedger> {
        let arena = Arena::default();
        let bytes = arena.map(origin.path())?;
        let pruned = match PackageKind::of(origin.path(), bytes) {
            Some(PackageKind::Wheel) => members::prune_wheel(self, origin, bytes, output),
            Some(PackageKind::Conda) => members::prune_conda(self, origin, bytes, output),
            Some(PackageKind::Tar) => container_image::prune_tar(self, origin, bytes, output),
            None => {
                let original = Original::read(origin, bytes, &arena);
                return Rewrite::new(self, &original, &arena)?.write_to(output);
            }
        };
        pruned.map_err(|error| error.within(origin))
    }

    /// Prunes a file of a package or folder. A library or program is rewritten, and any other file is kept or dropped
    /// whole.
    fn prune_packaged_file(
        &self,
        original: &Original<'_>,
        exists: &FileExists<'_>,
        output: &mut PruneOutput,
    ) -> Result<PruneLedger> {
        let arena = Arena::default();
        let bytes = original.bytes;
        if !is_library(bytes) {
            let mut ledger = PruneLedger::default();
            for leaf in &original.leaves {
                whole_files::keep_or_drop(self, leaf, exists, output, &mut ledger)?;
            }
            return Ok(ledger);
        }
        // A library that an earlier run has emptied still counts among those that have nothing for a GPU.
        let has_device_sections = read::identify(bytes) != FileKind::Archive
            && read::device_sections(bytes, &arena).is_ok_and(|all| !all.is_empty());
        let has_images = original.leaves.iter().any(|leaf| !leaf.images.is_empty());
        if has_device_sections || has_images || !original.errors.is_empty() {
            return Rewrite::new(self, original, &arena)?.write_if_possible(output);
        }
        Ok(PruneLedger::default())
    }
}

/// Whether the file is a program, static library or shared library of the host, rather than a device image.
fn is_library(bytes: &[u8]) -> bool {
    match read::identify(bytes) {
        FileKind::Archive => true,
        FileKind::Executable | FileKind::SharedLibrary => {
            !matches!(ImageFormat::of(bytes), ImageFormat::Cubin | ImageFormat::Hsaco)
        }
        _ => false,
    }
}

/// Copies a container, object, archive, linked ELF file, wheel, conda package or container image to `output`, with only the
/// chosen images. Unless it is the folder of an OCI layout, `output` may be `input`. If `output` is a symbolic link, the file
/// that it leads to is written.
pub fn prune(input: &Path, output: &Path, options: &PruneOptions) -> Result<Pruned> {
    let origin = Origin::file(input);
    let request = PruneRequest::new(options)?;
    if oci::is_layout(input) {
        let ledger = container_image::prune_folder(&request, input, output).map_err(|error| error.within(&origin))?;
        return Ok(ledger.into_report(&request));
    }
    if input.is_dir() {
        return Err(Error::usage("a folder can only be pruned in place").within(&origin).advise(Phrase::PruneInPlace));
    }
    let mut output = PruneOutput::from_input(input, output, options.dry_run)?;
    let mut ledger = request.prune_file(&origin, &mut output)?;
    ledger.judge_list(&request).map_err(|error| error.within(&origin))?;
    ledger.report.size_still_linked = output.size_still_linked();
    output.commit()?;
    Ok(ledger.into_report(&request))
}
