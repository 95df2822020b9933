//! This folder holds everything that differs between operating systems, and all of fatlink's `unsafe` code: files and
//! their permissions, memory, and child processes.

#![allow(unsafe_code)]

pub(crate) mod access;
mod arena;
pub(crate) mod files;
pub(crate) mod identity;
pub(crate) mod memory;
pub(crate) mod metadata;
pub(crate) mod pages;
pub(crate) mod permissions;
pub(crate) mod process;
pub(crate) mod zip_member;

pub(crate) use self::arena::Arena;
