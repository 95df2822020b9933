//! Which GPUs a program is linked for when a library brings the kernels.

use super::*;
use crate::support::*;

#[test]
fn a_hook_decides_unless_the_build_names_gpus() {
    let project = Project::recording(&["a"]);
    let default = "__device__ __attribute__((weak)) int hook() { return 1; }";
    project.hip("a", "gfx90a,gfx942,gfx1100", &launcher("a", "hook()", default));
    project.hip("hook", "gfx90a,gfx942", "__device__ int hook() { return 2; }");
    project.sh("ar rcs libkernels.a a.o; ar rcs libhook.a hook.o");
    let link = |rest: &str| format!("{LINK} main.o {rest} libkernels.a recorder.o -o app");
    let gpus = |rest: &str| {
        assert_eq!(project.ok(&link(rest)).stderr, "", "{rest}");
        project.launches().replace("k_a in ", "")
    };
    assert_eq!(gpus("hook.o"), "gfx942,gfx90a");
    assert_eq!(gpus("hook.o --offload-arch=gfx942"), "gfx942");
    assert_eq!(gpus("hook.o -Wl,--offload-arch=gfx90a"), "gfx90a");
    assert_eq!(gpus("--offload-arch=gfx1100"), "gfx1100");
    assert_mentions(&project.fails(&link("hook.o --offload-arch=gfx942,gfx1100")), &["hook.o", "weak `hook()`"]);
    assert_mentions(&project.fails(&link("--offload-arch=gfx908")), &["the link is for gfx908", "libkernels.a(a.o)"]);

    // No image is made without a hook that a library brings.
    let warning = project.ok(&link("-Wl,--whole-archive libhook.a -Wl,--no-whole-archive")).stderr;
    assert_mentions(&warning, &["libhook.a(hook.o)", "no image for that GPU"]);
    assert_eq!(project.launches(), "k_a in gfx942,gfx90a");

    let replayed =
        format!("{} -Wl,--fatlink-reproduce=bug.tar; tar xf bug.tar; bug/replay.sh", link("--offload-arch=gfx942"));
    project.sh(&format!("{replayed}; cmp app bug/root/$PWD/app"));
}

#[test]
fn a_callback_for_a_minor_gpu_gets_its_image() {
    let project = Project::recording(&["a"]);
    project.write("a.cu", launcher("a", "callback(1)", "__device__ int (*callback)(int);"));
    project.write("mine.cu", "__device__ int twice(int x) { return 2 * x; } __device__ int (*mine)(int) = twice;");
    let nvcc = "$CUDA/bin/nvcc -ccbin g++ -Wno-deprecated-gpu-targets";
    project.sh(&format!(
        "{nvcc} -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90 -dc a.cu; ar rcs libkernels.a a.o
         {nvcc} -arch=sm_86 -dc mine.cu; FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o mine.o libkernels.a recorder.o -o app"
    ));
    assert_eq!(project.launches(), "k_a in sm_86");
    project.sh(&format!(
        "{nvcc} -arch sm_90 -nodlink -cudart none -cudadevrt none -Xcompiler -B$SHIMS main.o libkernels.a recorder.o -o app"
    ));
    assert_eq!(project.launches(), "k_a in sm_90");
}
