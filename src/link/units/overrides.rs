//! Checks that a definition which overrides a weak symbol does so on every GPU.
//!
//! Each target has a device link of its own, and the overriding object may be missing from one of them. No linker
//! complains then: it takes the weak default, or makes a weak reference null, and the program behaves differently on
//! that GPU. A *unit* is an object with its device code.
//!
//! A *device link* links the device code of one language (`kind`) for one target. A unit *serves* a target if it has
//! code that can be linked for it. A definition *prevails* if a linker would choose it among all of its name. Callers
//! ask [`lost`] about one target, and turn the answer into an error with [`LostOverride::finding`].

use crate::{
    base::{Diagnostic, OffloadKind, Prevailing, Strength, Symbol, Target, text},
    format::bitcode::{Bitcode, Linkage},
    link::units::unit::Unit,
};

/// A definition that prevails where its unit is linked, and that the link for one target lacks.
pub(in crate::link) struct LostOverride<'u, 'a> {
    /// The unit that has the overriding definition.
    pub(in crate::link) unit: &'u Unit<'a>,
    /// The weak definition or weak reference that the link has in place of the override.
    weak_symbol: Symbol<'a>,
    /// The unit that has `weak_symbol`.
    weak_owner: &'u Unit<'a>,
}

/// Finds the first override that the link for `target` loses.
///
/// `units` are the units that the link for any target takes, in link order. `is_linked` tells whether the link for
/// `target` takes a unit.
pub(in crate::link) fn lost<'u, 'a>(
    units: &[&'u Unit<'a>],
    kind: OffloadKind,
    target: &Target,
    is_linked: impl Fn(&Unit<'a>) -> bool,
) -> Option<LostOverride<'u, 'a>> {
    let units: Vec<&Unit<'a>> = units.iter().copied().filter(|unit| unit.has_code_of(kind)).collect();
    if units.iter().all(|unit| is_linked(unit)) {
        return None;
    }
    let mut in_all_units = Prevailing::default();
    let mut in_link = Prevailing::default();
    let mut weak_symbols = Vec::new();
    for &unit in &units {
        let is_linked = is_linked(unit);
        for symbol in symbols_for(unit, kind, target) {
            in_all_units.add(&symbol, (unit, is_linked));
            if is_linked {
                in_link.add(&symbol, ());
            }
            if is_linked && symbol.weak {
                weak_symbols.push((symbol, unit));
            }
        }
    }
    weak_symbols.into_iter().find_map(|(weak_symbol, weak_owner)| {
        let ((unit, is_linked), best_strength) = in_all_units.get(weak_symbol.name)?;
        if is_linked {
            return None;
        }
        let linked_strength = in_link.get(weak_symbol.name).map(|((), strength)| strength);
        let is_lost = match (best_strength, linked_strength) {
            // The link has no definition, so the weak reference would be null.
            (_, None) => true,
            // The link would take a weak default in place of the override.
            (Strength::Strong | Strength::Common, Some(Strength::Weak)) => true,
            // The link would take a later weak definition in place of the first. A library may have one member for
            // each GPU, with the same weak definitions in all, so two units compete only if they have a target in
            // common.
            (Strength::Weak, Some(Strength::Weak)) => {
                let share_a_target = unit.code.iter().any(|code| weak_owner.serves(&code.image.target));
                share_a_target && is_explicitly_weak(unit, weak_symbol.name)
            }
            // The link has an override of its own.
            (_, Some(Strength::Strong | Strength::Common)) => false,
        };
        is_lost.then_some(LostOverride { unit, weak_symbol, weak_owner })
    })
}

/// Returns the unit's device symbols for the target, or for all its targets if it has no code for that one.
fn symbols_for<'a>(unit: &Unit<'a>, kind: OffloadKind, target: &Target) -> Vec<Symbol<'a>> {
    if !unit.serves(target) {
        return unit.symbols_on_any_target(kind);
    }
    let images = unit.code_for(target, |code| code.kind == Some(kind)).unwrap_or_default();
    images.into_iter().flat_map(|(code, _)| unit.likely_symbols(code).unwrap_or_default()).collect()
}

/// Whether the user has declared the definition weak, so that it may differ from other definitions of the name.
///
/// Inline functions and templates are weak too, but all their copies are the same. Only bitcode tells the two cases
/// apart.
fn is_explicitly_weak(unit: &Unit<'_>, name: &[u8]) -> bool {
    let files = unit.code.iter().filter_map(|code| Bitcode::parse(code.image.bytes).ok());
    let has_weak_linkage = |file: Bitcode<'_>| {
        let mut globals = file.modules().flatten().flat_map(|module| module.globals);
        globals.any(|global| global.name == name && global.linkage == Linkage::Weak)
    };
    // Compilers and their headers put a few weak definitions, with reserved names, in every unit.
    !name.starts_with(b"__") && files.into_iter().any(has_weak_linkage)
}

impl LostOverride<'_, '_> {
    /// Words the error for the link for `target`.
    pub(in crate::link) fn finding(&self, target: &Target) -> Diagnostic {
        let Self { weak_symbol, weak_owner, .. } = self;
        let name = text::demangle(weak_symbol.name);
        let consequence = if weak_symbol.is_defined() {
            format!("which would therefore take the weak `{name}` of {}", weak_owner.origin)
        } else {
            format!("where the weak reference of {} to `{name}` would therefore be null", weak_owner.origin)
        };
        if self.unit.serves(target) {
            return Diagnostic::new(format!("other targets need this member, but not {target}, {consequence}"))
                .within(&self.unit.origin)
                .help("name its object on the line, so that it is linked for every target");
        }
        Diagnostic::new(format!("has no device code for {target}, {consequence}"))
            .within(&self.unit.origin)
            .help(format!("compile it with {}, or link with --no-offload={target}", self.unit.compile_flag(target)))
    }
}
