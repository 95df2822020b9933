//! `verify` accepts programs from every right link, and catches the wrong ones.

use super::{NVCC, OLD_HIP, code_object, compile_for_macos, unit, write_ptx};
use crate::support::{CUDA, HIP, OPENMP, Project, assert_mentions, kernel_source, on_device};

const NO_WRAPPER: &str = "linked with no offload wrapper";
/// Kernels whose names differ most between the host and the device.
const AWKWARD: &str = "
static __global__ void hidden(int *p) { *p = 1; }
namespace { template <class F> __global__ void each(F f) { f(); } }
extern \"C\" __global__ void plain() {}
extern \"C\" int b() { hidden<<<1, 1>>>(0); each<<<1, 1>>>([] __device__ {}); plain<<<1, 1>>>(); return 2; }";

/// `main.o`, which calls `a` and `b`, and the recording runtime as `recorder.o` and `librecorder.so`.
fn project() -> Project {
    let project = Project::with_shims();
    project.main_calling(&["a", "b"]);
    project.recorder();
    project.sh("gcc -shared recorder.o -o librecorder.so");
    project
}

/// Links `program`, which must then pass with no warning, with and without its symbols.
#[track_caller]
fn accepts(project: &Project, link: &str, gpu: &str, words: &[&str]) {
    project.sh(&format!("{link} -o program; $LLVM/llvm-strip program -o stripped"));
    for arguments in ["program", &format!("program {gpu}"), "stripped", &format!("stripped {gpu}")] {
        let outcome = project.ok(&format!("$FATLINK verify {arguments} # {link}"));
        assert_eq!(outcome.stderr, "", "{link}: {arguments}");
        assert_mentions(&outcome.stdout, &["followed to the code"]);
        if arguments.starts_with("program") {
            assert_mentions(&outcome.stdout, words);
        }
    }
}

#[track_caller]
fn rejects(project: &Project, link: &str, words: &[&str]) {
    project.sh(&format!("{link} -o program"));
    let outcome = project.run("$FATLINK verify program");
    assert_eq!(outcome.status, Some(1), "{link}: {outcome:?}");
    assert_mentions(&outcome.stderr, words);
}

#[test]
fn openmp_programs_from_both_wrappers_pass() {
    let project = project();
    project.openmp_kernel("a", "1", "");
    project.openmp_kernel("b", "2", "");
    let link = format!("{OPENMP} -fuse-ld=lld");
    for wrapper in ["", "-B $SHIMS"] {
        let words = ["registered with OpenMP", "2 kernels of the host present"];
        accepts(&project, &format!("{link} {wrapper} main.o a.o b.o"), "", &words);
        accepts(&project, &format!("{link} {wrapper} -shared a.o b.o"), "", &words);
        let parts =
            format!("{link} {wrapper} -r a.o -o part.o; $FATLINK verify part.o; {link} {wrapper} main.o part.o b.o");
        accepts(&project, &parts, "", &words);
    }
    for flag in ["--gc-sections", "--pack-dyn-relocs=android"] {
        accepts(&project, &format!("{link} -B $SHIMS -Wl,{flag} main.o a.o b.o"), "", &["2 kernels"]);
    }
    let old = "clang-19 -fopenmp=libomp -fopenmp-targets=x86_64-pc-linux-gnu -fPIC -c a.c b.c; clang-19 --offload-link";
    accepts(&project, &format!("{old} main.o a.o b.o ./librecorder.so"), "", &["with OpenMP", "2 kernels"]);
}

#[test]
fn an_openmp_program_with_no_wrapper_is_caught() {
    let project = project();
    project.openmp_kernel("a", "1", "");
    project.openmp_kernel("b", "2", "");
    for linker in ["bfd", "gold", "lld", "mold"] {
        for flags in ["./librecorder.so", "-s -Wl,--gc-sections ./librecorder.so", "-Wl,--gc-sections recorder.o"] {
            let link = format!("clang-22 -fuse-ld={linker} main.o a.o b.o {flags}");
            rejects(&project, &link, &["program", NO_WRAPPER, "fatlink setup"]);
        }
    }
}

#[test]
fn a_kernel_whose_device_code_was_lost_is_named() {
    let project = project();
    project.openmp_kernel("a", "1", "");
    project.openmp_kernel("b", "2", "");
    project.sh("$LLVM/llvm-objcopy -R .llvm.offloading b.o");
    let words = ["registers kernels that no image holds", "target region in b, line 4"];
    rejects(&project, &format!("{OPENMP} -fuse-ld=lld main.o a.o b.o"), &words);
    assert_mentions(&project.fails("ar qc lib.a a.o b.o; $FATLINK verify lib.a"), &["lib.a(b.o)", words[1]]);
}

