//! Prunes the files inside a wheel or a conda package. Container images use the same steps for the files of their
//! layers.
//!
//! Pruning a file yields a *ledger*, which holds its report and what it has for each GPU, and a *revision*, which says
//! that the file is replaced or removed.
//!
//! To *prune* a file is to drop its device code for the GPUs that the user has not chosen. A package is unpacked, its
//! files are pruned, and it is packed again into the `PruneOutput`. A file is *left alone* if it is sound, but of a
//! kind that cannot be pruned.

use std::io::{self, Write};

use foldhash::HashSet;
use rayon::prelude::*;

use super::{
    PruneRequest,
    ledger::{self, PruneLedger},
    original::Original,
    output::PruneOutput,
    whole_files::FileExists,
};
use crate::{
    base::{Arena, Origin, Result},
    format::{
        images::collection,
        package::{
            Revision, Revisions,
            conda::CondaPackage,
            view::{EntryId, RootFilesystem},
            wheel::Wheel,
        },
    },
};

/// A file of a package that may hold device code.
pub(super) struct PackagedFile<'a> {
    /// The file's index among all entries of its zip or tar file.
    pub(super) index: usize,
    pub(super) origin: Origin,
    pub(super) bytes: &'a [u8],
    /// Whether the package stays sound without the file.
    pub(super) is_removable: bool,
    /// Whether a later layer of a container image hides the file. A hidden file is pruned if it can be, but is neither
    /// reported nor checked against the list of GPUs.
    pub(super) is_hidden: bool,
    /// The file's images, if they were read ahead in order to prune for several lists of GPUs.
    pub(super) original: Option<&'a Original<'a>>,
}

impl<'a> PackagedFile<'a> {
    pub(super) fn new(index: usize, origin: Origin, bytes: &'a [u8]) -> Self {
        Self { index, origin, bytes, is_removable: true, is_hidden: false, original: None }
    }

    /// Prunes the file. The revision that is returned is `None` if the file stays as it is.
    fn prune<'n>(
        &self,
        request: &PruneRequest<'_>,
        exists: &FileExists<'_>,
        arena: &'n Arena,
    ) -> Result<(PruneLedger, Option<Revision<'n>>)> {
        let mut output = PruneOutput::member(self.is_removable);
        let own_arena = Arena::default();
        let original = match self.original {
            Some(original) => original,
            None => &Original::read_packaged(&self.origin, self.bytes, &own_arena),
        };
        let ledger = request.prune_packaged_file(original, exists, &mut output)?;
        Ok((ledger, output.revision(arena)?))
    }
}

pub(super) fn prune_wheel(
    request: &PruneRequest<'_>,
    origin: &Origin,
    bytes: &[u8],
    output: &mut PruneOutput,
) -> Result<PruneLedger> {
    let arena = Arena::default();
    let wheel = Wheel::parse(bytes)?;
    request.report_progress(origin, "unpacking");
    let (ledger, revisions) = prune_all(request, &files_of_wheel(&wheel, origin, &arena)?, &arena)?;
    request.report_progress(origin, "packing");
    let new = if revisions.is_empty() {
        bytes
    } else {
        wheel.zip.revised(wheel.changes(revisions, None, &arena)?, &arena)?
    };
    write_package(request, ledger, bytes, |out| out.write_all(new), output)
}

pub(super) fn prune_conda(
    request: &PruneRequest<'_>,
    origin: &Origin,
    bytes: &[u8],
    output: &mut PruneOutput,
) -> Result<PruneLedger> {
    let arena = Arena::default();
    request.report_progress(origin, "unpacking");
    let package = CondaPackage::read(bytes, &collection::is_candidate_member, &arena)?;
    let needed = RootFilesystem::of([(0, &package.files)]).needed;
    let mut files = Vec::new();
    for (index, entry) in package.files.entries.iter().enumerate() {
        let Some(bytes) = entry.content else { continue };
        let is_removable = !needed.contains(&EntryId { layer: 0, entry: index });
        let origin = origin.with_member(entry.name.as_bytes());
        files.push(PackagedFile { is_removable, ..PackagedFile::new(index, origin, bytes) });
    }
    let (ledger, revisions) = prune_all(request, &files, &arena)?;
    request.report_progress(origin, "packing");
    let new = if revisions.is_empty() { bytes } else { package.revised(&revisions, &arena)? };
    write_package(request, ledger, bytes, |out| out.write_all(new), output)
}

