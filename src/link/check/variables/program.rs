//! Finds a writable device variable that is both in the program's images and in those of a library.
//!
//! A library here is a shared library, or the output of a `-r` link, that has had a device link of its own. Device code
//! cannot reach into another image, so the program's kernels never see the library's copy of a variable.
//!
//! A *unit* is an object with its device code, and a *member* is a piece of that code in one device link. A member is
//! *pulled* if it was taken from an archive only because other device code needs it. An *entry* is the record by which
//! a host object registers a kernel or variable.
//!
//! An *image* is the linked device code for one GPU. The *CPU device* is the host's own CPU, used as an OpenMP device.
//! [`in_libraries`] is called after the program's device links. Each [`SecondCopy`] in its result holds an error (a
//! *finding*) to report if the program loads that library.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    SecondCopy,
    copies::{self, VariableUsers},
    library::{KERNEL_STUB, LibraryWithImages},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, OffloadKind, Symbol},
    format::{
        host::{
            archive::File,
            read::{self, OffloadEntry},
        },
        payload::{Access, ImageVariable, LinkedImage, names},
    },
    link::{
        check::reach::{LINK_POINTER_SUFFIX, Reachability, is_user_variable},
        members::DeviceMember,
        units::unit::UnitSource,
    },
    linkers::line::LinkLine,
};

/// The flag of an OpenMP entry for a variable that is `declare target link`, under its name in libomptarget.
const OMP_DECLARE_TARGET_LINK: u32 = 1;

/// One of the program's device links, with the image that it has made.
pub(in crate::link) struct FinishedDeviceLink<'p, 'a> {
    /// The language and the target of the link.
    pub(in crate::link) variant: &'p Variant,
    pub(in crate::link) members: &'p [DeviceMember<'p, 'a>],
    pub(in crate::link) image: &'a [u8],
    /// Whether the link is for OpenMP's CPU device, whose code runs in the host's process and can use its libraries.
    pub(in crate::link) is_in_process: bool,
}

/// Finds, for each library, the first variable that the host has once and the device has twice.
///
/// A library that hides its copy of an object has its own variables on the host as well, and is left alone. `is_loaded`
/// tells whether the host loads a member's object, and so registers its kernels and variables.
pub(in crate::link) fn in_libraries<'p, 'a>(
    links: &[FinishedDeviceLink<'p, 'a>],
    libraries: &[File<'a>],
    is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    host_line: &LinkLine,
    arena: &'a Arena,
) -> Vec<SecondCopy> {
    let may_hide_symbols = host_line.has_flag("version-script")
        || host_line.has_flag("exclude-libs")
        || host_line.args().iter().any(|arg| arg == "-Bsymbolic" || arg == "--Bsymbolic");
    let second_copy = |library: &LibraryWithImages<'a>| {
        let finding = links.iter().find_map(|link| {
            if let Some(finding) = library.exported_copy(link, is_loaded) {
                return Some(finding);
            }
            // A program that hides its symbols is meant to have its own `inline` variables.
            if !may_hide_symbols && let Some(finding) = library.copy_without_host_symbol(link, is_loaded) {
                return Some(finding);
            }
            library.host_copy_used_by(link, arena)
        })?;
        Some(SecondCopy { library_names: library.needed_name().into_iter().collect(), finding })
    };
    LibraryWithImages::among(libraries, arena).iter().filter_map(second_copy).collect()
}

