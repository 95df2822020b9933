//! `diff` on kernels' code, and as a gate.

use super::{NVCC, code_object, write_ptx};
use crate::support::{Project, assert_mentions};

#[test]
fn each_rule_prints_only_what_broke_it() {
    let project = Project::new();
    let kernel = |name: &str, body: &str| format!("extern \"C\" __global__ void {name}(int *p) {{ {body}; }}\n");
    let old = ["wide", "deep", "gone", "same"].map(|name| kernel(name, "*p = 1")).concat();
    let new =
        [("wide", "asm volatile(\"\" ::: \"v40\")"), ("deep", "volatile int a[99]; a[*p] = 1"), ("same", "*p = 1")];
    let new = new.map(|(name, body)| kernel(name, body)).concat();
    code_object(&project, "old", "gfx1030", &old, "");
    code_object(&project, "other", "gfx942", &old, "");
    code_object(&project, "new", "gfx1030", &new, "");
    project.sh("$FATLINK pack old.hsaco other.hsaco -o old.hipfb; $FATLINK pack new.hsaco -o new.hipfb");
    let gate = |flags: &str| project.run(&format!("$FATLINK diff old.hipfb new.hipfb --fail-on {flags}"));
    for (flags, line) in [
        ("lost-target", "lost-target: gfx942 hsaco: gone\n"),
        ("lost-kernel", "lost-kernel: gfx1030 hsaco: gone: gone\n"),
        ("registers", "registers: gfx1030 hsaco: wide: registers 2 -> 41\n"),
        ("stack", "stack: gfx1030 hsaco: deep: stack 0 -> "),
    ] {
        let outcome = gate(flags);
        assert_eq!(outcome.status, Some(1), "{flags}");
        assert_mentions(&outcome.stdout, &[line]);
        assert!(
            outcome.stdout.lines().all(|line| line.starts_with(flags) && !line.contains("same")),
            "{}",
            outcome.stdout
        );
    }
    let quiet = gate("lost-target,growth=100% --target gfx1030");
    assert_eq!((quiet.status, &*quiet.stdout), (Some(0), ""));
    assert_mentions(
        &project.run("$FATLINK diff new.hipfb old.hipfb --fail-on growth=10").stdout,
        &["growth: the file grew by"],
    );
    assert_mentions(&gate("stack --target sm_80").stderr, &["neither", "has code for sm_80"]);
    assert_eq!(gate("size").status, Some(2));
    let summary = project.sh("$FATLINK diff old.hipfb new.hipfb --top 1");
    assert_mentions(&summary, &["kernels: 2 changed, 0 added, 1 removed", "the 1 largest of 3 changes"]);
}

