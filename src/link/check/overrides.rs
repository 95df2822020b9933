//! A definition that replaces a weak one must do so on every GPU.

use crate::{
    base::{Diagnostic, OffloadKind, Prevailing, Strength, Symbol, Target, text},
    format::bitcode::{Bitcode, Linkage},
    link::units::unit::Unit,
};

/// A definition that prevails where its unit is linked, and that the link for one target lacks.
pub(in crate::link) struct LostOverride<'u, 'a> {
    pub(in crate::link) unit: &'u Unit<'a>,
    /// The weak definition or the weak reference that the link has in its place, and the unit that has that.
    weak: (Symbol<'a>, &'u Unit<'a>),
}

/// The first override that a link for `target` loses. `units` are those of any target's link, in their order, and
/// `is_linked` tells which of them this one has.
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
    let (mut in_all, mut in_link) = (Prevailing::default(), Prevailing::default());
    let mut weak_symbols = Vec::new();
    for &unit in &units {
        let is_linked = is_linked(unit);
        for symbol in symbols_for(unit, kind, target) {
            in_all.add(&symbol, (unit, is_linked));
            if is_linked {
                in_link.add(&symbol, ());
            }
            if is_linked && symbol.weak {
                weak_symbols.push((symbol, unit));
            }
        }
    }
    weak_symbols.into_iter().find_map(|(symbol, owner)| {
        let ((unit, is_linked), strength) = in_all.get(symbol.name)?;
        let in_link = in_link.get(symbol.name).map(|((), strength)| strength);
        // A library may have one member for each GPU, with the same weak definitions in all.
        let compete = || unit.code.iter().any(|code| owner.serves(&code.image.target));
        let differs = match (strength, in_link) {
            (_, None) | (Strength::Strong | Strength::Common, Some(Strength::Weak)) => true,
            (Strength::Weak, Some(Strength::Weak)) => {
                !is_linked && compete() && may_differ_from_its_namesakes(unit, symbol.name)
            }
            _ => false,
        };
        (differs && !is_linked).then_some(LostOverride { unit, weak: (symbol, owner) })
    })
}

/// The unit's symbols on the target, or on all its targets if it lacks that one.
fn symbols_for<'a>(unit: &Unit<'a>, kind: OffloadKind, target: &Target) -> Vec<Symbol<'a>> {
    if !unit.serves(target) {
        return unit.symbols_on_any_target(kind);
    }
    let images = unit.code_for(target, |code| code.kind == Some(kind)).unwrap_or_default();
    images.into_iter().flat_map(|(code, _)| unit.likely_symbols(code).unwrap_or_default()).collect()
}

/// Whether the definition is weak by the user's wish. All copies of an inline function or a template are the same, and
/// only bitcode tells the two cases apart.
fn may_differ_from_its_namesakes(unit: &Unit<'_>, name: &[u8]) -> bool {
    let files = unit.code.iter().filter_map(|code| Bitcode::parse(code.image.bytes).ok());
    let is_replaceable = |file: Bitcode<'_>| {
        let mut globals = file.modules().flatten().flat_map(|module| module.globals);
        globals.any(|global| global.name == name && global.linkage == Linkage::Weak)
    };
    // Compilers and their headers put a few such definitions, with reserved names, in every unit.
    !name.starts_with(b"__") && files.into_iter().any(is_replaceable)
}

impl LostOverride<'_, '_> {
    pub(in crate::link) fn finding(&self, target: &Target) -> Diagnostic {
        let (symbol, owner) = &self.weak;
        let name = text::demangle(symbol.name);
        let consequence = if symbol.is_defined() {
            format!("which would therefore take the weak `{name}` of {}", owner.origin)
        } else {
            format!("where the weak reference of {} to `{name}` would therefore be null", owner.origin)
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
