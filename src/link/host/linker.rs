//! The runs of the real linker.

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
        line::{self, Flavor},
        report::{LoadReport, TraceRequest},
    },
};

/// Set for the host linker. Should that turn out to be a script that finds fatlink on `PATH`, the second fatlink steps
/// aside instead of starting the script again.
pub(crate) const NESTED: &str = "_FATLINK_NESTED";

pub(in crate::link) struct HostLinker<'l, 'a> {
    pub(super) program: LinkerProgram,
    link: &'l LinkContext<'l, 'a>,
}

/// The inputs that fatlink adds to the host link, and what they were made from.
pub(in crate::link) struct PreparedHostLink<'a> {
    pub(in crate::link) program: ProgramUnits<'a>,
    pub(in crate::link) linked: LinkedImages<'a>,
    pub(in crate::link) runtimes: Runtimes,
    pub(in crate::link) substitutes: Substitutes,
    pub(in crate::link) registration: PathBuf,
    pub(in crate::link) last_args: Vec<OsString>,
}

/// What a run of the linker has shown of the forecast.
pub(in crate::link) enum ForecastVerdict<'a> {
    /// The output is the user's.
    Confirmed,
    /// The output has been removed.
    Corrected(Box<Correction<'a>>),
}

/// A run that is over, with the linker's report if it has given one.
struct FinishedRun<'a> {
    run: LinkerRun,
    report: Option<LoadReport<'a>>,
    /// Whether the linker has printed its messages straight to the terminal.
    has_spoken: bool,
}

impl<'l, 'a> HostLinker<'l, 'a> {
    pub(in crate::link) fn find(link: &'l LinkContext<'l, 'a>) -> Result<Self> {
        let path = if link.options.is_compilation() {
            link.options.linker.clone().unwrap_or_default()
        } else {
            real_linker::find(link.line.flavor(), link.line.words(), link.hints)?
        };
        Ok(Self { program: LinkerProgram::new(&path, link.line), link })
    }

    pub(in crate::link) fn path(&self) -> &Path {
        self.program.path()
    }

    pub(in crate::link) fn is_lld(&self) -> bool {
        self.program.is_lld()
    }

    /// Whether the linker will be run and asked what it loads. One that writes to standard output cannot be asked.
    pub(super) fn will_report(&self) -> bool {
        let (options, output) = (self.link.options, self.link.line.output());
        let is_checked = !options.no_check && !options.dry_run && options.emit_images.is_none();
        is_checked && output != Path::new("-") && !files::is_stream(&output) && self.program.can_report()
    }

    /// Links with the registration object first, and checks the result.
    pub(in crate::link) fn link(
        &self,
        host: &HostInputs<'a>,
        prepared: &PreparedHostLink<'a>,
    ) -> Result<ForecastVerdict<'a>> {
        let PreparedHostLink { program, linked, substitutes, .. } = prepared;
        let LinkContext { options, log, arena, .. } = *self.link;
        let scratch = self.link.scratch()?.path();
        let mut line = substitutes.line.clone();
        if line.relocatable() && !options.dry_run {
            line = line.with_output(&scratch.join("unsealed.o"));
        }
        let mut first_inputs = vec![prepared.registration.clone()];
        let is_elf = line.flavor() == Flavor::Gnu && !line.is_mingw();
        if is_elf && line.has_flag("gc-sections") && self.is_lld() && !audit::has_script_for_entries(&line) {
            let script = scratch.join("keep-entries.ld");
            files::write_atomically(&script, |out| out.write_all(audit::keep_script(&program.units).as_bytes()))?;
            first_inputs.push(script);
        }
        let words = line.with_additions(&first_inputs, &[&prepared.last_args[..], &self.llvm_options()].concat());
        let Some(mut reported) =
            self.run(words, &line.output(), &host.selection.inputs, Some(&host.selection), false)?
        else {
            return Ok(ForecastVerdict::Confirmed);
        };

