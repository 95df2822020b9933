//! `prune` loses no chosen GPU anything, or changes nothing.

use super::{KERNEL, NVCC};
use crate::support::{Project, assert_mentions};

/// `FILE`, a fatbin of these images. `80` is a cubin and `p80` is PTX. An image with a `+` has a second kernel.
fn fatbin(project: &Project, file: &str, images: &str) {
    let mut inputs = String::new();
    for image in images.split(' ') {
        let arch = image.trim_start_matches('p').trim_end_matches('+');
        let second = if image.ends_with('+') { ".visible .entry second() { ret; }" } else { "" };
        let text =
            format!(".version 8.8\n.target sm_{arch}\n.address_size 64\n.visible .entry k() {{ ret; }}\n{second}\n");
        project.write(image, text);
        if !image.starts_with('p') {
            project.sh(&format!("cp {image} k.ptx; $CUDA/bin/ptxas -arch sm_{arch} k.ptx -o {image}"));
        }
        inputs += &format!(" --image file={image},arch=sm_{arch}");
    }
    project.sh(&format!("$FATLINK pack {inputs} --container fatbin -o {file}"));
}

#[test]
fn each_way_to_name_gpus_keeps_what_they_load() {
    let project = Project::new();
    for (images, list, kept) in [
        ("80 86 90 100 120 p90", "9.0+PTX", "sm_90.cubin sm_90.ptx"),
        ("80 90 100 103 120", "9.0+PTX", "sm_90.cubin sm_100.cubin sm_103.cubin sm_120.cubin"),
        ("90 100 120 p120", "9.0+PTX", "sm_90.cubin sm_100.cubin sm_120.ptx"),
        ("90 100a 120 p90", "9.0+PTX", "sm_90.cubin sm_100a.cubin sm_90.ptx"),
        ("90 100+ 120 p90", "9.0+PTX", "sm_90.cubin sm_100.cubin sm_90.ptx"),
        ("80 p80 90a p90a", "9.0+PTX", "sm_80.ptx sm_90a.cubin sm_90a.ptx"),
        ("80 90+ p80", "compute_90", "sm_90.cubin sm_80.ptx"),
        ("80 86 90", "RTX 40*", "sm_86.cubin"),
        ("80 p80 90", "Orin (nvgpu)", "sm_80.cubin sm_80.ptx"),
        ("100 101 120", "NVIDIA Thor", "sm_101.cubin"),
        ("100a 103a 120", "sm_100f", "sm_100a.cubin sm_103a.cubin"),
        ("75 80 90", "name, memory.total [MiB]\nTesla T4, 15360 MiB\nNVIDIA H200, 1 MiB", "sm_75.cubin sm_90.cubin"),
    ] {
        fatbin(&project, "all", images);
        let log = project.ok(&format!("$FATLINK prune all --gpu '{list}' -o some")).stderr;
        assert_eq!(project.images_in("some"), kept, "{images} for {list}");
        assert!(!log.contains("warning"), "{log}");
    }
}

#[test]
fn a_format_that_costs_a_gpu_its_code_is_refused() {
    let project = Project::new();
    fatbin(&project, "first", "80 90 p90");
    fatbin(&project, "second", "80+ p80");
    project.sh("cat first second >all; cp all original");
    for (flags, complaint) in [
        ("--gpu sm_90 --format cubin", "sm_90 would lose `k`"),
        ("--gpu sm_80 --format ptx", "sm_80 would lose"),
        ("--format cubin", "sm_90 would lose `k`"),
    ] {
        assert_mentions(&project.fails(&format!("$FATLINK prune all {flags} --in-place")), &[complaint]);
        project.sh("cmp all original");
    }
    assert_mentions(&project.fails("$FATLINK prune second --gpu sm_80 --format ptx -o some"), &["would lose `second`"]);
    project.sh("$FATLINK prune all --gpu sm_90 --format ptx -o some");
    assert_eq!(project.images_in("some"), "sm_90.ptx sm_80.ptx");
}

#[test]
fn a_variable_counts_as_a_kernel_does() {
    let project = Project::new();
    project.write("k.cu", "#if __CUDA_ARCH__ >= 900\n__constant__ int only_here;\n#endif\n__global__ void k() {}");
    project.sh(&format!(
        "{NVCC} -fatbin k.cu -gencode arch=compute_90,code=sm_90 -gencode arch=compute_80,code=compute_80"
    ));
    assert_mentions(&project.fails("$FATLINK prune k.fatbin --gpu h100 --format ptx -o x"), &["lose `only_here`"]);
}

#[test]
fn lto_ir_stays_and_replaces_nothing() {
    let project = Project::new();
    project.write("k.cu", KERNEL);
    project.sh(&format!(
        "{NVCC} -dc k.cu -gencode 'arch=compute_75,code=[compute_75,lto_75]' -gencode 'arch=compute_80,code=[sm_80,lto_80]'
         $FATLINK prune k.o --gpu h100 -o h100.o"
    ));
    let mut kept: Vec<String> = project.images_in("h100.o").split(' ').map(str::to_owned).collect();
    kept.sort();
    assert_eq!(kept, ["sm_75.ptx", "sm_80.ltoir"]);
    assert_mentions(&project.fails("$FATLINK prune k.o --gpu h100 --format ltoir -o x.o"), &["sm_90 would lose `k`"]);
}

