//! Runs a device job on another machine through a launcher, which is a command prefix such as `srun`.
//!
//! The launcher is given `/bin/sh SCRIPT`. The script runs the steps and then writes a status file beside their
//! outputs. That file is what tells a failed link, which is final, from a failed node, which leaves no status.
//!
//! A *job* is a list of tool runs, its *steps*, such as the link for one GPU. A `Task` is a job with its cache *key*, a
//! hash of its inputs and tools. A *node* is the computer that the launcher picks, and it must see the job's folder
//! under the same path.

use std::{
    ffi::{OsStr, OsString},
    fs,
    process::Command,
    thread,
    time::Duration,
};

use bstr::ByteSlice;

use super::{
    JobError,
    folder::{FOLDER_VARIABLES, JobFolder},
    messages,
    task::Task,
};
use crate::{
    base::{Error, ErrorKind, Event, Result, sys::process::Ending, text},
    jobs::cache::{BypassReason, JobOutput},
};

/// How often a job is tried when its node fails.
const ATTEMPTS: u32 = 4;
/// The pause before the second attempt. It doubles each time, to give the scheduler time to notice a dead node.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A shell's statuses for a tool that this node cannot run, and for SIGHUP, SIGINT, SIGKILL and SIGTERM. None of them
/// is the fault of the input.
const NODE_FAILURE_STATUSES: [i32; 6] = [126, 127, 129, 130, 137, 143];

/// Slurm's status for a step that it has ended for taking more memory than it had asked for. Another node would too.
const OUT_OF_MEMORY: i32 = 253;
/// `srun` usually reports a lack of memory with status 1 and one of these phrases, which are in lower case here.
const OUT_OF_MEMORY_PHRASES: [&str; 4] = ["out of memory", "oom-kill", "oom_kill", "exceeded job memory limit"];

const SCRIPT: &str = "fatlink.sh";
const LOG: &str = "fatlink.log";
/// The file in which the script leaves the number and the status of the step that ended the job.
const STATUS: &str = "fatlink.status";
/// The file in which the script lists the sizes that the job's tools and files have on the node.
const SIZES: &str = "fatlink.sizes";

/// Returns the launcher's command with its program as an absolute path.
pub(super) fn locate(mut command: Vec<OsString>) -> Result<Vec<OsString>> {
    let program = which::which(&command[0]).map_err(|_| {
        Error::new(ErrorKind::MissingTool, format!("cannot find the launcher {}", command[0].display()))
            .help("give its full path in --launcher, or leave the option out to link on this machine")
    })?;
    command[0] = program.into();
    Ok(command)
}

/// Runs the job behind the command `prefix`, and tries again if the node fails. Returns the job's result, and whether
/// it may be cached, which requires that the node had the files that the key was made from.
pub(super) fn run<'a>(
    task: &Task<'_, 'a>,
    prefix: &[OsString],
) -> Result<(JobOutput<'a>, Result<(), BypassReason>), JobError> {
    let job = task.job;
    let launcher = prefix[0].display();
    job.steps.iter().for_each(|step| task.show(step, None));
    let mut attempt = 0;
    loop {
        attempt += 1;
        // Each attempt has a fresh folder, since a node that was cut off may still be writing to the last one.
        let folder = JobFolder::fill(task.runner.scratch, &format!("{}.{attempt}", task.id), job)?;
        folder.write(SCRIPT, &script(task, &folder)?)?;
        let command_line = [prefix, &["/bin/sh".into(), folder.path().join(SCRIPT).into()]].concat();
        task.report(Event::Command(&text::shell_line(&command_line)));
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        let (ending, launcher_output) =
            task.children.run(command).map_err(|cause| messages::cannot_run(job, &launcher, &cause))?;

        let read = |name| fs::read(folder.path().join(name)).unwrap_or_default();
        let log = folder.relative_log(read(LOG));
        let tool_status = last_status(&read(STATUS));
        if ran_out_of_memory(ending, &launcher_output, tool_status.map(|(_, status)| status)) {
            return Err(Error::new(
                ErrorKind::ToolFailed,
                format!("{}: the job ran out of memory on its node", job.label),
            )
            .note(messages::for_user(job, &[folder.relative_log(launcher_output), log].concat()))
            .help("ask for more in --launcher, as with `srun --mem=16G`, or cut the link into parts with --incremental")
            .into());
        }
        let problem = match tool_status.and_then(|(step, status)| Some((job.steps.get(step)?, status))) {
            Some((_, 0)) if ending == Ending::SUCCESS => {
                // The outputs are read and not mapped, since NFS would keep a mapped file, and so the folder, until
                // this process ends.
                let outputs = folder.outputs(job, |path| Ok(task.arena.keep(fs::read(path)?)))?;
                return Ok((JobOutput { outputs, log }, compare_files(task, &read(SIZES))));
            }
            Some((step, status)) if status != 0 => {
                // A shell reports a signal as 128 plus its number.
                let ending = if status > 128 { Ending::Signal(status - 128) } else { Ending::Status(status) };
                if !NODE_FAILURE_STATUSES.contains(&status) {
                    return Err(messages::failure(job, step, ending, &log));
                }
                format!("{} {ending} on the node", step.program.display())
            }
            _ if ending == Ending::SUCCESS => format!("{launcher} returned before the job was over"),
            _ => format!("{launcher} {ending}"),
        };
        if attempt == ATTEMPTS || task.children.are_stopped() {
            return Err(Error::new(ErrorKind::ToolFailed, format!("{}: {problem}, in {attempt} attempts", job.label))
                .note(messages::for_user(job, &[folder.relative_log(launcher_output), log].concat()))
                .help("the launcher must wait for its command, on a node that sees the tools and the output's folder (or --work-dir) under the same paths").into());
        }
        task.detail(&format!("{problem}; trying again"));
        thread::sleep(FIRST_PAUSE * 2u32.pow(attempt - 1));
    }
}