#[test]
fn a_new_spill_breaks_its_rule() {
    let project = Project::new();
    let source = "__attribute__((amdgpu_num_vgpr(LIMIT))) __global__ void k(volatile int *p) { int v[60];
                  p += __builtin_amdgcn_workitem_id_x(); _Pragma(\"unroll\") for (int i = 0; i < 60; i++) v[i] = p[i];
                  _Pragma(\"unroll\") for (int i = 0; i < 60; i++) p[i] = v[i]; }";
    code_object(&project, "old", "gfx906", &source.replace("LIMIT", "0"), "--gpu-max-threads-per-block=64");
    code_object(&project, "new", "gfx906", &source.replace("LIMIT", "32"), "--gpu-max-threads-per-block=64");
    let outcome = project.run("$FATLINK diff old.hsaco new.hsaco --fail-on spills");
    assert_mentions(&outcome.stdout, &["spills: gfx906 hsaco: k(int volatile*): spills 0 -> "]);
    project.sh("$FATLINK diff new.hsaco old.hsaco --fail-on spills,stack");
}

#[test]
fn other_code_of_the_same_size_is_named_and_a_kernel_that_only_moved_is_not() {
    let project = Project::new();
    let source =
        "__device__ int x; __global__ void moved(int *p) { *p = x; } __global__ void edited(int *p) { *p = N; }";
    for gpu in ["gfx90a", "gfx1030", "gfx1200"] {
        code_object(&project, "old", gpu, source, "-DN=1");
        code_object(&project, "new", gpu, &format!("{source} __global__ void added() {{}}"), "-DN=2");
        let changes = project.sh("$FATLINK diff old.hsaco new.hsaco");
        assert!(
            changes.contains("~ edited(int*): other code of the same size") && !changes.contains("moved"),
            "{changes}"
        );
    }
}

#[test]
fn nvccs_kernels_are_paired_across_builds_and_reported_once() {
    let project = Project::new();
    project.write(
        "k.cu",
        "static __global__ void own(int *p) { __shared__ volatile int s[N]; s[*p] = 1; *p = s[1]; }
         namespace cub { inline namespace SPACE { __global__ void scan(int *p) { if (*p) p[*p] = 1; } } }
         int main() { own<<<1, 1>>>(0); cub::scan<<<1, 1>>>(0); }",
    );
    let build = format!("{NVCC} -gencode arch=compute_80,code=sm_80 -rdc=true -L$CUDA/targets/x86_64-linux/lib");
    project.sh(&format!(
        "cp k.cu renamed.cu; {build} -DN=64 -DSPACE=CUB_200802_SM_800 k.cu -o old
         {build} -DN=128 -DSPACE=CUB_200802_SM_800_900 renamed.cu -o new"
    ));
    let changes = project.sh("$FATLINK diff old new | grep '^    '");
    assert_eq!(changes, "~ own(int*): shared 256 -> 512");
}

#[test]
fn a_gpu_is_gated_by_the_code_that_serves_it_and_a_lost_copy_is_no_loss() {
    let project = Project::new();
    write_ptx(&project, "k", "sm_80");
    project.sh("for n in 80 90; do $CUDA/bin/ptxas -arch sm_$n k.ptx -o $n.cubin; done
                $FATLINK pack 80.cubin 90.cubin -o both; $FATLINK pack 90.cubin -o one; cat both both >twice");
    let outcome = project.run("$FATLINK diff both one --fail-on lost-target -t rtx3090,h100");
    assert_eq!((outcome.status, &*outcome.stdout), (Some(1), "lost-target: sm_80 cubin: gone\n"));
    assert_mentions(
        &project.fails("$FATLINK diff both one --fail-on lost-target -t h100,gfx9a0"),
        &["has code for gfx9a0"],
    );
    assert_eq!(project.sh("$FATLINK diff twice both --fail-on lost-kernel"), "");
    assert_mentions(&project.sh("$FATLINK diff twice both"), &["- k: a further copy"]);
}

#[test]
fn a_kernel_that_is_still_built_must_reach_the_same_gpus() {
    let project = Project::new();
    let template = "template <int N> __global__ void fill(int *p) { *p = N; }";
    let instances = |numbers: &[u8]| {
        numbers.iter().map(|n| format!("template __global__ void fill<{n}>(int *);")).collect::<String>()
    };
    project.write("old.cu", format!("{template}{} __global__ void kept() {{}}", instances(&[1, 2, 3, 4])));
    project.write("fill.cu", format!("{template}{}", instances(&[1, 2])));
    project.write("kept.cu", "__global__ void kept() {}");
    let gpus =
        |numbers: &[u8]| numbers.iter().map(|n| format!(" -gencode arch=compute_{n},code=sm_{n}")).collect::<String>();
    project.sh(&format!(
        "{NVCC} -fatbin old.cu {0} -o old; {NVCC} -fatbin kept.cu {0}; {NVCC} -fatbin fill.cu {1}; cat kept.fatbin fill.fatbin >new",
        gpus(&[75, 90]),
        gpus(&[90])
    ));
    let printed = |flags: &str| project.run(&format!("$FATLINK diff old new --fail-on {flags}")).stdout;
    assert_mentions(&printed("lost-gpu"), &["lost-gpu: fill: 2 kernels: no longer for sm_75\n"]);
    assert_mentions(&printed("lost-gpu --all"), &["lost-gpu: void fill<2>(int*): no longer for sm_75\n"]);
    assert_mentions(&printed("lost-kernel"), &["lost-kernel: fill: 4 kernels in sm_75 cubin, sm_90 cubin: gone\n"]);
    project.sh("$FATLINK diff old new --fail-on lost-gpu --target h100");
}
