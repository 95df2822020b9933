//! The newer kinds of fatbin entry: those of `nvcc --concat`, Tile IR, and kinds that fatlink does not know.

use super::KERNEL;
use crate::support::{Project, assert_mentions};

const TOOLKIT: &str = "$DEPS/cuda135/nvidia/cu13";
const GPUS: &str = "-gencode 'arch=compute_80,code=[sm_80,compute_80]' -gencode arch=compute_86,code=sm_86 \
                    -gencode 'arch=compute_90,code=[sm_90,compute_90]' -gencode arch=compute_100f,code=sm_100f";

fn nvcc(flags: &str) -> String {
    format!("{TOOLKIT}/bin/nvcc -ccbin g++ -Xcompiler -fPIC {flags}")
}

/// The hashes of the images that NVIDIA's own tool reads in a file.
fn by_cuobjdump(project: &Project, file: &str) -> String {
    project.sh(&format!(
        "rm -rf dumped; mkdir dumped; cd dumped; {TOOLKIT}/bin/cuobjdump -xelf all -xptx all ../{file} >/dev/null
         for f in *; do echo ${{f##*sm_}} $(md5sum <$f); done | sort"
    ))
}

#[test]
fn concatenated_entries_are_read_and_pruned() {
    let project = Project::new();
    project.write("k.cu", KERNEL);
    project
        .sh(&nvcc(&format!("--concat -lineinfo {GPUS} -fatbin k.cu -o all; $FATLINK verify all --gpu a100,h100,b300")));
    assert_eq!(project.images_in("all"), "sm_100f.cubin sm_80.ptx sm_90.ptx sm_80.cubin sm_86.cubin sm_90.cubin");
    assert_mentions(&project.fails("$FATLINK verify all --gpu h100 --driver 580"), &["nvcc --concat"]);
    let all = by_cuobjdump(&project, "all");
    for (flags, kept) in [
        ("--gpu h100", "sm_90.ptx sm_90.cubin"),
        ("--gpu a100,h100", "sm_80.ptx sm_90.ptx sm_80.cubin sm_90.cubin"),
        ("--gpu a10,h100 --compress=lz4", "sm_90.ptx sm_86.cubin sm_90.cubin"),
        ("--gpu a100,a10 --decompress", "sm_80.ptx sm_80.cubin sm_86.cubin"),
    ] {
        project.sh(&format!("$FATLINK prune all {flags} -o some"));
        assert_eq!(project.images_in("some"), kept, "{flags}");
        let some = by_cuobjdump(&project, "some");
        assert_eq!(some.lines().filter(|image| all.contains(image)).count(), kept.split(' ').count(), "{some}");
    }
}

#[test]
fn tile_ir_serves_later_gpus_and_links_keep_both_kinds() {
    let project = Project::with_shims();
    project
        .write("k.cu", format!("#include <cuda_tile.h>\n__tile_global__ void tiled(int *p) {{ *p = 2; }}\n{KERNEL}"));
    let gpus = "-gencode 'arch=compute_80,code=[sm_80,compute_80]' -gencode arch=compute_86,code=sm_86 -gencode arch=compute_100,code=sm_100";
    project.sh(&nvcc(&format!("-std=c++20 --enable-tile --concat -dc {gpus} k.cu")));
    project.sh(&format!(
        "g++ -B$SHIMS -Wl,--fatlink-cuda-path={TOOLKIT} -shared k.o -L{TOOLKIT}/lib -l:libcudart.so.13 -o k.so"
    ));
    let verdict = project.sh("$FATLINK verify k.so --gpu a10,b200,b300");
    assert_mentions(
        &verdict,
        &["sm_86: served by 2 cubin", "sm_100: served by 1 cubin image for sm_100a", "sm_103: served by 1 tileir"],
    );
    project.sh("$FATLINK prune k.so --gpu b300 --drop-unlinked -o small.so; $FATLINK verify small.so --gpu b300");
    assert_eq!(project.images_in("small.so"), "sm_100.cubin sm_80.tileir");
}

#[test]
fn an_entry_of_an_unknown_kind_always_stays() {
    let project = Project::new();
    project.cubins("80 90");
    project.sh(r"$FATLINK pack sm_80.cubin sm_90.cubin -o all.fatbin; printf '\0\100' | dd of=all.fatbin bs=1 seek=16 conv=notrunc status=none
                 $FATLINK prune all.fatbin --gpu h100 --format cubin --compress -o some");
    assert_eq!(project.images_in("some"), "sm_80.bin sm_90.cubin");
    assert_mentions(&project.ok("$FATLINK verify some --gpu h100").stderr, &["a kind that fatlink does not know"]);
    project.fails("$FATLINK verify some --gpu a100");
}

#[test]
fn no_compressed_bundle_holds_its_magic_number_past_its_start() {
    let project = Project::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(400_000).collect();
    [1000, 200_000, 399_996].into_iter().for_each(|at| noise[at..at + 4].copy_from_slice(b"CCOB"));
    project.write("noise", &noise);
    for codec in ["zstd", "zlib"] {
        project.sh(&format!("$FATLINK pack --image file=noise,arch=gfx90a --compress={codec} -o k.hipfb; $FATLINK extract k.hipfb -o - | cmp - noise"));
        assert_eq!(project.read("k.hipfb").windows(4).filter(|bytes| bytes == b"CCOB").count(), 1, "{codec}");
    }
}
