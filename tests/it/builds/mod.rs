//! Build systems, the library's examples, the release archive, and the manual's commands.

mod ci;
mod cmake;
mod compilers;
mod layout;
mod library;
mod manual;
mod release;
mod systems;

use crate::support::{Project, repo};

/// Runs commands from the manual, as a reader would who has `fatlink` and LLVM's tools on `PATH`.
#[track_caller]
fn as_reader(project: &Project, commands: &str) -> String {
    let settings = "PATH=$(dirname \"$FATLINK\"):$LLVM:$PATH DIR=$SHIMS PREFIX=$PWD/prefix";
    project.sh(&format!("{settings}\nREPO='{}'\nexec 2>&1\n{commands}", repo("").display()))
}

/// `GPU.hsaco` for gfx90a and gfx1100, each with the kernel `k`.
fn add_code_objects(project: &Project) {
    project.write("k.ll", "target triple = \"amdgcn-amd-amdhsa\"\ndefine amdgpu_kernel void @k() { ret void }\n");
    project.sh("for gpu in gfx90a gfx1100; do
                  clang-22 --target=amdgcn-amd-amdhsa -nogpulib -mcpu=$gpu k.ll -o $gpu.hsaco
                done");
}

/// What the examples print.
const RESULT: &str = "385, computed on the device";
const KERNEL: &str = "extern \"C\" __global__ void k() {}\nextern \"C\" int launch() { k<<<1, 1>>>(); return 0; }\n";
