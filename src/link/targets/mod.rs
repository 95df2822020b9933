//! Chooses the device links to make. Each is a *variant*: a language, a target such as `sm_90`, and options.
//!
//! `defaults.rs` derives a list from what the program's *units* (the device code of its objects) were compiled for, and
//! from the GPUs that the build names (`named_gpus.rs`). `choice.rs` then applies the user's `--offload` rules. This
//! file refuses a result that cannot work, and reports the GPUs whose images would be incomplete (`gaps.rs`).
//!
//! A *device link* links the device code for one GPU into an *image*. A unit *serves* a target if it has code that can
//! be linked for it, and a variant's `kind` is its language. `device_pipeline.rs` calls [`choose`].

mod choice;
mod defaults;
mod gaps;
mod named_gpus;

use std::{borrow::Cow, collections::BTreeSet};

use self::defaults::Defaults;
pub(super) use self::named_gpus::named_gpus;
use super::{Findings, Options, options::targets::TargetChoice, units::unit::Unit};
use crate::{
    backend::{self, BackendSetup, Variant},
    base::{Diagnostic, Error, ErrorKind, OffloadKind, Result, Target, Vendor, text},
    jobs::{
        exec::Runner,
        job::{Footprint, Job, Step},
    },
};

/// The GPUs that the build or this machine supplies to the choice of targets.
#[derive(Default)]
pub(super) struct RequestedGpus {
    /// The GPUs that the build names for this link, as with `--offload-arch`.
    pub(super) named: Vec<Target>,
    /// The devices of this machine, which `native` stands for. The list is empty unless an option uses that word.
    pub(super) native: Vec<Target>,
}

/// The warnings and errors about a choice of targets. They are returned and not reported, since the choice may be
/// repeated.
#[derive(Default)]
pub(super) struct TargetFindings {
    /// Findings about the user's options, such as a pattern that matches nothing.
    pub(super) about_options: Findings,
    /// Findings about missing device code. `--check=off` silences these.
    pub(super) about_code: Findings,
}

/// Chooses the variants for a program. `narrowing` holds library members that the link needs, and whose features (such
/// as `xnack+`) the targets must therefore have.
pub(super) fn choose<'a>(
    options: &Options,
    units: &[Unit<'a>],
    narrowing: &[Unit<'a>],
    requested: &RequestedGpus,
) -> Result<(Vec<Variant>, TargetFindings)> {
    let units: Cow<'_, [Unit<'a>]> =
        if narrowing.is_empty() { units.into() } else { [units, narrowing].concat().into() };
    let defaults = OffloadKind::LINKED.map(|kind| (kind, defaults::of(&units, kind, &requested.named)));
    let mut by_default = Vec::new();
    let mut available = Vec::new();
    for (kind, defaults) in &defaults {
        by_default.extend(defaults.targets.iter().map(|target| Variant::new(*kind, target.clone())));
        let compiled = units.iter().flat_map(|unit| &unit.code).filter(|code| code.kind == Some(*kind));
        let others: BTreeSet<&Target> = compiled.map(|code| &code.image.target).chain(&requested.named).collect();
        available.extend(others.into_iter().map(|target| Variant::new(*kind, target.clone())));
    }

    let mut target_findings = TargetFindings::default();
    let warnings = &mut target_findings.about_options.warnings;
    let mut variants = options.choice.variants(&units, &by_default, &available, &requested.native, warnings)?;
    // A language for which the user supplies finished images needs no device link.
    variants.retain(|variant| !options.overrides().iter().any(|(kind, _)| *kind == variant.kind));
    if options.wrapper.as_ref().is_some_and(|wrapper| wrapper.device.embed_bitcode) {
        let is_gpu_openmp =
            |variant: &&mut Variant| variant.kind == OffloadKind::OpenMp && variant.target.vendor() != Vendor::Cpu;
        variants.iter_mut().filter(is_gpu_openmp).for_each(|variant| variant.jit = true);
    }
    refuse_unlinkable(&variants, &units)?;
    if options.emit_images.is_none() {
        choice::check_distinct(&variants)?;
    } else {
        refuse_equal_names(&variants)?;
    }
    target_findings.about_code = missing_code(&options.choice, &units, &variants, &defaults, requested);
    Ok((variants, target_findings))
}

