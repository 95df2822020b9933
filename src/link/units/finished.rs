//! The device code that another tool has linked already, and that this link therefore leaves alone.

use super::{
    ProgramUnits,
    prelinked::{self, PrelinkTool, Prelinked},
    regions,
    unit::{DeviceCode, Unit, is_named},
};
use crate::{
    base::{Arena, Diagnostic, OffloadKind, Origin, Result, Symbol, Vendor},
    format::{
        host::read::{self, SectionRole},
        images, payload,
    },
    link::{
        Findings, Log, Options,
        check::{self, entries::ImageSymbols, overrides},
        nvcc,
    },
    linkers::{
        inputs::{HostSelection, LoadedObject},
        line::LinkLine,
    },
    registration,
};

const BEHIND_LLVM: &str =
    "LLVM's wrapper linked the device code before fatlink was started; add -B and the folder from `fatlink setup`";

/// An object with finished device code.
struct FinishedObject<'o, 'a> {
    object: &'o LoadedObject<'a>,
    symbols: Vec<Symbol<'a>>,
    /// The kinds whose entries it registers, if a linker wrapper has made it for this very link.
    registers: Vec<OffloadKind>,
    /// The same if `fatlink wrap` has made it.
    wraps: Vec<OffloadKind>,
    /// Whether it holds what Intel's compiler has linked of the program's SYCL and SPIR-V code.
    is_intels_link: bool,
}

impl<'o, 'a> FinishedObject<'o, 'a> {
    fn read(object: &'o LoadedObject<'a>, arena: &'a Arena) -> Result<Self> {
        let sections = read::device_sections(object.bytes, arena)?;
        let finished = sections.iter().find(|section| section.role == SectionRole::Finished);
        Ok(Self {
            object,
            symbols: read::symbols(object.bytes)?,
            registers: registration::already_registered(object.bytes)?,
            wraps: registration::wrapped_kinds(object.bytes)?,
            is_intels_link: finished.is_some_and(|section| !section.has_containers()),
        })
    }

    /// Whether it holds the bundle that clang has linked for the objects of HIP's old driver.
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
    let is_new_bundle =
        |found: &&FinishedObject<'_, 'a>| found.is_old_drivers_bundle() && found.object.member.is_none();
    if let Some(bundle) = finished.iter().find(is_new_bundle)
        && let Some(clang) = options.clang.as_ref().filter(|clang| clang.links_relocatable_hip() && !options.no_check)
    {
        log.report(check::old_driver::members(clang, bundle.object.bytes, units, selection, line, arena)?)?;
    }

    // `nvcc -dlink`, or clang's link for HIP's old driver, has defined what these objects wait for.
    units.retain(|unit| {
        let awaited = unit.constructor.iter().flat_map(|constructor| &constructor.awaited);
        let mut awaited = awaited.filter(|name| !is_named(name, b"__hip_gpubin_handle")).peekable();
        awaited.peek().is_none() || !awaited.all(|name| selection.provides(name))
    });
    // That link also took the helpers that have no kernel, and so wait for nothing.
    let has_old_drivers_bundle = finished.iter().any(FinishedObject::is_old_drivers_bundle);
    if has_old_drivers_bundle && units.iter().all(|unit| unit.old_driver_symbols().next().is_none()) {
        units.retain(|unit| !unit.is_bundled);
    }
    if finished.iter().any(|object| object.is_intels_link) {
        let is_intels =
            |code: &DeviceCode<'_>| code.kind == Some(OffloadKind::Sycl) || code.image.target.vendor() == Vendor::Spirv;
        units.retain(|unit| !unit.code.iter().any(is_intels));
    }
    for kind in OffloadKind::LINKED {
        let wrapped = finished.iter().filter(|finished| finished.wraps.contains(&kind));
        let wrapped: Vec<&Origin> = wrapped.map(|finished| &finished.object.origin).collect();
        log.report(leave_to_wrapped(units, kind, &wrapped))?;
        if let Some(FinishedObject { object, .. }) = finished.iter().find(|finished| finished.registers.contains(&kind))
        {
            log.detail(&format!("{} already registers the {kind} device code", object.origin));
            log.report(leave_to_registrar(options, units, kind, object.bytes, arena)?)?;
        }
    }
    units.retain(|unit| !unit.is_empty());
    Ok(())
}