impl<'a> LibraryWithImages<'a> {
    /// Returns an error if the link uses a writable variable that this library has too, and the library exports either
    /// the variable or the whole object that defines it.
    fn exported_copy<'p>(
        &self,
        link: &FinishedDeviceLink<'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let members = link.members;
        let kind = link.variant.kind;
        let reach = LazyCell::new(|| Reachability::from_roots(members, kind, is_loaded));
        let harmless = LazyCell::new(|| self.harmless_header_variables(link));
        members.iter().enumerate().find_map(|(index, member)| {
            let has_whole_unit = self.has_copy_of(member);
            let exported: HashSet<&[u8]> =
                registered_variables(member, kind).filter(|name| self.exports().contains(name)).collect();
            if !has_whole_unit && exported.is_empty() {
                return None;
            }
            let mut in_both = reach.writable_variables(index).filter(|name| has_whole_unit || exported.contains(name));
            let variable = in_both.find(|name| !harmless.contains(name))?;
            Some(self.exported_copy_finding(member, variable, link.variant))
        })
    }

    /// Returns the link's `inline` and template variables whose copies in this library cannot come to differ.
    ///
    /// nvcc registers every `inline` and template variable that a file's headers define, whether or not anything uses
    /// it.
    fn harmless_header_variables(&self, link: &FinishedDeviceLink<'_, 'a>) -> HashSet<&'a [u8]> {
        let Some(program_image) = LinkedImage::read(link.image) else { return HashSet::default() };
        let mut harmless: HashSet<&[u8]> =
            program_image.variables.iter().filter(|variable| variable.is_weak).map(|variable| variable.name).collect();
        if harmless.is_empty() {
            return harmless;
        }
        let images = self.images_for(link.variant.kind, &link.variant.target);
        if images.iter().all(|image| image.variables.is_empty()) {
            return HashSet::default();
        }
        let host_calls_runtime =
            link.members.iter().any(|member| copies::accesses_device_variables(&member.unit.host_symbols))
                || copies::accesses_device_variables(&read::symbols(self.bytes).unwrap_or_default());
        let users_of = |variable: &ImageVariable<'a>| {
            if self.exports().contains(variable.name) {
                Some(VariableUsers::with_host_symbol(variable, &program_image, host_calls_runtime))
            } else {
                Some(VariableUsers::Kernels)
            }
        };
        for variable in images.iter().flat_map(|image| copies::conflicts([&program_image, image], users_of)) {
            harmless.remove(variable);
        }
        harmless
    }

    /// Returns an error if the kernels of the program and of this library both use an `inline` or template variable for
    /// which the host has no symbol.
    fn copy_without_host_symbol<'p>(
        &self,
        link: &FinishedDeviceLink<'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let is_inline = |symbol: &Symbol<'a>| {
            symbol.weak && symbol.is_defined() && !symbol.function && is_user_variable(symbol.name)
        };
        // A hidden kernel stub shows that the object was compiled with hidden visibility.
        let hides_symbols = |member: &DeviceMember<'p, 'a>| {
            member.unit.host_symbols.iter().any(|symbol| symbol.hidden && symbol.name.contains_str(KERNEL_STUB))
        };
        let members = link.members.iter().filter(|member| is_loaded(member) || member.pulled.is_some());
        let owners: Vec<&DeviceMember<'p, 'a>> =
            members.filter(|member| member.symbols.iter().any(is_inline) && !hides_symbols(member)).collect();
        if owners.is_empty() || !self.may_share_variables() || !self.hides_nothing() {
            return None;
        }
        let owner_of = |name: &[u8]| {
            owners.iter().find(|member| member.symbols.iter().any(|symbol| symbol.name == name && is_inline(symbol)))
        };
        let users_of = |variable: &ImageVariable<'a>| {
            let is_shared = copies::is_shared_without_host_symbol(variable, self) && owner_of(variable.name).is_some();
            is_shared.then_some(VariableUsers::Kernels)
        };
        let program_image = LinkedImage::read(link.image)?;
        let images = self.images_for(link.variant.kind, &link.variant.target);
        let mut images = images.iter().filter(|image| !copies::hides_an_object(image, self));
        let variable =
            images.find_map(|image| copies::conflicts([image, &program_image], users_of).first().copied())?;

        let finding = self
            .second_copy_headline(owner_of(variable)?, variable, link.variant)
            .note("the kernels of both use it, and neither would see what the other writes")
            .help("link that library statically, so that all the device code that uses it is in one image")
            .help(copies::help_if_never_written(variable, &link.variant.target))
            .help(
                "if each is meant to have its own, make it or its function static, or compile with -fvisibility=hidden",
            );
        Some(finding)
    }

    /// Returns an error if the program's code for the CPU device would use this library's host copy of a variable.
    ///
    /// The CPU device can use a library's symbols, but those lead to the host's functions and variables. For a writable
    /// `declare target` variable, the library's own kernels use another copy, which is in the library's image.
    fn host_copy_used_by(&self, link: &FinishedDeviceLink<'_, 'a>, arena: &'a Arena) -> Option<Diagnostic> {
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

        // An imported function may use a variable too. The library's image has a copy of each `declare target`
        // function, and the code of that copy shows which variables the function uses.
        let images = self.images_for(OffloadKind::OpenMp, &link.variant.target);
        if imports.is_disjoint(&declare_target_variables)
            && state_used_by_functions(&images, &entries, |name| imports.contains(name)).is_none()
        {
            return None;
        }

        // Only the imports of reachable code matter. Finding those reads all the code, so it comes last.
        let reach = Reachability::of(link.members, link.variant.kind);
        let variable_behind = |import: &[u8]| match declare_target_variables.get(import) {
            Some(&variable) => Some(variable),
            None => state_used_by_functions(&images, &entries, |name| name == import),
        };
        link.members.iter().enumerate().find_map(|(index, member)| {
            let mut used_imports = reach.undefined_names(index).filter(|name| imports.contains(name));
            let (import, variable) = used_imports.find_map(|import| Some((import, variable_behind(import)?)))?;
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
            finding
                .note(format!("they call the host's `{}`, which uses that variable", names::readable(import)))
                .help("link that library statically, or make the variable const if it is never written")
        }
    }

    /// Whether the library was linked from the member's object, and exports that object's symbols.
    fn has_copy_of(&self, DeviceMember { unit, pulled, .. }: &DeviceMember<'_, 'a>) -> bool {
        let is_exported = |name: &[u8]| self.exports().contains(name);
        let strong_definitions = || unit.host_symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak);
        let user_definitions = || strong_definitions().filter(|symbol| is_user_variable(symbol.name));

        // An identifying symbol, such as HIP's `__hip_cuid_HASH`, is defined by one object only. It stays exported
        // under -fvisibility=hidden, so the user's own symbols must show whether the object is hidden. They cannot show
        // that for nvcc's objects, since nvcc 13 hides variables without being asked.
        let is_hidden_on_purpose = || {
            self.is_shared()
                && unit.nvcc_modules().next().is_none()
                && user_definitions().any(|symbol| symbol.hidden)
                && !user_definitions().any(|symbol| is_exported(symbol.name))
        };
        if unit.identifying_symbols().any(is_exported) && !is_hidden_on_purpose() {
            return true;
        }

        // Any other symbol is evidence only if the host does not load the object. A loaded object may well replace a
        // library's function with one of its own.
        let is_device_only = pulled.is_some() && unit.id.source != UnitSource::Host;
        is_device_only && strong_definitions().any(|symbol| is_exported(symbol.name))
    }

    /// Starts the error for a variable of `member` that this library has too. The caller adds the reason and the cures.
    fn second_copy_headline(&self, member: &DeviceMember<'_, 'a>, variable: &[u8], variant: &Variant) -> Diagnostic {
        let message = format!(
            "the program's kernels would get their own copy of `{}` on {variant}, beside that in {}",
            names::readable(variable),
            self.origin
        );
        Diagnostic::new(message).within(&member.unit.origin)
    }

    /// Words the error for a variable that this library exports, by itself or with its whole object.
    fn exported_copy_finding(&self, member: &DeviceMember<'_, 'a>, variable: &[u8], variant: &Variant) -> Diagnostic {
        let library = &self.origin;
        let finding = self.second_copy_headline(member, variable, variant).note(format!(
            "{library} has had a device link of its own with this object, so neither would see what the other writes"
        ));
        if !self.is_shared() {
            return finding.help("give all the objects that use the variable to one -r link, or link them without -r");
        }
        let finding = finding
            .help("link this object's library only statically, so that all the device code that uses it is in one image")
            .help("if each is meant to have its own, let the shared library hide the object's symbols, with a version script or -Wl,--exclude-libs,ALL");
        match member.unit.nvcc_modules().next() {
            Some(_) => finding.help("or link the shared library with no device link (without -B DIR, or with CUDA_RESOLVE_DEVICE_SYMBOLS off in CMake)"),
            None => finding,
        }
    }
}