/// Whether the scheduler has ended the job for lack of memory. `tool_status` is the status of the job's last tool, if
/// the job left one.
fn ran_out_of_memory(ending: Ending, launcher_output: &[u8], tool_status: Option<i32>) -> bool {
    let launcher_output = launcher_output.to_ascii_lowercase();
    let has_phrase = OUT_OF_MEMORY_PHRASES.iter().any(|phrase| launcher_output.contains_str(phrase));
    let has_the_status = ending == Ending::Status(OUT_OF_MEMORY) && tool_status != Some(OUT_OF_MEMORY);
    ending != Ending::SUCCESS && (has_phrase || has_the_status)
}

/// Writes the shell script that runs the job's steps on the node.
fn script(task: &Task<'_, '_>, folder: &JobFolder) -> Result<Vec<u8>> {
    let mut script = Vec::new();
    let mut line = |start: &str, args: &[&OsStr], end: &str| {
        let quoted = shlex::bytes::try_join(args.iter().map(|arg| arg.as_encoded_bytes()));
        let quoted = quoted.map_err(|_| Error::usage("an argument of a device tool holds a NUL byte"))?;
        script.extend([start.as_bytes(), &quoted, end.as_bytes(), b"\n"].concat());
        Result::<()>::Ok(())
    };
    // Inside an allocation of several tasks, `srun` starts a copy of the script for each. Only the copy that makes
    // `fatlink.taken` goes on.
    line("cd ", &[folder.path().as_os_str()], " || exit 1\nmkdir fatlink.taken 2>/dev/null || exit 0")?;
    // Not every launcher passes the environment on.
    let inherited =
        ["PATH", "LD_LIBRARY_PATH"].into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
    let folder_variables = FOLDER_VARIABLES.map(|name| (name.to_owned(), folder.path().into()));
    for (name, value) in task.job.environment().into_iter().chain(inherited).chain(folder_variables) {
        if name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') {
            line(&format!("export {name}="), &[&value], "")?;
        }
    }
    if let Some((_, key)) = &task.cache {
        let files: Vec<_> = key.files().map(|(path, _)| path.as_os_str()).collect();
        line("wc -c ", &files, &format!(" >{SIZES} 2>/dev/null </dev/null"))?;
    }
    for (index, step) in task.job.steps.iter().enumerate() {
        let args = folder.arguments(index, step, None)?;
        let command: Vec<_> =
            [step.program.as_os_str()].into_iter().chain(args.iter().map(OsString::as_os_str)).collect();
        let on_failure = format!("status=$?; echo {index} $status >{STATUS}; exit $status");
        line("", &command, &format!(" >>{LOG} 2>&1 </dev/null || {{ {on_failure}; }}"))?;
    }
    line("echo 0 0 >", &[STATUS.as_ref()], "")?;
    Ok(script)
}

/// Parses the status file, which gives the number of the step that ended the job and that step's status.
fn last_status(file: &[u8]) -> Option<(usize, i32)> {
    let (step, status) = str::from_utf8(file).ok()?.strip_suffix('\n')?.split_once(' ')?;
    Some((step.parse().ok()?, status.parse().ok()?))
}

/// Checks that the tools and files in the job's key have the same sizes on the node, as `wc -c` has listed them. The
/// key describes this machine's tools, and a node with another build of them must not fill the cache in their name.
fn compare_files(task: &Task<'_, '_>, listing: &[u8]) -> Result<(), BypassReason> {
    let Some((_, key)) = &task.cache else { return Ok(()) };
    let listing = String::from_utf8_lossy(listing);
    let mut node_sizes = listing.lines().map(|line| line.split_whitespace().next()?.parse().ok());
    for (path, size) in key.files() {
        if node_sizes.next().flatten() != Some(size) {
            return Err(format!("the node has another {}", path.display()));
        }
    }
    Ok(())
}
