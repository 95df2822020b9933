//! Whether it matters that two linked images each have a copy of a variable.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::library::LibraryWithImages;
use crate::{
    base::{Symbol, Target, Vendor},
    format::payload::{Access, ImageVariable, LinkedImage},
    link::{check::reach::is_the_users, units::unit::is_identifying},
};

/// Who may read and write a variable that is one and the same to the user.
#[derive(Clone, Copy)]
pub(super) enum Users {
    Kernels,
    KernelsAndHost,
}

impl Users {
    /// Whether they are taken to write the variable.
    pub(super) fn write(self, variable: &ImageVariable<'_>) -> bool {
        matches!(self, Self::KernelsAndHost) || !variable.is_table
    }

    /// The users of a variable of `image` that the host has a symbol for.
    pub(super) fn of_named(variable: &ImageVariable<'_>, image: &LinkedImage<'_>, host_calls_runtime: bool) -> Self {
        // The host uses a managed variable with no call. HIP's images have its initial value under a second name.
        let is_managed =
            || image.variables.iter().any(|other| other.name.strip_suffix(b".managed") == Some(variable.name));
        if host_calls_runtime || is_managed() { Self::KernelsAndHost } else { Self::Kernels }
    }
}

/// Whether host code with these symbols calls a runtime to read or write any device variable.
pub(super) fn accesses_variables(symbols: &[Symbol<'_>]) -> bool {
    const RUNTIMES: [&str; 3] = ["cuda", "hip", "__tgt_"];
    const ACCESSES: [&str; 4] = ["ToSymbol", "FromSymbol", "GetSymbolAddress", "target_data_update"];
    symbols.iter().filter(|symbol| !symbol.is_defined()).any(|Symbol { name, .. }| {
        RUNTIMES.iter().any(|start| name.starts_with_str(start)) && ACCESSES.iter().any(|part| name.contains_str(part))
    })
}

/// The variables whose copies in the two images could come to differ, so that some code would see the wrong one.
/// `users_of` gives `None` for a variable that is never written, or of which each image is meant to have its own.
pub(super) fn conflicts<'a>(
    images: [&LinkedImage<'a>; 2],
    users_of: impl Fn(&ImageVariable<'a>) -> Option<Users>,
) -> Vec<&'a [u8]> {
    let [first, second] = images;
    let in_second: HashSet<&[u8]> = second.variables.iter().map(|variable| variable.name).collect();
    let used = LazyCell::new(|| images.map(|image| image.reached_from(|node| node.is_kernel)));
    // The host launches a kernel that both images have, such as a template's, always from the same one.
    let used_by_unshared_kernels = LazyCell::new(|| {
        let in_both: HashSet<&[u8]> = &first.kernels() & &second.kernels();
        images.map(|image| image.reached_from(|node| node.is_kernel && !in_both.contains(node.name)))
    });
    let is_conflict = |variable: &&ImageVariable<'a>| {
        let name = variable.name;
        if !in_second.contains(name) || !is_the_users(name) {
            return false;
        }
        let may_differ = match users_of(variable) {
            None => false,
            Some(Users::KernelsAndHost) => true,
            Some(Users::Kernels) => used.iter().all(|names| names.contains(name)),
        };
        may_differ && used_by_unshared_kernels.iter().any(|names| names.contains(name))
    };
    first.variables.iter().filter(is_conflict).map(|variable| variable.name).collect()
}

/// Whether the variable is written, and is one for the whole process although the host has no symbol for it: an `inline` variable, a
/// template's, or a `static` inside a function that is not static itself.
pub(super) fn is_shared_without_host_symbol(variable: &ImageVariable<'_>, library: &LibraryWithImages<'_>) -> bool {
    variable.access == Access::ByDevice
        && Users::Kernels.write(variable)
        && (variable.is_weak || is_in_external_function(variable.name))
        && !library.has_host_symbol(variable.name)
}

/// Whether the library hides an object of this image. Unlike the library's own symbol table, the image is never stripped.
pub(super) fn hides_an_object(image: &LinkedImage<'_>, library: &LibraryWithImages<'_>) -> bool {
    image.variables.iter().any(|variable| is_identifying(variable.name) && !library.exports().contains(variable.name))
}

/// The cure for a variable that is never written.
pub(super) fn if_never_written(variable: &[u8], target: &Target) -> &'static str {
    if target.vendor() == Vendor::Nvidia && variable.starts_with(b"_ZZ") {
        "if it is never written, make it const and move it out of its function, where NVIDIA's code does not show const"
    } else {
        "if it is never written, make it const"
    }
}

/// A local variable is mangled as `_ZZ` and its function's name, in which `L` stands before a part that is `static`.
fn is_in_external_function(symbol: &[u8]) -> bool {
    let Some(function) = symbol.strip_prefix(b"_ZZ") else { return false };
    if ["_GLOBAL__N", "_INTERNAL_"].iter().any(|private| function.contains_str(private)) {
        return false;
    }
    let mut rest = function.trim_start_with(|letter| matches!(letter, 'Z' | 'N' | 'K'));
    loop {
        let after_digits = rest.trim_start_with(|letter| letter.is_ascii_digit());
        let length = rest[..rest.len() - after_digits.len()].to_str().ok().and_then(|digits| digits.parse().ok());
        match length.and_then(|length: usize| after_digits.get(length..)) {
            Some(after_part) => rest = after_part,
            None => return !rest.starts_with(b"L"),
        }
    }
}