#[test]
fn leftovers_serve_only_if_all_that_they_need_is_there() {
    let project = Project::new();
    project.write("helper.cu", "__device__ int twice(int x) { return 2 * x; }");
    project.write(
        "main.cu",
        "#include <cstdio>\n__device__ int twice(int); extern __shared__ int s[];
         __global__ void k(int *p) { printf(\"%d\", twice(s[*p])); } int main() { k<<<1, 1>>>(0); }",
    );
    let link = format!("{NVCC} -arch=sm_80 -L$CUDA/targets/x86_64-linux/lib -cudart shared main.o");
    project.sh(&format!(
        "{NVCC} -arch=sm_80 -dc main.cu helper.cu; {NVCC} -gencode arch=compute_80,code=sm_80 -dc helper.cu -o no_ptx.o
         {link} helper.o -o whole; {link} no_ptx.o -o lacking
         $FATLINK prune whole --gpu h100 -o small; $FATLINK verify small --gpu h100
         $FATLINK prune whole --drop-unlinked -o small; $FATLINK verify small --gpu a100"
    ));
    assert_mentions(&project.fails("$FATLINK prune whole --gpu a100,h100 --drop-unlinked -o x"), &["sm_90 would lose"]);
    assert_mentions(&project.fails("$FATLINK verify lacking --gpu h100"), &["no device code runs on sm_90"]);
    assert_mentions(&project.fails("$FATLINK prune lacking --gpu h100 -o x"), &["no image matches sm_90"]);
}

#[test]
fn a_mistyped_name_is_refused_however_it_is_listed() {
    let project = Project::new();
    project.wide_library("k.so");
    project.write("aliases", "ours = gfx90a, gfx960, a100\n");
    for list in ["gfx90a,gfx960", "gfx90a;gfx960", "gfx90a gfx960", "mi250x\r\ngfx960\r\n", "gfx90a,gfx96*", "ours"] {
        let message = project.fails(&format!("FATLINK_ALIASES=aliases $FATLINK prune k.so --in-place --gpu '{list}'"));
        assert_mentions(&message, &["no image matches gfx96"]);
    }
}

#[test]
fn native_is_what_the_vendors_tools_list() {
    let project = Project::new();
    project.wide_library("k.so");
    project.write("bin/rocminfo", "#!/bin/sh\necho '  Name:  AMD EPYC 9654\n  Node: 80\n  Name:  gfx1030\n  Name: amdgcn-amd-amdhsa--gfx10-3-generic'");
    project.write("bin/nvidia-smi", "#!/bin/sh\necho 9.0");
    project.sh("chmod +x bin/*; PATH=bin $FATLINK prune k.so --gpu native -o small.so");
    assert_eq!(project.images_in("small.so"), "gfx1030.hsaco gfx1030.hsaco");
    assert_eq!(project.sh("PATH=bin $FATLINK targets native | cut -d ' ' -f 1 | xargs"), "TARGET sm_90 gfx1030");
    assert_mentions(&project.fails("PATH=none $FATLINK verify k.so --gpu native"), &["no GPU was found"]);
}

#[test]
fn a_package_is_judged_by_most_of_its_libraries() {
    let project = Project::new();
    project.sh("mkdir env");
    project.cuda_library("env/old.so", "sm_70 sm_80 sm_90");
    project.cuda_library("env/new.so", "sm_80 sm_90");
    project.cuda_library("env/special.so", "sm_90a");
    project
        .sh("cp env/new.so env/new2.so; for n in 2 3; do cp env/special.so env/special$n.so; done; cp -r env original");
    project.wheel("demo-1.0-py3-none-any.whl", "env/*");
    for input in ["env", "env/*", "*.whl"] {
        let refusal = project.fails(&format!("$FATLINK prune {input} --in-place --gpu v100,h100"));
        assert_mentions(&refusal, &["nothing for sm_70 in 5 of the 6 libraries", "--force"]);
    }
    project.sh("diff -r env original");
    assert_mentions(&project.fails("$FATLINK verify env --gpu v100 --partial"), &["5 of the 6 libraries"]);
    let table = project.sh("$FATLINK inspect env --runs-on --gpu v100,a100,h100 | tr -s ' '");
    assert_mentions(
        &table,
        &["volta no", "ampere partly", "hopper native", "For sm_80, 3 of 6 libraries have nothing: special.so"],
    );

    // The libraries for Hopper alone do not count against Ampere.
    let log =
        project.ok("$FATLINK prune env --in-place --gpu a100; $FATLINK verify env --gpu a100 --partial 2>&1").stderr;
    assert_mentions(&log, &["sm_80: keeps all that it could load, with machine code in 3 files, nothing in 3 files"]);
    assert!(!log.contains("warning"), "{log}");
    project.sh("$FATLINK prune original --in-place --gpu v100 --force");
    assert_eq!(project.images_in("original"), "sm_70.cubin");
}

#[test]
fn a_loss_in_one_file_changes_none_and_hides_no_other_error() {
    let project = Project::new();
    project.sh("mkdir env");
    project.cuda_library("env/a.so", "sm_80 sm_90");
    project.cuda_library("env/z.so", "sm_80 compute_80");
    project.sh("head -c 30000 env/a.so >env/cut.so; cp -r env original");
    let message = project.fails("$FATLINK prune env --in-place --gpu h100 --format cubin; diff -r env original");
    assert_mentions(&message, &["cut.so", "z.so: sm_90 would lose", "no file was changed"]);
    project.sh("diff -r env original");
}

#[test]
fn code_for_the_cpu_device_stays_unless_it_is_dropped() {
    let project = Project::new();
    project.openmp_kernel("cpu", "1", "");
    project.hip("gpu", "gfx90a,gfx942", KERNEL);
    project.sh("ar rc lib.a cpu.o gpu.o; $FATLINK prune lib.a --gpu gfx942 --format bitcode -o small.a");
    assert_eq!(project.images_in("small.a"), "x86_64-pc-linux-gnu.o gfx942.bc");
    project.sh("$FATLINK prune lib.a --gpu gfx942 --drop-cpu -o small.a");
    assert_eq!(project.images_in("small.a"), "gfx942.bc");
}

#[test]
fn an_nvidia_gpu_that_does_not_exist_is_refused_though_older_code_would_run_on_it() {
    let project = Project::new();
    fatbin(&project, "all", "89 90 100 120 p90");
    for (list, typo) in [("sm_90;sm_98", "sm_98"), ("sm_100,sm_102", "sm_102"), ("h100,nvptx64-sm_8O", "sm_8o")] {
        let message = project.fails(&format!("$FATLINK prune all --in-place --gpu '{list}'"));
        assert_mentions(&message, &["no image matches", typo]);
    }
}

#[test]
fn a_list_that_the_shell_has_split_changes_nothing() {
    let project = Project::new();
    fatbin(&project, "all", "80 90");
    assert_mentions(&project.fails("$FATLINK prune --in-place all --gpu a100 h100"), &["h100", "quote their list"]);
    assert_eq!(project.images_in("all"), "sm_80.cubin sm_90.cubin");
}

/// nvcc 12 adds an image without kernels for sm_52 to a library that it links.
#[test]
fn only_registered_kernels_show_that_a_library_serves_a_gpu() {
    let project = Project::new();
    project.write("k.cu", format!("{KERNEL}{}", super::BALLAST));
    project.write("stray.s", ".section .rodata\n.balign 8\n.incbin \"stray\"\n.section .note.GNU-stack\n");
    fatbin(&project, "stray", "70");
    project.sh(&format!(
        "mkdir env; {NVCC} -c k.cu -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90
         gcc -c stray.s; {NVCC} -shared -cudart none k.o stray.o -o env/a.so; cp env/a.so env/b.so; cp -r env original"
    ));
    for gpu in ["m60", "maxwell", "v100"] {
        project.fails(&format!("$FATLINK prune env --in-place --gpu {gpu}"));
        project.fails(&format!("$FATLINK prune env/a.so --in-place --gpu {gpu}"));
        project.fails(&format!("$FATLINK verify env --partial --gpu {gpu}"));
    }
    project.sh("diff -r env original; $FATLINK prune env --in-place --gpu h100");
    let verdict = project.ok("$FATLINK verify env --gpu h100");
    assert_eq!(verdict.stderr, "");
    project.fails("$FATLINK verify env --gpu a100");
}

#[test]
fn an_entry_of_an_unknown_kind_is_no_sign_that_a_gpu_is_served() {
    let project = Project::new();
    fatbin(&project, "all", "80 90");
    project.sh(r"printf '\0\100' | dd of=all bs=1 seek=16 conv=notrunc status=none");
    for gpu in ["v100", "volta"] {
        assert_mentions(&project.fails(&format!("$FATLINK prune all --in-place --gpu {gpu}")), &["no image matches"]);
    }
}

#[test]
fn a_gate_for_one_gpu_follows_its_kernels_from_one_target_to_another() {
    let project = Project::new();
    for (old, new, is_lost) in [("80+", "80 86", true), ("80+", "86", true), ("80+", "86+", false)] {
        fatbin(&project, "old", old);
        fatbin(&project, "new", new);
        let printed = project.run("$FATLINK diff old new --target a10 --fail-on lost-kernel").stdout;
        assert_eq!(printed.contains("second: gone"), is_lost, "{new}: {printed}");
    }
    fatbin(&project, "new", "80+ 86+");
    project.sh("$FATLINK diff old new --target a10 --fail-on lost-target,lost-kernel,lost-gpu");
}