/// Finds a variable with writable state that is used by the functions which `is_root` picks in a library's OpenMP
/// `images`. `entries` are the library's OpenMP entries.
fn state_used_by_functions<'a>(
    images: &[LinkedImage<'a>],
    entries: &[OffloadEntry<'a>],
    is_root: impl Fn(&[u8]) -> bool,
) -> Option<&'a [u8]> {
    let is_state = |variable: &&ImageVariable<'a>| {
        let is_link_pointer =
            || entries.iter().any(|entry| entry.name == variable.name && entry.flags == OMP_DECLARE_TARGET_LINK);
        variable.access == Access::ByDevice
            && !variable.is_table
            && (is_user_variable(variable.name) || is_link_pointer())
    };
    images.iter().find_map(|image| {
        let reached = LazyCell::new(|| image.reached_from(|node| node.access == Access::None && is_root(node.name)));
        let mut state_names = image.variables.iter().filter(is_state).map(|variable| variable.name);
        state_names.find(|name| reached.contains(name))
    })
}

/// Lists the member's variables that its host side would register, and therefore has symbols for.
fn registered_variables<'a>(member: &DeviceMember<'_, 'a>, kind: OffloadKind) -> impl Iterator<Item = &'a [u8]> {
    let unit = member.unit;
    let variables = unit.entries.iter().filter(|entry| entry.kind == Some(kind) || member.pulled.is_some());
    let in_entries =
        variables.filter(|entry| entry.needs_device_symbol() && !entry.is_kernel()).map(|entry| entry.name);
    // An object from nvcc or HIP's old driver (clang without `--offload-new-driver`) has no entries. Each variable that
    // its constructor registers has a *shadow*, which is a host symbol of the same name.
    let symbols = if unit.registers_variables_itself() {
        unit.likely_symbols(member.code).unwrap_or_default()
    } else {
        Vec::new()
    };
    let on_host: LazyCell<HashSet<&[u8]>, _> =
        LazyCell::new(|| unit.host_symbols.iter().map(|symbol| symbol.name).collect());
    let has_shadow = |symbol: &Symbol<'a>| symbol.is_defined() && !symbol.function && on_host.contains(symbol.name);
    let by_constructor = symbols.into_iter().filter(has_shadow).map(|symbol| symbol.name);
    in_entries.chain(by_constructor).collect::<Vec<_>>().into_iter()
}
