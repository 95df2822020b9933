//! Works out the targets that a program is linked for unless `--offload` says otherwise.
//!
//! The targets follow from what the program's *units* (the device code of its objects) were compiled for. A target is
//! *complete* if its image would lack nothing that the program needs, and `gaps.rs` decides that. One target is
//! *narrower* than another if it suits fewer GPUs, as `gfx90a:xnack+` does beside `gfx90a`. The rules look only at
//! sets, so the order of the inputs cannot matter.
//!
//! An *image* is device code for one GPU, and a `kind` is a language: OpenMP, CUDA or HIP. A unit *serves* a target if
//! it has code that can be linked for it, and a *gap* is what an incomplete image lacks. The build *names* a GPU with
//! an option such as `--offload-arch` on the link. `targets/mod.rs` calls [`of`] once for each language.

use std::collections::BTreeSet;

use super::gaps::{self, MissingCode};
use crate::{
    base::{ImageFormat, OffloadKind, Target, target::Suffix},
    link::units::unit::{DeviceCode, Unit},
};

/// The default targets of one language.
#[derive(Default)]
pub(super) struct Defaults<'u, 'a> {
    pub(super) targets: Vec<Target>,
    /// The targets that follow from GPUs which the build names, each paired with its GPU.
    pub(super) named: Vec<(Target, Target)>,
    /// The targets that some code was compiled for but that get no image, each with what the image would lack.
    pub(super) left_out: Vec<(Target, MissingCode<'u, 'a>)>,
}

/// The units of a program, as one language sees them.
struct LanguageUnits<'u, 'a> {
    /// All units of the program, in any language.
    all: &'u [Unit<'a>],
    kind: OffloadKind,
    /// Every target that some unit was compiled for.
    compiled: BTreeSet<&'u Target>,
}

/// The default targets of language `kind`. `named` holds the GPUs that the build names. If the code can serve any of a
/// vendor's named GPUs, those replace the vendor's other targets.
pub(super) fn of<'u, 'a>(units: &'u [Unit<'a>], kind: OffloadKind, named: &[Target]) -> Defaults<'u, 'a> {
    let code =
        LanguageUnits { all: units, kind, compiled: units.iter().flat_map(|unit| targets_of(unit, kind)).collect() };
    let mut defaults = code.without_named_gpus();

    let deciding = code.deciding_units();
    for gpu in named {
        let targets = code.resolve([gpu]).into_iter().filter(|target| deciding.iter().any(|unit| unit.serves(target)));
        defaults.named.extend(targets.map(|target| (target, gpu.clone())));
    }
    let is_decided = |target: &Target| defaults.named.iter().any(|(named, _)| named.same_triple(target));
    defaults.left_out.retain(|(target, _)| !is_decided(target));
    defaults.targets.retain(|target| !is_decided(target));
    defaults.targets.extend(defaults.named.iter().map(|(target, _)| target.clone()).collect::<BTreeSet<_>>());
    defaults
}

