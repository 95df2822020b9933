//! Keeps or drops the files of a package that are not libraries, such as bare images and containers.
//!
//! The package's own code opens these files by name, often one for each GPU, so they are never rewritten.
//!
//! `prune` calls [`keep_or_drop`] for each such file, here called a `leaf`. A *bare* image is device code in a file of
//! its own, and its *label* is its target and its format. The *ledger* collects the report, and its `loose_labels` are
//! the labels in the files that could be dropped.

use super::{PruneRequest, ledger::PruneLedger, output::PruneOutput, plan};
use crate::{
    base::{Origin, Result},
    format::images::LeafFile,
};

/// A function that tells whether the package has a file.
pub(super) type FileExists<'l> = dyn Fn(&Origin) -> bool + Sync + 'l;

/// Drops the file if the options allow that and no chosen GPU needs it. If it stays, its images for other GPUs are
/// counted in the ledger.
pub(super) fn keep_or_drop(
    request: &PruneRequest<'_>,
    leaf: &LeafFile<'_>,
    exists: &FileExists<'_>,
    output: &mut PruneOutput,
    ledger: &mut PruneLedger,
) -> Result<()> {
    let unwanted = plan::images_for_other_gpus(request, leaf)?;
    if request.options.drop_files && leaf.host.is_none() && !leaf.images.is_empty() {
        ledger.loose_labels.extend(leaf.images.iter().map(|image| image.stored.label()));
        let is_unwanted = unwanted.len() == leaf.images.len() || is_superseded(request, leaf, exists);
        if is_unwanted && output.remove() {
            ledger.add_dropped_file(leaf);
            return Ok(());
        }
    }
    ledger.report.size_stayed += unwanted.iter().map(|image| image.stored.stored_size).sum::<u64>();
    Ok(())
}

/// Whether the file is named after its target, and each chosen GPU that could load it has a file of its own beside it.
/// For example, an H100 could compile NVSHMEM's `device_sm_80.bc`, but is given `device_sm_90.bc`.
fn is_superseded(request: &PruneRequest<'_>, leaf: &LeafFile<'_>, exists: &FileExists<'_>) -> bool {
    let ([image], Some(selection)) = (&leaf.images[..], &request.selection) else { return false };
    let label = image.stored.label();
    let name = leaf.origin.file_name();
    let (target, _) = &label;
    if target.arch().is_empty() {
        return false;
    }
    let Some((prefix, suffix)) = name.rsplit_once(target.arch()) else { return false };
    let has_own_file = |gpu: &str| exists(&leaf.origin.with_file_name(&format!("{prefix}{gpu}{suffix}")));
    let mut could_load = selection.gpus(&[target]).into_iter().filter(|gpu| gpu.may_load(&label));
    !selection.matches(&label) && could_load.all(|gpu| has_own_file(gpu.target.arch()))
}
