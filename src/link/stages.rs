//! This file runs the stages of a link, in the order of the table in docs/contributing/architecture.md.
//!
//! The device links come before the host link, so fatlink must *forecast* which objects and archive members the host
//! linker will load. It links the device code of those objects, runs the host linker, and compares the linker's report
//! of what it loaded with the forecast. If the two differ, another *attempt* starts from the reported list.
//!
//! A *unit* is the device code of one object. A *plain* link is one that has no device code to link. A *twin* is a
//! static library with the same objects as a shared library from nvcc, and supplies their device code.
//!
//! A *device link* links the device code for one GPU into an *image*. The *registration object* is the object that
//! fatlink adds to the host link to hand the images to the GPU runtimes. `link/mod.rs` calls [`run`] with the host
//! linker's arguments.

use std::cell::OnceCell;

use super::{
    HostInputs, LinkContext, LinkOutcome, LinkerArgs, Log, Options, Report,
    device_pipeline::{CommandSource, DevicePipeline},
    driver::Clang,
    finished,
    host::{Forecast, ForecastVerdict, HostLinker, PreparedHostLink, Runtimes, Substitutes},
    images_only,
    log::HeldMessages,
    nvcc, register,
    units::{ProgramUnits, foreign, regions},
};
use crate::{
    base::{Arena, Error, ErrorKind, Event, Observer, Result},
    jobs::exec::Runner,
    linkers::inputs::{Correction, Inputs},
};

/// The limit on attempts at one link. The second attempt nearly always succeeds. More are needed only if a correction
/// brings in archives that lead to further archives.
const MOST_ATTEMPTS: usize = 6;

/// What `--explain` says of a link that has no device code.
const NOTHING_TO_LINK: &str = "no object in this link has device code that is still to be linked";
/// What `--explain` says of a link whose device code an earlier step has linked.
const ONLY_HOST_LEFT: &str = "the device code was finished in an earlier step, so only the host link is left";

/// How an attempt at a link has ended.
enum Attempt<'a> {
    /// No further attempt is needed.
    Done(LinkOutcome),
    /// The host linker loads other objects than the attempt had assumed.
    Mistaken(Box<Correction<'a>>),
}

/// What is left to do once the device code has been dealt with.
enum RemainingWork<'a> {
    /// fatlink makes no host link: another tool takes the link over, or only images were asked for.
    Nothing(LinkOutcome),
    /// The host link runs as it was given, since there is no device code to register.
    PlainLink,
    /// The host link runs with the registration object added.
    HostLink(Box<PreparedHostLink<'a>>),
}

/// Runs every stage of the link that `args` asks for.
pub(super) fn run(options: &Options, args: LinkerArgs, observer: Observer<'_>) -> Result<LinkOutcome> {
    let arena = &Arena::default();
    let messages = &HeldMessages::new(observer);

    // Line
    let (line, given_args) = args.into_line(options);
    let hold = |event: Event<'_>| messages.hold(event);
    let log = Log::new(options, &line, &hold);
    let hints = &options.hints(&line);
    log.stage("scan");
    let link = LinkContext { options, line: &line, hints, arena, log, messages, given_args, scratch: OnceCell::new() };
    let outcome = link.link_until_confirmed();
    messages.release();
    outcome
}

