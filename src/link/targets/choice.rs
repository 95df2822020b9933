//! Applies the options with which the user chooses the device links: `--offload` adds targets, `--no-offload` removes
//! them, and `-Xoffload` gives options to those that match a pattern.
//!
//! A *variant* is one device link: a language, a target, an optional name and its options. A *JIT* variant makes an
//! image that is compiled when the program loads it, such as PTX. A *unit* is the device code of one object.
//!
//! A *device link* links the device code for one GPU into an *image*. A unit *serves* a target if it has code that can
//! be linked for it, and a `kind` is a language. `targets/mod.rs` passes the default variants to
//! [`TargetChoice::variants`], and gets back those to link.

use std::{cmp::Reverse, ffi::OsString};

use super::RequestedGpus;
use crate::{
    backend::Variant,
    base::{
        Diagnostic, Error, ErrorKind, OffloadKind, Result, Target, Vendor,
        target::{Selector, alias::GPUS},
        text,
    },
    link::{
        options::targets::{TargetChoice, TargetRule, TargetSpec},
        units::unit::Unit,
    },
};

impl TargetChoice {
    /// Whether the rules show that the user does not expect this variant by default. They do if they remove it, or if
    /// they start from an empty list.
    pub(super) fn leaves_out(&self, variant: &Variant, native: &[Target]) -> bool {
        let removes = |rule: &TargetRule| match rule {
            TargetRule::Remove(text) => {
                TargetSpec::parse(text, &self.aliases).is_ok_and(|spec| spec.matches(variant, native))
            }
            TargetRule::Add(_) => false,
        };
        self.starts_empty() || self.rules.iter().any(removes)
    }

