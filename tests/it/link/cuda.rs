use super::*;
use crate::support::*;

/// Without a GPU the programs get as far as asking the real runtime for one, which is after their registration.
#[test]
fn the_gpu_checks_build_and_start_against_the_real_runtime() {
    let project = Project::new();
    let script = repo("scripts/gpu-checks");
    project.sh(&format!("CUDA_PATH=$CUDA CPPFLAGS=$FEWER_HEADERS {} build checks", script.display()));
    for program in [
        "cross-file",
        "lto",
        "incremental",
        "nvcc",
        "nvcc-with-clang",
        "shrunk",
        "from-pruned-image",
        "from-split-wheel",
    ] {
        let listing = project.sh(&format!("PATH=$CUDA/bin:$PATH cuobjdump -sass checks/{program}"));
        assert_mentions(&listing, &["code for sm_80", "code for sm_90"]);
        assert_eq!(listing.matches("Function : _Z11call_acrossPi").count(), 2, "{program}");
    }
    let outcome = project.run(&format!("{} run checks", script.display()));
    if outcome.status == Some(77) {
        assert_mentions(&outcome.stdout, &["0 wrong, 13 not run", "the host's generator gives"]);
        // Past the test harness, which would hide it.
        std::io::Write::write_all(&mut std::io::stderr(), b"SKIPPED: running the GPU checks, as there is no GPU\n")
            .unwrap();
    } else {
        assert_eq!(outcome.status, Some(0), "{}", outcome.stdout);
    }
}

#[test]
fn cubins_and_bitcode_call_each_other() {
    let project = Project::recording(&["a", "b"]);
    project.cuda("a", "sm_80,sm_90", &launcher("a", "g()", "__device__ int g(); __device__ int f() { return 1; }"), "");
    project.cuda(
        "b",
        "sm_80,sm_90",
        &launcher("b", "f()", "__device__ int f(); __device__ int g() { return 2; }"),
        "-foffload-lto",
    );
    project.sh(&format!("{LINK} --cuda-path=$CUDA main.o a.o b.o recorder.o -o app"));
    assert_eq!(project.launches(), "k_a in sm_90,sm_80; k_b in sm_90,sm_80");
}

#[test]
fn the_toolkit_is_found_by_its_libraries_and_the_runtime_is_added() {
    let project = Project::with_shims();
    project.cuda("a", "sm_80", &launcher("a", "1", ""), "");
    project.main_calling(&["a"]);
    for link in [
        "gcc -B$SHIMS -L$CUDA/targets/x86_64-linux/lib -Wl,-rpath,$CUDA/lib",
        "CUDA_HOME=$DEPS/cuda13/nvidia/cu13 gcc -B$SHIMS",
    ] {
        assert_mentions(&project.sh(&format!("{link} main.o a.o -o app; ./app; ldd app")), &["libcudart.so.1"]);
    }
}

#[test]
fn code_for_a_family_joins_the_image_of_its_member() {
    let project = Project::recording(&["a", "b"]);
    project.cuda("a", "sm_90a", &launcher("a", "1", ""), "");
    project.cuda("b", "sm_90", &launcher("b", "1", ""), "");
    let linked = project
        .ok(&format!("{LINK} --cuda-path=$CUDA main.o b.o a.o recorder.o -o app; $CUDA/bin/cuobjdump -lelf app"));
    assert_eq!((linked.stderr.as_str(), linked.stdout.lines().count()), ("", 1));
    assert_mentions(&linked.stdout, &["sm_90a"]);
}
