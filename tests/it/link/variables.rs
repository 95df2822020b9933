//! A variable that can be written exists once on a GPU.

use super::*;
use crate::support::*;

#[test]
fn two_languages_share_only_what_is_never_written() {
    let project = Project::recording(&["a", "b"]);
    project.hip("a", "gfx90a", &launcher("a", "next()", "extern \"C\" __device__ int next();"));
    project.write("b.c", kernel_source("b", "next()", &on_device("int next(void);")));
    project.sh("clang-22 -fopenmp --offload-arch=gfx90a -nogpulib -O2 -fPIC -c b.c");
    let link = format!("{LINK} -shared a.o b.o next.o -o app.so -Wl,--fatlink-dry-run");
    let helper =
        |code: &str| project.hip("next", "gfx90a", &format!("{code}\nextern \"C\" int next_on_host() {{ return 0; }}"));

    helper("__device__ int count; extern \"C\" __device__ int next() { return ++count; }");
    assert_mentions(&project.fails(&link), &["next.o", "`count` would exist twice on gfx90a"]);
    helper("extern \"C\" __device__ int next() { static int calls; return ++calls; }");
    assert_mentions(&project.fails(&link), &["next.o", "calls` would exist twice"]);
    helper(
        "__device__ int only_hips; __device__ const int table[] = {1, 2};\nextern \"C\" __device__ int next() { return table[1]; }",
    );
    project.sh(&link);
}

#[test]
fn a_program_and_its_shared_library_do_not_each_get_one() {
    let project = Project::recording(&["a", "b"]);
    let declaration = "extern __device__ int count;";
    project.hip("a", "gfx90a", &launcher("a", "count", declaration));
    project.hip("b", "gfx90a", &launcher("b", "++count", declaration));
    project.hip("count", "gfx90a", "__device__ int count;");
    project.sh(&format!(
        "gcc -shared recorder.o -o librecorder.so; ar rcs libcount.a count.o; {LINK} -shared b.o count.o -o libb.so"
    ));
    for inputs in ["count.o ./libb.so", "./libb.so libcount.a"] {
        let message = project.fails(&format!("{LINK} main.o a.o {inputs} ./librecorder.so -o app"));
        assert_mentions(&message, &["count.o", "own copy of `count`", "libb.so"]);
        assert!(!project.path("app").exists());
    }

    let merged = format!(
        "$FATLINK link -- -r b.o count.o -o sealed.o; {LINK} main.o a.o sealed.o libcount.a ./librecorder.so -o app"
    );
    assert_mentions(&project.fails(&merged), &["libcount.a(count.o)", "own copy of `count`", "sealed.o"]);

    // A library that keeps its variable to itself has its own on the host too.
    project.write("exports", "{ global: b; local: *; };");
    project.sh(&format!(
        "{LINK} -shared b.o count.o -Wl,--version-script=exports -o libb.so; {LINK} main.o a.o count.o ./libb.so ./librecorder.so -o app"
    ));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn the_old_drivers_line_is_checked_too() {
    let project = Project::recording(&["a", "b"]);
    project.write("count.hip", launcher("unused", "++count", "__device__ int count;"));
    project.write("a.hip", launcher("a", "VALUE", "extern __device__ int count;"));
    project.write("b.hip", launcher("b", "++count", "extern __device__ int count;"));
    let compile = format!("{} --offload-arch=gfx90a -c", HIP.replace("--offload-new", "--no-offload-new"));
    let driver = "clang++-22 -B$SHIMS -fgpu-rdc --hip-link -no-hip-rt --offload-arch=gfx90a";
    project.sh(&format!(
        "{compile} count.hip b.hip; ar rcs libcount.a count.o; {driver} -shared b.o count.o -o libb.so
         gcc -shared recorder.o -o librecorder.so"
    ));
    let build = |value: &str| {
        format!("{compile} -DVALUE={value} a.hip; {driver} main.o a.o ./libb.so libcount.a ./librecorder.so -o app")
    };
    assert_mentions(&project.fails(&build("count")), &["libcount.a(count.o)", "own copy of `count`", "libb.so"]);
    // The driver links the member's device code even now, but only the library's kernels use the variable.
    project.sh(&build("1"));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn nvccs_constants_and_device_runtime_may_be_in_both() {
    let project = Project::recording(&["a", "b"]);
    // cuRAND's tables and the virtual table are in both, and the library exports their symbols.
    let declarations = "#include <curand_kernel.h>
        struct Shape { __host__ __device__ virtual int sides() { return 3; } };
        static Shape on_host;
        __device__ int look_up(int);
        static __global__ void child(Shape **shape, curandState *state) { *shape = new Shape; skipahead(9, state); }";
    for name in ["a", "b"] {
        project.write(&format!("{name}.cu"), launcher(name, "(child<<<1, 1>>>(0, 0), look_up(*p))", declarations));
    }
    let tables = r#"__device__ CONST int primes[] = {2, 3, 5, 7};
        namespace tables { __constant__ const int squares[] = {0, 1, 4, 9}; }
        __device__ const char *const words[] = {"zero", "one"};
        __device__ int look_up(int i) { return primes[i] + tables::squares[i] + *words[i]; }"#;
    project.write("tables.cu", tables);
    let nvcc = "$CUDA/bin/nvcc -ccbin g++ -std=c++17 -arch=sm_80 -Xcompiler -fPIC -dc";
    project.sh(&format!("{nvcc} a.cu b.cu"));
    let build = |qualifier: &str, options: &str| {
        let link = "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -L$CUDA/targets/x86_64-linux/lib";
        format!(
            "{nvcc} -DCONST={qualifier} tables.cu; ar rcs libtables.a tables.o
             {link} -shared b.o libtables.a -lcudadevrt -lcudart {options} -o libb.so
             {link} main.o a.o ./libb.so libtables.a -lcudadevrt -lcudart -o app"
        )
    };
    project.sh(&build("const", ""));
    assert_mentions(
        &project.fails(&build("", "")),
        &["libtables.a(tables.o)", "own copy of `primes`", "--exclude-libs"],
    );
    project.sh(&build("", "-Wl,--exclude-libs,ALL"));
}

#[test]
fn the_cpu_device_does_not_take_a_librarys_host_copy() {
    let project = Project::with_shims();
    project.main_calling(&["set", "get"]);
    let link = format!("{OPENMP} -B$SHIMS -fuse-ld=lld");
    let build = |definition: &str, new_value: &str, declaration: &str| {
        project.openmp_kernel("set", new_value, &on_device(definition));
        project.openmp_kernel("get", "DEV(value)", &on_device(declaration));
        format!("{link} -shared set.o -o libset.so; {link} main.o get.o ./libset.so -o app; ./app")
    };
    let message = project.fails(&build("int value = 1;", "value = 5", "extern int value;"));
    assert_mentions(&message, &["get.o", "the host's `value`", "libset.so"]);
    assert_eq!(project.sh(&build("const int value = 1;", "value", "extern const int value;")), "1 1");
}
