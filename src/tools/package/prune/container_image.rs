//! Prunes the layers of a container image, which is an OCI layout in a folder or a tar file.
//!
//! Here an "image" is a container image, and not a device image. A layout may hold one image for each platform, and the
//! images may share layers.
//!
//! A file that a later layer hides is pruned too, since it is downloaded all the same. But only the files that a
//! running container sees are reported, and checked against the list of GPUs.
//!
//! To *prune* a file is to drop its device code for the GPUs that are not on the user's list. Each file yields a
//! *ledger*, which holds its report and what it has for each GPU, and perhaps a *revision*, which replaces or removes
//! it. A *view* is the file system that one image's layers add up to. The `judge_` calls fail if the list does not suit
//! the files.

use std::{collections::BTreeMap, io::Write, path::Path};

use foldhash::HashMap;

use super::{
    PruneRequest,
    ledger::PruneLedger,
    members::{self, PackagedFile},
    output::PruneOutput,
};
use crate::{
    base::{Arena, Diagnostic, Error, Origin, Result, sys::files::StagedFolder},
    format::{
        images::collection,
        package::{
            Revisions,
            oci::{LayoutEntry, OciLayout, RevisedLayout},
            view::{EntryId, RootFilesystem},
        },
    },
};

/// Prunes a container image that is stored as a tar file.
pub(super) fn prune_tar(
    request: &PruneRequest<'_>,
    origin: &Origin,
    bytes: &[u8],
    output: &mut PruneOutput,
) -> Result<PruneLedger> {
    let arena = Arena::default();
    request.report_progress(origin, "unpacking");
    let layout = collection::layout_in_tar(bytes, &arena)?;
    let (ledger, revised) = prune_layers(request, origin, &layout, &arena)?;
    let content = |out: &mut dyn Write| match &revised {
        Some(revised) => revised.write_tar(out),
        None => out.write_all(bytes),
    };
    members::write_package(request, ledger, bytes, content, output)
}

/// Prunes the OCI layout in the folder `input` into the new folder `output`.
pub(super) fn prune_folder(request: &PruneRequest<'_>, input: &Path, output: &Path) -> Result<PruneLedger> {
    let arena = Arena::default();
    let origin = Origin::file(input);
    let folder = if request.options.dry_run { None } else { Some(StagedFolder::create(output, input)?) };
    request.report_progress(&origin, "unpacking");
    let layout = collection::layout_in_folder(input, &arena)?;
    let (mut ledger, revised) = prune_layers(request, &origin, &layout, &arena)?;
    let revised = revised.map_or_else(|| layout.revised(&BTreeMap::new(), &arena), Ok)?;

    ledger.report.size_before = layout.size();
    ledger.report.size_after = 0;
    for (name, entry) in &revised.entries {
        let LayoutEntry::File(bytes) = entry.stored else { continue };
        ledger.report.size_after += bytes.len() as u64;
        // Each name is one that the input folder has, with at most another digest in it.
        if let Some(folder) = &folder {
            let mut file = PruneOutput::from_input(&input.join(&entry.old_name), &folder.place_for(name)?, false)?;
            file.write(|out| out.write_all(bytes), &Arena::default())?;
            file.prepare()?;
            file.commit()?;
        }
    }
    folder.map(StagedFolder::commit).transpose()?;
    Ok(ledger)
}

/// Prunes the files of every layer. Returns the ledger, and the new layout unless no layer changes.
fn prune_layers<'a>(
    request: &PruneRequest<'_>,
    origin: &Origin,
    layout: &OciLayout<'a>,
    arena: &'a Arena,
) -> Result<(PruneLedger, Option<RevisedLayout<'a>>)> {
    let views: Vec<RootFilesystem> = layout.images.iter().map(|image| layout.view(image)).collect();
    // A file that is visible in any image gets the name that the first such image shows for it.
    let mut shown_names: HashMap<EntryId, String> = HashMap::default();
    for (image, view) in layout.images.iter().zip(&views) {
        for (&id, name) in view.files.iter().filter(|(id, _)| layout.entry(**id).content.is_some()) {
            shown_names.entry(id).or_insert_with(|| layout.shown_name(image, name));
        }
    }
    let mut ids = Vec::new();
    let mut files = Vec::new();
    for (layer, tarball) in layout.layers.iter().enumerate() {
        for (index, entry) in tarball.entries.iter().enumerate() {
            let Some(bytes) = entry.content else { continue };
            let id = EntryId { layer, entry: index };
            let origin = origin.with_member(shown_names.get(&id).unwrap_or(&entry.name).as_bytes());
            let is_removable = !views.iter().any(|view| view.needed.contains(&id));
            let is_hidden = !shown_names.contains_key(&id);
            ids.push(id);
            files.push(PackagedFile { is_removable, is_hidden, ..PackagedFile::new(index, origin, bytes) });
        }
    }

    let mut revisions: BTreeMap<usize, Revisions<'_>> = BTreeMap::new();
    let mut platforms: Vec<PruneLedger> = views.iter().map(|_| PruneLedger::default()).collect();
    let mut total = members::prune_each(request, &files, arena, |position, ledger, revision| {
        let id = ids[position];
        if let Some(revision) = revision {
            revisions.entry(id.layer).or_default().insert(id.entry, revision);
        }
        for (platform, _) in platforms.iter_mut().zip(&views).filter(|(_, view)| view.files.contains_key(&id)) {
            platform.add_libraries_of(ledger);
        }
    })?;
    // Packing takes the most time, so every check that may refuse the job comes before it.
    total.judge_list(request)?;
    for (image, platform) in layout.images.iter().zip(&platforms) {
        let with_platform = |error: Error| error.note(format!("in the image for {}", image.name));
        platform.judge_platform(request).map_err(with_platform)?;
    }
    if revisions.is_empty() {
        return Ok((total, None));
    }

    request.report_progress(origin, "packing");
    let revised = layout.revised(&revisions, arena)?;
    if layout.has_artifacts {
        let warning = Diagnostic::new("its signatures or attestations are for the old digests, and no longer hold");
        total.report.warnings.push(warning.help("sign or attest the new image").within(origin));
    }
    Ok((total, Some(revised)))
}