/// Fails if a variant is for a kind of device that fatlink has no linker for.
fn refuse_unlinkable(variants: &[Variant], units: &[Unit<'_>]) -> Result<()> {
    let Some(Variant { kind, target, .. }) = variants.iter().find(|variant| !backend::can_link(&variant.target)) else {
        return Ok(());
    };
    let error = Error::unsupported(format!("fatlink cannot link {kind} device code for `{target}`"))
        .help("choose GPUs with --offload=, or leave this one out with --no-offload=");
    Err(match units.iter().find(|unit| unit.serves(target)) {
        Some(unit) => error.within(&unit.origin),
        None => error,
    })
}

/// Fails if two of the sorted variants have one name, since `--emit-images` would write both to one file.
fn refuse_equal_names(variants: &[Variant]) -> Result<()> {
    let have_one_name = |pair: &&[Variant]| pair[0].kind == pair[1].kind && pair[0].to_string() == pair[1].to_string();
    match variants.windows(2).find(have_one_name) {
        Some(pair) => Err(Error::usage(format!("two links are both called {}", pair[0])).help("name each with @NAME")),
        None => Ok(()),
    }
}

/// Reports the device code that is missing for the chosen variants.
///
/// An image that would lack a kernel or variable is an error here, unless the build names its GPU. A target that gets
/// no image is a warning, unless the user's rules leave it out.
fn missing_code(
    choice: &TargetChoice,
    units: &[Unit<'_>],
    variants: &[Variant],
    defaults: &[(OffloadKind, Defaults<'_, '_>)],
    requested: &RequestedGpus,
) -> Findings {
    let mut findings = Findings::default();
    let is_wanted = |kind, target: &Target| !choice.leaves_out(&Variant::new(kind, target.clone()), &requested.native);
    for (kind, defaults) in defaults {
        let is_named = |target: &Target| defaults.named.iter().any(|(named, _)| named == target);
        for Variant { target, .. } in
            variants.iter().filter(|variant| variant.kind == *kind && !is_named(&variant.target))
        {
            findings.errors.extend(gaps::first(units, *kind, target).and_then(|gap| gap.error(target)));
        }
        let left_out = defaults.left_out.iter().filter(|(target, _)| is_wanted(*kind, target));
        findings.warnings.extend(left_out.map(|(target, gap)| gap.warning(target)));
    }

    report_unserved_gpus(units, variants, defaults, &requested.named, is_wanted, &mut findings);
    findings
}

/// Reports each of the `named` GPUs that no code serves, if another GPU of its vendor gets an image and `is_wanted`
/// accepts it. This is a warning if some named GPU of that vendor is served, and an error if none is.
fn report_unserved_gpus(
    units: &[Unit<'_>],
    variants: &[Variant],
    defaults: &[(OffloadKind, Defaults<'_, '_>)],
    named: &[Target],
    is_wanted: impl Fn(OffloadKind, &Target) -> bool,
    findings: &mut Findings,
) {
    let served: Vec<&Target> = defaults.iter().flat_map(|(_, defaults)| &defaults.named).map(|(_, gpu)| gpu).collect();
    for gpu in named.iter().filter(|gpu| !served.contains(gpu)) {
        let Some(linked) = variants.iter().find(|variant| variant.target.same_triple(gpu)) else { continue };
        if !is_wanted(linked.kind, gpu) {
            continue;
        }
        let lacking: Vec<&Unit<'_>> =
            units.iter().filter(|unit| unit.serves(&linked.target) && !unit.serves(gpu)).collect();
        let linked_targets = text::join(variants.iter().filter(|variant| variant.target.same_triple(gpu)), ", ");
        let lacking_objects = text::some_of(lacking.iter().map(|unit| &unit.origin));
        let flag = lacking.first().map_or_else(|| gpu.compile_flag(), |unit| unit.compile_flag(gpu));
        let finding =
            Diagnostic::new(format!("the link is for {gpu}, but there is no code for it in {lacking_objects}"))
                .note(format!("there is code for {linked_targets}"))
                .help(format!("compile with {flag}, or take {gpu} off the link's list of GPUs"));
        let serves_another = served.iter().any(|other| other.same_triple(gpu));
        if serves_another { findings.warnings.push(finding) } else { findings.errors.push(finding) }
    }
}

/// The devices that `native` stands for, if an option uses that word: this machine's GPUs, and the host's CPU, as an
/// OpenMP device, if code was compiled for it with `-march=native`.
pub(super) fn native(
    choice: &TargetChoice,
    units: &[Unit<'_>],
    setup: &BackendSetup<'_>,
    runner: &Runner<'_>,
) -> Result<Vec<Target>> {
    if !choice.asks_for_native() {
        return Ok(Vec::new());
    }
    let llvm = setup.llvm()?;
    let tools: &[&str] =
        if llvm.find("offload-arch").is_some() { &["offload-arch"] } else { &["amdgpu-arch", "nvptx-arch"] };
    let mut compiled = units.iter().flat_map(|unit| &unit.code).map(|code| &code.image.target);
    let mut devices = Vec::from_iter(compiled.find(|target| target.arch() == "native").cloned());
    let mut failures = Vec::new();
    for program in tools.iter().filter_map(|name| llvm.find(name)) {
        let footprint = Footprint::Unknown("it asks this machine's GPUs".to_owned());
        let job = Job::query("native".to_owned(), Step::new(program, Vec::new()), footprint);
        // Each tool fails where its vendor's driver is absent, so a failure matters only if no device is found at all.
        let answers = runner.run(&[job], setup.arena).unwrap_or_else(|failure| {
            failures.push(failure.error.to_string());
            Vec::new()
        });
        devices.extend(
            answers.iter().flat_map(|answer| answer.log.lines()).filter_map(|line| Target::from_arch(line.trim())),
        );
    }
    if devices.is_empty() {
        return Err(Error::new(ErrorKind::Check, "`native` stands for no target: no GPU was found on this machine")
            .note(failures.join("\n"))
            .help("name the GPU instead, such as --offload=h100; `fatlink targets` lists the names"));
    }
    Ok(devices)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::text;

    /// The variants followed by the warnings, or else the error, for one object that has code for `gpus`.
    fn chosen(gpus: &str, narrowing: &[Unit<'static>], settings: &[(&str, &str)]) -> String {
        let mut options = Options::default();
        for (name, value) in settings {
            options.set(name, value).unwrap();
        }
        let requested = RequestedGpus { native: vec![Target::from_arch("sm_86").unwrap()], ..RequestedGpus::default() };
        match choose(&options, &[Unit::sample("k.o", gpus, "")], narrowing, &requested) {
            Ok((variants, target_findings)) => {
                text::join(variants, " ") + &text::join(target_findings.about_options.warnings, "")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn rules_apply_in_order_and_the_closest_image_comes_first() {
        assert_eq!(chosen("gfx90a gfx942 gfx1100", &[], &[("no-offload", "gfx11*")]), "gfx942 gfx90a");
        assert_eq!(chosen("gfx90a gfx942", &[], &[("offload", "mi300x")]), "gfx942");
        assert_eq!(chosen("sm_80", &[], &[("offload", "sm_80,native")]), "sm_86 sm_80");
        assert_eq!(chosen("gfx90a", &[Unit::sample("helper.o", "gfx90a:xnack+", "")], &[]), "gfx90a:xnack+");
    }

    #[test]
    fn a_choice_that_cannot_work_is_named() {
        assert!(chosen("gfx90a", &[], &[("offload", "gfx942")]).contains("no code for it in k.o"));
        assert!(chosen("gfx90a", &[], &[("no-offload", "sm_80")]).contains("matches no target"));
        assert!(chosen("gfx90a", &[], &[("offload", "gfx90a@a,gfx90a@b")]).contains("could not tell"));
    }
}
