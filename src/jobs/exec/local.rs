//! Runs a device job on this machine: its steps run one after another in a temporary folder.
//!
//! A *job* is work such as the link for one GPU, and each *step* is one run of a tool. `tools.rs` calls this file when
//! no cache has the job's result.

use std::{env, fs::File, process::Command};

use super::{
    JobError,
    folder::{FOLDER_VARIABLES, JobFolder},
    messages,
    task::Task,
};
use crate::{
    base::{Result, sys::process::Ending},
    jobs::cache::JobOutput,
};

const TUNABLES: &str = "GLIBC_TUNABLES";
/// The glibc tunables that ask `malloc` for huge pages, which spare a short job half of its page faults. Huge pages are
/// used only if the heap grows in large steps (`top_pad`). Setting the step stops glibc from raising its mmap and trim
/// thresholds by itself, so both start at their highest.
const HUGE_PAGES: &str = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x800000:\
                          glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x4000000";

/// Runs the task's job, and returns its output files and all that its tools printed. A tool that takes a number of
/// threads is given `threads`.
pub(super) fn run<'a>(task: &Task<'_, 'a>, threads: usize) -> Result<JobOutput<'a>, JobError> {
    let job = task.job;
    let folder = JobFolder::fill(task.runner.scratch, &task.id.to_string(), job)?;
    let mut log = Vec::new();
    for (index, step) in job.steps.iter().enumerate() {
        task.show(step, Some(threads));
        let mut command = Command::new(&step.program);
        command.args(folder.arguments(index, step, Some(threads))?).current_dir(folder.path());
        command.envs(FOLDER_VARIABLES.map(|name| (name, folder.path())));
        command.env(TUNABLES, env::var_os(TUNABLES).unwrap_or_else(|| HUGE_PAGES.into()));
        let (ending, printed) =
            task.children.run(command).map_err(|cause| messages::cannot_run(job, &step.program.display(), &cause))?;
        log.extend(folder.relative_log(printed));
        if ending != Ending::SUCCESS {
            return Err(messages::failure(job, step, ending, &log));
        }
    }
    let outputs = folder.outputs(job, |path| task.arena.map_file(&File::open(path)?))?;
    Ok(JobOutput { outputs, log })
}
