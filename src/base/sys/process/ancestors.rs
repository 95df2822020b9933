//! Looks at the parent of this process and at its further ancestors. This reads `/proc`, and so works only on Linux.
//!
//! A compiler driver starts fatlink in the linker's place, so the ancestors tell which compiler that is and what it was
//! asked to do.

use std::{ffi::OsString, fs, path::PathBuf};

use bstr::ByteSlice;

use crate::base::sys::files::os_string;

/// The indexes of `ppid` and `starttime` in `/proc/ID/stat`, counted from the field after the program's name.
const PARENT_FIELD: usize = 1;
const START_TIME_FIELD: usize = 19;

/// A process, by its ID.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    /// Returns the process that started this one.
    pub(crate) fn parent_of_this() -> Option<Self> {
        #[cfg(target_os = "linux")]
        return Some(Self(std::os::unix::process::parent_id()));
        #[cfg(not(target_os = "linux"))]
        None
    }

    pub(crate) fn parent(self) -> Option<Self> {
        self.status_field(PARENT_FIELD)?.parse().ok().map(Self)
    }

    /// Returns the path of the process's executable.
    pub(crate) fn program(self) -> Option<PathBuf> {
        fs::read_link(self.file("exe")).ok()
    }

    /// Returns the name under which the process was started, which is its `argv[0]`.
    pub(crate) fn name(self) -> OsString {
        self.command().into_iter().next().unwrap_or_default()
    }

    /// Returns the process's arguments, without the program's name.
    pub(crate) fn arguments(self) -> Vec<OsString> {
        self.command().into_iter().skip(1).collect()
    }

    fn command(self) -> Vec<OsString> {
        let line = fs::read(self.file("cmdline")).unwrap_or_default();
        line.strip_suffix(b"\0").unwrap_or(&line).split_str("\0").map(os_string).collect()
    }

    /// Returns a text that identifies the process among all that have run since the machine started.
    pub(crate) fn identity(self) -> String {
        format!("{}-{}", self.0, self.status_field(START_TIME_FIELD).unwrap_or_default())
    }

    /// Returns a field of `/proc/ID/stat`. `index` counts from the field after the program's name.
    fn status_field(self, index: usize) -> Option<String> {
        let status = fs::read(self.file("stat")).ok()?;
        let (_, after_name) = status.rsplit_once_str(") ")?;
        Some(after_name.fields_with(|c| c == ' ').nth(index)?.to_str().ok()?.to_owned())
    }

    fn file(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0)
    }
}
