//! The name under which a message shows one of the user's files, or a member of an archive.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::text;

/// A file as the user knows it: `main.o`, or `libfoo.a(bar.o)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    path: Arc<Path>,
    member: Option<Arc<str>>,
}

impl Origin {
    pub(crate) fn file(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into().into(), member: None }
    }

    /// Returns the origin of the member called `name` of this archive.
    pub(crate) fn with_member(&self, name: &[u8]) -> Self {
        Self { path: Arc::clone(&self.path), member: Some(String::from_utf8_lossy(name).into()) }
    }

    /// Returns the origin of a member called `name` inside this file, which may itself be a member. The names of nested
    /// members are joined with `/`.
    pub(crate) fn with_inner_member(&self, name: &[u8]) -> Self {
        match self.member() {
            Some(outer) => self.with_member(&[outer.as_bytes(), b"/", name].concat()),
            None => self.with_member(name),
        }
    }

    /// Returns the last component of the member's name, or of the file's path if this is no member.
    pub(crate) fn file_name(&self) -> String {
        let path = self.member().map_or(self.path(), Path::new);
        path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
    }

    /// Returns the origin of the file or member called `name` in the same folder as this one.
    pub(crate) fn with_file_name(&self, name: &str) -> Self {
        match self.member() {
            Some(member) => {
                let folder = &member[..member.rfind('/').map_or(0, |slash| slash + 1)];
                self.with_member(format!("{folder}{name}").as_bytes())
            }
            None => Self::file(self.path.with_file_name(name)),
        }
    }

    /// The file on disk.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The member's name, if the file is an archive.
    pub fn member(&self) -> Option<&str> {
        self.member.as_deref()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::printable(&self.path.to_string_lossy()))?;
        self.member().map_or(Ok(()), |member| write!(f, "({})", text::printable(member)))
    }
}
