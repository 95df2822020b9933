//! A variable in the images of two shared libraries. They meet in no device link, but only on the line of a later host link.

use std::{cell::LazyCell, path::Path};

use foldhash::{HashMap, HashSet};

use super::{
    SecondCopy,
    copies::{self, Users},
    library::LibraryWithImages,
    share_a_gpu,
};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Target},
    format::{
        host::{archive::File, read},
        payload::{ImageVariable, LinkedImage, names},
    },
};

/// A library with what is asked of it again for each other library.
struct ComparedLibrary<'a> {
    library: LibraryWithImages<'a>,
    name: Option<Vec<u8>>,
    replaceable: HashMap<&'a [u8], &'a [u8]>,
    hides_nothing: bool,
}

/// The variables that two of the shared libraries on the line of `output` have once on the host, and twice on the device.
pub(in crate::link) fn between_libraries<'a>(files: &[File<'a>], output: &Path, arena: &'a Arena) -> Vec<SecondCopy> {
    let mut libraries = LibraryWithImages::among(files, arena);
    if libraries.len() > 1 {
        libraries.retain(LibraryWithImages::may_share_variables);
    }
    if libraries.len() < 2 {
        return Vec::new();
    }
    let candidates: Vec<ComparedLibrary<'a>> = libraries.into_iter().map(ComparedLibrary::new).collect();
    let host_access = LazyCell::new(|| HostAccess::of(files, output, arena));

    let mut found = Vec::new();
    for (index, second) in candidates.iter().enumerate() {
        let mut others = candidates[..index].iter().filter(|first| first.name != second.name);
        found.extend(others.find_map(|first| first.second_copy_in(second, &|name| host_access.includes(name))));
    }
    found
}

/// The device variables that the host may read or write through a shared runtime.
enum HostAccess<'a> {
    Any,
    Named(HashSet<&'a [u8]>),
}

impl<'a> HostAccess<'a> {
    fn of(libraries: &[File<'a>], output: &Path, arena: &'a Arena) -> Self {
        let calls_runtime = |file: &[u8]| read::symbols(file).is_ok_and(|symbols| copies::accesses_variables(&symbols));
        // An arena of its own, since Windows cannot remove a file that is mapped.
        let output_arena = Arena::default();
        if output_arena.map(output).is_ok_and(calls_runtime) {
            return Self::Any;
        }
        let callers: Vec<File<'a>> = libraries.iter().filter(|(_, bytes)| calls_runtime(bytes)).cloned().collect();
        // A caller with no images has no variables of its own, so it is given the addresses of others.
        if LibraryWithImages::among(&callers, arena).len() < callers.len() {
            return Self::Any;
        }
        let symbols = callers.iter().flat_map(|(_, bytes)| read::symbols(bytes).unwrap_or_default());
        Self::Named(symbols.map(|symbol| symbol.name).collect())
    }

    fn includes(&self, variable: &[u8]) -> bool {
        match self {
            Self::Any => true,
            Self::Named(names) => names.contains(variable),
        }
    }
}

impl<'a> ComparedLibrary<'a> {
    fn new(library: LibraryWithImages<'a>) -> Self {
        Self {
            name: library.name(),
            replaceable: library.replaceable_variables(),
            hides_nothing: library.hides_nothing(),
            library,
        }
    }

    fn second_copy_in(&self, other: &Self, host_accesses: &dyn Fn(&[u8]) -> bool) -> Option<SecondCopy> {
        let is_one_on_host =
            |name: &[u8]| self.replaceable.get(name).is_some_and(|symbol| other.replaceable.get(name) == Some(symbol));
        let both_hide_nothing = self.hides_nothing && other.hides_nothing;
        if !both_hide_nothing && !self.replaceable.keys().any(|name| is_one_on_host(name)) {
            return None;
        }
        let has_static_runtime =
            LazyCell::new(|| self.library.has_static_cuda_runtime() || other.library.has_static_cuda_runtime());
        let in_images = |kind: OffloadKind, own: &LinkedImage<'a>, theirs: &LinkedImage<'a>| {
            // A header's weak variable is in every library that includes it, whereas any other was linked in for a purpose.
            let may_be_set_unseen = |variable: &ImageVariable<'a>| {
                kind == OffloadKind::Cuda && !variable.is_weak && !variable.is_table && *has_static_runtime
            };
            let share_unnamed = both_hide_nothing
                && !copies::hides_an_object(own, &self.library)
                && !copies::hides_an_object(theirs, &other.library);
            let conflicts = copies::conflicts([own, theirs], |variable| {
                if is_one_on_host(variable.name) {
                    let host_calls_runtime = host_accesses(variable.name) || may_be_set_unseen(variable);
                    let users = Users::of_named(variable, own, host_calls_runtime);
                    return users.write(variable).then_some(users);
                }
                let is_shared = |side: &&Self| copies::is_shared_without_host_symbol(variable, &side.library);
                (share_unnamed && [self, other].iter().all(is_shared)).then_some(Users::Kernels)
            });
            conflicts.first().copied()
        };
        OffloadKind::LINKED.into_iter().find_map(|kind| {
            // All images of a library have the same variables, so one GPU stands for all.
            let target = self.first_target_shared_with(other, kind)?;
            let theirs = other.library.images_for(kind, target);
            let own = self.library.images_for(kind, target);
            let variable = own.iter().find_map(|own| theirs.iter().find_map(|theirs| in_images(kind, own, theirs)))?;
            let library_names = self.name.iter().chain(&other.name).cloned().collect();
            Some(SecondCopy { library_names, finding: self.finding(other, variable, target, is_one_on_host(variable)) })
        })
    }

    fn first_target_shared_with(&self, other: &Self, kind: OffloadKind) -> Option<&Target> {
        let other_has = |target: &Target| {
            other.library.targets().any(|(their_kind, theirs)| their_kind == kind && share_a_gpu(target, theirs))
        };
        self.library.targets().find(|&(own, target)| own == kind && other_has(target)).map(|(_, target)| target)
    }

    fn finding(&self, other: &Self, variable: &[u8], target: &Target, has_host_symbol: bool) -> Diagnostic {
        let (first, second) = (&self.library.origin, &other.library.origin);
        let message = format!(
            "`{}` would exist twice on {target}, once in {first} and once in {second}",
            names::readable(variable)
        );
        let to_keep_apart = if has_host_symbol {
            "if each is meant to have its own, let one library hide it, with a version script or -Wl,--exclude-libs,ALL"
        } else {
            "if each is meant to have its own, make it or its function static, or compile one library with -fvisibility=hidden"
        };
        Diagnostic::new(message)
            .note("each library has had a device link of its own, so neither would see what the other writes")
            .help("link all the device code that uses it into one library, or link those libraries statically")
            .help(copies::if_never_written(variable, target))
            .help(to_keep_apart)
    }
}
