//! What an image for some target would lack, because an object was not compiled for that target.

use foldhash::HashSet;

use crate::{
    base::{Diagnostic, OffloadKind, Symbol, Target, text},
    format::payload::names,
    link::{
        check::overrides::{self, LostOverride},
        units::unit::{Unit, UnitSource},
    },
};

pub(super) enum MissingCode<'u, 'a> {
    /// The host registers a kernel or a variable of the unit. Its name is known unless a constructor registers it.
    Registered(&'u Unit<'a>, Option<&'a [u8]>),
    Override(LostOverride<'u, 'a>),
    /// Another unit needs this symbol of the unit. A library may still supply it.
    Needed(&'u Unit<'a>, &'a [u8]),
}

/// The first reason, if any, why an image for `target` would be incomplete.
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

fn registered<'u, 'a>(
    present: &[&Unit<'a>],
    absent: &[&'u Unit<'a>],
    kind: OffloadKind,
) -> Option<MissingCode<'u, 'a>> {
    // A template's kernel may be in several objects.
    let supplied: HashSet<&[u8]> =
        present.iter().flat_map(|unit| unit.entries_of(kind)).map(|entry| entry.name).collect();
    absent.iter().filter(|unit| unit.registers(kind)).find_map(|&unit| {
        let lost = unit.entries_of(kind).map(|entry| entry.name).find(|name| !supplied.contains(name));
        (lost.is_some() || unit.registers_itself()).then_some(MissingCode::Registered(unit, lost))
    })
}

fn needed<'u, 'a>(present: &[&Unit<'a>], absent: &[&'u Unit<'a>], kind: OffloadKind) -> Option<MissingCode<'u, 'a>> {
    let symbols: Vec<Symbol<'a>> = present.iter().flat_map(|unit| unit.symbols_on_any_target(kind)).collect();
    let mut missing: HashSet<&[u8]> =
        symbols.iter().filter(|symbol| symbol.is_needed()).map(|symbol| symbol.name).collect();
    for symbol in symbols.iter().filter(|symbol| symbol.is_defined()) {
        missing.remove(symbol.name);
    }
    absent.iter().filter(|unit| unit.id.source == UnitSource::Host).find_map(|&unit| {
        let mut own = unit.symbols_on_any_target(kind).into_iter();
        own.find(|symbol| symbol.is_defined() && missing.contains(symbol.name))
            .map(|symbol| MissingCode::Needed(unit, symbol.name))
    })
}

/// Whether the unit's device code holds only what the compiler puts there for a source with nothing but host code.
pub(super) fn is_blank(unit: &Unit<'_>, kind: OffloadKind) -> bool {
    let is_the_users = |symbol: &Symbol<'_>| symbol.is_defined() && !symbol.weak && !symbol.name.starts_with(b"__");
    !unit.registers(kind) && !unit.symbols_on_any_target(kind).iter().any(is_the_users)
}

impl<'u, 'a> MissingCode<'u, 'a> {
    pub(super) fn unit(&self) -> &'u Unit<'a> {
        match self {
            Self::Registered(unit, _) | Self::Needed(unit, _) => unit,
            Self::Override(lost) => lost.unit,
        }
    }

    /// The error for a target that is linked in spite of the gap, unless a later stage can tell better.
    pub(super) fn error(&self, target: &Target) -> Option<Diagnostic> {
        let Self::Registered(unit, name) = self else { return None };
        let lost =
            name.map_or_else(|| "its kernels or variables".to_owned(), |name| format!("`{}`", names::readable(name)));
        let has = text::join(
            unit.code.iter().map(|code| &code.image.target).collect::<std::collections::BTreeSet<_>>(),
            ", ",
        );
        let error = Diagnostic::new(format!("has no device code for {target}, whose image would lack {lost}"))
            .within(&unit.origin)
            .note(format!("other objects were compiled for {target}, and this one for {has} only"))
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
