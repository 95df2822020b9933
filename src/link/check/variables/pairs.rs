//! Finds a writable device variable that is in the images of two shared libraries.
//!
//! Each library has had a device link of its own, so no device linker ever sees both copies. The libraries first meet
//! on the command line of a later host link. A variable is a fault if the host treats it as one, because the dynamic
//! loader merges its host symbols or because C++ promises a single copy, while the GPU has two copies that can come to
//! differ.
//!
//! An *image* is a library's linked device code for one GPU and one language (`kind`). `link/host/linker.rs` calls
//! [`between_libraries`] after the host link. Each [`SecondCopy`] in the result becomes an error if the program loads
//! both libraries.

use std::{cell::LazyCell, path::Path};

use foldhash::{HashMap, HashSet};

use super::{
    SecondCopy,
    copies::{self, VariableUsers},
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

/// A library, with the facts about it that are worked out once and then used in every comparison.
struct ComparedLibrary<'a> {
    library: LibraryWithImages<'a>,
    /// The name by which a program's `DT_NEEDED` asks for the library.
    needed_name: Option<Vec<u8>>,
    /// The writable host variables that the dynamic loader may merge with another library's. Each plain name maps to
    /// its symbol, which may have a version.
    interposable: HashMap<&'a [u8], &'a [u8]>,
    /// Whether the library shows no sign of hiding its symbols.
    hides_nothing: bool,
}

/// Finds the variables that two of the shared libraries in `files` have once on the host, and twice on the device.
/// `output` is the file that was linked against those libraries.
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

    let mut second_copies = Vec::new();
    for (index, second) in candidates.iter().enumerate() {
        // Of two files with the same name, the dynamic loader loads only one.
        let mut earlier = candidates[..index].iter().filter(|first| first.needed_name != second.needed_name);
        second_copies
            .extend(earlier.find_map(|first| first.second_copy_in(second, &|name| host_access.includes(name))));
    }
    second_copies
}

/// The device variables that the host may read or write by calling a shared runtime, as with `cudaMemcpyToSymbol`.
enum HostAccess<'a> {
    /// The host may access any variable.
    Any,
    /// The host may access only these names, which are the symbols of the libraries that make such calls.
    Named(HashSet<&'a [u8]>),
}

impl<'a> HostAccess<'a> {
    /// Works out the host's access from the runtime functions that `output` and the `libraries` import.
    fn of(libraries: &[File<'a>], output: &Path, arena: &'a Arena) -> Self {
        let calls_runtime =
            |file: &[u8]| read::symbols(file).is_ok_and(|symbols| copies::accesses_device_variables(&symbols));
        // The output is mapped in an arena that ends with this function, since Windows cannot remove a file that is
        // mapped.
        let output_arena = Arena::default();
        if output_arena.map(output).is_ok_and(calls_runtime) {
            return Self::Any;
        }
        let callers: Vec<File<'a>> = libraries.iter().filter(|(_, bytes)| calls_runtime(bytes)).cloned().collect();
        // A caller with no images has no variables of its own, so it may be given the address of any variable.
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
            needed_name: library.needed_name(),
            interposable: library.interposable_variables(),
            hides_nothing: library.hides_nothing(),
            library,
        }
    }

    /// Whether the dynamic loader merges the two libraries' host symbols for the variable.
    fn shares_host_symbol(&self, other: &Self, variable: &[u8]) -> bool {
        self.interposable.get(variable).is_some_and(|symbol| other.interposable.get(variable) == Some(symbol))
    }

