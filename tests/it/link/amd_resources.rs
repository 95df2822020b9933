//! An AMD kernel declares all that its callees use, or the link is refused. The simulator stops one that does not.

use super::*;
use crate::support::*;

const PRELUDE: &str = r#"
#define LANE ((int)__builtin_amdgcn_workitem_id_x())
#define NOINLINE __attribute__((noinline))
extern "C" int printf(const char *, ...), hipMalloc(int **, __SIZE_TYPE__), hipMemcpy(void *, void *, __SIZE_TYPE__, int);
"#;
const MIRROR: &str = "NOINLINE __device__ int mirror(int *, int n) {
  __attribute__((shared)) int tile[64];
  tile[LANE] = n;
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, \"workgroup\"), __builtin_amdgcn_s_barrier();
  return 2 * tile[63 - LANE];
}";
/// Keeps 60 values in registers.
const HEAVY: &str = "NOINLINE __device__ int heavy(int *cells, int) {
  volatile int *cell = cells + LANE;
  int v[60], sum = 0;
  _Pragma(\"unroll\") for (int i = 0; i < 60; i++) *cell = i, v[i] = *cell;
  _Pragma(\"unroll\") for (int i = 0; i < 60; i++) *cell = v[59 - i], sum += *cell;
  return sum;
}";
const TABLE: &str = "__device__ int (*table[])(int *, int) = {heavy, mirror};";

fn compile(project: &Project, version: u32, name: &str, source: &str, flags: &str) {
    project.write(&format!("{name}.hip"), format!("{PRELUDE}{source}"));
    let compiler = HIP.replace("clang-22", &format!("clang-{version}"));
    project.sh(&format!("{compiler} -O2 --offload-arch=gfx942 -c {name}.hip {flags}"));
}

/// Prints the sum of `value` over 64 lanes.
fn program(value: &str) -> String {
    format!(
        "__device__ int mirror(int *, int), heavy(int *, int); extern __device__ int (*table[])(int *, int);
        __global__ void k(int *r) {{ r[LANE] = {value}; }}
        int main() {{
          int *d, h[64], sum = 0;
          hipMalloc(&d, 256), k<<<1, 64>>>(d), hipMemcpy(h, d, 256, 2);
          for (int x : h) sum += x;
          printf(\"%d\", sum);
        }}"
    )
}

fn link(objects: &str) -> String {
    format!("g++ -B$SHIMS {objects} {HIP_RUNTIME} -o app")
}

fn computes(project: &Project, command: &str) -> String {
    project.sh(&format!("{command}; {}", on_gpu("gfx942", "./app")))
}

#[test]
fn thin_lto_objects_need_no_flag_at_the_link() {
    const THIN: &str = "-foffload-lto=thin";
    let project = Project::with_shims();
    let all = format!("{MIRROR}{HEAVY}{TABLE}");
    let weak = format!("__attribute__((weak)) {HEAVY}");
    let kept = HEAVY.replace("NOINLINE", "__attribute__((used)) static NOINLINE").replace("heavy", "kept")
        + "__device__ int heavy(int *cells, int n) { return kept(cells, n); }";
    let cases = [
        (22, &*kept, THIN, "heavy(r, 0)", "113280", false),
        (22, HEAVY, THIN, "heavy(r, 0)", "113280", true),
        (19, HEAVY, THIN, "heavy(r, 0)", "113280", false),
        (22, HEAVY, "", "heavy(r, 0)", "113280", false),
        (22, &weak, THIN, "heavy(r, 0)", "113280", false),
        (22, MIRROR, THIN, "mirror(r, LANE)", "4032", false),
        (22, &all, THIN, "table[0](r, 0)", "113280", false),
    ];
    for (version, helpers, main_flags, value, sum, stays_thin) in cases {
        compile(&project, version, "helpers", helpers, THIN);
        compile(&project, version, "main", &program(value), main_flags);
        let log = project.ok(&format!("FATLINK_EXPLAIN=1 {}", link("main.o helpers.o"))).stderr;
        assert_eq!(log.contains("=-force-import-all -plugin-opt"), stays_thin, "{log}");
        assert_eq!(computes(&project, "true"), sum, "{value} with clang {version}");
    }
}

#[test]
fn a_call_into_machine_code_is_refused() {
    let project = Project::with_shims();
    let device_only = "--no-offload-new-driver --offload-device-only --no-gpu-bundle-output -emit-llvm -o heavy.bc";
    compile(
        &project,
        22,
        "heavy",
        &format!("{MIRROR}{HEAVY}{TABLE}").replace("__attribute__((shared))", ""),
        device_only,
    );
    project.sh("$LLVM/llc -mcpu=gfx942 -relocation-model=pic -filetype=obj heavy.bc -o code.o");
    let default = "__attribute__((weak)) __device__ int heavy(int *, int) { return 0; }";
    for (source, symbol) in [
        (program("heavy(r, 0)") + default, "`heavy(int*, int)`"),
        (program("heavy(r, 0)"), "`heavy(int*, int)`"),
        (program("table[0](r, 0)"), "`table`"),
    ] {
        compile(&project, 22, "main", &source, "");
        let message = project.fails(&link("main.o -Xlinker -Xoffload=device,code.o"));
        assert_mentions(
            &message,
            &["code.o: is machine code for gfx942", "registers", "from main.o", symbol, "-fgpu-rdc"],
        );
    }
    assert_eq!(computes(&project, &link("main.o -Xlinker -Xoffload=device,heavy.bc")), "113280");
}

#[test]
fn a_trap_for_lack_of_shared_memory_is_refused_where_a_kernel_reaches_it() {
    let project = Project::with_shims();
    let outer = "NOINLINE __device__ int outer(int *r, int n) { return mirror(r, n) + 1; }";
    compile(
        &project,
        22,
        "helpers",
        &format!("{MIRROR}{outer} __device__ int (*table[])(int *, int) = {{outer}};"),
        "",
    );
    // Without this pass LLVM inlines what has shared memory, and gives none to a function that is left.
    let link = link("main.o helpers.o -Xlinker -Xoffload=device,-plugin-opt=-amdgpu-enable-lower-module-lds=false");
    compile(&project, 22, "main", &program("table[0](r, LANE)"), "");
    // The second time, the compiler's warning comes from the cache.
    for _ in 0..2 {
        let message = project.fails(&link);
        assert_mentions(&message, &["helpers.o: `outer(int*, int)` uses shared memory that no kernel for gfx942"]);
    }
    compile(&project, 22, "main", &program("mirror(r, LANE)"), "");
    assert_eq!(computes(&project, &link), "4032");
}

#[test]
fn a_spare_copy_of_a_function_with_shared_memory_is_harmless() {
    let project = Project::with_shims();
    let inlined = MIRROR.replace("NOINLINE", "");
    let used = format!("__attribute__((used)) {inlined}");
    let behind_spare_caller = format!(
        "{} __attribute__((used)) __device__ int spare(int *r) {{ return hidden(r, 1); }} {inlined}",
        MIRROR.replace("mirror", "hidden")
    );
    for (helpers, flags) in [
        (&inlined, "-Xarch_device -fvisibility=protected"),
        (&used, ""),
        (&behind_spare_caller, "-Xarch_device -fvisibility=default"),
    ] {
        compile(&project, 22, "main", &program("mirror(r, LANE)"), "");
        compile(&project, 22, "helpers", helpers, flags);
        assert_eq!(computes(&project, &link("main.o helpers.o")), "4032", "{helpers}");
    }
}

#[test]
fn a_used_variable_that_only_the_device_knows_is_no_fault() {
    let project = Project::with_shims();
    let tags = "__attribute__((used)) __device__ const char version[] = \"1.4\";
        __attribute__((used)) static __device__ int spare; namespace { __attribute__((used)) __constant__ int level = 3; }";
    compile(&project, 22, "main", &format!("{tags}{}", program("2")), "");
    compile(&project, 22, "other", tags, "");
    assert_eq!(project.ok(&link("main.o other.o")).stderr, "");
    assert_eq!(computes(&project, "true"), "128");
}

#[test]
fn llvm_19_is_refused_where_it_loses_shared_memory_behind_a_pointer() {
    let project = Project::with_shims();
    let outer = "__device__ int outer(int *r, int n) { return mirror(r, n) + 1; }";
    let other = "__global__ void other(int *r) { *r = mirror(r, 0); }";
    compile(&project, 19, "main", &program("table[0](r, LANE)"), "");
    compile(
        &project,
        19,
        "helpers",
        &format!("{MIRROR}{other} __device__ int (*table[])(int *, int) = {{mirror}};"),
        "",
    );
    assert_eq!(computes(&project, &link("main.o helpers.o")), "4032");
    compile(
        &project,
        19,
        "helpers",
        &format!("{MIRROR}{other}{outer} __device__ int (*table[])(int *, int) = {{outer}};"),
        "",
    );
    let message = project.fails(&link("main.o helpers.o"));
    assert_mentions(&message, &["helpers.o: `mirror(int*, int)`", "kernel `k(int*)` for gfx942", "FATLINK_LLVM_DIR"]);
    assert_eq!(computes(&project, &format!("FATLINK_LLVM_DIR=$LLVM {}", link("main.o helpers.o"))), "4096");
}

#[test]
fn a_compressed_bundle_loads_and_follows_llvms_variables() {
    let project = Project::with_shims();
    compile(&project, 22, "main", &program("2"), "");
    compile(&project, 22, "old", &program("2"), "--no-offload-new-driver");
    let header = || {
        project.sh("$LLVM/llvm-objcopy --dump-section .hip_fatbin=bundle app copy; head -c 5 bundle | tr '\\2\\3' 23")
    };
    let stock = format!(
        "clang++-22 -B$SHIMS -fgpu-rdc --hip-link -no-hip-rt -nogpulib --offload-arch=gfx942 --offload-compress old.o {HIP_RUNTIME} -o app"
    );
    for command in [
        format!("{LINK} --offload-compress main.o {HIP_RUNTIME} -o app"),
        format!("OFFLOAD_BUNDLER_COMPRESS=1 {}", link("main.o")),
        stock,
    ] {
        assert_eq!(computes(&project, &command), "128");
        assert_eq!(header(), "CCOB2");
        project.sh(&format!("COMPRESSED_BUNDLE_FORMAT_VERSION=3 {command}"));
        assert_eq!(header(), "CCOB3");
    }
}

#[test]
fn a_runtime_that_reads_no_compressed_bundle_is_named() {
    let project = Project::recording(&["a"]);
    project.hip_kernel("a", "gfx90a");
    let link = |version: &str| {
        format!(
            "gcc -shared recorder.o -o libamdhip64.so.{version}; gcc -B$SHIMS main.o a.o libamdhip64.so.{version} -Wl,--fatlink-compress"
        )
    };
    assert_mentions(
        &project.fails(&link("6.1.60100")),
        &["libamdhip64.so.6.1.60100: this HIP runtime cannot load", "ROCm 6.2"],
    );
    project.sh(&link("6.2.60200"));
}
