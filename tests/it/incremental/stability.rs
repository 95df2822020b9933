//! What is compiled again after a change, and how many jobs a program costs.

use super::{compiled_parts, kernels, part_count};
use crate::support::{HIP, OPENMP, Project, assert_mentions, kernel_source};

const HEADER: &str = "inline __device__ int launches; static __device__ int level; __device__ int scale(int);
template <class T> __device__ T twice(T x) { return 2 * x + launches; }\n";

/// LLVM knows no range for what the kernel passes to `scale`, as it would for a signed sum.
fn kernel(name: &str, value: u32) -> String {
    format!("{HEADER}__global__ void {name}(int *p) {{ *p = twice(scale(*p ^ {value})) + launches++ + level++; }}")
}

#[test]
fn a_change_compiles_only_the_parts_that_it_touches() {
    let project = Project::with_shims();
    let helper = |factor: u32, value: u32| {
        format!(
            "{HEADER}__device__ int count; __device__ int scale(int x) {{ return x * {factor} + count; }}
             __global__ void own(int *p) {{ *p = {value}; }}"
        )
    };
    project.amd("helper", &helper(3, 100));
    ["a", "b", "c"].into_iter().for_each(|name| project.amd(name, &kernel(name, 1)));
    let log = project.link_in_parts("a.o helper.o b.o");
    assert_eq!(compiled_parts(&log), ["a.o", "b.o", "helper.o", "the data of a.o, helper.o, b.o"], "{log}");
    assert_mentions(&log, &["gfx90a is linked in 4 parts", "gfx90a part 4: b.o\n"]);

    // The first unit owns the header's variables, and has the copy of the template that the linker would pick.
    project.amd("a", &kernel("a", 2));
    assert_eq!(compiled_parts(&project.link_in_parts("a.o helper.o b.o")), ["a.o"]);
    assert_eq!(compiled_parts(&project.link_in_parts("a.o helper.o c.o b.o"))[0], "c.o");
    project.amd("helper", &helper(3, 200));
    assert_eq!(compiled_parts(&project.link_in_parts("a.o helper.o c.o b.o")), ["helper.o"]);
    project.amd("helper", &helper(5, 200));
    assert_mentions(&compiled_parts(&project.link_in_parts("a.o helper.o b.o")).join(" "), &["a.o b.o"]);

    project.sh("mkdir elsewhere; cp *.o parts.so elsewhere");
    let again = "a.o helper.o b.o -Wl,--fatlink-incremental -o again.so";
    project.sh(&format!("cd elsewhere; FATLINK_CACHE=off {} {again}; cmp parts.so again.so", super::GPU_LINK));
}

#[test]
fn remembered_slices_are_reused_and_a_damaged_memo_is_replaced() {
    let project = Project::with_shims();
    project.amd("helper", "__device__ int scale(int x) { return 3 * x; }");
    ["a", "b"].into_iter().for_each(|name| project.amd(name, &kernel(name, 1)));
    let link = || project.link_in_parts("a.o b.o helper.o");
    let inodes = || project.sh("stat -c %i cache/v1/*.memo");
    let sizes = || project.sh("stat -c %s cache/v1/*.memo");
    link();
    let first_inodes = inodes();
    let first_sizes = sizes();
    project.sh("cp parts.so first.so");
    link();
    assert_eq!(inodes(), first_inodes);

    project.sh("truncate -s 50 cache/v1/*.memo");
    link();
    assert_eq!(sizes(), first_sizes);
    project.sh("cmp parts.so first.so");
}

#[test]
fn what_a_part_does_not_use_does_not_rebuild_it() {
    for flags in ["", "-g"] {
        let project = Project::with_shims();
        let link = |helpers: &str, header_end: &str| {
            project.write("shared.h", format!("__device__ int one(int), two(int);\n{header_end}"));
            project.write("helpers.hip", format!("#include \"shared.h\"\n{helpers}"));
            for name in ["one", "two"] {
                let source = format!("#include \"shared.h\"\n__global__ void k_{name}(int *p) {{ *p = {name}(*p); }}");
                project.write(&format!("{name}.hip"), source);
            }
            project.sh(&format!("{HIP} -O2 {flags} --offload-arch=gfx90a -c one.hip two.hip helpers.hip"));
            compiled_parts(&project.link_in_parts("one.o two.o helpers.o")).join(" ")
        };
        let helpers =
            "__device__ int one(int x) { return \"one\"[x]; }\n__device__ int two(int x) { return \"two\"[x]; }\n";
        link(helpers, "");
        assert_eq!(link(helpers, "// A comment"), "");
        let unused = "struct New { double d; }; __device__ const char *unused(New n) { return n.d ? \"new\" : 0; } ";
        assert_eq!(link(&helpers.replace("\n_", &format!("{unused}\n_")), ""), "");
        assert_eq!(link(&helpers.replace("\"one\"", "\"uno\""), ""), "one.o");
        assert_eq!(link(&helpers.replace('\n', "\n\n"), ""), if flags.is_empty() { "" } else { "two.o" });
        if !flags.is_empty() {
            project.sh("$FATLINK extract parts.so -o image; $LLVM/llvm-dwarfdump --verify image");
            let entry = project.sh("$LLVM/llvm-dwarfdump --name=two image");
            assert_mentions(&entry, &["helpers.hip", "DW_AT_decl_line\t(4)"]);
        }
    }
}

