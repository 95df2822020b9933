//! Runs the host linker. It writes the user's output itself, so this file sees to it that an output which is unfinished
//! or has not been accepted is removed.
//!
//! The *host linker* is the ordinary linker, such as GNU ld, that fatlink runs once the device code is linked. The
//! caller checks what that linker has done, and only then *accepts* the run, which keeps the output. `pending` is the
//! table of what to clean up if a signal ends fatlink.

use std::{
    fs,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use super::{Ending, child, pending};
use crate::base::{
    error::{Error, ErrorKind, Result},
    sys::{files, metadata::Stamp},
};

/// The margin for comparing a file's time with the system's, since file times come from a coarser clock.
const CLOCK_TICK: Duration = Duration::from_secs(1);
/// The lowest exit status that stands for a signal. A script in front of a killed linker exits with 128 plus the
/// signal.
const FIRST_SIGNAL_STATUS: i32 = 129;
/// lld writes its output as `OUTPUT.tmpXXXXXXX` first, with this many random hexadecimal digits.
const LLD_TEMPORARY_DIGITS: usize = 7;

/// Which of the linker's standard streams fatlink reads. The others stay connected to fatlink's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capture {
    Nothing,
    /// Standard output is read. So is standard error, unless it is a terminal, where messages should keep their colours
    /// and come at once.
    AllButTerminal,
    All,
}

/// What a linker has printed on the streams that were read.
#[derive(Default)]
pub(crate) struct CapturedStreams {
    pub(crate) output: Vec<u8>,
    pub(crate) errors: Vec<u8>,
}

/// A run of the linker that is over. What it has written is removed when this is dropped, or when a signal ends the
/// process, unless the run is accepted first.
pub(crate) struct LinkerRun {
    pub(crate) printed: CapturedStreams,
    program: PathBuf,
    ending: Ending,
    output: LinkerOutput,
    is_accepted: bool,
}

/// Runs the linker to its end. A failure of the linker is no error here, but is reported by [`LinkerRun::show`].
pub(crate) fn run_host_linker(mut command: Command, output: &Path, capture: Capture) -> Result<LinkerRun> {
    let program = PathBuf::from(command.get_program());
    let output = LinkerOutput { path: output.to_owned(), before: last_write(output), start: SystemTime::now() };
    let mut run =
        LinkerRun { printed: CapturedStreams::default(), program, ending: Ending::SUCCESS, output, is_accepted: false };
    pending::lock().outputs.push(run.output.clone());

    let reads_output = capture != Capture::Nothing;
    let reads_errors = capture == Capture::All || (reads_output && !io::stderr().is_terminal());
    if reads_output {
        command.stdout(Stdio::piped());
    }
    if reads_errors {
        command.stderr(Stdio::piped());
    }
    (run.ending, run.printed) = run_to_end(command).map_err(|cause| cannot_run(&run.program, &cause))?;
    Ok(run)
}

/// Runs the command, and reads those of its streams that are pipes.
fn run_to_end(command: Command) -> io::Result<(Ending, CapturedStreams)> {
    let mut linker = child::start(command)?;
    // The readers' threads are made while the linker starts up, so that they add nothing to the link's time.
    let output = linker.stdout.take().map(|pipe| child::read_in_background(pipe, usize::MAX));
    let errors = linker.stderr.take().map(|pipe| child::read_in_background(pipe, usize::MAX));
    let ending = child::finish(linker)?;
    let output = output.transpose()?.as_ref().map(child::collect_output).unwrap_or_default();
    let errors = errors.transpose()?.as_ref().map(child::collect_output).unwrap_or_default();
    Ok((ending, CapturedStreams { output, errors }))
}

impl LinkerRun {
    pub(crate) fn has_succeeded(&self) -> bool {
        self.ending == Ending::SUCCESS
    }

    pub(crate) fn was_killed(&self) -> bool {
        matches!(self.ending, Ending::Signal(_) | Ending::Status(FIRST_SIGNAL_STATUS..))
    }

