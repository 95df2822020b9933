//! Finds a variable whose host copy the program's kernels would use on the *CPU device*, which is the host's own CPU
//! used as an OpenMP device.
//!
//! The CPU device can use a shared library's symbols, but those lead to the host's functions and variables. For a
//! writable `declare target` variable, the library's own kernels use another copy, which is in the library's image. An
//! *entry* is the record by which host code registers a kernel or variable.

use std::cell::LazyCell;

use foldhash::{HashMap, HashSet};

use super::{
    FinishedDeviceLink,
    copies::{self, CopyUse},
    library::{LibraryImage, LibraryWithImages},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, ImageFormat, OffloadKind},
    format::{
        host::read::{self, OffloadEntry},
        payload::{Access, ImageVariable, LinkedImage, names},
    },
    link::{
        check::reach::{LINK_POINTER_SUFFIX, Reachability, is_user_variable},
        members::DeviceMember,
    },
};

/// The flag of an OpenMP entry for a variable that is `declare target link`, under its name in libomptarget.
const OMP_DECLARE_TARGET_LINK: u32 = 1;

impl<'a> LibraryWithImages<'a> {
    /// Returns an error if the program's code for the CPU device would use this library's host copy of a variable.
    pub(super) fn host_copy_used_by(&self, link: &FinishedDeviceLink<'_, 'a>, arena: &'a Arena) -> Option<Diagnostic> {
        if !link.is_in_process {
            return None;
        }
        let symbols = link.members.iter().flat_map(|member| &member.symbols);
        let imports = symbols.filter(|symbol| !symbol.is_defined() && self.exports().contains(symbol.name));
        let imports: HashSet<&[u8]> = imports.map(|symbol| symbol.name).collect();
        if imports.is_empty() {
            return None;
        }
        let mut entries = read::entries(self.bytes, arena).ok()?;
        entries.retain(|entry| entry.kind == Some(OffloadKind::OpenMp));
        let entry_names: HashSet<&[u8]> = entries.iter().map(|entry| entry.name).collect();
        let writable = read::variables(self.bytes).into_iter().filter(|variable| !variable.is_constant);
        let declare_target_variables: HashSet<&[u8]> =
            writable.map(|variable| variable.name).filter(|name| entry_names.contains(name)).collect();

        // An imported function may use a variable too.
        let images = self.images_for(OffloadKind::OpenMp, &link.variant.target);
        let variable_behind = |import: &[u8]| match declare_target_variables.get(import) {
            Some(&variable) => Some(variable),
            None => images.iter().find_map(|image| state_used_by(import, image, &entries)),
        };
        let variables: HashMap<&[u8], &[u8]> =
            imports.into_iter().filter_map(|import| Some((import, variable_behind(import)?))).collect();
        if variables.is_empty() {
            return None;
        }

        // Only the imports of reachable code matter. Finding those reads all the code, so it comes last.
        let reach = Reachability::of(link.members, link.variant.kind);
        link.members.iter().enumerate().find_map(|(index, member)| {
            let (import, variable) = reach.undefined_names(index).find_map(|name| variables.get_key_value(name))?;
            Some(self.host_copy_finding(member, import, variable, link.variant))
        })
    }

    /// Words the error for a member that reaches the host's `variable` through `import`, which is either the variable
    /// itself or a function that uses it.
    fn host_copy_finding(
        &self,
        member: &DeviceMember<'_, 'a>,
        import: &[u8],
        variable: &[u8],
        variant: &Variant,
    ) -> Diagnostic {
        let message = format!(
            "the program's kernels for {} would use the host's `{}`, and not the device's copy in {}",
            variant,
            names::readable(variable.strip_suffix(LINK_POINTER_SUFFIX).unwrap_or(variable)),
            self.origin
        );
        let finding = Diagnostic::new(message)
            .within(&member.unit.origin)
            .note("device code cannot reach into the image of a shared library");
        if import == variable {
            finding.help("link that library statically, or declare the variable with `declare target link` and map it")
        } else {
            let finding = finding
                .note(format!("they call the host's `{}`, which uses that variable", names::readable(import)))
                .help("link that library statically");
            copies::help_if_never_written(finding, variable, variant, self.name_if_unrecorded_for(variant))
        }
    }
}

/// Finds a variable that the device may write, and that a library's function uses. `image` is one of the library's
/// OpenMP images, and `entries` are its OpenMP entries.
fn state_used_by<'a>(function: &[u8], image: &LibraryImage<'a>, entries: &[OffloadEntry<'a>]) -> Option<&'a [u8]> {
    let record = image.record.as_ref();
    if let Some(variable) = record.and_then(|record| record.functions_with_state.get(function)) {
        return Some(variable);
    }
    let is_state = |variable: &&ImageVariable<'a>| {
        let is_link_pointer =
            || entries.iter().any(|entry| entry.name == variable.name && entry.flags == OMP_DECLARE_TARGET_LINK);
        // The host's function uses the host's copy in any case, so only what the device writes can get lost.
        CopyUse::of(variable, record, false).kernels_may_write && (is_user_variable(variable.name) || is_link_pointer())
    };
    // The image's copy of the function shows which variables it uses. If there is neither a copy nor a record, the
    // function may use any.
    let reached =
        LazyCell::new(|| image.code.reached_from(|node| node.access == Access::None && node.name == function));
    let may_be_used = |name: &&[u8]| reached.contains(name) || (reached.is_empty() && record.is_none());
    image.code.variables.iter().filter(is_state).map(|variable| variable.name).find(may_be_used)
}

/// Lists the functions of a link for the CPU device that use one of the `written` variables or a `declare target link`
/// variable, each with that variable. The list is empty without link-time optimisation, since the image then shows
/// this.
pub(super) fn functions_with_state<'a>(
    link: &FinishedDeviceLink<'_, 'a>,
    image: &LinkedImage<'a>,
    written: &HashSet<&[u8]>,
) -> Vec<(&'a [u8], &'a [u8])> {
    let has_bitcode = || link.members.iter().any(|member| member.code.image.format() == ImageFormat::Bitcode);
    let is_state = |name: &&[u8]| written.contains(name) || name.ends_with(LINK_POINTER_SUFFIX);
    let state: Vec<&[u8]> = image.variables.iter().map(|variable| variable.name).filter(is_state).collect();
    if !link.is_in_process || state.is_empty() || !has_bitcode() {
        return Vec::new();
    }
    let mut functions = Reachability::of(link.members, link.variant.kind).users_of(&state);
    functions.retain(|(name, _)| is_user_variable(name));
    functions
}
