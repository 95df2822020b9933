//! `diff`.

use serde_json::Value;

use super::{OLD_HIP, rows};
use crate::support::{Project, assert_mentions};

fn bundle(project: &Project, name: &str, flags: &str, source: &str) {
    project.write("k.hip", source);
    project.sh(&format!("{OLD_HIP} --offload-device-only -O2 -cuid=k {flags} -c k.hip -o {name}"));
}

fn tiled(size: u32) -> String {
    format!(
        "__global__ void same() {{}}\n\
         __global__ void tiled(int *p) {{ __shared__ volatile int tile[{size}]; tile[*p] = 1; *p = tile[7]; }}\n"
    )
}

#[test]
fn targets_kernels_and_resources_that_changed_are_shown() {
    let project = Project::new();
    bundle(&project, "old", "--offload-arch=gfx908,gfx90a", &(tiled(100) + "__global__ void gone() {}"));
    bundle(&project, "new", "--offload-arch=gfx90a,gfx942", &(tiled(200) + "__global__ void fresh(float) {}"));
    let printed = project.sh("$FATLINK diff old new");
    let lines = [
        "- gfx908 hsaco: removed, 1 image",
        "~ gfx90a hsaco: size ",
        "    ~ tiled(int*): shared 400 -> 800\n    - gone()\n    + fresh(float)\n",
        "+ gfx942 hsaco: added, 1 image",
        "3 targets changed, 0 unchanged",
    ];
    assert_mentions(&printed, &lines);
    assert!(!printed.contains("same()"));
    assert_eq!(project.run("$FATLINK diff old new --exit-code").status, Some(1));

    let json: Value = serde_json::from_str(&project.sh("$FATLINK diff old new --json")).unwrap();
    assert_eq!(rows(&json["changed"], &["target"]), ["gfx908", "gfx90a", "gfx942"]);
    assert_eq!(json["changed"][1]["kernels"][0]["after"]["shared_memory"], 800);
}

#[test]
fn storage_and_code_are_told_apart() {
    let project = Project::new();
    let store = |value: u32| format!("__global__ void k(int *p) {{ *p = {value}; }}");
    bundle(&project, "plain", "--offload-arch=gfx90a", &store(1));
    bundle(&project, "packed", "--offload-arch=gfx90a --offload-compress", &store(1));
    bundle(&project, "edited", "--offload-arch=gfx90a", &store(2));
    assert_eq!(project.sh("cp plain copy; $FATLINK diff plain copy --exit-code"), "no differences in 1 target");
    assert_mentions(&project.sh("$FATLINK diff plain packed --exit-code"), &["same code, stored "]);
    assert_mentions(&project.sh("$FATLINK diff plain edited"), &["other code of the same size"]);
    assert_mentions(&project.fails("$FATLINK diff plain missing"), &["missing"]);
}

#[test]
fn a_target_region_that_moved_is_the_same_kernel() {
    let project = Project::new();
    project.openmp_kernel("a", "1", "");
    project.sh("mv a.o old.o; mv a.c old.c");
    project.openmp_kernel("a", "1", "\n\n");
    let printed = project.sh("$FATLINK diff old.o a.o");
    assert!(printed.starts_with("~ x86_64-pc-linux-gnu") && !printed.contains("target region"), "{printed}");
}

#[test]
fn ptx_differs_in_the_options_that_the_driver_compiles_it_with() {
    let project = Project::new();
    project.write("k.ptx", ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k() { ret; }\n");
    project.sh("fatbin() { $CUDA/bin/nvcc -ccbin g++ -arch=compute_80 -fatbin k.ptx \"$@\"; }
                fatbin -o free; fatbin -no-compress -o plain; fatbin -maxrregcount=24 -o limited
                $FATLINK diff --exit-code free plain");
    let outcome = project.run("$FATLINK diff --exit-code free limited");
    assert_eq!(outcome.status, Some(1));
    assert_mentions(&outcome.stdout, &["~ compiler options"]);
}

#[test]
fn a_kernel_that_only_one_link_dropped_is_named() {
    let project = Project::new();
    project.write("k.cu", "__global__ void k() {} __global__ void unused() {} int main() { k<<<1, 1>>>(); }");
    project.sh("nvcc() { $CUDA/bin/nvcc -ccbin g++ -arch=sm_80 \"$@\"; }
                nvcc -dc k.cu; nvcc -dlink k.o -o few.o; nvcc -dlink k.o -Xnvlink -ignore-host-info -o all.o
                ld -r k.o few.o -o few; ld -r k.o all.o -o all");
    for (files, line) in [("all few", "- unused()"), ("few all", "+ unused()")] {
        let printed = project.sh(&format!("$FATLINK diff {files}"));
        assert_eq!(Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix("    "))), [line], "{printed}");
    }

    let leftover = "cubin (an input of a device link, not what the GPU loads): 1 kernel";
    project.sh("g++ k.o few.o -Wl,--unresolved-symbols=ignore-all -o app");
    let listing = project.sh("$FATLINK inspect app --kernels --name unused");
    assert!(listing.contains(leftover) && !listing.contains("cubin: "), "{listing}");
    assert_mentions(&project.sh("$FATLINK inspect app --kernels --name 'k()'"), &[leftover, "cubin: 1 kernel"]);
}

#[test]
fn a_cubin_differs_only_in_what_is_read_and_the_part_is_named() {
    let project = Project::new();
    project.write(
        "k.cu",
        "__device__ int table = V; __device__ __noinline__ int f(int x) { return x * F; }
         __global__ void k(int *p) { *p = f(table); }",
    );
    project.sh("cubin() { $CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -lineinfo -rdc=true -cubin -DV=$1 -DF=$2 k.cu -o $3; }
                cubin 1 3 first; cubin 2 3 variable; cubin 1 5 function; sed -i '1i\\' k.cu; cubin 1 3 moved");
    for (other, line) in [("variable", "variable table"), ("function", "function f(int)"), ("moved", "debug data")] {
        let outcome = project.run(&format!("$FATLINK diff --exit-code first {other}"));
        let details: Vec<&str> = outcome.stdout.lines().filter_map(|line| line.strip_prefix("    ~ ")).collect();
        assert_eq!((outcome.status, details), (Some(1), vec![line]));
    }

    const VALUE_IN_SYMBOL: usize = 8;
    const SYMBOL: usize = 24;
    let table = project.sh("readelf -WS first 2>/dev/null | sed -n 's/.* SYMTAB *[0-9a-f]* //p' | cut -d' ' -f1");
    for (symbol, status) in [(0, 0), (1, 1)] {
        let mut cubin = project.read("first");
        cubin[usize::from_str_radix(&table, 16).unwrap() + symbol * SYMBOL + VALUE_IN_SYMBOL] ^= 0x40;
        project.write("poked", cubin);
        assert_eq!(project.run("$FATLINK diff --exit-code first poked").status, Some(status));
    }
}
