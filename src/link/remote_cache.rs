//! Gives all jobs of a link one remote cache, so that a bad server costs the link one wait and one note.

use std::sync::Arc;

use super::Options;
use crate::{
    base::{Event, Observer},
    jobs::cache::{RemoteCache, Store},
};

/// Runs `link` with options that hold the remote cache, if the user has named one, and then waits for its uploads.
pub(super) fn around<T>(options: &Options, observer: Observer<'_>, link: impl FnOnce(&Options) -> T) -> T {
    if options.remote.url.is_none() {
        return link(options);
    }
    let driver = options.old_hip_driver().map(|clang| clang.process.identity());
    let remote = Arc::new(RemoteCache::new(options.remote.clone(), driver));
    let result = link(&Options { remote_cache: Some(remote.clone()), ..options.clone() });
    if let Some(note) = remote.finish(|| Store::create(&options.cache).ok()) {
        observer(Event::Note(&note));
    }
    result
}
