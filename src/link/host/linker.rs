//! Runs the real host linker, and checks what it has loaded and written.
//!
//! fatlink links the device code of the objects that it expects the host linker to load. That expectation is the
//! *forecast*. Where it can, fatlink adds options that make the linker print a *report* of what it loads. If the report
//! differs from the forecast in a way that matters, the output is removed and the caller gets a *correction* to link
//! again with.
//!
//! `stages.rs` calls [`HostLinker::link`] once the device code is linked, or [`HostLinker::link_plainly`] if there is
//! none. The *registration object* is the object that fatlink adds to hand the device code to the GPU runtimes. A
//! `selection` is the forecast's list of objects, and the *scratch folder* holds the link's temporary files.

use std::{
    cell::OnceCell,
    ffi::{OsStr, OsString},
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::Command,
};

use foldhash::{HashMap, HashSet};

use super::{HostInputs, Runtimes, Substitutes, audit, confirm::ReportedRun, output};
use crate::{
    backend::toolchain::real_linker,
    base::{
        Diagnostic, Error, ErrorKind, Event, Result,
        sys::{
            files,
            process::{self, Capture, LinkerRun},
        },
        text,
    },
    format::host::{archive::File, read},
    link::{
        LinkContext, LinkOutcome, Report,
        check::variables::{self, SecondCopy},
        device::LinkedImages,
        nvcc,
        units::ProgramUnits,
    },
    linkers::{
        LinkerProgram,
        inputs::{Correction, HostSelection, Inputs},
        line::{self, Flavor, LinkLine},
        report::{LoadReport, TraceRequest},
    },
};

/// The environment variable that fatlink sets for the host linker. If that linker is a script that finds fatlink on
/// `PATH`, the second fatlink sees the variable and steps aside instead of starting the script again.
pub(crate) const NESTED: &str = "_FATLINK_NESTED";

/// The host linker of one link.
pub(in crate::link) struct HostLinker<'l, 'a> {
    pub(super) program: LinkerProgram,
    link: &'l LinkContext<'l, 'a>,
}

/// The inputs that fatlink adds to the host link, and what they were made from.
pub(in crate::link) struct PreparedHostLink<'a> {
    /// The objects that have device code.
    pub(in crate::link) program: ProgramUnits<'a>,
    /// The linked device code for each GPU.
    pub(in crate::link) linked: LinkedImages<'a>,
    /// The GPU runtime libraries that fatlink adds, or has failed to find.
    pub(in crate::link) runtimes: Runtimes,
    /// The copies that the linker gets in the place of some inputs, and the command line that names them.
    pub(in crate::link) substitutes: Substitutes,
    /// The object that registers the device code with its runtimes.
    pub(in crate::link) registration: PathBuf,
    /// The arguments that go at the end of the command line, such as the runtime libraries.
    pub(in crate::link) last_args: Vec<OsString>,
}

/// What a run of the linker has shown of the forecast.
pub(in crate::link) enum ForecastVerdict<'a> {
    /// Nothing contradicts the forecast, and the output stays.
    Confirmed,
    /// The linker has loaded other objects, and the output has been removed.
    Corrected(Box<Correction<'a>>),
}

/// A run that is over, with the linker's report if it has given one.
struct FinishedRun<'a> {
    run: LinkerRun,
    report: Option<LoadReport<'a>>,
    /// Whether the linker's messages went straight to the terminal, so that the user has seen them.
    wrote_to_terminal: bool,
}

/// Whether the user is to see what a run of the linker prints.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkerMessages {
    Shown,
    /// The run only asks which objects the linker loads.
    Hidden,
}

impl<'l, 'a> HostLinker<'l, 'a> {
    /// Finds the real linker. A run that only helps clang to compile a source (`--emit-fatbin-only`) has no host link,
    /// so it takes the linker's name as given.
    pub(in crate::link) fn find(link: &'l LinkContext<'l, 'a>) -> Result<Self> {
        let path = if link.options.is_compilation() {
            link.options.linker.clone().unwrap_or_default()
        } else {
            real_linker::find(link.line.flavor(), link.line.args(), link.hints)?
        };
        Ok(Self { program: LinkerProgram::new(&path, link.line), link })
    }

    pub(in crate::link) fn path(&self) -> &Path {
        self.program.path()
    }

