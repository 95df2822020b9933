//! "No device code" is said only of what was read, and `verify` promises only what would load.

use super::{NVCC, code_object, images, unit, write_ptx};
use crate::support::{HIP_RUNTIME, Project, assert_mentions, on_gpu};

#[test]
fn a_container_is_found_wherever_it_lies_in_the_data() {
    let project = Project::new();
    write_ptx(&project, "k", "sm_90");
    project.write(
        "data.s",
        ".section .rodata\n.byte 1\n.incbin \"k.fatbin\"\n.section .rodata.str1.1,\"aMS\",1\n.asciz \"text\"\n",
    );
    project.sh("$FATLINK pack k.ptx -o k.fatbin");
    for linker in ["bfd", "lld"] {
        project.sh(&format!("gcc -B$LLVM -fuse-ld={linker} -shared -Wa,--noexecstack data.s -o k.so"));
        assert_eq!(images(&project, "k.so", &["arch", "section"]), ["sm_90 .rodata"], "{linker}");
    }
}

#[test]
fn gpu_bitcode_in_a_folder_is_listed_but_serves_no_gpu_without_kernels() {
    let project = Project::new();
    project.write("f.c", "int f(int x) { return x + 1; }");
    project.sh("mkdir env; clang-22 --target=amdgcn-amd-amdhsa -nogpulib -emit-llvm -c f.c -o env/library.bc
                cp $CUDA/nvvm/libdevice/libdevice.10.bc env");
    assert_eq!(images(&project, "env", &["format", "file"]), ["bitcode library.bc"]);
    assert_mentions(&project.ok("$FATLINK verify env").stderr, &["cannot be opened", "libdevice.10.bc"]);
    assert_mentions(&project.fails("$FATLINK verify env --gpu mi300x"), &["no device code runs on gfx942"]);
}

#[test]
fn what_cannot_be_read_is_not_said_to_hold_no_device_code() {
    let project = Project::new();
    project.write("a.cu", unit("a"));
    project.write(
        "f.c",
        "extern void *__cudaRegisterFatBinary(void *); void *f(void) { return __cudaRegisterFatBinary(0); }",
    );
    project.sh(&format!(
        "{NVCC} -Xcompiler -flto -c a.cu -o slim.o; clang-22 -flto -c f.c -o bitcode.o
         mkdir folder; tar czf folder/data.tar.gz a.cu; (cd folder; zip -q ../outer.zip *; ar rc ../package.deb *)"
    ));
    for input in ["slim.o", "bitcode.o", "folder", "folder/data.tar.gz", "outer.zip", "package.deb"] {
        let said = project.sh(&format!("$FATLINK inspect {input} 2>&1 || true; $FATLINK verify {input} 2>&1 || true"));
        assert!(!said.contains("no device code\n"), "{said}");
        project.fails(&format!("$FATLINK verify {input} --gpu h100"));
    }
    for archive in ["folder/data.tar.gz", "outer.zip", "package.deb"] {
        project.fails(&format!("$FATLINK verify {archive}"));
    }
}

#[test]
fn verify_fails_the_code_objects_that_the_runtime_refuses() {
    let project = Project::new();
    code_object(&project, "whole", "gfx942", "extern \"C\" __global__ void k(int *p) { *p = 1; }", "");
    project.write(
        "undefined.ll",
        "@elsewhere = external addrspace(1) global i32
         define amdgpu_kernel void @k() { store volatile i32 1, ptr addrspace(1) @elsewhere \n ret void }",
    );
    project.write("load.c", "int hipInit(int), hipModuleLoad(void **, char *);\nint main(int n, char **v) { void *m; hipInit(0); return hipModuleLoad(&m, v[1]); }");
    project.sh(&format!(
        "gcc load.c {HIP_RUNTIME} -o load
         clang-22 --target=amdgcn-amd-amdhsa -mcpu=gfx942 -nogpulib -w -c undefined.ll; $LLVM/ld.lld -shared undefined.o -o undefined
         edit() {{ $LLVM/llvm-objcopy \"${{@:2}}\" whole.hsaco $1; }}
         edit no-debug --strip-debug; edit no-locals --discard-all; edit stripped --strip-all; edit no-note -R .note
         edit one-symbol --strip-all --keep-symbol _DYNAMIC"
    ));
    for (file, loads) in [
        ("no-debug", true),
        ("no-locals", true),
        ("stripped", false),
        ("no-note", false),
        ("one-symbol", false),
        ("undefined", false),
    ] {
        let succeeds = |script: &str| project.run(&format!("ulimit -c 0; {script}")).status == Some(0);
        assert_eq!(succeeds(&on_gpu("gfx942", &format!("./load {file}"))), loads, "{file} on the runtime");
        assert_eq!(succeeds(&format!("$FATLINK verify {file}")), loads, "{file}");
    }
}

#[test]
fn an_empty_fatbin_that_prune_did_not_make_is_not_blamed_on_it() {
    let project = Project::new();
    project.write("a.cu", unit("a"));
    project.write(
        "empty.s",
        ".section .nv_fatbin,\"a\"\n.balign 8\nempty: .long 0xba55ed50, 0x100001, 0, 0
         .section .nvFatBinSegment,\"aw\"\n.long 0x466243b1, 1\n.quad empty, 0\n",
    );
    project.sh(&format!("{NVCC} -arch=sm_80 -c a.cu; gcc -shared -Wa,--noexecstack empty.s a.o empty.s -o k.so"));
    assert_eq!(project.ok("$FATLINK verify k.so --gpu a100").stderr, "");
    project.sh("$FATLINK prune k.so --gpu a100 --format cubin -o small.so");
    assert_eq!(project.ok("$FATLINK verify small.so --gpu a100").stderr, "");
}

#[test]
fn a_driver_that_is_too_old_fails() {
    let project = Project::new();
    write_ptx(&project, "k", "sm_80");
    code_object(&project, "k", "gfx90a", "__global__ void k() {}", "-mcode-object-version=5");
    project.sh("$CUDA/bin/ptxas -arch sm_80 k.ptx -o k.cubin; $FATLINK pack k.cubin k.ptx -o k.fatbin
                $FATLINK pack k.cubin --compress=zstd -o zstd.fatbin; $FATLINK pack k.hsaco --compress -o k.hipfb");
    write_ptx(&project, "late", "sm_103");
    project.sh("$CUDA/bin/ptxas -arch sm_103 late.ptx -o late.cubin; $FATLINK pack k.cubin late.cubin -o both.fatbin");
    for (arguments, complaint) in [
        ("late.cubin --driver 570", Some("driver 575 (CUDA 12.9) or later, for sm_103 itself")),
        ("late.cubin --gpu sm_105 --driver 570", Some("for sm_103 itself")),
        ("late.cubin --gpu sm_107 --driver 580", Some("(CUDA 13.4) or later, for sm_107 itself")),
        ("late.cubin --gpu sm_107 --driver 13.4", None),
        ("both.fatbin --driver 570", None),
        ("k.fatbin --gpu 8.0+PTX --driver 575", None),
        ("k.fatbin --gpu sm_130 --driver 580", Some("for a GPU that is newer than sm_107")),
        ("k.fatbin --gpu a100 --driver 525.60.13", None),
        ("k.fatbin --driver 520", Some("driver 525 (CUDA 12.0) or later, for cubins")),
        ("k.fatbin --gpu h100 --driver 550", Some("for PTX 8.8")),
        ("k.fatbin --gpu h100 --driver 'CUDA 12.9' --driver rocm-5.0", None),
        ("zstd.fatbin --gpu a100 --driver 12.2", Some("for zstd")),
        ("zstd.fatbin --gpu orin", Some("only from CUDA 13.2 on")),
        ("zstd.fatbin --gpu orin --driver 13.2", None),
        ("k.hipfb --gpu mi250x --driver rocm-6.1.2", Some("ROCm 6.2 or later, for compressed bundles")),
        ("k.hipfb --driver 6.2 --driver 470", None),
    ] {
        let command = format!("$FATLINK verify {arguments}");
        match complaint {
            Some(words) => assert_mentions(&project.fails(&command), &[words]),
            None => _ = project.sh(&command),
        }
    }
}

#[test]
fn code_for_the_default_setting_alone_is_promised_for_no_other() {
    let project = Project::new();
    code_object(&project, "k", "gfx90a:xnack-", "__global__ void k() {}", "");
    let outcome = project.ok("$FATLINK verify k.hsaco --gpu mi250x");
    assert_mentions(&outcome.stdout, &["gfx90a:sramecc+:xnack-: served"]);
    assert_mentions(&outcome.stderr, &["but gfx90a:sramecc+:xnack+ lacks"]);
    assert_eq!(project.ok("$FATLINK verify k.hsaco --gpu mi250x:xnack-").stderr, "");
}
