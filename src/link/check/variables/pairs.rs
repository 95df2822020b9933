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

use foldhash::HashMap;

use super::{
    SecondCopy,
    copies::{self, ImagePair},
    exported::HostAccess,
    host_access,
    library::{LibraryImage, LibraryWithImages},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, Origin},
    format::{
        host::archive::File,
        payload::{ImageVariable, names},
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
    let host_access = LazyCell::new(|| {
        // The output is mapped in an arena that ends here, since Windows cannot remove a file that is mapped.
        let output_calls_runtime = Arena::default().map(output).is_ok_and(host_access::is_imported_by);
        if output_calls_runtime { HostAccess::Any } else { HostAccess::of(files, arena) }
    });

    let mut second_copies = Vec::new();
    for (index, second) in candidates.iter().enumerate() {
        // Of two files with the same name, the dynamic loader loads only one.
        let mut earlier = candidates[..index].iter().filter(|first| first.needed_name != second.needed_name);
        second_copies
            .extend(earlier.find_map(|first| first.second_copy_in(second, &|name| host_access.includes(name))));
    }
    second_copies
}

impl<'a> ComparedLibrary<'a> {
    fn new(library: LibraryWithImages<'a>) -> Self {
        Self { needed_name: library.needed_name(), interposable: library.interposable_variables(), library }
    }

    /// Whether the dynamic loader merges the two libraries' host symbols for the variable.
    fn shares_host_symbol(&self, other: &Self, variable: &[u8]) -> bool {
        self.interposable.get(variable).is_some_and(|symbol| other.interposable.get(variable) == Some(symbol))
    }

    /// Whether both libraries were linked from one object of nvcc's, and export its identifying symbol.
    fn shares_an_object(&self, other: &Self) -> bool {
        self.library.nvcc_objects().any(|name| other.library.exports().contains(name))
    }

    /// Finds the first variable whose copies in this library and in `other` can come to differ. `host_accesses` tells
    /// whether the host may read or write a variable through a shared runtime.
    fn second_copy_in(&self, other: &Self, host_accesses: &dyn Fn(&[u8]) -> bool) -> Option<SecondCopy> {
        let both_hide_nothing = self.library.hides_nothing() && other.library.hides_nothing();
        if !both_hide_nothing && !self.interposable.keys().any(|name| self.shares_host_symbol(other, name)) {
            return None;
        }
        for (kind, target) in self.library.targets() {
            for other_image in other.library.images_for(kind, target) {
                for image in self.library.images_for(kind, target) {
                    let Some(variable) = self.first_conflict(image, other, other_image, host_accesses) else {
                        continue;
                    };
                    let unrecorded =
                        self.library.name_if_unrecorded(image).or(other.library.name_if_unrecorded(other_image));
                    let library_names = self.needed_name.iter().chain(&other.needed_name).cloned().collect();
                    return Some(SecondCopy {
                        library_names,
                        finding: self.finding(other, variable, &Variant::new(kind, target.clone()), unrecorded),
                    });
                }
            }
        }
        None
    }

    /// Finds the first variable that is meant to be one, and whose copies in this library's `image` and in the other
    /// library's `other_image` can come to differ.
    fn first_conflict(
        &self,
        image: &LibraryImage<'a>,
        other: &Self,
        other_image: &LibraryImage<'a>,
        host_accesses: &dyn Fn(&[u8]) -> bool,
    ) -> Option<&'a [u8]> {
        let is_hidden_by_nvcc = image.is_hidden_by_nvcc || other_image.is_hidden_by_nvcc;
        let images = ImagePair::new([&image.code, &other_image.code], !is_hidden_by_nvcc);
        // nvcc lets two libraries have unrelated variables of one name, so a name alone does not make them one.
        let has_hidden_common_object = LazyCell::new(|| is_hidden_by_nvcc && self.shares_an_object(other));
        let is_one_in_source = |variable: &ImageVariable<'a>| {
            let name = variable.name;
            let is_omitted =
                [self.library.omits_from_exports(image, name), other.library.omits_from_exports(other_image, name)];
            let is_private = |library: &Self, is_omitted: bool| !is_omitted && !library.interposable.contains_key(name);
            is_omitted.contains(&true)
                && !is_private(self, is_omitted[0])
                && !is_private(other, is_omitted[1])
                && (copies::is_from_header(variable) || (!variable.is_local && *has_hidden_common_object))
        };
        let is_conflict = |[variable, other_variable]: &[&ImageVariable<'a>; 2]| {
            let one_host_symbol = self.shares_host_symbol(other, variable.name);
            if !one_host_symbol && !is_one_in_source(variable) {
                return false;
            }
            let others_call_runtime = host_accesses(variable.name);
            let uses = [
                self.library.use_of(image, variable, others_call_runtime),
                other.library.use_of(other_image, other_variable, others_call_runtime),
            ];
            images.can_differ(variable.name, uses, one_host_symbol)
        };
        images.common_variables().find(is_conflict).map(|[variable, _]| variable.name)
    }

    /// Words the error for a variable that is in this library and in `other`. `unrecorded` names one of the two that
    /// has no record of its variables.
    fn finding(&self, other: &Self, variable: &[u8], variant: &Variant, unrecorded: Option<&Origin>) -> Diagnostic {
        let first = &self.library.origin;
        let second = &other.library.origin;
        let message = format!(
            "`{}` would exist twice on {}, once in {first} and once in {second}",
            names::readable(variable),
            variant.target
        );
        let to_keep_apart = if self.shares_host_symbol(other, variable) {
            "if each is meant to have its own, let one library hide it, with a version script or -Wl,--exclude-libs,ALL"
        } else {
            "if each is meant to have its own, make it or its function static, or compile one library with -fvisibility=hidden"
        };
        let finding = Diagnostic::new(message)
            .note("each library has had a device link of its own, so neither would see what the other writes")
            .help("link all the device code that uses it into one library, or link those libraries statically");
        copies::help_if_never_written(finding, variable, variant, unrecorded).help(to_keep_apart)
    }
}
