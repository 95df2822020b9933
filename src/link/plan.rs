//! Each device link, ready to run: its recipe and its inputs.

use std::ffi::OsString;

use super::{
    Log,
    members::{DeviceCodeSources, DeviceMembers},
    nvcc::Nvlink,
    units::unit::UnitSource,
};
use crate::{
    backend::{Command, Input, Needs, Recipe, Setup},
    base::{Arena, Event, Result, Vendor, text},
};

pub(super) struct DeviceLinkPlan<'p, 'a> {
    pub(super) command: &'p Command,
    pub(super) recipe: Recipe<'p>,
    pub(super) members: DeviceMembers<'p, 'a>,
    /// One for each member.
    pub(super) inputs: Vec<Input<'p, 'a>>,
    pub(super) nvlink: Nvlink<'a>,
    /// The shared libraries that the host must load for the CPU device, as its line spells them.
    pub(super) shared_libraries: Vec<OsString>,
}

pub(super) fn make<'p, 'a>(
    commands: &'p [Command],
    members: Vec<DeviceMembers<'p, 'a>>,
    sources: &DeviceCodeSources<'_, 'a>,
    setup: &Setup<'_>,
    arena: &'a Arena,
    log: Log<'_>,
) -> Result<Vec<DeviceLinkPlan<'p, 'a>>> {
    let mut plans = Vec::new();
    for (command, mut members) in commands.iter().zip(members) {
        let nvlink = Nvlink::plan(command, &mut members.linked, sources, arena)?;
        let libraries = sources.host_libraries(command).map(|libraries| libraries.arguments(&needs(&members)));
        let mut arguments = libraries.unwrap_or_default();
        arguments.libraries.extend_from_slice(&nvlink.options);
        let shared_libraries = std::mem::take(&mut arguments.for_host);
        let mut recipe = Recipe::new(command, arguments, arena);
        let mut inputs: Vec<Input<'p, 'a>> = members.linked.iter().map(|member| member.input()).collect();
        nvlink.replace_inputs(&mut inputs);
        recipe.adapt(&mut inputs, setup, arena)?;
        describe(&recipe, &members, log);
        plans.push(DeviceLinkPlan { command, recipe, members, inputs, nvlink, shared_libraries });
    }
    Ok(plans)
}

fn needs<'a>(members: &DeviceMembers<'_, 'a>) -> Needs<'a> {
    let on_device = members.linked.iter().flat_map(|member| &member.symbols).filter(|symbol| !symbol.is_defined());
    let on_host =
        members.linked.iter().flat_map(|member| &member.unit.host_symbols).filter(|symbol| symbol.is_needed());
    Needs {
        on_device: on_device.map(|symbol| symbol.name).collect(),
        unresolved: members.unresolved.iter().map(|need| need.symbol).collect(),
        on_host: on_host.map(|symbol| symbol.name).collect(),
    }
}

fn describe(recipe: &Recipe<'_>, members: &DeviceMembers<'_, '_>, log: Log<'_>) {
    let variant = recipe.variant;
    if log.explains || log.dry_run {
        // Start-up files and search folders are the toolchain's, and would bury the rest.
        let is_shown =
            |word: &OsString| matches!(word.as_encoded_bytes(), [b'-', second, ..] if !matches!(second, b'L' | b'l'));
        let options = recipe.options().filter(|word| variant.target.vendor() != Vendor::Cpu || is_shown(word));
        let with = if variant.options.is_empty() { "" } else { " with " };
        let (own, all) = (text::shell_line(&variant.options), text::shell_line(options));
        let line = format!("target {variant} ({}){with}{own}, linker options: {all}", variant.kind);
        (log.observer)(Event::Explanation(line.trim_end()));
    }
    if let Some(level) = recipe.level {
        let work = if recipe.lto.only_generates_code { "needs code generation alone," } else { "is optimised" };
        log.explain(|| format!("{variant} {work} at -O{}, from {}", level.number, level.source));
    }
    for member in &members.linked {
        log.explain(|| match &member.pulled {
            Some(need) => format!("{variant} links {}: {need}", member.unit.origin),
            None => format!("{variant} links {}: {}", member.unit.origin, reason_for(member.unit.id.source)),
        });
    }
}

/// Why device code is linked although no symbol has led to it.
fn reason_for(source: UnitSource) -> &'static str {
    match source {
        UnitSource::Host => "it is part of the program",
        UnitSource::Unextracted(_) => "it holds the device code for host code that is part of the program",
        UnitSource::Named(_) => "the options of the device link name it",
    }
}
