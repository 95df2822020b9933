//! HIP with AMD's real headers and runtime, on the simulated GPUs of `fixtures/amd-sim`.

use std::{path::Path, process::Command, sync::LazyLock};

use super::{Outcome, Project, repo};

pub const SIMULATED_GPUS: [&str; 2] = ["gfx942", "gfx1100"];
/// Compiles relocatable HIP with the real headers and device libraries. Each GPU, and the host, takes half a second.
pub const REAL_HIP: &str = "clang++-22 -x hip --offload-new-driver -fgpu-rdc --rocm-path=$DEPS/rocm -fPIC \
                            $FEWER_HEADERS -include hip/hip_runtime.h";
/// Ends a link line with the real HIP runtime.
pub const HIP_RUNTIME: &str = "-L$DEPS/rocm/lib -Wl,-rpath,$DEPS/rocm/lib $FEWER_LIBRARIES -lamdhip64";

/// The script that runs a command on the simulator. Its build is kept between test runs.
static RUN: LazyLock<String> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("amd-sim");
    let built = Command::new(repo("fixtures/amd-sim/build")).arg(&dir).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    shlex::try_quote(dir.join("run").to_str().unwrap()).unwrap().into_owned()
});

/// A script that runs `command` on a simulated GPU. It ends with status 70 if a kernel does wrong, and 124 if one hangs.
pub fn on_gpu(gpu: &str, command: &str) -> String {
    format!("timeout 600 {} {gpu} {command}", *RUN)
}

/// The number of instructions that each launch of this size has run, from a program that was started with `SIM_COUNT=1`.
///
/// The runtime's own launches, which fill and copy memory, have at least 64 work-items. Their counts depend on addresses.
pub fn instructions_run(outcome: &Outcome, work_items: u32) -> Vec<u64> {
    let start = format!("instructions run by {work_items} work-items: ");
    let counts = outcome.stderr.lines().filter_map(|line| line.strip_prefix(&start));
    counts.map(|count| count.parse().unwrap()).collect()
}

impl Project {
    /// `NAME.o` from HIP source, with the real headers, for all simulated GPUs.
    pub fn real_hip(&self, name: &str, source: &str, flags: &str) {
        self.write(&format!("{name}.hip"), source);
        self.sh(&format!("{REAL_HIP} --offload-arch={} -c {name}.hip {flags}", SIMULATED_GPUS.join(",")));
    }

    /// Runs a command that must succeed and print the same on each simulated GPU, and gives what it printed.
    #[track_caller]
    pub fn simulate(&self, command: &str) -> String {
        let [first, second] = SIMULATED_GPUS.map(|gpu| self.sh(&on_gpu(gpu, command)));
        assert_eq!(first, second, "{command} differs between {SIMULATED_GPUS:?}");
        first
    }
}