    /// Whether this run has written the output. Some options make a linker stop early, and leave the output of an
    /// earlier link where it is.
    pub(crate) fn has_written(&self) -> bool {
        self.output.is_new()
    }

    /// Returns a time that is no later than the modification time of any file that the run has written.
    pub(crate) fn start(&self) -> SystemTime {
        self.output.start - CLOCK_TICK
    }

    /// Passes on what the linker has printed, and fails if the linker has.
    pub(crate) fn show(&mut self) -> Result<()> {
        let CapturedStreams { output, errors } = std::mem::take(&mut self.printed);
        let shown = files::write_standard_output(|out| out.write_all(&output));
        let _ = io::stderr().write_all(&errors);
        // A linker that reports an error has dealt with its output, and may have been told to keep it.
        self.is_accepted = !self.has_succeeded() && !self.was_killed();
        let program = self.program.display();
        match self.ending {
            Ending::SUCCESS => shown,
            Ending::Status(status) => {
                Err(Error::new(ErrorKind::HostLinker(status), format!("{program} failed with status {status}")))
            }
            killed @ Ending::Signal(_) => {
                Err(Error::new(ErrorKind::ToolFailed, format!("the host linker {program} {killed}")))
            }
        }
    }

    /// Keeps the linker's output, which would otherwise be removed when the run is dropped.
    pub(crate) fn accept(mut self) {
        self.is_accepted = true;
    }
}

impl Drop for LinkerRun {
    fn drop(&mut self) {
        let mut pending = pending::lock();
        if !self.is_accepted {
            self.output.discard();
        }
        pending.outputs.retain(|other| other.path != self.output.path);
    }
}

/// Replaces this process with another program. The function returns only if that fails.
#[cfg(feature = "cli")]
pub(crate) fn become_program(mut command: Command) -> Error {
    let cause = super::os::replace_process(&mut command);
    cannot_run(Path::new(command.get_program()), &cause)
}

fn cannot_run(program: &Path, cause: &io::Error) -> Error {
    Error::new(ErrorKind::MissingTool, format!("cannot run {}: {cause}", program.display()))
}

/// The linker's output file, with what is needed to tell whether this run has written it.
#[derive(Clone)]
pub(super) struct LinkerOutput {
    path: PathBuf,
    /// What was at the path before the run, if a regular file was.
    before: Option<LastWrite>,
    start: SystemTime,
}

impl LinkerOutput {
    fn is_new(&self) -> bool {
        last_write(&self.path).is_some_and(|now| Some(now) != self.before)
    }

    /// Removes the output, unless it is still that of an earlier link. Also removes the temporary file that lld makes
    /// beside it.
    pub(super) fn discard(&self) {
        if self.is_new() {
            let _ = fs::remove_file(&self.path);
        }
        let (Some(folder), Some(name)) = (self.path.parent(), self.path.file_name()) else { return };
        let prefix = [name.as_encoded_bytes(), b".tmp"].concat();
        for entry in fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let random = name.as_encoded_bytes().strip_prefix(prefix.as_slice());
            if random
                .is_some_and(|random| random.len() == LLD_TEMPORARY_DIGITS && random.iter().all(u8::is_ascii_hexdigit))
                && last_write(&entry.path()).is_some_and(|(written, _)| written + CLOCK_TICK >= self.start)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// A file's time of modification, and on Unix its `Stamp`: the inode, size and times, which change with any write.
type LastWrite = (SystemTime, Option<Stamp>);

/// Returns when a regular file was last written. Any other path gives `None`, so that neither `/dev/null` nor
/// `/dev/stdout` is ever removed.
fn last_write(path: &Path) -> Option<LastWrite> {
    let metadata = fs::metadata(path).ok()?;
    if files::is_stream(path) {
        return None;
    }
    Some((metadata.modified().ok()?, Stamp::of(&metadata)))
}
