//! Decides whether it matters that two linked images each have a copy of a device variable.
//!
//! Two copies are harmless as long as they cannot come to differ. A variable counts as written unless it is known not
//! to be: it is `const`, it lies in constant memory, or the [`VariableRecord`] of its image says so.
//!
//! An *image* is the linked device code for one GPU. A program and each of its shared libraries may have images of
//! their own. `program.rs` and `pairs.rs` describe the two copies of a variable, and ask [`ImagePair::can_differ`]. A
//! variable's *host symbol* is the symbol of the same name in the host code.

use std::cell::OnceCell;

use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::host_access;
use crate::{
    backend::Variant,
    base::{Diagnostic, Origin, Vendor},
    format::{
        host::variable_record::{KnownUse, VariableRecord},
        payload::{Access, ImageVariable, LinkedImage},
    },
    link::check::reach::is_user_variable,
};

/// The Itanium C++ ABI starts the symbol of a `static` variable inside a function with this prefix.
const LOCAL_NAME_PREFIX: &[u8] = b"_ZZ";

/// What may be done to one copy of a variable.
#[derive(Clone, Copy)]
pub(super) struct CopyUse {
    pub(super) kernels_may_write: bool,
    /// Whether the host may read or write the copy.
    pub(super) host_may_access: bool,
}

impl CopyUse {
    /// Describes a variable of the image that `record` is about. `host_calls_runtime` tells whether host code may reach
    /// the variable by a call such as `cudaMemcpyToSymbol`.
    pub(super) fn of(
        variable: &ImageVariable<'_>,
        record: Option<&VariableRecord<'_>>,
        host_calls_runtime: bool,
    ) -> Self {
        let known_use = record.and_then(|record| record.unwritten.get(variable.name).copied());
        let has_host_symbol = !is_device_only(variable.name, record);
        // The host needs no call to use a managed variable.
        let host_reaches_it = variable.is_managed || (host_calls_runtime && has_host_symbol);
        Self {
            kernels_may_write: variable.access == Access::ByDevice && known_use.is_none(),
            host_may_access: host_reaches_it && known_use != Some(KnownUse::Constant),
        }
    }

    pub(super) fn may_change(self) -> bool {
        self.kernels_may_write || self.host_may_access
    }
}

/// Two images that one GPU may load together. What their kernels use is worked out when it is first needed.
pub(super) struct ImagePair<'i, 'a> {
    images: [&'i LinkedImage<'a>; 2],
    /// Whether the host has a single symbol for a kernel that both images have, such as a template's. It then always
    /// launches that kernel from the same image.
    shares_kernels: bool,
    used_by_kernels: OnceCell<[HashSet<&'a [u8]>; 2]>,
    used_by_unshared_kernels: OnceCell<[HashSet<&'a [u8]>; 2]>,
}

impl<'i, 'a> ImagePair<'i, 'a> {
    pub(super) fn new(images: [&'i LinkedImage<'a>; 2], shares_kernels: bool) -> Self {
        Self { images, shares_kernels, used_by_kernels: OnceCell::new(), used_by_unshared_kernels: OnceCell::new() }
    }

    /// Lists the two copies of each of the user's variables that both images have.
    pub(super) fn common_variables(&self) -> impl Iterator<Item = [&'i ImageVariable<'a>; 2]> + use<'i, 'a> {
        let [first, second] = self.images;
        let in_second: HashMap<&[u8], _> = second.variables.iter().map(|variable| (variable.name, variable)).collect();
        let common =
            first.variables.iter().filter_map(move |variable| Some([variable, *in_second.get(variable.name)?]));
        common.filter(|[variable, _]| is_user_variable(variable.name))
    }

    /// Whether some code could miss what other code has written to the variable, because it uses the other copy.
    ///
    /// If the two copies have `one_host_symbol`, then the host may reach either of them. Otherwise the host code of
    /// each image reaches that image's copy.
    pub(super) fn can_differ(&self, name: &[u8], copies: [CopyUse; 2], one_host_symbol: bool) -> bool {
        if !copies.iter().any(|copy| copy.may_change()) {
            return false;
        }
        let host_may_use_either = one_host_symbol && copies.iter().any(|copy| copy.host_may_access);
        let is_used = |index: usize| {
            host_may_use_either || copies[index].host_may_access || self.used_by_kernels()[index].contains(name)
        };
        is_used(0) && is_used(1) && self.used_by_unshared_kernels().iter().any(|names| names.contains(name))
    }

    fn used_by_kernels(&self) -> &[HashSet<&'a [u8]>; 2] {
        self.used_by_kernels.get_or_init(|| self.images.map(|image| image.reached_from(|node| node.is_kernel)))
    }

    fn used_by_unshared_kernels(&self) -> &[HashSet<&'a [u8]>; 2] {
        if !self.shares_kernels {
            return self.used_by_kernels();
        }
        self.used_by_unshared_kernels.get_or_init(|| {
            let [first, second] = self.images;
            let shared: HashSet<&[u8]> = &first.kernels() & &second.kernels();
            self.images.map(|image| image.reached_from(|node| node.is_kernel && !shared.contains(node.name)))
        })
    }
}

/// Whether the record of a variable's image says that the host has no symbol for the variable.
pub(super) fn is_device_only(variable: &[u8], record: Option<&VariableRecord<'_>>) -> bool {
    record.is_some_and(|record| record.device_only.contains(variable))
}

/// Whether C++ promises one copy of the variable for the whole process, however many files define it. That is true of
/// an `inline` variable, a template's variable, and a `static` variable inside a function that is not static itself.
pub(super) fn is_from_header(variable: &ImageVariable<'_>) -> bool {
    variable.is_weak || is_in_external_function(variable.name)
}

/// Whether the symbol is that of a `static` variable inside a function, which the host cannot name.
pub(super) fn is_in_function(symbol: &[u8]) -> bool {
    symbol.starts_with(LOCAL_NAME_PREFIX)
}

/// Adds the advice for the case that a reported variable is in fact never written. `unrecorded` names the library that
/// has no record of its variables, if there is one.
pub(super) fn help_if_never_written(
    finding: Diagnostic,
    variable: &[u8],
    variant: &Variant,
    unrecorded: Option<&Origin>,
) -> Diagnostic {
    let is_nvidia = variant.target.vendor() == Vendor::Nvidia;
    let finding = finding.help(if is_nvidia && is_in_function(variable) {
        "if it is never written, make it const and move it out of its function, where NVIDIA's code does not show const"
    } else {
        "if it is never written, make it const"
    });
    match unrecorded {
        // No record and no compiler option would make a difference.
        _ if host_access::is_implicit_in(variant.kind) => finding,
        Some(library) => finding
            .note(format!("{library} has no record of which variables it writes, so each one counts as written"))
            .help(format!("or link {library} with this version of fatlink, which records the variables that are only read")),
        None if is_nvidia => finding.help(
            "or let fatlink see that the code only reads it: keep the PTX for this GPU with nvcc, or use -foffload-lto with clang",
        ),
        None => finding,
    }
}

/// Whether the symbol is that of a `static` variable inside a function with external linkage.
///
/// The function's mangled name follows `_ZZ`. Each part of that name is a length and an identifier, as in `3foo`, and
/// an `L` stands before a part that is `static`.
pub(super) fn is_in_external_function(symbol: &[u8]) -> bool {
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
