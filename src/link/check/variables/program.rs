//! A variable in the program's images and in those of a file that was linked apart.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    SecondCopy,
    copies::{self, Users},
    library::{KERNEL_STUB, LibraryWithImages},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, OffloadKind, Symbol},
    format::{
        host::{archive::File, read},
        payload::{Access, ImageVariable, LinkedImage, names},
    },
    link::{
        check::reach::{LINK_POINTER_SUFFIX, Reachability, is_the_users},
        members::DeviceMember,
        units::unit::UnitSource,
    },
    linkers::line::LinkLine,
};

/// The flag of an OpenMP entry for a variable that is `declare target link`.
const OPENMP_LINK: u32 = 1;

/// One of the program's device links, and what came of it.
pub(in crate::link) struct FinishedDeviceLink<'p, 'a> {
    pub(in crate::link) variant: &'p Variant,
    pub(in crate::link) members: &'p [DeviceMember<'p, 'a>],
    pub(in crate::link) image: &'a [u8],
    /// Whether it is for the CPU device, which can use the symbols of the host's libraries.
    pub(in crate::link) is_in_process: bool,
}

/// The variables that the host has once, in a shared library or shared with it, and the device twice. A library that keeps
/// its copy of an object to itself has its own variables on the host as well, and is left alone.
///
/// `is_loaded` tells the members whose kernels and variables the program registers.
pub(in crate::link) fn in_libraries<'p, 'a>(
    links: &[FinishedDeviceLink<'p, 'a>],
    libraries: &[File<'a>],
    is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    host_line: &LinkLine,
    arena: &'a Arena,
) -> Vec<SecondCopy> {
    let may_hide_symbols = host_line.has_flag("version-script")
        || host_line.has_flag("exclude-libs")
        || host_line.words().iter().any(|word| word == "-Bsymbolic");
    let second_copy = |library: &LibraryWithImages<'a>| {
        let finding = links.iter().find_map(|link| {
            let unnamed = || library.unnamed_variable_of(link, is_loaded).filter(|_| !may_hide_symbols);
            library.variable_of(link, is_loaded).or_else(unnamed).or_else(|| library.host_copy_used_by(link, arena))
        })?;
        Some(SecondCopy { library_names: library.name().into_iter().collect(), finding })
    };
    LibraryWithImages::among(libraries, arena).iter().filter_map(second_copy).collect()
}

