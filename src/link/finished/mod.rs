//! Takes the device code that another tool has linked already out of this link.
//!
//! Such *finished* code arrives in an object that `nvcc -dlink`, HIP's old driver, LLVM's linker wrapper, `fatlink
//! wrap` or Intel's compiler has written. The user's objects still carry their unlinked device code (their *units*),
//! and linking that again would register it twice. An *entry* is clang's record of one kernel or device variable.
//!
//! `stages.rs` calls [`leave_out`] after reading the units. *HIP's old driver* is clang without `--offload-new-driver`,
//! and its linked code is a *bundle*. `fatlink wrap` makes an object that registers the user's ready-made *images*,
//! which are device code for one GPU each. A `kind` is a language. An object from nvcc or the old driver has a
//! *constructor* in place of entries, whose undefined (`awaited`) symbols a device link defines.

pub(super) mod prelinked;

use self::prelinked::{PrelinkTool, Prelinked};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Origin, Result, Symbol, Vendor},
    format::{
        host::read::{self, SectionRole},
        images, payload,
    },
    link::{
        Findings, Log, Options,
        check::{self, entries::ImageSymbols},
        nvcc,
        units::{
            ProgramUnits, overrides, regions,
            unit::{DeviceCode, Unit, is_named},
        },
    },
    linkers::{
        inputs::{HostSelection, LoadedObject},
        line::LinkLine,
    },
    registration,
};

/// The advice for a fault that fatlink cannot mend because LLVM's wrapper has made the device link.
const RUN_BEFORE_WRAPPER_HELP: &str =
    "LLVM's wrapper linked the device code before fatlink was started; add -B and the folder from `fatlink setup`";

/// An object with finished device code.
struct FinishedObject<'o, 'a> {
    object: &'o LoadedObject<'a>,
    symbols: Vec<Symbol<'a>>,
    /// The languages whose entries the object registers, if a linker wrapper has made it for this very link.
    registered_kinds: Vec<OffloadKind>,
    /// The languages whose entries the object registers, if `fatlink wrap` has made it.
    wrapped_kinds: Vec<OffloadKind>,
    /// Whether the object holds the program's SYCL and SPIR-V code as Intel's compiler has linked it.
    is_intels_link: bool,
}

impl<'o, 'a> FinishedObject<'o, 'a> {
    fn read(object: &'o LoadedObject<'a>, arena: &'a Arena) -> Result<Self> {
        let sections = read::device_sections(object.bytes, arena)?;
        let finished = sections.iter().find(|section| section.role == SectionRole::Finished);
        Ok(Self {
            object,
            symbols: read::symbols(object.bytes)?,
            registered_kinds: registration::already_registered(object.bytes)?,
            wrapped_kinds: registration::wrapped_kinds(object.bytes)?,
            is_intels_link: finished.is_some_and(|section| !section.has_containers()),
        })
    }

    /// Whether the object holds the fat binary that clang has linked for the objects of HIP's old driver.
    fn is_old_drivers_bundle(&self) -> bool {
        self.symbols.iter().any(|symbol| symbol.is_defined() && is_named(symbol.name, b"__hip_fatbin"))
    }
}

/// Takes the code that is linked already out of the program, checks what can be checked of it, and tells the user.
pub(in crate::link) fn leave_out<'a>(
    program: &mut ProgramUnits<'a>,
    selection: &HostSelection<'a>,
    options: &Options,
    line: &LinkLine,
    arena: &'a Arena,
    log: Log<'_>,
) -> Result<()> {
    let objects = program.finished.iter().map(|&index| &selection.loaded[index]);
    let read = |object| FinishedObject::read(object, arena).map_err(|error| error.within(&object.origin));
    let finished: Vec<FinishedObject<'_, 'a>> = objects.map(read).collect::<Result<_>>()?;
    let units = &mut program.units;
    tools_of_this_link(options, units, &finished).report(options, log)?;
    // If HIP's old driver has just made the device link, check which archive members it took.
    let is_new_bundle =
        |finished: &&FinishedObject<'_, 'a>| finished.is_old_drivers_bundle() && finished.object.member.is_none();
    if let Some(bundle) = finished.iter().find(is_new_bundle)
        && let Some(clang) = options.clang.as_ref().filter(|clang| clang.links_relocatable_hip() && !options.no_check)
    {
        log.report(check::old_driver::members(clang, bundle.object.bytes, units, selection, line, arena)?)?;
    }

    units.retain(|unit| !has_its_device_link(unit, selection));
    remove_old_drivers_helpers(units, &finished);
    remove_intels_units(units, &finished);
    for kind in OffloadKind::LINKED {
        let wrapped = finished.iter().filter(|finished| finished.wrapped_kinds.contains(&kind));
        let wrapped: Vec<&Origin> = wrapped.map(|finished| &finished.object.origin).collect();
        log.report(leave_to_wrapped(units, kind, &wrapped))?;
        if let Some(FinishedObject { object, .. }) =
            finished.iter().find(|finished| finished.registered_kinds.contains(&kind))
        {
            log.detail(&format!("{} already registers the {kind} device code", object.origin));
            log.report(leave_to_registrar(options, units, kind, object.bytes, arena)?)?;
        }
    }
    units.retain(|unit| !unit.is_empty());
    Ok(())
}

/// Whether the command line already defines all that the unit's constructor waits for. The definitions come from
/// `nvcc -dlink`, or from clang's link for HIP's old driver.
fn has_its_device_link(unit: &Unit<'_>, selection: &HostSelection<'_>) -> bool {
    let awaited = unit.constructor.iter().flat_map(|constructor| &constructor.awaited);
    let mut awaited = awaited.filter(|name| !is_named(name, b"__hip_gpubin_handle")).peekable();
    awaited.peek().is_some() && awaited.all(|name| selection.provides(name))
}