        log.stage("confirm");
        let added = first_inputs.iter().map(OsString::from).chain(prepared.last_args.iter().cloned());
        let circumstances = ReportedRun {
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
            if let Some(correction) = Self::compare(report, &circumstances)? {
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

    /// Runs the link as it was given, since no device code is to be registered, and checks that this is so.
    pub(in crate::link) fn link_plainly(
        &self,
        inputs: &Inputs<'a>,
        host: Option<&HostInputs<'a>>,
    ) -> Result<ForecastVerdict<'a>> {
        let output = self.link.line.output();
        let selection = host.map(|host| &host.selection);
        let Some(mut reported) = self.run(self.plain_args(), &output, inputs, selection, false)? else {
            return Ok(ForecastVerdict::Confirmed);
        };
        let correction = match (&reported.report, selection) {
            (None, _) => None,
            (Some(report), Some(selection)) => Self::compare(report, &self.unchanged(&reported.run, selection))?,
            (Some(report), None) => self.overlooked_device_code(inputs, report, &reported.run)?,
        };
        if let Some(correction) = correction {
            return Ok(self.reject(&reported, correction));
        }
        self.link.messages.release();
        reported.run.show().map_err(|failure| self.blame_host_lto(failure, inputs, host))?;
        if reported.run.has_written() {
            audit::check(&output, host, &[])?;
            self.check_variables(
                &[],
                &host.map_or_else(|| inputs.shared_files(), HostInputs::shared_libraries),
                &output,
            )?;
        }
        reported.run.accept();
        Ok(ForecastVerdict::Confirmed)
    }

    /// Refuses an output that loads two copies of a variable: one of `own_copies`, or one in each of two libraries.
    fn check_variables(&self, own_copies: &[SecondCopy], libraries: &[File<'a>], output: &Path) -> Result<()> {
        let in_pairs = variables::between_libraries(libraries, output, self.link.arena);
        self.link.log.report(variables::in_loaded_libraries(own_copies.iter().chain(&in_pairs), output))
    }

    /// The linker's selection, if it has met device code where a quick look at the inputs has shown none.
    fn overlooked_device_code(
        &self,
        inputs: &Inputs<'a>,
        report: &LoadReport<'a>,
        run: &LinkerRun,
    ) -> Result<Option<Correction<'a>>> {
        let Some(path) = inputs.other_file_with_device_code(report) else { return Ok(None) };
        let selection = inputs.select()?;
        let correction = Self::compare(report, &self.unchanged(run, &selection))?;
        // The model follows the libraries that members name, which the quick look does not.
        let is_modelled = selection.inputs.other_file_with_device_code(report).is_none();
        let difference = format!("also reads {}", path.display());
        Ok(correction.or(is_modelled.then_some(Correction { selection, difference })))
    }

    /// After `error` has stopped a link before the linker has run: what the linker would load, if that is not `host`.
    ///
    /// The linker writes nothing but a file in the scratch folder. It usually fails for lack of the registration object,
    /// but only after it has chosen its inputs. If it stops earlier, there is no correction, and `error` stands.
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
        let reported = self.run(line.words().to_vec(), &output, &selection.inputs, Some(selection), true)?;
        let Some(FinishedRun { run, report: Some(mut report), .. }) = reported else { return Ok(None) };
        substitutes.restore_originals(&mut report);
        let circumstances = ReportedRun { withheld: &substitutes.withheld, ..self.unchanged(&run, selection) };
        Ok(Self::compare(&report, &circumstances).unwrap_or_default())
    }