#[test]
fn an_edit_to_one_kernel_of_a_file_leaves_the_other_batches() {
    let project = Project::with_shims();
    let compiled = |count: usize, edited: usize| {
        let steps = "_Pragma(\"unroll\") for (int i = 0; i < 60; i++) p[i * N] = p[i + 1] * 3 + E;";
        let instances: String = (0..count)
            .map(|n| {
                format!(
                    "template <> __global__ void k<{n}>(volatile int *p) {{ f<{n}, {}>(p); }}\n",
                    7 + usize::from(n == edited)
                )
            })
            .collect();
        let template = format!("template <int N, int E> __device__ void f(volatile int *p) {{ {steps} }}");
        project.amd("all", &format!("{template} template <int> __global__ void k(volatile int *);\n{instances}"));
        compiled_parts(&project.link_in_parts("all.o")).len()
    };
    let parts = compiled(40, 99);
    assert!((4..=30).contains(&parts), "{parts}");
    assert_eq!(compiled(40, 17), 1);
    assert!((1..=2).contains(&compiled(41, 17)));
}

#[test]
fn files_and_constants_cost_nothing_where_they_are_not_needed() {
    let project = Project::with_shims();
    let values = (0..1 << 13).map(|n| n.to_string()).collect::<Vec<_>>().join(",");
    project
        .amd("table", &format!("static const int big[] = {{{values}}}; __device__ int at(int i) {{ return big[i]; }}"));
    project.amd("idle", "__device__ int unused(int x) { return x + 1; }");
    for name in ["a", "b"] {
        project.amd(name, &format!("__device__ int at(int); __global__ void {name}(int *p) {{ *p = at(*p); }}"));
    }
    let log = project.link_in_parts("a.o idle.o b.o table.o");
    assert_eq!(compiled_parts(&log), ["a.o", "b.o", "the data of a.o, b.o, table.o"], "{log}");
    project.sh("$FATLINK extract parts.so -o image");
    assert!((32 << 10..48 << 10).contains(&project.read("image").len()));
}

#[test]
fn an_openmp_region_keeps_its_part_when_its_name_changes() {
    let amd = "clang-22 -fopenmp --offload-arch=gfx90a -nogpulib";
    let runtime = "int __kmpc_target_init(void *a, void *b) { return -1; } void __kmpc_target_deinit(void) {}
                   int __kmpc_get_hardware_thread_id_in_block(void) { return 0; }";
    for clang in [OPENMP, amd] {
        let project = Project::with_shims();
        project.main_calling(&["a", "b"]);
        project.write("runtime.c", crate::support::on_device(runtime));
        let link = |top: &str| {
            for (name, value) in [("a", "1"), ("b", "2")] {
                project.write("new.c", format!("{top}{}", kernel_source(name, value, "")));
                project.sh(&format!("mv new.c {name}.c"));
            }
            let log = project.ok(&format!(
                "{clang} -O1 -foffload-lto -fPIC -c a.c b.c runtime.c
                 FATLINK_INCREMENTAL=1 FATLINK_VERBOSE=1 FATLINK_PART_SIZE=0 {clang} -foffload-lto -B $SHIMS -fuse-ld=lld main.o a.o b.o runtime.o -o app
                 $FATLINK verify app"
            ));
            compiled_parts(&log.stderr).len()
        };
        assert!(link("") >= 2);
        assert_eq!(link("// A new first line\n"), 0, "{clang}");
        if clang == OPENMP {
            assert_eq!(project.sh("./app"), "1 2");
        } else {
            assert_eq!(kernels(&project, "app")[0]["name"].as_str().unwrap().split(", ").last(), Some("line 5"));
        }
    }
}

/// Objects `NAME.o` with hand-written bitcode, which is far quicker than compiling many units.
fn from_ir(project: &Project, units: impl Iterator<Item = (String, String)>) {
    for (name, code) in units {
        let head = format!("source_filename = \"{name}\"\ntarget triple = \"amdgcn-amd-amdhsa\"\n");
        project.write(&format!("{name}.ll"), head + &code);
    }
    project.sh("for f in *.ll; do $LLVM/opt $f -o ${f%.ll}.bc; done");
}

fn ir_kernels(count: usize, body: &str) -> impl Iterator<Item = (String, String)> {
    let code = move |n| {
        format!(
            "declare hidden i32 @helper(i32)\ndefine protected amdgpu_kernel void @k{n}(ptr %p) {{\n{body}\nret void }}"
        )
    };
    (0..count).map(move |n| (format!("k{n}"), code(n)))
}

fn link_bitcode(project: &Project, extra: &str) -> String {
    project.link_in_parts(&format!("first.o $(printf -- '-Xoffload-linker %s ' *.bc) {extra}"))
}

#[test]
fn many_tiny_units_share_a_bounded_number_of_jobs() {
    let project = Project::with_shims();
    project.amd("first", "__global__ void first() {}");
    from_ir(&project, ir_kernels(100, "store i32 1, ptr %p"));
    project.sh("mv k99.bc later");
    let log = link_bitcode(&project, "");
    assert!((16..50).contains(&part_count(&log)), "{log}");
    project.sh("mv later k99.bc");
    assert_eq!(compiled_parts(&link_bitcode(&project, "")).len(), 1);
}

#[test]
fn a_large_helper_is_not_compiled_for_every_small_unit() {
    let project = Project::with_shims();
    project.amd("first", "__global__ void first() {}");
    let steps: String = (0..20_000).map(|n| format!("%v{} = mul i32 %v{n}, %v{}\n", n + 1, n / 2)).collect();
    let helper = format!("define hidden i32 @helper(i32 %v0) {{\n{steps}ret i32 %v20000 }}");
    let kernels = ir_kernels(6, "%r = call i32 @helper(i32 3)\nstore i32 %r, ptr %p");
    from_ir(&project, kernels.chain([("helper".to_owned(), helper)]));
    let log = link_bitcode(&project, "-Wl,--fatlink-dry-run");
    assert_eq!(part_count(&log), 2, "{log}");
    assert_mentions(&log, &["together: `helper` in", "may not be inlined everywhere"]);
}
