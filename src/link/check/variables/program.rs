//! Finds a writable device variable that is both in the program's images and in those of a library.
//!
//! A library here is a shared library, or the output of a `-r` link, that has had a device link of its own. Device code
//! cannot reach into another image, so the program's kernels never see the library's copy of a variable.
//!
//! A *unit* is an object with its device code, and a *member* is a piece of that code in one device link. A member is
//! *pulled* if it was taken from an archive only because other device code needs it. An *entry* is the record by which
//! a host object registers a kernel or variable.
//!
//! An *image* is the linked device code for one GPU.
//! [`in_libraries`] is called after the program's device links. Each [`SecondCopy`] in its result holds an error (a
//! *finding*) to report if the program loads that library.

use std::cell::{LazyCell, OnceCell};

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    FinishedDeviceLink, SecondCopy,
    copies::{self, CopyUse, ImagePair},
    evidence,
    exported::HostAccess,
    library::{KERNEL_STUB, LibraryImage, LibraryWithImages},
};
use crate::{
    backend::Variant,
    base::{Arena, Diagnostic, OffloadKind, Symbol},
    format::{
        host::{
            archive::File,
            nvcc::DESCRIPTOR,
            variable_record::{HostCalls, VariableRecord},
        },
        payload::{ImageVariable, LinkedImage, names},
    },
    link::{
        check::reach::{Reachability, is_user_variable},
        members::DeviceMember,
        units::unit::{UnitSource, is_named},
    },
    linkers::line::LinkLine,
};

/// One of the program's device links, with the facts that are worked out only if a comparison needs them.
struct ProgramImage<'l, 'p, 'a> {
    link: &'l FinishedDeviceLink<'p, 'a>,
    code: OnceCell<Option<LinkedImage<'a>>>,
    record: OnceCell<Option<VariableRecord<'a>>>,
    /// Tells whether some library may access the exported variable with this name through a runtime.
    libraries_access: &'l dyn Fn(&[u8]) -> bool,
    arena: &'a Arena,
}