/// Removes the remaining units of HIP's old driver, if that driver has made a device link and no unit still waits for
/// one. These units have no kernel and so wait for nothing, but the driver's link took them too.
fn remove_old_drivers_helpers(units: &mut Vec<Unit<'_>>, finished: &[FinishedObject<'_, '_>]) {
    let has_old_drivers_bundle = finished.iter().any(FinishedObject::is_old_drivers_bundle);
    if has_old_drivers_bundle && units.iter().all(|unit| unit.old_driver_symbols().next().is_none()) {
        units.retain(|unit| !unit.is_bundled);
    }
}

/// Removes the units with SYCL or SPIR-V code, if Intel's compiler has linked that code.
fn remove_intels_units(units: &mut Vec<Unit<'_>>, finished: &[FinishedObject<'_, '_>]) {
    if finished.iter().any(|object| object.is_intels_link) {
        let is_intels =
            |code: &DeviceCode<'_>| code.kind == Some(OffloadKind::Sycl) || code.image.target.vendor() == Vendor::Spirv;
        units.retain(|unit| !unit.code.iter().any(is_intels));
    }
}

/// The other tools that have linked device code for this very link. A device link inside an archive does not count,
/// since it was made when that library was built.
fn tools_of_this_link(options: &Options, units: &[Unit<'_>], finished: &[FinishedObject<'_, '_>]) -> Prelinked {
    let mut tools = Prelinked::default();
    for finished in finished
        .iter()
        .filter(|finished| finished.object.origin.member().is_none() && finished.wrapped_kinds.is_empty())
    {
        if let Some(unit) = nvcc::first_linked_by(&finished.symbols, units)
            && !registration::is_ours(finished.object.bytes)
        {
            tools.add(PrelinkTool::of_device_link(&finished.object.origin), Some(&unit.origin));
        }
        if finished.is_old_drivers_bundle() && prelinked::may_follow_old_hip_driver(options) {
            tools.add(PrelinkTool::OldHipDriver, None);
        }
        for &kind in &finished.registered_kinds {
            if let Some(unit) = units.iter().find(|unit| unit.has_code_of(kind) && !unit.registers_itself()) {
                tools.add(PrelinkTool::LlvmWrapper, Some(&unit.origin));
            }
        }
    }
    tools
}

/// Leaves the entries of language `kind` to the objects from `fatlink wrap`, which `wrapped` lists. Such an object
/// registers every entry in the program with its own images, so it is an error if there is a second one, or a unit that
/// fatlink would register.
fn leave_to_wrapped(units: &mut [Unit<'_>], kind: OffloadKind, wrapped: &[&Origin]) -> Findings {
    let mut findings = Findings::default();
    let Some((first, others)) = wrapped.split_first() else { return findings };
    let unlinked =
        units.iter().filter(|unit| unit.has_code_of(kind) && !unit.registers_itself()).map(|unit| &unit.origin);
    let has_entries = units.iter().any(|unit| unit.entries_of(kind).next().is_some());
    if has_entries && let Some(second) = others.iter().copied().chain(unlinked).next() {
        let message = format!("{first} and {second} would both register every {kind} kernel, each with its own images");
        findings.errors.push(
            Diagnostic::new(message)
                .help("link the device code into one image for each GPU, or `fatlink pack` it instead of wrapping it"),
        );
    }
    for unit in units.iter_mut().filter(|unit| !unit.has_code_of(kind)) {
        unit.entries.retain(|entry| entry.kind != Some(kind));
    }
    findings
}

/// Leaves the code and entries of language `kind` to `registrar`, the object in which another linker wrapper has linked
/// and registered them. The registrar's images are checked against the units before the units lose that code.
fn leave_to_registrar<'a>(
    options: &Options,
    units: &mut [Unit<'a>],
    kind: OffloadKind,
    registrar: &'a [u8],
    arena: &'a Arena,
) -> Result<Findings> {
    let mut findings = Findings::default();
    let mut image_symbols = Vec::new();
    for image in images::in_object(registrar, arena)? {
        let stored = image.stored;
        if image.role == SectionRole::Finished && stored.kind.unwrap_or(OffloadKind::Cuda) == kind {
            let bytes = stored.bytes(arena)?;
            findings.errors.extend(check::loadable::fault(bytes, &stored.target));
            let names = payload::defined_names(bytes)?;
            image_symbols.push(ImageSymbols { label: stored.target.to_string(), target: stored.target, names });
        }
    }
    if !options.choice.rules.is_empty() || !options.choice.options.is_empty() {
        findings.warnings.push(
            Diagnostic::new(format!("--offload and -Xoffload have no effect on the {kind} device code"))
                .help(RUN_BEFORE_WRAPPER_HELP),
        );
    }
    check::entries::check(units, kind, &image_symbols, &[], Some(RUN_BEFORE_WRAPPER_HELP), &mut findings);
    if kind == OffloadKind::OpenMp {
        regions::refuse_name_clashes(units, RUN_BEFORE_WRAPPER_HELP, &mut findings);
    }
    let all_units: Vec<&Unit<'a>> = units.iter().collect();
    for ImageSymbols { target, .. } in &image_symbols {
        if let Some(lost) = overrides::lost(&all_units, kind, target, |unit| unit.serves(target)) {
            findings.errors.push(lost.finding(target));
        }
    }
    for unit in units.iter_mut().filter(|unit| !unit.registers_itself()) {
        unit.code.retain(|code| code.kind != Some(kind));
        unit.entries.retain(|entry| entry.kind != Some(kind));
    }
    Ok(findings)
}
