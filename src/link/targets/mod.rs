//! Which device links are made.

pub(crate) mod choice;
mod defaults;
mod gaps;
mod named_gpus;

use std::{borrow::Cow, collections::BTreeSet};

pub(super) use self::named_gpus::named_gpus;
use self::{choice::TargetChoice, defaults::Defaults};
use super::{Findings, Options, units::unit::Unit};
use crate::{
    backend::{self, Setup, Variant},
    base::{Diagnostic, Error, ErrorKind, OffloadKind, Result, Target, Vendor, text},
    jobs::{
        exec::Runner,
        job::{Footprint, Job, Step},
    },
};

/// The GPUs that are asked for other than by `--offload`.
#[derive(Default)]
pub(super) struct RequestedGpus {
    /// Those that the build names for this link.
    pub(super) named: Vec<Target>,
    /// Those that `native` stands for.
    pub(super) native: Vec<Target>,
}

/// What there is to say about the choice of targets.
#[derive(Default)]
pub(super) struct Remarks {
    pub(super) about_options: Findings,
    /// These are among the checks that the user can turn off.
    pub(super) about_code: Findings,
}

/// `narrowing` are library members whose features the targets must have.
pub(super) fn choose<'a>(
    options: &Options,
    units: &[Unit<'a>],
    narrowing: &[Unit<'a>],
    wishes: &RequestedGpus,
) -> Result<(Vec<Variant>, Remarks)> {
    let units: Cow<'_, [Unit<'a>]> =
        if narrowing.is_empty() { units.into() } else { [units, narrowing].concat().into() };
    let defaults = OffloadKind::LINKED.map(|kind| (kind, defaults::of(&units, kind, &wishes.named)));
    let mut by_default = Vec::new();
    let mut left_out = Vec::new();
    for (kind, defaults) in &defaults {
        by_default.extend(defaults.targets.iter().map(|target| Variant::new(*kind, target.clone())));
        let compiled = units.iter().flat_map(|unit| &unit.code).filter(|code| code.kind == Some(*kind));
        let others: BTreeSet<&Target> = compiled.map(|code| &code.image.target).chain(&wishes.named).collect();
        left_out.extend(others.into_iter().map(|target| Variant::new(*kind, target.clone())));
    }

    let mut remarks = Remarks::default();
    let warnings = &mut remarks.about_options.warnings;
    let mut variants = options.choice.variants(&units, &by_default, &left_out, &wishes.native, warnings)?;
    variants.retain(|variant| !options.overrides().iter().any(|(kind, _)| *kind == variant.kind));
    if options.wrapper.as_ref().is_some_and(|wrapper| wrapper.device.embed_bitcode) {
        let is_gpu_openmp =
            |variant: &&mut Variant| variant.kind == OffloadKind::OpenMp && variant.target.vendor() != Vendor::Cpu;
        variants.iter_mut().filter(is_gpu_openmp).for_each(|variant| variant.jit = true);
    }
    if let Some(Variant { kind, target, .. }) = variants.iter().find(|variant| !backend::can_link(&variant.target)) {
        let error = Error::unsupported(format!("fatlink cannot link {kind} device code for `{target}`"))
            .help("choose GPUs with --offload=, or leave this one out with --no-offload=");
        return Err(units
            .iter()
            .find(|unit| unit.serves(target))
            .map_or(error.clone(), |unit| error.within(&unit.origin)));
    }
    if options.emit_images.is_none() {
        choice::check_distinct(&variants)?;
    } else if let Some(twins) =
        variants.windows(2).find(|pair| (pair[0].kind, pair[0].to_string()) == (pair[1].kind, pair[1].to_string()))
    {
        return Err(Error::usage(format!("two links are both called {}", twins[0])).help("name each with @NAME"));
    }
    remarks.about_code = missing_code(&options.choice, &units, &variants, &defaults, wishes);
    Ok((variants, remarks))
}

/// Refuses an incomplete image for a GPU that the build has not named, and tells of each GPU that gets no image.
fn missing_code(
    choice: &TargetChoice,
    units: &[Unit<'_>],
    variants: &[Variant],
    defaults: &[(OffloadKind, Defaults<'_, '_>)],
    wishes: &RequestedGpus,
) -> Findings {
    let mut findings = Findings::default();
    let is_wanted = |kind, target: &Target| !choice.leaves_out(&Variant::new(kind, target.clone()), &wishes.native);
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

    let served: Vec<&Target> = defaults.iter().flat_map(|(_, defaults)| &defaults.named).map(|(_, gpu)| gpu).collect();
    for gpu in wishes.named.iter().filter(|gpu| !served.contains(gpu)) {
        let Some(linked) = variants.iter().find(|variant| variant.target.same_triple(gpu)) else { continue };
        if !is_wanted(linked.kind, gpu) {
            continue;
        }
        let lacking: Vec<&Unit<'_>> =
            units.iter().filter(|unit| unit.serves(&linked.target) && !unit.serves(gpu)).collect();
        let has = text::join(variants.iter().filter(|variant| variant.target.same_triple(gpu)), ", ");
        let names = text::some_of(lacking.iter().map(|unit| &unit.origin));
        let flag = lacking.first().map_or_else(|| gpu.compile_flag(), |unit| unit.compile_flag(gpu));
        let finding = Diagnostic::new(format!("the link is for {gpu}, but there is no code for it in {names}"))
            .note(format!("there is code for {has}"))
            .help(format!("compile with {flag}, or take {gpu} off the link's list of GPUs"));
        let serves_another = served.iter().any(|other| other.same_triple(gpu));
        if serves_another { findings.warnings.push(finding) } else { findings.errors.push(finding) }
    }
    findings
}

/// The devices of this machine, if the user asks for them: its GPUs, and the CPU device that `-march=native` names so.
/// Each of LLVM's tools fails where its vendor's driver is absent.
pub(super) fn native(
    choice: &TargetChoice,
    units: &[Unit<'_>],
    setup: &Setup<'_>,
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

    /// The variants and then the warnings, or the error, for one object with code for `gpus`.
    fn chosen(gpus: &str, narrowing: &[Unit<'static>], settings: &[(&str, &str)]) -> String {
        let mut options = Options::default();
        for (name, value) in settings {
            options.set(name, value).unwrap();
        }
        let wishes = RequestedGpus { native: vec![Target::from_arch("sm_86").unwrap()], ..RequestedGpus::default() };
        match choose(&options, &[Unit::sample("k.o", gpus, "")], narrowing, &wishes) {
            Ok((variants, remarks)) => text::join(variants, " ") + &text::join(remarks.about_options.warnings, ""),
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