#[test]
fn entries_that_the_linker_dropped_are_missed() {
    let project = project();
    project.openmp_kernel("a", "1", "");
    project.openmp_kernel("b", "2", "");
    let link =
        "clang-22 --offload-link -fuse-ld=bfd -Wl,--gc-sections,-z,start-stop-gc main.o a.o b.o ./librecorder.so";
    rejects(&project, link, &["dropped the table of offload entries"]);
    assert_mentions(&project.sh("./program"), &["UNREGISTERED"]);
}

#[test]
fn hip_programs_from_every_driver_pass() {
    let project = project();
    project.write("a.hip", unit("a"));
    project.write("b.hip", AWKWARD);
    let gpus = "--offload-arch=gfx90a,gfx1100";
    let words = ["registered with HIP", "4 kernels of the host present"];
    let new_19 = HIP.replace("clang-22", "clang-19");
    let old_link = format!("clang-22 --hip-link --no-offload-new-driver -no-hip-rt -nogpulib -fgpu-rdc {gpus}");
    for (compiler, links) in [
        (HIP, &["clang-22 --offload-link", "clang-22 --offload-link -B $SHIMS"][..]),
        (&new_19, &["clang-19 --offload-link"]),
        (&format!("{OLD_HIP} -fgpu-rdc"), &[&old_link, "clang-22 -B $SHIMS"]),
        (&format!("{OLD_HIP} --offload-compress"), &["clang-22"]),
    ] {
        project.sh(&format!("{compiler} {gpus} -O1 -c a.hip b.hip"));
        for link in links {
            accepts(&project, &format!("{link} main.o a.o b.o recorder.o"), "--gpu gfx1100,mi210", &words);
        }
    }
}

#[test]
fn cuda_programs_from_clang_pass() {
    let project = project();
    project.write("a.cu", unit("a"));
    project.write("b.cu", AWKWARD);
    project.sh(&format!("{CUDA} -Xclang -target-sdk-version=12.9 --offload-arch=sm_80 -O1 -c a.cu b.cu"));
    for wrapper in ["", "-B $SHIMS"] {
        let link = format!("clang-22 --offload-link --cuda-path=$CUDA {wrapper} main.o a.o b.o ./librecorder.so");
        let link = format!("PATH=$CUDA/bin:$PATH {link}");
        accepts(&project, &link, "--gpu a100,sm_86", &["registered with CUDA", "4 kernels of the host present"]);
    }
    rejects(&project, "gcc main.o a.o b.o recorder.o", &[NO_WRAPPER, "CUDA"]);
}

#[test]
fn programs_from_nvcc_pass_unless_the_device_link_is_missing() {
    let project = project();
    project.write("a.cu", unit("a"));
    project.write("b.c", "int b(void) { return 2; }");
    project.sh(&format!("gcc -fPIC -c b.c; {NVCC} -arch=sm_80 -c a.cu; {NVCC} -arch=sm_80 -dc a.cu -o rdc.o"));
    for objects in ["a.o", "rdc.o"] {
        accepts(
            &project,
            &format!("{NVCC} -arch=sm_80 main.o b.o {objects}"),
            "--gpu sm_86",
            &["registered with CUDA"],
        );
        assert_mentions(&project.sh("$FATLINK verify program --gpu h100"), &["ptx image for sm_80, compiled at load"]);
        assert_mentions(&project.fails("$FATLINK verify program --gpu sm_75"), &["no device code runs on sm_75"]);
    }
    rejects(&project, "gcc -shared rdc.o", &["no device link", "__cudaRegisterLinkedBinary_"]);
}

#[test]
fn a_hip_program_with_no_wrapper_is_caught() {
    let project = project();
    project.hip("a", "gfx90a", &unit("a"));
    project.hip("b", "gfx90a", &unit("b"));
    for flags in ["-s recorder.o", "-Wl,--gc-sections recorder.o", "-s -Wl,--gc-sections ./librecorder.so"] {
        rejects(&project, &format!("clang-22 -fuse-ld=lld main.o a.o b.o {flags}"), &[NO_WRAPPER]);
    }
    // The whole-program object registers its own kernel, which must not hide the other.
    project.sh(&format!("{OLD_HIP} --offload-arch=gfx90a -c a.hip"));
    for flags in ["-s", "-Wl,--gc-sections"] {
        rejects(
            &project,
            &format!("clang-22 -fuse-ld=lld {flags} main.o a.o b.o recorder.o"),
            &["no image holds: `b_kernel(int*)`"],
        );
    }
}

#[test]
fn an_image_that_nothing_registers_is_caught() {
    let project = Project::new();
    project.hip("a", "gfx90a", &unit("a"));
    project.write("image.s", ".section .hip_fatbin,\"a\"\n.incbin \"a.bundle\"\n.section .note.GNU-stack");
    project.sh(&format!("{OLD_HIP} --offload-arch=gfx90a --offload-device-only -c a.hip -o a.bundle"));
    rejects(&project, "gcc -shared a.o image.s", &["never registered", "__hipRegisterFatBinary"]);
}