    pub(in crate::link) fn is_lld(&self) -> bool {
        self.program.is_lld()
    }

    /// Whether the linker will be run and asked what it loads. A linker that writes its output to a stream, such as
    /// standard output, cannot be asked.
    pub(super) fn will_report(&self) -> bool {
        let options = self.link.options;
        let output = self.link.line.output();
        let is_checked = !options.no_check && !options.dry_run && options.emit_images.is_none();
        is_checked && output != Path::new("-") && !files::is_stream(&output) && self.program.can_report()
    }

    /// Links with the registration object as the first input, and checks the linker's report and its output.
    pub(in crate::link) fn link(
        &self,
        host: &HostInputs<'a>,
        prepared: &PreparedHostLink<'a>,
    ) -> Result<ForecastVerdict<'a>> {
        let PreparedHostLink { program, linked, substitutes, .. } = prepared;
        let LinkContext { options, log, arena, .. } = *self.link;
        let scratch = self.link.scratch()?.path();
        let mut line = substitutes.line.clone();
        // The output of `-r` is edited before it gets its name.
        if line.relocatable() && !options.dry_run {
            line = line.with_output(&scratch.join("unsealed.o"));
        }
        let first_inputs = self.first_inputs(prepared, &line, scratch)?;
        let args = line.with_additions(&first_inputs, &[&prepared.last_args[..], &self.llvm_options()].concat());
        let Some(mut reported) =
            self.run(args, &line.output(), &host.selection.inputs, Some(&host.selection), LinkerMessages::Shown)?
        else {
            return Ok(ForecastVerdict::Confirmed);
        };

        log.stage("confirm");
        let added = first_inputs.iter().map(OsString::from).chain(prepared.last_args.iter().cloned());
        let context = ReportedRun {
            run: &reported.run,
            selection: &host.selection,
            added: &added.collect::<Vec<_>>(),
            withheld: &substitutes.withheld,
            nvcc: Some(&linked.nvcc),
            given_to_lto: OnceCell::new(),
            units: &program.units,
            arena,
        };
        if let Some(report) = &mut reported.report {
            substitutes.restore_originals(report);
            if let Some(correction) = Self::compare(report, &context)? {
                return Ok(self.reject(&reported, correction));
            }
        } else if !options.no_check {
            log.decision(&format!(
                "{} does not report what it loads, so only its output's entries are checked",
                self.path().display()
            ));
        }

