//! Prunes files where they are, including all the files in folders.
//!
//! The work has three steps. A survey finds the files and their hard links. Each file is then pruned under a temporary
//! name. Only if the list of GPUs suits all the files do the new files replace the old ones.
//!
//! To *prune* a file is to drop its device code for the GPUs that are not on the user's list. Each file yields a
//! *ledger*, which holds its report and what it has for each GPU. To *judge* a ledger is to fail if the list does not
//! suit its files, as when a name is mistyped. A file is *left alone* if it is sound, but of a kind that cannot be
//! pruned.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use foldhash::HashSet;
use indexmap::IndexMap;
use rayon::prelude::*;

use super::{
    PruneOptions, PruneRequest, Pruned,
    installation::InstallationUpdate,
    ledger::{self, PruneLedger},
    original::Original,
    output::PruneOutput,
};
use crate::{
    base::{Arena, Diagnostic, Error, ErrorKind, Origin, Phrase, Result, sys::access::FileId, target::Selector},
    format::{
        images::{self, collection},
        package::{lists::ListKind, oci, wheel},
    },
};

/// Prunes these files, and the libraries, programs and wheels in these folders. No symbolic link is followed.
///
/// Each file is replaced by a rename. Hard links that are among the files stay linked to each other, and any other hard
/// link keeps the old content. The `RECORD` and `conda-meta` files that list the pruned files are brought up to date.
///
/// If the call fails, as it does when a path does not exist, nothing has changed. A file that cannot be read or
/// replaced is named in the report's [`errors`](Pruned::errors), and does not stop the others.
pub fn prune_in_place(paths: &[PathBuf], options: &PruneOptions) -> Result<Pruned> {
    let request = PruneRequest::new(options)?;
    let mut survey = Survey::default();
    for path in paths {
        request.report_progress(&Origin::file(path), "searching");
        survey.add(path)?;
    }
    survey.warn_of_links();

    let mut total = PruneLedger::default();
    total.report.errors = survey.errors;
    total.report.warnings = survey.warnings;
    // Each folder that the user named is a package. The files that were named singly make up the package `None`.
    let mut packages: IndexMap<Option<&Path>, PruneLedger> = IndexMap::new();
    let mut outputs = Vec::new();
    for file in survey.files.into_values() {
        let mut output = PruneOutput::in_place(file.names.clone(), options.dry_run);
        let is_symlink_target =
            |name: &PathBuf| fs::canonicalize(name).is_ok_and(|path| survey.link_targets.contains(&path));
        output.is_removable = options.drop_files && !file.names.iter().any(is_symlink_target);
        match file.prune(&request, &mut output) {
            Ok(mut ledger) => {
                ledger.report.size_still_linked = output.size_still_linked();
                packages.entry(file.folder).or_default().add(ledger);
                outputs.push(output);
            }
            Err(error) => {
                total.report.errors.push(error);
                // A file that can be read but not replaced still bears on whether the package suits the GPUs.
                if let Ok(ledger) = file.prune(&request, &mut PruneOutput::in_place(file.names.clone(), true)) {
                    packages.entry(file.folder).or_default().add_libraries_of(&ledger);
                }
            }
        }
    }

    check_gpu_list(&request, packages, &mut total)?;
    // A list of installed files that cannot be brought up to date would no longer be true, so that stops the run too.
    let update =
        InstallationUpdate::stage(outputs, &survey.lists).map_err(|error| error.note("no file was changed"))?;
    total.report.errors.extend(update.commit());
    Ok(total.into_report(&request))
}

/// Adds each package to the `total`, and fails if the list of GPUs does not suit the files or a file failed a check.
fn check_gpu_list(
    request: &PruneRequest<'_>,
    packages: IndexMap<Option<&Path>, PruneLedger>,
    total: &mut PruneLedger,
) -> Result<()> {
    let mut refusals = Vec::new();
    for (folder, ledger) in packages {
        // One file that is named alone is no package.
        let is_package = folder.is_some() || ledger.report.files.len() > 1;
        if is_package && let Err(error) = ledger.judge_package(request) {
            refusals.push(match folder {
                Some(folder) => error.within(&Origin::file(folder)),
                None => error,
            });
        }
        total.add(ledger);
    }
    // If no file was pruned and a message already says why, the list of GPUs is not to blame.
    let has_messages =
        !total.report.errors.is_empty() || !total.report.warnings.is_empty() || !total.left_alone.is_empty();
    let is_explained = total.report.files.is_empty() && has_messages;
    if refusals.is_empty() && !is_explained {
        refusals.extend(total.judge_list(request).err());
    }

    let has_failed_check = total.report.errors.iter().any(|error| error.kind() == ErrorKind::Check);
    if refusals.is_empty() && !has_failed_check {
        return Ok(());
    }
    let errors = total.report.errors.iter().cloned().chain(refusals);
    match ledger::all_in_one(errors.collect()) {
        Some(error) => Err(error.note("no file was changed")),
        None => Ok(()),
    }
}

