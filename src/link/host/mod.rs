//! This folder has the host's side of a link: a forecast of the objects that the host linker will load, the run of that
//! linker, and a check that it loaded those objects.
//!
//! The forecast is needed because the device links come first, and must take the device code of exactly the objects and
//! archive members that end up in the program. This file makes the forecast with the models in [`crate::linkers`].
//!
//! A *device link* links the device code for one GPU into an *image*. `stages.rs` calls [`Forecast::make`] first, and
//! [`Forecast::corrected`] if the linker then reports other objects.

mod audit;
mod confirm;
mod linker;
mod output;
mod runtime;
mod substitutes;

#[cfg(feature = "cli")]
pub(crate) use self::linker::NESTED;
pub(super) use self::{
    linker::{ForecastVerdict, HostLinker, PreparedHostLink},
    runtime::Runtimes,
    substitutes::Substitutes,
};
use super::{HostInputs, LinkContext, finished::prelinked::may_follow_old_hip_driver, nvcc, reproduce};
use crate::{
    base::{Error, ErrorKind, Origin, Result},
    linkers::inputs::{self, HostSelection, Inputs},
};

/// What the host linker is expected to load.
pub(super) enum Forecast<'a> {
    /// A quick look at the inputs has shown no device code, so no objects were selected.
    NoDeviceCode(Box<Inputs<'a>>),
    /// The objects that the linker will load have been selected.
    Selected(Box<HostInputs<'a>>),
}

impl<'a> Forecast<'a> {
    /// Makes the first forecast, from fatlink's model of the linker.
    pub(super) fn make(link: &LinkContext<'_, 'a>, linker: &HostLinker<'_, 'a>) -> Result<Self> {
        let &LinkContext { options, line, arena, .. } = link;
        let inputs = inputs::open(line, &linker.program, arena)?;
        if line.only_prints_info() {
            return Ok(Self::NoDeviceCode(inputs.into()));
        }
        reproduce::write_if_asked(options, line, || inputs.with_members_libraries().files())?;
        if options.emit_images.is_some() {
            require_all(&inputs)?;
        }
        let has_device_code = inputs.may_hold_device_code()
            || !options.overrides().is_empty()
            || may_follow_old_hip_driver(options)
            // Members can name further libraries. Following those is slow, so it is left to the linker's report if
            // there will be one.
            || (!linker.will_report() && inputs.members_lead_to_device_code());
        if !has_device_code {
            return Ok(Self::NoDeviceCode(inputs.into()));
        }

        link.log.stage("resolve");
        let mut selection = inputs.select()?;
        let nvcc = nvcc::Modules::find(&selection, arena);
        let wanted = nvcc.wanted_symbols();
        if !wanted.is_empty() {
            // The wanted members of nvcc's archives may need further members, so the selection is made again with them.
            selection = inputs::open(&line.with_undefined(&wanted), &linker.program, arena)?.select()?;
        }
        Ok(Self::Selected(HostInputs { selection, nvcc }.into()))
    }

    /// Makes the next forecast from `selection`, which is what the linker has reported that it loads.
    pub(super) fn corrected(link: &LinkContext<'_, 'a>, selection: HostSelection<'a>) -> Result<Self> {
        reproduce::write_if_asked(link.options, link.line, || selection.inputs.files())?;
        link.log.stage("resolve");
        let nvcc = nvcc::Modules::find(&selection, link.arena);
        let selection = selection.with_members_defining(&nvcc.wanted_symbols())?;
        Ok(Self::Selected(HostInputs { selection, nvcc }.into()))
    }
}

/// Fails if an input is missing or of no known format. `--emit-images` needs this check, since no host link follows
/// that would report such an input. A GPU's runtime library may be missing, as it has no device code for the images.
fn require_all(inputs: &Inputs<'_>) -> Result<()> {
    let missing = inputs.missing().iter().find(|name| !runtime::is_runtime_option(name));
    let error = match (missing, inputs.unknown().first()) {
        (Some(name), _) => Error::new(ErrorKind::Io, format!("cannot find or read {}", name.display())),
        (_, Some(path)) => Error::damaged("this is no object, library or linker script").within(&Origin::file(path)),
        _ => return Ok(()),
    };
    Err(error.note("the images would lack its device code").help("correct the name, or take it off the line"))
}
