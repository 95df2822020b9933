//! Tells whether clang has finished optimising a HIP source that is not relocatable.
//!
//! HIP's old driver optimises a source that is not relocatable, and generates its code, in one process. The new driver
//! stops in between, and gives the bitcode to the linker wrapper, whose LTO optimises it a second time. If fatlink only
//! generates code, it gets the old driver's kernels, and sooner. With `-foffload-lto`, however, which is LLVM 23's
//! default, clang leaves much of the optimisation to the wrapper's LTO.
//!
//! The bitcode shows which case applies. The driver's options do not: the wrapper's `--no-lto` does not say what clang
//! has done.
//!
//! When fatlink compiles such a source's bitcode, it asks [`OptimisationState::of`] whether to run LTO's passes.
//! *Relocatable* means `-fgpu-rdc`, the *new driver* is clang's `--offload-new-driver`, and the *wrapper* is
//! `clang-linker-wrapper`.

use super::DeviceInput;
use crate::format::bitcode::{Bitcode, Optimisation};

/// How far a compile's device code has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OptimisationState {
    /// LTO has work to do.
    Unfinished,
    /// clang has run all its optimisations, so only code generation is left.
    Optimised,
    /// The code is not to be optimised at all, as when clang is given no `-O`.
    LeftUnoptimised,
}

impl OptimisationState {
    /// Judges the inputs of a compile. `level` is the optimisation level that the compile's options have set.
    pub(super) fn of(inputs: &[DeviceInput<'_, '_>], level: Option<u8>) -> Self {
        let [input] = inputs else { return Self::Unfinished };
        match (Bitcode::parse(input.bytes).and_then(|file| file.optimisation()), level) {
            (Ok(Optimisation::Finished), _) => Self::Optimised,
            (Ok(Optimisation::NoSign), None | Some(0)) => Self::LeftUnoptimised,
            _ => Self::Unfinished,
        }
    }
}
