//! `fatlink prune`. The vendors' own tools link what it writes.

use super::{HIP_FLAGS, KERNEL};
use crate::support::{Project, assert_mentions};

const NEW_DRIVER: &str = "--offload-new-driver -fgpu-rdc";
const OLD_DRIVER: &str = "--no-offload-new-driver -fgpu-rdc";

fn hip_object(flags: &str) -> Project {
    let project = Project::new();
    project.write("k.hip", KERNEL);
    project.sh(&format!("clang-22 {HIP_FLAGS} --offload-arch=gfx906,gfx90a,gfx1030 {flags} -c k.hip"));
    project
}

#[test]
fn a_gpu_with_no_image_of_its_own_keeps_the_closest() {
    let project = Project::new();
    project.cubins("80 86 90a 100f");
    project.sh("$FATLINK pack sm_{80,86,90a}.cubin k.ptx --image file=sm_100f.cubin,arch=sm_100f -o all");
    for (gpus, kept) in [
        ("sm_86", "sm_86.cubin"),
        ("a100", "sm_80.cubin sm_80.ptx"),
        ("sm_89", "sm_86.cubin"),
        ("h100,sm_103", "sm_90a.cubin sm_100f.cubin"),
        ("sm_120", "sm_80.ptx"),
    ] {
        project.sh(&format!("$FATLINK prune all --gpu {gpus} -o some"));
        assert_eq!(project.images_in("some"), kept, "{gpus}");
    }
    assert_mentions(
        &project.fails("$FATLINK prune all --gpu sm_75 -o none"),
        &["no image matches", "sm_80 (cubin), sm_80 (ptx), sm_86"],
    );
    project.sh("test ! -e none");
}

#[test]
fn generic_processors_and_features() {
    let project = Project::new();
    let images =
        ["gfx11-generic", "gfx1100", "gfx90a:xnack+", "gfx90a:xnack-"].map(|gpu| format!("--image file=x,arch={gpu}"));
    project.sh(&format!("echo >x; $FATLINK pack {} --compress -o all.hipfb", images.join(" ")));
    for (gpus, kept) in [
        ("gfx1100", "gfx1100.bin"),
        ("gfx1101", "gfx11-generic.bin"),
        ("gfx90a", "gfx90a_xnack+.bin gfx90a_xnack-.bin"),
        ("gfx90a:sramecc+:xnack-", "gfx90a_xnack-.bin"),
    ] {
        project.sh(&format!("$FATLINK prune all.hipfb --gpu {gpus} -o some"));
        assert_eq!(project.images_in("some"), kept, "{gpus}");
        assert!(project.read("some").starts_with(b"CCOB\x02"));
    }
}

#[test]
fn compressing_and_decompressing_gives_the_same_bytes_back() {
    let project = Project::new();
    project.cubins("80 100");
    project.code_objects("gfx90a");
    for images in ["sm_80.cubin sm_100.cubin k.ptx", "gfx90a.hsaco"] {
        project.sh(&format!(
            "$FATLINK pack {images} -o plain; $FATLINK prune plain --compress -o small; $FATLINK prune small --level 19 -o small
             $FATLINK prune small --decompress -o again; cmp plain again"
        ));
        assert!(project.read("small").len() < project.read("plain").len() / 2);
    }
}

#[test]
fn new_driver_objects_bitcode_and_archives_still_link() {
    for flags in ["", "-flto", "-flto=thin -O1", "-flto -ffat-lto-objects"] {
        let project = hip_object(&format!("{NEW_DRIVER} {flags}"));
        project.sh(&format!(
            "$LLVM/llvm-ar rc --thin lib.a k.o; $FATLINK prune lib.a --gpu gfx90a -o lib.a; rm k.o; ar x lib.a
             $LLVM/llvm-nm --print-armap lib.a | grep -c 'launch in k.o'
             clang-22 --offload-link -fuse-ld=lld -shared {flags} k.o -o k.so"
        ));
        assert_eq!(project.images_in("k.so"), "gfx90a.hsaco", "{flags}");
    }
}