impl<'a> LinkContext<'_, 'a> {
    /// Links with a forecast of what the host linker loads, and links again for as long as the linker reports something
    /// else.
    fn link_until_confirmed(&self) -> Result<LinkOutcome> {
        let linker = &HostLinker::find(self)?;
        if let Some((wrapper, wrapper_args)) =
            foreign::wrapper_for_options(self.options, self.line, linker.path(), self.hints, self.log)?
        {
            return linker.hand_over(&wrapper, wrapper_args);
        } else if self.options.is_compilation() {
            return self.compile(linker);
        }

        // Host selection
        let mut forecast = Forecast::make(self, linker)?;
        for _ in 0..MOST_ATTEMPTS {
            let attempt = match &forecast {
                Forecast::NoDeviceCode(inputs) => {
                    self.explain_plain_link(NOTHING_TO_LINK);
                    self.link_plainly(linker, inputs, None)?
                }
                Forecast::Selected(host) => self.attempt(linker, host)?,
            };
            let correction = match attempt {
                Attempt::Done(outcome) => return Ok(outcome),
                Attempt::Mistaken(correction) => *correction,
            };
            self.messages.discard();
            self.log.decision(&format!("linking again, since the host linker {}", correction.difference));
            forecast = Forecast::corrected(self, correction.selection)?;
        }
        let message = format!("{} loads other objects each time that it runs", linker.path().display());
        Err(Error::new(ErrorKind::Check, message).help("--fatlink-explain shows which; name them on the linker's line"))
    }

    /// Makes the device links and the host link once, on the assumption that the host linker loads the objects of
    /// `host`.
    fn attempt(&self, linker: &HostLinker<'_, 'a>, host: &HostInputs<'a>) -> Result<Attempt<'a>> {
        let remaining = match self.link_device_code(linker, host) {
            Ok(remaining) => remaining,
            // The forecast may be to blame: the fault may lie in an object that the linker would not load, or in the
            // lack of an object that it would load.
            Err(error) => {
                let correction = linker.probe(host, &error)?;
                return correction.map(|correction| Attempt::Mistaken(correction.into())).ok_or(error);
            }
        };
        let prepared = match remaining {
            RemainingWork::Nothing(outcome) => return Ok(Attempt::Done(outcome)),
            RemainingWork::PlainLink => return self.link_plainly(linker, &host.selection.inputs, Some(host)),
            RemainingWork::HostLink(prepared) => prepared,
        };

        // Host link, and confirmation
        self.log.stage("host link");
        Ok(match linker.link(host, &prepared)? {
            ForecastVerdict::Confirmed => Attempt::Done(prepared.linked.outcome()),
            ForecastVerdict::Corrected(correction) => Attempt::Mistaken(correction),
        })
    }

    /// Tells `--explain` why there is no device link. Nothing is said under HIP's old driver (clang without
    /// `--offload-new-driver`), for which earlier runs of fatlink have made and explained the device links.
    fn explain_plain_link(&self, reason: &str) {
        if self.log.explains && !self.options.old_hip_driver().is_some_and(Clang::links_relocatable_hip) {
            self.log.explain(|| reason.to_owned());
        }
    }

    /// Makes a host link to which fatlink adds nothing. `host` is `None` if no objects were selected, because a quick
    /// look at the inputs showed no device code.
    fn link_plainly(
        &self,
        linker: &HostLinker<'_, 'a>,
        inputs: &Inputs<'a>,
        host: Option<&HostInputs<'a>>,
    ) -> Result<Attempt<'a>> {
        if self.options.emit_images.is_some() {
            return Err(Error::usage("--emit-images was given, but the inputs hold no device code to link"));
        }
        // The output of `-r` needs no check, since its offload entries (clang's records of kernels and variables) still
        // have their device code beside them.
        if self.options.no_check || self.line.only_prints_info() || self.line.relocatable() {
            return linker.hand_over(linker.path(), linker.plain_args()).map(Attempt::Done);
        }
        self.log.stage("host link");
        Ok(match linker.link_plainly(inputs, host)? {
            ForecastVerdict::Confirmed => Attempt::Done(LinkOutcome::Linked(Report::default())),
            ForecastVerdict::Corrected(correction) => Attempt::Mistaken(correction),
        })
    }

    /// Runs the stages between the forecast and the host link: it reads the units, links them, and writes the
    /// registration object.
    fn link_device_code(&self, linker: &HostLinker<'_, 'a>, host: &HostInputs<'a>) -> Result<RemainingWork<'a>> {
        let &Self { options, line, hints, arena, log, .. } = self;

        // Units
        let mut program = ProgramUnits::read(options, line, &host.selection, arena, log)?;
        finished::leave_out(&mut program, &host.selection, options, line, arena, log)?;
        program.add_packed_members(&host.selection, arena)?;
        let twins = host.nvcc.twins(&host.selection, &program.units, arena)?;
        program.units.extend(twins);
        if let Some((wrapper, wrapper_args)) =
            foreign::wrapper_for_code(&program, options, line, linker.path(), hints, log)?
        {
            return linker.hand_over(&wrapper, wrapper_args).map(RemainingWork::Nothing);
        } else if program.is_plain() && options.overrides().is_empty() {
            let has_linked_code = !program.finished.is_empty();
            self.explain_plain_link(if has_linked_code { ONLY_HOST_LEFT } else { NOTHING_TO_LINK });
            return Ok(RemainingWork::PlainLink);
        }
        log.report(regions::separate(&mut program.units, line.relocatable(), arena))?;
        let runtimes = Runtimes::find(&program, Some(host), options, line, hints, log)?;

        // From targets to check
        let options = &*nvcc::flags::in_effect(options, &program.units, hints)?;
        let runner = &options.runner(self.scratch()?, log.observer)?;
        let separately_linked = &host.separately_linked(&program);
        let pipeline = self.device_pipeline(&program, runner);
        let linked =
            DevicePipeline { options, host: Some(host), runtimes: &runtimes.added, separately_linked, ..pipeline }
                .run()?;
        if options.emit_images.is_some() {
            images_only::write(options, &line.output(), &program, &linked)?;
            return Ok(RemainingWork::Nothing(linked.outcome()));
        }

        // Register
        log.stage("register");
        let request = register::request(options, line, host, &program, &linked)?;
        let registration = register::write(&request, host, &program, self, runner)?;
        let substitutes = Substitutes::make(self, &host.selection, &program.units)?;
        let last_args =
            [linked.host_args(), register::linker_arguments(&request, linker.is_lld()), runtimes.args()].concat();
        Ok(RemainingWork::HostLink(Box::new(PreparedHostLink {
            program,
            linked,
            runtimes,
            substitutes,
            registration,
            last_args,
        })))
    }

    /// Serves `--emit-fatbin-only`, which clang uses while it compiles code that is not relocatable. The output is the
    /// fat binary, and there is no host link.
    fn compile(&self, linker: &HostLinker<'_, 'a>) -> Result<LinkOutcome> {
        let &Self { options, line, hints, arena, log, .. } = self;
        let mut program = ProgramUnits::of_device_code(options, line, arena)?;
        let source = images_only::name_after_source(&mut program);
        if let Some((wrapper, wrapper_args)) =
            foreign::wrapper_for_code(&program, options, line, linker.path(), hints, log)?
        {
            return linker.hand_over(&wrapper, wrapper_args);
        } else if program.is_plain() {
            return Err(Error::usage("--emit-fatbin-only was given, but the inputs hold no device code"));
        }
        let runner = &options.runner(self.scratch()?, log.observer)?;
        let record_name = source.unwrap_or_else(|| line.output());
        let linked = DevicePipeline { record_name, ..self.device_pipeline(&program, runner) }.run()?;
        images_only::write(options, &line.output(), &program, &linked)?;
        Ok(linked.outcome())
    }

    /// A pipeline for the program's units with no host side. Callers override the fields that differ.
    fn device_pipeline<'m>(&'m self, program: &'m ProgramUnits<'a>, runner: &'m Runner<'m>) -> DevicePipeline<'m, 'a> {
        DevicePipeline {
            options: self.options,
            line: self.line,
            hints: self.hints,
            units: &program.units,
            host: None,
            runtimes: &[],
            separately_linked: &[],
            commands: CommandSource::Chosen(&program.machine),
            record_name: self.line.output(),
            runner,
            arena: self.arena,
            log: self.log,
        }
    }
}
