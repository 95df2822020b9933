//! A variable that can be written must exist once on each GPU. Each image that holds it has a copy of its own, and what is
//! written to one copy never reaches the other.

use std::{cell::LazyCell, path::Path};

use foldhash::HashSet;

use super::{Findings, reach::Reach};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Origin, Symbol},
    format::{
        host::{
            archive::File,
            read::{self, FileKind, SectionRole},
        },
        payload::names,
    },
    link::{
        members::Member,
        plan::Plan,
        units::unit::{Source, Unit},
    },
};

/// A variable of the program's images that a shared library on the line has in its images too.
pub(in crate::link) struct SecondCopy {
    /// The names by which a program may ask for the library. There are none unless it is a shared ELF library.
    library_names: Vec<Vec<u8>>,
    finding: Diagnostic,
}

/// Each language has its own image for a GPU, and takes the code of the other language's functions that it calls.
pub(super) fn across_languages(plans: &[Plan<'_, '_>], findings: &mut Findings) {
    for (index, one) in plans.iter().enumerate() {
        for other in &plans[..index] {
            let (first, second) = (&one.command.variant, &other.command.variant);
            let share_a_gpu = first.target.fits(&second.target) || second.target.fits(&first.target);
            if first.kind == second.kind || !share_a_gpu {
                continue;
            }
            let Some((unit, variable)) = variable_in_both(one, other) else { continue };
            let message = format!(
                "`{}` would exist twice on {}, once for the {} kernels and once for the {} kernels",
                names::readable(variable),
                first.target,
                second.kind,
                first.kind
            );
            let finding = Diagnostic::new(message)
                .within(&unit.origin)
                .note("each language has an image of its own, so neither would see what the other writes")
                .help("pass its address to the other language's kernels as an argument, or make it const if it is never written");
            if !findings.errors.iter().any(|known| known.origin() == finding.origin()) {
                findings.errors.push(finding);
            }
        }
    }
}

fn variable_in_both<'p, 'a>(one: &Plan<'p, 'a>, other: &Plan<'p, 'a>) -> Option<(&'p Unit<'a>, &'a [u8])> {
    let reach = |plan: &'_ Plan<'p, 'a>| (plan.members.linked.clone(), plan.command.variant.kind);
    let [(first, first_kind), (second, second_kind)] = [one, other].map(reach);
    let reaches = LazyCell::new(|| (Reach::of(&first, first_kind), Reach::of(&second, second_kind)));
    // Code that is in both images has been pulled into at least one of them.
    for (index, member) in first.iter().enumerate() {
        let is_same = |twin: &Member<'p, 'a>| twin.unit.id == member.unit.id && twin.code.kind == member.code.kind;
        for twin in (0..second.len()).filter(|&twin| is_same(&second[twin])) {
            let in_second: HashSet<&[u8]> = reaches.1.writable_variables(twin).collect();
            if let Some(variable) = reaches.0.writable_variables(index).find(|name| in_second.contains(name)) {
                return Some((one.members.linked[index].unit, variable));
            }
        }
    }
    None
}

/// A shared library or the output of a `-r` link that has images of its own, and what it exports.
struct LibraryWithImages<'a> {
    origin: Origin,
    bytes: &'a [u8],
    exports: HashSet<&'a [u8]>,
}

/// The variables that the host has once, in a shared library or shared with it, and the device twice. A library that keeps
/// its copy of an object to itself has its own variables on the host as well, and is left alone.
///
/// `is_loaded` tells the members whose kernels and variables the program registers.
pub(in crate::link) fn in_libraries<'p, 'a>(
    plans: &'p [Plan<'p, 'a>],
    libraries: &[File<'a>],
    is_loaded: &dyn Fn(&Member<'p, 'a>) -> bool,
    arena: &'a Arena,
) -> Vec<SecondCopy> {
    let with_images = |(origin, bytes): File<'a>| {
        read::device_sections(bytes, arena).ok()?.iter().find(|section| section.role == SectionRole::Finished)?;
        let exports = read::symbols(bytes).ok()?.into_iter().filter(Symbol::is_defined).map(|symbol| symbol.name);
        Some(LibraryWithImages { origin, bytes, exports: exports.collect() })
    };
    let libraries: Vec<LibraryWithImages<'a>> = libraries.iter().cloned().filter_map(with_images).collect();
    let second_copy = |library: &LibraryWithImages<'a>| {
        let copied = plans.iter().find_map(|plan| library.variable_of(plan, is_loaded));
        let finding = match copied {
            Some((member, variable)) => library.finding(member, variable),
            None => plans.iter().find_map(|plan| library.host_copy_used_by(plan, arena))?,
        };
        Some(SecondCopy { library_names: library.names(arena), finding })
    };
    libraries.iter().filter_map(second_copy).collect()
}

/// All the second copies, where it is not known which libraries the program will load.
pub(in crate::link) fn in_any_library(copies: &[SecondCopy]) -> Findings {
    Findings { errors: copies.iter().map(|copy| copy.finding.clone()).collect(), warnings: Vec::new() }
}

