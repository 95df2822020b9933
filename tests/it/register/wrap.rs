//! `fatlink wrap`: finished images, linked with no wrapper at all.

use super::{LINK, LINKERS, launching, lines_with, recording};
use crate::support::{CUDA, HIP, Project, assert_mentions};

/// `a.o` with host code only, `main.o`, and the finished images `gfx90a.hsaco` and `gfx1100.hsaco`.
fn hip_parts() -> Project {
    let project = recording();
    project.write("a.hip", launching("a"));
    project.main_calling(&["a"]);
    project.sh(&format!(
        "{HIP} --offload-arch=gfx90a --offload-host-only -c a.hip
         for gpu in gfx90a gfx1100; do
           {HIP} --no-offload-new-driver -fno-gpu-rdc --offload-arch=$gpu --offload-device-only \
             --no-gpu-bundle-output -c a.hip -o $gpu.hsaco
         done"
    ));
    project
}

fn launches(project: &Project, wrap_arguments: &str) -> String {
    let link = "gcc -B $LLVM -fuse-ld=lld -Wl,--gc-sections main.o a.o image.o recorder.o";
    let printed = project.sh(&format!("$FATLINK wrap {wrap_arguments} -o image.o && {link} && ./a.out"));
    lines_with(&printed, "launch").concat()
}

#[test]
fn code_objects_and_bundles_are_registered_by_any_linker() {
    let project = hip_parts();
    assert_eq!(launches(&project, "--kind hip gfx90a.hsaco gfx1100.hsaco"), "launch k_a in gfx90a,gfx1100");
    for linker in LINKERS {
        let link = format!("gcc -B $LLVM -fuse-ld={linker} -Wl,--gc-sections,--fatal-warnings");
        assert_mentions(&project.sh(&format!("{link} main.o a.o image.o recorder.o && ./a.out")), &["k_a in gfx90a"]);
    }
    let through_fatlink = project.ok(&format!("{LINK} main.o a.o image.o recorder.o && ./a.out"));
    assert_eq!((lines_with(&through_fatlink.stdout, "launch").len(), &through_fatlink.stderr[..]), (1, ""));

    project.sh("$LLVM/clang-offload-bundler --type=o --input=/dev/null --input=gfx90a.hsaco --output=a.hipfb \
         --targets=host-x86_64-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--gfx90a");
    assert_eq!(launches(&project, "--kind hip a.hipfb"), "launch k_a in gfx90a");
    project.sh("objcopy --dump-section .hip_fatbin=stored image.o && cmp stored a.hipfb");
    assert_eq!(launches(&project, "--kind hip a.hipfb gfx1100.hsaco"), "launch k_a in gfx90a,gfx1100");
    assert_eq!(launches(&project, "--kind hip a.hipfb --compress"), "launch k_a in (compressed)");
}

#[test]
fn opaque_bytes_are_passed_on_and_named_objects_keep_their_entries() {
    let project = hip_parts();
    project.write("image.bin", "k_a\0, which only the runtime can read");
    assert_eq!(launches(&project, "--kind hip image.bin --entries-from a.o"), "launch k_a in (unknown)");
    assert_eq!(launches(&project, "--kind hip image.bin --entries-from a.o --arch gfx942"), "launch k_a in gfx942");
}

#[test]
fn ptx_cubins_and_fatbins_are_read_by_nvidia_tools() {
    let project = recording();
    project.write("a.cu", launching("a"));
    project.main_calling(&["a"]);
    project.sh(&format!(
        "{CUDA} --offload-arch=sm_80 --offload-host-only -c a.cu
         {CUDA} --offload-arch=sm_80 --offload-device-only -S a.cu -o a.ptx
         $CUDA/bin/ptxas -arch=sm_90 a.ptx -o a.cubin
         $CUDA/bin/fatbinary --create=a.fatbin --image3=kind=elf,sm=90,file=a.cubin"
    ));
    assert_eq!(launches(&project, "--kind cuda a.fatbin"), "launch k_a in sm_90");
    assert_eq!(launches(&project, "--kind cuda a.cubin a.ptx"), "launch k_a in sm_90,compute_80");
    assert_mentions(&project.sh("$CUDA/bin/cuobjdump -lelf -lptx a.out"), &["sm_90.cubin", "sm_80.ptx"]);
    project.sh("gcc main.o a.o image.o -L$CUDA/targets/x86_64-linux/lib -lcudart_static && ./a.out");

    let message = project.fails("$FATLINK wrap --kind hip a.cubin -o wrong.o");
    assert_mentions(&message, &["a.cubin", "HIP runtime cannot load", "--kind"]);
}

#[test]
fn an_openmp_image_runs_on_the_cpu_device() {
    let project = Project::new();
    project.openmp_kernel("a", "DEV(7)", "");
    project.main_calling(&["a"]);
    let printed = project.sh("$LLVM/llvm-objcopy --dump-section .llvm.offloading=a.bin a.o
         $LLVM/llvm-offload-binary a.bin --image=file=device.o,kind=openmp
         clang-22 -fuse-ld=lld -shared -Wl,-Bsymbolic device.o -o device.so
         $FATLINK wrap --kind openmp device.so -o image.o
         clang-22 -fopenmp -fuse-ld=lld -Wl,--gc-sections main.o a.o image.o -L$LLVM/../lib -lomptarget && ./a.out");
    assert_eq!(printed, "7");
    let warning = project.ok("$FATLINK wrap --kind openmp device.o -o image.o").stderr;
    assert_mentions(&warning, &["warning: device.o:", "not linked"]);
    let message = project.fails("cp device.so again.so; $FATLINK wrap --kind openmp device.so again.so -o twice.o");
    assert_mentions(&message, &["again.so", "a second", "device.so", "only one"]);
}

#[test]
fn bad_input_is_named_and_leaves_no_output() {
    let project = hip_parts();
    project.sh("touch empty; echo one >one; echo two >two; cp gfx90a.hsaco again.hsaco
         head -c 300 gfx90a.hsaco >short.hsaco; printf '__CLANG_OFFLOAD_BUNDLE__\\1' >short.hipfb");
    project.sh("echo 'target triple = \"amdgcn-amd-amdhsa\"' | $LLVM/llvm-as -o k.bc
         $FATLINK pack k.bc --arch gfx90a -o bitcode.hipfb; $FATLINK pack one --arch gfx90a:xnack+ -o xnack.hipfb");
    for (arguments, words) in [
        ("empty", &["empty: the file is empty"][..]),
        ("missing", &["cannot read missing"]),
        ("one two", &["one:", "--arch"]),
        ("gfx90a.hsaco again.hsaco", &["again.hsaco", "second hsaco image for gfx90a", "gfx90a.hsaco"]),
        ("bitcode.hipfb", &["bitcode.hipfb", "link it first"]),
        ("gfx90a.hsaco xnack.hipfb", &["both gfx90a and gfx90a:xnack+"]),
        ("gfx90a.hsaco --arch gfx1100", &["gfx90a.hsaco", "does not run on gfx1100"]),
        ("short.hsaco", &["short.hsaco", "damaged"]),
        ("short.hipfb", &["short.hipfb", "offset"]),
        ("one --host sparc", &["not a target triple"]),
        ("one --host i686-pc-windows-msvc", &["i686-pc-windows-msvc", "x86-64"]),
        ("one --host s390x-linux-gnu --cc no-such-compiler", &["no-such-compiler"]),
    ] {
        assert_mentions(&project.fails(&format!("$FATLINK wrap --kind hip {arguments} -o image.o")), words);
        assert!(!project.path("image.o").exists(), "{arguments}");
    }
}
