//! The user's say in which device links are made, and with which options: `--offload`, `--no-offload`, `-Xoffload`.

use std::{cmp::Reverse, ffi::OsString};

use wildmatch::WildMatch;

use super::RequestedGpus;
use crate::{
    backend::Variant,
    base::{
        Diagnostic, Error, ErrorKind, OffloadKind, Result, Target, Vendor,
        target::{
            Selector,
            alias::{Alias, GPUS},
        },
        text,
    },
    link::units::unit::Unit,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct TargetChoice {
    pub(crate) rules: Vec<TargetRule>,
    /// Each pattern with the options for what it matches.
    pub(crate) options: Vec<(String, Vec<OsString>)>,
    pub(crate) aliases: Vec<Alias>,
    /// The GPUs of `--offload-arch`.
    pub(crate) named_gpus: Vec<Target>,
}

#[derive(Clone, Debug)]
pub(crate) enum TargetRule {
    Add(String),
    Remove(String),
}

/// `[jit-]TARGETS[@NAME]`, in a rule or as a pattern.
pub(crate) struct TargetSpec {
    /// `None` stands for the GPUs of this machine.
    selector: Option<Selector>,
    name: Option<String>,
    jit: bool,
    /// A target spelled out means that link alone: `sm_80` is not `compute_80`.
    literal: bool,
}

impl TargetSpec {
    pub(crate) fn parse(text: &str, aliases: &[Alias]) -> Result<Self> {
        let (targets, name) = text.split_once('@').map_or((text, None), |(targets, name)| (targets, Some(name.trim())));
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.*?".contains(c);
        if name.is_some_and(|name| name.is_empty() || !name.chars().all(plain)) {
            return Err(Error::usage(format!("`{text}` has no valid name after `@`"))
                .help("use letters, digits, `_`, `-` and `.`"));
        }
        let is_number = |text: &str| {
            text.trim_start_matches(['_', '-', ' ']).starts_with(|c: char| c.is_ascii_digit() || c == '*' || c == '?')
        };
        let targets = targets.trim().to_lowercase();
        if targets.contains("+ptx") || targets.contains("-virtual") {
            return Err(Error::usage(format!("`{text}` does not name the targets of a link"))
                .help("name the cubins and the PTX apart, as in `sm_90,compute_90`"));
        }
        let (targets, jit) =
            match (targets.strip_prefix("jit-"), targets.strip_prefix("compute").filter(|rest| is_number(rest))) {
                (Some(rest), _) => (rest.to_owned(), true),
                (_, Some(rest)) => (format!("sm{rest}"), true),
                _ => (targets, false),
            };
        let selector = match targets.as_str() {
            "native" => None,
            "" | "device" if !text.trim().is_empty() => Some(Selector::parse("all")?),
            other => Some(Selector::parse_with(other, aliases)?),
        };
        let literal = targets.strip_prefix("sm").is_some_and(is_number) && !targets.contains(['*', '?']);
        Ok(Self { selector, name: name.map(str::to_owned), jit, literal })
    }

    fn selector(&self, native: &[Target]) -> Selector {
        self.selector.clone().unwrap_or_else(|| Selector::List(native.iter().cloned().map(Selector::Gpu).collect()))
    }

    fn matches(&self, variant: &Variant, native: &[Target]) -> bool {
        let named = |pattern: &String| variant.name.as_ref().is_some_and(|name| WildMatch::new(pattern).matches(name));
        let form = if self.jit { variant.jit } else { !(self.literal && variant.jit && self.name.is_none()) };
        form && self.name.as_ref().is_none_or(named) && self.selector(native).matches(&variant.target)
    }
}

impl TargetChoice {
    pub(crate) fn asks_for_native(&self) -> bool {
        let rules = self.rules.iter().map(|(TargetRule::Add(text) | TargetRule::Remove(text))| text);
        let mut specs = rules.chain(self.options.iter().map(|(pattern, _)| pattern));
        specs.any(|text| TargetSpec::parse(text, &self.aliases).is_ok_and(|spec| spec.selector.is_none()))
    }

    pub(crate) fn host_options(&self) -> Vec<OsString> {
        let for_host =
            self.options.iter().filter(|(pattern, _)| is_keyword(pattern, "host") || is_keyword(pattern, "all"));
        for_host.flat_map(|(_, words)| words.iter().cloned()).collect()
    }

    /// Whether the user's rules make a target's absence their own choice.
    pub(super) fn leaves_out(&self, variant: &Variant, native: &[Target]) -> bool {
        let removes = |rule: &TargetRule| match rule {
            TargetRule::Remove(text) => {
                TargetSpec::parse(text, &self.aliases).is_ok_and(|spec| spec.matches(variant, native))
            }
            TargetRule::Add(_) => false,
        };
        self.starts_empty() || self.rules.iter().any(removes)
    }

    fn starts_empty(&self) -> bool {
        matches!(self.rules.first(), Some(TargetRule::Add(_)))
    }

    /// The device links to make, in the order in which a runtime should meet their images. `left_out` are those that the
    /// inputs have code for, and that are not among the `defaults`.
    pub(super) fn variants(
        &self,
        units: &[Unit<'_>],
        defaults: &[Variant],
        left_out: &[Variant],
        native: &[Target],
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Vec<Variant>> {
        let mut variants = if self.starts_empty() { Vec::new() } else { defaults.to_vec() };
        for rule in &self.rules {
            match rule {
                TargetRule::Add(text) => {
                    for variant in add(text, &TargetSpec::parse(text, &self.aliases)?, units, defaults, native)? {
                        if !variants.contains(&variant) {
                            variants.push(variant);
                        }
                    }
                }
                TargetRule::Remove(text) => {
                    let spec = TargetSpec::parse(text, &self.aliases)?;
                    if !variants.iter().chain(defaults).chain(left_out).any(|variant| spec.matches(variant, native)) {
                        warnings.push(matches_nothing("--no-offload", text, defaults));
                    }
                    variants.retain(|variant| !spec.matches(variant, native));
                }
            }
        }
        self.apply_options(&mut variants, native, warnings);
        // Runtimes take the first image that fits. In descending order `gfx90a:xnack+` precedes `gfx90a`, that a
        // generic processor, and `sm_86` precedes `sm_80`; only `a` needs help to come before `f`.
        variants.sort_by_cached_key(|variant| {
            let Variant { kind, target, jit, name, .. } = variant;
            let arch =
                if target.vendor() == Vendor::Nvidia { target.arch().replace('a', "z") } else { target.arch().into() };
            let newest = Reverse(target.sm().filter(|_| *jit));
            (*kind, *jit, Reverse(target.triple().to_owned()), newest, Reverse(arch), name.clone())
        });
        Ok(variants)
    }

    /// The link for the one HIP target that the compiler driver has chosen, with the options that match it.
    pub(in crate::link) fn given_variant(
        &self,
        target: &Target,
        wishes: &RequestedGpus,
        warnings: &mut Vec<Diagnostic>,
    ) -> Result<Variant> {
        // A pattern may be meant for another of the driver's GPUs.
        let others = wishes.named.iter().filter(|other| *other != target);
        let mut variants: Vec<Variant> =
            [target].into_iter().chain(others).map(|target| Variant::new(OffloadKind::Hip, target.clone())).collect();
        self.apply_options(&mut variants, &wishes.native, warnings);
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

    fn apply_options(&self, variants: &mut [Variant], native: &[Target], warnings: &mut Vec<Diagnostic>) {
        for (pattern, words) in self.options.iter().filter(|(pattern, _)| !is_keyword(pattern, "host")) {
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
                take_options(variant, words);
            }
        }
    }
}

/// Options that set an AMD feature become part of the target ID, so that the image's label stays true.
fn take_options(variant: &mut Variant, words: &[OsString]) {
    for word in words {
        let text = word.to_str().unwrap_or_default();
        let id = variant.target.amd().and_then(|mut id| {
            match text {
                "-mxnack" | "-mattr=+xnack" => id.xnack = Some(true),
                "-mno-xnack" | "-mattr=-xnack" => id.xnack = Some(false),
                "-msramecc" | "-msram-ecc" | "-mattr=+sramecc" => id.sramecc = Some(true),
                "-mno-sramecc" | "-mno-sram-ecc" | "-mattr=-sramecc" => id.sramecc = Some(false),
                _ => return text.strip_prefix("-mcpu=").map(str::to_owned),
            }
            Some(id.to_string())
        });
        match id {
            Some(id) => variant.target = variant.target.with_arch(&id),
            None => variant.options.push(word.clone()),
        }
    }
}

fn is_keyword(pattern: &str, keyword: &str) -> bool {
    pattern.trim().eq_ignore_ascii_case(keyword)
}

fn matches_nothing(option: &str, pattern: &str, variants: &[Variant]) -> Diagnostic {
    Diagnostic::new(format!("{option}={pattern} matches no target"))
        .note(format!("the targets are {}", text::join(variants, ", ")))
}

/// The links that one `--offload` item stands for.
fn add(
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
        for target in supplied(&selector, &offered, &of_kind) {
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

/// The targets that `selector` means here: those that would be linked anyway, or else what the code can be linked for.
fn supplied(selector: &Selector, offered: &[&Target], units: &[&Unit<'_>]) -> Vec<Target> {
    let matched: Vec<Target> = offered.iter().copied().filter(|target| selector.matches(target)).cloned().collect();
    let code = || units.iter().flat_map(|unit| &unit.code);
    match selector {
        Selector::Gpu(gpu) | Selector::Virtual(gpu) if matched.contains(gpu) => vec![gpu.clone()],
        Selector::Gpu(gpu) | Selector::Virtual(gpu) if matched.is_empty() => {
            let narrowed: Vec<Target> = offered.iter().filter_map(|target| gpu.with_features_of(target)).collect();
            let itself = code().any(|code| code.serves(gpu)).then(|| gpu.clone());
            if narrowed.is_empty() { itself.into_iter().collect() } else { narrowed }
        }
        Selector::Family(members) if matched.is_empty() => {
            members.iter().filter(|member| code().any(|code| code.image.target.fits(member))).cloned().collect()
        }
        Selector::List(items) => items.iter().flat_map(|item| supplied(item, offered, units)).collect(),
        _ => matched,
    }
}

fn cannot_supply(text: &str, selector: &Selector, lacking: &[&Unit<'_>]) -> Error {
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
    let mut has: Vec<&Target> = lacking.iter().flat_map(|unit| &unit.code).map(|code| &code.image.target).collect();
    has.sort();
    has.dedup();
    let is_unknown =
        matches!(selector, Selector::Gpu(gpu) if !GPUS.iter().any(|known| known.target.is_refined_by(gpu)));
    let close = has.iter().find(|target| is_unknown && strsim::osa_distance(text, target.arch()) == 1);
    let question = close.map(|target| format!("did you mean `{target}`? Otherwise ")).unwrap_or_default();
    Error::new(ErrorKind::Check, format!("--offload={text} cannot be supplied: there is no code for it in {names}"))
        .note(format!("what is there is for {}", text::join(has, ", ")))
        .help(format!("{question}compile with {}", flag(selector)))
}

/// Refuses two images in one program of which the runtime could load either.
pub(crate) fn check_distinct(variants: &[Variant]) -> Result<()> {
    for (index, one) in variants.iter().enumerate() {
        let clashes = |other: &&Variant| {
            let overlap = one.kind == OffloadKind::Hip
                && (one.target.amd().zip(other.target.amd()))
                    .is_some_and(|(one, other)| one.processor == other.processor && one.meet(&other).is_some());
            (one.kind, one.jit) == (other.kind, other.jit) && (one.target == other.target || overlap)
        };
        if let Some(other) = variants[..index].iter().find(clashes) {
            return Err(Error::usage(format!("the {} runtime could not tell {other} from {one}", one.kind))
                .note("it picks an image by its target ID alone, and the same GPU would match both")
                .help(
                    "give them opposite features (:xnack+ and :xnack-), or write one file each with --emit-images=DIR",
                ));
        }
    }
    Ok(())
}
