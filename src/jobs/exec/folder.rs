//! The folder that one attempt at a job runs in.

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

pub(super) struct JobFolder {
    path: PathBuf,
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
        let place = self.path.ancestors().nth(if self.kept { 1 } else { 2 }).unwrap_or(&self.path);
        Error::io("write a temporary file in", place, cause).help("make room there, or set TMPDIR to another folder")
    }

    /// The step's arguments, or a response file that holds them if they are too long for a command line.
    pub(super) fn arguments(&self, index: usize, step: &Step, threads: Option<usize>) -> Result<Vec<OsString>> {
        let words = arguments(step, threads);
        if words.iter().map(|word| word.len() + 1 + size_of::<usize>()).sum::<usize>() <= LONGEST_COMMAND {
            return Ok(words);
        }
        let name = format!("step{index}.rsp");
        let flavor = if cfg!(windows) { Flavor::Msvc } else { Flavor::Gnu };
        self.write(&name, &line::response_file(&words, flavor))?;
        Ok(step
            .response_option
            .map_or_else(|| vec![format!("@{name}").into()], |option| vec![option.into(), (&name).into()]))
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

    /// What a tool printed, with the paths into this folder made relative to it.
    pub(super) fn relative_log(&self, mut log: Vec<u8>) -> Vec<u8> {
        if log.is_empty() {
            return log;
        }
        let mut spellings: Vec<_> = fs::canonicalize(&self.path).into_iter().chain([self.path.clone()]).collect();
        // One may be the end of the other, as with `/private/tmp` and `/tmp`.
        spellings.sort_by_key(|path| std::cmp::Reverse(path.as_os_str().len()));
        for path in spellings {
            log = log.replace(path.join("").as_os_str().as_encoded_bytes(), "");
            log = log.replace(path.as_os_str().as_encoded_bytes(), ".");
        }
        log
    }
}

/// Hundreds of jobs should not fill the disk together.
impl Drop for JobFolder {
    fn drop(&mut self) {
        if !self.kept {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

pub(super) fn arguments(step: &Step, threads: Option<usize>) -> Vec<OsString> {
    let threads = step.threads_option.zip(threads).map(|(option, count)| format!("{option}{count}").into());
    step.args.iter().map(Arg::spelled).chain(threads).collect()
}
