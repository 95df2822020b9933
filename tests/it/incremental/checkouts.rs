//! A second checkout compiles no part again, and its program is the one that it would have had without the cache.

use super::{FINEST, GPU_LINK, kernels};
use crate::support::{CUDA, HIP, HIP_RUNTIME, OPENMP, Project, assert_mentions, kernel_source, on_device, on_gpu};

/// Builds `app` from the folder `src` in two checkouts, and gives the log of the second. `compile` and `link` are scripts.
#[track_caller]
fn build_twice(project: &Project, compile: &str, link: &str) -> String {
    let link = format!("FATLINK_INCREMENTAL=1 FATLINK_VERBOSE=1 FATLINK_EXPLAIN=1 {link} {FINEST}");
    let build = |folder: &str| project.ok(&format!("cp -r src {folder}; cd {folder}; {compile}; {link} -o app")).stderr;
    let first = build("one");
    assert!(!jobs_that_ran(&first).is_empty() && !first.contains("linked whole"), "{first}");
    let second = build("other");
    project.sh(&format!("cd other; FATLINK_CACHE=off {link} -o uncached; cmp app uncached; $FATLINK verify app"));
    second
}

/// The groups and parts that missed the cache.
fn jobs_that_ran(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains("): cache miss") && !line.contains("(query)")).collect()
}

/// It has every kind of symbol that holds the unit's ID. `NAME()` gives three times `VALUE`.
const STATICS: &str = r#"
extern "C" int hipMalloc(int **, unsigned long), hipMemcpy(void *, const void *, unsigned long, int);
extern "C" int hipMemcpyToSymbol(const void *, const void *, unsigned long, unsigned long, int);
static __device__ int factor;
static void set_factor(int value) { hipMemcpyToSymbol(&factor, &value, 4, 0, 1); }
static __global__ void fill(int *p) { *p = factor; }
namespace { __global__ void add(int *p) { volatile __shared__ int kept; kept = *p; *p += 2 * kept; } }
extern "C" int NAME() {
  int value = VALUE, *p;
  hipMalloc(&p, 4);
  set_factor(value);
  fill<<<1, 1>>>(p);
  add<<<1, 1>>>(p);
  hipMemcpy(&value, p, 4, 2);
  return value;
}"#;

#[test]
fn static_hip_kernels_and_variables_run_from_another_checkouts_parts() {
    for driver in ["--offload-new-driver", "--no-offload-new-driver -g -ffile-prefix-map=$PWD=."] {
        let project = Project::with_shims();
        project.main_calling(&["a", "b", "c"]);
        // All three have the same device code, and two have the same file name.
        ["a/k.hip", "b/k.hip", "c.hip"].into_iter().for_each(|file| project.write(&format!("src/{file}"), STATICS));
        let compile = format!(
            "hip() {{ {HIP} {driver} -O2 --offload-arch=gfx942 -DNAME=$1 -DVALUE=$2 -c $PWD/$3 -o $1.o; }}
             hip a 1 a/k.hip; hip b 2 b/k.hip; hip c 3 c.hip"
        );
        let link = format!(
            "clang-22 -B $SHIMS {driver} -O2 -fgpu-rdc --hip-link --offload-arch=gfx942 -nogpulib -no-hip-rt \
             -fuse-ld=lld ../main.o a.o b.o c.o {HIP_RUNTIME}"
        );
        let log = build_twice(&project, &compile, &link);
        assert_eq!(jobs_that_ran(&log), [""; 0]);
        assert_mentions(&log, &["missed the cache: only the IDs"]);
        assert_eq!(project.sh(&on_gpu("gfx942", "other/app")), "3 6 9");
    }
}

#[test]
fn openmp_regions_run_from_another_checkouts_parts() {
    let project = Project::with_shims();
    project.main_calling(&["a", "b"]);
    let declarations = "static int twice(int x) { return 2 * x; }\n#pragma omp declare target to(twice) indirect";
    for (name, value) in [("a", "twice(DEV(1))"), ("b", "twice(DEV(2))")] {
        let source = kernel_source("run", value, declarations).replace("int run", "static int run");
        project.write(&format!("src/{name}/k.c"), format!("{source}int {name}(void) {{ return run(); }}"));
    }
    let clang = format!("{OPENMP} -fopenmp-version=51 -O2 -foffload-lto");
    let compile = format!(
        "for name in a b; do
           {clang} -Xarch_device -DON_DEVICE -include $FIXTURES/include/dev.h -fPIC -c $PWD/$name/k.c -o $name.o
         done"
    );
    let log = build_twice(&project, &compile, &format!("{clang} -B $SHIMS -fuse-ld=lld ../main.o a.o b.o"));
    assert_eq!(jobs_that_ran(&log), [""; 0]);
    assert_eq!(project.sh("other/app"), "2 4");
}