#[test]
fn old_driver_objects_still_link() {
    let project = hip_object(OLD_DRIVER);
    project.sh(&format!(
        "$FATLINK prune k.o --gpu gfx90a -o small.o
         clang-22 --hip-link -no-hip-rt {OLD_DRIVER} --offload-arch=gfx90a -fuse-ld=lld -shared small.o -o k.so
         $FATLINK extract k.so -o out; $LLVM/llvm-nm out | grep -c k.kd"
    ));
    assert_eq!(project.images_in("small.o"), "gfx90a.bc");
}

#[test]
fn old_driver_objects_with_host_lto_equal_those_compiled_for_fewer_gpus() {
    let project = hip_object(&format!("{OLD_DRIVER} -flto"));
    project.sh(&format!(
        "$FATLINK prune k.o --gpu gfx90a -o small.o
         clang-22 {HIP_FLAGS} {OLD_DRIVER} -flto --offload-arch=gfx90a -c k.hip; cmp k.o small.o"
    ));
}

#[test]
fn sections_are_renumbered_after_a_relocatable_link() {
    let project = hip_object(OLD_DRIVER);
    project.write("f.cpp", "template <class T> T same(T x) { return x; }\nint main() { return same(0); }");
    project.sh("gcc -c f.cpp; ld.bfd -r k.o f.o -o both.o; $FATLINK prune both.o --gpu gfx1030 -o small.o
         ld.bfd -r small.o -o again.o; $LLVM/ld.lld -r small.o -o again.o
         diff <($LLVM/llvm-objdump -dr both.o | tail -n +3) <($LLVM/llvm-objdump -dr small.o | tail -n +3)");
    assert_eq!(project.images_in("small.o"), "gfx1030.bc");
}

#[test]
fn windows_objects() {
    for (flags, kept) in
        [(NEW_DRIVER, "gfx90a.bc"), (OLD_DRIVER, "gfx90a.bc"), ("--no-offload-new-driver", "gfx90a.hsaco")]
    {
        let project = hip_object(&format!("{flags} --target=x86_64-pc-windows-msvc -fno-PIC"));
        project.sh("$LLVM/llvm-lib /out:k.lib k.o; $FATLINK prune k.lib --gpu gfx90a -o small.lib
             $LLVM/lld-link /dll /noentry /nodefaultlib /force:unresolved /export:launch small.lib /out:out.dll");
        assert_eq!(project.images_in("small.lib"), kept);
        assert!(project.read("small.lib").len() < project.read("k.lib").len(), "{flags}");
    }
}

#[test]
fn a_mach_o_object() {
    let project = Project::new();
    project.cubins_with("-c", "80 90");
    project.sh("$FATLINK pack sm_{80,90}.cubin --host arm64-apple-macos -o k.o; $FATLINK prune k.o --gpu sm_90 -o k.o; $LLVM/llvm-objdump -h k.o");
    assert_eq!(project.images_in("k.o"), "sm_90.cubin");
}

/// Stands in for the runtime: prints the SM numbers in each fatbin that is registered.
const FATBIN_PRINTER: &str = r#"
#include <stdio.h>
void *__cudaRegisterFatBinary(char **wrapper) {
  char *entry = wrapper[1] + 16, *end = entry + *(long *)(wrapper[1] + 8);
  for (printf("%x", *(int *)wrapper[1]); entry < end; entry += *(int *)(entry + 4) + *(long *)(entry + 8))
    printf(" %d", *(int *)(entry + 28));
  puts("");
  return wrapper;
}
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaRegisterFunction(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaInitModule(void) {}
void __cudaPopCallConfiguration(void) {}
void __cudaGetKernel(void) {}
void __cudaLaunchKernel(void) {}
void cudaLaunchKernel(void) {}
int main(void) {}
"#;

const NVCC: &str = "$CUDA/bin/nvcc -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90";

#[test]
fn nvcc_s_objects_still_point_at_their_fatbins() {
    let project = Project::new();
    project.write("k.cu", "static __global__ void k() {}\nvoid *NAME = (void *)k;");
    project.write("runtime.c", FATBIN_PRINTER);
    project.sh(&format!(
        "{NVCC} -c k.cu; objcopy --redefine-sym NAME=OTHER k.o l.o; ld.bfd -r k.o l.o -o both.o
         $FATLINK prune both.o --gpu sm_90 -o small.o; g++ -xc runtime.c -xnone small.o -o prog"
    ));
    assert_eq!(project.sh("./prog"), "ba55ed50 90\nba55ed50 90");
    assert!(project.read("small.o").len() + 2 * 2000 < project.read("both.o").len());
}

#[test]
fn nvcc_s_relocatable_objects_still_device_link() {
    let project = Project::new();
    project.write("k.cu", "extern \"C\" __global__ void k() {}");
    project.sh(&format!(
        "{NVCC} -dc k.cu; ar rc libk.a k.o; $FATLINK prune libk.a --gpu sm_90 --compress=zstd -o libk.a; ar x libk.a
         $CUDA/bin/nvlink -arch sm_90 k.o -o k.cubin; $CUDA/bin/cuobjdump -symbols k.cubin | grep -cw k"
    ));
    assert_eq!(project.images_in("libk.a"), "sm_90.cubin");
}

#[test]
fn a_member_that_loses_all_its_code_is_named() {
    let project = hip_object(NEW_DRIVER);
    project.hip("other", "gfx942", "__global__ void other() {}");
    let outcome = project.ok("ar rc lib.a k.o other.o; $FATLINK prune lib.a --gpu gfx942 -o lib.a; ar x lib.a");
    assert_mentions(&outcome.stderr, &["its members k.o", "kept 1 of 4"]);
    assert!(!project.sh("$LLVM/llvm-readelf -S k.o").contains(".llvm.offloading"));
    assert_mentions(&project.fails("$FATLINK prune /bin/sh --gpu gfx942 -o x"), &["there is no device code"]);
}

#[test]
fn a_named_gpu_that_keeps_nothing_is_an_error() {
    let project = Project::new();
    project
        .sh("echo >x; $FATLINK pack --image file=x,arch=gfx90a --image file=x,arch=gfx1100 -o k.hipfb; cp k.hipfb old");
    let error = project.fails("$FATLINK prune k.hipfb --gpu gfx90a,gfx110 -o k.hipfb");
    assert_mentions(&error, &["no image matches gfx110", "gfx1100"]);
    project.sh("cmp k.hipfb old; $FATLINK prune k.hipfb --gpu 'gfx90a,gfx12*,ampere' -o k.hipfb");
    assert_eq!(project.images_in("k.hipfb"), "gfx90a.bin");
}

#[test]
fn an_archives_members_keep_their_times_and_modes() {
    let project = Project::new();
    project.cubins("80 90");
    project.sh("echo >notes; chmod 600 notes; touch -d 2001-02-03 sm_90.cubin; touch -d 2004-05-06 notes
         ar rcSU lib.a sm_80.cubin sm_90.cubin notes; $FATLINK prune lib.a --gpu sm_90 -o small.a");
    let listing = project.sh("ar tv small.a");
    assert_mentions(&listing, &["2001 sm_90.cubin", "2004 notes", "rw-------"]);
    assert_eq!(listing, project.sh("ar tv lib.a sm_90.cubin notes"));

    project.sh("$LLVM/llvm-ar rcU --format=darwin bsd.a sm_80.cubin sm_90.cubin notes
         $FATLINK prune bsd.a --gpu sm_90 -o small-bsd.a; grep -q '#1/' small-bsd.a");
    let listing = project.sh("$LLVM/llvm-ar tv small-bsd.a");
    assert_mentions(&listing, &["2001 sm_90.cubin", "2004 notes"]);
    assert_eq!(listing, project.sh("$LLVM/llvm-ar tv bsd.a sm_90.cubin notes"));
}

#[test]
fn bare_images_leave_an_archive() {
    let project = Project::new();
    project.cubins("80 90");
    project.sh(
        "echo >notes; $LLVM/llvm-ar rcS lib.a sm_80.cubin sm_90.cubin notes; $FATLINK prune lib.a --gpu sm_90 -o lib.a",
    );
    assert_eq!(project.sh("ar t lib.a | xargs"), "sm_90.cubin notes");
}
