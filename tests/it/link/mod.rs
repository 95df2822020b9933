//! Whole links.

mod amd_resources;
mod audit;
mod checks;
mod choice;
mod commands;
mod cpu_device;
mod cuda;
mod cures;
mod device_libraries;
mod faults;
mod gpus;
mod level;
mod loadable;
mod mistaken;
mod nvcc;
mod nvcc_lines;
mod nvcc_lto;
mod old_hip_driver;
mod options_file;
mod packed;
mod prelinked;
mod regions;
mod variables;
mod versions;
mod ways_in;
mod wrapper_options;

use crate::support::Project;

/// Links with clang 22 and no language of its own, through fatlink.
const LINK: &str = "clang-22 --offload-link -fuse-ld=lld -B$SHIMS";

/// A kernel `k_NAME` that stores `value`, and a host function `NAME` that launches it.
fn launcher(name: &str, value: &str, declarations: &str) -> String {
    format!(
        "{declarations}\nextern \"C\" __global__ void k_{name}(int *p) {{ *p = {value}; }}\n\
         extern \"C\" int {name}() {{ k_{name}<<<1, 1>>>(0); return 0; }}\n"
    )
}

impl Project {
    /// With the shims, the recording runtime in `recorder.o`, and a `main.o` that calls `functions`.
    fn recording(functions: &[&str]) -> Self {
        let project = Self::with_shims();
        project.recorder();
        project.main_calling(functions);
        project
    }

    fn hip_kernel(&self, name: &str, gpus: &str) {
        self.hip(name, gpus, &launcher(name, "1", ""));
    }

    /// What `./app` launched, and the targets that had each kernel: `k_a in gfx90a; k_b in gfx90a`.
    #[track_caller]
    fn launches(&self) -> String {
        let output = self.sh("./app");
        output.lines().filter_map(|line| line.strip_prefix("launch ")).collect::<Vec<_>>().join("; ")
    }
}
