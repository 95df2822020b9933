//! Pruning files where they are, and all that is in folders.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use foldhash::HashSet;
use indexmap::IndexMap;
use rayon::prelude::*;

use super::{
    PruneOptions, PruneRequest, Pruned, installation,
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
/// Each file is replaced by a rename. Those of its hard links that are among the files stay linked, and any others keep the
/// old content. The `RECORD` and `conda-meta` files that list them are brought up to date. If this fails, nothing has changed; it does so if a path does not exist. A file that cannot be read or replaced is in the report's
/// [`errors`](Pruned::errors), and does not stop the others.
pub fn prune_in_place(paths: &[PathBuf], options: &PruneOptions) -> Result<Pruned> {
    let request = PruneRequest::new(options)?;
    let mut survey = Survey::default();
    for path in paths {
        request.report_progress(&Origin::file(path), "searching");
        survey.add(path)?;
    }
    survey.warn_of_links();

    let mut all = PruneLedger::default();
    all.report.errors = survey.errors;
    all.report.warnings = survey.warnings;
    let mut packages: IndexMap<Option<&Path>, PruneLedger> = IndexMap::new();
    let mut outputs = Vec::new();
    for file in survey.files.into_values() {
        let mut output = PruneOutput::in_place(file.names.clone(), options.dry_run);
        let is_linked_to =
            |name: &PathBuf| fs::canonicalize(name).is_ok_and(|path| survey.link_targets.contains(&path));
        output.is_removable = options.drop_files && !file.names.iter().any(is_linked_to);
        match file.prune(&request, &mut output) {
            Ok(mut ledger) => {
                ledger.report.size_still_linked = output.size_still_linked();
                packages.entry(file.folder).or_default().add(ledger);
                outputs.push(output);
            }
            Err(error) => {
                all.report.errors.push(error);
                // A file that can be read but not replaced still bears on whether the package suits the GPUs.
                if let Ok(ledger) = file.prune(&request, &mut PruneOutput::in_place(file.names.clone(), true)) {
                    packages.entry(file.folder).or_default().add_libraries_of(&ledger);
                }
            }
        }
    }

    let mut refusals = Vec::new();
    for (folder, ledger) in packages {
        // One file that is named alone is no package.
        if folder.is_some() || ledger.report.files.len() > 1 {
            let within = |error: Error| folder.map_or(error.clone(), |folder| error.within(&Origin::file(folder)));
            refusals.extend(ledger.judge_package(&request).err().map(within));
        }
        all.add(ledger);
    }
    let has_news = !all.report.errors.is_empty() || !all.report.warnings.is_empty() || !all.left_alone.is_empty();
    if refusals.is_empty() && !(all.report.files.is_empty() && has_news) {
        refusals.extend(all.judge_list(&request).err());
    }
    let is_refused = !refusals.is_empty() || all.report.errors.iter().any(|error| error.kind() == ErrorKind::Check);
    let errors = all.report.errors.iter().cloned().chain(refusals);
    if let Some(error) = ledger::all_in_one(errors.collect()).filter(|_| is_refused) {
        return Err(error.note("no file was changed"));
    }
    // A list that cannot be brought up to date would no longer be true, so it stops the run too.
    let lists =
        installation::revised_lists(&outputs, &survey.lists).map_err(|error| error.note("no file was changed"))?;
    outputs.extend(lists);
    all.report.errors.extend(outputs.into_iter().filter_map(|output| output.commit().err()));
    Ok(all.into_report(&request))
}

/// A file that may hold device code.
struct FileToPrune<'p> {
    /// All of its hard links that were found.
    names: Vec<PathBuf>,
    /// The folder in which it was found. `None` if the user named the file itself.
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

/// Tells the files apart. Where the system cannot, each name is a file.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    File(FileId),
    Name(PathBuf),
}

/// What is there, before anything is changed.
#[derive(Default)]
struct Survey<'p> {
    files: IndexMap<Identity, FileToPrune<'p>>,
    /// The full path of each name in `files`. The user's paths may overlap.
    seen: HashSet<PathBuf>,
    /// What the symbolic links in the folders lead to.
    link_targets: HashSet<PathBuf>,
    /// The files that list what is installed.
    lists: Vec<PathBuf>,
    /// The symbolic links that were named, or that lead out of a folder.
    links: Vec<PathBuf>,
    warnings: Vec<Diagnostic>,
    errors: Vec<Error>,
}

impl<'p> Survey<'p> {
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

    /// What a link leads to may be a package manager's copy, which other environments share.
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

/// The path may be the rest of a list of GPUs that the shell has split, and pruning for the first GPU would lose the others.
fn missing_path(path: &Path, cause: &io::Error) -> Error {
    let error = Error::io("read", path, cause).note("no file was changed");
    match Selector::parse(&path.to_string_lossy()) {
        Ok(_) => error.help("if it is one of the GPUs, put commas between them, or quote their list"),
        Err(_) => error,
    }
}