    /// The circumstances of a run to whose inputs fatlink has added nothing.
    fn unchanged<'r>(&self, run: &'r LinkerRun, selection: &'r HostSelection<'a>) -> ReportedRun<'r, 'a> {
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

    /// If the linker has failed, its own message says more than any fault in its report.
    fn compare(report: &LoadReport<'a>, circumstances: &ReportedRun<'_, 'a>) -> Result<Option<Correction<'a>>> {
        let correction = circumstances.selection.corrected(report, circumstances);
        if circumstances.run.has_succeeded() { correction } else { Ok(correction.unwrap_or_default()) }
    }

    fn reject(&self, reported: &FinishedRun<'a>, correction: Correction<'a>) -> ForecastVerdict<'a> {
        self.link.messages.discard();
        if reported.has_spoken && !reported.run.has_succeeded() {
            let note = format!(
                "the errors above no longer count: the linker {}, so fatlink links again",
                correction.difference
            );
            self.link.log.note(&Diagnostic::new(note));
            self.link.messages.release();
        }
        ForecastVerdict::Corrected(correction.into())
    }

    /// The likely cause of a failed host link. It is not raised beforehand, since the line may allow undefined symbols.
    fn blame(&self, failure: Error, host: &HostInputs<'a>, prepared: &PreparedHostLink<'a>) -> Error {
        let library = host.nvcc.unserved_library(&prepared.program.units).filter(|_| !self.link.line.shared());
        match (library, failure.kind()) {
            (Some(fault), kind @ ErrorKind::HostLinker(_)) => Error::from_diagnostic(kind, fault),
            _ => prepared.runtimes.blame(self.blame_host_lto(failure, &host.selection.inputs, Some(host))),
        }
    }

    fn blame_host_lto(&self, failure: Error, inputs: &Inputs<'a>, host: Option<&HostInputs<'a>>) -> Error {
        let may_run_lto = self.is_lld() || !self.link.line.values("plugin").is_empty();
        match failure.kind() {
            kind @ ErrorKind::HostLinker(_) if may_run_lto => nvcc::host_lto_fault(inputs, host, self.link.arena)
                .map_or(failure, |fault| Error::from_diagnostic(kind, fault)),
            _ => failure,
        }
    }

    /// The line for a link without device code. Its response files stay as they are, since the linker knows its own quoting.
    pub(in crate::link) fn plain_args(&self) -> Vec<OsString> {
        let expanded = self.link.line.words();
        // Options of ours go first, and must not come before lld's `-flavor`.
        let hides_flavor = |given: &Vec<OsString>| {
            expanded.first().is_some_and(|word| word == "-flavor") && given.first() != expanded.first()
        };
        let mut words =
            self.link.given.clone().filter(|given| !hides_flavor(given)).unwrap_or_else(|| expanded.to_vec());
        words.extend(self.llvm_options());
        words
    }

    /// A wrapper's `-mllvm` options, spelled for the host linker's LTO if it has one.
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

    /// Leaves the whole link to another program.
    pub(in crate::link) fn hand_over(&self, program: &Path, words: Vec<OsString>) -> Result<LinkOutcome> {
        let output = self.link.line.output();
        let needs_scratch = is_too_long(&words);
        let command = self.command(program, words)?;
        if !self.link.options.dry_run && !needs_scratch {
            return Ok(LinkOutcome::HandOver(command.into(), output));
        } else if !self.link.options.dry_run {
            self.link.messages.release();
            let mut run = process::run_host_linker(command, &output, Capture::Nothing)?;
            run.show()?;
            run.accept();
        }
        Ok(LinkOutcome::Linked(Report::default()))
    }

    /// Runs the linker, and asks it what it loads if it can tell. A dry run only shows the command.
    fn run(
        &self,
        words: Vec<OsString>,
        output: &Path,
        inputs: &Inputs<'a>,
        selection: Option<&HostSelection<'a>>,
        is_silent: bool,
    ) -> Result<Option<FinishedRun<'a>>> {
        // Linkers do not quote names, so one with a line break could not be read back.
        let files = inputs.files();
        let has_plain_names = files.iter().all(|path| !path.as_os_str().as_encoded_bytes().contains(&b'\n'));
        let inquiry =
            (has_plain_names && self.will_report()).then(|| TraceRequest::new(&self.program, self.link.line)).flatten();
        let inquiry = inquiry.map(|inquiry| {
            inquiry.with_traced_symbols(|| selection.map(HostSelection::traced_symbols).unwrap_or_default())
        });
        let question = inquiry.as_ref().map(TraceRequest::words).unwrap_or_default();
        let mut command = self.command(self.path(), line::with_options_first(&words, &question))?;
        command.envs(inquiry.as_ref().and_then(TraceRequest::language));
        if self.link.options.dry_run {
            return Ok(None);
        }

        let capture = match &inquiry {
            _ if is_silent => Capture::All,
            Some(inquiry) if inquiry.needs_standard_error() => Capture::All,
            Some(_) => Capture::AllButTerminal,
            None => Capture::Nothing,
        };
        if capture == Capture::Nothing {
            self.link.messages.release();
        }
        let mut run = process::run_host_linker(command, output, capture)?;
        let known: HashSet<&Path> = files.iter().map(PathBuf::as_path).collect();
        let mut others: HashMap<PathBuf, bool> = HashMap::default();
        let is_file =
            |path: &Path| known.contains(path) || *others.entry(path.to_owned()).or_insert_with(|| path.is_file());
        let report = inquiry.map(|inquiry| inquiry.read(&mut run.printed, is_file));
        let report = report.filter(|report| !report.is_empty() && !run.was_killed());
        Ok(Some(FinishedRun { run, report, has_spoken: capture != Capture::All && io::stderr().is_terminal() }))
    }

    /// The command with these words, which go into a response file if they are too many for a command line.
    fn command(&self, program: &Path, mut words: Vec<OsString>) -> Result<Command> {
        let LinkContext { options, line, log, .. } = *self.link;
        if is_too_long(&words) && !options.dry_run {
            let path = self.link.scratch()?.path().join("host-link.rsp");
            files::write_atomically(&path, |out| out.write_all(&line::response_file(&words, line.flavor())))?;
            words = vec![[OsStr::new("@"), path.as_os_str()].into_iter().collect()];
        }
        if options.verbose || options.dry_run {
            let shown = [program.as_os_str()].into_iter().chain(words.iter().map(OsString::as_os_str));
            (log.observer)(Event::Command(&text::shell_line(shown)));
        }
        let mut command = Command::new(program);
        command.args(words).env(NESTED, "1");
        Ok(command)
    }
}

fn is_too_long(words: &[OsString]) -> bool {
    words.iter().map(|word| word.len() + 1).sum::<usize>() > process::LONGEST_COMMAND
}