/// The second copies in those libraries that the linked file loads. A linker may drop a library that is not needed.
pub(in crate::link) fn in_loaded_libraries(copies: &[SecondCopy], output: &Path) -> Findings {
    let arena = Arena::default();
    let needed = LazyCell::new(|| Some(read::shared_library(arena.map(output).ok()?, false, &arena).ok()?.needs));
    let is_loaded = |copy: &&SecondCopy| {
        let is_it =
            |name: &&[u8]| copy.library_names.iter().any(|own| name.rsplit(|&byte| byte == b'/').next() == Some(own));
        copy.library_names.is_empty() || needed.as_ref().is_none_or(|needed| needed.iter().any(is_it))
    };
    Findings {
        errors: copies.iter().filter(is_loaded).map(|copy| copy.finding.clone()).collect(),
        warnings: Vec::new(),
    }
}

impl<'a> LibraryWithImages<'a> {
    /// A writable variable of the plan's image that this library has too.
    fn variable_of<'p>(
        &self,
        plan: &'p Plan<'p, 'a>,
        is_loaded: &dyn Fn(&Member<'p, 'a>) -> bool,
    ) -> Option<(&'p Member<'p, 'a>, &'a [u8])> {
        let (members, kind) = (&plan.members.linked, plan.command.variant.kind);
        let reach = LazyCell::new(|| Reach::from_roots(members, kind, is_loaded));
        members.iter().enumerate().find_map(|(index, member)| {
            let has_whole_unit = self.has_copy_of(member);
            let shared: HashSet<&[u8]> =
                registered_variables(member, kind).filter(|name| self.exports.contains(name)).collect();
            if !has_whole_unit && shared.is_empty() {
                return None;
            }
            let variable = reach.writable_variables(index).find(|name| has_whole_unit || shared.contains(name))?;
            Some((member, variable))
        })
    }

    /// The CPU device can use a library's symbols, but those are the host's. For a writable `declare target` variable, the
    /// library's own kernels use the copy in its image.
    fn host_copy_used_by(&self, plan: &Plan<'_, 'a>, arena: &'a Arena) -> Option<Diagnostic> {
        let members = &plan.members.linked;
        let imports = |member: &Member<'_, 'a>| {
            member.symbols.iter().any(|symbol| !symbol.is_defined() && self.exports.contains(symbol.name))
        };
        if !plan.command.is_in_process || !members.iter().any(imports) {
            return None;
        }
        let entries = read::entries(self.bytes, arena).ok()?;
        let in_images: HashSet<&[u8]> =
            entries.iter().filter(|entry| entry.kind == Some(OffloadKind::OpenMp)).map(|entry| entry.name).collect();
        let writable = read::variables(self.bytes).into_iter().filter(|variable| !variable.is_constant);
        let copied: HashSet<&[u8]> =
            writable.map(|variable| variable.name).filter(|name| in_images.contains(name)).collect();
        let reach = LazyCell::new(|| Reach::of(members, plan.command.variant.kind));
        let (member, variable) = members.iter().enumerate().find_map(|(index, member)| {
            member.symbols.iter().find(|symbol| !symbol.is_defined() && copied.contains(symbol.name))?;
            Some((member, reach.undefined(index).find(|name| copied.contains(name))?))
        })?;

        let library = &self.origin;
        let message = format!(
            "the program's kernels for {} would use the host's `{}`, and not the device's copy in {library}",
            plan.command.variant,
            names::readable(variable)
        );
        let finding = Diagnostic::new(message)
            .within(&member.unit.origin)
            .note("device code cannot reach into the image of a shared library")
            .help("link that library statically, or declare the variable with `declare target link` and map it");
        Some(finding)
    }

    /// Whether the library was linked from the member's object, and exports that object's symbols.
    fn has_copy_of(&self, Member { unit, pulled, .. }: &Member<'_, 'a>) -> bool {
        let is_exported = |name: &[u8]| self.exports.contains(name);
        // A loaded object may well replace a library's function with one of its own.
        let is_host_side_elsewhere = pulled.is_some() && unit.id.source != Source::Host;
        let mut strong = unit.host_symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak);
        unit.identifying_symbols().any(is_exported)
            || (is_host_side_elsewhere && strong.any(|symbol| is_exported(symbol.name)))
    }

    fn is_shared(&self) -> bool {
        read::identify(self.bytes) != FileKind::Object
    }

    fn names(&self, arena: &'a Arena) -> Vec<Vec<u8>> {
        if !self.bytes.starts_with(b"\x7fELF") || !self.is_shared() {
            return Vec::new();
        }
        let soname = read::shared_library(self.bytes, false, arena).ok().and_then(|library| library.soname);
        let name = soname.unwrap_or(self.origin.path().as_os_str().as_encoded_bytes());
        name.rsplit(|&byte| byte == b'/').take(1).map(<[u8]>::to_vec).collect()
    }

    fn finding(&self, member: &Member<'_, 'a>, variable: &[u8]) -> Diagnostic {
        let library = &self.origin;
        let message = format!(
            "the program's kernels would get their own copy of `{}`, beside that in {library}",
            names::readable(variable)
        );
        let finding = Diagnostic::new(message).within(&member.unit.origin).note(format!(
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
fn registered_variables<'a>(member: &Member<'_, 'a>, kind: OffloadKind) -> impl Iterator<Item = &'a [u8]> {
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
