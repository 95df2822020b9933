//! Compiles of HIP that is not relocatable, whose code fatlink generates in parts.

use super::compiled_parts;
use crate::support::{HIP_RUNTIME, Project, assert_mentions, on_gpu};

/// With no other flag, this uses the old driver.
const STOCK: &str =
    "clang-22 -x hip --offload-arch=gfx942 -nogpulib -nogpuinc -fPIC -include $FIXTURES/include/gpu.h -c";
const IN_PARTS: &str = "FATLINK_INCREMENTAL=1 FATLINK_PART_SIZE=0 FATLINK_VERBOSE=1 FATLINK_EXPLAIN=1";
const TWO_FLAGS: &str = "-B $SHIMS --offload-new-driver";
const CODE_ALONE: &str = "needs code generation alone";

/// It has what ties kernels together: helpers, shared memory within them, a table of functions, and variables.
const PROGRAM: &str = r#"
extern "C" int hipMalloc(int **, unsigned long), hipMemcpy(void *, const void *, unsigned long, int);
#define APART __device__ __attribute__((noinline))
__device__ int count = 5;
static __shared__ volatile int staging[8];
static APART int mix(int x) { return x * x + count; }
static APART int through_staging(int x) { staging[x & 7] = x; return staging[x & 7] + 1; }
static APART int halve(int x) { return x / 2; }
static APART int negate(int x) { return -x; }
__device__ int (*steps[])(int) = {halve, negate};
__global__ void start(int *p) { *p = mix(3); }
static __global__ void stage(int *p) { *p = through_staging(*p) + mix(1); }
__global__ void stage_alone(int *p) { volatile __shared__ int own[4]; staging[1] = *p; own[2] = 1; *p = staging[1] + own[2]; }
template <int N> __global__ void sum(int *p) { int x = *p; for (int i = 0; i < N; i++) x += i * (x & 3); *p = x; }
__global__ void choose(int *p) { *p = steps[*p & 1](*p); }
extern "C" int run() {
  int result = 0, *p;
  hipMalloc(&p, 4);
  start<<<1, 1>>>(p); stage<<<1, 1>>>(p); stage_alone<<<1, 1>>>(p); sum<2><<<1, 1>>>(p); sum<3><<<1, 1>>>(p);
  choose<<<1, 1>>>(p);
  hipMemcpy(&result, p, 4, 2);
  return result;
}"#;

impl Project {
    /// Compiles `k.hip` to `parts.so`, which is an object, and gives the explanation and the verbose log.
    #[track_caller]
    fn compile_in_parts(&self, flags: &str) -> String {
        self.ok(&format!("{IN_PARTS} {STOCK} {TWO_FLAGS} {flags} k.hip -o parts.so")).stderr
    }
}

#[test]
fn the_kernels_are_those_of_the_stock_compile_and_run() {
    let project = Project::with_shims();
    project.write("k.hip", PROGRAM);
    project.main_calling(&["run"]);
    for flags in ["-O3", "-Os -g", ""] {
        let log = project.compile_in_parts(flags);
        assert_mentions(&log, &[CODE_ALONE, "gfx942 is linked in "]);
        assert!(!log.contains(" group ("), "{log}");
        project.assert_like_whole(&format!("{STOCK} {flags} k.hip"));
        project.sh(&format!("gcc main.o parts.so {HIP_RUNTIME} -o app"));
        assert_eq!(project.sh(&on_gpu("gfx942", "./app")), "12", "{flags}");
    }
}

#[test]
fn an_edit_generates_only_the_code_that_it_changes() {
    let project = Project::with_shims();
    let compile = |source: &str| {
        project.write("k.hip", source);
        project.compile_in_parts("-O3")
    };
    assert!(compiled_parts(&compile(PROGRAM)).len() > 3);
    let host_edit = format!("// A comment\n{}", PROGRAM.replace("result = 0", "result = 1"));
    assert!(!compile(&host_edit).contains("cache miss"));

    let log = compile(&PROGRAM.replace("own[2] = 1", "own[2] = 2"));
    assert_eq!(compiled_parts(&log), ["k.hip for `stage_alone(int*)`"]);
    assert_mentions(&log, &["missed the cache: the object k.hip has changed"]);
    project
        .sh(&format!("mv parts.so cached.so; FATLINK_CACHE=off {IN_PARTS} {STOCK} {TWO_FLAGS} -O3 k.hip -o parts.so"));
    project.sh("cmp cached.so parts.so");

    let in_checkout = |folder: &str| {
        project
            .ok(&format!("mkdir {folder}; cp k.hip {folder}; {IN_PARTS} {STOCK} {TWO_FLAGS} -O3 $PWD/{folder}/k.hip"))
            .stderr
    };
    in_checkout("one");
    assert_eq!(compiled_parts(&in_checkout("other")), [""; 0]);
}

