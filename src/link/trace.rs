//! Writes the stages and jobs of a link in Chrome's Trace Event Format, which Perfetto and `chrome://tracing` show.
//!
//! The file is a JSON object whose `traceEvents` are spans (`"ph": "X"`) with a start and a duration in microseconds.
//! Spans with one `tid` share a lane. Lane 0 has the stages, and jobs that overlap get lanes of their own.
//!
//! HIP's old driver (clang without `--offload-new-driver`) starts fatlink once for each GPU and once for the host.
//! Those runs add to one trace, each with a `pid` of its own. `otherData` records which driver process the file belongs
//! to, and when the trace's clock started.
//!
//! A *stage* is one step of the link, and a *job* is a run of device tools, such as the link for one GPU. Both are
//! announced as events to an `Observer`, which is a callback. `link/mod.rs` wraps each link in [`record`], which
//! listens to those events. Metadata events (`"ph": "M"`) name the lanes.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::{Mutex, PoisonError},
    time::{Instant, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Options;
use crate::base::{Event, Observer, Result, sys::files};

/// Calls `link`. If `--trace` is given, the link's events are also recorded, and the trace is written even if the link
/// fails.
pub(super) fn record<T>(
    options: &Options,
    observer: Observer<'_>,
    link: impl FnOnce(Observer<'_>) -> Result<T>,
) -> Result<T> {
    let Some(path) = &options.trace else { return link(observer) };
    let driver = options.clang.as_ref().map(|clang| clang.process.identity());
    let file = TraceFile::continued(path, driver);
    let trace = Trace {
        start: Instant::now(),
        offset: file.other_data.start.elapsed().unwrap_or_default().as_micros(),
        spans: Mutex::new(TraceSpans { run: file.other_data.runs, ..TraceSpans::default() }),
    };
    let result = link(&|event| {
        trace.record(event);
        observer(event);
    });
    let written = trace.write(file, path);
    // The link's own error comes before a failure to write the trace.
    let value = result?;
    written?;
    Ok(value)
}

/// The JSON object that a trace file holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TraceFile {
    trace_events: Vec<Value>,
    display_time_unit: String,
    other_data: TracedRuns,
}

/// The runs of fatlink that have written to a trace.
#[derive(Serialize, Deserialize)]
struct TracedRuns {
    /// The identity of the clang process that started the runs, if it is known.
    driver: Option<String>,
    /// When the first run started, which is time 0 of the trace.
    start: SystemTime,
    /// The number of runs so far.
    runs: usize,
}

impl TraceFile {
    /// The trace that an earlier run for the same driver has left at `path`, or else an empty one. Its count of runs
    /// includes this run.
    fn continued(path: &Path, driver: Option<String>) -> Self {
        let may_continue = driver.is_some() && !files::is_stream(path);
        let text = if may_continue { fs::read(path).ok() } else { None };
        let earlier = text.and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        let mut file = match earlier {
            Some(file) if file.other_data.driver == driver => file,
            _ => Self {
                trace_events: Vec::new(),
                display_time_unit: "ms".to_owned(),
                other_data: TracedRuns { driver, start: SystemTime::now(), runs: 0 },
            },
        };
        file.other_data.runs += 1;
        file
    }
}

/// The recorder of this run's events.
struct Trace {
    start: Instant,
    /// The microseconds that had passed in the trace when this run started.
    offset: u128,
    spans: Mutex<TraceSpans>,
}

/// The spans of this run. All times are microseconds on the trace's clock.
#[derive(Default)]
struct TraceSpans {
    /// The number of this run, from 1.
    run: usize,
    /// The spans that have ended, as trace events.
    closed: Vec<Value>,
    /// The name and start time of the current stage.
    stage: Option<(&'static str, u128)>,
    /// The jobs that are queued or running, by their IDs.
    jobs: HashMap<usize, OpenJob>,
    /// Whether a job is running in each lane. Index 0 stands for lane 1, since lane 0 has the stages.
    busy: Vec<bool>,
}

/// A job that has been queued and has not finished.
struct OpenJob {
    label: String,
    queued: u128,
    /// The job's start time and its index in [`TraceSpans::busy`], once it has started.
    started: Option<(u128, usize)>,
}

impl Trace {
    fn record(&self, event: Event<'_>) {
        let spans = &mut *self.spans.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.now();
        match event {
            Event::Stage(name) => {
                spans.end_stage(now);
                spans.stage = Some((name, now));
            }
            Event::JobQueued { id, label } => {
                spans.jobs.insert(id, OpenJob { label: label.to_owned(), queued: now, started: None });
            }
            Event::JobStarted { id } => {
                let lane = spans.free_lane();
                if let Some(job) = spans.jobs.get_mut(&id) {
                    job.started = Some((now, lane));
                    spans.busy[lane] = true;
                }
            }
            Event::JobFinished { id, cached } => spans.end_job(id, cached, now),
            _ => {}
        }
    }

    /// The current time on the trace's clock, in microseconds.
    fn now(&self) -> u128 {
        self.offset + self.start.elapsed().as_micros()
    }

    /// Adds this run's spans and the names of its lanes to `file`, and writes the result to `path`.
    fn write(self, mut file: TraceFile, path: &Path) -> Result<()> {
        let now = self.now();
        let mut spans = self.spans.into_inner().unwrap_or_else(PoisonError::into_inner);
        spans.end_stage(now);
        let lane_names = (0..=spans.busy.len()).map(|lane| {
            let name = if lane == 0 { "stages".to_owned() } else { format!("jobs {lane}") };
            json!({"ph": "M", "name": "thread_name", "pid": spans.run, "tid": lane, "args": {"name": name}})
        });
        file.trace_events.extend(spans.closed.iter().cloned().chain(lane_names));
        files::write_atomically(path, |out| {
            serde_json::to_writer(&mut *out, &file)?;
            writeln!(out)
        })
    }
}

impl TraceSpans {
    /// The index in `busy` of the first idle lane. A lane is added if all are busy.
    fn free_lane(&mut self) -> usize {
        self.busy.iter().position(|busy| !busy).unwrap_or_else(|| {
            self.busy.push(false);
            self.busy.len() - 1
        })
    }

    fn end_stage(&mut self, now: u128) {
        if let Some((name, start)) = self.stage.take() {
            self.closed.push(
                json!({"ph": "X", "cat": "stage", "name": name, "pid": self.run, "tid": 0, "ts": start, "dur": now - start}),
            );
        }
    }

    fn end_job(&mut self, id: usize, cached: bool, now: u128) {
        let Some(job) = self.jobs.remove(&id) else { return };
        // A job that finishes without having started gets a span of no length.
        let (start, lane) = job.started.unwrap_or_else(|| (now, self.free_lane()));
        self.busy[lane] = false;
        self.closed.push(json!({
            "ph": "X", "cat": "job", "name": job.label, "pid": self.run, "tid": lane + 1, "ts": start, "dur": now - start,
            "args": {"cached": cached, "waited_us": start - job.queued},
        }));
    }
}
