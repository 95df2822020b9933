//! Images for GPUs: their kernels and symbols are compared with a whole link's.

use super::{FINEST, GPU_LINK, compiled_parts, kernels, part_count};
use crate::support::{HIP, Project, assert_mentions};

const SHARED: &str = "extern __device__ float total; extern __constant__ float weights[4];
__device__ float exchange(float x, int lane); __device__ const char *name();
template <int N> __global__ void common(float *p) { p[N] = total++; }
inline void launch_common(float *p) { common<1><<<1, 1>>>(p); }\n";

const HELPER: &str = "__device__ float total; __constant__ float weights[4] = {1, 2, 3, 4};
static __device__ int exchanges; __shared__ float tile[64];
__attribute__((noinline)) __device__ float exchange(float x, int lane) {
  tile[lane] = x; exchanges++; asm volatile(\"\" ::: \"memory\"); return tile[63 - lane] * weights[lane & 3] + exchanges; }
__device__ const char *name() { return \"helper\"; }";

fn user(name: &str) -> String {
    format!(
        "{SHARED}__global__ void {name}(float *p, int lane, const char **text) {{ total += exchange(p[lane], lane); *text = name(); }}
         void launch_{name}(float *p) {{ launch_common(p); }}"
    )
}

#[track_caller]
fn assert_state_exists_once(project: &Project) {
    let symbols = project.sh("$FATLINK extract parts.so -o image; $LLVM/llvm-nm --defined-only image");
    for variable in ["exchanges", " total", " weights"] {
        assert_eq!(symbols.lines().filter(|line| line.contains(variable)).count(), 1, "{variable} in\n{symbols}");
    }
}

#[test]
fn amd_parts_copy_code_and_shared_memory_but_no_state() {
    let project = Project::with_shims();
    project.amd("helper", &format!("{SHARED}{HELPER}"));
    project.amd("a", &user("a"));
    // Launching another unit's kernel makes clang mention it in device code.
    project.amd(
        "b",
        &format!(
            "{}\n__global__ void a(float *, int, const char **); void go() {{ a<<<1, 1>>>(0, 0, 0); }}",
            user("b")
        ),
    );
    let log = project.link_in_parts(&format!("a.o b.o helper.o {FINEST}"));
    assert_eq!(part_count(&log), 4, "{log}");
    project.assert_like_whole(&format!("{GPU_LINK} a.o b.o helper.o"));
    assert!(kernels(&project, "parts.so").iter().filter(|kernel| kernel["shared_memory"] == 256).count() == 2);
    assert_state_exists_once(&project);
}

#[test]
fn nvidia_parts_are_joined_by_nvlink() {
    let project = Project::with_shims();
    for (name, source) in [("helper", format!("{SHARED}{HELPER}")), ("a", user("a")), ("b", user("b"))] {
        project.cuda(name, "sm_80", &source, "-O2 -foffload-lto");
    }
    let log = project.link_in_parts(&format!("a.o b.o helper.o {FINEST}"));
    assert_eq!(part_count(&log), 5, "{log}");
    project.assert_like_whole(&format!("{GPU_LINK} a.o b.o helper.o"));
    assert_state_exists_once(&project);

    assert_mentions(
        &project.link_in_parts("a.o b.o helper.o -Wl,--offload=compute_80"),
        &["whole: it is compiled when"],
    );
    project.cuda("b", "sm_80", &user("b"), "-O2");
    assert_mentions(&project.link_in_parts("a.o b.o helper.o"), &["whole: b.o: its device code is not bitcode"]);
}

#[test]
fn nvlink_accepts_another_files_constant_and_kernel() {
    let project = Project::with_shims();
    let sources = [
        ("data", "__device__ const float weights[3] = {1, 2, 1}; __global__ void first(float *p) { *p = 1; }"),
        ("a", "__global__ void a(float *p, int i) { *p = weights[i]; } void go(float *p) { first<<<1, 1>>>(p); }"),
    ];
    for (name, code) in sources {
        let source = format!("extern __device__ const float weights[3]; __global__ void first(float *);\n{code}");
        project.cuda(name, "sm_80", &source, "-O2 -foffload-lto");
    }
    assert_eq!(part_count(&project.link_in_parts("a.o data.o")), 2);
}

/// Only the optimised copy of `f` allows the linker to make it private. LLVM can then move its call behind the branch.
#[test]
fn for_nvidia_the_first_copy_of_an_inline_function_decides_whether_it_is_exported() {
    let project = Project::with_shims();
    for (name, level) in [("a", "-O2"), ("b", "-O0")] {
        let source = format!(
            "inline __device__ __attribute__((noinline)) int f(int x) {{ return x + 1; }}
             __global__ void {name}(volatile int *p, int x) {{ int y = f(x); if (p[1]) p[2] = 1; *p = y; }}"
        );
        project.cuda(name, "sm_80", &source, &format!("{level} -foffload-lto"));
    }
    project.cuda("other", "sm_80", "__global__ void other() {}", "-O2 -foffload-lto");
    for objects in ["a.o b.o other.o", "b.o a.o other.o"] {
        assert!(part_count(&project.link_in_parts(objects)) > 1);
        project.assert_like_whole(&format!("{GPU_LINK} {objects}"));
    }
}

/// The option is the one that clang passes for HIP.
#[test]
fn an_edit_to_a_large_function_leaves_its_caller_alone() {
    let project = Project::with_shims();
    let function = |name: &str, value: u32| {
        let body = format!("_Pragma(\"unroll\") for (int i = 0; i < 9; i++) p[i] = p[i + 1] * 3 + {value};");
        format!(
            "__device__ __attribute__((noinline, visibility(\"hidden\"))) void {name}(volatile int *p) {{ {body} }}"
        )
    };
    project.amd("f", &function("f", 100));
    project.amd("g", &function("g", 200));
    project.amd(
        "k",
        "__device__ void f(volatile int *), g(volatile int *);
         __global__ void one(int *p, int i) { i ? f(p) : g(p); *p += i; } __global__ void two(int *p) { g(p); }",
    );
    let words = "f.o g.o k.o -Xoffload-linker --lto-partitions=8";
    let link = || project.link_in_parts(&format!("{words} -Wl,--fatlink-part-size=10"));
    assert!(part_count(&link()) >= 3);
    project.amd("f", &function("f", 300));
    assert_eq!(compiled_parts(&link()), ["f.o"]);
    project.assert_like_whole(&format!("{GPU_LINK} {words}"));
}

#[test]
fn a_copy_of_an_exported_function_is_called_as_the_original_is() {
    let project = Project::with_shims();
    let sources = [
        ("f", "__device__ __attribute__((noinline)) int f(int x) { return x + 1; }"),
        ("a", "__global__ void a(int *p) { *p = f(*p); }"),
        ("b", "__global__ void b(int *p) { p[1] = f(*p); }"),
    ];
    for (name, code) in sources {
        project.write(&format!("{name}.hip"), format!("__device__ int f(int);\n{code}"));
        project.sh(&format!("{HIP} -O2 -Xarch_device -fvisibility=default --offload-arch=gfx90a -c {name}.hip"));
    }
    project.amd("other", "__global__ void other() {}");
    let words = "f.o a.o b.o other.o -Xoffload-linker --lto-partitions=8";
    assert_mentions(&project.link_in_parts(words), &[": a.o\n", ": b.o\n"]);
    project.assert_like_whole(&format!("{GPU_LINK} {words}"));
}

/// The callee's indirect access makes LLVM give up waves of the kernel for longer runs of loads. A stand-in has none.
#[test]
fn a_kernel_whose_code_depends_on_its_callees_memory_accesses_gets_the_real_callee() {
    let project = Project::with_shims();
    let each = |count: u32, text: &dyn Fn(u32) -> String| String::from_iter((0..count).map(text));
    let values = each(38, &|i| format!("unsigned c{i} = (l + {i}) * (l ^ {});", i + 1));
    let loads = each(14, &|i| format!("unsigned v{i} = g[(l * {} + i * l) & 1023];", 2 * i + 3));
    let uses = each(38, &|i| format!("s = (s ^ c{i}) * v{};", i % 14));
    let source = format!(
        "__device__ unsigned g[4096];
         __attribute__((noinline)) __device__ unsigned f(unsigned x) {{ return g[g[x & 63] & 63] + x; }}
         __attribute__((amdgpu_flat_work_group_size(1, 256))) __global__ void a(unsigned *p, int n, unsigned s) {{
           unsigned l = f(__builtin_amdgcn_workitem_id_x()); {values}
           _Pragma(\"nounroll\") for (int i = 0; i <= n; i++) {{ {loads} {uses} }}
           *p = s; }}
         __global__ void b(unsigned *p) {{ *p = f(*p); }}"
    );
    project.amd("all", &source);
    let log = project.link_in_parts(&format!("all.o {FINEST}"));
    assert_mentions(&log, &["comparison (all.o for `a(", "is linked in"]);
    assert!(!log.contains(": all.o for `f(unsigned int)`"), "{log}");
    project.assert_like_whole(&format!("{GPU_LINK} all.o"));
}

/// The loops are unrolled so late that only code generation finds the indexes, and then rounds the products.
#[test]
fn code_generation_at_o3_has_the_value_of_another_parts_constant() {
    let project = Project::with_shims();
    let values: String = (0..80).map(|index| format!("{index}.37f,")).collect();
    let source = format!(
        "static __device__ const float table[80] = {{{values}}}; static __shared__ int indexes[32][8]; __device__ int length();
         __global__ void a(float *p, int lane, int n) {{
           float sum = *p;
           for (int i = 0; i < length(); i++) indexes[lane][i] = i * 3;
           for (int i = 0; i < length(); i++) sum = table[indexes[lane][i]] * table[indexes[lane][i] + 1] - sum;
           *p = sum + indexes[lane][n & 7]; }}
         __global__ void b(float *p, int n) {{ *p = table[n]; }}"
    );
    project.cuda("kernels", "sm_80", &source, "-O3 -foffload-lto");
    let length = "__device__ int length() { return 8; }";
    project.cuda("length", "sm_80", length, "-O3 -foffload-lto");
    project.write("kernels.hip", &source);
    project.write("length.hip", length);
    project.sh(&format!("mkdir amd; cd amd; {HIP} -O3 --offload-arch=gfx1100 -c ../*.hip"));
    for objects in ["kernels.o length.o", "amd/*.o"] {
        let log = project.link_in_parts(&format!("{objects} -O3 {FINEST}"));
        assert_mentions(&log, &["whose value code generation may need", "is linked in"]);
        project.assert_like_whole(&format!("{GPU_LINK} {objects} -O3"));
    }
}

/// LLVM loads `count` into a scalar register only if it knows that the wider store cannot change that variable.
#[test]
fn code_generation_knows_the_size_of_another_jobs_variable() {
    let project = Project::with_shims();
    project.amd("count", "__device__ unsigned count = 50; __global__ void other() {}");
    let kernel = "typedef int Four __attribute__((vector_size(16))); extern __device__ unsigned count;
        __global__ void a(Four *p, unsigned *q) { p[__builtin_amdgcn_workitem_id_x()] = Four{1, 2, 3, 4}; *q = count * 3; }";
    project.amd("a", kernel);
    assert!(part_count(&project.link_in_parts(&format!("a.o count.o {FINEST}"))) > 1);
    project.assert_like_whole(&format!("{GPU_LINK} a.o count.o"));
}

#[test]
fn a_copy_from_another_parts_constant_becomes_immediate_operands() {
    let project = Project::with_shims();
    let source = r#"static __device__ __attribute__((noinline)) int length(const char *s) { return *s ? length(s + 1) + 1 : 0; }
        __global__ void a(char *p) { __builtin_memcpy(p, "failed", 7); }
        __global__ void b(int *p) { *p = length(&"failed"[*p]); }"#;
    project.amd("amd", source);
    project.cuda("nvidia", "sm_80", source, "-O2 -foffload-lto");
    for object in ["amd.o", "nvidia.o"] {
        assert!(part_count(&project.link_in_parts(&format!("{object} {FINEST}"))) > 1);
        project.assert_like_whole(&format!("{GPU_LINK} {object}"));
    }
}

/// With the only other call dead, LLVM folds `a`'s constant into `f` first, and rounds the product differently.
#[test]
fn a_dead_call_does_not_hide_a_constant_argument() {
    let project = Project::with_shims();
    let sources = [
        ("f", "__device__ float f(float x, float c) { return x * c * 3.3f + 1; } __device__ int on() { return 0; }"),
        ("a", "__global__ void a(float *p) { *p = f(*p * 7.7f, 0.17f); }"),
        ("b", "__global__ void b(float *p, float c) { if (on()) *p = f(*p, c); } __global__ void other() {}"),
    ];
    for (name, code) in sources {
        project
            .write(&format!("{name}.hip"), format!("__device__ float f(float, float); __device__ int on();\n{code}"));
        project.sh(&format!("{HIP} -O2 -ffast-math --offload-arch=gfx90a -c {name}.hip"));
    }
    assert!(part_count(&project.link_in_parts(&format!("f.o a.o b.o {FINEST}"))) > 1);
    project.assert_like_whole(&format!("{GPU_LINK} f.o a.o b.o"));
}

/// `masked` passes each helper a small number. Only a second caller about whose argument LLVM knows nothing lets the
/// helper be copied.
#[test]
fn only_a_truly_unknown_argument_lets_a_helper_be_copied() {
    let project = Project::with_shims();
    let head = "struct C { int on, w; }; __device__ int h(int), top(), width(const C &);\n";
    project.amd(
        "h",
        &format!(
            "{head}__device__ int h(int i) {{ return i % 16 - i; }} __device__ int width(const C &c) {{ return c.w; }}
             __device__ int top() {{ return 64; }}"
        ),
    );
    project.amd("masked", &format!("{head}__global__ void masked(int *p) {{ *p = h(*p & 63); }}"));
    project.amd("other", "__global__ void other() {}");
    let callers = [
        ("if (n > 0) *p = h(p[n]);", true),
        ("if (n >= 0) *p = h(n);", false),
        ("__builtin_assume(n >= 0); *p = h(n);", false),
        ("int i = *p; if (i >= 0 && n > 2) *p = h(i);", false),
        ("*p = h(n + 1);", false),
        ("int t = top(); __builtin_assume(n <= t); if (n > 64) *p = h(*p);", false),
        ("if (n > top()) __builtin_unreachable(); if (n > 64) *p = h(*p);", false),
        ("C c{0, 3}; *p = width(c); if (c.on) *p = h(n);", false),
        ("C c{n, 3}; p[1] = h(n); *p = width(c);", false),
    ];
    for (body, is_unknown) in callers {
        project.amd("k", &format!("{head}__global__ void k(int *p, int n) {{ {body} }}"));
        let explanation = project.link_in_parts(&format!("h.o masked.o k.o other.o {FINEST}"));
        assert_eq!(!explanation.contains("all its calls have in common"), is_unknown, "{body}\n{explanation}");
    }
}

/// A whole link keeps each parameter of an exported function, whereas a job's private copy loses one that nothing uses.
#[test]
fn an_exported_helper_is_copied_only_if_no_parameter_can_die() {
    let project = Project::with_shims();
    let head = r#"__device__ void sink(float); __attribute__((visibility("default"))) __device__ void h(float x)"#;
    project.amd("other", "__device__ void sink(float) {} __global__ void other() {}");
    project.amd("k", &format!("{head}; __global__ void a(float x) {{ h(x); }} __global__ void b(float x) {{ h(x); }}"));
    for (body, is_copied) in [("total += x;", true), ("sink(x); total = 1;", false)] {
        project.amd("h", &format!("__device__ float total; {head} {{ {body} }}"));
        let explanation = project.link_in_parts(&format!("h.o k.o other.o {FINEST}"));
        assert_eq!(!explanation.contains("all its calls have in common"), is_copied, "{body}\n{explanation}");
    }
}

/// Every argument is unknown here. LLVM may still promote a pointer for all callers, or drop a result that none uses.
#[test]
fn a_helper_is_copied_only_if_its_signature_cannot_change_for_all_callers() {
    let project = Project::with_shims();
    project.amd("other", "__global__ void other() {}");
    let helpers = [
        ("int h(int y)", "return y * total;", "*p = h(n)", true),
        ("void h(int y)", "total += y;", "h(n)", true),
        ("int h(const int *c, int *o)", "*o = 7; return *c;", "*p = h(p + n, p)", false),
        ("void h(const int *c)", "total = *c;", "h(p)", false),
        ("int h(int y)", "total++; return y;", "h(n)", false),
        ("int h(int y)", "return y;", "*p = h(n)", false),
        ("Pair h(int y)", "return {y * 0.5f, total * 0.5};", "*p = h(n).first", false),
    ];
    for (signature, body, call, is_copied) in helpers {
        let head = format!("struct Pair {{ float first; double second; }}; __device__ {signature}");
        project.amd("h", &format!("__device__ int total; {head} {{ {body} }}"));
        let kernel = |name| format!("__global__ void {name}(int *p, int n) {{ {call}; }}");
        project.amd("k", &format!("{head}; {} {}", kernel("a"), kernel("b")));
        let explanation = project.link_in_parts(&format!("h.o k.o other.o {FINEST}"));
        assert_eq!(!explanation.contains("all its calls have in common"), is_copied, "{body}\n{explanation}");
    }
}

/// A call that is passed a local's address has no mark `tail`. Where no call in a partition has it, `f` saves no register.
#[test]
fn each_kernel_gets_the_copy_of_a_function_that_its_partition_has() {
    let project = Project::with_shims();
    let kernel = |number: u32| {
        let argument = if number.is_multiple_of(3) { "p" } else { "own" };
        format!("__global__ void k{number}(int *p) {{ int own[2] = {{*p, {number}}}; *p = f({argument}) + p[1]; }}\n")
    };
    let function = r#"static __device__ __attribute__((noinline)) int f(int *p) { asm volatile("" ::: "v40", "v41"); return p[*p]; }"#;
    project.amd("all", &format!("{function}\n{}", String::from_iter((0..12).map(kernel))));
    project.amd("other", "__global__ void other() {}");
    let words = "all.o other.o -Xoffload-linker --lto-partitions=3";
    let log = project.link_in_parts(&format!("{words} {FINEST}"));
    assert_mentions(&log, &["the registers that `f(int*)` saves depend on LLVM's partitions", "is linked in"]);
    project.assert_like_whole(&format!("{GPU_LINK} {words}"));
}

#[test]
fn openmp_on_a_gpu_is_optimised_together() {
    let project = Project::with_shims();
    let libraries = "$DEPS/omp19/usr/lib/llvm-19/lib";
    let clang = format!(
        "clang-19 -O2 -fopenmp -foffload-lto --offload-arch=sm_80 --cuda-path=$CUDA -Wno-unknown-cuda-version -nogpuinc \
         --libomptarget-nvptx-bc-path={libraries} -fPIC"
    );
    // Both units have the template's kernel, which the second must lose along with its annotations.
    project.write("fill.h", "template <class T> void fill(T *p) {\n#pragma omp target map(p[:1])\n*p = 1; }\n");
    for name in ["a", "b"] {
        let region = "#pragma omp target parallel for map(p[:9])\nfor (int i = 0; i < 9; i++) p[i] += i;";
        project.write(
            &format!("{name}.cpp"),
            format!("#include \"fill.h\"\nvoid {name}(int *p) {{ fill(p);\n{region} }}"),
        );
    }
    let link = "-B $SHIMS -fuse-ld=lld -shared a.o b.o -Wl,--fatlink-incremental,--fatlink-explain -o parts.so";
    let log =
        project.ok(&format!("{clang} -c a.cpp b.cpp; {clang} -L{libraries} {link}; $FATLINK verify parts.so")).stderr;
    assert_mentions(&log, &["is linked whole: all its code is optimised together", "OpenMP's device runtime"]);
    assert_eq!(kernels(&project, "parts.so").len(), 3);
}
