//! The targets that a program is linked for unless `--offload` says otherwise. The rules look at sets only, so the order
//! of the inputs cannot matter.

use std::collections::BTreeSet;

use super::gaps::{self, MissingCode};
use crate::{
    base::{ImageFormat, OffloadKind, Target, target::Suffix},
    link::units::unit::Unit,
};

/// The targets of one language.
#[derive(Default)]
pub(super) struct Defaults<'u, 'a> {
    pub(super) targets: Vec<Target>,
    /// Those that follow from GPUs that the build has named, each with that GPU.
    pub(super) named: Vec<(Target, Target)>,
    /// GPUs that some of the code is for, and that get no image because it would be incomplete.
    pub(super) left_out: Vec<(Target, MissingCode<'u, 'a>)>,
}

/// The units of a program, as one language sees them.
struct LanguageUnits<'u, 'a> {
    all: &'u [Unit<'a>],
    kind: OffloadKind,
    /// Every target that some unit was compiled for.
    compiled: BTreeSet<&'u Target>,
}

/// `named` are the GPUs that the build names. They replace the targets of their vendor, if the code can serve any of them.
pub(super) fn of<'u, 'a>(units: &'u [Unit<'a>], kind: OffloadKind, named: &[Target]) -> Defaults<'u, 'a> {
    let code =
        LanguageUnits { all: units, kind, compiled: units.iter().flat_map(|unit| targets_of(unit, kind)).collect() };
    let mut defaults = code.unnamed();

    let leading = code.leading_units();
    for gpu in named {
        let targets = code.resolve([gpu]).into_iter().filter(|target| leading.iter().any(|unit| unit.serves(target)));
        defaults.named.extend(targets.map(|target| (target, gpu.clone())));
    }
    let is_decided = |target: &Target| defaults.named.iter().any(|(named, _)| named.same_triple(target));
    defaults.left_out.retain(|(target, _)| !is_decided(target));
    defaults.targets.retain(|target| !is_decided(target));
    defaults.targets.extend(defaults.named.iter().map(|(target, _)| target.clone()).collect::<BTreeSet<_>>());
    defaults
}

impl<'u, 'a> LanguageUnits<'u, 'a> {
    fn units(&self, picks: impl Fn(&Unit<'a>) -> bool) -> Vec<&'u Unit<'a>> {
        self.all.iter().filter(|unit| unit.has_code_of(self.kind) && picks(unit)).collect()
    }

    /// The units with kernels, or else all. An image that none of them can serve would be of no use.
    fn leading_units(&self) -> Vec<&'u Unit<'a>> {
        let with_kernels = self.units(|unit| unit.has_kernels(self.kind));
        if with_kernels.is_empty() { self.units(|_| true) } else { with_kernels }
    }

    fn unnamed(&self) -> Defaults<'u, 'a> {
        // The program's own kernels must run on all their GPUs. A library is often built for every GPU there is.
        let own_kernels = self.units(|unit| is_own(unit) && unit.has_kernels(self.kind));
        if !own_kernels.is_empty() {
            return Defaults { targets: self.targets_of_all(&own_kernels), ..Defaults::default() };
        }

        // The program may bring only a callback or a hook for a library's kernels.
        let own_code = self.units(|unit| is_own(unit) && !gaps::is_blank(unit, self.kind));
        let for_own_code = self.only_complete(self.targets_of_all(&own_code));
        if !for_own_code.targets.is_empty() {
            return for_own_code;
        }

        // Such a callback may lie in a library too, and be built for a GPU that the kernels serve without naming it.
        let of_kernels = self.targets_of_all(&self.leading_units());
        let mut defaults = self.only_complete(of_kernels.clone());
        let lacking: Vec<&Unit<'a>> = defaults.left_out.iter().map(|(_, gap)| gap.unit()).collect();
        for target in self.only_complete(self.targets_of_all(&lacking)).targets {
            if !defaults.targets.iter().any(|chosen| chosen.fits(&target)) {
                defaults.targets.push(target);
            }
        }
        if defaults.targets.is_empty() { Defaults { targets: of_kernels, ..Defaults::default() } } else { defaults }
    }

    fn only_complete(&self, candidates: Vec<Target>) -> Defaults<'u, 'a> {
        let mut defaults = Defaults::default();
        for target in candidates {
            match gaps::first(self.all, self.kind, &target) {
                Some(gap) => defaults.left_out.push((target, gap)),
                None => defaults.targets.push(target),
            }
        }
        defaults
    }

    fn targets_of_all(&self, units: &[&'u Unit<'a>]) -> Vec<Target> {
        self.resolve(units.iter().flat_map(|unit| targets_of(unit, self.kind)).collect::<BTreeSet<_>>())
    }

    /// The targets that stand for these once the other inputs have had their say: with the features that those need, and
    /// narrowed down where only a narrower target has everything.
    fn resolve<'t>(&self, wanted: impl IntoIterator<Item = &'t Target>) -> Vec<Target> {
        let refined = |target: &Target| refinements(target, &self.compiled);
        let is_complete = |target: &Target| gaps::first(self.all, self.kind, target).is_none();
        let mut resolved: BTreeSet<Target> = BTreeSet::new();
        for target in wanted.into_iter().flat_map(refined).collect::<BTreeSet<Target>>() {
            let narrower = self.compiled.iter().flat_map(|other| refined(other));
            let mut narrower: Vec<Target> =
                narrower.filter(|other| *other != target && stands_for(&target, other)).collect();
            if !narrower.is_empty() && is_complete(&target) {
                narrower.clear();
            }
            narrower.retain(is_complete);
            resolved.extend(if narrower.is_empty() { vec![target] } else { narrower });
        }
        let mut targets: Vec<Target> = Vec::new();
        for target in resolved {
            // One CPU has several spellings of its triple.
            if !targets.iter().any(|known| known.same_triple(&target) && known.arch() == target.arch()) {
                targets.push(target);
            }
        }
        targets
    }
}

