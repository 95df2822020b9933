//! Checks the inputs of a device link for faults that would show only as a wrong answer or a crash at run time.
//!
//! A *unit* is an object with its device code. A *member* is a piece of a unit's device code that one link takes. A
//! member is *pulled* if it was taken from a library only because other device code needs one of its symbols. An
//! *entry* is the record by which a host object registers a kernel or variable with the runtime.
//!
//! A *device link* links the device code of one language for one target, and that pair is its *variant*. A *plan* holds
//! the link's command and members. `check/mod.rs` calls these functions before the links run. To *refuse* is to return
//! an error or to add one to `findings`.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    Findings,
    reach::{LINK_POINTER_SUFFIX, Reachability, is_user_variable},
};
use crate::{
    backend::Variant,
    base::{Diagnostic, Error, OffloadKind, Result, Symbol, Vendor},
    format::{
        host::read::{self, FileKind, OffloadEntry},
        payload::names,
    },
    link::{
        members::DeviceMember,
        plan::DeviceLinkPlan,
        units::{
            overrides,
            unit::{Unit, UnitId, UnitSource},
        },
    },
};

/// Refuses a member that is a linked image and not relocatable code. A device linker would silently take nothing from
/// it.
pub(crate) fn refuse_linked_images(members: &[DeviceMember<'_, '_>]) -> Result<()> {
    let is_finished = |member: &&DeviceMember<'_, '_>| {
        matches!(read::identify(member.code.image.bytes), FileKind::SharedLibrary | FileKind::Executable)
    };
    let Some(member) = members.iter().find(is_finished) else { return Ok(()) };
    Err(Error::unsupported(format!(
        "its device code for {} is linked already, and cannot be linked again",
        member.code.image.target
    ))
    .within(&member.unit.origin)
    .help("pack relocatable code, or register the finished image with `fatlink wrap`"))
}

/// Refuses a definition that overrides a weak symbol in the links for some targets, but is missing from another link.
/// `loaded` are the units that the host linker loads.
pub(super) fn lost_overrides<'a>(plans: &[DeviceLinkPlan<'_, 'a>], loaded: &[Unit<'a>], findings: &mut Findings) {
    for DeviceLinkPlan { command, members, .. } in plans {
        let Variant { kind, target, .. } = &command.variant;
        let is_sibling = |variant: &Variant| variant.kind == *kind && variant.target.same_triple(target);
        let siblings = plans.iter().filter(|plan| is_sibling(&plan.command.variant));
        let pulled = siblings.flat_map(|plan| &plan.members.linked).filter(|member| member.pulled.is_some());
        let mut seen: HashSet<UnitId> = HashSet::default();
        let in_any_link: Vec<&Unit<'a>> =
            loaded.iter().chain(pulled.map(|member| member.unit)).filter(|unit| seen.insert(unit.id)).collect();

        // A loaded unit that has code for the target counts as linked, even if it was left out for adding nothing.
        let serving = loaded.iter().filter(|unit| unit.serves(target));
        let in_this_link: HashSet<UnitId> =
            serving.chain(members.linked.iter().map(|member| member.unit)).map(|unit| unit.id).collect();
        let lost = overrides::lost(&in_any_link, *kind, target, |unit| in_this_link.contains(&unit.id));
        findings.errors.extend(lost.map(|lost| lost.finding(target)));
    }
}

/// Refuses a pulled member with a variable that works only if it is registered.
///
/// Device code reaches a `__managed__` variable, or one that is `declare target link` in OpenMP, through a pointer that
/// registration fills in. An object that the host does not load registers nothing, so the pointer is never set.
pub(super) fn unregistered_pointers<'a>(variant: &Variant, members: &[DeviceMember<'_, 'a>], findings: &mut Findings) {
    let reach = LazyCell::new(|| Reachability::of(members, variant.kind));
    for (index, member) in members.iter().enumerate() {
        if member.pulled.is_none() || member.unit.id.source == UnitSource::Host {
            continue;
        }
        // Under unified shared memory every OpenMP variable is reached through a pointer, so only a pointer in use
        // counts.
        let is_used_pointer = |entry: &&OffloadEntry<'a>| match entry.kind {
            Some(OffloadKind::OpenMp) => {
                entry.name.ends_with(LINK_POINTER_SUFFIX) && reach.uses_definition(index, entry.name)
            }
            _ => entry.is_managed(),
        };
        let Some(entry) = member.unit.entries.iter().find(is_used_pointer) else { continue };
        let message = format!(
            "only device code needs this member, so its variable `{}` would never be registered",
            names::readable(entry.name.strip_suffix(LINK_POINTER_SUFFIX).unwrap_or(entry.name))
        );
        let cure = format!("link its host side too, with -Wl,-u,{}", entry.symbol.as_bstr());
        let finding = Diagnostic::new(message).within(&member.unit.origin).help(cure);
        if !findings.errors.contains(&finding) {
            findings.errors.push(finding);
        }
    }
}

/// Refuses AMD code that uses a weak, hidden variable which no member defines.
///
/// The address of an undefined weak variable should be null. But AMD's code finds a hidden variable by adding an offset
/// to its own address, and for an undefined variable that gives the start of the image.
pub(super) fn undefined_weak_variables<'a>(
    variant: &Variant,
    members: &[DeviceMember<'_, 'a>],
    findings: &mut Findings,
) {
    if variant.target.vendor() != Vendor::Amd {
        return;
    }
    let symbols = || members.iter().flat_map(|member| &member.symbols);
    let defined: LazyCell<HashSet<&[u8]>, _> =
        LazyCell::new(|| symbols().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).collect());
    let is_undefined_weak_variable = |symbol: &&Symbol<'a>| {
        let is_weak_reference = symbol.weak && !symbol.is_defined();
        is_weak_reference
            && symbol.hidden
            && !symbol.function
            && is_user_variable(symbol.name)
            && !defined.contains(symbol.name)
    };
    let reach = LazyCell::new(|| Reachability::of(members, variant.kind));
    for (index, member) in members.iter().enumerate() {
        let is_used = |symbol: &&Symbol<'a>| reach.undefined_names(index).any(|name| name == symbol.name);
        let Some(symbol) = member.symbols.iter().filter(is_undefined_weak_variable).find(is_used) else { continue };
        let message = format!(
            "nothing defines the weak variable `{}` for {variant}, and its address would not be null there",
            names::readable(symbol.name)
        );
        let cure = "define it, if need be as a weak default with a value that tells it from an override";
        findings.errors.push(Diagnostic::new(message).within(&member.unit.origin).help(cure));
    }
}