/// With the device runtime, the program is one group. That is optimised again, and its parts are not compiled again.
#[test]
fn openmp_on_a_gpu_generates_no_code_in_another_checkout() {
    let runtime = "int __kmpc_target_init(void *a, void *b) { return -1; } void __kmpc_target_deinit(void) {}
                   int __kmpc_get_hardware_thread_id_in_block(void) { return 0; }";
    for gpu in ["gfx90a", "sm_80"] {
        let project = Project::with_shims();
        project.main_calling(&["a", "b"]);
        project.write("src/runtime.c", on_device(runtime));
        ["a", "b"].into_iter().for_each(|name| project.write(&format!("src/{name}.c"), kernel_source(name, "1", "")));
        let clang = format!(
            "clang-22 -fopenmp --offload-arch={gpu} -nogpulib --cuda-path=$CUDA -Wno-unknown-cuda-version -O2 -foffload-lto"
        );
        let link = format!("{clang} -B $SHIMS -fuse-ld=lld ../main.o a.o b.o runtime.o");
        let log = build_twice(&project, &format!("{clang} -fPIC -c $PWD/*.c"), &link);
        // In a cubin, a name can be restored only if it is as long as in the first checkout.
        let lengths = |app| Vec::from_iter(kernels(&project, app).iter().map(|it| it["symbol"].to_string().len()));
        if gpu == "gfx90a" || lengths("one/app") == lengths("other/app") {
            assert!(jobs_that_ran(&log).iter().all(|job| job.contains(" group (")), "{log}");
        }
    }
}

#[test]
fn a_cubin_gets_the_names_of_its_static_kernels_back() {
    for gpu in ["sm_80", "sm_100"] {
        let project = Project::with_shims();
        let source = "static __device__ int count; static void *address() { return &count; }
                      static __global__ void k(int *p) { volatile __shared__ int kept; kept = *p; *p = kept + count++; }
                      void *NAME() { k<<<1, 1>>>(0); return address(); }";
        project.write("src/k.cu", source);
        // These IDs differ between the checkouts, and yet are equally long whatever the test's folder is called.
        let compile = format!(
            "for name in a b; do
               {CUDA} -O2 -foffload-lto --offload-arch={gpu} -DNAME=$name -cuid=$name-${{PWD##*/}} -c $PWD/k.cu -o $name.o
             done"
        );
        let log = build_twice(&project, &compile, &format!("{GPU_LINK} a.o b.o"));
        assert_eq!(jobs_that_ran(&log), [""; 0]);

        project.sh("cp other/app parts.so");
        project.assert_like_whole(&format!("{GPU_LINK} other/[ab].o"));
        let names =
            |file| project.sh(&format!("grep -aoE '[.[:alnum:]_]*__(intern|static)__[0-9a-f]+' {file} | sort -u"));
        assert_eq!(names("parts.so.img"), names("whole.so.img"));
    }
}

#[test]
fn a_program_of_one_large_kernel_is_not_compiled_again() {
    let project = Project::with_shims();
    let steps = "_Pragma(\"unroll\") for (int i = 0; i < 300; i++) p[i] = p[i + 1] * 3;";
    project.write("src/k.hip", format!("__global__ void k(volatile int *p) {{ {steps} }}"));
    let compile = format!("{HIP} -O2 --offload-arch=gfx90a -c $PWD/k.hip");
    let build = |folder: &str| {
        project.sh(&format!("cp -r src {folder}; cd {folder}; {compile}"));
        project.link_in_parts(&format!("{folder}/k.o"))
    };
    assert_eq!(jobs_that_ran(&build("one")).len(), 2);
    let log = build("other");
    assert!(jobs_that_ran(&log).is_empty() && !log.contains("linked whole"), "{log}");
}