    /// Finds the first variable whose copies in this library and in `other` can come to differ. `host_accesses` tells
    /// whether the host may read or write a variable through a shared runtime.
    fn second_copy_in(&self, other: &Self, host_accesses: &dyn Fn(&[u8]) -> bool) -> Option<SecondCopy> {
        let both_hide_nothing = self.hides_nothing && other.hides_nothing;
        if !both_hide_nothing && !self.interposable.keys().any(|name| self.shares_host_symbol(other, name)) {
            return None;
        }
        let has_static_runtime =
            LazyCell::new(|| self.library.has_static_cuda_runtime() || other.library.has_static_cuda_runtime());
        OffloadKind::LINKED.into_iter().find_map(|kind| {
            // Calls to CUDA's static runtime do not show among a library's imports, so the host may set a variable
            // unseen. That is not assumed of a table (initialised data that kernels are taken only to read), nor of a
            // weak variable, which is in every library that includes its header.
            let may_be_set_unseen = |variable: &ImageVariable<'a>| {
                kind == OffloadKind::Cuda && !variable.is_weak && !variable.is_table && *has_static_runtime
            };
            let host_calls_runtime =
                |variable: &ImageVariable<'a>| host_accesses(variable.name) || may_be_set_unseen(variable);

            // All images of a library have the same variables, so one GPU stands for all.
            let target = self.first_target_shared_with(other, kind)?;
            let other_images = other.library.images_for(kind, target);
            let images = self.library.images_for(kind, target);
            let variable = images.iter().find_map(|image| {
                other_images
                    .iter()
                    .find_map(|other_image| self.first_conflict(image, other, other_image, &host_calls_runtime))
            })?;
            let library_names = self.needed_name.iter().chain(&other.needed_name).cloned().collect();
            Some(SecondCopy { library_names, finding: self.finding(other, variable, target) })
        })
    }

    /// Finds the first variable that is meant to be one, and whose copies in this library's `image` and in the other
    /// library's `other_image` can come to differ.
    fn first_conflict(
        &self,
        image: &LinkedImage<'a>,
        other: &Self,
        other_image: &LinkedImage<'a>,
        host_calls_runtime: &dyn Fn(&ImageVariable<'a>) -> bool,
    ) -> Option<&'a [u8]> {
        let nothing_is_hidden = self.hides_nothing
            && other.hides_nothing
            && !copies::hides_an_object(image, &self.library)
            && !copies::hides_an_object(other_image, &other.library);
        let users_of = |variable: &ImageVariable<'a>| {
            if self.shares_host_symbol(other, variable.name) {
                let users = VariableUsers::with_host_symbol(variable, image, host_calls_runtime(variable));
                return users.may_write(variable).then_some(users);
            }
            // A variable with no host symbol, such as an `inline` one, is meant to be one unless a library hides
            // symbols.
            let is_shared = nothing_is_hidden
                && copies::is_shared_without_host_symbol(variable, &self.library)
                && copies::is_shared_without_host_symbol(variable, &other.library);
            is_shared.then_some(VariableUsers::Kernels)
        };
        copies::conflicts([image, other_image], users_of).first().copied()
    }

    /// Finds the first of this library's targets whose GPU could also load one of the other library's images of `kind`.
    fn first_target_shared_with(&self, other: &Self, kind: OffloadKind) -> Option<&Target> {
        let other_has = |target: &Target| {
            let mut other_targets = other.library.targets();
            other_targets.any(|(other_kind, other_target)| other_kind == kind && share_a_gpu(target, other_target))
        };
        let (_, target) =
            self.library.targets().find(|&(image_kind, target)| image_kind == kind && other_has(target))?;
        Some(target)
    }

    /// Words the error for a variable that is in this library and in `other`.
    fn finding(&self, other: &Self, variable: &[u8], target: &Target) -> Diagnostic {
        let first = &self.library.origin;
        let second = &other.library.origin;
        let message = format!(
            "`{}` would exist twice on {target}, once in {first} and once in {second}",
            names::readable(variable)
        );
        let to_keep_apart = if self.shares_host_symbol(other, variable) {
            "if each is meant to have its own, let one library hide it, with a version script or -Wl,--exclude-libs,ALL"
        } else {
            "if each is meant to have its own, make it or its function static, or compile one library with -fvisibility=hidden"
        };
        Diagnostic::new(message)
            .note("each library has had a device link of its own, so neither would see what the other writes")
            .help("link all the device code that uses it into one library, or link those libraries statically")
            .help(copies::help_if_never_written(variable, target))
            .help(to_keep_apart)
    }
}