#[test]
fn what_clang_has_not_finished_is_still_optimised() {
    let project = Project::with_shims();
    project.write("k.hip", "__global__ void k(int *p) { for (int i = 0; i < 8; i++) p[i] = i; }");
    for flags in ["-O3 -foffload-lto", "-O3 -foffload-lto=thin", "-O3 -Xclang -disable-llvm-passes"] {
        let log = project.compile_in_parts(flags);
        assert!(!log.contains(CODE_ALONE), "{log}");
        project.assert_like_whole(&format!("{STOCK} --offload-new-driver {flags} k.hip"));
    }
    let log = project.ok(&format!("FATLINK_EXPLAIN=1 {STOCK} {TWO_FLAGS} -O3 k.hip")).stderr;
    assert!(!log.contains(CODE_ALONE), "{log}");
}

/// Some builds of LLVM 23 give the wrapper `--no-lto`. This is their call, with clang 22's bitcode.
#[test]
fn no_lto_is_believed_only_if_the_bitcode_is_optimised() {
    let project = Project::with_shims();
    project.write("k.hip", PROGRAM);
    for (flags, is_optimised) in [("", true), ("-Xclang -disable-llvm-passes", false)] {
        let outcome = project.ok(&format!(
            "{STOCK} -O3 {flags} --offload-device-only --no-gpu-bundle-output -emit-llvm k.hip -o k.bc
             $LLVM/llvm-offload-binary -o k.out --image=file=k.bc,triple=amdgcn-amd-amdhsa,arch=gfx942,kind=hip
             {IN_PARTS} $SHIMS/clang-linker-wrapper --should-extract=gfx942 --device-compiler=amdgcn-amd-amdhsa=-O3 --no-lto \
               --host-triple=x86_64-pc-linux-gnu --linker-path=clang-offload-bundler --emit-fatbin-only -o k.hipfb k.out"
        ));
        assert_eq!(outcome.stderr.contains(CODE_ALONE), is_optimised, "{}", outcome.stderr);
        assert_mentions(&project.sh("$FATLINK inspect -k k.hipfb"), &["stage_alone"]);
    }
}

/// The device library's `__printf_alloc` has been inlined by now, so no symbol shows that the program prints.
#[test]
fn the_format_strings_of_buffered_printf_are_listed_once() {
    let project = Project::with_shims();
    let source = r#"extern "C" __device__ int printf(const char *, ...);
                    __global__ void a(int *p) { printf("%d\n", *p); }
                    __global__ void b(int *p) { *p = 1; }"#;
    project.write("k.hip", source);
    let clang = STOCK.replace("-nogpulib", "--rocm-path=$DEPS/rocm");
    let log = project.ok(&format!("{IN_PARTS} {clang} {TWO_FLAGS} -O2 -mprintf-kind=buffered k.hip")).stderr;
    assert_mentions(&log, &["linked whole", "buffered `printf`"]);
    let notes = project.sh("$FATLINK extract k.o -o k.hsaco >&2; $LLVM/llvm-readelf -n k.hsaco");
    assert_eq!(notes.matches("amdhsa.printf").count(), 1, "{notes}");
}

#[test]
fn a_message_names_the_source() {
    let project = Project::with_shims();
    project.write("k.hip", "__device__ int missing(int); __global__ void k(int *p) { *p = missing(*p); }");
    let message = project.fails(&format!("FATLINK_INCREMENTAL=1 {STOCK} {TWO_FLAGS} -O3 k.hip"));
    assert_mentions(&message, &["k.hip needs `missing(int)`"]);
    assert!(!message.contains(".out") && !project.path("k.o").exists(), "{message}");
}

#[test]
fn the_parts_share_the_builds_jobserver() {
    let project = Project::with_shims();
    project.write("k.hip", PROGRAM);
    project.write("Makefile", format!("all:\n\t+{STOCK} {TWO_FLAGS} -O3 k.hip\n").replace('$', "$$"));
    assert_mentions(&project.ok(&format!("{IN_PARTS} make -j2")).stderr, &["as the jobserver allows"]);
}
