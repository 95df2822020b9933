//! Runs and caches jobs. A job is a piece of device work, such as the link for one GPU, described as data: its inputs,
//! the commands to run, and its outputs. `job` defines it, `exec` runs it here or on a cluster, and `cache` stores its
//! result. Nothing in this folder depends on the kind of GPU.

pub(crate) mod cache;
pub(crate) mod exec;
pub(crate) mod job;
