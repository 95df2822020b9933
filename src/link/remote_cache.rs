//! Sets up the remote cache, which is an HTTP server that holds the results of device jobs for many machines.
//!
//! All jobs of a link share one client, so that a bad server costs the link one wait and one note.
//!
//! A *job* is a run of device tools, such as the link for one GPU. `link/mod.rs` wraps each link in [`with_client`].

use std::sync::Arc;

use super::Options;
use crate::{
    base::{Event, Observer},
    jobs::cache::{RemoteCache, Store},
};

/// Calls `link` with options that hold the remote cache's client, and then waits for the uploads. If the user has named
/// no server, it only calls `link`.
pub(super) fn with_client<T>(options: &Options, observer: Observer<'_>, link: impl FnOnce(&Options) -> T) -> T {
    if options.remote.url.is_none() {
        return link(options);
    }
    // HIP's old driver (clang without `--offload-new-driver`) starts fatlink several times for one link. The driver's
    // identity tells that those runs belong together.
    let driver = options.old_hip_driver().map(|clang| clang.process.identity());
    let remote = Arc::new(RemoteCache::new(options.remote.clone(), driver));
    let result = link(&Options { remote_cache: Some(remote.clone()), ..options.clone() });
    if let Some(note) = remote.finish(|| Store::create(&options.cache).ok()) {
        observer(Event::Note(&note));
    }
    result
}
