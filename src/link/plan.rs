//! Turns each device linker's command, and the device code that was selected for it, into a plan that is ready to run.
//!
//! A *device link* links the device code of one language for one target, and that pair is its *variant*. Its *members*
//! are the pieces of device code that it takes, each from a *unit*, which is one object file. The *CPU device* is the
//! host's own CPU, used as an OpenMP device. `device_pipeline.rs` calls [`make`], and `device/mod.rs` runs the plans.

use std::ffi::OsString;

use super::{
    Log,
    members::{DeviceCodeSources, DeviceMembers},
    nvcc::Nvlink,
    units::unit::UnitSource,
};
use crate::{
    backend::{BackendSetup, DeviceCommand, DeviceInput, Recipe, ReferencedSymbols},
    base::{Arena, Event, Result, Vendor, text},
};

/// One device link, ready to run.
pub(super) struct DeviceLinkPlan<'p, 'a> {
    /// The link's target, its tools and its command line.
    pub(super) command: &'p DeviceCommand,
    /// The command with its final arguments, adapted to the inputs.
    pub(super) recipe: Recipe<'p>,
    /// The device code that the link takes, and the symbols that none of it defines.
    pub(super) members: DeviceMembers<'p, 'a>,
    /// What the device linker is given for each of `members.linked`, in the same order.
    pub(super) inputs: Vec<DeviceInput<'p, 'a>>,
    /// What NVIDIA's device linker needs besides the members' images. It is empty for other linkers.
    pub(super) nvlink: Nvlink<'a>,
    /// The shared libraries that the host must load because code for the CPU device calls them, as arguments for the
    /// host linker.
    pub(super) shared_libraries: Vec<OsString>,
}

/// Makes a plan for each of `commands`. `members` has one element for each command, in the same order.
pub(super) fn make<'p, 'a>(
    commands: &'p [DeviceCommand],
    members: Vec<DeviceMembers<'p, 'a>>,
    sources: &DeviceCodeSources<'_, 'a>,
    setup: &BackendSetup<'_>,
    arena: &'a Arena,
    log: Log<'_>,
) -> Result<Vec<DeviceLinkPlan<'p, 'a>>> {
    let mut plans = Vec::new();
    for (command, mut members) in commands.iter().zip(members) {
        let nvlink = Nvlink::plan(command, &mut members.linked, sources, arena)?;
        let libraries =
            sources.host_libraries(command).map(|libraries| libraries.arguments(&referenced_symbols(&members)));
        let mut arguments = libraries.unwrap_or_default();
        arguments.libraries.extend_from_slice(&nvlink.options);
        let shared_libraries = std::mem::take(&mut arguments.for_host);
        let mut recipe = Recipe::new(command, arguments, arena);
        let mut inputs: Vec<DeviceInput<'p, 'a>> = members.linked.iter().map(|member| member.input()).collect();
        nvlink.replace_inputs(&mut inputs);
        recipe.adapt(&mut inputs, setup, arena)?;
        describe(&recipe, &members, log);
        plans.push(DeviceLinkPlan { command, recipe, members, inputs, nvlink, shared_libraries });
    }
    Ok(plans)
}

/// The symbols that the members refer to, which decide the host libraries that a link for the CPU device gets.
fn referenced_symbols<'a>(members: &DeviceMembers<'_, 'a>) -> ReferencedSymbols<'a> {
    let on_device = members.linked.iter().flat_map(|member| &member.symbols).filter(|symbol| !symbol.is_defined());
    let on_host =
        members.linked.iter().flat_map(|member| &member.unit.host_symbols).filter(|symbol| symbol.is_needed());
    ReferencedSymbols {
        on_device: on_device.map(|symbol| symbol.name).collect(),
        unresolved: members.unresolved.iter().map(|need| need.symbol).collect(),
        on_host: on_host.map(|symbol| symbol.name).collect(),
    }
}

/// Explains a link to the user: its target and options, its optimisation level, and why each member is in it.
fn describe(recipe: &Recipe<'_>, members: &DeviceMembers<'_, '_>, log: Log<'_>) {
    let variant = recipe.variant;
    if log.explains || log.dry_run {
        // A link for the CPU device has the toolchain's start-up files, libraries and search folders on its line. They
        // are not shown, since they would bury the other options.
        let is_shown =
            |arg: &OsString| matches!(arg.as_encoded_bytes(), [b'-', second, ..] if !matches!(second, b'L' | b'l'));
        let options = recipe.options().filter(|arg| variant.target.vendor() != Vendor::Cpu || is_shown(arg));
        let with = if variant.options.is_empty() { "" } else { " with " };
        let variant_options = text::shell_line(&variant.options);
        let linker_options = text::shell_line(options);
        let line =
            format!("target {variant} ({}){with}{variant_options}, linker options: {linker_options}", variant.kind);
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
