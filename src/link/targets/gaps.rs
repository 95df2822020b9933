//! Finds what an image for a target would lack because some object was not compiled for that target. Such a lack is
//! called a *gap*.
//!
//! A *unit* is the device code of one object. For a given target, a unit is *present* if it has code that can be linked
//! for the target, and *absent* if it has none.
//!
//! An *image* is the linked device code of one language (`kind`) for one target. The host *registers* each kernel and
//! device variable with the runtime, which then looks it up in the image. `defaults.rs` and `targets/mod.rs` call
//! [`first`] to decide whether a target can be linked, and what to tell the user.

use std::collections::BTreeSet;

use foldhash::HashSet;

use crate::{
    base::{Diagnostic, OffloadKind, Symbol, Target, text},
    format::payload::names,
    link::units::{
        overrides::{self, LostOverride},
        unit::{Unit, UnitSource},
    },
};

/// A gap: the reason why an image is incomplete without one absent unit.
pub(super) enum MissingCode<'u, 'a> {
    /// The host registers a kernel or a variable of the unit. The name is `None` if the object's own constructor does
    /// the registering, as in nvcc's objects, since then no list of names exists.
    Registered(&'u Unit<'a>, Option<&'a [u8]>),
    /// The unit overrides a weak definition, which would take effect in its place.
    Override(LostOverride<'u, 'a>),
    /// A present unit needs this symbol, which the absent unit defines. A library may still supply the symbol.
    Needed(&'u Unit<'a>, &'a [u8]),
}

/// The first gap that an image for `target` would have, or `None` if the image would be complete.
pub(super) fn first<'u, 'a>(units: &'u [Unit<'a>], kind: OffloadKind, target: &Target) -> Option<MissingCode<'u, 'a>> {
    let of_kind: Vec<&Unit<'a>> = units.iter().filter(|unit| unit.has_code_of(kind)).collect();
    let (present, absent): (Vec<&Unit<'a>>, Vec<&Unit<'a>>) = of_kind.iter().partition(|unit| unit.serves(target));
    if absent.is_empty() {
        return None;
    }
    let lost_override =
        || overrides::lost(&of_kind, kind, target, |unit| unit.serves(target) || unit.id.source != UnitSource::Host);
    registered(&present, &absent, kind)
        .or_else(|| lost_override().map(MissingCode::Override))
        .or_else(|| needed(&present, &absent, kind))
}

/// The first absent unit that registers a kernel or variable which no present unit has.
fn registered<'u, 'a>(
    present: &[&Unit<'a>],
    absent: &[&'u Unit<'a>],
    kind: OffloadKind,
) -> Option<MissingCode<'u, 'a>> {
    // The kernel of a template may be in several objects, and then one present copy is enough.
    let supplied: HashSet<&[u8]> =
        present.iter().flat_map(|unit| unit.entries_of(kind)).map(|entry| entry.name).collect();
    absent.iter().filter(|unit| unit.registers(kind)).find_map(|&unit| {
        let lost = unit.entries_of(kind).map(|entry| entry.name).find(|name| !supplied.contains(name));
        (lost.is_some() || unit.registers_itself()).then_some(MissingCode::Registered(unit, lost))
    })
}

/// The first absent unit that defines a symbol which the present units need and do not define.
fn needed<'u, 'a>(present: &[&Unit<'a>], absent: &[&'u Unit<'a>], kind: OffloadKind) -> Option<MissingCode<'u, 'a>> {
    let symbols: Vec<Symbol<'a>> = present.iter().flat_map(|unit| unit.symbols_on_any_target(kind)).collect();
    let mut missing: HashSet<&[u8]> =
        symbols.iter().filter(|symbol| symbol.is_needed()).map(|symbol| symbol.name).collect();
    for symbol in symbols.iter().filter(|symbol| symbol.is_defined()) {
        missing.remove(symbol.name);
    }
    absent.iter().filter(|unit| unit.id.source == UnitSource::Host).find_map(|&unit| {
        let mut offered = unit.symbols_on_any_target(kind).into_iter();
        offered
            .find(|symbol| symbol.is_defined() && missing.contains(symbol.name))
            .map(|symbol| MissingCode::Needed(unit, symbol.name))
    })
}

/// Whether the unit's device code holds only what the compiler puts there for a source with nothing but host code.
pub(super) fn is_blank(unit: &Unit<'_>, kind: OffloadKind) -> bool {
    let is_the_users = |symbol: &Symbol<'_>| symbol.is_defined() && !symbol.weak && !symbol.name.starts_with(b"__");
    !unit.registers(kind) && !unit.symbols_on_any_target(kind).iter().any(is_the_users)
}

impl<'u, 'a> MissingCode<'u, 'a> {
    /// The absent unit.
    pub(super) fn unit(&self) -> &'u Unit<'a> {
        match self {
            Self::Registered(unit, _) | Self::Needed(unit, _) => unit,
            Self::Override(lost) => lost.unit,
        }
    }

    /// The error for a target that is linked in spite of this gap. Only a missing kernel or variable is reported here,
    /// since later stages judge the other gaps better.
    pub(super) fn error(&self, target: &Target) -> Option<Diagnostic> {
        let Self::Registered(unit, name) = self else { return None };
        let lost =
            name.map_or_else(|| "its kernels or variables".to_owned(), |name| format!("`{}`", names::readable(name)));
        let compiled_for = text::join(unit.code.iter().map(|code| &code.image.target).collect::<BTreeSet<_>>(), ", ");
        let error = Diagnostic::new(format!("has no device code for {target}, whose image would lack {lost}"))
            .within(&unit.origin)
            .note(format!("other objects were compiled for {target}, and this one for {compiled_for} only"))
            .help(format!("compile it with {}, or link with --no-offload={target}", unit.compile_flag(target)))
            .help(
                "if the program never uses it on that GPU, name all its GPUs on the link line with -Wl,--offload-arch=",
            );
        Some(error)
    }

    /// The warning for a target that is left out because of the gap.
    pub(super) fn warning(&self, target: &Target) -> Diagnostic {
        let unit = self.unit();
        let needed = match self {
            Self::Needed(_, symbol) => format!(", and other objects need its `{}`", text::demangle(symbol)),
            _ => String::new(),
        };
        Diagnostic::new(format!("has no device code for {target}{needed}, so the program gets no image for that GPU"))
            .within(&unit.origin)
            .help(format!("compile it with {}, or link with --no-offload={target}", unit.compile_flag(target)))
    }
}