    /// Applies the rules and options to `defaults`, and returns the device links to make, in the order in which a
    /// runtime should meet their images. `available` holds the targets that the inputs have code for or the build
    /// names. Removing one of those gives no warning.
    pub(super) fn variants(
        &self,
        units: &[Unit<'_>],
        defaults: &[Variant],
        available: &[Variant],
        native: &[Target],
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Vec<Variant>> {
        let mut variants = if self.starts_empty() { Vec::new() } else { defaults.to_vec() };
        for rule in &self.rules {
            match rule {
                TargetRule::Add(text) => {
                    let spec = TargetSpec::parse(text, &self.aliases)?;
                    for variant in variants_to_add(text, &spec, units, defaults, native)? {
                        if !variants.contains(&variant) {
                            variants.push(variant);
                        }
                    }
                }
                TargetRule::Remove(text) => {
                    let spec = TargetSpec::parse(text, &self.aliases)?;
                    if !variants.iter().chain(defaults).chain(available).any(|variant| spec.matches(variant, native)) {
                        warnings.push(matches_nothing("--no-offload", text, defaults));
                    }
                    variants.retain(|variant| !spec.matches(variant, native));
                }
            }
        }
        self.apply_options(&mut variants, native, warnings);
        // The order matters, since a runtime loads the first image that fits its GPU.
        sort_most_specific_first(&mut variants);
        Ok(variants)
    }

    /// The link for the one HIP target that HIP's old driver (clang without `--offload-new-driver`) has chosen, with
    /// the options that match it.
    pub(in crate::link) fn given_variant(
        &self,
        target: &Target,
        requested: &RequestedGpus,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Variant> {
        // The driver's other GPUs take part in the matching, so that a pattern for one of them gives no warning.
        let others = requested.named.iter().filter(|other| *other != target);
        let mut variants: Vec<Variant> =
            [target].into_iter().chain(others).map(|target| Variant::new(OffloadKind::Hip, target.clone())).collect();
        self.apply_options(&mut variants, &requested.native, warnings);
        let variant = variants.swap_remove(0);
        if variant.target != *target {
            return Err(Error::usage(format!(
                "-Xoffload would link for {}, but HIP's old driver labels the image {target}",
                variant.target
            ))
            .help(format!("compile and link with {}", variant.target.compile_flag())));
        }
        Ok(variant)
    }

    /// Gives each variant the options of every `-Xoffload` pattern that matches it, and warns of a pattern that matches
    /// none.
    fn apply_options(&self, variants: &mut [Variant], native: &[Target], warnings: &mut Vec<Diagnostic>) {
        for (pattern, args) in self.device_options() {
            let spec = match TargetSpec::parse(pattern, &self.aliases) {
                Ok(spec) => spec,
                Err(unknown) => {
                    warnings.push(unknown.diagnostic().clone().note(format!("-Xoffload={pattern} matches no target")));
                    continue;
                }
            };
            if !variants.iter().any(|variant| spec.matches(variant, native)) {
                warnings.push(matches_nothing("-Xoffload", pattern, variants));
            }
            for variant in variants.iter_mut().filter(|variant| spec.matches(variant, native)) {
                take_options(variant, args);
            }
        }
    }
}

/// Sorts the variants of each language so that machine code precedes JIT images, and a specific target precedes a more
/// general one.
fn sort_most_specific_first(variants: &mut [Variant]) {
    variants.sort_by_cached_key(|variant| {
        let Variant { kind, target, jit, name, .. } = variant;
        // In descending order of their names, `gfx90a:xnack+` precedes `gfx90a`, which precedes a generic processor,
        // and `sm_86` precedes `sm_80`. Only NVIDIA's suffix `a` must be changed, so that it precedes the suffix `f`.
        let arch =
            if target.vendor() == Vendor::Nvidia { target.arch().replace('a', "z") } else { target.arch().into() };
        // PTX for an old GPU fits every later one, so the newest PTX must come first by its number.
        let ptx_architecture = if *jit { target.sm() } else { None };
        (*kind, *jit, Reverse(target.triple().to_owned()), Reverse(ptx_architecture), Reverse(arch), name.clone())
    });
}

/// Adds options to a variant. An option that sets an AMD processor or feature changes the variant's target ID instead,
/// so that the image's label stays true.
fn take_options(variant: &mut Variant, options: &[OsString]) {
    for option in options {
        match changed_target_id(&variant.target, option.to_str().unwrap_or_default()) {
            Some(id) => variant.target = variant.target.with_arch(&id),
            None => variant.options.push(option.clone()),
        }
    }
}

/// The AMD target ID that `option` turns `target` into. It is `None` if the target is not AMD's, or if the option sets
/// neither the processor nor a feature.
fn changed_target_id(target: &Target, option: &str) -> Option<String> {
    let mut id = target.amd()?;
    match option {
        "-mxnack" | "-mattr=+xnack" => id.xnack = Some(true),
        "-mno-xnack" | "-mattr=-xnack" => id.xnack = Some(false),
        "-msramecc" | "-msram-ecc" | "-mattr=+sramecc" => id.sramecc = Some(true),
        "-mno-sramecc" | "-mno-sram-ecc" | "-mattr=-sramecc" => id.sramecc = Some(false),
        _ => return option.strip_prefix("-mcpu=").map(str::to_owned),
    }
    Some(id.to_string())
}

/// Words the warning for a pattern of `option` that matches none of `variants`.
fn matches_nothing(option: &str, pattern: &str, variants: &[Variant]) -> Diagnostic {
    Diagnostic::new(format!("{option}={pattern} matches no target"))
        .note(format!("the targets are {}", text::join(variants, ", ")))
}

/// The variants that one item of `--offload` stands for. It is an error if there are none, or if the item names one GPU
/// and an object with kernels has no code for it.
fn variants_to_add(
    text: &str,
    spec: &TargetSpec,
    units: &[Unit<'_>],
    defaults: &[Variant],
    native: &[Target],
) -> Result<Vec<Variant>> {
    let selector = spec.selector(native);
    let mut added = Vec::new();
    for kind in OffloadKind::LINKED {
        let offered: Vec<&Target> = defaults.iter().filter(|link| link.kind == kind).map(|link| &link.target).collect();
        let of_kind: Vec<&Unit<'_>> = units.iter().filter(|unit| unit.has_code_of(kind)).collect();
        for target in targets_meant_by(&selector, &offered, &of_kind) {
            let lacking: Vec<&Unit<'_>> =
                units.iter().filter(|unit| unit.has_kernels(kind) && !unit.serves(&target)).collect();
            if selector.gpu().is_some() && !lacking.is_empty() {
                return Err(cannot_supply(text, &selector, &lacking));
            }
            added.push(Variant { kind, target, name: spec.name.clone(), jit: spec.jit, options: Vec::new() });
        }
    }
    if added.is_empty() {
        let lacking: Vec<&Unit<'_>> = units.iter().filter(|unit| !unit.code.is_empty()).collect();
        return Err(cannot_supply(text, &selector, &lacking));
    }
    Ok(added)
}

/// The targets that `selector` means for this program. It prefers the `offered` targets, which would be linked by
/// default. If it matches none of them, it means what the code of `units` can be linked for.
fn targets_meant_by(selector: &Selector, offered: &[&Target], units: &[&Unit<'_>]) -> Vec<Target> {
    let matched: Vec<Target> = offered.iter().copied().filter(|target| selector.matches(target)).cloned().collect();
    let code = || units.iter().flat_map(|unit| &unit.code);
    match selector {
        // The GPU is offered exactly as it is spelled.
        Selector::Gpu(gpu) | Selector::Virtual(gpu) if matched.contains(gpu) => vec![gpu.clone()],
        // The GPU is not offered. It takes on the features that the offered targets need, or else stands as it is if
        // some code serves it.
        Selector::Gpu(gpu) | Selector::Virtual(gpu) if matched.is_empty() => {
            let narrowed: Vec<Target> = offered.iter().filter_map(|target| gpu.with_features_of(target)).collect();
            let itself = code().any(|code| code.serves(gpu)).then(|| gpu.clone());
            if narrowed.is_empty() { itself.into_iter().collect() } else { narrowed }
        }
        Selector::Family(members) if matched.is_empty() => {
            members.iter().filter(|member| code().any(|code| code.image.target.fits(member))).cloned().collect()
        }
        Selector::List(items) => items.iter().flat_map(|item| targets_meant_by(item, offered, units)).collect(),
        _ => matched,
    }
}

/// The error for an item of `--offload` for which the `lacking` units have no code.
fn cannot_supply(text: &str, selector: &Selector, lacking: &[&Unit<'_>]) -> Error {
    /// The compiler option that would give an object code for the selector.
    fn flag(selector: &Selector) -> String {
        match selector {
            Selector::Gpu(gpu) | Selector::Virtual(gpu) | Selector::Onward(gpu) => gpu.compile_flag(),
            Selector::Family(members) => members.first().map(Target::compile_flag).unwrap_or_default(),
            Selector::List(items) => text::join(items.iter().map(flag), " "),
            Selector::Triple(triple) => format!("-fopenmp-targets={triple}"),
            Selector::Glob(..) => "--offload-arch= and a GPU that matches".to_owned(),
        }
    }
    let names = text::some_of(lacking.iter().map(|unit| &unit.origin));
    let mut compiled_for: Vec<&Target> =
        lacking.iter().flat_map(|unit| &unit.code).map(|code| &code.image.target).collect();
    compiled_for.sort();
    compiled_for.dedup();
    let is_unknown =
        matches!(selector, Selector::Gpu(gpu) if !GPUS.iter().any(|known| known.target.is_refined_by(gpu)));
    let close = compiled_for.iter().find(|target| is_unknown && strsim::osa_distance(text, target.arch()) == 1);
    let question = close.map(|target| format!("did you mean `{target}`? Otherwise ")).unwrap_or_default();
    Error::new(ErrorKind::Check, format!("--offload={text} cannot be supplied: there is no code for it in {names}"))
        .note(format!("what is there is for {}", text::join(compiled_for, ", ")))
        .help(format!("{question}compile with {}", flag(selector)))
}

/// Fails if the program would have two images that fit one GPU equally, so that the runtime could load either.
pub(crate) fn check_distinct(variants: &[Variant]) -> Result<()> {
    for (index, later) in variants.iter().enumerate() {
        if let Some(earlier) = variants[..index].iter().find(|earlier| are_ambiguous(later, earlier)) {
            return Err(Error::usage(format!("the {} runtime could not tell {earlier} from {later}", later.kind))
                .note("it picks an image by its target ID alone, and the same GPU would match both")
                .help(
                    "give them opposite features (:xnack+ and :xnack-), or write one file each with --emit-images=DIR",
                ));
        }
    }
    Ok(())
}

/// Whether a runtime could not choose between the images of two variants.
fn are_ambiguous(first: &Variant, second: &Variant) -> bool {
    if first.kind != second.kind || first.jit != second.jit {
        return false;
    }
    if first.target == second.target {
        return true;
    }
    // For HIP, two target IDs of one processor are ambiguous too, unless they set some feature in opposite ways.
    match (first.kind, first.target.amd(), second.target.amd()) {
        (OffloadKind::Hip, Some(first), Some(second)) => {
            first.processor == second.processor && first.meet(&second).is_some()
        }
        _ => false,
    }
}
