//! Code that shares no variable and no large function, and that LLVM still optimises differently when it is apart.

use super::{FINEST, GPU_LINK};
use crate::support::{HIP, Project, assert_mentions};

/// Compiles each source to an object of its own. An incremental link must give `reason` for optimising some of them
/// together, and must make the code of a whole link.
#[track_caller]
fn assert_optimised_together(sources: &[&str], flags: &str, reason: &str) {
    let project = Project::with_shims();
    let mut objects = String::new();
    for (index, source) in sources.iter().enumerate() {
        project.write(&format!("u{index}.hip"), source);
        objects += &format!("u{index}.o ");
    }
    project.sh(&format!("{HIP} -O2 {flags} --offload-arch=gfx90a -c u*.hip"));
    assert_mentions(&project.link_in_parts(&format!("{objects} {FINEST}")), &[reason]);
    project.assert_like_whole(&format!("{GPU_LINK} {objects}"));
}

/// Statements that stir `y`, and that are too many to inline. They fold away if `y` is known.
fn stirring() -> String {
    (0..200).map(|step| format!("y = (y ^ y >> {}) * {} + 5;", step % 13 + 3, 77777 + 2 * step)).collect()
}

/// A whole link reaches `first` through the table before it reaches `direct`, which so has the last call of `large`.
#[test]
fn the_last_call_of_a_large_function_is_the_same_as_in_a_whole_link() {
    let declarations = "__device__ float large(float, unsigned); __device__ int first(int), second(int);";
    let large = format!("if (y) {{ {} return y; }} return x * 1.1f;", stirring());
    let sources = [
        "static __device__ int (*const table[])(int) = {first, second};
         __global__ void indirect(int *p) { *p = table[*p & 1](*p); }",
        "__global__ void direct(float *p, int n) { *p = large(7, n); }",
        "__device__ int first(int x) { return large(x, 0); } __device__ int second(int x) { return x + 1; }",
        &format!("__device__ float large(float x, unsigned y) {{ {large} }}"),
    ];
    let sources = sources.map(|source| format!("{declarations} {source}"));
    assert_optimised_together(&sources.each_ref().map(String::as_str), "", "the last caller that it visits");
}

/// A whole link inlines `helper` into `middle` as its last call, which makes `middle` too large to inline.
#[test]
fn a_helper_is_not_copied_for_a_caller_that_may_be_inlined_itself() {
    let head = "__device__ unsigned helper(unsigned y); __device__ float middle(unsigned *p, float x);";
    let sources = [
        "__global__ void a(unsigned *p) { *p = helper(*p); }",
        "__global__ void b(unsigned *p, float x) { *p = middle(p + 1, x) * middle(p + 2, x + 1); }",
        "__attribute__((minsize)) __device__ float middle(unsigned *p, float x) { *p = helper(*p); return x * x; }",
        &format!("__device__ unsigned helper(unsigned y) {{ {} return y; }}", "y += y >> 3; y ^= y << 5;".repeat(40)),
    ];
    let sources = sources.map(|source| format!("{head} {source}"));
    assert_optimised_together(&sources.each_ref().map(String::as_str), "", "in u3.o has a caller that may be inlined");
}

/// LLVM forwards the only store to a variable to the loads after it.
#[test]
fn a_tables_shared_memory_that_is_stored_once_keeps_its_users_together() {
    let head = "inline __shared__ float cells[4]; __device__ int first(int), second(int);";
    let functions =
        "__device__ int first(int x) { return cells[x & 3]; } __device__ int second(int x) { return cells[x & 1]; }";
    let kernel = r#"static __device__ int (*const table[])(int) = {first, second};
        __global__ void a(float *p, int n) {
          cells[0] = 7; asm volatile("" ::: "memory"); *p += cells[0] * 1.1f; p[1] = table[n & 1](n); }"#;
    let [functions, kernel] = [functions, kernel].map(|source| format!("{head} {source}"));
    assert_optimised_together(
        &[&functions, &kernel, "__global__ void other() {}"],
        "",
        "`cells` in u0.o is shared memory",
    );
}

/// A whole link aligns `rows` for the wide load in `first`, and `second` gains from that.
#[test]
fn a_tables_shared_memory_with_little_alignment_keeps_its_users_together() {
    let head = "struct Rows { int cells[256]; }; inline __shared__ Rows rows; __device__ int first(int), second(int);";
    let sources = [
        "__device__ int first(int x) { int *r = rows.cells; return r[0] ^ r[1] * r[2] ^ r[3] * x; }",
        "__device__ int second(int x) { int *r = rows.cells + 4 * x; return r[0] ^ r[1] * r[2] ^ r[3]; }",
        "static __device__ int (*const table[])(int) = {first, second};
         __global__ void a(int *p) { rows.cells[*p] = 7; *p = table[*p & 1](p[1]); }",
        "__global__ void other() {}",
    ];
    let sources = sources.map(|source| format!("{head} {source}"));
    assert_optimised_together(&sources.each_ref().map(String::as_str), "", "`rows` in u0.o is shared memory");
}