/// Unpacks the members of a wheel that may hold device code. It fails at once if the wheel may not be changed.
pub(super) fn files_of_wheel<'a>(
    wheel: &Wheel<'a>,
    origin: &Origin,
    arena: &'a Arena,
) -> Result<Vec<PackagedFile<'a>>> {
    wheel.record()?;
    let as_file = |(index, bytes): (usize, &'a [u8])| {
        let origin = origin.with_member(wheel.zip.members[index].name.as_bytes());
        PackagedFile::new(index, origin, bytes)
    };
    Ok(wheel.zip.inflate(collection::is_candidate_member, arena)?.into_iter().map(as_file).collect())
}

/// Prunes the files of one package on all cores, and refuses the package if most of it has nothing for a chosen GPU.
pub(super) fn prune_all<'a>(
    request: &PruneRequest<'_>,
    files: &[PackagedFile<'_>],
    arena: &'a Arena,
) -> Result<(PruneLedger, Revisions<'a>)> {
    let mut revisions = Revisions::new();
    let ledger = prune_each(request, files, arena, |position, _, revision| {
        if let Some(revision) = revision {
            revisions.insert(files[position].index, revision);
        }
    })?;
    ledger.judge_package(request)?;
    Ok((ledger, revisions))
}

/// Prunes the files on all cores, and returns the joint ledger of the files that are not hidden. `on_pruned` is called
/// for each file in order, with its position in `files`, its ledger and its revision.
pub(super) fn prune_each<'a>(
    request: &PruneRequest<'_>,
    files: &[PackagedFile<'_>],
    arena: &'a Arena,
    mut on_pruned: impl FnMut(usize, &PruneLedger, Option<Revision<'a>>),
) -> Result<PruneLedger> {
    let visible: HashSet<&Origin> = files.iter().filter(|file| !file.is_hidden).map(|file| &file.origin).collect();
    let exists = |file: &Origin| visible.contains(file);
    let results: Vec<_> = files.par_iter().with_max_len(1).map(|file| file.prune(request, &exists, arena)).collect();
    let mut ledger = PruneLedger::default();
    let mut errors = Vec::new();
    for (position, (file, result)) in files.iter().zip(results).enumerate() {
        match result {
            Ok((file_ledger, revision)) => {
                on_pruned(position, &file_ledger, revision);
                if !file.is_hidden {
                    ledger.add(file_ledger);
                }
            }
            Err(_) if file.is_hidden => {}
            Err(error) => errors.push(error),
        }
    }
    // With a member missing from the ledger, a verdict on the whole package might be false.
    if let Some(error) = ledger::all_in_one(errors) {
        return Err(error);
    }
    ledger.refuse_if_all_are_left_alone()?;
    Ok(ledger)
}

/// Writes the new package, unless the `old` one can stay and is no worse. The ledger that is returned has the sizes of
/// the package itself, and not the sum of its files.
pub(super) fn write_package(
    request: &PruneRequest<'_>,
    mut ledger: PruneLedger,
    old: &[u8],
    content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    output: &mut PruneOutput,
) -> Result<PruneLedger> {
    let arena = Arena::default();
    let mut new = output.write(content, &arena)?;
    let is_worth_writing = new.len() < old.len() || (request.options.storage.is_some() && new != old);
    if is_worth_writing || !output.is_optional() {
        output.prepare()?;
    } else {
        output.discard();
        new = old;
    }
    ledger.report.size_before = old.len() as u64;
    ledger.report.size_after = new.len() as u64;
    Ok(ledger)
}
