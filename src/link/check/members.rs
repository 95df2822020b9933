//! Faults in what was picked for one device link, which would show only as a wrong answer or a crash.

use std::cell::LazyCell;

use bstr::ByteSlice;
use foldhash::HashSet;

use super::{
    Findings, overrides,
    reach::{LINK_POINTER_SUFFIX, Reachability, is_the_users},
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
        units::unit::{Unit, UnitId, UnitSource},
    },
};

/// The bits of a CUDA or HIP entry's flags that tell its type, and the type of a managed variable.
const ENTRY_TYPE: u32 = 7;
const MANAGED: u32 = 1;

/// A device linker takes nothing from an image that is linked already, and says nothing either.
pub(crate) fn refuse_finished(members: &[DeviceMember<'_, '_>]) -> Result<()> {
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

/// Refuses an override that some targets take and others do not.
pub(super) fn lost_overrides<'a>(plans: &[DeviceLinkPlan<'_, 'a>], loaded: &[Unit<'a>], findings: &mut Findings) {
    for DeviceLinkPlan { command, members, .. } in plans {
        let Variant { kind, target, .. } = &command.variant;
        let siblings = plans
            .iter()
            .filter(|other| other.command.variant.kind == *kind && other.command.variant.target.same_triple(target));
        let pulled = siblings.flat_map(|other| &other.members.linked).filter(|member| member.pulled.is_some());
        let mut known: HashSet<UnitId> = HashSet::default();
        let units: Vec<&Unit<'a>> =
            loaded.iter().chain(pulled.map(|member| member.unit)).filter(|unit| known.insert(unit.id)).collect();

        // A loaded unit that gives the image nothing is no member, and yet lacks nothing.
        let serving = loaded.iter().filter(|unit| unit.serves(target));
        let linked: HashSet<UnitId> =
            serving.chain(members.linked.iter().map(|member| member.unit)).map(|unit| unit.id).collect();
        let lost = overrides::lost(&units, *kind, target, |unit| linked.contains(&unit.id));
        findings.errors.extend(lost.map(|lost| lost.finding(target)));
    }
}

/// Device code reaches some variables through a pointer that registration fills in. Only the host's objects register.
pub(super) fn unregistered_pointers<'a>(variant: &Variant, members: &[DeviceMember<'_, 'a>], findings: &mut Findings) {
    let reach = LazyCell::new(|| Reachability::of(members, variant.kind));
    for (index, member) in members.iter().enumerate() {
        if member.pulled.is_none() || member.unit.id.source == UnitSource::Host {
            continue;
        }
        // Under unified shared memory every OpenMP variable has such a pointer, whether the device uses it or not.
        let is_used_pointer = |entry: &&OffloadEntry<'a>| match entry.kind {
            Some(OffloadKind::OpenMp) => entry.name.ends_with(LINK_POINTER_SUFFIX) && reach.has(index, entry.name),
            _ => entry.flags & ENTRY_TYPE == MANAGED,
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

/// AMD's code adds the distance to a hidden variable to its own address. If nothing defines the variable, that gives the
/// start of the image, and not null.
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
    let is_suspect = |symbol: &&Symbol<'a>| {
        let is_weak_reference = symbol.weak && !symbol.is_defined();
        is_weak_reference
            && symbol.hidden
            && !symbol.function
            && is_the_users(symbol.name)
            && !defined.contains(symbol.name)
    };
    let reach = LazyCell::new(|| Reachability::of(members, variant.kind));
    for (index, member) in members.iter().enumerate() {
        let is_used = |symbol: &&Symbol<'a>| reach.undefined(index).any(|name| name == symbol.name);
        let Some(symbol) = member.symbols.iter().filter(is_suspect).find(is_used) else { continue };
        let message = format!(
            "nothing defines the weak variable `{}` for {variant}, and its address would not be null there",
            names::readable(symbol.name)
        );
        let cure = "define it, if need be as a weak default with a value that tells it from an override";
        findings.errors.push(Diagnostic::new(message).within(&member.unit.origin).help(cure));
    }
}
