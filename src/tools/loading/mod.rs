//! The one model of what a GPU can load from a file. `prune`, `verify`, `inspect --runs-on` and `diff` all ask it.
//!
//! A GPU's name leaves some things open, such as AMD's XNACK setting or the version of NVIDIA's driver. So a name stands
//! for several [`GpuSetup`]s. For each of them, [`rules`] says which images of one fat binary are loaded, and an
//! [`Inventory`] applies that to a whole file. The answer for an image is yes if it is loaded on every machine, no if on
//! none, and otherwise perhaps. `prune` keeps the perhaps, and `verify` does not promise it.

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
    census::{Census, Standing},
    inventory::{FatBinaryImages, Inventory, LoadedImages, openmp_images_by_start},
    loss::Loss,
    machine::GpuSetup,
    names::NameCache,
    requirement::{Driver, Requirement},
    rules::{Fit, Loader, is_for_vendor, is_unknown_kind},
    selection::{ChosenGpu, GpuSelection, Naming},
    service::Service,
};
