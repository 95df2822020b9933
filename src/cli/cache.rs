//! The command `fatlink cache`, which shows the statistics of the cache of device links, and cleans it.
//!
//! A link stores the result of each *job*, a piece of device work, as one entry of the cache. A hit is *remote* if the
//! result came from a shared HTTP server, and *local* if it came from the cache's folder.

use std::{env, path::PathBuf, time::Duration};

use bytesize::ByteSize;

use super::output;
use crate::{
    base::{Error, Result},
    tools::cache::{self, CacheStatistics},
};

#[derive(clap::Subcommand)]
pub(super) enum CacheCommand {
    /// Show the statistics of the cache of device links, or clean it
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
        /// The cache folder [default: $FATLINK_CACHE_DIR, or `fatlink` in the user's cache folder]
        #[arg(long, value_name = "DIR", global = true)]
        cache_dir: Option<PathBuf>,
        /// Print the statistics as JSON
        #[arg(long, global = true)]
        json: bool,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum CacheAction {
    /// Show the folder, its size, the hits and misses so far, and the time saved (the default)
    Stats,
    /// Remove entries, those unused for longest first
    #[command(alias = "clear")]
    Clean {
        /// Leave this much, for example 500MiB
        #[arg(long, value_name = "SIZE", default_value = "0")]
        keep: ByteSize,
    },
}

impl CacheCommand {
    pub(super) fn run(self) -> Result<()> {
        let Self::Cache { action, cache_dir, json } = self;
        let options = cache::CacheOptions {
            dir: cache_dir.or_else(|| env::var_os("FATLINK_CACHE_DIR").map(PathBuf::from)),
            max_size: size_limit()?,
        };
        if let Some(CacheAction::Clean { keep }) = action {
            cache::clean(&options, keep.as_u64())?;
        }
        let CacheStatistics { folder, entries, size, limit, hits, remote_hits, misses, time_saved } =
            cache::statistics(&options)?;
        let folder = folder.to_string_lossy();
        let local_hits = hits.saturating_sub(remote_hits);
        if json {
            let report = serde_json::json!({
                "folder": folder, "entries": entries, "size": size, "limit": limit,
                "hits": hits, "local_hits": local_hits, "remote_hits": remote_hits, "misses": misses,
                "seconds_saved": time_saved.as_secs_f64(),
            });
            return output::json(report);
        }
        let hit_percent = (u128::from(hits) * 100).checked_div(u128::from(hits) + u128::from(misses));
        output::print(format_args!(
            "folder   {}\nentries  {}\nsize     {} of {}\nhits     {hits}{}\n  local  {local_hits}\n  remote {remote_hits}\n\
             misses   {misses}\nsaved    {} of device jobs\n",
            crate::base::text::printable(&folder),
            entries,
            ByteSize(size),
            ByteSize(limit),
            hit_percent.map(|percent| format!(" ({percent}%)")).unwrap_or_default(),
            readable_time(time_saved),
        ))
    }
}

fn readable_time(time: Duration) -> String {
    match time.as_secs() {
        0..120 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        _ => format!("{:.1} h", time.as_secs_f64() / 3600.0),
    }
}

/// Returns the size limit that `FATLINK_CACHE_SIZE` sets, if it is set.
fn size_limit() -> Result<Option<u64>> {
    let Some(text) = env::var("FATLINK_CACHE_SIZE").ok().filter(|text| !text.is_empty()) else { return Ok(None) };
    match text.trim().parse::<ByteSize>() {
        Ok(size) => Ok(Some(size.as_u64())),
        Err(_) => Err(Error::usage(format!("FATLINK_CACHE_SIZE is `{text}`, which is no size such as 5GiB"))),
    }
}
