//! This file builds the line with which `--explain` ends for each target, such as
//! `gfx942: 1 of 17 parts compiled, 0.8 s`.
//!
//! `device/mod.rs` feeds a [`TargetSummary`] while it links the device code for one GPU into an *image*. A *job* is a
//! run of tools whose result is cached. An image is linked *whole* by one job, or, with `--incremental`, is *joined*
//! from *parts* that are compiled and cached separately. A `ResultSource` tells whether a job was run or came from a
//! cache.

use std::{fmt, time::Duration};

use foldhash::HashMap;

use crate::jobs::exec::{JobResult, ResultSource};

/// What the jobs of one target have done.
#[derive(Default)]
pub(super) struct TargetSummary {
    /// The time of the jobs that were run, added up.
    job_time: Duration,
    /// Where the code of each part came from, by the part's title.
    parts: HashMap<String, ResultSource>,
    image: ImageProgress,
}

/// How a target's image was made.
#[derive(Default)]
enum ImageProgress {
    #[default]
    Unfinished,
    /// One job linked the image, and its result came from this source.
    Whole(ResultSource),
    /// The image was joined from the parts with these titles.
    Joined(Vec<String>),
}

impl TargetSummary {
    /// Counts the time of a job, if the job was run.
    pub(super) fn add_job(&mut self, result: &JobResult<'_>) {
        if result.source == ResultSource::Run {
            self.job_time += result.duration;
        }
    }

    /// Records where a part's code came from. A part that takes several jobs counts by the costliest of their sources.
    pub(super) fn add_part(&mut self, title: String, result: &JobResult<'_>) {
        let source = self.parts.entry(title).or_insert(result.source);
        *source = result.source.max(*source);
    }

    pub(super) fn set_whole(&mut self, result: &JobResult<'_>) {
        self.image = ImageProgress::Whole(result.source);
    }

    pub(super) fn set_joined(&mut self, titles: &[String]) {
        self.image = ImageProgress::Joined(titles.to_vec());
    }
}

impl fmt::Display for TargetSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.image {
            ImageProgress::Unfinished => f.write_str("not linked")?,
            ImageProgress::Whole(ResultSource::Run) => f.write_str("linked whole")?,
            ImageProgress::Whole(ResultSource::LocalCache) => f.write_str("taken from the cache")?,
            ImageProgress::Whole(ResultSource::RemoteCache) => f.write_str("taken from the remote cache")?,
            ImageProgress::Joined(titles) => {
                let count = |source| titles.iter().filter(|title| self.parts.get(*title) == Some(&source)).count();
                let noun = if titles.len() == 1 { "part" } else { "parts" };
                write!(f, "{} of {} {noun} compiled", count(ResultSource::Run), titles.len())?;
                let downloaded = count(ResultSource::RemoteCache);
                if downloaded > 0 {
                    write!(f, ", {downloaded} from the remote cache")?;
                }
            }
        }
        write!(f, ", {:.1} s", self.job_time.as_secs_f64())
    }
}