/// The tools that have linked device code for this very link. A device link inside a library is that library's affair.
fn tools_of_this_link(options: &Options, units: &[Unit<'_>], finished: &[FinishedObject<'_, '_>]) -> Prelinked {
    let mut found = Prelinked::default();
    for finished in
        finished.iter().filter(|finished| finished.object.origin.member().is_none() && finished.wraps.is_empty())
    {
        if let Some(unit) = nvcc::first_linked_by(&finished.symbols, units)
            && !registration::is_ours(finished.object.bytes)
        {
            found.add(PrelinkTool::of_device_link(&finished.object.origin), Some(&unit.origin));
        }
        if finished.is_old_drivers_bundle() && prelinked::may_follow_old_hip_driver(options) {
            found.add(PrelinkTool::OldHipDriver, None);
        }
        for &kind in &finished.registers {
            if let Some(unit) = units.iter().find(|unit| unit.has_code_of(kind) && !unit.registers_itself()) {
                found.add(PrelinkTool::LlvmWrapper, Some(&unit.origin));
            }
        }
    }
    found
}

/// An object from `fatlink wrap` registers every entry of `kind` with its own images, so it must be the only one to.
fn leave_to_wrapped(units: &mut [Unit<'_>], kind: OffloadKind, wrapped: &[&Origin]) -> Findings {
    let mut findings = Findings::default();
    let Some((first, others)) = wrapped.split_first() else { return findings };
    let fresh = units.iter().filter(|unit| unit.has_code_of(kind) && !unit.registers_itself()).map(|unit| &unit.origin);
    let has_entries = units.iter().any(|unit| unit.entries_of(kind).next().is_some());
    if let Some(second) = others.iter().copied().chain(fresh).next().filter(|_| has_entries) {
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

/// Another wrapper's object already registers every entry of `kind`. Its images are checked, and no more is done.
fn leave_to_registrar<'a>(
    options: &Options,
    units: &mut [Unit<'a>],
    kind: OffloadKind,
    registrar: &'a [u8],
    arena: &'a Arena,
) -> Result<Findings> {
    let mut findings = Findings::default();
    let mut offers = Vec::new();
    for image in images::in_object(registrar, arena)? {
        let stored = image.stored;
        if image.role == SectionRole::Finished && stored.kind.unwrap_or(OffloadKind::Cuda) == kind {
            let bytes = stored.bytes(arena)?;
            findings.errors.extend(check::loadable::fault(bytes, &stored.target));
            let names = payload::defined_names(bytes)?;
            offers.push(ImageSymbols { label: stored.target.to_string(), target: stored.target, names });
        }
    }
    if !options.choice.rules.is_empty() || !options.choice.options.is_empty() {
        findings.warnings.push(
            Diagnostic::new(format!("--offload and -Xoffload have no effect on the {kind} device code"))
                .help(BEHIND_LLVM),
        );
    }
    check::entries::check(units, kind, &offers, &[], Some(BEHIND_LLVM), &mut findings);
    if kind == OffloadKind::OpenMp {
        regions::refuse_namesakes(units, BEHIND_LLVM, &mut findings);
    }
    let all: Vec<&Unit<'a>> = units.iter().collect();
    for ImageSymbols { target, .. } in &offers {
        findings
            .errors
            .extend(overrides::lost(&all, kind, target, |unit| unit.serves(target)).map(|lost| lost.finding(target)));
    }
    for unit in units.iter_mut().filter(|unit| !unit.registers_itself()) {
        unit.code.retain(|code| code.kind != Some(kind));
        unit.entries.retain(|entry| entry.kind != Some(kind));
    }
    Ok(findings)
}