impl<'a> ProgramImage<'_, '_, 'a> {
    fn code(&self) -> Option<&LinkedImage<'a>> {
        self.code.get_or_init(|| LinkedImage::read(self.link.image)).as_ref()
    }

    fn record(&self) -> Option<&VariableRecord<'a>> {
        self.record.get_or_init(|| evidence::record([self.link], self.arena)).as_ref()
    }

    fn host_calls(&self) -> HostCalls {
        self.record().map_or(HostCalls::Unknown, |record| record.host_calls)
    }

    /// Whether the host code of the program or of a library is seen to access variables through a runtime, and may
    /// reach this one if it is exported.
    fn host_accesses(&self, name: &[u8]) -> bool {
        self.host_calls() == HostCalls::Present || (self.libraries_access)(name)
    }

    /// Tells what may be done to the program's copy of a variable.
    fn use_of(&self, variable: &ImageVariable<'a>) -> CopyUse {
        CopyUse::of(variable, self.record(), self.host_calls() == HostCalls::Present)
    }

    /// Whether all the program's code is known to leave the variable unchanged.
    fn leaves_unchanged(&self, variable: &ImageVariable<'a>) -> bool {
        let has_seen_all_host_code = self.host_calls() != HostCalls::Unknown;
        // A link may rename a variable that is private to a source file, so that its other copy cannot be found.
        let keeps_its_name = !variable.is_local || copies::is_from_header(variable);
        keeps_its_name && has_seen_all_host_code && !self.use_of(variable).may_change()
    }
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
    let host_access = LazyCell::new(|| HostAccess::of(libraries, arena));
    let libraries_access = &|name: &[u8]| host_access.includes(name);
    let program_of =
        |link| ProgramImage { link, code: OnceCell::new(), record: OnceCell::new(), libraries_access, arena };
    let programs: Vec<_> = links.iter().map(program_of).collect();
    let second_copy = |library: &LibraryWithImages<'a>| {
        let finding = programs.iter().find_map(|program| {
            if let Some(finding) = library.exported_copy(program, is_loaded) {
                return Some(finding);
            }
            // A program that hides its symbols is meant to have its own `inline` variables.
            if !may_hide_symbols && let Some(finding) = library.unexported_copy(program, is_loaded) {
                return Some(finding);
            }
            library.host_copy_used_by(program.link, arena)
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
        program: &ProgramImage<'_, 'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let link = program.link;
        let members = link.members;
        let kind = link.variant.kind;
        let reach = LazyCell::new(|| Reachability::from_roots(members, kind, is_loaded));
        let harmless = LazyCell::new(|| self.harmless_variables(program));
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

    /// Returns the program's variables whose copies in this library are harmless. A variable is so if nothing writes
    /// it. An `inline` or template variable is so whenever its copies cannot come to differ, since nvcc registers every
    /// one that a file's headers define, whether or not anything uses it.
    fn harmless_variables(&self, program: &ProgramImage<'_, '_, 'a>) -> HashSet<&'a [u8]> {
        let Some(code) = program.code() else { return HashSet::default() };
        let images = self.images_for(program.link.variant.kind, &program.link.variant.target);
        if images.iter().all(|image| image.code.variables.is_empty()) {
            return HashSet::default();
        }
        let candidates =
            code.variables.iter().filter(|variable| variable.is_weak || program.leaves_unchanged(variable));
        let mut harmless: HashSet<&[u8]> = candidates.map(|variable| variable.name).collect();
        for image in images {
            let pair = self.pair_with(program, code, image);
            for variables @ [variable, _] in pair.common_variables() {
                let uses = self.uses_of(program, image, variables);
                let is_conflict = match variable.is_weak {
                    true => pair.can_differ(variable.name, uses, self.exports().contains(variable.name)),
                    false => uses.iter().any(|copy| copy.may_change()),
                };
                if is_conflict {
                    harmless.remove(variable.name);
                }
            }
        }
        harmless
    }

    /// Pairs the program's `code` with one of this library's images.
    fn pair_with<'i>(
        &self,
        program: &ProgramImage<'_, '_, 'a>,
        code: &'i LinkedImage<'a>,
        image: &'i LibraryImage<'a>,
    ) -> ImagePair<'i, 'a> {
        let mut units = program.link.members.iter().map(|member| member.unit);
        let program_hides_kernels =
            units.any(|unit| !unit.is_cuda_device_runtime() && unit.host_symbols.iter().any(is_hidden_stub));
        let is_hidden_by_nvcc = image.is_hidden_by_nvcc || (code.is_from_cuda_13_on() && program_hides_kernels);
        ImagePair::new([code, &image.code], !is_hidden_by_nvcc)
    }

    /// Tells what may be done to the program's copy of a variable, and to the copy in this library's `image`.
    fn uses_of(
        &self,
        program: &ProgramImage<'_, '_, 'a>,
        image: &LibraryImage<'a>,
        [in_program, in_library]: [&ImageVariable<'a>; 2],
    ) -> [CopyUse; 2] {
        [program.use_of(in_program), self.use_of(image, in_library, program.host_accesses(in_library.name))]
    }

    /// Returns an error if the copies of an `inline` or template variable that this library does not export can come to
    /// differ.
    fn unexported_copy<'p>(
        &self,
        program: &ProgramImage<'_, 'p, 'a>,
        is_loaded: &dyn Fn(&DeviceMember<'p, 'a>) -> bool,
    ) -> Option<Diagnostic> {
        let link = program.link;
        let is_inline = |symbol: &Symbol<'a>| {
            symbol.weak && symbol.is_defined() && !symbol.function && is_user_variable(symbol.name)
        };
        let members = link.members.iter().filter(|member| is_loaded(member) || member.pulled.is_some());
        let owners: Vec<&DeviceMember<'p, 'a>> =
            members.filter(|member| member.symbols.iter().any(is_inline) && !has_hidden_visibility(member)).collect();
        if owners.is_empty() || !self.may_share_variables() || !self.hides_nothing() {
            return None;
        }
        let code = program.code()?;
        self.images_for(link.variant.kind, &link.variant.target).into_iter().find_map(|image| {
            let pair = self.pair_with(program, code, image);
            pair.common_variables().find_map(|variables @ [_, in_library]| {
                let name = in_library.name;
                if !copies::is_from_header(in_library) || !self.omits_from_exports(image, name) {
                    return None;
                }
                let is_definition = |symbol: &Symbol<'a>| symbol.name == name && is_inline(symbol);
                let owner = owners.iter().find(|member| member.symbols.iter().any(is_definition))?;
                let can_differ = pair.can_differ(name, self.uses_of(program, image, variables), false);
                can_differ.then(|| self.unexported_copy_finding(owner, name, link.variant, image))
            })
        })
    }

    /// Words the error for a variable that is in this library's `image`, and that the library does not export.
    fn unexported_copy_finding(
        &self,
        member: &DeviceMember<'_, 'a>,
        variable: &[u8],
        variant: &Variant,
        image: &LibraryImage<'a>,
    ) -> Diagnostic {
        let finding = self
            .second_copy_headline(member, variable, variant)
            .note("both use it, and neither would see what the other writes")
            .help("link that library statically, so that all the device code that uses it is in one image");
        copies::help_if_never_written(finding, variable, variant, self.name_if_unrecorded(image)).help(
            "if each is meant to have its own, make it or its function static, or compile with -fvisibility=hidden",
        )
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
        let finding = finding.help(
            "link this object's library only statically, so that all the device code that uses it is in one image",
        );
        let finding = copies::help_if_never_written(finding, variable, variant, self.name_if_unrecorded_for(variant))
            .help("if each is meant to have its own, let the shared library hide the object's symbols, with a version script or -Wl,--exclude-libs,ALL");
        match member.unit.nvcc_modules().next() {
            Some(_) => finding.help("or link the shared library with no device link (without -B DIR, or with CUDA_RESOLVE_DEVICE_SYMBOLS off in CMake)"),
            None => finding,
        }
    }
}

/// Whether the member's object was compiled with hidden visibility. nvcc 13 hides kernel stubs in any case, so for its
/// objects the identifying symbol tells.
fn has_hidden_visibility(member: &DeviceMember<'_, '_>) -> bool {
    let symbols = &member.unit.host_symbols;
    match symbols.iter().find(|symbol| symbol.is_defined() && is_named(symbol.name, DESCRIPTOR)) {
        Some(identifying) => identifying.hidden,
        None => symbols.iter().any(is_hidden_stub),
    }
}

fn is_hidden_stub(symbol: &Symbol<'_>) -> bool {
    symbol.hidden && symbol.name.contains_str(KERNEL_STUB)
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