/// LLVM takes these for OpenCL's functions, and calls `cbrt` for a third root.
#[test]
fn functions_with_the_names_of_opencls_stay_together() {
    let sources = [
        "__attribute__((noinline)) __device__ float rootn(float x, int n) { return x / n; }
         __global__ void a(float *p, int n) { *p = rootn(*p, 3) + rootn(1.5f, n); }",
        "__attribute__((noinline)) __device__ float cbrt(float x) { return x - 1; }
         __global__ void b(float *p) { *p = cbrt(*p); }",
    ];
    assert_optimised_together(&sources, "", "OpenCL's built-in functions");
}

#[test]
fn a_function_that_another_image_may_replace_is_not_inlined() {
    let head = r#"__attribute__((visibility("default"))) __device__ float helper(float w, float x)"#;
    let sources = [
        &format!("{head} {{ return w * 1.1f + x; }}")[..],
        &format!("{head}; __global__ void a(float *p) {{ *p = helper(7, *p); }}"),
        &format!("{head}; __global__ void b(float *p) {{ *p = helper(p[1], *p); }}"),
    ];
    assert_optimised_together(&sources, "-fsemantic-interposition", "-fsemantic-interposition");
}

/// A whole link aligns the constant as the local array is, and then reads the constant in the array's place.
#[test]
fn a_constant_takes_the_place_of_its_local_copy() {
    let head = "struct Table { int values[16]; }; extern __device__ const Table table";
    let copy = "int local[16]; __builtin_memcpy(local, &table, sizeof local); *p = local[*p & 15];";
    let sources = [
        &format!("{head} = {{{{1, 2, 3, 4, 5, 6, 7, 8, 9}}}};")[..],
        &format!("{head}; __global__ void a(int *p) {{ {copy} }}"),
        &format!("{head}; __global__ void b(int *p) {{ *p = table.values[*p & 15]; }}"),
    ];
    assert_optimised_together(&sources, "", "may be aligned further");
}

/// clang lets the host write a constant that it has moved to the device, but the linker still makes it private.
#[test]
fn a_headers_constant_takes_the_place_of_its_local_copy() {
    let head = "struct Table { int values[16]; }; inline constexpr Table table = {{1, 2, 3, 4, 5, 6, 7, 8, 9}};";
    let body = "int local[16]; __builtin_memcpy(local, &table, sizeof local); *p = local[*p & 15];";
    let [a, b] = ["a", "b"].map(|name| format!("{head} __global__ void {name}(int *p) {{ {body} }}"));
    assert_optimised_together(&[&a, &b, "__global__ void other() {}"], "", "`table` in u0.o");
}

#[test]
fn the_first_declaration_of_dynamic_shared_memory_holds_for_every_file() {
    let sources = [
        "extern __shared__ __attribute__((aligned(16))) int cells[]; __global__ void a(int *p) { *p = cells[*p]; }",
        "extern __shared__ int cells[];
         __global__ void b(int *p) { int *row = cells + *p * 4; *p = row[0] ^ row[1] * row[2] ^ row[3]; }",
    ];
    assert_optimised_together(&sources, "", "u0.o and u1.o declare `cells` differently");
}

/// `popular` gets its fourth copy only from the share of `modest`. Its arguments become constant only in the link.
#[test]
fn an_exported_function_is_specialised_as_often_as_in_a_whole_link() {
    let function = |name: &str| {
        format!(
            r#"__attribute__((noinline, visibility("default"))) __device__ int {name}(int x, unsigned y) {{
                 {} return x * y; }}"#,
            stirring()
        )
    };
    let calls: String = (1..=4).map(|step| format!("*p = popular(*p, base() + {step});")).collect();
    let sources = [
        "__device__ int base() { return 3; }",
        &format!("{} __device__ int base(); __global__ void a(int *p) {{ {calls} }}", function("popular")),
        &format!("{} __global__ void b(int *p) {{ *p = modest(*p, 2) + modest(p[1], *p); }}", function("modest")),
    ];
    assert_optimised_together(&sources, "", "competes with other functions");
}

#[test]
fn a_callee_of_a_recursive_function_saves_the_registers_of_a_whole_link() {
    let sources = [
        r#"__attribute__((noinline)) __device__ void leaf(int *p) {
             if (*p == -5) __builtin_trap(); asm volatile("" ::: "v40", "v41"); *p += 1; }"#,
        "__device__ void leaf(int *);
         static __attribute__((noinline)) __device__ int again(int n) { leaf(&n); return n ? again(n - 2) * 3 ^ n : 1; }
         __global__ void a(int *p) { *p = again(*p); }",
        r#"__attribute__((visibility("default"))) __device__ void stranger() { __builtin_trap(); }"#,
    ];
    assert_optimised_together(&sources, "", "a recursive function calls `leaf(int*)`");
}
