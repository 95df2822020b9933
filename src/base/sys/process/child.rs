//! Runs child processes, such as linkers and assemblers, so that each can be stopped with all that it has started.
//!
//! `os` is this platform's module, `unix.rs` or `windows.rs`. `pending` is the process-wide table of what to clean up
//! if a signal ends fatlink.

use std::{
    fmt,
    io::{self, Read},
    process::{Child, Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use super::{os, pending};

/// The most bytes of a tool's output that are kept.
const LONGEST_OUTPUT: usize = 64 << 20;
/// How long to wait for more output once the child is gone. A daemon that it started may keep the pipe open for ever.
const OUTPUT_WAIT_AFTER_EXIT: Duration = Duration::from_secs(2);

/// How a child ended: with an exit status, or killed by a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Status(i32),
    Signal(i32),
}

impl Ending {
    pub(crate) const SUCCESS: Self = Self::Status(0);
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "failed with status {status}"),
            Self::Signal(signal) => write!(f, "was killed by {}", os::signal_name(signal)),
        }
    }
}

/// A set of child processes that are stopped together.
#[derive(Default)]
pub(crate) struct Children {
    state: Mutex<ChildrenState>,
}

#[derive(Default)]
struct ChildrenState {
    /// The process IDs of the children that are running.
    running: Vec<u32>,
    /// Whether the set has been stopped, after which no child may start.
    stopped: bool,
}

impl Children {
    /// Runs a program with no input, and returns how it ended, with its standard output and standard error as one text.
    pub(crate) fn run(&self, mut command: Command) -> io::Result<(Ending, Vec<u8>)> {
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let chunks = read_in_background(reader, LONGEST_OUTPUT)?;

        let mut state = self.state();
        if state.stopped {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let child = start(command)?;
        let id = child.id();
        state.running.push(id);
        drop(state);

        let ending = finish(child);
        self.state().running.retain(|&other| other != id);
        let output = collect_output(&chunks);
        Ok((ending?, output))
    }

    /// Stops the running children, and lets no more start.
    pub(crate) fn stop(&self) {
        Self::stop_all([self]);
    }

    /// Stops several sets at once, so that their times to clean up do not add up.
    pub(crate) fn stop_all<'c>(sets: impl IntoIterator<Item = &'c Self>) {
        let mut states: Vec<_> = sets.into_iter().map(Self::state).collect();
        let mut running = Vec::new();
        for state in &mut states {
            state.stopped = true;
            running.extend(&state.running);
        }
        os::stop(&running);
    }

    pub(crate) fn are_stopped(&self) -> bool {
        self.state().stopped
    }

    fn state(&self) -> MutexGuard<'_, ChildrenState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The pause after a short read from a child's pipe. lld writes its trace line by line, and waking a reader for each
/// line would cost it more than the trace does.
const PAUSE_BETWEEN_READS: Duration = Duration::from_micros(500);

/// Returns all that a child has printed. Call it once the child has ended.
pub(super) fn collect_output(chunks: &mpsc::Receiver<Vec<u8>>) -> Vec<u8> {
    let mut output = Vec::new();
    while let Ok(chunk) = chunks.recv_timeout(OUTPUT_WAIT_AFTER_EXIT) {
        output.extend(chunk);
    }
    output
}

/// Reads a pipe on a new thread, and sends on its chunks up to a total of `limit` bytes. The rest is read and dropped.
pub(super) fn read_in_background(
    mut pipe: impl Read + Send + 'static,
    limit: usize,
) -> io::Result<mpsc::Receiver<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut buffer = [0; 16 << 10];
        let mut total = 0usize;
        loop {
            match pipe.read(&mut buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return,
                Ok(size) => {
                    total = total.saturating_add(size);
                    if total <= limit && sender.send(buffer[..size].to_vec()).is_err() {
                        return;
                    }
                    if size < buffer.len() {
                        thread::sleep(PAUSE_BETWEEN_READS);
                    }
                }
            }
        }
    })?;
    Ok(chunks)
}

/// Starts a child, and lists it among those that a signal must stop. The same thread must call [`finish`], because
/// Linux ties a child's life to the thread that made it.
pub(super) fn start(mut command: Command) -> io::Result<Child> {
    os::isolate(&mut command);
    let mut pending = pending::lock();
    let child = command.spawn()?;
    pending.children.push(child.id());
    Ok(child)
}

/// Waits for a child that [`start`] has started.
pub(super) fn finish(mut child: Child) -> io::Result<Ending> {
    let ending = child.wait().map(os::ending);
    if !matches!(ending, Ok(Ending::SUCCESS)) {
        // A compiler driver that was killed leaves behind the tool that it was waiting for.
        os::stop(&[child.id()]);
    }
    pending::lock().children.retain(|&other| other != child.id());
    ending
}
