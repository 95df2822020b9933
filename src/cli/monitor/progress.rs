//! Shows the progress of a link's device jobs on a terminal, with one line for each target.
//!
//! The lines appear once the link has taken a second, and are cleared when no job is left.
//!
//! A *job* is one piece of device work, which is run and cached as a whole. The link's monitor reports each job as it
//! is queued, started and finished. The *board* holds these counts, and a thread of its own draws it.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::base::{Event, text};

/// The time that a link may take before its progress is shown.
const DELAY_BEFORE_SHOWING: Duration = Duration::from_secs(1);
/// The time between two drawings of the lines.
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// The progress display of one link.
pub(super) struct Progress {
    /// The state that is shared with the drawing thread. It is `None` unless standard error is a terminal.
    board: Option<Arc<Mutex<Board>>>,
}

/// The state of all jobs, and the lines that show it.
struct Board {
    start: Instant,
    /// The progress of each target, by the target's name.
    rows: IndexMap<String, TargetProgress>,
    /// The unfinished jobs by their IDs. Each has the index of its row, and whether it has started.
    jobs: HashMap<usize, (usize, bool)>,
    /// The lines on the terminal, while they are shown.
    display: Option<ProgressBar>,
}

/// The jobs of one target.
#[derive(Default)]
struct TargetProgress {
    total: usize,
    running: usize,
    finished: usize,
    cached: usize,
    started: Option<Instant>,
}

impl Progress {
    pub(super) fn new() -> Self {
        let board = || Board { start: Instant::now(), rows: IndexMap::new(), jobs: HashMap::new(), display: None };
        Self { board: io::stderr().is_terminal().then(|| Arc::new(Mutex::new(board()))) }
    }

    /// Updates the board with an event about a job. The first job starts the thread that draws the board.
    pub(super) fn record(&self, event: Event<'_>) {
        let Some(shared) = &self.board else { return };
        let board = &mut *lock(shared);
        match event {
            Event::JobQueued { id, label } => {
                if board.rows.is_empty() {
                    let shared = Arc::downgrade(shared);
                    // The link is none the worse if the thread cannot start.
                    let _ = thread::Builder::new().spawn(move || keep_drawing(&shared));
                }
                // A job's label starts with its target.
                let target = label.split([' ', ',']).next().unwrap_or(label);
                let row = board.rows.entry(text::printable(target).into_owned());
                board.jobs.insert(id, (row.index(), false));
                row.or_default().total += 1;
            }
            Event::JobStarted { id } => {
                let Some((row, started)) = board.jobs.get_mut(&id) else { return };
                *started = true;
                board.rows[*row].running += 1;
                board.rows[*row].started.get_or_insert_with(Instant::now);
            }
            Event::JobFinished { id, cached } => {
                let Some((row, started)) = board.jobs.remove(&id) else { return };
                let row = &mut board.rows[row];
                row.running -= usize::from(started);
                row.finished += 1;
                row.cached += usize::from(cached);
                if board.jobs.is_empty() {
                    board.hide();
                }
            }
            _ => {}
        }
    }

    /// Lets `print` write above the progress lines.
    pub(super) fn above(&self, print: impl FnOnce()) {
        let board = self.board.as_deref().map(lock);
        match board.as_ref().and_then(|board| board.display.as_ref()) {
            Some(display) => display.suspend(print),
            None => print(),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(board) = &self.board {
            let mut board = lock(board);
            board.jobs.clear();
            board.hide();
        }
    }
}

fn lock(board: &Mutex<Board>) -> MutexGuard<'_, Board> {
    board.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Redraws the board at intervals, until it is dropped.
fn keep_drawing(board: &Weak<Mutex<Board>>) {
    loop {
        thread::sleep(REDRAW_INTERVAL);
        let Some(board) = board.upgrade() else { return };
        lock(&board).draw();
    }
}

impl Board {
    fn draw(&mut self) {
        if self.jobs.is_empty() || self.start.elapsed() < DELAY_BEFORE_SHOWING {
            return;
        }
        let width = self.rows.keys().map(String::len).max().unwrap_or(0);
        let lines = self.rows.iter().map(|(target, row)| format!("fatlink: {target:width$}  {}", row.state()));
        let lines = text::join(lines, "\n");
        let display = self.display.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()).with_style(style)
        });
        display.set_message(lines);
    }

    fn hide(&mut self) {
        if let Some(display) = self.display.take() {
            display.finish_and_clear();
        }
    }
}

impl TargetProgress {
    fn state(&self) -> String {
        let state = match self.started {
            _ if self.cached == self.total => return "cached".to_owned(),
            _ if self.finished == self.total => return "done".to_owned(),
            Some(started) if self.running > 0 => format!("linking, {} s", started.elapsed().as_secs()),
            _ => "waiting".to_owned(),
        };
        if self.total == 1 { state } else { format!("{state} ({} of {} jobs done)", self.finished, self.total) }
    }
}
