//! The model of what a GPU can load from a file. `prune`, `verify`, `inspect --runs-on` and `diff` all use it.
//!
//! A GPU's name leaves some things open, such as AMD's XNACK setting or the version of NVIDIA's driver. One name
//! therefore stands for several machines, each of which is a [`GpuSetup`]. [`rules`] says which images of one fat
//! binary a machine loads, and an [`Inventory`] applies the rules to a whole file.
//!
//! An image is sure to be loaded if every one of the machines loads it, and is perhaps loaded if only some do. `prune`
//! keeps an image that is perhaps loaded, and `verify` does not promise that it will be.
//!
//! An *image* is the device code for one target, and a *fat binary* is a set of images among which a loader chooses.

mod census;
mod inventory;
mod loss;
mod machine;
mod names;
mod requirement;
mod rules;
mod selection;
mod service;

pub(crate) use self::{
    census::{LibraryCensus, Standing},
    inventory::{FatBinaryImages, Inventory, LoadedImages, openmp_images_by_start},
    loss::Loss,
    machine::GpuSetup,
    names::NameCache,
    requirement::{Driver, Requirement},
    rules::{Fit, Loader, is_unknown_kind},
    selection::{ChosenGpu, GpuSelection, Naming},
    service::ServiceToGpu,
};