impl<'u, 'a> LanguageUnits<'u, 'a> {
    /// The units with code in this language that `picks` accepts.
    fn units(&self, picks: impl Fn(&Unit<'a>) -> bool) -> Vec<&'u Unit<'a>> {
        self.all.iter().filter(|unit| unit.has_code_of(self.kind) && picks(unit)).collect()
    }

    /// The units that decide whether an image is of any use: those with kernels, or all if none has kernels.
    fn deciding_units(&self) -> Vec<&'u Unit<'a>> {
        let with_kernels = self.units(|unit| unit.has_kernels(self.kind));
        if with_kernels.is_empty() { self.units(|_| true) } else { with_kernels }
    }

    /// The default targets if the build names no GPU. The first of three rules that gives a target decides.
    fn without_named_gpus(&self) -> Defaults<'u, 'a> {
        // 1. If objects outside libraries have kernels, their targets count, since those kernels must run on all their
        // GPUs. The libraries' targets do not count, since a library is often built for every GPU there is.
        let own_kernels = self.units(|unit| is_loose_object(unit) && unit.has_kernels(self.kind));
        if !own_kernels.is_empty() {
            return Defaults { targets: self.targets_of_all(&own_kernels), ..Defaults::default() };
        }

        // 2. Those objects may bring only a callback: a device function that a library's kernels call. Then their
        // complete targets count.
        let own_code = self.units(|unit| is_loose_object(unit) && !gaps::is_blank(unit, self.kind));
        let for_own_code = self.only_complete(self.targets_of_all(&own_code));
        if !for_own_code.targets.is_empty() {
            return for_own_code;
        }

        // 3. The complete targets of the libraries' kernels count. A callback may lie in a library too, and be built
        // for a GPU that the kernels serve without naming it. So the complete targets of the units that caused gaps are
        // added.
        let of_kernels = self.targets_of_all(&self.deciding_units());
        let mut defaults = self.only_complete(of_kernels.clone());
        let lacking: Vec<&Unit<'a>> = defaults.left_out.iter().map(|(_, gap)| gap.unit()).collect();
        for target in self.only_complete(self.targets_of_all(&lacking)).targets {
            if !defaults.targets.iter().any(|chosen| chosen.fits(&target)) {
                defaults.targets.push(target);
            }
        }
        // If no target is complete, the kernels' targets stay, so that the link reports what they lack.
        if defaults.targets.is_empty() { Defaults { targets: of_kernels, ..Defaults::default() } } else { defaults }
    }

    /// Sorts the candidates into the complete targets and those that are left out.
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

    /// The targets that any of these units was compiled for, after [`Self::resolve`].
    fn targets_of_all(&self, units: &[&'u Unit<'a>]) -> Vec<Target> {
        self.resolve(units.iter().flat_map(|unit| targets_of(unit, self.kind)).collect::<BTreeSet<_>>())
    }

    /// Adapts the `wanted` targets to the other inputs. Each gets the features that those inputs need, and is replaced
    /// by narrower targets if only those are complete.
    fn resolve<'t>(&self, wanted: impl IntoIterator<Item = &'t Target>) -> Vec<Target> {
        let refined: BTreeSet<Target> =
            wanted.into_iter().flat_map(|target| refinements(target, &self.compiled)).collect();
        let resolved: BTreeSet<Target> =
            refined.into_iter().flat_map(|target| self.narrowed_if_incomplete(target)).collect();
        let mut targets: Vec<Target> = Vec::new();
        for target in resolved {
            // The triple of one CPU has several spellings, which must not lead to several links.
            if !targets.iter().any(|known| known.same_triple(&target) && known.arch() == target.arch()) {
                targets.push(target);
            }
        }
        targets
    }

    /// The complete narrower targets that replace an incomplete `target`. A target that is complete, or that has no
    /// such replacement, stays as it is.
    fn narrowed_if_incomplete(&self, target: Target) -> Vec<Target> {
        let is_complete = |target: &Target| gaps::first(self.all, self.kind, target).is_none();
        let candidates = self.compiled.iter().flat_map(|compiled| refinements(compiled, &self.compiled));
        let mut narrower: Vec<Target> =
            candidates.filter(|candidate| *candidate != target && is_built_for(&target, candidate)).collect();
        if narrower.is_empty() || is_complete(&target) {
            return vec![target];
        }
        narrower.retain(is_complete);
        if narrower.is_empty() { vec![target] } else { narrower }
    }
}

/// Whether the unit is an object by itself, and no member of a library.
fn is_loose_object(unit: &Unit<'_>) -> bool {
    unit.origin.member().is_none()
}

/// The targets for which the unit's images in language `kind` ask for a link.
fn targets_of<'u>(unit: &'u Unit<'_>, kind: OffloadKind) -> impl Iterator<Item = &'u Target> {
    let has_only_ptx = unit.code.iter().all(|code| code.image.format() == ImageFormat::Ptx);
    let cubins = unit.code.iter().filter(|code| code.image.format() == ImageFormat::Cubin);
    let newest_cubin = cubins.filter_map(|code| code.image.target.sm()).map(|sm| sm.number).max();
    let asks_for_link = move |code: &&DeviceCode<'_>| {
        // nvcc adds PTX beside its cubins only for the sake of later GPUs.
        let is_spare_ptx = !has_only_ptx && code.image.format() == ImageFormat::Ptx;
        // LTO-IR beside a cubin for the same or a later GPU asks for no further link either.
        let is_spare_lto_ir = code.is_lto_ir && code.image.target.sm().map(|sm| sm.number) <= newest_cubin;
        code.kind == Some(kind) && !is_spare_ptx && !is_spare_lto_ir
    };
    unit.code.iter().filter(asks_for_link).map(|code| &code.image.target)
}

/// The most specific targets that `target` becomes when it takes on the features of `others`. For example, `gfx90a`
/// beside `gfx90a:xnack+` and `gfx90a:sramecc+` becomes `gfx90a:sramecc+:xnack+`.
fn refinements(target: &Target, others: &BTreeSet<&Target>) -> Vec<Target> {
    let narrower: BTreeSet<Target> =
        others.iter().filter_map(|other| target.with_features_of(other)).filter(|both| both != target).collect();
    if narrower.is_empty() {
        return vec![target.clone()];
    }
    narrower.iter().flat_map(|both| refinements(both, others)).collect()
}

/// Whether code for `wide` was built to be used on `narrow`, rather than merely running there as sm_80 does on sm_86.
fn is_built_for(wide: &Target, narrow: &Target) -> bool {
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
