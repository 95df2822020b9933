//! Runs, caches and launches jobs. A job is a piece of device work described as data: its inputs, the commands to run,
//! and its outputs. Nothing in this folder depends on the kind of GPU.

pub(crate) mod cache;
pub(crate) mod exec;
pub(crate) mod job;