        self.link.messages.release();
        reported.run.show().map_err(|failure| self.blame(failure, host, prepared))?;
        if reported.run.has_written() && !options.no_check {
            audit::check(&line.output(), Some(host), &program.units)?;
            self.check_variables(&linked.second_copies, &host.shared_libraries(), &line.output())?;
        }
        let written =
            output::HostOutput { path: &line.output(), added: &first_inputs, replacements: &substitutes.replacements };
        written.finish(self.link.line, &linked.files)?;
        reported.run.accept();
        Ok(ForecastVerdict::Confirmed)
    }

    /// The inputs that fatlink puts before the user's: the registration object, and a linker script if one is needed.
    fn first_inputs(&self, prepared: &PreparedHostLink<'a>, line: &LinkLine, scratch: &Path) -> Result<Vec<PathBuf>> {
        let mut inputs = vec![prepared.registration.clone()];
        let is_elf = line.flavor() == Flavor::Gnu && !line.is_mingw();
        // Under `--gc-sections` lld would discard the entries, which are the records of the kernels and variables to
        // register.
        if is_elf && line.has_flag("gc-sections") && self.is_lld() && !audit::has_script_for_entries(line) {
            let script = scratch.join("keep-entries.ld");
            files::write_atomically(&script, |out| {
                out.write_all(audit::keep_script(&prepared.program.units).as_bytes())
            })?;
            inputs.push(script);
        }
        Ok(inputs)
    }

    /// Runs the link as it was given, since there is no device code to register, and checks that the linker loads none.
    /// `host` is `None` if a quick look at the inputs showed no device code, so that no objects were selected.
    pub(in crate::link) fn link_plainly(
        &self,
        inputs: &Inputs<'a>,
        host: Option<&HostInputs<'a>>,
    ) -> Result<ForecastVerdict<'a>> {
        let output = self.link.line.output();
        let selection = host.map(|host| &host.selection);
        let Some(mut reported) = self.run(self.plain_args(), &output, inputs, selection, LinkerMessages::Shown)? else {
            return Ok(ForecastVerdict::Confirmed);
        };
        let correction = match (&reported.report, selection) {
            (None, _) => None,
            (Some(report), Some(selection)) => {
                Self::compare(report, &self.context_without_additions(&reported.run, selection))?
            }
            (Some(report), None) => self.overlooked_device_code(inputs, report, &reported.run)?,
        };
        if let Some(correction) = correction {
            return Ok(self.reject(&reported, correction));
        }
        self.link.messages.release();
        reported.run.show().map_err(|failure| self.blame_host_lto(failure, inputs, host))?;
        if reported.run.has_written() {
            audit::check(&output, host, &[])?;
            let libraries = host.map_or_else(|| inputs.shared_files(), HostInputs::shared_libraries);
            self.check_variables(&[], &libraries, &output)?;
        }
        reported.run.accept();
        Ok(ForecastVerdict::Confirmed)
    }

    /// Fails if the program would load two copies of one device variable. `own_copies` lists the variables that both
    /// the program and a library have, and those that two `libraries` have are found here.
    fn check_variables(&self, own_copies: &[SecondCopy], libraries: &[File<'a>], output: &Path) -> Result<()> {
        let in_pairs = variables::between_libraries(libraries, output, self.link.arena);
        self.link.log.report(variables::in_loaded_libraries(own_copies.iter().chain(&in_pairs), output))
    }

    /// A correction, if the linker has read a file with device code although the quick look at the inputs showed none.
    fn overlooked_device_code(
        &self,
        inputs: &Inputs<'a>,
        report: &LoadReport<'a>,
        run: &LinkerRun,
    ) -> Result<Option<Correction<'a>>> {
        let Some(path) = inputs.other_file_with_device_code(report) else { return Ok(None) };
        let selection = inputs.select()?;
        let correction = Self::compare(report, &self.context_without_additions(run, &selection))?;
        // Unlike the quick look, the full selection follows the libraries that members name. If it has the file, it is
        // the correction.
        let is_modelled = selection.inputs.other_file_with_device_code(report).is_none();
        let difference = format!("also reads {}", path.display());
        Ok(correction.or(is_modelled.then_some(Correction { selection, difference })))
    }

    /// Asks whether `error`, which stopped the link before the host linker ran, came from a wrong forecast. It runs the
    /// linker on the user's inputs, and returns a correction if the linker loads other objects than those of `host`.
    ///
    /// The linker writes only a file in the scratch folder. It usually fails for lack of the registration object, but
    /// only after it has chosen its inputs. If it stops earlier, there is no correction, and `error` stands.
    pub(in crate::link) fn probe(&self, host: &HostInputs<'a>, error: &Error) -> Result<Option<Correction<'a>>> {
        let selection = &host.selection;
        let may_be_the_forecast =
            matches!(error.kind(), ErrorKind::Check | ErrorKind::ToolFailed | ErrorKind::Unsupported);
        // The user must not wait for a whole LTO in order to see an error.
        let is_quick = || !selection.loaded.iter().any(|object| read::is_lto(object.bytes));
        if !may_be_the_forecast || self.link.line.flavor() != Flavor::Gnu || !self.will_report() || !is_quick() {
            return Ok(None);
        }
        let Ok(substitutes) = Substitutes::make(self.link, selection, &[]) else { return Ok(None) };
        let output = self.link.scratch()?.path().join("probe");
        let line =
            substitutes.line.without_side_outputs().with_undefined(&host.nvcc.wanted_symbols()).with_output(&output);
        self.link.log.detail("asking the host linker whether it loads the objects that the failure is about");
        let reported =
            self.run(line.args().to_vec(), &output, &selection.inputs, Some(selection), LinkerMessages::Hidden)?;
        let Some(FinishedRun { run, report: Some(mut report), .. }) = reported else { return Ok(None) };
        substitutes.restore_originals(&mut report);
        let context =
            ReportedRun { withheld: &substitutes.withheld, ..self.context_without_additions(&run, selection) };
        Ok(Self::compare(&report, &context).unwrap_or_default())
    }

    /// The context in which to read the report of a run to whose inputs fatlink has added nothing.
    fn context_without_additions<'r>(
        &self,
        run: &'r LinkerRun,
        selection: &'r HostSelection<'a>,
    ) -> ReportedRun<'r, 'a> {
        let arena = self.link.arena;
        ReportedRun {
            run,
            selection,
            added: &[],
            withheld: &[],
            nvcc: None,
            given_to_lto: OnceCell::new(),
            units: &[],
            arena,
        }
    }

    /// Compares the report with the forecast. If the linker has failed, an error in the comparison is dropped, since
    /// the linker's own message says more.
    fn compare(report: &LoadReport<'a>, context: &ReportedRun<'_, 'a>) -> Result<Option<Correction<'a>>> {
        let correction = context.selection.corrected(report, context);
        if context.run.has_succeeded() { correction } else { Ok(correction.unwrap_or_default()) }
    }

    /// Gives up a run that rested on a wrong forecast. If the user has seen the run's errors, a note withdraws them.
    fn reject(&self, reported: &FinishedRun<'a>, correction: Correction<'a>) -> ForecastVerdict<'a> {
        self.link.messages.discard();
        if reported.wrote_to_terminal && !reported.run.has_succeeded() {
            let note = format!(
                "the errors above no longer count: the linker {}, so fatlink links again",
                correction.difference
            );
            self.link.log.note(&Diagnostic::new(note));
            self.link.messages.release();
        }
        ForecastVerdict::Corrected(correction.into())
    }

    /// Replaces the error of a failed host link by its likely cause, if fatlink knows one. These causes are not
    /// reported before the link, since the command line may allow undefined symbols.
    fn blame(&self, failure: Error, host: &HostInputs<'a>, prepared: &PreparedHostLink<'a>) -> Error {
        let library_fault = if self.link.line.shared() { None } else { host.nvcc.twin_fault(&prepared.program.units) };
        match (library_fault, failure.kind()) {
            (Some(fault), kind @ ErrorKind::HostLinker(_)) => Error::from_diagnostic(kind, fault),
            _ => prepared.runtimes.blame(self.blame_host_lto(failure, &host.selection.inputs, Some(host))),
        }
    }

    /// Replaces the error of a failed host link if its cause is that nvcc's objects were compiled with `-flto`.
    fn blame_host_lto(&self, failure: Error, inputs: &Inputs<'a>, host: Option<&HostInputs<'a>>) -> Error {
        let may_run_lto = self.is_lld() || !self.link.line.values("plugin").is_empty();
        match failure.kind() {
            kind @ ErrorKind::HostLinker(_) if may_run_lto => nvcc::host_lto_fault(inputs, host, self.link.arena)
                .map_or(failure, |fault| Error::from_diagnostic(kind, fault)),
            _ => failure,
        }
    }

    /// The arguments for a link without device code. Response files stay unread if they can, since the linker knows its
    /// own quoting best.
    pub(in crate::link) fn plain_args(&self) -> Vec<OsString> {
        let expanded = self.link.line.args();
        // fatlink puts its own options first, but lld's `-flavor` must stay before them. It cannot if it is inside a
        // response file.
        let hides_flavor = |given: &Vec<OsString>| {
            expanded.first().is_some_and(|arg| arg == "-flavor") && given.first() != expanded.first()
        };
        let mut args =
            self.link.given_args.clone().filter(|given| !hides_flavor(given)).unwrap_or_else(|| expanded.to_vec());
        args.extend(self.llvm_options());
        args
    }

    /// The `-mllvm` options that clang has given its linker wrapper, spelled for the host linker's LTO. A linker
    /// without LTO gets none.
    fn llvm_options(&self) -> Vec<OsString> {
        let line = self.link.line;
        let values = self.link.options.wrapper.iter().flat_map(|wrapper| &wrapper.llvm_options);
        let joined = |prefix: &str, value: &OsString| vec![[OsStr::new(prefix), value].into_iter().collect()];
        let spell = |value: &OsString| match line.flavor() {
            Flavor::Msvc if self.is_lld() => joined("/mllvm:", value),
            Flavor::Gnu if !line.values("plugin").is_empty() => joined("-plugin-opt=", value),
            flavor if flavor == Flavor::Darwin || self.is_lld() => vec!["-mllvm".into(), value.clone()],
            _ => Vec::new(),
        };
        values.flat_map(spell).collect()
    }

    /// Leaves the whole link to `program`. The command is normally returned for the caller to run.
    pub(in crate::link) fn hand_over(&self, program: &Path, args: Vec<OsString>) -> Result<LinkOutcome> {
        let output = self.link.line.output();
        let needs_response_file = is_too_long(&args);
        let command = self.command(program, args)?;
        if self.link.options.dry_run {
            return Ok(LinkOutcome::Linked(Report::default()));
        }
        if !needs_response_file {
            return Ok(LinkOutcome::HandOver(command.into(), output));
        }
        // The response file is in the scratch folder, which would be gone by the time that the caller ran the command.
        self.link.messages.release();
        let mut run = process::run_host_linker(command, &output, Capture::Nothing)?;
        run.show()?;
        run.accept();
        Ok(LinkOutcome::Linked(Report::default()))
    }

    /// Runs the linker, and has it report what it loads if it can. A dry run only shows the command, and returns
    /// `None`.
    fn run(
        &self,
        args: Vec<OsString>,
        output: &Path,
        inputs: &Inputs<'a>,
        selection: Option<&HostSelection<'a>>,
        messages: LinkerMessages,
    ) -> Result<Option<FinishedRun<'a>>> {
        let files = inputs.files();
        let trace = self.trace_request(&files, selection);
        let trace_args = trace.as_ref().map(TraceRequest::args).unwrap_or_default();
        let mut command = self.command(self.path(), line::with_options_first(&args, &trace_args))?;
        command.envs(trace.as_ref().and_then(TraceRequest::language));
        if self.link.options.dry_run {
            return Ok(None);
        }

        let capture = match &trace {
            _ if messages == LinkerMessages::Hidden => Capture::All,
            Some(trace) if trace.needs_standard_error() => Capture::All,
            Some(_) => Capture::AllButTerminal,
            None => Capture::Nothing,
        };
        if capture == Capture::Nothing {
            self.link.messages.release();
        }
        let mut run = process::run_host_linker(command, output, capture)?;
        // The reader of the report asks which names are files. Only those that the forecast lacks are looked up on
        // disk.
        let known: HashSet<&Path> = files.iter().map(PathBuf::as_path).collect();
        let mut other_files: HashMap<PathBuf, bool> = HashMap::default();
        let is_file =
            |path: &Path| known.contains(path) || *other_files.entry(path.to_owned()).or_insert_with(|| path.is_file());
        let report = trace.map(|trace| trace.read(&mut run.printed, is_file));
        let report = report.filter(|report| !report.is_empty() && !run.was_killed());
        Ok(Some(FinishedRun { run, report, wrote_to_terminal: capture != Capture::All && io::stderr().is_terminal() }))
    }

    /// The request that makes the linker report what it loads, or `None` if this link can have no report.
    fn trace_request(&self, files: &[PathBuf], selection: Option<&HostSelection<'a>>) -> Option<TraceRequest<'a>> {
        // Linkers do not quote file names, so a name with a line break could not be read back.
        let has_plain_names = files.iter().all(|path| !path.as_os_str().as_encoded_bytes().contains(&b'\n'));
        if !has_plain_names || !self.will_report() {
            return None;
        }
        let request = TraceRequest::new(&self.program, self.link.line)?;
        Some(request.with_traced_symbols(|| selection.map(HostSelection::traced_symbols).unwrap_or_default()))
    }

    /// The command that runs `program` with `args`. The arguments go into a response file if they are too long for a
    /// command line.
    fn command(&self, program: &Path, mut args: Vec<OsString>) -> Result<Command> {
        let LinkContext { options, line, log, .. } = *self.link;
        if is_too_long(&args) && !options.dry_run {
            let path = self.link.scratch()?.path().join("host-link.rsp");
            files::write_atomically(&path, |out| out.write_all(&line::response_file(&args, line.flavor())))?;
            args = vec![[OsStr::new("@"), path.as_os_str()].into_iter().collect()];
        }
        if options.verbose || options.dry_run {
            let shown = [program.as_os_str()].into_iter().chain(args.iter().map(OsString::as_os_str));
            (log.observer)(Event::Command(&text::shell_line(shown)));
        }
        let mut command = Command::new(program);
        command.args(args).env(NESTED, "1");
        Ok(command)
    }
}

/// Whether the arguments exceed the system's limit for a command line.
fn is_too_long(args: &[OsString]) -> bool {
    args.iter().map(|arg| arg.len() + 1).sum::<usize>() > process::LONGEST_COMMAND
}
