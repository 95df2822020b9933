//! The temporary folder that one attempt at a device job runs in. The job's inputs and outputs have relative names
//! there, so that no path of the user's reaches the result.
//!
//! A *job* is a list of tool runs, its *steps*, with their input and output files: the link of the code for one GPU,
//! for example. Its folder lies in the link's own temporary folder, the `Scratch`. `local.rs` and `launcher.rs` run the
//! steps.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use crate::{
    base::{
        Error, ErrorKind, Result,
        sys::process::{LONGEST_COMMAND, Scratch},
    },
    jobs::job::{Arg, Job, Step},
    linkers::line::{self, Flavor},
};

/// The variables that tell a tool where it is and where to put its own temporary files.
pub(super) const FOLDER_VARIABLES: [&str; 4] = ["PWD", "TMPDIR", "TMP", "TEMP"];

/// The folder of one attempt at a job.
pub(super) struct JobFolder {
    path: PathBuf,
    /// Whether the user has asked to keep the temporary files.
    kept: bool,
}

impl JobFolder {
    /// Makes the folder and writes the job's inputs into it. `number` is unique within the link.
    pub(super) fn fill(scratch: &Scratch, number: &str, job: &Job<'_>) -> Result<Self> {
        let label: String =
            job.label.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let folder = Self { path: scratch.path().join(format!("job{number}-{label}")), kept: scratch.is_kept() };
        if folder.kept {
            // An earlier link's outputs must not pass for this one's.
            let _ = fs::remove_dir_all(&folder.path);
        }
        fs::create_dir(&folder.path).map_err(|cause| folder.cannot_write(&cause))?;
        job.inputs.iter().try_for_each(|input| folder.write(&input.name, input.bytes))?;
        Ok(folder)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        fs::write(self.path.join(name), content).map_err(|cause| self.cannot_write(&cause))
    }

    fn cannot_write(&self, cause: &io::Error) -> Error {
        // The error names the folder that the user chose: the scratch folder if it is kept, and otherwise its parent.
        let shown_folder = self.path.ancestors().nth(if self.kept { 1 } else { 2 }).unwrap_or(&self.path);
        Error::io("write a temporary file in", shown_folder, cause)
            .help("make room there, or set TMPDIR to another folder")
    }

    /// Returns the arguments of step number `index`. If they are too long for a command line, they are written to a
    /// response file, and the arguments that name it are returned.
    pub(super) fn arguments(&self, index: usize, step: &Step, threads: Option<usize>) -> Result<Vec<OsString>> {
        let args = arguments(step, threads);
        // The system counts each argument's terminating NUL and its pointer too.
        let command_size: usize = args.iter().map(|arg| arg.len() + 1 + size_of::<usize>()).sum();
        if command_size <= LONGEST_COMMAND {
            return Ok(args);
        }
        let name = format!("step{index}.rsp");
        let flavor = if cfg!(windows) { Flavor::Msvc } else { Flavor::Gnu };
        self.write(&name, &line::response_file(&args, flavor))?;
        Ok(match step.response_option {
            Some(option) => vec![option.into(), name.into()],
            None => vec![format!("@{name}").into()],
        })
    }

    /// Reads the job's results with `load`.
    pub(super) fn outputs<'a>(
        &self,
        job: &Job<'_>,
        load: impl Fn(&Path) -> io::Result<&'a [u8]>,
    ) -> Result<Vec<&'a [u8]>> {
        let read = |name: &String| {
            load(&self.path.join(name)).map_err(|cause| {
                let message = format!("{}: the device tools reported success, but left no result: {cause}", job.label);
                Error::new(ErrorKind::ToolFailed, message)
            })
        };
        job.outputs.iter().map(read).collect()
    }

    /// Returns what a tool printed, with the paths into this folder made relative to it.
    pub(super) fn relative_log(&self, mut log: Vec<u8>) -> Vec<u8> {
        if log.is_empty() {
            return log;
        }
        let mut spellings: Vec<_> = fs::canonicalize(&self.path).into_iter().chain([self.path.clone()]).collect();
        // The longer spelling goes first, since one may end with the other, as with `/private/tmp` and `/tmp`.
        spellings.sort_by_key(|path| std::cmp::Reverse(path.as_os_str().len()));
        for path in spellings {
            log = log.replace(path.join("").as_os_str().as_encoded_bytes(), "");
            log = log.replace(path.as_os_str().as_encoded_bytes(), ".");
        }
        log
    }
}

/// Removes the folder as soon as its job ends, so that hundreds of jobs do not fill the disk together.
impl Drop for JobFolder {
    fn drop(&mut self) {
        if !self.kept {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// Returns a step's arguments, with the option that sets its number of threads if it has one.
pub(super) fn arguments(step: &Step, threads: Option<usize>) -> Vec<OsString> {
    let threads = step.threads_option.zip(threads).map(|(option, count)| format!("{option}{count}").into());
    step.args.iter().map(Arg::spelled).chain(threads).collect()
}
