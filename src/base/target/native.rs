//! Detects the GPUs of the computer that fatlink runs on, by running the vendors' tools. `selector.rs` calls this when
//! the user gives `native` in place of a GPU's name.

use std::{
    process::{Command, Stdio},
    sync::LazyLock,
};

use super::Target;

/// The vendors' and LLVM's tools that list GPUs, with their arguments. A tool is missing or fails on a machine without
/// its vendor's driver.
const TOOLS: [(&str, &[&str]); 6] = [
    ("nvidia-smi", &["--query-gpu=compute_cap", "--format=csv,noheader"]),
    ("rocminfo", &[]),
    ("rocm_agent_enumerator", &[]),
    ("offload-arch", &[]),
    ("amdgpu-arch", &[]),
    ("nvptx-arch", &[]),
];

/// The output of each tool that is on `PATH` and succeeds.
static OUTPUTS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let output_of = |&(tool, arguments): &(&str, &[&str])| {
        let output = Command::new(tool).args(arguments).stdin(Stdio::null()).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    TOOLS.iter().filter_map(output_of).collect()
});

/// Returns this machine's processors, each once. `gpu_named` reads one item of a tool's list.
///
/// XNACK is left open even where `rocminfo` tells it, since each process can set it with `HSA_XNACK`.
pub(super) fn gpus(gpu_named: impl Fn(&str) -> Option<Target>) -> Vec<Target> {
    let items = OUTPUTS.iter().flat_map(|output| super::list::items(output));
    let without_features = |gpu: Target| match gpu.amd() {
        Some(id) if id.is_generic() => None,
        Some(id) => Some(gpu.with_arch(id.processor)),
        None => Some(gpu),
    };
    let mut gpus: Vec<Target> = items.filter_map(gpu_named).filter_map(without_features).collect();
    gpus.sort();
    gpus.dedup();
    gpus
}