/// Whether the unit is an object by itself, and no member of a library.
fn is_own(unit: &Unit<'_>) -> bool {
    unit.origin.member().is_none()
}

fn targets_of<'u>(unit: &'u Unit<'_>, kind: OffloadKind) -> impl Iterator<Item = &'u Target> {
    // nvcc adds PTX beside its cubins for the sake of later GPUs; that is no request for another link.
    let only_ptx = unit.code.iter().all(|code| code.image.format() == ImageFormat::Ptx);
    // Nor is LTO-IR beside a cubin for the same or a later GPU.
    let cubins = unit.code.iter().filter(|code| code.image.format() == ImageFormat::Cubin);
    let newest = cubins.filter_map(|code| code.image.target.sm()).map(|sm| sm.number).max();
    let own = unit.code.iter().filter(move |code| {
        code.kind == Some(kind) && (!code.is_lto_ir || code.image.target.sm().map(|sm| sm.number) > newest)
    });
    own.filter(move |code| only_ptx || code.image.format() != ImageFormat::Ptx).map(|code| &code.image.target)
}

/// The most specific targets that `target` becomes when the other inputs add their needs: `gfx90a` beside
/// `gfx90a:xnack+` and `gfx90a:sramecc+` is `gfx90a:sramecc+:xnack+`.
fn refinements(target: &Target, others: &BTreeSet<&Target>) -> Vec<Target> {
    let narrower: BTreeSet<Target> =
        others.iter().filter_map(|other| target.with_features_of(other)).filter(|both| both != target).collect();
    if narrower.is_empty() {
        return vec![target.clone()];
    }
    narrower.iter().flat_map(|both| refinements(both, others)).collect()
}

/// Whether code for `wide` was built to be used on `narrow`, rather than merely running there as sm_80 does on sm_86.
fn stands_for(wide: &Target, narrow: &Target) -> bool {
    wide.fits(narrow)
        && wide
            .sm()
            .zip(narrow.sm())
            .is_none_or(|(wide, narrow)| wide.suffix == Suffix::Family || wide.number == narrow.number)
}

#[cfg(test)]
mod tests {
    use super::*;
    fn linked(objects: &[&str]) -> String {
        let mut units: Vec<_> = objects.iter().map(|arches| Unit::sample("x.o", arches, "")).collect();
        let forward = of(&units, OffloadKind::Hip, &[]).targets;
        units.reverse();
        assert_eq!(forward, of(&units, OffloadKind::Hip, &[]).targets);
        crate::base::text::join(forward, " ")
    }

    #[test]
    fn features_add_up() {
        assert_eq!(linked(&["gfx90a", "gfx90a:xnack+"]), "gfx90a:xnack+");
        assert_eq!(linked(&["gfx90a:sramecc+", "gfx90a:xnack+"]), "gfx90a:sramecc+:xnack+");
        assert_eq!(linked(&["gfx90a gfx942", "gfx90a:xnack+ gfx90a:xnack-"]), "gfx90a:xnack+ gfx90a:xnack- gfx942");
        assert_eq!(linked(&["gfx900", "gfx9-generic:xnack-"]), "gfx900:xnack-");
    }

    #[test]
    fn wide_code_joins_the_narrow_image() {
        assert_eq!(linked(&["gfx900 gfx906", "gfx9-generic"]), "gfx900 gfx906");
        assert_eq!(linked(&["sm_90", "sm_90a"]), "sm_90a");
        assert_eq!(linked(&["sm_100f", "sm_103"]), "sm_103");
    }

    #[test]
    fn a_target_that_was_asked_for_stays() {
        assert_eq!(linked(&["gfx9-generic gfx900", "gfx9-generic"]), "gfx9-generic gfx900");
        assert_eq!(linked(&["sm_90 sm_90a", "sm_90"]), "sm_90 sm_90a");
        assert_eq!(linked(&["sm_80", "sm_86"]), "sm_80 sm_86");
    }
}
