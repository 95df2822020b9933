//! No link gives an AMD code object that ROCm's loader refuses.

use super::*;
use crate::support::*;

const STRIPPED: [&str; 3] = ["ROCm cannot load the code object for gfx90a", "stripped", "--strip-debug"];

#[test]
fn a_stripped_code_object_is_refused_on_every_way_in() {
    let project = Project::recording(&["a"]);
    project.hip_kernel("a", "gfx90a");
    project
        .sh(&format!("{} --offload-arch=gfx90a -c a.hip -o old.o", HIP.replace("--offload-new", "--no-offload-new")));
    let new_driver = format!("{LINK} main.o a.o recorder.o -o app");
    let old_driver =
        "clang++-22 -B$SHIMS -fgpu-rdc --hip-link -no-hip-rt --offload-arch=gfx90a main.o old.o recorder.o -o app";
    for link in [&new_driver, old_driver] {
        for source in ["cache miss", "cache hit"] {
            let message = project.fails(&format!("FATLINK_VERBOSE=1 {link} -Xoffload-linker --strip-all"));
            assert_mentions(&message, &STRIPPED);
            assert_mentions(&message, &[source]);
            assert!(!project.path("app").exists());
        }
        project.sh(&format!("{link} -s -Xoffload-linker --strip-debug; $FATLINK verify app; rm app"));
    }

    let behind_llvm = "clang-22 --offload-link --ld-path=$SHIMS/ld.fatlink main.o a.o recorder.o -o app";
    // LLVM's wrapper leaves its temporary files behind when the host link fails.
    assert_mentions(&project.fails(&format!("TMPDIR=$PWD {behind_llvm} -Xoffload-linker -s")), &STRIPPED);
}

#[test]
fn a_symbol_that_is_left_undefined_is_refused() {
    let project = Project::recording(&["a"]);
    let declaration = "extern __device__ __attribute__((visibility(\"default\"))) int elsewhere;";
    project.hip("a", "gfx90a", &launcher("a", "elsewhere", declaration));
    let link = format!("{LINK} main.o a.o recorder.o -Xoffload-linker --unresolved-symbols=ignore-all -o app");
    assert_mentions(&project.fails(&link), &["ROCm cannot load", "`elsewhere`"]);
    project.sh(&format!("{link} -Wl,--fatlink-check=off"));
}
