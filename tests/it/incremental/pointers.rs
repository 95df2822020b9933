//! Cuts at function pointers: what the kernels declare, and what an edit costs.

use super::{FINEST, GPU_LINK, compiled_parts, kernels, part_count};
use crate::support::{HIP, Project, assert_mentions, compilers};

/// A device linker that makes each part report that it needs nothing.
pub const ZERO_COUNTS: &str = r#"lld "$@" || exit
if [ -e linked.img ] && llvm-objcopy --dump-section .fatlink.figures=figures linked.img 2>/dev/null; then
  head -c "$(stat -c %s figures)" /dev/zero >zeros
  llvm-objcopy --update-section .fatlink.figures=zeros linked.img
fi"#;

const HEADER: &str = "typedef int (*Op)(int); extern __device__ Op ops[2]; inline __shared__ int tile[100];\n";
const OBJECTS: &str = "light.o heavy.o caller.o plain.o";

fn heavy(register: u32, value: u32) -> String {
    let scalar = register + 20;
    format!(
        r#"{HEADER}static __device__ int heavy(int x) {{
           #ifdef __HIP__
             asm volatile("" ::: "v{register}", "a9", "s{scalar}");
           #endif
             volatile int cells[40]; cells[x] = {value}; return cells[1] + tile[x]; }}
           __device__ int light(int); __device__ Op ops[2] = {{light, heavy}};"#
    )
}