/// A file that may hold device code.
struct FileToPrune<'p> {
    /// All the hard links to the file that were found.
    names: Vec<PathBuf>,
    /// The named folder in which the file was found, or `None` if the user named the file itself.
    folder: Option<&'p Path>,
}

impl FileToPrune<'_> {
    fn prune(&self, request: &PruneRequest<'_>, output: &mut PruneOutput) -> Result<PruneLedger> {
        let origin = Origin::file(&self.names[0]);
        if self.folder.is_none() || wheel::has_extension(origin.path()) {
            return request.prune_file(&origin, output);
        }
        let arena = Arena::default();
        let original = Original::read_packaged(&origin, arena.map(origin.path())?, &arena);
        request.prune_packaged_file(&original, &|file| file.path().is_file(), output)
    }
}

/// The identity of a file, which its hard links share. Where the system gives none, each name counts as its own file.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    File(FileId),
    Name(PathBuf),
}

/// The files that the user's paths hold, as they are found before anything is changed.
#[derive(Default)]
struct Survey<'p> {
    files: IndexMap<Identity, FileToPrune<'p>>,
    /// The canonical path of each name in `files`. The user's paths may overlap, and a name must count only once.
    seen: HashSet<PathBuf>,
    /// The files that the symbolic links in the folders lead to. They must not be removed.
    link_targets: HashSet<PathBuf>,
    /// The files that list what is installed.
    lists: Vec<PathBuf>,
    /// The symbolic links that were named, or that lead out of a folder.
    links: Vec<PathBuf>,
    warnings: Vec<Diagnostic>,
    errors: Vec<Error>,
}

impl<'p> Survey<'p> {
    /// Adds a file or a folder that the user has named.
    fn add(&mut self, path: &'p Path) -> Result<()> {
        if path.is_symlink() {
            self.links.push(path.to_owned());
            return Ok(());
        }
        let root = fs::canonicalize(path).map_err(|cause| missing_path(path, &cause))?;
        if oci::is_layout(path) {
            let error = Error::usage("the folder of a container image cannot be pruned in place");
            return Err(error.within(&Origin::file(path)).advise(Phrase::NameANewFolder));
        }
        if !path.is_dir() {
            self.add_file(path.to_owned(), None);
            return Ok(());
        }
        let with_candidacy = |entry: Result<collection::FolderEntry>| {
            let entry = entry?;
            let is_candidate = !entry.is_link && collection::is_candidate_on_disk(&entry.path)?;
            Ok((entry, is_candidate))
        };
        for entry in collection::folder_entries(path).into_par_iter().map(with_candidacy).collect::<Vec<Result<_>>>() {
            match entry {
                Ok((entry, true)) => self.add_file(entry.path, Some(path)),
                Ok((entry, false)) if ListKind::of(&entry.path).is_some() => self.lists.push(entry.path),
                Ok((entry, false)) if entry.is_link => {
                    let Ok(target) = fs::canonicalize(&entry.path) else { continue };
                    if !target.starts_with(&root) {
                        self.links.push(entry.path);
                    }
                    self.link_targets.insert(target);
                }
                Ok((_, false)) => {}
                Err(error) => self.errors.push(error),
            }
        }
        Ok(())
    }

    fn add_file(&mut self, name: PathBuf, folder: Option<&'p Path>) {
        let full_path = fs::canonicalize(&name).unwrap_or_else(|_| name.clone());
        if !self.seen.insert(full_path.clone()) {
            return;
        }
        let id = fs::metadata(&name).ok().and_then(|file| FileId::with_link_count(&file));
        let identity = id.map_or(Identity::Name(full_path), |(id, _)| Identity::File(id));
        self.files.entry(identity).or_insert(FileToPrune { names: Vec::new(), folder }).names.push(name);
    }

    /// Warns of each symbolic link that leads to a folder or to device code which is not pruned. A link is not
    /// followed, since it may lead to a package manager's copy that other environments share.
    fn warn_of_links(&mut self) {
        for link in &self.links {
            if fs::canonicalize(link).is_ok_and(|file| self.seen.contains(&file)) {
                continue;
            }
            let arena = Arena::default();
            // A folder is not searched, since it may be all of `/usr`.
            if link.is_dir() || images::open(link, &arena).leaves.iter().flatten().any(|leaf| !leaf.images.is_empty()) {
                let warning = Diagnostic::new("a symbolic link is not followed").within(&Origin::file(link));
                self.warnings.push(warning.help("name what it leads to, or put a copy of that in the link's place"));
            }
        }
    }
}

/// Returns the error for a path that does not exist. The path may be the rest of a list of GPUs that the shell has
/// split, in which case pruning for the first GPU alone would lose the code for the others.
fn missing_path(path: &Path, cause: &io::Error) -> Error {
    let error = Error::io("read", path, cause).note("no file was changed");
    match Selector::parse(&path.to_string_lossy()) {
        Ok(_) => error.help("if it is one of the GPUs, put commas between them, or quote their list"),
        Err(_) => error,
    }
}
