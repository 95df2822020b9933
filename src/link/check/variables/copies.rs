//! Decides whether it matters that two linked images each have a copy of a device variable.
//!
//! Two copies are harmless as long as they cannot come to differ. Machine code does not show which variables are
//! written, so the rules here go by who can reach a variable, and by whether it looks like a *table*: initialised data
//! that kernels are taken only to read.
//!
//! An *image* is the linked device code for one GPU. A program and each of its shared libraries may have images of
//! their own. `program.rs` and `pairs.rs` pass two images to [`conflicts`], and report the names that it returns. A
//! variable's *host symbol* is the symbol of the same name in the host code.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::library::LibraryWithImages;
use crate::{
    base::{Symbol, Target, Vendor},
    format::payload::{Access, ImageVariable, LinkedImage},
    link::{check::reach::is_user_variable, units::unit::is_identifying},
};

/// The Itanium C++ ABI starts the symbol of a `static` variable inside a function with this prefix.
const LOCAL_NAME_PREFIX: &[u8] = b"_ZZ";

/// The code that may read and write a variable which the user regards as one, though it has two copies.
#[derive(Clone, Copy)]
pub(super) enum VariableUsers {
    Kernels,
    KernelsAndHost,
}

impl VariableUsers {
    /// Whether these users are taken to write the variable.
    pub(super) fn may_write(self, variable: &ImageVariable<'_>) -> bool {
        match self {
            // Kernels are taken only to read a table.
            Self::Kernels => !variable.is_table,
            // The host may overwrite anything, even a table.
            Self::KernelsAndHost => true,
        }
    }

    /// Returns the users of a variable of `image` that the host has a symbol for. `host_calls_runtime` tells whether
    /// the host may reach the variable by a call such as `cudaMemcpyToSymbol`.
    pub(super) fn with_host_symbol(
        variable: &ImageVariable<'_>,
        image: &LinkedImage<'_>,
        host_calls_runtime: bool,
    ) -> Self {
        // The host needs no call to use a managed variable. HIP's images keep its initial value as `NAME.managed`.
        let is_managed =
            || image.variables.iter().any(|other| other.name.strip_suffix(b".managed") == Some(variable.name));
        if host_calls_runtime || is_managed() { Self::KernelsAndHost } else { Self::Kernels }
    }
}

/// Whether host code with these symbols calls a runtime to read or write any device variable.
pub(super) fn accesses_device_variables(symbols: &[Symbol<'_>]) -> bool {
    const RUNTIME_PREFIXES: [&str; 3] = ["cuda", "hip", "__tgt_"];
    const ACCESS_FUNCTIONS: [&str; 4] = ["ToSymbol", "FromSymbol", "GetSymbolAddress", "target_data_update"];
    symbols.iter().filter(|symbol| !symbol.is_defined()).any(|Symbol { name, .. }| {
        RUNTIME_PREFIXES.iter().any(|prefix| name.starts_with_str(prefix))
            && ACCESS_FUNCTIONS.iter().any(|fragment| name.contains_str(fragment))
    })
}

/// Returns the variables whose copies in the two images could come to differ, so that some code would see the wrong
/// one.
///
/// `users_of` is asked about variables of the first image. It gives `None` for a variable that is never written, or of
/// which each image is meant to have its own.
pub(super) fn conflicts<'a>(
    images: [&LinkedImage<'a>; 2],
    users_of: impl Fn(&ImageVariable<'a>) -> Option<VariableUsers>,
) -> Vec<&'a [u8]> {
    let [first, second] = images;
    let in_second: HashSet<&[u8]> = second.variables.iter().map(|variable| variable.name).collect();
    let used_by_kernels = LazyCell::new(|| images.map(|image| image.reached_from(|node| node.is_kernel)));
    // If both images have a kernel, such as a template's, the host always launches it from the same image. A variable
    // that only those shared kernels use is therefore no conflict.
    let used_by_unshared_kernels = LazyCell::new(|| {
        let in_both: HashSet<&[u8]> = &first.kernels() & &second.kernels();
        images.map(|image| image.reached_from(|node| node.is_kernel && !in_both.contains(node.name)))
    });
    let is_conflict = |variable: &&ImageVariable<'a>| {
        let name = variable.name;
        if !in_second.contains(name) || !is_user_variable(name) {
            return false;
        }
        let may_differ = match users_of(variable) {
            None => false,
            // The host may write one copy while a kernel reads the other.
            Some(VariableUsers::KernelsAndHost) => true,
            // Kernels alone can disagree only if those of both images use the variable.
            Some(VariableUsers::Kernels) => used_by_kernels.iter().all(|names| names.contains(name)),
        };
        may_differ && used_by_unshared_kernels.iter().any(|names| names.contains(name))
    };
    first.variables.iter().filter(is_conflict).map(|variable| variable.name).collect()
}

/// Whether kernels may write the variable, and C++ promises one copy for the whole process, although the library has no
/// host symbol for it. That is true of an `inline` variable, a template's variable, and a `static` variable inside a
/// function that is not static itself.
pub(super) fn is_shared_without_host_symbol(variable: &ImageVariable<'_>, library: &LibraryWithImages<'_>) -> bool {
    variable.access == Access::ByDevice
        && VariableUsers::Kernels.may_write(variable)
        && (variable.is_weak || is_in_external_function(variable.name))
        && !library.has_host_symbol(variable.name)
}

/// Whether the library hides the symbols of one of the object files that went into this image.
///
/// Each object has an identifying symbol, such as HIP's `__hip_cuid_HASH`. Those are read from the image, because the
/// library's own symbol table may have been stripped.
pub(super) fn hides_an_object(image: &LinkedImage<'_>, library: &LibraryWithImages<'_>) -> bool {
    image.variables.iter().any(|variable| is_identifying(variable.name) && !library.exports().contains(variable.name))
}

/// Returns the advice for the case that a reported variable is in fact never written.
pub(super) fn help_if_never_written(variable: &[u8], target: &Target) -> &'static str {
    if target.vendor() == Vendor::Nvidia && variable.starts_with(LOCAL_NAME_PREFIX) {
        "if it is never written, make it const and move it out of its function, where NVIDIA's code does not show const"
    } else {
        "if it is never written, make it const"
    }
}

/// Whether the symbol is that of a `static` variable inside a function with external linkage.
///
/// The function's mangled name follows `_ZZ`. Each part of that name is a length and an identifier, as in `3foo`, and
/// an `L` stands before a part that is `static`.
fn is_in_external_function(symbol: &[u8]) -> bool {
    let Some(function) = symbol.strip_prefix(LOCAL_NAME_PREFIX) else { return false };
    // These names mark an anonymous namespace, and the namespace in which nvcc puts what is private to a file.
    if ["_GLOBAL__N", "_INTERNAL_"].iter().any(|private| function.contains_str(private)) {
        return false;
    }
    // `Z` opens a further enclosing function, `N` opens a nested name, and `K` marks a `const` member function.
    let mut rest = function.trim_start_with(|letter| matches!(letter, 'Z' | 'N' | 'K'));
    loop {
        let after_digits = rest.trim_start_with(|letter| letter.is_ascii_digit());
        let digits = &rest[..rest.len() - after_digits.len()];
        let length = digits.to_str().ok().and_then(|digits| digits.parse().ok());
        match length.and_then(|length: usize| after_digits.get(length..)) {
            Some(after_part) => rest = after_part,
            None => return !rest.starts_with(b"L"),
        }
    }
}