fn sources() -> [(&'static str, String); 4] {
    let caller = "__global__ void caller(int *p) { tile[*p] = 1; *p = ops[*p](p[1]); }";
    [
        ("light", "__device__ int light(int x) { return x + 1; }".to_owned()),
        ("heavy", heavy(60, 1)),
        ("caller", format!("{HEADER}{caller}")),
        ("plain", format!("{HEADER}__global__ void plain(int *p) {{ *p = ops[0] == ops[1]; }}")),
    ]
}

fn table_program() -> Project {
    let project = Project::with_shims();
    sources().iter().for_each(|(name, source)| project.amd(name, source));
    project
}

#[test]
fn a_kernel_follows_the_needs_of_its_callees_and_nothing_else() {
    let project = table_program();
    assert_eq!(part_count(&project.link_in_parts(OBJECTS)), 4);
    project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
    let symbols = |file: &str| {
        let listing =
            format!("$FATLINK extract {file} -o {file}.img; $LLVM/llvm-nm -j {file}.img; $LLVM/llvm-nm -Dj {file}.img");
        project.sh(&format!("({listing}) | sed 's/.llvm.[0-9]*//'"))
    };
    let whole = symbols("whole.so");
    assert_eq!(symbols("parts.so").lines().find(|symbol| !whole.lines().any(|known| known == *symbol)), None);
    for (register, value, compiled) in
        [(60, 2, &["heavy.o"][..]), (50, 2, &["caller.o", "heavy.o"]), (63, 2, &["caller.o", "heavy.o"])]
    {
        project.amd("heavy", &heavy(register, value));
        assert_eq!(compiled_parts(&project.link_in_parts(OBJECTS)), compiled);
        project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
    }
}

/// A function must save v47 before it overwrites it, and on gfx90a does so in an accumulation register.
#[test]
fn counting_takes_no_register_itself() {
    let project = table_program();
    project.amd("heavy", &heavy(47, 1).replace(r#""a9", "#, ""));
    project.link_in_parts(OBJECTS);
    project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
}

#[test]
fn a_kernel_that_declares_too_little_is_linked_whole_and_the_fault_is_reported() {
    let project = table_program();
    let llvm = project.device_linker_script(
        r#"[[ $* != *passes=verify* ]] || { llvm-dis unit-0.bc -o - | sed 's/"{v[0-9]*},/"{v0},/' | llvm-as -o edited; mv edited unit-0.bc; }
           lld "$@""#,
    );
    let log = project.ok(&format!("{llvm} FATLINK_INCREMENTAL=1 {GPU_LINK} {OBJECTS} -o parts.so")).stderr;
    assert_mentions(&log, &["gfx90a is linked whole: `caller(int*)` declares", "needs 61", "a fault of fatlink's"]);
    project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
}

#[test]
fn a_kernel_has_room_for_shared_memory_that_only_its_callees_name() {
    let project = table_program();
    project.amd("light", &format!("{HEADER}__device__ int light(int x) {{ tile[x] = 1; return tile[2 * x]; }}"));
    for own in ["", "__shared__ volatile int own[5]; own[*p] = 1;"] {
        let kernel = format!("__global__ void caller(int *p) {{ {own} *p = ops[*p](*p); }}");
        project.amd("caller", &format!("{HEADER}{kernel}"));
        let log = project.link_in_parts(OBJECTS);
        assert_eq!(part_count(&log), 4);
        assert_eq!(log.contains(" together: "), !own.is_empty(), "{log}");
        let caller = kernels(&project, "parts.so").into_iter().find(|kernel| kernel["name"] == "caller(int*)").unwrap();
        assert_eq!(caller["shared_memory"], if own.is_empty() { 400 } else { 420 });
    }
}

#[test]
fn a_tables_shared_memory_costs_a_kernel_neither_padding_nor_instructions() {
    let project = table_program();
    for declaration in ["own[4]", "own[1000]", "own[64] __attribute__((aligned(256)))"] {
        let own = format!("__shared__ volatile int {declaration}; own[*p] = tile[*p] = 1;");
        project.amd("caller", &format!("{HEADER}__global__ void caller(int *p) {{ {own} *p = ops[*p](own[1]); }}"));
        assert!(part_count(&project.link_in_parts(OBJECTS)) > 1);
        project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
    }
}

#[test]
fn dynamic_shared_memory_keeps_the_callers_and_callees_together() {
    let project = table_program();
    project.amd("light", "extern __shared__ int sized_later[]; __device__ int light(int x) { return sized_later[x]; }");
    let log = project.link_in_parts(OBJECTS);
    assert_mentions(&log, &["gfx90a optimises light.o, heavy.o, caller.o together", "is linked in"]);
    project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
}

#[test]
fn every_llvm_cuts_a_table_or_keeps_it_together() {
    // conda-forge has no lld 23.
    for (major, clang) in compilers().into_iter().filter(|&(major, _)| major < 23) {
        let project = Project::with_shims();
        for (name, source) in sources().into_iter().chain([("other", "__global__ void other() {}".to_owned())]) {
            project.write(&format!("{name}.hip"), source);
            project.sh(&format!("{} -O2 --offload-arch=gfx90a -c {name}.hip", HIP.replace("clang-22", &clang)));
        }
        // Before LLVM 22, code can be generated apart only where a whole link has partitions, as it does for HIP.
        let partitions = if major < 22 { "-Xoffload-linker --lto-partitions=8" } else { "" };
        let link = format!("{clang} --offload-link -shared -B $SHIMS {partitions} {OBJECTS} other.o");
        let log = project.ok(&format!("{link} -Wl,--fatlink-incremental,--fatlink-explain -o parts.so")).stderr;
        assert_mentions(&log, &[if major == 19 { "part 1: light.o, heavy.o, caller.o" } else { ": heavy.o\n" }]);
        project.assert_like_whole(&link);
    }
}

#[test]
fn nvlink_counts_for_nvidia() {
    let project = Project::with_shims();
    sources().iter().for_each(|(name, source)| project.cuda(name, "sm_80", source, "-O2 -foffload-lto"));
    assert_eq!(part_count(&project.link_in_parts(OBJECTS)), 3);
    project.assert_like_whole(&format!("{GPU_LINK} {OBJECTS}"));
    project.cuda("light", "sm_80", "__device__ int light(int x) { return x + 2; }", "-O2 -foffload-lto");
    assert_eq!(compiled_parts(&project.link_in_parts(OBJECTS)), ["light.o"]);
}

#[test]
fn callbacks_that_a_whole_link_resolves_get_their_stack_and_no_strangers_registers() {
    let project = Project::with_shims();
    let apply = "__device__ int apply(int (*f)(int), int x)";
    project.amd("apply", &format!("{apply} {{ return f(x); }}"));
    for (name, result) in [("a", "apply(b, t[1])"), ("b", "apply(c, t[1])"), ("c", "t[1]")] {
        let body = format!("{{ volatile int t[1000]; t[x] = 1; return {result} + t[2]; }}");
        project.amd(name, &format!("{apply}; __device__ int b(int), c(int); __device__ int {name}(int x) {body}"));
    }
    project.amd("k", &format!("{apply}; __device__ int a(int); __global__ void k(int *p) {{ *p = apply(a, *p); }}"));
    project.amd(
        "wide",
        r#"static __device__ __attribute__((noinline)) void helper() { asm volatile("" ::: "v200"); }
           __global__ __attribute__((amdgpu_flat_work_group_size(1, 256))) void wide() { helper(); }"#,
    );
    let objects = "apply.o a.o b.o c.o k.o wide.o";
    assert!(part_count(&project.link_in_parts(&format!("{objects} {FINEST}"))) > 1);
    project.assert_like_whole(&format!("{GPU_LINK} {objects}"));
}

/// `f0` is tied to `inner`, whose own indirect call leads to the function with the most registers that `k` can reach.
#[test]
fn a_kernel_counts_what_tied_functions_reach_and_no_more() {
    let project = Project::with_shims();
    project.amd(
        "k",
        r#"typedef int (*Fn)(int); __device__ Fn last;
           #define OUTLINE(name) static __device__ __attribute__((noinline)) int name(int v)
           OUTLINE(g0) { asm volatile("" ::: "v70"); return v; }
           OUTLINE(g1) { return v * 7; } OUTLINE(g2) { return v * 8; } OUTLINE(g3) { return v * 9; }
           OUTLINE(inner) { return (v > 40 ? g0 : v > 20 ? g1 : v > 9 ? g2 : g3)(v) + 1; }
           OUTLINE(f0) { last = inner; return inner(v) + 1; }
           OUTLINE(f1) { return v * 3; } OUTLINE(f2) { return v * 4; } OUTLINE(f3) { return v * 5; }
           __global__ void k(int *p, int n) { *p = (*p > 40 ? f0 : *p > 20 ? f1 : *p > 9 ? f2 : f3)(n); }"#,
    );
    project
        .amd("heavy", r#"__device__ void heavy() { asm volatile("" ::: "v120"); } __device__ auto pointer = heavy;"#);
    project.link_in_parts(&format!("k.o heavy.o {FINEST}"));
    let registers = kernels(&project, "parts.so")[0]["registers"].as_u64().unwrap();
    assert!((71..121).contains(&registers), "{registers}");
}

/// Each kernel calls a function whose address it also takes, so the two would wait for each other in different parts.
#[test]
fn a_kernel_is_not_given_the_registers_of_another_partition() {
    let project = Project::with_shims();
    let kernel = |name: &str, extra: &str| {
        format!(
            "static __device__ __attribute__((noinline)) int {name}0(int x) {{ return x * 3; }}
             static __device__ __attribute__((noinline)) int {name}1(int x) {{ return x ^ 5; }}
             __global__ void {name}(int *p) {{ int (*volatile f)(int) = *p ? {name}0 : {name}1; *p = f({name}0(*p)); {extra} }}"
        )
    };
    let heavy = r#"static __device__ __attribute__((noinline)) void heavy() { asm volatile("" ::: "v120"); }"#;
    project.amd("both", &format!("{heavy} {} {}", kernel("a", ""), kernel("b", "heavy();")));
    project.amd("other", "__global__ void other() {}");
    let log = project.link_in_parts("both.o other.o -Xoffload-linker --lto-partitions=8");
    assert_mentions(&log, &["is linked whole: `a(int*)` would have to declare the registers of"]);
}

#[test]
fn a_vtable_exists_once() {
    let project = Project::with_shims();
    let classes = "struct B { __device__ virtual int f() { return 1; } }; struct D final : B { __device__ int f(); };
                   inline __device__ void *operator new(__SIZE_TYPE__, void *place) { return place; }";
    project.amd(
        "a",
        &format!("{classes} __device__ int D::f() {{ return 2; }} __global__ void a(void *p) {{ new (p) D; }}"),
    );
    project.amd("b", &format!("{classes} __global__ void b(void *p) {{ new (p) D; }}"));
    assert!(part_count(&project.link_in_parts(&format!("a.o b.o {FINEST}"))) > 1);
    assert_eq!(project.sh("$FATLINK extract parts.so -o image; $LLVM/llvm-nm image | grep -c _ZTV1D"), "1");
}

/// `use` both calls `f` and takes its address. The two exported functions share a part, whose figures are asked for.
#[test]
fn neither_copies_nor_questions_cost_a_kernel_anything() {
    let project = Project::with_shims();
    project.amd(
        "all",
        "typedef int (*Fn)(int);
         static __device__ __attribute__((noinline)) int f(int x) { return x + 1; }
         __global__ void use(Fn *g, int *p) { *g = f; *p = f(*p); }
         __device__ __attribute__((used)) int once(Fn g) { return g(1) + 1; }
         __device__ __attribute__((used)) int again(Fn g) { return g(2) + 2; }
         __global__ void call(Fn g, int *p) { *p = g(*p); }",
    );
    project.amd("plain", "__global__ void plain() {}");
    assert_mentions(&project.link_in_parts("all.o plain.o"), &["all.o for `once(int (*)(int))`, `again("]);
    project.assert_like_whole(&format!("{GPU_LINK} all.o plain.o"));
}