impl<'a> LibraryWithImages<'a> {
    /// The fault, if this library has a writable variable of the link too, and exports that or its whole object.
    fn variable_of<'p>(
        &self,
        link: &FinishedDeviceLink<'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let (members, kind) = (link.members, link.variant.kind);
        let reach = LazyCell::new(|| Reachability::from_roots(members, kind, is_loaded));
        let harmless = LazyCell::new(|| self.harmless_header_variables(link));
        members.iter().enumerate().find_map(|(index, member)| {
            let has_whole_unit = self.has_copy_of(member);
            let shared: HashSet<&[u8]> =
                registered_variables(member, kind).filter(|name| self.exports().contains(name)).collect();
            if !has_whole_unit && shared.is_empty() {
                return None;
            }
            let mut in_both = reach.writable_variables(index).filter(|name| has_whole_unit || shared.contains(name));
            let variable = in_both.find(|name| !harmless.contains(name))?;
            Some(self.finding(member, variable, link.variant))
        })
    }

    /// The `inline` and template variables of the link whose copy in this library cannot come to differ. nvcc registers
    /// all of those that a file's headers define, whether or not anything uses them.
    fn harmless_header_variables(&self, link: &FinishedDeviceLink<'_, 'a>) -> HashSet<&'a [u8]> {
        let Some(own) = LinkedImage::read(link.image) else { return HashSet::default() };
        let mut harmless: HashSet<&[u8]> =
            own.variables.iter().filter(|variable| variable.is_weak).map(|variable| variable.name).collect();
        if harmless.is_empty() {
            return harmless;
        }
        let images = self.images_for(link.variant.kind, &link.variant.target);
        if images.iter().all(|image| image.variables.is_empty()) {
            return HashSet::default();
        }
        let host_calls_runtime =
            link.members.iter().any(|member| copies::accesses_variables(&member.unit.host_symbols))
                || copies::accesses_variables(&read::symbols(self.bytes).unwrap_or_default());
        let users_of = |variable: &ImageVariable<'a>| {
            let is_named = self.exports().contains(variable.name);
            Some(if is_named { Users::of_named(variable, &own, host_calls_runtime) } else { Users::Kernels })
        };
        for variable in images.iter().flat_map(|theirs| copies::conflicts([&own, theirs], users_of)) {
            harmless.remove(variable);
        }
        harmless
    }

    /// The fault, if the kernels of both use an `inline` or template variable for which the host has no symbol.
    fn unnamed_variable_of<'p>(
        &self,
        link: &FinishedDeviceLink<'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let is_inline =
            |symbol: &Symbol<'a>| symbol.weak && symbol.is_defined() && !symbol.function && is_the_users(symbol.name);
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
            is_shared.then_some(Users::Kernels)
        };
        let own = LinkedImage::read(link.image)?;
        let images = self.images_for(link.variant.kind, &link.variant.target);
        let mut images = images.iter().filter(|image| !copies::hides_an_object(image, self));
        let variable = images.find_map(|theirs| copies::conflicts([theirs, &own], users_of).first().copied())?;

        let finding = self
            .own_copy(owner_of(variable)?, variable, link.variant)
            .note("the kernels of both use it, and neither would see what the other writes")
            .help("link that library statically, so that all the device code that uses it is in one image")
            .help(copies::if_never_written(variable, &link.variant.target))
            .help(
                "if each is meant to have its own, make it or its function static, or compile with -fvisibility=hidden",
            );
        Some(finding)
    }

    /// The CPU device can use a library's symbols, but those are the host's. For a writable `declare target` variable, the
    /// library's own kernels use the copy in its image.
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
        let in_images: HashSet<&[u8]> = entries.iter().map(|entry| entry.name).collect();
        let writable = read::variables(self.bytes).into_iter().filter(|variable| !variable.is_constant);
        let copied: HashSet<&[u8]> =
            writable.map(|variable| variable.name).filter(|name| in_images.contains(name)).collect();

        // The image has each `declare target` function too, and there its code shows which variables it uses.
        let images = self.images_for(OffloadKind::OpenMp, &link.variant.target);
        let is_state = |variable: &&ImageVariable<'a>| {
            let is_link_pointer =
                || entries.iter().any(|entry| entry.name == variable.name && entry.flags == OPENMP_LINK);
            variable.access == Access::ByDevice
                && !variable.is_table
                && (is_the_users(variable.name) || is_link_pointer())
        };
        let variable_behind = |is_function: &dyn Fn(&[u8]) -> bool| {
            images.iter().find_map(|image| {
                let reached =
                    LazyCell::new(|| image.reached_from(|node| node.access == Access::None && is_function(node.name)));
                image
                    .variables
                    .iter()
                    .filter(is_state)
                    .map(|variable| variable.name)
                    .find(|name| reached.contains(name))
            })
        };
        if imports.is_disjoint(&copied) && variable_behind(&|name| imports.contains(name)).is_none() {
            return None;
        }

        let reach = Reachability::of(link.members, link.variant.kind);
        let (member, import, variable) = link.members.iter().enumerate().find_map(|(index, member)| {
            reach.undefined(index).filter(|name| imports.contains(name)).find_map(|import| {
                let variable = copied.get(import).copied().or_else(|| variable_behind(&|name| name == import))?;
                Some((member, import, variable))
            })
        })?;
        let message = format!(
            "the program's kernels for {} would use the host's `{}`, and not the device's copy in {}",
            link.variant,
            names::readable(variable.strip_suffix(LINK_POINTER_SUFFIX).unwrap_or(variable)),
            self.origin
        );
        let finding = Diagnostic::new(message)
            .within(&member.unit.origin)
            .note("device code cannot reach into the image of a shared library");
        Some(if import == variable {
            finding.help("link that library statically, or declare the variable with `declare target link` and map it")
        } else {
            finding
                .note(format!("they call the host's `{}`, which uses that variable", names::readable(import)))
                .help("link that library statically, or make the variable const if it is never written")
        })
    }

    /// Whether the library was linked from the member's object, and exports that object's symbols.
    fn has_copy_of(&self, DeviceMember { unit, pulled, .. }: &DeviceMember<'_, 'a>) -> bool {
        let is_exported = |name: &[u8]| self.exports().contains(name);
        // A loaded object may well replace a library's function with one of its own.
        let is_host_side_elsewhere = pulled.is_some() && unit.id.source != UnitSource::Host;
        let strong = || unit.host_symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak);
        let users_own = || strong().filter(|symbol| is_the_users(symbol.name));
        // -fvisibility=hidden hides all but the identifying symbols. nvcc 13 hides variables without being asked.
        let is_hidden_on_purpose = || {
            self.is_shared()
                && unit.nvcc_modules().next().is_none()
                && users_own().any(|symbol| symbol.hidden)
                && !users_own().any(|symbol| is_exported(symbol.name))
        };
        (unit.identifying_symbols().any(is_exported) && !is_hidden_on_purpose())
            || (is_host_side_elsewhere && strong().any(|symbol| is_exported(symbol.name)))
    }

    fn own_copy(&self, member: &DeviceMember<'_, 'a>, variable: &[u8], variant: &Variant) -> Diagnostic {
        let message = format!(
            "the program's kernels would get their own copy of `{}` on {variant}, beside that in {}",
            names::readable(variable),
            self.origin
        );
        Diagnostic::new(message).within(&member.unit.origin)
    }

    fn finding(&self, member: &DeviceMember<'_, 'a>, variable: &[u8], variant: &Variant) -> Diagnostic {
        let library = &self.origin;
        let finding = self.own_copy(member, variable, variant).note(format!(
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

/// The member's variables that its host side would register, and so has symbols for.
fn registered_variables<'a>(member: &DeviceMember<'_, 'a>, kind: OffloadKind) -> impl Iterator<Item = &'a [u8]> {
    let unit = member.unit;
    let variables = unit.entries.iter().filter(|entry| entry.kind == Some(kind) || member.pulled.is_some());
    let in_entries =
        variables.filter(|entry| entry.needs_device_symbol() && !entry.is_kernel()).map(|entry| entry.name);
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
