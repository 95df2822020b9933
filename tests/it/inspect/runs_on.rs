//! The table of GPUs, families in `verify`, and files whose device code is elsewhere.

use super::{NVCC, OLD_HIP, report, rows, unit};
use crate::support::{Project, assert_mentions};

#[test]
fn the_table_agrees_with_verify_and_prune() {
    let project = Project::new();
    project.write("a.cu", unit("a"));
    project.write("b.cu", unit("b"));
    project.sh(&format!(
        "{NVCC} -c a.cu -gencode arch=compute_75,code=sm_75 -gencode 'arch=compute_80,code=[sm_80,compute_80]'
         {NVCC} -c b.cu -arch=sm_80; gcc -shared a.o b.o -o k.so"
    ));
    let table = report(&project, "k.so --runs-on")["runs_on"].clone();
    let shown = rows(&table, &["gpus", "runs", "needs"]).join("\n");
    assert_mentions(
        &shown,
        &[
            "[\"sm_70\",\"sm_72\"] no -",
            "[\"sm_75\"] partly driver 525 (CUDA 12.0)",
            "[\"sm_89\"] native driver 525 (CUDA 12.0)",
            "[\"sm_90\"] compiled-at-load driver 575 (CUDA 12.9)",
        ],
    );
    assert!(!shown.contains("gfx"));
    assert_mentions(&shown, &["[\"sm_107\"] compiled-at-load driver 615 (CUDA 13.4)"]);
    project.sh(&format!("{NVCC} -dc b.cu -arch=sm_80 -o unlinked.o"));
    assert_mentions(&project.sh("$FATLINK inspect unlinked.o --runs-on --gpu h100"), &["once linked"]);
    assert_mentions(&project.sh("$FATLINK inspect k.so --runs-on --gpu sm_110"), &["(CUDA 13.0) for sm_110 itself"]);
    for row in table.as_array().unwrap() {
        let (gpu, runs) = (row["gpus"][0].as_str().unwrap(), row["runs"].as_str().unwrap());
        let status = |flags: &str| project.run(&format!("$FATLINK verify k.so --gpu {gpu} {flags}")).status == Some(0);
        assert_eq!([status(""), status("--partial")], [!matches!(runs, "no" | "partly"), runs != "no"], "{gpu}");
        if runs != "no" {
            project.sh(&format!("$FATLINK prune k.so --gpu {gpu} -o small.so"));
            let stored = |file| -> u64 {
                rows(&report(&project, file)["images"], &["stored_size"]).iter().flat_map(|it| it.parse::<u64>()).sum()
            };
            assert_eq!(row["prune_saves"], stored("k.so") - stored("small.so"), "{gpu}");
        }
    }
    project.sh("$FATLINK verify k.so --gpu 'Ampere;8.9;9.0+PTX' --gpu 'NVIDIA A100-SXM4-80GB'");
    let message = project.fails("$FATLINK verify k.so --gpu turing,volta");
    assert_mentions(
        &message,
        &["with -gencode arch=compute_75,code=sm_75 too", "warning: k.so: no device code runs on sm_72"],
    );
}

#[test]
fn verify_gives_the_true_cause_where_the_code_is_elsewhere() {
    let project = Project::new();
    project.write("a.cu", unit("a"));
    project.sh(&format!(
        "{OLD_HIP} -g --offload-arch=gfx90a -c a.cu; gcc -shared a.o -o a.so; objcopy --only-keep-debug a.so a.debug
         head -c $(size -A a.so | awk '/hip_fatbin/ {{ print $2 }}') /dev/zero >zeros; echo ../.kpack/a.kpack >where
         objcopy --update-section .hip_fatbin=zeros --add-section .rocm_kpack_ref=where a.so packed.so
         {NVCC} -gencode arch=compute_80,code=lto_80 -dc a.cu -o lto.o
         {NVCC} -dlto -arch=sm_80 -shared lto.o -L$CUDA/targets/x86_64-linux/lib -o lto.so
         mkdir folder; cp a.so a.debug folder; $FATLINK verify folder --gpu gfx90a"
    ));
    assert_mentions(&project.fails("$FATLINK verify a.debug"), &["a separate debug file"]);
    assert_mentions(&project.fails("$FATLINK verify packed.so --gpu gfx90a"), &["kpack has moved"]);
    assert_mentions(&project.sh("$FATLINK inspect packed.so"), &["kpack has moved"]);
    assert_mentions(&project.fails("$FATLINK verify lto.so --gpu sm_90"), &["LTO-IR", "-dlto"]);
}

#[test]
fn a_file_for_another_gpu_does_not_make_the_rest_compile_at_load() {
    let project = Project::with_shims();
    project.write("a.cu", unit("a"));
    project.write("late.cu", unit("late"));
    let verdict = project.sh(&format!(
        "{NVCC} -arch=sm_80 -dc a.cu; {NVCC} -arch=sm_90 -c late.cu
         g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -shared a.o late.o -L$CUDA/targets/x86_64-linux/lib -lcudart -o k.so
         $FATLINK verify k.so --partial --gpu sm_80,sm_90"
    ));
    assert_mentions(
        &verdict,
        &["sm_80: served by 1 cubin image for sm_80\n", "sm_90: served by 1 ptx image for sm_80, compiled"],
    );
    assert!(!verdict.contains("sm_80: served by 1 ptx"), "{verdict}");
}
