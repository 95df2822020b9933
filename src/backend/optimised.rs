//! Tells whether clang has finished optimising a HIP source that is not relocatable.
//!
//! HIP's old driver optimises such a source and generates its code in one process. The new driver stops in between, and
//! gives the bitcode to the linker wrapper, whose LTO optimises it a second time. Generating code alone gives the old
//! driver's kernels, and sooner. But with `-foffload-lto`, which is LLVM 23's default, clang leaves much of the work to
//! that LTO.
//!
//! The bitcode decides this, and not the driver's options. The wrapper's `--no-lto` does not say what clang has done.

use super::Input;
use crate::format::bitcode::{Bitcode, Optimisation};

/// How far a compile's device code has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// LTO has work to do.
    Unfinished,
    Optimised,
    /// It is not to be optimised at all, as when clang is given no `-O`.
    LeftUnoptimised,
}

impl Progress {
    /// `level` is the one that the compile's options have set.
    pub(super) fn of(inputs: &[Input<'_, '_>], level: Option<u8>) -> Self {
        let [input] = inputs else { return Self::Unfinished };
        match (Bitcode::parse(input.bytes).and_then(|file| file.optimisation()), level) {
            (Ok(Optimisation::Finished), _) => Self::Optimised,
            (Ok(Optimisation::NoSign), None | Some(0)) => Self::LeftUnoptimised,
            _ => Self::Unfinished,
        }
    }
}
