//! Defines [`Variant`], which identifies one device link of a program. Each variant yields one device image. A target
//! usually has one variant, but the user may ask for several with different options.

use std::{ffi::OsString, fmt};

use crate::base::{OffloadKind, Target};

/// What one device link is for. Its `Display` form is the name that the user sees, such as `sm_80` or `gfx90a@fast`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Variant {
    /// The language whose device code is linked, such as CUDA, HIP or OpenMP.
    pub(crate) kind: OffloadKind,
    pub(crate) target: Target,
    /// The name that tells this link from others for the same target.
    pub(crate) name: Option<String>,
    /// Whether the image is compiled when it is loaded. The image is then PTX for CUDA, and bitcode for OpenMP.
    pub(crate) jit: bool,
    /// The user's options for this link, for clang and the linker alike.
    pub(crate) options: Vec<OsString>,
}

impl Variant {
    pub(crate) fn new(kind: OffloadKind, target: Target) -> Self {
        Self { kind, target, name: None, jit: false, options: Vec::new() }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.target.arch().strip_prefix("sm_") {
            Some(number) if self.jit && self.kind == OffloadKind::Cuda => write!(f, "compute_{number}")?,
            _ => write!(f, "{}{}", if self.jit { "jit-" } else { "" }, self.target)?,
        }
        self.name.as_ref().map_or(Ok(()), |name| write!(f, "@{name}"))
    }
}
