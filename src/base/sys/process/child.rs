//! Running programs so that they can be stopped, with all that they started.

use std::{
    fmt,
    io::{self, Read},
    process::{Child, Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use super::{os, pending};

/// What a tool prints beyond this is dropped.
const LONGEST_OUTPUT: usize = 64 << 20;
/// How long to wait for more output once the child is gone. A daemon that it started may keep the pipe open for ever.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// How a child ended.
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

/// Children that are stopped together.
#[derive(Default)]
pub(crate) struct Children {
    state: Mutex<ChildrenState>,
}

#[derive(Default)]
struct ChildrenState {
    running: Vec<u32>,
    stopped: bool,
}

impl Children {
    /// Runs a program with no input, and gives its standard output and standard error as one text.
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
        let output = last_words(&chunks);
        Ok((ending?, output))
    }

    /// Stops those that run, and lets no more start.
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

/// lld writes its trace line by line, and to wake a reader for each line would cost it more than the trace does.
const PAUSE_BETWEEN_READS: Duration = Duration::from_micros(500);

/// All that a child has printed, once it is gone.
pub(super) fn last_words(chunks: &mpsc::Receiver<Vec<u8>>) -> Vec<u8> {
    let mut output = Vec::new();
    while let Ok(chunk) = chunks.recv_timeout(LAST_WORDS) {
        output.extend(chunk);
    }
    output
}

/// Passes on the first `limit` bytes that come through the pipe.
pub(super) fn read_in_background(mut pipe: io::PipeReader, limit: usize) -> io::Result<mpsc::Receiver<Vec<u8>>> {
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

/// The calling thread must be the one that calls [`finish`]: Linux ties a child's life to the thread that made it.
pub(super) fn start(mut command: Command) -> io::Result<Child> {
    os::isolate(&mut command);
    let mut pending = pending::lock();
    let child = command.spawn()?;
    pending.children.push(child.id());
    Ok(child)
}

pub(super) fn finish(mut child: Child) -> io::Result<Ending> {
    let ending = child.wait().map(os::ending);
    if !matches!(ending, Ok(Ending::SUCCESS)) {
        // A killed driver leaves the tool that it was waiting for.
        os::stop(&[child.id()]);
    }
    pending::lock().children.retain(|&other| other != child.id());
    ending
}
