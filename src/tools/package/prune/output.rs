//! The output of pruning one file. It is written under a temporary name, and gets its final name only when all files
//! have passed their checks.
//!
//! A caller uses [`write`](PruneOutput::write), checks the bytes, and then calls either
//! [`discard`](PruneOutput::discard) or [`prepare`](PruneOutput::prepare). [`commit`](PruneOutput::commit) comes last.
//!
//! Pruning drops a file's device code for unwanted GPUs. A *staged* file lies under a temporary name until it is
//! committed. Content that gets no name on the disk is *spilled* to an unnamed file, so that it can be mapped and
//! checked. A *package* is a wheel, a conda package or a container image.

use std::{
    fs,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use crate::{
    base::{
        Arena, Error, Result,
        sys::{
            access::{self, FileId},
            files::{self, StagedFile},
        },
    },
    format::package::Revision,
};

/// The new content of one file, and the place where it is to go.
pub(super) struct PruneOutput {
    destination: OutputDestination,
    is_dry_run: bool,
    /// The new file under its temporary names, one for each name that it is to get.
    staged: Vec<StagedFile>,
    /// An unnamed temporary file with the content, if the content goes to a stream or into a package.
    spilled: Option<fs::File>,
    is_written: bool,
    /// Whether the old file may be removed altogether.
    pub(super) is_removable: bool,
    /// Whether the old file is to be removed.
    is_removed: bool,
    /// Whether the user has named the output explicitly. It may still be the same file as the input.
    pub(super) is_named: bool,
}

/// The place where the new content goes.
enum OutputDestination {
    /// The file is replaced under each of these names, which are hard links to it.
    InPlace(Vec<PathBuf>),
    /// A new file is written, which gets its permissions from the input.
    Copy { input: PathBuf, output: PathBuf },
    /// The content goes to a device or a pipe.
    Stream(PathBuf),
    /// The content becomes a member of a package.
    Member,
}

impl PruneOutput {
    /// Creates an output that replaces a file under all of its `names`, which are hard links to it.
    pub(super) fn in_place(names: Vec<PathBuf>, is_dry_run: bool) -> Self {
        Self::new(OutputDestination::InPlace(names), is_dry_run)
    }

    /// Creates an output at a path that the user has named, which may be a new file, a stream or the input itself.
    pub(super) fn from_input(input: &Path, output: &Path, is_dry_run: bool) -> Result<Self> {
        let output = files::behind_links(output)?;
        let is_input =
            fs::canonicalize(&output).is_ok_and(|output| fs::canonicalize(input).is_ok_and(|input| input == output));
        let destination = match (files::is_stream(&output), is_input) {
            (true, _) => OutputDestination::Stream(output),
            (false, true) => OutputDestination::InPlace(vec![output]),
            (false, false) => OutputDestination::Copy { input: input.to_owned(), output },
        };
        Ok(Self { is_named: true, ..Self::new(destination, is_dry_run) })
    }

    /// Creates an output for a member of a package.
    pub(super) fn member(is_removable: bool) -> Self {
        Self { is_removable, ..Self::new(OutputDestination::Member, false) }
    }

    fn new(destination: OutputDestination, is_dry_run: bool) -> Self {
        Self {
            destination,
            is_dry_run,
            staged: Vec::new(),
            spilled: None,
            is_written: false,
            is_removable: false,
            is_removed: false,
            is_named: false,
        }
    }

    /// Whether nothing need be written for an unchanged file, because the input then stays where it is.
    pub(super) fn is_optional(&self) -> bool {
        matches!(self.destination, OutputDestination::InPlace(_) | OutputDestination::Member)
    }

    pub(super) fn is_in_place(&self) -> bool {
        matches!(self.destination, OutputDestination::InPlace(_))
    }

    /// Writes the content to a temporary file, and returns the bytes as they were written.
    pub(super) fn write<'a>(
        &mut self,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
        arena: &'a Arena,
    ) -> Result<&'a [u8]> {
        self.is_written = true;
        let path = match &self.destination {
            OutputDestination::InPlace(names) if !self.is_dry_run => &names[0],
            OutputDestination::Copy { output, .. } if !self.is_dry_run => output,
            _ => return self.spill(content, arena).map_err(Arena::spill_failed),
        };
        let staged = StagedFile::write_private(path, content)?;
        let written = arena.map(staged.path())?;
        self.staged.push(staged);
        Ok(written)
    }

    /// Writes the content to an unnamed temporary file, and maps it.
    fn spill<'a>(
        &mut self,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
        arena: &'a Arena,
    ) -> io::Result<&'a [u8]> {
        let file = tempfile::tempfile()?;
        let mut out = BufWriter::new(&file);
        content(&mut out)?;
        out.flush()?;
        drop(out);
        let written = arena.map_written(&file)?;
        if !self.is_dry_run {
            self.spilled = Some(file);
        }
        Ok(written)
    }

    /// Marks the old file for removal if it may be removed, and returns whether it may.
    pub(super) fn remove(&mut self) -> bool {
        self.is_removed = self.is_removable;
        self.is_removed
    }

    /// Returns the names under which the file is replaced in place. Any other kind of output has none.
    pub(super) fn names(&self) -> &[PathBuf] {
        if let OutputDestination::InPlace(names) = &self.destination { names } else { &[] }
    }

    /// Forgets what was written, so that the input stays as it is.
    pub(super) fn discard(&mut self) {
        self.staged.clear();
        self.spilled = None;
        self.is_written = false;
    }

    /// Gives what was written its permissions and its further names. After this, only renaming is left to do.
    pub(super) fn prepare(&mut self) -> Result<()> {
        let Some(staged) = self.staged.first() else { return Ok(()) };
        match &self.destination {
            OutputDestination::InPlace(names) => {
                let inherited = access::inherit_all(staged, &names[0]);
                inherited.map_err(|cause| Error::io("replace", &names[0], &cause))?;
                let links: Vec<StagedFile> =
                    names[1..].iter().map(|name| staged.link_for(name)).collect::<Result<_>>()?;
                self.staged.extend(links);
                Ok(())
            }
            OutputDestination::Copy { input, output } => {
                access::inherit_readers(staged, input, output).map_err(|cause| Error::io("write", output, &cause))
            }
            OutputDestination::Stream(_) | OutputDestination::Member => Ok(()),
        }
    }

    /// Returns the size of the old file if it is replaced and yet stays on the disk under other hard links, and
    /// otherwise 0.
    pub(super) fn size_still_linked(&self) -> u64 {
        let OutputDestination::InPlace(names) = &self.destination else { return 0 };
        if !self.is_written && !self.is_removed {
            return 0;
        }
        let has_other_links =
            |file: &fs::Metadata| FileId::with_link_count(file).is_some_and(|(_, count)| count > names.len() as u64);
        let old = fs::metadata(&names[0]).ok();
        old.filter(has_other_links).map_or(0, |old| old.len())
    }

    /// Returns what is to become of the old file, or `None` if it stays as it is.
    pub(super) fn revision<'a>(&self, arena: &'a Arena) -> Result<Option<Revision<'a>>> {
        Ok(match (self.staged.first(), &self.spilled) {
            _ if self.is_dry_run => None,
            _ if self.is_removed => Some(Revision::Removed),
            (Some(staged), _) => Some(Revision::Replaced(arena.map(staged.path())?)),
            (_, Some(file)) => Some(Revision::Replaced(arena.map_written(file).map_err(Arena::spill_failed)?)),
            (None, None) => None,
        })
    }

    /// Makes the change: removes the old file, sends the content to its stream, or renames the new file into place.
    pub(super) fn commit(self) -> Result<()> {
        if self.is_removed && !self.is_dry_run {
            let remove = |name: &PathBuf| fs::remove_file(name).map_err(|cause| Error::io("remove", name, &cause));
            return self.names().iter().try_for_each(remove);
        }
        if let (OutputDestination::Stream(path), Some(file)) = (&self.destination, &self.spilled) {
            let arena = Arena::default();
            let content = arena.map_written(file).map_err(Arena::spill_failed)?;
            return files::write_atomically(path, |out| out.write_all(content));
        }
        self.staged.into_iter().try_for_each(StagedFile::commit)
    }
}
