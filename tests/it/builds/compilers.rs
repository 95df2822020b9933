//! The recipes of `docs/reference/build-systems.md` for GPU compilers and flang.

use super::{RESULT, as_reader};
use crate::support::*;

pub(super) const WITH_CUDA: &str = "PATH=$CUDA/bin:$PATH";
/// conda-forge's HIP runtime needs the newer C++ library that lies beside it.
pub(super) const WITH_ROCM: &str = "export ROCM_PATH=$DEPS/rocm
                                    export LDFLAGS=\"-L$DEPS/rocm/lib -Wl,-rpath,$DEPS/rocm/lib $FEWER_LIBRARIES\"
                                    export HIPFLAGS=\"-Qunused-arguments $FEWER_HEADERS $LDFLAGS\"";
pub(super) const WITH_HIPCC: &str = "PATH=$DEPS/hipcc/usr/bin:$PATH
                                     export ROCM_PATH=$DEPS/rocm HIP_PATH=$DEPS/rocm HIP_CLANG_PATH=$DEPS/hipcc/llvm/bin
                                     export HIPCC_COMPILE_FLAGS_APPEND=$FEWER_HEADERS
                                     export HIPCC_LINK_FLAGS_APPEND=\"-Wl,-rpath,$DEPS/rocm/lib $FEWER_LIBRARIES\"";

#[track_caller]
pub(super) fn assert_only_hits(log: &str, target: &str) {
    assert_mentions(log, &[&format!("{target}: cache hit")]);
    assert!(!log.contains("cache miss") && !log.contains("not cached"), "{log}");
}

/// The launches of a CUDA program whose runtime is a shared library, with the GPUs that have each kernel.
pub(super) fn launches(project: &Project, program: &str) -> Vec<String> {
    // The stand-in computes nothing, so the program may find its result wrong.
    let calls = project.sh(&format!(
        "$FATLINK verify {program} >&2; gcc -shared -fPIC $FIXTURES/recorder/recorder.c -o recorder.so
         LD_LIBRARY_PATH=$CUDA/lib LD_PRELOAD=$PWD/recorder.so {program} || [ $? = 1 ]"
    ));
    calls.lines().filter_map(|line| Some(line.strip_prefix("launch ")?.to_owned())).collect()
}

/// Runs the page's block for `examples/FOLDER` that has `word`. Then edits the host's code, and runs it again, which
/// must take the target's image from the cache. Gives what the second run printed.
fn follow(folder: &str, word: &str, settings: &str, target: &str) -> (Project, String) {
    let project = Project::new();
    let blocks = blocks("docs/reference/build-systems.md", "sh");
    let enter = format!("cd examples/{folder}\n");
    let commands = blocks.iter().find(|block| block.starts_with(&enter) && block.contains(word)).unwrap();
    let script = format!("export FATLINK_VERBOSE=1\n{settings}\n{}{commands}", blocks[0]);

    let log = as_reader(&project, &format!("cp -R \"$REPO\"/examples .\n{script}"));
    assert_mentions(&log, &[&format!("{target}: cache miss")]);
    project.sh("echo 'int edited;' | tee -a examples/{cuda,hip}/main.cpp");
    let log = as_reader(&project, &script);
    assert_only_hits(&log, target);
    (project, log)
}

#[test]
fn cmakes_cuda_language() {
    let (project, _) = follow("cuda", "cmake", WITH_CUDA, "sm_80");
    assert_eq!(project.sh("find . -name 'cmake_device_link*' -o -name dlink.txt"), "");
    assert_eq!(launches(&project, "examples/cuda/build/app"), ["_Z11add_squaresi in sm_80"]);
}

#[test]
fn cmakes_hip_language() {
    let (project, _) = follow("hip", "cmake", WITH_ROCM, "gfx942");
    assert_eq!(project.sh(&on_gpu("gfx942", "examples/hip/build/app")), RESULT);
}

#[test]
fn hipcc() {
    let (project, _) = follow("hip", "make LDFLAGS", WITH_HIPCC, "gfx942");
    assert_eq!(project.sh(&on_gpu("gfx942", "examples/hip/app")), RESULT);
}

#[test]
fn nvcc_with_make() {
    let (project, _) = follow("cuda", "make LDFLAGS", WITH_CUDA, "sm_80");
    assert_eq!(launches(&project, "examples/cuda/app"), ["_Z11add_squaresi in sm_80"]);
}

#[test]
fn meson_with_cuda() {
    let (project, _) = follow("cuda", "meson", WITH_CUDA, "sm_80");
    assert_eq!(launches(&project, "examples/cuda/build/app"), ["_Z11add_squaresi in sm_80"]);
}

#[test]
fn a_build_that_requires_fatlink_fails_without_it() {
    let project = Project::with_shims();
    project.sh("echo 'int main(void) { return 0; }' | gcc -xc -c - -o main.o");
    for linker in ["bfd", "gold", "lld", "mold"] {
        let link = format!("PATH=$LLVM:$PATH gcc -fuse-ld={linker} -Wl,--if-prelinked=error main.o");
        project.sh(&format!("{link} -B$SHIMS; ./a.out"));
        assert_mentions(&project.fails(&format!("{link} -Bmissing")), &["if-prelinked"]);
    }
}

#[test]
fn a_script_around_nvcc() {
    let (project, _) = follow("wrapper", "make", WITH_CUDA, "sm_80");
    assert_eq!(launches(&project, "examples/wrapper/app"), ["_Z11add_squaresi in sm_80"]);
}

#[test]
fn flang() {
    let (_, log) = follow("fortran", "flang", "", "x86_64-pc-linux-gnu");
    assert_mentions(&log, &[RESULT]);
}