#[test]
fn windows_programs_are_judged_alike() {
    let project = Project::with_shims();
    project.write("a.hip", unit("a") + "int main() { return a(); }");
    let runtime = "__attribute__((used)) int __kmpc_target_init(void) { return -1; }\n\
                   __attribute__((used)) void __kmpc_target_deinit(void) {}";
    project.write("b.c", on_device(runtime) + &kernel_source("b", "2", ""));
    let target = "--target=x86_64-w64-windows-gnu";
    project.sh(&format!(
        "{HIP} {target} --offload-arch=gfx90a -c a.hip; clang-22 {target} -c $FIXTURES/recorder/recorder.c
         clang-22 {target} -fopenmp --offload-arch=gfx90a -nogpulib -nogpuinc -c b.c"
    ));
    for linker in ["", "-fuse-ld=lld"] {
        let link = format!("clang-22 {target} {linker} recorder.o a.o");
        project.sh(&format!(
            "{link} --offload-link -o llvm.exe; {link} b.o --offload-link -B $SHIMS -o ours.exe; {link} -o none.exe
             $LLVM/llvm-strip ours.exe -o stripped.exe"
        ));
        assert_mentions(&project.sh("$FATLINK verify llvm.exe --gpu gfx90a"), &["with HIP", "1 kernel of"]);
        assert_mentions(&project.sh("$FATLINK verify ours.exe --gpu gfx90a"), &["with OpenMP and HIP", "2 kernels"]);
        assert_mentions(
            &project.sh("$FATLINK verify stripped.exe --gpu gfx90a"),
            &["2 kernels", "2 hsaco images", "2 registration records followed"],
        );
        assert_mentions(&project.fails("$FATLINK verify none.exe"), &[NO_WRAPPER]);
    }
}

#[test]
fn macos_programs_are_judged_alike() {
    let project = Project::new();
    project.write("a.hip", unit("a") + "int main() { return a(); }");
    compile_for_macos(&project, &format!("{HIP} --offload-arch=gfx90a a.hip"), "arm64", "__DATA", "a.o");
    for fixups in ["-fixup_chains", "-no_fixup_chains", "-fixup_chains -dylib"] {
        let line = format!("-arch arm64 -platform_version macos 13.0 13.0 {fixups} -undefined dynamic_lookup a.o");
        let link = format!("$FATLINK link --linker=$LLVM/ld64.lld -- {line}");
        accepts(&project, &link, "--gpu gfx90a", &["registered with HIP", "1 kernel of the host present"]);
        rejects(&project, &format!("$LLVM/ld64.lld {line}"), &[NO_WRAPPER]);
        rejects(&project, &format!("$LLVM/ld64.lld -dead_strip {line}"), &[NO_WRAPPER]);
    }
}

#[test]
fn a_program_with_no_device_code_passes_only_without_a_gpu() {
    let project = project();
    assert_mentions(&project.sh("$FATLINK verify /bin/true librecorder.so"), &["holds no device code"]);
    assert_mentions(&project.fails("$FATLINK verify /bin/true --gpu sm_80"), &["no device code runs on sm_80"]);
    assert_eq!(project.run("$FATLINK verify /bin/true --gpu no-such-gpu").status, Some(2));
}

#[test]
fn an_image_that_belies_its_label_is_a_problem() {
    let project = Project::new();
    code_object(&project, "on", "gfx90a:xnack+", &unit("a"), "");
    write_ptx(&project, "k", "sm_90");
    project.write("junk", "destroyed");
    for (file, target, words) in [
        ("junk", "amdgcn-amd-amdhsa,arch=gfx90a", "in no format"),
        ("on.hsaco", "amdgcn-amd-amdhsa,arch=gfx90a:xnack-", "holds code for gfx90a:xnack+"),
        ("k.ptx", "nvptx64-nvidia-cuda,arch=sm_80", "holds code for sm_90"),
    ] {
        project.sh(&format!("$LLVM/llvm-offload-binary --image=file={file},triple={target} -o k.bin"));
        assert_mentions(&project.fails("$FATLINK verify k.bin"), &[words]);
    }
}

#[test]
fn unlinked_code_in_a_linked_file_serves_no_gpu() {
    let project = Project::new();
    project.write("k.c", "void f(void) {}");
    project.write("image.s", ".section .hip_fatbin,\"a\"\n.incbin \"k.hipfb\"\n.section .note.GNU-stack");
    for flags in ["", "-emit-llvm"] {
        project.sh(&format!(
            "clang-22 --target=amdgcn-amd-amdhsa -mcpu=gfx90a -nogpulib {flags} -c k.c -o k.o
             $FATLINK pack k.o -o k.hipfb; gcc -shared image.s -o k.so"
        ));
        let error = project.fails("$FATLINK verify k.so --gpu gfx90a");
        assert_mentions(&error, &["is not linked", "no device code runs on gfx90a"]);
    }
}
