//! Rewrites a link line so that the linker reads edited copies in place of some of its inputs.
//!
//! A *line* is the command line of the ordinary (host) linker, and a `Directive` is one thing that it asks for, such as
//! a file or a `-l`. `Inputs` holds the files that were found for the line, and repeats the linker's search here.

use std::{
    cell::RefCell,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};

use super::{
    Inputs,
    opening::{identity, listed_files},
};
use crate::linkers::line::{Directive, Flavor, LinkLine};

/// An input, and the file that the linker is to read in its place.
pub(crate) struct Replacement {
    pub(crate) original: PathBuf,
    pub(crate) copy: PathBuf,
}

impl Inputs<'_> {
    /// Returns `line` with each copy in the place of its original, whether the command line names the original by path,
    /// by `-l` or `-framework`, or in a file list. Also returns the replacements that could not be made, because only a
    /// script or an object names their originals.
    pub(crate) fn replace<'r>(
        &self,
        line: &LinkLine,
        replacements: &'r [Replacement],
    ) -> (LinkLine, Vec<&'r Replacement>) {
        let copies: HashMap<PathBuf, &Path> =
            replacements.iter().map(|replacement| (identity(&replacement.original), &*replacement.copy)).collect();
        let used: RefCell<HashSet<&Path>> = RefCell::default();
        let copy_of = |found: Option<PathBuf>| -> Option<OsString> {
            let copy = *copies.get(&identity(&found?))?;
            used.borrow_mut().insert(copy);
            Some(copy.into())
        };
        let replaced = line.rewritten(|directive| match directive {
            Directive::File(path) => Some(vec![copy_of(self.search.file(path))?]),
            Directive::Framework(name) => Some(vec![copy_of(self.search.framework(name))?]),
            Directive::Library(name) => {
                // Whether `-Bstatic` was in force is not known here, so both searches are tried. The result that counts
                // is the first that the link has read.
                let mut candidates =
                    [false, true].into_iter().filter_map(|only_static| self.search.library(name, only_static).next());
                Some(vec![copy_of(candidates.find(|path| self.files.contains(path)))?])
            }
            Directive::WholeFile(path) => {
                let copy = copy_of(self.search.file(path))?;
                Some(match line.flavor() {
                    Flavor::Msvc => vec![[OsStr::new("/wholearchive:"), &copy].into_iter().collect()],
                    _ => vec!["-force_load".into(), copy],
                })
            }
            Directive::FileList(list, dir) => {
                let files = listed_files(self.map(list).ok()?, dir);
                let copies: Vec<Option<OsString>> = files.iter().map(|path| copy_of(self.search.file(path))).collect();
                let has_a_copy = copies.iter().any(Option::is_some);
                let arg = |(copy, path): (Option<OsString>, PathBuf)| copy.unwrap_or_else(|| path.into());
                has_a_copy.then(|| copies.into_iter().zip(files).map(arg).collect())
            }
            _ => None,
        });
        let used = used.into_inner();
        (replaced, replacements.iter().filter(|replacement| !used.contains(&*replacement.copy)).collect())
    }
}
