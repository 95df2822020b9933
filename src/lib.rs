//! An offload linker wrapper and device-image packager for CUDA, HIP and OpenMP.
//!
//! Compilers leave device (GPU) code inside host objects. This crate links that code into *images*, one for each GPU
//! target, such as cubins. It *registers* them, so that the program hands them to its GPU runtime at start-up. It also
//! reads and writes the containers that hold it: LLVM's offload binaries, HIP's bundles and NVIDIA's fatbins.
//!
//! | Module | Does |
//! |---|---|
//! | [`inspect`] | Lists, verifies and compares the device code in any file. |
//! | [`package`] | Packs images into a container, extracts them, and prunes them. |
//! | [`wrap`] | Writes a host object that registers finished images. |
//! | [`link`] | Links the device code on a host linker's command line, and then runs that linker. |
//! | [`cache`] | Shows the statistics of the cache of device links, and cleans it. |
//! | [`targets`] | Looks up GPUs by their products, families and target IDs. |
//! | [`doctor`] | Tells which tools and runtimes are installed. |
//!
//! Each function takes paths and options, and returns a report or an [`Error`]. None of them prints: a link sends its
//! [`Event`]s to an [`Observer`]. An error's [`ErrorKind`] is for programs, and its `Display` form is for people.
//!
//! ```
//! use fatlink::{ErrorKind, package};
//!
//! let inputs = [package::Input::new("missing.cubin")];
//! let error = package::pack(&inputs, "all.fatbin".as_ref(), &Default::default()).unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::Io);
//! assert!(error.diagnostic().message().contains("missing.cubin"));
//! let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
//! assert_eq!(cause.unwrap().kind(), std::io::ErrorKind::NotFound);
//! ```
//!
//! The default feature, `cli`, builds the `fatlink` program. A library needs only `default-features = false`.

mod backend;
mod base;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod format;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod incremental;
mod jobs;
pub mod link;
mod linkers;
mod registration;
mod tools;

pub use crate::{
    base::{Diagnostic, Error, ErrorKind, Event, ImageFormat, Observer, OffloadKind, Origin, Result},
    tools::{cache, doctor, inspect, package, targets, wrap},
};
